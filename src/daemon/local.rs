//! `flagship local`: the proxy over the contexts of the user's own kubeconfig, with no hub.

use std::{
    cell::RefCell,
    collections::HashSet,
    ffi::OsString,
    io::Write,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use tokio::signal::unix::SignalKind;
use wildmatch::WildMatch;

use super::{Config, Signals};
use crate::{
    api::QUALIFIED_VIEW,
    k8s::kubeconfig::{files::read_kubeconfig, model::Kubeconfig},
    members::{
        Registry,
        sources::kubeconfig::{KubeconfigSource, LocalMember},
    },
    modules::{proxy, proxy::LocalAccess},
    runtime::supervisor::{ShutdownConfig, Supervisor},
};

const ALL: &str = "all";
/// The kubeconfig's one user. It also marks a kubeconfig as one that may be overwritten.
const USER: &str = "flagship-local";

pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    /// Globs of the contexts or members to serve, or empty for all, and of those to leave out.
    pub contexts: Vec<String>,
    pub excluded: Vec<String>,
    pub write_kubeconfig: Option<PathBuf>,
    pub guard: proxy::Guard,
}

/// A local proxy that is serving.
pub struct LocalProxy {
    pub members: Vec<LocalMember>,
    kubeconfig: PrivateFile,
    cache: TempDir,
    supervisor: Supervisor,
}

impl LocalProxy {
    pub async fn start(config: &Config, options: Options) -> anyhow::Result<Self> {
        let kubeconfig = read_kubeconfig(options.kubeconfig.as_deref())?;
        ensure!(
            !kubeconfig.context_names().is_empty(),
            "the kubeconfig has no contexts; choose another with --kubeconfig"
        );
        let matched = RefCell::new(HashSet::new());
        let matches = |globs: &[String], names: &[&str]| {
            let is_match = |glob: &&String| names.iter().any(|name| WildMatch::new(glob).matches(name));
            let matching: Vec<String> = globs.iter().filter(is_match).cloned().collect();
            matched.borrow_mut().extend(matching.clone());
            !matching.is_empty()
        };
        let wanted = |names: &[&str]| options.contexts.is_empty() || matches(&options.contexts, names);
        let excluded = |names: &[&str]| matches(&options.excluded, names);
        let registry = Registry::default();
        let mut source = KubeconfigSource::publish(
            &kubeconfig,
            wanted,
            excluded,
            &[ALL, QUALIFIED_VIEW],
            &config.members,
            &registry,
        );
        // A misspelt exclusion would put in the very cluster that was meant to be spared.
        for glob in options.contexts.iter().chain(&options.excluded) {
            ensure!(
                matched.borrow().contains(glob),
                "no context matches {glob:?}; `kubectl config get-contexts` lists them"
            );
        }
        ensure!(!source.members.is_empty(), "--exclude leaves no context");

        let mut supervisor = Supervisor::default();
        let access = proxy::spawn_local(
            &config.proxy,
            options.guard,
            &registry,
            source.duplicates.clone(),
            &config.memory.budget(),
            &mut supervisor,
        )
        .await?;
        let namespace = kubeconfig.current_context.as_deref().and_then(|name| kubeconfig.namespace(name));
        let members = std::mem::take(&mut source.members);
        let written = PrivateFile::write(options.write_kubeconfig, &render(&access, &members, namespace.as_deref()))?;
        supervisor.spawn("members", move || source.monitor());
        Ok(Self { members, kubeconfig: written, cache: TempDir::with_prefix("flagship-cache-")?, supervisor })
    }

    pub fn kubeconfig(&self) -> &Path {
        self.kubeconfig.path()
    }

    /// The variable that gives kubectl a cache that does not last. It caches discovery by port, and ours is new each time.
    pub fn cache_variable(&self) -> (&'static str, OsString) {
        ("KUBECACHEDIR", std::env::var_os("KUBECACHEDIR").unwrap_or_else(|| self.cache.path().into()))
    }

    pub async fn stop(self) {
        let promptly = ShutdownConfig { delay: Duration::ZERO, deadline: Duration::from_millis(500) };
        self.supervisor.shut_down(&promptly, std::future::pending()).await;
    }
}

/// Runs a command against `proxy`, and returns its exit status.
pub async fn run_command(
    proxy: &LocalProxy,
    program: &OsString,
    arguments: &[OsString],
    signals: &mut Signals,
) -> anyhow::Result<u8> {
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).env("KUBECONFIG", proxy.kubeconfig()).envs([proxy.cache_variable()]);
    let mut child = match command.spawn() {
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

/// The kubeconfig for the proxy. Its views get the `current` namespace.
fn render(access: &LocalAccess, members: &[LocalMember], current: Option<&str>) -> String {
    let views =
        [(ALL, "/clusters/*".to_owned(), current), (QUALIFIED_VIEW, format!("/views/{QUALIFIED_VIEW}"), current)];
    let members = members.iter().flat_map(|member| {
        let names = [&member.name].into_iter().chain(&member.alias);
        names.map(|name| (name.as_str(), format!("/clusters/{name}"), member.namespace.as_deref()))
    });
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
        let is_ours = |old: Kubeconfig| old.user_names() == [USER];
        let is_free = path.metadata().map_or(true, |old| old.is_file() && old.len() == 0);
        ensure!(
            is_free || read_kubeconfig(Some(&path)).is_ok_and(is_ours),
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
