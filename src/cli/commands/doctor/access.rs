//! Whether views and grants work, and what one person can reach.

use jiff::Timestamp;
use kube::ResourceExt;

use super::{DoctorOptions, Finding, proxy::ReachedProxy};
use crate::{
    api::{AccessGrant, ClusterView, SubjectKind, installation::Installation, reach::Reach},
    cli::commands::HubClient,
    runtime::admin::ObjectRow,
    util::text::first_few,
};

/// One finding for each view and each grant, and some for the user of `--as`.
pub async fn check(
    hub: &HubClient,
    installation: &Installation,
    options: &DoctorOptions,
    proxy: Option<&ReachedProxy>,
) -> Vec<Finding> {
    let views = hub.decoded::<ClusterView>(&installation.selector).await.unwrap_or_default();
    let grants = hub.decoded::<AccessGrant>(&installation.selector).await.unwrap_or_default();
    let mut findings: Vec<_> =
        views.iter().map(|view| check_object("view", "clusterview", ObjectRow::of_view(view))).collect();
    if installation.has("access") {
        findings.extend(grants.iter().map(|grant| check_object("grant", "accessgrant", ObjectRow::of_grant(grant))));
    } else if !grants.is_empty() {
        findings.push(Finding::failed(
            "grants",
            "they give nothing, as the module access is off",
            "add the component access",
        ));
    }
    let Some(person) = &options.as_user else { return findings };
    let check = format!("access of {}", person.user);
    match proxy.map(|proxy| &proxy.reach) {
        Some(Ok(reach)) => findings.extend(check_person(&check, reach, &grants)),
        Some(Err(error)) => findings.push(Finding::warning(
            check,
            format!("not checked: {error}"),
            "run this as somebody who may impersonate them on the hub",
        )),
        None => findings.push(Finding::warning(
            check,
            "not checked: there is no way to the proxy",
            "set proxy.public_url, or give --server",
        )),
    }
    findings
}

fn check_object(noun: &str, resource: &str, row: ObjectRow) -> Finding {
    let check = format!("{noun} {}", row.name);
    let detail = format!("{}: {}", row.reason, row.message);
    let remedy = format!("see `kubectl get {resource} {} -o yaml`", row.name);
    match row.ready {
        Some(true) if row.message.is_empty() => {
            Finding::ok(check, format!("{}; members: {}", row.summary, row.members))
        }
        Some(false) => Finding::failed(check, detail, remedy),
        None if row.message.is_empty() => {
            Finding::warning(check, "no daemon has looked at it", "check that the daemon runs")
        }
        _ => Finding::warning(check, detail, remedy),
    }
}

/// What the person of `reach` has, and which of the `grants` that name them do not give what they say.
fn check_person(check: &str, reach: &Reach, grants: &[AccessGrant]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let names_them = |grant: &&AccessGrant| {
        grant.spec.subjects.iter().any(|subject| match subject.kind {
            SubjectKind::Group => reach.groups.contains(&subject.name),
            SubjectKind::User | SubjectKind::ServiceAccount => subject.hub_name() == reach.user,
        })
    };
    for grant in grants.iter().filter(names_them) {
        let name = grant.name_any();
        let held = reach.grants.iter().find(|held| held.name == name);
        findings.push(match (held, grant.expires().filter(|_| grant.has_expired(Timestamp::now()))) {
            (_, Some(at)) => {
                Finding::warning(check, format!("the grant {name} expired at {at}"), "change its spec.expires")
            }
            (Some(held), _) if !held.members.is_empty() => {
                let place = held.namespaces.as_ref().map_or("the whole cluster".to_owned(), |names| names.join(", "));
                let members = first_few(&held.members, ", ");
                Finding::ok(
                    check,
                    format!("the grant {name} gives {} in {place} on {members}, at /mine", held.cluster_role),
                )
            }
            _ => Finding::warning(check, format!("the grant {name} gives no member"), "mend that grant"),
        });
    }
    let members = reach.members.iter().map(|name| format!("/clusters/{name}"));
    let urls: Vec<String> = reach.views.iter().map(|name| format!("/views/{name}")).chain(members).collect();
    findings.push(if urls.is_empty() {
        Finding::warning(
            check,
            format!(
                "neither a grant nor the hub's RBAC admits them anywhere, in the groups {}",
                reach.groups.join(", ")
            ),
            "give their groups with --as-group; or write an AccessGrant for them",
        )
    } else {
        Finding::ok(check, format!("they may use {}", urls.join(", ")))
    });
    findings
}
