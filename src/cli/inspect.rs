//! `kubeconfig`, `status` and `doctor`.

use std::process::ExitCode;

use clap::Args;

use super::{
    HubArguments, block_on,
    commands::{
        contexts, doctor,
        doctor::{Finding, Verdict},
        status,
    },
    output::{Format, plain, print, say, table, warn},
};
use crate::runtime::admin::Overview;

#[derive(Args)]
#[command(after_help = "The output holds your own hub credential, or the plugin that gets it.

Examples:
  (umask 077; flagship kubeconfig --context hub >fleet.yaml)
  flagship kubeconfig east views/prod --prefix fleet-")]
pub struct Kubeconfig {
    /// Members, or views/NAME [default: `all`, and every member and view that you may list]
    names: Vec<String>,
    /// Where you reach the proxy [default: its public URL, else through the hub]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Put this before each context's name, to merge them with others
    #[arg(long, default_value = "")]
    prefix: String,
    #[command(flatten)]
    hub: HubArguments,
}

pub fn kubeconfig(Kubeconfig { names, server, prefix, hub }: Kubeconfig) -> anyhow::Result<ExitCode> {
    let options = contexts::Options { names, server, prefix };
    let kubeconfig = block_on(async { contexts::run(&hub.open().await?, &options, &warn).await })?;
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

fn tables(Overview { modules, members, agents, expiries, .. }: Overview) -> String {
    let modules = modules.into_iter().map(|it| {
        let state = if it.is_healthy() {
            "Running"
        } else if it.running {
            "Waiting"
        } else {
            "Failed"
        };
        [it.name, state.to_owned(), it.restarts.to_string(), it.waiting_for.join("; ") + &it.last_failure]
    });
    let members = members
        .into_iter()
        .flatten()
        .map(|it| [it.name, it.reason, it.transport, it.version.unwrap_or_default(), it.message]);
    let agents = agents.into_iter().map(|it| [it.name, it.connected.to_string(), it.mode, it.version, it.replica]);
    let expiries = expiries.into_iter().map(|it| {
        [it.kind.replace('_', " "), it.subject.into_values().collect::<Vec<_>>().join("/"), it.at.to_string()]
    });
    let all = [
        table(["MODULE", "STATE", "RESTARTS", "PROBLEM"], modules),
        table(["MEMBER", "STATE", "TRANSPORT", "VERSION", "PROBLEM"], members),
        table(["AGENT", "CONNECTED", "MODE", "VERSION", "REPLICA"], agents),
        table(["EXPIRING", "OF", "AT"], expiries),
    ];
    all.into_iter().filter(|table| !table.is_empty()).collect::<Vec<_>>().join("\n")
}

#[derive(Args)]
#[command(
    after_help = "Exits with 1 if a check fails.\n\nExamples:\n  flagship doctor --context hub\n  flagship doctor --as alice@example.com"
)]
pub struct Doctor {
    /// Show who each member sees when this hub user calls
    #[arg(long = "as", value_name = "USER")]
    as_user: Option<String>,
    /// Where you reach the proxy [default: its public URL, else through the hub]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    hub: HubArguments,
}

pub fn doctor(Doctor { as_user, server, hub }: Doctor) -> anyhow::Result<ExitCode> {
    let (options, crds) = (doctor::Options { as_user, server }, crate::daemon::crds()?);
    let findings = block_on(async { doctor::run(&hub.open().await?, &crds, &options, &say).await })?;
    let lines = |Finding { check, verdict, detail, remedy }: &Finding| {
        let [detail, remedy] = [detail, remedy].map(|text| plain(text));
        match verdict {
            Verdict::Ok => format!("ok    {check}: {detail}\n"),
            Verdict::Warning => format!("warn  {check}: {detail}\n      fix: {remedy}\n"),
            Verdict::Failed => format!("FAIL  {check}: {detail}\n      fix: {remedy}\n"),
        }
    };
    match hub.output {
        Some(format) => format.print(&findings)?,
        None => print(&findings.iter().map(lines).collect::<String>())?,
    }
    Ok(ExitCode::from(u8::from(findings.iter().any(|finding| finding.verdict == Verdict::Failed))))
}
