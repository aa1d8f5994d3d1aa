//! The API server that Argo CD takes each agent's cluster to have.

use std::{convert::Infallible, sync::Arc};

use futures::FutureExt;
use http::StatusCode;
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use tokio_rustls::TlsAcceptor;

use super::charge_to;
use crate::{
    modules::principal::{
        auth::{Tokens, open_client_ca},
        config::ResourceProxyConfig,
        directory::{DeclaredAgent, Directory},
        replicas::AgentRouter,
        session::AgentService,
    },
    net::{
        body::Metered,
        error::TransportError,
        kube_http::{ApiError, Body, Request, Response, headers, reply},
        listener::{Accepted, HttpLimits, Listener, PreAuthLimits},
        memory::{Class, MemoryBudget},
        tls::ClientCa,
        transport::Upgrade,
    },
    runtime::supervisor::Supervisor,
    util::{
        config::{FileError, Reloaded},
        digest::sha256,
        error::BoxError,
        jwt,
    },
};

const MAX_PRE_AUTH_CONNECTIONS: usize = 256;
const MAX_PRE_AUTH_BYTES: usize = 64 << 10;
/// The memory of one request, with its window.
const REQUEST_BYTES: usize = 96 << 10;
/// The answer to `/version` where the agent gives none, as a stock one cannot. It is that of upstream's proxy.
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

    pub fn spawn(self, listener: Listener, budget: &MemoryBudget, supervisor: &mut Supervisor) {
        let proxy = Arc::new(self);
        let limits = PreAuthLimits {
            budget: budget.clone(),
            max_connections: MAX_PRE_AUTH_CONNECTIONS,
            max_bytes: MAX_PRE_AUTH_BYTES,
        };
        supervisor.spawn("resource-proxy", move || proxy.clone().serve(listener.clone(), limits.clone()));
    }

    async fn serve(self: Arc<Self>, listener: Listener, limits: PreAuthLimits) -> anyhow::Result<Infallible> {
        let acceptor = self.acceptor.clone();
        Ok(listener
            .serve_forever(Some(acceptor), limits, move |accepted| self.clone().serve_connection(accepted))
            .await)
    }

    async fn serve_connection(self: Arc<Self>, mut accepted: Accepted) -> Result<(), BoxError> {
        let chain = std::mem::take(&mut accepted.chain);
        let permit = accepted.permit.clone();
        let answer = |request: http::Request<hyper::body::Incoming>| {
            let proxy = self.clone();
            let permit = permit.clone();
            let unknown = || ApiError::unauthorized("use the credential in the agent's cluster Secret");
            let agent = self.authenticate(request.headers(), &chain).ok_or_else(unknown);
            let answer = async move {
                let agent = agent?.name;
                let owner = format!("live-view:{agent}");
                permit.authorize(&owner).await?;
                let memory = permit.open_account(&owner).reserve(Class::Admission, REQUEST_BYTES).await?;
                let response = proxy.answer(&agent, charge_to(memory.account(), request.map(Body::new))).await?;
                Ok(response.map(|body| Body::new(Metered::new(body, memory))))
            };
            answer.map(|answer| answer.unwrap_or_else(ApiError::into_response))
        };
        accepted.serve_http(&HttpLimits::default(), answer).await
    }

    /// The agent that a caller's credential is for. `agentName` in the URL only makes each cluster's URL unique.
    fn authenticate(&self, all: &http::HeaderMap, chain: &[CertificateDer<'_>]) -> Option<DeclaredAgent> {
        let certified = || self.client_ca.as_ref()?.get().verify(chain);
        let Some(token) = headers::bearer_token(all) else { return self.directory.agent(&certified()?.common_name) };
        if let Ok(claims) = self.tokens.verify_for_live_view(&token) {
            return self.directory.agent(&claims.name).filter(|agent| agent.uid == claims.uid);
        }
        // Upstream's principal signed it, with a key that is not ours. Its subject only says which Secret must hold it.
        let agent = self.directory.agent(jwt::claims(&token)["sub"].as_str()?)?;
        let is_stored = sha256(self.directory.foreign_token(&agent.name)?.as_bytes()) == sha256(token.as_bytes());
        (is_stored && (self.client_ca.is_none() || certified().is_some())).then_some(agent)
    }

    async fn answer(&self, agent: &str, request: Request) -> Result<Response, ApiError> {
        match request.uri().path().split('/').nth(1) {
            Some("version") => {
                let real = self.forward(agent, request).await.ok().filter(|real| real.status().is_success());
                return Ok(real.unwrap_or_else(|| reply("application/json", VERSION)));
            }
            Some("api") if request.uri().path() == "/api" => return Ok(reply("application/json", CORE_VERSIONS)),
            Some("api" | "apis" | "openapi") => {}
            _ => return Err(ApiError::bad_request("the live view serves no such path")),
        }
        self.forward(agent, request).await
    }

    async fn forward(&self, agent: &str, mut request: Request) -> Result<Response, ApiError> {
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
