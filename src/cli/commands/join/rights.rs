//! What the hub may do on a member that is joining, and what the user should know about that.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use kube::{ResourceExt, core::SelectorExt};

use super::{Join, Module, read_only};
use crate::{
    api::{AccessGrant, IdentityMapping, admins::MASTERS, keys::RIGHTS},
    cli::commands::{
        manifests::{ADMISSION_API, DerivedRights, NAMESPACE, Rights, USUAL_ACR_AUDIENCE, USUAL_ROLES},
        who_am_i,
    },
    k8s::object::{Key, Object, ObjectExt},
    util::{config::Labels, json::elements},
};

/// A warning about what still makes the hub root on the member, if anything does.
fn root_warning(rights: &Rights) -> Option<&'static str> {
    if rights.is_read_only {
        Some("the hub may still read all that those it acts as may, and a Secret can hold a token that may write")
    } else if rights.users.is_empty() {
        Some("the hub may impersonate anybody on it, which is root there; --impersonate-user narrows that")
    } else if rights.has_admins() {
        Some("the hub may still act as the admins, which is root there; --no-admin-binding ends that")
    } else if rights.modules.contains(&Module::TokenRequestor) || rights.modules.contains(&Module::Argocd) {
        Some("token-requestor, argocd and live-view are each root there, however narrow the impersonation")
    } else if !rights.derived.roles.is_empty() {
        Some("the hub may bind the roles for grants to itself in any namespace, and edit in kube-system is root there")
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
        let mut rights = earlier.unwrap_or_default();
        rights.modules.extend(&options.modules);
        if rights.modules.contains(&Module::LiveView) {
            rights.modules.insert(Module::Argocd);
        }
        rights.roles.extend(options.roles.iter().cloned());
        rights.modules.extend((!rights.roles.is_empty()).then_some(Module::Access));
        if !options.users.is_empty() {
            rights.users = self.users_on_member(&options.users);
            rights.groups = self.groups_on_member(&options.groups);
        }
        if let Some(names) = &options.admin_users {
            rights.admin_users = self.users_on_member(names);
        }
        rights.is_read_only = options.read_only.unwrap_or(rights.is_read_only);
        self.choose_admins(&mut rights, is_first_join).await?;
        rights.derived = self.derive(&rights).await?;
        Ok(rights)
    }

    /// The admin groups are those that were named, now or before, and else the hub's as they are today.
    async fn choose_admins(&mut self, rights: &mut Rights, is_first_join: bool) -> anyhow::Result<()> {
        let in_spec = self.existing().and_then(|member| member.cluster.spec.admin_groups.as_ref());
        // Without the field, such a daemon has the member follow the hub already.
        let was_unset = rights.has_named_admins
            && self.existing().is_some()
            && self.installation.is_some_and(|hub| hub.has("access"));
        let starts_afresh = is_first_join || was_unset || self.options.follows_hub_admins;
        if let Some(named) = self.options.admin_groups.as_ref().or(in_spec).filter(|_| !self.options.follows_hub_admins)
        {
            (rights.admin_groups, rights.has_named_admins) = (self.groups_on_member(named), true);
            return Ok(());
        }
        // An older release did not record whether they were named. The hub's always have this group among them.
        let has_masters =
            self.groups_on_member(&[MASTERS.to_owned()]).iter().all(|group| rights.admin_groups.contains(group));
        if !starts_afresh && (rights.has_named_admins || !has_masters) {
            // The daemon has to know too. The record has the member's names, which are the hub's without the prefix.
            let on_hub = |name: &String| name.strip_prefix("hub:").unwrap_or(name).to_owned();
            let named: Vec<String> = rights.admin_groups.iter().map(on_hub).collect();
            self.named_admins = (self.groups_on_member(&named) == rights.admin_groups).then_some(named);
            return Ok(());
        }
        let groups = match self.hub.admin_groups().await {
            Ok(groups) => groups,
            Err(_) if starts_afresh => vec![MASTERS.to_owned()],
            // Not being able to see the hub's admins is no reason to remove the member's.
            Err(_) => return Ok(()),
        };
        let on_member = self.groups_on_member(&groups);
        let added: Vec<&str> =
            on_member.iter().filter(|group| !rights.admin_groups.contains(group)).map(String::as_str).collect();
        if !is_first_join && !added.is_empty() {
            let warning =
                format!("the hub's admin groups now include {}; --admin-group names others", added.join(", "));
            self.outcome.warnings.push(warning);
        }
        (rights.admin_groups, rights.has_named_admins) = (on_member, false);
        if is_first_join && let Some(name) = self.own_name_unless_admin(&groups).await {
            self.outcome.warnings.push(format!(
                "you are in none of the hub's admin groups, so you get no rights on it; name one of yours with \
                 --admin-group, or yourself with --admin-user {name:?}"
            ));
        }
        Ok(())
    }

    async fn derive(&self, rights: &Rights) -> anyhow::Result<DerivedRights> {
        let mut derived = DerivedRights { extras: self.extras(), ..DerivedRights::default() };
        if rights.modules.contains(&Module::AcrPull) && self.has_admission_policies().await {
            let audience = self.installation.and_then(|installation| installation.acr_audience.as_deref());
            derived.acr_audience = Some(audience.unwrap_or(USUAL_ACR_AUDIENCE).to_owned());
        }
        let hub_has_access = self.installation.filter(|installation| installation.has("access"));
        let grants = match hub_has_access {
            Some(installation) => self.hub.decoded::<AccessGrant>(&installation.selector).await.unwrap_or_default(),
            None => Vec::new(),
        };
        let labels = self.labels();
        let selects =
            |grant: &&AccessGrant| grant.spec.selector.compile().is_ok_and(|selector| selector.matches(&labels));
        let grants: Vec<_> =
            grants.iter().filter(selects).filter(|grant| !grant.has_expired(jiff::Timestamp::now())).collect();

        if rights.is_read_only {
            ensure!(
                rights.modules.is_empty(),
                "--read-only excludes the rights of modules, which could undo it; `flagship leave` removes those"
            );
            let member = self.member.as_ref().context("a read-only member needs --member-context")?;
            read_only::check_support(member).await?;
            derived.resources = read_only::resources(member).await?;
        } else if !rights.roles.is_empty() {
            derived.roles = rights.roles.clone();
        } else if rights.modules.contains(&Module::Access) {
            derived.roles = USUAL_ROLES.map(str::to_owned).into();
        } else if hub_has_access.is_some() && rights.users.is_empty() {
            // Beside the right to impersonate anybody this adds nothing, and the teams get the member unaided.
            let named = grants.iter().map(|grant| grant.spec.cluster_role.as_str());
            derived.roles = USUAL_ROLES.into_iter().chain(named).map(str::to_owned).collect();
        }
        let bindable = grants.iter().filter(|grant| derived.roles.contains(&grant.spec.cluster_role));
        derived.grant_groups = bindable.flat_map(|grant| grant.bindings()).map(|binding| binding.group).collect();
        Ok(derived)
    }

    /// They came with Kubernetes 1.30.
    async fn has_admission_policies(&self) -> bool {
        let Some(member) = &self.member else { return true };
        !member
            .api(ADMISSION_API, "ValidatingAdmissionPolicy")
            .search("", "")
            .await
            .is_err_and(|error| error.is_not_found())
    }

    /// The labels that the MemberCluster is going to have.
    fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.existing().map(|member| member.cluster.labels().clone()).unwrap_or_default();
        labels.extend(self.options.labels.clone());
        labels
    }

    /// The rights that an earlier join recorded on the member's account, or else on the MemberCluster.
    async fn earlier_rights(&self) -> anyhow::Result<Option<Rights>> {
        let recorded = |object: &Object| serde_json::from_str::<Rights>(object.annotation(RIGHTS)?).ok();
        let on_hub = self.existing().and_then(|member| recorded(&member.object));
        let Some(member) = &self.member else { return Ok(on_hub) };
        let account = member.api("v1", "ServiceAccount").fetch(&Key::new(NAMESPACE, self.account().name())).await?;
        Ok(account.as_deref().and_then(recorded).or(on_hub))
    }

    fn mapping(&self) -> IdentityMapping {
        self.existing().and_then(|member| member.cluster.spec.identity.clone()).unwrap_or_default()
    }

    fn reserved_prefixes(&self) -> &[String] {
        self.installation.map_or(&[], |installation| &installation.reserved_prefixes)
    }

    /// The hub's groups as the member sees them.
    fn groups_on_member(&self, names: &[String]) -> Vec<String> {
        let mapping = self.mapping();
        names.iter().map(|name| mapping.group(name, self.reserved_prefixes()).into()).collect()
    }

    fn users_on_member(&self, names: &[String]) -> Vec<String> {
        let mapping = self.mapping();
        names.iter().map(|name| mapping.user(name, self.reserved_prefixes()).into()).collect()
    }

    /// The caller's name, if the hub says it and they are neither in `admin_groups` nor an `--admin-user`.
    async fn own_name_unless_admin(&self, admin_groups: &[String]) -> Option<String> {
        let user = who_am_i(&self.hub.cluster.client, "", None).await.ok()?;
        let name = user["username"].as_str()?.to_owned();
        let is_admin = elements(&user, "groups").any(|own| admin_groups.iter().any(|group| own == group))
            || self.options.admin_users.as_ref().is_some_and(|users| users.contains(&name));
        (!is_admin).then_some(name)
    }

    /// What `spec.identity.extras` is going to be.
    pub(super) fn extras(&self) -> Vec<String> {
        let mut extras = self.mapping().extras;
        for key in &self.options.extras {
            if !extras.contains(key) {
                extras.push(key.clone());
            }
        }
        extras
    }

    /// Warns about broad rights, and about an installation that will not serve or renew this member.
    pub(super) fn warn_about(&mut self, rights: &Rights) {
        let mut warnings = Vec::from_iter(root_warning(rights).map(str::to_owned));
        if rights.modules.contains(&Module::AcrPull) && rights.derived.acr_audience.is_none() {
            warnings
                .push("it has no admission policies, so acr-pull may write any Secret and get any token".to_owned());
        }
        if !rights.admin_groups.is_empty() {
            self.say(&format!("cluster-admin there goes to the groups {}", rights.admin_groups.join(", ")));
        }
        if !rights.admin_users.is_empty() {
            self.say(&format!("cluster-admin there goes to the users {}", rights.admin_users.join(", ")));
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
                let labels = self.labels();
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
