//! Serving other replicas on `principal.peer_listen`. A forwarded request is never forwarded again.

use std::sync::Arc;

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Peers, Replica,
    protocol::{PeerRoute, ProbeReply},
};
use crate::{
    link::tunnel,
    modules::principal::session::{Sessions, disconnected},
    net::{
        error::TransportError,
        listener::{Accepted, Listener, PreAuthLimits},
        memory::MemoryBudget,
        transport::Transport,
    },
    runtime::supervisor::Supervisor,
    util::error::BoxError,
};

const MAX_PRE_AUTH_CONNECTIONS: usize = 128;
/// Who pays for what other replicas ask. Each of them has already shared its own memory out among its callers.
const OWNER: &str = "replicas";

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

    pub fn spawn(self, listener: Listener, budget: &MemoryBudget, supervisor: &mut Supervisor) {
        let server = Arc::new(self);
        // The certificate decides, so nothing is read from a stranger.
        let limits = PreAuthLimits { budget: budget.clone(), max_connections: MAX_PRE_AUTH_CONNECTIONS, max_bytes: 0 };
        supervisor.spawn_server("principal-peers", move |draining| {
            server.clone().serve(listener.clone(), limits.clone(), draining)
        });
    }

    async fn serve(
        self: Arc<Self>,
        listener: Listener,
        limits: PreAuthLimits,
        draining: CancellationToken,
    ) -> anyhow::Result<()> {
        let acceptor = self.peers.acceptor()?;
        let serve = move |accepted| self.clone().serve_connection(accepted);
        listener.serve(Some(acceptor), limits, &TaskTracker::new(), &draining, serve).await;
        Ok(())
    }

    async fn serve_connection(
        self: Arc<Self>,
        Accepted { stream, chain, permit, .. }: Accepted,
    ) -> Result<(), BoxError> {
        let server = self.clone();
        let serve = async {
            permit.authorize(OWNER).await?;
            Ok(tunnel::serve(Box::new(stream), permit.account().clone(), move |route| server.resolve(route)).await?)
        };
        tokio::select! {
            // The certificate is checked first.
            biased;
            () = self.peers.until_distrusted(&chain) => Err("its certificate is not a replica's".into()),
            ended = serve => ended,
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
