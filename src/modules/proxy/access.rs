//! Who is calling, and whether they may use a scope. What they may do inside it is for each member to say.

mod certificates;
mod decisions;
mod delegated;
pub mod jwt;
mod refusals;

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
pub use certificates::TlsPeer;
pub use delegated::DelegatedAuth;
use http::HeaderMap;

use super::{identity::Identity, route::Scope};
use crate::net::kube_http::{ApiError, ApiRequest, Verb, headers::bearer_token};

/// What a request needs on the hub: `verb` on the `proxy` subresource of its scope.
#[derive(Clone)]
pub struct Permission {
    pub scope: Scope,
    pub verb: Verb,
}

impl Permission {
    /// The permission that `api` needs in `scope`. The verb follows the method, except that upgrades need `create` and
    /// self-subject reviews need `get`.
    pub fn needed_for(scope: Scope, api: &ApiRequest) -> Self {
        let verb = match api.verb {
            _ if api.upgrade.is_some() => Verb::Create,
            _ if api.is_self_review() => Verb::Get,
            Verb::List | Verb::Watch => Verb::Get,
            Verb::DeleteCollection => Verb::Delete,
            verb => verb,
        };
        Self { scope, verb }
    }
}

/// Who an authenticated request comes from.
#[derive(Clone, PartialEq)]
pub enum Caller {
    /// A user of the hub, whom members see by impersonation. With `kubectl --as`, `impersonator` is the real caller.
    Known { identity: Arc<Identity>, impersonator: Option<Arc<Identity>> },
    /// The user of a local proxy, whose own credentials reach the members.
    Owner,
}

impl Caller {
    /// Whose quota and share of memory the caller uses. Impersonating others gives nobody more.
    pub fn payer(&self) -> &str {
        self.impersonator().unwrap_or(self.name())
    }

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

/// How the proxy authenticates and authorizes callers.
pub enum AccessControl {
    /// Leaves both to the hub.
    Hub(Box<DelegatedAuth>),
    /// Admits whoever has this token, as the owner.
    Token(String),
}

impl AccessControl {
    pub async fn authenticate(&self, peer: &TlsPeer, headers: &HeaderMap) -> Result<Caller, ApiError> {
        match self {
            Self::Hub(auth) => auth.authenticate(peer, headers).await,
            Self::Token(token) => {
                verify_slices_are_equal(bearer_token(headers).unwrap_or_default().as_bytes(), token.as_bytes())
                    .map(|()| Caller::Owner)
                    .map_err(|_| ApiError::unauthorized("use the kubeconfig that this run of `flagship local` wrote"))
            }
        }
    }

    pub async fn authorize(&self, caller: &Caller, permission: &Permission) -> Result<(), ApiError> {
        match (self, caller) {
            (Self::Hub(auth), Caller::Known { identity, .. }) => auth.authorize(identity, permission).await,
            (Self::Token(_), Caller::Owner) => Ok(()),
            _ => Err(ApiError::forbidden("the caller was not admitted here")),
        }
    }

    /// Whether the hub's RBAC lets `caller` read in `scope`. Unlike a refused request, a no does not count against them.
    pub async fn may_read(&self, caller: &Caller, scope: &Scope) -> Result<bool, ApiError> {
        match (self, caller) {
            (Self::Hub(auth), Caller::Known { identity, .. }) => auth.may_read(identity, scope).await,
            _ => Ok(*caller == Caller::Owner),
        }
    }

    /// Whether a header could carry a credential or an identity, and so must not reach a member.
    pub fn is_identity_header(&self, name: &str) -> bool {
        matches!(name, "authorization" | "cookie")
            || name.starts_with("impersonate-")
            || name.starts_with("x-remote-")
            || matches!(self, Self::Hub(auth) if auth.is_front_proxy_header(name))
    }
}

#[cfg(test)]
mod tests {
    use http::Method;
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::modules::proxy::audit::logged_verb;

    const METHODS: &[&str] = &["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"];
    const CONNECTIONS: &[&str] = &["Upgrade", "keep-alive, upgrade", "close", ""];
    const PROTOCOLS: &[&str] = &["websocket", "WebSocket", "SPDY/3.1", "h2c", ""];
    const PATH: &str = "/(api/v1|apis/apps/v1|version)(/watch)?(/namespaces/n)?\
        (/(secrets|pods)(/p(/(exec|attach|portforward|proxy|log|status|scale|eviction|console)(/x)?)?)?)?";

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, ..crate::util::seeded() })]

        #[test]
        fn no_header_changes_what_an_ordinary_request_needs_or_is_logged_as(
            method in select(METHODS),
            connection in select(CONNECTIONS),
            protocol in select(PROTOCOLS),
            path in PATH,
            query in "(watch=1|watch=0)?",
        ) {
            let method: Method = method.parse().unwrap();
            let Ok(plain) = ApiRequest::parse(&method, &path, &query) else { return Ok(()) };
            let headers = [("connection", connection), ("upgrade", protocol)];
            let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            let api = plain.clone().with_upgrade(&headers);
            let needed = Permission::needed_for(Scope::AllMembers, &api).verb;

            if api.upgrade.is_some() {
                let is_stream = ["/exec", "/attach", "/portforward", "/proxy"].iter().any(|name| path.contains(name));
                let is_readable_stream = api.verb == Verb::Watch || path.contains("/log") || path.starts_with("/apis/");
                let may_get = is_stream || is_readable_stream;
                prop_assert!(method == Method::POST && is_stream || method == Method::GET && may_get);
                prop_assert!(api.verb == Verb::Watch || api.resource.as_ref().unwrap().subresource.is_some());
                prop_assert!(needed == Verb::Create && api.is_long_running());
                prop_assert_eq!(logged_verb(&api), if api.verb == Verb::Watch { "watch" } else { "connect" });
            } else {
                prop_assert_eq!(&api, &plain);
                prop_assert_eq!(needed, Verb::of(&method).unwrap());
                prop_assert_eq!(logged_verb(&api), plain.verb.as_str());
            }
        }
    }
}
