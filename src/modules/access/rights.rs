//! What flagship's own account may do on a member.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use kube::{Api, Client, api::PostParams};

use crate::k8s::error::{CallError, call};

/// The verb and API group of plain impersonation, and of the constrained kind.
const WAYS_TO_IMPERSONATE: [(&str, &str); 2] =
    [("impersonate", ""), ("impersonate:user-info", "authentication.k8s.io")];

/// Whether flagship may act in `group`, or with `None` in any. Only a clear refusal counts as no.
pub async fn may_impersonate(client: &Client, group: Option<&str>) -> bool {
    for (verb, api_group) in WAYS_TO_IMPERSONATE {
        if allows(client, [verb, api_group, "groups"], group, None).await.unwrap_or(true) {
            return true;
        }
    }
    false
}

/// Whether flagship has `bind` on `role`. An API server would also let it bind any role whose rights it holds, and so
/// hand out those of other modules.
pub async fn may_bind(client: &Client, role: &str, namespace: Option<&str>) -> Result<bool, CallError> {
    allows(client, ["bind", "rbac.authorization.k8s.io", "clusterroles"], Some(role), namespace).await
}

async fn allows(
    client: &Client,
    [verb, group, resource]: [&str; 3],
    name: Option<&str>,
    namespace: Option<&str>,
) -> Result<bool, CallError> {
    let mut review = SelfSubjectAccessReview::default();
    review.spec.resource_attributes = Some(ResourceAttributes {
        verb: Some(verb.to_owned()),
        group: Some(group.to_owned()),
        resource: Some(resource.to_owned()),
        name: name.map(str::to_owned),
        namespace: namespace.map(str::to_owned),
        ..ResourceAttributes::default()
    });
    let reviewed = call(Api::all(client.clone()).create(&PostParams::default(), &review)).await?;
    Ok(reviewed.status.is_some_and(|status| status.allowed))
}
