//! Whoever can write a requesting Secret can obtain tokens, so each namespace gets only what is listed for it.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::request::Request;
use crate::{
    api::is_dns_label,
    members::runner::HUB,
    util::config::{Invalid, Patterns, duration, require},
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    pub class: String,
    /// Empty means the API server's own.
    pub audiences: Vec<String>,
    /// How often each token is shown to its cluster, to see that it still works.
    #[serde(with = "duration")]
    pub check_interval: Duration,
    pub namespaces: BTreeMap<String, Grant>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grant {
    pub members: Patterns,
    pub hub: bool,
    /// As `namespace/name`.
    pub accounts: Patterns,
    pub target_namespaces: Patterns,
    /// For Secrets that name none. It counts as listed.
    pub default_member: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        let class = "flagship".to_owned();
        Self {
            enabled: false,
            class,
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

    /// `is_home` is for `hub.namespace`, whose Secrets hold every member's credential anyway.
    pub fn permits(&self, namespace: &str, is_home: bool, request: &Request) -> Result<(), String> {
        let Request { cluster, account, target, .. } = request;
        let grant = self.namespaces.get(namespace).cloned().unwrap_or_default();
        let (field, value) = match cluster.as_str() {
            HUB if !grant.hub => ("hub", "true".to_owned()),
            member if member != HUB && is_home => return Ok(()),
            member
                if member != HUB
                    && !grant.members.matches(member)
                    && grant.default_member.as_ref() != Some(cluster) =>
            {
                ("members", member.to_owned())
            }
            _ if !grant.accounts.matches(&account.to_string()) => ("accounts", account.to_string()),
            _ => match target.as_ref().filter(|target| !grant.target_namespaces.matches(&target.namespace)) {
                Some(target) => ("target_namespaces", target.namespace.clone()),
                None => return Ok(()),
            },
        };
        Err(format!(
            "this namespace may not ask for that; it needs {value} in token_requestor.namespaces.{namespace}.{field}"
        ))
    }
}
