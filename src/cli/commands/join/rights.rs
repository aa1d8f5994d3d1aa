//! What the hub may do on a member that is joining, and what the user should know about that.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;

use super::{Join, Module};
use crate::{
    api::{keys::RIGHTS, name_on_member},
    cli::commands::{
        manifests::{NAMESPACE, Rights},
        who_am_i,
    },
    k8s::object::{Key, Object, ObjectExt},
    util::config::Labels,
};

/// A warning about what still makes the hub root on the member, if anything does.
fn root_warning(rights: &Rights) -> Option<&'static str> {
    if rights.users.is_empty() {
        Some("the hub may impersonate anybody on it, which is root there; --impersonate-user narrows that")
    } else if !rights.admin_groups.is_empty() {
        Some("the hub may still act in the admin groups, which is root there; --no-admin-binding ends that")
    } else if rights.modules.contains(&Module::TokenRequestor) || rights.modules.contains(&Module::Argocd) {
        Some("token-requestor, argocd and live-view are each root there, however narrow the impersonation")
    } else {
        None
    }
}

impl Join<'_> {
    /// The rights to give: those of an earlier join, changed only as the options say.
    pub(super) async fn rights(&mut self) -> anyhow::Result<Rights> {
        let options = self.options;
        let earlier = self.earlier_rights().await?;
        let is_first_join = earlier.is_none();
        let mapping = self.existing().and_then(|member| member.cluster.spec.identity.clone()).unwrap_or_default();
        let mut rights = earlier.unwrap_or_default();
        rights.modules.extend(&options.modules);
        if rights.modules.contains(&Module::LiveView) {
            rights.modules.insert(Module::Argocd);
        }
        if !options.users.is_empty() {
            rights.users = self.names_on_member(&options.users, &mapping.users);
            rights.groups = self.names_on_member(&options.groups, &mapping.groups);
        }
        match &options.admin_groups {
            Some(groups) => rights.admin_groups = self.names_on_member(groups, &mapping.groups),
            None if is_first_join => {
                let groups = self.hub_admin_groups().await;
                rights.admin_groups = self.names_on_member(&groups, &mapping.groups);
                if self.own_groups().await.is_some_and(|own| !own.iter().any(|group| groups.contains(group))) {
                    let warning = "you are in none of the hub's admin groups, so you get no rights on it; \
                        name one of yours with --admin-group";
                    self.outcome.warnings.push(warning.to_owned());
                }
            }
            None => {}
        }
        Ok(rights)
    }

    /// The rights that an earlier join recorded on the member's account, or else on the MemberCluster.
    async fn earlier_rights(&self) -> anyhow::Result<Option<Rights>> {
        let recorded = |object: &Object| serde_json::from_str::<Rights>(object.annotation(RIGHTS)?).ok();
        let on_hub = self.existing().and_then(|member| recorded(&member.object));
        let Some(member) = &self.member else { return Ok(on_hub) };
        let account = member.api("v1", "ServiceAccount").fetch(&Key::new(NAMESPACE, self.account().name())).await?;
        Ok(account.as_deref().and_then(recorded).or(on_hub))
    }

    /// The hub's users or groups as the member sees them, given the matching part of its identity mapping.
    fn names_on_member(&self, names: &[String], mapped: &BTreeMap<String, String>) -> Vec<String> {
        let reserved = self.installation.map_or(&[][..], |installation| &installation.reserved_prefixes);
        let on_member =
            |name: &String| mapped.get(name).cloned().unwrap_or_else(|| name_on_member(name, reserved).into_owned());
        names.iter().map(on_member).collect()
    }

    /// The caller's groups on the hub, if it says.
    async fn own_groups(&self) -> Option<Vec<String>> {
        let user = who_am_i(&self.hub.cluster.client, "", None).await.ok()?;
        serde_json::from_value(user["groups"].clone()).ok()
    }

    /// The groups that are bound to cluster-admin on the hub.
    async fn hub_admin_groups(&self) -> Vec<String> {
        let api = self.hub.cluster.api("rbac.authorization.k8s.io/v1", "ClusterRoleBinding");
        let bindings = api.search("", "").await.unwrap_or_default();
        let groups: BTreeSet<&str> = bindings
            .iter()
            .filter(|binding| binding.text("/roleRef/name") == "cluster-admin")
            .flat_map(|binding| binding.list("/subjects"))
            .filter(|subject| subject["kind"] == "Group")
            .filter_map(|subject| subject["name"].as_str())
            // A hub that is a member too has bound such groups itself.
            .filter(|name| !name.starts_with("hub:") && *name != "system:authenticated")
            .chain(["system:masters"])
            .collect();
        groups.into_iter().map(str::to_owned).collect()
    }

    /// Warns about broad rights, and about an installation that will not serve or renew this member.
    pub(super) fn warn_about(&mut self, rights: &Rights) {
        let mut warnings = Vec::from_iter(root_warning(rights).map(str::to_owned));
        if !rights.admin_groups.is_empty() {
            self.say(&format!("cluster-admin there goes to the groups {}", rights.admin_groups.join(", ")));
        }
        match self.installation {
            None => warnings.push(format!(
                "no daemon has run in the namespace {}, so nothing will renew its credential yet",
                self.hub.namespace
            )),
            Some(installation) => {
                if self.options.agent.is_none() && !installation.has("token_requestor") {
                    let warning = "nothing will renew its credential, which lasts 30 days at most; \
                        enable token_requestor on the hub";
                    warnings.push(warning.to_owned());
                }
                let mut labels = self.existing().map(|member| member.cluster.labels().clone()).unwrap_or_default();
                labels.extend(self.options.labels.clone());
                if Labels::try_from(installation.selector.clone()).is_ok_and(|selector| !selector.matches(&labels)) {
                    warnings.push(format!(
                        "the daemon serves only members with the labels {}; add them with --label",
                        installation.selector
                    ));
                }
            }
        }
        self.outcome.warnings.extend(warnings);
    }
}
