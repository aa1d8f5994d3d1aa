//! What the hub may do on a member that is joining, and what the user should know about that.

use kube::ResourceExt;
use serde_json::json;

use super::{Join, Module};
use crate::{
    api::{keys::RIGHTS, name_on_member},
    cli::commands::{
        ask,
        manifests::{NAMESPACE, Rights},
    },
    k8s::object::{Key, Object, ObjectExt},
    util::config::Labels,
};

impl Join<'_> {
    pub(super) async fn rights(&mut self, account: &str) -> anyhow::Result<Rights> {
        let noted = |object: &Object| serde_json::from_str::<Rights>(object.annotation(RIGHTS)?).ok();
        let mut earlier = self.existing().and_then(noted);
        if let Some(member) = &self.member {
            let held = member.api("v1", "ServiceAccount").fetch(&Key::new(NAMESPACE, account)).await?;
            earlier = held.as_deref().and_then(noted).or(earlier);
        }
        let (options, reserved) = (self.options, self.installation.map_or(&[][..], |it| &it.reserved_prefixes));
        let seen = |names: &[String], kind: &str| {
            let mapped =
                |name: &String| self.existing()?.data["spec"]["identity"][kind][name].as_str().map(str::to_owned);
            names
                .iter()
                .map(|name| mapped(name).unwrap_or_else(|| name_on_member(name, reserved).into_owned()))
                .collect()
        };
        let mut rights = earlier.clone().unwrap_or_default();
        rights.modules.extend(&options.modules);
        if rights.modules.contains(&Module::LiveView) {
            rights.modules.insert(Module::Argocd);
        }
        if !options.users.is_empty() {
            (rights.users, rights.groups) = (seen(&options.users, "users"), seen(&options.groups, "groups"));
        }
        match &options.admin_groups {
            Some(groups) => rights.admin_groups = seen(groups, "groups"),
            None if earlier.is_none() => {
                let groups = self.hub_admin_groups().await;
                rights.admin_groups = seen(&groups, "groups");
                if self.own_groups().await.is_some_and(|own| !own.iter().any(|group| groups.contains(group))) {
                    let warning = "you are in none of the hub's admin groups, so you get no rights on it; name one of yours with --admin-group";
                    self.outcome.warnings.push(warning.to_owned());
                }
            }
            None => {}
        }
        Ok(rights)
    }

    async fn own_groups(&self) -> Option<Vec<String>> {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
        let mut review = ask(&self.hub.connection.client, path, Some(review), None).await.ok()?;
        serde_json::from_value(review["status"]["userInfo"]["groups"].take()).ok()
    }

    /// Those that are bound to cluster-admin there.
    async fn hub_admin_groups(&self) -> Vec<String> {
        let bindings =
            self.hub.connection.api("rbac.authorization.k8s.io/v1", "ClusterRoleBinding").search("", "").await;
        let bindings = bindings.unwrap_or_default();
        let subjects = bindings
            .iter()
            .filter(|it| it.text("/roleRef/name") == "cluster-admin")
            .flat_map(|it| it.list("/subjects"));
        let groups = subjects.filter(|it| it["kind"] == "Group").filter_map(|it| it["name"].as_str());
        // A hub that is a member too has bound such groups itself.
        let own = groups
            .filter(|name| !name.starts_with("hub:") && *name != "system:authenticated")
            .chain(["system:masters"]);
        own.map(str::to_owned).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    pub(super) fn warn_about(&mut self, rights: &Rights) {
        let mut warnings = Vec::new();
        if rights.users.is_empty() {
            warnings.push(
                "the hub may impersonate anybody on it, which is root there; --impersonate-user narrows that"
                    .to_owned(),
            );
        } else if !rights.admin_groups.is_empty() {
            warnings.push(
                "the hub may still act in the admin groups, which is root there; --no-admin-binding ends that"
                    .to_owned(),
            );
        } else if rights.modules.contains(&Module::TokenRequestor) || rights.modules.contains(&Module::Argocd) {
            warnings.push(
                "token-requestor, argocd and live-view are each root there, however narrow the impersonation"
                    .to_owned(),
            );
        }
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
                    warnings.push("nothing will renew its credential, which lasts 30 days at most; enable token_requestor on the hub".to_owned());
                }
                let mut labels = self.existing().map(|it| it.labels().clone()).unwrap_or_default();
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
