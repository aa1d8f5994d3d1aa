//! A front for the hub's Redis that fetches what is about an agent's Application from that agent.
//!
//! Every command reaches the real Redis, so its password and the order of replies hold for all of them. A GET that is an
//! agent's goes as an ECHO of a secret mark and the key, and the echo is replaced with the agent's value. A SUBSCRIBE goes
//! as it is, and its confirmation starts one on the agent too.

use std::{collections::HashMap, convert::Infallible, io, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use tokio::{
    io::AsyncWriteExt,
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{Semaphore, mpsc, oneshot},
};
use tokio_util::task::AbortOnDropHandle;

use super::cache;
use crate::{
    k8s::object::Key,
    link::argocd::{
        live::ApplicationKey,
        redis::{Frames, array, bulk, encode_bulk, first_words},
    },
    modules::principal::{Principal, reach::Service},
    net::listener::{Listener, PreAuthLimiter, PreAuthPermit, PreAuthReadLimit},
    util::backoff::Backoff,
};

const MAX_CONNECTIONS: usize = 1024;
/// Of those, the ones that Redis has not accepted a command from.
const MAX_UNAUTHENTICATED: usize = 256;

pub async fn serve(principal: Arc<Principal>, listener: Listener) -> anyhow::Result<Infallible> {
    let (places, pre_auth_limiter) =
        (Arc::new(Semaphore::new(MAX_CONNECTIONS)), PreAuthLimiter::new(MAX_UNAUTHENTICATED));
    loop {
        let (place, (socket, address)) = (places.clone().acquire_owned().await?, listener.accept().await);
        tokio::spawn(serve_connection(principal.clone(), socket, pre_auth_limiter.acquire()).map(move |Err(error)| {
            tracing::debug!(%address, %error, "a Redis connection ended");
            drop(place);
        }));
    }
}

async fn serve_connection(
    principal: Arc<Principal>,
    client: TcpStream,
    pre_auth: PreAuthPermit,
) -> io::Result<Infallible> {
    if principal.config.redis.password_file.is_none() {
        pre_auth.release();
    }
    let redis = principal.config.redis.dial().await;
    let redis = redis.inspect_err(|error| tracing::warn!(%error, "cannot reach principal.redis.address"))?;
    let ((commands, to_client), (replies, to_redis)) = (client.into_split(), redis.into_split());
    let mark = crate::util::digest::random_id().map_err(io::Error::other)?;
    tokio::select! {
        ended = pass_commands(&principal, mark.as_bytes(), Frames::new(pre_auth.limit_reads(commands)), to_redis) => ended,
        ended = pass_replies(&principal, mark.as_bytes(), Frames::new(replies), to_client, &pre_auth) => ended,
        () = pre_auth.evicted.cancelled() => Err(io::Error::other("too many connections have not logged in")),
    }
}

impl Principal {
    /// The agent that has the Application which a key is about, and the key as text.
    fn holder_of<'k>(&self, key: &'k [u8]) -> Option<(String, &'k str)> {
        let key = str::from_utf8(key).ok()?;
        let ApplicationKey { namespace, name, .. } = ApplicationKey::parse(key)?;
        let app = self.stores.applications.get(&Key::new(namespace.unwrap_or(&self.config.argocd_namespace), name))?;
        self.routing.concerned(&app).find_map(|name| self.agent(name)).map(|agent| (agent.name, key))
    }
}

async fn pass_commands(
    principal: &Principal,
    mark: &[u8],
    mut commands: Frames<PreAuthReadLimit<OwnedReadHalf>>,
    mut redis: OwnedWriteHalf,
) -> io::Result<Infallible> {
    let mut is_in_transaction = false;
    loop {
        let command = commands.next().await?;
        let [verb, key] = first_words(&command);
        match &*verb.to_ascii_uppercase() {
            b"GET" if !is_in_transaction && principal.holder_of(key).is_some() => {
                redis.write_all(&array(b'*', &[b"ECHO", &[mark, key].concat()])).await?;
                continue;
            }
            b"MULTI" => is_in_transaction = true,
            b"EXEC" | b"DISCARD" | b"RESET" => is_in_transaction = false,
            _ => {}
        }
        redis.write_all(&command).await?;
    }
}

async fn pass_replies(
    principal: &Arc<Principal>,
    mark: &[u8],
    mut replies: Frames<OwnedReadHalf>,
    mut client: OwnedWriteHalf,
    pre_auth: &PreAuthPermit,
) -> io::Result<Infallible> {
    let ((pushes, mut pushed), mut subscriptions) = (mpsc::channel::<Vec<u8>>(16), HashMap::new());
    let mut null: &[u8] = b"$-1\r\n";
    loop {
        let reply = tokio::select! {
            reply = replies.next() => reply?,
            Some(push) = pushed.recv() => push.into(),
        };
        // RESET is the one command that succeeds without the password and leaves the connection open.
        if !reply.starts_with(b"-") && !reply.starts_with(b"+RESET") {
            pre_auth.release();
        }
        if let Some(key) = bulk(&reply).and_then(|(echo, _)| echo.strip_prefix(mark)) {
            let answer = match fetch(principal, key).await {
                Ok(value) => value.map_or(null.to_vec(), |value| encode_bulk(&value)),
                Err(problem) => format!("-ERR the agent: {}\r\n", problem.replace(['\r', '\n'], " ")).into_bytes(),
            };
            client.write_all(&answer).await?;
            continue;
        }
        match first_words(&reply) {
            [b"subscribe", channel] if let Some((agent, channel)) = principal.holder_of(channel) => {
                let (started, has_started) = oneshot::channel();
                let follow = follow(principal.clone(), agent, channel.to_owned(), reply[0], pushes.clone(), started);
                subscriptions.insert(channel.as_bytes().to_vec(), AbortOnDropHandle::new(tokio::spawn(follow)));
                drop(has_started.await);
            }
            [b"unsubscribe", channel] => drop(subscriptions.remove(channel)),
            // Only RESP3 has maps, and a client that asks for it is answered with one.
            _ if reply.starts_with(b"%") => null = b"_\r\n",
            _ => {}
        }
        client.write_all(&reply).await?;
    }
}

async fn fetch(principal: &Principal, key: &[u8]) -> Result<Option<bytes::Bytes>, String> {
    let Some((agent, key)) = principal.holder_of(key) else { return Ok(None) };
    cache::get(&*principal.reach(&agent, Service::LiveView).map_err(|failure| failure.message)?, key).await
}

/// Outlasts the agent's connections. After a gap it notifies once, since something may have been missed.
async fn follow(
    principal: Arc<Principal>,
    agent: String,
    channel: String,
    kind: u8,
    pushes: mpsc::Sender<Vec<u8>>,
    started: oneshot::Sender<()>,
) {
    let (mut backoff, mut started) = (Backoff::new(Duration::from_millis(500), Duration::from_secs(10)), Some(started));
    let notify = || pushes.send(array(kind, &[b"message", channel.as_bytes(), b""])).map(drop);
    loop {
        let view = principal.reach(&agent, Service::LiveView).map_err(|failure| failure.message);
        let subscribed = async { cache::subscribe(&*view?, &channel).await }.await;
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
