//! The fingerprints of revoked client certificates, in the ConfigMap that argocd-agent's principal reads.

use std::convert::Infallible;

use kube::runtime::watcher;

use super::Config;
use crate::{
    k8s::{hub::Hub, object::Key, object_api::resource, store::Store},
    link::argocd::Stores,
    runtime::health::Health,
};

/// The ConfigMap's name. It is in `principal.argocd_namespace`, whether or not Argo CD is synced.
pub const BLOCKLIST: &str = "argocd-agent-tls-blocklist";

/// A handle to the watched blocklist.
#[derive(Clone)]
pub struct Blocklist {
    store: Store,
    key: Key,
    /// Whether the store is the blocklist's own, and not the sync's store of all Argo CD's ConfigMaps.
    has_own_store: bool,
}

impl Blocklist {
    pub fn new(config: &Config, hub: &Hub, stores: &Stores, health: &Health) -> Self {
        let key = Key::new(&config.argocd_namespace, BLOCKLIST);
        if config.argocd_enabled {
            return Self { store: stores.config_maps.clone(), key, has_own_store: false };
        }
        let by_name = watcher::Config::default().fields(&format!("metadata.name={BLOCKLIST}"));
        let store = Store::new(&hub.client, resource("v1", "ConfigMap"), &key.namespace, by_name);
        let checked = store.clone();
        let problem =
            format!("principal: the blocklist is ignored until flagship may list and watch the ConfigMap {key}");
        health.add_check(move || checked.is_forbidden().then(|| problem.clone()));
        Self { store, key, has_own_store: true }
    }

    /// Keeps a store of its own current, and calls `changed` after each change.
    pub async fn run(&self, changed: impl Fn() + Send + Sync) -> Infallible {
        self.store.run(|_, _| changed()).await
    }

    /// What has to happen before the blocklist is known.
    pub fn waiting_for(&self) -> Option<String> {
        // An installation whose manifests predate that right must still start. Health says what it lacks.
        self.store.waiting_for().filter(|_| !(self.has_own_store && self.store.is_forbidden()))
    }

    /// Waits until the blocklist is known, telling `report` what is in the way meanwhile.
    pub async fn synced(&self, report: impl Fn(&str)) {
        let mut changes = self.store.subscribe();
        while let Some(problem) = self.waiting_for() {
            report(&problem);
            drop(changes.changed().await);
        }
    }

    pub fn contains(&self, fingerprint: &str) -> bool {
        let blocklist = self.store.get(&self.key);
        let entries = blocklist.as_ref().and_then(|blocklist| blocklist.data["data"].as_object());
        entries.is_some_and(|entries| entries.keys().any(|key| key.eq_ignore_ascii_case(fingerprint)))
    }
}
