//! What the commands for operators do. They act with the caller's own credentials, and learn about the daemon only from
//! hub objects, so they need no way to its pods.

pub mod contexts;
pub mod doctor;
pub mod join;
pub mod leave;
mod manifests;
pub mod status;

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use kube::{
    Client,
    config::{AuthInfo, Cluster, Kubeconfig},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    api::{
        API_VERSION,
        installation::{DOCUMENT, INFO, Installation},
    },
    k8s::{
        client::config_from_kubeconfig,
        error::{CallError, call},
        kubeconfig::{embedded, files::read_kubeconfig},
        object::{Key, Object, ObjectExt},
        object_api::{ObjectApi, resource},
    },
};

/// Tells the user about a step that is under way.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// One context of a kubeconfig.
pub struct Connection {
    pub context: String,
    pub cluster: Cluster,
    pub user: AuthInfo,
    pub client: Client,
}

impl Connection {
    pub async fn open(kubeconfig: &Kubeconfig, context: Option<&str>) -> anyhow::Result<Self> {
        let context = context
            .or(kubeconfig.current_context.as_deref())
            .context("the kubeconfig has no current context; name one")?;
        let (cluster, user) = embedded::context(kubeconfig, context)?;
        let client =
            Self::client(&cluster, &user).await.with_context(|| format!("cannot use the context {context:?}"))?;
        Ok(Self { context: context.to_owned(), cluster, user, client })
    }

    async fn client(cluster: &Cluster, user: &AuthInfo) -> anyhow::Result<Client> {
        let kubeconfig =
            serde_json::from_value(contexts::kubeconfig([("only".to_owned(), cluster.clone())], "only", user));
        Ok(Client::try_from(config_from_kubeconfig(Ok(kubeconfig?)).await?)?)
    }

    pub fn api(&self, api_version: &str, kind: &str) -> ObjectApi {
        ObjectApi::new(&self.client, resource(api_version, kind))
    }

    /// The UID of `kube-system`, by which a cluster is told from all others.
    pub async fn cluster_uid(&self) -> anyhow::Result<String> {
        let namespace = self.api("v1", "Namespace").fetch(&Key::new("", "kube-system")).await;
        let namespace = namespace.with_context(|| format!("cannot reach the context {:?}", self.context))?;
        Ok(namespace.and_then(|namespace| namespace.metadata.uid.clone()).unwrap_or_default())
    }
}

/// A GET, or with a body a POST.
async fn ask(client: &Client, path: &str, body: Option<Value>, as_user: Option<&str>) -> Result<Value, CallError> {
    let mut request = http::Request::builder().uri(path).method(if body.is_some() { "POST" } else { "GET" });
    if let Some(user) = as_user {
        request = request.header("impersonate-user", user);
    }
    let request = request
        .header("content-type", "application/json")
        .body(body.map(|it| it.to_string().into_bytes()).unwrap_or_default());
    call(client.request(request.map_err(|error| CallError::refused(error.to_string()))?)).await
}

/// The hub, as the caller.
pub struct Hub {
    pub connection: Connection,
    pub namespace: String,
    kubeconfig: Kubeconfig,
}

impl Hub {
    pub async fn open(kubeconfig: Option<&Path>, context: Option<&str>, namespace: &str) -> anyhow::Result<Self> {
        let kubeconfig = read_kubeconfig(kubeconfig)?;
        Ok(Self {
            connection: Connection::open(&kubeconfig, context).await?,
            namespace: namespace.to_owned(),
            kubeconfig,
        })
    }

    fn member_kubeconfig(&self, file: Option<&PathBuf>) -> anyhow::Result<Kubeconfig> {
        file.map_or_else(|| Ok(self.kubeconfig.clone()), |file| read_kubeconfig(Some(file)))
    }

    fn member_clusters(&self) -> ObjectApi {
        self.connection.api(API_VERSION, "MemberCluster")
    }

    fn secrets(&self) -> ObjectApi {
        self.connection.api("v1", "Secret")
    }

    async fn list(&self, kind: &str, selector: &str) -> anyhow::Result<Vec<Object>> {
        let context = &self.connection.context;
        self.connection.api(API_VERSION, kind).search("", selector).await.map_err(|error| match error.code() {
            Some(404) => {
                anyhow!("{context:?} has no {kind} CRD; choose the hub with --context, or install flagship there")
            }
            _ => anyhow::Error::new(error).context(format!("cannot list {kind}s on {context:?}")),
        })
    }

    async fn published<T: DeserializeOwned>(&self, name: &str) -> anyhow::Result<Option<T>> {
        let key = Key::new(&self.namespace, name);
        let map = self.connection.api("v1", "ConfigMap").fetch(&key).await;
        let map = map.with_context(|| format!("cannot read the ConfigMap {key} on {:?}", self.connection.context))?;
        Ok(map.and_then(|map| serde_json::from_str(map.text(&format!("/data/{DOCUMENT}"))).ok()))
    }

    /// `None` if no daemon has ever led in this namespace.
    async fn installation(&self) -> anyhow::Result<Option<Installation>> {
        self.published(INFO).await
    }
}

/// A member's `Ready` condition.
struct Readiness<'a> {
    is_ready: bool,
    reason: &'a str,
    message: &'a str,
}

impl<'a> Readiness<'a> {
    fn of(member: &'a Object) -> Self {
        let is_current =
            |it: &&Value| it["type"] == "Ready" && it["observedGeneration"].as_i64() == member.metadata.generation;
        match member.list("/status/conditions").iter().find(is_current) {
            Some(ready) => {
                let [reason, message] = ["reason", "message"].map(|key| ready[key].as_str().unwrap_or_default());
                Self { is_ready: ready["status"] == "True", reason, message }
            }
            None => Self { is_ready: false, reason: "Unknown", message: "no daemon has looked at it" },
        }
    }
}
