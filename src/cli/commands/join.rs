//! `flagship join`. Every step makes something so, whatever was there, so a join that broke off is simply run again.

mod agent;
mod credential;
mod rights;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
pub use credential::secret_name;
use futures::{StreamExt, stream};
use kube::{ResourceExt, config::Kubeconfig};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

pub use super::manifests::Module;
use super::{
    Connection, Hub, Progress, Readiness, manifests,
    manifests::{AGENT_ACCOUNT, DIRECT_ACCOUNT, Rights},
};
use crate::{
    api::{
        API_VERSION, AgentMode,
        installation::Installation,
        is_dns_label,
        keys::{JOINED, JOINED_AS, JOINED_THROUGH, SHOOT},
    },
    k8s::object::{Key, Object, ObjectExt, set},
    members::sources::context_names::member_names,
    util::error::describe,
};

const AT_ONCE: usize = 8;
const POLL: Duration = Duration::from_millis(250);

pub struct Options {
    pub name: Option<String>,
    /// May be a glob. Without one, an agent's manifests are only returned.
    pub member_context: Option<String>,
    pub member_kubeconfig: Option<PathBuf>,
    pub labels: BTreeMap<String, String>,
    pub modules: Vec<Module>,
    /// `None` keeps those of an earlier join, or else takes the hub's. All names here are as on the hub.
    pub admin_groups: Option<Vec<String>>,
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub agent: Option<AgentOptions>,
    pub server: Option<String>,
    pub rotate: bool,
    pub dry_run: bool,
    pub timeout: Duration,
}

pub struct AgentOptions {
    pub mode: Option<AgentMode>,
    pub image: Option<String>,
    pub token_lifetime: Duration,
}

#[derive(Default, Serialize)]
pub struct Outcome {
    pub name: String,
    pub ready: bool,
    pub error: Option<String>,
    pub warnings: Vec<String>,
    /// What is left for the user to apply, or in a dry run would be written.
    #[serde(skip)]
    pub objects: Vec<Value>,
}

/// One member's join.
struct Join<'a> {
    hub: &'a Hub,
    options: &'a Options,
    installation: Option<&'a Installation>,
    /// The hub's MemberClusters, as they were at the start.
    known: &'a [Object],
    /// The names that this run has given, by the cluster's UID.
    claimed: &'a Mutex<BTreeMap<String, String>>,
    name: String,
    member: Option<Connection>,
    progress: Progress<'a>,
    outcome: Outcome,
}

pub async fn run(hub: &Hub, options: &Options, progress: Progress<'_>) -> anyhow::Result<Vec<Outcome>> {
    let kubeconfig = hub.member_kubeconfig(options.member_kubeconfig.as_ref())?;
    let targets = targets(&kubeconfig, options)?;
    let (known, installation) = (hub.list("MemberCluster", "").await?, hub.installation().await?);
    let claimed = Mutex::default();
    let one = async |(name, context): (String, Option<String>)| {
        let outcome = Outcome { name: name.clone(), ..Outcome::default() };
        let mut join = Join {
            hub,
            options,
            installation: installation.as_ref(),
            known: &known,
            claimed: &claimed,
            name,
            member: None,
            progress,
            outcome,
        };
        let joined = async {
            if let Some(context) = context {
                join.member = Some(Connection::open(&kubeconfig, Some(&context)).await?);
            }
            join.run().await
        };
        let error = joined.await.err().map(|error| describe(&*error));
        Outcome { error, ..join.outcome }
    };
    Ok(stream::iter(targets).map(|target| one(target)).buffered(AT_ONCE).collect().await)
}

/// Each member's name and context.
fn targets(kubeconfig: &Kubeconfig, options: &Options) -> anyhow::Result<Vec<(String, Option<String>)>> {
    let name = options.name.clone();
    ensure!(
        name.as_deref().is_none_or(is_dns_label),
        "the name must be up to 63 lower-case letters, digits and dashes"
    );
    let Some(glob) = &options.member_context else { return Ok(vec![(name.context("name the member")?, None)]) };
    let mut all: Vec<&str> = kubeconfig.contexts.iter().map(|context| &*context.name).collect();
    all.sort_unstable();
    all.dedup();
    let (pattern, is_exact) = (wildmatch::WildMatch::new(glob), all.contains(&&**glob));
    let is_wanted = |context: &str| if is_exact { context == glob } else { pattern.matches(context) };
    let named = member_names(&all, &[]).into_iter().zip(&all).filter(|(_, context)| is_wanted(context));
    let found: Vec<_> =
        named.map(|(derived, context)| (name.clone().unwrap_or(derived), Some((*context).to_owned()))).collect();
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
        (self.progress)(&format!("{}: {step}", self.name));
    }

    fn existing(&self) -> Option<&Object> {
        self.known.iter().find(|member| member.name_any() == self.name)
    }

    async fn run(&mut self) -> anyhow::Result<()> {
        let account = if self.options.agent.is_some() { AGENT_ACCOUNT } else { DIRECT_ACCOUNT };
        self.check_identity().await?;
        let rights = self.rights(account).await?;
        self.warn_about(&rights);
        let objects = rights.objects(account)?;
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

    /// A name must not come to mean another cluster by accident, nor a cluster get two names.
    async fn check_identity(&self) -> anyhow::Result<()> {
        let is_gardeners = self.existing().is_some_and(|member| member.label(SHOOT).is_some());
        ensure!(!is_gardeners, "the gardener module keeps that member");
        let is_tunnelled = |member: &Object| {
            member.data["spec"]["agent"].get("enrolment").is_some() && member.data["spec"].get("secretRef").is_none()
        };
        ensure!(
            self.options.agent.is_some() || !self.existing().is_some_and(is_tunnelled),
            "it is joined through an agent; add --agent, or run `flagship leave {}` first",
            self.name
        );
        let Some(member) = &self.member else { return Ok(()) };
        let uid = member.cluster_uid().await?;
        let is_it = |known: &Object| known.text("/status/cluster/uid") == uid;
        if self.existing().is_some_and(|known| !known.text("/status/cluster/uid").is_empty() && !is_it(known)) {
            bail!(
                "that name belongs to another cluster; choose another, or run `flagship leave {} --force` first",
                self.name
            );
        } else if let Some(twin) =
            self.known.iter().find(|known| is_it(known)).filter(|_| !self.existing().is_some_and(is_it))
        {
            bail!("that cluster is already the member {}", twin.name_any());
        }
        let first = self.claimed.lock().entry(uid).or_insert_with(|| self.name.clone()).clone();
        ensure!(first == self.name, "that cluster is already the member {first}");
        Ok(())
    }

    /// Applies objects to the member, or keeps them for the user if there is no way to it or this is a dry run.
    async fn give(&mut self, mut objects: Vec<Value>, rights: &Rights) -> anyhow::Result<()> {
        for object in objects.iter_mut().filter(|object| object["kind"] != "Namespace") {
            set(object, &["metadata", "labels", JOINED_AS], &*self.name);
        }
        let Some(member) = self.member.as_ref().filter(|_| !self.options.dry_run) else {
            self.outcome.objects.extend(objects);
            return Ok(());
        };
        self.say("applying its account and rights");
        for object in objects {
            let object: Object = serde_json::from_value(object)?;
            let types = object.types.clone().unwrap_or_default();
            let applied = member.api(&types.api_version, &types.kind).apply(&object).await;
            applied
                .with_context(|| format!("cannot apply the {} {} to {:?}", types.kind, object.key(), member.context))?;
        }
        let bindings = member.api("rbac.authorization.k8s.io/v1", "ClusterRoleBinding");
        let account = if self.options.agent.is_some() { AGENT_ACCOUNT } else { DIRECT_ACCOUNT };
        if let Some(unwanted) = bindings
            .fetch(&Key::new("", &manifests::admin_binding_name(account)))
            .await?
            .filter(|_| rights.admin_groups.is_empty())
        {
            bindings.delete(&unwanted).await?;
        }
        Ok(())
    }

    /// Writes the MemberCluster. Its other labels, annotations and fields stay.
    async fn register(&mut self, fill: impl Fn(&mut Object) + Sync) -> anyhow::Result<()> {
        let (key, labels, context) =
            (Key::new("", &self.name), &self.options.labels, self.member.as_ref().map(|it| &*it.context));
        let edit = |member: &mut Object| {
            member.labels_mut().extend(labels.clone());
            member.set_annotation(JOINED, Some("true"));
            context.into_iter().for_each(|context| member.set_annotation(JOINED_THROUGH, Some(context)));
            fill(member);
        };
        if !self.options.dry_run {
            return self
                .hub
                .member_clusters()
                .ensure(&key, edit)
                .await
                .map(drop)
                .context("cannot write the MemberCluster");
        }
        let mut member = key.blank();
        edit(&mut member);
        let metadata = json!({"name": self.name, "labels": member.labels(), "annotations": member.annotations()});
        self.outcome.objects.push(json!({"apiVersion": API_VERSION, "kind": "MemberCluster", "metadata": metadata, "spec": member.data["spec"]}));
        Ok(())
    }

    async fn wait_until_ready(&mut self) -> anyhow::Result<()> {
        let (deadline, mut last) = (Instant::now() + self.options.timeout, String::new());
        while !self.options.timeout.is_zero() {
            sleep(POLL).await;
            let member = self
                .hub
                .member_clusters()
                .fetch(&Key::new("", &self.name))
                .await?
                .context("it was deleted meanwhile")?;
            let Readiness { is_ready, reason, message } = Readiness::of(&member);
            // An agent counts as ready a moment before its tunnel does.
            if is_ready && reason == "Connected" {
                self.outcome.ready = true;
                break;
            }
            ensure!(reason != "Duplicate", "{message}");
            ensure!(
                Instant::now() < deadline,
                "it is not ready after {:?} ({reason}: {message}); `flagship doctor` may say why",
                self.options.timeout
            );
            if std::mem::replace(&mut last, reason.to_owned()) != reason {
                self.say(&format!("waiting for it to be ready ({message})"));
            }
        }
        Ok(())
    }
}
