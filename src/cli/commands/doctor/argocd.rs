//! Whether the hub's Argo CD is set up for agents.
//!
//! Its settings are read where its own manifests put them. Flags can override those, so a mismatch is only a warning.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::Value;

use super::Finding;
use crate::{
    api::{
        AgentMode,
        installation::{ArgoCdSettings, Installation},
        keys::{ARGOCD_AGENT_NAME, ARGOCD_SKIP_RECONCILE},
    },
    cli::commands::{HubClient, member_clusters::ListedMember},
    k8s::object::{Key, Object, ObjectExt},
    util::config::Patterns,
};

const PARAMETERS: &str = "argocd-cmd-params-cm";
/// The first version of Argo CD whose controller honours `skip-reconcile` on a cluster Secret.
const SKIPS_CLUSTERS_SINCE: (u32, u32) = (3, 4);

/// One finding for each part of the set-up. None if the daemon does not sync, or is too old to say how.
pub async fn check(hub: &HubClient, installation: &Installation) -> Vec<Finding> {
    let (Some(namespace), Some(settings)) = (&installation.argocd_namespace, &installation.argocd) else {
        return Vec::new();
    };
    let found = HubArgoCd::read(hub, installation, namespace, settings).await;
    let argocd = match found {
        Ok(Some(argocd)) => argocd,
        Ok(None) => {
            let detail = format!("the namespace {namespace} has no ConfigMap {PARAMETERS}");
            return vec![Finding::warning("Argo CD", detail, "install Argo CD there; see docs/guides/argocd.md")];
        }
        Err(error) => return vec![Finding::unchecked("Argo CD", error)],
    };
    let checks = [
        ("Argo CD's namespaces", Ok(argocd.check_namespaces())),
        ("Argo CD's controller", argocd.check_controller().await),
        ("Argo CD's default project", argocd.check_default_project().await),
        ("Argo CD's way to members", argocd.check_resource_proxy().await),
        ("Argo CD's Redis", Ok(argocd.check_redis())),
    ];
    let finding = |(check, verdict): (&str, anyhow::Result<Verdict>)| match verdict {
        Ok(Verdict::Fine(detail)) => Finding::ok(check, detail),
        Ok(Verdict::Wrong { detail, remedy }) => Finding::warning(check, detail, remedy),
        Err(error) => Finding::unchecked(check, error),
    };
    checks.map(finding).into()
}

enum Verdict {
    Fine(&'static str),
    Wrong { detail: String, remedy: String },
}

fn wrong(detail: impl Into<String>, remedy: impl Into<String>) -> Verdict {
    Verdict::Wrong { detail: detail.into(), remedy: remedy.into() }
}

/// The hub's Argo CD, and what the daemon expects of it.
struct HubArgoCd<'a> {
    hub: &'a HubClient,
    namespace: &'a str,
    settings: &'a ArgoCdSettings,
    parameters: Arc<Object>,
    members: Vec<ListedMember>,
}

impl<'a> HubArgoCd<'a> {
    async fn read(
        hub: &'a HubClient,
        installation: &Installation,
        namespace: &'a str,
        settings: &'a ArgoCdSettings,
    ) -> anyhow::Result<Option<Self>> {
        let parameters = hub.cluster.api("v1", "ConfigMap").fetch(&Key::new(namespace, PARAMETERS)).await?;
        let members = hub.members(&installation.selector).await?;
        Ok(parameters.map(|parameters| Self { hub, namespace, settings, parameters, members }))
    }

    fn parameter(&self, key: &str) -> Option<&str> {
        self.parameters.data["data"][key].as_str().filter(|value| !value.is_empty())
    }

    async fn fetch(&self, api_version: &str, kind: &str, name: &str) -> anyhow::Result<Option<Arc<Object>>> {
        Ok(self.hub.cluster.api(api_version, kind).fetch(&Key::new(self.namespace, name)).await?)
    }

    /// The agents in `mode` that have synced, and whose names match none of `patterns`.
    fn unmatched_agents<'b>(&self, mode: AgentMode, patterns: impl Iterator<Item = &'b str>) -> Vec<String> {
        let patterns: Vec<Patterns> =
            patterns.filter_map(|text| vec![text.trim().to_owned()].try_into().ok()).collect();
        let syncs = |member: &&ListedMember| {
            member.cluster.spec.agent.as_ref().is_some_and(|agent| agent.mode == mode)
                && member.agent_status().is_some_and(|status| status.argocd)
        };
        let names = self.members.iter().filter(syncs).map(ListedMember::name);
        names.filter(|name| !patterns.iter().any(|pattern| pattern.matches(name))).collect()
    }

    fn check_namespaces(&self) -> Verdict {
        let allowed = || self.parameter("application.namespaces").unwrap_or_default().split(',');
        let mut hidden = self.unmatched_agents(AgentMode::Autonomous, allowed());
        if self.settings.maps_by_namespace {
            hidden.extend(self.unmatched_agents(AgentMode::Managed, allowed()));
        }
        if hidden.is_empty() {
            return Verdict::Fine("it shows every agent's Applications");
        }
        wrong(
            format!("it hides the Applications of {}", hidden.join(", ")),
            format!("add those names to application.namespaces in {PARAMETERS}, and restart argocd-server"),
        )
    }

    async fn check_controller(&self) -> anyhow::Result<Verdict> {
        let name = "argocd-application-controller";
        let workloads =
            [self.fetch("apps/v1", "StatefulSet", name).await?, self.fetch("apps/v1", "Deployment", name).await?];
        let Some(running) = workloads.into_iter().flatten().find(|workload| workload.data["spec"]["replicas"] != 0)
        else {
            return Ok(Verdict::Fine("none runs on the hub"));
        };
        let image = running.data["spec"]["template"]["spec"]["containers"][0]["image"].as_str().unwrap_or_default();
        if version_of(image).is_none_or(|version| version < SKIPS_CLUSTERS_SINCE) {
            let detail = format!("{image} runs on the hub, and before v3.4 also reconciles the agents' Applications");
            return Ok(wrong(detail, "remove it, or upgrade it"));
        }
        let secrets = self.hub.secrets().search(self.namespace, ARGOCD_AGENT_NAME).await?;
        Ok(match secrets.iter().find(|secret| secret.annotation(ARGOCD_SKIP_RECONCILE) != Some("true")) {
            None => Verdict::Fine("it leaves the agents' clusters alone"),
            Some(secret) => wrong(
                format!("it also reconciles the cluster of the Secret {}", secret.name_any()),
                format!("annotate that with {ARGOCD_SKIP_RECONCILE}=true"),
            ),
        })
    }

    async fn check_default_project(&self) -> anyhow::Result<Verdict> {
        let Some(project) = self.fetch("argoproj.io/v1alpha1", "AppProject", "default").await? else {
            return Ok(wrong("the hub has none, so members get none", "start argocd-server, which makes it"));
        };
        let sources = project.list("/spec/sourceNamespaces").iter().filter_map(Value::as_str);
        let left_out = self.unmatched_agents(AgentMode::Managed, sources);
        Ok(match left_out.first().filter(|_| self.settings.maps_by_namespace) {
            None => Verdict::Fine("its sourceNamespaces leave no agent out"),
            Some(first) => wrong(
                format!("it does not go to {}", left_out.join(", ")),
                format!(
                    "run `argocd proj add-source-namespace default {first}` for each, unless they use other projects"
                ),
            ),
        })
    }

    async fn check_resource_proxy(&self) -> anyhow::Result<Verdict> {
        let Some(url) = &self.settings.resource_proxy_url else {
            let detail = "the resource proxy is off, so Argo CD's UI and CLI cannot create or edit Applications";
            return Ok(wrong(detail, "apply the component argocd, or set principal.resource_proxy.listen"));
        };
        let address: http::Uri = url.parse()?;
        let [name, namespace, "svc", ..] = address.host().unwrap_or_default().split('.').collect::<Vec<_>>()[..] else {
            return Ok(Verdict::Fine("it is through an address outside this cluster, which is not checked"));
        };
        let port = address.port_u16().unwrap_or(443);
        let service = self.hub.cluster.api("v1", "Service").fetch(&Key::new(namespace, name)).await?;
        if service.is_some_and(|service| service.list("/spec/ports").iter().any(|offered| offered["port"] == port)) {
            return Ok(Verdict::Fine("the resource proxy has its Service"));
        }
        Ok(wrong(format!("no Service offers {url}"), "apply the component argocd, or set principal.resource_proxy.url"))
    }

    fn check_redis(&self) -> Verdict {
        if !self.settings.has_redis_proxy {
            return wrong("the Redis proxy is off, so the UI shows no resource trees", "add the component live-view");
        }
        if self.parameter("redis.server").is_none_or(|server| server.starts_with("argocd-redis")) {
            let proxy = format!("flagship-live-view.{}.svc:6379", self.hub.namespace);
            let remedy = format!("set redis.server in {PARAMETERS} to {proxy}, and restart argocd-server");
            return wrong("it is used without the Redis proxy, so the UI shows no resource trees", remedy);
        }
        match self.parameter("redis.compression").unwrap_or("gzip") {
            same if same == self.settings.redis_compression => Verdict::Fine("it is used through the Redis proxy"),
            other => wrong(
                format!("its compression is {other}, so the UI shows no cluster's state"),
                format!("set principal.redis.compression to {other}"),
            ),
        }
    }
}

/// The major and minor version in an image's tag.
fn version_of(image: &str) -> Option<(u32, u32)> {
    let tag = image.split('@').next()?.rsplit_once(':')?.1;
    let mut numbers = tag.trim_start_matches('v').split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[test]
fn an_images_version_is_in_its_tag() {
    let images = ["host:5000/argocd:v3.10.1", "argocd:2.14.0@sha256:1.2", "host:5000/argocd", "argocd:latest"];
    assert_eq!(images.map(version_of), [Some((3, 10)), Some((2, 14)), None, None]);
}
