//! The ways to the proxy, and the kubeconfig contexts that take them.

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::Client;
use serde_json::{Value, json};

use super::{HubClient, Impersonation, request_json};
use crate::{
    api::{
        installation::Installation,
        reach::{MINE, REACH_PATH, Reach},
    },
    k8s::{
        error::CallError,
        kubeconfig::model::{Cluster, User, written},
        object::set,
    },
};

const API_SERVICE_PATH: &str = "/apis/proxy.flagship.dev/v1alpha1";
const KARMADA_PATH: &str = "/apis/cluster.karmada.io/v1alpha1";
/// The scope of the built-in view of all members.
pub const ALL_MEMBERS: &str = "clusters/*";

/// A kubeconfig with a context for each cluster, of the same name. The first is current.
pub fn kubeconfig(
    clusters: impl IntoIterator<Item = (String, Cluster)>,
    user_name: &str,
    user: &User,
    namespace: Option<&str>,
) -> Value {
    let entries = |(name, cluster): (String, Cluster)| {
        let mut context = json!({"cluster": name, "user": user_name});
        set(&mut context, &["namespace"], namespace);
        (json!({"name": name, "cluster": written(&cluster)}), json!({"name": name, "context": context}))
    };
    let (clusters, contexts): (Vec<Value>, Vec<Value>) = clusters.into_iter().map(entries).unzip();
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": contexts.first().map(|context| &context["name"]),
        "clusters": clusters, "contexts": contexts, "users": [{"name": user_name, "user": written(user)}],
    })
}

/// How the caller reaches the proxy.
pub struct ProxyRoute {
    /// The server to call, which is the proxy itself or the hub.
    pub cluster: Cluster,
    is_through_hub: bool,
    /// Whether members are reached below `mine`, where the hub asks for no right of its own.
    is_by_grant: bool,
}

impl ProxyRoute {
    /// Chooses `server` if there is one, else the public URL, else the hub's APIService.
    pub async fn find(hub: &HubClient, installation: &Installation, server: Option<&str>) -> Option<Self> {
        if let Some(server) = server.or(installation.proxy.url.as_deref()) {
            let ca =
                installation.proxy.trust.as_ref().map(|trust| BASE64_STANDARD.encode(&trust.ca)).unwrap_or_default();
            let scheme = if server.contains("://") { "" } else { "https://" };
            let server = format!("{scheme}{}", server.trim_end_matches('/'));
            return Some(Self {
                cluster: Cluster { server, certificate_authority_data: ca, ..Cluster::default() },
                is_through_hub: false,
                is_by_grant: false,
            });
        }
        request_json(&hub.cluster.client, API_SERVICE_PATH, None, None).await.ok()?;
        Some(Self { cluster: hub.cluster.endpoint.clone(), is_through_hub: true, is_by_grant: false })
    }

    /// Like [`find`](Self::find), for a hub that has to have a way to its proxy.
    pub async fn require(hub: &HubClient, server: Option<&str>) -> anyhow::Result<(Self, Installation)> {
        let installation = hub.installation().await?.with_context(|| {
            format!("no daemon has run in the namespace {}; choose the hub with --context", hub.namespace)
        })?;
        let route = Self::find(hub, &installation, server).await;
        let missing = "the hub has neither proxy.public_url nor the APIService; set up one, or give --server";
        Ok((route.context(missing)?, installation))
    }

    /// The route and the scope of a `cluster` whose server is a view.
    pub fn of_view(cluster: &Cluster) -> Option<(Self, String)> {
        let server = cluster.server.trim_end_matches('/');
        let split = |url: &str| {
            let (rest, name) = url.rsplit_once('/')?;
            match (rest.rsplit_once('/')?, name) {
                ((root, MINE), "*" | "%2A" | "%2a") => Some((root.to_owned(), MINE.to_owned())),
                ((root, "views"), _) => Some((root.to_owned(), format!("views/{name}"))),
                ((root, "clusters"), "*" | "%2A" | "%2a") => Some((root.to_owned(), ALL_MEMBERS.to_owned())),
                (_, MINE) if !rest.ends_with("/clusters") && !rest.ends_with('/') => {
                    Some((rest.to_owned(), MINE.to_owned()))
                }
                _ => None,
            }
        };
        let under_api = server.strip_suffix("/proxy").and_then(split).and_then(|(root, scope)| {
            let root = [API_SERVICE_PATH, KARMADA_PATH].into_iter().find_map(|path| root.strip_suffix(path))?;
            Some((root.to_owned(), scope))
        });
        let is_through_hub = under_api.is_some();
        let (root, scope) = under_api.or_else(|| split(server))?;
        let cluster = Cluster { server: root, ..cluster.clone() };
        Some((Self { cluster, is_through_hub, is_by_grant: scope == MINE }, scope))
    }

    /// The `cluster` entry of a context for `scope`.
    pub fn cluster_for(&self, scope: &str) -> Cluster {
        let server = format!("{}{}", self.cluster.server.trim_end_matches('/'), self.path(scope));
        Cluster { server, ..self.cluster.clone() }
    }

    /// The path on that server of `scope`, which is such as `clusters/east`.
    pub fn path(&self, scope: &str) -> String {
        match scope.strip_prefix("clusters/") {
            _ if !self.is_through_hub => format!("/{scope}"),
            _ if scope == MINE => format!("{API_SERVICE_PATH}/{MINE}/*/proxy"),
            Some(member) if self.is_by_grant && scope != ALL_MEMBERS => {
                format!("{API_SERVICE_PATH}/{MINE}/{member}/proxy")
            }
            _ => format!("{API_SERVICE_PATH}/{scope}/proxy"),
        }
    }

    /// The same route, for somebody who may have no right on the hub but their grants.
    pub fn by_grant(self) -> Self {
        Self { is_by_grant: true, ..self }
    }

    /// Asks the proxy what the caller may use, or the user that they impersonate.
    pub async fn reach(&self, client: &Client, as_user: Option<&Impersonation>) -> Result<Reach, CallError> {
        let reach = request_json(client, &(self.path(MINE) + REACH_PATH), None, as_user).await?;
        serde_json::from_value(reach).map_err(|_| CallError::refused("it did not answer as flagship's proxy does"))
    }
}

/// The label selector that asks for all of two.
pub fn both(first: &str, second: &str) -> String {
    [first, second].into_iter().filter(|selector| !selector.is_empty()).collect::<Vec<_>>().join(",")
}

#[test]
fn a_view_is_recognised_by_any_of_its_urls() {
    let member_url = |server: &str| {
        let (route, scope) = ProxyRoute::of_view(&Cluster { server: server.to_owned(), ..Cluster::default() })?;
        Some(format!("{scope} {}", route.cluster_for("clusters/east").server))
    };
    let through_hub = format!("https://a{API_SERVICE_PATH}/clusters/east/proxy");
    assert_eq!(member_url("https://a/b/views/proxy/").unwrap(), "views/proxy https://a/b/clusters/east");
    assert_eq!(
        member_url(&format!("https://a{API_SERVICE_PATH}/views/v/proxy")),
        Some(format!("views/v {through_hub}"))
    );
    assert_eq!(
        member_url(&format!("https://a{KARMADA_PATH}/clusters/%2A/proxy")),
        Some(format!("clusters/* {through_hub}"))
    );
    assert_eq!(member_url("https://a/mine").unwrap(), "mine https://a/clusters/east");
    assert_eq!(
        member_url(&format!("https://a{API_SERVICE_PATH}/mine/*/proxy")),
        Some(format!("mine https://a{API_SERVICE_PATH}/mine/east/proxy"))
    );
    assert_eq!(["https://mine", "https://a/clusters/mine"].map(member_url), [None, None]);
    assert_eq!(["https://a", "https://a/clusters/east", &through_hub].map(member_url), [None, None, None]);
}
