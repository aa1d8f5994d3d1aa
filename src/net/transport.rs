//! What carries requests to an API server, whichever way that is reached.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    error::TransportError,
    kube_http::{Request, Response},
};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub enum Upgrade {
    /// The member answered 101 with these headers, and the connection now speaks the new protocol.
    Switched(http::HeaderMap, Box<dyn Io>),
    /// The member answered in HTTP. Nothing more can be sent on the connection.
    Refused(Response),
}

/// Carries requests to one API server. Requests have only a path and query; the transport adds the address and
/// flagship's own credential.
pub trait Transport: Send + Sync {
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Response, TransportError>>;

    /// Sends a request on a connection of its own, which is never used for another.
    fn upgrade(&self, request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>>;

    /// Obtains the credential if that takes work, so that callers can keep it out of their deadlines.
    fn log_in(&self) -> BoxFuture<'_, Result<(), TransportError>> {
        Box::pin(async { Ok(()) })
    }

    /// The authorities that vouch for the API server, as PEM. Empty if they are the system's.
    fn ca(&self) -> BoxFuture<'_, Result<String, TransportError>> {
        Box::pin(async { Ok(String::new()) })
    }

    /// Whether connections go through an HTTP or SOCKS proxy.
    fn is_proxied(&self) -> bool {
        false
    }

    /// When flagship's credential ends, if it says.
    fn expires(&self) -> Option<jiff::Timestamp> {
        None
    }

    /// How long that credential was issued for, if it says.
    fn lifetime(&self) -> Option<Duration> {
        None
    }
}

/// A member that is set up wrongly fails every request with the reason.
impl Transport for TransportError {
    fn send(&self, _: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
        Box::pin(async { Err(self.clone()) })
    }

    fn upgrade(&self, _: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
        Box::pin(async { Err(self.clone()) })
    }
}

/// A transport that is looked up anew for each request.
pub struct LazyTransport<F>(pub F);

impl<F: Fn() -> Result<Arc<dyn Transport>, TransportError> + Send + Sync> Transport for LazyTransport<F> {
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
        Box::pin(async { self.0()?.send(request).await })
    }

    fn upgrade(&self, request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
        Box::pin(async { self.0()?.upgrade(request).await })
    }

    fn ca(&self) -> BoxFuture<'_, Result<String, TransportError>> {
        Box::pin(async { self.0()?.ca().await })
    }
}
