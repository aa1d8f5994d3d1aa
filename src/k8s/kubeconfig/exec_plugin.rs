//! Running a kubeconfig's exec plugin. Only the user's own kubeconfig ever gets here; one from a Secret is refused.

use std::{io::IsTerminal, process::Stdio, sync::Arc, time::Duration};

use kube::config::{Cluster, ExecConfig, ExecInteractiveMode};
use serde_json::{Value, json};
use tokio::{
    process::Command,
    sync::{Mutex, Semaphore},
    time::{Instant, timeout},
};

use crate::net::{
    endpoint::Credential,
    error::{Reason, TransportError},
};

const LOGIN_TIMEOUT: Duration = Duration::from_mins(10);
/// How long a plugin that failed, or whose credentials keep being rejected, is left alone, so that it does not open
/// a browser for every request.
const RETRY_DELAY: Duration = Duration::from_secs(30);
/// The shortest life of a credential. It has to outlive the request that it was fetched for, whatever the plugin's
/// clock says.
const MIN_LIFETIME: Duration = Duration::from_secs(1);

/// Limits the plugins that run at once. They are often large interpreters, and a fleet has many.
static RUNNING: Semaphore = Semaphore::const_new(4);
/// Held by an interactive plugin, since a person can answer one login at a time.
static TERMINAL: Mutex<()> = Mutex::const_new(());

pub struct ExecPlugin {
    config: ExecConfig,
    /// What the plugin is told about the cluster, if it asks.
    cluster: Option<Value>,
    state: Arc<Mutex<State>>,
}

/// What a plugin did wrong. Its output is never quoted, since it may hold a credential.
#[derive(Debug, thiserror::Error)]
enum PluginError {
    #[error("cannot be started: {source}. {hint}")]
    Start { source: std::io::Error, hint: String },
    #[error("did not finish in 10 minutes")]
    Timeout,
    #[error("was interrupted")]
    Interrupted,
    #[error("failed: {0}")]
    Wait(#[source] std::io::Error),
    #[error("failed ({0})")]
    Exit(std::process::ExitStatus),
    #[error("printed something other than an ExecCredential")]
    Malformed,
    #[error("printed neither a token nor a certificate and key")]
    Empty,
    #[error("printed an unusable credential: {0}")]
    Unusable(#[source] TransportError),
}

type Outcome = Result<Arc<Credential>, TransportError>;

#[derive(Default)]
struct State {
    /// The last outcome, and until when it holds.
    outcome: Option<(Outcome, Option<Instant>)>,
    last_rejection: Option<Instant>,
}

impl ExecPlugin {
    pub fn new(config: ExecConfig, cluster: &Cluster) -> Self {
        let extension =
            cluster.extensions.iter().flatten().find(|named| named.name == "client.authentication.k8s.io/exec");
        let cluster = config.provide_cluster_info.then(|| {
            json!({
                "server": cluster.server, "tls-server-name": cluster.tls_server_name, "proxy-url": cluster.proxy_url,
                "certificate-authority-data": cluster.certificate_authority_data,
                "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
                "config": extension.map(|named| &named.extension),
            })
        });
        Self { config, cluster, state: Arc::default() }
    }

    /// The plugin's identity. Plugins with equal keys give equal credentials, so contexts can share one login.
    pub fn key(&self) -> String {
        json!([self.config, self.cluster]).to_string()
    }

    pub async fn credential(self: &Arc<Self>) -> Result<Arc<Credential>, TransportError> {
        let mut state = self.state.clone().lock_owned().await;
        if let Some((outcome, until)) = &state.outcome
            && until.is_none_or(|until| Instant::now() < until)
        {
            return outcome.clone();
        }
        // In a task of its own, so that a client which gives up does not abort a login that is half done.
        let plugin = self.clone();
        let login = tokio::spawn(async move {
            let (outcome, life) = match plugin.run().await {
                Ok((credential, life)) => (Ok(Arc::new(credential)), life),
                Err(problem) => (Err(plugin.failure(problem)), Some(RETRY_DELAY)),
            };
            state.outcome = Some((outcome.clone(), life.and_then(|life| Instant::now().checked_add(life))));
            outcome
        });
        login.await.unwrap_or_else(|_| Err(self.failure(PluginError::Interrupted)))
    }

    pub fn rejected(&self) {
        // If it is locked, a new credential is on its way already.
        if let Ok(mut state) = self.state.try_lock()
            && state.last_rejection.is_none_or(|at| at.elapsed() >= RETRY_DELAY)
        {
            *state = State { outcome: None, last_rejection: Some(Instant::now()) };
        }
    }

    fn failure(&self, error: PluginError) -> TransportError {
        let command = self.config.command.as_deref().unwrap_or_default();
        TransportError::new(Reason::LoginFailed, format!("its exec plugin {command} {error}")).caused_by(error)
    }

    /// Returns a credential, and how long it lasts if the plugin says.
    async fn run(&self) -> Result<(Credential, Option<Duration>), PluginError> {
        let mode = self.config.interactive_mode.as_ref();
        let has_terminal = mode != Some(&ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
        let needs_a_terminal = has_terminal || mode == Some(&ExecInteractiveMode::Always);
        let _terminal = if needs_a_terminal { Some(TERMINAL.lock().await) } else { None };
        let _running = RUNNING.acquire().await;

        let spec = json!({"interactive": has_terminal});
        let mut info = json!({"apiVersion": self.config.api_version, "kind": "ExecCredential", "spec": spec});
        if let Some(cluster) = &self.cluster {
            info["spec"]["cluster"] = cluster.clone();
        }
        let variables =
            self.config.env.iter().flatten().filter_map(|entry| Some((entry.get("name")?, entry.get("value")?)));
        let child = Command::new(self.config.command.as_deref().unwrap_or_default())
            .args(self.config.args.iter().flatten())
            .envs(variables)
            .env("KUBERNETES_EXEC_INFO", info.to_string())
            .stdin(if has_terminal { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|source| {
                let hint = self.config.install_hint.as_deref().unwrap_or("Is it installed?").to_owned();
                PluginError::Start { source, hint }
            })?;
        let output = timeout(LOGIN_TIMEOUT, child.wait_with_output()).await.map_err(|_| PluginError::Timeout)?;
        let output = output.map_err(PluginError::Wait)?;
        if !output.status.success() {
            return Err(PluginError::Exit(output.status));
        }
        read_credential(&output.stdout)
    }
}

fn read_credential(output: &[u8]) -> Result<(Credential, Option<Duration>), PluginError> {
    let printed: Value = serde_json::from_slice(output).map_err(|_| PluginError::Malformed)?;
    let field = |name: &str| printed["status"][name].as_str().filter(|value| !value.is_empty());
    let credential = field("token").map_or_else(|| Ok(Credential::default()), Credential::from_token);
    let credential = match field("clientCertificateData").zip(field("clientKeyData")) {
        Some((chain, key)) => {
            credential.and_then(|credential| credential.with_certificate(chain.as_bytes(), key.as_bytes()))
        }
        None if field("token").is_none() => return Err(PluginError::Empty),
        None => credential,
    };
    let expires = field("expirationTimestamp").and_then(|text| text.parse::<jiff::Timestamp>().ok());
    let life = expires
        .map(|at| Duration::try_from(at.duration_since(jiff::Timestamp::now())).unwrap_or_default().max(MIN_LIFETIME));
    Ok((credential.map_err(PluginError::Unusable)?, life))
}
