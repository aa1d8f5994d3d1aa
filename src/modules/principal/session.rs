//! One agent's open stream.
//!
//! Events that arrive only update what is known about their object, and mark it. Two loops then work from that state
//! and the hub's: one writes to the hub, the other sends to the agent. Neither ever waits for the other.

mod autonomous;
mod managed;
mod requests;
mod tunnel;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, OnceLock},
    task::Poll,
    time::{Duration, Instant},
};

use arc_swap::ArcSwapOption;
use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use self::{
    autonomous::Autonomous,
    managed::{Deleted, Managed},
};
use super::{
    Principal,
    auth::{Login, Peer},
    live::{LiveView, cluster_info},
    presence,
};
use crate::{
    api::{AgentMode, AgentStatus},
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        object_api::{ObjectApi, resource},
        work_queue::Queue,
    },
    link::{
        VERSION,
        argocd::{Event, Kind, Mapping, ObjectId},
        event_stream::{Ack, EventStream, Refusal},
        proto::eventstreamapi,
        tunnel::Remote,
        unique_id,
    },
    net::http2::Connection,
    runtime::metrics::Series,
    util::backoff::jitter,
};

/// Objects that one agent can make the principal keep track of.
const MAX_OBJECTS: usize = 50_000;
const MAX_ORPHANS_IN_STATUS: usize = 20;
/// Stock agents may say nothing for ever. The connection's pings notice a dead one.
const SILENCE_TIMEOUT: Duration = Duration::MAX;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// Agents take a new id to mean a new hub, so upstream's is kept if there is one.
const IDENTITY: (&str, &str) = ("argocd-agent-principal-identity", "principal-uid");

/// The id of the last operation that a stock agent took for each Application, since it would run one twice.
type Delivered = Arc<Mutex<HashMap<Key, String>>>;

#[derive(Default)]
pub struct Sessions {
    open: Mutex<HashMap<String, Arc<Session>>>,
    /// For agents that have an operation pending. It outlives their streams.
    delivered: Mutex<HashMap<String, Delivered>>,
    deleted: Deleted,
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

    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        self.draining.clone().cancelled_owned()
    }

    pub fn forget(&self, agent: &str) {
        self.delivered.lock().remove(agent);
    }
}

/// What a stream is for.
#[derive(Clone, Copy)]
pub struct Terms {
    pub offers_tunnel: bool,
    pub syncs: bool,
}

pub struct Session {
    terms: Terms,
    tunnel: ArcSwapOption<Remote<Arc<Connection>>>,
    live_view: Arc<LiveView>,
    login: Login,
    peer: Arc<Peer>,
    link: Arc<EventStream>,
    connected_at: String,
    /// Objects about which something may have to be sent.
    down: Queue<ObjectId>,
    /// Objects that may have to be written on the hub.
    up: Queue<ObjectId>,
    orphans: Mutex<BTreeSet<Key>>,
    closed: CancellationToken,
    why_closed: OnceLock<String>,
}

/// Whatever goes wrong, the stream ends with Unavailable: after most other codes, stock agents never reconnect.
pub async fn open(
    principal: Arc<Principal>,
    login: Login,
    peer: Arc<Peer>,
    asked: Terms,
    incoming: Streaming<eventstreamapi::Event>,
) -> Result<(Terms, impl Stream<Item = Result<eventstreamapi::Event, Status>>), Status> {
    let prepared = if asked.syncs { Some(prepare(&principal, &login, asked).await) } else { None };
    let uid = match prepared.transpose() {
        // The tunnel does not depend on Argo CD.
        Err(problem) if asked.offers_tunnel => {
            tracing::warn!(agent = login.agent.name, %problem, "not syncing for now");
            None
        }
        uid => uid.map_err(|error| Status::unavailable(error.to_string()))?,
    };
    let terms = Terms { syncs: uid.is_some(), ..asked };
    let ((link, outgoing), closed) = (EventStream::new(uid), principal.sessions.draining.child_token());
    let last = principal.members.get(&Key::new("", &login.agent.name)).map(|member| presence::stored(&member));
    let link = Arc::new(link);
    let session = Arc::new(Session {
        terms,
        tunnel: ArcSwapOption::empty(),
        live_view: LiveView::new(&link, login.agent.mode, &closed),
        login,
        peer,
        link,
        connected_at: presence::connected_now(&last.unwrap_or_default()),
        down: Queue::default(),
        up: Queue::default(),
        orphans: Mutex::default(),
        closed,
        why_closed: OnceLock::new(),
    });
    let replaced = principal.sessions.open.lock().insert(session.agent().to_owned(), session.clone());
    replaced.into_iter().for_each(|old| old.close("the agent has opened a newer stream"));
    // It may have been removed since its token was checked, when there was no session to tell.
    session.close_unless_admitted(&principal);
    principal.tasks.spawn(session.clone().run(principal.clone(), asked, incoming));

    let (closed, until_dropped) = (session.closed.clone().cancelled_owned(), session.closed.clone().drop_guard());
    let last = async move {
        drop(until_dropped);
        Err(Status::unavailable(session.why_closed()))
    };
    Ok((terms, outgoing.take_until(closed).map(Ok).chain(stream::once(last))))
}

/// Creates what the session needs on the hub, and returns the principal's id.
async fn prepare(principal: &Principal, Login { agent, .. }: &Login, asked: Terms) -> Result<String, CallError> {
    let config = &principal.config;
    if !config.argocd_enabled {
        return Err(CallError::refused("the hub syncs nothing, as principal.argocd_enabled is false"));
    }
    let synced = futures::future::join_all(Kind::ALL.map(|kind| principal.stores.of(kind).synced(|_| ())));
    let patience = CATCH_UP_TIMEOUT / if asked.offers_tunnel { 10 } else { 1 };
    drop(tokio::time::timeout(patience, synced).await);
    if let Some(waiting_for) = principal.stores.waiting_for(&Kind::ALL) {
        return Err(CallError::pending(format!("the principal is waiting for {waiting_for}")));
    }
    // The agent may come from a replica that knows more, and old state would revive deleted Applications and their syncs.
    let key = Key::new(&config.argocd_namespace, IDENTITY.0);
    principal.stores.config_maps.api().fetch(&key).await?;
    let caught_up = futures::future::join_all(Kind::ALL.map(|kind| principal.stores.of(kind).caught_up()));
    let behind = |_| CallError::pending("the principal is catching up with the hub");
    tokio::time::timeout(patience, caught_up).await.map_err(behind)?;

    let needs_namespace = config.mapping == Mapping::Namespace || agent.mode == AgentMode::Autonomous;
    if config.create_namespaces && needs_namespace && principal.routing.allows(&agent.name) {
        let (key, namespaces) =
            (Key::new("", &agent.name), ObjectApi::new(&principal.hub.client, resource("v1", "Namespace")));
        let mut namespace = key.blank();
        namespace.metadata.labels = Some(config.namespace_labels.clone());
        namespaces.write(&key, |existing| Ok(existing.is_none().then(|| namespace.clone()))).await?;
    }

    let id = |it: &Object| it.text(&format!("/data/{}", IDENTITY.1)).to_owned();
    let with_id = |identity: &mut Object| {
        if id(identity).is_empty() {
            set(&mut identity.data, &["data", IDENTITY.1], unique_id());
        }
    };
    Ok(id(&*principal.stores.config_maps.api().ensure(&key, with_id).await?))
}

impl Session {
    fn agent(&self) -> &str {
        &self.login.agent.name
    }

    fn is_our_agent(&self) -> bool {
        VERSION.split_once('-').is_some_and(|(name, _)| self.login.version.starts_with(name))
    }

    pub fn live_view(&self) -> Arc<LiveView> {
        self.live_view.clone()
    }

    /// Hands `note` the events about objects until the stream ends, and returns why it did.
    async fn receive(
        &self,
        incoming: Streaming<eventstreamapi::Event>,
        note: impl Fn(Event, &mut Option<Ack>) -> Result<(), Refusal>,
    ) -> String {
        let sort = |event, receipt: &mut _| match event {
            Event::Live(message) => self.live_view.note(*message),
            event => note(event, receipt),
        };
        self.link.receive(incoming, SILENCE_TIMEOUT, sort).await.to_string()
    }

    pub fn mark(&self, item: &ObjectId) {
        if !self.terms.syncs {
            return;
        }
        self.down.enqueue(item.clone());
        if self.login.agent.mode == AgentMode::Autonomous {
            self.up.enqueue(item.clone());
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

    pub fn status(&self, principal: &Principal, last: &AgentStatus) -> AgentStatus {
        AgentStatus {
            connected: true,
            version: self.login.version.clone(),
            connected_at: self.connected_at.clone(),
            replica: principal.presence.replica.clone(),
            address: principal.peers.address.clone(),
            tunnel: last.tunnel || self.terms.offers_tunnel,
            argocd: last.argocd || self.terms.syncs,
            orphaned_applications: self.orphans.lock().iter().take(MAX_ORPHANS_IN_STATUS).map(Key::to_string).collect(),
        }
    }

    async fn run(self: Arc<Self>, principal: Arc<Principal>, asked: Terms, incoming: Streaming<eventstreamapi::Event>) {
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
                _ if !self.terms.syncs => tokio::select! {
                    why = self.receive(incoming, |_, _| Ok(())) => why,
                    () = until_able_to_sync(&principal, &self.login, asked), if asked.syncs => "the hub can sync now".to_owned(),
                },
                AgentMode::Managed => Managed::new(&principal, &self, delivered).run(incoming).await,
                AgentMode::Autonomous => Autonomous::new(&principal, &self, delivered).run(incoming).await,
            }
        };
        tokio::select! {
            biased;
            () = self.closed.cancelled() => {}
            () = until_thawed(principal.config.keepalive_interval) => self.close("this replica stood still for too long"),
            why = sync => self.close(&why),
            never = cluster_info::keep_current(&principal, agent, &self.live_view), if self.terms.syncs => match never {},
            never = self.link.keep_alive(principal.config.keepalive_interval, Event::Processed) => match never {},
        }

        tracing::info!(agent, why = ?self.why_closed(), "agent disconnected");
        drop(connected);
        self.tunnel.store(None);
        // Not by name alone: the agent may have a newer session by now.
        sessions.open.lock().retain(|_, open| !Arc::ptr_eq(open, &self));
        if principal.agent(agent).is_none() {
            sessions.forget(agent);
        }
        // Here rather than in the background, so that a drain waits for it.
        drop(principal.presence.write(&principal, agent).await);
        principal.presence.mark(agent.to_owned());
        principal.registry.wake(agent);
        cluster_info::report_loss(&principal, agent).await;
    }
}

async fn until_able_to_sync(principal: &Principal, login: &Login, asked: Terms) {
    loop {
        tokio::time::sleep(jitter(Duration::from_secs(5))).await;
        if prepare(principal, login, asked).await.is_ok() {
            return;
        }
    }
}

/// Ends at its first poll after the process was frozen for so long that the agent may be syncing with another replica.
/// The session's keepalives have it polled at least once in each `interval`.
async fn until_thawed(interval: Duration) {
    let (mut last_poll, longest_gap) = (Instant::now(), (interval * 2).max(Duration::from_secs(2)));
    std::future::poll_fn(|_| match std::mem::replace(&mut last_poll, Instant::now()).elapsed() > longest_gap {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await;
}
