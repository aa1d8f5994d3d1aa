//! Accepting connections, and draining them.

use std::{convert::Infallible, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{Proxy, access::Peer, handler::handle};
use crate::{errors::BoxError, listener::Listener};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_HEADERS: u32 = 128 * 1024;
const MOST_STREAMS: u32 = 250;
const STREAM_WINDOW: u32 = 256 * 1024;

pub async fn serve(
    proxy: Arc<Proxy>,
    listener: Listener,
    acceptor: TlsAcceptor,
    draining: CancellationToken,
) -> anyhow::Result<()> {
    while let Some((socket, address)) = draining.run_until_cancelled(listener.accept()).await {
        proxy.tasks.spawn(serve_connection(proxy.clone(), acceptor.clone(), socket, address).map(move |ended| {
            if let Err(error) = ended {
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
) -> Result<(), BoxError> {
    let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
    let (_, session) = stream.get_ref();
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let peer = Arc::new(Peer::new(address, session.peer_certificates().unwrap_or_default().to_vec()));
    // A token of its own, so that connections do not contend for one lock at every wake-up.
    let draining = proxy.draining.child_token();
    let service = service_fn(move |request| handle(proxy.clone(), peer.clone(), request).map(Ok::<_, Infallible>));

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
            .keep_alive_interval(Duration::from_secs(30))
            .keep_alive_timeout(Duration::from_secs(60))
            .max_header_list_size(LARGEST_HEADERS)
            .max_concurrent_streams(MOST_STREAMS)
            .max_send_buf_size(STREAM_WINDOW as usize)
            .initial_stream_window_size(STREAM_WINDOW)
            // An upload to a stalled member must not use up the window of the caller's other requests.
            .initial_connection_window_size(STREAM_WINDOW * MOST_STREAMS);
        until_drained!(http.serve_connection(TokioIo::new(stream), service))
    } else {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).max_buf_size(LARGEST_HEADERS as usize).max_headers(1000);
        until_drained!(http.serve_connection(TokioIo::new(stream), service).with_upgrades())
    }
}
