//! The gRPC server on `principal.listen`.
//!
//! Calls arrive over HTTP/2, or each on a [`websocket`] of its own. The [`dispatcher`] checks their tokens, and the
//! [`services`] answer them.

mod dispatcher;
mod services;
mod websocket;

use std::{convert::Infallible, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use http::{Request, Response, header};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
pub use services::routes;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};
use tonic::{body::Body, service::Routes};

use self::dispatcher::Dispatcher;
use super::{
    Config,
    auth::{Authenticator, GrpcPeer},
    session::Sessions,
};
use crate::{
    link::proto::{CONNECTION_WINDOW, MAX_FRAME_BYTES, STREAM_WINDOW},
    net::listener::{Listener, PreAuthLimiter, PreAuthPermit},
    runtime::supervisor::Supervisor,
    util::error::BoxError,
};

/// The time for the TLS handshake, and then again for the first request.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time that a drain gives a connection to send what is left. Health watches would otherwise hold the drain up to
/// its deadline.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// The most connections without a token, and calls on them. It has room for a large fleet that connects all at once.
const MAX_UNAUTHENTICATED: usize = 4096;

/// Accepts agents' connections.
pub struct GrpcServer {
    /// `None` with `principal.h2c`.
    acceptor: Option<TlsAcceptor>,
    routes: Routes,
    authenticator: Arc<Authenticator>,
    sessions: Arc<Sessions>,
    allows_websocket: bool,
    keepalive_interval: Duration,
    /// The tasks of connections and WebSockets, which the drain waits for.
    connections: TaskTracker,
}

impl GrpcServer {
    pub fn new(
        config: &Config,
        acceptor: Option<TlsAcceptor>,
        routes: Routes,
        authenticator: &Arc<Authenticator>,
        sessions: &Arc<Sessions>,
    ) -> Self {
        Self {
            acceptor,
            routes,
            authenticator: authenticator.clone(),
            sessions: sessions.clone(),
            allows_websocket: config.websocket,
            keepalive_interval: config.keepalive_interval,
            connections: TaskTracker::new(),
        }
    }

    pub fn spawn(self, listener: Listener, supervisor: &mut Supervisor) {
        let server = Arc::new(self);
        supervisor.spawn_server("principal", move |draining| server.clone().serve(listener.clone(), draining));
    }

    async fn serve(self: Arc<Self>, listener: Listener, draining: CancellationToken) -> anyhow::Result<()> {
        let pre_auth_limiter = PreAuthLimiter::new(MAX_UNAUTHENTICATED);
        while let Some((socket, address)) = draining.run_until_cancelled(listener.accept()).await {
            let pre_auth = pre_auth_limiter.acquire();
            let evicted = pre_auth.evicted.clone();
            let connection = self.clone().serve_connection(socket, address, pre_auth, draining.clone());
            self.connections.spawn(evicted.run_until_cancelled_owned(connection).map(move |ended| {
                if let Some(Err(error)) = ended {
                    tracing::debug!(%address, %error, "an agent's connection ended badly");
                }
            }));
        }
        listener.close();
        self.sessions.start_drain();
        self.connections.close();
        self.connections.wait().await;
        self.sessions.drained().await;
        Ok(())
    }

    async fn serve_connection(
        self: Arc<Self>,
        socket: TcpStream,
        address: SocketAddr,
        pre_auth: PreAuthPermit,
        draining: CancellationToken,
    ) -> Result<(), BoxError> {
        let (stream, chain) = match &self.acceptor {
            None => (Either::Left(socket), Vec::new()),
            Some(acceptor) => {
                let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
                let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
                (Either::Right(stream), chain)
            }
        };
        let stream = pre_auth.limit_reads(stream);
        let dispatcher = Dispatcher::new(&self.authenticator, &self.routes, GrpcPeer { address, chain }, pre_auth);
        let has_called = CancellationToken::new();
        let service = service_fn(|request| {
            has_called.cancel();
            self.clone().answer(dispatcher.clone(), request).map(Ok::<_, Infallible>)
        });
        let http = self.http_builder();
        let mut connection = pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
        tokio::select! {
            ended = &mut connection => return ended,
            Err(silent) = timeout(HANDSHAKE_TIMEOUT, has_called.cancelled()) => return Err(silent.into()),
            () = draining.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        timeout(SHUTDOWN_TIMEOUT, connection).await?
    }

    fn http_builder(&self) -> auto::Builder<TokioExecutor> {
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().timer(TokioTimer::new());
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(self.keepalive_interval)
            .keep_alive_timeout(self.keepalive_interval)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES);
        http
    }

    async fn answer(self: Arc<Self>, dispatcher: Dispatcher, request: Request<Incoming>) -> Response<Body> {
        if !request.headers().contains_key(header::UPGRADE) {
            dispatcher.call(request.map(Body::new)).await
        } else if self.allows_websocket {
            websocket::accept(dispatcher, request, self.keepalive_interval, &self.connections)
        } else {
            websocket::refuse()
        }
    }
}
