use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, LabelSelectorRequirement};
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
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterViewSpec {
    /// Selects MemberClusters by their labels. Empty selects all of them.
    #[serde(default)]
    pub selector: MemberSelector,
    /// Qualified names every object `name@member`, so that clients can tell twins apart. QualifiedNamespaces does that
    /// for namespaces and cluster-scoped objects only, so that one controller can run all members.
    #[serde(default)]
    pub names: Names,
    /// Warn leaves a failing member out and says so. Fail answers 503 instead.
    #[serde(default)]
    pub on_member_failure: OnMemberFailure,
}

/// A label selector that tells a `matchLabels` which was left blank from one which was left out.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberSelector {
    /// The labels that a member must have.
    #[serde(default = "no_labels", skip_serializing_if = "is_left_out")]
    match_labels: Option<BTreeMap<String, String>>,
    /// The requirements that its labels must meet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<LabelSelectorRequirement>,
}

fn no_labels() -> Option<BTreeMap<String, String>> {
    Some(BTreeMap::new())
}

fn is_left_out(labels: &Option<BTreeMap<String, String>>) -> bool {
    *labels == no_labels()
}

impl Default for MemberSelector {
    fn default() -> Self {
        Self { match_labels: no_labels(), match_expressions: Vec::new() }
    }
}

impl MemberSelector {
    /// `None` if all it has is a null `matchLabels`, as a template or a slip in indentation leaves it.
    pub fn to_label_selector(&self) -> Option<LabelSelector> {
        (self.match_labels.is_some() || !self.match_expressions.is_empty()).then(|| LabelSelector {
            match_labels: self.match_labels.clone(),
            match_expressions: Some(self.match_expressions.clone()),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Names {
    #[default]
    Plain,
    Qualified,
    QualifiedNamespaces,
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
    /// The members that the selector matches and that are not suspended, in name order.
    #[serde(default)]
    pub members: Vec<String>,
    #[serde(default)]
    pub member_count: i64,
    /// Those of the members that do not answer.
    #[serde(default)]
    pub unavailable_members: Vec<String>,
}
