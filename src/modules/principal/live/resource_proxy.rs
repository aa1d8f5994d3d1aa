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
    modules::principal::{Principal, auth::open_client_ca, reach::Service},
    net::{
        error::TransportError,
        kube_http::{ApiError, Body, Request, Response, headers, reply},
        listener::Listener,
        tls::ClientCa,
        transport::Upgrade,
    },
    util::{config::Reloaded, error::BoxError},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Argo CD asks, but stock agents cannot be asked. This is what upstream's proxy says.
const VERSION: &str = r#"{"major":"1","minor":"28","gitVersion":"v1.28.0"}"#;
const CORE_VERSIONS: &str = r#"{"kind":"APIVersions","versions":["v1"]}"#;

struct ResourceProxy {
    principal: Arc<Principal>,
    client_ca: Option<Reloaded<ClientCa>>,
}

pub async fn serve(principal: Arc<Principal>, listener: Listener, acceptor: TlsAcceptor) -> anyhow::Result<Infallible> {
    let client_ca =
        open_client_ca(principal.config.resource_proxy.client_ca_file.as_deref()).map_err(anyhow::Error::msg)?;
    let proxy = Arc::new(ResourceProxy { principal, client_ca });
    loop {
        let (socket, address) = listener.accept().await;
        tokio::spawn(proxy.clone().serve_connection(acceptor.clone(), socket).map(move |ended| {
            ended.unwrap_or_else(|error| tracing::debug!(%address, %error, "a live view connection ended badly"));
        }));
    }
}

impl ResourceProxy {
    async fn serve_connection(self: Arc<Self>, acceptor: TlsAcceptor, socket: TcpStream) -> Result<(), BoxError> {
        let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let service = service_fn(|request: http::Request<hyper::body::Incoming>| {
            let (proxy, agent) = (self.clone(), self.agent_of(request.headers(), &chain));
            let answer = async move { proxy.answer(&agent?, request.map(Body::new)).await };
            answer.map(|answer| Ok::<_, Infallible>(answer.unwrap_or_else(ApiError::into_response)))
        });
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().timer(TokioTimer::new());
        http.serve_connection_with_upgrades(TokioIo::new(stream), service).await
    }

    /// The credential alone decides. `agentName` in the URL only makes each cluster's URL unique.
    fn agent_of(&self, all: &http::HeaderMap, chain: &[CertificateDer<'_>]) -> Result<String, ApiError> {
        let agent = match headers::bearer_token(all) {
            Some(token) => (self.principal.auth.tokens.verify_for_live_view(&token))
                .and_then(|(name, uid)| self.principal.agent(&name).filter(|agent| agent.uid == uid)),
            None => self.client_ca.as_ref().and_then(|ca| self.principal.agent(&ca.get().verify(chain)?.common_name)),
        };
        agent
            .map(|agent| agent.name)
            .ok_or_else(|| ApiError::unauthorized("use the credential in the agent's cluster Secret"))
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
        let view = self.principal.reach(agent, Service::LiveView).map_err(offline)?;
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
