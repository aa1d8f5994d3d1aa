//! The hub's end of the link that agents dial.
//!
//! [`server`] accepts calls, [`auth`] says which agent of the [`directory`] is making them, and [`services`] answers
//! them. Each open stream is a [`session`], which syncs that agent's share of Argo CD's objects. Nothing is kept for an
//! agent that is offline: a new session starts from the hub's state. The leader's [`janitor`] does what needs no agent.
//!
//! A session also lends the agent's tunnel and Argo CD's [`live`] view, which every replica can [`reach`] through its [`peers`].

mod applications_by_agent;
mod auth;
mod config;
mod directory;
mod enrolment;
mod leader_reconciler;
mod live;
mod mirror;
mod peers;
mod presence;
mod reach;
mod routing;
mod server;
mod services;
mod session;
mod websocket;

use std::{convert::Infallible, sync::Arc};

pub use config::Config;
use futures::future::select_all;
use kube::ResourceExt;
use tokio_util::task::TaskTracker;

use self::{
    applications_by_agent::Concerns,
    auth::Auth,
    enrolment::Cas,
    leader_reconciler::{Chore, Janitor},
    peers::Peers,
    presence::Presence,
    reach::Service,
    routing::Routing,
    session::Sessions,
};
use crate::{
    api::keys::ARGOCD_AGENT_NAME,
    k8s::{
        hub::Hub,
        object::{Object, ObjectExt},
        store::Store,
    },
    link::argocd::{Kind, ObjectId, Stores},
    members::{Registry, sources::hub::Tunnels},
    net::{dial::DialConfig, listener::Listener, transport::LazyTransport},
    runtime::{
        certificates::{authority::Usage, serving::ServingCertificate, shared_ca::SharedCa},
        health::Gate,
        leadership::Leadership,
        supervisor::Supervisor,
    },
};

struct Principal {
    config: Config,
    hub: Hub,
    routing: Routing,
    members: Arc<Store>,
    registry: Registry,
    dialling: Arc<DialConfig>,
    cas: Cas,
    resource_proxy_ca: Arc<SharedCa>,
    peers: Peers,
    stores: Stores,
    concerns: Concerns,
    auth: Auth,
    sessions: Sessions,
    presence: Presence,
    janitor: Janitor,
    /// Connections and sessions, which the drain waits for.
    tasks: TaskTracker,
}

/// Binds the principal's ports and hands its tasks to the supervisor.
pub async fn spawn(
    config: &Config,
    dialling: &Arc<DialConfig>,
    hub: &Hub,
    registry: &Registry,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<(Tunnels, Option<Arc<ServingCertificate>>)> {
    let listener = Listener::bind("principal.listen", config.listen).await?;
    let peer_listener = Listener::bind("principal.peer_listen", config.peer_listen).await?;
    let kind = crate::k8s::object_api::resource(crate::api::API_VERSION, "MemberCluster");
    let members = Arc::new(Store::new(&hub.client, kind, "", hub.ours()));
    let (cas, tls) = (Cas::new(hub, &members), config.tls.serving().reached_at(config.public_url.as_deref()));
    let certificate =
        (!config.h2c).then(|| ServingCertificate::spawn("principal-tls", tls, &cas.serving, Usage::Server, supervisor));
    let acceptor = certificate.as_ref().map(|certificate| certificate.acceptor()).transpose()?;
    let principal = Arc::new(Principal {
        config: config.clone(),
        hub: hub.clone(),
        routing: Routing::new(config),
        members,
        registry: registry.clone(),
        dialling: dialling.clone(),
        cas,
        resource_proxy_ca: SharedCa::new("resource-proxy", hub),
        peers: Peers::spawn(&peer_listener, dialling, hub, supervisor),
        stores: Stores::new(&hub.client, &config.argocd_namespace, "").strict(),
        concerns: Concerns::default(),
        auth: Auth::new(config, hub)?,
        sessions: Sessions::default(),
        presence: Presence::default(),
        janitor: Janitor::new(leadership),
        tasks: TaskTracker::new(),
    });

    let (shared, gate) = (principal.clone(), supervisor.health().gate("principal-state", "principal"));
    supervisor.spawn("principal-state", move || shared.clone().follow_the_hub(gate.clone()));
    let shared = principal.clone();
    supervisor.spawn_on_leader("principal-janitor", leadership, move || leader_reconciler::run(shared.clone()));
    let shared = principal.clone();
    supervisor.spawn_server("principal", move |draining| {
        server::serve(shared.clone(), listener.clone(), acceptor.clone(), draining)
    });
    let shared = principal.clone();
    supervisor
        .spawn_server("principal-peers", move |draining| peers::serve(shared.clone(), peer_listener.clone(), draining));
    live::spawn(&principal, supervisor).await?;
    let tunnels: Tunnels = Arc::new(move |name| {
        let (principal, name) = (principal.clone(), name.to_owned());
        Box::new(LazyTransport(move || principal.reach(&name, Service::Tunnel)))
    });
    Ok((tunnels, certificate))
}

impl Principal {
    async fn follow_the_hub(self: Arc<Self>, gate: Gate) -> anyhow::Result<Infallible> {
        // Argo CD's CRDs are not waited for: without them, only syncing is out of service.
        let open_gate = async {
            for store in self.needed_for_logins() {
                store.synced(|problem| gate.set(Some(problem.to_owned()))).await;
            }
            self.auth.tokens.has_key(|problem| gate.set(Some(problem.to_owned()))).await;
            gate.open();
            std::future::pending().await
        };
        let member_changed = |old: Option<&Object>, new: Option<&Object>| {
            let name = old.or(new).map(Object::name_any).unwrap_or_default();
            if old.map(directory::declared) != new.map(directory::declared) {
                self.agent_changed(&name);
            }
            let [before, after] = [old, new].map(|member| member.map(presence::stored).unwrap_or_default());
            if (before.connected, &before.replica) != (after.connected, &after.replica) {
                self.registry.wake(&name);
            }
            if before.argocd != after.argocd {
                self.janitor.mark(Chore::Agent(name.clone()));
            }
            self.presence.mark(name);
        };
        let argocd = async {
            match self.config.argocd_enabled {
                true => self.stores.run(&Kind::ALL, |kind, old, new| self.changed(kind, old, new)).await,
                false => std::future::pending().await,
            }
        };
        let drop_retired = async {
            let mut changes = self.cas.agent.subscribe();
            while changes.changed().await.is_ok() {
                self.sessions.all().iter().for_each(|session| session.close_unless_admitted(&self));
            }
            std::future::pending().await
        };
        let tasks: [futures::future::BoxFuture<'_, Infallible>; 7] = [
            Box::pin(open_gate),
            Box::pin(self.members.run(member_changed)),
            Box::pin(argocd),
            Box::pin(self.cas.agent.run()),
            Box::pin(drop_retired),
            Box::pin(self.auth.tokens.maintain_key()),
            Box::pin(self.presence.run(&self)),
        ];
        Ok(select_all(tasks).await.0)
    }

    fn needed_for_logins(&self) -> impl Iterator<Item = &Store> {
        let of_argocd = [&self.stores.secrets, &self.stores.config_maps].into_iter();
        of_argocd.filter(|_| self.config.argocd_enabled).chain([&*self.members])
    }

    fn agent_changed(&self, name: &str) {
        self.sessions.get(name).into_iter().for_each(|session| session.close_unless_admitted(self));
        match self.agent(name) {
            Some(_) => self.cas.serving.want(),
            None => self.sessions.forget(name),
        }
        self.janitor.mark(Chore::Agent(name.to_owned()));
    }

    /// Tells the sessions that an object concerns, or concerned.
    fn changed(&self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        // First, so that a session which opens meanwhile either finds it there or is told.
        if kind == Kind::Application {
            self.concerns.update(&self.routing, old, new);
        }
        for object in [old, new].into_iter().flatten() {
            let item = ObjectId(kind, object.key());
            match kind {
                Kind::Application => {
                    let agents = self.routing.concerned(object);
                    agents.filter_map(|name| self.sessions.get(name)).for_each(|session| session.mark(&item));
                    if routing::holders(object).next().is_some() {
                        self.janitor.mark(Chore::Finalizers(item.1));
                    }
                }
                Kind::Repository if let Some(name) = object.label(ARGOCD_AGENT_NAME) => self.agent_changed(name),
                Kind::GpgKey if item.1.name == auth::BLOCKLIST => {
                    self.sessions.all().iter().for_each(|session| session.close_unless_admitted(self));
                }
                _ if Stores::is_of_kind(kind, object) => {
                    if kind == Kind::AppProject && object.is_terminating() {
                        self.janitor.mark(Chore::Project(object.key()));
                    }
                    // Repositories go where their project goes.
                    let follows = |secret: &Object| routing::project_of(secret).as_ref() == Some(&item.1.name);
                    let mut items = if kind == Kind::AppProject {
                        self.stores.items(Kind::Repository, follows)
                    } else {
                        Vec::new()
                    };
                    items.insert(0, item);
                    self.sessions.all().iter().for_each(|session| items.iter().for_each(|item| session.mark(item)));
                }
                _ => {}
            }
        }
    }
}
