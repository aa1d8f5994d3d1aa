//! Keeping an agent's share of Argo CD's objects in step with the hub.
//!
//! An event from the agent only updates what is known about its object, and enqueues that object. Two loops then work
//! from that state and the hub's: one writes to the hub, the other sends to the agent. Neither waits for the other.
//!
//! - [`preflight`] checks that a session may start. It then runs in [`managed`] or [`autonomous`] mode, and in both,
//!   [`requests`] carries syncs, refreshes and terminations.
//! - [`routing`] decides which agent gets which object, and [`mirror`] what an agent's object looks like on the hub.
//! - An agent's [`inventory`] is the proof that an Application which the hub lacks was deleted.
//! - The [`quota`] limits how much agents can add to the hub's objects.
//! - The [`leader_reconciler`] does what needs no agent: [`cluster_secrets`] and [`finalizers`].

mod applications_by_agent;
mod autonomous;
mod cluster_secrets;
mod finalizers;
mod inventory;
mod leader_reconciler;
mod managed;
mod mirror;
mod preflight;
mod quota;
mod requests;
pub mod routing;

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    sync::{Arc, OnceLock},
};

pub use applications_by_agent::ApplicationsByAgent;
pub use cluster_secrets::ClusterSecrets;
pub use finalizers::Finalizers;
pub use leader_reconciler::{LeaderReconciler, WorkKey};
use parking_lot::Mutex;
pub use preflight::Preflight;
pub use quota::ObjectQuota;
pub use routing::Routing;

use self::{
    autonomous::Autonomous,
    managed::{FinishedDeletions, Managed},
    requests::{DeliveredOperations, Requests},
};
use super::{Config, auth::AgentLogin, directory::Directory};
use crate::{
    api::AgentMode,
    k8s::{object::Key, work_queue::Queue},
    link::{
        argocd::{Event, ObjectId, Stores},
        event_stream::{Ack, EventStream, Refusal},
    },
};

/// The type of the condition that shows on the hub why an agent refuses an Application.
const AGENT_ERROR: &str = "AgentError";
/// The most objects that one agent can make the principal keep track of.
const MAX_OBJECTS: usize = 50_000;

/// The hub's side of syncing, which all sessions read.
struct HubState {
    stores: Arc<Stores>,
    routing: Arc<Routing>,
    directory: Arc<Directory>,
    index: Arc<ApplicationsByAgent>,
    prunes_orphans: bool,
    quota: Arc<ObjectQuota>,
    finished_deletions: FinishedDeletions,
}

/// Starts the sync of each session, and holds what must outlive sessions.
pub struct Syncer {
    hub: HubState,
    /// The operations that each stock agent has taken, since it would run one twice.
    delivered: Mutex<HashMap<String, DeliveredOperations>>,
}

impl Syncer {
    pub fn new(
        config: &Config,
        stores: &Arc<Stores>,
        routing: &Arc<Routing>,
        directory: &Arc<Directory>,
        index: &Arc<ApplicationsByAgent>,
        quota: &Arc<ObjectQuota>,
    ) -> Self {
        let hub = HubState {
            stores: stores.clone(),
            routing: routing.clone(),
            directory: directory.clone(),
            index: index.clone(),
            prunes_orphans: config.prune_orphans,
            quota: quota.clone(),
            finished_deletions: FinishedDeletions::default(),
        };
        Self { hub, delivered: Mutex::default() }
    }

    /// Enqueues all of the session's objects, and returns what works them off. `orphans_changed` is called when
    /// [`SyncSession::orphans`] has changed.
    pub fn start<'a>(&'a self, session: &'a SyncSession, orphans_changed: &'a (dyn Fn() + Sync)) -> SyncEngine<'a> {
        let delivered = if session.is_our_agent() {
            DeliveredOperations::default()
        } else {
            self.delivered.lock().entry(session.agent.clone()).or_default().clone()
        };
        let requests = Requests::new(session, delivered);
        match session.mode {
            AgentMode::Managed => {
                SyncEngine::Managed(Managed::start(&self.hub, session, requests, orphans_changed).into())
            }
            AgentMode::Autonomous => SyncEngine::Autonomous(Autonomous::start(&self.hub, session, requests).into()),
        }
    }

    /// Drops what is remembered about an agent that no longer exists.
    pub fn forget_if_removed(&self, agent: &str) {
        if self.hub.directory.agent(agent).is_none() {
            self.delivered.lock().remove(agent);
        }
    }
}

/// The part of one session's sync that is seen from outside its task.
pub struct SyncSession {
    agent: String,
    mode: AgentMode,
    version: String,
    is_our_agent: bool,
    /// The namespace of the agent's Argo CD, once that is known.
    namespace: OnceLock<String>,
    events: Arc<EventStream>,
    /// The objects about which something may have to be sent.
    to_agent: Queue<ObjectId>,
    /// The objects that may have to be written on the hub.
    to_hub: Queue<ObjectId>,
    /// The Applications that the agent keeps although the hub no longer has them for it.
    orphans: Mutex<BTreeSet<Key>>,
}

impl SyncSession {
    pub fn new(login: &AgentLogin, events: &Arc<EventStream>) -> Self {
        Self {
            agent: login.agent.name.clone(),
            mode: login.agent.mode,
            version: login.version.clone(),
            is_our_agent: login.is_our_agent(),
            namespace: if login.namespace.is_empty() { OnceLock::new() } else { login.namespace.clone().into() },
            events: events.clone(),
            to_agent: Queue::default(),
            to_hub: Queue::default(),
            orphans: Mutex::default(),
        }
    }

    /// Enqueues an object that has changed on the hub.
    pub fn hub_changed(&self, id: &ObjectId) {
        self.to_agent.enqueue(id.clone());
        // A change to a mirror is undone.
        if self.mode == AgentMode::Autonomous {
            self.to_hub.enqueue(id.clone());
        }
    }

    /// The names of the first `limit` orphans.
    pub fn orphans(&self, limit: usize) -> Vec<String> {
        self.orphans.lock().iter().take(limit).map(Key::to_string).collect()
    }

    /// The namespace of the agent's Argo CD, which is empty until it is known.
    fn namespace(&self) -> &str {
        self.namespace.get().map_or("", String::as_str)
    }

    /// Whether the agent is flagship's own, and not a stock argocd-agent.
    fn is_our_agent(&self) -> bool {
        self.is_our_agent
    }
}

/// One session's sync, in its agent's mode.
pub enum SyncEngine<'a> {
    Managed(Box<Managed<'a>>),
    Autonomous(Box<Autonomous<'a>>),
}

impl SyncEngine<'_> {
    /// Takes in an event from the agent. It never waits.
    pub fn handle_event(&self, event: Event, ack: &mut Option<Ack>) -> Result<(), Refusal> {
        match self {
            Self::Managed(managed) => managed.handle_event(event, ack),
            Self::Autonomous(autonomous) => autonomous.handle_event(event, ack),
        }
    }

    /// Works off both queues.
    pub async fn run(&self) -> Infallible {
        match self {
            Self::Managed(managed) => managed.run().await,
            Self::Autonomous(autonomous) => autonomous.run().await,
        }
    }
}
