//! Answering the hub's Argo CD about this cluster. Each request runs beside the others and beside the sync, and reaches
//! only what this agent's own Applications manage.

mod cache;
mod resources;
mod streams;
mod tracking;

use std::{collections::HashMap, convert::Infallible};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};

use super::{Agent, connect::Caller, desired_state::Principal};
use crate::link::{
    argocd::live::Message,
    event_stream::{EventStream, Refusal},
};

/// As many as the principal lets be open. A subscription stays a little after that has let go of it.
const MAX_CONCURRENT: usize = 4096;

pub struct LiveView<'a> {
    agent: &'a Agent,
    link: &'a EventStream,
    caller: &'a Caller,
    principal: &'a Principal,
    queue: mpsc::Sender<Message>,
    /// When each Redis connection that has a subscription was last pinged.
    pinged: Mutex<HashMap<String, Instant>>,
}

impl<'a> LiveView<'a> {
    pub fn new(
        agent: &'a Agent,
        link: &'a EventStream,
        caller: &'a Caller,
        principal: &'a Principal,
    ) -> (Self, mpsc::Receiver<Message>) {
        let (queue, asked) = mpsc::channel(MAX_CONCURRENT);
        (Self { agent, link, caller, principal, queue, pinged: Mutex::default() }, asked)
    }

    pub fn note(&self, message: Message) -> Result<(), Refusal> {
        self.queue.try_send(message).map_err(|_| Refusal::TooMany)
    }

    pub async fn run(&self, mut asked: mpsc::Receiver<Message>) -> Infallible {
        let (mut answering, mut counting) = (FuturesUnordered::new(), std::pin::pin!(self.report_counts()));
        loop {
            tokio::select! {
                never = &mut counting => return never,
                Some(message) = asked.recv(), if answering.len() < MAX_CONCURRENT => answering.push(self.answer(message)),
                Some(()) = answering.next() => {}
            }
        }
    }

    /// Boxed, so that each request takes only the memory of its own kind.
    fn answer(&self, message: Message) -> BoxFuture<'_, ()> {
        match message {
            Message::Resource(request) => Box::pin(self.answer_for_resource(request)),
            Message::Logs(request) => Box::pin(self.deliver_logs(request)),
            Message::Terminal(request) => Box::pin(self.connect_terminal(request)),
            Message::Redis(request) => Box::pin(self.answer_from_cache(request)),
            Message::ResourceReply(_) | Message::RedisReply(_) | Message::Counts(_) => Box::pin(async {}),
        }
    }
}
