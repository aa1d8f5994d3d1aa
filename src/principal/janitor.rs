//! The leader's share: what has to happen whether or not an agent is connected.

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use kube::ResourceExt;

use super::{
    Principal,
    directory::{self, AGENT_LABEL},
    presence, routing,
};
use crate::{
    api::{AgentMode, AgentStatus, MANAGED_BY},
    argocd::SECRET_TYPE,
    hub::CallError,
    store::{Key, Object, ObjectExt},
    supervisor::Leadership,
    work::{Queue, Revisit},
};

/// How long the agents of a replica that died get to reconnect, before their status stops saying that they are connected.
const TIME_TO_RECONNECT: Duration = Duration::from_secs(15);

const PROJECT_RECHECK: Duration = Duration::from_secs(10);

#[derive(Clone, Eq, Hash, PartialEq)]
pub enum Chore {
    /// Keep its cluster Secret, and look at what it holds.
    Agent(String),
    Finalizers(Key),
    /// One that is terminating.
    Project(Key),
}

impl fmt::Display for Chore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(name) => write!(out, "cluster Secret of {name}"),
            Self::Finalizers(key) | Self::Project(key) => write!(out, "finalizers of {key}"),
        }
    }
}

pub struct Janitor {
    leadership: Leadership,
    chores: Queue<Chore>,
}

impl Janitor {
    pub fn new(leadership: &Leadership) -> Self {
        Self { leadership: leadership.clone(), chores: Queue::default() }
    }

    /// Each term starts by looking at everything, so nothing is noted between terms.
    pub fn mark(&self, chore: Chore) {
        if self.leadership.is_leader() {
            self.chores.mark(chore);
        }
    }
}

pub async fn run(principal: Arc<Principal>) -> anyhow::Result<Infallible> {
    let Principal { members, stores, janitor, .. } = &*principal;
    for store in principal.needed_for_logins() {
        store.synced(|_| ()).await;
    }
    let (members, secrets) = (members.all(), stores.secrets.all());
    let agents = members
        .iter()
        .map(|it| it.name_any())
        .chain(secrets.iter().filter_map(|it| it.label(AGENT_LABEL).map(str::to_owned)));
    agents.for_each(|name| janitor.mark(Chore::Agent(name)));
    stores.applications.all().iter().for_each(|app| janitor.mark(Chore::Finalizers(app.key())));
    stores.projects.matching(Object::is_terminating).iter().for_each(|it| janitor.mark(Chore::Project(it.key())));

    let work = async |chore| match chore {
        Chore::Agent(name) => principal.tend_agent(&name).await,
        Chore::Project(key) => principal.release_project(&key).await,
        Chore::Finalizers(key) => principal.release_finalizers(&key).await,
    };
    Ok(tokio::join!(janitor.chores.run(8, work), principal.doubt_other_replicas(members)).0)
}

impl Principal {
    async fn tend_agent(&self, name: &str) -> Result<Revisit, CallError> {
        let held = self.stores.applications.matching(|app| routing::holders(app).any(|holder| holder == name));
        held.iter().for_each(|app| self.janitor.mark(Chore::Finalizers(app.key())));

        let (key, secrets) =
            (Key::new(&self.config.argocd_namespace, &format!("cluster-{name}")), &self.stores.secrets);
        let is_declared =
            self.members.get(&Key::new("", name)).is_some_and(|member| directory::declared(&member).is_some());
        if is_declared && self.foreign_cluster_secret(name).is_none() {
            let decide = |current: Option<&Object>| match current {
                Some(foreign) if !directory::is_ours(foreign) => Ok(None),
                _ => Ok(Some(self.cluster_secret(current.cloned().unwrap_or_else(|| key.blank()), name))),
            };
            secrets.write(&key, decide).await?;
        } else if let Some(secret) = secrets.get(&key).filter(|secret| directory::is_ours(secret)) {
            secrets.delete(&secret).await?;
        }
        Ok(None)
    }

    /// Lets Argo CD's UI and ApplicationSets know the cluster, and keeps the hub's own controller off it.
    fn cluster_secret(&self, mut secret: Object, agent: &str) -> Object {
        let labels = [(SECRET_TYPE, "cluster"), (AGENT_LABEL, agent), (MANAGED_BY, "flagship")];
        secret.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        secret.set_annotation("argocd.argoproj.io/skip-reconcile", Some("true"));
        secret.set_secret("name", agent);
        secret.set_secret("server", format!("https://flagship.{}.svc:9090?agentName={agent}", self.hub.namespace));
        secret.set_secret("config", r#"{"tlsClientConfig":{"insecure":false}}"#);
        secret
    }

    /// Frees an Application of agents that will never answer for it. Their copies stay as they are.
    async fn release_finalizers(&self, key: &Key) -> Result<Revisit, CallError> {
        let release = |app: &mut Object| {
            let is_void = |holder: &&str| match self.agent(holder) {
                Some(agent) => {
                    agent.mode != AgentMode::Managed
                        || !self.routing.allows(&key.namespace)
                        || !self.routing.selects(app)
                }
                // Outside our namespaces, it may be another installation's agent.
                None => self.routing.allows(&key.namespace),
            };
            let void: Vec<String> = routing::holders(app).filter(is_void).map(routing::finalizer).collect();
            void.iter().for_each(|finalizer| app.set_finalizer(finalizer, false));
            if !void.is_empty() && self.routing.addressee(app).is_some() {
                routing::finish_deletion(app);
            }
        };
        self.stores.applications.edit(key, release).await.map(|_| None)
    }

    /// As Argo CD's controller would, which the hub does not have: once no Application uses the project.
    async fn release_project(&self, key: &Key) -> Result<Revisit, CallError> {
        if let Some(waiting_for) = self.stores.applications.waiting_for() {
            return Err(CallError::unanswered(format!("waiting for {waiting_for}")));
        } else if !self
            .stores
            .applications
            .matching(|app| self.routing.allows(&app.key().namespace) && app.text("/spec/project") == key.name)
            .is_empty()
        {
            return Ok(self.stores.projects.get(key).map(|_| PROJECT_RECHECK));
        }
        self.stores.projects.edit(key, routing::finish_deletion).await.map(|_| None)
    }

    /// A replica that died could not say that its agents are gone. One that lives contradicts this at once.
    async fn doubt_other_replicas(&self, members_before: Vec<Arc<Object>>) {
        let claims: Vec<_> =
            members_before.into_iter().map(|member| (member.key(), presence::stored(&member))).collect();
        tokio::time::sleep(TIME_TO_RECONNECT).await;
        for (key, claim) in
            claims.into_iter().filter(|(_, claim)| claim.connected && claim.replica != self.presence.replica)
        {
            if let Some(member) = self.members.get(&key).filter(|member| presence::stored(member) == claim)
                && let Err(error) = presence::publish(self, &member, &AgentStatus { connected: false, ..claim }).await
            {
                tracing::warn!(agent = key.name, %error, "cannot write status");
            }
        }
    }
}
