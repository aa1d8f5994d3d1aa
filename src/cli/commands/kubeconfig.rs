//! `flagship kubeconfig`.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use kube::ResourceExt;
use serde_json::Value;

use super::{
    HubClient, Reporter, build_client,
    contexts::{ALL_MEMBERS, ProxyRoute, both, kubeconfig},
};
use crate::{
    api::{
        QUALIFIED_VIEW,
        installation::Installation,
        reach::{MINE, Reach},
    },
    util::error::describe,
};

/// What the user asks of `kubeconfig`.
pub struct KubeconfigOptions {
    /// The members and views to include, or empty for all. A view is written `views/NAME`, or `mine`.
    pub names: Vec<String>,
    /// Includes the members with these labels.
    pub selector: Option<String>,
    pub server: Option<String>,
    pub prefix: String,
}

/// A kubeconfig that reaches members and views through the proxy.
pub async fn run(hub: &HubClient, options: &KubeconfigOptions, warn: Reporter<'_>) -> anyhow::Result<Value> {
    // Somebody whom only the proxy knows starts from a context for one of its views.
    let (route, installation) = match ProxyRoute::of_view(&hub.cluster.endpoint) {
        Some((route, _)) => (route, None),
        None => ProxyRoute::require(hub, options.server.as_deref()).await.map(|(route, found)| (route, Some(found)))?,
    };
    let is_everything = options.names.is_empty() && options.selector.is_none();
    let listed = match &installation {
        Some(installation) if is_everything => listed_scopes(hub, &installation.selector).await.map(Some),
        _ => Ok(None),
    };
    let needs_proxy = is_everything && !matches!(listed, Ok(Some(_)));
    let reach = if needs_proxy || installation.as_ref().is_some_and(|daemon| daemon.has("access")) {
        Some(ask_proxy(hub, &route).await)
    } else {
        None
    };

    let scopes = match (&listed, &reach) {
        _ if !is_everything => named_scopes(hub, installation.as_ref(), options).await?,
        (Ok(Some(listed)), Some(Ok(reach))) if !reach.grants.is_empty() => [&listed[..], &[MINE.to_owned()]].concat(),
        (Ok(Some(listed)), _) => listed.clone(),
        (_, Some(Ok(reach))) => usable_scopes(reach, warn)?,
        (listed, reach) => {
            for error in
                [listed.as_ref().err(), reach.as_ref().and_then(|reach| reach.as_ref().err())].into_iter().flatten()
            {
                warn(&format!("{}; name the members and views that you need", describe(&**error)));
            }
            let mine = installation.as_ref().is_none_or(|daemon| daemon.has("access")).then_some(MINE.to_owned());
            mine.into_iter().chain([ALL_MEMBERS.to_owned(), format!("views/{QUALIFIED_VIEW}")]).collect()
        }
    };

    let grants = reach.and_then(Result::ok).unwrap_or_default().grants;
    let route = if grants.is_empty() { route } else { route.by_grant() };
    let mut taken = HashSet::new();
    let named = scopes
        .iter()
        .flat_map(|scope| context_names(scope, &scopes, is_everything).into_iter().map(move |name| (name, scope)));
    let contexts = named.filter(|(name, _)| taken.insert(*name));
    let contexts = contexts.map(|(name, scope)| (format!("{}{name}", options.prefix), route.cluster_for(scope)));
    let user_name = format!("{}flagship-{}", options.prefix, hub.cluster.context);
    // `default` would be forbidden to them.
    let granted = grants.iter().find_map(|grant| grant.namespaces.as_ref()?.first()).filter(|_| scopes[0] == MINE);
    let chosen = hub.cluster.namespace.as_ref().filter(|name| *name != "default");
    let namespace = chosen.or(granted).or(hub.cluster.namespace.as_ref());
    Ok(kubeconfig(contexts, &user_name, &hub.cluster.user.with_saved_tokens(), namespace.map(String::as_str)))
}

/// What the context for `scope` is called, among those for all of `scopes`.
fn context_names<'a>(scope: &'a str, scopes: &[String], is_everything: bool) -> Vec<&'a str> {
    match scope.split_once('/') {
        Some(("clusters", "*")) => vec!["all"],
        Some(("clusters", "all")) => vec![scope],
        Some(("clusters", MINE)) if scopes.iter().any(|other| other == MINE) => vec![scope],
        Some(("clusters", member)) => vec![member],
        // It is there twice if a ClusterView has replaced the built-in one.
        Some(("views", QUALIFIED_VIEW)) if is_everything => {
            [QUALIFIED_VIEW, scope].into_iter().take(scopes.iter().filter(|other| *other == scope).count()).collect()
        }
        _ => vec![scope],
    }
}

async fn ask_proxy(hub: &HubClient, route: &ProxyRoute) -> anyhow::Result<Reach> {
    let client = build_client(&route.cluster, &hub.cluster.user).await?;
    route.reach(&client, None).await.context("cannot ask the proxy what you may use")
}

/// The scopes that the proxy says the caller may use.
fn usable_scopes(reach: &Reach, warn: Reporter<'_>) -> anyhow::Result<Vec<String>> {
    if reach.is_incomplete {
        warn("there are too many members and views to check them all; name those that are missing");
    }
    let mine = (!reach.grants.is_empty()).then(|| MINE.to_owned());
    let members = reach.members.iter().map(|name| format!("clusters/{name}"));
    let scopes: Vec<_> =
        mine.into_iter().chain(members).chain(reach.views.iter().map(|name| format!("views/{name}"))).collect();
    ensure!(!scopes.is_empty(), "{} may use no member and no view; ask for an AccessGrant", reach.user);
    Ok(scopes)
}

/// The scopes of the names and the selector in `options`, of which there is at least one.
async fn named_scopes(
    hub: &HubClient,
    installation: Option<&Installation>,
    options: &KubeconfigOptions,
) -> anyhow::Result<Vec<String>> {
    let ours = installation.map_or("", |installation| &installation.selector);
    let mut scopes = Vec::new();
    for name in &options.names {
        let is_member =
            async || hub.members(ours).await.is_ok_and(|all| all.iter().any(|member| member.name() == MINE));
        if name == MINE && (installation.is_none() || !is_member().await) {
            scopes.push(name.clone());
            continue;
        }
        if installation.is_some() {
            check_exists(hub, ours, name).await?;
        }
        scopes.push(if name.starts_with("views/") { name.clone() } else { format!("clusters/{name}") });
    }
    if let Some(selector) = &options.selector {
        let members = routable_scopes(hub, &both(ours, selector)).await?;
        ensure!(!members.is_empty(), "no member has the labels {selector}");
        scopes.extend(members);
    }
    Ok(scopes)
}

/// Fails for a name that is neither a member's nor a view's. Somebody who may not list those is taken at their word.
async fn check_exists(hub: &HubClient, selector: &str, name: &str) -> anyhow::Result<()> {
    let (kind, bare) = name.strip_prefix("views/").map_or(("MemberCluster", name), |view| ("ClusterView", view));
    let lacks =
        async |kind| hub.list(kind, selector).await.map(|all| all.iter().all(|one| one.name_any() != bare)).ok();
    if name == "*" || name.strip_prefix("views/") == Some(QUALIFIED_VIEW) || lacks(kind).await != Some(true) {
        return Ok(());
    }
    if kind == "MemberCluster" && (bare == QUALIFIED_VIEW || lacks("ClusterView").await == Some(false)) {
        bail!("{name:?} is a view; write views/{name}");
    }
    bail!("there is no {kind} {bare:?}; `kubectl get memberclusters,clusterviews` lists them")
}

async fn routable_scopes(hub: &HubClient, selector: &str) -> anyhow::Result<Vec<String>> {
    let members = hub.members(selector).await?.into_iter().filter(|member| member.cluster.is_routable());
    Ok(members.map(|member| format!("clusters/{}", member.name())).collect())
}

/// The scopes of all members and views, for somebody who may list them.
async fn listed_scopes(hub: &HubClient, selector: &str) -> anyhow::Result<Vec<String>> {
    let members = routable_scopes(hub, selector).await?;
    let views = hub.list("ClusterView", selector).await?;
    let views = views.iter().map(ResourceExt::name_any).chain([QUALIFIED_VIEW.to_owned()]);
    Ok([ALL_MEMBERS.to_owned()].into_iter().chain(members).chain(views.map(|name| format!("views/{name}"))).collect())
}
