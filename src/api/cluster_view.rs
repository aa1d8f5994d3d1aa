use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which members a view merges, and how.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "flagship.dev",
    version = "v1alpha1",
    kind = "ClusterView",
    doc = "A set of members that the proxy serves as one API server, at /views/NAME.",
    category = "flagship",
    status = "ClusterViewStatus",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Members","type":"integer","jsonPath":".status.memberCount"}"#,
    printcolumn = r#"{"name":"Names","type":"string","jsonPath":".spec.names"}"#,
    printcolumn = r#"{"name":"On-Failure","type":"string","jsonPath":".spec.onMemberFailure"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterViewSpec {
    /// Selects MemberClusters by their labels. Empty selects all of them.
    #[serde(default)]
    pub selector: LabelSelector,
    /// Qualified names every object `name@member`, so that clients can tell twins apart.
    #[serde(default)]
    pub names: Names,
    /// Warn leaves a failing member out and says so. Fail answers 503 instead.
    #[serde(default)]
    pub on_member_failure: OnMemberFailure,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Names {
    #[default]
    Plain,
    Qualified,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum OnMemberFailure {
    #[default]
    Warn,
    Fail,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterViewStatus {
    #[serde(default)]
    pub conditions: Vec<Condition>,
    pub observed_generation: Option<i64>,
    /// The members that the selector matches, in name order.
    #[serde(default)]
    pub members: Vec<String>,
    #[serde(default)]
    pub member_count: i64,
}
