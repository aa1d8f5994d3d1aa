//! The principal's end of an agent's tunnel.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt};
use http::uri::{Authority, Scheme};
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::Session;
use crate::{
    link::{
        proto::flagship::Chunk,
        tunnel::{Remote, Wire, pipe},
    },
    modules::principal::{Principal, reach::disconnected},
    net::{
        error::{Reason, TransportError},
        http2::{Connection, MAX_TUNNELLED_STREAMS, Window},
        kube_http::{Request, Response},
        transport::Transport,
    },
};

impl Wire for Arc<Connection> {
    async fn send(&self, mut request: Request) -> Result<Response, TransportError> {
        // HTTP/2 needs these, and the agent ignores them.
        let mut url = std::mem::take(request.uri_mut()).into_parts();
        (url.scheme, url.authority) = (Some(Scheme::HTTPS), Some(Authority::from_static("agent.invalid")));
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

impl Session {
    pub fn tunnel(&self) -> Result<Arc<dyn Transport>, TransportError> {
        match self.tunnel.load_full().filter(|tunnel| !tunnel.0.is_closed()) {
            Some(tunnel) => Ok(tunnel),
            None if self.terms.offers_tunnel => Err(disconnected()),
            None => Err(TransportError::new(Reason::NoTunnel, "its agent offers no tunnel; set tunnel.enabled there")),
        }
    }

    /// Returns what is to be sent to the agent.
    pub fn attach_tunnel(
        self: Arc<Self>,
        principal: Arc<Principal>,
        incoming: Streaming<Chunk>,
    ) -> impl Stream<Item = Result<Chunk, Status>> {
        let ((writer, written), ended) = (pipe::channel_writer(), || self.closed.clone().cancelled_owned());
        let io = pipe::join(Box::pin(incoming.map_ok(|chunk| chunk.data).take_until(ended())), writer);
        let outgoing = written.map(|data| Ok(Chunk { data })).take_until(ended());
        tokio::spawn(async move {
            let handshake = Connection::handshake(io, &principal.dialling, MAX_TUNNELLED_STREAMS, Window::Wide);
            if let Ok(Ok(connection)) = timeout(principal.dialling.timeout * 2, handshake).await {
                self.tunnel.store(Some(Arc::new(Remote(connection))));
                principal.registry.wake(self.agent());
            }
        });
        outgoing
    }
}
