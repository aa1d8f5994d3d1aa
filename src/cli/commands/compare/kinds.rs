//! Finding the resource that a user means by `deploy`, `Deployment` or `deployments.apps`.

use anyhow::Context;
use serde_json::Value;

use crate::{cli::commands::proxy_client::ProxyClient, net::kube_http::Resource, util::json::elements};

const JSON: &str = "application/json";
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json";

pub struct Found {
    pub resource: Resource,
    pub is_namespaced: bool,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The first resource that goes by `kind`, in the order of discovery and at its preferred version, as kubectl chooses.
pub async fn find(proxy: &ProxyClient, scope: &str, kind: &str) -> anyhow::Result<Found> {
    let (word, qualifier) = kind.split_once('.').map_or((kind, None), |(word, rest)| (word, Some(rest)));
    let read =
        async |path: &str, accept| proxy.get(scope, path, accept).await.context("cannot discover the view's resources");
    let groups = read("/apis", AGGREGATED).await?;
    // Each group and version, with its resources if the document is of the aggregated form.
    let mut candidates = vec![("", "v1", None)];
    for group in elements(&groups, "items") {
        let name = text(&group["metadata"]["name"]);
        candidates.extend(elements(group, "versions").map(|version| (name, text(&version["version"]), Some(version))));
    }
    for group in elements(&groups, "groups") {
        candidates
            .extend(elements(group, "versions").map(|version| (text(&group["name"]), text(&version["version"]), None)));
    }
    for (group, version, known) in candidates {
        if qualifier.is_some_and(|qualifier| qualifier != group && qualifier != format!("{version}.{group}")) {
            continue;
        }
        let resource = Resource { group: group.to_owned(), version: version.to_owned(), ..Resource::default() };
        let served = match known {
            Some(known) => known.clone(),
            // One aggregated API that is down must not hide the groups after it.
            None if !group.is_empty() => read(&resource.group_version_path(), JSON).await.unwrap_or_default(),
            None => read(&resource.group_version_path(), JSON).await?,
        };
        if let Some((plural, is_namespaced)) = elements(&served, "resources").find_map(|entry| matching(entry, word)) {
            return Ok(Found { resource: Resource { plural: plural.to_owned(), ..resource }, is_namespaced });
        }
    }
    anyhow::bail!("no member that answers has a resource {kind:?}; `kubectl api-resources` lists them")
}

/// The plural of an entry of either form of discovery, and whether it is namespaced, if it goes by `word`.
fn matching<'a>(entry: &'a Value, word: &str) -> Option<(&'a str, bool)> {
    let plural = entry["resource"].as_str().or(entry["name"].as_str()).filter(|plural| !plural.contains('/'))?;
    let names = ["/singularResource", "/singularName", "/kind", "/responseKind/kind"].into_iter();
    let names = names.filter_map(|pointer| entry.pointer(pointer)).chain(elements(entry, "shortNames")).map(text);
    let is_match = names.chain([plural]).any(|name| !name.is_empty() && name.eq_ignore_ascii_case(word));
    is_match.then(|| (plural, entry["namespaced"] == true || entry["scope"] == "Namespaced"))
}
