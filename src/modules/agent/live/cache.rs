//! What this cluster's Argo CD keeps in Redis about the agent's Applications.

use std::{convert::Infallible, io, time::Duration};

use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::LiveView;
use crate::{
    k8s::object::Key,
    link::argocd::{
        Kind, ObjectId,
        live::{
            ApplicationKey, Counts, Empty, Message, RedisMessage, RedisOutcome, RedisPush, RedisReply, RedisRequest,
            RedisValue, cluster_info_key,
        },
        redis::bulk,
    },
};

/// The principal pings each minute.
const PING_TIMEOUT: Duration = Duration::from_mins(3);
const COUNT_INTERVAL: Duration = Duration::from_secs(10);

impl LiveView<'_> {
    /// The key as this cluster's Argo CD spells it, if it is about one of the agent's Applications.
    fn local_key(&self, key: &str) -> io::Result<String> {
        self.require_enabled().map_err(io::Error::other)?;
        let local = ApplicationKey::parse(key).and_then(|ApplicationKey { prefix, namespace, name, rest }| {
            let on_hub = Key::new(namespace.unwrap_or(&self.principal.namespace), name);
            let ObjectId(_, here) = self.agent.locate(Kind::Application, &on_hub, self.principal);
            let full_name = if here.namespace == self.agent.argocd().namespace {
                name.to_owned()
            } else {
                format!("{}_{name}", here.namespace)
            };
            self.is_own_application(here).then(|| format!("{prefix}{full_name}|{rest}"))
        });
        local.ok_or_else(|| io::Error::other("that key is about no Application of this agent"))
    }

    async fn read(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let reply = self.agent.argocd().redis.connect().await?.call(&[b"GET", key.as_bytes()]).await?;
        Ok(bulk(&reply).map(|(value, _)| value.to_vec()))
    }

    pub async fn answer_from_cache(&self, request: RedisMessage<RedisRequest>) {
        let RedisMessage { uuid, connection_uuid, body } = request;
        let answer = |body| {
            self.link.send_unacked(Message::RedisReply(RedisMessage {
                uuid: uuid.clone(),
                connection_uuid: connection_uuid.clone(),
                body,
            }))
        };
        let problem = |error: Option<&io::Error>| error.map(io::Error::to_string).unwrap_or_default();
        if let Some(get) = body.get {
            let read = async { self.read(&self.local_key(&get.key)?).await }.await;
            let (error, bytes) = (problem(read.as_ref().err()), read.ok().flatten().map(k8s_openapi::ByteString));
            answer(RedisReply {
                get: Some(RedisValue { cache_hit: bytes.is_some(), bytes, error }),
                ..Default::default()
            })
            .await;
        } else if let Some(channel) = body.subscribe.map(|it| it.channel) {
            let subscribe = async || {
                let (key, mut redis) = (self.local_key(&channel)?, self.agent.argocd().redis.connect().await?);
                redis.call(&[b"SUBSCRIBE", key.as_bytes()]).await.map(|_| redis)
            };
            let mut subscribed = subscribe().await;
            let outcome = RedisOutcome { error: problem(subscribed.as_ref().err()) };
            answer(RedisReply { subscribe_response: Some(outcome), ..Default::default() }).await;
            if subscribed.is_err() {
                return;
            }
            self.pinged.lock().insert(connection_uuid.clone(), Instant::now());
            while self.pinged.lock().get(&connection_uuid).is_some_and(|at| at.elapsed() < PING_TIMEOUT) {
                let has_news = match &mut subscribed {
                    Ok(redis) => {
                        timeout(COUNT_INTERVAL, redis.next()).await.map_or(Ok(false), |push| push.map(|_| true))
                    }
                    Err(_) => Err(io::ErrorKind::NotConnected.into()),
                };
                if has_news.is_err() {
                    sleep(Duration::from_secs(1)).await;
                    subscribed = subscribe().await;
                }
                // After a gap, something may have been missed.
                if has_news.unwrap_or(subscribed.is_ok()) {
                    let push = RedisPush { channel_name: channel.clone() };
                    answer(RedisReply { push_from_subscribe: Some(push), ..Default::default() }).await;
                }
            }
            self.pinged.lock().remove(&connection_uuid);
        } else {
            self.pinged.lock().entry(connection_uuid.clone()).and_modify(|at| *at = Instant::now());
            answer(RedisReply { pong: Some(Empty {}), ..Default::default() }).await;
        }
    }

    pub async fn report_counts(&self) -> Infallible {
        let mut told = None;
        loop {
            let stored =
                self.read(&cluster_info_key("https://kubernetes.default.svc")).await.ok().flatten().unwrap_or_default();
            let info: Value =
                serde_json::from_reader(io::Read::take(flate2::read::GzDecoder::new(&stored[..]), 16 << 20))
                    .unwrap_or_default();
            let [apis_count, resources_count] =
                ["apisCount", "resourcesCount"].map(|key| info["cacheInfo"][key].as_i64().unwrap_or_default());
            let applications_count =
                self.agent.stores.applications.matching(|app| self.agent.is_reportable(app)).len() as i64;
            let counts = Counts { applications_count, apis_count, resources_count };
            if told.replace(counts) != Some(counts) {
                self.link.send_unacked(Message::Counts(counts)).await;
            }
            sleep(COUNT_INTERVAL).await;
        }
    }
}
