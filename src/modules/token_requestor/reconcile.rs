//! One look at one Secret. A failure at any step leaves the old token where it is.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::{authentication::v1::TokenReview, core::v1::ServiceAccount};
use kube::{Api, Client, api::PostParams};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Requestor,
    request::{Contents, Request, latest_renewal, renewal_delay},
};
use crate::{
    api::keys::{GARDENER_RENEW_AT, MINTED_BY},
    k8s::{
        error::{CallError, call},
        object::{Key, Object, ObjectExt, set},
        object_api::{ObjectApi, resource},
        store::Store,
        work_queue::{RequeueAfter, until},
    },
    members::runner::HUB,
    runtime::metrics::Series,
    util::{backoff::jitter, jwt},
};

#[derive(Default)]
pub struct Memory {
    pub has_failed: bool,
    /// A digest of the token and what it was asked for, and until when it is taken to work.
    trusted: Option<(u64, Instant)>,
    /// The digest of the last token that this process minted, whose schedule and subject need no second look.
    minted: Option<u64>,
    expiry: Option<Series>,
}

enum Problem {
    /// Only a change to the Secret or the config can help.
    Lasting(&'static str, String),
    Passing(CallError),
    /// No renewal was due, so there is nothing to report on the Secret.
    Unchecked(CallError),
}

impl From<CallError> for Problem {
    fn from(error: CallError) -> Self {
        Self::Passing(error)
    }
}

fn malformed(problem: String) -> Problem {
    Problem::Lasting("InvalidRequest", problem)
}

/// The cluster on which a token is minted.
struct Issuer {
    client: Client,
    /// Its name and address.
    title: String,
    /// Empty unless it is to be injected.
    ca: String,
    /// The Secret is what flagship itself reaches this member with.
    is_own_credential: bool,
    audiences: Vec<String>,
}

impl Requestor {
    pub async fn reconcile(&self, key: Key) -> Result<RequeueAfter, CallError> {
        let Some((store, secret)) = self.secrets.get(&key.namespace).and_then(|store| Some((store, store.get(&key)?)))
        else {
            self.memory.lock().remove(&key);
            return Ok(None);
        };
        let outcome = if secret.is_terminating() { Ok(Duration::MAX) } else { self.pass(store, &secret).await };
        self.memory.lock().entry(key).or_default().has_failed =
            matches!(outcome, Err(Problem::Passing(_) | Problem::Unchecked(_)));
        let (reason, message, outcome) = match outcome {
            Ok(after) => return Ok(Some(after)),
            Err(Problem::Unchecked(error)) => return Err(error),
            Err(Problem::Lasting(reason, message)) => (reason, message, Ok(None)),
            Err(Problem::Passing(error)) => ("RenewalFailed", error.to_string(), Err(error)),
        };
        metrics::counter!("flagship_token_failures_total", "reason" => reason).increment(1);
        store.api().warn(&secret, reason, &message).await;
        outcome
    }

    fn request(&self, secret: &Object) -> Result<Request, String> {
        Request::read(
            secret,
            self.config.namespaces.get(&secret.key().namespace).and_then(|grant| grant.default_member.as_deref()),
        )
    }

    /// Returns when to look again.
    async fn pass(&self, store: &Store, secret: &Object) -> Result<Duration, Problem> {
        let (key, request) = (secret.key(), self.request(secret).map_err(malformed)?);
        let is_home = key.namespace == self.hub.namespace;
        self.config
            .permits(&key.namespace, is_home, &request)
            .map_err(|problem| Problem::Lasting("NotPermitted", problem))?;
        let mut held = Contents::default();
        if request.target.is_none() {
            held = Contents::read(secret).map_err(malformed)?;
            self.show_expiry(&key, &held.token);
        }
        let issuer = self.issuer(&key, &request).await?;
        let targets = ObjectApi::new(&issuer.client, resource("v1", "Secret"));
        if let Some(target) = &request.target {
            let fetched = targets
                .fetch(target)
                .await
                .map_err(|error| error.in_step(format_args!("the target Secret {target}")))?;
            held = fetched
                .map(|target| Contents::read(&target))
                .transpose()
                .map_err(CallError::refused)?
                .unwrap_or_default();
            self.show_expiry(&key, &held.token);
        }

        let next_look = |renew_at: Timestamp| until(renew_at).min(jitter(self.config.check_interval));
        let is_ours = self.memory.lock().get(&key).and_then(|it| it.minted) == Some(digest(&request, &held.token));
        let latest = latest_renewal(&held.token, issuer.is_own_credential).filter(|_| !is_ours);
        let renew_at = request.renew_at.map(|at| latest.map_or(at, |latest| at.min(latest)));
        if let Some(renew_at) = renew_at.filter(|&at| at > Timestamp::now())
            && (issuer.ca.is_empty() || held.ca == issuer.ca.as_bytes())
            && (is_ours || jwt::claims(&held.token)["sub"] == request.subject())
            // One cluster's token must not be shown to another.
            && secret.annotation(MINTED_BY).is_none_or(|title| title == issuer.title)
            && self.still_works(&key, &request, &issuer, &held.token).await.map_err(Problem::Unchecked)?
        {
            return Ok(next_look(renew_at));
        }

        let (token, granted) = mint(&issuer, &request).await?;
        let renew_at = Timestamp::now() + renewal_delay(granted, issuer.is_own_credential, fastrand::f64());
        let fresh = Contents { token, ca: issuer.ca.into_bytes() };
        if let Some(target) = &request.target {
            let fill = |current: Option<&Object>| {
                let mut secret = current.cloned().unwrap_or_else(|| target.blank());
                fresh.store(&mut secret).map(|()| Some(secret)).map_err(CallError::refused)
            };
            targets
                .write(target, fill)
                .await
                .map_err(|error| error.in_step(format_args!("the target Secret {target}")))?;
        }
        let renew = |current: Option<&Object>| {
            // A Secret that has come to ask for something else must not get this token.
            let is_same =
                |it: &&Object| it.metadata.uid == secret.metadata.uid && self.request(it).as_ref() == Ok(&request);
            let Some(mut secret) = current.filter(is_same).cloned() else { return Ok(None) };
            match request.target {
                Some(_) => Contents::clear(&mut secret),
                None => fresh.store(&mut secret).map_err(CallError::refused)?,
            }
            secret.set_annotation(GARDENER_RENEW_AT, Some(&format!("{renew_at:.0}")));
            secret.set_annotation(MINTED_BY, Some(&issuer.title));
            Ok(Some(secret))
        };
        store.api().write(&key, renew).await?;
        self.memory.lock().entry(key.clone()).or_default().minted = Some(digest(&request, &fresh.token));
        self.trust(&key, &request, &fresh.token);
        metrics::counter!("flagship_tokens_minted_total").increment(1);
        store
            .api()
            .inform(
                secret,
                "TokenRenewed",
                &format!("minted a token for {} on {}; next at {renew_at:.0}", request.account, request.cluster),
            )
            .await;
        Ok(next_look(renew_at))
    }

    async fn issuer(&self, key: &Key, request: &Request) -> Result<Issuer, Problem> {
        let (client, title, ca, is_own_credential) = if request.cluster == HUB {
            (self.hub.client.clone(), HUB.to_owned(), self.hub.ca.clone(), false)
        } else {
            let member = self.registry.fleet().and_then(|fleet| fleet.get(&request.cluster).cloned());
            let member = member.ok_or_else(|| CallError::refused(format!("there is no member {}", request.cluster)))?;
            let is_own = key.namespace == self.hub.namespace && member.secret.as_ref() == Some(&key.name);
            let asked = async { if request.injects_ca { member.backend.ca().await } else { Ok(String::new()) } };
            let ca =
                tokio::time::timeout(Duration::from_secs(5), asked).await.ok().and_then(Result::ok).unwrap_or_default();
            (member.backend.client(), format!("{} {}", member.name, member.backend.server()), ca, is_own)
        };
        if is_own_credential && request.target.is_some() {
            return Err(malformed(
                "a member's own Secret cannot have a target Secret: it would lose its token".to_owned(),
            ));
        } else if request.injects_ca && ca.is_empty() {
            return Err(CallError::refused(format!("flagship has no CA for {} to inject", request.cluster)).into());
        }
        let audiences = if is_own_credential { Vec::new() } else { self.config.audiences.clone() };
        Ok(Issuer {
            client,
            title,
            ca: if request.injects_ca { ca } else { String::new() },
            is_own_credential,
            audiences,
        })
    }

    /// An error is no answer, and so no reason to mint.
    async fn still_works(&self, key: &Key, request: &Request, issuer: &Issuer, token: &str) -> Result<bool, CallError> {
        let trusted = self.memory.lock().get(key).and_then(|memory| memory.trusted);
        // The member's health already says whether its own credential works, and a dead one could mint nothing.
        if issuer.is_own_credential
            || trusted.is_some_and(|(what, until)| what == digest(request, token) && Instant::now() < until)
        {
            return Ok(true);
        }
        let mut review = TokenReview::default();
        (review.spec.token, review.spec.audiences) = (token.to_owned().into(), Some(issuer.audiences.clone()));
        let works = match call(Api::all(issuer.client.clone()).create(&PostParams::default(), &review)).await {
            Ok(review) => review.status.is_some_and(|status| status.authenticated == Some(true)),
            Err(not_allowed) if not_allowed.is_forbidden() => true,
            Err(error) => return Err(error.in_step(format_args!("cannot check the token on {}", request.cluster))),
        };
        if works {
            self.trust(key, request, token);
        }
        Ok(works)
    }

    /// For half an interval, which keeps a cluster that rejects even new tokens from causing a loop.
    fn trust(&self, key: &Key, request: &Request, token: &str) {
        self.memory.lock().entry(key.clone()).or_default().trusted =
            Some((digest(request, token), Instant::now() + self.config.check_interval / 2));
    }

    fn show_expiry(&self, key: &Key, token: &str) {
        let labels = [("namespace", &*key.namespace), ("secret", &*key.name)];
        let series =
            |at: Timestamp| Series::new("flagship_token_expiry_timestamp_seconds", &labels, at.as_second() as f64);
        self.memory.lock().entry(key.clone()).or_default().expiry = jwt::expiry(token).map(series);
    }
}

fn digest(request: &Request, token: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&request.cluster, &request.account, token).hash(&mut hasher);
    hasher.finish()
}

/// Returns the token, and the lifetime that was granted, which may be less than was asked for.
async fn mint(issuer: &Issuer, request: &Request) -> Result<(String, Duration), CallError> {
    let about =
        |error: CallError| error.in_step(format_args!("ServiceAccount {} on {}", request.account, request.cluster));
    if !issuer.is_own_credential {
        let ensure = |account: &mut Object| {
            set(&mut account.data, &["automountServiceAccountToken"], false);
            account.metadata.labels = request.labels.clone().or(account.metadata.labels.take());
        };
        // Where flagship may only ask for tokens, the account is somebody else's to keep.
        match ObjectApi::new(&issuer.client, resource("v1", "ServiceAccount")).ensure(&request.account, ensure).await {
            Err(error) if !error.is_forbidden() => return Err(about(error)),
            _ => {}
        }
    }
    let wanted = json!({"spec": {"expirationSeconds": request.lifetime(issuer.is_own_credential).as_secs(), "audiences": issuer.audiences}});
    let accounts = Api::<ServiceAccount>::namespaced(issuer.client.clone(), &request.account.namespace);
    let reply: Value =
        call(accounts.create_subresource("token", &request.account.name, &PostParams::default(), &wanted))
            .await
            .map_err(about)?;

    let token = reply["status"]["token"].as_str().unwrap_or_default();
    let expires = reply["status"]["expirationTimestamp"]
        .as_str()
        .and_then(|text| text.parse::<Timestamp>().ok())
        .filter(|_| !token.is_empty());
    let expires = expires.ok_or_else(|| about(CallError::pending("the reply has no token or no expiry")))?;
    // Both by the issuer's clock, if it says, so that a difference from ours does not count.
    let issued = jwt::claims(token)["iat"].as_i64().unwrap_or(Timestamp::now().as_second());
    Ok((token.to_owned(), Duration::from_secs(expires.as_second().saturating_sub(issued).max(0).unsigned_abs())))
}
