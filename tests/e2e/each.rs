//! `flagship each` and `flagship local --each`.

use std::path::Path;

use serde_json::{Value, json};
use testbed::{Kubectl, Output, Process, eventually, expect, tool};

use crate::world::{MEMBERS, Stage, World, flagship, keys};

const MANIFEST: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}";

/// Runs flagship. In `arguments`, `KUBECTL` stands for its path.
async fn run(user: &Kubectl, arguments: &str, input: &str) -> Output {
    Output::of(user.command(flagship(), &arguments.replace("KUBECTL", &tool("kubectl").to_string_lossy())), input).await
}

fn results(output: &Output) -> Vec<String> {
    let reports: Vec<Value> = serde_json::from_str(&output.out).unwrap_or_else(|_| panic!("{output:?}"));
    reports.iter().map(|report| report["result"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_manifest_reaches_the_chosen_members_and_each_line_names_its_own() {
    let world = World::start(&[]).await;
    let user = world.all.kubectl(&world.ns);
    let listed = async || keys(&world.all.get(&world.path("configmaps")).await.ok());
    let applied =
        run(&user, &world.fill("each -l test,flagship.dev/cluster!=$east -- KUBECTL apply -f -"), MANIFEST).await;
    assert_eq!((&*applied.out, &*applied.err), (&*world.fill("$west | configmap/settings created\n"), "1 succeeded\n"));
    assert_eq!(listed().await, ["west/settings"]);

    let differing = run(&user, "each -- KUBECTL diff -f -", MANIFEST).await;
    assert_eq!(differing.code, Some(1));
    world.assert_has(&differing.err, "failed: $east: exit status 1\n1 succeeded, 1 failed");
    world.view("eastern", json!({"selector": {"matchLabels": {"member": world.east.name}}})).await;
    run(&user, &world.fill("each --view eastern-$ns -- KUBECTL apply -f -"), MANIFEST).await.stdout();
    assert_eq!(listed().await, ["east/settings", "west/settings"]);

    let contexts = run(&user, "each -o json -- KUBECTL config get-contexts -o name", "").await.stdout();
    let report = &serde_json::from_str::<Value>(&contexts).unwrap()[1];
    assert_eq!((&report["member"], &report["stdout"]), (&json!(world.west.name), &json!(world.fill("$west\n"))));
    assert!(run(&user, "each -l env=none -- true", "").await.complaint().contains("no member is selected"));
    assert!(run(&user, "each -- no-such-program", "").await.complaint().contains("cannot run no-such-program"));
}

#[tokio::test]
async fn it_runs_as_the_caller_and_a_member_that_is_down_fails_it_until_it_is_suspended() {
    let world = World::start(&[]).await;
    let (name, client) = world.user("ann");
    for scope in ["clusters/*", "clusters/$east", "clusters/$west"] {
        world.grant(&name, &world.fill(scope), &["get", "create"]).await;
    }
    let user = client.kubectl(&world.ns);
    let seen = run(&user, "each -- KUBECTL auth whoami -o jsonpath={.status.userInfo.username}", "").await.stdout();
    assert_eq!(seen.matches(&format!(" | {name}\n")).count(), 2, "{seen}");

    world.lose(&world.west).await;
    let output = run(&user, "each -o json -- true", "").await;
    assert_eq!((output.code, results(&output)), (Some(1), vec!["succeeded".to_owned(), "unreachable".to_owned()]));
    world.assert_has(&output.err, "unreachable: $west: ");
    world.hub.patch(&format!("{MEMBERS}/{}", world.west.name), &json!({"spec": {"suspended": true}})).await;
    eventually("west to be left out", async || run(&user, "each -- true", "").await.succeeded()).await;
}

#[tokio::test]
async fn the_pace_is_bounded_and_a_failure_can_spare_the_others() {
    let world = World::start(&[]).await;
    let user = world.all.kubectl(&world.ns);
    let fails_on_east = world.fill("-o json -- sh -c 'test $FLAGSHIP_MEMBER != $east'");
    for (flags, second) in [("", "succeeded"), ("--canary 1", "skipped"), ("--parallel 1 --fail-fast", "skipped")] {
        let output = run(&user, &format!("each {flags} {fails_on_east}"), "").await;
        assert_eq!((output.code, results(&output)), (Some(1), vec!["failed".to_owned(), second.to_owned()]), "{flags}");
    }
    run(&user, "each --parallel 1 -- sh -ec 'mkdir lock; sleep 0.3; rmdir lock'", "").await.stdout();
    let waits_for_both = "touch started-$FLAGSHIP_MEMBER; until [ $(ls started-* | wc -l) = 2 ]; do sleep 0.1; done";
    run(&user, &format!("each -- sh -c '{waits_for_both}'"), "").await.stdout();

    let in_terminal =
        user.command("script", &format!("-qec '{} each -- cat /dev/tty' /dev/null", flagship().display()));
    let on_terminal = Output::of(in_terminal, "").await.out;
    assert!(on_terminal.contains("it has asked for the terminal"), "{on_terminal:?}");
    assert!(on_terminal.contains("[1/2] running on"), "{on_terminal:?}");
}

#[tokio::test]
async fn an_interrupt_stops_the_commands_and_what_they_have_started() {
    let world = World::start(&[]).await;
    let user = world.all.kubectl(&world.ns);
    let script = "sleep 600 & echo $! $KUBECONFIG >state; echo running; wait";
    let each = Process::spawn("each", &mut user.command(flagship(), &format!("each --parallel 1 -- sh -c '{script}'")));
    each.logged("running").await;
    each.signal("INT");
    assert_eq!(each.exited().await.code(), Some(130));
    world.assert_has(&each.log(), "skipped: $west");
    let state = std::fs::read_to_string(user.home.join("state")).unwrap();
    let (sleeper, kubeconfig) = state.trim().split_once(' ').unwrap();
    assert!(!Path::new(kubeconfig).exists());
    eventually("the grandchild to end", async || {
        let status = std::fs::read_to_string(format!("/proc/{sleeper}/stat")).unwrap_or_default();
        expect(status.is_empty() || status.contains(") Z "), status)
    })
    .await;
}

#[tokio::test]
async fn without_a_hub_it_reaches_every_context_that_is_not_left_out() {
    let stage = Stage::new().await;
    let dead = stage.east.with_port(testbed::free_port());
    let user =
        Kubectl::with_contexts(&[("admin@east", &stage.east), ("west", &stage.west), ("kind-stale", &dead)], &stage.ns);
    let apply = "--each -- KUBECTL apply -f -";
    let complaint = run(&user, &format!("local {apply}"), MANIFEST).await.complaint();
    assert!(complaint.contains("unreachable: kind-stale") && complaint.contains("2 succeeded"), "{complaint}");
    let again = run(&user, &format!("local --exclude 'kind-*' --exclude west {apply}"), MANIFEST).await.stdout();
    assert!(again.starts_with("east | configmap/settings ") && again.lines().count() == 1, "{again}");
    assert!(run(&user, &format!("local --exclude wset {apply}"), "").await.complaint().contains("no context matches"));

    user.run("config set-context west-too --cluster west --user west").await.stdout();
    assert_eq!(
        run(&user, "local --exclude 'kind-*' --exclude west --each -- echo ran", "").await.stdout(),
        "east | ran\n"
    );

    // The views have the current context's namespace, and a member goes by its own name too.
    let listed = run(&user, "local --context east --context west -- KUBECTL get configmaps -o name", "").await.stdout();
    assert_eq!(listed, "configmap/settings\nconfigmap/settings\n");
}
