//! Keeping calls that have no token away from the services that need one, and charging each call to somebody.

use std::sync::Arc;

use http::{Request, Response, header};
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::messages::{MAX_SMALL_MESSAGE_BYTES, RequestStream, charge_window};
use crate::{
    modules::principal::auth::{Authenticator, GrpcPeer, TokenKind},
    net::{
        body::Guarded,
        listener::ConnectionPermit,
        memory::{Account, Class, Exhausted},
    },
};

/// The memory of an open call, apart from its messages.
const CALL_BYTES: usize = 4 << 10;
/// The calls whose messages may be large, and are read as a [`RequestStream`].
const STREAMING_CALLS: [&str; 4] = ["/Subscribe", "/Open", "/StreamLogs", "/StreamTerminal"];
/// The starts of the paths that need no token.
const OPEN_TO_ALL: [&str; 4] =
    ["/authapi.Authentication/", "/flagship.v1.Enrolment/Certify", "/versionapi.Version/", "/grpc.health.v1.Health/"];

/// Authenticates the calls of one connection, and hands them to their services.
#[derive(Clone)]
pub struct Dispatcher {
    authenticator: Arc<Authenticator>,
    routes: Routes,
    peer: Arc<GrpcPeer>,
    permit: Arc<ConnectionPermit>,
    /// The flow-control window of each call.
    window_bytes: usize,
}

impl Dispatcher {
    pub fn new(
        authenticator: &Arc<Authenticator>,
        routes: &Routes,
        peer: GrpcPeer,
        permit: &Arc<ConnectionPermit>,
        window_bytes: usize,
    ) -> Self {
        Self {
            authenticator: authenticator.clone(),
            routes: routes.clone(),
            peer: Arc::new(peer),
            permit: permit.clone(),
            window_bytes,
        }
    }

    pub fn permit(&self) -> &Arc<ConnectionPermit> {
        &self.permit
    }

    pub async fn call(self, request: Request<Body>) -> Response<Body> {
        self.dispatch(request).await.unwrap_or_else(Status::into_http)
    }

    async fn dispatch(self, mut request: Request<Body>) -> Result<Response<Body>, Status> {
        let account = self.admit(&mut request).await?;
        request.extensions_mut().insert(self.peer);
        let place = self.permit.for_call();
        let mut memory = None;
        if let Some(account) = account {
            memory = Some(account.try_reserve(Class::Admission, CALL_BYTES)?);
            request = charge_body(request, &account, self.window_bytes)?;
        }
        let Ok(response) = self.routes.oneshot(request).await;
        Ok(response.map(|body| Body::new(Guarded::new(body, (place, memory)))))
    }

    /// Checks the call's token if it needs one, and says who pays for the call. Nobody does before the connection is
    /// authorized, since only so much is read from it until then.
    async fn admit(&self, request: &mut Request<Body>) -> Result<Option<Account>, Status> {
        if OPEN_TO_ALL.iter().any(|service| request.uri().path().starts_with(service)) {
            return Ok(self.permit.owner().map(|owner| self.permit.open_account(owner)));
        }
        let authorization = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = authorization.unwrap_or_default().trim_start_matches("Bearer ");
        let login = self.authenticator.admit(&self.peer, token, TokenKind::Access)?.login;
        let owner = format!("agent:{}", login.agent.name);
        request.extensions_mut().insert(login);
        self.permit.authorize(&owner).await?;
        Ok(Some(self.permit.open_account(&owner)))
    }
}

/// Makes `account` pay for whatever is buffered of the request's body.
fn charge_body(request: Request<Body>, account: &Account, window_bytes: usize) -> Result<Request<Body>, Exhausted> {
    let (mut head, body) = request.into_parts();
    let chunks = charge_window(body, account.clone(), window_bytes)?;
    if STREAMING_CALLS.iter().any(|method| head.uri.path().ends_with(method)) {
        head.extensions.insert(RequestStream::new(chunks, account));
        return Ok(Request::from_parts(head, Body::empty()));
    }
    // tonic holds one message as it arrives, and once more decompressed.
    let buffers = account.try_reserve(Class::Backlog, 2 * MAX_SMALL_MESSAGE_BYTES)?;
    Ok(Request::from_parts(head, Body::new(Guarded::new(axum::body::Body::from_stream(chunks), buffers))))
}

impl From<Exhausted> for Status {
    fn from(error: Exhausted) -> Self {
        // After most other codes, stock agents never reconnect.
        Self::unavailable(error.to_string())
    }
}
