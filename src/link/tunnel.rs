//! Serving a [`Transport`] to another process: from an agent to the principal, and from one replica to another.
//!
//! The wire is plain HTTP/2, which gives each request its own flow control and cancellation. What HTTP/2 cannot say
//! goes in headers that start with `flagship-`: an upgrade is a request whose two bodies are the two directions, and a
//! [`TransportError`] is a 502 that names its reason. [`Remote`] is the client, and [`serve`] the server.

pub mod pipe;
mod server;

use bytes::Bytes;
use futures::{TryStreamExt, future::BoxFuture};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
pub use server::serve;

use crate::{
    net::{
        error::{Reason, TransportError},
        kube_http::{Body, Request, Response, headers, read_body},
        transport::{Transport, Upgrade},
    },
    util::text::truncate,
};

/// Metadata of a Subscribe call by which our agent says that it will open a tunnel.
pub const OFFERS_TUNNEL: &str = "flagship-tunnel";
/// Metadata by which either end of a Subscribe call says that this stream carries no Argo CD objects.
pub const NO_SYNC: &str = "flagship-no-sync";

/// The header that says which of a replica's transports a request is for.
pub const ROUTE: HeaderName = HeaderName::from_static("flagship-route");
const UPGRADE: HeaderName = HeaderName::from_static("flagship-upgrade");
const FAILURE: HeaderName = HeaderName::from_static("flagship-failure");
const ASKS_FOR_CA: HeaderName = HeaderName::from_static("flagship-ca");

/// The largest body that is read whole, which is an error's message or a CA bundle.
const MAX_TEXT_BYTES: usize = 1 << 20;
const MAX_ERROR_BYTES: usize = 1024;

/// The reasons that a client takes from the server. Any other reads as `Unreachable`, and keeps its message.
const REASONS: [Reason; 7] = [
    Reason::Unreachable,
    Reason::AgentDisconnected,
    Reason::NoTunnel,
    Reason::InvalidCredential,
    Reason::UntrustedCertificate,
    Reason::Unhealthy,
    Reason::Overloaded,
];

/// Removes the tunnel's own headers, which neither callers nor what runs on a member may set.
fn remove_tunnel_headers(headers: &mut HeaderMap) {
    for name in [ROUTE, UPGRADE, FAILURE, ASKS_FOR_CA] {
        headers.remove(name);
    }
}

/// A connection that carries plain HTTP/2 requests to a tunnel's server.
pub trait Wire: Send + Sync {
    fn send(&self, request: Request) -> impl Future<Output = Result<Response, TransportError>> + Send;
}

/// The transport at the other end of a tunnel.
pub struct Remote<W>(pub W);

impl<W: Wire> Remote<W> {
    /// Sends a request whose only tunnel header is `header`.
    async fn exchange(
        &self,
        mut request: Request,
        header: Option<(HeaderName, HeaderValue)>,
    ) -> Result<Response, TransportError> {
        remove_tunnel_headers(request.headers_mut());
        request.headers_mut().extend(header);
        let response = self.0.send(request).await?;
        let Some(named) = response.headers().get(FAILURE) else { return Ok(response) };
        let reason = REASONS.into_iter().find(|reason| named == reason.as_str()).unwrap_or(Reason::Unreachable);
        Err(TransportError::new(reason, truncate(&read_text(response).await?, MAX_ERROR_BYTES)))
    }
}

async fn read_text(response: Response) -> Result<String, TransportError> {
    match read_body(response.into_body(), MAX_TEXT_BYTES).await {
        Ok(body) => Ok(String::from_utf8_lossy(&body).into_owned()),
        Err(error) => Err(TransportError::new(Reason::Unreachable, error.to_string())),
    }
}

impl<W: Wire> Transport for Remote<W> {
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
        Box::pin(self.exchange(request, None))
    }

    fn upgrade(&self, mut request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
        Box::pin(async move {
            let protocol = headers::upgrade_protocol(request.headers());
            let header = protocol.map(|protocol| (UPGRADE, HeaderValue::from_static(protocol)));
            headers::remove_hop_by_hop(request.headers_mut());
            let (writer, written) = pipe::channel_writer();
            let (mut head, body) = self.exchange(request.map(|_| pipe::body(written)), header).await?.into_parts();
            let agreed = head.headers.remove(UPGRADE).filter(|_| head.status == StatusCode::OK);
            Ok(match agreed.and_then(|protocol| headers::known_protocol(protocol.as_bytes())) {
                Some(protocol) => {
                    headers::set_upgrade(&mut head.headers, protocol);
                    // Copied, since a reader keeps its last chunk until the next comes, and that may hold the whole window.
                    let incoming = body.into_data_stream().map_ok(|chunk| Bytes::copy_from_slice(&chunk));
                    Upgrade::Switched(head.headers, pipe::join(incoming, writer))
                }
                None => Upgrade::Refused(Response::from_parts(head, body)),
            })
        })
    }

    fn ca(&self) -> BoxFuture<'_, Result<String, TransportError>> {
        let header = (ASKS_FOR_CA, HeaderValue::from_static("true"));
        Box::pin(async { read_text(self.exchange(Request::new(Body::empty()), Some(header)).await?).await })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A server that fails every request, and names this reason.
    struct Failing(&'static str);

    impl Wire for Failing {
        async fn send(&self, _: Request) -> Result<Response, TransportError> {
            let mut response = server::error_response(TransportError::new(Reason::Unreachable, "the cause"));
            response.headers_mut().insert(FAILURE, HeaderValue::from_static(self.0));
            Ok(response)
        }
    }

    #[tokio::test]
    async fn reasons_keep_their_names_on_the_wire_and_an_unknown_one_keeps_its_message() {
        let names = [
            "Unreachable",
            "AgentDisconnected",
            "NoTunnel",
            "InvalidCredential",
            "UntrustedCertificate",
            "Unhealthy",
            "Overloaded",
        ];
        for (name, reason) in names.into_iter().zip(REASONS) {
            let error = TransportError::new(reason, "the cause");
            assert_eq!(server::error_response(error.clone()).headers()[FAILURE], name);
            assert_eq!(Remote(Failing(name)).ca().await, Err(error));
        }
        // The other end's lack of memory must never pass for ours, which would fail a whole merged request.
        for name in ["FromALaterRelease", "Exhausted"] {
            assert_eq!(Remote(Failing(name)).ca().await, Err(TransportError::new(Reason::Unreachable, "the cause")));
        }
    }
}
