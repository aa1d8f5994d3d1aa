use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, LabelSelectorRequirement};
use kube::{
    CustomResource,
    core::{ParseExpressionError, Selector},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An entry of `deny`: `NAME[.GROUP][/SUBRESOURCE]`.
pub const DENIED_RESOURCE_PATTERN: &str = r"^[a-z0-9][-a-z0-9]*(\.[-.a-z0-9]*)?(/[-a-z0-9]+)?$";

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
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Read-Only","type":"boolean","priority":1,"jsonPath":".spec.readOnly"}"#,
    printcolumn = r#"{"name":"Deny","type":"string","priority":1,"jsonPath":".spec.deny"}"#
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
    /// Refuses writes, shells and proxies, whoever asks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// Resources that are refused, whoever asks: `name` in every group, or `name.group`, perhaps with `/subresource`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200), inner(length(max = 380), pattern(DENIED_RESOURCE_PATTERN)))]
    pub deny: Vec<String>,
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

/// A selector of members cannot be evaluated.
#[derive(Debug, thiserror::Error)]
pub enum InvalidSelector {
    #[error("spec.selector: {0}")]
    Expression(#[from] ParseExpressionError),
    /// All it has is a null `matchLabels`, as a template or a slip in indentation leaves it.
    #[error("spec.selector.matchLabels is null; give it labels, or remove it to select every member")]
    Blank,
}

impl MemberSelector {
    pub fn compile(&self) -> Result<Selector, InvalidSelector> {
        if self.match_labels.is_none() && self.match_expressions.is_empty() {
            return Err(InvalidSelector::Blank);
        }
        Ok(Selector::try_from(LabelSelector {
            match_labels: self.match_labels.clone(),
            match_expressions: Some(self.match_expressions.clone()),
        })?)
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
