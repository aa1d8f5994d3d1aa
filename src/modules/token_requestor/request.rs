//! What a Secret asks for, where its token goes, and when to renew. No I/O happens here.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    api::{
        is_dns_label, is_dns_name,
        keys::{GARDENER_ACCOUNT_PREFIX, GARDENER_RENEW_AT, GARDENER_TARGET_PREFIX, MINT_ON},
    },
    k8s::{
        kubeconfig::document::Kubeconfig,
        object::{Key, Object, ObjectExt, set},
    },
    members::runner::HUB,
};

const CA_FIELD: &str = "certificate-authority-data";
const DAY: Duration = Duration::from_hours(24);
/// Whatever a server grants, it is not asked again sooner.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct Request {
    pub cluster: String,
    pub account: Key,
    pub lifetime: Option<Duration>,
    pub labels: Option<BTreeMap<String, String>>,
    pub injects_ca: bool,
    /// A Secret in that cluster, which gets the token instead.
    pub target: Option<Key>,
    pub renew_at: Option<Timestamp>,
}

impl Request {
    /// Errors name the annotation.
    pub fn read(secret: &Object, default_cluster: Option<&str>) -> Result<Self, String> {
        fn parsed<T>(
            secret: &Object,
            key: &str,
            wanted: &str,
            parse: impl Fn(&str) -> Option<T>,
        ) -> Result<Option<T>, String> {
            secret
                .annotation(key)
                .map(|text| parse(text).ok_or_else(|| format!("the annotation {key} must be {wanted}")))
                .transpose()
        }
        let key = |prefix: &str| {
            let namespace = parsed(secret, &format!("{prefix}namespace"), "a namespace name", |it| {
                is_dns_label(it).then(|| it.to_owned())
            })?;
            match (
                namespace,
                parsed(secret, &format!("{prefix}name"), "an object's name", |it| {
                    is_dns_name(it).then(|| it.to_owned())
                })?,
            ) {
                (Some(namespace), Some(name)) => Ok(Some(Key { namespace, name })),
                (None, None) => Ok(None),
                _ => Err(format!("the annotations {prefix}name and {prefix}namespace go together")),
            }
        };
        let cluster =
            parsed(secret, MINT_ON, "a member's name", |it| (is_dns_label(it) || it == HUB).then(|| it.to_owned()))?;
        let lifetime = |text: &str| {
            let duration = text.parse::<kube::core::Duration>().ok().filter(|it| !it.is_negative())?;
            Some(Duration::from(duration)).filter(|it| (600..=1 << 32).contains(&it.as_secs()))
        };
        let boolean = |text: &str| match text {
            "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
            "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
            _ => None,
        };
        Ok(Self {
            cluster: cluster
                .or(default_cluster.map(str::to_owned))
                .ok_or_else(|| format!("set the annotation {MINT_ON} to a member's name"))?,
            account: key(GARDENER_ACCOUNT_PREFIX)?.ok_or_else(|| {
                format!("set the annotations {GARDENER_ACCOUNT_PREFIX}name and {GARDENER_ACCOUNT_PREFIX}namespace")
            })?,
            lifetime: parsed(
                secret,
                &format!("{GARDENER_ACCOUNT_PREFIX}token-expiration-duration"),
                "at least 10m, written like 6h or 1h30m",
                lifetime,
            )?,
            labels: parsed(secret, &format!("{GARDENER_ACCOUNT_PREFIX}labels"), "a JSON object of strings", |text| {
                serde_json::from_str(text).ok()
            })?,
            injects_ca: parsed(
                secret,
                &format!("{GARDENER_ACCOUNT_PREFIX}inject-ca-bundle"),
                "true or false",
                boolean,
            )?
            .unwrap_or_default(),
            target: key(GARDENER_TARGET_PREFIX)?,
            renew_at: parsed(secret, GARDENER_RENEW_AT, "an RFC 3339 time; remove it to renew now", |text| {
                text.parse().ok()
            })?,
        })
    }

    /// A member's own credential has to outlast an outage of the hub.
    pub fn lifetime(&self, is_members_own: bool) -> Duration {
        self.lifetime.unwrap_or(if is_members_own { DAY * 30 } else { DAY / 2 })
    }

    pub fn subject(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.account.namespace, self.account.name)
    }
}

/// How long after minting to renew. `chance` is from 0 to 1, and keeps a fleet from renewing in step.
pub fn renewal_delay(granted: Duration, is_members_own: bool, chance: f64) -> Duration {
    let delay = match is_members_own {
        true => (granted / 4).min(DAY).mul_f64(1.0 - 0.05 * chance),
        false => granted.min(DAY).mul_f64(0.8 * (1.0 + 0.05 * chance)),
    };
    delay.max(MIN_RENEWAL_INTERVAL)
}

/// When a token is due whatever its Secret's annotation says, since somebody may have put a shorter one there.
pub fn latest_renewal(token: &str, is_members_own: bool) -> Option<Timestamp> {
    let expires = crate::util::jwt::expiry(token)?;
    let issued = crate::util::jwt::claims(token)["iat"].as_i64().and_then(|second| Timestamp::from_second(second).ok());
    let due = issued.and_then(|issued| {
        let granted = expires.duration_since(issued).try_into().ok()?;
        issued.checked_add(renewal_delay(granted, is_members_own, if is_members_own { 0.0 } else { 1.0 })).ok()
    });
    Some(due.map_or(expires, |due| due.min(expires)))
}

/// The token and CA in a Secret, each empty if there is none.
#[derive(Default)]
pub struct Contents {
    pub token: String,
    pub ca: Vec<u8>,
}

fn kubeconfig(secret: &Object) -> Result<Option<Kubeconfig>, String> {
    let parsed = secret.secret("kubeconfig").map(|bytes| Kubeconfig::parse(&bytes)).transpose();
    parsed.map_err(|problem| format!("the key kubeconfig of Secret {} is unusable: {problem}", secret.key()))
}

impl Contents {
    pub fn read(secret: &Object) -> Result<Self, String> {
        Ok(match kubeconfig(secret)? {
            Some(it) => Self {
                token: it.token().to_owned(),
                ca: BASE64_STANDARD.decode(it.cluster(CA_FIELD)).unwrap_or_default(),
            },
            None => Self {
                token: String::from_utf8_lossy(&secret.secret("token").unwrap_or_default()).trim().to_owned(),
                ca: secret.secret("bundle.crt").unwrap_or_default(),
            },
        })
    }

    /// Without a CA, the Secret's own is left alone.
    pub fn store(&self, secret: &mut Object) -> Result<(), String> {
        let ca = Some(&self.ca).filter(|ca| !ca.is_empty());
        match kubeconfig(secret)? {
            Some(mut kubeconfig) => {
                kubeconfig.set_user("token", &self.token);
                ca.into_iter().for_each(|ca| kubeconfig.set_cluster(CA_FIELD, &BASE64_STANDARD.encode(ca)));
                secret.set_secret("kubeconfig", kubeconfig.to_yaml());
            }
            None => {
                secret.set_secret("token", &self.token);
                ca.into_iter().for_each(|ca| secret.set_secret("bundle.crt", ca));
            }
        }
        Ok(())
    }

    pub fn clear(secret: &mut Object) {
        ["token", "kubeconfig", "bundle.crt"]
            .into_iter()
            .for_each(|key| set(&mut secret.data, &["data", key], Value::Null));
    }
}

#[test]
fn renewal_follows_what_was_granted() {
    let range = |hours, is_own| {
        [0.0, 1.0].map(|chance| renewal_delay(Duration::from_hours(hours), is_own, chance).as_secs_f64().round() as u64)
    };
    assert_eq!(range(12, false), [9 * 3600 + 36 * 60, 10 * 3600 + 4 * 60 + 48]);
    assert_eq!(range(8640, false), [19 * 3600 + 12 * 60, 20 * 3600 + 9 * 60 + 36]);
    assert_eq!((range(720, true), range(4, true), range(0, false)), ([86_400, 82_080], [3600, 3420], [30, 30]));
}

#[test]
fn a_token_that_somebody_else_put_there_is_renewed_well_before_it_ends() {
    let token = format!("e30.{}.x", base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(r#"{"iat":1000,"exp":5000}"#));
    assert_eq!([true, false].map(|is_own| latest_renewal(&token, is_own).unwrap().as_second() / 10), [200, 436]);
}
