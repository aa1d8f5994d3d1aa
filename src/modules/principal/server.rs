//! Accepting connections, and keeping calls that have no token away from what needs one.

use std::{convert::Infallible, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken};
use tonic::{body::Body, service::Routes};
use tower::ServiceExt;

use super::{
    Principal,
    auth::{Peer, Purpose},
    services, websocket,
};
use crate::{
    link::proto::{CONNECTION_WINDOW, MAX_FRAME_BYTES, STREAM_WINDOW},
    net::listener::{Listener, PreAuthLimiter, PreAuthPermit},
    util::error::BoxError,
};

/// For the handshake, and then for the first byte of HTTP.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// A session's last words get this long to leave. Health watches would otherwise hold the drain up to its deadline.
const FAREWELL: Duration = Duration::from_secs(1);
/// Connections without a token, and their calls. Room for a large fleet that connects all at once.
const MAX_UNAUTHENTICATED: usize = 4096;
const OPEN_TO_ALL: [&str; 4] =
    ["/authapi.Authentication/", "/flagship.v1.Enrolment/Certify", "/versionapi.Version/", "/grpc.health.v1.Health/"];

/// Serves the calls of one connection.
#[derive(Clone)]
pub struct Dispatcher {
    pub principal: Arc<Principal>,
    routes: Routes,
    peer: Arc<Peer>,
    pub pre_auth: Arc<PreAuthPermit>,
}

impl Dispatcher {
    pub async fn call(self, mut request: Request<Body>) -> Response<Body> {
        if !OPEN_TO_ALL.iter().any(|service| request.uri().path().starts_with(service)) {
            let token =
                request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
            match self.principal.admit(&self.peer, token.trim_start_matches("Bearer "), Purpose::Access) {
                Ok((login, _)) => request.extensions_mut().insert(login),
                Err(status) => return status.into_http(),
            };
            self.pre_auth.release();
        }
        request.extensions_mut().insert(self.peer);
        let place = self.pre_auth.for_call();
        let Ok(response) = self.routes.oneshot(request).await;
        let Some(place) = place else { return response };
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _held_until_the_reply_is_sent = &place;
                frame
            }))
        })
    }

    async fn answer(self, request: Request<Incoming>) -> Response<Body> {
        if request.headers().contains_key(header::UPGRADE) {
            websocket::accept(self, request)
        } else {
            self.call(request.map(Body::new)).await
        }
    }
}

pub async fn serve(
    principal: Arc<Principal>,
    listener: Listener,
    acceptor: Option<TlsAcceptor>,
    draining: CancellationToken,
) -> anyhow::Result<()> {
    let (routes, pre_auth_limiter) = (services::routes(&principal)?, PreAuthLimiter::new(MAX_UNAUTHENTICATED));
    while let Some((socket, address)) = draining.run_until_cancelled(listener.accept()).await {
        let pre_auth = pre_auth_limiter.acquire();
        let evicted = pre_auth.evicted.clone();
        let serving = serve_connection(
            principal.clone(),
            routes.clone(),
            acceptor.clone(),
            socket,
            address,
            pre_auth,
            draining.clone(),
        );
        principal.tasks.spawn(evicted.run_until_cancelled_owned(serving).map(move |ended| {
            ended
                .unwrap_or(Ok(()))
                .unwrap_or_else(|error| tracing::debug!(%address, %error, "an agent's connection ended badly"));
        }));
    }
    listener.close();
    principal.sessions.drain();
    principal.tasks.close();
    principal.tasks.wait().await;
    Ok(())
}

async fn serve_connection(
    principal: Arc<Principal>,
    routes: Routes,
    acceptor: Option<TlsAcceptor>,
    socket: TcpStream,
    address: SocketAddr,
    pre_auth: PreAuthPermit,
    draining: CancellationToken,
) -> Result<(), BoxError> {
    let (stream, chain) = match acceptor {
        None => (Either::Left(socket), Vec::new()),
        Some(acceptor) => {
            let stream = timeout(GREETING_TIMEOUT, acceptor.accept(socket)).await??;
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
            (Either::Right(stream), chain)
        }
    };
    let stream = pre_auth.limit_reads(stream);
    let (interval, mut http) = (principal.config.keepalive_interval, auto::Builder::new(TokioExecutor::new()));
    http.http1().timer(TokioTimer::new());
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(interval)
        .keep_alive_timeout(interval)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES);

    let (dispatcher, has_called) = (
        Dispatcher { principal, routes, peer: Arc::new(Peer { address, chain }), pre_auth: pre_auth.into() },
        CancellationToken::new(),
    );
    let service = service_fn(|request| {
        has_called.cancel();
        dispatcher.clone().answer(request).map(Ok::<_, Infallible>)
    });
    let mut connection = pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        ended = &mut connection => return ended,
        Err(silent) = timeout(GREETING_TIMEOUT, has_called.cancelled()) => return Err(silent.into()),
        () = draining.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    timeout(FAREWELL, connection).await?
}
