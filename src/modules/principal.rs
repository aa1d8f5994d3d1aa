//! The hub's end of the link that agents dial. This file only wires the parts together.
//!
//! - [`directory`] knows which agents exist, and [`auth`] which of them is calling.
//! - [`grpc`] accepts calls. Each open event stream is a [`session`].
//! - [`sync`] keeps an agent's share of Argo CD's objects in step. Nothing is queued for an agent that is offline: a
//!   new session starts from the hub's state.
//! - [`live_view`] serves Argo CD's requests for a member's resources, logs, terminals and cache.
//! - [`replicas`] lets every replica reach an agent, whichever of them holds its session.
//! - [`watchers`] turn changes on the hub into work for the others.

mod auth;
mod blocklist;
mod config;
mod directory;
mod grpc;
mod live_view;
mod replicas;
mod session;
mod sync;
mod watchers;

use std::{convert::Infallible, sync::Arc};

pub use config::Config;

use self::{
    auth::{Authenticator, ClientCertificates, Enroller, EnrolmentCas, Registrar, Tokens},
    blocklist::Blocklist,
    directory::{Directory, MemberStore},
    grpc::GrpcServer,
    live_view::{ClusterInfo, RedisProxy, ResourceProxy, spawn_redis_check},
    replicas::{AgentRouter, FailureDetector, PeerServer, Peers, Presence, Replica, StatusRecords},
    session::{SessionRunner, Sessions},
    sync::{
        ApplicationsByAgent, ClusterSecrets, Finalizers, LeaderReconciler, ObjectQuota, Preflight, Routing, Syncer,
    },
    watchers::{AgentWatcher, ObjectWatcher},
};
use crate::{
    k8s::hub::Hub,
    link::argocd::Stores,
    members::{Registry, sources::hub::Tunnels},
    net::{dial::DialConfig, listener::Listener, memory::MemoryBudget},
    runtime::{
        certificates::{authority::Usage, serving::ServingCertificate, shared_ca::SharedCa},
        health::Gate,
        leadership::Leadership,
        supervisor::Supervisor,
    },
};

/// What the principal uses of the daemon that it runs in.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub hub: &'a Hub,
    /// It must not be running yet, so that its first list is seen here.
    pub members: &'a MemberStore,
    pub registry: &'a Registry,
    pub dial: &'a Arc<DialConfig>,
    pub budget: &'a MemoryBudget,
    pub leadership: &'a Leadership,
}

/// Binds the principal's ports and hands its tasks to the supervisor. Returns the way to agents' tunnels, and the
/// certificate that agents are shown.
pub async fn spawn(
    config: &Config,
    Host { hub, members, registry, dial, budget, leadership }: Host<'_>,
    supervisor: &mut Supervisor,
) -> anyhow::Result<(Tunnels, Option<Arc<ServingCertificate>>)> {
    let listener = Listener::bind("principal.listen", config.listen).await?;
    let peer_listener = Listener::bind("principal.peer_listen", config.peer_listen).await?;

    let stores = Arc::new(Stores::new(&hub.client, &config.argocd_namespace, "").strict());
    let blocklist = Blocklist::new(config, hub, &stores, supervisor.health());
    let directory = Arc::new(Directory::new(config, &hub.namespace, members, &stores, &blocklist));
    let sessions = Arc::new(Sessions::default());

    let cas = EnrolmentCas::new(hub, members);
    let tokens = Arc::new(Tokens::new(hub));
    let certificates = Arc::new(ClientCertificates::new(config, &directory, &cas.agent)?);
    let registrar = Registrar::new(config, hub, &directory, members, &stores.secrets);
    let authenticator = Arc::new(Authenticator::new(config, &directory, &tokens, &certificates, registrar)?);
    let enroller = Enroller::new(config, hub, members, &directory, &certificates, &cas);

    let replica = Replica::this_process(peer_listener.address());
    let peers = Arc::new(Peers::spawn(dial, hub, supervisor));
    let records = StatusRecords::new(&directory, members, &stores.secrets);
    let presence = Arc::new(Presence::new(&replica, &records, &sessions, registry));
    let router = Arc::new(AgentRouter::new(&replica, &records, &sessions, &peers));
    PeerServer::new(&replica, &peers, &sessions).spawn(peer_listener, budget, supervisor);

    let resource_proxy_ca = SharedCa::new("resource-proxy", hub);
    let routing = Arc::new(Routing::new(config));
    let index = Arc::new(ApplicationsByAgent::new(&routing));
    let quota = Arc::new(ObjectQuota::new(&routing, budget));
    let syncer = Arc::new(Syncer::new(config, &stores, &routing, &directory, &index, &quota));
    let secrets = ClusterSecrets::new(config, &hub.namespace, &stores, &index, &directory, &tokens, &resource_proxy_ca);
    let finalizers = Finalizers::new(&stores, &routing, &directory);
    let leader = Arc::new(LeaderReconciler::new(config, leadership, &directory, &index, secrets, finalizers));
    spawn_leader(&leader, FailureDetector::new(&replica, &records, &peers), supervisor, leadership);

    let agents = AgentWatcher::new(&directory, &sessions, &authenticator, &syncer, &presence, &leader, &cas);
    agents.observe(members);
    let objects = ObjectWatcher::new(&stores, &routing, &index, &quota, &sessions, &leader, &agents);
    let state = StateTask {
        directory: directory.clone(),
        tokens: tokens.clone(),
        agent_ca: cas.agent.clone(),
        presence: presence.clone(),
        agents,
        blocklist,
        objects: config.argocd_enabled.then_some(objects),
    };
    state.spawn(supervisor);

    let preflight = Preflight::new(config, &hub.client, &stores, &routing);
    let cluster_info = ClusterInfo::new(&config.redis, &directory, &router);
    let runner = SessionRunner::new(config, &sessions, &authenticator, preflight, &syncer, &presence, cluster_info);
    let routes = grpc::routes(config, &authenticator, enroller, runner, &sessions, dial, registry)?;
    let tls = config.tls.serving().reached_at(config.public_url.as_deref());
    let certificate =
        (!config.h2c).then(|| ServingCertificate::spawn("principal-tls", tls, &cas.serving, Usage::Server, supervisor));
    let acceptor = certificate.as_ref().map(ServingCertificate::acceptor).transpose()?;
    GrpcServer::new(config, acceptor, routes, &authenticator, &sessions).spawn(listener, budget, supervisor);

    let mut redis_acceptor = None;
    if let Some(address) = config.resource_proxy.listen {
        let listener = Listener::bind("principal.resource_proxy.listen", address).await?;
        let tls = config.resource_proxy.tls.clone().reached_at(config.resource_proxy.url.as_deref());
        let certificate =
            ServingCertificate::spawn("resource-proxy-tls", tls, &resource_proxy_ca, Usage::Server, supervisor);
        redis_acceptor = config.redis_proxy_tls.then(|| certificate.acceptor()).transpose()?;
        ResourceProxy::new(&config.resource_proxy, certificate.acceptor()?, &directory, &tokens, &router)?
            .spawn(listener, budget, supervisor);
    }
    if let Some(address) = config.redis_proxy_listen {
        let listener = Listener::bind("principal.redis_proxy_listen", address).await?;
        RedisProxy::new(&config.redis, redis_acceptor, &stores.applications, &routing, &directory, &router)
            .spawn(listener, budget, supervisor);
    }
    if config.redis.address.is_some() {
        spawn_redis_check(&config.redis, supervisor);
    }
    Ok((router.tunnels(), certificate))
}

fn spawn_leader(
    reconciler: &Arc<LeaderReconciler>,
    detector: FailureDetector,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) {
    let reconciler = reconciler.clone();
    let detector = Arc::new(detector);
    // The task's name is a label of metrics.
    supervisor.spawn_on_leader("principal-janitor", leadership, move || {
        let reconciler = reconciler.clone();
        let detector = detector.clone();
        async move {
            tokio::select! {
                never = reconciler.run() => Ok(never),
                never = detector.detect_dead_replicas() => Ok(never),
            }
        }
    });
}

/// The task that follows the hub on every replica, and opens the principal's readiness gate.
struct StateTask {
    directory: Arc<Directory>,
    tokens: Arc<Tokens>,
    agent_ca: Arc<SharedCa>,
    presence: Arc<Presence>,
    agents: Arc<AgentWatcher>,
    blocklist: Blocklist,
    /// `None` on a hub without Argo CD.
    objects: Option<ObjectWatcher>,
}

impl StateTask {
    fn spawn(self, supervisor: &mut Supervisor) {
        let task = Arc::new(self);
        let gate = supervisor.health().gate("principal-state", "principal");
        supervisor.spawn("principal-state", move || task.clone().run(gate.clone()));
    }

    async fn run(self: Arc<Self>, gate: Gate) -> anyhow::Result<Infallible> {
        let watch_objects = async {
            match &self.objects {
                Some(objects) => objects.run().await,
                None => self.blocklist.run(|| self.agents.close_unadmitted_sessions()).await,
            }
        };
        tokio::select! {
            never = self.open_when_ready(&gate) => Ok(never),
            never = watch_objects => Ok(never),
            never = self.agent_ca.run() => Ok(never),
            never = self.agents.follow_agent_ca() => Ok(never),
            never = self.tokens.maintain_key() => Ok(never),
            never = self.presence.run() => Ok(never),
        }
    }

    /// Argo CD's CRDs are not waited for: without them, only syncing is out of service.
    async fn open_when_ready(&self, gate: &Gate) -> Infallible {
        let report = |problem: &str| gate.set(Some(problem.to_owned()));
        self.directory.synced(report).await;
        self.tokens.wait_for_key(report).await;
        gate.open();
        std::future::pending().await
    }
}
