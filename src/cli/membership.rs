//! `join` and `leave`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::Args;
use serde_json::json;

use super::{
    HubArguments, block_on,
    commands::{
        join,
        join::{AgentOptions, JoinOptions, JoinOutcome, Module},
        leave,
        leave::LeaveOptions,
    },
    exit_code,
    output::{Format, print, printable, say, warn},
};
use crate::{
    api::{AgentMode, is_label},
    k8s::kubeconfig::document::yaml,
};

#[derive(Args)]
#[command(after_help = "Examples:
  flagship join east --member-context east --label env=prod --with acr-pull
  flagship join --member-context 'prod-*' --label env=prod
  flagship join edge --agent | kubectl --context edge apply -f -
  flagship join edge --agent --stock --mode autonomous --member-context edge
  flagship join east --member-context east --rotate")]
pub struct JoinArguments {
    /// The member's name [default: made from its context]
    #[arg(required_unless_present = "member_context")]
    name: Option<String>,
    /// A context with admin rights on the member; with * and ?, every context that matches
    #[arg(long, value_name = "CONTEXT", required_unless_present = "agent")]
    member_context: Option<String>,
    /// The kubeconfig that has that context [default: the hub's]
    #[arg(long, value_name = "FILE", requires = "member_context")]
    member_kubeconfig: Option<PathBuf>,
    /// A label for the MemberCluster; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Also give the rights that this module needs on the member; may be repeated
    #[arg(long, value_name = "MODULE", value_delimiter = ',')]
    with: Vec<Module>,
    /// A hub group to bind to cluster-admin on the member; may be repeated [default: those that have it on the hub]
    #[arg(long, value_name = "GROUP")]
    admin_group: Vec<String>,
    /// Bind no group to cluster-admin
    #[arg(long, conflicts_with = "admin_group")]
    no_admin_binding: bool,
    /// Let the hub act only as these users; may be repeated [default: anybody, which is root on the member]
    #[arg(long, value_name = "USER")]
    impersonate_user: Vec<String>,
    /// The groups that those users may be in, besides the admin groups; may be repeated
    #[arg(long, value_name = "GROUP", requires = "impersonate_user")]
    impersonate_group: Vec<String>,
    /// Run an agent that dials the hub; without --member-context, print its manifests
    #[arg(long)]
    agent: bool,
    /// Where Argo CD's Applications are written: on the hub, or on the member [default: managed]
    #[arg(long, requires = "agent")]
    mode: Option<AgentMode>,
    /// The agent's image [default: the hub's]
    #[arg(long, requires = "agent")]
    image: Option<String>,
    /// Install nothing, and give a stock argocd-agent the Secrets that it logs in with
    #[arg(long, requires = "agent", conflicts_with_all = ["with", "admin_group", "impersonate_user", "image"])]
    stock: bool,
    /// How long a stock agent's certificate lasts
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = duration, requires = "stock")]
    certificate_ttl: Duration,
    /// How long the enrolment token lasts unused
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = duration)]
    token_ttl: Duration,
    /// The URL at which the hub reaches the member, or with --agent the agent reaches the hub
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Revoke every earlier token or certificate of this member
    #[arg(long)]
    rotate: bool,
    /// Print what would be written, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for the member to be ready; 0s does not wait
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    hub: HubArguments,
}

/// A `--label` that the hub would refuse.
#[derive(Debug, thiserror::Error)]
#[error(
    "write it as KEY=VALUE, each of up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at both ends; \
     the key may have a DNS name and `/` before it"
)]
struct MalformedLabel;

fn label(text: &str) -> Result<(String, String), MalformedLabel> {
    let (key, value) = text.split_once('=').filter(|(key, value)| is_label(key, value)).ok_or(MalformedLabel)?;
    Ok((key.to_owned(), value.to_owned()))
}

fn duration(text: &str) -> serde_json::Result<Duration> {
    crate::util::config::duration::deserialize(json!(text))
}

pub fn join(arguments: JoinArguments) -> anyhow::Result<ExitCode> {
    let JoinArguments { hub, mode, image, token_ttl: token_lifetime, .. } = arguments;
    let stock_certificate_lifetime = arguments.stock.then_some(arguments.certificate_ttl);
    let names_admins = arguments.no_admin_binding || !arguments.admin_group.is_empty();
    let options = JoinOptions {
        name: arguments.name,
        member_context: arguments.member_context,
        member_kubeconfig: arguments.member_kubeconfig,
        labels: arguments.label.into_iter().collect(),
        modules: arguments.with,
        admin_groups: names_admins.then_some(arguments.admin_group),
        users: arguments.impersonate_user,
        groups: arguments.impersonate_group,
        agent: arguments.agent.then_some(AgentOptions { mode, image, token_lifetime, stock_certificate_lifetime }),
        server: arguments.server,
        rotate: arguments.rotate,
        dry_run: arguments.dry_run,
        timeout: arguments.timeout,
    };
    let outcomes = block_on(async { join::run(&hub.open().await?, &options, &say).await })?;
    for outcome in &outcomes {
        warn_about(&outcome.name, &outcome.warnings);
        if let Some(error) = &outcome.error {
            say(&format!("error: {}: {error}", outcome.name));
        }
    }
    print_joined(&outcomes, hub.output)?;
    Ok(exit_code(outcomes.iter().any(|outcome| outcome.error.is_some())))
}

/// Prints the objects that are left for the user to apply, or if there are none, how each join ended.
fn print_joined(outcomes: &[JoinOutcome], output: Option<Format>) -> anyhow::Result<()> {
    let joined = outcomes.iter().filter(|outcome| outcome.error.is_none());
    let objects: Vec<_> = joined.clone().flat_map(|outcome| &outcome.objects).collect();
    match output {
        Some(Format::Json) if !objects.is_empty() => {
            Format::Json.print(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?;
        }
        _ if !objects.is_empty() => print(&objects.into_iter().map(yaml).collect::<Vec<_>>().join("---\n"))?,
        Some(format) => format.print(&outcomes)?,
        None => {
            for outcome in joined {
                let state = if outcome.ready { "is ready" } else { "joined" };
                print(&format!("membercluster/{} {state}\n", outcome.name))?;
            }
        }
    }
    Ok(())
}

fn warn_about(member: &str, warnings: &[String]) {
    for warning in warnings {
        warn(&format!("{member}: {warning}"));
    }
}

#[derive(Args)]
#[command(after_help = "Examples:
  flagship leave east
  flagship leave edge --member-context edge
  flagship leave lost --force")]
pub struct LeaveArguments {
    name: String,
    /// A context with admin rights on the member [default: the one that it was joined through]
    #[arg(long, value_name = "CONTEXT")]
    member_context: Option<String>,
    /// The kubeconfig that has that context [default: the hub's]
    #[arg(long, value_name = "FILE")]
    member_kubeconfig: Option<PathBuf>,
    /// Remove it from the hub even if the member cannot be reached
    #[arg(long)]
    force: bool,
    /// List what would be deleted, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    hub: HubArguments,
}

pub fn leave(arguments: LeaveArguments) -> anyhow::Result<ExitCode> {
    let LeaveArguments { name, member_context, member_kubeconfig, force, dry_run, hub } = arguments;
    let options = LeaveOptions { name, member_context, member_kubeconfig, force, dry_run };
    let outcome = block_on(async { leave::run(&hub.open().await?, &options, &say).await })?;
    warn_about(&outcome.name, &outcome.warnings);
    match hub.output {
        Some(format) => format.print(&outcome)?,
        None if dry_run => print(
            &outcome.deleted.iter().map(|title| format!("would delete the {}\n", printable(title))).collect::<String>(),
        )?,
        None => print(&format!("membercluster/{} left\n", outcome.name))?,
    }
    Ok(ExitCode::SUCCESS)
}
