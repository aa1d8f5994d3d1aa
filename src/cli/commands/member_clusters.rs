//! MemberClusters as the commands read them.
//!
//! The hub's CRD may be of another version than this build, so an object may not decode as a whole. A command must
//! still show it, and go on to the others, so only the fields that do not decode are left out.

use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    api::{AgentStatus, MemberCluster},
    k8s::object::Object,
    members::CANNOT_IMPERSONATE,
    net::error::Reason,
};

/// One MemberCluster of the hub.
pub struct ListedMember {
    /// The object as the hub sent it.
    pub object: Object,
    /// The fields of `object` that this build can decode.
    pub cluster: MemberCluster,
}

impl ListedMember {
    pub fn new(object: Object) -> Self {
        let cluster = MemberCluster {
            metadata: object.metadata.clone(),
            spec: decodable_fields(&object.data["spec"]),
            status: Some(decodable_fields(&object.data["status"])),
        };
        Self { object, cluster }
    }

    pub fn name(&self) -> String {
        self.cluster.name_any()
    }

    /// The UID of the cluster that it was last seen to be.
    pub fn cluster_uid(&self) -> Option<&str> {
        let identity = self.cluster.status.as_ref()?.cluster.as_ref()?;
        Some(identity.uid.as_str()).filter(|uid| !uid.is_empty())
    }

    pub fn agent_status(&self) -> Option<&AgentStatus> {
        self.cluster.status.as_ref()?.agent.as_ref()
    }

    /// Whether it declares an agent in a form that this build cannot decode.
    pub fn has_undecodable_agent(&self) -> bool {
        self.cluster.spec.agent.is_none() && !self.object.data["spec"]["agent"].is_null()
    }

    /// The `Ready` condition, if it is about the present spec.
    pub fn readiness(&self) -> Readiness<'_> {
        let generation = self.cluster.metadata.generation;
        let mut conditions = self.cluster.status.iter().flat_map(|status| &status.conditions);
        match conditions.find(|condition| condition.type_ == "Ready" && condition.observed_generation == generation) {
            Some(ready) => Readiness {
                is_ready: ready.status == "True",
                kind: ReadyReason::parse(&ready.reason),
                reason: &ready.reason,
                message: &ready.message,
            },
            None => Readiness {
                is_ready: false,
                kind: ReadyReason::Unknown,
                reason: "Unknown",
                message: "no daemon has looked at it",
            },
        }
    }
}

/// Decodes a JSON object without those of its fields that do not decode. Every field of `T` must be optional.
fn decodable_fields<T: Default + DeserializeOwned>(object: &Value) -> T {
    let fields = object.as_object().into_iter().flatten();
    let decodable = fields.filter(|&(key, value)| serde_json::from_value::<T>(json!({key: value})).is_ok());
    serde_json::from_value(decodable.map(|(key, value)| (key.clone(), value.clone())).collect()).unwrap_or_default()
}

/// A member's `Ready` condition.
pub struct Readiness<'a> {
    pub is_ready: bool,
    /// What `reason` means.
    pub kind: ReadyReason,
    /// The reason as the daemon wrote it, to show.
    pub reason: &'a str,
    pub message: &'a str,
}

/// The reasons of a `Ready` condition that the commands tell apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadyReason {
    /// The member's API server answers.
    Connected,
    /// An older member is the same cluster.
    Duplicate,
    /// The API server answers, but the proxy cannot ask it as callers.
    CannotImpersonate,
    /// No daemon has reported on the present spec.
    Unknown,
    /// Requests do not reach the member.
    Transport(Reason),
    Other,
}

impl ReadyReason {
    fn parse(reason: &str) -> Self {
        match reason {
            "Connected" => Self::Connected,
            "Duplicate" => Self::Duplicate,
            CANNOT_IMPERSONATE => Self::CannotImpersonate,
            "Unknown" => Self::Unknown,
            _ => reason.parse().map_or(Self::Other, Self::Transport),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(spec: Value, status: Value) -> ListedMember {
        let object = json!({"metadata": {"name": "east", "generation": 2}, "spec": spec, "status": status});
        ListedMember::new(serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_field_that_does_not_decode_leaves_the_others() {
        let spec = json!({"agent": {"mode": "newer"}, "secretRef": {"name": "s"}});
        let member = member(spec, json!({"conditions": 1, "cluster": {"uid": "u", "server": ""}}));
        assert!(member.has_undecodable_agent() && member.cluster.spec.secret_ref.is_some());
        assert_eq!(member.name(), "east");
        assert_eq!(member.cluster_uid(), Some("u"));
        assert_eq!(member.readiness().kind, ReadyReason::Unknown);
    }

    #[test]
    fn an_agent_is_routable_only_once_it_has_offered_a_tunnel() {
        let is_routable = |status| member(json!({"agent": {}}), status).cluster.is_routable();
        assert!(!is_routable(Value::Null));
        assert!(is_routable(json!({"agent": {"tunnel": true}})));
    }

    #[test]
    fn only_a_condition_about_the_present_spec_counts() {
        let kind = |generation: i64, reason: &str| {
            let ready = json!({
                "type": "Ready", "status": "False", "reason": reason, "message": "",
                "observedGeneration": generation, "lastTransitionTime": "2026-01-01T00:00:00Z",
            });
            member(json!({}), json!({"conditions": [ready]})).readiness().kind
        };
        assert_eq!(kind(2, "NoTunnel"), ReadyReason::Transport(Reason::NoTunnel));
        assert_eq!(kind(2, "Newer"), ReadyReason::Other);
        assert_eq!(kind(1, "NoTunnel"), ReadyReason::Unknown);
    }
}
