//! Which of the hub's objects are one managed agent's, and what the hub calls the agent's copies.

use crate::{
    api::{AgentMode, keys::ARGOCD_SOURCE_UID},
    k8s::object::{Key, Object, ObjectExt},
    link::argocd::{Kind, ObjectId},
    modules::principal::sync::{HubState, SyncSession, routing},
};

/// The hub as one agent may see it.
pub struct Scope<'a> {
    hub: &'a HubState,
    session: &'a SyncSession,
}

impl<'a> Scope<'a> {
    pub fn new(hub: &'a HubState, session: &'a SyncSession) -> Self {
        Self { hub, session }
    }

    /// The agent that an Application is for. An autonomous agent's mirror is for nobody, whatever its destination says.
    pub fn addressee<'o>(&self, app: &'o Object) -> Option<&'o str> {
        let is_autonomous =
            |name| self.hub.directory.agent(name).is_some_and(|agent| agent.mode == AgentMode::Autonomous);
        let is_mirror =
            app.annotation(ARGOCD_SOURCE_UID).is_some() && app.metadata.namespace.as_deref().is_some_and(is_autonomous);
        self.hub.routing.addressee(app).filter(|_| !is_mirror)
    }

    pub fn is_mine(&self, app: &Object) -> bool {
        self.addressee(app) == Some(&self.session.agent)
    }

    /// The hub's name for something that the agent mentions. Only whole objects say whether they were remapped.
    pub fn locate(&self, kind: Kind, key: &Key, is_remapped: Option<bool>) -> ObjectId {
        let routing = &self.hub.routing;
        let agent = &self.session.agent;
        if kind != Kind::Application {
            return ObjectId(kind, routing.in_argocd_namespace(&key.name));
        }
        let as_is = ObjectId(kind, routing.on_hub(key, agent, false));
        let is_known =
            || self.hub.stores.get(&as_is).is_some_and(|app| routing.concerned(&app).any(|name| name == agent));
        if key.namespace == self.session.namespace() && is_remapped.unwrap_or_else(|| !is_known()) {
            ObjectId(kind, routing.on_hub(key, agent, true))
        } else {
            as_is
        }
    }

    /// Whether there is proof that the agent should lose a [shared object](Self::shared_object) that it does not get.
    /// That something is missing is none, since the hub may be only half restored.
    pub fn is_withdrawn(&self, id: &ObjectId) -> bool {
        let stores = &self.hub.stores;
        let is_accounted_for = |id: &ObjectId| stores.of(id.0).get(&id.1).is_some() || stores.saw_deletion(id);
        let repository = stores.get(id).filter(|_| id.0 == Kind::Repository);
        let project = repository.and_then(|secret| routing::project_of(&secret));
        is_accounted_for(id)
            && project
                .is_none_or(|name| is_accounted_for(&ObjectId(Kind::AppProject, Key::new(&id.1.namespace, &name))))
    }

    /// The agent's copy of a project, a repository or the GPG keys, if it should have one.
    pub fn shared_object(&self, id: &ObjectId) -> Option<Object> {
        let HubState { routing, stores, .. } = self.hub;
        let object = stores.get(id).filter(|object| routing.selects(object))?;
        match id.0 {
            Kind::AppProject => routing.project_for(&object, &self.session.agent),
            Kind::Repository => {
                let project = stores.projects.get(&Key::new(&id.1.namespace, &routing::project_of(&object)?))?;
                routing.project_for(&project, &self.session.agent).map(|_| routing::payload(&object))
            }
            _ => Some(routing::payload(&object)),
        }
    }
}
