//! The hub's end of the link that agents dial.
//!
//! [`server`] accepts calls, [`auth`] says which agent of the [`directory`] is making them, and [`services`] answers
//! them. Each open stream is a [`session`], which syncs that agent's share of Argo CD's objects. Nothing is kept for an
//! agent that is offline: a new session starts from the hub's state. The leader's [`janitor`] does what needs no agent.

mod auth;
mod config;
mod directory;
mod janitor;
mod mirror;
mod presence;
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
    auth::Auth,
    janitor::{Chore, Janitor},
    presence::Presence,
    routing::Routing,
    session::Sessions,
};
use crate::{
    argocd::{Item, Kind, Stores},
    hub::Hub,
    listener::Listener,
    store::{Object, ObjectExt, Store},
    supervisor::{Gate, Leadership, Supervisor},
    tls::ServingCertificate,
};

struct Principal {
    config: Config,
    hub: Hub,
    routing: Routing,
    members: Store,
    stores: Stores,
    auth: Auth,
    sessions: Sessions,
    presence: Presence,
    janitor: Janitor,
    /// Connections and sessions, which the drain waits for.
    tasks: TaskTracker,
}

/// Binds the principal's port and hands its tasks to the supervisor.
pub async fn spawn(
    config: &Config,
    hub: &Hub,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    let listener = Listener::bind("principal.listen", config.listen).await?;
    let tls = (!config.h2c)
        .then(|| ServingCertificate::spawn("principal", "principal-tls", config.tls.serving(), hub, supervisor));
    let acceptor = tls.transpose()?;
    let principal = Arc::new(Principal {
        config: config.clone(),
        hub: hub.clone(),
        routing: Routing::new(config),
        members: hub.member_clusters(),
        stores: Stores::new(&hub.client, &config.argocd_namespace, ""),
        auth: Auth::new(config, hub)?,
        sessions: Sessions::default(),
        presence: Presence::default(),
        janitor: Janitor::new(leadership),
        tasks: TaskTracker::new(),
    });

    let (shared, gate) = (principal.clone(), supervisor.health().gate("principal-state", "principal"));
    supervisor.spawn("principal-state", move || shared.clone().follow_the_hub(gate.clone()));
    let shared = principal.clone();
    supervisor.spawn_on_leader("principal-janitor", leadership, move || janitor::run(shared.clone()));
    supervisor.spawn_server("principal", move |draining| {
        server::serve(principal.clone(), listener.clone(), acceptor.clone(), draining)
    });
    Ok(())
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
            self.presence.mark(name);
        };
        let tasks: [futures::future::BoxFuture<'_, Infallible>; 5] = [
            Box::pin(open_gate),
            Box::pin(self.members.run(member_changed)),
            Box::pin(self.stores.run(&Kind::ALL, |kind, old, new| self.changed(kind, old, new))),
            Box::pin(self.auth.tokens.maintain_key()),
            Box::pin(self.presence.run(&self)),
        ];
        Ok(select_all(tasks).await.0)
    }

    fn needed_for_logins(&self) -> [&Store; 3] {
        [&self.members, &self.stores.secrets, &self.stores.config_maps]
    }

    fn agent_changed(&self, name: &str) {
        self.sessions.get(name).into_iter().for_each(|session| session.close_unless_admitted(self));
        if self.agent(name).is_none() {
            self.sessions.forget(name);
        }
        self.janitor.mark(Chore::Agent(name.to_owned()));
    }

    /// Tells the sessions that an object concerns, or concerned.
    fn changed(&self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        for object in [old, new].into_iter().flatten() {
            let item = Item(kind, object.key());
            match kind {
                Kind::Application => {
                    let agents = self.routing.concerned(object);
                    agents.filter_map(|name| self.sessions.get(name)).for_each(|session| session.mark(&item));
                    if routing::holders(object).next().is_some() {
                        self.janitor.mark(Chore::Finalizers(item.1));
                    }
                }
                Kind::Repository if let Some(name) = object.label(directory::AGENT_LABEL) => self.agent_changed(name),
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
