//! A gRPC channel to the principal, and logging in on it.

use std::{sync::Arc, time::Duration};

use futures::Stream;
use http::Uri;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::{sync::Mutex, time::Instant};
use tonic::{
    Request, Status, Streaming,
    body::Body,
    codec::CompressionEncoding::Gzip,
    metadata::{AsciiMetadataValue, MetadataValue},
};
use tower::{service_fn, util::BoxCloneSyncService};

use super::{Config, credentials::Credentials, websocket};
use crate::{
    link::{
        proto::{
            CONNECTION_WINDOW, MAX_FRAME_BYTES, MAX_MESSAGE_BYTES, STREAM_WINDOW,
            authapi::{AuthRequest, AuthResponse, authentication_client::AuthenticationClient},
            eventstreamapi::{Event, event_stream_client::EventStreamClient},
        },
        tunnel::{NO_SYNC, OFFERS_TUNNEL},
    },
    net::{dial::Protocol, error::TransportError},
    util::{error::describe, jwt},
};

/// How long an access token is used. It lasts five minutes.
const MAX_TOKEN_AGE: Duration = Duration::from_mins(4);

/// What carries gRPC calls to the principal: one HTTP/2 connection, or a WebSocket for each call.
pub type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

/// Why there is no [`Channel`].
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error(transparent)]
    Dial(TransportError),
    #[error("{}", describe(.0))]
    Handshake(#[source] hyper::Error),
}

/// Opens a channel. It sends no HTTP/2 pings, which upstream's principal punishes. The link's heartbeats do their job.
pub async fn open_channel(config: &Config, credentials: &Credentials) -> Result<Channel, ChannelError> {
    if config.principal.websocket {
        let credentials = Arc::new(credentials.clone());
        return Ok(Channel::new(service_fn(move |request| {
            let credentials = credentials.clone();
            async move { websocket::call(&credentials, request).await.map_err(|error| unavailable(&error)) }
        })));
    }
    let protocol = if config.tunnel.enabled { Protocol::WideHttp2 } else { Protocol::Http2 };
    let io = credentials.dial(protocol).await.map_err(ChannelError::Dial)?;
    let mut http = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    http.initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES);
    let (sender, connection) = http.handshake(TokioIo::new(io)).await.map_err(ChannelError::Handshake)?;
    tokio::spawn(connection);
    Ok(Channel::new(service_fn(move |request| {
        let sent = sender.clone().send_request(request);
        async { sent.await.map(|response| response.map(Body::new)).map_err(|error| unavailable(&error)) }
    })))
}

fn unavailable(error: &(dyn std::error::Error + 'static)) -> Status {
    Status::unavailable(describe(error))
}

/// Makes calls as the agent, on one link.
pub struct PrincipalClient {
    channel: Channel,
    url: Uri,
    auth_request: AuthRequest,
    last_auth: Mutex<Option<CachedAuth>>,
}

/// The principal's answer to the last login.
struct CachedAuth {
    response: AuthResponse,
    received: Instant,
}

/// The principal's side of an event stream.
pub struct Subscription {
    pub incoming: Streaming<Event>,
    pub names: HubNames,
    /// Whether both ends are able and willing to sync Argo CD's objects.
    pub syncs: bool,
}

/// The names that the hub uses, which differ from this cluster's.
pub struct HubNames {
    /// The namespace of the hub's Argo CD.
    pub namespace: String,
    /// This agent's name.
    pub agent: String,
}

impl PrincipalClient {
    pub async fn connect(config: &Config, credentials: &Credentials) -> Result<Self, ChannelError> {
        Ok(Self {
            channel: open_channel(config, credentials).await?,
            url: credentials.url().clone(),
            auth_request: credentials.auth_request(config),
            last_auth: Mutex::default(),
        })
    }

    /// A client of one gRPC service on this link, given its `with_origin`.
    pub fn service<C>(&self, with_origin: impl FnOnce(Channel, Uri) -> C) -> C {
        with_origin(self.channel.clone(), self.url.clone())
    }

    /// A request with a current access token.
    pub async fn request<T>(&self, message: T) -> Result<Request<T>, Status> {
        let token = self.authenticate().await?.access_token.parse::<AsciiMetadataValue>();
        let token = token.map_err(|_| Status::unknown("the principal's token is not a JWT"))?;
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", token);
        Ok(request)
    }

    /// Logs in, unless the last token is still good.
    async fn authenticate(&self) -> Result<AuthResponse, Status> {
        let mut last_auth = self.last_auth.lock().await;
        if let Some(cached) = last_auth.as_ref().filter(|cached| cached.received.elapsed() < MAX_TOKEN_AGE) {
            return Ok(cached.response.clone());
        }
        let mut service = self.service(AuthenticationClient::with_origin);
        let response = service.authenticate(self.auth_request.clone()).await?.into_inner();
        *last_auth = Some(CachedAuth { response: response.clone(), received: Instant::now() });
        Ok(response)
    }

    /// Opens the event stream, on which `outgoing` is sent.
    pub async fn subscribe(
        &self,
        config: &Config,
        can_sync: bool,
        outgoing: impl Stream<Item = Event> + Send + 'static,
    ) -> Result<Subscription, Status> {
        let mut service = self.service(EventStreamClient::with_origin).max_decoding_message_size(MAX_MESSAGE_BYTES);
        if config.principal.gzip {
            service = service.send_compressed(Gzip).accept_compressed(Gzip);
        }
        let auth = self.authenticate().await?;
        let mut request = self.request(outgoing).await?;
        if config.tunnel.enabled {
            request.metadata_mut().insert(OFFERS_TUNNEL, MetadataValue::from_static("true"));
        }
        if !can_sync {
            request.metadata_mut().insert(NO_SYNC, MetadataValue::from_static("true"));
        }
        let reply = service.subscribe(request).await?;
        let agent = agent_name(&auth.access_token).unwrap_or_default();
        Ok(Subscription {
            syncs: can_sync && !reply.metadata().contains_key(NO_SYNC),
            incoming: reply.into_inner(),
            names: HubNames { namespace: auth.principal_namespace, agent },
        })
    }
}

/// The name in an access token, whose subject is itself JSON.
fn agent_name(token: &str) -> Option<String> {
    let subject: Value = serde_json::from_str(jwt::claims(token)["sub"].as_str()?).ok()?;
    Some(subject["clientID"].as_str()?.to_owned())
}
