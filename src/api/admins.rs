//! Who the hub's admins are. Members bind cluster-admin to the same groups.

use std::collections::BTreeSet;

use kube::{ResourceExt, api::DynamicObject};

use super::GRANT_GROUP_PREFIX;
use crate::util::json::elements;

/// The group that is root on every cluster without a binding.
pub const MASTERS: &str = "system:masters";
/// The names of the binding on a member that the hub dials, and on one with an agent.
pub const DIRECT_BINDING: &str = "flagship-hub-admins";
pub const AGENT_BINDING: &str = "flagship-agent-admins";
pub const BINDINGS: [&str; 2] = [DIRECT_BINDING, AGENT_BINDING];

/// The groups that a ClusterRoleBinding gives cluster-admin.
pub fn groups_of(binding: &DynamicObject) -> impl Iterator<Item = &str> {
    let is_admin = binding.data["roleRef"]["name"] == "cluster-admin";
    let groups = elements(&binding.data, "subjects").filter(move |subject| is_admin && subject["kind"] == "Group");
    groups.filter_map(|subject| subject["name"].as_str())
}

/// The hub's admin groups, given its ClusterRoleBindings.
pub fn hub_groups<'a>(bindings: impl IntoIterator<Item = &'a DynamicObject>) -> Vec<String> {
    // A hub that is a member too has bindings of flagship's, which would keep a group an admin for good.
    let is_own = |binding: &&DynamicObject| !BINDINGS.contains(&&*binding.name_any());
    let is_person = |name: &&str| {
        !name.starts_with("hub:") && !name.starts_with(GRANT_GROUP_PREFIX) && *name != "system:authenticated"
    };
    let groups: BTreeSet<&str> =
        bindings.into_iter().filter(is_own).flat_map(groups_of).filter(is_person).chain([MASTERS]).collect();
    groups.into_iter().map(str::to_owned).collect()
}

#[test]
fn only_the_hubs_own_bindings_count() {
    let binding = |name: &str, role: &str, group: &str| {
        let subjects = serde_json::json!([{"kind": "Group", "name": group}, {"kind": "User", "name": "ann"}]);
        let object = serde_json::json!({"metadata": {"name": name}, "roleRef": {"name": role}, "subjects": subjects});
        serde_json::from_value::<DynamicObject>(object).unwrap()
    };
    let bindings = [
        binding("ops", "cluster-admin", "ops"),
        binding("viewers", "view", "viewers"),
        binding(DIRECT_BINDING, "cluster-admin", "ex-admins"),
        binding("grant", "cluster-admin", "system:flagship:grant:oncall:*:cluster-admin"),
    ];
    assert_eq!(hub_groups(&bindings), ["ops", MASTERS]);
}
