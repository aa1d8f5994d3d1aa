//! The ways in which an agent is refused, and their gRPC codes.

use std::net::IpAddr;

use tonic::{Code, Status};

use crate::{
    api::AgentMode,
    k8s::error::CallError,
    modules::principal::{blocklist::BLOCKLIST, config::AuthMethod},
};

/// Why a login or a token is not accepted. The message is shown to the caller.
#[derive(Debug, thiserror::Error)]
pub enum AuthError {
    #[error("the principal has not read the hub yet")]
    NotSynced,
    #[error("this principal takes only the method {}", .0.as_str())]
    WrongMethod(AuthMethod),
    #[error("{0:?} is not an agent here; create a MemberCluster of that name with spec.agent")]
    UnknownAgent(String),
    #[error("the agent {agent} must run in {} mode", .mode.as_str())]
    WrongMode { agent: String, mode: AgentMode },
    #[error("the agent cannot be registered: {0}")]
    Registration(CallError),
    #[error("the agent was removed or changed; log in again")]
    AgentChanged,

    #[error("present a current client certificate from an enrolment or principal.tls.client_ca_file")]
    NoCertificate,
    #[error("present the certificate of this member's current enrolment")]
    NotEnrolled,
    #[error("the client certificate is another agent's")]
    ForeignCertificate,
    #[error("the client certificate is listed in {BLOCKLIST}")]
    Blocklisted,
    #[error("the client certificate does not match principal.auth.pattern")]
    NoNameInCertificate,

    #[error("{0} is not in principal.auth.trusted_proxies")]
    UntrustedProxy(IpAddr),
    #[error("the identity header is missing or does not match principal.auth.pattern")]
    NoNameInHeader,

    #[error("the name or password is wrong")]
    WrongPassword,
    #[error("too many logins are being checked; try again shortly")]
    TooManyLogins,

    #[error("the token is missing, expired or of the wrong kind; log in again")]
    InvalidToken,
    #[error("the principal has no signing key yet")]
    NoSigningKey,
    #[error("the token cannot be signed")]
    Signing(#[source] jsonwebtoken::errors::Error),
}

/// Stock agents retry without a pause after Canceled, InvalidArgument or FailedPrecondition, so none is used here.
impl From<AuthError> for Status {
    fn from(error: AuthError) -> Self {
        let code = match error {
            AuthError::NotSynced | AuthError::Registration(_) | AuthError::NoSigningKey | AuthError::Signing(_) => {
                Code::Unavailable
            }
            AuthError::WrongMode { .. } => Code::PermissionDenied,
            AuthError::TooManyLogins => Code::ResourceExhausted,
            _ => Code::Unauthenticated,
        };
        Self::new(code, error.to_string())
    }
}
