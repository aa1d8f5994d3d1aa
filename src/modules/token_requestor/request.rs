//! What a Secret's annotations ask for. No I/O happens here.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use jiff::Timestamp;

use super::{config::Grant, contents::UnusableKubeconfig, schedule::DAY};
use crate::{
    api::{
        is_dns_label, is_dns_name,
        keys::{GARDENER_ACCOUNT_PREFIX, GARDENER_CLASS, GARDENER_RENEW_AT, GARDENER_TARGET_PREFIX, MINT_ON},
    },
    k8s::object::{Key, Object, ObjectExt},
    members::runner::HUB,
    util::text::is_true,
};

/// The lifetimes that an API server accepts in a TokenRequest.
const LIFETIME_SECONDS: RangeInclusive<u64> = 600..=1 << 32;

/// A request for a ServiceAccount's token.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenRequest {
    /// The member, or the hub, that mints it.
    pub cluster: String,
    pub account: Key,
    pub lifetime: Option<Duration>,
    /// The labels for the ServiceAccount.
    pub labels: Option<BTreeMap<String, String>>,
    pub injects_ca: bool,
    /// Whether a CA that is no longer asked for is removed.
    pub drops_ca: bool,
    /// A Secret in that cluster, which gets the token instead.
    pub target: Option<Key>,
    pub renew_at: Option<Timestamp>,
}

/// Why a Secret cannot be served until it is changed. No message quotes a value.
#[derive(Debug, thiserror::Error)]
pub enum InvalidRequest {
    #[error("the annotation {key} must be {expected}")]
    Annotation { key: String, expected: &'static str },
    #[error("set the annotation {MINT_ON} to a member's name")]
    NoCluster,
    #[error("set the annotations {GARDENER_ACCOUNT_PREFIX}name and {GARDENER_ACCOUNT_PREFIX}namespace")]
    NoAccount,
    #[error("a member's own Secret cannot have a target Secret: it would lose its token")]
    TargetForOwnCredential,
    #[error(transparent)]
    Kubeconfig(#[from] UnusableKubeconfig),
}

impl TokenRequest {
    /// Reads a Secret's annotations, as forgivingly as Gardener does. `grant` is that of its namespace.
    pub fn read(secret: &Object, grant: &Grant) -> Result<Self, InvalidRequest> {
        let of_account = |name: &str| format!("{GARDENER_ACCOUNT_PREFIX}{name}");
        let is_cluster = |text: &str| is_dns_label(text) || text == HUB;
        let cluster = annotation(secret, MINT_ON, "a member's name", name_if(is_cluster))?;
        let cluster = cluster.or(grant.default_member.clone()).ok_or(InvalidRequest::NoCluster)?;
        let account = annotated_key(secret, GARDENER_ACCOUNT_PREFIX, grant.account_namespace.as_ref())?;
        let lifetime_key = of_account("token-expiration-duration");
        let lifetime = annotation(secret, &lifetime_key, "at least 10m, written like 6h or 1h30m", parse_lifetime)?;
        let parse_labels = |text: &str| serde_json::from_str::<Option<_>>(text).ok().map(Option::unwrap_or_default);
        let labels = annotation(secret, &of_account("labels"), "a JSON object of strings", parse_labels)?;
        let injects_ca = secret.annotation(&of_account("inject-ca-bundle")).is_some_and(is_true);
        // Gardener's requestors remove what a Secret does not ask for. For other classes, that may be somebody's own.
        let is_gardeners = matches!(secret.label(GARDENER_CLASS), Some("shoot" | "garden"));
        Ok(Self {
            cluster,
            account: account.ok_or(InvalidRequest::NoAccount)?,
            lifetime,
            labels: labels.or(is_gardeners.then(BTreeMap::new)),
            injects_ca,
            drops_ca: is_gardeners && !injects_ca,
            target: annotated_key(secret, GARDENER_TARGET_PREFIX, None)?,
            // One that cannot be read is replaced, by renewing now.
            renew_at: secret.annotation(GARDENER_RENEW_AT).and_then(|text| text.parse().ok()),
        })
    }

    /// The lifetime to ask for. By default a member's own credential gets one that outlasts an outage of the hub.
    pub fn lifetime(&self, is_own_credential: bool) -> Duration {
        self.lifetime.unwrap_or(if is_own_credential { crate::api::lifetime::WANTED } else { DAY / 2 })
    }

    /// The `sub` claim of a token for this account.
    pub fn subject(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.account.namespace, self.account.name)
    }
}

/// The parsed value of an annotation, if it is set and not empty.
fn annotation<T>(
    secret: &Object,
    key: &str,
    expected: &'static str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, InvalidRequest> {
    let Some(text) = secret.annotation(key).filter(|text| !text.is_empty()) else { return Ok(None) };
    parse(text).map(Some).ok_or_else(|| InvalidRequest::Annotation { key: key.to_owned(), expected })
}

/// The object that the annotations `{prefix}namespace` and `{prefix}name` name, if both are set.
fn annotated_key(secret: &Object, prefix: &str, namespace: Option<&String>) -> Result<Option<Key>, InvalidRequest> {
    let namespace = match namespace {
        Some(fixed) => Some(fixed.clone()),
        None => annotation(secret, &format!("{prefix}namespace"), "a namespace name", name_if(is_dns_label))?,
    };
    let name = annotation(secret, &format!("{prefix}name"), "an object's name", name_if(is_dns_name))?;
    Ok(namespace.zip(name).map(|(namespace, name)| Key { namespace, name }))
}

/// A parser of the names that are valid.
fn name_if(is_valid: impl Fn(&str) -> bool) -> impl Fn(&str) -> Option<String> {
    move |text| is_valid(text).then(|| text.to_owned())
}

fn parse_lifetime(text: &str) -> Option<Duration> {
    let parsed = text.parse::<kube::core::Duration>().ok().filter(|parsed| !parsed.is_negative())?;
    Some(Duration::from(parsed)).filter(|lifetime| LIFETIME_SECONDS.contains(&lifetime.as_secs()))
}
