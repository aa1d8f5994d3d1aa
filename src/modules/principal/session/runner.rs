//! The life of a session, from an agent's Subscribe call to the record of its end.

use std::{
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, stream};
use tonic::Status;

use super::{Capabilities, CloseReason, Session, Sessions};
use crate::{
    k8s::error::CallError,
    link::{event_stream::EventStream, proto::eventstreamapi},
    modules::principal::grpc::Messages,
    modules::principal::{
        Config,
        auth::{AgentLogin, Authenticator, GrpcPeer},
        live_view::ClusterInfo,
        replicas::Presence,
        sync::{Preflight, Syncer},
    },
    runtime::metrics::Series,
    util::backoff::jitter,
};

/// How long an agent that only syncs waits for this replica to catch up with the hub.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for an agent with a tunnel, which the wait holds up.
const TUNNEL_CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
const SYNC_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// A shorter pause of the process never counts as a stall.
const MIN_STALL: Duration = Duration::from_secs(2);

/// Opens sessions, and drives each until it ends.
pub struct SessionRunner {
    sessions: Arc<Sessions>,
    authenticator: Arc<Authenticator>,
    preflight: Preflight,
    syncer: Arc<Syncer>,
    presence: Arc<Presence>,
    cluster_info: ClusterInfo,
    keepalive_interval: Duration,
}

impl SessionRunner {
    pub fn new(
        config: &Config,
        sessions: &Arc<Sessions>,
        authenticator: &Arc<Authenticator>,
        preflight: Preflight,
        syncer: &Arc<Syncer>,
        presence: &Arc<Presence>,
        cluster_info: ClusterInfo,
    ) -> Self {
        Self {
            sessions: sessions.clone(),
            authenticator: authenticator.clone(),
            preflight,
            syncer: syncer.clone(),
            presence: presence.clone(),
            cluster_info,
            keepalive_interval: config.keepalive_interval,
        }
    }

    /// Opens a session. Returns the capabilities that were granted, and the events for the agent.
    ///
    /// Whatever goes wrong, the stream ends with Unavailable: after most other codes, stock agents never reconnect.
    pub async fn open(
        self: Arc<Self>,
        login: AgentLogin,
        peer: Arc<GrpcPeer>,
        asked: Capabilities,
        incoming: Messages<eventstreamapi::Event>,
    ) -> Result<(Capabilities, impl Stream<Item = Result<eventstreamapi::Event, Status>>), Status> {
        let principal_uid = self.negotiate_sync(&login, asked).await?;
        let granted = Capabilities { syncs: principal_uid.is_some(), ..asked };
        let (events, outgoing) = EventStream::new(principal_uid);
        let connected_at = self.presence.next_connected_at(&login.agent.name);
        let closed = self.sessions.drain_token();
        let session = Arc::new(Session::new(login, peer, granted, events, connected_at, closed.clone()));
        self.sessions.insert(&session);
        // It may have been removed since its token was checked, when there was no session to tell.
        session.close_unless_admitted(&self.authenticator);
        self.sessions.spawn(self.clone().run(session.clone(), asked, incoming));

        // The server drops the stream when the connection is lost, and that closes the session.
        let close_on_drop = closed.clone().drop_guard();
        let final_status = async move {
            drop(close_on_drop);
            Err(Status::unavailable(session.close_message()))
        };
        Ok((granted, outgoing.take_until(closed.cancelled_owned()).map(Ok).chain(stream::once(final_status))))
    }

    /// Returns the principal's UID if the session is to sync.
    async fn negotiate_sync(&self, login: &AgentLogin, asked: Capabilities) -> Result<Option<String>, Status> {
        if !asked.syncs {
            return Ok(None);
        }
        match self.prepare_sync(login, asked).await {
            Ok(uid) => Ok(Some(uid)),
            // The tunnel does not depend on Argo CD.
            Err(problem) if asked.offers_tunnel => {
                tracing::warn!(agent = login.agent.name, %problem, "not syncing for now");
                Ok(None)
            }
            Err(error) => Err(Status::unavailable(error.to_string())),
        }
    }

    async fn prepare_sync(&self, login: &AgentLogin, asked: Capabilities) -> Result<String, CallError> {
        let catch_up_timeout = if asked.offers_tunnel { TUNNEL_CATCH_UP_TIMEOUT } else { CATCH_UP_TIMEOUT };
        self.preflight.prepare(&login.agent, catch_up_timeout).await
    }

    async fn run(
        self: Arc<Self>,
        session: Arc<Session>,
        asked: Capabilities,
        incoming: Messages<eventstreamapi::Event>,
    ) {
        let agent = session.agent();
        tracing::info!(agent, version = ?session.version(), source = %session.peer.address.ip(), "agent connected");
        let connected = Series::new("flagship_principal_agent_connected", &[("agent", agent)], 1.0);
        self.presence.enqueue(agent);

        let syncs = session.capabilities().syncs;
        tokio::select! {
            biased;
            () = session.closed.cancelled() => {}
            () = detect_process_stall(self.keepalive_interval) => session.close(CloseReason::ProcessStalled),
            reason = self.exchange_events(&session, asked, incoming) => session.close(reason),
            never = self.cluster_info.keep_current(agent, session.live_view().counts()), if syncs => match never {},
            never = session.keep_alive(self.keepalive_interval) => match never {},
        }

        tracing::info!(agent, why = ?session.close_message(), "agent disconnected");
        drop(connected);
        session.tunnel().detach();
        self.sessions.remove(&session);
        self.syncer.forget_if_removed(agent);
        self.presence.session_ended(agent).await;
        self.cluster_info.report_loss(agent).await;
    }

    async fn exchange_events(
        &self,
        session: &Session,
        asked: Capabilities,
        incoming: Messages<eventstreamapi::Event>,
    ) -> CloseReason {
        let Some(sync) = session.sync() else {
            return tokio::select! {
                reason = session.receive(incoming, |_, _| Ok(())) => reason,
                () = self.until_able_to_sync(&session.login, asked), if asked.syncs => CloseReason::SyncAvailable,
            };
        };
        let orphans_changed = || self.presence.enqueue(session.agent());
        let engine = self.syncer.start(sync, &orphans_changed);
        tokio::select! {
            reason = session.receive(incoming, |event, ack| engine.handle_event(event, ack)) => reason,
            never = engine.run() => match never {},
        }
    }

    async fn until_able_to_sync(&self, login: &AgentLogin, asked: Capabilities) {
        loop {
            tokio::time::sleep(jitter(SYNC_RETRY_INTERVAL)).await;
            if self.prepare_sync(login, asked).await.is_ok() {
                return;
            }
        }
    }
}

/// Ends at its first poll after the process was frozen for so long that the agent may be syncing with another replica.
/// The session's keepalives have it polled at least once in each `keepalive_interval`.
async fn detect_process_stall(keepalive_interval: Duration) {
    let max_gap = (keepalive_interval * 2).max(MIN_STALL);
    let mut last_poll = Instant::now();
    std::future::poll_fn(|_| {
        let gap = last_poll.elapsed();
        last_poll = Instant::now();
        if gap > max_gap { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
