//! Listening on a port. Every listener of flagship accepts its connections here, and so has the same guards.
//!
//! Until its peer has been authorized, a connection has no lasting place: see [`pre_auth`]. After that it is charged
//! to its owner's share of the memory budget, which caps how many there can be. [`http`] limits headers and idle time.

mod http;
mod long_urls;
mod pre_auth;
mod read_limit;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

pub use self::{
    http::HttpLimits,
    pre_auth::{ConnectionPermit, PreAuthLimits},
};
use self::{pre_auth::PreAuthLimiter, read_limit::PreAuthReadLimit};
use super::{dial::WIDE_HTTP2, http2::window_for};
use crate::util::error::BoxError;
use anyhow::Context;
use arc_swap::ArcSwapOption;
use rustls::pki_types::CertificateDer;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many connections may wait to be accepted. A burst overflows the usual 128, and a probe then loses a second.
const MAX_BACKLOG: i32 = 4096;

/// The bytes of an accepted connection.
pub type Stream = PreAuthReadLimit<Either<TcpStream, TlsStream<TcpStream>>>;

/// A connection whose TLS handshake, if it has one, is done.
pub struct Accepted {
    pub stream: Stream,
    pub address: SocketAddr,
    /// The certificates that the peer presented, which nothing has verified yet.
    pub chain: Vec<CertificateDer<'static>>,
    /// The window that keeps the line busy, if the peer has asked for wide windows.
    pub wanted_window: Option<usize>,
    pub permit: Arc<ConnectionPermit>,
    /// Cancelled when the connection should finish what it has begun, and close.
    pub draining: CancellationToken,
}

/// A bound TCP port that outlives restarts of the task that serves it.
#[derive(Clone)]
pub struct Listener {
    socket: Arc<ArcSwapOption<TcpListener>>,
    address: SocketAddr,
}

impl Listener {
    /// `key` is the setting that chose `address`.
    pub async fn bind(key: &str, address: SocketAddr) -> anyhow::Result<Self> {
        let socket = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; free that port or change {key}"))?;
        SockRef::from(&socket).listen(MAX_BACKLOG)?;
        let address = socket.local_addr()?;
        tracing::info!(key, %address, "listening");
        Ok(Self { socket: Arc::new(ArcSwapOption::from_pointee(socket)), address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves each connection with `handle` on one of `tasks`, until `draining`. It then frees the port, so that new
    /// clients are refused at once and try another replica.
    pub async fn serve<F>(
        &self,
        tls: Option<TlsAcceptor>,
        limits: PreAuthLimits,
        tasks: &TaskTracker,
        draining: &CancellationToken,
        handle: impl Fn(Accepted) -> F + Clone + Send + 'static,
    ) where
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        let limiter = PreAuthLimiter::new(limits, self.address);
        let local = self.address;
        while let Some((socket, address)) = draining.run_until_cancelled(self.accept()).await {
            let permit = limiter.acquire();
            // A token of its own, so that connections do not contend for one lock at every wake-up.
            let accepted = handshake(tls.clone(), socket, address, permit.clone(), draining.child_token());
            let handle = handle.clone();
            tasks.spawn(async move {
                // Boxed, so that a connection does not keep the handshake's state for its whole life.
                let serve = async move {
                    let accepted = Box::pin(accepted).await?;
                    let handled = handle(accepted);
                    handled.await
                };
                let ended = tokio::select! {
                    biased;
                    ended = serve => ended,
                    reason = permit.revoked() => Err(reason.into()),
                };
                if let Err(error) = ended {
                    tracing::debug!(%local, %address, %error, "a connection ended badly");
                }
            });
        }
        self.socket.store(None);
    }

    /// Like [`serve`](Self::serve), for a listener that does not drain.
    pub async fn serve_forever<F>(
        &self,
        tls: Option<TlsAcceptor>,
        limits: PreAuthLimits,
        handle: impl Fn(Accepted) -> F + Clone + Send + 'static,
    ) -> Infallible
    where
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        self.serve(tls, limits, &TaskTracker::new(), &CancellationToken::new(), handle).await;
        std::future::pending().await
    }

    async fn accept(&self) -> (TcpStream, SocketAddr) {
        let Some(socket) = self.socket.load_full() else { return std::future::pending().await };
        loop {
            match socket.accept().await {
                Ok((stream, peer)) => {
                    tune(&stream);
                    return (stream, peer);
                }
                // Usually out of descriptors, which passes as connections close.
                Err(error) => {
                    tracing::warn!(%error, address = %self.address, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }
}

async fn handshake(
    tls: Option<TlsAcceptor>,
    socket: TcpStream,
    address: SocketAddr,
    permit: Arc<ConnectionPermit>,
    draining: CancellationToken,
) -> Result<Accepted, BoxError> {
    let started = Instant::now();
    let (stream, chain, wanted_window) = match tls {
        None => (Either::Left(socket), Vec::new(), None),
        Some(acceptor) => {
            let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
            let session = stream.get_ref().1;
            let chain = session.peer_certificates().unwrap_or_default().to_vec();
            // The handshake takes a round trip.
            let wanted_window = (session.alpn_protocol() == Some(WIDE_HTTP2)).then(|| window_for(started.elapsed()));
            (Either::Right(stream), chain, wanted_window)
        }
    };
    Ok(Accepted { stream: PreAuthReadLimit::new(stream, &permit), address, chain, wanted_window, permit, draining })
}

/// Raises the limit on descriptors. Each member and each agent takes one, and the usual soft limit is 1,024.
pub fn allow_many_descriptors() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let Rlimit { maximum, .. } = getrlimit(Nofile);
    if let Err(error) = setrlimit(Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on descriptors");
    }
}

/// Sends small writes at once, and notices a dead peer on connections that have no pings of their own.
pub fn tune(stream: &TcpStream) {
    let keepalive =
        TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5)).with_retries(2);
    if let Err(error) = stream.set_nodelay(true).and_then(|()| SockRef::from(stream).set_tcp_keepalive(&keepalive)) {
        tracing::debug!(%error, "cannot set socket options");
    }
}
