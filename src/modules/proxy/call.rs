//! An admitted request, and the requests to members that are made on its behalf.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use serde_json::Value;

use super::{
    Proxy,
    access::{Caller, Grant, TlsPeer},
    audit::Notes,
    json::MAX_OBJECT_BYTES,
    route::Scope,
    views::View,
};
use crate::{
    members::{Fleet, Member},
    net::{
        error::{Reason, TransportError},
        kube_http::{ApiError, ApiRequest, Body, Request, Resource, Response, headers, read_body},
    },
};

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
/// How many of a group's API versions are searched for a resource.
const MAX_SEARCHED_VERSIONS: usize = 8;

/// A request that has been authenticated and authorized.
pub struct Call {
    pub proxy: Arc<Proxy>,
    pub peer: Arc<TlsPeer>,
    pub caller: Caller,
    pub grant: Grant,
    /// The request's head as it arrived, credentials included.
    pub head: http::request::Parts,
    pub api: ApiRequest,
    pub notes: Arc<Notes>,
}

/// The parts of a request that can be used only once.
pub struct Payload {
    pub body: Body,
    pub upgrade: Option<RequestedUpgrade>,
}

/// An upgrade that the caller has asked for.
pub struct RequestedUpgrade {
    pub protocol: &'static str,
    /// Yields the caller's connection once the 101 has been sent.
    pub connection: OnUpgrade,
}

impl Call {
    /// The registered members right now, or 503 until they are known.
    pub fn fleet(&self) -> Result<Arc<Fleet>, ApiError> {
        self.proxy
            .registry
            .fleet()
            .ok_or_else(|| ApiError::unavailable("the members have not been read from the hub yet"))
    }

    /// The view that the request's scope stands for right now.
    pub fn view(&self) -> Result<View, ApiError> {
        match &self.grant.scope {
            Scope::View(name) => self.proxy.views.get(name, self.fleet()?),
            Scope::AllMembers | Scope::Member(_) => View::of_all(self.fleet()?),
        }
    }

    /// Charges `cost` to the caller's limit of streams or of requests, for as long as this call lasts.
    pub async fn charge(&self, cost: usize) -> Result<(), ApiError> {
        let quotas = &self.proxy.quotas;
        let mut quota = &quotas.requests;
        if self.api.is_long_running() {
            // A caller who leaves that many replies unread gets no more.
            quota.acquire(&self.caller, 1).await?;
            quota = &quotas.streams;
        }
        quota.acquire(&self.caller, cost.max(1)).await.map(|permit| self.notes.hold(permit))
    }

    /// The caller's request with all its harmless headers, for a reply that goes back unchanged.
    pub fn forwarded_request(&self, member: &Member, target: String, body: Body) -> Result<Request, ApiError> {
        let mut forwarded = self.head.headers.clone();
        headers::remove_hop_by_hop(&mut forwarded);
        headers::remove_if(&mut forwarded, |name| {
            matches!(name, "host" | "expect" | "forwarded" | "x-real-ip" | "audit-id" | "sec-websocket-protocol")
                || name.starts_with("x-forwarded-")
                || self.proxy.access.is_identity_header(name)
        });
        let subprotocols = headers::items(&self.head.headers, &header::SEC_WEBSOCKET_PROTOCOL);
        let subprotocols: Vec<&str> =
            subprotocols.filter(|name| !name.starts_with(headers::BEARER_SUBPROTOCOL)).collect();
        if let Some(value) = HeaderValue::try_from(subprotocols.join(", ")).ok().filter(|value| !value.is_empty()) {
            forwarded.insert(header::SEC_WEBSOCKET_PROTOCOL, value);
        }
        self.impersonated(member, self.api.method.clone(), target, forwarded, body)
    }

    /// A request of flagship's own making, for a reply that it will read.
    pub fn new_request(
        &self,
        member: &Member,
        method: Method,
        target: String,
        accept: &HeaderValue,
    ) -> Result<Request, ApiError> {
        let mut headers = HeaderMap::from_iter([(header::ACCEPT, accept.clone())]);
        // Members name field managers after it.
        headers.extend(self.head.headers.get(header::USER_AGENT).map(|agent| (header::USER_AGENT, agent.clone())));
        self.impersonated(member, method, target, headers, Body::empty())
    }

    /// Builds a request that acts as the caller. The identity goes on last, so that nothing the caller sent can remove
    /// or add to it.
    fn impersonated(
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

    /// Sends a request from [`new_request`](Self::new_request). Anything but success is an error, in the member's own
    /// words where it has any.
    pub async fn fetch(&self, member: &Member, request: Request) -> Result<Response, ApiError> {
        let response = exchange(member, request).await?;
        self.notes.relay_warnings(response.headers());
        if response.status().is_success() {
            return Ok(response);
        }
        let error = ApiError::from_response(response).await;
        let lacks_type = error.code == StatusCode::NOT_FOUND
            && error.details.as_ref().is_none_or(|details| details.get("name").is_none());
        if let Some(resource) = self.api.resource.as_ref().filter(|resource| lacks_type && !resource.group.is_empty())
            && let Some(version) = Box::pin(self.other_version(member, resource)).await
        {
            let message =
                format!("it serves {} as {version}, but not as {}", resource.qualified_plural(), resource.version);
            return Err(ApiError::other_api_version(message));
        }
        Err(error)
    }

    /// Another API version at which `member` serves `resource`. A member in the middle of an upgrade may have the
    /// objects there, and is then left out rather than empty.
    async fn other_version(&self, member: &Member, resource: &Resource) -> Option<String> {
        let read = async |version: &str| {
            let path = Resource { version: version.to_owned(), ..resource.clone() }.group_version_path();
            let request = self.new_request(member, Method::GET, path.trim_end_matches('/').to_owned(), &JSON).ok()?;
            let body = read_reply(exchange(member, request).await.ok()?.into_body(), MAX_OBJECT_BYTES).await.ok()?;
            serde_json::from_slice::<Value>(&body).ok()
        };
        let group = read("").await?;
        let versions: Vec<&str> = group["versions"]
            .as_array()?
            .iter()
            .filter_map(|entry| entry["version"].as_str())
            .take(MAX_SEARCHED_VERSIONS)
            .collect();
        for version in versions {
            let has_resource = |served: Value| {
                served["resources"]
                    .as_array()
                    .is_some_and(|all| all.iter().any(|entry| entry["name"] == *resource.plural))
            };
            if version != resource.version && read(version).await.is_some_and(has_resource) {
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

/// Reads a member's whole reply, or fails with 502.
pub async fn read_reply(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    read_body(body, limit).await.map_err(|error| ApiError::bad_gateway(error.to_string()))
}

/// Sends `request` to `member`, and returns any reply that is safe to pass on.
pub async fn exchange(member: &Member, request: Request) -> Result<Response, ApiError> {
    reject_unsafe_response(member.backend.send(request).await?)
}

/// Turns a reply that would mislead the caller into an error.
pub fn reject_unsafe_response(response: Response) -> Result<Response, ApiError> {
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
