//! The connections to one member. A request never waits for another: if all connections are full, it gets a new one.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use http::{HeaderValue, Method, StatusCode, Uri, header};
use hyper::{body::Body as _, client::conn::http1};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    dial::{Dialer, Protocol},
    error::TransportError,
    http2::{Connection, MAX_STREAMS, SendError, Slot, Window},
    kube_http::{Body, Request, Response},
    transport::{Io, Upgrade},
};
use crate::net::error::Reason;

const MAX_IDLE_HTTP1: usize = 16;

pub struct Pool {
    pub dialer: Dialer,
    http2: Mutex<Vec<Arc<Connection>>>,
    /// For servers, usually load balancers, that do not speak HTTP/2. Holds busy connections too.
    http1: Mutex<Vec<http1::SendRequest<Body>>>,
    is_http1_only: AtomicBool,
    /// Lets a burst of requests share one new HTTP/2 connection.
    dialing: tokio::sync::Mutex<()>,
}

enum Lane {
    Http2(Slot),
    Http1(http1::SendRequest<Body>),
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

    /// A pooled connection may have died unnoticed, so a read is tried once more. A write that may have left is not.
    pub async fn send(&self, request: Request) -> Result<Response, TransportError> {
        let window = request.extensions().get().copied().unwrap_or_default();
        let Some(lane) = self.free_lane(window) else {
            return self.send_on(self.new_lane(window).await?, request).await.map_err(|(failure, _)| failure);
        };
        let (head, body) = request.into_parts();
        let is_read = matches!(head.method, Method::GET | Method::HEAD) && body.is_end_stream();
        let body = match self.send_on(lane, Request::from_parts(head.clone(), body)).await {
            Ok(response) => return Ok(response),
            Err((_, Some(unsent))) => unsent,
            Err(_) if is_read => Body::empty(),
            Err((failure, None)) => return Err(failure),
        };
        self.send_on(self.new_lane(window).await?, Request::from_parts(head, body))
            .await
            .map_err(|(failure, _)| failure)
    }

    pub async fn upgrade(&self, request: Request) -> Result<Upgrade, TransportError> {
        let (io, _) = self.dialer.dial(Protocol::Http1).await?;
        let mut response = handshake_http1(io).await?.send_request(origin_form(request)).await.map_err(lost)?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(Upgrade::Refused(response.map(Body::new)));
        }
        let io = hyper::upgrade::on(&mut response).await.map_err(lost)?;
        Ok(Upgrade::Switched(response.into_parts().0.headers, Box::new(TokioIo::new(io))))
    }

    /// A failure comes with the body if the request never left.
    async fn send_on(&self, lane: Lane, request: Request) -> Result<Response, (TransportError, Option<Body>)> {
        match lane {
            Lane::Http2(slot) => slot.send(request).await.map_err(|error| match error {
                SendError::Unsent(error, body) => (lost(error), Some(body)),
                SendError::Failed(error) => (lost(error), None),
            }),
            Lane::Http1(mut sender) => match sender.try_send_request(origin_form(request)).await {
                Ok(response) => {
                    self.http1.lock().push(sender);
                    Ok(response.map(Body::new))
                }
                Err(mut error) => {
                    let unsent = error.take_message().map(Request::into_body);
                    Err((lost(error.into_error()), unsent))
                }
            },
        }
    }

    /// Also lets go of closed connections, and of idle ones that a burst left behind.
    fn free_lane(&self, window: Window) -> Option<Lane> {
        let mut http2 = self.http2.lock();
        let mut slot = None;
        http2.retain(|connection| {
            if slot.is_none() && connection.window == window && !connection.is_closed() {
                slot = connection.reserve();
            }
            let is_for_others = (window, connection.window) == (Window::Narrow, Window::Wide);
            !connection.is_closed() && (is_for_others || !connection.is_idle())
        });
        slot.map(Lane::Http2).or_else(|| {
            let (mut http1, mut idle) = (self.http1.lock(), 0);
            http1.retain(|sender| {
                idle += usize::from(sender.is_ready());
                !sender.is_closed() && (!sender.is_ready() || idle <= MAX_IDLE_HTTP1)
            });
            let ready = http1.iter().position(http1::SendRequest::is_ready)?;
            Some(Lane::Http1(http1.swap_remove(ready)))
        })
    }

    async fn new_lane(&self, window: Window) -> Result<Lane, TransportError> {
        let connect = async {
            let _turn = if self.is_http1_only.load(Relaxed) { None } else { Some(self.dialing.lock().await) };
            if !self.is_http1_only.load(Relaxed)
                && let Some(lane) = self.free_lane(window)
            {
                return Ok(lane);
            }
            let (io, protocol) = self.dialer.dial(Protocol::Http2).await?;
            self.is_http1_only.store(protocol == Protocol::Http1, Relaxed);
            if protocol == Protocol::Http1 {
                return Ok(Lane::Http1(handshake_http1(io).await?));
            }
            let connection = Connection::handshake(io, &self.dialer.config, MAX_STREAMS, window).await.map_err(lost)?;
            let slot =
                connection.reserve().ok_or_else(|| TransportError::new(Reason::Unhealthy, "it accepts no requests"))?;
            self.http2.lock().push(connection);
            Ok(Lane::Http2(slot))
        };
        // Boxed, because a handshake's state is large and most requests never need it.
        Box::pin(timeout(self.dialer.config.timeout, connect)).await.map_err(|_| self.dialer.silent())?
    }
}

pub async fn handshake_http1(io: Box<dyn Io>) -> Result<http1::SendRequest<Body>, TransportError> {
    let (sender, connection) = http1::handshake(TokioIo::new(io)).await.map_err(lost)?;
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
