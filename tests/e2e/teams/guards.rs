//! `readOnly` and `deny`, against somebody who is an admin everywhere.

use serde_json::json;
use testbed::{Client, Kubectl, Output, tool, workloads};

use super::may;
use crate::world::{Stage, VIEWS, World, flagship};

/// What has to hold in any scope that is read-only and denies Secrets.
async fn check_guarded(stage: &Stage, guarded: &Client) {
    let websocket = guarded.with_header("connection", "Upgrade").with_header("upgrade", "websocket");
    for (client, method, path) in [
        (guarded, "GET", "/api/v1/secrets"),
        (guarded, "GET", "/api/v1/namespaces/$ns/secrets/key"),
        (guarded, "HEAD", "/api/v1/namespaces/$ns/secrets/key"),
        (guarded, "GET", "/api/v1/watch/namespaces/$ns/secrets"),
        (guarded, "GET", "/api/v1/watch/namespaces/$ns/secret%73/key"),
        (guarded, "GET", "/api/v1/namespaces/$ns/secrets/?watch=1"),
        (&websocket, "GET", "/api/v1/namespaces/$ns/secrets?watch=1"),
        (&websocket, "GET", "/api/v1/namespaces/$ns/pods/web/exec?command=sh&stdout=1"),
        (guarded, "GET", "/api/v1/namespaces/$ns/pods/web/attach"),
        (guarded, "GET", "/api/v1/namespaces/$ns/pods/web/proxy/"),
        (guarded, "GET", "/api/v1/namespaces/default/services/https:kubernetes:/proxy/api/v1/secrets"),
        (guarded, "GET", "/api/v1/nodes/n/proxy/pods"),
        (guarded, "POST", "/api/v1/namespaces/$ns/serviceaccounts/default/token"),
        (guarded, "POST", "/api/v1/namespaces/$ns/pods/web/eviction"),
        (guarded, "PATCH", "/api/v1/namespaces/$ns/pods/web/status"),
        (guarded, "DELETE", "/api/v1/namespaces/$ns/pods/web?dryRun=All"),
        (guarded, "DELETE", "/api/v1/namespaces/$ns/pods"),
    ] {
        let reply =
            client.try_send(method, &stage.fill(path), if method == "DELETE" { "{}" } else { "" }).await.unwrap();
        assert_eq!(reply.code, 403, "{method} {path}: {reply:?}");
    }

    let kubectl = guarded.kubectl(&stage.ns);
    assert_eq!(kubectl.run("get pods -o name").await.stdout(), "pod/web\n");
    assert!(kubectl.run("get secrets").await.complaint().contains("it denies that resource"));
    assert!(kubectl.run("delete pod web").await.complaint().contains("it is read-only"));
    let listable = kubectl.run("api-resources --verbs list -o name").await.stdout();
    assert!(listable.contains("\npods\n") && !listable.contains("\nsecrets\n"), "{listable}");
    assert_eq!(kubectl.run("api-resources --verbs delete -o name").await.stdout(), "");
    let legacy = guarded.get("/api/v1").await.ok();
    let verbs = |name: &str| {
        legacy["resources"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()["verbs"].clone()
    };
    assert_eq!(
        [verbs("pods"), verbs("secrets"), verbs("pods/exec")],
        [json!(["get", "list", "watch"]), json!([]), json!([])]
    );

    for (question, answer) in [
        ("list pods", "yes"),
        ("get pods --subresource log", "yes"),
        ("get /version", "yes"),
        ("get secrets", "no"),
        ("delete pods", "no"),
        ("get pods --subresource exec", "no"),
        ("get nodes --subresource proxy", "no"),
        ("list '*'", "no"),
        ("put /debug/flags/v", "no"),
    ] {
        assert!(kubectl.run(&format!("auth can-i {question}")).await.out.starts_with(answer), "{question}");
    }
    assert!(!may(guarded, json!({"verb": "watch", "resource": "secrets"})).await);
    let rules = kubectl.run("auth can-i --list").await;
    assert!(
        rules.err.contains("incomplete") && rules.out.contains("[get list watch]") && !rules.out.contains("delete"),
        "{rules:?}"
    );
}

async fn prepare(stage: &Stage) {
    stage.east.create(&stage.path("secrets"), &json!({"metadata": {"name": "key"}, "stringData": {"a": "b"}})).await;
    workloads::running_pod(&stage.east, &stage.ns, "web", "web").await;
}

#[tokio::test]
async fn a_guarded_view_holds_on_every_path_and_ends_open_watches() {
    let world = World::start(&[]).await;
    prepare(&world).await;
    // The same members' discovery is in the cache already, without a guard.
    assert!(
        world.all.kubectl(&world.ns).run("api-resources --verbs delete -o name").await.stdout().contains("secrets")
    );
    check_guarded(&world, &world.view("safe", json!({"readOnly": true, "deny": ["secrets"]})).await).await;

    let view = world.view("later", json!({"deny": ["configmaps"]})).await;
    view.patch(&world.path("secrets/key"), &json!({"metadata": {"labels": {"a": "b"}}})).await;
    let watch = view.watch(&world.path("secrets?watch=1")).await;
    world.hub.patch(&world.fill(&format!("{VIEWS}/later-$ns")), &json!({"spec": {"deny": ["secrets"]}})).await;
    assert_eq!(watch.rest().await.last().unwrap()["object"]["code"], 403);
    let misspelt = json!({"spec": {"deny": ["Secrets"]}});
    world.hub.send("PATCH", &world.fill(&format!("{VIEWS}/later-$ns")), &misspelt).await.failure(422);
}

#[tokio::test]
async fn local_guards_every_context() {
    let stage = Stage::new().await;
    prepare(&stage).await;
    let user = Kubectl::with_contexts(&[("east", &stage.east), ("west", &stage.west)], &stage.ns);
    let local = |arguments: &str| user.command(flagship(), &format!("local --read-only --deny secrets {arguments}"));
    let refused = Output::of(local(&format!("-- {} --context east get secrets", tool("kubectl").display())), "").await;
    assert!(refused.complaint().contains("Forbidden"));
    assert_eq!(Output::of(local("--deny Pods -- true"), "").await.code, Some(2));

    let served = testbed::Process::spawn("flagship", &mut local("--write-kubeconfig fleet"));
    served.logged("export KUBECONFIG").await;
    let written: serde_json::Value =
        serde_saphyr::from_str(&std::fs::read_to_string(user.home.join("fleet")).unwrap()).unwrap();
    let cluster = &written["clusters"][0]["cluster"];
    let port = cluster["server"].as_str().unwrap().parse::<http::Uri>().unwrap().port_u16().unwrap();
    let proxy = Client::new(port, &testbed::unbase64(&cluster["certificate-authority-data"]));
    let proxy = proxy.with_token(written["users"][0]["user"]["token"].as_str().unwrap());
    for scope in ["/clusters/east", "/clusters/*"] {
        check_guarded(&stage, &proxy.under(scope)).await;
    }
}
