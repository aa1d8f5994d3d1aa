//! The gRPC services.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, codec::CompressionEncoding::Gzip, service::Routes};

use super::{
    Principal,
    auth::{Login, Peer, Purpose},
    session,
};
use crate::argocd::{
    VERSION,
    wire::{
        DESCRIPTORS, LARGEST_MESSAGE,
        authapi::{
            AuthRequest, AuthResponse, RefreshTokenRequest,
            authentication_server::{Authentication, AuthenticationServer},
        },
        eventstreamapi::{
            Event, PingRequest, PongReply, PushSummary,
            event_stream_server::{EventStream, EventStreamServer},
        },
        versionapi::{
            VersionRequest, VersionResponse,
            version_server::{Version, VersionServer},
        },
    },
};

/// For calls that anybody may make.
const LARGEST_OPEN_MESSAGE: usize = 64 << 10;
/// A refresh token is replaced only this close to its end.
const RENEWAL_SECONDS: i64 = 600;

#[derive(Clone)]
struct Services(Arc<Principal>);

pub fn routes(principal: &Arc<Principal>) -> anyhow::Result<Routes> {
    macro_rules! service {
        ($server:ident, $limit:expr) => {
            $server::new(Services(principal.clone())).accept_compressed(Gzip).max_decoding_message_size($limit)
        };
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(service!(AuthenticationServer, LARGEST_OPEN_MESSAGE))
        .add_service(service!(VersionServer, LARGEST_OPEN_MESSAGE))
        .add_service(service!(EventStreamServer, LARGEST_MESSAGE).send_compressed(Gzip))
        .add_service(tonic_health::server::health_reporter().1.max_decoding_message_size(LARGEST_OPEN_MESSAGE))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok(routes.prepare())
}

/// Something that the server put on the request.
fn attached<T: Clone + Send + Sync + 'static>(request: &Request<impl Sized>) -> Result<T, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call was not admitted"))
}

impl Services {
    fn tokens(&self, login: &Login, with_refresh: bool) -> Result<Response<AuthResponse>, Status> {
        let tokens = &self.0.auth.tokens;
        Ok(Response::new(AuthResponse {
            access_token: tokens.issue(login, Purpose::Access)?,
            refresh_token: if with_refresh { tokens.issue(login, Purpose::Refresh)? } else { String::new() },
            version: VERSION.to_owned(),
            principal_namespace: self.0.config.argocd_namespace.clone(),
        }))
    }
}

#[tonic::async_trait]
impl Authentication for Services {
    async fn authenticate(&self, request: Request<AuthRequest>) -> Result<Response<AuthResponse>, Status> {
        let peer: Arc<Peer> = attached(&request)?;
        let login = self.0.log_in(&peer, request.metadata(), request.get_ref()).await;
        if let Err(status) = &login {
            tracing::info!(source = %peer.address.ip(), problem = status.message(), "refused a login");
        }
        metrics::counter!("flagship_principal_logins_total", "outcome" => if login.is_ok() { "ok" } else { "refused" })
            .increment(1);
        self.tokens(&login?, true)
    }

    async fn refresh_token(&self, request: Request<RefreshTokenRequest>) -> Result<Response<AuthResponse>, Status> {
        let peer: Arc<Peer> = attached(&request)?;
        let (login, expires) = self.0.admit(&peer, &request.get_ref().refresh_token, Purpose::Refresh)?;
        self.tokens(&login, expires - jiff::Timestamp::now().as_second() <= RENEWAL_SECONDS)
    }
}

#[tonic::async_trait]
impl Version for Services {
    async fn version(&self, _: Request<VersionRequest>) -> Result<Response<VersionResponse>, Status> {
        Ok(Response::new(VersionResponse { version: VERSION.to_owned() }))
    }
}

#[tonic::async_trait]
impl EventStream for Services {
    type SubscribeStream = BoxStream<'static, Result<Event, Status>>;

    async fn subscribe(&self, request: Request<Streaming<Event>>) -> Result<Response<Self::SubscribeStream>, Status> {
        let (login, peer) = (attached(&request)?, attached(&request)?);
        Ok(Response::new(session::open(self.0.clone(), login, peer, request.into_inner()).await?.boxed()))
    }

    async fn push(&self, _: Request<Streaming<Event>>) -> Result<Response<PushSummary>, Status> {
        Err(Status::unimplemented("send events on Subscribe"))
    }

    async fn ping(&self, _: Request<PingRequest>) -> Result<Response<PongReply>, Status> {
        Ok(Response::new(PongReply {}))
    }
}
