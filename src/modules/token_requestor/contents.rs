//! Where a token and a CA go in a Secret: into its kubeconfig if it has one, or else under keys of their own.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::k8s::{
    error::CallError,
    kubeconfig::document::{Document, ParseError},
    object::{Key, Object, ObjectExt, set},
};

const TOKEN_KEY: &str = "token";
const CA_KEY: &str = "bundle.crt";
const KUBECONFIG_KEY: &str = "kubeconfig";
const CA_FIELD: &str = "certificate-authority-data";

#[derive(Debug, thiserror::Error)]
#[error("the key kubeconfig of Secret {secret} is unusable: {source}")]
pub struct UnusableKubeconfig {
    secret: Key,
    source: ParseError,
}

impl From<UnusableKubeconfig> for CallError {
    fn from(error: UnusableKubeconfig) -> Self {
        Self::refused(error.to_string())
    }
}

/// The token and CA in a Secret, each empty if there is none.
#[derive(Default)]
pub struct Contents {
    pub token: String,
    pub ca: Vec<u8>,
}

impl Contents {
    pub fn read(secret: &Object) -> Result<Self, UnusableKubeconfig> {
        Ok(match kubeconfig_in(secret)? {
            Some(kubeconfig) => Self {
                token: kubeconfig.token().to_owned(),
                ca: BASE64_STANDARD.decode(kubeconfig.cluster(CA_FIELD)).unwrap_or_default(),
            },
            None => Self {
                token: String::from_utf8_lossy(&secret.secret(TOKEN_KEY).unwrap_or_default()).trim().to_owned(),
                ca: secret.secret(CA_KEY).unwrap_or_default(),
            },
        })
    }

    /// Puts these into a Secret. Without a CA, the Secret's own is left alone, unless it `drops_ca`.
    pub fn store(&self, secret: &mut Object, drops_ca: bool) -> Result<(), UnusableKubeconfig> {
        if let Some(mut kubeconfig) = kubeconfig_in(secret)? {
            kubeconfig.set_user("token", &self.token);
            if !self.ca.is_empty() {
                kubeconfig =
                    kubeconfig.with_cluster().map_err(|source| UnusableKubeconfig { secret: secret.key(), source })?;
                kubeconfig.set_cluster(CA_FIELD, &BASE64_STANDARD.encode(&self.ca));
            }
            secret.set_secret(KUBECONFIG_KEY, kubeconfig.to_yaml());
        } else {
            secret.set_secret(TOKEN_KEY, &self.token);
            if !self.ca.is_empty() {
                secret.set_secret(CA_KEY, &self.ca);
            } else if drops_ca {
                set(&mut secret.data, &["data", CA_KEY], Value::Null);
            }
        }
        Ok(())
    }

    /// Removes every key that may hold a token or a CA.
    pub fn clear(secret: &mut Object) {
        for key in [TOKEN_KEY, KUBECONFIG_KEY, CA_KEY] {
            set(&mut secret.data, &["data", key], Value::Null);
        }
    }
}

fn kubeconfig_in(secret: &Object) -> Result<Option<Document>, UnusableKubeconfig> {
    let parsed = secret.secret(KUBECONFIG_KEY).map(|bytes| Document::parse(&bytes)).transpose();
    parsed.map_err(|source| UnusableKubeconfig { secret: secret.key(), source })
}
