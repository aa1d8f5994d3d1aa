//! The API server that Argo CD takes each agent's cluster to have.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::FutureExt;
use http::StatusCode;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use rustls::pki_types::CertificateDer;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use crate::{
    modules::principal::{
        auth::{Tokens, open_client_ca},
        config::ResourceProxyConfig,
        directory::{DeclaredAgent, Directory},
        replicas::AgentRouter,
        session::AgentService,
    },
    net::{
        error::TransportError,
        kube_http::{ApiError, Body, Request, Response, headers, reply},
        listener::Listener,
        tls::ClientCa,
        transport::Upgrade,
    },
    runtime::supervisor::Supervisor,
    util::{
        config::{FileError, Reloaded},
        error::BoxError,
    },
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The answer to `/version`, as upstream's proxy gives it. Stock agents cannot be asked for the real one.
const VERSION: &str = r#"{"major":"1","minor":"28","gitVersion":"v1.28.0"}"#;
const CORE_VERSIONS: &str = r#"{"kind":"APIVersions","versions":["v1"]}"#;

/// Serves `principal.resource_proxy.listen`.
pub struct ResourceProxy {
    acceptor: TlsAcceptor,
    client_ca: Option<Reloaded<ClientCa>>,
    directory: Arc<Directory>,
    tokens: Arc<Tokens>,
    router: Arc<AgentRouter>,
}

impl ResourceProxy {
    pub fn new(
        config: &ResourceProxyConfig,
        acceptor: TlsAcceptor,
        directory: &Arc<Directory>,
        tokens: &Arc<Tokens>,
        router: &Arc<AgentRouter>,
    ) -> Result<Self, FileError> {
        Ok(Self {
            acceptor,
            client_ca: open_client_ca(config.client_ca_file.as_deref())?,
            directory: directory.clone(),
            tokens: tokens.clone(),
            router: router.clone(),
        })
    }

    pub fn spawn(self, listener: Listener, supervisor: &mut Supervisor) {
        let proxy = Arc::new(self);
        supervisor.spawn("resource-proxy", move || proxy.clone().serve(listener.clone()));
    }

    async fn serve(self: Arc<Self>, listener: Listener) -> anyhow::Result<Infallible> {
        loop {
            let (socket, address) = listener.accept().await;
            let connection = self.clone().serve_connection(socket);
            tokio::spawn(async move {
                if let Err(error) = connection.await {
                    tracing::debug!(%address, %error, "a live view connection ended badly");
                }
            });
        }
    }

    async fn serve_connection(self: Arc<Self>, socket: TcpStream) -> Result<(), BoxError> {
        let stream = timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(socket)).await??;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let service = service_fn(|request: http::Request<hyper::body::Incoming>| {
            let proxy = self.clone();
            let unknown = || ApiError::unauthorized("use the credential in the agent's cluster Secret");
            let agent = self.authenticate(request.headers(), &chain).ok_or_else(unknown);
            let answer = async move { proxy.answer(&agent?.name, request.map(Body::new)).await };
            answer.map(|answer| Ok::<_, Infallible>(answer.unwrap_or_else(ApiError::into_response)))
        });
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().timer(TokioTimer::new());
        http.serve_connection_with_upgrades(TokioIo::new(stream), service).await
    }

    /// The agent that a caller's credential is for. `agentName` in the URL only makes each cluster's URL unique.
    fn authenticate(&self, all: &http::HeaderMap, chain: &[CertificateDer<'_>]) -> Option<DeclaredAgent> {
        match headers::bearer_token(all) {
            Some(token) => {
                let claims = self.tokens.verify_for_live_view(&token).ok()?;
                self.directory.agent(&claims.name).filter(|agent| agent.uid == claims.uid)
            }
            None => self.directory.agent(&self.client_ca.as_ref()?.get().verify(chain)?.common_name),
        }
    }

    async fn answer(&self, agent: &str, mut request: Request) -> Result<Response, ApiError> {
        match request.uri().path().split('/').nth(1) {
            Some("version") => return Ok(reply("application/json", VERSION)),
            Some("api") if request.uri().path() == "/api" => return Ok(reply("application/json", CORE_VERSIONS)),
            Some("api" | "apis") => {}
            _ => return Err(ApiError::bad_request("the live view serves no such path")),
        }
        let offline =
            |failure: TransportError| ApiError::bad_gateway(failure.message).about(format_args!("member {agent:?}"));
        let view = self.router.transport(agent, AgentService::LiveView).map_err(offline)?;
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
        request.headers_mut().remove(http::header::AUTHORIZATION);
        if headers::upgrade_protocol(request.headers()).is_none() {
            headers::remove_hop_by_hop(request.headers_mut());
            return view.send(request).await.map_err(offline);
        }
        let caller = hyper::upgrade::on(&mut request);
        match view.upgrade(request).await.map_err(offline)? {
            Upgrade::Refused(response) => Ok(response),
            Upgrade::Switched(agreed, mut terminal) => {
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut TokioIo::new(caller.await.ok()?), &mut terminal).await.ok()
                });
                let mut response = Response::default();
                *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
                *response.headers_mut() = agreed;
                Ok(response)
            }
        }
    }
}
