//! `kubeconfig`, `status` and `doctor`.

use std::process::ExitCode;

use clap::Args;

use super::{
    HubArguments, block_on,
    commands::{
        Impersonation, doctor,
        doctor::{CheckResult, Finding},
        kubeconfig, status,
    },
    exit_code,
    output::{Format, print, printable, say, table, warn},
};
use crate::runtime::admin::{ObjectRow, Overview};

#[derive(Args)]
#[command(after_help = "The output holds your own hub credential, or the plugin that gets it.

Examples:
  (umask 077; flagship kubeconfig --context hub >fleet.yaml)
  flagship kubeconfig east views/prod --prefix fleet-")]
pub struct KubeconfigArguments {
    /// Members, views/NAME or `mine` [default: every member and view that you may list, or else may use]
    names: Vec<String>,
    /// Include the members with these labels
    #[arg(long, short = 'l')]
    selector: Option<String>,
    /// Where you reach the proxy [default: its public URL, else through the hub]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Put this before each context's name, to merge them with others
    #[arg(long, default_value = "")]
    prefix: String,
    #[command(flatten)]
    hub: HubArguments,
}

pub fn kubeconfig(arguments: KubeconfigArguments) -> anyhow::Result<ExitCode> {
    let KubeconfigArguments { names, selector, server, prefix, hub } = arguments;
    let options = kubeconfig::KubeconfigOptions { names, selector, server, prefix };
    let kubeconfig = block_on(async { kubeconfig::run(&hub.open().await?, &options, &warn).await })?;
    hub.output.unwrap_or(Format::Yaml).print(&kubeconfig).map(|()| ExitCode::SUCCESS)
}

pub fn status(hub: &HubArguments) -> anyhow::Result<ExitCode> {
    let overview = block_on(async { status::run(&hub.open().await?).await })?;
    if overview.leader != Some(true) {
        warn("no replica leads, so this may be out of date; `flagship doctor` may say why");
    }
    match hub.output {
        Some(format) => format.print(&overview)?,
        None => print(&tables(overview))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The overview as tables, without those that would be empty.
fn tables(Overview { modules, members, agents, views, grants, expiries, .. }: Overview) -> String {
    let modules = modules.into_iter().map(|module| {
        let state = if module.is_healthy() {
            "Running"
        } else if module.running {
            "Waiting"
        } else {
            "Failed"
        };
        [
            module.name,
            state.to_owned(),
            module.restarts.to_string(),
            module.waiting_for.join("; ") + &module.last_failure,
        ]
    });
    let members = members.into_iter().flatten().map(|member| {
        let since = member.down_since.map(|at| format!("down since {at}: ")).unwrap_or_default();
        [member.name, member.reason, member.transport, member.version.unwrap_or_default(), since + &member.message]
    });
    let agents = agents
        .into_iter()
        .map(|agent| [agent.name, agent.connected.to_string(), agent.mode, agent.version, agent.replica]);
    let object = |row: ObjectRow| {
        let until = row.expires.map(|at| format!(", until {at}")).unwrap_or_default();
        [row.name, row.reason, row.members.to_string(), row.summary + &until, row.message]
    };
    let expiries =
        expiries.into_iter().map(|expiry| [expiry.kind.replace('_', " "), expiry.title(), expiry.at.to_string()]);
    let all = [
        table(["MODULE", "STATE", "RESTARTS", "PROBLEM"], modules),
        table(["MEMBER", "STATE", "TRANSPORT", "VERSION", "PROBLEM"], members),
        table(["AGENT", "CONNECTED", "MODE", "VERSION", "REPLICA"], agents),
        table(["VIEW", "STATE", "MEMBERS", "SERVES", "PROBLEM"], views.into_iter().map(object)),
        table(["GRANT", "STATE", "MEMBERS", "GIVES", "PROBLEM"], grants.into_iter().map(object)),
        table(["EXPIRING", "OF", "AT"], expiries),
    ];
    all.into_iter().filter(|table| !table.is_empty()).collect::<Vec<_>>().join("\n")
}

#[derive(Args)]
#[command(after_help = "Exits with 1 if a check fails.

Examples:
  flagship doctor --context hub
  flagship doctor --as alice@example.com --as-group team-shop")]
pub struct DoctorArguments {
    /// Show what this hub user can reach, and why not the rest
    #[arg(long = "as", value_name = "USER")]
    as_user: Option<String>,
    /// A group of that user's; may be repeated
    #[arg(long, value_name = "GROUP", requires = "as_user")]
    as_group: Vec<String>,
    /// Where you reach the proxy [default: its public URL, else through the hub]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    hub: HubArguments,
}

pub fn doctor(arguments: DoctorArguments) -> anyhow::Result<ExitCode> {
    let DoctorArguments { as_user, as_group, server, hub } = arguments;
    let as_user = as_user.map(|user| Impersonation { user, groups: as_group });
    let options = doctor::DoctorOptions { as_user, server };
    let crds = crate::daemon::crds()?;
    let findings = block_on(async { doctor::run(&hub.open().await?, &crds, &options, &say).await })?;
    let lines = |Finding { check, verdict, detail, remedy }: &Finding| {
        let [detail, remedy] = [detail, remedy].map(|text| printable(text));
        match verdict {
            CheckResult::Ok => format!("ok    {check}: {detail}\n"),
            CheckResult::Warning => format!("warn  {check}: {detail}\n      fix: {remedy}\n"),
            CheckResult::Failed => format!("FAIL  {check}: {detail}\n      fix: {remedy}\n"),
        }
    };
    match hub.output {
        Some(format) => format.print(&findings)?,
        None => print(&findings.iter().map(lines).collect::<String>())?,
    }
    Ok(exit_code(findings.iter().any(|finding| finding.verdict == CheckResult::Failed)))
}
