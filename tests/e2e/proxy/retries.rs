//! Members that shed connections or load, and URLs that no member could be sent.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use serde_json::{Value, json};
use testbed::{Cluster, Etcd, FakeMember, FakeReply, Relay, shedding};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{World, keys};

#[tokio::test]
async fn requests_that_cross_a_goaway_are_sent_again_and_no_write_is_applied_twice() {
    let etcd = Etcd::start();
    let (world, server) = tokio::join!(World::start(&[]), Cluster::start("shedding", &etcd, &["--goaway-chance=0.02"]));
    let relay = Relay::distant(server.port, Duration::from_millis(20)).await;
    let secret = json!({"token": server.prepare_as_member().await, "ca.crt": server.ca.pem()});
    let name = world.add_member("shedding", json!({"server": server.with_port(relay.port).url()}), secret).await;
    world.reason(&name, "Connected").await;

    let outcome = shedding::read_and_write(&world.one(&name), &server, 16, 20).await;
    assert!(outcome.failures.is_empty() && outcome.applied_twice == 0, "{:?}", outcome.failures);
    assert!(relay.connections() > 3, "the server has shed no connections");
}

#[tokio::test]
async fn a_busy_member_is_asked_again_if_there_is_time_and_else_its_retry_after_is_passed_on() {
    let world = World::start(&[]).await;
    let asked = AtomicUsize::new(0);
    let fake = FakeMember::start("h2", move |request| {
        let busy = |seconds| FakeReply::new(429, r#"{"details":{"kind":"x"}}"#).with_header("retry-after", seconds);
        match request.uri.path().rsplit('/').next() {
            Some("configmaps") if asked.fetch_add(1, Relaxed).is_multiple_of(2) => busy("1"),
            Some("configmaps") => FakeReply::new(200, r#"{"items":[{"metadata":{"name":"a"}}]}"#),
            _ => busy("45"),
        }
    })
    .await;
    world.add_fake("busy", &fake).await;
    let strict = world.view("strict", json!({"onMemberFailure": "Fail"})).await;
    for target in ["configmaps", "configmaps?limit=500", "configmaps?limit=500&resourceVersion=0"] {
        assert_eq!(keys(&strict.get(&world.path(target)).await.ok()), ["busy/a"]);
    }

    world.assert_has(&world.all.get(&world.path("secrets")).await.warnings(), "member busy-$ns is left out");
    let write = world.all.send("DELETE", &world.path("secrets/a"), &Value::Null).await;
    for refusal in [strict.get(&world.path("secrets")).await, strict.get(&world.path("secrets?watch=1")).await, write] {
        refusal.failure(503);
        assert_eq!(refusal.headers["retry-after"], "45");
    }
    assert_eq!(fake.requests().len(), 2 * 3 + 4);
}

#[tokio::test]
async fn a_url_that_is_too_long_is_refused_at_once_with_the_reason() {
    let world = World::start(&[]).await;
    let selector = |bytes: usize| format!("a in ({})", vec!["x".repeat(57); bytes / 60].join(","));
    let kubectl = world.all.kubectl(&world.ns);
    kubectl.run(&format!("get configmaps -l '{}'", selector(60_000))).await.stdout();
    let complaint = kubectl.run(&format!("get configmaps -l '{}'", selector(100_000))).await.complaint();
    assert!(complaint.contains("the URL is longer than 64 KiB"), "{}", &complaint[..300]);

    let mut socket = world.all.tls("http/1.1").await.unwrap();
    socket.write_all(format!("GET /?{} HTTP/1.1\r\nHost: a\r\n\r\n", "x".repeat(70_000)).as_bytes()).await.unwrap();
    let mut reply = String::new();
    drop(socket.read_to_string(&mut reply).await);
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    let status: Value = serde_json::from_str(body).unwrap();
    assert!(head.starts_with("HTTP/1.1 414") && status["kind"] == "Status" && status["code"] == 414, "{reply}");
}
