//! `flagship local`: the proxy over the contexts of the user's own kubeconfig, with no hub.

use std::{
    ffi::OsString,
    io::Write,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;
use kube::config::Kubeconfig;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::signal::unix::SignalKind;
use wildmatch::WildMatch;

use super::{Config, Signals};
use crate::{
    k8s::kubeconfig::files::read_kubeconfig,
    members::{
        Registry,
        sources::kubeconfig::{KubeconfigSource, LocalMember},
    },
    modules::{
        proxy,
        proxy::{LocalAccess, QUALIFIED_VIEW},
    },
    runtime::supervisor::{ShutdownConfig, Supervisor},
};

const ALL: &str = "all";
/// The kubeconfig's one user. It also marks a kubeconfig as one that may be overwritten.
const USER: &str = "flagship-local";

pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub contexts: Vec<String>,
    pub write_kubeconfig: Option<PathBuf>,
    pub command: Vec<OsString>,
}

/// Serves until the command ends, and returns its exit status. Without a command, `announce` is told where to point
/// kubectl.
pub async fn run(
    config: &Config,
    options: Options,
    announce: impl FnOnce(&Path, &[LocalMember]),
) -> anyhow::Result<u8> {
    let mut signals = Signals::listen()?.and_hangup()?;
    let kubeconfig = read_kubeconfig(options.kubeconfig.as_deref())?;
    let patterns: Vec<WildMatch> = options.contexts.iter().map(|glob| WildMatch::new(glob)).collect();
    for pattern in &patterns {
        let matches = kubeconfig.contexts.iter().any(|context| pattern.matches(&context.name));
        ensure!(matches, "no context matches {:?}; `kubectl config get-contexts` lists them", pattern.pattern());
    }
    ensure!(!kubeconfig.contexts.is_empty(), "the kubeconfig has no contexts; choose another with --kubeconfig");

    let mut supervisor = Supervisor::default();
    let registry = Registry::default();
    let wanted = |context: &str| patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(context));
    let source = KubeconfigSource::publish(&kubeconfig, wanted, &[ALL, QUALIFIED_VIEW], &config.members, &registry);
    let access = proxy::spawn_local(&config.proxy, &registry, &config.memory.budget(), &mut supervisor).await?;
    let written = PrivateFile::write(options.write_kubeconfig, &render(&access, &source.members))?;
    if options.command.is_empty() {
        announce(written.path(), &source.members);
    }
    supervisor.spawn("members", move || source.monitor());

    let status = match options.command.split_first() {
        Some((program, arguments)) => run_command(program, arguments, written.path(), &mut signals).await,
        None => Ok(signals.next().map(|_| 0).await),
    };
    let promptly = ShutdownConfig { delay: Duration::ZERO, deadline: Duration::from_millis(500) };
    supervisor.shut_down(&promptly, std::future::pending()).await;
    status
}

async fn run_command(
    program: &OsString,
    arguments: &[OsString],
    kubeconfig: &Path,
    signals: &mut Signals,
) -> anyhow::Result<u8> {
    // kubectl caches discovery by port, and ours is new each time.
    let cache = tempfile::TempDir::with_prefix("flagship-cache-")?;
    let cache_directory = std::env::var_os("KUBECACHEDIR").unwrap_or_else(|| cache.path().into());
    let mut command = tokio::process::Command::new(program);
    let mut child =
        match command.args(arguments).env("KUBECONFIG", kubeconfig).env("KUBECACHEDIR", cache_directory).spawn() {
            Ok(child) => child,
            // The statuses that a shell would give.
            Err(error) => {
                eprintln!("error: cannot run {}: {error}", program.display());
                return Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 });
            }
        };
    loop {
        let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        tokio::select! {
            status = child.wait() => {
                let status = status?;
                return Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8);
            }
            // The terminal sends Ctrl-C to the command too, which decides what it means.
            signal = signals.next() => if let Some(pid) = pid.filter(|_| signal != SignalKind::interrupt()) {
                kill_process(pid, Signal::TERM)?;
            },
        }
    }
}

fn render(access: &LocalAccess, members: &[LocalMember]) -> String {
    let views = [(ALL, "/clusters/*".to_owned(), None), (QUALIFIED_VIEW, format!("/views/{QUALIFIED_VIEW}"), None)];
    let members = members
        .iter()
        .map(|member| (member.name.as_str(), format!("/clusters/{}", member.name), member.namespace.as_deref()));
    let entries = views.into_iter().chain(members).map(|(name, path, namespace)| {
        let server = format!("https://{}{path}", access.address);
        let cluster = json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(&access.ca_pem)});
        let mut context = json!({"cluster": name, "user": USER});
        if let Some(namespace) = namespace {
            context["namespace"] = namespace.into();
        }
        (json!({"name": name, "cluster": cluster}), json!({"name": name, "context": context}))
    });
    let (clusters, contexts): (Vec<Value>, Vec<Value>) = entries.unzip();
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": ALL, "clusters": clusters, "contexts": contexts,
        "users": [{"name": USER, "user": {"token": access.token}}],
    });
    crate::k8s::kubeconfig::document::yaml(&kubeconfig)
}

/// A file that only its owner could ever read.
enum PrivateFile {
    Kept(PathBuf),
    RemovedOnDrop(NamedTempFile),
}

impl PrivateFile {
    fn write(path: Option<PathBuf>, text: &str) -> anyhow::Result<Self> {
        let path = path.map(std::path::absolute).transpose()?;
        let directory = path.as_deref().and_then(Path::parent).map_or_else(std::env::temp_dir, Path::to_owned);
        let mut file = NamedTempFile::with_prefix_in("flagship-kubeconfig-", &directory)
            .with_context(|| format!("cannot write a kubeconfig in {}", directory.display()))?;
        file.write_all(text.as_bytes())?;
        let Some(path) = path else { return Ok(Self::RemovedOnDrop(file)) };
        let is_ours = |old: Kubeconfig| matches!(old.auth_infos.as_slice(), [only] if only.name == USER);
        let is_free = path.metadata().map_or(true, |old| old.is_file() && old.len() == 0);
        ensure!(
            is_free || Kubeconfig::read_from(&path).is_ok_and(is_ours),
            "{} was not written by flagship, and would be lost; give --write-kubeconfig a new path",
            path.display()
        );
        file.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self::Kept(path))
    }

    fn path(&self) -> &Path {
        match self {
            Self::Kept(path) => path,
            Self::RemovedOnDrop(file) => file.path(),
        }
    }
}
