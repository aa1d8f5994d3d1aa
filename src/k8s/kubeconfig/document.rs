//! A kubeconfig as a plain document, for editing or copying it. No error quotes it.
//!
//! These belong to other programs, so only the entries of one context are looked at, and everything else is written
//! back as it was.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::k8s::object;

/// Why a kubeconfig is unusable. The parser's own error is dropped, since it may quote a credential.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error("it is not valid YAML{}", line.map(|line| format!(" at line {line}")).unwrap_or_default())]
    NotYaml { line: Option<u64> },
    #[error("it is not a kubeconfig, which has the kind Config and lists of clusters, users and contexts")]
    NotKubeconfig,
    #[error("its current-context names no context")]
    NoContext,
    #[error("its current context's cluster is not among its clusters")]
    NoCluster,
    #[error("its current context's user is not among its users")]
    NoUser,
}

/// Reads YAML or JSON as Kubernetes' programs do: the first document, in which the last of two equal keys wins.
pub fn first_document<T: Default + DeserializeOwned>(mut bytes: &[u8]) -> Result<T, ParseError> {
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let first = serde_saphyr::read_with_options(&mut bytes, options).next().transpose();
    first
        .map(Option::unwrap_or_default)
        .map_err(|error| ParseError::NotYaml { line: error.location().map(|at| at.line()) })
}

pub fn parse_document(bytes: &[u8]) -> Result<Value, ParseError> {
    let document: Value = first_document(bytes)?;
    let is_list = |section: &str| document[section].is_null() || document[section].is_array();
    let is_kubeconfig = (document.is_object() || document.is_null())
        && matches!(document["kind"].as_str(), None | Some("" | "Config"))
        && ["clusters", "users", "contexts"].into_iter().all(is_list);
    is_kubeconfig.then_some(document).ok_or(ParseError::NotKubeconfig)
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

/// A kubeconfig whose current context has a user, which can be read and changed.
#[derive(Clone, PartialEq)]
pub struct Document {
    document: Value,
    /// A JSON pointer to the current context's cluster, which is an object.
    cluster: Option<String>,
    /// Likewise for its user.
    user: String,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let mut document = parse_document(bytes)?;
        let context = find_entry(&document, "contexts", &document["current-context"]).ok_or(ParseError::NoContext)?;
        let entries = ContextEntries::of(&document, context);
        let mut pointer = |section: &str, index: usize, field: &str| {
            let entry = &mut document[section][index][field];
            if !entry.is_object() {
                *entry = serde_json::json!({});
            }
            format!("/{section}/{index}/{field}")
        };
        let cluster = entries.cluster.map(|index| pointer("clusters", index, "cluster"));
        let user = pointer("users", entries.user.ok_or(ParseError::NoUser)?, "user");
        Ok(Self { document, cluster, user })
    }

    /// Fails unless the current context has a cluster too.
    pub fn with_cluster(self) -> Result<Self, ParseError> {
        if self.cluster.is_some() { Ok(self) } else { Err(ParseError::NoCluster) }
    }

    /// A field of the current cluster, which is empty if it is not set.
    pub fn cluster(&self, field: &str) -> &str {
        self.cluster.as_ref().map_or("", |cluster| self.get(cluster, field))
    }

    /// The current user's token, which is empty if there is none.
    pub fn token(&self) -> &str {
        self.get(&self.user, "token")
    }

    /// Sets a field of the current cluster. An empty value removes it.
    pub fn set_cluster(&mut self, field: &str, value: &str) {
        if let Some(cluster) = self.cluster.clone() {
            self.set(&cluster, field, value);
        }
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
            let mut kubeconfig = Document::parse(TWO_CONTEXTS.as_bytes()).unwrap();
            kubeconfig.set_user("token", &token);
            let saved = Document::parse(kubeconfig.to_yaml().as_bytes()).unwrap();
            prop_assert!(saved == kubeconfig && saved.token() == token && saved.cluster("server") == "right");
        }

        #[test]
        fn no_damage_causes_a_panic(cut: prop::sample::Index, junk in "[\\[\\]{}:, a1]{0,3}") {
            let (before, after) = TWO_CONTEXTS.split_at(cut.index(TWO_CONTEXTS.len()));
            if let Ok(mut kubeconfig) = Document::parse(format!("{before}{junk}{}", &after[1..]).as_bytes()) {
                kubeconfig.set_user("token", "t");
                prop_assert_eq!(kubeconfig.token(), "t");
            }
        }
    }
}
