//! What the commands for operators do. They act with the caller's own credentials, and learn about the daemon only from
//! hub objects, so they need no way to its pods.

pub mod compare;
pub mod contexts;
pub mod doctor;
pub mod each;
pub mod join;
pub mod kubeconfig;
pub mod leave;
mod manifests;
mod member_clusters;
pub mod proxy_client;
pub mod status;

use std::{path::Path, sync::Arc};

use anyhow::{Context, anyhow};
use http::{Method, header};
use kube::Client;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::member_clusters::ListedMember;
use crate::{
    api::{
        API_VERSION,
        installation::{DOCUMENT, INFO, Installation},
    },
    k8s::{
        client::client_over_transport,
        error::{CallError, call},
        kubeconfig::{
            files::read_kubeconfig,
            login::connect,
            model::{self, Cluster, Kubeconfig, User},
        },
        object::{Key, Object, ObjectExt},
        object_api::{ObjectApi, resource},
    },
    net::{dial::DialConfig, transport::Transport},
};

const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

/// A function that shows the user one line, such as a step that is under way.
pub type Reporter<'a> = &'a (dyn Fn(&str) + Sync);

/// A client for one context of a kubeconfig.
#[derive(Clone)]
pub struct ContextClient {
    pub context: String,
    /// The `cluster` entry of the context: its server and CA.
    pub endpoint: Cluster,
    pub user: User,
    /// The namespace of the context, if it has one.
    pub namespace: Option<String>,
    pub client: Client,
}

impl ContextClient {
    /// Opens `context`, or else the current one.
    pub async fn open(kubeconfig: &Kubeconfig, context: Option<&str>) -> anyhow::Result<Self> {
        let model::Context { name, cluster, user, namespace } = kubeconfig.context(context)?;
        let client = build_client(&cluster, &user).await.with_context(|| format!("cannot use the context {name:?}"))?;
        Ok(Self { context: name, endpoint: cluster, user, namespace, client })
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

/// A client of `cluster` that has logged in as `user`, so that a slow login is no part of any request's deadline.
async fn build_client(cluster: &Cluster, user: &User) -> anyhow::Result<Client> {
    let transport = connect(cluster, user, Arc::new(DialConfig::unrestricted()))?;
    transport.log_in().await?;
    Ok(client_over_transport(Arc::new(transport)))
}

/// A user of the hub to act as, as with `kubectl --as` and `--as-group`.
#[derive(Clone)]
pub struct Impersonation {
    pub user: String,
    pub groups: Vec<String>,
}

/// Sends a GET, or with a body a POST, and returns the reply.
async fn request_json(
    client: &Client,
    path: &str,
    body: Option<Value>,
    as_user: Option<&Impersonation>,
) -> Result<Value, CallError> {
    let method = if body.is_some() { Method::POST } else { Method::GET };
    let mut request = http::Request::builder().uri(path).method(method);
    if let Some(Impersonation { user, groups }) = as_user {
        request = request.header("impersonate-user", user);
        request = groups.iter().fold(request, |request, group| request.header("impersonate-group", group));
    }
    let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
    let request = request.header(header::CONTENT_TYPE, "application/json").body(body);
    call(client.request(request.map_err(|error| CallError::refused(error.to_string()))?)).await
}

/// The `userInfo` of a SelfSubjectReview, from the API server at the path `prefix`.
async fn who_am_i(client: &Client, prefix: &str, as_user: Option<&Impersonation>) -> Result<Value, CallError> {
    let path = format!("{prefix}{WHO_AM_I}");
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let review = request_json(client, &path, Some(review), as_user).await?;
    Ok(review["status"]["userInfo"].clone())
}

/// A client of the hub with the caller's credentials.
pub struct HubClient {
    pub cluster: ContextClient,
    /// The namespace in which the daemon runs.
    pub namespace: String,
    kubeconfig: Kubeconfig,
}

impl HubClient {
    pub async fn open(kubeconfig: Option<&Path>, context: Option<&str>, namespace: &str) -> anyhow::Result<Self> {
        let kubeconfig = read_kubeconfig(kubeconfig)?;
        Ok(Self {
            cluster: ContextClient::open(&kubeconfig, context).await?,
            namespace: namespace.to_owned(),
            kubeconfig,
        })
    }

    /// The kubeconfig with members' contexts: `file`, or else the hub's.
    fn member_kubeconfig(&self, file: Option<&Path>) -> anyhow::Result<Kubeconfig> {
        file.map_or_else(|| Ok(self.kubeconfig.clone()), |file| read_kubeconfig(Some(file)))
    }

    fn member_clusters(&self) -> ObjectApi {
        self.cluster.api(API_VERSION, "MemberCluster")
    }

    fn secrets(&self) -> ObjectApi {
        self.cluster.api("v1", "Secret")
    }

    /// The groups that are cluster-admin on the hub.
    async fn admin_groups(&self) -> Result<Vec<String>, CallError> {
        let bindings = self.cluster.api("rbac.authorization.k8s.io/v1", "ClusterRoleBinding").search("", "").await?;
        Ok(crate::api::admins::hub_groups(&bindings))
    }

    /// The MemberClusters that match the label `selector`.
    async fn members(&self, selector: &str) -> anyhow::Result<Vec<ListedMember>> {
        Ok(self.list("MemberCluster", selector).await?.into_iter().map(ListedMember::new).collect())
    }

    /// Like [`list`](Self::list), without the objects that this build cannot decode.
    async fn decoded<K: kube::Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
        selector: &str,
    ) -> anyhow::Result<Vec<K>> {
        Ok(self.list(&K::kind(&()), selector).await?.into_iter().filter_map(|object| object.try_parse().ok()).collect())
    }

    /// The objects of one of flagship's own kinds that match the label `selector`.
    async fn list(&self, kind: &str, selector: &str) -> anyhow::Result<Vec<Object>> {
        let context = &self.cluster.context;
        self.cluster.api(API_VERSION, kind).search("", selector).await.map_err(|error| match error.code() {
            Some(404) => {
                anyhow!("{context:?} has no {kind} CRD; choose the hub with --context, or install flagship there")
            }
            _ => anyhow::Error::new(error).context(format!("cannot list {kind}s on {context:?}")),
        })
    }

    /// The document that the leader keeps in the ConfigMap `name`, if there is one that decodes.
    async fn published<T: DeserializeOwned>(&self, name: &str) -> anyhow::Result<Option<T>> {
        let key = Key::new(&self.namespace, name);
        let map = self.cluster.api("v1", "ConfigMap").fetch(&key).await;
        let map = map.with_context(|| format!("cannot read the ConfigMap {key} on {:?}", self.cluster.context))?;
        Ok(map.and_then(|map| serde_json::from_str(map.text(&format!("/data/{DOCUMENT}"))).ok()))
    }

    /// What the daemon says about itself. `None` if no daemon has ever led in this namespace.
    async fn installation(&self) -> anyhow::Result<Option<Installation>> {
        self.published(INFO).await
    }
}
