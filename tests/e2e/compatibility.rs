//! What users of the release may have written down: config keys, command lines, metric names and log targets.
//!
//! The files in `tests/fixtures/5ee49c0` describe that commit, so they never change. The upgrade suite checks them
//! against its binary.

use std::path::Path;

use testbed::{Ca, Client, Daemon, Output, argocd::Link};

use crate::{
    argocd::agent_tokens,
    cli, monitoring,
    world::{MEMBERS, Stage, flagship},
};

const HUB_CONFIG: &str = include_str!("../fixtures/5ee49c0/hub.yaml");
const AGENT_CONFIG: &str = include_str!("../fixtures/5ee49c0/agent.yaml");
const ENROLLED_AGENT_CONFIG: &str = include_str!("../fixtures/5ee49c0/enrolled-agent.yaml");
const COMMANDS: &str = include_str!("../fixtures/5ee49c0/commands.txt");
const METRICS: &str = include_str!("../fixtures/5ee49c0/metrics.txt");

fn entries(fixture: &str) -> impl Iterator<Item = &str> {
    fixture.lines().filter(|line| !line.starts_with('#'))
}

/// The release's metrics, each with its labels.
pub fn released_metrics() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    entries(METRICS).map(|line| {
        let mut words = line.split(' ');
        (words.next().unwrap(), words.collect())
    })
}

/// Runs a command on a config, beside the files that the fixtures name.
async fn run_on_config(binary: &Path, command: &str, config: &str) -> Output {
    let ca = Ca::new("fixtures");
    let serving = ca.server(&["fleet.example"]);
    let kubeconfig = Client::new(6443, ca.pem()).with_token("a-token").kubeconfig().to_string();
    let files = [
        ("config.yaml", config),
        ("kubeconfig", &kubeconfig),
        ("ca.crt", ca.pem()),
        ("tls.crt", &serving.certificate),
        ("tls.key", &serving.key),
        ("users", "# nobody yet\n"),
        ("userpass", "edge:a-password"),
        ("password", "a-password"),
        ("proxmox-token", "fleet@pve!csr=a-secret"),
    ];
    cli::run_build(binary, &format!("{command} --config config.yaml"), &files, &[]).await
}

pub async fn assert_configs_are_accepted(binary: &Path) {
    let check = async |config: &str, flags: &str| run_on_config(binary, &format!("config check{flags}"), config).await;
    for config in [HUB_CONFIG, AGENT_CONFIG, ENROLLED_AGENT_CONFIG] {
        assert_eq!(check(config, "").await.stdout(), "the config is valid\n");
    }
    for setting in ["method=userpass", "method=header", "certificate_field=subject", "certificate_field=uri"] {
        check(HUB_CONFIG, &format!(" --set principal.auth.{setting}")).await.stdout();
    }
    // Each of these rules out the fixture's `csr_approver.proxmox`.
    for inventory in ["machines: {namespace: capi}", "rules: {name_pattern: a, ip_prefixes: [192.0.2.0/24]}"] {
        check(&format!("csr_approver: {{enabled: true, {inventory}}}"), "").await.stdout();
    }
    // The above would prove nothing if unknown keys were passed over.
    for config in [HUB_CONFIG, AGENT_CONFIG] {
        assert!(check(config, " --set principal.novel=1").await.complaint().contains("unknown key"));
    }
}

pub async fn assert_commands_are_accepted(binary: &Path) {
    // Arguments are read from the left, so `--help` is reached only if all before it are known.
    let parse = async |line: &str| cli::run_build(binary, &format!("{line} --help"), &[], &[]).await;
    for line in entries(COMMANDS) {
        let output = parse(line).await;
        assert_eq!(output.code, Some(0), "{line}: {output:?}");
    }
    for line in ["novel", "status --novel", "status --output novel", "completions novel"] {
        assert!(parse(line).await.complaint().contains("novel"), "{line}");
    }
}

#[tokio::test]
async fn every_config_key_and_named_value_is_accepted() {
    assert_configs_are_accepted(flagship()).await;
}

#[tokio::test]
async fn every_command_and_flag_is_accepted() {
    assert_commands_are_accepted(flagship()).await;
}

/// The monitoring suite checks their labels, on a running daemon.
#[test]
fn every_metric_is_still_in_the_source() {
    let emitted = monitoring::emitted(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let lost: Vec<&str> = released_metrics().map(|(name, _)| name).filter(|name| !emitted.contains(*name)).collect();
    assert!(lost.is_empty(), "{lost:?}");
}

/// Stops a daemon, so that its log is whole.
async fn final_log(daemon: Daemon) -> String {
    daemon.signal("TERM");
    daemon.exited().await;
    daemon.log()
}

#[tokio::test]
async fn a_log_level_may_name_the_releases_modules() {
    const LEADERSHIP: &str = "leadership changed";
    const CERTIFICATE: &str = "serving a new certificate";
    let (stage, _) = tokio::join!(Stage::new(), agent_tokens());
    stage.create_own(MEMBERS, "MemberCluster", &stage.east.name, serde_json::json!({"agent": {}})).await;

    let log = final_log(stage.lead(&["log.level=info,flagship::supervisor=warn"]).await).await;
    assert!(log.contains(CERTIFICATE) && !log.contains(LEADERSHIP), "{log}");

    let link = Link::default();
    let level = "log.level=error,flagship::supervisor=info,flagship::proxy=debug,flagship::principal::session=debug";
    let own = [level, "principal.argocd_enabled=false"].map(str::to_owned);
    let daemon = stage.lead(&[link.principal_settings(), own.into()].concat()).await;
    daemon.logged(LEADERSHIP).await;

    let distrustful = Client::new(daemon.proxy_port, Ca::new("another").pem());
    assert!(distrustful.tls("h2").await.is_err());
    daemon.logged("a connection ended badly").await;

    let own = ["log.level=error,flagship::agent::link=info", "argocd.enabled=false", "tunnel.enabled=true"];
    let settings = [link.agent_settings(&stage.east.name, link.port), own.map(str::to_owned).into()].concat();
    let agent = Daemon::agent(flagship(), &stage.east.relayed(), &settings);
    agent.logged("connected to the principal").await;
    daemon.logged("agent connected").await;

    let log = final_log(daemon).await;
    assert!(!log.contains(CERTIFICATE), "{log}");
}
