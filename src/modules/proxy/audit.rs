//! One log line and one set of metrics for every request, however it ends, and an Event if those are asked for.

mod bodies;
mod event;
mod notes;
mod sinks;

use std::{
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use hyper::body::{Body as _, Frame, SizeHint};
pub use notes::{Notes, name_list};
pub use sinks::{Config, Sinks};

use self::bodies::CreatedName;
use super::{
    access::{Caller, TlsPeer},
    call::Call,
    route::Scope,
};
use crate::{
    net::{
        kube_http::{ApiError, ApiRequest, Body, Resource, Response, Verb},
        memory::Account,
    },
    util::text::truncate,
};

/// API servers take this header's value as their own ID of the request.
pub const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");

const MAX_LOGGED_METHOD_BYTES: usize = 16;
const MAX_LOGGED_PATH_BYTES: usize = 1024;
const MAX_LOGGED_TEXT_BYTES: usize = 256;

/// The verb in the audit log and in metrics: the API server's, or `connect` for an upgrade that is not a watch.
pub fn logged_verb(api: &ApiRequest) -> &'static str {
    if api.upgrade.is_some() && api.verb != Verb::Watch { "connect" } else { api.verb.as_str() }
}

/// The audit record of one request. It is logged and counted when dropped.
pub struct Audit {
    /// Always of flagship's making, so that no caller can pose as another request.
    pub id: HeaderValue,
    pub caller: Option<Caller>,
    /// The names of the AccessGrants that admitted the caller.
    pub grants: String,
    pub error: Option<String>,
    pub notes: Arc<Notes>,
    sinks: Sinks,
    started: Instant,
    source: IpAddr,
    method: Method,
    uri: Uri,
    user_agent: Option<String>,
    /// The ID that the request came with, as it does through the hub's API server.
    caller_id: Option<String>,
    scope: &'static str,
    verb: &'static str,
    resource: Option<Resource>,
    is_stream: bool,
    is_dry_run: bool,
    /// Set for a create, whose name only its reply tells. It pays for looking there.
    creator: Option<Account>,
    code: Option<StatusCode>,
    body: BodyState,
}

/// How far a reply's body has been sent.
#[derive(Clone, Copy, PartialEq)]
enum BodyState {
    Unfinished,
    Complete,
    Aborted,
}

impl Audit {
    pub fn begin<B>(request: &http::Request<B>, peer: &TlsPeer, sinks: &Sinks) -> Self {
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
        let id = HeaderValue::from_str(id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()));
        let mut id = id.unwrap_or(HeaderValue::from_static(""));
        // Keeps it out of HPACK's tables, where it would push out the headers that do repeat.
        id.set_sensitive(true);
        let text = |name| request.headers().get(name).map(|value| clipped(&String::from_utf8_lossy(value.as_bytes())));
        Self {
            id,
            caller: None,
            grants: String::new(),
            error: None,
            notes: Arc::default(),
            sinks: sinks.clone(),
            started: Instant::now(),
            source: peer.address.ip(),
            method: request.method().clone(),
            uri: request.uri().clone(),
            user_agent: text(header::USER_AGENT),
            caller_id: text(AUDIT_ID),
            scope: "none",
            verb: Verb::of(request.method()).map_or("other", |verb| verb.as_str()),
            resource: None,
            is_stream: false,
            is_dry_run: false,
            creator: None,
            code: None,
            body: BodyState::Unfinished,
        }
    }

    /// Records what the request asks for, once that is known.
    pub fn describe(&mut self, scope: &Scope, api: &ApiRequest) {
        self.scope = if matches!(scope, Scope::Member(_)) { "member" } else { "view" };
        self.verb = logged_verb(api);
        self.is_stream = api.is_long_running();
        self.is_dry_run = self.is_write() && api.query.get("dryRun") == "All";
        self.resource = api.resource.as_ref().map(|resource| Resource {
            group: clipped(&resource.group),
            version: clipped(&resource.version),
            namespace: resource.namespace.as_deref().map(clipped),
            plural: clipped(&resource.plural),
            name: resource.name.as_deref().map(clipped),
            subresource: resource.subresource.as_deref().map(clipped),
            ..Resource::default()
        });
    }

    /// Records what only the bodies of an admitted write tell. Returns the request's `body`, which is as it was.
    pub async fn follow_write(&mut self, call: &Call, body: Body) -> Result<Body, ApiError> {
        let Some(resource) = call.api.resource.as_ref().filter(|_| self.is_write()) else { return Ok(body) };
        match call.api.verb {
            Verb::Create if resource.name.is_none() && !call.api.is_self_review() => {
                self.creator = Some(call.account.clone());
            }
            Verb::Delete | Verb::DeleteCollection if !body.is_end_stream() => {
                let options = Box::pin(bodies::read(call, body)).await?;
                // An API server goes by the query only if the body is empty.
                self.is_dry_run = if options.is_empty() { self.is_dry_run } else { bodies::is_dry_delete(&options) };
                return Ok(options.into());
            }
            Verb::Create if resource.group.is_empty() && resource.subresource.as_deref() == Some("eviction") => {
                let eviction = Box::pin(bodies::read(call, body)).await?;
                self.is_dry_run |= bodies::is_dry_eviction(&eviction);
                return Ok(eviction.into());
            }
            _ => {}
        }
        Ok(body)
    }

    /// Whether it changes an API object, as opposed to reading, or talking to a program.
    fn is_write(&self) -> bool {
        !self.is_stream && !matches!(self.verb, "get" | "list")
    }

    /// Attaches the record to `response`. A stream is logged as it starts, since it may outlive the process. Anything
    /// else is logged at its end.
    pub fn finish(mut self, mut response: Response) -> Response {
        self.code = Some(response.status());
        response.headers_mut().insert(AUDIT_ID, self.id.clone());
        let creator = self.creator.take().filter(|_| response.status().is_success());
        let created = creator.map(|account| CreatedName::new(&account, response.headers()));
        if self.is_stream || response.body().is_end_stream() || response.body().size_hint().exact().is_some() {
            self.body = BodyState::Complete;
            if created.is_none() {
                return response;
            }
        }
        response.map(|body| Body::new(AuditedBody { body, audit: self, created }))
    }

    /// The `outcome` in the log and in metrics.
    fn outcome(&self, lacks_members: bool) -> &'static str {
        match (self.code.map(|code| code.as_u16()), self.body) {
            (_, BodyState::Unfinished) => "cancelled",
            (_, BodyState::Aborted) => "aborted",
            (Some(401 | 403), _) => "denied",
            (Some(400..), _) => "failed",
            // A write is whole, whoever refused the search for its object.
            _ if lacks_members && !self.is_write() => "partial",
            _ => "ok",
        }
    }

    /// Without the query, which for exec holds the command line and often a password.
    fn path(&self) -> String {
        truncate(self.uri.path(), MAX_LOGGED_PATH_BYTES)
    }
}

fn clipped(text: &str) -> String {
    truncate(text, MAX_LOGGED_TEXT_BYTES)
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

impl Drop for Audit {
    fn drop(&mut self) {
        let (members, left_out) = self.notes.member_lists();
        let elapsed = self.started.elapsed();
        let outcome = self.outcome(!left_out.is_empty());
        let caller = self.caller.as_ref();
        let resource = self.resource.as_ref();
        tracing::info!(
            target: "audit",
            user = caller.map_or("", Caller::name),
            impersonator = caller.and_then(Caller::impersonator),
            verb = self.verb,
            resource = resource.map(Resource::qualified_with_subresource).unwrap_or_default(),
            method = truncate(self.method.as_str(), MAX_LOGGED_METHOD_BYTES),
            path = self.path(),
            members,
            left_out = non_empty(&left_out),
            code = self.code.map(|code| code.as_u16()),
            outcome,
            error = self.error.as_deref().map(clipped),
            source = %self.source,
            micros = elapsed.as_micros() as u64,
            audit_id = self.id.to_str().ok(),
            caller_audit_id = self.caller_id,
            groups = caller.and_then(Caller::identity).map(|identity| name_list(&identity.groups, ",")),
            user_agent = self.user_agent,
            grant = non_empty(&self.grants),
            name = resource.filter(|_| self.is_write()).and_then(|resource| resource.name.as_deref()),
            dry_run = self.is_write().then_some(self.is_dry_run),
        );
        self.sinks.send(|| event::of(self, outcome, &members, &left_out));
        let Self { scope, verb, .. } = *self;
        metrics::counter!("flagship_proxy_requests_total", "scope" => scope, "verb" => verb, "outcome" => outcome)
            .increment(1);
        metrics::histogram!("flagship_proxy_request_duration_seconds", "scope" => scope, "verb" => verb)
            .record(elapsed);
    }
}

/// A reply's body that records how it ends.
struct AuditedBody {
    body: Body,
    audit: Audit,
    /// Set while the name of a created object is being looked for.
    created: Option<CreatedName>,
}

impl hyper::body::Body for AuditedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame
            && let Some(name) =
                self.created.as_mut().zip(frame.data_ref()).and_then(|(created, chunk)| created.feed(chunk))
        {
            self.created = None;
            if let Some(resource) = &mut self.audit.resource {
                resource.name = non_empty(&name).map(clipped);
            }
        }
        if let Some(Err(error)) = &frame {
            self.audit.body = BodyState::Aborted;
            self.audit.error = Some(error.to_string());
        } else if frame.is_none() || self.body.is_end_stream() {
            self.audit.body = BodyState::Complete;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.audit.body == BodyState::Complete && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
