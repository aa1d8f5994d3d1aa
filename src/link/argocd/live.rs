//! The events behind Argo CD's live view. Each request has a `uuid`, which its answer repeats.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use super::event::{json, parse};
use crate::link::event_stream::Refusal;

/// Requests for resources and logs have their HTTP method as their type.
pub const METHODS: [&str; 4] = ["GET", "POST", "PATCH", "DELETE"];
/// An Application's managed resources can be much larger than any one object.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 20;
/// The subresources that Argo CD's resource actions use.
pub const PLAIN_SUBRESOURCES: [&str; 3] = ["", "status", "scale"];

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Resource(ResourceRequest),
    ResourceReply(ResourceReply),
    Logs(LogRequest),
    Terminal(TerminalRequest),
    Redis(RedisMessage<RedisRequest>),
    RedisReply(RedisMessage<RedisReply>),
    Counts(Counts),
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ResourceRequest {
    pub uuid: String,
    pub group: String,
    /// With no `resource`, this asks for discovery: of all groups if it is empty too.
    pub version: String,
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub subresource: String,
    pub method: String,
    pub body: Option<ByteString>,
    pub params: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ResourceReply {
    pub uuid: String,
    pub status: u16,
    /// JSON text.
    pub resource: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LogRequest {
    pub uuid: String,
    pub namespace: String,
    pub pod_name: String,
    /// The query's parameters, each with the JSON type that `PodLogOptions` gives it.
    #[serde(flatten)]
    pub options: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TerminalRequest {
    pub uuid: String,
    pub namespace: String,
    pub pod_name: String,
    pub container_name: String,
    pub command: Option<Vec<String>>,
    pub tty: bool,
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisMessage<Body: Default> {
    pub uuid: String,
    /// Subscriptions last for as long as their connection is pinged.
    pub connection_uuid: String,
    pub body: Body,
}

/// One field is set. Go may send the others as null.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct RedisRequest {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub get: Option<RedisKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscribe: Option<RedisChannel>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ping: Option<Empty>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisReply {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub get: Option<RedisValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscribe_response: Option<RedisOutcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub push_from_subscribe: Option<RedisPush>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pong: Option<Empty>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Empty {}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RedisKey {
    pub key: String,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RedisChannel {
    pub channel: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisValue {
    pub bytes: Option<ByteString>,
    pub cache_hit: bool,
    pub error: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct RedisOutcome {
    pub error: String,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RedisPush {
    pub channel_name: String,
}

/// What a member's Argo CD has in its cache.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    pub applications_count: i64,
    pub apis_count: i64,
    pub resources_count: i64,
}

impl Message {
    pub fn uuid(&self) -> Option<&str> {
        match self {
            Self::Resource(ResourceRequest { uuid, .. })
            | Self::ResourceReply(ResourceReply { uuid, .. })
            | Self::Logs(LogRequest { uuid, .. })
            | Self::Terminal(TerminalRequest { uuid, .. })
            | Self::Redis(RedisMessage { uuid, .. })
            | Self::RedisReply(RedisMessage { uuid, .. }) => Some(uuid),
            Self::Counts(_) => None,
        }
    }

    pub fn is_request(&self) -> bool {
        !matches!(self, Self::ResourceReply(_) | Self::RedisReply(_))
    }

    /// The schema, the end of the type, and the payload.
    pub fn encode(&self) -> (&'static str, &'static str, Vec<u8>) {
        match self {
            Self::Resource(it) => {
                ("resource", METHODS.into_iter().find(|&name| name == it.method).unwrap_or("GET"), json(it))
            }
            Self::ResourceReply(it) => ("resource", "response", json(it)),
            Self::Logs(it) => ("containerlog", "GET", json(it)),
            Self::Terminal(it) => ("terminal", "terminal-request", json(it)),
            Self::Redis(it) => ("redis", "redis-request", json(it)),
            Self::RedisReply(it) => ("redis", "redis-response", json(it)),
            Self::Counts(it) => ("clusterCacheInfoUpdate", "cluster-cache-info-update", json(it)),
        }
    }

    /// `None` if the event is not part of the live view.
    pub fn decode(schema: &str, suffix: &str, payload: &[u8]) -> Option<Result<Self, Refusal>> {
        Some(match (schema, suffix) {
            ("resource", "response") => parse(payload).map(Self::ResourceReply),
            ("resource", _) => parse(payload).map(Self::Resource),
            ("containerlog", _) => parse(payload).map(Self::Logs),
            ("terminal", _) => parse(payload).map(Self::Terminal),
            ("redis", "redis-response") => parse(payload).map(Self::RedisReply),
            ("redis", _) => parse(payload).map(Self::Redis),
            ("clusterCacheInfoUpdate", _) => parse(payload).map(Self::Counts),
            _ => return None,
        })
    }
}

/// A Redis key or channel that is about one Application, split around its name: `NAME`, or `NAMESPACE_NAME`.
pub struct ApplicationKey<'a> {
    pub prefix: &'a str,
    pub namespace: Option<&'a str>,
    pub name: &'a str,
    pub rest: &'a str,
}

impl<'a> ApplicationKey<'a> {
    pub fn parse(key: &'a str) -> Option<Self> {
        let prefix =
            ["app|resources-tree|", "app|managed-resources|"].into_iter().find(|prefix| key.starts_with(prefix))?;
        let (full_name, rest) = key[prefix.len()..].split_once('|')?;
        let (namespace, name) =
            full_name.split_once('_').map_or((None, full_name), |(namespace, name)| (Some(namespace), name));
        Some(Self { prefix, namespace, name, rest })
    }
}

/// The key under which Argo CD keeps a cluster's connection state, as gzipped JSON.
pub fn cluster_info_key(server: &str) -> String {
    format!("cluster|info|{server}|1.8.3.gz")
}
