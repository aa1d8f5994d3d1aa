//! Whether a member's admins are the hub's.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde::Deserialize;

use super::{Finding, members::join_command, proxy::ReachedProxy};
use crate::{
    api::{
        admins,
        admins::{MASTERS, groups_of},
        installation::Installation,
    },
    cli::commands::{member_clusters::ListedMember, request_json},
    k8s::object::Object,
};

const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";

/// The hub's admin groups, and the caller's own.
pub struct HubAdmins {
    pub groups: Vec<String>,
    pub caller_groups: Vec<String>,
}

/// A finding if the groups that are cluster-admin on `member` differ from those that should be. It reads them as the
/// caller, since flagship's account may not.
pub async fn check(
    member: &ListedMember,
    hub: &HubAdmins,
    installation: &Installation,
    proxy: &ReachedProxy,
) -> Option<Finding> {
    let spec = &member.cluster.spec;
    let on_hub = spec.admin_groups.as_ref().unwrap_or(&hub.groups);
    let mapping = spec.identity.clone().unwrap_or_default();
    let wanted: BTreeSet<String> =
        on_hub.iter().map(|group| mapping.group(group, &installation.reserved_prefixes).into()).collect();
    let check = format!("admins of {}", member.name());
    let remedy =
        format!("run {}; with --admin-group or spec.adminGroups, it has groups of its own", join_command(member));

    let path = proxy.route.path(&format!("clusters/{}", member.name())) + BINDINGS;
    let bindings = match request_json(&proxy.client, &path, None, None).await {
        Ok(list) => Vec::<Object>::deserialize(&list["items"]).ok()?,
        Err(error) => {
            let own = on_hub.iter().find(|group| hub.caller_groups.contains(group)).filter(|_| error.is_forbidden())?;
            return Some(Finding::warning(
                check,
                format!("your group {own} should be cluster-admin there, and is not"),
                remedy,
            ));
        }
    };
    let bound: BTreeSet<&str> = bindings.iter().flat_map(groups_of).collect();
    let missing: Vec<&str> = wanted.iter().map(String::as_str).filter(|group| !bound.contains(group)).collect();
    let ours = bindings.iter().filter(|binding| admins::BINDINGS.contains(&&*binding.name_any())).flat_map(groups_of);
    let stale: Vec<&str> = ours.filter(|group| !wanted.contains(*group)).collect();
    let lacks = (!missing.is_empty()).then(|| format!("not cluster-admin there: {}", missing.join(", ")));
    if stale.is_empty() {
        return lacks.map(|detail| Finding::warning(check, detail, remedy));
    }
    let detail = format!("still cluster-admin there, although they should not be: {}", stale.join(", "));
    let detail = [detail].into_iter().chain(lacks).collect::<Vec<_>>().join("; ");
    // Groups without this one were named on purpose, to a `join` that did not record it.
    let may_be_meant =
        spec.admin_groups.is_none() && missing.contains(&&*mapping.group(MASTERS, &installation.reserved_prefixes));
    Some(if may_be_meant { Finding::warning(check, detail, remedy) } else { Finding::failed(check, detail, remedy) })
}
