//! gardenlet's part towards one shoot's Extension, in the order of its flows. It cannot run without a garden.
//!
//! A flow copies the Shoot into the Cluster when it begins and when it ends, and never in between.

use std::sync::Mutex;

use serde_json::{Value, json};

use crate::{Client, Cluster, base64};

pub const OPERATION: &str = "gardener.cloud/operation";
const API: &str = "extensions.gardener.cloud/v1alpha1";

/// The shoot is called `web`, and its Extension `agent`.
pub struct Gardenlet {
    /// That of the shoot's control plane.
    pub namespace: String,
    seed: Client,
    extension_type: String,
    api_server: Client,
    /// The Shoot as the garden has it.
    shoot: Mutex<Value>,
}

pub async fn install_crds(seed: &Cluster) {
    let (cluster, extension) = (format!("{API}/Cluster"), format!("{API}/Extension"));
    let resource = "resources.gardener.cloud/v1alpha1/ManagedResource";
    tokio::join!(
        seed.install_crd("gardener-cluster", &cluster, "Cluster", false),
        seed.install_crd("gardener-extension", &extension, "Namespaced", true),
        seed.install_crd("gardener-managedresource", resource, "Namespaced", true),
    );
}

impl Gardenlet {
    /// The shoot has no domain, so `api_server` becomes known as its `internal` address, when its first flow ends.
    pub fn new(seed: &Client, namespace: &str, extension_type: &str, api_server: &Client) -> Self {
        let shoot = json!({
            "metadata": {"name": "web", "namespace": "garden-other"},
            "spec": {"seedName": "one", "region": "eu", "provider": {"type": "aws"}, "purpose": "production"},
            "status": {"uid": crate::unique("uid")},
        });
        Self {
            namespace: namespace.to_owned(),
            seed: seed.clone(),
            extension_type: extension_type.to_owned(),
            api_server: api_server.clone(),
            shoot: Mutex::new(shoot),
        }
    }

    pub fn cluster(&self) -> String {
        format!("/apis/{API}/clusters/{}", self.namespace)
    }

    pub fn extension(&self) -> String {
        format!("/apis/{API}/namespaces/{}/extensions/agent", self.namespace)
    }

    /// Changes the Shoot, and copies it into the Cluster.
    pub async fn sync(&self, change: impl FnOnce(&mut Value)) {
        let spec = {
            let mut shoot = self.shoot.lock().unwrap();
            change(&mut shoot);
            json!({"cloudProfile": {}, "seed": {"metadata": {"name": shoot["spec"]["seedName"]}}, "shoot": *shoot})
        };
        let held = self.seed.get(&self.cluster()).await;
        if held.code == 404 {
            return self.create_at(&self.cluster(), "Cluster", json!({}), spec).await;
        }
        let mut cluster = held.ok();
        cluster["spec"] = spec;
        self.seed.send("PUT", &self.cluster(), &cluster).await.ok();
    }

    /// Its current context is not the first.
    pub async fn add_generic_kubeconfig(&self, name: &str) {
        let cluster =
            json!({"server": "https://kube-apiserver", "certificate-authority-data": base64(&self.api_server.ca)});
        let context = |name: &str| json!({"name": name, "context": {"cluster": name, "user": name}});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": name, "contexts": [context("decoy"), context(name)],
            "clusters": [{"name": "decoy", "cluster": {"server": "https://decoy.invalid"}}, {"name": name, "cluster": cluster}],
            "users": [{"name": "decoy", "user": {}}, {"name": name, "user": {"tokenFile": "/var/run/secrets/token"}}],
        });
        let secret = json!({"metadata": {"name": name}, "immutable": true, "stringData": {"kubeconfig": kubeconfig.to_string()}});
        self.seed.create(&format!("/api/v1/namespaces/{}/secrets", self.namespace), &secret).await;
    }

    pub async fn add_extension(&self, operation: &str) {
        self.create_at(&self.extension(), "Extension", annotations(operation), json!({"type": self.extension_type}))
            .await;
    }

    pub async fn ask(&self, operation: &str) {
        self.seed.patch(&self.extension(), &json!({"metadata": {"annotations": annotations(operation)}})).await;
    }

    pub async fn create(&self) {
        self.begin("Create", |_| ()).await;
        self.add_generic_kubeconfig("generic-token-kubeconfig").await;
        self.add_extension("reconcile").await;
        self.until_done("Create").await;
        let addresses = json!([{"name": "internal", "url": self.api_server.url()}]);
        self.end(|shoot| shoot["status"]["advertisedAddresses"] = addresses).await;
    }

    /// Returns the Extension as the flow saw it.
    pub async fn reconcile(&self) -> Value {
        self.begin("Reconcile", |_| ()).await;
        self.ask("reconcile").await;
        let extension = self.until_done("Reconcile").await;
        self.end(|_| ()).await;
        extension
    }

    /// Hibernates or wakes the shoot. `control_plane` scales that, after the Extension on the way down.
    pub async fn set_hibernated(&self, is_hibernated: bool, control_plane: impl AsyncFnOnce()) {
        self.begin("Reconcile", |shoot| shoot["spec"]["hibernation"] = json!({"enabled": is_hibernated})).await;
        let extension = async || {
            self.ask("reconcile").await;
            self.until_done("Reconcile").await;
        };
        if is_hibernated {
            extension().await;
            control_plane().await;
        } else {
            control_plane().await;
            extension().await;
        }
        self.end(|shoot| shoot["status"]["isHibernated"] = is_hibernated.into()).await;
    }

    /// Takes the shoot off this seed.
    pub async fn migrate(&self) {
        self.begin("Migrate", |_| ()).await;
        self.ask("migrate").await;
        self.until_done("Migrate").await;
        self.delete_extension().await;
        self.seed.delete(&self.cluster()).await;
    }

    /// The same API server stands for the new seed.
    pub async fn restore(&self, seed: &str) {
        self.begin("Restore", |shoot| shoot["spec"]["seedName"] = seed.into()).await;
        self.add_extension("wait-for-state").await;
        self.ask("restore").await;
        self.until_done("Restore").await;
        self.end(|_| ()).await;
    }

    /// A forced deletion frees the ManagedResources only afterwards, which is left to the caller.
    pub async fn delete(&self, is_forced: bool) {
        let confirmation = if is_forced { "force-deletion" } else { "deletion" };
        let confirmed = json!({format!("confirmation.gardener.cloud/{confirmation}"): "true"});
        self.begin("Delete", |shoot| shoot["metadata"]["annotations"] = confirmed).await;
        self.delete_extension().await;
        self.seed.delete(&self.cluster()).await;
    }

    async fn begin(&self, operation: &str, change: impl FnOnce(&mut Value)) {
        self.sync(|shoot| {
            shoot["status"]["lastOperation"] = json!({"type": operation, "state": "Processing"});
            change(shoot);
        })
        .await;
    }

    async fn end(&self, change: impl FnOnce(&mut Value)) {
        self.sync(|shoot| {
            shoot["status"]["lastOperation"]["state"] = "Succeeded".into();
            change(shoot);
        })
        .await;
    }

    /// Any error fails the flow, which gardenlet would allow half a minute.
    async fn until_done(&self, operation: &str) -> Value {
        let is_done = |extension: &Value| {
            let (metadata, status) = (&extension["metadata"], &extension["status"]);
            assert_eq!(status["lastError"], Value::Null, "{operation} has failed");
            let second = |time: &Value| time.as_str().map(|time| time[..19].to_owned());
            status["observedGeneration"] == metadata["generation"]
                && metadata["annotations"][OPERATION].is_null()
                && status["lastOperation"]["state"] == "Succeeded"
                && (operation != "Migrate" || status["lastOperation"]["type"] == operation)
                && second(&status["lastOperation"]["lastUpdateTime"])
                    >= second(&metadata["annotations"]["gardener.cloud/timestamp"])
        };
        self.seed.until(&self.extension(), is_done).await
    }

    async fn delete_extension(&self) {
        let confirmed = json!({"metadata": {"annotations": {"confirmation.gardener.cloud/deletion": "true"}}});
        self.seed.patch(&self.extension(), &confirmed).await;
        self.seed.delete(&self.extension()).await;
        crate::eventually("the Extension to go", async || {
            let reply = self.seed.get(&self.extension()).await;
            assert_eq!(reply.json()["status"]["lastError"], Value::Null, "Delete has failed");
            crate::expect(reply.code == 404, reply)
        })
        .await;
    }

    async fn create_at(&self, path: &str, kind: &str, annotations: Value, spec: Value) {
        let (collection, name) = path.rsplit_once('/').unwrap();
        let metadata = json!({"name": name, "annotations": annotations});
        self.seed
            .create(collection, &json!({"apiVersion": API, "kind": kind, "metadata": metadata, "spec": spec}))
            .await;
    }
}

fn annotations(operation: &str) -> Value {
    let time = jiff::Timestamp::now();
    json!({OPERATION: operation, "gardener.cloud/timestamp": format!("{time:.9}")})
}
