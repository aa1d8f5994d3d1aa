//! The leader's share: what has to happen whether or not an agent is connected.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fmt,
    sync::Arc,
    time::Duration,
};

use kube::ResourceExt;
use serde_json::json;

use super::{Principal, directory, directory::Agent, presence, routing};
use crate::{
    api::{
        AgentMode, AgentStatus,
        keys::{ARGOCD_AGENT_NAME, ARGOCD_SECRET_TYPE, ARGOCD_SKIP_RECONCILE, MANAGED_BY},
    },
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::{Queue, RequeueAfter},
    },
    runtime::leadership::Leadership,
};

/// A replica that misses two in a row is taken for dead.
const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(5);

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
            self.chores.enqueue(chore);
        }
    }
}

pub async fn run(principal: Arc<Principal>) -> anyhow::Result<Infallible> {
    let Principal { stores, janitor, .. } = &*principal;
    for store in principal.needed_for_logins() {
        store.synced(|_| ()).await;
    }
    stores.applications.all().iter().for_each(|app| janitor.mark(Chore::Finalizers(app.key())));
    stores.projects.matching(Object::is_terminating).iter().for_each(|it| janitor.mark(Chore::Project(it.key())));

    let work = async |chore| match chore {
        Chore::Agent(name) => principal.tend_agent(&name).await,
        Chore::Project(key) => principal.release_project(&key).await,
        Chore::Finalizers(key) => principal.release_finalizers(&key).await,
    };
    Ok(tokio::join!(janitor.chores.run(8, work), principal.follow_credentials(), principal.call_the_roll()).0)
}

impl Principal {
    /// Looks at every agent now, and again whenever what goes into all their cluster Secrets has changed.
    async fn follow_credentials(&self) {
        let (mut last, anybody) = (None, Agent { name: String::new(), mode: AgentMode::Managed, uid: String::new() });
        loop {
            let now = Some(self.cluster_config(&anybody).ok());
            if std::mem::replace(&mut last, now) != last {
                let (members, secrets) = (self.members.all(), self.stores.secrets.all());
                let labelled = secrets.iter().filter_map(|it| it.label(ARGOCD_AGENT_NAME).map(str::to_owned));
                members
                    .iter()
                    .map(|it| it.name_any())
                    .chain(labelled)
                    .for_each(|name| self.janitor.mark(Chore::Agent(name)));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn tend_agent(&self, name: &str) -> Result<RequeueAfter, CallError> {
        if !self.config.argocd_enabled {
            return Ok(None);
        }
        self.concerns.of(name).into_iter().for_each(|key| self.janitor.mark(Chore::Finalizers(key)));

        let (key, secrets) =
            (Key::new(&self.config.argocd_namespace, &format!("cluster-{name}")), &self.stores.secrets);
        let member = self.members.get(&Key::new("", name));
        if let Some(agent) =
            member.as_deref().and_then(directory::declared).filter(|_| self.foreign_cluster_secret(name).is_none())
        {
            // One that exists stays although a restore has lost the status: ApplicationSets would delete without it.
            let (syncs, config) =
                (member.is_some_and(|member| presence::stored(&member).argocd), self.cluster_config(&agent)?);
            let decide = |current: Option<&Object>| match current {
                Some(foreign) if !directory::is_ours(foreign) => Ok(None),
                None if !syncs => Ok(None),
                _ => Ok(Some(self.cluster_secret(current.cloned().unwrap_or_else(|| key.blank()), name, &config))),
            };
            secrets.api().write(&key, decide).await?;
        } else if let Some(secret) = secrets.get(&key).filter(|secret| directory::is_ours(secret)) {
            secrets.api().delete(&secret).await?;
        }
        Ok(None)
    }

    /// Lets Argo CD's UI and ApplicationSets know the cluster, and keeps the hub's own controller off it.
    fn cluster_secret(&self, mut secret: Object, agent: &str, config: &str) -> Object {
        let labels = [(ARGOCD_SECRET_TYPE, "cluster"), (ARGOCD_AGENT_NAME, agent), (MANAGED_BY, "flagship")];
        secret.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        secret.set_annotation(ARGOCD_SKIP_RECONCILE, Some("true"));
        secret.set_secret("name", agent);
        secret.set_secret("server", self.cluster_server(agent));
        secret.set_secret("config", config);
        secret
    }

    /// How Argo CD logs in to the resource proxy.
    fn cluster_config(&self, agent: &Agent) -> Result<String, CallError> {
        let (mut config, proxy) = (json!({"tlsClientConfig": {"insecure": false}}), &self.config.resource_proxy);
        if proxy.listen.is_some() {
            let token = self.auth.tokens.issue_for_live_view(agent);
            config["bearerToken"] = token.map_err(|status| CallError::pending(status.message()))?.into();
        }
        if proxy.listen.is_some() && proxy.tls.cert_file.is_none() {
            let ca = self
                .resource_proxy_ca
                .current()
                .map_err(|problem| CallError::pending(format!("waiting for {problem}")))?;
            config["tlsClientConfig"]["caData"] = json!(k8s_openapi::ByteString(ca.bundle_pem().into()));
        }
        Ok(config.to_string())
    }

    /// Frees an Application of agents that will never answer for it. Their copies stay as they are.
    async fn release_finalizers(&self, key: &Key) -> Result<RequeueAfter, CallError> {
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
        self.stores.applications.api().edit(key, release).await.map(|_| None)
    }

    /// As Argo CD's controller would, which the hub does not have: once no Application uses the project.
    async fn release_project(&self, key: &Key) -> Result<RequeueAfter, CallError> {
        if let Some(waiting_for) = self.stores.applications.waiting_for() {
            return Err(CallError::pending(format!("waiting for {waiting_for}")));
        } else if !self
            .stores
            .applications
            .matching(|app| self.routing.allows(&app.key().namespace) && app.text("/spec/project") == key.name)
            .is_empty()
        {
            return Ok(self.stores.projects.get(key).map(|_| PROJECT_RECHECK));
        }
        self.stores.projects.api().edit(key, routing::finish_deletion).await.map(|_| None)
    }

    /// A replica that died could not say that its agents are gone. One that lives but cannot be reached contradicts this,
    /// and is then left alone until it has answered again.
    async fn call_the_roll(&self) {
        let mut misses = BTreeMap::<(String, String), u32>::new();
        loop {
            tokio::time::sleep(ROLL_CALL_INTERVAL).await;
            let replica_of = |member: &Object| {
                let claim =
                    Some(presence::stored(member)).filter(|it| it.connected && it.replica != self.presence.replica)?;
                Some((claim.replica, claim.address))
            };
            let replicas: BTreeSet<_> = self.members.all().iter().filter_map(|member| replica_of(member)).collect();
            misses.retain(|replica, _| replicas.contains(replica));
            for replica in replicas {
                let is_alive = self.is_alive(&replica.0, &replica.1).await;
                let missed = misses.entry(replica.clone()).or_default();
                *missed = if is_alive { 0 } else { missed.saturating_add(1) };
                if *missed != 2 {
                    continue;
                }
                tracing::warn!(
                    replica = replica.0,
                    address = replica.1,
                    "a replica does not answer on principal.peer_listen"
                );
                for member in self.members.matching(|member| replica_of(member).as_ref() == Some(&replica)) {
                    let gone = AgentStatus { connected: false, ..presence::stored(&member) };
                    if presence::publish(self, &member, &gone).await.is_err() {
                        *missed = 1;
                    }
                }
            }
        }
    }
}
