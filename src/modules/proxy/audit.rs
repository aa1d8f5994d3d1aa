//! One log line and one set of metrics for every request, however it ends.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use hyper::body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;

use super::{
    access::{Caller, TlsPeer},
    quota::QuotaPermit,
    route::Scope,
};
use crate::{
    net::kube_http::{ApiRequest, Body, Response, Verb, headers::warning},
    util::text::truncate,
};

/// How many `Warning` headers a reply may have, since clients limit the size of headers.
const MAX_WARNINGS: usize = 24;
/// How many of those may be members' own.
const MAX_MEMBER_WARNINGS: usize = 8;
const MAX_MEMBER_WARNING_BYTES: usize = 1024;
const MAX_NAME_LIST_BYTES: usize = 2000;
const MAX_LOGGED_METHOD_BYTES: usize = 16;
const MAX_LOGGED_PATH_BYTES: usize = 1024;
const MAX_LOGGED_ERROR_BYTES: usize = 256;

/// What the code that serves a request has to tell the audit log and the caller.
#[derive(Default)]
pub struct Notes(Mutex<NotesInner>);

#[derive(Default)]
struct NotesInner {
    members: BTreeSet<String>,
    left_out: BTreeSet<String>,
    warnings: Vec<HeaderValue>,
    permit: Option<QuotaPermit>,
}

impl Notes {
    /// Keeps `permit` for as long as the notes last, which is until both the reply's body and any task that works for
    /// it are gone.
    pub fn hold(&self, permit: QuotaPermit) {
        self.0.lock().permit = Some(permit);
    }

    /// Records the members that the reply comes from.
    pub fn served_by<'a>(&self, members: impl IntoIterator<Item = &'a str>) {
        self.0.lock().members = members.into_iter().map(str::to_owned).collect();
    }

    /// Records a member that the reply lacks.
    pub fn left_out(&self, member: &str) {
        self.0.lock().left_out.insert(member.to_owned());
    }

    /// Adds a `Warning` header to the reply.
    pub fn warn(&self, text: &str) {
        self.add_warning(warning(text), MAX_WARNINGS);
    }

    /// Passes on a member's own warnings, such as those about deprecated versions, leaving room for ours.
    pub fn relay_warnings(&self, headers: &HeaderMap) {
        for value in headers.get_all(header::WARNING).iter().filter(|value| value.len() <= MAX_MEMBER_WARNING_BYTES) {
            self.add_warning(value.clone(), MAX_MEMBER_WARNINGS);
        }
    }

    /// Moves the warnings of `other` here.
    pub fn take_warnings_from(&self, other: &Self) {
        for value in other.take_warnings() {
            self.add_warning(value, MAX_MEMBER_WARNINGS);
        }
    }

    fn add_warning(&self, value: HeaderValue, limit: usize) {
        let warnings = &mut self.0.lock().warnings;
        if warnings.len() < limit && !warnings.contains(&value) {
            warnings.push(value);
        }
    }

    pub fn take_warnings(&self) -> Vec<HeaderValue> {
        std::mem::take(&mut self.0.lock().warnings)
    }
}

/// Joins names with `separator`, and counts those that would make the text too long.
pub fn name_list(names: impl IntoIterator<Item = impl AsRef<str>>, separator: &str) -> String {
    let mut text = String::new();
    let mut omitted = 0;
    for name in names {
        match text.len() {
            0 => text += name.as_ref(),
            1..MAX_NAME_LIST_BYTES => text.extend([separator, name.as_ref()]),
            _ => omitted += 1,
        }
    }
    if omitted > 0 { format!("{text} and {omitted} more") } else { text }
}

/// The verb in the audit log and in metrics: the API server's, or `connect` for an upgrade that is not a watch.
pub fn logged_verb(api: &ApiRequest) -> &'static str {
    if api.upgrade.is_some() && api.verb != Verb::Watch { "connect" } else { api.verb.as_str() }
}

/// The audit record of one request. It is logged and counted when dropped.
pub struct Audit {
    pub caller: Option<Caller>,
    pub error: Option<String>,
    pub notes: Arc<Notes>,
    started: Instant,
    source: IpAddr,
    method: Method,
    uri: Uri,
    scope: &'static str,
    verb: &'static str,
    resource: String,
    is_stream: bool,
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
    pub fn begin<B>(request: &http::Request<B>, peer: &TlsPeer) -> Self {
        Self {
            caller: None,
            error: None,
            notes: Arc::default(),
            started: Instant::now(),
            source: peer.address.ip(),
            method: request.method().clone(),
            uri: request.uri().clone(),
            scope: "none",
            verb: Verb::of(request.method()).map_or("other", |verb| verb.as_str()),
            resource: String::new(),
            is_stream: false,
            code: None,
            body: BodyState::Unfinished,
        }
    }

    /// Records what the request asks for, once that is known.
    pub fn describe(&mut self, scope: &Scope, api: &ApiRequest) {
        self.scope = if matches!(scope, Scope::Member(_)) { "member" } else { "view" };
        self.verb = logged_verb(api);
        self.is_stream = api.is_long_running();
        if let Some(resource) = &api.resource {
            self.resource = resource.qualified_plural();
            self.resource.extend(resource.subresource.iter().flat_map(|subresource| ["/", subresource]));
        }
    }

    /// Attaches the record to `response`. A stream is logged as it starts, since it may outlive the process. Anything
    /// else is logged at its end.
    pub fn finish(mut self, response: Response) -> Response {
        self.code = Some(response.status());
        let is_complete = response.body().is_end_stream() || response.body().size_hint().exact().is_some();
        if self.is_stream || is_complete {
            self.body = BodyState::Complete;
            return response;
        }
        response.map(|body| Body::new(AuditedBody { body, audit: self }))
    }

    /// The `outcome` in the log and in metrics.
    fn outcome(&self, is_partial: bool) -> &'static str {
        match (self.code.map(|code| code.as_u16()), self.body) {
            (_, BodyState::Unfinished) => "cancelled",
            (_, BodyState::Aborted) => "aborted",
            (Some(401 | 403), _) => "denied",
            (Some(400..), _) => "failed",
            _ if is_partial => "partial",
            _ => "ok",
        }
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        let notes = self.notes.0.lock();
        let elapsed = self.started.elapsed();
        let outcome = self.outcome(!notes.left_out.is_empty());
        let caller = self.caller.as_ref();
        tracing::info!(
            target: "audit",
            user = caller.map_or("", Caller::name),
            impersonator = caller.and_then(Caller::impersonator),
            verb = self.verb,
            resource = self.resource,
            method = truncate(self.method.as_str(), MAX_LOGGED_METHOD_BYTES),
            // Without the query, which for exec holds the command line and often a password.
            path = truncate(self.uri.path(), MAX_LOGGED_PATH_BYTES),
            members = name_list(&notes.members, ","),
            left_out = Some(name_list(&notes.left_out, ",")).filter(|names| !names.is_empty()),
            code = self.code.map(|code| code.as_u16()),
            outcome,
            error = self.error.as_deref().map(|error| truncate(error, MAX_LOGGED_ERROR_BYTES)),
            source = %self.source,
            micros = elapsed.as_micros() as u64,
        );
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
}

impl hyper::body::Body for AuditedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Err(error)) = &frame {
            self.audit.body = BodyState::Aborted;
            self.audit.error = Some(error.to_string());
        } else if frame.is_none() || self.body.is_end_stream() {
            self.audit.body = BodyState::Complete;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.audit.body == BodyState::Complete
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
