//! Serving other replicas on `principal.peer_listen`. A forwarded request is never forwarded again.

use std::{sync::Arc, time::Duration};

use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    Peers, Replica,
    protocol::{PeerRoute, ProbeReply},
};
use crate::{
    link::tunnel,
    modules::principal::session::{Sessions, disconnected},
    net::{error::TransportError, listener::Listener, transport::Transport},
    runtime::supervisor::Supervisor,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why another replica's connection ended.
#[derive(Debug, thiserror::Error)]
enum PeerConnectionError {
    #[error("no TLS handshake within {HANDSHAKE_TIMEOUT:?}")]
    HandshakeTimeout,
    #[error("the TLS handshake failed: {0}")]
    Handshake(#[source] std::io::Error),
    #[error("its certificate is not a replica's")]
    Distrusted,
    #[error(transparent)]
    Http(#[from] hyper::Error),
}

/// Answers other replicas' probes, and their requests for agents whose sessions are here.
pub struct PeerServer {
    replica: Replica,
    peers: Arc<Peers>,
    sessions: Arc<Sessions>,
}

impl PeerServer {
    pub fn new(replica: &Replica, peers: &Arc<Peers>, sessions: &Arc<Sessions>) -> Self {
        Self { replica: replica.clone(), peers: peers.clone(), sessions: sessions.clone() }
    }

    pub fn spawn(self, listener: Listener, supervisor: &mut Supervisor) {
        let server = Arc::new(self);
        supervisor.spawn_server("principal-peers", move |draining| server.clone().serve(listener.clone(), draining));
    }

    async fn serve(self: Arc<Self>, listener: Listener, draining: CancellationToken) -> anyhow::Result<()> {
        let acceptor = self.peers.acceptor()?;
        while let Some((socket, address)) = draining.run_until_cancelled(listener.accept()).await {
            let connection = self.clone().serve_connection(acceptor.clone(), socket);
            tokio::spawn(async move {
                if let Err(error) = connection.await {
                    tracing::debug!(%address, %error, "a replica's connection ended badly");
                }
            });
        }
        listener.close();
        Ok(())
    }

    async fn serve_connection(
        self: Arc<Self>,
        acceptor: TlsAcceptor,
        socket: TcpStream,
    ) -> Result<(), PeerConnectionError> {
        let handshake = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await;
        let stream =
            handshake.map_err(|_| PeerConnectionError::HandshakeTimeout)?.map_err(PeerConnectionError::Handshake)?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let server = self.clone();
        tokio::select! {
            // The certificate is checked before any request is read.
            biased;
            () = self.peers.until_distrusted(&chain) => Err(PeerConnectionError::Distrusted),
            ended = tunnel::serve(Box::new(stream), move |route| server.resolve(route)) => Ok(ended?),
        }
    }

    fn resolve(&self, route: &str) -> Result<Arc<dyn Transport>, TransportError> {
        match PeerRoute::parse(route) {
            Some(PeerRoute::Agent { service, name }) => self.sessions.transport(name, service),
            Some(PeerRoute::Probe { replica }) => {
                let reply = if replica == self.replica.id { ProbeReply::Alive } else { ProbeReply::Absent };
                Err(reply.encode())
            }
            None => Err(disconnected()),
        }
    }
}
