//! The memory budget: who is refused, who is still served, and that everything comes back.

use bytes::Bytes;
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use testbed::{FakeMember, FakeReply, Reply, eventually, expect};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{World, keys};

const SMALLEST_BUDGET: &str = "memory.budget=64Mi";
const RESERVED: &str = "flagship_memory_reserved_bytes";

/// Waits until nothing is reserved but for two connections: a caller's, and that of an agent with a tunnel.
async fn until_returned(world: &World) {
    eventually("the memory to be returned", async || {
        let reserved = world.daemon.metric(RESERVED).await.unwrap();
        expect(reserved < 150_000.0, reserved)
    })
    .await;
}

/// A member whose every object takes a megabyte, and whose lists have three.
async fn large_objects() -> FakeMember {
    let object = Bytes::from(json!({"metadata": {"name": "large"}, "data": {"a": "a".repeat(1 << 20)}}).to_string());
    FakeMember::start("h2", move |request| {
        if !request.uri.path().ends_with("configmaps") {
            return FakeReply::new(200, object.clone());
        }
        let head =
            Bytes::from(r#"{"kind":"ConfigMapList","apiVersion":"v1","metadata":{"resourceVersion":"1"},"items":["#);
        let parts = [head, object.clone(), ",".into(), object.clone(), ",".into(), object.clone(), "]}".into()];
        FakeReply::streaming(200, stream::iter(parts).map(Ok))
    })
    .await
}

#[tokio::test]
async fn a_caller_who_reads_nothing_is_refused_and_another_is_served() {
    let world = World::start(&[SMALLEST_BUDGET]).await;
    let fake = large_objects().await;
    let path = world.path(&format!("configmaps/large@{}", world.add_fake("large", &fake).await));
    let (name, other) = world.user("other");
    world.grant(&name, "clusters/*", &["get"]).await;

    let greedy = world.all.connect_with_window(1024).await.unwrap();
    let replies = join_all((0..100).map(|_| greedy.open("GET", &path, ""))).await;
    let (unread, mut refused): (Vec<_>, Vec<_>) = replies.into_iter().partition(|reply| reply.status() == 200);
    assert!((10..64).contains(&unread.len()), "{} replies of a megabyte", unread.len());
    assert!(refused.iter().all(|reply| reply.status() == 429 && reply.headers()["retry-after"] == "1"));
    assert!(Reply::read(refused.remove(0)).await.unwrap().failure(429).contains("memory.budget"));

    assert!(other.get(&path).await.ok()["data"]["a"].as_str().unwrap().len() == 1 << 20);
    drop((greedy, unread, refused));
    until_returned(&world).await;
}

#[tokio::test]
async fn a_reply_that_is_finished_but_unread_stays_charged() {
    let world = World::start(&[]).await;
    let connection = world.all.connect_with_window(1).await.unwrap();
    let unread = connection.open("GET", &world.path("configmaps"), "").await;
    world.daemon.logged("verb=\"list\"").await;
    assert!(world.daemon.metric(RESERVED).await.unwrap() > 1e6);
    assert_eq!(Reply::read(unread).await.unwrap().ok()["kind"], "ConfigMapList");
    until_returned(&world).await;
}

#[tokio::test]
async fn lists_that_do_not_fit_together_take_turns_and_all_succeed() {
    let world = World::start(&[SMALLEST_BUDGET, "proxy.limits.requests=24"]).await;
    let fake = large_objects().await;
    for number in 0..6 {
        world.add_fake(&format!("large-{number}"), &fake).await;
    }
    let path = world.path("configmaps");
    for reply in join_all((0..8).map(|_| world.all.get(&path))).await {
        assert_eq!((keys(&reply.ok()).len(), reply.warnings()), (18, String::new()));
    }
    until_returned(&world).await;
}

#[tokio::test]
async fn a_body_is_read_only_for_a_write_and_parsed_only_if_its_tree_is_small() {
    let world = World::start(&[]).await;
    world.put(&world.west, &["a"]).await;
    let path = world.path(&format!("configmaps/a@{}", world.west.name));
    let crafted = format!("[{}0]", r#"{"":0},"#.repeat(100_000));
    let connection = world.all.connect().await;

    assert_eq!(connection.send("GET", &path, crafted.clone()).await.ok()["kind"], "ConfigMap");
    assert!(connection.send("PATCH", &path, crafted.clone()).await.failure(413).contains("/clusters/NAME"));
    let yaml = world.all.with_header("content-type", "application/apply-patch+yaml").connect().await;
    assert!(matches!(yaml.send("PATCH", &path, "- {a: 0}\n".repeat(80_000)).await.code, 400 | 413));
    let review = connection.send("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", crafted).await;
    assert!(review.failure(413).contains("65536 bytes"));
    drop((connection, yaml));
    until_returned(&world).await;
}

#[tokio::test]
async fn unfinished_uploads_are_charged_and_refused() {
    let world = World::start(&[SMALLEST_BUDGET]).await;
    let path = world.path(&format!("configmaps/a@{}", world.west.name));
    let token = &world.hub.admin_token;
    let head = format!(
        "PUT /clusters/*{path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: 3000000\r\n\r\n"
    );
    let upload = async |_| {
        let mut socket = world.all.tls("http/1.1").await.unwrap();
        // A refusal closes the connection under the upload.
        drop(socket.write_all(&[head.as_bytes(), &vec![b' '; 2_900_000]].concat()).await);
        drop(socket.read(&mut [0]).await);
    };
    let mut uploads = stream::iter(0..30).map(upload).buffer_unordered(30);
    assert_eq!(uploads.by_ref().take(10).count().await, 10, "these have been refused");
    assert!(world.daemon.metric(RESERVED).await.unwrap() > 5e6);
    assert!(world.daemon.metric("flagship_memory_refusals_total").await.unwrap() >= 10.0);
    drop(uploads);
    until_returned(&world).await;
}
