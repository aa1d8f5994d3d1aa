//! Keeping the groups that are cluster-admin on a member the same as on the hub.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderValue};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::RBAC;
use crate::{
    api::{
        MemberClusterSpec,
        admins::{MASTERS, groups_of},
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

/// The admins that one member should have. Names are as it sees them.
#[derive(PartialEq)]
pub struct Admins {
    binding: &'static str,
    groups: BTreeSet<String>,
    /// A group that stays an admin, in which flagship can act to change the others.
    lasting_group: Option<String>,
}

impl Admins {
    pub fn wanted(spec: &MemberClusterSpec, hub_groups: &[String], reserved_prefixes: &[String]) -> Self {
        let mapping = spec.identity.clone().unwrap_or_default();
        let on_member = |group: &str| mapping.group(group, reserved_prefixes).into_owned();
        let groups = spec.admin_groups.as_deref().unwrap_or(hub_groups);
        let lasting_group = groups.iter().find(|group| *group == MASTERS).or(groups.first());
        Self {
            binding: spec.admin_binding(),
            groups: groups.iter().map(|group| on_member(group)).collect(),
            lasting_group: lasting_group.map(|group| on_member(group)),
        }
    }

    /// Writes the binding with the account's own rights. Without those, it edits an existing one as an admin that the
    /// member has already accepted, so that the account needs no right to bind cluster-admin.
    pub async fn reconcile(&self, member: &Member, hub: &Hub) -> Result<(), CallError> {
        let refusal = match self.write_as_account(member, hub).await {
            Err(error) if error.is_forbidden() => error,
            written => return written,
        };
        let group = self.lasting_group.as_deref().and_then(|group| HeaderValue::from_str(group).ok()).ok_or(refusal)?;
        let headers = HeaderMap::from_iter([(IMPERSONATE_USER, USER), (IMPERSONATE_GROUP, group)]);
        let api = bindings(&member.backend.client_with(headers));
        api.edit(&Key::new("", self.binding), |binding| self.fill(binding, &member.name)).await.map(drop)
    }

    async fn write_as_account(&self, member: &Member, hub: &Hub) -> Result<(), CallError> {
        let api = bindings(&member.backend.client());
        let key = Key::new("", self.binding);
        let fill = |binding: &mut Object| self.fill(binding, &member.name);
        if api.edit(&key, fill).await?.is_some() || self.groups.is_empty() {
            return Ok(());
        }
        // `join` makes the binding wherever one is wanted, and an older one did not record that none is.
        let cluster = hub.member_cluster_api().fetch(&Key::new("", &member.name)).await?;
        if cluster
            .is_some_and(|object| object.annotation(JOINED).is_none() || object.data["spec"]["adminGroups"].is_array())
        {
            api.ensure(&key, fill).await?;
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
