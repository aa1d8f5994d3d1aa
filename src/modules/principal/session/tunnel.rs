//! The principal's end of an agent's tunnel.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use futures::{Stream, StreamExt, TryStreamExt};
use http::uri::{Authority, Scheme};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::disconnected;
use crate::{
    link::{
        proto::flagship::Chunk,
        tunnel::{Remote, Wire, pipe},
    },
    modules::principal::grpc::Messages,
    net::{
        dial::DialConfig,
        error::{Reason, TransportError},
        http2::{Connection, MAX_TUNNELLED_STREAMS},
        kube_http::{Request, Response},
        transport::Transport,
    },
};

impl Wire for Arc<Connection> {
    async fn send(&self, mut request: Request) -> Result<Response, TransportError> {
        // HTTP/2 needs these, and the agent ignores them.
        let mut url = std::mem::take(request.uri_mut()).into_parts();
        url.scheme = Some(Scheme::HTTPS);
        url.authority = Some(Authority::from_static("agent.invalid"));
        *request.uri_mut() =
            url.try_into().map_err(|_| TransportError::new(Reason::InvalidServer, "the URL has no path"))?;
        let full = || {
            TransportError::new(
                Reason::Unhealthy,
                format!("its tunnel carries {MAX_TUNNELLED_STREAMS} requests already"),
            )
        };
        let slot = self.reserve().ok_or_else(full)?;
        slot.send(request)
            .await
            .map_err(|_| TransportError::new(Reason::AgentDisconnected, "the link to its agent broke off"))
    }
}

/// One session's tunnel: an HTTP/2 connection to the agent, inside a gRPC call that the agent makes.
pub struct AgentTunnel {
    /// Whether the agent has said that it will make that call.
    is_offered: bool,
    connection: ArcSwapOption<Remote<Arc<Connection>>>,
    session_closed: CancellationToken,
}

impl AgentTunnel {
    pub fn new(is_offered: bool, session_closed: &CancellationToken) -> Self {
        Self { is_offered, connection: ArcSwapOption::empty(), session_closed: session_closed.clone() }
    }

    pub fn is_offered(&self) -> bool {
        self.is_offered
    }

    /// The way to the member's API server, if the tunnel is up.
    pub fn transport(&self) -> Result<Arc<dyn Transport>, TransportError> {
        match self.connection.load_full().filter(|connection| !connection.0.is_closed()) {
            Some(connection) => Ok(connection),
            None if self.is_offered => Err(disconnected()),
            None => Err(TransportError::new(Reason::NoTunnel, "its agent offers no tunnel; set tunnel.enabled there")),
        }
    }

    /// Starts the tunnel on the agent's call, and returns what is to be sent on that. `on_ready` is called once the
    /// tunnel carries requests.
    pub fn attach(
        self: Arc<Self>,
        incoming: Messages<Chunk>,
        dial: Arc<DialConfig>,
        on_ready: impl FnOnce() + Send + 'static,
    ) -> impl Stream<Item = Result<Chunk, Status>> {
        let closed = || self.session_closed.clone().cancelled_owned();
        let (writer, written) = pipe::channel_writer();
        let io = pipe::join(Box::pin(incoming.map_ok(|chunk| chunk.data).take_until(closed())), writer);
        let outgoing = written.map(|data| Ok(Chunk { data })).take_until(closed());
        tokio::spawn(async move {
            let handshake = Connection::handshake(io, &dial, MAX_TUNNELLED_STREAMS);
            if let Ok(Ok(connection)) = timeout(dial.timeout * 2, handshake).await {
                self.connection.store(Some(Arc::new(Remote(connection))));
                on_ready();
            }
        });
        outgoing
    }

    pub fn detach(&self) {
        self.connection.store(None);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::BoxFuture;
    use tokio::io::{AsyncReadExt, duplex, repeat, sink};

    use super::*;
    use crate::{
        link::tunnel::serve,
        net::{
            http2::{InitialWindow, ReadAhead},
            kube_http::headers,
            memory::unlimited,
            transport::Upgrade,
        },
    };

    const OUTPUT_BYTES: usize = 1 << 20;

    /// An API server that switches protocols, and then sends as fast as it can.
    struct Download;

    impl Transport for Download {
        fn send(&self, _: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
            Box::pin(async { Err(disconnected()) })
        }

        fn upgrade(&self, request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
            let io = tokio::io::join(repeat(0).take(OUTPUT_BYTES as u64), sink());
            Box::pin(async { Ok(Upgrade::Switched(request.into_parts().0.headers, Box::new(io))) })
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_upgraded_stream_carries_more_than_its_window() {
        let (near, far) = duplex(64 << 10);
        tokio::spawn(serve(Box::new(far), unlimited(), |_| Ok(Arc::new(Download))));
        let connection = Connection::handshake(Box::new(near), &DialConfig::default(), 1).await.unwrap();

        let mut request = Request::default();
        headers::set_upgrade(request.headers_mut(), "websocket");
        let read_ahead = ReadAhead { account: unlimited(), min: 4 << 10, max: 1 << 20, start: InitialWindow::Smallest };
        request.extensions_mut().insert(read_ahead);
        let Ok(Upgrade::Switched(_, mut io)) = Remote(connection).upgrade(request).await else { panic!("no upgrade") };
        let received = timeout(Duration::from_secs(1), io.read_to_end(&mut Vec::new())).await;
        assert_eq!(received.unwrap().unwrap(), OUTPUT_BYTES);
    }
}
