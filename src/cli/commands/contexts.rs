//! `flagship kubeconfig`.

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    ResourceExt,
    config::{AuthInfo, Cluster},
};
use serde_json::{Value, json};

use super::{HubClient, Reporter, request_json};
use crate::{api::installation::Installation, util::error::describe};

const API_SERVICE_PATH: &str = "/apis/proxy.flagship.dev/v1alpha1";

/// A kubeconfig with a context for each cluster, of the same name. The first is current.
pub fn kubeconfig(clusters: impl IntoIterator<Item = (String, Cluster)>, user_name: &str, user: &AuthInfo) -> Value {
    let entries = |(name, cluster): (String, Cluster)| {
        (
            json!({"name": name, "cluster": cluster}),
            json!({"name": name, "context": {"cluster": name, "user": user_name}}),
        )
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

    /// The path on that server of `scope`, which is such as `clusters/east`.
    pub fn path(&self, scope: &str) -> String {
        if self.is_through_hub { format!("{API_SERVICE_PATH}/{scope}/proxy") } else { format!("/{scope}") }
    }
}

/// What the user asks of `kubeconfig`.
pub struct KubeconfigOptions {
    /// The members and views to include, or empty for all. A view is written `views/NAME`.
    pub names: Vec<String>,
    pub server: Option<String>,
    pub prefix: String,
}

/// A kubeconfig that reaches members and views through the proxy.
pub async fn run(hub: &HubClient, options: &KubeconfigOptions, warn: Reporter<'_>) -> anyhow::Result<Value> {
    let installation = hub.installation().await?;
    let installation = installation.with_context(|| {
        format!("no daemon has run in the namespace {}; choose the hub with --context", hub.namespace)
    })?;
    let route = ProxyRoute::find(hub, &installation, options.server.as_deref()).await;
    let route =
        route.context("the hub has neither proxy.public_url nor the APIService; set up one, or give --server")?;

    let mut names = options.names.clone();
    if names.is_empty() {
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
        let server =
            route.cluster.server.as_ref().map(|root| format!("{}{}", root.trim_end_matches('/'), route.path(&scope)));
        (format!("{}{shown}", options.prefix), Cluster { server, ..route.cluster.clone() })
    };
    Ok(kubeconfig(
        names.iter().map(context),
        &format!("{}flagship-{}", options.prefix, hub.cluster.context),
        &hub.cluster.user,
    ))
}

/// The names of the routable members and of the views. A kind that cannot be listed is left out with a warning.
async fn listed_names(hub: &HubClient, selector: &str, warn: Reporter<'_>) -> Vec<String> {
    let leave_out = |error: anyhow::Error| warn(&format!("{}; name those that you need", describe(&*error)));
    let members = hub.members(selector).await.map_err(leave_out).unwrap_or_default();
    let views = hub.list("ClusterView", selector).await.map_err(leave_out).unwrap_or_default();
    let members = members.iter().filter(|member| member.cluster.is_routable()).map(|member| member.name());
    members.chain(views.iter().map(|view| format!("views/{}", view.name_any()))).collect()
}
