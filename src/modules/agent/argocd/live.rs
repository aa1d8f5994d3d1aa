//! Answering the hub's Argo CD about this cluster. Each request runs beside the others and beside the sync, and reaches
//! only what this agent's own Applications manage.

mod api_server;
mod cache;
mod logs;
mod resources;
mod terminal;
mod tracking;

use std::{convert::Infallible, pin::pin};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::mpsc;

use self::{
    api_server::LocalApiServer, cache::RedisReader, logs::LogSender, resources::ResourceHandler,
    terminal::TerminalRelay, tracking::Tracker,
};
use super::local::LocalObjects;
use crate::{
    link::{
        argocd::live::Message,
        event_stream::{EventStream, Refusal},
    },
    modules::agent::connect::{HubNames, PrincipalClient},
    net::transport::Transport,
};

/// How many requests run at once, and how many more may wait. It is as many as the principal lets be open, and a
/// subscription stays here a little after the principal has let go of it.
const MAX_CONCURRENT: usize = 4096;

/// The live view of one link. It hands each request to the part that answers its kind.
pub struct AgentLiveView<'a> {
    queue: mpsc::Sender<Message>,
    resources: ResourceHandler<'a>,
    logs: LogSender<'a>,
    terminals: TerminalRelay<'a>,
    redis: RedisReader<'a>,
}

impl<'a> AgentLiveView<'a> {
    /// Creates a live view, and the queue of requests to [`run`](Self::run) it on.
    pub fn new(
        local: &'a LocalObjects,
        cluster: &'a dyn Transport,
        stream: &'a EventStream,
        client: &'a PrincipalClient,
        hub: &'a HubNames,
    ) -> (Self, mpsc::Receiver<Message>) {
        let api = LocalApiServer::new(cluster);
        let tracker = Tracker::new(api, local);
        let (queue, requests) = mpsc::channel(MAX_CONCURRENT);
        let view = Self {
            queue,
            resources: ResourceHandler::new(api, tracker, stream),
            logs: LogSender::new(api, tracker, client),
            terminals: TerminalRelay::new(api, tracker, client, local.config().mode),
            redis: RedisReader::new(local, tracker, stream, hub),
        };
        (view, requests)
    }

    pub fn enqueue(&self, request: Message) -> Result<(), Refusal> {
        self.queue.try_send(request).map_err(|_| Refusal::TooMany)
    }

    /// Answers `requests`, and reports the counts of Argo CD's cache.
    pub async fn run(&self, mut requests: mpsc::Receiver<Message>) -> Infallible {
        let mut running = FuturesUnordered::new();
        let mut counting = pin!(self.redis.report_counts());
        loop {
            tokio::select! {
                never = &mut counting => return never,
                Some(request) = requests.recv(), if running.len() < MAX_CONCURRENT => {
                    running.push(self.answer(request));
                }
                Some(()) = running.next() => {}
            }
        }
    }

    /// The work for one request. It is boxed, so that each takes only the memory of its own kind.
    fn answer(&self, request: Message) -> BoxFuture<'_, ()> {
        match request {
            Message::Resource(request) => Box::pin(self.resources.answer(request)),
            Message::Logs(request) => Box::pin(self.logs.answer(request)),
            Message::Terminal(request) => Box::pin(self.terminals.answer(request)),
            Message::Redis(request) => Box::pin(self.redis.answer(request)),
            Message::ResourceReply(_) | Message::RedisReply(_) | Message::Counts(_) => Box::pin(async {}),
        }
    }
}
