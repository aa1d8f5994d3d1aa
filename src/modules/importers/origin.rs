//! What an imported member is called and labelled, and how it is known to be ours. No I/O happens here.

use std::{collections::BTreeMap, fmt};

use kube::ResourceExt;

use super::{config::Rule, sources::Tool};
use crate::{
    api::{
        is_dns_label,
        keys::{IMPORTED_BY, IMPORTED_FROM, IMPORTER, JOINED, MANAGED_BY, SOURCE_NAMESPACE},
    },
    k8s::object::{Key, Object, ObjectExt, set},
    util::digest::sha256,
};

/// The object that a member is made from.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Origin {
    pub tool: Tool,
    pub key: Key,
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.tool.name(), self.key)
    }
}

impl Origin {
    /// The origin of a member or Secret that the installation in the namespace `home` imported.
    pub fn of(imported: &Object, home: &str) -> Option<Self> {
        let (tool, key) = imported.annotation(IMPORTED_FROM)?.split_once('/')?;
        let (namespace, name) = key.split_once('/')?;
        let origin = Self { tool: Tool::named(tool)?, key: Key::new(namespace, name) };
        (imported.annotation(IMPORTED_BY) == Some(home)).then_some(origin)
    }

    pub fn owns(&self, object: &Object, home: &str) -> bool {
        Self::of(object, home).as_ref() == Some(self)
    }

    /// The member's name. No two origins share one:
    /// a plain one has `--` just once, and only one with a hash has `---`.
    pub fn member_name(&self) -> String {
        let Key { namespace, name } = &self.key;
        let plain = format!("{}-{namespace}--{name}", self.tool.name());
        if is_dns_label(&plain) && !namespace.contains("--") && !name.contains("--") {
            return plain;
        }
        let hash = sha256(self.to_string().as_bytes());
        let stem: String = plain.replace(|c: char| !c.is_ascii_alphanumeric(), "-").chars().take(44).collect();
        format!("{}---{hash:.16}", stem.trim_end_matches('-').to_ascii_lowercase())
    }

    pub fn secret_name(&self) -> String {
        format!("import-{}", self.member_name())
    }

    pub fn claim(&self, object: &mut Object, home: &str) {
        let labels = [(IMPORTER, self.tool.name()), (SOURCE_NAMESPACE, &self.key.namespace), (MANAGED_BY, "flagship")];
        object.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        object.set_annotation(IMPORTED_FROM, Some(&self.to_string()));
        object.set_annotation(IMPORTED_BY, Some(home));
    }

    /// Sets a member's labels and credential. Labels that others set stay, and so do `spec.agent` and `spec.identity`.
    pub fn fill_member(&self, member: &mut Object, source: &Object, rule: &Rule) {
        let copied = source.labels().iter().filter(|(key, _)| rule.copy_labels.matches(key) && !is_reserved(key));
        let labels: BTreeMap<_, _> =
            copied.chain(&rule.member_labels).map(|(key, value)| (key.clone(), value.clone())).collect();
        member.keep_labels(&labels);
        if !is_joined(member) {
            set(&mut member.data, &["spec", "secretRef", "name"], self.secret_name());
            set(&mut member.data, &["spec", "server"], serde_json::Value::Null);
        }
    }
}

pub fn is_from(imported: &Object, tool: Tool, namespace: &str) -> bool {
    imported.label(SOURCE_NAMESPACE) == Some(namespace) && imported.label(IMPORTER) == Some(tool.name())
}

/// Whether `flagship join` has given the member a credential of its own.
pub fn is_joined(member: &Object) -> bool {
    member.annotation(JOINED) == Some("true")
}

pub fn is_reserved(label: &str) -> bool {
    label == MANAGED_BY || label.starts_with("flagship.dev/")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn origin(namespace: &str, name: &str) -> Origin {
        Origin { tool: Tool::Capi, key: Key::new(namespace, name) }
    }

    #[test]
    fn names_are_stable() {
        assert_eq!(origin("team-a", "web").member_name(), "capi-team-a--web");
        assert_eq!(origin("team-a", "web.eu").member_name(), "capi-team-a--web-eu---b4206fabdc523baa");
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn wherever_the_namespace_ends_names_differ(words in prop::collection::vec("a{1,20}(-|--|---)", 3..6), last in "b(\\.b|-b)?") {
            let split = |at: usize| {
                origin(words[..at].concat().trim_end_matches('-'), &(words[at..].concat() + &last)).member_name()
            };
            let names: std::collections::HashSet<_> = (1..=words.len()).map(split).collect();
            prop_assert!(names.len() == words.len() && names.iter().all(|name| is_dns_label(name)), "{names:?}");
        }
    }

    #[test]
    fn a_claim_holds_for_one_origin_and_one_installation() {
        let web = origin("a", "web");
        let mut member = Key::new("", "any").blank();
        assert!(!web.owns(&member, "home"));
        web.claim(&mut member, "home");
        assert!(web.owns(&member, "home") && !web.owns(&member, "other") && !origin("b", "web").owns(&member, "home"));
    }

    #[test]
    fn even_a_wildcard_copies_neither_our_labels_nor_configured_ones() {
        let rule: Rule =
            serde_json::from_value(json!({"copy_labels": ["*"], "member_labels": {"env": "dev"}})).unwrap();
        let labels = json!({"env": "prod", "region": "eu", SOURCE_NAMESPACE: "b", MANAGED_BY: "Helm"});
        let source = serde_json::from_value(json!({"metadata": {"labels": labels}})).unwrap();
        let mut member = Key::new("", "any").blank();
        origin("a", "web").fill_member(&mut member, &source, &rule);
        assert_eq!(json!(member.labels()), json!({"env": "dev", "region": "eu"}));
    }
}
