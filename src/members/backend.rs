//! The part of a member that lasts while its name points at the same server, through changes of labels and credentials.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{Config, Health, health::probe, impersonation};
use crate::{
    k8s::client::client_over,
    net::{
        error::{Reason, TransportError},
        kube_http::{Body, Request, Response},
        transport::{Transport, Upgrade},
    },
    util::{
        backoff::{Backoff, jitter},
        error::BoxError,
    },
};

/// Keeps a flood of failing requests from becoming a flood of probes.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PROBE_INTERVAL_WHILE_DOWN: Duration = Duration::from_secs(5);
/// How long impersonation that has worked is taken to work.
const IMPERSONATION_INTERVAL: Duration = Duration::from_mins(5);

/// When a backend is probed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Probing {
    Always {
        checks_impersonation: bool,
    },
    /// From its first use on, and only after a request has failed, because a probe may make the user log in.
    OnDemand,
}

pub struct Backend {
    server: String,
    transport: ArcSwap<Box<dyn Transport>>,
    health: watch::Sender<Health>,
    latency: parking_lot::Mutex<Option<Duration>>,
    /// When the present transport was last seen to impersonate.
    impersonated: parking_lot::Mutex<Option<Instant>>,
    probe_requested: Notify,
    woken: Notify,
    closed: CancellationToken,
}

/// A backend has connections of its own, so it equals only itself.
impl PartialEq for Backend {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Backend {
    pub(super) fn new(server: String, transport: Box<dyn Transport>) -> Arc<Self> {
        Arc::new(Self {
            server,
            transport: ArcSwap::from_pointee(transport),
            health: watch::Sender::new(Health::Unknown),
            latency: Default::default(),
            impersonated: Default::default(),
            probe_requested: Notify::new(),
            woken: Notify::new(),
            closed: CancellationToken::new(),
        })
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// How long the last successful probe took.
    pub fn latency(&self) -> Option<Duration> {
        *self.latency.lock()
    }

    pub fn is_proxied(&self) -> bool {
        self.transport.load().is_proxied()
    }

    pub fn subscribe(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// The member's health once it has been probed.
    pub async fn known_health(&self) -> Health {
        let mut health = self.subscribe();
        if *health.borrow() == Health::Unknown {
            self.request_probe();
        }
        tokio::select! {
            Ok(known) = health.wait_for(|health| *health != Health::Unknown) => known.clone(),
            () = self.closed() => Health::Down(removed()),
        }
    }

    /// Asks for a probe now rather than at the next interval.
    pub fn request_probe(&self) {
        self.probe_requested.notify_one();
    }

    /// Like [`request_probe`](Self::request_probe), but also cuts short the pause between probes of a member that is
    /// down.
    pub(super) fn wake(&self) {
        self.woken.notify_one();
    }

    /// Completes when the member is deleted or pointed at another server.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    pub async fn log_in(&self) -> Result<(), TransportError> {
        self.transport.load_full().log_in().await
    }

    pub async fn ca(&self) -> Result<String, TransportError> {
        self.transport.load_full().ca().await
    }

    pub fn credential_expires(&self) -> Option<jiff::Timestamp> {
        self.transport.load().expires()
    }

    pub fn credential_lifetime(&self) -> Option<Duration> {
        self.transport.load().lifetime()
    }

    /// A client that acts as flagship's own account on the member.
    pub fn client(self: &Arc<Self>) -> kube::Client {
        self.client_with(http::HeaderMap::new())
    }

    /// Like [`client`](Self::client), with `headers` on each request.
    pub fn client_with(self: &Arc<Self>, headers: http::HeaderMap) -> kube::Client {
        let backend = self.clone();
        client_over(move |mut request: Request| {
            request.headers_mut().extend(headers.clone());
            let backend = backend.clone();
            async move { backend.send(request).await }
        })
    }

    /// The reply's body fails if the backend closes before its end.
    pub async fn send(&self, request: Request) -> Result<Response, TransportError> {
        let transport = self.transport.load_full();
        let response = self.while_open(transport.send(request)).await?;
        if response.status() == http::StatusCode::UNAUTHORIZED {
            self.request_probe();
        }
        Ok(response
            .map(|body| Body::new(UntilClosed { body, closed: Box::pin(self.closed.clone().cancelled_owned()) })))
    }

    /// The caller must drop a switched connection when the backend is [`closed`](Self::closed).
    pub async fn upgrade(&self, request: Request) -> Result<Upgrade, TransportError> {
        self.while_open(self.transport.load_full().upgrade(request)).await
    }

    async fn while_open<T>(
        &self,
        exchange: impl Future<Output = Result<T, TransportError>>,
    ) -> Result<T, TransportError> {
        let outcome = self.closed.run_until_cancelled(exchange).await.ok_or_else(removed)?;
        outcome.inspect_err(|_| self.request_probe())
    }

    /// Sends new requests another way. Open ones finish on the old transport.
    pub(super) fn replace_transport(&self, transport: Box<dyn Transport>) {
        self.transport.store(Arc::new(transport));
        *self.impersonated.lock() = None;
        self.wake();
    }

    pub(super) fn close(&self) {
        self.closed.cancel();
    }

    /// Keeps the health current until the backend closes, calling `changed` after each change.
    pub(super) async fn monitor(self: Arc<Self>, config: Arc<Config>, probing: Probing, changed: impl Fn(&Health)) {
        let probe_forever = async {
            if probing == Probing::OnDemand {
                self.probe_requested.notified().await;
            }
            let mut retry = Backoff::new(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL_WHILE_DOWN.min(config.probe_interval));
            loop {
                let mut health = self.probe(config.probe_timeout).await;
                if let Health::Ready { impersonation_refusal, .. } = &mut health
                    && probing == (Probing::Always { checks_impersonation: true })
                {
                    *impersonation_refusal = self.impersonation_refusal(config.probe_timeout).await;
                }
                if *self.health.borrow() != health {
                    self.health.send_replace(health.clone());
                    changed(&health);
                }
                sleep(MIN_PROBE_INTERVAL).await;
                let is_down = matches!(health, Health::Down(_));
                if !is_down {
                    retry.reset();
                }
                tokio::select! {
                    () = self.probe_requested.notified(), if !is_down => {}
                    () = self.woken.notified() => retry.reset(),
                    () = retry.sleep(), if is_down => {}
                    () = sleep(jitter(config.probe_interval)), if probing != Probing::OnDemand => {}
                }
            }
        };
        self.closed.run_until_cancelled(probe_forever).await;
    }

    async fn probe(&self, limit: Duration) -> Health {
        let transport = self.transport.load_full();
        let attempt = async {
            transport.log_in().await?;
            let silent = |_| TransportError::new(Reason::Unreachable, format!("no answer within {limit:?}"));
            let started = Instant::now();
            let health = timeout(limit, probe(&**transport)).await.map_err(silent)?;
            health.inspect(|_| *self.latency.lock() = Some(started.elapsed()))
        };
        match (attempt.await, self.health()) {
            // A throttled probe must not make the cluster look like another one.
            (Ok(Health::Ready { version, cluster_uid: None, .. }), Health::Ready { cluster_uid, .. }) => {
                Health::Ready { version, cluster_uid, impersonation_refusal: None }
            }
            // The replica or agent in between had no memory for it, which says nothing about the member.
            (Err(TransportError { reason: Reason::Overloaded, .. }), known @ Health::Ready { .. }) => known,
            (Err(TransportError { reason: Reason::Unauthorized, .. }), _)
                if let Some(at) = transport.expires().filter(|&at| at <= jiff::Timestamp::now()) =>
            {
                let problem =
                    format!("the credential that flagship holds for it expired at {at}; run `flagship join` again");
                Health::Down(TransportError::new(Reason::CredentialExpired, problem))
            }
            (outcome, _) => outcome.unwrap_or_else(Health::Down),
        }
    }

    /// A check that gets no answer leaves the last verdict as it is.
    async fn impersonation_refusal(&self, limit: Duration) -> Option<Arc<str>> {
        if self.impersonated.lock().is_some_and(|at| at.elapsed() < IMPERSONATION_INTERVAL) {
            return None;
        }
        let transport = self.transport.load_full();
        match (timeout(limit, impersonation::refusal(&**transport)).await, self.health()) {
            (Ok(Ok(refusal)), _) => {
                let holds = refusal.is_none() && Arc::ptr_eq(&transport, &self.transport.load());
                *self.impersonated.lock() = holds.then(Instant::now);
                refusal.map(Arc::from)
            }
            (_, Health::Ready { impersonation_refusal, .. }) => impersonation_refusal,
            _ => None,
        }
    }
}

fn removed() -> TransportError {
    TransportError::new(Reason::Removed, "the member was deleted or pointed at another server")
}

struct UntilClosed {
    body: Body,
    closed: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl hyper::body::Body for UntilClosed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.closed.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Some(Err(removed().into())));
        }
        Pin::new(&mut self.body).poll_frame(cx).map_err(axum::Error::into_inner)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
