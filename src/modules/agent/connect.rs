//! Dialling the principal and logging in. Files are read for each attempt, so a rotated credential needs no restart.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use futures::Stream;
use http::Uri;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::sign::CertifiedKey;
use serde_json::Value;
use tokio::{sync::Mutex, time::Instant};
use tonic::{
    Request, Status, Streaming,
    body::Body,
    codec::CompressionEncoding::Gzip,
    metadata::{AsciiMetadataValue, MetadataValue},
};
use tower::{service_fn, util::BoxCloneSyncService};

use super::{Config, websocket};
use crate::{
    link::{
        proto::{
            CONNECTION_WINDOW, MAX_FRAME_BYTES, MAX_MESSAGE_BYTES, STREAM_WINDOW,
            authapi::{AuthRequest, AuthResponse, authentication_client::AuthenticationClient},
            eventstreamapi::{Event, event_stream_client::EventStreamClient},
        },
        tunnel::{NO_SYNC, OFFERS_TUNNEL},
    },
    net::{connect, dial::Protocol, error::TransportError, rest_client, tls, tls::Trust, transport::Io},
    util::{config::Invalid, error::describe},
};

/// Access tokens last five minutes.
const TOKEN_REUSE: Duration = Duration::from_mins(4);

type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

#[derive(Clone)]
pub struct Credentials {
    pub url: Uri,
    pub trust: Trust,
    pub certificate: Option<Arc<CertifiedKey>>,
    userpass: Option<(String, String)>,
}

impl Credentials {
    pub fn read(Config { principal, auth, .. }: &Config) -> Result<Self, Invalid> {
        let invalid = |key: &str, problem: String| Invalid { key: key.to_owned(), problem };
        let read = |key: &str, path: Option<&Path>| {
            path.map(|path| {
                std::fs::read(path).map_err(|error| invalid(key, format!("cannot read {}: {error}", path.display())))
            })
            .transpose()
        };
        rest_client::check_url(&principal.url, true).map_err(crate::util::config::invalid("principal.url"))?;
        let url = principal.url.parse().unwrap_or_default();

        let trust = match &principal.ca_fingerprint {
            Some(text) if principal.ca_file.is_none() => {
                Trust::pinned(text).map_err(crate::util::config::invalid("principal.ca_fingerprint"))?
            }
            _ => Trust::from_file(principal.ca_file.as_deref())
                .map_err(crate::util::config::invalid("principal.ca_file"))?,
        };
        let pair =
            read("auth.cert_file", auth.cert_file.as_deref())?.zip(read("auth.key_file", auth.key_file.as_deref())?);
        let certificate = pair.map(|(chain, key)| tls::key_pair(&chain, &key)).transpose();
        let certificate = certificate.map_err(|error| invalid("auth.cert_file", error.to_string()))?;
        let userpass = read("auth.userpass_file", auth.userpass_file.as_deref())?.map(|bytes| {
            let text = String::from_utf8_lossy(&bytes);
            let line = text.trim().lines().next().and_then(|line| line.split_once(':'));
            line.map(|(name, password)| (name.to_owned(), password.to_owned()))
                .ok_or_else(|| invalid("auth.userpass_file", "its first line must be NAME:PASSWORD".into()))
        });
        Ok(Self { url, trust, certificate, userpass: userpass.transpose()? })
    }

    pub async fn dial(&self, protocol: Protocol) -> Result<Box<dyn Io>, TransportError> {
        connect::connect(&self.url, &self.trust, self.certificate.clone(), protocol).await
    }

    /// It sends no HTTP/2 pings, which upstream's principal punishes. The link's heartbeats do their job.
    pub async fn channel(&self, config: &Config) -> Result<Channel, String> {
        if config.principal.websocket {
            let credentials = Arc::new(self.clone());
            return Ok(Channel::new(service_fn(move |request| websocket::call(credentials.clone(), request))));
        }
        let io = self.dial(Protocol::Http2).await.map_err(|failure| failure.message)?;
        let mut http = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
        http.initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES);
        let (sender, connection) = http.handshake(TokioIo::new(io)).await.map_err(|error| describe(&error))?;
        tokio::spawn(connection);
        Ok(Channel::new(service_fn(move |request| {
            let sent = sender.clone().send_request(request);
            async { sent.await.map(|response| response.map(Body::new)).map_err(|error| unreachable(&error)) }
        })))
    }

    fn login(&self, config: &Config) -> AuthRequest {
        let (method, credentials) = match (self.userpass.clone(), &self.certificate) {
            (Some((name, password)), _) => {
                ("userpass", [("clientid".to_owned(), name), ("clientsecret".to_owned(), password)].into())
            }
            (None, Some(_)) => ("mtls", HashMap::new()),
            (None, None) => ("header", HashMap::new()),
        };
        AuthRequest {
            method: method.to_owned(),
            credentials,
            mode: config.argocd.mode.as_str().to_owned(),
            version: config.principal.agent_version.clone(),
            agent_namespace: config.argocd.namespace.clone(),
        }
    }
}

pub fn unreachable(error: &(dyn std::error::Error + 'static)) -> Status {
    Status::unavailable(describe(error))
}

/// Makes calls as the agent, on one link.
pub struct Caller {
    pub channel: Channel,
    pub url: Uri,
    login: AuthRequest,
    granted: Mutex<Option<(Instant, AuthResponse)>>,
}

pub struct Subscription {
    pub incoming: Streaming<Event>,
    /// Where the hub's Argo CD lives.
    pub hub_namespace: String,
    /// What the principal takes this agent's name to be.
    pub name: String,
    /// Both ends are able and willing to sync Argo CD's objects.
    pub syncs: bool,
}

impl Caller {
    pub async fn connect(config: &Config, credentials: &Credentials) -> Result<Self, String> {
        let (channel, url) = (credentials.channel(config).await?, credentials.url.clone());
        Ok(Self { channel, url, login: credentials.login(config), granted: Mutex::default() })
    }

    async fn grant(&self) -> Result<AuthResponse, Status> {
        let mut granted = self.granted.lock().await;
        if let Some((_, reply)) = granted.as_ref().filter(|(at, _)| at.elapsed() < TOKEN_REUSE) {
            return Ok(reply.clone());
        }
        let mut hub = AuthenticationClient::with_origin(self.channel.clone(), self.url.clone());
        let reply = hub.authenticate(self.login.clone()).await?.into_inner();
        Ok(granted.insert((Instant::now(), reply)).1.clone())
    }

    /// A request with a current access token.
    pub async fn signed<T>(&self, message: T) -> Result<Request<T>, Status> {
        let token = self.grant().await?.access_token.parse::<AsciiMetadataValue>();
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("authorization", token.map_err(|_| Status::unknown("the principal's token is not a JWT"))?);
        Ok(request)
    }

    pub async fn subscribe(
        &self,
        config: &Config,
        can_sync: bool,
        outgoing: impl Stream<Item = Event> + Send + 'static,
    ) -> Result<Subscription, Status> {
        let mut events = EventStreamClient::with_origin(self.channel.clone(), self.url.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        if config.principal.gzip {
            events = events.send_compressed(Gzip).accept_compressed(Gzip);
        }
        let (granted, mut request) = (self.grant().await?, self.signed(outgoing).await?);
        for (key, _) in [(OFFERS_TUNNEL, config.tunnel.enabled), (NO_SYNC, !can_sync)].into_iter().filter(|it| it.1) {
            request.metadata_mut().insert(key, MetadataValue::from_static("true"));
        }
        let reply = events.subscribe(request).await?;
        Ok(Subscription {
            syncs: can_sync && !reply.metadata().contains_key(NO_SYNC),
            incoming: reply.into_inner(),
            name: name_in(&granted.access_token).unwrap_or_default(),
            hub_namespace: granted.principal_namespace,
        })
    }
}

fn name_in(token: &str) -> Option<String> {
    let claims = crate::util::jwt::claims(token);
    Some(serde_json::from_str::<Value>(claims["sub"].as_str()?).ok()?["clientID"].as_str()?.to_owned())
}
