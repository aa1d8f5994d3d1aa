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
    net::kube_http::ApiError,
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

/// The requests that one session's agent may answer.
pub struct OpenRequests {
    events: Arc<EventStream>,
    session_closed: CancellationToken,
    by_uuid: Mutex<HashMap<String, mpsc::Sender<Answer>>>,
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

    pub fn open(self: &Arc<Self>) -> Result<OpenRequest, ApiError> {
        let uuid = digest::random_id().map_err(|error| ApiError::unavailable(error.to_string()))?;
        let (sender, answers) = mpsc::channel(2);
        let mut open = self.by_uuid.lock();
        if open.len() >= MAX_OPEN {
            return Err(ApiError::busy(format!("the agent has {MAX_OPEN} requests open already")));
        }
        open.insert(uuid.clone(), sender);
        Ok(OpenRequest { all: self.clone(), uuid, answers, stream_permit: None })
    }

    /// Opens a request for a log or a terminal.
    pub fn open_stream(self: &Arc<Self>) -> Result<OpenRequest, ApiError> {
        let full = |_| ApiError::busy(format!("the agent has {MAX_STREAMS} logs and terminals open already"));
        let mut request = self.open()?;
        request.stream_permit = Some(self.streams.clone().try_acquire_owned().map_err(full)?);
        Ok(request)
    }

    /// Hands an answer to its request. Returns whether that took it.
    pub fn answer(&self, uuid: &str, answer: Answer) -> bool {
        self.by_uuid.lock().get(uuid).is_some_and(|request| request.try_send(answer).is_ok())
    }
}

/// A request that may be answered until this is dropped.
pub struct OpenRequest {
    all: Arc<OpenRequests>,
    uuid: String,
    answers: mpsc::Receiver<Answer>,
    stream_permit: Option<OwnedSemaphorePermit>,
}

impl OpenRequest {
    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    pub async fn send(&self, message: Message) {
        self.all.events.send_unacked(message).await;
    }

    /// The next answer, or `None` once the session has closed.
    pub async fn next(&mut self) -> Option<Answer> {
        self.all.session_closed.run_until_cancelled(self.answers.recv()).await.flatten()
    }

    /// Sends `message`, and waits for an answer of the kind that `pick` takes.
    pub async fn ask<T>(&mut self, message: Message, pick: impl Fn(Answer) -> Option<T>) -> Result<T, ApiError> {
        let exchange = async {
            self.send(message).await;
            while let Some(answer) = self.next().await {
                if let Some(wanted) = pick(answer) {
                    return Ok(wanted);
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
