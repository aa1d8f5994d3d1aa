//! The Secret of a binding, in msi-acrpull's format, and its place on a ServiceAccount. No I/O happens here.

use std::{collections::BTreeSet, time::Duration};

use aws_lc_rs::digest::{SHA224, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    azure::Password,
    binding::{AzureIdentity, DesiredSecret, Version},
};
use crate::{
    api::keys::{ACR_BINDING, ACR_EXPIRY, ACR_INPUTS, ACR_REFRESH, ACR_SEAL},
    k8s::object::{Object, ObjectExt, set},
};

const DATA_KEY: &str = ".dockerconfigjson";
const USER: &str = "00000000-0000-0000-0000-000000000000";
const OLD_SUFFIX: &str = "-msi-acrpull-secret";
const NEW_PREFIX: &str = "acr-pull-";
const OLD_MARGIN: Duration = Duration::from_mins(30);
const MIN_USE: Duration = Duration::from_secs(2);

/// SHA-224 as one number in base 36.
fn hash(text: &str) -> String {
    let mut number = digest(&SHA224, text.as_bytes()).as_ref().to_vec();
    let mut digits = Vec::new();
    while number.iter().any(|&byte| byte != 0) {
        let mut remainder = 0;
        for byte in &mut number {
            let value = remainder << 8 | u32::from(*byte);
            *byte = (value / 36) as u8;
            remainder = value % 36;
        }
        digits.extend(char::from_digit(remainder, 36));
    }
    digits.into_iter().rev().collect()
}

/// Names that are longer than `limit` keep that many characters, and gain a hash.
fn shortened(name: &str, limit: usize) -> String {
    match name.get(..limit).filter(|_| name.len() > limit) {
        Some(start) => format!("{}-{}", start.trim_end_matches('.'), &hash(name)[..10]),
        None => name.to_owned(),
    }
}

pub fn name(version: Version, binding: &str) -> String {
    match version {
        Version::V1Beta1 => format!("{binding}{OLD_SUFFIX}"),
        Version::V1Beta2 => format!("{NEW_PREFIX}{}", shortened(binding, 233)),
    }
}

/// Whether the binding owns the Secret. It goes by UID, since bindings of both versions may have one name.
pub fn is_owned_by(secret: &Object, binding: &Object) -> bool {
    secret.owner_references().iter().any(|owner| Some(&owner.uid) == binding.metadata.uid.as_ref())
}

/// When a password is to be replaced. That is always after it was issued, even if it never had v1beta1's half hour
/// of margin.
pub fn due(version: Version, password: &Password, fraction: f64) -> Timestamp {
    let life = Duration::try_from(password.expires.duration_since(password.issued)).unwrap_or_default();
    let usable = match version {
        Version::V1Beta1 => life.saturating_sub(OLD_MARGIN).max(life / 2),
        Version::V1Beta2 => life.mul_f64(fraction),
    };
    password.issued.checked_add(usable.max(MIN_USE)).unwrap_or(password.expires)
}

fn docker_config(server: &str, token: &str) -> Value {
    let auth = BASE64_STANDARD.encode(format!("{USER}:{token}"));
    json!({"auths": {server: {"username": USER, "password": token, "email": "msi-acrpull@azurecr.io", "auth": auth}}})
}

fn seal(desired: &DesiredSecret, token: &str) -> String {
    let federation = match &desired.request.identity {
        AzureIdentity::Workload { authority, tenant, client, .. } => format!("{authority} {tenant} {client}"),
        _ => String::new(),
    };
    hash(&format!("{federation} {} {token}", desired.request.audience))
}

/// When its token was issued and when it ends, whether or not that is the token that is wanted.
pub fn times(secret: &Object) -> Option<(Timestamp, Timestamp)> {
    Some((secret.annotation(ACR_REFRESH)?.parse().ok()?, secret.annotation(ACR_EXPIRY)?.parse().ok()?))
}

/// The Secret's password, if it is intact and for these inputs.
pub fn password(secret: &Object, desired: &DesiredSecret) -> Option<Password> {
    let config: Value = serde_json::from_slice(&secret.secret(DATA_KEY)?).ok()?;
    let token = config["auths"][&desired.server]["password"].as_str()?;
    let (issued, expires) = times(secret)?;
    let is_intact = config == docker_config(&desired.server, token)
        && secret.annotation(ACR_INPUTS) == Some(&hash(&desired.upstream_inputs))
        && secret.annotation(ACR_SEAL).is_none_or(|sealed| sealed == seal(desired, token))
        && crate::util::jwt::expiry(token).is_some_and(|real| real.as_second() >= expires.as_second());
    is_intact.then(|| Password { token: token.into(), issued, expires })
}

/// Gives a Secret that is being taken over what it lacks. One of a managed identity lacks nothing, and stays as it is.
pub fn adopt(secret: &mut Object, binding: &Object, desired: &DesiredSecret, password: &Password) {
    let name = binding.name_any();
    secret.labels_mut().insert(ACR_BINDING.to_owned(), if name.len() > 63 { shortened(&name, 52) } else { name });
    if matches!(desired.request.identity, AzureIdentity::Workload { .. }) {
        secret.set_annotation(ACR_SEAL, Some(&seal(desired, &password.token)));
    }
}

pub fn fill(secret: &mut Object, version: Version, binding: &Object, desired: &DesiredSecret, password: &Password) {
    adopt(secret, binding, desired, password);
    let Password { token, issued, expires } = password;
    for (key, value) in [
        (ACR_REFRESH, format!("{issued:.0}")),
        (ACR_EXPIRY, format!("{expires:.0}")),
        (ACR_INPUTS, hash(&desired.upstream_inputs)),
        (ACR_SEAL, seal(desired, token)),
    ] {
        secret.set_annotation(key, Some(&value));
    }
    set(&mut secret.data, &["type"], "kubernetes.io/dockerconfigjson");
    secret.set_secret(DATA_KEY, docker_config(&desired.server, token).to_string());
    if !is_owned_by(secret, binding) {
        secret.owner_references_mut().push(k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference {
            api_version: version.api_version().to_owned(),
            kind: "AcrPullBinding".to_owned(),
            name: binding.name_any(),
            uid: binding.uid().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        });
    }
}

pub fn attached(account: &Object) -> BTreeSet<&str> {
    account.list("/imagePullSecrets").iter().filter_map(|entry| entry["name"].as_str()).collect()
}

pub fn is_attached(account: &Object, secret: &str) -> bool {
    account.list("/imagePullSecrets").iter().any(|entry| entry["name"] == secret)
}

/// Adds or removes a pull secret. The kubelet tries them in order, so scoped ones come before the old unscoped kind.
pub fn set_attached(account: &mut Object, secret: &str, is_wanted: bool) {
    if is_attached(account, secret) != is_wanted {
        let mut names: Vec<&str> =
            attached(account).into_iter().filter(|name| *name != secret).chain(is_wanted.then_some(secret)).collect();
        names.sort_by_key(|name| {
            (name.starts_with(NEW_PREFIX) || name.ends_with(OLD_SUFFIX), !name.starts_with(NEW_PREFIX), *name)
        });
        let entries: Value = names.into_iter().map(|name| json!({"name": name})).collect();
        set(&mut account.data, &["imagePullSecrets"], entries);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_upstreams() {
        assert_eq!(hash("abc"), "fxld8n8kbk2za99jrnt6rmndnlbh1ek5c3sfg631lev");
        let long = format!("{}.{}", "a".repeat(232), "b".repeat(20));
        assert_eq!(name(Version::V1Beta2, &long), format!("acr-pull-{}-{}", "a".repeat(232), &hash(&long)[..10]));
        assert_eq!(name(Version::V1Beta2, &long[..233]).len(), 242);
    }

    #[test]
    fn a_password_is_due_after_it_was_issued_however_short_its_life() {
        let minutes = |version, life: i64| {
            let password = Password {
                token: "".into(),
                issued: Timestamp::UNIX_EPOCH,
                expires: Timestamp::from_second(life * 60).unwrap(),
            };
            due(version, &password, 0.5).as_second() as f64 / 60.0
        };
        assert_eq!([180, 30, 10].map(|life| minutes(Version::V1Beta1, life)), [150.0, 15.0, 5.0]);
        assert!(minutes(Version::V1Beta2, 75) == 37.5 && minutes(Version::V1Beta2, -5) > 0.0);
    }
}
