//! Staying connected, and what runs for as long as one link lasts.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{Stream, future::BoxFuture};
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};

use super::{
    Config, STABLE_AFTER,
    connect::{ChannelError, PrincipalClient, Subscription},
    credentials::Credentials,
    identity::{EnrolledIdentity, IdentityError, RenewalCause},
    or_pending, tunnel,
};
use crate::{
    link::{
        envelope::ControlEvent,
        event_stream::{EventStream, StreamEnded},
        proto::eventstreamapi,
    },
    net::{memory::MemoryBudget, transport::Transport},
    runtime::health::Gate,
    util::{backoff::Backoff, config::Invalid, text::truncate},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the tunnel waits for Argo CD's objects, before it opens without them.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
/// How many keepalive intervals the principal may be silent for.
const MAX_SILENT_INTERVALS: u32 = 3;
const MAX_ERROR_BYTES: usize = 512;

/// The events that this build can decode. A link that syncs nothing acknowledges them and does no more.
#[cfg(feature = "argocd")]
type KnownEvent = crate::link::argocd::Event;
#[cfg(not(feature = "argocd"))]
type KnownEvent = ControlEvent;

/// What keeps this cluster's objects in step with the hub. It is a trait so that the link builds without Argo CD.
pub trait Synchronizer: Send + Sync {
    /// Does the work that goes on with or without a link.
    fn run(&self) -> BoxFuture<'_, Infallible>;

    /// Whether it has listed this cluster's objects. Until then, it would tell the principal that they do not exist.
    fn is_ready(&self) -> bool;

    /// Waits until it [is ready](Self::is_ready), telling `report` what is in the way meanwhile.
    fn until_ready<'a>(&'a self, report: &'a (dyn Fn(&str) + Sync)) -> BoxFuture<'a, ()>;

    /// Syncs over one link until its stream ends.
    fn serve<'a>(
        &'a self,
        stream: &'a EventStream,
        client: &'a PrincipalClient,
        subscription: Subscription,
        silence_timeout: Duration,
    ) -> BoxFuture<'a, StreamEnded>;
}

/// Why an attempt to connect failed.
#[derive(Debug, thiserror::Error)]
enum ConnectError {
    #[error("{}: {}", .0.key, .0.problem)]
    ReadCredentials(Invalid),
    #[error(transparent)]
    Enrol(#[from] IdentityError),
    #[error(transparent)]
    OpenChannel(#[from] ChannelError),
    #[error("{}", .0.message())]
    Subscribe(#[source] Status),
    #[error("no answer within {CONNECT_TIMEOUT:?}")]
    Timeout,
}

/// Why a link ended.
#[derive(Debug, thiserror::Error)]
enum LinkEnded {
    #[error(transparent)]
    Stream(StreamEnded),
    #[error(transparent)]
    Renewal(RenewalCause),
    #[error("connecting anew, to sync Argo CD's objects too")]
    ReadyToSync,
}

/// Makes one link to the principal after another.
pub struct Connector {
    config: Config,
    /// Set if the agent enrols.
    identity: Option<EnrolledIdentity>,
    /// This cluster's API server, which the tunnel leads to.
    cluster: Arc<dyn Transport>,
    budget: MemoryBudget,
}

impl Connector {
    pub fn new(
        config: &Config,
        identity: Option<EnrolledIdentity>,
        cluster: Arc<dyn Transport>,
        budget: &MemoryBudget,
    ) -> Self {
        Self { config: config.clone(), identity, cluster, budget: budget.clone() }
    }

    /// Keeps a link up. `gate` is open while there is one, and otherwise says why there is none.
    pub async fn stay_connected(&self, synchronizer: Option<&dyn Synchronizer>, gate: &Gate) -> Infallible {
        if let Some(synchronizer) = synchronizer {
            let limit = if self.config.tunnel.enabled { FIRST_LIST_TIMEOUT } else { Duration::MAX };
            let report = |problem: &str| gate.set(Some(problem.to_owned()));
            drop(timeout(limit, synchronizer.until_ready(&report)).await);
        }
        let mut backoff = RETRY;
        let connected = metrics::gauge!("flagship_agent_connected");
        let mut last_problem = String::new();
        loop {
            let started = Instant::now();
            let (stream, outgoing) = EventStream::new(None);
            let is_ready = synchronizer.is_some_and(Synchronizer::is_ready);
            let attempt = timeout(CONNECT_TIMEOUT, self.connect(is_ready, outgoing)).await;
            let problem = match attempt.unwrap_or(Err(ConnectError::Timeout)) {
                Ok((client, subscription)) => {
                    tracing::info!(syncs = subscription.syncs, "connected to the principal");
                    last_problem.clear();
                    connected.set(1);
                    gate.open();
                    let unready = synchronizer.filter(|_| !is_ready);
                    let becomes_ready = unready.map(|synchronizer| synchronizer.until_ready(&|_| ()));
                    let ended = tokio::select! {
                        ended = self.serve(&stream, &client, subscription, synchronizer) => ended,
                        () = or_pending(becomes_ready) => LinkEnded::ReadyToSync,
                    };
                    ended.to_string()
                }
                Err(error) => truncate(&error.to_string(), MAX_ERROR_BYTES),
            };
            connected.set(0);
            gate.set(Some(format!("the principal: {problem}")));
            if problem != last_problem {
                tracing::warn!(?problem, "no link to the principal");
                last_problem = problem;
            }
            if started.elapsed() >= STABLE_AFTER {
                backoff.reset();
            }
            backoff.sleep().await;
        }
    }

    async fn connect(
        &self,
        can_sync: bool,
        outgoing: impl Stream<Item = eventstreamapi::Event> + Send + 'static,
    ) -> Result<(PrincipalClient, Subscription), ConnectError> {
        let mut credentials = Credentials::read(&self.config).map_err(ConnectError::ReadCredentials)?;
        if let Some(identity) = &self.identity {
            identity.complete(&self.config, &mut credentials).await?;
        }
        let client = PrincipalClient::connect(&self.config, &credentials).await?;
        match client.subscribe(&self.config, can_sync, outgoing).await {
            Ok(subscription) => Ok((client, subscription)),
            Err(status) => {
                // The hub's CA may have been replaced while the agent was away.
                if status.code() == Code::Unauthenticated
                    && let Some(identity) = &self.identity
                {
                    identity.force_renewal();
                }
                Err(ConnectError::Subscribe(status))
            }
        }
    }

    /// Runs everything that belongs to one link, until it ends.
    async fn serve(
        &self,
        stream: &EventStream,
        client: &PrincipalClient,
        subscription: Subscription,
        synchronizer: Option<&dyn Synchronizer>,
    ) -> LinkEnded {
        let interval = self.config.principal.keepalive_interval;
        let silence_timeout = interval * MAX_SILENT_INTERVALS;
        let events = async {
            match synchronizer.filter(|_| subscription.syncs) {
                Some(synchronizer) => synchronizer.serve(stream, client, subscription, silence_timeout).await,
                None => stream.receive(subscription.incoming, silence_timeout, |_: KnownEvent, _| Ok(())).await,
            }
        };
        let renewal = self.identity.as_ref().map(|identity| identity.until_renewal(client));
        let tunnel = self.config.tunnel.enabled.then(|| tunnel::keep_open(client, &self.cluster, &self.budget));
        tokio::select! {
            ended = events => LinkEnded::Stream(ended),
            cause = or_pending(renewal) => LinkEnded::Renewal(cause),
            never = or_pending(tunnel) => match never {},
            never = stream.keep_alive(interval, ControlEvent::Ping) => match never {},
        }
    }
}
