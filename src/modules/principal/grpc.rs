//! The gRPC server on `principal.listen`.
//!
//! Calls arrive over HTTP/2, or each on a [`websocket`] of its own. The [`dispatcher`] checks their tokens, and the
//! [`services`] answer them.

mod dispatcher;
mod messages;
mod services;
mod websocket;

use std::{sync::Arc, time::Duration};

use http::{Request, Response, header};
use hyper::body::Incoming;
pub use messages::Messages;
pub use services::routes;
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{body::Body, service::Routes};

use self::dispatcher::Dispatcher;
use super::{
    Config,
    auth::{Authenticator, GrpcPeer},
    session::Sessions,
};
use crate::{
    link::proto::{MAX_FRAME_BYTES, MAX_TUNNEL_WINDOW, STREAM_WINDOW},
    net::{
        listener::{Accepted, HttpLimits, Listener, PreAuthLimits},
        memory::MemoryBudget,
    },
    runtime::supervisor::Supervisor,
    util::error::BoxError,
};

/// The time that a drain gives a connection to send what is left. Health watches would otherwise hold the drain up to
/// its deadline.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// The most connections without a token, and calls on them. It has room for a large fleet that connects all at once.
const MAX_UNAUTHENTICATED: usize = 4096;
/// How much is read from such a connection, which is enough for several logins.
const MAX_PRE_AUTH_BYTES: usize = 32 << 10;
/// Room for the events and the tunnel, beside as many logs and terminals as an agent may have.
const MAX_CALLS_PER_CONNECTION: u32 = 200;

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

    pub fn spawn(self, listener: Listener, budget: &MemoryBudget, supervisor: &mut Supervisor) {
        let server = Arc::new(self);
        let limits = PreAuthLimits {
            budget: budget.clone(),
            max_connections: MAX_UNAUTHENTICATED,
            max_bytes: MAX_PRE_AUTH_BYTES,
        };
        supervisor.spawn_server("principal", move |draining| {
            server.clone().serve(listener.clone(), limits.clone(), draining)
        });
    }

    async fn serve(
        self: Arc<Self>,
        listener: Listener,
        limits: PreAuthLimits,
        draining: CancellationToken,
    ) -> anyhow::Result<()> {
        let server = self.clone();
        let serve = move |accepted| server.clone().serve_connection(accepted);
        listener.serve(self.acceptor.clone(), limits, &self.connections, &draining, serve).await;
        self.sessions.start_drain();
        self.connections.close();
        self.connections.wait().await;
        self.sessions.drained().await;
        Ok(())
    }

    async fn serve_connection(self: Arc<Self>, mut accepted: Accepted) -> Result<(), BoxError> {
        let peer = GrpcPeer { address: accepted.address, chain: std::mem::take(&mut accepted.chain) };
        let window = accepted.wanted_window.unwrap_or(0).clamp(STREAM_WINDOW as usize, MAX_TUNNEL_WINDOW as usize);
        let dispatcher = Dispatcher::new(&self.authenticator, &self.routes, peer, &accepted.permit, window);
        let limits = HttpLimits {
            max_streams: MAX_CALLS_PER_CONNECTION,
            stream_window: window as u32,
            max_frame_bytes: MAX_FRAME_BYTES,
            ping_interval: self.keepalive_interval,
            ping_timeout: self.keepalive_interval,
            drain_timeout: SHUTDOWN_TIMEOUT,
            ..HttpLimits::default()
        };
        accepted.serve_http(&limits, |request| self.clone().answer(dispatcher.clone(), request)).await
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
