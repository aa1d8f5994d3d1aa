//! AccessGrant: a role in some namespaces of some members, for some of the hub's users, perhaps until some time.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MemberSelector;

/// The start of the groups that grants are bound to. No caller can bring such a group along: names in `system:` gain a
/// prefix on their way to a member, and no mapping may lead there.
pub const GRANT_GROUP_PREFIX: &str = "system:flagship:grant:";

/// Who gets which role, and where.
#[derive(CustomResource, KubeSchema, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "flagship.dev",
    version = "v1alpha1",
    kind = "AccessGrant",
    doc = "A role on the selected members, for users of the hub.",
    category = "flagship",
    status = "AccessGrantStatus",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Role","type":"string","jsonPath":".spec.clusterRole"}"#,
    printcolumn = r#"{"name":"Members","type":"integer","jsonPath":".status.memberCount"}"#,
    printcolumn = r#"{"name":"Expires","type":"string","jsonPath":".spec.expires"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Namespaces","type":"string","priority":1,"jsonPath":".spec.namespaces"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct AccessGrantSpec {
    /// Users, groups and ServiceAccounts, as the hub knows them.
    #[schemars(length(min = 1, max = 1000))]
    pub subjects: Vec<Subject>,
    /// Selects MemberClusters by their labels. Empty selects all of them.
    #[serde(default)]
    pub selector: MemberSelector,
    /// The namespaces on each member. Left out, the grant is for the whole cluster.
    #[serde(default, deserialize_with = "blank_is_empty", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 100), inner(pattern(r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")))]
    pub namespaces: Option<Vec<String>>,
    /// A ClusterRole on the members.
    #[schemars(length(max = 253), pattern(r"^[A-Za-z0-9][-A-Za-z0-9_.:@]*$"))]
    pub cluster_role: String,
    /// When it ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
}

/// A `namespaces` that a template has left blank must not come to mean the whole cluster.
fn blank_is_empty<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

#[derive(Clone, Debug, Deserialize, KubeSchema, Serialize)]
#[x_kube(validation = Rule::new("has(self.__namespace__) == (self.kind == 'ServiceAccount')")
    .message("a ServiceAccount needs a namespace, and no other kind has one"))]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub kind: SubjectKind,
    #[schemars(length(min = 1, max = 512))]
    pub name: String,
    /// A ServiceAccount's namespace on the hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Ignored, so that subjects can be copied from a RoleBinding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum SubjectKind {
    User,
    Group,
    ServiceAccount,
}

impl Subject {
    /// The name of the user or the group that it stands for.
    pub fn hub_name(&self) -> String {
        match self.kind {
            SubjectKind::User | SubjectKind::Group => self.name.clone(),
            SubjectKind::ServiceAccount => {
                format!("system:serviceaccount:{}:{}", self.namespace.as_deref().unwrap_or_default(), self.name)
            }
        }
    }
}

/// One binding that a grant needs on each of its members.
#[derive(Clone, Debug, PartialEq)]
pub struct GrantBinding {
    /// `None` for the whole cluster.
    pub namespace: Option<String>,
    /// It names the role and the namespace, so a binding that outlives a change to either gives nothing.
    pub group: String,
}

impl AccessGrant {
    pub fn bindings(&self) -> Vec<GrantBinding> {
        let binding = |namespace: Option<&String>| {
            let place = namespace.map_or("*", String::as_str);
            let group = format!("{GRANT_GROUP_PREFIX}{}:{place}:{}", self.name_any(), self.spec.cluster_role);
            GrantBinding { namespace: namespace.cloned(), group }
        };
        match &self.spec.namespaces {
            Some(namespaces) => {
                std::collections::BTreeSet::from_iter(namespaces).into_iter().map(Some).map(binding).collect()
            }
            None => vec![binding(None)],
        }
    }

    pub fn expires(&self) -> Option<Timestamp> {
        self.spec.expires.as_ref().map(|time| time.0)
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires().is_some_and(|at| at <= now)
    }

    pub fn problems(&self) -> &[GrantProblem] {
        self.status.as_ref().map_or(&[], |status| &status.problems)
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccessGrantStatus {
    #[serde(default)]
    pub conditions: Vec<Condition>,
    pub observed_generation: Option<i64>,
    /// The members that the selector matches and that are not suspended, in name order.
    #[serde(default)]
    pub members: Vec<String>,
    #[serde(default)]
    pub member_count: i64,
    /// Each member that is not in step, and why.
    #[serde(default)]
    pub problems: Vec<GrantProblem>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct GrantProblem {
    pub member: String,
    pub reason: GrantProblemReason,
    pub message: String,
    /// With NamespaceNotFound, those that the member lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize, strum::IntoStaticStr)]
pub enum GrantProblemReason {
    RoleNotFound,
    NamespaceNotFound,
    Forbidden,
    CannotImpersonate,
    Unreachable,
    Failed,
}
