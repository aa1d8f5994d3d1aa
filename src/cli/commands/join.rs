//! `flagship join`. Every step is idempotent, so a join that broke off is simply run again.

mod address;
mod agent;
pub mod chart_values;
mod credential;
mod proof;
mod read_only;
mod rights;
mod stock_agent;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
pub use credential::secret_name;
use futures::{StreamExt, stream};
use kube::ResourceExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

pub use super::manifests::Module;
use super::{
    ContextClient, HubClient, Reporter,
    manifests::{MemberAccount, Rights},
    member_clusters::{ListedMember, Readiness, ReadyReason},
};
use crate::{
    api::{
        API_VERSION, AgentMode, Enrolment,
        installation::Installation,
        is_dns_label,
        keys::{JOINED, JOINED_AS, JOINED_THROUGH, LAST_APPLIED, SHOOT},
    },
    k8s::{
        kubeconfig::model::Kubeconfig,
        object::{Key, Object, ObjectExt, set},
    },
    members::sources::context_names::{MemberName, member_names},
    util::error::describe,
};

const MAX_CONCURRENT_JOINS: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What the user asks of `join`.
pub struct JoinOptions {
    pub name: Option<String>,
    /// The member's context, or a glob of several. Without one, an agent's manifests are only returned.
    pub member_context: Option<String>,
    pub member_kubeconfig: Option<PathBuf>,
    pub labels: BTreeMap<String, String>,
    pub modules: Vec<Module>,
    /// The groups to bind to cluster-admin. `None` keeps those that were named before, or else takes the hub's. All
    /// names here are as on the hub.
    pub admin_groups: Option<Vec<String>>,
    /// The users to bind to cluster-admin. `None` keeps those that were named before.
    pub admin_users: Option<Vec<String>>,
    /// Forgets the groups that were named before.
    pub follows_hub_admins: bool,
    pub users: Vec<String>,
    pub groups: Vec<String>,
    /// The keys to add to `spec.identity.extras`.
    pub extras: Vec<String>,
    /// The ClusterRoles that the hub may bind for AccessGrants.
    pub roles: Vec<String>,
    /// `None` keeps it as it was.
    pub read_only: Option<bool>,
    pub agent: Option<AgentOptions>,
    pub server: Option<String>,
    pub rotate: bool,
    pub dry_run: bool,
    pub timeout: Duration,
}

/// The options that go with `--agent`.
pub struct AgentOptions {
    pub mode: Option<AgentMode>,
    pub image: Option<String>,
    pub token_lifetime: Duration,
    /// Set for a stock argocd-agent: how long its certificate lasts.
    pub stock_certificate_lifetime: Option<Duration>,
}

/// How one member's join ended.
#[derive(Default, Serialize)]
pub struct JoinOutcome {
    pub name: String,
    pub ready: bool,
    pub error: Option<String>,
    pub warnings: Vec<String>,
    /// How long the member lets a token last, and how long an outage of the hub that survives.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_lifetime_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub survivable_outage_seconds: Option<u64>,
    /// What is left for the user to apply to the member, or in a dry run would be written there.
    #[serde(skip)]
    pub objects: Vec<Value>,
    /// What a dry run would write to the hub.
    #[serde(skip)]
    pub hub_objects: Vec<Value>,
}

/// One member's join.
struct Join<'a> {
    hub: &'a HubClient,
    options: &'a JoinOptions,
    installation: Option<&'a Installation>,
    /// The hub's MemberClusters, as they were at the start.
    known: &'a [ListedMember],
    /// The names that this run has given, by the cluster's UID.
    claimed: &'a Mutex<BTreeMap<String, String>>,
    name: String,
    member: Option<ContextClient>,
    /// What goes into `spec.adminGroups`. `None` leaves that as it is.
    named_admins: Option<Vec<String>>,
    report: Reporter<'a>,
    outcome: JoinOutcome,
}

/// One member to join.
struct JoinTarget {
    name: MemberName,
    /// The context that reaches it. `None` for an agent whose manifests are only returned.
    context: Option<String>,
}

/// Joins every member that `options` name. One that fails does not stop the others.
pub async fn run(hub: &HubClient, options: &JoinOptions, report: Reporter<'_>) -> anyhow::Result<Vec<JoinOutcome>> {
    let kubeconfig = hub.member_kubeconfig(options.member_kubeconfig.as_deref())?;
    let targets = targets(&kubeconfig, options)?;
    let known = hub.members("").await?;
    let installation = hub.installation().await?;
    let claimed = Mutex::default();
    let join_one = async |JoinTarget { name: MemberName { name, alias }, context }: JoinTarget| {
        let outcome = JoinOutcome { name: name.clone(), ..JoinOutcome::default() };
        let mut join = Join {
            hub,
            options,
            installation: installation.as_ref(),
            known: &known,
            claimed: &claimed,
            name,
            member: None,
            named_admins: options.admin_groups.clone(),
            report,
            outcome,
        };
        let joined = async {
            if let Some(context) = context {
                join.member = Some(ContextClient::open(&kubeconfig, Some(&context)).await?);
                join.keep_name(alias).await?;
            }
            join.run().await
        };
        let error = joined.await.err().map(|error| describe(&*error));
        JoinOutcome { error, ..join.outcome }
    };
    Ok(stream::iter(targets).map(|target| join_one(target)).buffered(MAX_CONCURRENT_JOINS).collect().await)
}

fn targets(kubeconfig: &Kubeconfig, options: &JoinOptions) -> anyhow::Result<Vec<JoinTarget>> {
    let name = options.name.clone();
    ensure!(
        name.as_deref().is_none_or(is_dns_label),
        "the name must be up to 63 lower-case letters, digits and dashes"
    );
    let name = name.map(|name| MemberName { name, alias: None });
    let Some(glob) = &options.member_context else {
        return Ok(vec![JoinTarget { name: name.context("name the member")?, context: None }]);
    };
    let mut all = kubeconfig.context_names();
    let pattern = wildmatch::WildMatch::new(glob);
    let is_exact = all.contains(&glob.as_str());
    let is_wanted = |context: &str| if is_exact { context == glob } else { pattern.matches(context) };
    all.sort_by_key(|context| !is_wanted(context));
    let named = member_names(&all, &[]).into_iter().zip(&all).filter(|(_, context)| is_wanted(context));
    let found: Vec<_> = named
        .map(|(derived, context)| JoinTarget {
            name: name.clone().unwrap_or(derived),
            context: Some((*context).to_owned()),
        })
        .collect();
    ensure!(!found.is_empty(), "no context matches {glob:?}; `kubectl config get-contexts` lists them");
    let is_one_address = options.server.is_some() && options.agent.is_none();
    ensure!(
        found.len() == 1 || (name.is_none() && !is_one_address),
        "{} contexts match {glob:?}; leave out NAME and --server to join them all",
        found.len()
    );
    Ok(found)
}

impl Join<'_> {
    fn say(&self, step: &str) {
        (self.report)(&format!("{}: {step}", self.name));
    }

    /// The MemberCluster that had this name at the start.
    fn existing(&self) -> Option<&ListedMember> {
        self.known.iter().find(|member| member.name() == self.name)
    }

    fn existing_enrolment(&self) -> Option<&Enrolment> {
        self.existing()?.cluster.spec.agent.as_ref()?.enrolment.as_ref()
    }

    fn account(&self) -> MemberAccount {
        if self.options.agent.is_some() { MemberAccount::Agent } else { MemberAccount::Direct }
    }

    /// Takes `alias` for the name, if this cluster has already been joined as that.
    async fn keep_name(&mut self, alias: Option<String>) -> anyhow::Result<()> {
        let known = self.known.iter().find(|known| Some(known.name()) == alias);
        if let Some((known, member)) = known.zip(self.member.as_ref()) {
            let uid = member.cluster_uid().await?;
            if known.cluster_uid().is_none_or(|recorded| recorded == uid) {
                (self.name, self.outcome.name) = (known.name(), known.name());
            }
        }
        Ok(())
    }

    async fn run(&mut self) -> anyhow::Result<()> {
        self.check_identity().await?;
        if let Some(options @ AgentOptions { stock_certificate_lifetime: Some(lifetime), .. }) = &self.options.agent {
            return self.certify_stock_agent(options, *lifetime).await;
        }
        let rights = self.rights().await?;
        self.warn_about(&rights);
        let objects = rights.objects(self.account())?;
        match &self.options.agent {
            Some(options) => self.enrol(options, &rights, objects).await?,
            None => {
                ensure!(
                    !rights.modules.contains(&Module::Argocd) && !rights.modules.contains(&Module::LiveView),
                    "Argo CD needs --agent"
                );
                self.connect_directly(objects, &rights).await?;
            }
        }
        if self.member.is_some() && !self.options.dry_run {
            self.wait_until_ready().await?;
        }
        Ok(())
    }

    /// Refuses to let a name come to mean another cluster by accident, or a cluster get two names.
    async fn check_identity(&self) -> anyhow::Result<()> {
        let name = &self.name;
        if let Some(existing) = self.existing() {
            ensure!(existing.object.label(SHOOT).is_none(), "the gardener module keeps that member");
            // Taken for none, its enrolment would be replaced, which revokes the agent's certificate.
            ensure!(
                !existing.has_undecodable_agent(),
                "this version cannot read its spec.agent; see `kubectl edit membercluster {name}`"
            );
            let is_tunnelled = self.existing_enrolment().is_some() && existing.cluster.spec.is_agent_only();
            ensure!(
                self.options.agent.is_some() || !is_tunnelled,
                "it is joined through an agent; add --agent, or run `flagship leave {name}` first"
            );
        }
        let Some(member) = &self.member else { return Ok(()) };
        let uid = member.cluster_uid().await?;
        if let Some(recorded) = self.existing().and_then(ListedMember::cluster_uid) {
            ensure!(
                recorded == uid,
                "that name belongs to another cluster; choose another, or run `flagship leave {name} --force` first"
            );
        } else if let Some(duplicate) = self.known.iter().find(|known| known.cluster_uid() == Some(&uid)) {
            bail!("that cluster is already the member {}", duplicate.name());
        }
        let first = self.claimed.lock().entry(uid).or_insert_with(|| name.clone()).clone();
        ensure!(first == *name, "that cluster is already the member {first}");
        Ok(())
    }

    /// Applies objects to the member, or keeps them for the user if there is no way to it or this is a dry run.
    async fn apply_objects(&mut self, mut objects: Vec<Value>) -> anyhow::Result<()> {
        for object in objects.iter_mut().filter(|object| object["kind"] != "Namespace") {
            set(object, &["metadata", "labels", JOINED_AS], &*self.name);
        }
        let Some(member) = self.member.as_ref().filter(|_| !self.options.dry_run) else {
            self.outcome.objects.extend(objects);
            return Ok(());
        };
        for object in objects {
            let object: Object = serde_json::from_value(object)?;
            let types = object.types.clone().unwrap_or_default();
            let applied = member.api(&types.api_version, &types.kind).apply(&object).await;
            applied
                .with_context(|| format!("cannot apply the {} {} to {:?}", types.kind, object.key(), member.context))?;
        }
        Ok(())
    }

    /// Applies the objects of flagship's account, and takes away the bindings that `rights` no longer have.
    async fn apply_to_member(&mut self, objects: Vec<Value>, rights: &Rights) -> anyhow::Result<()> {
        if self.member.is_some() && !self.options.dry_run {
            self.say("applying its account and rights");
        }
        self.apply_objects(objects).await?;
        let Some(member) = self.member.as_ref().filter(|_| !self.options.dry_run) else { return Ok(()) };
        let bindings = member.api("rbac.authorization.k8s.io/v1", "ClusterRoleBinding");
        for (name, is_unwanted) in [
            (self.account().admin_binding_name(), !rights.has_admins()),
            (&self.account().access_role_name(), rights.derived.roles.is_empty() && rights.is_narrowed()),
        ] {
            if is_unwanted && let Some(binding) = bindings.fetch(&Key::new("", name)).await? {
                bindings.delete(&binding).await?;
            }
        }
        Ok(())
    }

    /// Writes the MemberCluster. Its other labels, annotations and fields stay, even unknown ones.
    async fn register(&mut self, fill: impl Fn(&mut Object) + Sync) -> anyhow::Result<()> {
        let key = Key::new("", &self.name);
        let labels = &self.options.labels;
        let context = self.member.as_ref().map(|member| member.context.as_str());
        let (admin_groups, follows_hub_admins) = (&self.named_admins, self.options.follows_hub_admins);
        let extras = Some(self.extras()).filter(|_| !self.options.extras.is_empty());
        let edit = |member: &mut Object| {
            if let Some(extras) = &extras {
                set(&mut member.data, &["spec", "identity", "extras"], json!(extras));
            }
            if admin_groups.is_some() || follows_hub_admins {
                set(&mut member.data, &["spec", "adminGroups"], json!(admin_groups));
            }
            member.labels_mut().extend(labels.clone());
            member.set_annotation(JOINED, Some("true"));
            if context.is_some() {
                member.set_annotation(JOINED_THROUGH, context);
            }
            fill(member);
        };
        if self.options.dry_run {
            let mut member = self.existing().map_or_else(|| key.blank(), |existing| existing.object.clone());
            edit(&mut member);
            // A copy of these in Git would go stale.
            member.set_annotation(LAST_APPLIED, None);
            if let Some(agent) = member.data["spec"].get_mut("agent").and_then(Value::as_object_mut) {
                agent.remove("enrolment");
            }
            let metadata = json!({"name": self.name, "labels": member.labels(), "annotations": member.annotations()});
            self.outcome.hub_objects.push(json!({
                "apiVersion": API_VERSION, "kind": "MemberCluster", "metadata": metadata, "spec": member.data["spec"],
            }));
        } else {
            self.hub.member_clusters().ensure(&key, edit).await.context("cannot write the MemberCluster")?;
        }
        Ok(())
    }

    /// Waits until the member's API server answers the daemon, unless the timeout is zero.
    async fn wait_until_ready(&mut self) -> anyhow::Result<()> {
        let timeout = self.options.timeout;
        if timeout.is_zero() {
            return Ok(());
        }
        let deadline = Instant::now() + timeout;
        let mut reported_reason = String::new();
        loop {
            sleep(POLL_INTERVAL).await;
            let object = self.hub.member_clusters().fetch(&Key::new("", &self.name)).await?;
            let member = ListedMember::new(Arc::unwrap_or_clone(object.context("it was deleted meanwhile")?));
            let Readiness { is_ready, kind, reason, message } = member.readiness();
            // An agent counts as ready a moment before its tunnel does.
            if is_ready && kind == ReadyReason::Connected {
                self.outcome.ready = true;
                return Ok(());
            }
            ensure!(kind != ReadyReason::Duplicate, "{message}");
            ensure!(
                Instant::now() < deadline,
                "it is not ready after {timeout:?} ({reason}: {message}); `flagship doctor` may say why"
            );
            if reason != reported_reason {
                self.say(&format!("waiting for it to be ready ({message})"));
                reported_reason = reason.to_owned();
            }
        }
    }
}
