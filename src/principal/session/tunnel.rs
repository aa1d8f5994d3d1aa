//! The principal's end of an agent's tunnel.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt};
use http::uri::{Authority, Scheme};
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::Session;
use crate::{
    argocd::wire::flagship::Chunk,
    kube_http::{Request, Response},
    members::{Connection, Failure, MOST_TUNNELLED_STREAMS, Transport, Window},
    principal::{Principal, reach::disconnected},
    tunnel::{Remote, Wire, pipe},
};

impl Wire for Arc<Connection> {
    async fn send(&self, mut request: Request) -> Result<Response, Failure> {
        // HTTP/2 needs these, and the agent ignores them.
        let mut url = std::mem::take(request.uri_mut()).into_parts();
        (url.scheme, url.authority) = (Some(Scheme::HTTPS), Some(Authority::from_static("agent.invalid")));
        *request.uri_mut() = url.try_into().map_err(|_| Failure::new("InvalidServer", "the URL has no path"))?;
        let full =
            || Failure::new("Unhealthy", format!("its tunnel carries {MOST_TUNNELLED_STREAMS} requests already"));
        let slot = self.reserve().ok_or_else(full)?;
        slot.send(request).await.map_err(|_| Failure::new("AgentDisconnected", "the link to its agent broke off"))
    }
}

impl Session {
    pub fn tunnel(&self) -> Result<Arc<dyn Transport>, Failure> {
        match self.tunnel.load_full().filter(|tunnel| !tunnel.0.is_closed()) {
            Some(tunnel) => Ok(tunnel),
            None if self.terms.offers_tunnel => Err(disconnected()),
            None => Err(Failure::new("NoTunnel", "its agent offers no tunnel; set tunnel.enabled there")),
        }
    }

    /// Returns what is to be sent to the agent.
    pub fn attach_tunnel(
        self: Arc<Self>,
        principal: Arc<Principal>,
        incoming: Streaming<Chunk>,
    ) -> impl Stream<Item = Result<Chunk, Status>> {
        let ((writer, written), ended) = (pipe::outlet(), || self.closed.clone().cancelled_owned());
        let io = pipe::join(Box::pin(incoming.map_ok(|chunk| chunk.data).take_until(ended())), writer);
        let outgoing = written.map(|data| Ok(Chunk { data })).take_until(ended());
        tokio::spawn(async move {
            let handshake = Connection::handshake(io, &principal.dialling, MOST_TUNNELLED_STREAMS, Window::Wide);
            if let Ok(Ok(connection)) = timeout(principal.dialling.probe_timeout * 2, handshake).await {
                self.tunnel.store(Some(Arc::new(Remote(connection))));
                principal.registry.wake(self.agent());
            }
        });
        outgoing
    }
}
