//! The objects that flagship owns, in `flagship.dev/v1alpha1`.

mod cluster_view;
mod condition;
mod member_cluster;

pub use cluster_view::{ClusterView, ClusterViewSpec, ClusterViewStatus, Names, OnMemberFailure};
pub use condition::ready_condition;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use member_cluster::{IdentityMapping, MemberCluster, MemberClusterSpec, MemberClusterStatus};

/// The annotation that names a merged object's member. As a label in a selector, it picks members.
pub const CLUSTER_KEY: &str = "flagship.dev/cluster";

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![MemberCluster::crd(), ClusterView::crd()]
}

/// Whether `name` is an RFC 1123 label. Such names need no escaping in URLs, JSON or metrics.
pub fn is_dns_label(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !name.starts_with('-')
        && !name.ends_with('-')
}
