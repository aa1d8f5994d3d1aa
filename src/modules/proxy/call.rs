//! An admitted request, and the requests to members that are made on its behalf.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    Proxy,
    access::{Caller, Permission, TlsPeer},
    admission,
    audit::{AUDIT_ID, Notes},
    forward, identity,
    quota::QuotaPermit,
    route::Scope,
    served::served_otherwise,
    slot::Slot,
    views::{View, ViewMember},
};
use crate::{
    api::Names,
    members::{Fleet, Member, grants::Grant},
    net::{
        error::{Reason, TransportError},
        kube_http::{ApiError, ApiRequest, Body, BodyError, Request, Response, headers, read_body_within},
        memory::{Account, Allowance, Class, Exhausted, Reservation},
    },
    util::tree::TreeSize,
};

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
/// How many headers a request usually gains on its way to a member.
const ADDED_HEADERS: usize = 5;

/// The largest reply that is parsed whole, and its largest tree. Discovery of 300 CRDs is a tenth of that, or less.
pub const MAX_DOCUMENT_BYTES: usize = 4 << 20;
const MAX_TREE_BYTES: usize = 16 << 20;

/// A request that has been authenticated and authorized.
pub struct Call {
    pub proxy: Arc<Proxy>,
    pub peer: Arc<TlsPeer>,
    pub caller: Caller,
    pub permission: Permission,
    /// The grants that the caller held when it arrived.
    pub grants: Vec<Arc<Grant>>,
    /// The request's head as it arrived, credentials included.
    pub head: http::request::Parts,
    pub api: ApiRequest,
    /// Pays for every buffer of the request.
    pub account: Account,
    /// Goes to every member.
    pub audit_id: HeaderValue,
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
    /// A copy for work that outlasts the request. It has an account and notes of its own, and holds no quota.
    pub fn detached(&self) -> Self {
        Self {
            proxy: self.proxy.clone(),
            peer: self.peer.clone(),
            caller: self.caller.clone(),
            permission: self.permission.clone(),
            grants: self.grants.clone(),
            head: self.head.clone(),
            api: self.api.clone(),
            account: self.proxy.budget.account(self.account.owner(), &CancellationToken::new()),
            audit_id: self.audit_id.clone(),
            notes: Arc::default(),
        }
    }

    /// The registered members right now, or 503 until they are known.
    pub fn fleet(&self) -> Result<Arc<Fleet>, ApiError> {
        self.proxy
            .registry
            .fleet()
            .ok_or_else(|| ApiError::unavailable("the members have not been read from the hub yet"))
    }

    /// The view that the request's scope stands for right now.
    pub fn view(&self) -> Result<View, ApiError> {
        let fleet = self.fleet()?;
        let mut view = match &self.permission.scope {
            Scope::View(name) => self.proxy.views.get(name, fleet)?,
            Scope::AllMembers => View::of_all(fleet, Names::Plain),
            Scope::Mine => View::of_grants(&self.proxy.grants_of(&self.caller), fleet),
            Scope::Member(name) => {
                View { members: Vec::from_iter(fleet.get(name).map(ViewMember::whole)), fleet, ..View::default() }
            }
        };
        if self.proxy.duplicates.is_some() && !matches!(self.permission.scope, Scope::Member(_)) {
            view.on_request = view.fleet.values().filter(|member| !member.is_routable).map(ViewMember::whole).collect();
        }
        // Only a local proxy has a guard of its own, and it has no ClusterViews.
        Ok(if self.proxy.guard.is_set() { View { guard: self.proxy.guard.clone(), ..view } } else { view })
    }

    /// Admits the call: reserves `bytes` of memory, and charges `cost` to the caller's limit of streams or of requests
    /// for as long as the call lasts.
    pub async fn charge(&self, cost: usize, bytes: usize) -> Result<Reservation, ApiError> {
        // Memory first, so that a call which waits for it holds nothing that running ones may need.
        let memory = self.account.reserve(Class::Admission, bytes).await?;
        let permit = if self.api.is_long_running() {
            // A caller who leaves that many replies unread gets no more.
            self.acquire_requests(1).await?;
            self.proxy.quotas.streams.acquire(&self.caller, cost.max(1)).await?
        } else {
            self.acquire_requests(cost.max(1)).await?
        };
        self.notes.hold(permit);
        Ok(memory)
    }

    /// Takes `cost` units of the caller's limit of requests.
    pub async fn acquire_requests(&self, cost: usize) -> Result<QuotaPermit, ApiError> {
        self.proxy.quotas.requests.acquire_in_turn(&self.caller, cost, &self.account).await
    }

    /// About how much of the caller's text each request to a member repeats: its URL, as built and as encoded, and its
    /// `Accept` and `User-Agent` headers.
    pub fn copied_bytes(&self) -> usize {
        let target = self.head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        // Each member gets its own part of these, and not the whole.
        let replaced = self.api.query.get("resourceVersion").len() + self.api.query.get("continue").len();
        let headers =
            [header::ACCEPT, header::USER_AGENT].map(|name| self.head.headers.get(name).map_or(0, HeaderValue::len));
        2 * target.saturating_sub(replaced) + headers.iter().sum::<usize>()
    }

    /// Reserves `bytes` for something that is kept until the call ends.
    pub async fn retain(&self, bytes: usize) -> Result<(), ApiError> {
        self.account.reserve(Class::Backlog, bytes).await?.keep();
        Ok(())
    }

    /// The caller's request with all its harmless headers, for a reply that goes back unchanged.
    pub fn forwarded_request(&self, member: &Member, target: String, body: Body) -> Result<Request, ApiError> {
        let is_dropped = |name: &str| {
            matches!(name, "host" | "expect" | "forwarded" | "x-real-ip" | "sec-websocket-protocol")
                || name.starts_with("x-forwarded-")
                || self.proxy.access.is_identity_header(name)
        };
        let mut forwarded = HeaderMap::with_capacity(self.head.headers.keys_len() + ADDED_HEADERS);
        for (name, value) in self.head.headers.iter().filter(|(name, _)| !is_dropped(name.as_str())) {
            forwarded.append(name, value.clone());
        }
        headers::remove_hop_by_hop(&mut forwarded);
        let subprotocols = headers::items(&self.head.headers, &header::SEC_WEBSOCKET_PROTOCOL);
        let subprotocols: Vec<&str> =
            subprotocols.filter(|name| !name.starts_with(headers::BEARER_SUBPROTOCOL)).collect();
        if let Some(value) = HeaderValue::try_from(subprotocols.join(", ")).ok().filter(|value| !value.is_empty()) {
            forwarded.insert(header::SEC_WEBSOCKET_PROTOCOL, value);
        }
        let mut request = self.impersonated(member, self.api.method.clone(), target, forwarded, body)?;
        forward::slot(&self.api).size_window(&mut request, &self.account);
        Ok(request)
    }

    /// A request of flagship's own making, for a reply that it will read. Its window is that of [`Slot::SMALL`].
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
        let mut request = self.impersonated(member, method, target, headers, Body::empty())?;
        Slot::SMALL.size_window(&mut request, &self.account);
        Ok(request)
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
        headers.insert(AUDIT_ID, self.audit_id.clone());
        if let Some(identity) = self.caller.identity() {
            identity.impersonate(&member.identity, &self.proxy.config.auth.reserved_prefixes, &mut headers)?;
            // As they are now, since a watch makes requests for hours.
            for group in admission::groups_on(&self.proxy.grants_of(&self.caller), member) {
                identity::add_group(&mut headers, group)?;
            }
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
        let is_conditional = request.headers().contains_key(header::IF_NONE_MATCH);
        let response = exchange(member, request).await?;
        self.account.mark_active();
        self.notes.relay_warnings(response.headers());
        if response.status().is_success() || (is_conditional && response.status() == StatusCode::NOT_MODIFIED) {
            return Ok(response);
        }
        let error = ApiError::from_response(response).await;
        let lacks_type = error.code == StatusCode::NOT_FOUND
            && error.details.as_ref().is_none_or(|details| details.get("name").is_none());
        if let Some(resource) = self.api.resource.as_ref().filter(|resource| lacks_type && !resource.group.is_empty())
            && let Some(mismatch) = Box::pin(served_otherwise(self, member, resource)).await
        {
            return Err(mismatch);
        }
        Err(error)
    }

    /// Like [`fetch`](Self::fetch), for documents that are small enough to parse whole. Whoever keeps the tree while
    /// waiting for anything has to [`retain`](Self::retain) it.
    pub async fn fetch_object(&self, member: &Member, request: Request) -> Result<Value, ApiError> {
        self.read_object(self.fetch(member, request).await?).await
    }

    /// Reads a reply that has to be a small JSON object.
    pub async fn read_object(&self, response: Response) -> Result<Value, ApiError> {
        let mut allowance = Slot::SMALL.allowance(&self.account);
        let body = read_reply(response.into_body(), MAX_DOCUMENT_BYTES, &mut allowance, 0).await?;
        parse_object(&body)
    }
}

/// The memory that [`parse_object`] would take.
pub fn tree_bytes(body: &[u8]) -> Result<usize, ApiError> {
    match TreeSize::of_json(body).map_err(|_| not_an_object())? {
        bytes @ ..=MAX_TREE_BYTES => Ok(bytes),
        _ => Err(ApiError::bad_gateway("its reply would take more than 16 MiB of memory to parse")),
    }
}

/// Parses a member's reply that has to be a JSON object.
pub fn parse_object(body: &[u8]) -> Result<Value, ApiError> {
    tree_bytes(body)?;
    serde_json::from_slice(body).ok().filter(Value::is_object).ok_or_else(not_an_object)
}

fn not_an_object() -> ApiError {
    ApiError::bad_gateway("its reply is not a JSON object")
}

/// Reads a member's whole reply through [`read_body_within`]. What is wrong with it is a 502.
pub async fn read_reply(
    body: Body,
    limit: usize,
    allowance: &mut Allowance,
    other_bytes: usize,
) -> Result<Bytes, ApiError> {
    read_body_within(body, limit, allowance, other_bytes).await.map_err(|error| match error {
        BodyError::Exhausted(error) => error.into(),
        _ => ApiError::bad_gateway(error.to_string()),
    })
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
            Reason::Exhausted => Exhausted.into(),
            _ => Self::unavailable(failure.message),
        }
    }
}

/// Names the member that an error is about.
pub fn from_member(member: &Member) -> impl Fn(ApiError) -> ApiError + '_ {
    |error| error.about(format_args!("member {:?}", member.name))
}
