//! `flagship local`.

use std::{os::unix::fs::PermissionsExt, path::Path};

use serde_json::{Value, json};
use testbed::{Client, Kubectl, Output, Process, free_port, tool};

use crate::world::{Stage, flagship};

/// A kubeconfig with a context for each name, server and user.
fn kubeconfig(contexts: &[(&str, &Client, Value)]) -> Kubectl {
    let section = |entry: &dyn Fn(&str, &Client, &Value) -> Value| -> Value {
        contexts.iter().map(|(name, server, user)| entry(name, server, user)).collect()
    };
    Kubectl::new(&json!({
        "apiVersion": "v1", "kind": "Config",
        "clusters": section(&|name, server, _| json!({"name": name, "cluster": server.kubeconfig()["clusters"][0]["cluster"]})),
        "users": section(&|name, _, user| json!({"name": name, "user": user})),
        "contexts": section(&|name, _, _| json!({"name": name, "context": {"cluster": name, "user": name}})),
    }))
}

/// In `arguments`, `KUBECTL` stands for its path.
async fn local(user: &Kubectl, arguments: &str) -> Output {
    let arguments = arguments.replace("KUBECTL", &tool("kubectl").to_string_lossy());
    Output::of(user.command(flagship(), &format!("local {arguments}")), "").await
}

/// A user whose exec plugin runs `script` in the home directory, and then prints `token`.
fn plugin(script: &str, token: &str, mode: &str) -> Value {
    let api_version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": api_version, "kind": "ExecCredential", "status": {"token": token}});
    let arguments = json!(["-ec", format!("{script}; echo '{credential}'")]);
    json!({"exec": {"apiVersion": api_version, "command": "sh", "args": arguments, "interactiveMode": mode}})
}

#[tokio::test]
async fn a_command_sees_every_context_as_the_user_and_a_dead_one_costs_a_warning() {
    let stage = Stage::new().await;
    tokio::join!(stage.put(&stage.east, &["a"]), stage.put(&stage.west, &["a"]));
    let by_certificate = stage.west.with_certificate(stage.west.ca.client("ann", "system:masters"));
    let user = kubeconfig(&[
        ("arn:aws:eks:eu-west-1:111122223333:cluster/shop", &stage.east, json!({"token": stage.east.admin_token})),
        ("admin@prod", &stage.west, by_certificate.kubeconfig()["users"][0]["user"].clone()),
        ("dead", &stage.east.with_port(free_port()), json!({"token": "t"})),
    ]);

    let listed = local(&user, &stage.fill("-- KUBECTL --context all-qualified -n $ns get configmaps -o name")).await;
    assert!(listed.err.contains("Warning: member dead is left out"), "{listed:?}");
    assert_eq!(listed.stdout(), "configmap/a@prod\nconfigmap/a@shop\n");
    let whoami = "-- KUBECTL --context prod auth whoami -o jsonpath={.status.userInfo.username}";
    assert_eq!(local(&user, whoami).await.stdout(), "ann");
    let contexts = local(&user, "--context 'arn:*' --context dea? -- KUBECTL config get-contexts -o name").await;
    assert_eq!(contexts.stdout(), "all\nall-qualified\ndead\nshop\n");
    assert_eq!(local(&user, "-- KUBECTL config current-context").await.stdout(), "all\n");

    assert_eq!(local(&user, "-- sh -c 'exit 42'").await.code, Some(42));
    assert_eq!(local(&user, "-- no-such-program").await.code, Some(127));
    assert!(local(&user, "--context nothing -- true").await.complaint().contains("no context matches"));
    assert!(!Path::new(local(&user, "-- sh -c 'printf $KUBECONFIG'").await.stdout().as_str()).exists());
}

#[tokio::test]
async fn the_written_kubeconfig_is_private_and_its_token_is_needed() {
    let stage = Stage::new().await;
    let user = kubeconfig(&[("east", &stage.east, json!({"token": stage.east.admin_token}))]);
    std::fs::write(user.home.join("notes"), "clusters: [").unwrap();
    for precious in ["kubeconfig", "notes"] {
        assert!(
            local(&user, &format!("--write-kubeconfig {precious} -- true")).await.complaint().contains("would be lost")
        );
    }

    let serving = Process::spawn("local", &mut user.command(flagship(), "local --write-kubeconfig fleet.yaml"));
    serving.logged("export KUBECONFIG=").await;
    assert_eq!(user.home.join("fleet.yaml").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let get = "--kubeconfig fleet.yaml get namespace default";
    assert!(user.run(get).await.stdout().contains("east"));
    let with_members_token = user.run(&format!("{get} --token {}", stage.east.admin_token)).await;
    assert!(with_members_token.complaint().contains("logged in"));
    assert!(user.run("--kubeconfig fleet.yaml config view --minify").await.stdout().contains("https://127.0.0.1:"));
    serving.signal("INT");
    assert!(serving.exited().await.success());
}

#[tokio::test]
async fn plugins_run_lazily_and_their_time_is_not_the_members() {
    let stage = Stage::new().await;
    let user = kubeconfig(&[
        ("slow", &stage.east, plugin("echo slow >>ran; sleep 7", &stage.east.admin_token, "Never")),
        ("other", &stage.west, plugin("echo other >>ran", &stage.west.admin_token, "Never")),
        ("broken", &stage.west, plugin("exit 3", "", "Never")),
    ]);
    let ran = || std::fs::read_to_string(user.home.join("ran")).unwrap_or_default();
    local(&user, "-- sleep 1").await.stdout();
    assert_eq!(ran(), "");
    local(&user, "-- KUBECTL --context other get namespaces").await.stdout();
    assert_eq!(ran(), "other\n");

    let merged = local(
        &user,
        "-- KUBECTL --context all-qualified get namespaces --field-selector metadata.name=default -o name",
    )
    .await;
    assert!(merged.err.contains("member broken is left out: its exec plugin sh failed"), "{merged:?}");
    assert_eq!(merged.stdout(), "namespace/default@other\nnamespace/default@slow\n");
    assert_eq!(ran().matches("slow").count(), 1);
}

#[tokio::test]
async fn whatever_kubectl_can_use_is_used() {
    let stage = Stage::new().await;
    let user = kubeconfig(&[("east", &stage.east, json!({"tokenFile": "token"}))]);
    std::fs::write(user.home.join("token"), &stage.east.admin_token).unwrap();
    let more = "contexts: [{name: hollow, context: {}}, {name: shop, context: {cluster: east, user: east, namespace: shop}}]\n\
                users: [{name: unused, user: {auth-provider: {name: gcp, config: null}, as-groups: 1}}]";
    std::fs::write(user.home.join("more"), more).unwrap();
    let mut command =
        user.command(flagship(), &format!("local -- {} get namespace default -o name", tool("kubectl").display()));
    command.current_dir("/").env(
        "KUBECONFIG",
        ["missing", "kubeconfig", "more"].map(|it| user.home.join(it).display().to_string()).join(":"),
    );
    let output = Output::of(command, "").await;
    assert!(output.err.contains("member hollow is left out"), "{output:?}");
    assert_eq!(output.stdout(), "namespace/default\n", "two contexts for one cluster make no twins");
    assert!(!user.home.join(".kube").exists(), "no cache is left behind");
}
