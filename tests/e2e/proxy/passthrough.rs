//! `/clusters/NAME`.

use serde_json::json;
use testbed::{FakeMember, FakeReply};

use crate::world::{World, keys};

#[tokio::test]
async fn every_verb_reaches_one_member_and_its_reply_is_unchanged() {
    let world = World::start(&[]).await;
    let (east, path) = (world.one(&world.east.name), world.path("configmaps"));
    let (kubectl, mut watch) =
        (east.kubectl(&world.ns), east.watch(&format!("{path}?watch=1&resourceVersion=0")).await);
    kubectl.run("create configmap a --from-literal k=1").await.stdout();
    kubectl.run("label configmap a x=y").await.stdout();
    let replacement = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"k": "2"}});
    kubectl.run_with_input("replace -f -", &replacement.to_string()).await.stdout();

    for accept in ["application/json", "application/yaml", "application/vnd.kubernetes.protobuf"] {
        let get = async |client: &testbed::Client| client.with_header("accept", accept).get(&format!("{path}/a")).await;
        let (proxied, direct) = (get(&east).await, get(&world.east).await);
        assert_eq!((proxied.code, &proxied.body), (200, &direct.body));
        assert_eq!(proxied.headers["content-type"], direct.headers["content-type"]);
    }
    east.delete(&path).await;
    for expected in ["ADDED", "MODIFIED", "MODIFIED", "DELETED"] {
        assert_eq!(watch.next().await["type"], expected);
    }
    assert_eq!(world.west.get(&path).await.ok()["items"], json!([]));
    assert!(kubectl.run("get --raw /metrics").await.stdout().contains("apiserver_request_total"));
}

#[tokio::test]
async fn karmadas_urls_work_for_one_member_and_for_all() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]));
    let under = |name: &str| world.proxy.under(&format!("/apis/cluster.karmada.io/v1alpha1/clusters/{name}/proxy"));
    assert_eq!(under(&world.west.name).kubectl(&world.ns).run("get cm -o name").await.stdout(), "configmap/b\n");
    assert_eq!(under("*").kubectl(&world.ns).run("get cm -o name").await.stdout(), "configmap/a\nconfigmap/b\n");
    assert_eq!(keys(&under("%2A").get(&world.path("configmaps")).await.ok()), ["east/a", "west/b"]);
    assert!(world.proxy.get("/api/v1/pods").await.failure(404).contains("/clusters/NAME"));
}

#[tokio::test]
async fn retry_after_is_passed_on_and_a_write_is_sent_once() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |_| FakeReply::new(429, "slow down").with_header("retry-after", "7")).await;
    let name = world.add_fake("busy", &fake).await;
    let reply = world.one(&name).send("POST", &world.path("pods"), &json!({})).await;
    assert_eq!((reply.code, reply.headers["retry-after"].to_str().unwrap()), (429, "7"));
    assert_eq!(fake.requests().len(), 1);

    let merged = world.all.get(&world.path(&format!("pods?labelSelector=flagship.dev/cluster={name}"))).await;
    merged.failure(429);
    assert_eq!(merged.headers["retry-after"], "7");
}
