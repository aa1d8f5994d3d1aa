//! Access and refresh tokens. Stock agents read them without verifying, so their claims are upstream's.

use std::{convert::Infallible, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use kube::runtime::watcher;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::watch;

use super::{AgentLogin, AuthError};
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
    modules::principal::directory::DeclaredAgent,
};

const ISSUER: &str = "argocd-agent-server";
const LIVE_VIEW_AUDIENCE: &str = "argocd-agent-server-resource-proxy";
const SECRET: &str = "flagship-principal-jwt";
/// The key that signs and verifies. To rotate, move it to [`PREVIOUS`], which only verifies; a new one appears.
const CURRENT: &str = "current";
const PREVIOUS: &str = "previous";
const MIN_KEY_BYTES: usize = 32;

/// The two tokens that a login gives.
#[derive(Clone, Copy)]
pub enum TokenKind {
    /// Goes with every call.
    Access,
    /// Obtains new access tokens.
    Refresh,
}

impl TokenKind {
    fn audience(self) -> String {
        match self {
            Self::Access => format!("{ISSUER}-access"),
            Self::Refresh => format!("{ISSUER}-refresh"),
        }
    }

    fn lifetime(self) -> Duration {
        match self {
            Self::Access => Duration::from_mins(5),
            Self::Refresh => Duration::from_hours(24),
        }
    }
}

/// What a good token says.
pub struct VerifiedToken {
    pub login: AgentLogin,
    /// When it ends, in seconds since the Unix epoch.
    pub expires_at: i64,
}

/// The agent that a token for the live view was issued for.
#[derive(Deserialize)]
pub struct LiveViewClaims {
    #[serde(rename = "sub")]
    pub name: String,
    pub uid: String,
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

/// Signs and verifies tokens, with a key that all replicas share through a Secret.
pub struct Tokens {
    secret: Store,
    key: Key,
    /// Why there is no usable key, if there is none.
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

    /// Waits until there is a key, telling `report` what is in the way meanwhile.
    pub async fn wait_for_key(&self, report: impl Fn(&str)) {
        let has_key = |problem: &Option<String>| problem.as_deref().inspect(|problem| report(problem)).is_none();
        drop(self.problem.subscribe().wait_for(has_key).await);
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

    fn current(&self) -> Result<Vec<u8>, AuthError> {
        self.stored(CURRENT).ok_or(AuthError::NoSigningKey)
    }

    pub fn issue(&self, login: &AgentLogin, kind: TokenKind) -> Result<String, AuthError> {
        let now = jiff::Timestamp::now().as_second();
        let AgentLogin { agent: DeclaredAgent { name, mode, uid }, version, namespace } = login.clone();
        self.sign(&Claims {
            iss: ISSUER.to_owned(),
            aud: [kind.audience()],
            sub: json!(Subject { name, mode }).to_string(),
            jti: unique_id(),
            iat: now,
            nbf: now,
            exp: now + kind.lifetime().as_secs() as i64,
            uid,
            version,
            namespace,
        })
    }

    pub fn verify(&self, token: &str, kind: TokenKind) -> Result<VerifiedToken, AuthError> {
        let Claims { sub, exp, uid, version, namespace, .. } =
            self.decode(token, &kind.audience(), &["iss", "aud", "exp"])?;
        let Subject { name, mode } = serde_json::from_str(&sub).map_err(|_| AuthError::InvalidToken)?;
        let login = AgentLogin { agent: DeclaredAgent { name, mode, uid }, version, namespace };
        Ok(VerifiedToken { login, expires_at: exp })
    }

    /// The token that Argo CD shows the resource proxy. It is the same for as long as the key and the agent are.
    pub fn issue_for_live_view(&self, agent: &DeclaredAgent) -> Result<String, AuthError> {
        self.sign(&json!({"iss": ISSUER, "aud": [LIVE_VIEW_AUDIENCE], "sub": agent.name, "uid": agent.uid}))
    }

    pub fn verify_for_live_view(&self, token: &str) -> Result<LiveViewClaims, AuthError> {
        self.decode(token, LIVE_VIEW_AUDIENCE, &["iss", "aud"])
    }

    fn sign(&self, claims: &impl Serialize) -> Result<String, AuthError> {
        EncodingKey::from_secret(&self.current()?)
            .and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::HS256), claims, &key))
            .map_err(AuthError::Signing)
    }

    /// The claims of a token that the current or the previous key has signed.
    fn decode<T: DeserializeOwned>(&self, token: &str, audience: &str, required: &[&str]) -> Result<T, AuthError> {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.set_issuer(&[ISSUER]);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(required);
        validation.leeway = 0;
        let decode_with = |key: Vec<u8>| {
            let key = DecodingKey::from_secret(&key).ok()?;
            Some(jsonwebtoken::decode(token, &key, &validation).ok()?.claims)
        };
        decode_with(self.current()?).or_else(|| decode_with(self.stored(PREVIOUS)?)).ok_or(AuthError::InvalidToken)
    }
}
