//! Why a member does not know a resource's path although it has the resource. Such a member may have objects, so it is
//! left out with a warning rather than taken for empty.

use http::Method;
use serde_json::Value;

use super::call::{Call, JSON, exchange};
use crate::{
    members::Member,
    net::kube_http::{ApiError, Resource},
    util::text::truncate,
};

/// How many of a group's API versions are searched for a resource.
const MAX_SEARCHED_VERSIONS: usize = 8;
const MAX_API_VERSION_BYTES: usize = 63;

/// The error for a `member` that serves `resource` only at another API version, as in the middle of an upgrade, or in
/// another scope.
pub async fn served_otherwise(call: &Call, member: &Member, resource: &Resource) -> Option<ApiError> {
    let read = async |version: &str| {
        let path = Resource { version: version.to_owned(), ..resource.clone() }.group_version_path();
        let request = call.new_request(member, Method::GET, path.trim_end_matches('/').to_owned(), &JSON).ok()?;
        call.read_object(exchange(member, request).await.ok()?).await.ok()
    };
    let mut versions: Vec<String> = read("").await?["versions"]
        .as_array()?
        .iter()
        .filter_map(|entry| entry["version"].as_str())
        .take(MAX_SEARCHED_VERSIONS)
        .map(|version| truncate(version, MAX_API_VERSION_BYTES))
        .collect();
    versions.sort_by_key(|version| *version != resource.version);
    let plural = resource.qualified_plural();
    for version in versions {
        let Some(is_namespaced) = read(&version).await.and_then(|served| is_namespaced(&served, resource)) else {
            continue;
        };
        return match (is_namespaced, &resource.namespace, &resource.name) {
            _ if version != resource.version => Some(ApiError::other_api_version(format!(
                "it serves {plural} as {version}, but not as {}",
                resource.version
            ))),
            (false, Some(_), _) => {
                Some(ApiError::other_scope(format!("its {plural} are cluster-scoped; list them in all namespaces")))
            }
            (true, None, Some(_)) => {
                Some(ApiError::other_scope(format!("its {plural} are namespaced; ask for one at /clusters/NAME")))
            }
            _ => None,
        };
    }
    None
}

/// Whether an APIResourceList has `resource` as namespaced. `None` if it lacks it.
fn is_namespaced(served: &Value, resource: &Resource) -> Option<bool> {
    let entry = served["resources"].as_array()?.iter().find(|entry| entry["name"] == *resource.plural)?;
    Some(entry["namespaced"] == true)
}
