//! The key and certificate of an enrolled agent, which live in a Secret of its own cluster.
//!
//! A key is stored before the hub hears of it, and the hub certifies the key on its record any number of times. So
//! wherever the agent is killed, its next attempt goes on from there.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use rcgen::{KeyPair, PublicKeyData};
use rustls::sign::CertifiedKey;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use tonic::{Code, Status};

use super::{
    config::{Config, TokenFileError},
    connect::{ChannelError, PrincipalClient, open_channel},
    credentials::Credentials,
};
use crate::{
    api::EnrolmentToken,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        object_api::{ObjectApi, resource},
        work_queue::until,
    },
    link::proto::flagship::{Authorities, CertifyRequest, FollowRequest, enrolment_client::EnrolmentClient},
    net::tls::{self, ClientCa, PemError},
    runtime::certificates::authority,
    util::{backoff::Backoff, text::decode_lossy},
};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
/// A key that is waiting for its certificate.
const NEXT_KEY: &str = "next.key";
/// The CAs that the hub has named for its principal.
const BUNDLE: &str = "ca.crt";
/// The member and the enrolment id, with a dot between them.
const ENROLMENT: &str = "enrolment";
/// Another enrolment and the key for it, which replace the above only once the hub has accepted them.
const NEW_ENROLMENT: &str = "new.enrolment";
const NEW_KEY: &str = "new.key";

/// How long the agent goes on with a certificate that it has failed to renew.
const RENEWAL_RETRY_DELAY: Duration = Duration::from_mins(10);
/// How long a link lasts before a new CA may end it, so that there is no tight loop of new links.
const MIN_LINK_AGE: Duration = Duration::from_secs(2);
const FOLLOW_RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

/// Why the agent could not enrol, renew its certificate, or follow the hub's CAs.
#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("Secret {key}: {source}")]
    WriteSecret { key: Key, source: CallError },
    #[error(transparent)]
    ReadToken(TokenFileError),
    #[error("the agent's Secret names no enrolment")]
    NoEnrolment,
    #[error("the agent's Secret holds no usable key")]
    NoKey,
    #[error("cannot generate a key: {0}")]
    GenerateKey(#[source] rcgen::Error),
    #[error(transparent)]
    OpenChannel(#[from] ChannelError),
    #[error("{}", .0.message())]
    Certify(#[source] Status),
    #[error("the hub's certificate is unusable: {0}")]
    ParseCertificate(#[source] PemError),
    #[error("{}", .0.message())]
    Follow(#[source] Status),
    #[error("the stream ended")]
    FollowEnded,
}

/// Why the agent needs a new certificate, and so a new link.
#[derive(Debug, thiserror::Error)]
pub enum RenewalCause {
    #[error("the certificate is due for renewal")]
    Due,
    #[error("the hub has a new CA for agents")]
    NewCa,
}

/// An enrolled agent's Secret, and when its certificate is renewed.
pub struct EnrolledIdentity {
    secrets: ObjectApi,
    key: Key,
    /// The Secret as it was last read or written, for when the API server is away.
    last_secret: Mutex<Option<Arc<Object>>>,
    schedule: Mutex<RenewalSchedule>,
}

/// What decides the time of a renewal, beside the certificate's own dates.
struct RenewalSchedule {
    /// Whether the certificate is to be replaced although it is not due.
    is_forced: bool,
    /// When this process may next renew on a schedule, however wrong its clock.
    not_before: Instant,
    /// When renewing, having failed, is worth another link.
    retry_at: Instant,
}

/// Asks the hub for certificates.
struct Certifier<'a> {
    config: &'a Config,
    credentials: &'a Credentials,
    /// The enrolment token. It is needed only until the hub has a key on record, so its file may be gone.
    token: &'a Result<EnrolmentToken, TokenFileError>,
}

/// A certificate from the hub and its key, both as PEM.
struct CertifiedPem {
    certificate: String,
    key: String,
}

impl Certifier<'_> {
    /// A certificate for the first of `keys` that the hub takes.
    async fn certify(&self, enrolment: &str, keys: &[String]) -> Result<CertifiedPem, IdentityError> {
        let Some((member, id)) = enrolment.split_once('.') else {
            return Err(match self.token {
                Ok(_) => IdentityError::NoEnrolment,
                Err(error) => IdentityError::ReadToken(error.clone()),
            });
        };
        let channel = open_channel(self.config, self.credentials).await?;
        let mut service = EnrolmentClient::with_origin(channel, self.credentials.url().clone());
        let mut last_error = IdentityError::NoKey;
        for pem in keys {
            let Ok(key) = KeyPair::from_pem(pem) else { continue };
            let request = CertifyRequest {
                member: member.to_owned(),
                enrolment_id: id.to_owned(),
                secret: self.token.as_ref().map(|token| token.secret.clone()).unwrap_or_default(),
                public_key: key.subject_public_key_info().into(),
            };
            match service.certify(request).await {
                Ok(reply) => return Ok(CertifiedPem { certificate: reply.into_inner().certificate, key: pem.clone() }),
                Err(status) if status.code() == Code::Unauthenticated => last_error = IdentityError::Certify(status),
                Err(status) => return Err(IdentityError::Certify(status)),
            }
        }
        Err(last_error)
    }
}

impl EnrolledIdentity {
    /// The agent's identity, or `None` if it does not enrol.
    pub fn new(config: &Config, client: &kube::Client) -> Option<Self> {
        let enrolment = &config.auth.enrolment;
        let now = Instant::now();
        enrolment.token_file.is_some().then(|| Self {
            secrets: ObjectApi::new(client, resource("v1", "Secret")),
            key: Key::new(&enrolment.namespace, &enrolment.secret),
            last_secret: Mutex::default(),
            schedule: Mutex::new(RenewalSchedule { is_forced: false, not_before: now, retry_at: now }),
        })
    }

    /// Makes the next attempt to connect renew the certificate, due or not.
    pub fn force_renewal(&self) {
        self.schedule.lock().is_forced = true;
    }

    /// Gives `credentials` a certificate and the hub's bundle, after enrolling or renewing if that is due.
    pub async fn complete(&self, config: &Config, credentials: &mut Credentials) -> Result<(), IdentityError> {
        let token = config.auth.enrolment.read_token();
        let wanted = token.as_ref().ok().map(|token| format!("{}.{}", token.member, token.id));
        let other_enrolment = |secret: &Object| wanted.as_deref().filter(|wanted| *wanted != text(secret, ENROLMENT));
        let start_if_uncertified = |secret: &mut Object| {
            if let Some(enrolment) = other_enrolment(secret)
                && key_pair_in(secret).is_none()
            {
                reset(secret, enrolment);
            }
        };
        let mut secret = match self.edit_secret(start_if_uncertified).await {
            Ok(secret) => secret,
            Err(error) => self.last_secret.lock().clone().ok_or(error)?,
        };
        // The token may be for another hub, so this is tried with nothing of the old identity. It may also be stale.
        if let Some(enrolment) = other_enrolment(&secret) {
            match self.switch(Certifier { config, credentials, token: &token }, enrolment).await {
                Ok(switched) => secret = switched,
                Err(error) => {
                    let problem = error.to_string();
                    tracing::warn!(problem, "cannot enrol with the token; keeping the earlier identity");
                }
            }
        }
        load_into(credentials, &secret);
        if self.renewal_time(&secret) > Instant::now() {
            return Ok(());
        }
        match self.renew(Certifier { config, credentials, token: &token }, &secret).await {
            Ok(renewed) => load_into(credentials, &renewed),
            Err(error) if has_unexpired_certificate(&secret) => {
                tracing::warn!(problem = error.to_string(), "cannot renew the certificate");
                let retry_at = Instant::now() + RENEWAL_RETRY_DELAY;
                *self.schedule.lock() = RenewalSchedule { is_forced: false, not_before: retry_at, retry_at };
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Stores the hub's CAs as they change, and returns when the agent needs a new certificate.
    pub async fn until_renewal(&self, client: &PrincipalClient) -> RenewalCause {
        let secret = self.last_secret.lock().clone();
        let due = secret.map_or_else(Instant::now, |secret| self.renewal_time(&secret));
        let issuer_changed = async {
            let mut backoff = FOLLOW_RETRY;
            while let Err(error) = self.follow_authorities(client).await {
                tracing::debug!(problem = error.to_string(), "not following the hub's CAs");
                backoff.sleep().await;
            }
            self.force_renewal();
        };
        tokio::select! {
            () = sleep_until(due) => RenewalCause::Due,
            () = issuer_changed => RenewalCause::NewCa,
        }
    }

    /// Stores each bundle that the hub sends. Returns once the certificate is from a CA that no longer issues.
    async fn follow_authorities(&self, client: &PrincipalClient) -> Result<(), IdentityError> {
        let started = Instant::now();
        let request = client.request(FollowRequest {}).await.map_err(IdentityError::Follow)?;
        let mut service = client.service(EnrolmentClient::with_origin);
        let mut changes = service.follow(request).await.map_err(IdentityError::Follow)?.into_inner();
        while let Some(authorities) = changes.message().await.map_err(IdentityError::Follow)? {
            let Authorities { serving_bundle, agent_issuer } = authorities;
            let has_bundle = tls::certificates(serving_bundle.as_bytes()).is_ok();
            let store_bundle = |secret: &mut Object| {
                if has_bundle {
                    secret.set_secret(BUNDLE, &serving_bundle);
                }
            };
            let secret = self.edit_secret(store_bundle).await?;
            if is_from_other_issuer(&secret, &agent_issuer) {
                let retry_at = self.schedule.lock().retry_at;
                sleep_until(retry_at.max(started + MIN_LINK_AGE)).await;
                return Ok(());
            }
        }
        Err(IdentityError::FollowEnded)
    }

    /// When the certificate in `secret` is to be renewed, which is now if there is none.
    fn renewal_time(&self, secret: &Object) -> Instant {
        let schedule = self.schedule.lock();
        match key_pair_in(secret).and_then(|pair| RenewalPoint::of(&pair)) {
            Some(RenewalPoint { at, .. }) if !schedule.is_forced => {
                let remaining = if at <= Timestamp::now() { Duration::ZERO } else { until(at) };
                schedule.not_before.max(Instant::now() + remaining)
            }
            _ => Instant::now(),
        }
    }

    /// Gets a new key certified for the enrolment in `secret`.
    async fn renew(&self, certifier: Certifier<'_>, secret: &Object) -> Result<Arc<Object>, IdentityError> {
        let enrolment = text(secret, ENROLMENT);
        let new_key = generate_key()?;
        let add_key = |secret: &mut Object| {
            if KeyPair::from_pem(&text(secret, NEXT_KEY)).is_err() {
                secret.set_secret(NEXT_KEY, &new_key);
            }
        };
        let secret = self.edit_secret(add_key).await?;
        // Without a current certificate, only the key on the hub's record is taken, which may be either.
        let keys = [NEXT_KEY, KEY].map(|name| text(&secret, name));
        let certified = certifier.certify(&enrolment, &keys).await?;
        self.store(&certified, |secret| set(&mut secret.data, &["data", NEXT_KEY], Value::Null)).await
    }

    /// Replaces the identity with one for another enrolment, provided that the hub accepts that.
    async fn switch(&self, certifier: Certifier<'_>, enrolment: &str) -> Result<Arc<Object>, IdentityError> {
        let new_key = generate_key()?;
        let add_key = |secret: &mut Object| {
            if text(secret, NEW_ENROLMENT) != enrolment {
                secret.set_secret(NEW_ENROLMENT, enrolment);
                secret.set_secret(NEW_KEY, &new_key);
            }
        };
        let secret = self.edit_secret(add_key).await?;
        let certified = certifier.certify(enrolment, &[text(&secret, NEW_KEY)]).await?;
        self.store(&certified, |secret| reset(secret, enrolment)).await
    }

    /// Stores a certificate, in the same write in which `clean_up` removes what led to it.
    async fn store(
        &self,
        CertifiedPem { certificate, key }: &CertifiedPem,
        clean_up: impl Fn(&mut Object) + Sync,
    ) -> Result<Arc<Object>, IdentityError> {
        let pair = tls::key_pair(certificate.as_bytes(), key.as_bytes()).map_err(IdentityError::ParseCertificate)?;
        let fill = |secret: &mut Object| {
            clean_up(secret);
            secret.set_secret(CERTIFICATE, certificate);
            secret.set_secret(KEY, key);
        };
        let secret = self.edit_secret(fill).await?;
        tracing::info!(expires = ?tls::expiry(&pair.cert[0]), "received a certificate");
        let mut schedule = self.schedule.lock();
        schedule.is_forced = false;
        schedule.not_before = Instant::now() + RenewalPoint::of(&pair).map_or(Duration::ZERO, |point| point.age);
        Ok(secret)
    }

    async fn edit_secret(&self, edit: impl FnMut(&mut Object) + Send) -> Result<Arc<Object>, IdentityError> {
        let secret = self.secrets.ensure(&self.key, edit).await;
        let secret = secret.map_err(|source| IdentityError::WriteSecret { key: self.key.clone(), source })?;
        *self.last_secret.lock() = Some(secret.clone());
        Ok(secret)
    }
}

/// The point at which a certificate is due: a third of the way through its life, which leaves the rest for outages.
struct RenewalPoint {
    at: Timestamp,
    /// The certificate's age then.
    age: Duration,
}

impl RenewalPoint {
    fn of(pair: &CertifiedKey) -> Option<Self> {
        let (issued, expires) = authority::issued_and_expiry(pair.cert.first()?)?;
        let age = Duration::try_from(expires.duration_since(issued)).ok()? / 3;
        Some(Self { at: issued.checked_add(age).ok()?, age })
    }
}

/// One key of a Secret, which is empty if it is missing.
fn text(secret: &Object, key: &str) -> String {
    decode_lossy(&secret.secret(key).unwrap_or_default()).into_owned()
}

fn key_pair_in(secret: &Object) -> Option<Arc<CertifiedKey>> {
    tls::key_pair(&secret.secret(CERTIFICATE)?, &secret.secret(KEY)?).ok()
}

fn has_unexpired_certificate(secret: &Object) -> bool {
    key_pair_in(secret).and_then(|pair| tls::expiry(&pair.cert[0])).is_some_and(|expiry| expiry > Timestamp::now())
}

fn is_from_other_issuer(secret: &Object, issuer_pem: &str) -> bool {
    let Some(pair) = key_pair_in(secret) else { return false };
    ClientCa::from_pem(issuer_pem.as_bytes()).is_ok_and(|issuer| issuer.verify(&pair.cert).is_none())
}

/// Empties the Secret, and names `enrolment` in it.
fn reset(secret: &mut Object, enrolment: &str) {
    set(&mut secret.data, &["data"], Value::Null);
    secret.set_secret(ENROLMENT, enrolment);
}

fn generate_key() -> Result<String, IdentityError> {
    Ok(tls::new_key().map_err(IdentityError::GenerateKey)?.serialize_pem())
}

fn load_into(credentials: &mut Credentials, secret: &Object) {
    credentials.set_certificate(key_pair_in(secret));
    if let Ok(bundle) = tls::certificates(text(secret, BUNDLE).as_bytes()) {
        credentials.trust_bundle(bundle);
    }
}
