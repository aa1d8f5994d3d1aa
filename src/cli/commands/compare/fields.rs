//! An object as a flat map of fields, without its status and what servers assign.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use crate::{
    api::keys::{CLUSTER_KEY, LAST_APPLIED, SERVER_ASSIGNED_KEYS},
    net::kube_http::Resource,
    util::json::elements_mut,
};

/// Values by their paths, such as `spec.containers[web].image`.
pub type Fields = BTreeMap<String, Value>;

/// What follows the path of a list of named elements, for the order of their names.
pub const ORDER: &str = " (order)";

const ASSIGNED_METADATA: [&str; 7] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];
/// The start of the name of the volume that a pod gets for its ServiceAccount's token.
const TOKEN_VOLUME_PREFIX: &str = "kube-api-access-";

pub fn of(resource: &Resource, mut object: Value) -> Fields {
    remove_assigned_in_spec(&resource.qualified_plural(), &mut object);
    remove(&mut object, "", &["status", "apiVersion", "kind"]);
    remove(&mut object, "/metadata", &ASSIGNED_METADATA);
    remove(&mut object, "/metadata/annotations", &[CLUSTER_KEY, LAST_APPLIED]);
    for map in
        ["/metadata/annotations", "/metadata/labels", "/spec/selector/matchLabels", "/spec/template/metadata/labels"]
    {
        remove(&mut object, map, &SERVER_ASSIGNED_KEYS);
    }
    for owner in elements_mut(&mut object, "/metadata/ownerReferences") {
        remove(owner, "", &["uid"]);
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|_, value| value.as_object().is_none_or(|map| !map.is_empty()));
        metadata.entry("deletionTimestamp").and_modify(|time| *time = "set".into());
    }
    let mut fields = Fields::new();
    flatten(String::new(), object, &mut fields);
    fields
}

fn remove_assigned_in_spec(plural: &str, object: &mut Value) {
    // A field that a server has filled in has no manager.
    let managed = object["metadata"]["managedFields"].to_string();
    let unmanaged = |keys: &[&'static str]| -> Vec<&str> {
        keys.iter().copied().filter(|key| !managed.contains(&format!("\"f:{key}\""))).collect()
    };
    match plural {
        "services" => {
            if object["spec"]["clusterIP"] != "None" {
                remove(object, "/spec", &unmanaged(&["clusterIP", "healthCheckNodePort"]));
            }
            remove(object, "/spec", &["clusterIPs"]);
            for port in elements_mut(object, "/spec/ports") {
                remove(port, "", &unmanaged(&["nodePort"]));
            }
        }
        "pods" => {
            remove(object, "/spec", &unmanaged(&["nodeName"]));
            remove_token_volume(object, "/spec/volumes");
            for containers in ["/spec/containers", "/spec/initContainers"] {
                for container in elements_mut(object, containers) {
                    remove_token_volume(container, "/volumeMounts");
                }
            }
        }
        "persistentvolumeclaims"
            if object["spec"]["volumeName"].as_str().is_some_and(|name| name.starts_with("pvc-")) =>
        {
            remove(object, "/spec", &["volumeName"]);
        }
        "persistentvolumes" => remove(object, "/spec/claimRef", &["uid", "resourceVersion"]),
        "serviceaccounts" => remove(object, "", &["secrets"]),
        "secrets" if object["type"] == "kubernetes.io/service-account-token" => remove(object, "", &["data"]),
        "configmaps" if object["metadata"]["name"] == "kube-root-ca.crt" => remove(object, "", &["data"]),
        _ => {}
    }
}

fn remove(object: &mut Value, pointer: &str, keys: &[&str]) {
    if let Some(Value::Object(map)) = object.pointer_mut(pointer) {
        map.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

fn remove_token_volume(object: &mut Value, pointer: &str) {
    if let Some(Value::Array(list)) = object.pointer_mut(pointer) {
        list.retain(|element| !element["name"].as_str().is_some_and(|name| name.starts_with(TOKEN_VOLUME_PREFIX)));
    }
}

fn flatten(path: String, value: Value, fields: &mut Fields) {
    match value {
        Value::Object(map) if !map.is_empty() => flatten_map(&path, map, fields),
        Value::Array(elements) if elements.iter().any(Value::is_object) => {
            let names = distinct_names(&elements);
            for (index, element) in elements.into_iter().enumerate() {
                let label = names.as_ref().map_or_else(|| index.to_string(), |names| names[index].clone());
                flatten(format!("{path}[{label}]"), element, fields);
            }
            fields.extend(names.map(|names| (format!("{path}{ORDER}"), names.into())));
        }
        leaf => _ = fields.insert(path, leaf),
    }
}

fn flatten_map(path: &str, map: Map<String, Value>, fields: &mut Fields) {
    for (key, value) in map {
        let path = match path {
            _ if !is_word(&key) => format!("{path}[{}]", Value::from(key)),
            "" => key,
            _ => format!("{path}.{key}"),
        };
        flatten(path, value, fields);
    }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|letter| letter.is_alphanumeric() || matches!(letter, '-' | '_'))
}

/// The elements' names, if each has one of its own. One that is added then does not shift all after it.
fn distinct_names(elements: &[Value]) -> Option<Vec<String>> {
    let name = |element: &Value| element["name"].as_str().filter(|name| is_word(name)).map(str::to_owned);
    let names: Vec<String> = elements.iter().map(name).collect::<Option<_>>()?;
    (names.iter().collect::<BTreeSet<_>>().len() == names.len()).then_some(names)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn fields(plural: &str, object: Value) -> Fields {
        of(&Resource { plural: plural.to_owned(), ..Resource::default() }, object)
    }

    #[test]
    fn a_port_counts_only_if_somebody_has_chosen_it() {
        let service = |managed: Value| {
            let metadata =
                json!({"uid": "u", "annotations": {CLUSTER_KEY: "east"}, "managedFields": [managed], "name": "a"});
            json!({"metadata": metadata, "spec": {"clusterIP": "10.0.0.1", "ports": [{"nodePort": 30000, "port": 80}]}, "status": 1})
        };
        assert_eq!(
            json!(fields("services", service(json!({})))),
            json!({"metadata.name": "a", "spec.ports[0].port": 80})
        );
        assert_eq!(fields("services", service(json!({"f:nodePort": {}})))["spec.ports[0].nodePort"], 30000);
    }

    fn spec() -> impl Strategy<Value = Value> {
        let text = || "name|a|b|0|a\\.b|a\\[0\\]|";
        text().prop_map(Value::from).prop_recursive(3, 12, 2, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::btree_map(text(), inner, 0..3).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::util::seeded() })]

        #[test]
        fn specs_that_differ_never_look_alike(left in spec(), right in spec()) {
            let are_alike = fields("widgets", json!({"spec": left})) == fields("widgets", json!({"spec": right}));
            prop_assert_eq!(are_alike, left == right);
        }
    }
}
