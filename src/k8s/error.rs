//! One call to an API server, and the ways in which it fails.

use std::{error::Error, fmt::Display, time::Duration};

use kube::core::Status;

use crate::util::error::{Described, describe};

/// How long one request to an API server may take.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a piece of work against an API server was not done.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// The server answered with an error.
    #[error("{}", message(.0))]
    Api(Box<Status>),
    /// The request could not be sent, or its reply could not be read.
    #[error("{message}")]
    Transport { message: String, source: Described },
    #[error("no answer from the API server within {CALL_TIMEOUT:?}")]
    Timeout,
    /// flagship itself will not do it, and trying again will not change that.
    #[error("{0}")]
    Refused(String),
    /// Something that the work needs is not there yet.
    #[error("{0}")]
    Pending(String),
    /// One step of a larger piece of work failed.
    #[error("{step}: {source}")]
    Step { step: String, source: Described },
}

impl CallError {
    pub fn refused(message: impl Into<String>) -> Self {
        Self::Refused(message.into())
    }

    pub fn pending(message: impl Into<String>) -> Self {
        Self::Pending(message.into())
    }

    /// Names the step that failed, or the object that it was about.
    pub fn in_step(self, step: impl Display) -> Self {
        Self::Step { step: step.to_string(), source: Described::new(self) }
    }

    /// The error itself, without the steps around it.
    pub fn root(&self) -> &Self {
        match self {
            Self::Step { source, .. } => source.downcast_ref().map_or(self, Self::root),
            root => root,
        }
    }

    /// The HTTP status, if the server answered.
    pub fn code(&self) -> Option<u16> {
        match self.root() {
            Self::Api(status) => Some(status.code),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    /// Whether the object was changed or deleted since it was read.
    pub fn is_stale(&self) -> bool {
        self.is_not_found() || self.is_conflict()
    }

    /// Whether the request was made and no answer came.
    pub fn is_unanswered(&self) -> bool {
        matches!(self.root(), Self::Transport { .. } | Self::Timeout)
    }

    /// Whether the same request may well succeed in a moment.
    pub fn is_transient(&self) -> bool {
        match self.root() {
            Self::Api(status) => matches!(status.code, 409 | 429 | 500..),
            Self::Refused(_) => false,
            _ => true,
        }
    }
}

impl From<kube::Error> for CallError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Api(status),
            other => Self::Transport { message: describe(&other), source: Described::new(other) },
        }
    }
}

/// Makes one request to an API server, under a deadline.
pub fn call<T>(request: impl Future<Output = kube::Result<T>>) -> impl Future<Output = Result<T, CallError>> {
    // Boxed, so that work which mostly has no request to make does not keep room for one.
    let request = Box::pin(request);
    async { Ok(tokio::time::timeout(CALL_TIMEOUT, request).await.map_err(|_| CallError::Timeout)??) }
}

/// Like [`describe`], but where the API server gave the cause, that is all that is said.
pub fn describe_kube(error: &(dyn Error + 'static)) -> String {
    let mut chain = std::iter::successors(Some(error), |&error| error.source());
    match chain.find_map(|error| error.downcast_ref()) {
        Some(kube::Error::Api(status)) => message(status).to_owned(),
        _ => describe(error),
    }
}

/// What the server said. To a credential that it rejects, an API server says just one word.
fn message(status: &Status) -> &str {
    match status.message.trim() {
        "Unauthorized" => "the server rejects the credential (Unauthorized); log in again, or replace it",
        message => message,
    }
}

#[test]
fn a_step_is_named_once_and_keeps_the_code_and_the_source() {
    let status = Status::failure("no such Secret", "NotFound").with_code(404);
    let error = CallError::from(kube::Error::Api(status.boxed())).in_step("Secret a/b").in_step("renewing");
    assert!(error.is_not_found() && !error.is_transient() && error.source().is_some());
    assert_eq!(describe(&error), "renewing: Secret a/b: no such Secret");
    assert!(!CallError::refused("no").in_step("any").is_transient());
}
