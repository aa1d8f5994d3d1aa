//! Errors as Kubernetes `Status` objects.

use std::{fmt, time::Duration};

use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use super::{Response, read_body, reply};
use crate::{
    net::memory::Exhausted,
    util::{
        text::truncate,
        tree::{TreeSize, parse_json},
    },
};

const MAX_BODY_BYTES: usize = 64 * 1024;
/// The largest tree of a `Status`, and of the details that are kept of it.
pub const MAX_STATUS_TREE_BYTES: usize = 256 << 10;
const MAX_DETAILS_TREE_BYTES: usize = 8 << 10;
const MAX_MESSAGE_BYTES: usize = 2048;
const MAX_REASON_BYTES: usize = 64;

/// A failed request, in the form of a Kubernetes `Status`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: StatusCode,
    /// The `reason` that clients read. flagship itself decides by `code` and `cause`.
    pub reason: String,
    pub message: String,
    pub details: Option<Box<Value>>,
    pub cause: Option<StatusCause>,
}

/// A cause of an [`ApiError`] that calls for its own handling, and that the HTTP status does not tell.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum StatusCause {
    /// The server has the resource, but not at the API version that was asked for.
    OtherApiVersion,
    /// The server has the resource, but namespaced where it was asked for as cluster-scoped, or the other way round.
    OtherScope,
    /// The server has not yet reached the resourceVersion that was asked for.
    ResourceVersionTooLarge,
    /// This replica lacks the memory, which is no fault of any member.
    Exhausted,
}

impl From<Exhausted> for ApiError {
    fn from(error: Exhausted) -> Self {
        Self { cause: Some(StatusCause::Exhausted), ..Self::busy(error.to_string()) }
    }
}

impl StatusCause {
    fn of(status: &Value) -> Option<Self> {
        let causes = status["details"]["causes"].as_array()?;
        let is_too_large = causes.iter().any(|cause| cause["reason"] == "ResourceVersionTooLarge");
        is_too_large.then_some(Self::ResourceVersionTooLarge)
    }
}

macro_rules! constructors {
    ($($name:ident: $code:ident $reason:literal,)*) => {
        $(pub fn $name(message: impl Into<String>) -> Self {
            let message = message.into();
            Self { code: StatusCode::$code, reason: $reason.to_owned(), message, details: None, cause: None }
        })*
    };
}

impl ApiError {
    constructors! {
        bad_request: BAD_REQUEST "BadRequest",
        unauthorized: UNAUTHORIZED "Unauthorized",
        forbidden: FORBIDDEN "Forbidden",
        not_found: NOT_FOUND "NotFound",
        method_not_allowed: METHOD_NOT_ALLOWED "MethodNotAllowed",
        not_acceptable: NOT_ACCEPTABLE "NotAcceptable",
        conflict: CONFLICT "Conflict",
        expired: GONE "Expired",
        too_large: PAYLOAD_TOO_LARGE "RequestEntityTooLarge",
        unsupported_media_type: UNSUPPORTED_MEDIA_TYPE "UnsupportedMediaType",
        invalid: UNPROCESSABLE_ENTITY "Invalid",
        too_many_requests: TOO_MANY_REQUESTS "TooManyRequests",
        bad_gateway: BAD_GATEWAY "InternalError",
        unavailable: SERVICE_UNAVAILABLE "ServiceUnavailable",
        timeout: GATEWAY_TIMEOUT "Timeout",
    }

    /// A 429 that clients try again after a second.
    pub fn busy(message: impl Into<String>) -> Self {
        Self::too_many_requests(message).with_retry_after(Some(Duration::from_secs(1)))
    }

    /// A 503 about a server that has a resource only at another API version.
    pub fn other_api_version(message: impl Into<String>) -> Self {
        Self {
            reason: "OtherVersion".to_owned(),
            cause: Some(StatusCause::OtherApiVersion),
            ..Self::unavailable(message)
        }
    }

    /// A 503 about a server that has a resource only in another scope.
    pub fn other_scope(message: impl Into<String>) -> Self {
        Self { cause: Some(StatusCause::OtherScope), ..Self::unavailable(message) }
    }

    pub fn is_exhausted(&self) -> bool {
        self.cause == Some(StatusCause::Exhausted)
    }

    pub fn with_details(self, details: Value) -> Self {
        Self { details: Some(Box::new(details)), ..self }
    }

    /// How long the server has asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        let seconds = self.details.as_ref()?["retryAfterSeconds"].as_u64()?;
        Some(Duration::from_secs(seconds.min(u32::MAX.into())))
    }

    /// Asks the client to try again after `delay`, if there is one.
    pub fn with_retry_after(mut self, delay: Option<Duration>) -> Self {
        if let Some(delay) = delay {
            self.details.get_or_insert_default()["retryAfterSeconds"] = delay.as_secs().into();
        }
        self
    }

    /// Puts `subject` before the message.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Reads the `Status` in an unsuccessful reply, or makes one if the body is something else.
    pub async fn from_response(response: Response) -> Self {
        let (head, body) = response.into_parts();
        let body = read_body(body, MAX_BODY_BYTES).await.unwrap_or_default();
        let error = Self::from_status(head.status, parse_json(&body, MAX_STATUS_TREE_BYTES).unwrap_or_default());
        error.with_retry_after(super::headers::retry_after(&head.headers))
    }

    /// Reads a server's `Status`, cutting its texts short. A `code` that is no error becomes 502.
    pub fn from_status(code: StatusCode, status: Value) -> Self {
        let phrase = code.canonical_reason().unwrap_or("Error");
        Self {
            code: if code.as_u16() >= 400 { code } else { StatusCode::BAD_GATEWAY },
            reason: status["reason"]
                .as_str()
                .map_or_else(|| phrase.replace(' ', ""), |reason| truncate(reason, MAX_REASON_BYTES)),
            message: truncate(status["message"].as_str().unwrap_or(phrase), MAX_MESSAGE_BYTES),
            details: status
                .get("details")
                .filter(|details| details.is_object() && TreeSize::of_value(details) <= MAX_DETAILS_TREE_BYTES)
                .cloned()
                .map(Box::new),
            cause: StatusCause::of(&status),
        }
    }

    pub fn to_status(&self) -> Value {
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "reason": self.reason, "message": self.message, "code": self.code.as_u16(),
        });
        if let Some(details) = &self.details {
            status["details"] = (**details).clone();
        }
        status
    }

    pub fn into_response(self) -> Response {
        let mut response = reply("application/json", self.to_status().to_string());
        *response.status_mut() = self.code;
        if let Some(delay) = self.retry_after() {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(delay.as_secs()));
        }
        response
    }
}

#[test]
fn a_cause_comes_from_the_details_and_never_from_the_reason() {
    let cause = |status| ApiError::from_status(StatusCode::GATEWAY_TIMEOUT, status).about("member").cause;
    let too_large = json!({"details": {"causes": [{"reason": "Other"}, {"reason": "ResourceVersionTooLarge"}]}});
    assert_eq!(cause(too_large), Some(StatusCause::ResourceVersionTooLarge));
    assert_eq!(cause(json!({"reason": "OtherVersion", "details": 1})), None);
    assert_eq!(ApiError::other_api_version("").to_status()["reason"], "OtherVersion");
}
