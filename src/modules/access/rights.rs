//! What flagship's own account may do on a member.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use kube::{Api, Client, api::PostParams};

use crate::k8s::error::call;

/// The verb and API group of plain impersonation, and of the constrained kind.
const WAYS_TO_IMPERSONATE: [(&str, &str); 2] =
    [("impersonate", ""), ("impersonate:user-info", "authentication.k8s.io")];

/// Whether flagship may act in `group`, or with `None` in any. Only a clear refusal counts as no.
pub async fn may_impersonate(client: &Client, group: Option<&str>) -> bool {
    for (verb, api_group) in WAYS_TO_IMPERSONATE {
        let mut review = SelfSubjectAccessReview::default();
        review.spec.resource_attributes = Some(ResourceAttributes {
            verb: Some(verb.to_owned()),
            group: Some(api_group.to_owned()),
            resource: Some("groups".to_owned()),
            name: group.map(str::to_owned),
            ..ResourceAttributes::default()
        });
        let reviewed = call(Api::all(client.clone()).create(&PostParams::default(), &review)).await;
        if !reviewed.is_ok_and(|review| review.status.is_some_and(|status| !status.allowed)) {
            return true;
        }
    }
    false
}
