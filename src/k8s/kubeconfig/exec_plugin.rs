//! Running a program that prints a credential. Only a kubeconfig file or the daemon's config can name one.

use std::{
    collections::BTreeMap,
    io::IsTerminal,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    process::Command,
    sync::{Mutex, Semaphore},
    time::timeout,
};

use super::{
    document::first_document,
    kuberc,
    model::{Cluster, EXEC_EXTENSION, Exec, written},
    renewal::Fetched,
};
use crate::net::{
    endpoint::Credential,
    error::{Reason, TransportError},
};

pub const API_V1: &str = "client.authentication.k8s.io/v1";
pub const API_V1BETA1: &str = "client.authentication.k8s.io/v1beta1";

const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// How long a person may take to log in, and how long a program may take on its own.
const ATTENDED_TIMEOUT: Duration = Duration::from_mins(10);
const UNATTENDED_TIMEOUT: Duration = Duration::from_mins(1);

/// Limit the plugins that run at once, which are often large interpreters. A pod has less room than a workstation.
static ATTENDED: Semaphore = Semaphore::const_new(16);
static UNATTENDED: Semaphore = Semaphore::const_new(2);
/// Held by a plugin that reads the terminal, since a person can answer one login at a time.
static TERMINAL: Mutex<()> = Mutex::const_new(());
/// By command: whether it has run before.
static HAS_RUN: parking_lot::Mutex<BTreeMap<String, Arc<Mutex<bool>>>> = parking_lot::Mutex::new(BTreeMap::new());

pub struct ExecPlugin {
    exec: Exec,
    /// What the plugin is told about the cluster, if it asks.
    cluster: Option<Value>,
    /// The name of the credential provider that this is. `None` for a kubeconfig's plugin.
    provider: Option<String>,
}

/// What a plugin did wrong. Its output is never quoted, since it may hold a credential.
#[derive(Debug, thiserror::Error)]
enum PluginError {
    #[error(transparent)]
    Policy(#[from] kuberc::Refusal),
    #[error("needs a terminal (interactiveMode: Always), and standard input is not one")]
    NoTerminal,
    #[error("cannot be started: {source}. {hint}")]
    Start { source: std::io::Error, hint: String },
    #[error("did not finish in {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("failed: {0}")]
    Io(#[from] std::io::Error),
    #[error("failed ({0}); run it by hand to see why")]
    Exit(ExitStatus),
    #[error("printed more than 1 MiB")]
    TooMuch,
    #[error("printed something other than an ExecCredential; any other text belongs on its standard error")]
    Malformed,
    #[error("printed another apiVersion than {0}; make the two agree")]
    OtherVersion(String),
    #[error("printed neither a token nor a certificate and key, or only one of those two")]
    Incomplete,
    #[error("printed an unusable credential: {0}")]
    Unusable(#[source] TransportError),
}

impl ExecPlugin {
    /// The plugin of a kubeconfig's user.
    pub fn of_user(exec: &Exec, cluster: &Cluster) -> Self {
        let cluster = exec.provide_cluster_info.then(|| {
            let mut info = written(&Cluster { extensions: Vec::new(), ..cluster.clone() });
            let extension = cluster.extensions.iter().find(|named| named["name"] == EXEC_EXTENSION);
            info["config"] = json!(extension.map(|named| &named["extension"]));
            info
        });
        Self { exec: exec.clone(), cluster, provider: None }
    }

    /// The credential provider `name`. It gets no terminal, and may print either version of ExecCredential.
    pub fn of_provider(name: &str, exec: Exec) -> Self {
        let exec = Exec { api_version: API_V1.to_owned(), interactive_mode: "Never".to_owned(), ..exec };
        Self { exec, cluster: None, provider: Some(name.to_owned()) }
    }

    pub(super) fn key(&self) -> String {
        json!([self.exec, self.cluster, self.provider]).to_string()
    }

    pub(super) fn is_unattended(&self) -> bool {
        self.provider.is_some()
    }

    pub(super) async fn fetch(&self) -> Result<Fetched, TransportError> {
        self.log_in().await.map_err(|error| {
            let message = match &self.provider {
                Some(name) => format!("its credential provider {name} {error}"),
                None => format!("its exec plugin {} {error}", self.exec.command),
            };
            TransportError::new(Reason::LoginFailed, message).caused_by(error)
        })
    }

    /// Most plugins that may use the terminal do not need it, so each gets it only after failing without.
    async fn log_in(&self) -> Result<Fetched, PluginError> {
        if self.is_unattended() {
            return self.run(false).await;
        }
        kuberc::permits(&self.exec.command)?;
        match (&*self.exec.interactive_mode, std::io::stdin().is_terminal()) {
            ("Always", false) => Err(PluginError::NoTerminal),
            ("Always", true) => self.run(true).await,
            ("Never", _) | (_, false) => self.run(false).await,
            (_, true) => {
                // A command's first run may open a browser, and leaves a session that the others then find.
                let has_run = HAS_RUN.lock().entry(self.exec.command.clone()).or_default().clone();
                let mut first_run = Some(has_run.lock().await).filter(|has_run| !**has_run);
                let outcome = match self.run(false).await {
                    Err(PluginError::Exit(status)) if status.code().is_some() => self.run(true).await,
                    Err(PluginError::Malformed) => self.run(true).await,
                    outcome => outcome,
                };
                if let Some(has_run) = &mut first_run {
                    **has_run = true;
                }
                outcome
            }
        }
    }

    async fn run(&self, is_interactive: bool) -> Result<Fetched, PluginError> {
        let (slots, limit) =
            if self.is_unattended() { (&UNATTENDED, UNATTENDED_TIMEOUT) } else { (&ATTENDED, ATTENDED_TIMEOUT) };
        let _terminal = if is_interactive { Some(TERMINAL.lock().await) } else { None };
        let _slot = slots.acquire().await;
        let mut child = self.command(is_interactive).spawn().map_err(|source| {
            let hint = if self.exec.install_hint.is_empty() { "Is it installed?" } else { &self.exec.install_hint };
            PluginError::Start { source, hint: hint.to_owned() }
        })?;
        let finish = async {
            let mut output = Vec::new();
            if let Some(stdout) = child.stdout.take()
                && stdout.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut output).await? as u64 > MAX_OUTPUT_BYTES
            {
                return Err(PluginError::TooMuch);
            }
            let status = child.wait().await?;
            if status.success() { self.read_credential(&output) } else { Err(PluginError::Exit(status)) }
        };
        timeout(limit, finish).await.map_err(|_| PluginError::Timeout(limit))?
    }

    fn command(&self, is_interactive: bool) -> Command {
        let spec = json!({"interactive": is_interactive});
        let mut info = json!({"apiVersion": self.exec.api_version, "kind": "ExecCredential", "spec": spec});
        if let Some(cluster) = &self.cluster {
            info["spec"]["cluster"] = cluster.clone();
        }
        let mut command = Command::new(&self.exec.command);
        command
            .args(&self.exec.args)
            .envs(self.exec.env.iter().map(|variable| (&variable.name, &variable.value)))
            .env("KUBERNETES_EXEC_INFO", info.to_string())
            .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            // The daemon's standard error is its log, which must not get what a plugin lets slip.
            .stderr(if self.is_unattended() { Stdio::null() } else { Stdio::inherit() })
            .kill_on_drop(true);
        command
    }

    fn read_credential(&self, output: &[u8]) -> Result<Fetched, PluginError> {
        let printed: Value = first_document(output).map_err(|_| PluginError::Malformed)?;
        if !printed["status"].is_object() {
            return Err(PluginError::Malformed);
        }
        if !self.is_unattended() && printed["apiVersion"] != self.exec.api_version {
            return Err(PluginError::OtherVersion(self.exec.api_version.clone()));
        }
        let field = |name: &str| printed["status"][name].as_str().filter(|value| !value.is_empty());
        let token = field("token").map(Credential::from_token).transpose().map_err(PluginError::Unusable)?;
        let credential = match (token, field("clientCertificateData"), field("clientKeyData")) {
            (token, Some(chain), Some(key)) => token
                .unwrap_or_default()
                .with_certificate(chain.as_bytes(), key.as_bytes())
                .map_err(PluginError::Unusable)?,
            (Some(token), None, None) => token,
            _ => return Err(PluginError::Incomplete),
        };
        let expires = field("expirationTimestamp").map(str::parse).transpose().map_err(|_| PluginError::Malformed)?;
        Ok(Fetched { credential, expires })
    }
}
