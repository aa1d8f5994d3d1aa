//! Accepting connections, and draining them.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::FutureExt;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    Proxy,
    access::{Caller, TlsPeer},
    handler::handle,
    quota::QuotaPermit,
};
use crate::{
    net::{
        kube_http::ApiError,
        listener::{Listener, PreAuthLimiter, PreAuthPermit},
    },
    util::error::BoxError,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_UNAUTHENTICATED_CONNECTIONS: usize = 512;
const MAX_HEADER_BYTES: u32 = 128 * 1024;
const MAX_STREAMS_PER_CONNECTION: u32 = 250;
const STREAM_WINDOW_BYTES: u32 = 256 * 1024;
const MAX_HTTP1_HEADERS: usize = 1000;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(30);
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(60);

/// One client's connection. It counts against the limit on unauthenticated connections until a caller has shown a
/// credential on it, and then against that caller's quota.
pub struct ClientConnection {
    pub peer: Arc<TlsPeer>,
    pre_auth: PreAuthPermit,
    permit: OnceLock<QuotaPermit>,
}

impl ClientConnection {
    /// Charges the connection to `caller`, unless it is charged to somebody already.
    pub async fn charge_to(&self, caller: &Caller, proxy: &Proxy) -> Result<(), ApiError> {
        if self.permit.get().is_none() {
            drop(self.permit.set(Box::pin(proxy.quotas.connections.acquire(caller, 1)).await?));
            self.pre_auth.release();
        }
        Ok(())
    }
}

/// Accepts connections until `draining` fires, and then waits for them to end.
pub async fn serve(
    proxy: Arc<Proxy>,
    listener: Listener,
    acceptor: TlsAcceptor,
    draining: CancellationToken,
) -> anyhow::Result<()> {
    let pre_auth_limiter = PreAuthLimiter::new(MAX_UNAUTHENTICATED_CONNECTIONS);
    while let Some((socket, address)) = draining.run_until_cancelled(listener.accept()).await {
        let pre_auth = pre_auth_limiter.acquire();
        let evicted = pre_auth.evicted.clone();
        let serving = serve_connection(proxy.clone(), acceptor.clone(), socket, address, pre_auth);
        proxy.tasks.spawn(evicted.run_until_cancelled_owned(serving).map(move |ended| {
            if let Some(Err(error)) = ended {
                tracing::debug!(%address, %error, "a connection ended badly");
            }
        }));
    }
    listener.close();
    proxy.draining.cancel();
    proxy.tasks.close();
    proxy.tasks.wait().await;
    Ok(())
}

async fn serve_connection(
    proxy: Arc<Proxy>,
    acceptor: TlsAcceptor,
    socket: TcpStream,
    address: SocketAddr,
    pre_auth: PreAuthPermit,
) -> Result<(), BoxError> {
    let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
    let (_, session) = stream.get_ref();
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let peer = Arc::new(TlsPeer::new(address, session.peer_certificates().unwrap_or_default().to_vec()));
    let client = Arc::new(ClientConnection { peer, pre_auth, permit: OnceLock::new() });
    // A token of its own, so that connections do not contend for one lock at every wake-up.
    let draining = proxy.draining.child_token();
    // Boxed, or its state would be copied several times on the way into a task.
    let service =
        service_fn(move |request| Box::pin(handle(proxy.clone(), client.clone(), request)).map(Ok::<_, Infallible>));

    macro_rules! until_drained {
        ($connection:expr) => {{
            let mut connection = pin!($connection);
            tokio::select! {
                biased;
                ended = &mut connection => return Ok(ended?),
                () = draining.cancelled() => connection.as_mut().graceful_shutdown(),
            }
            Ok(connection.await?)
        }};
    }
    if is_http2 {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE_INTERVAL)
            .keep_alive_timeout(KEEP_ALIVE_TIMEOUT)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .max_send_buf_size(STREAM_WINDOW_BYTES as usize)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            // An upload to a stalled member must not use up the window of the caller's other requests.
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS_PER_CONNECTION);
        until_drained!(http.serve_connection(TokioIo::new(stream), service))
    } else {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).max_buf_size(MAX_HEADER_BYTES as usize).max_headers(MAX_HTTP1_HEADERS);
        until_drained!(http.serve_connection(TokioIo::new(stream), service).with_upgrades())
    }
}
