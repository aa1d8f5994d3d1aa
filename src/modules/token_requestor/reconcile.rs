//! Reconciling one Secret. A failure at any step leaves the old token where it is.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use jiff::Timestamp;
use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::time::Instant;

use super::{
    Requestor,
    config::{Grant, NotPermitted},
    contents::Contents,
    issuer::Issuer,
    request::{InvalidRequest, TokenRequest},
    schedule::{latest_renewal, renewal_delay},
};
use crate::{
    api::{
        keys::{GARDENER_RENEW_AT, MINTED_BY, TOKEN_LIFETIME},
        lifetime,
    },
    k8s::{
        controller::Controller,
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::{RequeueAfter, until},
    },
    members::runner::HUB,
    runtime::metrics::Series,
    util::{backoff::jitter, jwt},
};

/// What this process knows about one Secret's token.
#[derive(Default)]
pub struct TokenState {
    /// Whether the last reconcile failed in a way that is retried.
    pub has_failed: bool,
    /// The token that was last seen to work, and until when it is not checked again.
    trusted: Option<(Fingerprint, Instant)>,
    /// The last token that this process minted, whose schedule and subject need no checking.
    minted: Option<Fingerprint>,
    expiry: Option<Series>,
}

/// A digest of a token, and of the cluster and account that it was asked for.
#[derive(Clone, Copy, PartialEq)]
struct Fingerprint(u64);

impl Fingerprint {
    fn of(request: &TokenRequest, token: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (&request.cluster, &request.account, token).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Why a Secret's token is not known to be current.
#[derive(Debug, thiserror::Error)]
enum TokenError {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error(transparent)]
    NotPermitted(#[from] NotPermitted),
    #[error(transparent)]
    Renewal(#[from] CallError),
    /// No renewal was due, but the cluster did not say whether the token still works.
    #[error(transparent)]
    Check(CallError),
}

impl TokenError {
    /// The reason in Events and metrics. A failed check is not reported there, since the token may be fine.
    fn reason(&self) -> Option<&'static str> {
        match self {
            Self::Invalid(_) => Some("InvalidRequest"),
            Self::NotPermitted(_) => Some("NotPermitted"),
            Self::Renewal(_) => Some("RenewalFailed"),
            Self::Check(_) => None,
        }
    }
}

impl Requestor {
    pub async fn reconcile(&self, controller: &Controller, secret: Arc<Object>) -> Result<RequeueAfter, CallError> {
        let outcome = if secret.is_terminating() { Ok(None) } else { self.keep_current(controller, &secret).await };
        self.state(&secret.key()).has_failed = matches!(outcome, Err(TokenError::Renewal(_) | TokenError::Check(_)));
        if let Err(error) = &outcome
            && let Some(reason) = error.reason()
        {
            metrics::counter!("flagship_token_failures_total", "reason" => reason).increment(1);
            controller.events().warn(&secret, reason, &error.to_string()).await;
        }
        outcome.or_else(|error| match error {
            // Only a change to the Secret or the config can help.
            TokenError::Invalid(_) | TokenError::NotPermitted(_) => Ok(None),
            TokenError::Renewal(error) | TokenError::Check(error) => Err(error),
        })
    }

    /// Renews the token if it is due or no longer works.
    async fn keep_current(&self, controller: &Controller, secret: &Object) -> Result<RequeueAfter, TokenError> {
        let key = secret.key();
        let request = self.read_request(secret)?;
        self.config.permits(&key.namespace, key.namespace == self.hub.namespace, &request)?;

        // A token in the Secret itself shows its expiry even while its cluster is away.
        let mut held = Contents::default();
        if request.target.is_none() {
            held = Contents::read(secret).map_err(InvalidRequest::from)?;
            self.export_expiry(&key, &held.token);
        }
        let issuer = self.issuer(secret, &request).await?;
        if let Some(target) = &request.target {
            held = read_target(&issuer, target).await?;
            self.export_expiry(&key, &held.token);
        }

        let renew_at = match self.scheduled_renewal(secret, &request, &issuer, &held) {
            Some(renew_at) if self.still_works(&key, &request, &issuer, &held.token).await? => renew_at,
            _ => self.renew(controller, secret, &request, &issuer).await?,
        };
        Ok(Some(until(renew_at).min(jitter(self.config.check_interval))))
    }

    fn read_request(&self, secret: &Object) -> Result<TokenRequest, InvalidRequest> {
        TokenRequest::read(secret, self.config.namespaces.get(&secret.key().namespace).unwrap_or(&Grant::default()))
    }

    async fn issuer(&self, secret: &Object, request: &TokenRequest) -> Result<Issuer, TokenError> {
        let key = secret.key();
        let audiences = self.config.audiences_in(&key.namespace);
        let issuer = if request.cluster == HUB {
            Issuer::hub(&self.hub, request, audiences)
        } else {
            let member = self.registry.fleet().and_then(|fleet| fleet.get(&request.cluster).cloned());
            let member = member.ok_or_else(|| CallError::refused(format!("there is no member {}", request.cluster)))?;
            // `join` writes the Secret a moment before the member names it.
            let is_from_join = secret.annotation(TOKEN_LIFETIME).is_some();
            let is_own_credential =
                key.namespace == self.hub.namespace && (is_from_join || member.secret.as_ref() == Some(&key.name));
            Issuer::member(&member, request, audiences, is_own_credential).await
        };
        if issuer.is_own_credential && request.target.is_some() {
            return Err(InvalidRequest::TargetForOwnCredential.into());
        }
        if request.injects_ca && issuer.ca.is_empty() {
            return Err(CallError::refused(format!("flagship has no CA for {} to inject", request.cluster)).into());
        }
        Ok(issuer)
    }

    /// When the held token is to be renewed. `None` if that is now, or if it is not what the request asks for.
    fn scheduled_renewal(
        &self,
        secret: &Object,
        request: &TokenRequest,
        issuer: &Issuer,
        held: &Contents,
    ) -> Option<Timestamp> {
        let mut renew_at = request.renew_at?;
        let is_ours = self.state(&secret.key()).minted == Some(Fingerprint::of(request, &held.token));
        if !is_ours && let Some(latest) = latest_renewal(&held.token, issuer.is_own_credential) {
            renew_at = renew_at.min(latest);
        }
        let has_ca = issuer.ca.is_empty() || held.ca == issuer.ca.as_bytes();
        let has_subject = is_ours || jwt::claims(&held.token)["sub"] == request.subject();
        // One cluster's token must not be shown to another.
        let has_issuer = secret.annotation(MINTED_BY).is_none_or(|id| id == issuer.id);
        (renew_at > Timestamp::now() && has_ca && has_subject && has_issuer).then_some(renew_at)
    }

    /// Whether the issuer still accepts a token. An error is no answer, and so no reason to mint.
    async fn still_works(
        &self,
        key: &Key,
        request: &TokenRequest,
        issuer: &Issuer,
        token: &str,
    ) -> Result<bool, TokenError> {
        let fingerprint = Fingerprint::of(request, token);
        let trusted = self.state(key).trusted;
        let is_trusted = trusted.is_some_and(|(trusted, until)| trusted == fingerprint && Instant::now() < until);
        // The member's health already says whether its own credential works, and a dead one could mint nothing.
        if issuer.is_own_credential || is_trusted {
            return Ok(true);
        }
        let works = issuer.accepts(token).await.map_err(|error| {
            TokenError::Check(error.in_step(format_args!("cannot check the token on {}", request.cluster)))
        })?;
        if works {
            self.trust(key, fingerprint);
        }
        Ok(works)
    }

    /// Mints and stores a token, and returns when that is to be renewed.
    async fn renew(
        &self,
        controller: &Controller,
        secret: &Object,
        request: &TokenRequest,
        issuer: &Issuer,
    ) -> Result<Timestamp, CallError> {
        let TokenRequest { account, cluster, .. } = request;
        let minted = issuer.mint(request).await;
        let minted = minted.map_err(|error| error.in_step(format_args!("ServiceAccount {account} on {cluster}")))?;
        let renew_at = Timestamp::now() + renewal_delay(minted.lifetime, issuer.is_own_credential, fastrand::f64());
        let fresh = Contents { token: minted.token, ca: issuer.ca.clone().into_bytes() };
        if let Some(target) = &request.target {
            write_target(issuer, target, &fresh, request.drops_ca).await?;
        }

        // A Secret that has come to ask for something else must not get this token.
        let asks_the_same = |current: &&Object| {
            current.metadata.uid == secret.metadata.uid && self.read_request(current).is_ok_and(|now| now == *request)
        };
        let decide = |current: Option<&Object>| {
            let Some(mut renewed) = current.filter(asks_the_same).cloned() else { return Ok(None) };
            match request.target {
                Some(_) => Contents::clear(&mut renewed),
                None => fresh.store(&mut renewed, request.drops_ca)?,
            }
            renewed.set_annotation(GARDENER_RENEW_AT, Some(&format!("{renew_at:.0}")));
            renewed.set_annotation(MINTED_BY, Some(&issuer.id));
            if renewed.annotation(TOKEN_LIFETIME).is_some() {
                renewed.set_annotation(TOKEN_LIFETIME, Some(&lifetime::shown(minted.lifetime)));
            }
            Ok(Some(renewed))
        };
        let key = secret.key();
        controller.store().api().write(&key, decide).await?;

        let fingerprint = Fingerprint::of(request, &fresh.token);
        self.state(&key).minted = Some(fingerprint);
        self.trust(&key, fingerprint);
        metrics::counter!("flagship_tokens_minted_total").increment(1);
        let message = format!("minted a token for {account} on {cluster}; next at {renew_at:.0}");
        controller.events().inform(secret, "TokenRenewed", &message).await;
        Ok(renew_at)
    }

    fn state(&self, key: &Key) -> MappedMutexGuard<'_, TokenState> {
        MutexGuard::map(self.tokens.lock(), |tokens| tokens.entry(key.clone()).or_default())
    }

    /// Takes a token to work for half an interval, so that a cluster which rejects even new tokens causes no loop.
    fn trust(&self, key: &Key, token: Fingerprint) {
        self.state(key).trusted = Some((token, Instant::now() + self.config.check_interval / 2));
    }

    fn export_expiry(&self, key: &Key, token: &str) {
        let labels = [("namespace", &*key.namespace), ("secret", &*key.name)];
        let series =
            |at: Timestamp| Series::new("flagship_token_expiry_timestamp_seconds", &labels, at.as_second() as f64);
        self.state(key).expiry = jwt::expiry(token).map(series);
    }
}

async fn read_target(issuer: &Issuer, target: &Key) -> Result<Contents, CallError> {
    match issuer.secrets().fetch(target).await.map_err(|error| about_target(error, target))? {
        Some(secret) => Ok(Contents::read(&secret)?),
        None => Ok(Contents::default()),
    }
}

async fn write_target(issuer: &Issuer, target: &Key, contents: &Contents, drops_ca: bool) -> Result<(), CallError> {
    let decide = |current: Option<&Object>| {
        let mut secret = current.cloned().unwrap_or_else(|| target.blank());
        contents.store(&mut secret, drops_ca)?;
        Ok(Some(secret))
    };
    issuer.secrets().write(target, decide).await.map(drop).map_err(|error| about_target(error, target))
}

fn about_target(error: CallError, target: &Key) -> CallError {
    error.in_step(format_args!("the target Secret {target}"))
}
