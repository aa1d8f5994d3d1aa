//! Keeping the groups that are cluster-admin on a member the same as on the hub.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderValue};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::RBAC;
use crate::{
    api::{
        MemberClusterSpec,
        admins::{BINDINGS, MASTERS, groups_of},
        keys::{JOINED, JOINED_AS, MANAGED_BY},
    },
    k8s::{
        error::CallError,
        hub::Hub,
        object::{Key, Object, ObjectExt},
        object_api::{ObjectApi, resource},
    },
    members::Member,
    net::kube_http::headers::{IMPERSONATE_GROUP, IMPERSONATE_USER},
};

/// Whom a member's audit log shows as changing the binding.
const USER: HeaderValue = HeaderValue::from_static("system:flagship:admins");

const MAX_ACTING_GROUPS: usize = 4;

/// The admins that one member should have. Names are as it sees them.
#[derive(PartialEq)]
pub struct Admins {
    /// The name for a new binding.
    binding: &'static str,
    groups: BTreeSet<String>,
    /// The groups in which flagship tries to act, to change the others.
    acting_groups: Vec<String>,
}

impl Admins {
    pub fn wanted(spec: &MemberClusterSpec, hub_groups: &[String], reserved_prefixes: &[String]) -> Self {
        let mapping = spec.identity.clone().unwrap_or_default();
        let on_member = |group: &str| mapping.group(group, reserved_prefixes).into_owned();
        let named = spec.admin_groups.iter().flatten().map(String::as_str).take(MAX_ACTING_GROUPS);
        Self {
            binding: spec.admin_binding(),
            groups: spec.admin_groups.as_deref().unwrap_or(hub_groups).iter().map(|group| on_member(group)).collect(),
            acting_groups: named.chain([MASTERS]).map(on_member).collect(),
        }
    }

    /// Writes the binding with the account's own rights. Without those, it edits an existing one as an admin that the
    /// member has already accepted, so that the account needs no right to bind cluster-admin.
    pub async fn reconcile(&self, member: &Member, hub: &Hub) -> Result<(), CallError> {
        let mut outcome = self.write_as_account(member, hub).await;
        for group in self.acting_groups.iter().filter_map(|group| HeaderValue::from_str(group).ok()) {
            if !outcome.as_ref().is_err_and(CallError::is_forbidden) {
                break;
            }
            let headers = HeaderMap::from_iter([(IMPERSONATE_USER, USER), (IMPERSONATE_GROUP, group)]);
            outcome = self.edit(&bindings(&member.backend.client_with(headers)), member).await.map(drop);
        }
        outcome
    }

    /// Edits the bindings that exist, and returns whether there are any. A member that was joined both ways has two.
    async fn edit(&self, api: &ObjectApi, member: &Member) -> Result<bool, CallError> {
        let mut exists = false;
        for name in BINDINGS {
            exists |= api.edit(&Key::new("", name), |binding| self.fill(binding, &member.name)).await?.is_some();
        }
        Ok(exists)
    }

    async fn write_as_account(&self, member: &Member, hub: &Hub) -> Result<(), CallError> {
        let api = bindings(&member.backend.client());
        if self.edit(&api, member).await? || self.groups.is_empty() {
            return Ok(());
        }
        // `join` makes the binding wherever one is wanted, and an older one did not record that none is.
        let cluster = hub.member_cluster_api().fetch(&Key::new("", &member.name)).await?;
        if cluster
            .is_some_and(|object| object.annotation(JOINED).is_none() || object.data["spec"]["adminGroups"].is_array())
        {
            api.ensure(&Key::new("", self.binding), |binding| self.fill(binding, &member.name)).await?;
        }
        Ok(())
    }

    /// Subjects other than groups stay.
    fn fill(&self, binding: &mut Object, member: &str) {
        if groups_of(binding).map(str::to_owned).collect::<BTreeSet<_>>() == self.groups {
            return;
        }
        tracing::info!(member, groups = ?self.groups, "changing its admin groups");
        let api_group = "rbac.authorization.k8s.io";
        if binding.data["roleRef"].is_null() {
            binding
                .labels_mut()
                .extend([(MANAGED_BY, "flagship"), (JOINED_AS, member)].map(|(key, value)| (key.into(), value.into())));
            binding.data["roleRef"] = json!({"apiGroup": api_group, "kind": "ClusterRole", "name": "cluster-admin"});
        }
        let others = binding.list("/subjects").iter().filter(|subject| subject["kind"] != "Group").cloned();
        let groups = self.groups.iter().map(|name| json!({"apiGroup": api_group, "kind": "Group", "name": name}));
        binding.data["subjects"] = groups.chain(others).collect::<Value>();
    }
}

fn bindings(client: &Client) -> ObjectApi {
    ObjectApi::new(client, resource(RBAC, "ClusterRoleBinding"))
}
