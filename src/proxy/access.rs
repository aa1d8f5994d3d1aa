//! Who is calling, and whether they may use a scope. What they may do inside it is for each member to say.

mod certificates;
mod decisions;
mod hub_gate;
mod refusals;

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
pub use certificates::Peer;
use http::HeaderMap;
pub use hub_gate::HubGate;

use super::{identity::Identity, route::Scope};
use crate::kube_http::{ApiError, Verb, headers::bearer_token};

/// What a request needs: `verb` on the `proxy` subresource of its scope.
pub struct Grant {
    pub scope: Scope,
    pub verb: Verb,
}

#[derive(Clone, PartialEq)]
pub enum Caller {
    /// Members see this identity, by impersonation.
    Known { identity: Arc<Identity>, impersonator: Option<Arc<Identity>> },
    /// The person whose own credentials reach the members.
    Owner,
}

impl Caller {
    pub fn identity(&self) -> Option<&Arc<Identity>> {
        match self {
            Self::Known { identity, .. } => Some(identity),
            Self::Owner => None,
        }
    }

    pub fn name(&self) -> &str {
        self.identity().map_or("(local user)", |identity| &identity.user)
    }

    pub fn impersonator(&self) -> Option<&str> {
        match self {
            Self::Known { impersonator, .. } => Some(&impersonator.as_ref()?.user),
            Self::Owner => None,
        }
    }
}

pub enum Gatekeeper {
    Hub(Box<HubGate>),
    /// Admits whoever has this token, as the owner.
    Token(String),
}

impl Gatekeeper {
    pub async fn authenticate(&self, peer: &Peer, headers: &HeaderMap) -> Result<Caller, ApiError> {
        match self {
            Self::Hub(gate) => gate.authenticate(peer, headers).await,
            Self::Token(token) => {
                verify_slices_are_equal(bearer_token(headers).unwrap_or_default().as_bytes(), token.as_bytes())
                    .map(|()| Caller::Owner)
                    .map_err(|_| ApiError::unauthorized("use the kubeconfig that this run of `flagship local` wrote"))
            }
        }
    }

    pub async fn authorize(&self, caller: &Caller, grant: &Grant) -> Result<(), ApiError> {
        match (self, caller) {
            (Self::Hub(gate), Caller::Known { identity, .. }) => gate.authorize(identity, grant).await,
            (Self::Token(_), Caller::Owner) => Ok(()),
            _ => Err(ApiError::forbidden("the caller was not admitted here")),
        }
    }

    /// Whether a header could carry a credential or an identity, and so must not reach a member.
    pub fn is_identity_header(&self, name: &str) -> bool {
        matches!(name, "authorization" | "cookie")
            || name.starts_with("impersonate-")
            || name.starts_with("x-remote-")
            || matches!(self, Self::Hub(gate) if gate.is_front_proxy_header(name))
    }
}
