//! Why a request did not reach a server.

use std::error::Error;

use super::memory::Exhausted;
use crate::util::error::{Described, describe};

/// A request that got no reply from its server. It is shown to callers and in status, so it never holds a credential.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct TransportError {
    pub reason: Reason,
    /// The failed step, its cause, and the remedy where there is one.
    pub message: String,
    source: Option<Described>,
}

/// The kind of a [`TransportError`]. Its name is the reason of a member's `Ready` condition.
#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum Reason {
    /// No connection, or no answer in time.
    Unreachable,
    /// The server's certificate fails verification.
    UntrustedCertificate,
    /// The address is in `members.denied_networks`.
    AddressDenied,
    /// The server answers, but not as a working API server does.
    Unhealthy,
    /// The server rejects flagship's credential.
    Unauthorized,
    /// The server rejects flagship's credential, which is past its end.
    CredentialExpired,
    /// The credential cannot be read.
    InvalidCredential,
    /// The credential is of a kind that flagship refuses to use.
    UnsupportedCredential,
    /// An exec plugin, a credential provider or an OIDC issuer gave no credential.
    LoginFailed,
    /// The member's Secret does not exist.
    SecretNotFound,
    /// The URL cannot be used.
    InvalidServer,
    /// The MemberCluster cannot be used.
    InvalidSpec,
    /// The member has neither a server nor a tunnel.
    NoRoute,
    /// The member's agent is connected to no replica.
    AgentDisconnected,
    /// The member's agent is connected, and offers no tunnel.
    NoTunnel,
    /// The member was deleted or pointed at another server.
    Removed,
    /// This replica has no memory for the request, which says nothing about the server.
    Exhausted,
    /// The agent or replica on the way to the server has no memory for the request.
    Overloaded,
}

impl From<Exhausted> for TransportError {
    fn from(error: Exhausted) -> Self {
        Self::new(Reason::Exhausted, error.to_string())
    }
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl TransportError {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), source: None }
    }

    /// A `step` of connecting or sending that failed with `source`.
    pub fn unreachable(step: &str, source: impl Error + Send + Sync + 'static) -> Self {
        Self::new(Reason::Unreachable, format!("{step}: {}", describe(&source))).caused_by(source)
    }

    /// Keeps the error that the message was made from.
    pub fn caused_by(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Described::new(source)), ..self }
    }

    pub fn unauthorized() -> Self {
        Self::new(Reason::Unauthorized, "it rejects the credential that flagship holds for it; replace that credential")
    }
}

/// Two errors that read the same are the same state of health, whatever their sources.
impl PartialEq for TransportError {
    fn eq(&self, other: &Self) -> bool {
        self.reason == other.reason && self.message == other.message
    }
}
