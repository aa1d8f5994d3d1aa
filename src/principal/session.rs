//! One agent's open stream.
//!
//! Events that arrive only update what is known about their object, and mark it. Two loops then work from that state
//! and the hub's: one writes to the hub, the other sends to the agent. Neither ever waits for the other.

mod autonomous;
mod managed;
mod requests;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use self::{autonomous::Autonomous, managed::Managed};
use super::{
    Principal,
    auth::{Login, Peer},
};
use crate::{
    admin::Series,
    api::{AgentMode, AgentStatus},
    argocd::{Event, Item, Kind, Link, Mapping, VERSION, unique_id, wire::eventstreamapi},
    hub::CallError,
    store::{Key, Object, ObjectExt, Store, resource, set},
    work::Queue,
};

/// Objects that one agent can make the principal keep track of.
const MOST_OBJECTS: usize = 50_000;
const MOST_ORPHANS_IN_STATUS: usize = 20;
/// Stock agents may say nothing for ever. The connection's pings notice a dead one.
const LONGEST_SILENCE: Duration = Duration::MAX;
const LONGEST_WAIT_FOR_THE_HUB: Duration = Duration::from_secs(10);
/// Agents take a new id to mean a new hub, so upstream's is kept if there is one.
const IDENTITY: (&str, &str) = ("argocd-agent-principal-identity", "principal-uid");

/// The id of the last operation that a stock agent took for each Application, since it would run one twice.
type Delivered = Arc<Mutex<HashMap<Key, String>>>;

#[derive(Default)]
pub struct Sessions {
    open: Mutex<HashMap<String, Arc<Session>>>,
    /// For agents that have an operation pending. It outlives their streams.
    delivered: Mutex<HashMap<String, Delivered>>,
    draining: CancellationToken,
}

impl Sessions {
    pub fn get(&self, agent: &str) -> Option<Arc<Session>> {
        self.open.lock().get(agent).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.open.lock().values().cloned().collect()
    }

    pub fn drain(&self) {
        self.draining.cancel();
    }

    pub fn forget(&self, agent: &str) {
        self.delivered.lock().remove(agent);
    }
}

pub struct Session {
    login: Login,
    peer: Arc<Peer>,
    link: Link,
    connected_at: String,
    /// Objects about which something may have to be sent.
    down: Queue<Item>,
    /// Objects that may have to be written on the hub.
    up: Queue<Item>,
    orphans: Mutex<BTreeSet<Key>>,
    closed: CancellationToken,
    why_closed: OnceLock<String>,
}

/// Whatever goes wrong, the stream ends with Unavailable: after most other codes, stock agents never reconnect.
pub async fn open(
    principal: Arc<Principal>,
    login: Login,
    peer: Arc<Peer>,
    incoming: Streaming<eventstreamapi::Event>,
) -> Result<impl Stream<Item = Result<eventstreamapi::Event, Status>>, Status> {
    let synced = futures::future::join_all(Kind::ALL.map(|kind| principal.stores.of(kind).synced(|_| ())));
    drop(tokio::time::timeout(LONGEST_WAIT_FOR_THE_HUB, synced).await);
    if let Some(waiting_for) = principal.stores.waiting_for(&Kind::ALL) {
        return Err(Status::unavailable(format!("the principal is waiting for {waiting_for}")));
    }
    let uid = prepare(&principal, &login).await.map_err(|error| Status::unavailable(format!("the hub: {error}")))?;
    let (link, outgoing) = Link::new(Some(uid));
    let session = Arc::new(Session {
        login,
        peer,
        link,
        connected_at: format!("{:.6}", jiff::Timestamp::now()),
        down: Queue::default(),
        up: Queue::default(),
        orphans: Mutex::default(),
        closed: principal.sessions.draining.child_token(),
        why_closed: OnceLock::new(),
    });
    let replaced = principal.sessions.open.lock().insert(session.agent().to_owned(), session.clone());
    replaced.into_iter().for_each(|old| old.close("the agent has opened a newer stream"));
    // It may have been removed since its token was checked, when there was no session to tell.
    session.close_unless_admitted(&principal);
    principal.tasks.spawn(session.clone().run(principal.clone(), incoming));

    let (closed, until_dropped) = (session.closed.clone().cancelled_owned(), session.closed.clone().drop_guard());
    let last = async move {
        drop(until_dropped);
        Err(Status::unavailable(session.why_closed()))
    };
    Ok(outgoing.take_until(closed).map(Ok).chain(stream::once(last)))
}

/// Creates what the session needs on the hub, and returns the principal's id.
async fn prepare(principal: &Principal, Login { agent, .. }: &Login) -> Result<String, CallError> {
    let config = &principal.config;
    let needs_namespace = config.mapping == Mapping::Namespace || agent.mode == AgentMode::Autonomous;
    if config.create_namespaces && needs_namespace && principal.routing.allows(&agent.name) {
        let (key, namespaces) =
            (Key::new("", &agent.name), Store::unwatched(&principal.hub.client, resource("v1", "Namespace")));
        let mut namespace = key.blank();
        namespace.metadata.labels = Some(config.namespace_labels.clone());
        namespaces.write(&key, |existing| Ok(existing.is_none().then(|| namespace.clone()))).await?;
    }

    let (key, id) = (Key::new(&config.argocd_namespace, IDENTITY.0), |it: &Object| {
        it.text(&format!("/data/{}", IDENTITY.1)).to_owned()
    });
    let with_id = |identity: &mut Object| {
        if id(identity).is_empty() {
            set(&mut identity.data, &["data", IDENTITY.1], unique_id());
        }
    };
    Ok(id(&*principal.stores.config_maps.ensure(&key, with_id).await?))
}

impl Session {
    fn agent(&self) -> &str {
        &self.login.agent.name
    }

    fn is_our_agent(&self) -> bool {
        VERSION.split_once('-').is_some_and(|(name, _)| self.login.version.starts_with(name))
    }

    pub fn mark(&self, item: &Item) {
        self.down.mark(item.clone());
        if self.login.agent.mode == AgentMode::Autonomous {
            self.up.mark(item.clone());
        }
    }

    pub fn close(&self, why: &str) {
        self.why_closed.get_or_init(|| why.to_owned());
        self.closed.cancel();
    }

    pub fn close_unless_admitted(&self, principal: &Principal) {
        principal.still_admits(&self.peer, &self.login).unwrap_or_else(|status| self.close(status.message()));
    }

    fn why_closed(&self) -> &str {
        self.why_closed.get().map_or("the connection was lost, or this replica is stopping", String::as_str)
    }

    pub fn status(&self, replica: &str) -> AgentStatus {
        AgentStatus {
            connected: true,
            version: self.login.version.clone(),
            connected_at: self.connected_at.clone(),
            replica: replica.to_owned(),
            orphaned_applications: self
                .orphans
                .lock()
                .iter()
                .take(MOST_ORPHANS_IN_STATUS)
                .map(Key::to_string)
                .collect(),
        }
    }

    async fn run(self: Arc<Self>, principal: Arc<Principal>, incoming: Streaming<eventstreamapi::Event>) {
        let (agent, sessions) = (self.agent(), &principal.sessions);
        tracing::info!(agent, version = ?self.login.version, source = %self.peer.address.ip(), "agent connected");
        let connected = Series::new("flagship_principal_agent_connected", &[("agent", agent)], 1.0);
        principal.presence.mark(agent.to_owned());
        let delivered = match self.is_our_agent() {
            true => Delivered::default(),
            false => sessions.delivered.lock().entry(agent.to_owned()).or_default().clone(),
        };

        let sync = async {
            match self.login.agent.mode {
                AgentMode::Managed => Managed::new(&principal, &self, delivered).run(incoming).await,
                AgentMode::Autonomous => Autonomous::new(&principal, &self, delivered).run(incoming).await,
            }
        };
        tokio::select! {
            biased;
            () = self.closed.cancelled() => {}
            why = sync => self.close(&why),
            never = self.link.keep_busy(principal.config.keepalive_interval, Event::Processed) => match never {},
        }

        tracing::info!(agent, why = ?self.why_closed(), "agent disconnected");
        drop(connected);
        // Not by name alone: the agent may have a newer session by now.
        sessions.open.lock().retain(|_, open| !Arc::ptr_eq(open, &self));
        if principal.agent(agent).is_none() {
            sessions.forget(agent);
        }
        // Here rather than in the background, so that a drain waits for it.
        drop(principal.presence.write(&principal, agent).await);
        principal.presence.mark(agent.to_owned());
    }
}
