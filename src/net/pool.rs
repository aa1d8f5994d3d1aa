//! The connections to one server. kube's client speaks only HTTP/1, where each watch would take a connection.
//!
//! - A request never waits for another: if all connections are full, it gets a new one.
//! - Requests fill the oldest connections first, so those that a burst left behind fall idle.
//! - The next request closes any connection that has been idle for [`IDLE_TIMEOUT`], except the one that it takes.
//! - A request that the server has not processed, as its GOAWAY or REFUSED_STREAM says, is sent again on another
//!   connection.
//! - A read that fails on a pooled connection is sent once more, on a new one. A write that may have been
//!   processed never is.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderValue, Method, StatusCode, Uri, header};
use hyper::{body::Body as _, client::conn::http1};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    body::Guarded,
    dial::{Dialer, Protocol},
    error::TransportError,
    http2::{Connection, MAX_STREAMS, ReadAhead, SendError, StreamPermit},
    kube_http::{Body, Request, Response},
    memory::{Class, Reservation},
    replay::Replayable,
    transport::{Io, Upgrade},
};
use crate::{net::error::Reason, util::backoff::Backoff};

/// How long an HTTP/2 connection with no requests is kept, so that a load near a multiple of the stream limit does not
/// dial again and again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_HTTP1: usize = 16;
/// How many connections may turn a request away unprocessed. An API server closes one after each 401, and with
/// `--goaway-chance` at random, which hits every request that is on its way.
const MAX_ATTEMPTS: usize = 12;
/// How many of those follow each other without a pause, and the pauses between the rest.
const MAX_IMMEDIATE_ATTEMPTS: usize = 4;
const RETRY: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(250));
/// What an HTTP/1 connection reads ahead, and its memory in all.
const HTTP1_BUFFER_BYTES: usize = 64 << 10;
const HTTP1_CONNECTION_BYTES: usize = HTTP1_BUFFER_BYTES + (32 << 10);

pub struct Pool {
    pub dialer: Dialer,
    http2: Mutex<Vec<Arc<Connection>>>,
    /// For servers, usually load balancers, that do not speak HTTP/2. Holds busy connections too.
    http1: Mutex<Vec<http1::SendRequest<Body>>>,
    is_http1_only: AtomicBool,
    /// Lets a burst of requests share one new HTTP/2 connection.
    dialing: tokio::sync::Mutex<()>,
}

/// Room for one request on a connection of either protocol.
enum Checkout {
    Http2(StreamPermit),
    Http1(http1::SendRequest<Body>),
}

/// A request that got no reply on one connection.
struct Failure {
    error: TransportError,
    is_unprocessed: bool,
}

impl From<TransportError> for Failure {
    fn from(error: TransportError) -> Self {
        Self { error, is_unprocessed: false }
    }
}

impl Pool {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            http2: Mutex::default(),
            http1: Mutex::default(),
            is_http1_only: AtomicBool::new(false),
            dialing: tokio::sync::Mutex::default(),
        }
    }

    /// Sends a request. A pooled connection may have died unnoticed, which is why a read is tried once more.
    pub async fn send(&self, request: Request) -> Result<Response, TransportError> {
        let (head, body) = request.into_parts();
        let is_read = matches!(head.method, Method::GET | Method::HEAD) && body.is_end_stream();
        let body = Replayable::new(body, head.extensions.get::<ReadAhead>().map(|read_ahead| &read_ahead.account));
        let mut backoff = RETRY;
        let mut attempt = 0;
        let mut last_error = None;
        while let Some(body) = body.attempt().filter(|_| attempt < MAX_ATTEMPTS) {
            attempt += 1;
            if attempt > MAX_IMMEDIATE_ATTEMPTS {
                Box::pin(backoff.sleep()).await;
            }
            let (checkout, was_pooled) = match self.check_out() {
                Some(checkout) => (checkout, true),
                None => (self.check_out_or_dial().await?, false),
            };
            match self.send_on(checkout, Request::from_parts(head.clone(), body)).await {
                Ok(response) => return Ok(response),
                Err(failure) if failure.is_unprocessed || (is_read && was_pooled && attempt == 1) => {
                    last_error = Some(failure.error);
                }
                Err(failure) => return Err(failure.error),
            }
        }
        Err(last_error.unwrap_or_else(|| self.dialer.silent()))
    }

    pub async fn upgrade(&self, request: Request) -> Result<Upgrade, TransportError> {
        let (io, _) = self.dialer.dial(Protocol::Http1).await?;
        let mut response = handshake_http1(io).await?.send_request(self.for_http1(request)).await.map_err(lost)?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(Upgrade::Refused(response.map(Body::new)));
        }
        let io = hyper::upgrade::on(&mut response).await.map_err(lost)?;
        Ok(Upgrade::Switched(response.into_parts().0.headers, Box::new(TokioIo::new(io))))
    }

    fn for_http1(&self, request: Request) -> Request {
        let Some(proxy) = self.dialer.endpoint.forwarding_proxy() else { return origin_form(request) };
        let url = request.uri().clone();
        let mut request = origin_form(request);
        *request.uri_mut() = url;
        request.headers_mut().extend(proxy.basic_auth().map(|value| (header::PROXY_AUTHORIZATION, value.clone())));
        request
    }

    /// Sends a request once.
    async fn send_on(&self, checkout: Checkout, request: Request) -> Result<Response, Failure> {
        match checkout {
            Checkout::Http2(permit) => {
                let memory = reserve_connection(request.extensions().get(), permit.connection_bytes()).await?;
                let response = permit.send(request).await.map_err(|error| match error {
                    SendError::Unprocessed(error) => Failure { error: lost(error), is_unprocessed: true },
                    SendError::Failed(error) => lost(error).into(),
                })?;
                Ok(if memory.is_some() { response.map(|body| Body::new(Guarded::new(body, memory))) } else { response })
            }
            Checkout::Http1(mut sender) => {
                let memory = reserve_connection(request.extensions().get(), Some(HTTP1_CONNECTION_BYTES)).await?;
                let response = sender.try_send_request(self.for_http1(request)).await.map_err(|mut error| {
                    let is_unprocessed = error.take_message().is_some();
                    Failure { error: lost(error.into_error()), is_unprocessed }
                })?;
                self.http1.lock().push(sender);
                Ok(response.map(|body| Body::new(Guarded::new(body, memory))))
            }
        }
    }

    /// A connection of the pool that has room for a request.
    fn check_out(&self) -> Option<Checkout> {
        self.free_http2().map(Checkout::Http2).or_else(|| self.free_http1().map(Checkout::Http1))
    }

    fn free_http2(&self) -> Option<StreamPermit> {
        let mut connections = self.http2.lock();
        connections.retain(|connection| !connection.is_closed());
        let permit = connections.iter().find_map(Connection::reserve);
        connections.retain(|connection| !connection.has_been_idle_for(IDLE_TIMEOUT));
        permit
    }

    fn free_http1(&self) -> Option<http1::SendRequest<Body>> {
        let mut senders = self.http1.lock();
        let mut idle = 0;
        senders.retain(|sender| {
            idle += usize::from(sender.is_ready());
            !sender.is_closed() && (!sender.is_ready() || idle <= MAX_IDLE_HTTP1)
        });
        let ready = senders.iter().position(http1::SendRequest::is_ready)?;
        Some(senders.swap_remove(ready))
    }

    async fn check_out_or_dial(&self) -> Result<Checkout, TransportError> {
        let connect = async {
            let _turn = if self.is_http1_only.load(Relaxed) { None } else { Some(self.dialing.lock().await) };
            if !self.is_http1_only.load(Relaxed)
                && let Some(checkout) = self.check_out()
            {
                return Ok(checkout);
            }
            let (io, protocol) = self.dialer.dial(Protocol::Http2).await?;
            self.is_http1_only.store(protocol == Protocol::Http1, Relaxed);
            if protocol == Protocol::Http1 {
                return Ok(Checkout::Http1(handshake_http1(io).await?));
            }
            let connection = Connection::handshake(io, &self.dialer.config, MAX_STREAMS).await.map_err(lost)?;
            let permit =
                connection.reserve().ok_or_else(|| TransportError::new(Reason::Unhealthy, "it accepts no requests"))?;
            self.http2.lock().push(connection);
            Ok(Checkout::Http2(permit))
        };
        // Boxed, because a handshake's state is large and most requests never need it.
        Box::pin(timeout(self.dialer.config.timeout, connect)).await.map_err(|_| self.dialer.silent())?
    }
}

/// Charges a caller the `bytes` of a connection that their request has to itself, or shares with few.
async fn reserve_connection(
    read_ahead: Option<&ReadAhead>,
    bytes: Option<usize>,
) -> Result<Option<Reservation>, TransportError> {
    let (Some(ReadAhead { account, .. }), Some(bytes)) = (read_ahead, bytes) else { return Ok(None) };
    Ok(Some(account.reserve(Class::Backlog, bytes).await?))
}

pub async fn handshake_http1(io: Box<dyn Io>) -> Result<http1::SendRequest<Body>, TransportError> {
    let (sender, connection) =
        http1::Builder::new().max_buf_size(HTTP1_BUFFER_BYTES).handshake(TokioIo::new(io)).await.map_err(lost)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// HTTP/1.1 names the server in `Host`, where HTTP/2 has it in the URL.
pub fn origin_form(mut request: Request) -> Request {
    let url = std::mem::take(request.uri_mut()).into_parts();
    if let Some(host) = url.authority.and_then(|authority| HeaderValue::from_str(authority.as_str()).ok()) {
        request.headers_mut().insert(header::HOST, host);
    }
    *request.uri_mut() = url.path_and_query.map(Uri::from).unwrap_or_default();
    request
}

pub fn lost(error: impl std::error::Error + Send + Sync + 'static) -> TransportError {
    TransportError::unreachable("the connection failed", error)
}
