//! Matching an agent's answers to the live view's requests.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{logs::LogChunks, terminal::TerminalCall};
use crate::{
    link::{
        argocd::live::{Message, RedisReply, ResourceReply},
        event_stream::EventStream,
    },
    modules::principal::session::disconnected,
    net::{
        kube_http::ApiError,
        memory::{Account, Allowance, Exhausted, Reservation},
    },
    util::digest,
};

/// The most requests, logs, terminals and subscriptions that one agent may have open.
const MAX_OPEN: usize = 1024;
/// The most logs and terminals among those. Each is a call of its own, whose window comes out of the link's.
const MAX_STREAMS: usize = 64;
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// What an agent answers with.
pub enum Answer {
    Resource(ResourceReply),
    Redis(RedisReply),
    Logs(LogChunks),
    Terminal(TerminalCall),
}

impl Answer {
    /// The memory that the agent has chosen the size of. The pieces of a log or a terminal pay for themselves.
    fn bytes(&self) -> usize {
        match self {
            Self::Resource(reply) => reply.uuid.len() + reply.resource.len(),
            Self::Redis(RedisReply { get, subscribe_response, push_from_subscribe, pong: _ }) => {
                let value = get.as_ref().and_then(|get| get.bytes.as_ref()).map_or(0, |bytes| bytes.0.len());
                let texts = [
                    get.as_ref().map(|get| &get.error),
                    subscribe_response.as_ref().map(|outcome| &outcome.error),
                    push_from_subscribe.as_ref().map(|push| &push.channel_name),
                ];
                value + texts.into_iter().flatten().map(String::len).sum::<usize>()
            }
            Self::Logs(_) | Self::Terminal(_) => 0,
        }
    }
}

/// An answer and the memory that it takes, or the lack of that.
type Delivery = Result<(Answer, Reservation), Exhausted>;

/// Where the answers to one request go.
struct Recipient {
    answers: mpsc::Sender<Delivery>,
    /// Whoever asked pays, so that answers which nobody reads take nothing from the agent's sync or tunnel.
    account: Account,
}

/// The requests that one session's agent may answer.
pub struct OpenRequests {
    events: Arc<EventStream>,
    session_closed: CancellationToken,
    by_uuid: Mutex<HashMap<String, Recipient>>,
    streams: Arc<Semaphore>,
}

impl OpenRequests {
    pub fn new(events: &Arc<EventStream>, session_closed: &CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            events: events.clone(),
            session_closed: session_closed.clone(),
            by_uuid: Mutex::default(),
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
        })
    }

    pub fn session_closed(&self) -> &CancellationToken {
        &self.session_closed
    }

    /// Opens a request whose answers `account` pays for.
    pub fn open(self: &Arc<Self>, account: &Account) -> Result<OpenRequest, ApiError> {
        let uuid = digest::random_id().map_err(|error| ApiError::unavailable(error.to_string()))?;
        let (sender, answers) = mpsc::channel(2);
        let mut open = self.by_uuid.lock();
        if open.len() >= MAX_OPEN {
            return Err(ApiError::busy(format!("the agent has {MAX_OPEN} requests open already")));
        }
        open.insert(uuid.clone(), Recipient { answers: sender, account: account.clone() });
        Ok(OpenRequest { all: self.clone(), uuid, answers, stream_permit: None, message_memory: None })
    }

    /// Opens a request for a log or a terminal.
    pub fn open_stream(self: &Arc<Self>, account: &Account) -> Result<OpenRequest, ApiError> {
        let full = |_| ApiError::busy(format!("the agent has {MAX_STREAMS} logs and terminals open already"));
        let mut request = self.open(account)?;
        request.stream_permit = Some(self.streams.clone().try_acquire_owned().map_err(full)?);
        Ok(request)
    }

    /// Hands an answer to its request. Returns whether that took it.
    pub fn answer(&self, uuid: &str, answer: Answer) -> bool {
        let open = self.by_uuid.lock();
        let Some(Recipient { answers, account }) = open.get(uuid) else { return false };
        answers.try_send(account.try_reserve_object(answer.bytes()).map(|memory| (answer, memory))).is_ok()
    }
}

/// A request that may be answered until this is dropped.
pub struct OpenRequest {
    all: Arc<OpenRequests>,
    uuid: String,
    answers: mpsc::Receiver<Delivery>,
    stream_permit: Option<OwnedSemaphorePermit>,
    message_memory: Option<Allowance>,
}

impl OpenRequest {
    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    /// Has `memory` pay for the next message, until that has been sent.
    pub fn charge_message(&mut self, memory: Allowance) {
        self.message_memory = Some(memory);
    }

    pub async fn send(&mut self, message: Message) {
        self.all.events.send_unacked_within(message, self.message_memory.take()).await;
    }

    /// The next answer, or `None` once the session has closed.
    pub async fn next(&mut self) -> Option<Delivery> {
        self.all.session_closed.run_until_cancelled(self.answers.recv()).await.flatten()
    }

    /// Sends `message`, and waits for an answer of the kind that `pick` takes. Returns it with its memory.
    pub async fn ask<T>(
        &mut self,
        message: Message,
        pick: impl Fn(Answer) -> Option<T>,
    ) -> Result<(T, Reservation), ApiError> {
        let exchange = async {
            self.send(message).await;
            while let Some(delivery) = self.next().await {
                let (answer, memory) = delivery?;
                if let Some(wanted) = pick(answer) {
                    return Ok((wanted, memory));
                }
            }
            Err(ApiError::bad_gateway(disconnected().message))
        };
        let silent = |_| ApiError::timeout(format!("no answer from the agent within {REPLY_TIMEOUT:?}"));
        timeout(REPLY_TIMEOUT, exchange).await.map_err(silent)?
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.all.by_uuid.lock().remove(&self.uuid);
    }
}
