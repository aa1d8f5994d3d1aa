//! Listing and watching Namespaces for somebody who has only some.
//!
//! No role in a namespace can allow a list of them. But a Namespace is authorized inside itself, so each is read by its
//! name, as the caller, and dressed as a collection of one.

use std::collections::BTreeMap;

use http::{HeaderValue, Method};
use kube::core::SelectorExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::address::Address;
use crate::{
    members::Member,
    modules::proxy::call::Call,
    net::{
        body::guarded,
        kube_http::{ApiError, Query, Resource, Response},
        memory::Allowance,
    },
    util::selector::{Comparison, field_terms, label_selector},
};

const NAME: &str = "metadata.name";
const PHASE: &str = "status.phase";

/// Refuses the selectors that an API server would, since a GET ignores them.
pub fn check_selectors(address: &Address) -> Result<(), ApiError> {
    let query = address.query_for("");
    let is_known = |term: &&str| Comparison::parse(term).is_some_and(|term| [NAME, PHASE].contains(&term.key));
    if !field_terms(query.get("fieldSelector")).iter().all(is_known) {
        return Err(ApiError::bad_request(format!("select namespaces by the fields {NAME} and {PHASE} only")));
    }
    label_selector(query.get("labelSelector"))
        .map(drop)
        .ok_or_else(|| ApiError::bad_request("select labels with =, !=, in (...), notin (...), KEY or !KEY"))
}

/// Whether the field selector in `query` passes a namespace of this name.
pub fn selects_name(query: &Query, name: &str) -> bool {
    selects_field(query, NAME, name)
}

fn selects_field(query: &Query, key: &str, value: &str) -> bool {
    let terms = field_terms(query.get("fieldSelector")).into_iter().filter_map(Comparison::parse);
    terms.filter(|term| term.key == key).all(|term| (term.value == value) == term.equal)
}

/// The path and query that watch one Namespace. Only this legacy path is authorized inside it.
///
/// Its position is the object's own version, which is mostly too old to start from. So the watch starts with the present
/// state, which the follower drops if that is the one at its position. A bookmark would move the position away from it.
pub fn watch_target(name: &str, mut query: Query) -> String {
    let mut terms = field_terms(query.get("fieldSelector"));
    terms.retain(|term| Comparison::parse(term).is_none_or(|term| term.key != NAME));
    let selector = [format!("{NAME}={name}").as_str()].into_iter().chain(terms).collect::<Vec<_>>().join(",");
    query.remove(&["watch", "allowWatchBookmarks"]).set("resourceVersion", "0").set("fieldSelector", &selector);
    format!("/api/v1/watch/namespaces/{name}{query}")
}

/// The list that holds the one Namespace `resource`, or nothing if the selectors in `query` do not pass it.
pub async fn list(
    call: &Call,
    member: &Member,
    resource: &Resource,
    accept: &HeaderValue,
    query: Query,
) -> Result<Response, ApiError> {
    let of_one = accept.to_str().unwrap_or_default().replace("PartialObjectMetadataList", "PartialObjectMetadata");
    let accept = HeaderValue::try_from(of_one).unwrap_or_else(|_| accept.clone());
    // A Table's row needs its metadata for the selectors.
    let options = if query.get("includeObject") == "Object" { "?includeObject=Object" } else { "" };
    let request = call.new_request(member, Method::GET, resource.path() + options, &accept)?;
    let text = as_list(call.fetch_object(member, request).await?, &query).to_string();
    let mut allowance = Allowance::new(&call.account, 0);
    allowance.cover(text.len()).await?;
    Ok(Response::new(guarded(text, allowance).into()))
}

fn as_list(mut reply: Value, query: &Query) -> Value {
    if reply["kind"] == "Table" {
        if !is_selected(&reply["rows"][0]["object"]["metadata"], query) {
            reply["rows"] = json!([]);
        }
        return reply;
    }
    json!({
        "apiVersion": reply["apiVersion"],
        "kind": format!("{}List", reply["kind"].as_str().unwrap_or_default()),
        "metadata": {"resourceVersion": reply["metadata"]["resourceVersion"]},
        "items": Vec::from_iter(is_selected(&reply["metadata"], query).then_some(&reply)),
    })
}

fn is_selected(metadata: &Value, query: &Query) -> bool {
    let labels = BTreeMap::<String, String>::deserialize(&metadata["labels"]).unwrap_or_default();
    let phase = if metadata["deletionTimestamp"].is_null() { "Active" } else { "Terminating" };
    selects_field(query, PHASE, phase)
        && label_selector(query.get("labelSelector")).is_some_and(|selector| selector.matches(&labels))
}
