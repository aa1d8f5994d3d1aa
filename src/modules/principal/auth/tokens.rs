//! Access and refresh tokens. Stock agents read them without verifying, so their claims are upstream's.

use std::{convert::Infallible, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use kube::runtime::watcher;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::watch;
use tonic::Status;

use super::Login;
use crate::{
    api::AgentMode,
    k8s::{
        error::CallError,
        hub::Hub,
        object::{Key, Object, ObjectExt},
        object_api::resource,
        store::Store,
        work_queue::Queue,
    },
    link::unique_id,
    modules::principal::directory::Agent,
};

const ISSUER: &str = "argocd-agent-server";
const LIVE_VIEW: &str = "argocd-agent-server-resource-proxy";
const SECRET: &str = "flagship-principal-jwt";
/// Signs and verifies. To rotate, move it to [`PREVIOUS`], which only verifies; a new one appears.
const CURRENT: &str = "current";
const PREVIOUS: &str = "previous";
const MIN_KEY_BYTES: usize = 32;

#[derive(Clone, Copy)]
pub enum Purpose {
    Access,
    Refresh,
}

impl Purpose {
    fn audience_and_lifetime(self) -> (String, Duration) {
        match self {
            Self::Access => (format!("{ISSUER}-access"), Duration::from_mins(5)),
            Self::Refresh => (format!("{ISSUER}-refresh"), Duration::from_hours(24)),
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Claims {
    iss: String,
    aud: [String; 1],
    /// A [`Subject`], as JSON in a string.
    sub: String,
    jti: String,
    iat: i64,
    nbf: i64,
    exp: i64,
    uid: String,
    version: String,
    namespace: String,
}

#[derive(Deserialize, Serialize)]
struct Subject {
    #[serde(rename = "clientID")]
    name: String,
    mode: AgentMode,
}

pub struct Tokens {
    secret: Store,
    key: Key,
    problem: watch::Sender<Option<String>>,
}

impl Tokens {
    pub fn new(hub: &Hub) -> Self {
        let by_name = watcher::Config::default().fields(&format!("metadata.name={SECRET}"));
        Self {
            secret: Store::new(&hub.client, resource("v1", "Secret"), &hub.namespace, by_name),
            key: Key::new(&hub.namespace, SECRET),
            problem: watch::Sender::new(Some(format!("the signing key in Secret {SECRET}"))),
        }
    }

    pub async fn has_key(&self, report: impl Fn(&str)) {
        drop(self.problem.subscribe().wait_for(|problem| problem.as_deref().inspect(|it| report(it)).is_none()).await);
    }

    /// Follows the Secret, and gives it a key whenever it has none.
    pub async fn maintain_key(&self) -> Infallible {
        let queue = Queue::default();
        queue.enqueue(SECRET);
        let ensure = |_| async {
            self.secret.synced(|_| ()).await;
            let outcome = self.secret.api().write(&self.key, |secret| self.with_key(secret)).await;
            self.problem.send_replace(outcome.as_ref().err().map(|error| format!("Secret {}: {error}", self.key)));
            outcome.map(|_| None)
        };
        tokio::select! {
            never = self.secret.run(|_, _| queue.enqueue(SECRET)) => never,
            never = queue.run(1, ensure) => never,
        }
    }

    fn with_key(&self, secret: Option<&Object>) -> Result<Option<Object>, CallError> {
        let mut secret = secret.cloned().unwrap_or_else(|| self.key.blank());
        match secret.secret(CURRENT).map(|key| key.len()) {
            Some(MIN_KEY_BYTES..) => return Ok(None),
            Some(1..) => {
                return Err(CallError::refused(format!("{CURRENT} is shorter than {MIN_KEY_BYTES} bytes; remove it")));
            }
            _ => {}
        }
        let mut random = [0; 48];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| CallError::refused("the system has no source of randomness"))?;
        secret.set_secret(CURRENT, BASE64_STANDARD.encode(random));
        Ok(Some(secret))
    }

    fn stored(&self, name: &str) -> Option<Vec<u8>> {
        self.secret.get(&self.key)?.secret(name).filter(|key| key.len() >= MIN_KEY_BYTES)
    }

    fn current(&self) -> Result<Vec<u8>, Status> {
        self.stored(CURRENT).ok_or_else(|| Status::unavailable("the principal has no signing key yet"))
    }

    pub fn issue(&self, login: &Login, purpose: Purpose) -> Result<String, Status> {
        let ((audience, lifetime), now) = (purpose.audience_and_lifetime(), jiff::Timestamp::now().as_second());
        let Login { agent: Agent { name, mode, uid }, version, namespace } = login.clone();
        let (sub, exp) = (json!(Subject { name, mode }).to_string(), now + lifetime.as_secs() as i64);
        let claims = Claims {
            iss: ISSUER.to_owned(),
            aud: [audience],
            sub,
            jti: unique_id(),
            iat: now,
            nbf: now,
            exp,
            uid,
            version,
            namespace,
        };
        self.sign(&claims)
    }

    fn sign(&self, claims: &impl Serialize) -> Result<String, Status> {
        EncodingKey::from_secret(&self.current()?)
            .and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::HS256), claims, &key))
            .map_err(|_| Status::unavailable("the token cannot be signed"))
    }

    fn read<T: DeserializeOwned>(&self, token: &str, audience: &str, required: &[&str]) -> Result<Option<T>, Status> {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.set_issuer(&[ISSUER]);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(required);
        validation.leeway = 0;
        let read = |key: Vec<u8>| {
            Some(jsonwebtoken::decode(token, &DecodingKey::from_secret(&key).ok()?, &validation).ok()?.claims)
        };
        Ok(read(self.current()?).or_else(|| read(self.stored(PREVIOUS)?)))
    }

    /// What Argo CD shows the resource proxy. It is the same for as long as the key and the agent are.
    pub fn issue_for_live_view(&self, agent: &Agent) -> Result<String, Status> {
        self.sign(&json!({"iss": ISSUER, "aud": [LIVE_VIEW], "sub": agent.name, "uid": agent.uid}))
    }

    /// The agent's name and UID.
    pub fn verify_for_live_view(&self, token: &str) -> Option<(String, String)> {
        let claims: Value = self.read(token, LIVE_VIEW, &["iss", "aud"]).ok()??;
        Some((claims["sub"].as_str()?.to_owned(), claims["uid"].as_str()?.to_owned()))
    }

    /// Also returns when the token expires.
    pub fn verify(&self, token: &str, purpose: Purpose) -> Result<(Login, i64), Status> {
        let claims = self.read(token, &purpose.audience_and_lifetime().0, &["iss", "aud", "exp"])?;
        let verified = claims.and_then(|Claims { sub, exp, uid, version, namespace, .. }| {
            let Subject { name, mode } = serde_json::from_str(&sub).ok()?;
            Some((Login { agent: Agent { name, mode, uid }, version, namespace }, exp))
        });
        verified
            .ok_or_else(|| Status::unauthenticated("the token is missing, expired or of the wrong kind; log in again"))
    }
}
