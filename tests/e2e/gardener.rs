//! Gardener's extension. The hub is the seed, east the shoot and west the Fleet manager. Our own requestor stands in for
//! Gardener's, and the test for its resource manager.

mod flows;
mod registration;

use std::ops::Deref;

use serde_json::{Value, json};
use testbed::{
    Daemon,
    gardenlet::{self, Gardenlet, OPERATION},
    unbase64,
};
use tokio::sync::OnceCell;

use crate::{
    token_requestor,
    world::{DAEMON_ACCOUNT, MEMBERS, Stage, servers, text},
};

/// A shoot `web` of the project `my-$ns`. Its Extension has the type `$ns`, which keeps other tests' daemons off it.
struct Seed {
    daemon: Daemon,
    gardenlet: Gardenlet,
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
                gardenlet::install_crds(hub),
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
        let gardenlet = Gardenlet::new(&stage.hub, &namespace, &stage.ns, &stage.east);
        Self { daemon: stage.lead(&[&own, settings].concat()).await, gardenlet, namespace, stage }
    }

    fn secret(&self, name: &str) -> String {
        self.fill(&format!("/api/v1/namespaces/{}/secrets/{name}", self.namespace))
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

    async fn advertise(&self, url: &str) {
        let addresses =
            json!([{"name": "internal", "url": "https://internal.invalid"}, {"name": "external", "url": url}]);
        self.gardenlet.sync(|shoot| shoot["status"]["advertisedAddresses"] = addresses).await;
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
        self.hub.until(&self.gardenlet.extension(), holds).await
    }

    async fn registered() -> Self {
        let seed = Self::start(&[]).await;
        seed.gardenlet.create().await;
        seed.apply_rights().await;
        seed.until_state("Reconcile Succeeded", "as they should be").await;
        seed
    }

    /// Creates an Extension outside the shoot's namespace, and returns its path.
    async fn add_stray_extension(&self, class: Option<&str>) -> String {
        let (name, api) = (testbed::unique("stray"), "extensions.gardener.cloud/v1alpha1");
        let collection = format!("/apis/{api}/namespaces/{}/extensions", self.ns);
        let spec = json!({"type": self.ns, "class": class});
        self.hub
            .create(
                &collection,
                &json!({"apiVersion": api, "kind": "Extension", "metadata": {"name": name}, "spec": spec}),
            )
            .await;
        format!("{collection}/{name}")
    }

    /// Has a new Extension answered, which follows all earlier changes through the watch and the queue.
    async fn pass_sentinel(&self) {
        let path = self.add_stray_extension(None).await;
        self.hub.until(&path, |extension| extension["status"]["lastOperation"].is_object()).await;
    }

    async fn fleet_kubeconfig(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let read = |secret: &Value| serde_saphyr::from_str::<Value>(&unbase64(&secret["data"]["value"])).unwrap();
        read(&self.west.until(&self.in_fleet("oneweb").1, |secret| holds(&read(secret))).await)
    }
}
