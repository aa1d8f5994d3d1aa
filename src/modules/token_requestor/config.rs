//! The `token_requestor` section of the config.
//!
//! Whoever can write a requesting Secret can obtain tokens, so each namespace gets only what is listed for it.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::request::TokenRequest;
use crate::{
    api::is_dns_label,
    members::runner::HUB,
    util::config::{Invalid, Patterns, duration, require},
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    /// The value of the class label on the Secrets that this installation serves.
    pub class: String,
    /// The audiences of the tokens. Empty means the API server's own.
    pub audiences: Vec<String>,
    /// How often each token is shown to its cluster, to see that it still works.
    #[serde(with = "duration")]
    pub check_interval: Duration,
    /// What the Secrets of each namespace may ask for.
    pub namespaces: BTreeMap<String, Grant>,
}

/// What the Secrets of one namespace may ask for.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grant {
    pub members: Patterns,
    pub hub: bool,
    /// ServiceAccounts, as `namespace/name`.
    pub accounts: Patterns,
    pub target_namespaces: Patterns,
    /// The member for Secrets that name none. It counts as listed.
    pub default_member: Option<String>,
    /// Replace the section's own.
    pub class: Option<String>,
    pub audiences: Option<Vec<String>>,
    /// The namespace of every account, whatever a Secret says, as with gardenlet's requestor.
    pub account_namespace: Option<String>,
}

/// A request that goes beyond its namespace's [`Grant`].
#[derive(Debug, thiserror::Error)]
#[error("this namespace may not ask for that; it needs {value} in token_requestor.namespaces.{namespace}.{field}")]
pub struct NotPermitted {
    namespace: String,
    field: &'static str,
    value: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: false,
            class: "flagship".to_owned(),
            audiences: Vec::new(),
            check_interval: Duration::from_mins(1),
            namespaces: BTreeMap::new(),
        }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        require(is_dns_label(&self.class), &format!("{section}.class"), "must be a word such as flagship or shoot")?;
        require(self.check_interval.as_secs() >= 1, &format!("{section}.check_interval"), "must be at least 1s")?;
        for (namespace, grant) in &self.namespaces {
            let key = format!("{section}.namespaces.{namespace}");
            require(is_dns_label(namespace), &key, "is not a namespace name; patterns are not supported here")?;
            for (field, value) in [("class", &grant.class), ("account_namespace", &grant.account_namespace)] {
                require(value.as_deref().is_none_or(is_dns_label), &format!("{key}.{field}"), "must be a DNS label")?;
            }
            let is_member =
                grant.default_member.as_ref().is_none_or(|name| is_dns_label(name) || (name == HUB && grant.hub));
            require(
                is_member,
                &format!("{key}.default_member"),
                "must be a member's name, or _hub together with hub: true",
            )?;
        }
        Ok(())
    }

    /// The class of the Secrets that are served in `namespace`.
    pub fn class_in(&self, namespace: &str) -> &str {
        self.namespaces.get(namespace).and_then(|grant| grant.class.as_ref()).unwrap_or(&self.class)
    }

    pub fn audiences_in(&self, namespace: &str) -> &[String] {
        self.namespaces.get(namespace).and_then(|grant| grant.audiences.as_ref()).unwrap_or(&self.audiences)
    }

    /// Checks that a Secret in `namespace` may make this request. The hub's own namespace may ask any member for
    /// anything, since its Secrets hold every member's credential anyway.
    pub fn permits(&self, namespace: &str, is_hub_namespace: bool, request: &TokenRequest) -> Result<(), NotPermitted> {
        let TokenRequest { cluster, account, target, .. } = request;
        let grant = self.namespaces.get(namespace).cloned().unwrap_or_default();
        let needs = |field, value: &str| Err(NotPermitted { namespace: namespace.into(), field, value: value.into() });
        if cluster == HUB {
            if !grant.hub {
                return needs("hub", "true");
            }
        } else if is_hub_namespace {
            return Ok(());
        } else if !grant.members.matches(cluster) && grant.default_member.as_ref() != Some(cluster) {
            return needs("members", cluster);
        }
        if !grant.accounts.matches(&account.to_string()) {
            return needs("accounts", &account.to_string());
        }
        match target {
            Some(target) if !grant.target_namespaces.matches(&target.namespace) => {
                needs("target_namespaces", &target.namespace)
            }
            _ => Ok(()),
        }
    }
}
