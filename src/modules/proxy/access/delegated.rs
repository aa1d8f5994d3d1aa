//! Delegated authentication and authorization: the hub decides, through TokenReviews and SubjectAccessReviews.

use std::{
    fmt::Debug,
    net::IpAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use aws_lc_rs::digest::{SHA256, digest};
use futures::{StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewStatus},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Resource, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Caller, Permission, certificates,
    certificates::{Authorities, TlsPeer},
    decisions::{Decision, Decisions},
    jwt::Issuers,
    refusals::Refusals,
};
use crate::{
    k8s::{error::call, hub::Hub},
    modules::proxy::{
        config::AuthConfig,
        identity::{AUTHENTICATED, Identity, IdentityHeaders},
        route::{GROUP, Scope},
    },
    net::kube_http::{ApiError, Verb, headers},
    runtime::supervisor::Supervisor,
};

/// How many reviews may be open at once, counted apart for renewals of a grant and for first reviews. So a flood of
/// made-up tokens burdens neither the hub nor callers who are already at work.
const MAX_OPEN_REVIEWS: usize = 32;
/// How long a review waits to start. It is longer than a call to the hub can take, so that a stalled hub reads as 503
/// rather than as overload.
const REVIEW_QUEUE_TIMEOUT: Duration = Duration::from_secs(6);
const MAX_IMPERSONATED_VALUES: usize = 512;
/// How many of those are reviewed at once.
const MAX_PARALLEL_REVIEWS: usize = 4;
/// How long the hub's answer on `/readyz` is reused.
const READINESS_TTL: Duration = Duration::from_millis(250);

static IMPERSONATION: LazyLock<IdentityHeaders> = LazyLock::new(|| IdentityHeaders {
    user: vec![headers::IMPERSONATE_USER],
    uid: vec![headers::IMPERSONATE_UID],
    groups: vec![headers::IMPERSONATE_GROUP],
    extra_prefixes: vec![headers::IMPERSONATE_EXTRA.to_owned()],
});

/// The resource attributes of one SubjectAccessReview.
#[derive(Clone, Default, Eq, Hash, PartialEq)]
struct ResourceAction {
    verb: &'static str,
    group: &'static str,
    resource: &'static str,
    subresource: String,
    namespace: String,
    name: String,
}

impl ResourceAction {
    fn on(scope: &Scope, verb: Verb) -> Self {
        let (resource, name) = scope.resource_and_name();
        let subresource = "proxy".to_owned();
        Self { verb: verb.as_str(), group: GROUP, resource, subresource, namespace: String::new(), name: name.into() }
    }
}

/// Whom a refused review counts against: an address until the user is known.
#[derive(Clone, Eq, Hash, PartialEq)]
enum Requester {
    Address(IpAddr),
    User(String),
}

/// Authenticates and authorizes callers by asking the hub, and caches its answers.
pub struct DelegatedAuth {
    hub: Hub,
    /// The issuers whose tokens flagship verifies itself.
    issuers: Option<Arc<Issuers>>,
    authorities: Arc<ArcSwapOption<Authorities>>,
    /// The users of tokens, by the token's hash.
    tokens: Decisions<Vec<u8>, Arc<Identity>>,
    actions: Decisions<(Arc<Identity>, ResourceAction), ()>,
    hub_readiness: Decisions<(), ()>,
    renewals: Semaphore,
    first_reviews: Semaphore,
    refusals: Refusals<Requester>,
}

impl DelegatedAuth {
    pub fn spawn(hub: &Hub, config: &AuthConfig, supervisor: &mut Supervisor) -> anyhow::Result<Self> {
        let issuers =
            config.authentication_config.as_deref().map(|path| Issuers::spawn(path, supervisor)).transpose()?;
        let authorities = Arc::<ArcSwapOption<_>>::default();
        let gate = supervisor.health().gate("proxy-client-cas", "the hub's client CAs");
        let watched_hub = hub.clone();
        let current = authorities.clone();
        supervisor.spawn("proxy-client-cas", move || {
            certificates::follow(watched_hub.clone(), current.clone(), gate.clone())
        });
        Ok(Self {
            hub: hub.clone(),
            issuers,
            authorities,
            tokens: Decisions::new(config.cache_ttl, config.grace_period),
            actions: Decisions::new(config.cache_ttl, config.grace_period),
            hub_readiness: Decisions::new(READINESS_TTL, Duration::ZERO),
            renewals: Semaphore::new(MAX_OPEN_REVIEWS),
            first_reviews: Semaphore::new(MAX_OPEN_REVIEWS),
            refusals: Refusals::default(),
        })
    }

    pub fn is_front_proxy_header(&self, name: &str) -> bool {
        self.authorities.load().as_ref().is_some_and(|authorities| authorities.headers.contains(name))
    }

    pub async fn authenticate(&self, peer: &TlsPeer, headers: &HeaderMap) -> Result<Caller, ApiError> {
        let identity = self.identify(peer, headers).await?;
        if !headers.keys().any(|name| IMPERSONATION.contains(name.as_str())) {
            return Ok(Caller::Known { identity, impersonator: None });
        }
        let assumed = Box::pin(self.authorize_impersonation(&identity, IMPERSONATION.read(headers))).await?;
        Ok(Caller::Known { identity: Arc::new(assumed), impersonator: Some(identity) })
    }

    async fn identify(&self, peer: &TlsPeer, headers: &HeaderMap) -> Result<Arc<Identity>, ApiError> {
        // Until then, a certificate cannot be verified and identity headers cannot be recognised.
        let authorities = self.authorities.load_full();
        let authorities = authorities.ok_or_else(|| hub_unavailable("its client CAs have not been read yet"))?;
        if peer.has_certificate()
            && let Some(identity) = peer.identify(&authorities, headers)
        {
            return Ok(identity);
        }
        let token = headers::bearer_token(headers).ok_or_else(|| {
            let problem = peer.certificate_problem().map(|problem| format!("your certificate {problem}; or "));
            let problem = problem.unwrap_or_default();
            ApiError::unauthorized(format!("{problem}send a bearer token or client certificate that the hub accepts"))
        })?;
        // A token that fails there must not get a second chance at the hub.
        if let Some(issuer) = self.issuers.as_ref().and_then(|issuers| issuers.of(&token)) {
            return Box::pin(issuer.authenticate(&token)).await.map(Arc::new);
        }
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let identity = self
            .tokens
            .get(&key, || {
                self.throttled(
                    self.tokens.was_granted(&key),
                    Some(Requester::Address(peer.address.ip())),
                    self.review_token(&token),
                )
            })
            .await?;
        identity.ok_or_else(|| ApiError::unauthorized("the hub does not accept this token; log in to the hub again"))
    }

    /// The identity that `caller` asks for with `kubectl --as`. Each value needs the right that the hub itself would
    /// ask for.
    async fn authorize_impersonation(
        &self,
        caller: &Arc<Identity>,
        mut wanted: Identity,
    ) -> Result<Identity, ApiError> {
        if wanted.user.is_empty() {
            return Err(ApiError::bad_request("impersonating groups, a UID or extras also needs a user (--as)"));
        }
        let action = |group, resource, name: &str| ResourceAction {
            verb: "impersonate",
            group,
            resource,
            name: name.into(),
            ..ResourceAction::default()
        };
        let account = wanted.user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
        let account =
            account.filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty() && !name.contains(':'));
        let mut actions = vec![match account {
            Some((namespace, name)) => {
                ResourceAction { namespace: namespace.into(), ..action("", "serviceaccounts", name) }
            }
            None => action("", "users", &wanted.user),
        }];
        actions.extend(wanted.groups.iter().map(|group| action("", "groups", group)));
        actions.extend(wanted.uid.iter().map(|uid| action("authentication.k8s.io", "uids", uid)));
        for (key, values) in &wanted.extras {
            let extra = |value: &String| ResourceAction {
                subresource: key.clone(),
                ..action("authentication.k8s.io", "userextras", value)
            };
            actions.extend(values.iter().map(extra));
        }
        if actions.len() > MAX_IMPERSONATED_VALUES {
            return Err(ApiError::bad_request(format!("impersonate at most {MAX_IMPERSONATED_VALUES} values")));
        }
        let reviews = stream::iter(actions).map(|action| self.require(caller, action));
        reviews.buffered(MAX_PARALLEL_REVIEWS).try_collect::<()>().await?;
        if let Some((namespace, _)) = account.filter(|_| wanted.groups.is_empty()) {
            wanted.groups = vec!["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{namespace}")];
        }
        if wanted.user == "system:anonymous" {
            wanted.groups.push("system:unauthenticated".to_owned());
        } else if !wanted.groups.iter().any(|group| group == AUTHENTICATED || group == "system:unauthenticated") {
            wanted.groups.push(AUTHENTICATED.to_owned());
        }
        Ok(wanted)
    }

    pub async fn authorize(&self, identity: &Arc<Identity>, permission: &Permission) -> Result<(), ApiError> {
        self.require(identity, ResourceAction::on(&permission.scope, permission.verb)).await
    }

    pub async fn may_read(&self, identity: &Arc<Identity>, scope: &Scope) -> Result<bool, ApiError> {
        let key = (identity.clone(), ResourceAction::on(scope, Verb::Get));
        let ask = || self.throttled(false, None, self.review_action(identity, &key.1));
        Ok(self.actions.get(&key, ask).await?.is_some())
    }

    /// Fails with 403 unless the hub allows `identity` the action.
    async fn require(&self, identity: &Arc<Identity>, action: ResourceAction) -> Result<(), ApiError> {
        let key = (identity.clone(), action);
        let ask = || {
            self.throttled(
                self.actions.was_granted(&key),
                Some(Requester::User(identity.user.clone())),
                self.review_action(identity, &key.1),
            )
        };
        self.actions.get(&key, ask).await?.ok_or_else(|| {
            let ResourceAction { verb, group, resource, subresource, name, .. } = &key.1;
            let resource =
                if subresource.is_empty() { (*resource).to_owned() } else { format!("{resource}/{subresource}") };
            ApiError::forbidden(format!(
                "User {:?} cannot {verb} resource {resource:?} named {name:?} in API group {group:?} on the hub; \
                 ask for an AccessGrant, or bind a ClusterRole that allows it",
                identity.user
            ))
        })
    }

    /// Runs `review` within the limits on open reviews and on one requester's refusals.
    async fn throttled<V>(
        &self,
        is_renewal: bool,
        requester: Option<Requester>,
        review: impl Future<Output = Result<Decision<V>, ApiError>>,
    ) -> Result<Decision<V>, ApiError> {
        let check = || requester.as_ref().filter(|_| !is_renewal).map_or(Ok(()), |key| self.refusals.check(key));
        check()?;
        let open_reviews = if is_renewal { &self.renewals } else { &self.first_reviews };
        let Ok(Ok(_permit)) = timeout(REVIEW_QUEUE_TIMEOUT, open_reviews.acquire()).await else {
            return Err(ApiError::busy("too many credentials are waiting for the hub's review"));
        };
        check()?;
        let decision = review.await?;
        if let Some(requester) = requester.filter(|_| decision.granted.is_none()) {
            self.refusals.count(&requester);
        }
        Ok(decision)
    }

    async fn review_token(&self, token: &str) -> Result<Decision<Arc<Identity>>, ApiError> {
        let mut review = TokenReview::default();
        review.spec.token = token.to_owned().into();
        let identity = self.review(&review).await?.status.and_then(reviewed_identity);
        // The token's own word needs no verifying, since it can only shorten what the hub granted.
        self.decide(identity.map(Arc::new), crate::util::jwt::expiry(token)).await
    }

    async fn review_action(&self, identity: &Identity, action: &ResourceAction) -> Result<Decision<()>, ApiError> {
        let spec = SubjectAccessReviewSpec {
            user: Some(identity.user.clone()),
            uid: identity.uid.clone(),
            groups: Some(identity.groups.clone()),
            extra: Some(identity.extras.clone()),
            resource_attributes: Some(ResourceAttributes {
                verb: Some(action.verb.to_owned()),
                group: Some(action.group.to_owned()),
                resource: Some(action.resource.to_owned()),
                subresource: Some(action.subresource.clone()),
                namespace: Some(action.namespace.clone()),
                name: Some(action.name.clone()),
                ..ResourceAttributes::default()
            }),
            non_resource_attributes: None,
        };
        let review = self.review(&SubjectAccessReview { spec, ..SubjectAccessReview::default() }).await?;
        self.decide(review.status.is_some_and(|status| status.allowed).then_some(()), None).await
    }

    async fn review<R>(&self, review: &R) -> Result<R, ApiError>
    where
        R: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize,
    {
        metrics::counter!("flagship_proxy_hub_reviews_total", "kind" => R::kind(&())).increment(1);
        call(Api::all(self.hub.client.clone()).create(&PostParams::default(), review)).await.map_err(hub_unavailable)
    }

    /// Makes a decision of a review's result. A refusal counts only if the hub is ready: an API server that is
    /// starting, or has lost its storage, refuses everybody.
    async fn decide<V>(&self, granted: Option<V>, expires: Option<jiff::Timestamp>) -> Result<Decision<V>, ApiError> {
        let ask = || async {
            let request = http::Request::get("/readyz?exclude=shutdown").body(Vec::new()).map_err(hub_unavailable)?;
            match call(self.hub.client.request_text(request)).await {
                Err(error) if !matches!(error.code(), Some(403 | 404)) => Err(hub_unavailable("it is not ready")),
                _ => Ok(Decision { granted: Some(()), expires: None }),
            }
        };
        if granted.is_none() {
            self.hub_readiness.get(&(), ask).await?;
        }
        Ok(Decision { expires: expires.filter(|_| granted.is_some()), granted })
    }
}

/// The 503 for a hub that cannot be asked. The cause goes to the log only: the caller has not been identified yet.
fn hub_unavailable(cause: impl std::fmt::Display) -> ApiError {
    tracing::warn!(%cause, "cannot ask the hub about a caller");
    ApiError::unavailable("the hub's API server cannot check access right now; try again shortly")
}

fn reviewed_identity(status: TokenReviewStatus) -> Option<Identity> {
    let user = status.user.filter(|_| status.authenticated == Some(true))?;
    Some(Identity {
        user: user.username.filter(|name| !name.trim().is_empty())?,
        uid: user.uid,
        groups: user.groups.unwrap_or_default(),
        extras: user.extra.unwrap_or_default(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn cve_2023_48312_a_review_must_say_authenticated_and_name_a_user() {
        let user = |status| reviewed_identity(serde_json::from_value(status).unwrap()).map(|identity| identity.user);
        assert_eq!(user(json!({"authenticated": true, "user": {"username": "a"}})).as_deref(), Some("a"));
        assert_eq!(user(json!({"user": {"username": "a"}})), None);
        assert_eq!(user(json!({"authenticated": false, "user": {"username": "a"}})), None);
        assert_eq!(user(json!({"authenticated": true, "user": {"username": " "}})), None);
        assert_eq!(user(json!({"authenticated": true})), None);
    }
}
