//! The unions of discovery documents, and of `/version`.

use std::{
    cmp::Reverse,
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    fold::{Union, union_too_large},
    guarded::remove_refused_verbs,
};
use crate::{
    modules::proxy::{
        call::{parse_object, tree_bytes},
        guard::Guard,
    },
    net::kube_http::ApiError,
    util::tree::TreeSize,
};

/// The largest tree of a union. It is three times that of one member, so that no one member can crowd out the rest.
const MAX_UNION_BYTES: usize = 48 << 20;

/// The oldest of the members' `/version` documents. Clients that go by the version then use only what every member has.
#[derive(Default)]
pub struct OldestVersion {
    /// Its major, minor and patch numbers, and its text.
    oldest: Option<(Vec<u64>, Bytes)>,
}

impl Union for OldestVersion {
    fn bytes(&self) -> usize {
        self.oldest.as_ref().map_or(0, |(_, text)| text.len())
    }

    fn add(&mut self, document: &Bytes, _: usize) -> Result<(), ApiError> {
        let version = parse_object(document)?;
        let parts = version["gitVersion"].as_str().unwrap_or_default().split(|letter: char| !letter.is_ascii_digit());
        let numbers: Vec<u64> = parts.filter_map(|number| number.parse().ok()).take(3).collect();
        if self.oldest.as_ref().is_none_or(|(oldest, _)| numbers < *oldest) {
            self.oldest = Some((numbers, document.clone()));
        }
        Ok(())
    }

    fn finish(self) -> (&'static str, Vec<u8>) {
        ("application/json", self.oldest.unwrap_or_default().1.into())
    }
}

/// The union of discovery documents of any one kind.
#[derive(Default)]
pub struct ResourceUnion {
    merged: Value,
    bytes: usize,
    /// How many members serve each version of each group, by the hashes of their names.
    served: HashMap<(u64, u64), usize>,
    hasher: RandomState,
    has_mixed_forms: bool,
    guard: Guard,
}

impl ResourceUnion {
    /// A union without the verbs that `guard` refuses.
    pub fn guarded(guard: &Guard) -> Self {
        Self { guard: guard.clone(), ..Self::default() }
    }
}

impl Union for ResourceUnion {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn parsing_bytes(&self, document: &[u8]) -> Result<usize, ApiError> {
        let bytes = tree_bytes(document)?;
        if self.bytes + bytes > MAX_UNION_BYTES { Err(union_too_large(MAX_UNION_BYTES)) } else { Ok(bytes) }
    }

    fn add(&mut self, document: &Bytes, members: usize) -> Result<(), ApiError> {
        let mut document = parse_object(document)?;
        self.has_mixed_forms |= !self.merged.is_null() && self.merged["apiVersion"] != document["apiVersion"];
        for group in groups(&mut document) {
            let name = self.hasher.hash_one(entry_key(group));
            for version in group["versions"].as_array().into_iter().flatten() {
                *self.served.entry((name, self.hasher.hash_one(entry_key(version)))).or_default() += members;
            }
        }
        merge_into(&mut self.merged, document);
        self.bytes = TreeSize::of_value(&self.merged) + self.served.capacity() * size_of::<((u64, u64), usize)>();
        Ok(())
    }

    fn has_mixed_forms(&self) -> bool {
        self.has_mixed_forms
    }

    fn variant(&self) -> String {
        format!("{:?}", self.guard)
    }

    fn finish(self) -> (&'static str, Vec<u8>) {
        let Self { mut merged, served, hasher, guard, .. } = self;
        if guard.is_set() {
            remove_refused_verbs(&mut merged, &guard);
        }
        // kubectl asks for the preferred version, and a member that lacks it would be left out without a word.
        for group in groups(&mut merged) {
            let name = hasher.hash_one(entry_key(group));
            let Some(versions) = group.get_mut("versions").and_then(Value::as_array_mut) else { continue };
            versions.sort_by_cached_key(|version| Reverse(served.get(&(name, hasher.hash_one(entry_key(version))))));
            if let (Some(first), Some(preferred)) = (versions.first().cloned(), group.get_mut("preferredVersion")) {
                *preferred = first;
            }
        }
        // These lead past the proxy.
        if let Some(addresses) = merged.get_mut("serverAddressByClientCIDRs") {
            *addresses = json!([]);
        }
        // Clients choose their parser by the media type.
        let content_type = match merged["apiVersion"].as_str() {
            Some("apidiscovery.k8s.io/v2") => "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList",
            Some("apidiscovery.k8s.io/v2beta1") => {
                "application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList"
            }
            _ => "application/json",
        };
        (content_type, merged.to_string().into_bytes())
    }
}

fn groups(document: &mut Value) -> Vec<&mut Value> {
    let key = match document["kind"].as_str() {
        Some("APIGroup") => return vec![document],
        Some("APIGroupList") => "groups",
        _ => "items",
    };
    document.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().collect()
}

/// What makes two entries of a discovery list the same group, version or resource.
fn entry_key(entry: &Value) -> &Value {
    let keys = ["/name", "/metadata/name", "/resource", "/subresource", "/version"];
    match keys.into_iter().find_map(|key| entry.pointer(key)) {
        // The core group has no name.
        None if entry.get("metadata").is_some() => &Value::Null,
        key => key.unwrap_or(entry),
    }
}

/// Adds to `merged` what only `next` has. Where they disagree, the earlier member wins.
fn merge_into(merged: &mut Value, next: Value) {
    match (merged, next) {
        (Value::Object(merged), Value::Object(next)) => {
            for (key, value) in next {
                let known = merged.entry(&key).or_insert(Value::Null);
                // Clients skip a stale version, even though another member serves it.
                if key == "freshness" && value == "Current" {
                    *known = value;
                } else {
                    merge_into(known, value);
                }
            }
        }
        (Value::Array(merged), Value::Array(next)) => {
            let places = (0..).map(Some);
            let mut known: HashMap<Value, Option<usize>> =
                merged.iter().map(|entry| entry_key(entry).clone()).zip(places).collect();
            for entry in next {
                match known.get_mut(entry_key(&entry)).map(Option::take) {
                    Some(Some(index)) => merge_into(&mut merged[index], entry),
                    // A repeated entry is merged once, or the work would be quadratic.
                    Some(None) => {}
                    None => merged.push(entry),
                }
            }
        }
        (unknown @ Value::Null, next) => *unknown = next,
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold(mut union: impl Union, documents: Vec<Value>) -> Value {
        for document in documents {
            union.add(&document.to_string().into(), 1).unwrap();
        }
        serde_json::from_slice(&union.finish().1).unwrap()
    }

    fn union(documents: Vec<Value>) -> Value {
        fold(ResourceUnion::default(), documents)
    }

    fn oldest(versions: Vec<Value>) -> Value {
        fold(OldestVersion::default(), versions)
    }

    #[test]
    fn the_version_that_most_members_serve_is_preferred() {
        let version = |name| json!({"groupVersion": format!("g/{name}"), "version": name});
        let group = |names: &[&'static str]| {
            let versions: Value = names.iter().map(|&name| version(name)).collect();
            json!({"kind": "APIGroup", "name": "g", "preferredVersion": version(names[0]), "versions": versions})
        };
        assert_eq!(union(vec![group(&["v2", "v1"]), group(&["v1"])]), group(&["v1", "v2"]));
        assert_eq!(union(vec![group(&["v2", "v1"]), group(&["v2", "v1"])]), group(&["v2", "v1"]));
    }

    #[test]
    fn resources_and_their_verbs_add_up_and_a_current_version_beats_a_stale_one() {
        let list = |freshness, resources: Value| {
            let version = json!({"version": "v1", "freshness": freshness, "resources": resources});
            json!({"items": [{"metadata": {}, "versions": [version]}]})
        };
        let east = list("Stale", json!([{"resource": "a", "verbs": ["get"]}]));
        let west = list("Current", json!([{"resource": "b"}, {"resource": "a", "verbs": ["list", "get"]}]));
        let both = list("Current", json!([{"resource": "a", "verbs": ["get", "list"]}, {"resource": "b"}]));
        assert_eq!(union(vec![east, west]), both);
    }

    #[test]
    fn versions_compare_as_numbers() {
        let versions = ["v1.34.1", "v1.9.10-eks-1", "v1.10.0"].map(|version| json!({"gitVersion": version}));
        assert_eq!(oldest(versions.into())["gitVersion"], "v1.9.10-eks-1");
    }
}
