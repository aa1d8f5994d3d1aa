//! The `importers` section of the config.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{origin::is_reserved, sources::Tool};
use crate::{
    api::{is_dns_label, is_dns_name},
    util::config::{Invalid, Patterns, require},
};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    pub capi: Vec<Rule>,
    pub argocd: Vec<Rule>,
    pub fleet: Vec<Rule>,
    pub profile: Vec<Rule>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// Names and not patterns, so that a RoleBinding in each is all the access that an importer needs.
    pub namespaces: Vec<String>,
    /// The keys of the labels that an object's author may choose for its member.
    pub copy_labels: Patterns,
    /// These win over copied labels.
    pub member_labels: BTreeMap<String, String>,
    /// Where an object may name a Secret, besides in its own namespace.
    pub secret_namespaces: Vec<String>,
    /// The credential providers that an object may name.
    pub credential_providers: Vec<String>,
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let mut seen = HashSet::new();
        for (tool, rule) in self.rules() {
            let check = |holds, problem: &str| require(holds, &format!("{section}.{}", tool.name()), problem);
            check(!rule.namespaces.is_empty(), "each entry needs namespaces")?;
            for name in rule.namespaces.iter().chain(&rule.secret_namespaces) {
                check(is_dns_label(name), &format!("{name:?} is not a namespace name; patterns are not supported"))?;
            }
            for name in &rule.namespaces {
                check(seen.insert((tool, name)), &format!("the namespace {name} is listed twice"))?;
            }
            check(
                rule.secret_namespaces.is_empty() || matches!(tool, Tool::Fleet | Tool::Profile),
                "secret_namespaces is only for fleet and profile, whose objects name their Secrets",
            )?;
            check(
                rule.credential_providers.is_empty() || matches!(tool, Tool::Argocd | Tool::Profile),
                "credential_providers is only for argocd and profile",
            )?;
            for (key, value) in &rule.member_labels {
                check(is_label(key, value), &format!("{key}={value} in member_labels is not a valid label"))?;
                check(!is_reserved(key), &format!("{key} in member_labels is for flagship to set"))?;
            }
        }
        let problem = format!("nothing would be imported; add an entry such as {section}.capi: [{{namespaces: [a]}}]");
        require(!self.enabled || !seen.is_empty(), &format!("{section}.enabled"), &problem)
    }

    /// Checks that every credential provider which a rule lists `exists`.
    pub fn validate_providers(&self, section: &str, exists: impl Fn(&str) -> bool) -> Result<(), Invalid> {
        for (tool, rule) in self.rules() {
            for name in &rule.credential_providers {
                let problem = format!("{name} is not in members.credential_providers");
                require(exists(name), &format!("{section}.{}", tool.name()), &problem)?;
            }
        }
        Ok(())
    }

    fn rules(&self) -> impl Iterator<Item = (Tool, &Rule)> {
        let lists = [
            (Tool::Capi, &self.capi),
            (Tool::Argocd, &self.argocd),
            (Tool::Fleet, &self.fleet),
            (Tool::Profile, &self.profile),
        ];
        lists.into_iter().flat_map(|(tool, rules)| rules.iter().map(move |rule| (tool, rule)))
    }

    /// Each tool and namespace to import from.
    pub(super) fn scopes(&self) -> impl Iterator<Item = (Tool, &String, &Rule)> {
        self.rules().flat_map(|(tool, rule)| rule.namespaces.iter().map(move |namespace| (tool, namespace, rule)))
    }
}

fn is_label(key: &str, value: &str) -> bool {
    let is_word = |text: &str| is_dns_label(&text.to_ascii_lowercase().replace(['_', '.'], "-"));
    let is_key = key.split_once('/').map_or(is_word(key), |(prefix, name)| is_dns_name(prefix) && is_word(name));
    is_key && (value.is_empty() || is_word(value))
}

#[test]
fn mistakes_are_named() {
    let problem = |yaml| {
        serde_saphyr::from_str::<Config>(yaml).unwrap().validate("importers").err().map(|invalid| invalid.problem)
    };
    for (yaml, expected) in [
        ("enabled: true", "nothing would be imported"),
        ("capi: [{copy_labels: [a]}]", "needs namespaces"),
        ("capi: [{namespaces: ['team-*']}]", "patterns are not supported"),
        ("fleet: [{namespaces: [a]}, {namespaces: [b, a]}]", "a is listed twice"),
        ("argocd: [{namespaces: [a], secret_namespaces: [b]}]", "only for fleet and profile"),
        ("capi: [{namespaces: [a], member_labels: {env: 'a b'}}]", "not a valid label"),
        ("capi: [{namespaces: [a], member_labels: {flagship.dev/importer: a}}]", "for flagship to set"),
    ] {
        assert!(problem(yaml).is_some_and(|problem| problem.contains(expected)), "{yaml}");
    }
    assert_eq!(problem("{capi: [{namespaces: [a], member_labels: {a.b/C_d: E.f}}], fleet: [{namespaces: [a]}]}"), None);
}
