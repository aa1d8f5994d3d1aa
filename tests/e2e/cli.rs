//! Commands that need no cluster.

use std::{path::Path, process::Command};

use testbed::{Output, free_port, scratch};

use crate::world::flagship;

/// Runs flagship in a directory that holds `files`.
pub async fn run(arguments: &str, files: &[(&str, &str)], variables: &[(&str, &str)]) -> Output {
    run_build(flagship(), arguments, files, variables).await
}

/// Like [`run`], with any build of flagship.
pub async fn run_build(binary: &Path, arguments: &str, files: &[(&str, &str)], variables: &[(&str, &str)]) -> Output {
    let directory = scratch("cli");
    let mut command = Command::new(binary);
    files.iter().for_each(|(name, content)| std::fs::write(directory.join(name), content).unwrap());
    command.args(arguments.split(' ')).current_dir(directory).env_clear().envs(variables.iter().copied());
    Output::of(command, "").await
}

fn shown<'a>(output: &'a str, key: &str) -> Vec<&'a str> {
    let line = output.lines().find(|line| line.starts_with(&format!("{key}: "))).unwrap();
    line[key.len() + 2..].split('#').map(str::trim).collect()
}

#[tokio::test]
async fn later_sources_win_and_show_says_which_did() {
    let files = [
        ("a.yaml", "\u{feff}proxy:\r\n  member_timeout: 1s\r\n  listen: ':1'\r\nadmin: {token: hunter2}\r\nlog:\r\n"),
        ("b.toml", "\u{feff}[proxy]\r\nmember_timeout = '2s'\r\n[hub]\r\nnamespace = 'from-toml'\r\n"),
    ];
    let variables =
        [("FLAGSHIP_HUB__NAMESPACE", "from-env"), ("FLAGSHIP_LOG__LEVEL", "warn"), ("FLAGSHIP_PORT", "tcp://x")];
    let arguments = "config show --config a.yaml --config b.toml --set log.level=debug";
    let output = run(arguments, &files, &variables).await.stdout();
    assert_eq!(shown(&output, "admin.listen"), ["\"0.0.0.0:8080\"", "default"]);
    assert_eq!(shown(&output, "proxy.listen"), ["\"0.0.0.0:1\"", "a.yaml"]);
    assert_eq!(shown(&output, "proxy.member_timeout"), ["\"2s\"", "b.toml"]);
    assert_eq!(shown(&output, "hub.namespace"), ["\"from-env\"", "environment variable FLAGSHIP_HUB__NAMESPACE"]);
    assert_eq!(shown(&output, "log.level"), ["\"debug\"", "--set log.level"]);
    assert_eq!(shown(&output, "admin.token"), ["\"<hidden>\"", "a.yaml"]);
}

#[tokio::test]
async fn a_mistake_names_the_key_its_source_and_the_remedy() {
    for (config, expected) in [
        ("proxy: {lisen: ':1'}", "unknown key proxy.lisen (from c.yaml); the nearest valid key is proxy.listen"),
        ("member_timeout: 1s", "the nearest valid key is proxy.member_timeout"),
        ("proxy: {member_timeout: 5}", "bad value for proxy.member_timeout (from c.yaml): 5 is not a duration"),
        ("proxy: {enabled: maybe}", "bad value for proxy.enabled (from c.yaml): expected true or false"),
        ("log: {format: xml}", "must be one of text, json"),
        ("admin: {token: ''}", "admin.token (from c.yaml): is empty"),
        ("hub: {selector: env in prod}", "is not a label selector"),
        ("hub: {kubeconfig: missing}", "there is no such file"),
        ("log: {level: verbose}", "bad value for log.level"),
        ("proxy: {tls: {cert_file: a}}", "needs key_file beside it"),
        ("admin: {token: [hunter2]}", "bad value for admin.token"),
        ("admin: {token: hunter2", "invalid YAML"),
    ] {
        let output = run("config check --config c.yaml", &[("c.yaml", config)], &[]).await;
        assert!(output.code == Some(2) && output.err.contains(expected), "{config}: {output:?}");
        assert!(!output.err.contains("hunter2"), "{output:?}");
    }
    let from_variable = run("config check", &[], &[("FLAGSHIP_PROXY__ENABLD", "true")]).await.complaint();
    assert!(from_variable.contains("FLAGSHIP_PROXY__ENABLD); the nearest valid key is proxy.enabled"));
}

#[tokio::test]
async fn a_bad_config_stops_serve_before_any_port_is_bound() {
    // Were it to bind first, it would complain about this port instead.
    let taken = std::net::TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let output = run(&format!("serve --set admin.listen={} --set x.y=1", taken.local_addr().unwrap()), &[], &[]).await;
    assert!(output.code == Some(2) && output.err.contains("unknown key x"), "{output:?}");
}

#[tokio::test]
async fn the_version_is_printed() {
    assert_eq!(run("--version", &[], &[]).await.stdout(), format!("flagship {}\n", env!("CARGO_PKG_VERSION")));
}

#[tokio::test]
async fn the_sample_configs_are_valid_and_the_reference_has_every_key() {
    let mut output = String::new();
    for sample in [include_str!("../../config/hub.yaml"), include_str!("../../config/agent.yaml")] {
        output += &run("config show --config c.yaml", &[("c.yaml", sample)], &[]).await.stdout();
    }
    let reference = include_str!("../../docs/reference/configuration.md");
    let keys = output.lines().map(|line| line.split_once(':').unwrap().0);
    let undocumented: Vec<&str> = keys.filter(|key| !reference.contains(&format!("`{key}`"))).collect();
    assert!(output.lines().count() > 15 && undocumented.is_empty(), "{undocumented:?}");
}
