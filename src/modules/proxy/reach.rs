//! Telling callers what they may use, which most of them may not find out from the hub's objects.

use futures::{StreamExt, TryStreamExt, stream};

use super::{call::Call, route::Scope};
use crate::{
    api::{
        QUALIFIED_VIEW,
        reach::{HeldGrant, Reach},
    },
    members::grants::Grant,
    net::{
        body::guarded,
        kube_http::{ApiError, Response, reply},
    },
};

/// How many members and views the hub is asked about for one request, and how many of those at once.
const MAX_REVIEWS: usize = 256;
const MAX_PARALLEL_REVIEWS: usize = 4;
/// The memory of the answer for each member and grant.
const NAME_BYTES: usize = 256;

/// Answers with the caller's [`Reach`].
pub async fn answer(call: &Call) -> Result<Response, ApiError> {
    let proxy = &call.proxy;
    let fleet = call.fleet()?;
    let grants = &call.grants;
    if proxy.grants.is_enabled() {
        proxy.check_grants_are_current()?;
    }
    call.charge(MAX_PARALLEL_REVIEWS, (fleet.len() + 1) * (grants.len() + 1) * NAME_BYTES).await?.keep();

    let may_use = async |scope: &Scope| proxy.access.may_read(&call.caller, scope).await;
    // A rule without names allows every name, the empty one too.
    let has_all_members = may_use(&Scope::Member(String::new())).await?;
    let has_all_views = may_use(&Scope::View(String::new())).await?;
    let mut views = proxy.views.names();
    views.extend((!views.iter().any(|name| name == QUALIFIED_VIEW)).then(|| QUALIFIED_VIEW.to_owned()));
    let views = views.into_iter().map(|name| (Scope::View(name), has_all_views));
    let members = fleet.values().filter(|member| member.is_routable).map(|member| {
        (Scope::Member(member.name.clone()), has_all_members || grants.iter().any(|grant| grant.selects(member)))
    });
    let candidates = [(Scope::AllMembers, has_all_members)].into_iter().chain(views).chain(members);
    let (allowed, mut unknown): (Vec<_>, Vec<_>) = candidates.partition(|&(_, is_allowed)| is_allowed);
    let is_incomplete = unknown.len() > MAX_REVIEWS;
    unknown.truncate(MAX_REVIEWS);
    let review = |(scope, _): (Scope, bool)| async { may_use(&scope).await.map(|is_allowed| (scope, is_allowed)) };
    let reviewed: Vec<_> = stream::iter(unknown).map(review).buffered(MAX_PARALLEL_REVIEWS).try_collect().await?;

    let held = |grant: &Grant| HeldGrant {
        name: grant.name.clone(),
        cluster_role: grant.object.spec.cluster_role.clone(),
        namespaces: grant.object.spec.namespaces.clone(),
        expires: grant.object.expires(),
        members: fleet.values().filter(|member| grant.selects(member)).map(|member| member.name.clone()).collect(),
    };
    let mut reach = Reach {
        user: call.caller.name().to_owned(),
        groups: call.caller.identity().map(|identity| identity.groups.clone()).unwrap_or_default(),
        grants: grants.iter().map(|grant| held(grant)).collect(),
        is_incomplete,
        ..Reach::default()
    };
    for (scope, _) in allowed.iter().chain(&reviewed).filter(|&(_, is_allowed)| *is_allowed) {
        let names = if matches!(scope, Scope::View(_)) { &mut reach.views } else { &mut reach.members };
        names.push(scope.resource_and_name().1.to_owned());
    }
    reach.members.sort();
    Ok(reply("application/json", guarded(serde_json::json!(reach).to_string(), call.account.clone())))
}
