//! The paths of a view that are not resources: discovery and OpenAPI as the union of the members', version and health.
//!
//! Every request first asks each member, as the caller, which edition of the document it has ([`survey`]). A member
//! that refuses the caller therefore contributes nothing, whatever is cached. The union of a set of editions is then
//! [`fold`]ed from one copy of each, and cached.

mod fold;
mod guarded;
mod openapi;
mod resources;
mod scopes;
mod survey;

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, StatusCode, header};
use serde_json::json;
use tokio::time::timeout;

pub use self::scopes::{Scopes, scopes};
use self::{
    fold::{MergedDocument, Union, fold},
    openapi::{JsonUnion, ProtobufUnion, V2_PROTOBUF, V2_PROTOBUF_ACCEPT},
    resources::{OldestVersion, ResourceUnion},
    survey::{DocumentRequest, LastEditions},
};
use super::fanout::MemberFailure;
use crate::{
    api::{VIEW_MEMBERS_PATH, selects_member},
    modules::proxy::{
        call::{Call, JSON, MAX_DOCUMENT_BYTES},
        route::Scope,
        views::View,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, ApiRequest, Response, Verb, accept::JsonAccept, headers, reply},
        memory::{Allowance, MemoryBudget},
    },
    util::{
        cache::{self, ByteCache, Weighted},
        selector::label_selector,
    },
};

/// The cache, and the largest OpenAPI document, are this many times smaller than the memory budget.
const BUDGET_DIVISOR: usize = 8;
const MAX_OPENAPI_BYTES: usize = 64 << 20;
const EXPECTED_DOCUMENTS: usize = 512;
/// How long a request waits for another that is folding the same document, before it does so itself.
const SHARED_FOLD_TIMEOUT: Duration = Duration::from_secs(20);

/// What a replica remembers of its members' discovery and OpenAPI.
pub struct DiscoveryCache {
    /// By the digest of the request and of every contributing member's edition.
    merged: ByteCache<String, Arc<MergedDocument>>,
    last_editions: LastEditions,
    scopes: scopes::Cache,
    max_openapi_bytes: usize,
}

impl DiscoveryCache {
    pub fn new(budget: &MemoryBudget) -> Self {
        let limit = budget.limit() / BUDGET_DIVISOR;
        Self {
            merged: cache::with_byte_limit(EXPECTED_DOCUMENTS, limit as u64),
            last_editions: LastEditions::default(),
            scopes: scopes::Cache::default(),
            max_openapi_bytes: limit.min(MAX_OPENAPI_BYTES),
        }
    }
}

/// Whether `api` asks which groups or resources there are.
pub fn is_discovery(api: &ApiRequest) -> bool {
    api.resource.is_none() && matches!(api.path.split('/').nth(1), Some("api" | "apis"))
}

/// Answers a path of a view that names no resource.
pub async fn answer(call: &Call, view: &View) -> Result<Response, ApiError> {
    let path = call.api.path.trim_end_matches('/');
    let segments: Vec<&str> = path.split('/').skip(1).collect();
    let is_served = matches!(segments[..], ["version"] | ["api" | "apis", ..] | ["openapi", "v2" | "v3", ..]);
    match segments[..] {
        ["healthz" | "livez" | "readyz", ..] if call.api.verb == Verb::Get => Ok(reply("text/plain", "ok")),
        _ if path == VIEW_MEMBERS_PATH && call.api.verb == Verb::Get => members(call, view),
        _ if !is_served || call.api.verb != Verb::Get => Err(ApiError::not_found(format!(
            "a view does not merge this path; ask one member at /clusters/NAME{}",
            call.api.path
        ))),
        _ if view.members.is_empty() && call.permission.scope == Scope::Mine => Err(ApiError::unavailable(
            "your grants select no member that is in service; `kubectl get accessgrants` on the hub shows why",
        )),
        _ if view.members.is_empty() => Err(ApiError::unavailable(format!(
            "{} has no members; `kubectl get memberclusters,clusterviews` on the hub shows why",
            call.permission.scope
        ))),
        ["openapi", ..] => respond(call, openapi(call, view, path).await?).await,
        ["version"] => {
            let request = DocumentRequest { call, path, accept: JSON, max_bytes: MAX_DOCUMENT_BYTES };
            respond(call, merged(&request, view, OldestVersion::default()).await?).await
        }
        _ => respond(call, resources(call, view, path).await?).await,
    }
}

/// The names of the view's members, or of those whose labels match the query's `labelSelector`.
fn members(call: &Call, view: &View) -> Result<Response, ApiError> {
    let selector = label_selector(call.api.query.get("labelSelector"))
        .ok_or_else(|| ApiError::bad_request("select members with =, !=, in (...), notin (...), KEY or !KEY"))?;
    let members = view.members.iter().filter(|member| selects_member(&selector, &member.name, &member.labels));
    let names: Vec<&str> = members.map(|member| member.name.as_str()).collect();
    Ok(reply("application/json", guarded(json!({"members": names}).to_string(), call.account.clone())))
}

/// A merged document as one caller gets it.
struct Answer {
    document: Arc<MergedDocument>,
    is_partial: bool,
}

async fn resources(call: &Call, view: &View, path: &str) -> Result<Answer, ApiError> {
    let accept = JsonAccept::negotiate(&call.head.headers)?.header;
    let request = DocumentRequest { call, path, accept, max_bytes: MAX_DOCUMENT_BYTES };
    let answer = merged(&request, view, ResourceUnion::guarded(&view.guard)).await?;
    // An old member may not know the aggregated form. All of them know the legacy one.
    if answer.document.has_mixed_forms && request.accept != JSON {
        return merged(&DocumentRequest { accept: JSON, ..request }, view, ResourceUnion::guarded(&view.guard)).await;
    }
    Ok(answer)
}

/// The query is dropped: a `hash` is one member's, and the others would answer it with a redirect.
async fn openapi(call: &Call, view: &View, path: &str) -> Result<Answer, ApiError> {
    let max_bytes = call.proxy.discovery.max_openapi_bytes;
    let mut accepted = headers::items(&call.head.headers, &header::ACCEPT);
    if path == "/openapi/v2" && accepted.any(|choice| choice == V2_PROTOBUF || choice == V2_PROTOBUF_ACCEPT) {
        let accept = HeaderValue::from_static(V2_PROTOBUF_ACCEPT);
        return merged(&DocumentRequest { call, path, accept, max_bytes }, view, ProtobufUnion::new(max_bytes)).await;
    }
    JsonAccept::negotiate(&call.head.headers)?;
    merged(&DocumentRequest { call, path, accept: JSON, max_bytes }, view, JsonUnion::new(max_bytes)).await
}

/// The `union` of what the members that answer the caller have.
async fn merged(request: &DocumentRequest<'_>, view: &View, union: impl Union) -> Result<Answer, ApiError> {
    let call = request.call;
    let mut surveyed = request.survey(&view.members).await?;
    if surveyed.answers.is_empty() {
        surveyed.enforce_policy(call, view.on_member_failure)?;
    }

    let key = request.cache_key(&surveyed.answers, &union.variant());
    let cached = timeout(SHARED_FOLD_TIMEOUT, call.proxy.discovery.merged.get_value_or_guard_async(&key)).await;
    let document = match cached {
        Ok(Ok(cached)) => cached.value,
        missing => {
            let document = Arc::new(Box::pin(fold(request, &surveyed.answers, union)).await?);
            if let (Ok(Err(vacancy)), true) = (missing, document.is_repeatable) {
                drop(vacancy.insert(Weighted { bytes: document.bytes(), value: document.clone() }));
            }
            document
        }
    };

    for (name, error) in &document.left_out {
        let left_out = surveyed.answers.extract_if(.., |answer| answer.member.name == *name);
        surveyed.failures.extend(left_out.map(|answer| MemberFailure { member: answer.member, error: error.clone() }));
    }
    surveyed.enforce_policy(call, view.on_member_failure)?;
    let is_partial = surveyed.left_out().next().is_some();
    Ok(Answer { document, is_partial })
}

async fn respond(call: &Call, Answer { document, is_partial }: Answer) -> Result<Response, ApiError> {
    // A client keeps the warnings along with the body, so a whole reply must not confirm a partial one.
    let tag = format!("\"{}{}\"", document.digest, if is_partial { "-partial" } else { "" });
    let mut response = Response::default();
    if headers::items(&call.head.headers, &header::IF_NONE_MATCH).any(|known| known == tag) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
    } else {
        // The reply may outlast the cache's copy.
        let mut allowance = Allowance::new(&call.account, 0);
        allowance.cover(document.body.len()).await?;
        allowance.shrink_to(document.body.len());
        response = reply(document.content_type, guarded(document.body.clone(), allowance));
    }
    let headers = response.headers_mut();
    headers.extend(HeaderValue::try_from(tag).ok().map(|tag| (header::ETAG, tag)));
    headers.insert(header::VARY, HeaderValue::from_static("Accept"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    Ok(response)
}
