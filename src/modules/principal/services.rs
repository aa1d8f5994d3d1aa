//! The gRPC services.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, codec::CompressionEncoding::Gzip, service::Routes};

use super::{
    Principal,
    auth::{Login, Peer, Purpose},
    session,
    session::{Session, Terms},
};
use crate::link::{
    VERSION,
    proto::{
        DESCRIPTORS, MAX_MESSAGE_BYTES,
        authapi::{
            AuthRequest, AuthResponse, RefreshTokenRequest,
            authentication_server::{Authentication, AuthenticationServer},
        },
        eventstreamapi::{
            Event, PingRequest, PongReply, PushSummary,
            event_stream_server::{EventStream, EventStreamServer},
        },
        flagship::{
            Authorities, CertifyReply, CertifyRequest, Chunk, FollowRequest,
            enrolment_server::{Enrolment, EnrolmentServer},
            tunnel_server::{Tunnel, TunnelServer},
        },
        logstreamapi::{
            LogStreamData, LogStreamResponse,
            log_stream_service_server::{LogStreamService, LogStreamServiceServer},
        },
        terminalstreamapi::{
            TerminalStreamData,
            terminal_stream_service_server::{TerminalStreamService, TerminalStreamServiceServer},
        },
        versionapi::{
            VersionRequest, VersionResponse,
            version_server::{Version, VersionServer},
        },
    },
    tunnel::{NO_SYNC, OFFERS_TUNNEL},
};

/// For calls that anybody may make.
const MAX_OPEN_MESSAGE_BYTES: usize = 64 << 10;
/// For a piece of a tunnel, a log or a terminal.
const MAX_CHUNK_BYTES: usize = 1 << 20;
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
    let routes = Routes::new(service!(AuthenticationServer, MAX_OPEN_MESSAGE_BYTES))
        .add_service(service!(VersionServer, MAX_OPEN_MESSAGE_BYTES))
        .add_service(service!(EventStreamServer, MAX_MESSAGE_BYTES).send_compressed(Gzip))
        .add_service(service!(EnrolmentServer, MAX_OPEN_MESSAGE_BYTES))
        .add_service(service!(TunnelServer, MAX_CHUNK_BYTES))
        .add_service(service!(LogStreamServiceServer, MAX_CHUNK_BYTES))
        .add_service(service!(TerminalStreamServiceServer, MAX_CHUNK_BYTES))
        .add_service(tonic_health::server::health_reporter().1.max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok(routes.prepare())
}

/// Something that the server put on the request.
fn attached<T: Clone + Send + Sync + 'static>(request: &Request<impl Sized>) -> Result<T, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call was not admitted"))
}

impl Services {
    /// The caller's own session, so that no agent can answer for another.
    fn session(&self, request: &Request<impl Sized>) -> Result<Arc<Session>, Status> {
        let login: Login = attached(request)?;
        let session = self.0.sessions.get(&login.agent.name);
        session.ok_or_else(|| Status::not_found("the agent has no Subscribe stream on this replica"))
    }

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
        let says = |key| request.metadata().contains_key(key);
        let asked = Terms { offers_tunnel: says(OFFERS_TUNNEL), syncs: !says(NO_SYNC) };
        let (agreed, outgoing) = session::open(self.0.clone(), login, peer, asked, request.into_inner()).await?;
        let mut response = Response::new(outgoing.boxed());
        if !agreed.syncs {
            response.metadata_mut().insert(NO_SYNC, tonic::metadata::MetadataValue::from_static("true"));
        }
        Ok(response)
    }

    async fn push(&self, _: Request<Streaming<Event>>) -> Result<Response<PushSummary>, Status> {
        Err(Status::unimplemented("send events on Subscribe"))
    }

    async fn ping(&self, _: Request<PingRequest>) -> Result<Response<PongReply>, Status> {
        Ok(Response::new(PongReply {}))
    }
}

#[tonic::async_trait]
impl Enrolment for Services {
    type FollowStream = BoxStream<'static, Result<Authorities, Status>>;

    async fn certify(&self, request: Request<CertifyRequest>) -> Result<Response<CertifyReply>, Status> {
        let peer: Arc<Peer> = attached(&request)?;
        Ok(Response::new(CertifyReply { certificate: self.0.certify(&peer, request.get_ref()).await? }))
    }

    async fn follow(&self, _: Request<FollowRequest>) -> Result<Response<Self::FollowStream>, Status> {
        Ok(Response::new(self.0.authorities().take_until(self.0.sessions.drained()).map(Ok).boxed()))
    }
}

#[tonic::async_trait]
impl Tunnel for Services {
    type OpenStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn open(&self, request: Request<Streaming<Chunk>>) -> Result<Response<Self::OpenStream>, Status> {
        Ok(Response::new(self.session(&request)?.attach_tunnel(self.0.clone(), request.into_inner()).boxed()))
    }
}

#[tonic::async_trait]
impl LogStreamService for Services {
    async fn stream_logs(
        &self,
        request: Request<Streaming<LogStreamData>>,
    ) -> Result<Response<LogStreamResponse>, Status> {
        self.session(&request)?.live_view().receive_logs(request.into_inner()).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl TerminalStreamService for Services {
    type StreamTerminalStream = BoxStream<'static, Result<TerminalStreamData, Status>>;

    async fn stream_terminal(
        &self,
        request: Request<Streaming<TerminalStreamData>>,
    ) -> Result<Response<Self::StreamTerminalStream>, Status> {
        Ok(Response::new(self.session(&request)?.live_view().receive_terminal(request.into_inner()).boxed()))
    }
}
