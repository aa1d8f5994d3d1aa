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
use tonic::Code;

use super::{
    Config,
    connect::{Caller, Credentials},
};
use crate::{
    api::EnrolmentToken,
    k8s::{
        object::{Key, Object, ObjectExt, set},
        object_api::{ObjectApi, resource},
        work_queue::until,
    },
    link::proto::flagship::{Authorities, CertifyRequest, FollowRequest, enrolment_client::EnrolmentClient},
    net::{
        tls,
        tls::{ClientCa, Trust},
    },
    runtime::certificates::authority,
    util::backoff::Backoff,
};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
/// A key that is waiting for its certificate.
const NEXT_KEY: &str = "next.key";
const BUNDLE: &str = "ca.crt";
/// The member and the enrolment id, with a dot between them.
const ENROLMENT: &str = "enrolment";
/// Another enrolment and the key for it, which replace the above only once the hub has accepted them.
const NEW_ENROLMENT: &str = "new.enrolment";
const NEW_KEY: &str = "new.key";
const RETRY: Duration = Duration::from_mins(10);

pub struct Identity {
    secrets: ObjectApi,
    key: Key,
    /// The last that was read or written, for when the API server is away.
    held: Mutex<Option<Arc<Object>>>,
    /// Set when the certificate is to be replaced although it is not due.
    is_outdated: Mutex<bool>,
    /// When this process may next renew on a schedule, however wrong its clock.
    not_before: Mutex<Instant>,
    /// When renewing, having failed, is worth another link.
    retry_at: Mutex<Instant>,
}

fn text(secret: &Object, key: &str) -> String {
    String::from_utf8_lossy(&secret.secret(key).unwrap_or_default()).into_owned()
}

fn pair_in(secret: &Object) -> Option<Arc<CertifiedKey>> {
    tls::key_pair(&secret.secret(CERTIFICATE)?, &secret.secret(KEY)?).ok()
}

/// A third of the way through its life, which leaves the rest for outages.
fn due(pair: &CertifiedKey) -> Option<(Timestamp, Duration)> {
    let (issued, expires) = authority::issued_and_expiry(pair.cert.first()?)?;
    let third = Duration::try_from(expires.duration_since(issued)).ok()? / 3;
    Some((issued.checked_add(third).ok()?, third))
}

fn new_key() -> Result<String, String> {
    Ok(tls::new_key().map_err(|error| error.to_string())?.serialize_pem())
}

/// A certificate for the first of `keys` that the hub takes, and that key.
async fn certify<'k>(
    config: &Config,
    credentials: &Credentials,
    enrolment: &str,
    token: &Result<EnrolmentToken, String>,
    keys: &'k [String],
) -> Result<(String, &'k str), String> {
    let Some((member, id)) = enrolment.split_once('.') else {
        return Err(token.as_ref().err().cloned().unwrap_or_default());
    };
    let mut hub = EnrolmentClient::with_origin(credentials.channel(config).await?, credentials.url.clone());
    let mut problem = String::new();
    for pem in keys {
        let Ok(key) = KeyPair::from_pem(pem) else { continue };
        let request = CertifyRequest {
            member: member.to_owned(),
            enrolment_id: id.to_owned(),
            secret: token.as_ref().map(|token| token.secret.clone()).unwrap_or_default(),
            public_key: key.subject_public_key_info().into(),
        };
        match hub.certify(request).await {
            Ok(reply) => return Ok((reply.into_inner().certificate, pem)),
            Err(status) if status.code() == Code::Unauthenticated => problem = status.message().to_owned(),
            Err(status) => return Err(status.message().to_owned()),
        }
    }
    Err(problem)
}

impl Identity {
    pub fn new(config: &Config, client: &kube::Client) -> Option<Self> {
        let enrolment = &config.auth.enrolment;
        enrolment.token_file.as_ref().map(|_| Self {
            secrets: ObjectApi::new(client, resource("v1", "Secret")),
            key: Key::new(&enrolment.namespace, &enrolment.secret),
            held: Mutex::default(),
            is_outdated: Mutex::default(),
            not_before: Mutex::new(Instant::now()),
            retry_at: Mutex::new(Instant::now()),
        })
    }

    async fn change(&self, edit: impl FnMut(&mut Object) + Send) -> Result<Arc<Object>, String> {
        let secret = self.secrets.ensure(&self.key, edit).await;
        let secret = secret.map_err(|error| format!("Secret {}: {error}", self.key))?;
        *self.held.lock() = Some(secret.clone());
        Ok(secret)
    }

    fn renewal(&self, secret: &Object) -> Instant {
        let due = pair_in(secret).and_then(|pair| due(&pair)).filter(|_| !*self.is_outdated.lock());
        let from_now = |at| if at <= Timestamp::now() { Duration::ZERO } else { until(at) };
        due.map_or_else(Instant::now, |(at, _)| (Instant::now() + from_now(at)).max(*self.not_before.lock()))
    }

    /// The hub did not accept the certificate. Its CA may have been replaced while the agent was away.
    pub fn doubt(&self) {
        *self.is_outdated.lock() = true;
    }

    /// Gives `credentials` a certificate and the hub's bundle, after enrolling or renewing if that is due.
    pub async fn complete(&self, config: &Config, credentials: &mut Credentials) -> Result<(), String> {
        let token = config.auth.enrolment.read_token();
        let wanted = token.as_ref().ok().map(|token| format!("{}.{}", token.member, token.id));
        let is_other = |secret: &Object| wanted.clone().filter(|wanted| *wanted != text(secret, ENROLMENT));
        let start = |secret: &mut Object| {
            if let Some(wanted) = is_other(secret).filter(|_| pair_in(secret).is_none()) {
                set(&mut secret.data, &["data"], Value::Null);
                secret.set_secret(ENROLMENT, wanted);
            }
        };
        let read = self.change(start).await;
        let mut secret = read.or_else(|problem| self.held.lock().clone().ok_or(problem))?;
        // The token may be for another hub, so this is tried with nothing of the old identity. It may also be stale.
        if let Some(wanted) = is_other(&secret) {
            match self.switch(config, credentials, &wanted, &token).await {
                Ok(switched) => secret = switched,
                Err(problem) => tracing::warn!(problem, "cannot enrol with the token; keeping the earlier identity"),
            }
        }
        credentials.adopt(&secret);
        if self.renewal(&secret) <= Instant::now() {
            let is_usable =
                |pair: &Arc<CertifiedKey>| tls::expiry(&pair.cert[0]).is_some_and(|at| at > Timestamp::now());
            match self.renew(config, credentials, &secret, &token).await {
                Ok(renewed) => secret = renewed,
                Err(problem) if pair_in(&secret).as_ref().is_some_and(is_usable) => {
                    tracing::warn!(problem, "cannot renew the certificate");
                    *self.is_outdated.lock() = false;
                    *self.not_before.lock() = Instant::now() + RETRY;
                    *self.retry_at.lock() = Instant::now() + RETRY;
                }
                Err(problem) => return Err(problem),
            }
            credentials.adopt(&secret);
        }
        Ok(())
    }

    async fn renew(
        &self,
        config: &Config,
        credentials: &Credentials,
        secret: &Object,
        token: &Result<EnrolmentToken, String>,
    ) -> Result<Arc<Object>, String> {
        let (enrolment, fresh) = (text(secret, ENROLMENT), new_key()?);
        let add_key = |secret: &mut Object| {
            if KeyPair::from_pem(&text(secret, NEXT_KEY)).is_err() {
                secret.set_secret(NEXT_KEY, &fresh);
            }
        };
        let secret = self.change(add_key).await?;
        // Without a current certificate, only the key on the hub's record is taken, which may be either.
        let keys = [NEXT_KEY, KEY].map(|name| text(&secret, name));
        let (certificate, key) = certify(config, credentials, &enrolment, token, &keys).await?;
        self.store(&certificate, key, |secret| set(&mut secret.data, &["data", NEXT_KEY], Value::Null)).await
    }

    async fn switch(
        &self,
        config: &Config,
        credentials: &Credentials,
        enrolment: &str,
        token: &Result<EnrolmentToken, String>,
    ) -> Result<Arc<Object>, String> {
        let fresh = new_key()?;
        let add_key = |secret: &mut Object| {
            if text(secret, NEW_ENROLMENT) != enrolment {
                secret.set_secret(NEW_ENROLMENT, enrolment);
                secret.set_secret(NEW_KEY, &fresh);
            }
        };
        let keys = [text(&*self.change(add_key).await?, NEW_KEY)];
        let (certificate, key) = certify(config, credentials, enrolment, token, &keys).await?;
        let forget = |secret: &mut Object| {
            set(&mut secret.data, &["data"], Value::Null);
            secret.set_secret(ENROLMENT, enrolment);
        };
        self.store(&certificate, key, forget).await
    }

    async fn store(
        &self,
        certificate: &str,
        key: &str,
        tidy: impl Fn(&mut Object) + Sync,
    ) -> Result<Arc<Object>, String> {
        let pair = tls::key_pair(certificate.as_bytes(), key.as_bytes()).map_err(|error| error.to_string())?;
        let fill = |secret: &mut Object| {
            tidy(secret);
            secret.set_secret(CERTIFICATE, certificate);
            secret.set_secret(KEY, key);
        };
        let secret = self.change(fill).await?;
        tracing::info!(expires = ?tls::expiry(&pair.cert[0]), "received a certificate");
        *self.is_outdated.lock() = false;
        *self.not_before.lock() = Instant::now() + due(&pair).map_or(Duration::ZERO, |(_, third)| third);
        Ok(secret)
    }

    /// Learns of the hub's CAs for as long as the link lasts. Returns why the agent must connect anew.
    pub async fn follow(&self, caller: &Caller) -> String {
        let due = self.held.lock().clone().map_or_else(Instant::now, |secret| self.renewal(&secret));
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
        let outdated = async {
            while let Err(problem) = self.learn(caller).await {
                tracing::debug!(problem, "not following the hub's CAs");
                backoff.sleep().await;
            }
            self.doubt();
        };
        tokio::select! {
            () = sleep_until(due) => "the certificate is due for renewal".to_owned(),
            () = outdated => "the hub has a new CA for agents".to_owned(),
        }
    }

    /// Returns once the certificate is from a CA that no longer issues.
    async fn learn(&self, caller: &Caller) -> Result<(), String> {
        let (started, describe) = (Instant::now(), |status: tonic::Status| status.message().to_owned());
        let request = caller.signed(FollowRequest {}).await.map_err(describe)?;
        let mut hub = EnrolmentClient::with_origin(caller.channel.clone(), caller.url.clone());
        let mut changes = hub.follow(request).await.map_err(describe)?.into_inner();
        while let Some(Authorities { serving_bundle, agent_issuer }) = changes.message().await.map_err(describe)? {
            let has_bundle = tls::certificates(serving_bundle.as_bytes()).is_ok();
            let keep = |secret: &mut Object| {
                if has_bundle {
                    secret.set_secret(BUNDLE, &serving_bundle);
                }
            };
            let held = pair_in(&*self.change(keep).await?).zip(ClientCa::from_pem(agent_issuer.as_bytes()).ok());
            if held.is_some_and(|(pair, issuer)| issuer.verify(&pair.cert).is_none()) {
                // This must not turn into a loop of new links.
                let retry_at = *self.retry_at.lock();
                sleep_until(retry_at.max(started + Duration::from_secs(2))).await;
                return Ok(());
            }
        }
        Err("the stream ended".to_owned())
    }
}

impl Credentials {
    fn adopt(&mut self, secret: &Object) {
        self.certificate = pair_in(secret);
        if let Ok(mut learned) = tls::certificates(text(secret, BUNDLE).as_bytes()) {
            if let Trust::Roots(configured) = &self.trust {
                learned.extend(configured.iter().cloned());
            }
            // The system's roots vouch for something in front of the principal, of which the hub knows nothing.
            if self.trust != Trust::System {
                self.trust = Trust::Roots(learned);
            }
        }
    }
}
