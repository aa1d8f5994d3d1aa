//! Lending a [`Transport`] to another process: from an agent to the principal, and from one replica to another.
//!
//! The wire is plain HTTP/2, which gives each request its own flow control and cancellation. What HTTP/2 cannot say goes
//! in headers that start with `flagship-`: an upgrade is a request whose two bodies are the two directions, and a
//! [`TransportError`] is a 502 that names its reason. [`Remote`] is the borrower's end, and [`serve`] the lender's.

pub mod pipe;
mod server;

use futures::future::BoxFuture;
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

/// Which of a replica's transports a request is for.
pub const ROUTE: HeaderName = HeaderName::from_static("flagship-route");
const UPGRADE: HeaderName = HeaderName::from_static("flagship-upgrade");
const FAILURE: HeaderName = HeaderName::from_static("flagship-failure");
const ASKS_FOR_CA: HeaderName = HeaderName::from_static("flagship-ca");

/// The reasons that survive the trip. Any other reads as the first.
const REASONS: [Reason; 6] = [
    Reason::Unreachable,
    Reason::AgentDisconnected,
    Reason::NoTunnel,
    Reason::InvalidCredential,
    Reason::UntrustedCertificate,
    Reason::Unhealthy,
];

/// Neither callers nor what runs on a member may speak for the tunnel.
fn strip(all: &mut HeaderMap) {
    for name in [ROUTE, UPGRADE, FAILURE, ASKS_FOR_CA] {
        all.remove(name);
    }
}

/// Sends plain HTTP/2 requests to a lender.
pub trait Wire: Send + Sync {
    fn send(&self, request: Request) -> impl Future<Output = Result<Response, TransportError>> + Send;
}

pub struct Remote<W>(pub W);

impl<W: Wire> Remote<W> {
    async fn exchange(
        &self,
        mut request: Request,
        note: Option<(HeaderName, HeaderValue)>,
    ) -> Result<Response, TransportError> {
        strip(request.headers_mut());
        request.headers_mut().extend(note);
        let response = self.0.send(request).await?;
        let Some(named) = response.headers().get(FAILURE) else { return Ok(response) };
        let reason = REASONS.into_iter().find(|reason| named == reason.as_str()).unwrap_or(REASONS[0]);
        Err(TransportError::new(reason, truncate(&text(response).await?, 1024)))
    }
}

async fn text(response: Response) -> Result<String, TransportError> {
    let body = read_body(response.into_body(), 1 << 20).await;
    Ok(String::from_utf8_lossy(&body.map_err(|error| TransportError::new(Reason::Unreachable, error.to_string()))?)
        .into_owned())
}

impl<W: Wire> Transport for Remote<W> {
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
        Box::pin(self.exchange(request, None))
    }

    fn upgrade(&self, mut request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
        Box::pin(async move {
            let note = headers::upgrade_protocol(request.headers()).map(|it| (UPGRADE, HeaderValue::from_static(it)));
            headers::remove_hop_by_hop(request.headers_mut());
            let (writer, written) = pipe::channel_writer();
            let (mut head, body) = self.exchange(request.map(|_| pipe::body(written)), note).await?.into_parts();
            let agreed = head.headers.remove(UPGRADE).filter(|_| head.status == StatusCode::OK);
            Ok(match agreed.and_then(|protocol| headers::known_protocol(protocol.as_bytes())) {
                Some(protocol) => {
                    headers::set_upgrade(&mut head.headers, protocol);
                    Upgrade::Switched(head.headers, pipe::join(body.into_data_stream(), writer))
                }
                None => Upgrade::Refused(Response::from_parts(head, body)),
            })
        })
    }

    fn ca(&self) -> BoxFuture<'_, Result<String, TransportError>> {
        let note = (ASKS_FOR_CA, HeaderValue::from_static("true"));
        Box::pin(async { text(self.exchange(Request::new(Body::empty()), Some(note)).await?).await })
    }
}
