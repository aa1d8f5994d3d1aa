//! MemberCluster: one cluster of the fleet, and how the hub reaches it.

use std::{borrow::Cow, collections::BTreeMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::name_on_member;

/// How the hub reaches one cluster of the fleet.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, Deserialize, Serialize)]
#[kube(
    group = "flagship.dev",
    version = "v1alpha1",
    kind = "MemberCluster",
    doc = "One cluster of the fleet.",
    category = "flagship",
    status = "MemberClusterStatus",
    validation = Rule::new("self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')")
        .message("the name must be a DNS label: up to 63 lower-case letters, digits and dashes"),
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.kubernetesVersion"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Agent","type":"string","priority":1,"jsonPath":".status.agent.version"}"#,
    printcolumn = r#"{"name":"Server","type":"string","priority":1,"jsonPath":".spec.server"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Suspended","type":"boolean","priority":1,"jsonPath":".spec.suspended"}"#
)]
#[x_kube(validation = Rule::new("has(self.secretRef) || (has(self.server) ? has(self.credentialProvider) : has(self.agent))")
    .message("set secretRef, with server unless the Secret holds a kubeconfig; or server and credentialProvider; or agent alone"))]
#[serde(rename_all = "camelCase")]
pub struct MemberClusterSpec {
    /// The API server's URL, which may end in a path. Overrides the server of a kubeconfig in the Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// A Secret in flagship's namespace with the keys `token` and `ca.crt`, or `kubeconfig`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    /// Gets the credential from a provider in the daemon's config. The Secret, if there is one, gives only the CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential_provider: Option<ProviderRef>,
    /// Declares that the cluster runs an agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Agent>,
    /// How callers' identities are presented to this cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<IdentityMapping>,
    /// The hub's groups that are cluster-admin on it. Left out, those that are on the hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admin_groups: Option<Vec<String>>,
    /// Takes it out of every view and every reconciler's selection. /clusters/NAME still reaches it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
}

impl MemberClusterSpec {
    /// Whether the hub has no way of its own to the cluster, so that only a tunnel could carry requests.
    pub fn is_agent_only(&self) -> bool {
        self.agent.is_some() && self.secret_ref.is_none() && self.server.is_none()
    }

    /// The name of the ClusterRoleBinding that makes the admin groups cluster-admin on it.
    pub fn admin_binding(&self) -> &'static str {
        if self.is_agent_only() { super::admins::AGENT_BINDING } else { super::admins::DIRECT_BINDING }
    }
}

impl MemberCluster {
    /// Whether requests go through its agent's tunnel. A server, if there is one, carries them even if a tunnel is offered.
    pub fn has_tunnel(&self) -> bool {
        let agent = self.status.as_ref().and_then(|status| status.agent.as_ref());
        self.spec.is_agent_only() && agent.is_some_and(|agent| agent.tunnel)
    }

    /// When its `Ready` condition became false, while it is.
    pub fn down_since(&self) -> Option<jiff::Timestamp> {
        let mut conditions = self.status.iter().flat_map(|status| &status.conditions);
        let down = conditions.find(|condition| condition.type_ == "Ready" && condition.status == "False")?;
        Some(down.last_transition_time.0)
    }

    /// Whether there is a way to its API server. A member without one is in no view and no reconciler's selection.
    pub fn is_routable(&self) -> bool {
        !self.spec.is_agent_only() || self.has_tunnel()
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct SecretRef {
    pub name: String,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ProviderRef {
    /// A key of `members.credential_providers`.
    pub name: String,
    /// What `{cluster}` stands for in the provider's arguments. Left out, the member's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct Agent {
    /// Whether Applications are written on the hub (managed) or on the member (autonomous).
    #[serde(default)]
    pub mode: AgentMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enrolment: Option<super::Enrolment>,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize, clap::ValueEnum, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum AgentMode {
    #[default]
    Managed,
    Autonomous,
}

impl AgentMode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Managed => "managed",
            Self::Autonomous => "autonomous",
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, KubeSchema, PartialEq, Serialize)]
pub struct IdentityMapping {
    /// From a user's name on the hub to the name on this cluster, which may not start with `system:`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "name_map")]
    pub users: BTreeMap<String, String>,
    /// From a group's name on the hub to the name on this cluster, which may not start with `system:`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "name_map")]
    pub groups: BTreeMap<String, String>,
    /// Keys of the caller's extra attributes to forward, such as `oid` for AKS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extras: Vec<String>,
}

impl IdentityMapping {
    /// What the member calls a user of the hub.
    pub fn user<'a>(&'a self, name: &'a str, more_reserved: &[String]) -> Cow<'a, str> {
        self.users.get(name).map_or_else(|| name_on_member(name, more_reserved), Cow::from)
    }

    /// What the member calls a group of the hub.
    pub fn group<'a>(&'a self, name: &'a str, more_reserved: &[String]) -> Cow<'a, str> {
        self.groups.get(name).map_or_else(|| name_on_member(name, more_reserved), Cow::from)
    }

    /// A mapped name that would make a caller one of the member's own components.
    pub fn forbidden_target(&self) -> Option<&str> {
        self.users.values().chain(self.groups.values()).map(|name| name.trim()).find(|name| name.starts_with("system:"))
    }
}

fn name_map(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({
        "type": "object",
        "maxProperties": 1000,
        "additionalProperties": {"type": "string", "minLength": 1, "maxLength": 512},
        "x-kubernetes-validations": [{
            "rule": "self.all(name, !self[name].startsWith('system:'))",
            "message": "names may not be mapped into system:; map to another name and bind that on the member",
        }],
    })
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberClusterStatus {
    #[serde(default)]
    pub conditions: Vec<Condition>,
    pub observed_generation: Option<i64>,
    /// The version that the API server last reported.
    pub kubernetes_version: Option<String>,
    /// Which cluster it was last seen to be. Of two members with the same UID, the younger is a duplicate.
    pub cluster: Option<ClusterIdentity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentStatus>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ClusterIdentity {
    /// Of the namespace `kube-system`.
    pub uid: String,
    /// Where that was read.
    pub server: String,
}

/// The agent's connection, as the replica that holds or last held it saw it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentStatus {
    pub connected: bool,
    pub version: String,
    /// When the last connection began.
    pub connected_at: String,
    pub replica: String,
    /// Where other replicas reach that one.
    pub address: String,
    /// The agent has offered a tunnel, now or before.
    pub tunnel: bool,
    /// The agent has synced Argo CD's objects, now or before.
    pub argocd: bool,
    /// Up to 20 Applications that the member has from the hub, but that the hub no longer has for it.
    pub orphaned_applications: Vec<String>,
}
