//! Finding out whether flagship's credential may act as other users, which the proxy needs and the reconcilers do not.

use http::StatusCode;
use serde_json::{Value, json};

use super::health::{json_body, probe_request};
use crate::{
    net::{
        error::TransportError,
        kube_http::{ApiError, headers::IMPERSONATE_USER},
        transport::Transport,
    },
    util::{json::elements, text::truncate},
};

/// Whom a member's audit log shows.
const PROBE_USER: &str = "system:flagship:probe";
const RULES_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";
const MAX_REFUSAL_BYTES: usize = 300;

/// What the member says against impersonation, if anything. It is tried and not just asked about, since a proxy in
/// front, such as Rancher's, refuses what the member's RBAC allows.
pub async fn refusal(transport: &dyn Transport) -> Result<Option<String>, TransportError> {
    let Some(refusal) = refusal_of(transport, PROBE_USER).await? else { return Ok(None) };
    match named_user(transport).await? {
        Some(user) => refusal_of(transport, &user).await,
        None => Ok(Some(refusal)),
    }
}

async fn refusal_of(transport: &dyn Transport, user: &str) -> Result<Option<String>, TransportError> {
    let mut request = probe_request("/version");
    request.headers_mut().extend(user.parse().map(|user| (IMPERSONATE_USER, user)));
    let response = transport.send(request).await?;
    if !matches!(response.status(), StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED) {
        return Ok(None);
    }
    let message = ApiError::from_response(response).await.message;
    // A member that hides its version from that user has taken the request as theirs.
    Ok((!message.contains(&format!("User {user:?} cannot"))).then(|| truncate(&message, MAX_REFUSAL_BYTES)))
}

/// One of the users to whom impersonation has been narrowed, if it has.
async fn named_user(transport: &dyn Transport) -> Result<Option<String>, TransportError> {
    let mut request = probe_request(RULES_REVIEWS);
    *request.method_mut() = http::Method::POST;
    request.headers_mut().insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json"));
    *request.body_mut() = json!({"spec": {"namespace": "default"}}).to_string().into();
    let review = json_body(transport.send(request).await?).await.unwrap_or_default();
    let impersonates_users = |rule: &&Value| {
        elements(rule, "verbs").any(|verb| verb == "impersonate" || verb == "impersonate:user-info")
            && elements(rule, "resources").any(|resource| resource == "users")
    };
    let rules = elements(&review["status"], "resourceRules").filter(impersonates_users);
    Ok(rules.flat_map(|rule| elements(rule, "resourceNames")).find_map(|name| Some(name.as_str()?.to_owned())))
}
