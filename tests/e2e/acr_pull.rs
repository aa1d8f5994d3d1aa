//! Pull secrets, against fakes of Azure. The hub has our CRDs, east the published ones if there are any, and west none.

mod identities;
mod node;
mod policies;
mod secrets;

use std::ops::Deref;

use serde_json::{Value, json};
use testbed::{Client, Daemon, azure::Azure, grpc::claims, unbase64};
use tokio::sync::OnceCell;

use crate::world::{Stage, servers, text};

const FINALIZER: &str = "msi-acrpull.microsoft.com";

/// The account `app` exists on the hub and on east.
struct Registry {
    azure: Azure,
    daemon: Daemon,
    stage: Stage,
}

impl Deref for Registry {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

impl Registry {
    async fn start(settings: &[&str]) -> Self {
        static INSTALLED: OnceCell<()> = OnceCell::const_new();
        let install = || async {
            let (all, rbac) = (servers().await, include_str!("../../manifests/components/acr-pull/rbac.yaml"));
            tokio::join!(
                all.east.0.install_crd(
                    "acrpull-v1beta1",
                    "msi-acrpull.microsoft.com/v1beta1/AcrPullBinding",
                    "Namespaced",
                    true
                ),
                all.east.0.install_crd(
                    "acrpull-v1beta2",
                    "acrpull.microsoft.com/v1beta2/AcrPullBinding",
                    "Namespaced",
                    true
                ),
                futures::future::join_all([&all.hub, &all.east, &all.west].map(|server| server.0.apply(rbac))),
            );
        };
        let (stage, azure, _) = tokio::join!(Stage::new(), Azure::start(), INSTALLED.get_or_init(install));
        for site in [&stage.hub, &stage.east] {
            site.create(
                &stage.path("serviceaccounts"),
                &json!({"metadata": {"name": "app"}, "imagePullSecrets": [{"name": "theirs"}]}),
            )
            .await;
        }
        tokio::join!(stage.register(&stage.east), stage.register(&stage.west));
        let own = ["acr_pull.selector=test=$ns", "acr_pull.clusters={hub: true, selector: '!off'}"];
        let all: Vec<String> =
            azure.settings().into_iter().chain(own.iter().chain(settings).map(|&it| it.to_owned())).collect();
        Self { daemon: stage.lead(&all).await, azure, stage }
    }

    /// Creates a binding after merging `spec` into its own, and returns its path.
    async fn bind(&self, cluster: &Client, mut binding: Value, spec: Value) -> String {
        merge(&mut binding["spec"], spec);
        binding["metadata"]["labels"] = json!({"test": self.ns});
        let collection = format!("/apis/{}/namespaces/{}/acrpullbindings", text(&binding["apiVersion"]), self.ns);
        cluster.create(&collection, &binding).await;
        format!("{collection}/{}", text(&binding["metadata"]["name"]))
    }

    /// Waits for a Secret whose password is not `old`, and returns that.
    async fn password(&self, cluster: &Client, secret: &str, old: &str) -> String {
        password_in(
            &cluster
                .until(&self.path(&format!("secrets/{secret}")), |it| ![old, ""].contains(&&*password_in(it)))
                .await,
        )
    }

    /// Who a Secret's password is for, and what it opens.
    async fn rights(&self, cluster: &Client, secret: &str) -> String {
        let claims = claims(&self.password(cluster, secret, "").await);
        ["sub", "aud", "scope"].map(|claim| text(&claims[claim])).join(" ")
    }

    async fn until_attached(&self, cluster: &Client, account: &str, names: &[&str]) {
        let wanted: Vec<Value> = names.iter().map(|name| json!({"name": name})).collect();
        cluster
            .until(&self.path(&format!("serviceaccounts/{account}")), |it| {
                it["imagePullSecrets"].as_array().cloned().unwrap_or_default() == wanted
            })
            .await;
    }
}

fn merge(into: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) if into.is_object() => {
            fields.into_iter().for_each(|(key, value)| merge(&mut into[key], value));
            into.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        }
        other => *into = other,
    }
}

fn old_binding(name: &str) -> Value {
    let spec = json!({"acrServer": "shop.azurecr.io", "serviceAccountName": "app", "managedIdentityClientID": testbed::azure::CLIENT_ID});
    json!({"apiVersion": "msi-acrpull.microsoft.com/v1beta1", "kind": "AcrPullBinding", "metadata": {"name": name}, "spec": spec})
}

fn workload(account: &str) -> Value {
    json!({"auth": {"managedIdentity": null, "workloadIdentity": {"serviceAccountRef": account}}})
}

fn password_in(secret: &Value) -> String {
    let config: Value = unbase64(&secret["data"][".dockerconfigjson"]).parse().unwrap_or_default();
    config["auths"]
        .as_object()
        .and_then(|auths| auths.values().next()?["password"].as_str())
        .unwrap_or_default()
        .to_owned()
}

/// Waits until the binding's status has an error with this text, and returns the status.
async fn until_error(cluster: &Client, path: &str, text: &str) -> Value {
    cluster.until(path, |binding| binding["status"]["error"].as_str().is_some_and(|error| error.contains(text))).await["status"].take()
}

async fn until_served(cluster: &Client, path: &str) -> Value {
    cluster
        .until(path, |binding| {
            binding["status"]["tokenExpirationTime"].is_string() && binding["status"]["error"].is_null()
        })
        .await
}
