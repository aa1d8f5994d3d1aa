//! The management cluster, which holds all of flagship's durable state.

mod mirror;

use std::{
    fmt::Debug,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    runtime::watcher,
};
pub use mirror::{Mirror, Mirrored, Object};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    api::is_dns_label,
    errors::describe,
    setting::{Invalid, Labels, require},
    store::{Store, resource},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    /// Limits this installation to the MemberClusters and ClusterViews with matching labels.
    pub selector: Labels,
}

impl Default for Config {
    fn default() -> Self {
        Self { kubeconfig: None, namespace: "flagship-system".to_owned(), selector: Labels::default() }
    }
}

impl Config {
    pub fn validate(&self) -> Result<(), Invalid> {
        require(self.kubeconfig.as_ref().is_none_or(|path| path.exists()), "hub.kubeconfig", "there is no such file")?;
        require(is_dns_label(&self.namespace), "hub.namespace", "must be a namespace name, such as flagship-system")
    }
}

#[derive(Clone)]
pub struct Hub {
    pub client: Client,
    pub namespace: String,
    /// Whom the daemon trusts for the hub's API server, as PEM.
    pub ca: String,
    selector: String,
}

impl Hub {
    /// Reads the credentials. The API server need not be up.
    pub async fn connect(config: &Config) -> anyhow::Result<Self> {
        let access = client_config(config.kubeconfig.as_deref(), "hub.kubeconfig").await?;
        let ca = crate::tls::to_pem(access.root_cert.iter().flatten());
        let client = Client::try_from(access).context("cannot build a client for the hub")?;
        Ok(Self { client, ca, namespace: config.namespace.clone(), selector: config.selector.to_string() })
    }

    /// A store of this installation's MemberClusters.
    pub fn member_clusters(&self) -> Store {
        Store::new(&self.client, resource("flagship.dev/v1alpha1", "MemberCluster"), "", self.ours())
    }

    /// Watches the cluster-scoped objects that belong to this installation.
    pub fn ours(&self) -> watcher::Config {
        watcher::Config::default().labels(&self.selector)
    }

    /// Writes the status of each cluster-scoped object that has not changed since it was read. Returns false, after a
    /// pause, if some should be tried again.
    pub async fn write_statuses<K>(&self, wanted: Vec<(&K, impl Serialize)>) -> bool
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let (api, mut is_done) = (Api::<K>::all(self.client.clone()), true);
        for (object, status) in wanted {
            let (name, version) = (object.name_any(), object.resource_version());
            let patch = Patch::Merge(serde_json::json!({"metadata": {"resourceVersion": version}, "status": status}));
            // After a 404 or 409 the mirror is about to deliver the newer state, which gets its own turn.
            if let Err(error) = call(api.patch_status(&name, &PatchParams::default(), &patch)).await
                && !matches!(error.code, Some(404 | 409))
            {
                tracing::warn!(kind = %K::kind(&()), name, %error, "cannot write status");
                is_done = false;
                if error.code.is_none() {
                    break;
                }
            }
        }
        if !is_done {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        is_done
    }
}

/// A client from a kubeconfig, or else for the cluster that this process belongs to. `key` is the setting that chose `kubeconfig`.
pub async fn client(kubeconfig: Option<&Path>, key: &str) -> anyhow::Result<Client> {
    Client::try_from(client_config(kubeconfig, key).await?).with_context(|| format!("cannot build a client from {key}"))
}

pub async fn client_config(kubeconfig: Option<&Path>, key: &str) -> anyhow::Result<kube::Config> {
    let mut config = match kubeconfig {
        Some(path) => from_kubeconfig(Kubeconfig::read_from(path))
            .await
            .with_context(|| format!("cannot use {key} {}", path.display()))?,
        None => match kube::Config::incluster() {
            Ok(in_cluster) => in_cluster,
            Err(_) => from_kubeconfig(Kubeconfig::read())
                .await
                .with_context(|| format!("not in a cluster, and the usual kubeconfig is unusable; set {key}"))?,
        },
    };
    // Callers have their own deadlines and retries; hidden ones would eat into those.
    config.default_retry = false;
    config.connect_timeout = Some(CALL_TIMEOUT);
    Ok(config)
}

pub async fn from_kubeconfig(read: Result<Kubeconfig, KubeconfigError>) -> anyhow::Result<kube::Config> {
    let kubeconfig = read.map_err(kubeconfig_problem)?;
    let names_a_proxy =
        kubeconfig.clusters.iter().any(|it| it.cluster.as_ref().is_some_and(|it| it.proxy_url.is_some()));
    let options = KubeConfigOptions::default();
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(kubeconfig_problem)?;
    // As in kubectl, HTTPS_PROXY is not for loopback.
    let is_loopback = matches!(config.cluster_url.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
    config.proxy_url.take_if(|_| is_loopback && !names_a_proxy);
    Ok(config)
}

/// Describes a kubeconfig error without the parser's excerpt of the file, which could hold a credential.
fn kubeconfig_problem(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(_) => anyhow::anyhow!("it is not a valid kubeconfig; `kubectl config view` shows why"),
        other => anyhow::anyhow!("{other}"),
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    message: String,
}

impl CallError {
    /// Something that flagship itself will not do, and that trying again will not change.
    pub fn refused(message: impl Into<String>) -> Self {
        Self { code: Some(400), message: message.into() }
    }

    pub fn unanswered(message: impl Into<String>) -> Self {
        Self { code: None, message: message.into() }
    }

    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Whether the same request may well succeed in a moment.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, None | Some(409 | 429 | 500..))
    }
}

/// Makes one request to an API server, under a deadline.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(error)) => {
            let code = if let kube::Error::Api(status) = &error { Some(status.code) } else { None };
            Err(CallError { code, message: describe(&error) })
        }
        Err(_) => Err(CallError::unanswered(format!("no answer from the API server within {CALL_TIMEOUT:?}"))),
    }
}
