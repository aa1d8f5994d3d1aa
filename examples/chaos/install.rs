//! The CRDs, the shipped RBAC, and one standing job for each reconciler.

use std::path::Path;

use serde_json::{Value, json};
use testbed::{Client, Cluster, argocd, azure, base64};

pub const NAMESPACE: &str = "flagship-system";
const DAEMON: &str = "system:serviceaccount:flagship-system:flagship";
const AGENT: &str = "system:serviceaccount:flagship-system:flagship-agent";
const SHOOT: &str = "shoot--my--web";
const EVERYWHERE: [&str; 3] = [
    include_str!("../../manifests/components/acr-pull/rbac.yaml"),
    include_str!("../../manifests/components/csr-approver/rbac.yaml"),
    include_str!("../../manifests/member/token-minting.yaml"),
];
const ON_THE_HUB: [&str; 4] = [
    include_str!("../../manifests/components/token-requestor/rbac.yaml"),
    include_str!("../../manifests/components/gardener/rbac.yaml"),
    include_str!("../../manifests/components/importers/rbac.yaml"),
    "{apiVersion: flagship.dev/v1alpha1, kind: ClusterView, metadata: {name: warn}, spec: {selector: {matchLabels: {role: real}}}}
---
{apiVersion: flagship.dev/v1alpha1, kind: ClusterView, metadata: {name: fail},
 spec: {selector: {matchLabels: {role: real}}, names: Qualified, onMemberFailure: Fail}}",
];

async fn any(cluster: &Cluster) {
    cluster.apply(&EVERYWHERE.join("---\n")).await;
    cluster.create_namespace("chaos").await;
    cluster.create("/api/v1/namespaces/chaos/serviceaccounts", &json!({"metadata": {"name": "app"}})).await;
}

async fn member(cluster: &Cluster) {
    tokio::join!(
        any(cluster),
        cluster.install_crd("acrpull-v1beta1", "msi-acrpull.microsoft.com/v1beta1/AcrPullBinding", "Namespaced", true),
        cluster.install_crd("acrpull-v1beta2", "acrpull.microsoft.com/v1beta2/AcrPullBinding", "Namespaced", true),
    );
}

pub async fn hub(hub: &Cluster, flagship: &Path) {
    hub.prepare_as_hub(flagship).await;
    let (manifests, managed) = (ON_THE_HUB.join("---\n"), "resources.gardener.cloud/v1alpha1/ManagedResource");
    tokio::join!(
        any(hub),
        hub.apply(&manifests),
        argocd::prepare_hub(hub),
        hub.install_crd("gardener-cluster", "extensions.gardener.cloud/v1alpha1/Cluster", "Cluster", false),
        hub.install_crd("gardener-extension", "extensions.gardener.cloud/v1alpha1/Extension", "Namespaced", true),
        hub.install_crd("gardener-managedresource", managed, "Namespaced", true),
        futures::future::join_all(["west", "stock", "imports", SHOOT].map(|name| hub.create_namespace(name))),
    );
    tokio::join!(
        hub.bind(Some(SHOOT), "flagship-token-secrets", "User", DAEMON),
        hub.bind(Some("imports"), "flagship-import-argocd", "User", DAEMON),
    );
}

/// Returns the hub's token. East is also the shoot, the imported cluster, the Fleet manager and the stock agent's.
pub async fn east(east: &Cluster) -> String {
    let token = east.prepare_as_member().await;
    tokio::join!(
        member(east),
        argocd::install_crds(east),
        east.create_namespace("clusters"),
        east.install_crd("fleet-cluster", "fleet.cattle.io/v1alpha1/Cluster", "Namespaced", true),
    );
    token
}

/// Returns the agent's token.
pub async fn west(west: &Cluster) -> String {
    let token = argocd::prepare_member(west).await;
    member(west).await;
    let roles = ["flagship-acr-pull", "flagship-csr-approver", "flagship-token-requestor"];
    tokio::join!(
        west.bind(None, "cluster-admin", "Group", "fleet-admins"),
        futures::future::join_all(roles.map(|role| west.bind(None, role, "User", AGENT))),
    );
    token
}

/// The `stringData` of an Argo CD cluster Secret.
pub fn cluster_secret(server: &Client, token: &str) -> Value {
    let config = json!({"bearerToken": token, "tlsClientConfig": {"caData": base64(&server.ca)}});
    json!({"name": "east", "server": server.url(), "config": config.to_string()})
}

fn token_request(name: &str, member: &str, namespace: &str, account: &str) -> Value {
    let labels =
        json!({"resources.gardener.cloud/purpose": "token-requestor", "resources.gardener.cloud/class": "shoot"});
    let annotations = json!({
        "flagship.dev/mint-on": member,
        "serviceaccount.resources.gardener.cloud/name": account,
        "serviceaccount.resources.gardener.cloud/namespace": namespace,
    });
    json!({"metadata": {"name": name, "labels": labels, "annotations": annotations}})
}

pub async fn work(hub: &Cluster, east: &Cluster, west: &Cluster) {
    let secrets = format!("/api/v1/namespaces/{NAMESPACE}/secrets");
    hub.patch(&format!("{secrets}/east"), &token_request("east", "east", NAMESPACE, "flagship-hub")).await;
    for member in ["east", "west"] {
        hub.create(&secrets, &token_request(&format!("token-{member}"), member, "chaos", "deployer")).await;
    }
    for cluster in [hub, east, west] {
        cluster
            .create("/apis/acrpull.microsoft.com/v1beta2/namespaces/chaos/acrpullbindings", &azure::binding("web"))
            .await;
    }
    let metadata = json!({"name": "east", "labels": {"argocd.argoproj.io/secret-type": "cluster"}});
    let data = cluster_secret(east, &east.token(NAMESPACE, "flagship-hub", 86_400).await);
    hub.create("/api/v1/namespaces/imports/secrets", &json!({"metadata": metadata, "stringData": data})).await;
    add_shoot(hub, east).await;
}

async fn add_shoot(hub: &Cluster, east: &Cluster) {
    let (api, kubeconfig) = ("extensions.gardener.cloud/v1alpha1", east.with_token("").kubeconfig().to_string());
    let generic = json!({"metadata": {"name": "generic-token-kubeconfig"}, "stringData": {"kubeconfig": kubeconfig}});
    hub.create(&format!("/api/v1/namespaces/{SHOOT}/secrets"), &generic).await;
    let status = json!({"advertisedAddresses": [{"name": "external", "url": east.url()}]});
    let shoot = json!({"metadata": {"name": "web"}, "spec": {"region": "eu"}, "status": status});
    let object = |kind, spec| json!({"apiVersion": api, "kind": kind, "metadata": {"name": SHOOT}, "spec": spec});
    let cluster = object("Cluster", json!({"cloudProfile": {}, "seed": {"metadata": {"name": "one"}}, "shoot": shoot}));
    hub.create(&format!("/apis/{api}/clusters"), &cluster).await;
    let extension = object("Extension", json!({"type": "shoot-fleet-agent"}));
    hub.create(&format!("/apis/{api}/namespaces/{SHOOT}/extensions"), &extension).await;

    // What Gardener's resource manager would do.
    let name = "extension-shoot-fleet-agent-shoot";
    let path = format!("/apis/resources.gardener.cloud/v1alpha1/namespaces/{SHOOT}/managedresources/{name}");
    let generation = hub.until(&path, |_| true).await["metadata"]["generation"].take();
    let manifests = hub.get(&format!("/api/v1/namespaces/{SHOOT}/secrets/{name}")).await.ok();
    east.apply(&testbed::unbase64(&manifests["data"]["rbac.yaml"])).await;
    let time = "2026-01-01T00:00:00Z";
    let holds = |kind| json!({"type": kind, "status": "True", "reason": "Done", "message": "", "lastTransitionTime": time, "lastUpdateTime": time});
    let conditions = ["ResourcesApplied", "ResourcesHealthy"].map(holds);
    hub.patch(
        &format!("{path}/status"),
        &json!({"status": {"observedGeneration": generation, "conditions": conditions}}),
    )
    .await;
}
