//! Turning changes on the hub into work for sessions and for the leader.

use std::{convert::Infallible, sync::Arc};

use kube::ResourceExt;

use super::{
    auth::{Authenticator, EnrolmentCas},
    blocklist::BLOCKLIST,
    directory::{Declaration, Directory, MemberStore, agent_status},
    replicas::Presence,
    session::Sessions,
    sync::{ApplicationsByAgent, LeaderReconciler, ObjectQuota, Routing, Syncer, WorkKey, routing},
};
use crate::{
    api::{MemberCluster, keys::ARGOCD_AGENT_NAME},
    k8s::{
        object::{Object, ObjectExt},
        store::Decoded,
    },
    link::argocd::{Kind, ObjectId, Stores},
};

/// Reacts to changes in which agents exist and which credentials are good.
pub struct AgentWatcher {
    directory: Arc<Directory>,
    sessions: Arc<Sessions>,
    authenticator: Arc<Authenticator>,
    syncer: Arc<Syncer>,
    presence: Arc<Presence>,
    leader: Arc<LeaderReconciler>,
    cas: EnrolmentCas,
}

impl AgentWatcher {
    pub fn new(
        directory: &Arc<Directory>,
        sessions: &Arc<Sessions>,
        authenticator: &Arc<Authenticator>,
        syncer: &Arc<Syncer>,
        presence: &Arc<Presence>,
        leader: &Arc<LeaderReconciler>,
        cas: &EnrolmentCas,
    ) -> Arc<Self> {
        Arc::new(Self {
            directory: directory.clone(),
            sessions: sessions.clone(),
            authenticator: authenticator.clone(),
            syncer: syncer.clone(),
            presence: presence.clone(),
            leader: leader.clone(),
            cas: cas.clone(),
        })
    }

    /// Follows the MemberClusters from now on, on the task that runs their store.
    pub fn observe(self: &Arc<Self>, members: &MemberStore) {
        let watcher = self.clone();
        members.observe(move |old, new| watcher.member_changed(old, new));
    }

    /// Closes the sessions whose certificates a change of the agents' CA has retired.
    pub async fn follow_agent_ca(&self) -> Infallible {
        let mut changes = self.cas.agent.subscribe();
        while changes.changed().await.is_ok() {
            self.close_unadmitted_sessions();
        }
        std::future::pending().await
    }

    fn member_changed(&self, old: Option<&Decoded<MemberCluster>>, new: Option<&Decoded<MemberCluster>>) {
        let name = old.or(new).map(ResourceExt::name_any).unwrap_or_default();
        if old.map(Declaration::of) != new.map(Declaration::of) {
            self.agent_changed(&name);
        }
        let before = old.map(agent_status).unwrap_or_default();
        let after = new.map(agent_status).unwrap_or_default();
        if before.argocd != after.argocd || old.map(ResourceExt::labels) != new.map(ResourceExt::labels) {
            self.leader.enqueue(WorkKey::Agent(name.clone()));
        }
        self.presence.member_changed(&name, &before, &after);
    }

    fn agent_changed(&self, name: &str) {
        if let Some(session) = self.sessions.get(name) {
            session.close_unless_admitted(&self.authenticator);
        }
        if self.directory.agent(name).is_some() {
            self.cas.serving.want();
        }
        self.syncer.forget_if_removed(name);
        self.presence.enqueue(name);
        self.leader.enqueue(WorkKey::Agent(name.to_owned()));
    }

    pub fn close_unadmitted_sessions(&self) {
        for session in self.sessions.all() {
            session.close_unless_admitted(&self.authenticator);
        }
    }
}

/// Watches Argo CD's objects, and enqueues each one that changes with the sessions that it concerns, or concerned.
pub struct ObjectWatcher {
    stores: Arc<Stores>,
    routing: Arc<Routing>,
    index: Arc<ApplicationsByAgent>,
    quota: Arc<ObjectQuota>,
    sessions: Arc<Sessions>,
    leader: Arc<LeaderReconciler>,
    agents: Arc<AgentWatcher>,
}

impl ObjectWatcher {
    pub fn new(
        stores: &Arc<Stores>,
        routing: &Arc<Routing>,
        index: &Arc<ApplicationsByAgent>,
        quota: &Arc<ObjectQuota>,
        sessions: &Arc<Sessions>,
        leader: &Arc<LeaderReconciler>,
        agents: &Arc<AgentWatcher>,
    ) -> Self {
        Self {
            stores: stores.clone(),
            routing: routing.clone(),
            index: index.clone(),
            quota: quota.clone(),
            sessions: sessions.clone(),
            leader: leader.clone(),
            agents: agents.clone(),
        }
    }

    pub async fn run(&self) -> Infallible {
        self.stores.run(&Kind::ALL, |kind, old, new| self.changed(kind, old, new)).await
    }

    fn changed(&self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        // First, so that a session which opens meanwhile either finds it there or is told.
        if kind == Kind::Application {
            self.index.update(old, new);
            let [before, after] = [old, new].map(|app| app.and_then(|app| self.routing.addressee(app)));
            if let Some(agent) = before.filter(|_| new.is_some() && before != after) {
                self.leader.enqueue(WorkKey::Inventory(agent.to_owned()));
            }
        }
        self.quota.update(kind, old, new);
        for object in [old, new].into_iter().flatten() {
            // The stores of Secrets and ConfigMaps also hold cluster Secrets and the blocklist.
            match kind {
                Kind::Application => self.application_changed(object),
                Kind::Repository if let Some(name) = object.label(ARGOCD_AGENT_NAME) => self.agents.agent_changed(name),
                Kind::GpgKey if object.name_any() == BLOCKLIST => self.agents.close_unadmitted_sessions(),
                _ if Stores::is_of_kind(kind, object) => self.shared_object_changed(kind, object),
                _ => {}
            }
        }
    }

    fn application_changed(&self, app: &Object) {
        let id = ObjectId(Kind::Application, app.key());
        for session in self.routing.concerned(app).filter_map(|agent| self.sessions.get(agent)) {
            session.enqueue(&id);
        }
        if app.is_terminating() || routing::holders(app).next().is_some() {
            self.leader.enqueue(WorkKey::Application(app.key()));
        }
    }

    /// A project, a repository or the GPG keys may be for any agent.
    fn shared_object_changed(&self, kind: Kind, object: &Object) {
        let mut ids = vec![ObjectId(kind, object.key())];
        if kind == Kind::AppProject {
            if object.is_terminating() {
                self.leader.enqueue(WorkKey::Project(object.key()));
            }
            // Repositories go where their project goes.
            let project = Some(object.name_any());
            ids.extend(self.stores.items(Kind::Repository, |secret| routing::project_of(secret) == project));
        }
        for session in self.sessions.all() {
            for id in &ids {
                session.enqueue(id);
            }
        }
    }
}
