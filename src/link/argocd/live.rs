//! The events behind Argo CD's live view. Each request has a `uuid`, which its answer repeats.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use super::event::{json, parse, parse_tree};
use crate::{api::is_dns_name, link::event_stream::Refusal};

/// The HTTP methods of requests for resources and logs. Such an event has its method as its type.
pub const METHODS: [&str; 4] = ["GET", "POST", "PATCH", "DELETE"];
/// The largest payload of the live view. An Application's managed resources can be much larger than any one object.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 20;
/// The subresources that Argo CD's resource actions use.
pub const PLAIN_SUBRESOURCES: [&str; 3] = ["", "status", "scale"];

/// The `resource` of a request, which only our agent knows, for a document that describes the API server. Its `name` is
/// the document's path, its parameter `accept` the media type, and the answer is in base64.
pub const DOCUMENT: &str = "flagship.dev/document";

/// Whether a path is that of the API server's version or of its OpenAPI.
pub fn is_document(path: &str) -> bool {
    let is_group_version = |rest: &str| rest.split('/').all(is_dns_name);
    matches!(path, "/version" | "/openapi/v2" | "/openapi/v3")
        || path.strip_prefix("/openapi/v3/").is_some_and(is_group_version)
}

/// A request of the live view, or an answer.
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

/// A call to the member's API server.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ResourceRequest {
    pub uuid: String,
    pub group: String,
    /// The API version. With no `resource`, the request is for discovery: of all groups if this is empty too.
    pub version: String,
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub subresource: String,
    pub method: String,
    pub body: Option<ByteString>,
    pub params: Option<BTreeMap<String, String>>,
}

/// The answer to a [`ResourceRequest`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ResourceReply {
    pub uuid: String,
    pub status: u16,
    /// The object or a `Status`, as JSON text.
    pub resource: String,
}

/// A request for a container's log, which the agent sends on a call of its own.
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

/// A request for a terminal in a container, which the agent relays on a call of its own.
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

/// A request to the member's Redis, or an answer.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisMessage<Body: Default> {
    pub uuid: String,
    /// The id of Argo CD's connection. Subscriptions last for as long as their connection is pinged.
    pub connection_uuid: String,
    pub body: Body,
}

/// A Redis command. One field is set, and Go may send the others as null.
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

/// The answer to a [`RedisRequest`], or news from a subscription. One field is set.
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

/// The body of a ping or a pong.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Empty {}

/// The key of a `GET`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RedisKey {
    pub key: String,
}

/// The channel of a `SUBSCRIBE`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RedisChannel {
    pub channel: String,
}

/// The result of a `GET`. `error` is empty if it succeeded.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisValue {
    pub bytes: Option<ByteString>,
    pub cache_hit: bool,
    pub error: String,
}

/// The result of a `SUBSCRIBE`. `error` is empty if it succeeded.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct RedisOutcome {
    pub error: String,
}

/// A notice that something was published on a channel.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RedisPush {
    pub channel_name: String,
}

/// What a member's Argo CD has in its cache.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    pub applications_count: i64,
    pub apis_count: i64,
    pub resources_count: i64,
    /// Only our agent gives it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub server_version: String,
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
            Self::Resource(request) => {
                let method = METHODS.into_iter().find(|&name| name == request.method).unwrap_or("GET");
                ("resource", method, json(request))
            }
            Self::ResourceReply(reply) => ("resource", "response", json(reply)),
            Self::Logs(request) => ("containerlog", "GET", json(request)),
            Self::Terminal(request) => ("terminal", "terminal-request", json(request)),
            Self::Redis(request) => ("redis", "redis-request", json(request)),
            Self::RedisReply(reply) => ("redis", "redis-response", json(reply)),
            Self::Counts(counts) => ("clusterCacheInfoUpdate", "cluster-cache-info-update", json(counts)),
        }
    }

    /// The message in a payload, or `None` if the event is not part of the live view.
    pub fn decode(schema: &str, suffix: &str, payload: &[u8]) -> Option<Result<Self, Refusal>> {
        Some(match (schema, suffix) {
            ("resource", "response") => parse(payload).map(Self::ResourceReply),
            ("resource", _) => parse_tree(payload).map(Self::Resource),
            ("containerlog", _) => parse_tree(payload).map(Self::Logs),
            ("terminal", _) => parse_tree(payload).map(Self::Terminal),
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
        Some(match full_name.split_once('_') {
            Some((namespace, name)) => Self { prefix, namespace: Some(namespace), name, rest },
            None => Self { prefix, namespace: None, name: full_name, rest },
        })
    }
}
