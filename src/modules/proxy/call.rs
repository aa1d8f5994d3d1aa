//! An admitted request, and the requests to members that are made on its behalf.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use serde_json::Value;

use super::{
    Proxy,
    access::{Caller, Grant, Peer},
    audit::Notes,
    json::MAX_OBJECT_BYTES,
};
use crate::{
    members::{Fleet, Member},
    net::{
        error::{Reason, TransportError},
        kube_http::{ApiError, ApiRequest, Body, Request, Resource, Response, headers, read_body},
    },
};

pub struct Call {
    pub proxy: Arc<Proxy>,
    pub peer: Arc<Peer>,
    pub caller: Caller,
    pub grant: Grant,
    /// As it arrived, credentials included.
    pub head: http::request::Parts,
    pub api: ApiRequest,
    pub notes: Arc<Notes>,
}

/// The parts of a request that can be used only once.
pub struct Payload {
    pub body: Body,
    pub upgrade: Option<(&'static str, OnUpgrade)>,
}

impl Call {
    pub fn fleet(&self) -> Result<Arc<Fleet>, ApiError> {
        self.proxy
            .registry
            .fleet()
            .ok_or_else(|| ApiError::unavailable("the members have not been read from the hub yet"))
    }

    /// Counts `cost` against the caller's limit of streams or of requests, for as long as this call lasts.
    pub async fn count(&self, cost: usize) -> Result<(), ApiError> {
        let quotas = &self.proxy.quotas;
        let mut quota = &quotas.requests;
        if self.api.is_long_running() {
            // A caller who leaves that many replies unread gets no more.
            quota.take(&self.caller, 1).await?;
            quota = &quotas.streams;
        }
        quota.take(&self.caller, cost.max(1)).await.map(|place| self.notes.hold(place))
    }

    /// The caller's request with all its harmless headers, for a reply that goes back unchanged.
    pub fn relayed(&self, member: &Member, target: String, body: Body) -> Result<Request, ApiError> {
        let mut relayed = self.head.headers.clone();
        headers::remove_hop_by_hop(&mut relayed);
        headers::remove_if(&mut relayed, |name| {
            matches!(name, "host" | "expect" | "forwarded" | "x-real-ip" | "audit-id" | "sec-websocket-protocol")
                || name.starts_with("x-forwarded-")
                || self.proxy.gatekeeper.is_identity_header(name)
        });
        let subprotocols = headers::items(&self.head.headers, &header::SEC_WEBSOCKET_PROTOCOL);
        let subprotocols: Vec<&str> = subprotocols.filter(|it| !it.starts_with(headers::BEARER_SUBPROTOCOL)).collect();
        if let Some(value) = HeaderValue::try_from(subprotocols.join(", ")).ok().filter(|value| !value.is_empty()) {
            relayed.insert(header::SEC_WEBSOCKET_PROTOCOL, value);
        }
        self.signed(member, self.api.method.clone(), target, relayed, body)
    }

    /// A request of flagship's own making, for a reply that it will read.
    pub fn composed(
        &self,
        member: &Member,
        method: Method,
        target: String,
        accept: &HeaderValue,
    ) -> Result<Request, ApiError> {
        let mut composed = HeaderMap::from_iter([(header::ACCEPT, accept.clone())]);
        // Members name field managers after it.
        composed.extend(self.head.headers.get(header::USER_AGENT).map(|agent| (header::USER_AGENT, agent.clone())));
        self.signed(member, method, target, composed, Body::empty())
    }

    /// The identity goes on last, so that nothing the caller sent can remove or add to it.
    fn signed(
        &self,
        member: &Member,
        method: Method,
        target: String,
        mut headers: HeaderMap,
        body: Body,
    ) -> Result<Request, ApiError> {
        if let Some(identity) = self.caller.identity() {
            identity.impersonate(&member.identity, &self.proxy.config.auth.reserved_prefixes, &mut headers)?;
            if let Ok(address) = HeaderValue::try_from(self.peer.address.ip().to_string()) {
                headers.insert("x-forwarded-for", address);
            }
        } else {
            // The owner's `--as` is between them and the member. Dropping it would act with more rights than asked.
            let asked = self.head.headers.iter().filter(|(name, _)| name.as_str().starts_with("impersonate-"));
            headers.extend(asked.map(|(name, value)| (name.clone(), value.clone())));
        }
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() =
            target.try_into().map_err(|_| ApiError::bad_request("the URL is too long or not valid"))?;
        *request.headers_mut() = headers;
        Ok(request)
    }

    /// Sends a composed request. Anything but success is an error, in the member's own words where it has any.
    pub async fn fetch(&self, member: &Member, request: Request) -> Result<Response, ApiError> {
        let response = exchange(member, request).await?;
        self.notes.relay_warnings(response.headers());
        if response.status().is_success() {
            return Ok(response);
        }
        let error = ApiError::from_response(response).await;
        let lacks_type =
            error.code == StatusCode::NOT_FOUND && error.details.as_ref().is_none_or(|it| it.get("name").is_none());
        if let Some(resource) = self.api.resource.as_ref().filter(|it| lacks_type && !it.group.is_empty())
            && let Some(version) = Box::pin(self.other_version(member, resource)).await
        {
            let message =
                format!("it serves {} as {version}, but not as {}", resource.qualified_plural(), resource.version);
            return Err(ApiError { reason: OTHER_VERSION.to_owned(), ..ApiError::unavailable(message) });
        }
        Err(error)
    }

    /// A member in the middle of an upgrade may have the objects at another version, and so is missed, not just empty.
    async fn other_version(&self, member: &Member, resource: &Resource) -> Option<String> {
        let read = async |version: &str| {
            let path = Resource { version: version.to_owned(), ..resource.clone() }.group_version_path();
            let request = self.composed(member, Method::GET, path.trim_end_matches('/').to_owned(), &JSON).ok()?;
            let body = read_reply(exchange(member, request).await.ok()?.into_body(), MAX_OBJECT_BYTES).await.ok()?;
            serde_json::from_slice::<Value>(&body).ok()
        };
        let group = read("").await?;
        let versions: Vec<&str> =
            group["versions"].as_array()?.iter().filter_map(|it| it["version"].as_str()).take(8).collect();
        for version in versions {
            let has_it = |served: Value| {
                served["resources"].as_array().is_some_and(|all| all.iter().any(|it| it["name"] == *resource.plural))
            };
            if version != resource.version && read(version).await.is_some_and(has_it) {
                return Some(version.to_owned());
            }
        }
        None
    }

    /// Like [`fetch`](Self::fetch), for documents that are small enough to parse whole.
    pub async fn fetch_object(&self, member: &Member, request: Request) -> Result<Value, ApiError> {
        let body = read_reply(self.fetch(member, request).await?.into_body(), MAX_OBJECT_BYTES).await?;
        let object = serde_json::from_slice(&body).ok().filter(Value::is_object);
        object.ok_or_else(|| ApiError::bad_gateway("its reply is not a JSON object"))
    }
}

/// The reason of an error about a member that has a resource, but not at the version that was asked for.
pub const OTHER_VERSION: &str = "OtherVersion";
pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub async fn read_reply(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    read_body(body, limit).await.map_err(|error| ApiError::bad_gateway(error.to_string()))
}

pub async fn exchange(member: &Member, request: Request) -> Result<Response, ApiError> {
    vetted(member.backend.send(request).await?)
}

/// Refuses replies that would mislead the caller.
pub fn vetted(response: Response) -> Result<Response, ApiError> {
    match response.status() {
        // This is about flagship's credential. Passed on, it would make the caller discard theirs.
        StatusCode::UNAUTHORIZED => Err(TransportError::unauthorized().into()),
        StatusCode::SWITCHING_PROTOCOLS => Err(ApiError::bad_gateway("it switched protocols unasked")),
        // Clients would follow it, with their hub credential, to wherever the member likes.
        code if code.is_redirection() && code != StatusCode::NOT_MODIFIED => Err(ApiError::bad_gateway(format!(
            "it answered with a redirect ({}), which is never passed on",
            code.as_u16()
        ))),
        _ => Ok(response),
    }
}

impl From<TransportError> for ApiError {
    fn from(failure: TransportError) -> Self {
        match failure.reason {
            Reason::Unauthorized | Reason::CredentialExpired => Self::bad_gateway(failure.message),
            _ => Self::unavailable(failure.message),
        }
    }
}

/// Names the member that an error is about.
pub fn from_member(member: &Member) -> impl Fn(ApiError) -> ApiError + '_ {
    |error| error.about(format_args!("member {:?}", member.name))
}
