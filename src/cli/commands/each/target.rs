//! Which members a command runs on, and the kubeconfig for each.

use std::path::Path;

use anyhow::{Context, ensure};
use http::StatusCode;
use kube::ResourceExt;

use crate::{
    api::{is_dns_label, is_dns_name, selects_member},
    cli::commands::{
        HubClient,
        contexts::{self, ALL_MEMBERS, ProxyRoute},
        member_clusters::ReadyReason,
        proxy_client::{ProxyClient, ReadError},
    },
    k8s::{
        kubeconfig::{document::yaml, model::Kubeconfig},
        object::ObjectExt,
    },
    util::selector::label_selector,
};

/// How the user has chosen the members.
#[derive(Default)]
pub struct Target<'a> {
    pub kubeconfig: Option<&'a Path>,
    /// The context of the hub or of a view.
    pub context: Option<&'a str>,
    /// Where flagship runs on the hub.
    pub hub_namespace: &'a str,
    pub server: Option<&'a str>,
    pub view: Option<&'a str>,
    pub selector: &'a str,
}

/// The chosen members, and the way to them.
pub struct Members {
    /// In name order.
    pub names: Vec<String>,
    proxy: ProxyClient,
    kubeconfig: Kubeconfig,
    namespace: Option<String>,
}

impl Target<'_> {
    pub async fn resolve(&self) -> anyhow::Result<Members> {
        let hub = HubClient::open(self.kubeconfig, self.context, self.hub_namespace).await?;
        let (route, current_view, served) = match ProxyRoute::of_view(&hub.cluster.endpoint) {
            Some((route, scope)) => (route, scope, None),
            None => {
                let (route, installation) = ProxyRoute::require(&hub, self.server).await?;
                (route, ALL_MEMBERS.to_owned(), Some(installation.selector))
            }
        };
        let view = self.view.map(|view| view.trim_start_matches("views/"));
        ensure!(view.is_none_or(is_dns_name), "--view takes the name of a ClusterView");
        let scope = view.map_or(current_view, |view| format!("views/{view}"));
        let proxy = ProxyClient::new(route, hub.cluster.user.clone(), "flagship").await?;
        let names = match (proxy.members(&scope, self.selector).await, served) {
            // Grants on single members are enough to run a command on each.
            (Err(refusal), Some(served)) if refusal.has_code(StatusCode::FORBIDDEN) => {
                listed_on_hub(&hub, view, &served, self.selector).await.map_err(|_| refusal)
            }
            (names, _) => names,
        };
        let names = names.with_context(|| format!("cannot list the members of /{scope}"))?;
        ensure!(names.iter().all(|name| is_dns_label(name)), "/{scope} has answered with something else than members");
        ensure!(
            !names.is_empty(),
            "no member is selected; `kubectl get memberclusters --show-labels` on the hub lists them"
        );
        // A view's context may name one member's namespace.
        let namespace = hub.cluster.namespace.and_then(|namespace| namespace.split('@').next().map(str::to_owned));
        Ok(Members { names, proxy, kubeconfig: hub.kubeconfig, namespace })
    }
}

/// The members that the hub's objects say a view has.
async fn listed_on_hub(
    hub: &HubClient,
    view: Option<&str>,
    served: &str,
    selector: &str,
) -> anyhow::Result<Vec<String>> {
    let selector = label_selector(selector).context("the selector is malformed")?;
    let mut members = hub.members(served).await?;
    members.retain(|member| selects_member(&selector, &member.name(), member.cluster.labels()));
    members.retain(|member| {
        member.cluster.is_routable()
            && !member.cluster.spec.suspended
            && member.readiness().kind != ReadyReason::Duplicate
    });
    if let Some(name) = view {
        let views = hub.list("ClusterView", "").await?;
        let view = views.iter().find(|view| view.name_any() == name).context("there is no such view")?;
        members.retain(|member| view.list("/status/members").contains(&member.name().into()));
    }
    Ok(members.iter().map(|member| member.name()).collect())
}

impl Members {
    /// Checks that a member answers the caller.
    pub(super) async fn reach(&self, name: &str) -> Result<(), ReadError> {
        self.proxy.get(&format!("clusters/{name}"), "/version", "application/json").await.map(drop)
    }

    /// A kubeconfig of one member. Its namespace is that of the user's own context for it, or else the current one.
    pub(super) fn kubeconfig(&self, name: &str) -> String {
        let cluster = self.proxy.route.cluster_for(&format!("clusters/{name}"));
        let has_own = self.kubeconfig.cluster(name).is_ok_and(|own| own.server == cluster.server);
        let namespace = self.kubeconfig.namespace(name).filter(|_| has_own).or(self.namespace.clone());
        let mut user = self.proxy.user.with_saved_tokens();
        // A command that used it up would save its successor in a file that is about to go.
        if let Some(provider) = &mut user.auth_provider {
            provider.config.remove("refresh-token");
        }
        yaml(&contexts::kubeconfig([(name.to_owned(), cluster)], "flagship", &user, namespace.as_deref()))
    }
}
