//! One agent's open event stream, and what runs over it: its sync, its [`tunnel`] and its live view.
//!
//! The [`runner`] opens and drives sessions. The [`table`] finds them by their agent's name.

mod runner;
mod table;
mod tunnel;

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use runner::SessionRunner;
pub use table::{AgentService, Sessions};
use tokio_util::sync::CancellationToken;

use self::tunnel::AgentTunnel;
use super::{
    auth::{AgentLogin, AuthError, Authenticator, GrpcPeer},
    live_view::LiveViewClient,
    sync::SyncSession,
};
use crate::{
    link::{
        argocd::{Event, ObjectId},
        event_stream::{Ack, EventStream, Refusal, StreamEnded},
        proto::eventstreamapi,
    },
    modules::principal::grpc::Messages,
    net::error::{Reason, TransportError},
};

/// Stock agents may say nothing for ever. The connection's pings notice a dead one.
const SILENCE_TIMEOUT: Duration = Duration::MAX;

/// The error for a request to an agent that has no session.
pub fn disconnected() -> TransportError {
    TransportError::new(Reason::AgentDisconnected, "its agent is not connected; see the agent's log")
}

/// What a session is used for.
#[derive(Clone, Copy)]
pub struct Capabilities {
    pub offers_tunnel: bool,
    pub syncs: bool,
}

/// Why a session ended. The message is logged, and sent to the agent.
#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    #[error(transparent)]
    StreamEnded(StreamEnded),
    #[error(transparent)]
    NoLongerAdmitted(AuthError),
    #[error("the agent has opened a newer stream")]
    Replaced,
    #[error("the agent has a newer stream to another replica")]
    MovedToAnotherReplica,
    #[error("the hub can sync now")]
    SyncAvailable,
    #[error("this replica stood still for too long")]
    ProcessStalled,
}

/// The state of one agent's stream to this replica.
pub struct Session {
    login: AgentLogin,
    peer: Arc<GrpcPeer>,
    connected_at: String,
    events: Arc<EventStream>,
    /// `None` if the stream carries no Argo CD objects.
    sync: Option<SyncSession>,
    tunnel: Arc<AgentTunnel>,
    live_view: Arc<LiveViewClient>,
    closed: CancellationToken,
    close_reason: OnceLock<CloseReason>,
}

impl Session {
    fn new(
        login: AgentLogin,
        peer: Arc<GrpcPeer>,
        capabilities: Capabilities,
        events: EventStream,
        connected_at: String,
        closed: CancellationToken,
    ) -> Self {
        let events = Arc::new(events);
        Self {
            sync: capabilities.syncs.then(|| SyncSession::new(&login, &events)),
            tunnel: Arc::new(AgentTunnel::new(capabilities.offers_tunnel, &closed)),
            live_view: Arc::new(LiveViewClient::new(&events, &login, &closed)),
            login,
            peer,
            connected_at,
            events,
            closed,
            close_reason: OnceLock::new(),
        }
    }

    /// The agent's name.
    pub fn agent(&self) -> &str {
        &self.login.agent.name
    }

    /// The version that the agent gave when it logged in.
    pub fn version(&self) -> &str {
        &self.login.version
    }

    pub fn connected_at(&self) -> &str {
        &self.connected_at
    }

    pub fn capabilities(&self) -> Capabilities {
        Capabilities { offers_tunnel: self.tunnel.is_offered(), syncs: self.sync.is_some() }
    }

    pub fn sync(&self) -> Option<&SyncSession> {
        self.sync.as_ref()
    }

    pub fn tunnel(&self) -> &Arc<AgentTunnel> {
        &self.tunnel
    }

    pub fn live_view(&self) -> &Arc<LiveViewClient> {
        &self.live_view
    }

    /// Has an object that changed on the hub looked at, if this session syncs.
    pub fn enqueue(&self, id: &ObjectId) {
        if let Some(sync) = &self.sync {
            sync.hub_changed(id);
        }
    }

    /// Ends the session. The first reason is the one that is reported.
    pub fn close(&self, reason: CloseReason) {
        self.close_reason.get_or_init(|| reason);
        self.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub fn close_unless_admitted(&self, authenticator: &Authenticator) {
        if let Err(error) = authenticator.recheck(&self.peer, &self.login) {
            self.close(CloseReason::NoLongerAdmitted(error));
        }
    }

    fn close_message(&self) -> String {
        match self.close_reason.get() {
            Some(reason) => reason.to_string(),
            None => "the connection was lost, or this replica is stopping".to_owned(),
        }
    }

    /// Reads events until the stream ends. The live view gets its own, and `handle_event` all others.
    async fn receive(
        &self,
        incoming: Messages<eventstreamapi::Event>,
        handle_event: impl Fn(Event, &mut Option<Ack>) -> Result<(), Refusal>,
    ) -> CloseReason {
        let dispatch = |event, ack: &mut _| match event {
            Event::Live(message) => self.live_view.handle_message(*message),
            event => handle_event(event, ack),
        };
        CloseReason::StreamEnded(self.events.receive(incoming, SILENCE_TIMEOUT, dispatch).await)
    }

    async fn keep_alive(&self, interval: Duration) -> Infallible {
        self.events.keep_alive(interval, Event::Processed).await
    }
}
