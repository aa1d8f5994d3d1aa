//! Asking the hub about callers.

use std::{
    fmt::Debug,
    net::IpAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use aws_lc_rs::digest::{SHA256, digest};
use http::HeaderMap;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewStatus},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Resource, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Caller, Grant, certificates,
    certificates::{Authorities, Peer},
    decisions::{Decision, Decisions},
    refusals::Refusals,
};
use crate::{
    k8s::{error::call, hub::Hub},
    modules::proxy::{
        config::AuthConfig,
        identity::{AUTHENTICATED, Identity, IdentityHeaders},
        route::GROUP,
    },
    net::kube_http::{ApiError, headers},
    runtime::supervisor::Supervisor,
};

/// In each of two lanes: for what the hub has granted before, and for all else. So a flood of made-up tokens is neither
/// the hub's problem, nor that of callers who are already at work.
const MAX_OPEN_REVIEWS: usize = 32;
/// Longer than a call to the hub can take, so that a stalled hub reads as 503 rather than as overload.
const REVIEW_QUEUE_TIMEOUT: Duration = Duration::from_secs(6);
const MAX_IMPERSONATED_VALUES: usize = 100;

static IMPERSONATION: LazyLock<IdentityHeaders> = LazyLock::new(|| IdentityHeaders {
    user: vec![headers::IMPERSONATE_USER],
    uid: vec![headers::IMPERSONATE_UID],
    groups: vec![headers::IMPERSONATE_GROUP],
    extra_prefixes: vec![headers::IMPERSONATE_EXTRA.to_owned()],
});

#[derive(Clone, Default, Eq, Hash, PartialEq)]
struct Action {
    verb: &'static str,
    group: &'static str,
    resource: &'static str,
    subresource: String,
    namespace: String,
    name: String,
}

/// Who causes a review.
#[derive(Clone, Eq, Hash, PartialEq)]
enum Asker {
    Address(IpAddr),
    User(String),
}

pub struct HubGate {
    hub: Hub,
    authorities: Arc<ArcSwapOption<Authorities>>,
    /// By the token's hash.
    tokens: Decisions<Vec<u8>, Arc<Identity>>,
    actions: Decisions<(Arc<Identity>, Action), ()>,
    hub_readiness: Decisions<(), ()>,
    renewals: Semaphore,
    first_reviews: Semaphore,
    refusals: Refusals<Asker>,
}

impl HubGate {
    pub fn spawn(hub: &Hub, config: &AuthConfig, supervisor: &mut Supervisor) -> Self {
        let authorities = Arc::<ArcSwapOption<_>>::default();
        let gate = supervisor.health().gate("proxy-client-cas", "the hub's client CAs");
        let (watched, current) = (hub.clone(), authorities.clone());
        supervisor
            .spawn("proxy-client-cas", move || certificates::follow(watched.clone(), current.clone(), gate.clone()));
        Self {
            hub: hub.clone(),
            authorities,
            tokens: Decisions::new(config.cache_ttl, config.grace_period),
            actions: Decisions::new(config.cache_ttl, config.grace_period),
            hub_readiness: Decisions::new(Duration::from_millis(250), Duration::ZERO),
            renewals: Semaphore::new(MAX_OPEN_REVIEWS),
            first_reviews: Semaphore::new(MAX_OPEN_REVIEWS),
            refusals: Refusals::default(),
        }
    }

    pub fn is_front_proxy_header(&self, name: &str) -> bool {
        self.authorities.load().as_ref().is_some_and(|authorities| authorities.headers.contains(name))
    }

    pub async fn authenticate(&self, peer: &Peer, headers: &HeaderMap) -> Result<Caller, ApiError> {
        let identity = self.identify(peer, headers).await?;
        if !headers.keys().any(|name| IMPERSONATION.contains(name.as_str())) {
            return Ok(Caller::Known { identity, impersonator: None });
        }
        let assumed = Box::pin(self.assume(&identity, IMPERSONATION.read(headers))).await?;
        Ok(Caller::Known { identity: Arc::new(assumed), impersonator: Some(identity) })
    }

    async fn identify(&self, peer: &Peer, headers: &HeaderMap) -> Result<Arc<Identity>, ApiError> {
        // Until then, a certificate cannot be judged and identity headers cannot be recognised.
        let authorities = self.authorities.load_full();
        let authorities = authorities.ok_or_else(|| hub_is_away("its client CAs have not been read yet"))?;
        if peer.has_certificate()
            && let Some(identity) = peer.identify(&authorities, headers)
        {
            return Ok(identity);
        }
        let token = headers::bearer_token(headers)
            .ok_or_else(|| ApiError::unauthorized("send a bearer token or client certificate that the hub accepts"))?;
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let identity = self
            .tokens
            .get(&key, || {
                self.in_turn(
                    self.tokens.was_granted(&key),
                    Asker::Address(peer.address.ip()),
                    self.review_token(&token),
                )
            })
            .await?;
        identity.ok_or_else(|| ApiError::unauthorized("the hub does not accept this token; log in to the hub again"))
    }

    /// `kubectl --as`: each value needs the right that the hub itself would ask for.
    async fn assume(&self, caller: &Arc<Identity>, mut wanted: Identity) -> Result<Identity, ApiError> {
        if wanted.user.is_empty() {
            return Err(ApiError::bad_request("impersonating groups, a UID or extras also needs a user (--as)"));
        }
        let action = |group, resource, name: &str| Action {
            verb: "impersonate",
            group,
            resource,
            name: name.into(),
            ..Action::default()
        };
        let account = wanted.user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
        let account =
            account.filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty() && !name.contains(':'));
        let mut actions = vec![match account {
            Some((namespace, name)) => Action { namespace: namespace.into(), ..action("", "serviceaccounts", name) },
            None => action("", "users", &wanted.user),
        }];
        actions.extend(wanted.groups.iter().map(|group| action("", "groups", group)));
        actions.extend(wanted.uid.iter().map(|uid| action("authentication.k8s.io", "uids", uid)));
        for (key, values) in &wanted.extras {
            let extra = |value: &String| Action {
                subresource: key.clone(),
                ..action("authentication.k8s.io", "userextras", value)
            };
            actions.extend(values.iter().map(extra));
        }
        if actions.len() > MAX_IMPERSONATED_VALUES {
            return Err(ApiError::bad_request(format!("impersonate at most {MAX_IMPERSONATED_VALUES} values")));
        }
        for action in actions {
            self.require(caller, action).await?;
        }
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

    pub async fn authorize(&self, identity: &Arc<Identity>, grant: &Grant) -> Result<(), ApiError> {
        let (resource, name) = grant.scope.resource_and_name();
        let (verb, subresource) = (grant.verb.as_str(), "proxy".to_owned());
        self.require(
            identity,
            Action { verb, group: GROUP, resource, subresource, namespace: String::new(), name: name.into() },
        )
        .await
    }

    async fn require(&self, identity: &Arc<Identity>, action: Action) -> Result<(), ApiError> {
        let key = (identity.clone(), action);
        let ask = || {
            self.in_turn(
                self.actions.was_granted(&key),
                Asker::User(identity.user.clone()),
                self.review_action(identity, &key.1),
            )
        };
        self.actions.get(&key, ask).await?.ok_or_else(|| {
            let Action { verb, group, resource, subresource, name, .. } = &key.1;
            let resource =
                if subresource.is_empty() { (*resource).to_owned() } else { format!("{resource}/{subresource}") };
            ApiError::forbidden(format!(
                "User {:?} cannot {verb} resource {resource:?} named {name:?} in API group {group:?} on the hub; \
                 bind a ClusterRole that allows it",
                identity.user
            ))
        })
    }

    async fn in_turn<V>(
        &self,
        is_renewal: bool,
        asker: Asker,
        review: impl Future<Output = Result<Decision<V>, ApiError>>,
    ) -> Result<Decision<V>, ApiError> {
        let check = || if is_renewal { Ok(()) } else { self.refusals.check(&asker) };
        check()?;
        let lane = if is_renewal { &self.renewals } else { &self.first_reviews };
        let Ok(Ok(_turn)) = timeout(REVIEW_QUEUE_TIMEOUT, lane.acquire()).await else {
            return Err(ApiError::busy("too many credentials are waiting for the hub's review"));
        };
        check()?;
        let decision = review.await?;
        if decision.granted.is_none() {
            self.refusals.count(&asker);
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

    async fn review_action(&self, identity: &Identity, action: &Action) -> Result<Decision<()>, ApiError> {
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
        call(Api::all(self.hub.client.clone()).create(&PostParams::default(), review)).await.map_err(hub_is_away)
    }

    /// An API server that is starting, or has lost its storage, refuses everybody. Such a refusal is no answer.
    async fn decide<V>(&self, granted: Option<V>, expires: Option<jiff::Timestamp>) -> Result<Decision<V>, ApiError> {
        let ask = || async {
            let request = http::Request::get("/readyz?exclude=shutdown").body(Vec::new()).map_err(hub_is_away)?;
            match call(self.hub.client.request_text(request)).await {
                Err(error) if !matches!(error.code(), Some(403 | 404)) => Err(hub_is_away("it is not ready")),
                _ => Ok(Decision { granted: Some(()), expires: None }),
            }
        };
        if granted.is_none() {
            self.hub_readiness.get(&(), ask).await?;
        }
        Ok(Decision { expires: expires.filter(|_| granted.is_some()), granted })
    }
}

/// The cause goes to the log only: the caller has not been identified yet.
fn hub_is_away(cause: impl std::fmt::Display) -> ApiError {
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
