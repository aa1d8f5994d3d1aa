//! Who a caller is on the hub, and who that makes them on a member.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::{
    api::IdentityMapping,
    net::kube_http::{
        ApiError,
        headers::{IMPERSONATE_GROUP, IMPERSONATE_USER, extra_header, extra_key},
    },
};

pub const AUTHENTICATED: &str = "system:authenticated";

/// A user as the hub knows them.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Identity {
    pub user: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    pub extras: BTreeMap<String, Vec<String>>,
}

/// The names of the headers in which an identity arrives.
#[derive(Default)]
pub struct IdentityHeaders {
    pub user: Vec<HeaderName>,
    pub uid: Vec<HeaderName>,
    pub groups: Vec<HeaderName>,
    /// The prefixes of the headers that carry extra attributes, in lower case.
    pub extra_prefixes: Vec<String>,
}

impl IdentityHeaders {
    pub fn contains(&self, name: &str) -> bool {
        self.user.iter().chain(&self.uid).chain(&self.groups).any(|known| known == name)
            || self.extra_prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Reads an identity from `headers`. Its user is empty if they name none.
    pub fn read(&self, headers: &HeaderMap) -> Identity {
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let all = |names: &[HeaderName]| -> Vec<String> {
            names.iter().flat_map(|name| headers.get_all(name)).filter(|value| !value.is_empty()).map(text).collect()
        };
        let mut extras = BTreeMap::<String, Vec<String>>::new();
        for (name, value) in headers {
            if let Some(key) = self.extra_prefixes.iter().find_map(|prefix| extra_key(name, prefix)) {
                extras.entry(key).or_default().push(text(value));
            }
        }
        let user = all(&self.user).into_iter().next();
        let uid = all(&self.uid).into_iter().next();
        Identity { user: user.unwrap_or_default(), uid, groups: all(&self.groups), extras }
    }
}

impl Identity {
    /// Adds the headers with which a member sees this identity.
    pub fn impersonate(
        &self,
        mapping: &IdentityMapping,
        more_reserved: &[String],
        headers: &mut HeaderMap,
    ) -> Result<(), ApiError> {
        headers.insert(IMPERSONATE_USER, exact_value(&mapping.user(&self.user, more_reserved))?);
        for group in &self.groups {
            if !group.is_empty() && (group != AUTHENTICATED || mapping.groups.contains_key(group)) {
                add_group(headers, &mapping.group(group, more_reserved))?;
            }
        }
        for (key, values) in self.extras.iter().filter(|(key, _)| mapping.extras.contains(key)) {
            for value in values {
                append(headers, extra_header(key).ok_or_else(|| unsendable(key))?, exact_value(value)?)?;
            }
        }
        Ok(())
    }
}

/// Adds a group, by the name that the member knows.
pub fn add_group(headers: &mut HeaderMap, group: &str) -> Result<(), ApiError> {
    append(headers, IMPERSONATE_GROUP, exact_value(group)?)
}

fn append(headers: &mut HeaderMap, name: HeaderName, value: HeaderValue) -> Result<(), ApiError> {
    headers.try_append(name, value).map(drop).map_err(|_| ApiError::forbidden("the caller has too many attributes"))
}

/// A header value that reaches the server as exactly `text`, or else a refusal. Servers trim header values, which would
/// turn ` system:masters` into the real thing, and an empty user into flagship's own account.
fn exact_value(text: &str) -> Result<HeaderValue, ApiError> {
    let survives = !text.is_empty() && text.trim() == text;
    HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| survives).ok_or_else(|| unsendable(text))
}

fn unsendable(text: &str) -> ApiError {
    ApiError::forbidden(format!(
        "{text:?} cannot be impersonated: it is empty, or has outer spaces or control characters"
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn seen(user: &str, groups: &[&str], mapping: &IdentityMapping) -> Result<Vec<String>, ApiError> {
        let extras = [("oid".into(), vec!["42".into()]), ("scopes".into(), vec!["all".into()])].into();
        let identity =
            Identity { user: user.into(), uid: None, groups: groups.iter().map(|&g| g.into()).collect(), extras };
        let mut headers = HeaderMap::new();
        identity.impersonate(mapping, &["corp:".into()], &mut headers)?;
        Ok(headers.values().map(|value| String::from_utf8(value.as_bytes().into()).unwrap()).collect())
    }

    #[test]
    fn reserved_names_gain_the_prefix() {
        let groups = ["system:masters", AUTHENTICATED, "kubeadm:a", "eks:a", "hub:a", "corp:a", "dév"];
        assert_eq!(
            seen("system:admin", &groups, &IdentityMapping::default()).unwrap(),
            ["hub:system:admin", "hub:system:masters", "hub:kubeadm:a", "hub:eks:a", "hub:hub:a", "hub:corp:a", "dév"]
        );
    }

    #[test]
    fn a_mapping_renames_and_forwards_only_listed_extras() {
        let mapping = IdentityMapping {
            users: [("alice".into(), "alice@corp".into())].into(),
            groups: [("system:masters".into(), "admins".into())].into(),
            extras: vec!["oid".into()],
        };
        assert_eq!(seen("alice", &["system:masters"], &mapping).unwrap(), ["alice@corp", "admins", "42"]);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn no_name_reaches_a_member_as_a_system_name(name in "[ \t\n]{0,2}(system:|hub:)?[a-z]{0,3}[ \t]?") {
            for value in seen(&name, &[&name], &IdentityMapping::default()).unwrap_or_default() {
                prop_assert!(!value.trim().is_empty() && !value.trim().starts_with("system:"));
            }
        }
    }
}
