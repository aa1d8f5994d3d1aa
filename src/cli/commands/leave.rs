//! `flagship leave`. Workloads, Applications and pull secrets on the member stay as they are.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use kube::ResourceExt;
use serde::Serialize;

use super::{Connection, Hub, Progress, join::secret_name, manifests::NAMESPACE};
use crate::{
    api::{
        API_VERSION,
        keys::{ACR_FINALIZER, IMPORTER, JOINED_AS, JOINED_THROUGH, MANAGED_BY, SHOOT},
    },
    k8s::object::{Key, Object, ObjectExt},
    util::error::describe,
};

const RBAC: &str = "rbac.authorization.k8s.io/v1";
/// Whatever runs goes first, and the rights before their account.
const KINDS: [(&str, &str); 8] = [
    ("apps/v1", "Deployment"),
    (RBAC, "ClusterRoleBinding"),
    (RBAC, "RoleBinding"),
    (RBAC, "ClusterRole"),
    (RBAC, "Role"),
    ("v1", "ConfigMap"),
    ("v1", "Secret"),
    ("v1", "ServiceAccount"),
];

pub struct Options {
    pub name: String,
    pub member_context: Option<String>,
    pub member_kubeconfig: Option<PathBuf>,
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Default, Serialize)]
pub struct Outcome {
    pub name: String,
    pub deleted: Vec<String>,
    pub warnings: Vec<String>,
}

/// An object to delete, with its API version and kind.
type Doomed = (&'static str, &'static str, Object);

pub async fn run(hub: &Hub, options: &Options, progress: Progress<'_>) -> anyhow::Result<Outcome> {
    let (name, mut outcome) = (&options.name, Outcome { name: options.name.clone(), ..Outcome::default() });
    let known = hub.list("MemberCluster", "").await?.into_iter().find(|member| member.name_any() == *name);
    let secret = hub.secrets().fetch(&Key::new(&hub.namespace, &secret_name(name))).await?;
    let secret = secret.filter(|secret| secret.label(MANAGED_BY) == Some("flagship"));
    let mut on_hub: Vec<Doomed> = known.iter().map(|it| (API_VERSION, "MemberCluster", it.clone())).collect();
    on_hub.extend(secret.map(|secret| ("v1", "Secret", (*secret).clone())));

    // Before anything is deleted, so that a member that cannot be cleaned up is not half gone.
    let on_member = match find_on_member(hub, options, known.as_ref()).await {
        Ok(found) => Some(found),
        Err(error) if options.force => {
            outcome.warnings.push(format!(
                "its account and rights stay on the member ({}); run this again once it is back",
                describe(&*error)
            ));
            None
        }
        Err(error) if on_hub.is_empty() => return Err(error.context(format!("there is no member {name}"))),
        Err(error) => return Err(error.context("nothing was changed; --force removes it from the hub alone")),
    };
    ensure!(!on_hub.is_empty() || on_member.as_ref().is_some_and(|it| !it.1.is_empty()), "there is no member {name}");
    if known.is_some_and(|member| member.label(IMPORTER).or(member.label(SHOOT)).is_some()) {
        outcome.warnings.push("a module made this member, and will make it again while its source exists".to_owned());
    }

    let keeps_pull_secrets =
        on_member.iter().flat_map(|it| &it.1).any(|(.., object)| object.name_any().ends_with("-acr-pull"));
    let places =
        [(&hub.connection, &on_hub)].into_iter().chain(on_member.as_ref().map(|(member, found)| (member, found)));
    for (cluster, (api_version, kind, object)) in
        places.flat_map(|(cluster, all)| all.iter().map(move |it| (cluster, it)))
    {
        let title = format!("{kind} {} on {}", object.key(), cluster.context);
        if !options.dry_run {
            progress(&format!("{name}: deleting the {title}"));
            cluster
                .api(api_version, kind)
                .delete(object)
                .await
                .with_context(|| format!("cannot delete the {title}"))?;
        }
        outcome.deleted.push(title);
    }
    if let Some((member, _)) = on_member.filter(|_| keeps_pull_secrets && !options.dry_run) {
        release_bindings(&member).await?;
        outcome.warnings.push("its ACR pull secrets stay, but are no longer renewed and end within hours".to_owned());
    }
    Ok(outcome)
}

async fn find_on_member(
    hub: &Hub,
    options: &Options,
    known: Option<&Object>,
) -> anyhow::Result<(Connection, Vec<Doomed>)> {
    let context = options.member_context.as_deref().or(known.and_then(|member| member.annotation(JOINED_THROUGH)));
    let context = context.context("name its context with --member-context")?;
    let member = Connection::open(&hub.member_kubeconfig(options.member_kubeconfig.as_ref())?, Some(context)).await?;
    let (uid, recorded) = (member.cluster_uid().await?, known.map_or("", |member| member.text("/status/cluster/uid")));
    ensure!(recorded.is_empty() || recorded == uid, "the context {context:?} is another cluster");

    let mut found = Vec::new();
    for (api_version, kind) in KINDS {
        let objects = member.api(api_version, kind).search("", &format!("{JOINED_AS}={}", options.name)).await?;
        found.extend(objects.into_iter().map(|object| (api_version, kind, object)));
    }
    if found.iter().any(|(_, kind, _)| *kind == "Deployment") {
        let identity = member.api("v1", "Secret").fetch(&Key::new(NAMESPACE, "flagship-agent-identity")).await?;
        found.extend(identity.map(|secret| ("v1", "Secret", (*secret).clone())));
    }
    Ok((member, found))
}

/// With nobody to remove it, the finalizer would keep a namespace from ever being deleted.
async fn release_bindings(member: &Connection) -> anyhow::Result<()> {
    for api_version in ["msi-acrpull.microsoft.com/v1beta1", "acrpull.microsoft.com/v1beta2"] {
        let bindings = member.api(api_version, "AcrPullBinding");
        let all = bindings
            .search("", "")
            .await
            .or_else(|error| if error.is_not_found() { Ok(Vec::new()) } else { Err(error) })?;
        for binding in all.iter().filter(|binding| binding.has_finalizer(ACR_FINALIZER)) {
            bindings.edit(&binding.key(), |binding| binding.set_finalizer(ACR_FINALIZER, false)).await?;
        }
    }
    Ok(())
}
