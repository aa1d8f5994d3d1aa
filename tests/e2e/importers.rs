//! The importers, under the roles that ship with them, and duplicates. The tests play the tools that are imported from.

use std::ops::Deref;

use serde_json::{Value, json};
use testbed::{Client, Cluster, Daemon, Etcd, base64, eventually, expect, unbase64};
use tokio::sync::OnceCell;

use crate::world::{DAEMON_ACCOUNT, MEMBERS, Site, Stage, flagship, restart, servers, text, until_older, version};

const RBAC: &str = include_str!("../../manifests/components/importers/rbac.yaml");
const TOOLS: [&str; 4] = ["capi", "argocd", "fleet", "profile"];

/// Every importer reads the namespaces `a-$ns` and `b-$ns`.
struct Tenants {
    daemon: Daemon,
    stage: Stage,
}

impl Deref for Tenants {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

fn capi_crd(version: &str) -> String {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "clusters.cluster.x-k8s.io"},
        "spec": {
            "group": "cluster.x-k8s.io", "scope": "Namespaced", "names": {"plural": "clusters", "kind": "Cluster"},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    crd.to_string()
}

fn capi_secret(cluster: &str, kubeconfig: &Value) -> Value {
    json!({
        "metadata": {"name": format!("{cluster}-kubeconfig"), "labels": {"cluster.x-k8s.io/cluster-name": cluster}},
        "type": "cluster.x-k8s.io/secret", "stringData": {"value": kubeconfig.to_string()},
    })
}

fn argocd_secret(name: &str, server: &Client, mut config: Value) -> Value {
    config["tlsClientConfig"] = json!({"insecure": false, "caData": base64(&server.ca)});
    json!({
        "metadata": {"name": name, "labels": {"argocd.argoproj.io/secret-type": "cluster"}},
        "stringData": {"name": "shown", "server": server.url(), "config": config.to_string()},
    })
}

fn argocd_for(name: &str, site: &Site) -> Value {
    argocd_secret(name, &site.relayed(), json!({"bearerToken": site.token}))
}

impl Tenants {
    async fn start() -> Self {
        static INSTALLED: OnceCell<()> = OnceCell::const_new();
        let install = || async {
            let (hub, capi) = (&servers().await.hub.0, capi_crd("v1beta2"));
            tokio::join!(
                hub.apply(RBAC),
                hub.apply(&capi),
                hub.install_crd("fleet-cluster", "fleet.cattle.io/v1alpha1/Cluster", "Namespaced", true),
                hub.install_crd("clusterprofile", "multicluster.x-k8s.io/v1alpha1/ClusterProfile", "Namespaced", true),
            );
        };
        let (stage, _) = tokio::join!(Stage::new(), INSTALLED.get_or_init(install));
        stage.hub.bind(Some(&stage.ns), "flagship-importers-own-namespace", "User", DAEMON_ACCOUNT).await;
        for namespace in ["a-$ns", "b-$ns"].map(|it| stage.fill(it)) {
            stage.hub.create_namespace(&namespace).await;
            for tool in TOOLS {
                stage.hub.bind(Some(&namespace), &format!("flagship-import-{tool}"), "User", DAEMON_ACCOUNT).await;
            }
        }
        let rule = "{namespaces: [a-$ns, b-$ns], copy_labels: [region, 'example.com/*'], member_labels: {test: $ns}}";
        let mut settings = TOOLS.map(|tool| format!("importers.{tool}=[{rule}]")).to_vec();
        settings.push("importers.enabled=true".to_owned());
        Self { daemon: stage.lead(&settings).await, stage }
    }

    fn secrets(&self, tenant: &str) -> String {
        format!("/api/v1/namespaces/{tenant}-{}/secrets", self.ns)
    }

    /// Has a new source imported and removed, which follows all earlier changes through the importer's watches.
    async fn pass_sentinel(&self) {
        let member = self.member("argocd-a-$ns--sentinel");
        self.hub.create(&self.secrets("a"), &argocd_for("sentinel", &self.west)).await;
        self.hub.until(&member, |member| member["status"]["conditions"].is_array()).await;
        self.hub.delete(&format!("{}/sentinel", self.secrets("a"))).await;
        self.hub.until_gone(&member).await;
    }

    /// Creates a custom object in `a-$ns`, and returns its path.
    async fn add(&self, api_version: &str, kind: &str, metadata: Value, spec: Value) -> String {
        let path = format!("/apis/{api_version}/namespaces/a-{}/{}s", self.ns, kind.to_lowercase());
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
        format!("{path}/{}", text(&self.hub.create(&path, &object).await["metadata"]["name"]))
    }

    async fn add_fleet(&self, metadata: Value, spec: Value) -> String {
        self.add("fleet.cattle.io/v1alpha1", "Cluster", metadata, spec).await
    }

    async fn add_profile(&self, name: &str, provider: &str, site: &Site, settings: Value) -> String {
        let spec = json!({"clusterManager": {"name": "test"}});
        let path = self.add("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", json!({"name": name}), spec).await;
        let mut cluster = site.relayed().kubeconfig()["clusters"][0]["cluster"].clone();
        cluster["extensions"] = json!([{"name": "client.authentication.k8s.io/exec", "extension": settings}]);
        let status = json!({"status": {"accessProviders": [{"name": provider, "cluster": cluster}]}});
        self.hub.patch(&format!("{path}/status"), &status).await;
        path
    }

    fn member(&self, name: &str) -> String {
        self.fill(&format!("{MEMBERS}/{name}"))
    }

    fn copy(&self, member: &str) -> String {
        self.fill(&self.path(&format!("secrets/import-{member}")))
    }

    /// Waits for the member to exist and have this reason, and returns the message.
    async fn becomes(&self, member: &str, reason: &str) -> String {
        self.hub.until(&self.member(member), |_| true).await;
        self.reason(&self.fill(member), reason).await
    }
}

#[tokio::test]
async fn a_cluster_api_cluster_is_followed_from_creation_to_deletion() {
    let (it, name) = (Tenants::start().await, "capi-a-$ns--web");
    let labels = json!({"env": "prod", "region": "eu", "example.com/tier": "1", "test": "mine"});
    let cluster =
        it.add("cluster.x-k8s.io/v1beta2", "Cluster", json!({"name": "web", "labels": labels}), json!({})).await;
    it.hub.event(&it.fill("a-$ns"), "web", "WaitingForSecret").await;
    assert_eq!(it.hub.get(&it.member(name)).await.code, 404);

    let admin = it.east.with_certificate(it.east.ca.client("admin", "system:masters")).kubeconfig();
    it.hub.create(&it.secrets("a"), &capi_secret("web", &admin)).await;
    it.becomes(name, "Connected").await;
    let proxy = it.daemon.client(&it.hub).await;
    proxy.get(&it.fill(&format!("/clusters/{name}/api/v1/namespaces/$ns"))).await.ok();
    let member = it.hub.get(&it.member(name)).await.ok();
    let expected = json!({
        "region": "eu", "example.com/tier": "1", "test": it.ns, "app.kubernetes.io/managed-by": "flagship",
        "flagship.dev/importer": "capi", "flagship.dev/source-namespace": it.fill("a-$ns"),
    });
    assert_eq!(member["metadata"]["labels"], expected);
    it.hub
        .until(&it.copy(name), |copy| copy["metadata"]["ownerReferences"][0]["uid"] == member["metadata"]["uid"])
        .await;

    it.hub.patch(&it.member(name), &json!({"metadata": {"labels": {"env": "dev"}}})).await;
    it.hub.patch(&cluster, &json!({"metadata": {"labels": {"region": null}}})).await;
    let member = it.hub.until(&it.member(name), |member| member["metadata"]["labels"]["region"].is_null()).await;
    assert_eq!(member["metadata"]["labels"]["env"], "dev", "the administrator's own labels stay");

    let secret = format!("{}/web-kubeconfig", it.secrets("a"));
    it.hub.patch(&secret, &capi_secret("web", &it.east.with_token("revoked").kubeconfig())).await;
    it.becomes(name, "Unauthorized").await;
    it.hub.delete(&secret).await;
    it.assert_has(&it.becomes(name, "InvalidCredential").await, "its Secret a-$ns/web-kubeconfig does not exist");
    it.hub.create(&it.secrets("a"), &capi_secret("web", &admin)).await;
    it.becomes(name, "Connected").await;

    it.hub.delete(&cluster).await;
    it.hub.until_gone(&it.member(name)).await;
    it.hub.until_gone(&it.copy(name)).await;
}

#[tokio::test]
async fn namespaces_stay_apart_and_a_restart_only_removes_what_went_meanwhile() {
    let mut it = Tenants::start().await;
    let (first, second) = ("argocd-a-$ns--web", "argocd-b-$ns--web");
    it.hub.create_namespace(&it.fill("c-$ns")).await;
    for (tenant, site) in [("c", &it.east), ("a", &it.east), ("b", &it.west)] {
        it.hub.create(&it.secrets(tenant), &argocd_for("web", site)).await;
    }
    tokio::join!(it.becomes(first, "Connected"), it.becomes(second, "Connected"));
    assert_eq!(it.hub.get(&it.member("argocd-c-$ns--web")).await.code, 404);
    it.hub.until(&it.copy(first), |copy| copy["metadata"]["ownerReferences"].is_array()).await;
    let kept = [it.member(first), it.copy(first)];
    let versions = async |hub: &Site| [version(&hub.get(&kept[0]).await.ok()), version(&hub.get(&kept[1]).await.ok())];
    let before = versions(&it.hub).await;

    it.daemon.signal("TERM");
    it.daemon.exited().await;
    it.hub.delete(&format!("{}/web", it.secrets("b"))).await;
    it.daemon.restart().await;
    it.hub.until_gone(&it.member(second)).await;
    it.hub.until_gone(&it.copy(second)).await;
    it.pass_sentinel().await;
    assert_eq!(versions(&it.hub).await, before);

    it.hub.delete(&it.member(first)).await;
    it.becomes(first, "Connected").await;
    let unlabelled = json!({"metadata": {"labels": null}});
    it.hub.patch(&format!("{}/web", it.secrets("a")), &unlabelled).await;
    it.hub.until_gone(&it.member(first)).await;
}

#[tokio::test]
async fn fleet_clusters_and_profiles_use_the_secrets_that_they_name() {
    let it = Tenants::start().await;
    let keys = json!({"value": it.east.relayed().kubeconfig().to_string(), "token": it.west.token});
    it.hub.create(&it.secrets("a"), &json!({"metadata": {"name": "access"}, "stringData": keys})).await;
    let fleet = it.add_fleet(json!({"name": "east"}), json!({"kubeConfigSecret": "access"})).await;
    it.add_profile("west", "secretreader", &it.west, json!({"clusterName": "access"})).await;
    tokio::join!(it.becomes("fleet-a-$ns--east", "Connected"), it.becomes("profile-a-$ns--west", "Connected"));

    it.add_profile("east", "kubeconfig-secretreader", &it.east, json!({"name": "access", "key": "value"})).await;
    it.assert_has(&it.becomes("profile-a-$ns--east", "Duplicate").await, "older member fleet-a-$ns--east");
    it.hub.delete(&fleet).await;
    it.becomes("profile-a-$ns--east", "Connected").await;
}

#[tokio::test]
async fn an_unsupported_credential_names_the_join_command_which_then_has_the_last_word() {
    let it = Tenants::start().await;
    let mut kubeconfig = it.east.relayed().kubeconfig();
    it.hub.create(&it.secrets("b"), &capi_secret("theirs", &kubeconfig)).await;
    kubeconfig["users"][0]["user"] = json!({"exec": {"command": "login", "args": ["hunter2"]}});
    it.hub.create(&it.secrets("a"), &capi_secret("exec", &kubeconfig)).await;
    it.add("cluster.x-k8s.io/v1beta2", "Cluster", json!({"name": "exec"}), json!({})).await;
    it.hub
        .create(&it.secrets("a"), &argocd_secret("eks", &it.east, json!({"awsAuthConfig": {"clusterName": "x"}})))
        .await;
    it.add_profile("gke", "google", &it.east, json!({})).await;
    let borrowed = json!({"kubeConfigSecret": "theirs-kubeconfig", "kubeConfigSecretNamespace": it.fill("b-$ns")});
    it.add_fleet(json!({"name": "borrower"}), borrowed).await;
    let source = it.add_fleet(json!({"name": "edge"}), json!({})).await;
    for (name, why) in [
        ("capi-a-$ns--exec", "uses exec"),
        ("argocd-a-$ns--eks", "uses awsAuthConfig"),
        ("profile-a-$ns--gke", "none of its providers"),
        ("fleet-a-$ns--borrower", "secret_namespaces"),
        ("fleet-a-$ns--edge", "Fleet agent"),
    ] {
        let message = it.becomes(name, "UnsupportedCredential").await;
        it.assert_has(&message, why);
        it.assert_has(&message, &format!("`flagship join {name} --member-context CONTEXT`"));
        let copy = it.hub.get(&it.copy(name)).await.ok();
        assert!(copy["data"]["kubeconfig"].is_null() && !unbase64(&copy["data"]["unsupported"]).contains("hunter2"));
    }

    let (name, keys) = ("fleet-a-$ns--edge", json!({"token": it.east.token, "ca.crt": it.east.ca.pem()}));
    let secret = it.fill(&format!("member-{name}"));
    it.hub.create(&it.path("secrets"), &json!({"metadata": {"name": secret}, "stringData": keys})).await;
    let spec = json!({"server": it.east.url(), "secretRef": {"name": secret}});
    let joined = json!({"metadata": {"annotations": {"flagship.dev/joined": "true"}}, "spec": spec});
    it.hub.patch(&it.member(name), &joined).await;
    it.becomes(name, "Connected").await;
    it.hub.until_gone(&it.copy(name)).await;
    it.hub.patch(&source, &json!({"metadata": {"labels": {"region": "eu"}}})).await;
    let member = it.hub.until(&it.member(name), |member| member["metadata"]["labels"]["region"] == "eu").await;
    assert_eq!(member["spec"], spec);
}

#[tokio::test]
async fn what_flagship_wrote_is_skipped_and_what_others_made_is_left_alone() {
    let it = Tenants::start().await;
    let mut ours = argocd_for("ours", &it.east);
    ours["metadata"]["labels"]["app.kubernetes.io/managed-by"] = "flagship".into();
    it.hub.create(&it.secrets("a"), &ours).await;
    it.add_fleet(json!({"name": "shoot", "labels": {"flagship.dev/shoot": "shoot--a--b"}}), json!({})).await;

    let taken = it.fill("argocd-a-$ns--taken");
    it.hub.register(&it.ns, it.metadata(&taken), &it.west, it.west.token).await;
    it.reason(&taken, "Connected").await;
    let before = it.hub.get(&it.member(&taken)).await.ok();
    // The sentinel is the same cluster, and its name would win a tie.
    until_older(&before).await;
    it.hub.create(&it.secrets("a"), &argocd_for("taken", &it.east)).await;
    it.assert_has(&it.hub.event(&it.fill("a-$ns"), "taken", "NotImported").await, "left alone");
    it.hub.delete(&format!("{}/taken", it.secrets("a"))).await;
    it.pass_sentinel().await;
    assert_eq!(it.hub.get(&it.member(&taken)).await.ok(), before);
    for path in [it.member("argocd-a-$ns--ours"), it.member("fleet-a-$ns--shoot"), it.copy(&taken)] {
        assert_eq!(it.hub.get(&path).await.code, 404, "{path}");
    }
}

#[tokio::test]
async fn a_missing_crd_or_right_stops_no_other_importer_and_deletes_nothing() {
    let (hub, east) = (Cluster::start("bare", &Etcd::start(), &[]).await, &servers().await.east);
    let account = hub.with_token(&hub.prepare_as_hub(flagship()).await);
    hub.apply(RBAC).await;
    hub.create_namespace("a").await;
    hub.bind(Some("a"), "flagship-import-argocd", "User", DAEMON_ACCOUNT).await;
    let binding = hub.bind(Some("a"), "flagship-import-capi", "User", DAEMON_ACCOUNT).await;
    let mut settings = TOOLS.map(|tool| format!("importers.{tool}=[{{namespaces: [a]}}]")).to_vec();
    settings.push("importers.enabled=true".to_owned());
    let mut daemon = Daemon::spawn(flagship(), &account, "flagship-system", &settings);
    let synced = |tool| format!("flagship_importer_synced{{importer=\"{tool}\",namespace=\"a\"}}");

    let secrets = "/api/v1/namespaces/a/secrets";
    hub.create(secrets, &argocd_secret("web", &east.0, json!({"bearerToken": east.1}))).await;
    hub.until(&format!("{MEMBERS}/argocd-a--web"), |it| it["status"]["conditions"][0]["reason"] == "Connected").await;
    daemon.logged("waiting for the CRD clusters.cluster.x-k8s.io").await;
    daemon.until_metric(&synced("capi"), Some(0.0)).await;
    assert!(daemon.admin("/", "").await.unwrap().1.contains("a list of capi objects in a"));

    // An older Cluster API, which does not serve the preferred version.
    hub.apply(&capi_crd("v1beta1")).await;
    let cluster = json!({"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": "Cluster", "metadata": {"name": "web"}});
    hub.create("/apis/cluster.x-k8s.io/v1beta1/namespaces/a/clusters", &cluster).await;
    hub.create(secrets, &capi_secret("web", &east.0.with_token(&east.1).kubeconfig())).await;
    let member = format!("{MEMBERS}/capi-a--web");
    let uid = hub.until(&member, |_| true).await["metadata"]["uid"].clone();

    hub.delete(&binding).await;
    restart(&mut daemon).await;
    daemon.until_metric(&synced("argocd"), Some(1.0)).await;
    // The other importer goes on deleting meanwhile.
    hub.delete(&format!("{secrets}/web")).await;
    hub.until_gone(&format!("{MEMBERS}/argocd-a--web")).await;
    assert_eq!(daemon.metric(&synced("capi")).await, Some(0.0));
    assert_eq!(hub.get(&member).await.ok()["metadata"]["uid"], uid);
}

#[tokio::test]
async fn a_duplicate_is_in_no_view_on_any_replica_even_while_the_original_is_down() {
    let stage = Stage::new().await;
    stage.register(&stage.east).await;
    stage.put(&stage.east, &["a"]).await;
    let leader = stage.lead(&["members.probe_interval=1s"]).await;
    // This name would win a tie.
    until_older(&stage.hub.get(&format!("{MEMBERS}/{}", stage.east.name)).await.ok()).await;
    let secret = json!({"token": stage.east.token, "ca.crt": stage.east.ca.pem()});
    let again = stage.add_member("again", json!({"server": stage.east.url()}), secret).await;
    stage.assert_has(&stage.reason(&again, "Duplicate").await, "older member $east");
    let list = format!("/clusters/*{}", stage.path("configmaps"));
    let listed_by = async |daemon: &Daemon| {
        let reply = daemon.client(&stage.hub).await.get(&list).await.json();
        let items = reply["items"].as_array().cloned().unwrap_or_default();
        items.iter().map(|it| text(&it["metadata"]["annotations"]["flagship.dev/cluster"])).collect::<Vec<_>>()
    };
    assert_eq!(listed_by(&leader).await, [&*stage.east.name]);

    stage.lose(&stage.east).await;
    let follower = stage.spawn(&[]);
    follower.ready().await;
    follower.client(&stage.hub).await.get(&format!("/clusters/{again}/version")).await.ok();
    // A member that comes later is probed later.
    stage.register(&stage.west).await;
    follower.until_metric(&stage.fill("flagship_member_up{member=\"$west\"}"), Some(1.0)).await;
    assert!(listed_by(&follower).await.is_empty() && listed_by(&leader).await.is_empty());
    stage.reason(&again, "Duplicate").await;

    stage.hub.delete(&format!("{MEMBERS}/{}", stage.east.name)).await;
    stage.reason(&again, "Connected").await;
    eventually("the follower to agree", async || expect(listed_by(&follower).await == [&*again], "not yet")).await;
}
