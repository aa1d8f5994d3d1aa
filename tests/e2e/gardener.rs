//! Gardener's extension. The hub is the seed, east the shoot and west the Fleet manager. Our own requestor stands in for
//! Gardener's, and the test for its resource manager.

use std::ops::Deref;

use serde_json::{Value, json};
use testbed::{Daemon, Kubectl, azure::jwt, base64, now, unbase64, workloads};
use tokio::sync::OnceCell;

use crate::{
    token_requestor::{self, PREFIX, renew_in},
    world::{DAEMON_ACCOUNT, MEMBERS, Stage, key, restart, servers, text, until_code, until_older, version},
};

const OPERATION: &str = "gardener.cloud/operation";
const TOKEN_EXPIRY: &str = "flagship_gardener_token_expiry_timestamp_seconds";

/// A shoot `web` of the project `my-$ns`. Its Extension has the type `$ns`, which keeps other tests' daemons off it.
struct Seed {
    daemon: Daemon,
    namespace: String,
    stage: Stage,
}

impl Deref for Seed {
    type Target = Stage;

    fn deref(&self) -> &Stage {
        &self.stage
    }
}

impl Seed {
    async fn start(settings: &[&str]) -> Self {
        static INSTALLED: OnceCell<()> = OnceCell::const_new();
        let install = || async {
            let (hub, west) = (&servers().await.hub.0, &servers().await.west.0);
            tokio::join!(
                hub.install_crd("gardener-cluster", "extensions.gardener.cloud/v1alpha1/Cluster", "Cluster", false),
                hub.install_crd(
                    "gardener-extension",
                    "extensions.gardener.cloud/v1alpha1/Extension",
                    "Namespaced",
                    true
                ),
                hub.install_crd(
                    "gardener-managedresource",
                    "resources.gardener.cloud/v1alpha1/ManagedResource",
                    "Namespaced",
                    true
                ),
                west.install_crd("fleet-cluster", "fleet.cattle.io/v1alpha1/Cluster", "Namespaced", true),
                hub.apply(include_str!("../../manifests/components/gardener/rbac.yaml")),
            );
        };
        let (stage, _) = tokio::join!(token_requestor::stage(), INSTALLED.get_or_init(install));
        let namespace = stage.fill("shoot--my-$ns--web");
        stage.hub.create_namespace(&namespace).await;
        stage.hub.bind(Some(&namespace), "flagship-token-secrets", "User", DAEMON_ACCOUNT).await;
        let manager = stage.west.with_port(stage.west.relay.port).kubectl("default").kubeconfig;
        let own = [
            "gardener.enabled=true",
            "gardener.extension_type=$ns",
            "gardener.member_labels={test: $ns}",
            &format!("gardener.fleet={{kubeconfig: {manager:?}, namespace: nowhere, labels: {{from: default}}}}"),
            &format!(
                "gardener.project_fleets={{my-$ns: {{kubeconfig: {manager:?}, namespace: $ns, labels: {{region: configured}}}}}}"
            ),
            "token_requestor.enabled=true",
            "token_requestor.class=shoot",
            "token_requestor.namespaces={shoot--my-$ns--web: {default_member: $east, accounts: [kube-system/*]}}",
        ];
        Self { daemon: stage.lead(&[&own, settings].concat()).await, namespace, stage }
    }

    fn secret(&self, name: &str) -> String {
        self.fill(&format!("/api/v1/namespaces/{}/secrets/{name}", self.namespace))
    }

    fn cluster(&self) -> String {
        format!("/apis/extensions.gardener.cloud/v1alpha1/clusters/{}", self.namespace)
    }

    fn extension(&self) -> String {
        format!("/apis/extensions.gardener.cloud/v1alpha1/namespaces/{}/extensions/agent", self.namespace)
    }

    fn rights(&self) -> String {
        self.fill(&format!(
            "/apis/resources.gardener.cloud/v1alpha1/namespaces/{}/managedresources/extension-$ns-shoot",
            self.namespace
        ))
    }

    fn member(&self) -> String {
        self.fill(&format!("{MEMBERS}/my-$ns--web"))
    }

    /// The Fleet Cluster and its Secret.
    fn in_fleet(&self, name: &str) -> (String, String) {
        (
            format!("/apis/fleet.cattle.io/v1alpha1/namespaces/{}/clusters/{name}", self.ns),
            self.path(&format!("secrets/kubecfg-{name}")),
        )
    }

    async fn create_at(&self, path: &str, kind: &str, spec: Value) {
        let (collection, name) = path.rsplit_once('/').unwrap();
        let object = json!({"apiVersion": "extensions.gardener.cloud/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.hub.create(collection, &object).await;
    }

    /// Its current context is not the first.
    async fn add_generic_kubeconfig(&self, name: &str) {
        let cluster =
            json!({"server": "https://kube-apiserver", "certificate-authority-data": base64(self.east.ca.pem())});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": name,
            "contexts": [{"name": "decoy", "context": {"cluster": "decoy", "user": "decoy"}}, {"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": "decoy", "cluster": {"server": "https://decoy.invalid"}}, {"name": name, "cluster": cluster}],
            "users": [{"name": "decoy", "user": {}}, {"name": name, "user": {"tokenFile": "/var/run/secrets/token"}}],
        });
        let secret = json!({"metadata": {"name": name}, "immutable": true, "stringData": {"kubeconfig": kubeconfig.to_string()}});
        self.hub.create(self.secret("").trim_end_matches('/'), &secret).await;
    }

    async fn add_shoot(&self) {
        let addresses = json!([{"name": "internal", "url": "https://internal.invalid"}, {"name": "external", "url": self.east.url()}]);
        let (metadata, spec) = (
            json!({"name": "web", "namespace": "garden-other"}),
            json!({"region": "eu", "provider": {"type": "aws"}, "purpose": "production"}),
        );
        let shoot = json!({"metadata": metadata, "spec": spec, "status": {"advertisedAddresses": addresses}});
        self.create_at(
            &self.cluster(),
            "Cluster",
            json!({"cloudProfile": {}, "seed": {"metadata": {"name": "one"}}, "shoot": shoot}),
        )
        .await;
        self.add_generic_kubeconfig("generic-token-kubeconfig").await;
    }

    async fn add_extension(&self) {
        self.create_at(&self.extension(), "Extension", json!({"type": self.ns})).await;
    }

    async fn change_shoot(&self, shoot: Value) {
        self.hub.patch(&self.cluster(), &json!({"spec": {"shoot": shoot}})).await;
    }

    async fn apply_rights(&self) {
        let resource = self.hub.until(&self.rights(), |_| true).await;
        let manifests = self.hub.get(&self.secret(&text(&resource["spec"]["secretRefs"][0]["name"]))).await.ok();
        self.east.apply(&unbase64(&manifests["data"]["rbac.yaml"])).await;
        let time = "2026-01-01T00:00:00Z";
        let holds = |kind| json!({"type": kind, "status": "True", "reason": "Done", "message": "", "lastTransitionTime": time, "lastUpdateTime": time});
        let status = json!({"observedGeneration": resource["metadata"]["generation"], "conditions": [holds("ResourcesApplied"), holds("ResourcesHealthy")]});
        self.hub.patch(&format!("{}/status", self.rights()), &json!({"status": status})).await;
    }

    /// Waits for `Type State` and a text in the description, with no operation asked for.
    async fn until_state(&self, state: &str, description: &str) -> Value {
        let holds = |extension: &Value| {
            let last = &extension["status"]["lastOperation"];
            let is_so = last.is_object()
                && format!("{} {}", text(&last["type"]), text(&last["state"])) == state
                && text(&last["description"]).contains(description);
            is_so && extension["metadata"]["annotations"][OPERATION].is_null()
        };
        self.hub.until(&self.extension(), holds).await
    }

    async fn registered() -> Self {
        let seed = Self::start(&[]).await;
        seed.add_shoot().await;
        seed.add_extension().await;
        seed.apply_rights().await;
        seed.until_state("Create Succeeded", "").await;
        seed
    }

    async fn ask(&self, operation: &str) {
        self.hub.patch(&self.extension(), &json!({"metadata": {"annotations": {OPERATION: operation}}})).await;
    }

    /// Has a new Extension answered, which follows all earlier changes through the watch and the queue.
    async fn pass_sentinel(&self) {
        let name = testbed::unique("sentinel");
        let path = format!("/apis/extensions.gardener.cloud/v1alpha1/namespaces/{}/extensions/{name}", self.ns);
        self.create_at(&path, "Extension", json!({"type": self.ns})).await;
        self.hub.until(&path, |extension| extension["status"]["lastOperation"].is_object()).await;
    }

    async fn fleet_kubeconfig(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let read = |secret: &Value| serde_saphyr::from_str::<Value>(&unbase64(&secret["data"]["value"])).unwrap();
        read(&self.west.until(&self.in_fleet("oneweb").1, |secret| holds(&read(secret))).await)
    }
}

#[tokio::test]
async fn an_extension_alone_leads_to_fleet_and_the_merged_list_and_its_deletion_removes_everything() {
    let mut seed = Seed::registered().await;
    let extension = seed.hub.get(&seed.extension()).await.ok();
    assert_eq!(extension["metadata"]["finalizers"], json!([seed.fill("extensions.gardener.cloud/$ns")]));
    assert_eq!(
        (&extension["status"]["observedGeneration"], &extension["status"]["lastOperation"]["progress"]),
        (&json!(1), &json!(100))
    );
    let (cluster, secret) = seed.in_fleet("oneweb");
    let registered = seed.west.get(&cluster).await.ok();
    let labels = json!({"corebundle": "true", "region": "configured", "cluster": "web", "seed": "one", "flagship.dev/shoot": seed.namespace});
    assert_eq!(
        (&registered["metadata"]["labels"], &registered["spec"]["kubeConfigSecret"]),
        (&labels, &json!("kubecfg-oneweb"))
    );

    workloads::running_pod(&seed.east, &seed.ns, "shop", "shop").await;
    let kubeconfig = seed.fleet_kubeconfig(|_| true).await;
    assert_eq!(Kubectl::new(&kubeconfig).run(&seed.fill("-n $ns get pods -o name")).await.stdout(), "pod/shop\n");
    let labels = seed.hub.get(&seed.member()).await.ok()["metadata"]["labels"].take();
    assert_eq!(
        ["project", "region", "provider", "purpose"].map(|key| text(&labels[key])).join(" "),
        seed.fill("my-$ns eu aws production")
    );
    // The shoot is also the member on which its tokens are minted, and of two such the older is in views.
    seed.hub.delete(&seed.fill(&format!("{MEMBERS}/$east"))).await;
    seed.hub.send("DELETE", &seed.fill(&seed.path("secrets/$east")), &Value::Null).await;
    seed.daemon.until_metric(&seed.fill("flagship_member_up{member=\"$east\"}"), None).await;
    until_older(&seed.hub.get(&seed.member()).await.ok()).await;
    seed.register(&seed.east).await;
    let (all, pods) = (
        seed.daemon.client(&seed.hub).await.under("/clusters/*"),
        seed.fill(&seed.path("pods?labelSelector=flagship.dev/cluster=my-$ns--web")),
    );
    assert!(key(&all.until(&pods, |list| list["items"][0].is_object()).await["items"][0]).ends_with("/shop"));

    // A renewal and a new address reach Fleet unasked.
    seed.hub.patch(&seed.secret("shoot-access-extension-$ns"), &renew_in(-1)).await;
    let renewed = seed.fleet_kubeconfig(|it| it["users"][1] != kubeconfig["users"][1]).await;
    seed.change_shoot(
        json!({"status": {"advertisedAddresses": [{"name": "external", "url": seed.east.relayed().url()}]}}),
    )
    .await;
    assert_eq!(
        seed.fleet_kubeconfig(|it| it["clusters"][1]["cluster"]["server"] == seed.east.relayed().url()).await["users"],
        renewed["users"]
    );
    seed.add_generic_kubeconfig("rotated").await;
    seed.hub
        .patch(
            &seed.cluster(),
            &json!({"metadata": {"annotations": {"generic-token-kubeconfig.secret.gardener.cloud/name": "rotated"}}}),
        )
        .await;
    assert_eq!(
        seed.fleet_kubeconfig(|it| it["current-context"] == "rotated").await["users"][1]["user"],
        renewed["users"][1]["user"]
    );

    let versions = async |seed: &Seed| {
        [version(&seed.hub.get(&seed.extension()).await.ok()), version(&seed.west.get(&secret).await.ok())]
    };
    let before = versions(&seed).await;
    restart(&mut seed.daemon).await;
    // An Extension's reconciles do not overlap, so the second repair shows that the first one has ended.
    for round in ["first", "second"] {
        seed.west.patch(&cluster, &json!({"metadata": {"labels": {"corebundle": null}}})).await;
        seed.hub.patch(&seed.cluster(), &json!({"metadata": {"annotations": {"round": round}}})).await;
        seed.west.until(&cluster, |cluster| cluster["metadata"]["labels"]["corebundle"] == "true").await;
    }
    assert_eq!(versions(&seed).await, before);

    seed.west.relay.cut();
    seed.hub.delete(&seed.extension()).await;
    seed.until_state("Delete Error", "removing the shoot from Fleet").await;
    seed.west.relay.restore();
    seed.hub.until_gone(&seed.extension()).await;
    let own = [
        seed.member(),
        seed.rights(),
        seed.secret("shoot-access-extension-$ns"),
        seed.secret("extension-$ns-shoot"),
        seed.fill(&seed.path("secrets/shoot--my-$ns--web")),
    ];
    for (site, path) in own.iter().map(|path| (&seed.hub, path)).chain([(&seed.west, &cluster), (&seed.west, &secret)])
    {
        assert_eq!(site.get(path).await.code, 404, "{path}");
    }
    assert!(!seed.daemon.log().contains(&text(&renewed["users"][1]["user"]["token"])));
}

#[tokio::test]
async fn what_is_missing_is_reported_and_a_timeout_does_not_end_the_waiting() {
    let seed = Seed::start(&["gardener.timeout=3s", "token_requestor.enabled=false"]).await;
    seed.create_at(&seed.cluster(), "Cluster", json!({"cloudProfile": {}, "shoot": {"metadata": {"name": "web"}}}))
        .await;
    seed.add_extension().await;
    seed.until_state("Create Error", "no external address").await;
    seed.change_shoot(json!({"status": {"advertisedAddresses": [{"name": "external", "url": seed.east.url()}]}})).await;
    seed.until_state("Create Error", "generic-token-kubeconfig does not exist").await;
    seed.hub
        .create(
            seed.secret("").trim_end_matches('/'),
            &json!({"metadata": {"name": "generic-token-kubeconfig"}, "stringData": {"kubeconfig": "clusters: []"}}),
        )
        .await;
    seed.hub.event(&seed.namespace, "agent", "current-context").await;
    seed.hub.delete(&seed.secret("generic-token-kubeconfig")).await;
    seed.add_generic_kubeconfig("generic-token-kubeconfig").await;

    let timed_out = seed.until_state("Create Error", "timed out after 3s, and still waiting for a current token").await;
    assert!(timed_out["status"]["lastError"]["description"].is_string());
    let access = seed.secret("shoot-access-extension-$ns");
    let secret = seed.hub.get(&access).await.ok();
    assert_eq!(
        (
            &secret["metadata"]["labels"]["resources.gardener.cloud/class"],
            &secret["metadata"]["annotations"][format!("{PREFIX}namespace")]
        ),
        (&json!("shoot"), &json!("kube-system"))
    );
    let mut kubeconfig: Value = serde_saphyr::from_str(&unbase64(&secret["data"]["kubeconfig"])).unwrap();
    assert_eq!(kubeconfig["users"][1]["user"], json!({}));
    seed.apply_rights().await;
    // That the second expired token has been read shows that all is done about the first.
    for (expires_in, code) in [(-2, 404), (-1, 404), (3600, 200)] {
        let expires = now() + expires_in;
        kubeconfig["users"][1]["user"]["token"] = jwt(&json!({"exp": expires})).into();
        seed.hub.patch(&access, &json!({"stringData": {"kubeconfig": kubeconfig.to_string()}})).await;
        let series = format!("{TOKEN_EXPIRY}{{namespace=\"{}\"}}", seed.namespace);
        seed.daemon.until_metric(&series, Some(expires as f64)).await;
        // With no seed, the name is the shoot's alone.
        until_code(&seed.west, &seed.in_fleet("web").0, code).await;
    }
    assert_eq!(seed.until_state("Create Succeeded", "").await["status"]["lastError"], Value::Null);
}

#[tokio::test]
async fn a_registration_heals_keeps_others_labels_and_refuses_foreign_objects() {
    let seed = Seed::registered().await;
    let (cluster, secret) = seed.in_fleet("oneweb");
    seed.west.delete(&secret).await;
    seed.west.patch(&cluster, &json!({"metadata": {"labels": {"theirs": "kept"}}})).await;
    seed.hub
        .patch(&seed.extension(), &json!({"spec": {"providerConfig": {"defaultConfig": {"labels": {"tier": "gold"}}}}}))
        .await;
    seed.ask("reconcile").await;
    assert_eq!(seed.until_state("Reconcile Succeeded", "").await["status"]["observedGeneration"], 2);
    let labels = seed.west.get(&cluster).await.ok()["metadata"]["labels"].take();
    assert_eq!(
        (["theirs", "tier", "region"].map(|key| text(&labels[key])), seed.west.get(&secret).await.code),
        (["kept", "gold", "eu"].map(String::from), 200)
    );

    let foreign =
        seed.west.patch(&cluster, &json!({"metadata": {"labels": {"flagship.dev/shoot": "shoot--other--web"}}})).await;
    seed.ask("reconcile").await;
    seed.until_state("Reconcile Error", "it is not this shoot's").await;
    seed.hub.delete(&seed.extension()).await;
    seed.hub.until_gone(&seed.extension()).await;
    assert_eq!(seed.west.get(&cluster).await.ok(), foreign);
}

#[tokio::test]
async fn hibernation_migration_and_restore_follow_the_protocol() {
    let seed = Seed::registered().await;
    seed.change_shoot(json!({"spec": {"hibernation": {"enabled": true}}, "status": {"isHibernated": true}})).await;
    seed.hub.until_gone(&seed.member()).await;
    assert_eq!(seed.west.get(&seed.in_fleet("oneweb").0).await.code, 200);
    seed.change_shoot(
        json!({"spec": {"hibernation": null}, "status": {"isHibernated": false, "lastOperation": {"state": "Failed"}}}),
    )
    .await;
    seed.hub.until(&seed.member(), |_| true).await;
    seed.ask("reconcile").await;
    // Its registration is still kept, so a later change shows that the request has been seen.
    let relabelled = json!({"spec": {"providerConfig": {"defaultConfig": {"labels": {"tier": "gold"}}}}});
    seed.hub.patch(&seed.extension(), &relabelled).await;
    seed.west.until(&seed.in_fleet("oneweb").0, |cluster| cluster["metadata"]["labels"]["tier"] == "gold").await;
    assert_eq!(
        seed.hub.get(&seed.extension()).await.ok()["metadata"]["annotations"][OPERATION],
        "reconcile",
        "a failed shoot is skipped"
    );
    seed.change_shoot(json!({"status": {"lastOperation": null}})).await;
    seed.until_state("Reconcile Succeeded", "").await;

    seed.ask("migrate").await;
    assert_eq!(seed.until_state("Migrate Succeeded", "").await["metadata"]["finalizers"], Value::Null);
    seed.hub.patch(&seed.cluster(), &json!({"spec": {"seed": {"metadata": {"name": "two"}}}})).await;
    for ignored in ["reconcile", "wait-for-state"] {
        seed.ask(ignored).await;
        seed.pass_sentinel().await;
        assert_eq!(seed.hub.get(&seed.extension()).await.ok()["metadata"]["finalizers"], Value::Null);
        assert_eq!(
            (seed.hub.get(&seed.member()).await.code, seed.west.get(&seed.in_fleet("oneweb").1).await.code),
            (404, 200)
        );
    }

    seed.ask("restore").await;
    seed.apply_rights().await;
    assert!(seed.until_state("Restore Succeeded", "").await["metadata"]["finalizers"].is_array());
    for (name, code) in [("oneweb", 404), ("twoweb", 200)] {
        let (cluster, secret) = seed.in_fleet(name);
        assert_eq!([seed.west.get(&cluster).await.code, seed.west.get(&secret).await.code], [code; 2]);
    }
}
