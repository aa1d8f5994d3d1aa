//! Editing a kubeconfig without losing the fields that we do not know. No error quotes it.

use serde_json::Value;

use crate::util::text::decode;

#[derive(Clone, PartialEq)]
pub struct Kubeconfig {
    document: Value,
    /// Pointers to the current context's entries, which are objects.
    cluster: String,
    user: String,
}

impl Kubeconfig {
    pub fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let text = decode(bytes).map_err(|_| "it is not UTF-8 text")?;
        let mut document: Value = serde_saphyr::from_str(&text).map_err(|_| "it is not valid YAML")?;
        let index = |section: &str, name: &Value| {
            document[section].as_array()?.iter().position(|it| name.is_string() && it["name"] == *name)
        };
        let context = index("contexts", &document["current-context"]).ok_or("its current-context names no context")?;
        let context = &document["contexts"][context]["context"];
        let cluster =
            index("clusters", &context["cluster"]).ok_or("its current context's cluster is not among its clusters")?;
        let user = index("users", &context["user"]).ok_or("its current context's user is not among its users")?;
        for (section, index, field) in [("clusters", cluster, "cluster"), ("users", user, "user")] {
            let entry = &mut document[section][index][field];
            if !entry.is_object() {
                *entry = serde_json::json!({});
            }
        }
        Ok(Self { document, cluster: format!("/clusters/{cluster}/cluster"), user: format!("/users/{user}/user") })
    }

    pub fn cluster(&self, field: &str) -> &str {
        self.get(&self.cluster, field)
    }

    pub fn token(&self) -> &str {
        self.get(&self.user, "token")
    }

    /// An empty value removes the field.
    pub fn set_cluster(&mut self, field: &str, value: &str) {
        self.set(&self.cluster.clone(), field, value);
    }

    pub fn set_user(&mut self, field: &str, value: &str) {
        self.set(&self.user.clone(), field, value);
    }

    fn get(&self, entry: &str, field: &str) -> &str {
        self.document.pointer(entry).and_then(|entry| entry[field].as_str()).unwrap_or_default()
    }

    fn set(&mut self, entry: &str, field: &str, value: &str) {
        if let Some(entry) = self.document.pointer_mut(entry) {
            crate::k8s::object::set(entry, &[field], Some(value).filter(|value| !value.is_empty()));
        }
    }

    pub fn to_yaml(&self) -> String {
        yaml(&self.document)
    }
}

/// Folded, a long token or certificate would gain line breaks. JSON is the YAML of last resort.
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
