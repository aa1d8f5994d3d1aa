//! Why a request is not approved. The names of the reasons appear in conditions, Events and metrics.

use strum::IntoStaticStr;

use crate::util::single_flight::CachedError;

#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    /// The request is wrong, or the inventory contradicts it.
    #[error("{message}")]
    Mismatch { reason: MismatchReason, message: String },
    /// The inventory cannot say yet, so asking again may help.
    #[error("{message}")]
    Unknown { reason: UnknownReason, message: String },
}

#[derive(Clone, Copy, Debug, IntoStaticStr, PartialEq)]
pub enum MismatchReason {
    NotANode,
    WrongUsages,
    TooLongLived,
    MalformedRequest,
    WeakKey,
    WrongSubject,
    WrongNameKind,
    ForeignName,
    ForeignAddress,
}

#[derive(Clone, Copy, Debug, IntoStaticStr, PartialEq)]
pub enum UnknownReason {
    NoInventory,
    InventoryUnavailable,
    NodeNotFound,
    UnknownAddress,
}

impl Rejection {
    pub fn mismatch(reason: MismatchReason, message: impl Into<String>) -> Self {
        Self::Mismatch { reason, message: message.into() }
    }

    pub fn unknown(reason: UnknownReason, message: impl Into<String>) -> Self {
        Self::Unknown { reason, message: message.into() }
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::Mismatch { reason, .. } => reason.into(),
            Self::Unknown { reason, .. } => reason.into(),
        }
    }
}

impl From<CachedError> for Rejection {
    fn from(error: CachedError) -> Self {
        Self::unknown(UnknownReason::InventoryUnavailable, error.message)
    }
}
