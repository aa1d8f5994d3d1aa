//! The paths of a view that are not resources: discovery as the union of the members', version and health.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use http::{HeaderValue, Method, header};
use serde_json::{Value, json};

use super::{fanout::gather, openapi};
use crate::{
    members::Member,
    modules::proxy::{
        call::{Call, JSON},
        views::View,
    },
    net::kube_http::{ApiError, Response, Verb, accept::JsonAccept, reply},
};

/// Answers a path of a view that names no resource.
pub async fn answer(call: &Call, view: &View) -> Result<Response, ApiError> {
    let path = call.api.path.trim_end_matches('/');
    let segments: Vec<&str> = path.split('/').skip(1).collect();
    let is_served = matches!(segments[..], ["version"] | ["api" | "apis", ..] | ["openapi", "v2" | "v3", ..]);
    match segments[..] {
        ["healthz" | "livez" | "readyz", ..] if call.api.verb == Verb::Get => Ok(reply("text/plain", "ok")),
        _ if !is_served || call.api.verb != Verb::Get => Err(ApiError::not_found(format!(
            "a view does not merge this path; ask one member at /clusters/NAME{}",
            call.api.path
        ))),
        _ if view.members.is_empty() => Err(ApiError::unavailable(format!(
            "{} has no members; `kubectl get memberclusters,clusterviews` on the hub shows why",
            call.grant.scope
        ))),
        ["openapi", ..] => openapi::answer(call, view, path).await,
        ["version"] => Ok(reply("application/json", oldest(documents(call, view, path, &JSON).await?).to_string())),
        _ => resources(call, view, path).await,
    }
}

/// The document at `path` of each member that answers.
async fn documents(call: &Call, view: &View, path: &str, accept: &HeaderValue) -> Result<Vec<Value>, ApiError> {
    let fetch = async |member: Arc<Member>| {
        call.fetch_object(&member, call.new_request(&member, Method::GET, path.to_owned(), accept)?).await
    };
    let gathered = gather(call, &view.members, |member, _| fetch(member)).await;
    gathered.enforce_policy(call, view.on_member_failure)?;
    Ok(gathered.answers.into_iter().map(|answer| answer.value).collect())
}

/// The oldest of the members' `/version` documents. Clients that go by the version then use only what every member has.
fn oldest(versions: Vec<Value>) -> Value {
    let numbers = |version: &Value| -> Vec<u64> {
        let text = version["gitVersion"].as_str().unwrap_or_default();
        text.split(|letter: char| !letter.is_ascii_digit()).filter_map(|number| number.parse().ok()).take(3).collect()
    };
    versions.into_iter().min_by_key(numbers).unwrap_or_default()
}

async fn resources(call: &Call, view: &View, path: &str) -> Result<Response, ApiError> {
    let mut all = documents(call, view, path, &JsonAccept::negotiate(&call.head.headers)?.header).await?;
    // An old member may not know the aggregated form. All of them know the legacy one.
    if all.iter().any(|document| document["apiVersion"] != all[0]["apiVersion"]) {
        all = documents(call, view, path, &JSON).await?;
    }
    let merged = union(all);
    let mut response = reply("application/json", merged.to_string());
    // Clients choose their parser by this header.
    if let Some(version @ ("v2" | "v2beta1")) =
        merged["apiVersion"].as_str().and_then(|api_version| api_version.strip_prefix("apidiscovery.k8s.io/"))
        && let Ok(content_type) =
            format!("application/json;g=apidiscovery.k8s.io;v={version};as=APIGroupDiscoveryList").parse()
    {
        response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    }
    Ok(response)
}

/// Merges discovery documents of any one kind.
fn union(mut documents: Vec<Value>) -> Value {
    let mut served = HashMap::<(Value, Value), usize>::new();
    for group in documents.iter_mut().flat_map(groups) {
        for version in group["versions"].as_array().into_iter().flatten() {
            *served.entry((entry_key(group).clone(), entry_key(version).clone())).or_default() += 1;
        }
    }
    let mut merged = Value::Null;
    for document in documents {
        merge_into(&mut merged, document);
    }
    // kubectl asks for the preferred version, and a member that lacks it would be left out without a word.
    for group in groups(&mut merged) {
        let name = entry_key(group).clone();
        let Some(versions) = group.get_mut("versions").and_then(Value::as_array_mut) else { continue };
        versions
            .sort_by_cached_key(|version| Reverse(served.get(&(name.clone(), entry_key(version).clone())).copied()));
        if let (Some(first), Some(preferred)) = (versions.first().cloned(), group.get_mut("preferredVersion")) {
            *preferred = first;
        }
    }
    // These lead past the proxy.
    if let Some(addresses) = merged.get_mut("serverAddressByClientCIDRs") {
        *addresses = json!([]);
    }
    merged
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
            let known: HashMap<Value, usize> = merged.iter().map(|entry| entry_key(entry).clone()).zip(0..).collect();
            for entry in next {
                match known.get(entry_key(&entry)) {
                    Some(&index) => merge_into(&mut merged[index], entry),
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
