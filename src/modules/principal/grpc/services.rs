//! The gRPC services. Each only unpacks a call for the part of the principal that answers it.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use tonic::{
    Request, Response, Status, Streaming, codec::CompressionEncoding::Gzip, metadata::MetadataValue, service::Routes,
};

use super::messages::{MAX_SMALL_MESSAGE_BYTES, RequestStream};
use crate::{
    link::{
        VERSION,
        proto::{
            DESCRIPTORS,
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
    },
    members::Registry,
    modules::principal::{
        Config,
        auth::{AgentLogin, Authenticator, Enroller, GrpcPeer, TokenKind},
        session::{Capabilities, Session, SessionRunner, Sessions},
    },
    net::dial::DialConfig,
};

/// A refresh token is replaced only this close to its end.
const RENEWAL_SECONDS: i64 = 600;

/// All services, by the paths of their calls.
pub fn routes(
    config: &Config,
    authenticator: &Arc<Authenticator>,
    enroller: Enroller,
    runner: SessionRunner,
    sessions: &Arc<Sessions>,
    dial: &Arc<DialConfig>,
    registry: &Registry,
) -> anyhow::Result<Routes> {
    macro_rules! service {
        ($server:ident, $service:expr) => {
            $server::new($service).accept_compressed(Gzip).max_decoding_message_size(MAX_SMALL_MESSAGE_BYTES)
        };
    }
    let login = LoginService { authenticator: authenticator.clone(), namespace: config.argocd_namespace.clone() };
    let events = EventService { runner: Arc::new(runner) };
    let enrolment = EnrolmentService { enroller, sessions: sessions.clone() };
    let tunnel = TunnelService { sessions: sessions.clone(), dial: dial.clone(), registry: registry.clone() };
    let live_view = LiveViewService { sessions: sessions.clone() };
    let (_, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(service!(AuthenticationServer, login))
        .add_service(service!(VersionServer, VersionService))
        .add_service(service!(EventStreamServer, events).send_compressed(Gzip))
        .add_service(service!(EnrolmentServer, enrolment))
        .add_service(service!(TunnelServer, tunnel))
        .add_service(service!(LogStreamServiceServer, live_view.clone()))
        .add_service(service!(TerminalStreamServiceServer, live_view))
        .add_service(health.max_decoding_message_size(MAX_SMALL_MESSAGE_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_SMALL_MESSAGE_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_SMALL_MESSAGE_BYTES));
    Ok(routes.prepare())
}

/// The call's [`GrpcPeer`], [`AgentLogin`] or [`RequestStream`], which the server has put on the request.
fn attached<T: Clone + Send + Sync + 'static>(request: &Request<impl Sized>) -> Result<T, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call was not admitted"))
}

/// The caller's own session, so that no agent can answer for another.
fn own_session(sessions: &Sessions, request: &Request<impl Sized>) -> Result<Arc<Session>, Status> {
    let login: AgentLogin = attached(request)?;
    let session = sessions.get(&login.agent.name);
    session.ok_or_else(|| Status::not_found("the agent has no Subscribe stream on this replica"))
}

struct LoginService {
    authenticator: Arc<Authenticator>,
    /// The namespace of the hub's Argo CD.
    namespace: String,
}

impl LoginService {
    fn reply(&self, login: &AgentLogin, with_refresh_token: bool) -> Result<Response<AuthResponse>, Status> {
        let issue = |kind| self.authenticator.issue_token(login, kind);
        Ok(Response::new(AuthResponse {
            access_token: issue(TokenKind::Access)?,
            refresh_token: if with_refresh_token { issue(TokenKind::Refresh)? } else { String::new() },
            version: VERSION.to_owned(),
            principal_namespace: self.namespace.clone(),
        }))
    }
}

#[tonic::async_trait]
impl Authentication for LoginService {
    async fn authenticate(&self, request: Request<AuthRequest>) -> Result<Response<AuthResponse>, Status> {
        let peer: Arc<GrpcPeer> = attached(&request)?;
        let login = self.authenticator.log_in(&peer, request.metadata(), request.get_ref()).await;
        if let Err(error) = &login {
            tracing::info!(source = %peer.address.ip(), problem = error.to_string(), "refused a login");
        }
        let outcome = if login.is_ok() { "ok" } else { "refused" };
        metrics::counter!("flagship_principal_logins_total", "outcome" => outcome).increment(1);
        self.reply(&login?, true)
    }

    async fn refresh_token(&self, request: Request<RefreshTokenRequest>) -> Result<Response<AuthResponse>, Status> {
        let peer: Arc<GrpcPeer> = attached(&request)?;
        let token = self.authenticator.admit(&peer, &request.get_ref().refresh_token, TokenKind::Refresh)?;
        let ends_soon = token.expires_at - jiff::Timestamp::now().as_second() <= RENEWAL_SECONDS;
        self.reply(&token.login, ends_soon)
    }
}

struct VersionService;

#[tonic::async_trait]
impl Version for VersionService {
    async fn version(&self, _: Request<VersionRequest>) -> Result<Response<VersionResponse>, Status> {
        Ok(Response::new(VersionResponse { version: VERSION.to_owned() }))
    }
}

struct EventService {
    runner: Arc<SessionRunner>,
}

#[tonic::async_trait]
impl EventStream for EventService {
    type SubscribeStream = BoxStream<'static, Result<Event, Status>>;

    async fn subscribe(&self, request: Request<Streaming<Event>>) -> Result<Response<Self::SubscribeStream>, Status> {
        let login = attached(&request)?;
        let peer = attached(&request)?;
        let events = attached::<RequestStream>(&request)?.events();
        let metadata = request.metadata();
        let asked = Capabilities {
            offers_tunnel: metadata.contains_key(OFFERS_TUNNEL),
            syncs: !metadata.contains_key(NO_SYNC),
        };
        let (granted, outgoing) = self.runner.clone().open(login, peer, asked, events).await?;
        let mut response = Response::new(outgoing.boxed());
        if !granted.syncs {
            response.metadata_mut().insert(NO_SYNC, MetadataValue::from_static("true"));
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

struct EnrolmentService {
    enroller: Enroller,
    sessions: Arc<Sessions>,
}

#[tonic::async_trait]
impl Enrolment for EnrolmentService {
    type FollowStream = BoxStream<'static, Result<Authorities, Status>>;

    async fn certify(&self, request: Request<CertifyRequest>) -> Result<Response<CertifyReply>, Status> {
        let peer: Arc<GrpcPeer> = attached(&request)?;
        Ok(Response::new(CertifyReply { certificate: self.enroller.certify(&peer, request.get_ref()).await? }))
    }

    async fn follow(&self, _: Request<FollowRequest>) -> Result<Response<Self::FollowStream>, Status> {
        let draining = self.sessions.drain_token().cancelled_owned();
        Ok(Response::new(self.enroller.authorities().take_until(draining).map(Ok).boxed()))
    }
}

struct TunnelService {
    sessions: Arc<Sessions>,
    dial: Arc<DialConfig>,
    registry: Registry,
}

#[tonic::async_trait]
impl Tunnel for TunnelService {
    type OpenStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn open(&self, request: Request<Streaming<Chunk>>) -> Result<Response<Self::OpenStream>, Status> {
        let session = own_session(&self.sessions, &request)?;
        let registry = self.registry.clone();
        let agent = session.agent().to_owned();
        let probe_member = move || registry.wake(&agent);
        let outgoing = session.tunnel().clone().attach(
            attached::<RequestStream>(&request)?.chunks(),
            self.dial.clone(),
            probe_member,
        );
        Ok(Response::new(outgoing.boxed()))
    }
}

#[derive(Clone)]
struct LiveViewService {
    sessions: Arc<Sessions>,
}

#[tonic::async_trait]
impl LogStreamService for LiveViewService {
    async fn stream_logs(
        &self,
        request: Request<Streaming<LogStreamData>>,
    ) -> Result<Response<LogStreamResponse>, Status> {
        let session = own_session(&self.sessions, &request)?;
        let chunks = attached::<RequestStream>(&request)?.chunks();
        session.live_view().receive_logs(chunks).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl TerminalStreamService for LiveViewService {
    type StreamTerminalStream = BoxStream<'static, Result<TerminalStreamData, Status>>;

    async fn stream_terminal(
        &self,
        request: Request<Streaming<TerminalStreamData>>,
    ) -> Result<Response<Self::StreamTerminalStream>, Status> {
        let session = own_session(&self.sessions, &request)?;
        Ok(Response::new(session.live_view().receive_terminal(attached::<RequestStream>(&request)?.chunks()).boxed()))
    }
}
