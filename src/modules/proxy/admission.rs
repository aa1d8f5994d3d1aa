//! Letting a caller into a scope, by an AccessGrant or by the hub's RBAC, and noticing when a grant ends.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    Proxy,
    access::{Caller, Permission},
    call::Call,
    route::Scope,
};
use crate::{
    members::{Member, grants::Grant},
    net::kube_http::ApiError,
};

impl Proxy {
    /// The grants that `caller` holds right now.
    pub(super) fn grants_of(&self, caller: &Caller) -> Vec<Arc<Grant>> {
        let held = caller.identity().map(|identity| self.grants.current().held_by(&identity.user, &identity.groups));
        held.unwrap_or_default()
    }

    /// Returns the grants that admit `caller`. There are none if it is the hub's RBAC that does.
    pub(super) async fn admit(&self, caller: &Caller, permission: &Permission) -> Result<Vec<Arc<Grant>>, ApiError> {
        let mut grants = self.grants_of(caller);
        // In any scope, since their groups are added everywhere.
        if !grants.is_empty() || permission.scope == Scope::Mine {
            self.check_grants_are_current()?;
        }
        match &permission.scope {
            Scope::Mine if grants.is_empty() => return Err(self.no_grant(caller)),
            Scope::Mine => {}
            Scope::Member(name) if !grants.is_empty() => {
                let fleet = self.registry.fleet().unwrap_or_default();
                grants.retain(|grant| fleet.get(name).is_some_and(|member| grant.selects(member)));
            }
            _ => grants.clear(),
        }
        if grants.is_empty() {
            self.access.authorize(caller, permission).await?;
        }
        Ok(grants)
    }

    /// Grants are believed without news from the hub for as long as its other decisions are.
    pub(super) fn check_grants_are_current(&self) -> Result<(), ApiError> {
        let grants = self.grants.current();
        let auth = &self.config.auth;
        if let Some(problem) = &grants.waiting_for {
            Err(ApiError::unavailable(format!("grants are waiting for {problem}")))
        } else if grants.behind_since.is_some_and(|since| since.elapsed() > auth.cache_ttl + auth.grace_period) {
            Err(ApiError::unavailable("grants cannot be read from the hub right now; try again shortly"))
        } else {
            Ok(())
        }
    }

    fn no_grant(&self, caller: &Caller) -> ApiError {
        ApiError::forbidden(if self.grants.is_enabled() {
            format!("no live AccessGrant names the user {:?} or one of their groups; ask for one", caller.name())
        } else {
            "/mine serves what AccessGrants give, and the module `access` is off".to_owned()
        })
    }
}

/// The groups that `grants` add on `member`.
pub fn groups_on<'a>(grants: &'a [Arc<Grant>], member: &'a Member) -> impl Iterator<Item = &'a str> {
    // One group that flagship may not impersonate would have the member refuse the caller everything.
    let usable = grants.iter().filter(|grant| grant.selects(member) && !grant.is_unusable_on(member));
    usable.flat_map(|grant| &grant.bindings).map(|binding| binding.group.as_str())
}

/// Completes when the caller loses a grant that `call` may depend on: one for `namespace` on a member that
/// `is_used`, or the last one for such a member. It asks nobody, so it is on time whoever cannot be reached.
pub async fn grant_ended(call: &Call, namespace: Option<&str>, is_used: impl Fn(&Member) -> bool) {
    let mut grant_changes = call.proxy.grants.subscribe();
    let mut fleets = call.proxy.registry.subscribe();
    let reach = |grants: &[Arc<Grant>]| {
        let fleet = call.proxy.registry.fleet().unwrap_or_default();
        let mut reach = BTreeSet::new();
        for grant in grants {
            let applies =
                |bound: &Option<String>| bound.as_deref().zip(namespace).is_none_or(|(bound, used)| bound == used);
            let groups = grant
                .bindings
                .iter()
                .filter(|binding| applies(&binding.namespace))
                .map(|binding| binding.group.as_str());
            let groups: Vec<&str> = groups.chain([""]).collect();
            for member in fleet.values().filter(|member| grant.selects(member) && is_used(member)) {
                reach.extend(groups.iter().map(|group| short_hash(&member.name, group)));
            }
        }
        reach
    };
    let mut held = reach(&call.grants);
    loop {
        let now = reach(&call.proxy.grants_of(&call.caller));
        if !now.is_superset(&held) {
            return;
        }
        held = now;
        tokio::select! {
            _ = grant_changes.changed() => {}
            _ = fleets.changed() => {}
        }
    }
}

/// Stands for a member and a group, since a stream on a large fleet would keep thousands of their names.
fn short_hash(member: &str, group: &str) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    BuildHasherDefault::<DefaultHasher>::default().hash_one((member, group))
}
