//! The admission policies, on a cluster where flagship has no other module's rights until the test gives them.

use testbed::{Cluster, Etcd, Reply, azure::binding, eventually, expect};

use super::*;
use crate::{
    token_requestor::{MINTING_RBAC, PREFIX},
    world::{DAEMON_ACCOUNT, flagship},
};

const SHOP: &str = "/api/v1/namespaces/shop";

fn is_denied(reply: &Reply) -> bool {
    reply.code == 403 && reply.failure(403).contains("ValidatingAdmissionPolicy 'flagship-acr-pull-")
}

async fn create_secret(client: &Client, namespace: &str) -> Reply {
    let secret = json!({"metadata": {"name": "acr-pull-fake"}, "type": "Opaque"});
    client.send("POST", &format!("/api/v1/namespaces/{namespace}/secrets?dryRun=All"), &secret).await
}

#[tokio::test]
async fn the_policies_confine_the_module_and_leave_the_others_their_own_writes() {
    let (etcd, azure) = (Etcd::start(), Azure::start().await);
    let cluster = Cluster::start("confined", &etcd, &[]).await;
    let accounts = [cluster.prepare_as_hub(flagship()).await, cluster.prepare_as_member().await];
    let [daemon_account, member_account] = accounts.map(|token| cluster.with_token(&token));
    for manifests in [
        include_str!("../../../manifests/components/acr-pull/rbac.yaml"),
        include_str!("../../../manifests/components/acr-pull/policies.yaml"),
        include_str!("../../../manifests/components/token-requestor/rbac.yaml"),
    ] {
        cluster.apply(manifests).await;
    }
    tokio::join!(cluster.create_namespace("shop"), cluster.create_namespace("argocd"));
    let app = json!({"metadata": {"name": "app"}, "imagePullSecrets": [{"name": "theirs"}]});
    let app = cluster.create(&format!("{SHOP}/serviceaccounts"), &app).await;
    let theirs = json!({"metadata": {"name": "theirs"}, "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}});
    let theirs = cluster.create(&format!("{SHOP}/secrets"), &theirs).await;

    let changed = |change: Value| {
        let mut app = app.clone();
        merge(&mut app, change);
        app
    };
    let forbidden = [
        ("POST", "secrets", json!({"metadata": {"name": "acr-pull-fake"}})),
        ("PUT", "secrets/theirs", theirs),
        ("DELETE", "secrets/theirs", json!({"dryRun": ["All"]})),
        ("POST", "serviceaccounts/app/token", json!({"spec": {}})),
        ("POST", "serviceaccounts/app/token", json!({"spec": {"audiences": ["api://AzureCRTokenExchange", "vault"]}})),
        ("PUT", "serviceaccounts/app", changed(json!({"imagePullSecrets": []}))),
        ("PUT", "serviceaccounts/app", changed(json!({"imagePullSecrets": [{"name": "theirs"}, {"name": "other"}]}))),
        ("PUT", "serviceaccounts/app", changed(json!({"metadata": {"annotations": {"a": "b"}}}))),
    ];
    for (account, (method, path, body)) in
        [&daemon_account, &member_account].into_iter().flat_map(|account| forbidden.iter().map(move |it| (account, it)))
    {
        eventually(&format!("{method} {path} to be denied"), async || {
            let reply = account.send(method, &format!("{SHOP}/{path}?dryRun=All"), body).await;
            expect(is_denied(&reply), reply)
        })
        .await;
    }
    let own_token = "/api/v1/namespaces/flagship-system/serviceaccounts/flagship-hub/token";
    member_account.create(own_token, &json!({"spec": {}})).await;

    // The module does all its work, with either kind of identity, and the proxy makes its CA.
    let own = ["token_requestor.enabled=true", "token_requestor.namespaces={shop: {hub: true, accounts: [shop/*]}}"];
    cluster.bind(Some("shop"), "flagship-token-secrets", "User", DAEMON_ACCOUNT).await;
    let daemon = Daemon::spawn(
        flagship(),
        &daemon_account,
        "flagship-system",
        &[azure.settings(), own.map(String::from).into()].concat(),
    );
    daemon.ready().await;
    azure.federate("client", &cluster, "shop", "app");
    let mut federated = binding("federated");
    let identity = json!({"serviceAccountRef": "app", "clientID": "client", "tenantID": testbed::azure::TENANT});
    federated["spec"]["auth"] = json!({"workloadIdentity": identity});
    for binding in [old_binding("old"), federated] {
        let collection = format!("/apis/{}/namespaces/shop/acrpullbindings", text(&binding["apiVersion"]));
        let path = format!("{collection}/{}", text(&cluster.create(&collection, &binding).await["metadata"]["name"]));
        until_served(&cluster, &path).await;
        cluster.delete(&path).await;
        cluster.until_gone(&path).await;
    }
    assert_eq!(
        cluster.get(&format!("{SHOP}/serviceaccounts/app")).await.ok()["imagePullSecrets"],
        app["imagePullSecrets"]
    );

    let until_allowed = async |namespace: &str| {
        eventually(namespace, async || expect(create_secret(&daemon_account, namespace).await.code == 201, "denied"))
            .await;
    };
    cluster.apply(include_str!("../../../manifests/components/argocd/rbac.yaml")).await;
    until_allowed("argocd").await;
    assert!(is_denied(&create_secret(&daemon_account, "shop").await));

    let marker =
        json!({"apiGroups": ["flagship.dev"], "resources": ["tokens"], "resourceNames": ["app"], "verbs": ["mint"]});
    cluster.allow(Some("shop"), DAEMON_ACCOUNT, marker).await;
    eventually("a marked token", async || {
        let reply =
            daemon_account.send("POST", &format!("{SHOP}/serviceaccounts/app/token"), &json!({"spec": {}})).await;
        expect(reply.code == 201, reply.code)
    })
    .await;

    cluster.apply(MINTING_RBAC).await;
    let labels =
        json!({"resources.gardener.cloud/purpose": "token-requestor", "resources.gardener.cloud/class": "flagship"});
    let annotations =
        json!({"flagship.dev/mint-on": "_hub", format!("{PREFIX}name"): "ci", format!("{PREFIX}namespace"): "shop"});
    cluster
        .create(
            &format!("{SHOP}/secrets"),
            &json!({"metadata": {"name": "ci", "labels": labels, "annotations": annotations}}),
        )
        .await;
    cluster.until(&format!("{SHOP}/secrets/ci"), |secret| secret["data"]["token"].is_string()).await;

    cluster.delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/flagship-token-requestor").await;
    eventually("the right to go", async || expect(is_denied(&create_secret(&daemon_account, "shop").await), "allowed"))
        .await;
    cluster.apply(include_str!("../../../manifests/components/gardener/rbac.yaml")).await;
    until_allowed("shop").await;
}
