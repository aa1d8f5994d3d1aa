//! flagship's own login: tokens of the issuers in an AuthenticationConfiguration, verified as an API server would.

mod file;
mod keys;

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::Value;

use self::{
    file::{Authenticator, InvalidFile},
    keys::Keys,
};
use crate::{
    api::name_on_member,
    modules::proxy::identity::{AUTHENTICATED, Identity},
    net::kube_http::ApiError,
    runtime::supervisor::Supervisor,
    util::{
        config::{FileError, Reloaded},
        jwt,
    },
};

/// How far the issuer's clock may be ahead.
const NOT_BEFORE_LEEWAY_SECONDS: f64 = 60.0;
/// How often the file and the age of the keys are looked at.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The issuers in the file as it is now.
pub struct Issuers(Reloaded<Vec<Arc<Issuer>>>);

pub struct Issuer {
    config: Authenticator,
    keys: Keys,
}

impl Issuers {
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let parse = |text: &str| {
            let issuer = |config: Authenticator| Ok(Arc::new(Issuer { keys: Keys::new(&config.issuer)?, config }));
            file::parse(text)?.into_iter().map(issuer).collect::<Result<_, InvalidFile>>()
        };
        Reloaded::open(path, parse).map(Self)
    }

    /// Also keeps the keys current, so that one which an issuer withdraws stops working.
    pub fn spawn(path: &Path, supervisor: &mut Supervisor) -> Result<Arc<Self>, FileError> {
        let issuers = Arc::new(Self::open(path)?);
        let refreshed = issuers.clone();
        supervisor.spawn("proxy-issuers", move || refreshed.clone().refresh_keys());
        Ok(issuers)
    }

    async fn refresh_keys(self: Arc<Self>) -> anyhow::Result<Infallible> {
        loop {
            join_all(self.0.get().iter().map(|issuer| issuer.keys.refresh_if_old())).await;
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    /// The issuer that `token` claims to be from, if it is one of these.
    pub fn of(&self, token: &str) -> Option<Arc<Issuer>> {
        let claims = jwt::claims(token);
        // Google leaves the scheme out of some tokens.
        let url = claims["iss"]
            .as_str()
            .map(|url| if url == "accounts.google.com" { "https://accounts.google.com" } else { url })?;
        self.0.get().iter().find(|issuer| issuer.config.issuer.url == url).cloned()
    }
}

impl Issuer {
    pub async fn authenticate(&self, token: &str) -> Result<Identity, ApiError> {
        let claims = self.keys.verify(token).await?;
        identify(&self.config, &claims, Timestamp::now())
    }
}

fn refusal(why: &str) -> ApiError {
    ApiError::unauthorized(format!(
        "the token is refused: {why}; log in again, or see proxy.auth.authentication_config"
    ))
}

/// The user that verified `claims` stand for, or why there is none. The reason quotes nothing of the token.
fn identify(config: &Authenticator, claims: &Value, now: Timestamp) -> Result<Identity, ApiError> {
    let ensure = |holds: bool, why: &str| if holds { Ok(()) } else { Err(refusal(why)) };
    let now = now.as_millisecond() as f64 / 1000.0;
    ensure(claims["exp"].as_f64().is_some_and(|end| now < end), "it has expired, or has no exp")?;
    let has_begun =
        claims["nbf"].is_null() || claims["nbf"].as_f64().is_some_and(|start| start <= now + NOT_BEFORE_LEEWAY_SECONDS);
    ensure(has_begun, "it is not valid yet")?;
    let audiences = texts(&claims["aud"]).unwrap_or_default();
    ensure(
        audiences.iter().any(|&audience| config.issuer.audiences.iter().any(|ours| ours == audience)),
        "it is for another audience",
    )?;

    let text = |name: &str| {
        claims[name].as_str().ok_or_else(|| refusal(&format!("its claim {name:?} is missing, or not a string")))
    };
    for rule in &config.claim_validation_rules {
        ensure(
            text(&rule.claim)? == rule.required_value,
            &format!("its claim {:?} has another value than is required", rule.claim),
        )?;
    }
    let mappings = &config.claim_mappings;
    let user = text(&mappings.username.claim)?;
    ensure(!user.trim().is_empty(), "it names no user")?;
    let is_verified = claims.get("email_verified").is_none_or(|verified| verified == true);
    ensure(mappings.username.claim != "email" || is_verified, "its email address is not verified")?;

    let mut groups = Vec::new();
    if !mappings.groups.claim.is_empty() {
        let name = &mappings.groups.claim;
        let is_elsewhere = claims.get(name).is_none() && claims["_claim_names"].get(name).is_some();
        ensure(!is_elsewhere, "its groups are a distributed claim, which flagship does not follow")?;
        let named = texts(&claims[name])
            .ok_or_else(|| refusal(&format!("its claim {name:?} is neither a string nor a list of them")))?;
        groups.extend(named.into_iter().map(|group| mappings.groups.prefixed(group)));
    }
    let uid = Some(&mappings.uid.claim).filter(|name| !name.is_empty()).map(|name| text(name)).transpose()?;
    let user = mappings.username.prefixed(user);

    // The hub is asked about these names next, and would let system:masters do anything.
    let is_reserved = |name: &String| name_on_member(name.trim(), &[]) != name.trim();
    ensure(
        !groups.iter().chain([&user]).any(is_reserved),
        "it claims a name that Kubernetes reserves, such as one in system:",
    )?;
    groups.push(AUTHENTICATED.to_owned());
    Ok(Identity { user, uid: uid.map(str::to_owned), groups, extras: Default::default() })
}

/// A claim that is a string or a list of strings. One that is missing has none.
fn texts(claim: &Value) -> Option<Vec<&str>> {
    match claim {
        Value::Null => Some(Vec::new()),
        Value::Array(list) => list.iter().map(Value::as_str).collect(),
        single => Some(vec![single.as_str()?]),
    }
}
