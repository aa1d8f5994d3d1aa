//! One issuer's public keys: finding them, keeping them current, and checking signatures with them.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation, jwk::Jwk};
use serde::Deserialize;
use serde_json::Value;
use tokio::{sync::Mutex, time::Instant};

use super::{
    file::{self, InvalidFile, IssuerConfig, is_https_url},
    refusal,
};
use crate::{
    net::{
        kube_http::ApiError,
        rest_client,
        tls::{self, Trust},
    },
    util::{error::describe, json::elements},
};

/// How long keys are used before they are read again. While that fails, they stay in use.
const MAX_AGE: Duration = Duration::from_mins(5);
/// The least time between two reads, however many tokens name an unknown key.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(2);
const MAX_KEYS: usize = 100;

pub struct Keys {
    issuer: String,
    discovery_url: String,
    trust: Trust,
    current: ArcSwap<Vec<Key>>,
    /// Held during a read, so that concurrent requests share one.
    fetches: Mutex<Fetches>,
}

struct Key {
    id: Option<String>,
    key: DecodingKey,
}

/// When the keys were last asked for and last read. A caller who hangs up in between changes only the first.
#[derive(Default)]
struct Fetches {
    attempted: Option<Instant>,
    succeeded: Option<Instant>,
    has_failed: bool,
}

fn is_within(time: Option<Instant>, age: Duration) -> bool {
    time.is_some_and(|time| time.elapsed() < age)
}

impl Keys {
    pub fn new(config: &IssuerConfig) -> Result<Self, InvalidFile> {
        let roots = tls::certificates(config.certificate_authority.as_bytes());
        let is_usable = roots.is_ok() || config.certificate_authority.is_empty();
        file::ensure(is_usable, "issuer.certificateAuthority", "must be certificates as PEM")?;
        let discovery_url = match &*config.discovery_url {
            "" => format!("{}/.well-known/openid-configuration", config.url.trim_end_matches('/')),
            given => given.to_owned(),
        };
        Ok(Self {
            issuer: config.url.clone(),
            discovery_url,
            trust: roots.map_or(Trust::System, Trust::Roots),
            current: ArcSwap::default(),
            fetches: Mutex::default(),
        })
    }

    /// The claims of `token`, if one of the issuer's keys has signed it.
    pub async fn verify(&self, token: &str) -> Result<Value, ApiError> {
        // With a shared secret as the algorithm, the public key would do as that secret.
        let header = jsonwebtoken::decode_header(token).ok();
        let header = header.filter(|header| matches!(header.alg.family(), AlgorithmFamily::Rsa | AlgorithmFamily::Ec));
        let header = header.ok_or_else(|| refusal("it is not a JWT that is signed with RSA, ES256 or ES384"))?;
        let attempt = || self.claims(token, header.alg, header.kid.as_deref());
        if let Some(claims) = attempt() {
            return Ok(claims);
        }
        let is_current = self.fetch_unless(|last| is_within(last.attempted, MIN_FETCH_INTERVAL)).await;
        attempt().ok_or_else(|| {
            if is_current {
                refusal("none of its issuer's keys has signed it")
            } else {
                ApiError::unavailable("the keys of the token's issuer cannot be read right now; the log says why")
            }
        })
    }

    fn claims(&self, token: &str, algorithm: Algorithm, key_id: Option<&str>) -> Option<Value> {
        // The claims are judged by Kubernetes' rules, afterwards.
        let mut signature_only = Validation::new(algorithm);
        signature_only.required_spec_claims.clear();
        (signature_only.validate_exp, signature_only.validate_aud) = (false, false);
        let keys = self.current.load();
        let mut candidates = keys.iter().filter(|key| key_id.is_none() || key.id.as_deref() == key_id);
        candidates.find_map(|Key { key, .. }| Some(jsonwebtoken::decode(token, key, &signature_only).ok()?.claims))
    }

    pub async fn refresh_if_old(&self) {
        self.fetch_unless(|last| is_within(last.succeeded, MAX_AGE)).await;
    }

    /// Reads the keys, unless the last read `suffices`. Returns whether the latest has succeeded.
    async fn fetch_unless(&self, suffices: impl Fn(&Fetches) -> bool) -> bool {
        let mut last = self.fetches.lock().await;
        if !suffices(&last) {
            last.attempted = Some(Instant::now());
            let fetched = self.fetch().await.map(|keys| self.current.store(Arc::new(keys)));
            (last.attempted, last.has_failed) = (Some(Instant::now()), fetched.is_err());
            match fetched {
                Ok(()) => last.succeeded = last.attempted,
                Err(error) => {
                    tracing::warn!(issuer = self.issuer, problem = describe(&*error), "cannot read an issuer's keys");
                }
            }
        }
        last.succeeded.is_some() && !last.has_failed
    }

    async fn fetch(&self) -> anyhow::Result<Vec<Key>> {
        let discovery = self.get(&self.discovery_url).await.context("its discovery document")?;
        ensure!(
            discovery["issuer"] == *self.issuer,
            "its discovery document names another issuer; set issuer.url to exactly that"
        );
        let url = discovery["jwks_uri"].as_str().filter(|url| is_https_url(url));
        let set =
            self.get(url.context("its discovery document has no https jwks_uri")?).await.context("its key set")?;
        // A key of a type that is unknown here must not hide the others.
        let key = |entry: &Value| {
            let jwk = Jwk::deserialize(entry).ok()?;
            Some(Key { key: DecodingKey::from_jwk(&jwk).ok()?, id: jwk.common.key_id })
        };
        ensure!(set["keys"].is_array(), "its key set has no list of keys");
        Ok(elements(&set, "keys").filter_map(key).take(MAX_KEYS).collect())
    }

    async fn get(&self, url: &str) -> anyhow::Result<Value> {
        let reply = rest_client::send(&self.trust, url, &[], None).await?;
        ensure!(reply.code.is_success(), "it answered {}", reply.code);
        Ok(reply.json)
    }
}
