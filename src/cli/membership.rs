//! `join` and `leave`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::ensure;
use clap::Args;
use serde_json::json;

use super::{
    HubArguments, block_on,
    commands::{
        join,
        join::{AgentOptions, JoinOptions, JoinOutcome, Module, chart_values},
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
    #[arg(long, value_name = "GROUP", value_parser = identity_name)]
    admin_group: Vec<String>,
    /// A hub user to bind to cluster-admin on the member, beside the groups; may be repeated
    #[arg(long, value_name = "USER", value_parser = identity_name)]
    admin_user: Vec<String>,
    /// Bind nobody to cluster-admin
    #[arg(long, conflicts_with_all = ["admin_group", "admin_user"])]
    no_admin_binding: bool,
    /// Follow the hub's admin groups again, after --admin-group or --no-admin-binding
    #[arg(long, conflicts_with_all = ["admin_group", "no_admin_binding"])]
    hub_admins: bool,
    /// Let the hub act only as these users; may be repeated [default: anybody, which is root on the member]
    #[arg(long, value_name = "USER", value_parser = identity_name)]
    impersonate_user: Vec<String>,
    /// The groups that those users may be in, besides the admin groups; may be repeated
    #[arg(long, value_name = "GROUP", value_parser = identity_name, requires = "impersonate_user")]
    impersonate_group: Vec<String>,
    /// A key of callers' extra attributes to send along, such as oid for AKS with Azure RBAC; may be repeated
    #[arg(long, value_name = "KEY", value_parser = extra_key, value_delimiter = ',')]
    impersonate_extra: Vec<String>,
    /// A ClusterRole that AccessGrants may give there; may be repeated, and implies --with access
    #[arg(long, value_name = "ROLE", value_parser = role_name, value_delimiter = ',')]
    bind_role: Vec<String>,
    /// Let the hub impersonate only to read; needs Kubernetes 1.36, and --read-only=false undoes it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    read_only: Option<bool>,
    /// Run an agent that dials the hub; without --member-context, print its manifests
    #[arg(long)]
    agent: bool,
    /// Where Argo CD's Applications are written: on the hub, or on the member [default: managed]
    #[arg(long, requires = "agent")]
    mode: Option<AgentMode>,
    /// The agent's image [default: the hub's]
    #[arg(long, requires = "agent", value_parser = image)]
    image: Option<String>,
    /// Print values for the chart flagship-agent, in place of manifests
    #[arg(long, requires = "agent", conflicts_with_all = ["member_context", "stock", "only"])]
    helm_values: bool,
    /// Install nothing, and give a stock argocd-agent the Secrets that it logs in with
    #[arg(long, requires = "agent", conflicts_with_all = ["with", "admin_group", "admin_user", "impersonate_extra", "impersonate_user", "bind_role", "read_only", "image"])]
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
    /// Print what would be written, without credentials, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print only the objects of one side
    #[arg(long, value_name = "SIDE", requires = "dry_run")]
    only: Option<Side>,
    /// How long to wait for the member to be ready; 0s does not wait
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    hub: HubArguments,
}

/// Where an object of a dry run belongs.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Side {
    Member,
    Hub,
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

/// A flag's value that the member would refuse, or take for something else.
#[derive(Debug, thiserror::Error)]
#[error("it must be {0}")]
struct Malformed(&'static str);

fn checked(text: &str, is_valid: bool, expected: &'static str) -> Result<String, Malformed> {
    if is_valid && !text.is_empty() { Ok(text.to_owned()) } else { Err(Malformed(expected)) }
}

fn identity_name(text: &str) -> Result<String, Malformed> {
    checked(text, text.trim() == text && !text.contains(char::is_control), "a name, with no space at either end")
}

fn extra_key(text: &str) -> Result<String, Malformed> {
    let is_valid =
        text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_./".contains(&byte));
    checked(text, is_valid, "a key in lower case, such as oid or example.com/team")
}

fn role_name(text: &str) -> Result<String, Malformed> {
    checked(text, !text.contains(['/', '%', '*']) && !text.contains(char::is_whitespace), "the name of one ClusterRole")
}

fn image(text: &str) -> Result<String, Malformed> {
    checked(text, text.bytes().all(|byte| byte.is_ascii_graphic()), "an image, such as registry.example/flagship:1.0")
}

fn duration(text: &str) -> serde_json::Result<Duration> {
    crate::util::config::duration::deserialize(json!(text))
}

pub fn join(arguments: JoinArguments) -> anyhow::Result<ExitCode> {
    let JoinArguments { hub, mode, image, token_ttl: token_lifetime, .. } = arguments;
    ensure!(
        !arguments.helm_values || arguments.with.iter().copied().all(chart_values::supports),
        "the chart cannot give the rights of acr-pull; leave out --helm-values, and apply the manifests"
    );
    let stock_certificate_lifetime = arguments.stock.then_some(arguments.certificate_ttl);
    let names_admins = arguments.no_admin_binding || !arguments.admin_group.is_empty();
    let options = JoinOptions {
        name: arguments.name,
        member_context: arguments.member_context,
        member_kubeconfig: arguments.member_kubeconfig,
        labels: arguments.label.into_iter().collect(),
        modules: arguments.with,
        admin_groups: names_admins.then_some(arguments.admin_group),
        admin_users: (arguments.no_admin_binding || !arguments.admin_user.is_empty()).then_some(arguments.admin_user),
        follows_hub_admins: arguments.hub_admins,
        users: arguments.impersonate_user,
        groups: arguments.impersonate_group,
        extras: arguments.impersonate_extra,
        roles: arguments.bind_role,
        read_only: arguments.read_only,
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
    match &outcomes[..] {
        [only] if arguments.helm_values && only.error.is_none() => {
            hub.output.unwrap_or(Format::Yaml).print(&chart_values::from_objects(&only.objects)?)?;
        }
        _ => print_joined(&outcomes, options.dry_run, arguments.only, hub.output)?,
    }
    Ok(exit_code(outcomes.iter().any(|outcome| outcome.error.is_some())))
}

/// Prints the objects that are left for the user to apply, or if there are none, how each join ended.
fn print_joined(
    outcomes: &[JoinOutcome],
    is_dry_run: bool,
    only: Option<Side>,
    output: Option<Format>,
) -> anyhow::Result<()> {
    let joined = outcomes.iter().filter(|outcome| outcome.error.is_none());
    let on_members =
        joined.clone().map(|outcome| (Side::Member, format!("the member {}", outcome.name), &outcome.objects));
    let on_hub = joined.clone().map(|outcome| (Side::Hub, "the hub".to_owned(), &outcome.hub_objects));
    let sides = on_members.chain(on_hub).filter(|(side, ..)| only.is_none_or(|only| only == *side));
    let objects: Vec<_> =
        sides.flat_map(|(_, place, objects)| objects.iter().map(move |object| (place.clone(), object))).collect();
    match output {
        Some(Format::Json) if !objects.is_empty() => {
            let items: Vec<_> = objects.iter().map(|(_, object)| object).collect();
            Format::Json.print(&json!({"apiVersion": "v1", "kind": "List", "items": items}))?;
        }
        _ if !objects.is_empty() => {
            let document =
                |(place, object)| if is_dry_run { format!("# On {place}\n{}", yaml(object)) } else { yaml(object) };
            print(&objects.into_iter().map(document).collect::<Vec<_>>().join("---\n"))?;
        }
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
