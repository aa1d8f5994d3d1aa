//! This cluster's Argo CD objects, and which of them take part in the sync.

use std::{convert::Infallible, sync::Arc};

use kube::Client;

use super::{ArgoConfig, copies};
use crate::{
    api::AgentMode,
    k8s::{
        object::{Key, Object, ObjectExt},
        object_api::ObjectApi,
    },
    link::argocd::{self, Kind, Mapping, ObjectId, Stores},
    modules::agent::connect::HubNames,
};

/// A cache of this cluster's Argo CD objects, with the config that says which are synced.
pub struct LocalObjects {
    config: ArgoConfig,
    stores: Stores,
}

impl LocalObjects {
    pub fn new(config: &ArgoConfig, client: &Client) -> Self {
        let spans_namespaces = config.mapping == Mapping::Destination && !config.allowed_namespaces.is_empty();
        let application_namespace = if spans_namespaces { "" } else { &config.namespace };
        Self { config: config.clone(), stores: Stores::new(client, &config.namespace, application_namespace) }
    }

    pub fn config(&self) -> &ArgoConfig {
        &self.config
    }

    /// Whether the originals are on the hub. An autonomous agent has them here.
    pub fn is_managed(&self) -> bool {
        self.config.mode == AgentMode::Managed
    }

    /// The kinds that are synced in this mode.
    pub fn kinds(&self) -> &'static [Kind] {
        if self.is_managed() { &Kind::ALL } else { &Kind::MIRRORED }
    }

    /// Keeps the cache current, and calls `changed` with each object's old and new state.
    pub async fn watch(&self, changed: impl Fn(Kind, Option<&Object>, Option<&Object>) + Sync) -> Infallible {
        self.stores.run(self.kinds(), changed).await
    }

    /// Whether every kind has been listed. Until then, absence proves nothing.
    pub fn is_listed(&self) -> bool {
        self.stores.waiting_for(self.kinds()).is_none()
    }

    /// Waits until every kind has been listed, telling `report` what is in the way meanwhile.
    pub async fn until_listed(&self, report: impl Fn(&str)) {
        for &kind in self.kinds() {
            self.stores.of(kind).synced(&report).await;
        }
    }

    /// The API of one kind. What is written through it shows in the cache at once.
    pub fn api(&self, kind: Kind) -> ObjectApi {
        self.stores.of(kind).api()
    }

    /// This cluster's id for an object that the principal calls `key`.
    pub fn locate(&self, kind: Kind, key: &Key, hub: &HubNames) -> ObjectId {
        let keeps_namespace =
            kind == Kind::Application && self.config.mapping == Mapping::Destination && key.namespace != hub.namespace;
        let namespace = if keeps_namespace { &key.namespace } else { &self.config.namespace };
        let name = match kind {
            Kind::AppProject if !self.is_managed() => {
                key.name.strip_prefix(&format!("{}-", hub.agent)).unwrap_or(&key.name)
            }
            _ => &key.name,
        };
        ObjectId(kind, Key::new(namespace, name))
    }

    pub fn allows_namespace(&self, namespace: &str) -> bool {
        namespace == self.config.namespace || self.config.allowed_namespaces.matches(namespace)
    }

    /// The object, if it exists and is synced.
    pub fn get_synced(&self, id: &ObjectId) -> Option<Arc<Object>> {
        self.stores.get(id).filter(|object| self.is_synced(object))
    }

    /// The id of every synced object.
    pub fn synced_ids(&self) -> Vec<ObjectId> {
        self.kinds().iter().flat_map(|&kind| self.stores.items(kind, |object| self.is_synced(object))).collect()
    }

    /// Every synced Application that is `wanted`.
    pub fn synced_applications(&self, wanted: impl Fn(&Object) -> bool) -> Vec<Arc<Object>> {
        self.stores.applications.matching(|app| self.is_synced(app) && wanted(app))
    }

    pub fn is_synced_application(&self, key: Key) -> bool {
        self.get_synced(&ObjectId(Kind::Application, key)).is_some()
    }

    /// Whether an object is one that the principal is told about.
    fn is_synced(&self, object: &Object) -> bool {
        let is_selected = if self.is_managed() {
            copies::is_copy(object, &self.config)
        } else {
            argocd::is_selected(object, &self.config.selector)
        };
        is_selected && self.allows_namespace(&object.key().namespace)
    }
}
