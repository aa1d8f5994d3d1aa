//! Argo CD's live view of a member: its resources, logs, terminals and cached trees.
//!
//! [`resource_proxy`] and [`redis_proxy`] take Argo CD's requests on any replica. A session's [`LiveView`] is a
//! [`Transport`] that turns them into events, so they reach the session by the same ways as a tunnel's requests. What was
//! asked is remembered in that session alone, where no other agent can answer it.

mod cache;
pub mod cluster_info;
mod logs;
mod redis_proxy;
mod resource_proxy;
mod resources;
mod terminal;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{Principal, reach::disconnected};
use crate::{
    api::AgentMode,
    link::{
        argocd::live::{Counts, Message, RedisReply, ResourceReply},
        event_stream::{EventStream, Refusal},
    },
    net::{
        error::TransportError,
        kube_http::{ApiError, ApiRequest, Request, Response},
        listener::Listener,
        transport::{Transport, Upgrade},
    },
    runtime::{
        certificates::{authority::Usage, serving::ServingCertificate},
        supervisor::Supervisor,
    },
    util::digest,
};

/// Requests, logs, terminals and subscriptions that one agent may have open.
const MAX_OPEN: usize = 1024;
/// Of those, logs and terminals. Each is a call of its own, whose window comes out of the link's.
const MAX_STREAMS: usize = 64;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn spawn(principal: &Arc<Principal>, supervisor: &mut Supervisor) -> anyhow::Result<()> {
    let config = &principal.config;
    if let Some(address) = config.resource_proxy.listen {
        let listener = Listener::bind("principal.resource_proxy.listen", address).await?;
        let tls = config.resource_proxy.tls.clone().reached_at(config.resource_proxy.url.as_deref());
        let certificate = ServingCertificate::spawn(
            "resource-proxy-tls",
            tls,
            &principal.resource_proxy_ca,
            Usage::Server,
            supervisor,
        );
        let (principal, acceptor) = (principal.clone(), certificate.acceptor()?);
        supervisor.spawn("resource-proxy", move || {
            resource_proxy::serve(principal.clone(), listener.clone(), acceptor.clone())
        });
    }
    if let Some(address) = config.redis_proxy_listen {
        let (principal, listener) = (principal.clone(), Listener::bind("principal.redis_proxy_listen", address).await?);
        supervisor.spawn("redis-proxy", move || redis_proxy::serve(principal.clone(), listener.clone()));
    }
    Ok(())
}

enum Answer {
    Resource(ResourceReply),
    Redis(RedisReply),
    Logs(logs::Delivery),
    Terminal(terminal::Line),
}

#[derive(Clone)]
pub struct LiveView {
    link: Arc<EventStream>,
    mode: AgentMode,
    closed: CancellationToken,
    /// By uuid.
    asked: Arc<Mutex<HashMap<String, mpsc::Sender<Answer>>>>,
    streams: Arc<Semaphore>,
    counts: watch::Sender<Counts>,
}

/// A request that may be answered until this is dropped.
struct Question {
    view: LiveView,
    uuid: String,
    answers: mpsc::Receiver<Answer>,
    stream: Option<OwnedSemaphorePermit>,
}

impl Drop for Question {
    fn drop(&mut self) {
        self.view.asked.lock().remove(&self.uuid);
    }
}

impl Question {
    async fn next(&mut self) -> Option<Answer> {
        self.view.closed.run_until_cancelled(self.answers.recv()).await.flatten()
    }

    /// Sends the request, and waits for an answer of the kind that `pick` takes.
    async fn ask<T>(&mut self, request: Message, pick: impl Fn(Answer) -> Option<T>) -> Result<T, ApiError> {
        let exchange = async {
            self.view.link.send_unacked(request).await;
            loop {
                if let Some(wanted) =
                    pick(self.next().await.ok_or_else(|| ApiError::bad_gateway(disconnected().message))?)
                {
                    return Ok(wanted);
                }
            }
        };
        let silent = |_| ApiError::timeout(format!("no answer from the agent within {REPLY_TIMEOUT:?}"));
        timeout(REPLY_TIMEOUT, exchange).await.map_err(silent)?
    }
}

impl LiveView {
    pub fn new(link: &Arc<EventStream>, mode: AgentMode, closed: &CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            link: link.clone(),
            mode,
            closed: closed.clone(),
            asked: Arc::default(),
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
            counts: Default::default(),
        })
    }

    fn question(&self) -> Result<Question, ApiError> {
        let uuid = digest::random_id().map_err(|error| ApiError::unavailable(error.to_string()))?;
        let ((sender, answers), mut asked) = (mpsc::channel(2), self.asked.lock());
        if asked.len() >= MAX_OPEN {
            return Err(ApiError::busy(format!("the agent has {MAX_OPEN} requests open already")));
        }
        asked.insert(uuid.clone(), sender);
        Ok(Question { view: self.clone(), uuid, answers, stream: None })
    }

    fn question_for_a_stream(&self) -> Result<Question, ApiError> {
        let full = |_| ApiError::busy(format!("the agent has {MAX_STREAMS} logs and terminals open already"));
        let mut question = self.question()?;
        question.stream = Some(self.streams.clone().try_acquire_owned().map_err(full)?);
        Ok(question)
    }

    /// Returns whether anybody is waiting for it.
    fn answer(&self, uuid: &str, answer: Answer) -> bool {
        self.asked.lock().get(uuid).is_some_and(|asker| asker.try_send(answer).is_ok())
    }

    pub fn note(&self, message: Message) -> Result<(), Refusal> {
        match message {
            Message::Counts(counts) => {
                _ = self.counts.send_if_modified(|held| std::mem::replace(held, counts) != counts)
            }
            // Pushes go on for a while after a subscription has ended, and one that is unread stands for any number.
            Message::RedisReply(reply) => _ = self.answer(&reply.connection_uuid, Answer::Redis(reply.body)),
            Message::ResourceReply(reply) => _ = self.answer(&reply.uuid.clone(), Answer::Resource(reply)),
            _ => return Err(Refusal::Forbidden),
        }
        Ok(())
    }
}

fn parse(request: &Request) -> Result<ApiRequest, ApiError> {
    ApiRequest::parse(request.method(), request.uri().path(), request.uri().query().unwrap_or_default())
}

impl Transport for LiveView {
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
        let answer = async {
            let api = parse(&request)?;
            match &api.resource {
                None if api.path.starts_with(cache::PREFIX) => self.ask_cache(&api).await,
                Some(pod) if pod.subresource.as_deref() == Some("log") => self.ask_for_logs(&api, pod).await,
                _ => self.ask_for_resource(&api, request).await,
            }
        };
        Box::pin(async { Ok(answer.await.unwrap_or_else(ApiError::into_response)) })
    }

    fn upgrade(&self, request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
        Box::pin(async {
            Ok(self.open_terminal(request).await.unwrap_or_else(|error| Upgrade::Refused(error.into_response())))
        })
    }
}
