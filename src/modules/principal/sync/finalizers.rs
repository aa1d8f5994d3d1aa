//! Removing the finalizers that no agent, and no controller on the hub, ever will.

use std::{sync::Arc, time::Duration};

use super::{Routing, routing};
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
            if !void.is_empty() && self.routing.addressee(app).is_some() {
                routing::finish_deletion(app);
            }
        };
        self.stores.applications.api().edit(key, release).await.map(|_| None)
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
