//! `flagship kubeconfig`.

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    ResourceExt,
    config::{AuthInfo, Cluster},
};
use serde_json::{Value, json};

use super::{HubClient, Reporter, request_json};
use crate::{
    api::{QUALIFIED_VIEW, installation::Installation},
    k8s::object::set,
    util::error::describe,
};

const API_SERVICE_PATH: &str = "/apis/proxy.flagship.dev/v1alpha1";
const KARMADA_PATH: &str = "/apis/cluster.karmada.io/v1alpha1";
/// The scope of the built-in view of all members.
pub const ALL_MEMBERS: &str = "clusters/*";

/// A kubeconfig with a context for each cluster, of the same name. The first is current.
pub fn kubeconfig(
    clusters: impl IntoIterator<Item = (String, Cluster)>,
    user_name: &str,
    user: &AuthInfo,
    namespace: Option<&str>,
) -> Value {
    let entries = |(name, cluster): (String, Cluster)| {
        let mut context = json!({"cluster": name, "user": user_name});
        set(&mut context, &["namespace"], namespace);
        (json!({"name": name, "cluster": cluster}), json!({"name": name, "context": context}))
    };
    let (clusters, contexts): (Vec<Value>, Vec<Value>) = clusters.into_iter().map(entries).unzip();
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": contexts.first().map(|context| &context["name"]),
        "clusters": clusters, "contexts": contexts, "users": [{"name": user_name, "user": user}],
    })
}

/// How the caller reaches the proxy.
pub struct ProxyRoute {
    /// The server to call, which is the proxy itself or the hub.
    pub cluster: Cluster,
    is_through_hub: bool,
}

impl ProxyRoute {
    /// Chooses `server` if there is one, else the public URL, else the hub's APIService.
    pub async fn find(hub: &HubClient, installation: &Installation, server: Option<&str>) -> Option<Self> {
        if let Some(server) = server.or(installation.proxy.url.as_deref()) {
            let ca = installation.proxy.trust.as_ref().map(|trust| &trust.ca).filter(|ca| !ca.is_empty());
            let ca = ca.map(|ca| BASE64_STANDARD.encode(ca));
            let server = Some(server.trim_end_matches('/').to_owned());
            return Some(Self {
                cluster: Cluster { server, certificate_authority_data: ca, ..Cluster::default() },
                is_through_hub: false,
            });
        }
        request_json(&hub.cluster.client, API_SERVICE_PATH, None, None).await.ok()?;
        Some(Self { cluster: hub.cluster.endpoint.clone(), is_through_hub: true })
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
        let server = cluster.server.as_deref()?.trim_end_matches('/');
        let split = |url: &str| {
            let (rest, name) = url.rsplit_once('/')?;
            match (rest.rsplit_once('/')?, name) {
                ((root, "views"), _) => Some((root.to_owned(), format!("views/{name}"))),
                ((root, "clusters"), "*" | "%2A" | "%2a") => Some((root.to_owned(), ALL_MEMBERS.to_owned())),
                _ => None,
            }
        };
        let under_api = server.strip_suffix("/proxy").and_then(split).and_then(|(root, scope)| {
            let root = [API_SERVICE_PATH, KARMADA_PATH].into_iter().find_map(|path| root.strip_suffix(path))?;
            Some((root.to_owned(), scope))
        });
        let is_through_hub = under_api.is_some();
        let (root, scope) = under_api.or_else(|| split(server))?;
        Some((Self { cluster: Cluster { server: Some(root), ..cluster.clone() }, is_through_hub }, scope))
    }

    /// The `cluster` entry of a context for `scope`.
    pub fn cluster_for(&self, scope: &str) -> Cluster {
        let server =
            self.cluster.server.as_ref().map(|root| format!("{}{}", root.trim_end_matches('/'), self.path(scope)));
        Cluster { server, ..self.cluster.clone() }
    }

    /// The path on that server of `scope`, which is such as `clusters/east`.
    pub fn path(&self, scope: &str) -> String {
        if self.is_through_hub { format!("{API_SERVICE_PATH}/{scope}/proxy") } else { format!("/{scope}") }
    }
}

/// What the user asks of `kubeconfig`.
pub struct KubeconfigOptions {
    /// The members and views to include, or empty for all. A view is written `views/NAME`.
    pub names: Vec<String>,
    /// Includes the members with these labels.
    pub selector: Option<String>,
    pub server: Option<String>,
    pub prefix: String,
}

/// A kubeconfig that reaches members and views through the proxy.
pub async fn run(hub: &HubClient, options: &KubeconfigOptions, warn: Reporter<'_>) -> anyhow::Result<Value> {
    let (route, installation) = ProxyRoute::require(hub, options.server.as_deref()).await?;
    for name in &options.names {
        check_exists(hub, &installation.selector, name).await?;
    }
    let mut names = options.names.clone();
    let qualified = format!("views/{QUALIFIED_VIEW}");
    let is_everything = names.is_empty() && options.selector.is_none();
    if let Some(selector) = &options.selector {
        let members = hub.members(&both(&installation.selector, selector)).await?;
        let members: Vec<_> = members.iter().filter(|member| member.cluster.is_routable()).collect();
        ensure!(!members.is_empty(), "no member has the labels {selector}");
        names.extend(members.iter().map(|member| member.name()));
    } else if is_everything {
        names.push("*".to_owned());
        names.extend(listed_names(hub, &installation.selector, warn).await);
    }

    let context = |name: &String| {
        let scope = if name.starts_with("views/") { name.clone() } else { format!("clusters/{name}") };
        let shown = match &**name {
            "*" => "all",
            "all" => &scope,
            name => name,
        };
        (shown.to_owned(), scope)
    };
    let built_in = is_everything.then(|| (QUALIFIED_VIEW.to_owned(), qualified));
    let mut taken = std::collections::HashSet::new();
    let contexts = names.iter().map(context).chain(built_in).filter(|(name, _)| taken.insert(name.clone()));
    let contexts = contexts.map(|(name, scope)| (format!("{}{name}", options.prefix), route.cluster_for(&scope)));
    let user_name = format!("{}flagship-{}", options.prefix, hub.cluster.context);
    Ok(kubeconfig(contexts, &user_name, &hub.cluster.user, hub.cluster.namespace.as_deref()))
}

/// The label selector that asks for all of two.
pub fn both(first: &str, second: &str) -> String {
    [first, second].into_iter().filter(|selector| !selector.is_empty()).collect::<Vec<_>>().join(",")
}

/// Fails for a name that is neither a member's nor a view's. Somebody who may not list those is taken at their word.
async fn check_exists(hub: &HubClient, selector: &str, name: &str) -> anyhow::Result<()> {
    let (kind, bare) = name.strip_prefix("views/").map_or(("MemberCluster", name), |view| ("ClusterView", view));
    let lacks =
        async |kind| hub.list(kind, selector).await.map(|all| all.iter().all(|one| one.name_any() != bare)).ok();
    if name == "*" || name.strip_prefix("views/") == Some(QUALIFIED_VIEW) || lacks(kind).await != Some(true) {
        return Ok(());
    }
    if kind == "MemberCluster" && (bare == QUALIFIED_VIEW || lacks("ClusterView").await == Some(false)) {
        bail!("{name:?} is a view; write views/{name}");
    }
    bail!("there is no {kind} {bare:?}; `kubectl get memberclusters,clusterviews` lists them")
}

/// The names of the routable members and of the views. A kind that cannot be listed is left out with a warning.
async fn listed_names(hub: &HubClient, selector: &str, warn: Reporter<'_>) -> Vec<String> {
    let leave_out = |error: anyhow::Error| warn(&format!("{}; name those that you need", describe(&*error)));
    let members = hub.members(selector).await.map_err(leave_out).unwrap_or_default();
    let views = hub.list("ClusterView", selector).await.map_err(leave_out).unwrap_or_default();
    let members = members.iter().filter(|member| member.cluster.is_routable()).map(|member| member.name());
    members.chain(views.iter().map(|view| format!("views/{}", view.name_any()))).collect()
}

#[test]
fn a_view_is_recognised_by_any_of_its_urls() {
    let member_url = |server: &str| {
        let (route, scope) = ProxyRoute::of_view(&Cluster { server: Some(server.to_owned()), ..Cluster::default() })?;
        Some(format!("{scope} {}", route.cluster_for("clusters/east").server?))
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
    assert_eq!(["https://a", "https://a/clusters/east", &through_hub].map(member_url), [None, None, None]);
}
