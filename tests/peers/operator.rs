//! One controller-runtime operator, from `operator/`, on a view of two members.

use std::path::Path;

use serde_json::json;
use testbed::{Cluster, Daemon, Etcd, Process, base64, eventually, expect};

const NAMESPACE: &str = "flagship-system";
const WIDGETS: &str = "/apis/operator.example/v1/namespaces/shop/widgets";
const SECRET: &str = "/api/v1/namespaces/shop/secrets/web-credentials";

#[tokio::test]
#[ignore = "needs the operator, which is built with Go: make test-peers"]
async fn one_operator_serves_twins_on_two_members() {
    let (flagship, etcd) = (Path::new(env!("CARGO_BIN_EXE_flagship")), Etcd::start());
    let start = |name| Cluster::start(name, &etcd, &[]);
    let (hub, east, west) = tokio::join!(start("hub"), start("east"), start("west"));
    let token = hub.prepare_as_hub(flagship).await;
    let members = [("east", &east, "red"), ("west", &west, "blue")];
    for (name, member, colour) in members {
        hub.register(NAMESPACE, json!({"name": name}), member, &member.prepare_as_member().await).await;
        member.install_schemaless_crd("operator.example/v1/Widget", "Namespaced", true).await;
        member.create_namespace("shop").await;
        let widget = json!({"apiVersion": "operator.example/v1", "kind": "Widget", "metadata": {"name": "web"}, "spec": {"colour": colour}});
        member.create(WIDGETS, &widget).await;
    }
    hub.apply(
        "{apiVersion: flagship.dev/v1alpha1, kind: ClusterView, metadata: {name: fleet},
          spec: {names: QualifiedNamespaces, onMemberFailure: Fail}}",
    )
    .await;
    let daemon = Daemon::spawn(flagship, &hub.with_token(&token), NAMESPACE, &["proxy.member_timeout=20s"]);
    daemon.ready().await;
    let view = daemon.client(&hub).await.under("/views/fleet");
    eventually("the view", async || expect(view.get(WIDGETS).await.code == 200, "not served")).await;
    let program = Path::new(&std::env::var_os("FLAGSHIP_PEERS").unwrap()).join("widget-operator");
    let operator = Process::spawn("operator", &mut view.kubectl("default").command(program, ""));

    let web = format!("{WIDGETS}/web");
    for (_, member, colour) in members {
        let widget = member.until(&web, |widget| widget["status"]["colour"] == colour).await;
        let secret = member.get(SECRET).await.ok();
        let owner = &secret["metadata"]["ownerReferences"][0];
        assert_eq!((&owner["name"], &owner["uid"]), (&json!("web"), &widget["metadata"]["uid"]));
        assert_eq!(secret["data"]["colour"], base64(colour));
        member.event("shop", "web", "Provided").await;
    }

    // Only `Owns()` can notice the first, and only a second pass that accepts the owner can do the second.
    west.delete(SECRET).await;
    west.until(SECRET, |secret| secret["data"]["colour"] == base64("blue")).await;
    east.patch(&web, &json!({"spec": {"colour": "green"}})).await;
    east.until(SECRET, |secret| secret["data"]["colour"] == base64("green")).await;
    for (name, member, _) in members {
        let stored = member.kubectl("shop").run("get widgets,secrets,events -o yaml").await.stdout();
        assert!(!stored.contains(&format!("@{name}")) && stored.contains("operator.example/cleanup"), "{stored}");
    }
    east.delete(&web).await;
    east.until_gone(&web).await;
    assert_eq!(west.get(&web).await.ok()["status"]["colour"], "blue");
    assert!(!operator.log().contains("already owned"), "{}", operator.log());
}
