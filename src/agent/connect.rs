//! Dialling the principal and logging in. Files are read for each attempt, so a rotated credential needs no restart.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use futures::Stream;
use http::Uri;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{pki_types::ServerName, sign::CertifiedKey};
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;
use tonic::{Request, Status, Streaming, body::Body, codec::CompressionEncoding::Gzip};
use tower::{service_fn, util::BoxCloneSyncService};

use super::{Config, websocket};
use crate::{
    argocd::wire::{
        LARGEST_MESSAGE,
        authapi::{AuthRequest, authentication_client::AuthenticationClient},
        eventstreamapi::{Event, event_stream_client::EventStreamClient},
    },
    errors::{BoxError, describe, truncate},
    setting::{Invalid, tidy},
    tls::{self, Trust},
};

const LONGEST_ATTEMPT: Duration = Duration::from_secs(20);

type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

pub struct Subscription {
    pub incoming: Streaming<Event>,
    /// Where the hub's Argo CD lives.
    pub hub_namespace: String,
    /// What the principal takes this agent's name to be.
    pub name: String,
}

pub struct Credentials {
    pub url: Uri,
    trust: Trust,
    certificate: Option<Arc<CertifiedKey>>,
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
        let is_usable = |url: &Uri| {
            matches!(url.scheme_str(), Some("https" | "http"))
                && url.path() == "/"
                && url.authority().is_some_and(|it| !it.as_str().contains('@'))
        };
        let url = principal.url.parse().ok().filter(is_usable);
        let url = url
            .ok_or_else(|| invalid("principal.url", "must be https://HOST[:PORT], or http:// behind a mesh".into()))?;

        let trust =
            Trust::from_file(principal.ca_file.as_deref()).map_err(|problem| invalid("principal.ca_file", problem))?;
        let pair =
            read("auth.cert_file", auth.cert_file.as_deref())?.zip(read("auth.key_file", auth.key_file.as_deref())?);
        let certificate = pair.map(|(chain, key)| tls::key_pair(&chain, &key)).transpose();
        let certificate = certificate.map_err(|error| invalid("auth.cert_file", error.to_string()))?;
        let userpass = read("auth.userpass_file", auth.userpass_file.as_deref())?.map(|bytes| {
            let text = String::from_utf8_lossy(&bytes);
            let line = tidy(&text).lines().next().and_then(|line| line.split_once(':'));
            line.map(|(name, password)| (name.to_owned(), password.to_owned()))
                .ok_or_else(|| invalid("auth.userpass_file", "its first line must be NAME:PASSWORD".into()))
        });
        Ok(Self { url, trust, certificate, userpass: userpass.transpose()? })
    }

    /// `protocol` is what to offer in the TLS handshake.
    pub async fn dial(&self, protocol: &[u8]) -> Result<Either<TcpStream, TlsStream<TcpStream>>, BoxError> {
        let (host, is_tls) =
            (self.url.host().unwrap_or_default().trim_matches(['[', ']']), self.url.scheme_str() == Some("https"));
        let socket = TcpStream::connect((host, self.url.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))).await?;
        crate::listener::tune(&socket);
        if !is_tls {
            return Ok(Either::Left(socket));
        }
        let connector = TlsConnector::from(tls::client_config(&self.trust, self.certificate.clone(), &[protocol])?);
        Ok(Either::Right(connector.connect(ServerName::try_from(host.to_owned())?, socket).await?))
    }

    /// It sends no HTTP/2 pings, which upstream's principal punishes. The link's heartbeats do their job.
    async fn http2(&self) -> Result<Channel, BoxError> {
        let (sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(self.dial(b"h2").await?)).await?;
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

pub async fn subscribe(
    config: &Config,
    outgoing: impl Stream<Item = Event> + Send + 'static,
) -> Result<Subscription, String> {
    let credentials =
        Arc::new(Credentials::read(config).map_err(|Invalid { key, problem }| format!("{key}: {problem}"))?);
    let attempt = async {
        let (url, login) = (credentials.url.clone(), credentials.login(config));
        let channel = match config.principal.websocket {
            true => Channel::new(service_fn(move |request| websocket::call(credentials.clone(), request))),
            false => credentials.http2().await.map_err(|error| unreachable(&*error))?,
        };
        let granted =
            AuthenticationClient::with_origin(channel.clone(), url.clone()).authenticate(login).await?.into_inner();

        let mut events = EventStreamClient::with_origin(channel, url).max_decoding_message_size(LARGEST_MESSAGE);
        if config.principal.gzip {
            events = events.send_compressed(Gzip).accept_compressed(Gzip);
        }
        let mut request = Request::new(outgoing);
        let token = granted.access_token.parse().map_err(|_| Status::unknown("the principal's token is not a JWT"))?;
        request.metadata_mut().insert("authorization", token);
        let incoming = events.subscribe(request).await?.into_inner();
        let name = name_in(&granted.access_token).unwrap_or_default();
        Ok(Subscription { incoming, hub_namespace: granted.principal_namespace, name })
    };
    let outcome =
        timeout(LONGEST_ATTEMPT, attempt).await.map_err(|_| format!("no answer within {LONGEST_ATTEMPT:?}"))?;
    outcome.map_err(|status: Status| truncate(status.message(), 512))
}

fn name_in(token: &str) -> Option<String> {
    let claims = crate::jwt::claims(token);
    Some(serde_json::from_str::<Value>(claims["sub"].as_str()?).ok()?["clientID"].as_str()?.to_owned())
}
