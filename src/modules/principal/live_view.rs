//! Argo CD's live view of a member: its resources, logs, terminals and cached trees.
//!
//! [`resource_proxy`] and [`redis_proxy`] take Argo CD's requests on any replica. A session's [`LiveViewClient`] is a
//! [`Transport`] that turns them into events, so they reach the session by the same ways as a tunnel's requests. The
//! open [`requests`] are remembered in that session alone, where no other agent can answer them.

mod cache;
mod cluster_info;
mod documents;
mod logs;
mod redis_check;
mod redis_proxy;
mod requests;
mod resource_proxy;
mod resources;
mod terminal;

use std::sync::Arc;

pub use cluster_info::ClusterInfo;
use futures::{Stream, future::BoxFuture};
pub use redis_check::spawn_redis_check;
pub use redis_proxy::RedisProxy;
pub use resource_proxy::ResourceProxy;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use self::requests::{Answer, OpenRequests};
use crate::{
    api::AgentMode,
    link::{
        argocd::live::{Counts, Message, is_document},
        event_stream::{EventStream, Refusal},
        proto::{
            logstreamapi::{LogStreamData, LogStreamResponse},
            terminalstreamapi::TerminalStreamData,
        },
    },
    modules::principal::{auth::AgentLogin, grpc::Messages},
    net::{
        error::TransportError,
        http2::{InitialWindow, ReadAhead},
        kube_http::{ApiError, ApiRequest, Request, Response},
        memory::Account,
        transport::{Transport, Upgrade},
    },
    util::text::truncate,
};

/// The window of a reply that comes through another replica. The smallest is part of what a request is admitted with.
const MIN_REPLY_WINDOW: usize = 16 << 10;
const MAX_REPLY_WINDOW: usize = 4 << 20;
const MAX_VERSION_BYTES: usize = 64;

/// The live view of one session's member.
pub struct LiveViewClient {
    requests: Arc<OpenRequests>,
    mode: AgentMode,
    is_our_agent: bool,
    counts: watch::Sender<Counts>,
}

impl LiveViewClient {
    pub fn new(events: &Arc<EventStream>, login: &AgentLogin, session_closed: &CancellationToken) -> Self {
        Self {
            requests: OpenRequests::new(events, session_closed),
            mode: login.agent.mode,
            is_our_agent: login.is_our_agent(),
            counts: watch::Sender::default(),
        }
    }

    /// What the member's Argo CD has in its cache, as the agent last said.
    pub fn counts(&self) -> watch::Receiver<Counts> {
        self.counts.subscribe()
    }

    /// Takes in a message from the event stream.
    pub fn handle_message(&self, message: Message) -> Result<(), Refusal> {
        match message {
            Message::Counts(counts) => {
                let counts = Counts { server_version: truncate(&counts.server_version, MAX_VERSION_BYTES), ..counts };
                self.counts.send_if_modified(|held| std::mem::replace(held, counts) != *held)
            }
            // Pushes go on for a while after a subscription has ended, and one that is unread stands for any number.
            Message::RedisReply(reply) => self.requests.answer(&reply.connection_uuid, Answer::Redis(reply.body)),
            Message::ResourceReply(reply) => self.requests.answer(&reply.uuid.clone(), Answer::Resource(reply)),
            _ => return Err(Refusal::Forbidden),
        };
        Ok(())
    }

    /// Serves the call on which the agent delivers a log.
    pub async fn receive_logs(&self, call: Messages<LogStreamData>) -> Result<LogStreamResponse, Status> {
        logs::receive(&self.requests, call).await
    }

    /// Serves the call on which the agent relays a terminal. Returns what is to be sent to the agent.
    pub fn receive_terminal(
        &self,
        call: Messages<TerminalStreamData>,
    ) -> impl Stream<Item = Result<TerminalStreamData, Status>> + use<> {
        terminal::receive(self.requests.clone(), call)
    }

    async fn answer(&self, request: Request) -> Result<Response, ApiError> {
        let api = parse(&request)?;
        let account = payer(&request)?;
        match &api.resource {
            None if api.path.starts_with(cache::PREFIX) => cache::ask(&self.requests, &account, &api).await,
            None if self.is_our_agent && is_document(&api.path) => {
                documents::ask(&self.requests, &account, &api.path, &request.into_parts().0.headers).await
            }
            Some(pod) if pod.subresource.as_deref() == Some("log") => {
                logs::ask(&self.requests, &account, &api, pod).await
            }
            _ => resources::ask(&self.requests, &account, &api, request).await,
        }
    }
}

/// Makes `account` pay for the reply to `request`, whether the agent's session is here or on another replica.
fn charge_to(account: &Account, mut request: Request) -> Request {
    let account = account.clone();
    let read_ahead =
        ReadAhead { account, min: MIN_REPLY_WINDOW, max: MAX_REPLY_WINDOW, start: InitialWindow::Smallest };
    request.extensions_mut().insert(read_ahead);
    request
}

/// The account that [`charge_to`] has named, or the server for other replicas.
fn payer(request: &Request) -> Result<Account, ApiError> {
    let read_ahead = request.extensions().get::<ReadAhead>();
    read_ahead.map(|read_ahead| read_ahead.account.clone()).ok_or_else(|| ApiError::unavailable("it was not admitted"))
}

fn parse(request: &Request) -> Result<ApiRequest, ApiError> {
    ApiRequest::parse(request.method(), request.uri().path(), request.uri().query().unwrap_or_default())
}

impl Transport for LiveViewClient {
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
        Box::pin(async { Ok(self.answer(request).await.unwrap_or_else(ApiError::into_response)) })
    }

    fn upgrade(&self, request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
        let opened = terminal::open(&self.requests, self.mode, request);
        Box::pin(async { Ok(opened.await.unwrap_or_else(|error| Upgrade::Refused(error.into_response()))) })
    }
}
