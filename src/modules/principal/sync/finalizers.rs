//! Removing the finalizers and inventory entries that no agent, and no controller on the hub, ever will.

use std::{sync::Arc, time::Duration};

use super::{Routing, inventory::Inventory, routing};
use crate::{
    api::AgentMode,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::RequeueAfter,
    },
    link::argocd::Stores,
    modules::principal::directory::{Declaration, Directory},
};

const PROJECT_RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Releases Applications and projects on the hub.
pub struct Finalizers {
    stores: Arc<Stores>,
    routing: Arc<Routing>,
    directory: Arc<Directory>,
}

impl Finalizers {
    pub fn new(stores: &Arc<Stores>, routing: &Arc<Routing>, directory: &Arc<Directory>) -> Self {
        Self { stores: stores.clone(), routing: routing.clone(), directory: directory.clone() }
    }

    pub fn applications(&self) -> Vec<Key> {
        self.stores.applications.all().iter().map(|app| app.key()).collect()
    }

    pub fn terminating_projects(&self) -> Vec<Key> {
        self.stores.projects.matching(Object::is_terminating).iter().map(|project| project.key()).collect()
    }

    /// Frees an Application of agents that will never answer for it. Their copies stay as they are.
    pub async fn release_application(&self, key: &Key) -> Result<RequeueAfter, CallError> {
        let release = |app: &mut Object| {
            let void: Vec<String> = routing::holders(app)
                .filter(|holder| self.never_answers(holder, app))
                .map(routing::finalizer)
                .collect();
            for finalizer in &void {
                app.set_finalizer(finalizer, false);
            }
            let is_released =
                |agent: &str| void.contains(&routing::finalizer(agent)) || self.has_no_cluster(agent, app);
            if app.is_terminating() && self.routing.addressee(app).is_some_and(is_released) {
                routing::finish_deletion(app);
            }
        };
        self.stores.applications.api().edit(key, release).await.map(|_| None)
    }

    /// The agents that have an inventory, once the hub's objects have been listed.
    pub async fn agents_with_inventory(&self) -> Vec<String> {
        tokio::join!(self.stores.applications.synced(|_| ()), self.stores.config_maps.synced(|_| ()));
        Inventory::agents(&self.stores.config_maps)
    }

    /// Takes out of an agent's inventory what is addressed to no agent, so that deleting it later leaves the copy. If
    /// the agent is gone, its terminating Applications are freed and the whole inventory goes.
    pub async fn release_inventory(&self, agent: &str) -> Result<(), CallError> {
        let Stores { applications, config_maps, .. } = &*self.stores;
        // Every inventory is enqueued once these have been listed.
        if applications.waiting_for().or_else(|| config_maps.waiting_for()).is_some() {
            return Ok(());
        }
        let inventory = Inventory::open(config_maps, &self.routing, agent);
        let is_gone = match self.directory.agent(agent) {
            Some(agent) => agent.mode != AgentMode::Managed,
            None => self.directory.declaration(agent) != Declaration::Unreadable,
        };
        for app in inventory.applications().iter().filter_map(|key| applications.get(key)) {
            let addressee = self.routing.addressee(&app);
            if is_gone && addressee == Some(agent) {
                applications.api().edit(&app.key(), routing::finish_deletion).await?;
            } else if !is_gone && addressee.is_none_or(|name| name != agent && self.directory.agent(name).is_none()) {
                inventory.remove(&app.key()).await?;
            }
        }
        if is_gone { inventory.delete().await } else { Ok(()) }
    }

    /// Whether neither an agent nor a controller on the hub has the Application's destination. Argo CD alone lets such a
    /// deletion finish too. Left waiting, it would prune as soon as a member of that name joined.
    fn has_no_cluster(&self, addressee: &str, app: &Object) -> bool {
        let destination = ["/spec/destination/name", "/spec/destination/server"].map(|field| app.text(field));
        self.directory.agent(addressee).is_none()
            && self.directory.declaration(addressee) != Declaration::Unreadable
            && !destination.iter().any(|named| !named.is_empty() && self.directory.is_other_cluster(named))
    }

    fn never_answers(&self, holder: &str, app: &Object) -> bool {
        let is_in_our_namespaces = self.routing.allows(&app.key().namespace);
        match self.directory.agent(holder) {
            Some(agent) => agent.mode != AgentMode::Managed || !is_in_our_namespaces || !self.routing.selects(app),
            // Outside our namespaces, it may be another installation's agent.
            None => is_in_our_namespaces && self.directory.declaration(holder) != Declaration::Unreadable,
        }
    }

    /// Frees a terminating project once no Application uses it, as Argo CD's controller would. The hub has none.
    pub async fn release_project(&self, key: &Key) -> Result<RequeueAfter, CallError> {
        if let Some(waiting_for) = self.stores.applications.waiting_for() {
            return Err(CallError::pending(format!("waiting for {waiting_for}")));
        }
        let uses_it = |app: &Object| self.routing.allows(&app.key().namespace) && app.text("/spec/project") == key.name;
        if !self.stores.applications.matching(uses_it).is_empty() {
            return Ok(self.stores.projects.get(key).map(|_| PROJECT_RECHECK_INTERVAL));
        }
        self.stores.projects.api().edit(key, routing::finish_deletion).await.map(|_| None)
    }
}
