//! Keeping calls that have no token away from the services that need one.

use std::sync::Arc;

use http::{Request, Response, header};
use http_body_util::BodyExt;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use crate::{
    modules::principal::auth::{Authenticator, GrpcPeer, TokenKind},
    net::listener::PreAuthPermit,
};

/// The starts of the paths that need no token.
const OPEN_TO_ALL: [&str; 4] =
    ["/authapi.Authentication/", "/flagship.v1.Enrolment/Certify", "/versionapi.Version/", "/grpc.health.v1.Health/"];

/// Authenticates the calls of one connection, and hands them to their services.
#[derive(Clone)]
pub struct Dispatcher {
    authenticator: Arc<Authenticator>,
    routes: Routes,
    peer: Arc<GrpcPeer>,
    pre_auth: Arc<PreAuthPermit>,
}

impl Dispatcher {
    pub fn new(authenticator: &Arc<Authenticator>, routes: &Routes, peer: GrpcPeer, pre_auth: PreAuthPermit) -> Self {
        Self {
            authenticator: authenticator.clone(),
            routes: routes.clone(),
            peer: Arc::new(peer),
            pre_auth: Arc::new(pre_auth),
        }
    }

    /// The token that is cancelled when the connection must make room for a newer one.
    pub fn evicted(&self) -> CancellationToken {
        self.pre_auth.evicted.clone()
    }

    pub async fn call(self, mut request: Request<Body>) -> Response<Body> {
        if !OPEN_TO_ALL.iter().any(|service| request.uri().path().starts_with(service)) {
            let authorization = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
            let token = authorization.unwrap_or_default().trim_start_matches("Bearer ");
            match self.authenticator.admit(&self.peer, token, TokenKind::Access) {
                Ok(token) => request.extensions_mut().insert(token.login),
                Err(error) => return Status::from(error).into_http(),
            };
            self.pre_auth.release();
        }
        request.extensions_mut().insert(self.peer);
        let permit = self.pre_auth.for_call();
        let Ok(response) = self.routes.oneshot(request).await;
        let Some(permit) = permit else { return response };
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _held_until_the_reply_is_sent = &permit;
                frame
            }))
        })
    }
}
