//! What this cluster's Argo CD keeps in Redis about the agent's Applications.

use std::{collections::HashMap, convert::Infallible, io, time::Duration};

use k8s_openapi::ByteString;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::tracking::Tracker;
use crate::{
    k8s::object::Key,
    link::{
        argocd::{
            Kind, ObjectId,
            live::{
                ApplicationKey, Counts, Empty, Message, RedisMessage, RedisOutcome, RedisPush, RedisReply,
                RedisRequest, RedisValue,
            },
            redis::{Connection, bulk},
        },
        event_stream::EventStream,
    },
    modules::agent::{argocd::local::LocalObjects, connect::HubNames},
    net::kube_http::ApiError,
};

/// How long a subscription lasts without a ping. The principal pings each minute.
const PING_TIMEOUT: Duration = Duration::from_mins(3);
/// How often a quiet subscription checks whether it is still pinged.
const PING_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const RESUBSCRIBE_DELAY: Duration = Duration::from_secs(1);
const COUNT_INTERVAL: Duration = Duration::from_secs(10);

/// Why a Redis command was not carried out.
#[derive(Debug, thiserror::Error)]
enum RedisCommandError {
    #[error(transparent)]
    Disabled(#[from] ApiError),
    #[error("that key is about no Application of this agent")]
    ForeignKey,
    #[error(transparent)]
    Call(#[from] io::Error),
}

/// Answers the hub's Redis commands from this cluster's Redis.
pub struct RedisReader<'a> {
    local: &'a LocalObjects,
    tracker: Tracker<'a>,
    stream: &'a EventStream,
    hub: &'a HubNames,
    /// When each of the hub's connections that has a subscription was last pinged.
    last_pings: Mutex<HashMap<String, Instant>>,
}

impl<'a> RedisReader<'a> {
    pub fn new(local: &'a LocalObjects, tracker: Tracker<'a>, stream: &'a EventStream, hub: &'a HubNames) -> Self {
        Self { local, tracker, stream, hub, last_pings: Mutex::default() }
    }

    /// Answers one command. For a subscription, that goes on for as long as its connection is pinged.
    pub async fn answer(&self, request: RedisMessage<RedisRequest>) {
        if let Some(get) = &request.body.get {
            self.answer_get(&request, &get.key).await;
        } else if let Some(subscribe) = &request.body.subscribe {
            self.answer_subscribe(&request, &subscribe.channel).await;
        } else {
            if let Some(last_ping) = self.last_pings.lock().get_mut(&request.connection_uuid) {
                *last_ping = Instant::now();
            }
            self.reply(&request, RedisReply { pong: Some(Empty {}), ..RedisReply::default() }).await;
        }
    }

    /// Tells the principal how much Argo CD has in its cache, whenever that changes.
    pub async fn report_counts(&self) -> Infallible {
        let mut reported = None;
        loop {
            let counts = self.counts().await;
            if reported.as_ref() != Some(&counts) {
                reported = Some(counts.clone());
                self.stream.send_unacked(Message::Counts(counts)).await;
            }
            sleep(COUNT_INTERVAL).await;
        }
    }

    /// The current counts. Those that Redis does not give are zero.
    async fn counts(&self) -> Counts {
        let redis = &self.local.config().redis;
        let stored = self.get(&redis.cluster_info_key("https://kubernetes.default.svc")).await;
        let info = redis.compression.decode(&stored.ok().flatten().unwrap_or_default()).unwrap_or_default();
        Counts {
            applications_count: self.local.synced_applications(|_| true).len() as i64,
            apis_count: info["cacheInfo"]["apisCount"].as_i64().unwrap_or_default(),
            resources_count: info["cacheInfo"]["resourcesCount"].as_i64().unwrap_or_default(),
            server_version: info["serverVersion"].as_str().unwrap_or_default().to_owned(),
        }
    }

    async fn answer_get(&self, request: &RedisMessage<RedisRequest>, hub_key: &str) {
        let prefix = &self.local.config().redis.key_prefix;
        let read = async { self.get(&format!("{prefix}{}", self.local_key(hub_key)?)).await };
        let value = match read.await {
            Ok(bytes) => RedisValue { cache_hit: bytes.is_some(), bytes: bytes.map(ByteString), error: String::new() },
            Err(error) => RedisValue { error: error.to_string(), ..RedisValue::default() },
        };
        self.reply(request, RedisReply { get: Some(value), ..RedisReply::default() }).await;
    }

    async fn answer_subscribe(&self, request: &RedisMessage<RedisRequest>, hub_channel: &str) {
        let subscribed = self.subscribe(hub_channel).await;
        let error = subscribed.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let outcome = RedisOutcome { error };
        self.reply(request, RedisReply { subscribe_response: Some(outcome), ..RedisReply::default() }).await;
        let Ok(redis) = subscribed else { return };

        let mut redis = Some(redis);
        self.last_pings.lock().insert(request.connection_uuid.clone(), Instant::now());
        while self.is_pinged(&request.connection_uuid) {
            if self.wait_for_change(&mut redis, hub_channel).await {
                let push = RedisPush { channel_name: hub_channel.to_owned() };
                self.reply(request, RedisReply { push_from_subscribe: Some(push), ..RedisReply::default() }).await;
            }
        }
        self.last_pings.lock().remove(&request.connection_uuid);
    }

    /// Waits a while on a subscription, and returns whether anything may have been published. A lost subscription is
    /// made anew, which counts as a change since something may have been missed.
    async fn wait_for_change(&self, subscription: &mut Option<Connection>, hub_channel: &str) -> bool {
        if let Some(redis) = subscription {
            match timeout(PING_CHECK_INTERVAL, redis.next()).await {
                Ok(Ok(_published)) => return true,
                Err(_quiet) => return false,
                Ok(Err(_lost)) => {}
            }
        }
        sleep(RESUBSCRIBE_DELAY).await;
        *subscription = self.subscribe(hub_channel).await.ok();
        subscription.is_some()
    }

    fn is_pinged(&self, connection_uuid: &str) -> bool {
        self.last_pings.lock().get(connection_uuid).is_some_and(|last_ping| last_ping.elapsed() < PING_TIMEOUT)
    }

    async fn reply(&self, request: &RedisMessage<RedisRequest>, body: RedisReply) {
        let reply = RedisMessage { uuid: request.uuid.clone(), connection_uuid: request.connection_uuid.clone(), body };
        self.stream.send_unacked(Message::RedisReply(reply)).await;
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, RedisCommandError> {
        let mut redis = self.local.config().redis.connect().await?;
        let reply = redis.call(&[b"GET", key.as_bytes()]).await?;
        Ok(bulk(&reply).map(|(value, _)| value.to_vec()))
    }

    async fn subscribe(&self, hub_channel: &str) -> Result<Connection, RedisCommandError> {
        let channel = self.local_key(hub_channel)?;
        let mut redis = self.local.config().redis.connect().await?;
        redis.call(&[b"SUBSCRIBE", channel.as_bytes()]).await?;
        Ok(redis)
    }

    /// A key or channel as this cluster's Argo CD spells it, if it is about one of the agent's Applications.
    fn local_key(&self, hub_key: &str) -> Result<String, RedisCommandError> {
        self.tracker.require_enabled()?;
        let ApplicationKey { prefix, namespace, name, rest } =
            ApplicationKey::parse(hub_key).ok_or(RedisCommandError::ForeignKey)?;
        let on_hub = Key::new(namespace.unwrap_or(&self.hub.namespace), name);
        let ObjectId(_, here) = self.local.locate(Kind::Application, &on_hub, self.hub);
        let key = if here.namespace == self.local.config().namespace {
            format!("{prefix}{name}|{rest}")
        } else {
            format!("{prefix}{}_{name}|{rest}", here.namespace)
        };
        if self.local.is_synced_application(here) { Ok(key) } else { Err(RedisCommandError::ForeignKey) }
    }
}
