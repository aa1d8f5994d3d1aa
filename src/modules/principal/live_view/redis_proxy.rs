//! A front for the hub's Redis that fetches what is about an agent's Application from that agent.
//!
//! Every command reaches the real Redis, so its password and the order of replies hold for all of them. A GET that is
//! an agent's goes as an ECHO of a secret mark and the key, and the echo is replaced with the agent's value. A
//! SUBSCRIBE goes as it is, and its confirmation starts one on the agent too.

use std::{collections::HashMap, convert::Infallible, io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt};
use tokio::{
    io::{ReadHalf, WriteHalf},
    sync::{mpsc, oneshot},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::cache::{self, CacheError};
use crate::{
    k8s::{object::Key, store::Store},
    link::argocd::{
        live::ApplicationKey,
        redis::{self, Frames, array, bulk, encode_bulk, first_words, send},
    },
    modules::principal::{directory::Directory, replicas::AgentRouter, session::AgentService, sync::Routing},
    net::{
        listener::{self, Accepted, ConnectionPermit, Listener, PreAuthLimits},
        memory::{Account, Class, MemoryBudget, Reservation},
        transport::Io,
    },
    runtime::supervisor::Supervisor,
    util::{backoff::Backoff, digest::random_id, error::BoxError},
};

/// Who pays for the connections. They all have the one password, so they cannot be told apart.
const OWNER: &str = "redis";
/// The most connections that Redis has not accepted a command from, and how much is read from each.
const MAX_PRE_AUTH_CONNECTIONS: usize = 256;
const MAX_PRE_AUTH_BYTES: usize = 32 << 10;
const MAX_UNSENT_PUSHES: usize = 16;
/// The memory of one subscription on an agent, with its window.
const SUBSCRIPTION_BYTES: usize = 24 << 10;
const RESUBSCRIBE: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

/// Serves `principal.redis_proxy_listen`.
pub struct RedisProxy {
    redis: redis::Config,
    acceptor: Option<TlsAcceptor>,
    applications: Store,
    routing: Arc<Routing>,
    directory: Arc<Directory>,
    router: Arc<AgentRouter>,
}

/// A key or channel that is about an Application which an agent has.
struct AgentKey {
    agent: String,
    key: String,
}

impl RedisProxy {
    pub fn new(
        redis: &redis::Config,
        acceptor: Option<TlsAcceptor>,
        applications: &Store,
        routing: &Arc<Routing>,
        directory: &Arc<Directory>,
        router: &Arc<AgentRouter>,
    ) -> Self {
        Self {
            redis: redis.clone(),
            acceptor,
            applications: applications.clone(),
            routing: routing.clone(),
            directory: directory.clone(),
            router: router.clone(),
        }
    }

    pub fn spawn(self, listener: Listener, budget: &MemoryBudget, supervisor: &mut Supervisor) {
        let proxy = Arc::new(self);
        let limits = PreAuthLimits {
            budget: budget.clone(),
            max_connections: MAX_PRE_AUTH_CONNECTIONS,
            max_bytes: MAX_PRE_AUTH_BYTES,
        };
        supervisor.spawn("redis-proxy", move || proxy.clone().serve(listener.clone(), limits.clone()));
    }

    async fn serve(self: Arc<Self>, listener: Listener, limits: PreAuthLimits) -> anyhow::Result<Infallible> {
        let acceptor = self.acceptor.clone();
        Ok(listener.serve_forever(acceptor, limits, move |accepted| self.clone().serve_connection(accepted)).await)
    }

    async fn serve_connection(self: Arc<Self>, Accepted { stream, permit, .. }: Accepted) -> Result<(), BoxError> {
        if self.redis.password_file.is_none() {
            permit.authorize(OWNER).await?;
        }
        let redis = self.redis.dial().await;
        let redis = redis.inspect_err(|error| tracing::warn!(%error, "cannot reach principal.redis.address"))?;
        let (commands, to_client) = tokio::io::split(stream);
        let (replies, to_redis) = tokio::io::split(redis);
        let mark = random_id()?;
        let account = permit.open_account(OWNER);
        let Err(error) = tokio::select! {
            ended = self.pass_commands(mark.as_bytes(), Frames::new(commands).within(&account), to_redis) => ended,
            ended = self.pass_replies(mark.as_bytes(), Frames::new(replies).within(&account), to_client, &permit) => ended,
        };
        Err(error.into())
    }

    fn agent_key(&self, key: &[u8]) -> Option<AgentKey> {
        let key = str::from_utf8(key).ok()?;
        let ApplicationKey { namespace, name, .. } = ApplicationKey::parse(key)?;
        let app = self.applications.get(&match namespace {
            Some(namespace) => Key::new(namespace, name),
            None => self.routing.in_argocd_namespace(name),
        })?;
        let agent = self.routing.concerned(&app).find_map(|name| self.directory.agent(name))?;
        Some(AgentKey { agent: agent.name, key: key.to_owned() })
    }

    async fn pass_commands(
        &self,
        mark: &[u8],
        mut commands: Frames<ReadHalf<listener::Stream>>,
        mut redis: WriteHalf<Box<dyn Io>>,
    ) -> io::Result<Infallible> {
        let mut is_in_transaction = false;
        loop {
            let command = commands.next().await?;
            let [verb, key] = first_words(&command);
            match &*verb.to_ascii_uppercase() {
                b"GET"
                    if !is_in_transaction
                        && let Some(key) = key.strip_prefix(self.redis.key_prefix.as_bytes())
                        && self.agent_key(key).is_some() =>
                {
                    send(&mut redis, &array(b'*', &[b"ECHO", &[mark, key].concat()])).await?;
                    continue;
                }
                b"MULTI" => is_in_transaction = true,
                b"EXEC" | b"DISCARD" | b"RESET" => is_in_transaction = false,
                _ => {}
            }
            send(&mut redis, &command).await?;
        }
    }

    async fn pass_replies(
        self: &Arc<Self>,
        mark: &[u8],
        mut replies: Frames<ReadHalf<Box<dyn Io>>>,
        mut client: WriteHalf<listener::Stream>,
        permit: &ConnectionPermit,
    ) -> io::Result<Infallible> {
        let (pushes, mut pushed) = mpsc::channel::<Vec<u8>>(MAX_UNSENT_PUSHES);
        let mut subscriptions = HashMap::new();
        let account = permit.open_account(OWNER);
        let mut null: &[u8] = b"$-1\r\n";
        loop {
            let reply = tokio::select! {
                reply = replies.next() => reply?,
                Some(push) = pushed.recv() => push.into(),
            };
            // RESET is the one command that succeeds without the password and leaves the connection open.
            if !reply.starts_with(b"-") && !reply.starts_with(b"+RESET") {
                permit.authorize(OWNER).await.map_err(io::Error::other)?;
            }
            if let Some(key) = bulk(&reply).and_then(|(echo, _)| echo.strip_prefix(mark)) {
                // Kept until it has been written, since it pays for its copy.
                let fetched = self.fetch(&account, key).await;
                let answer = match &fetched {
                    Ok(value) => value.as_ref().map_or(null.to_vec(), |value| encode_bulk(value)),
                    Err(error) => {
                        format!("-ERR the agent: {}\r\n", error.to_string().replace(['\r', '\n'], " ")).into()
                    }
                };
                send(&mut client, &answer).await?;
                continue;
            }
            match first_words(&reply) {
                [b"subscribe", name] if let Some(channel) = self.agent_key(name) => {
                    let (started, has_started) = oneshot::channel();
                    let memory = account.reserve(Class::Admission, SUBSCRIPTION_BYTES + name.len()).await;
                    let follow = self.clone().follow(
                        memory.map_err(io::Error::other)?,
                        channel,
                        reply[0],
                        pushes.clone(),
                        started,
                    );
                    subscriptions.insert(name.to_vec(), AbortOnDropHandle::new(tokio::spawn(follow)));
                    drop(has_started.await);
                }
                [b"unsubscribe", name] => drop(subscriptions.remove(name)),
                // Only RESP3 has maps, and a client that asks for it is answered with one.
                _ if reply.starts_with(b"%") => null = b"_\r\n",
                _ => {}
            }
            send(&mut client, &reply).await?;
        }
    }

    async fn fetch(&self, account: &Account, key: &[u8]) -> Result<Option<Bytes>, CacheError> {
        let Some(AgentKey { agent, key }) = self.agent_key(key) else { return Ok(None) };
        cache::get(&*self.router.transport(&agent, AgentService::LiveView)?, account, &key).await
    }

    async fn subscribe(
        &self,
        account: &Account,
        channel: &AgentKey,
    ) -> Result<impl Stream<Item = Result<Bytes, axum::Error>> + use<>, CacheError> {
        cache::subscribe(&*self.router.transport(&channel.agent, AgentService::LiveView)?, account, &channel.key).await
    }

    /// Pushes a channel's notifications, as frames of this `kind`, across the agent's sessions. After a gap it notifies
    /// once, since something may have been missed. `started` is dropped after the first attempt.
    async fn follow(
        self: Arc<Self>,
        memory: Reservation,
        channel: AgentKey,
        kind: u8,
        pushes: mpsc::Sender<Vec<u8>>,
        started: oneshot::Sender<()>,
    ) {
        let mut backoff = RESUBSCRIBE;
        let mut started = Some(started);
        let notify = || pushes.send(array(kind, &[b"message", channel.key.as_bytes(), b""])).map(drop);
        loop {
            let subscribed = self.subscribe(memory.account(), &channel).await;
            let is_first = started.take().is_some();
            if let Ok(mut notifications) = subscribed {
                backoff.reset();
                if !is_first {
                    notify().await;
                }
                while let Some(Ok(_)) = notifications.next().await {
                    notify().await;
                }
            }
            backoff.sleep().await;
        }
    }
}
