//! `flagship kubeconfig`.

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    ResourceExt,
    config::{AuthInfo, Cluster},
};
use serde_json::{Value, json};

use super::{Hub, Progress, ask};
use crate::{api::installation::Installation, k8s::object::Object, util::error::describe};

const API_SERVICE: &str = "/apis/proxy.flagship.dev/v1alpha1";

/// A context for each cluster, of the same name. The first is current.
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
pub struct Way {
    /// Its server is the proxy's own, or the hub's.
    pub cluster: Cluster,
    is_through_hub: bool,
}

impl Way {
    /// `server` if there is one, else the public URL, else the hub's APIService.
    pub async fn find(hub: &Hub, installation: &Installation, server: Option<&str>) -> Option<Self> {
        if let Some(server) = server.or(installation.proxy.url.as_deref()) {
            let ca = installation.proxy.trust.as_ref().map(|voucher| &voucher.ca).filter(|ca| !ca.is_empty());
            let (server, ca) = (Some(server.trim_end_matches('/').to_owned()), ca.map(|ca| BASE64_STANDARD.encode(ca)));
            return Some(Self {
                cluster: Cluster { server, certificate_authority_data: ca, ..Cluster::default() },
                is_through_hub: false,
            });
        }
        ask(&hub.connection.client, API_SERVICE, None, None).await.ok()?;
        Some(Self { cluster: hub.connection.cluster.clone(), is_through_hub: true })
    }

    /// `scope` is such as `clusters/east`.
    pub fn path(&self, scope: &str) -> String {
        if self.is_through_hub { format!("{API_SERVICE}/{scope}/proxy") } else { format!("/{scope}") }
    }
}

pub struct Options {
    /// Empty for all. A view is written `views/NAME`.
    pub names: Vec<String>,
    pub server: Option<String>,
    pub prefix: String,
}

pub async fn run(hub: &Hub, options: &Options, warn: Progress<'_>) -> anyhow::Result<Value> {
    let installation = hub.installation().await?;
    let installation = installation.with_context(|| {
        format!("no daemon has run in the namespace {}; choose the hub with --context", hub.namespace)
    })?;
    let way = Way::find(hub, &installation, options.server.as_deref()).await;
    let way = way.context("the hub has neither proxy.public_url nor the APIService; set up one, or give --server")?;

    let mut names = options.names.clone();
    if names.is_empty() {
        names.push("*".to_owned());
        let is_reachable = |it: &&Object| {
            it.data["spec"].get("agent").is_none()
                || it.data["spec"].get("secretRef").is_some()
                || it.data["status"]["agent"]["tunnel"] == true
        };
        for (kind, prefix) in [("MemberCluster", ""), ("ClusterView", "views/")] {
            match hub.list(kind, &installation.selector).await {
                Ok(all) => names.extend(all.iter().filter(is_reachable).map(|it| format!("{prefix}{}", it.name_any()))),
                Err(error) => warn(&format!("{}; name those that you need", describe(&*error))),
            }
        }
    }
    let context = |name: &String| {
        let scope = if name.starts_with("views/") { name.clone() } else { format!("clusters/{name}") };
        let shown = match &**name {
            "*" => "all",
            "all" => &scope,
            name => name,
        };
        let server =
            way.cluster.server.as_ref().map(|root| format!("{}{}", root.trim_end_matches('/'), way.path(&scope)));
        (format!("{}{shown}", options.prefix), Cluster { server, ..way.cluster.clone() })
    };
    Ok(kubeconfig(
        names.iter().map(context),
        &format!("{}flagship-{}", options.prefix, hub.connection.context),
        &hub.connection.user,
    ))
}
