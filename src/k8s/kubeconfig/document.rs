//! A kubeconfig as a plain document, for editing or copying it. No error quotes it.
//!
//! kube's `Kubeconfig` refuses a whole file for one entry that it cannot read. These belong to other programs, so only
//! the entries of one context are looked at, and everything else is written back as it was.

use serde_json::Value;

use crate::{k8s::object, util::text::decode};

/// Why a kubeconfig is unusable. The parser's own error is dropped, since it may quote a credential.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error("it is not UTF-8 text")]
    NotText,
    #[error("it is not valid YAML")]
    NotYaml,
    #[error("its current-context names no context")]
    NoContext,
    #[error("its current context's cluster is not among its clusters")]
    NoCluster,
    #[error("its current context's user is not among its users")]
    NoUser,
}

pub fn parse_document(bytes: &[u8]) -> Result<Value, ParseError> {
    let text = decode(bytes).map_err(|_| ParseError::NotText)?;
    serde_saphyr::from_str(&text).map_err(|_| ParseError::NotYaml)
}

/// The index of the entry called `name` in `contexts`, `clusters` or `users`.
pub fn find_entry(document: &Value, section: &str, name: &Value) -> Option<usize> {
    document[section].as_array()?.iter().position(|entry| !name.is_null() && entry["name"] == *name)
}

/// The indices of the entries that one context refers to, where they exist.
pub struct ContextEntries {
    pub cluster: Option<usize>,
    pub user: Option<usize>,
}

impl ContextEntries {
    /// The entries of the context at `index`.
    pub fn of(document: &Value, index: usize) -> Self {
        let context = &document["contexts"][index]["context"];
        Self {
            cluster: find_entry(document, "clusters", &context["cluster"]),
            user: find_entry(document, "users", &context["user"]),
        }
    }
}

/// A kubeconfig whose current context has a cluster and a user, which can be read and changed.
#[derive(Clone, PartialEq)]
pub struct Kubeconfig {
    document: Value,
    /// A JSON pointer to the current context's cluster, which is an object.
    cluster: String,
    /// Likewise for its user.
    user: String,
}

impl Kubeconfig {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let mut document = parse_document(bytes)?;
        let context = find_entry(&document, "contexts", &document["current-context"]).ok_or(ParseError::NoContext)?;
        let entries = ContextEntries::of(&document, context);
        let cluster = entries.cluster.ok_or(ParseError::NoCluster)?;
        let user = entries.user.ok_or(ParseError::NoUser)?;
        for (section, index, field) in [("clusters", cluster, "cluster"), ("users", user, "user")] {
            let entry = &mut document[section][index][field];
            if !entry.is_object() {
                *entry = serde_json::json!({});
            }
        }
        Ok(Self { document, cluster: format!("/clusters/{cluster}/cluster"), user: format!("/users/{user}/user") })
    }

    /// A field of the current cluster, which is empty if it is not set.
    pub fn cluster(&self, field: &str) -> &str {
        self.get(&self.cluster, field)
    }

    /// The current user's token, which is empty if there is none.
    pub fn token(&self) -> &str {
        self.get(&self.user, "token")
    }

    /// Sets a field of the current cluster. An empty value removes it.
    pub fn set_cluster(&mut self, field: &str, value: &str) {
        self.set(&self.cluster.clone(), field, value);
    }

    /// Sets a field of the current user. An empty value removes it.
    pub fn set_user(&mut self, field: &str, value: &str) {
        self.set(&self.user.clone(), field, value);
    }

    fn get(&self, entry: &str, field: &str) -> &str {
        self.document.pointer(entry).and_then(|entry| entry[field].as_str()).unwrap_or_default()
    }

    fn set(&mut self, entry: &str, field: &str, value: &str) {
        if let Some(entry) = self.document.pointer_mut(entry) {
            object::set(entry, &[field], Some(value).filter(|value| !value.is_empty()));
        }
    }

    pub fn to_yaml(&self) -> String {
        yaml(&self.document)
    }
}

/// A document as YAML, or as JSON if that fails. Nothing is folded: a long token would gain line breaks.
pub fn yaml(document: &Value) -> String {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(document, options).unwrap_or_else(|_| document.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TWO_CONTEXTS: &str = "current-context: b\nfuture: [1]\n\
        contexts: [{name: a, context: {cluster: a, user: a}}, {name: b, context: {cluster: b, user: b}}]\n\
        clusters: [{name: a, cluster: {server: wrong}}, {name: b, cluster: {server: right}}]\n\
        users: [{name: a, user: {token: wrong}}, {name: b}]";

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn any_token_goes_to_the_current_user_and_survives_saving(token in "(\\PC{1,200}|null|no|0o7|1e3| a\n)") {
            let mut kubeconfig = Kubeconfig::parse(TWO_CONTEXTS.as_bytes()).unwrap();
            kubeconfig.set_user("token", &token);
            let saved = Kubeconfig::parse(kubeconfig.to_yaml().as_bytes()).unwrap();
            prop_assert!(saved == kubeconfig && saved.token() == token && saved.cluster("server") == "right");
        }

        #[test]
        fn no_damage_causes_a_panic(cut: prop::sample::Index, junk in "[\\[\\]{}:, a1]{0,3}") {
            let (before, after) = TWO_CONTEXTS.split_at(cut.index(TWO_CONTEXTS.len()));
            if let Ok(mut kubeconfig) = Kubeconfig::parse(format!("{before}{junk}{}", &after[1..]).as_bytes()) {
                kubeconfig.set_user("token", "t");
                prop_assert_eq!(kubeconfig.token(), "t");
            }
        }
    }
}
