//! `flagship leave`. Workloads, Applications and pull secrets on the member stay as they are.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use kube::ResourceExt;
use serde::Serialize;

use super::{
    ContextClient, HubClient, Reporter,
    join::secret_name,
    manifests::{ADMISSION_API, NAMESPACE},
    member_clusters::ListedMember,
};
use crate::{
    api::{
        API_VERSION,
        keys::{ACR_FINALIZER, IMPORTER, JOINED_AS, JOINED_THROUGH, MANAGED_BY, SHOOT},
    },
    k8s::object::{Key, Object, ObjectExt},
    util::error::describe,
};

const RBAC: &str = "rbac.authorization.k8s.io/v1";
/// The kinds that `join` makes on a member, in the order of deletion: whatever runs goes first, and the rights before
/// their account.
const KINDS: [(&str, &str); 10] = [
    ("apps/v1", "Deployment"),
    (RBAC, "ClusterRoleBinding"),
    (RBAC, "RoleBinding"),
    (RBAC, "ClusterRole"),
    (RBAC, "Role"),
    (ADMISSION_API, "ValidatingAdmissionPolicyBinding"),
    (ADMISSION_API, "ValidatingAdmissionPolicy"),
    ("v1", "ConfigMap"),
    ("v1", "Secret"),
    ("v1", "ServiceAccount"),
];

/// What the user asks of `leave`.
pub struct LeaveOptions {
    pub name: String,
    pub member_context: Option<String>,
    pub member_kubeconfig: Option<PathBuf>,
    pub force: bool,
    pub dry_run: bool,
}

/// What `leave` did, or in a dry run would do.
#[derive(Default, Serialize)]
pub struct LeaveOutcome {
    pub name: String,
    pub deleted: Vec<String>,
    pub warnings: Vec<String>,
}

/// An object to delete. Items of a list do not say what type they are.
struct Deletion {
    api_version: &'static str,
    kind: &'static str,
    object: Object,
}

impl Deletion {
    fn of_secret(secret: &Object) -> Self {
        Self { api_version: "v1", kind: "Secret", object: secret.clone() }
    }
}

/// What `join` made on a member, and the client that can delete it.
struct MemberCleanup {
    cluster: ContextClient,
    deletions: Vec<Deletion>,
}

/// Removes a member from the hub, and flagship's account from the member.
pub async fn run(hub: &HubClient, options: &LeaveOptions, report: Reporter<'_>) -> anyhow::Result<LeaveOutcome> {
    let name = &options.name;
    let mut outcome = LeaveOutcome { name: name.clone(), ..LeaveOutcome::default() };
    let known = hub.members("").await?.into_iter().find(|member| member.name() == *name);
    let on_hub = find_on_hub(hub, name, known.as_ref()).await?;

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
    let has_any_on_member = on_member.as_ref().is_some_and(|cleanup| !cleanup.deletions.is_empty());
    ensure!(!on_hub.is_empty() || has_any_on_member, "there is no member {name}");
    if on_member.is_some() && !has_any_on_member {
        let warning =
            "nothing that join made is on the member; if a chart installed its agent, run helm uninstall there";
        outcome.warnings.push(warning.to_owned());
    }
    if known.is_some_and(|member| member.object.label(IMPORTER).or(member.object.label(SHOOT)).is_some()) {
        outcome.warnings.push("a module made this member, and will make it again while its source exists".to_owned());
    }

    outcome.deleted = delete_all(&hub.cluster, &on_hub, options, report).await?;
    if let Some(MemberCleanup { cluster, deletions }) = on_member {
        outcome.deleted.extend(delete_all(&cluster, &deletions, options, report).await?);
        let had_pull_secrets = deletions.iter().any(|deletion| deletion.object.name_any().ends_with("-acr-pull"));
        if had_pull_secrets && !options.dry_run {
            release_bindings(&cluster).await?;
            let warning = "its ACR pull secrets stay, but are no longer renewed and end within hours";
            outcome.warnings.push(warning.to_owned());
        }
    }
    Ok(outcome)
}

/// The MemberCluster, and its Secret if `join` made that.
async fn find_on_hub(hub: &HubClient, name: &str, known: Option<&ListedMember>) -> anyhow::Result<Vec<Deletion>> {
    let mut deletions = Vec::new();
    if let Some(member) = known {
        deletions.push(Deletion { api_version: API_VERSION, kind: "MemberCluster", object: member.object.clone() });
    }
    if let Some(secret) = hub.secrets().fetch(&Key::new(&hub.namespace, &secret_name(name))).await?
        && secret.label(MANAGED_BY) == Some("flagship")
    {
        deletions.push(Deletion::of_secret(&secret));
    }
    Ok(deletions)
}

async fn find_on_member(
    hub: &HubClient,
    options: &LeaveOptions,
    known: Option<&ListedMember>,
) -> anyhow::Result<MemberCleanup> {
    let joined_through = known.and_then(|member| member.object.annotation(JOINED_THROUGH));
    let context = options.member_context.as_deref().or(joined_through);
    let context = context.context("name its context with --member-context")?;
    let kubeconfig = hub.member_kubeconfig(options.member_kubeconfig.as_deref())?;
    let cluster = ContextClient::open(&kubeconfig, Some(context)).await?;
    let uid = cluster.cluster_uid().await?;
    let recorded = known.and_then(ListedMember::cluster_uid);
    ensure!(recorded.is_none_or(|recorded| recorded == uid), "the context {context:?} is another cluster");

    let mut deletions = Vec::new();
    for (api_version, kind) in KINDS {
        let objects = match cluster.api(api_version, kind).search("", &format!("{JOINED_AS}={}", options.name)).await {
            Err(no_such_kind) if no_such_kind.is_not_found() => continue,
            objects => objects?,
        };
        deletions.extend(objects.into_iter().map(|object| Deletion { api_version, kind, object }));
    }
    // An agent makes this Secret itself, so it lacks the label.
    if deletions.iter().any(|deletion| deletion.kind == "Deployment") {
        let identity = cluster.api("v1", "Secret").fetch(&Key::new(NAMESPACE, "flagship-agent-identity")).await?;
        deletions.extend(identity.as_deref().map(Deletion::of_secret));
    }
    Ok(MemberCleanup { cluster, deletions })
}

/// Deletes objects in order, unless this is a dry run. Returns a title for each.
async fn delete_all(
    cluster: &ContextClient,
    deletions: &[Deletion],
    options: &LeaveOptions,
    report: Reporter<'_>,
) -> anyhow::Result<Vec<String>> {
    let mut titles = Vec::new();
    for Deletion { api_version, kind, object } in deletions {
        let title = format!("{kind} {} on {}", object.key(), cluster.context);
        if !options.dry_run {
            report(&format!("{}: deleting the {title}", options.name));
            let deleted = cluster.api(api_version, kind).delete(object).await;
            deleted.with_context(|| format!("cannot delete the {title}"))?;
        }
        titles.push(title);
    }
    Ok(titles)
}

/// Takes the finalizer off every AcrPullBinding. With nobody left to remove it, it would keep a namespace from ever
/// being deleted.
async fn release_bindings(member: &ContextClient) -> anyhow::Result<()> {
    for api_version in ["msi-acrpull.microsoft.com/v1beta1", "acrpull.microsoft.com/v1beta2"] {
        let api = member.api(api_version, "AcrPullBinding");
        let bindings = match api.search("", "").await {
            Err(error) if error.is_not_found() => continue,
            listed => listed?,
        };
        for binding in bindings.iter().filter(|binding| binding.has_finalizer(ACR_FINALIZER)) {
            api.edit(&binding.key(), |binding| binding.set_finalizer(ACR_FINALIZER, false)).await?;
        }
    }
    Ok(())
}
