//! Callers who ask too much, and members that answer nonsense.

use std::{io::Write, sync::LazyLock, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};
use testbed::{FakeMember, FakeReply, Reply, eventually, expect};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::world::{TABLE, World, change, keys, until_code, version};

#[track_caller]
fn assert_busy(reply: &Reply, words: &str) {
    assert!(reply.failure(429).contains(words) && reply.headers["retry-after"] == "1", "{reply:?}");
}

#[tokio::test]
async fn a_caller_at_a_limit_gets_429_and_nobody_else_notices() {
    let world = World::start(&["proxy.limits={requests: 2, streams: 5, connections: 8}"]).await;
    let (name, other) = world.user("other");
    tokio::join!(world.grant(&name, "clusters/*", &["get"]), world.allow_config_maps(&world.east, &name));
    let (path, watch, connection) =
        (world.path("configmaps"), world.path("configmaps?watch=1"), world.all.connect().await);

    // Each counts once for each member.
    let mut watches = vec![connection.open("GET", &watch, "").await, connection.open("GET", &watch, "").await];
    assert_busy(&connection.send("GET", &watch, "").await, "proxy.limits.streams");
    assert_busy(&world.all.with_header("impersonate-user", &name).get(&watch).await, "proxy.limits.streams");
    other.watch(&watch).await;
    watches.pop();
    world.all.watch(&watch).await;

    let endless = || stream::repeat_with(|| Ok(Bytes::from(vec![b' '; 1 << 16])));
    let fake = FakeMember::start("h2", move |request| {
        let is_endless = request.uri.path() == "/endless" || request.uri.path().ends_with("/log");
        if is_endless { FakeReply::streaming(200, endless()) } else { FakeReply::new(404, "{}") }
    })
    .await;
    let one = world.one(&world.add_fake("fake", &fake).await);
    let unread = [one.open("GET", "/endless", "").await, one.open("GET", "/endless", "").await];
    assert_busy(&world.all.get(&path).await, "proxy.limits.requests");
    other.get(&path).await.ok();
    drop(unread);
    until_code(&world.all, &path, 200).await;

    let log = world.path("pods/a/log?follow=true");
    let unread = [one.open("GET", &log, "").await, one.open("GET", &log, "").await];
    // They count once the buffers on their way are full. A list that waited meanwhile would take the room of one.
    let refused = eventually("both logs to count", async || {
        let reply = one.open("GET", &log, "").await?;
        expect(reply.status() == 429, reply.status()).map(|()| reply)
    });
    assert_busy(&Reply::read(refused.await).await.unwrap(), "proxy.limits.requests");
    assert_busy(&world.all.get(&path).await, "proxy.limits.requests");
    drop(unread);
    until_code(&world.all, &path, 200).await;

    let connections = join_all((0..9).map(|_| world.proxy.connect())).await;
    let replies =
        join_all(connections.iter().map(|connection| connection.send("GET", "/clusters/*/healthz", ""))).await;
    assert_busy(replies.iter().find(|reply| reply.code != 200).unwrap(), "proxy.limits.connections");
    other.get(&path).await.ok();
}

#[tokio::test]
async fn callers_without_a_grant_take_no_connections_from_others() {
    let world = World::start(&["proxy.limits.connections=2"]).await;
    let mut held = Vec::new();
    for number in 0..10 {
        let (_, stranger) = world.user(&format!("stranger-{}", number / 2));
        let connection = stranger.under("").connect().await;
        assert_eq!(connection.send("GET", "/healthz", "").await.code, 200);
        assert_eq!(connection.send("GET", "/clusters/*/version", "").await.code, 403);
        held.push(connection);
    }
    world.all.get("/version").await.ok();
}

#[tokio::test]
async fn a_member_that_keeps_adding_columns_is_stopped_and_the_watch_goes_on() {
    let world = World::start(&[]).await;
    let table = |round: usize, rows: Value| {
        let columns: Vec<Value> = (0..200).map(|number| json!({"name": format!("c-{round}-{number}")})).collect();
        let metadata = json!({"resourceVersion": (round + 1).to_string()});
        json!({"kind": "Table", "apiVersion": "meta.k8s.io/v1", "metadata": metadata, "columnDefinitions": columns, "rows": rows})
    };
    let fake = FakeMember::start("h2", move |request| {
        if !request.uri.query().unwrap_or_default().contains("watch") {
            return FakeReply::new(200, table(0, json!([])).to_string());
        }
        let row = |round: usize| json!([{"cells": [], "object": {"metadata": {"name": format!("round-{round}")}}}]);
        let event =
            move |round| Ok(format!("{}\n", json!({"type": "MODIFIED", "object": table(round, row(round))})).into());
        FakeReply::streaming(200, stream::iter(1..=40).map(event).chain(stream::pending()))
    })
    .await;
    world.add_fake("hostile", &fake).await;

    let mut events = world.all.with_header("accept", TABLE).watch(&world.path("configmaps?watch=1")).await;
    let mut row_of = async |name: &str| loop {
        let row = events.next_change().await["object"]["rows"][0].take();
        if row["object"]["metadata"]["name"] == name {
            return row;
        }
    };
    row_of("round-40").await;
    world.put(&world.west, &["later"]).await;
    // Name, Data and Age, the hostile member's first 200, and Cluster.
    assert_eq!(row_of("later").await["cells"].as_array().unwrap().len(), 204);
}

#[tokio::test]
async fn a_flood_of_bad_tokens_reaches_the_hub_only_as_a_trickle() {
    let world = World::start(&[]).await;
    world.all.get("/version").await.ok();
    let (started, attempt) = (std::time::Instant::now(), async |number: usize| {
        world.all.with_token(&format!("bad-{number}")).get("/version").await
    });
    let flood = stream::iter(0..600).map(attempt).buffer_unordered(40).collect::<Vec<_>>();
    let honest = async {
        // Long enough for the caller's own token to need another review.
        for _ in 0..8 {
            world.all.get("/version").await.ok();
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    };
    let (replies, ()) = tokio::join!(flood, honest);
    assert_busy(replies.iter().find(|reply| reply.code != 401).unwrap(), "refused too many");
    let asked = world.daemon.metric("flagship_proxy_hub_reviews_total{kind=\"TokenReview\"}").await.unwrap();
    assert!(asked <= 150.0 + 21.0 * started.elapsed().as_secs_f64(), "{asked}");
}

#[tokio::test]
async fn connections_that_say_nothing_are_bounded_and_huge_headers_refused() {
    let world = World::start(&[]).await;
    let established = world.all.connect().await;
    established.send("GET", "/version", "").await.ok();
    let mut slow = world.all.tls("http/1.1").await.unwrap();
    slow.write_all(b"GET /version HTTP/1.1\r\nHost: a\r\nX-Slow: ").await.unwrap();
    let mut silent = Vec::new();
    for _ in 0..600 {
        silent.push(TcpStream::connect(("127.0.0.1", world.daemon.proxy_port)).await.unwrap());
    }
    world.all.get("/version").await.ok();
    established.send("GET", "/version", "").await.ok();
    assert_eq!(slow.read(&mut [0]).await.unwrap_or(0), 0, "it is the oldest, and so is closed");
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", world.daemon.id())).unwrap().count();
    assert!(descriptors < 580, "{descriptors}");

    let padded = world.all.with_header("x-padding", &"a".repeat(130 << 10));
    assert_eq!(padded.connect().await.send("GET", "/version", "").await.code, 431);
    assert_eq!(
        world.all.try_send("PUT", &world.path("configmaps/a"), " ".repeat((3 << 20) + 1)).await.unwrap().code,
        413
    );
}

const HEAD: &str = r#"{"kind":"ConfigMapList","apiVersion":"v1","metadata":{"resourceVersion":"1"},"items":["#;

static BOMB: LazyLock<Bytes> = LazyLock::new(|| {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(format!("{HEAD}{{\"a\":\"{}", "a".repeat(20 << 20)).as_bytes()).unwrap();
    gzip.finish().unwrap().into()
});

fn faulty_list(fault: &str) -> FakeReply {
    let start = |item: &str| stream::iter([Ok(Bytes::from(format!("{HEAD}{item}")))]);
    match fault {
        "endless" => {
            FakeReply::streaming(200, start(r#"{"a":""#).chain(stream::repeat_with(|| Ok(vec![b'a'; 1 << 16].into()))))
        }
        "deep" => FakeReply::new(200, format!("{HEAD}{{\"a\":{}{}}}]}}", "[".repeat(5000), "]".repeat(5000))),
        "broken" => FakeReply::new(200, format!(r#"{HEAD}{{"metadata":{{"name":"a"}}}},{{"data":{{oops}}}}]}}"#)),
        "bomb" => FakeReply::new(200, BOMB.clone()).with_header("content-encoding", "gzip"),
        "trickle" => {
            let drops =
                stream::repeat(()).then(|()| tokio::time::sleep(Duration::from_millis(200))).map(|()| Ok(" ".into()));
            FakeReply::streaming(200, start("{").chain(drops))
        }
        _ => FakeReply::new(
            200,
            format!(
                r#"{HEAD}{{"metadata":{{"name":"a","annotations":{{"flagship.dev/clu\u0073ter":"{fault}"}}}}}}]}}"#
            ),
        ),
    }
}

#[tokio::test]
async fn a_faulty_member_spoils_only_its_own_part() {
    // Making it takes seconds, on the thread that also relays to the real servers.
    LazyLock::force(&BOMB);
    let world = World::start(&["proxy.member_timeout=8s"]).await;
    world.put(&world.west, &["good"]).await;
    let mut fakes = Vec::new();
    for fault in ["endless", "deep", "broken", "bomb", "trickle", "impostor"] {
        let claim = if fault == "impostor" { world.west.name.clone() } else { fault.to_owned() };
        fakes.push(FakeMember::start("h2", move |_| faulty_list(&claim)).await);
        world.add_fake(fault, fakes.last().unwrap()).await;
    }
    let lists = ["configmaps", "configmaps?limit=500"].map(async |target| world.all.get(&world.path(target)).await);
    for reply in join_all(lists).await {
        assert_eq!(keys(&reply.ok()), ["impostor/a", "west/good"]);
        assert_eq!(reply.warnings().matches("is left out").count(), 5, "{}", reply.warnings());
    }
}

#[tokio::test]
async fn a_fault_deep_in_a_paged_list_or_a_watch_is_named_and_the_rest_goes_on() {
    let world = World::start(&[]).await;
    world.put(&world.west, &["good"]).await;
    let fake = FakeMember::start("h2", |request| match request.uri.query().unwrap_or_default() {
        query if query.contains("watch") => {
            FakeReply::new(200, r#"{"type":"ADDED","object":{"metadata":{"resourceVersion":"2"},"data":{oops}}}"#)
        }
        query if !query.contains("continue") => {
            FakeReply::new(200, HEAD.replace(r#""1""#, r#""1","continue":"x""#) + r#"{"metadata":{"name":"a"}}]}"#)
        }
        _ => faulty_list("broken"),
    })
    .await;
    world.add_fake("broken", &fake).await;
    let (mut seen, mut warnings, mut page) = (Vec::new(), String::new(), json!({"metadata": {"continue": ""}}));
    while let Some(token) = page["metadata"]["continue"].as_str() {
        let reply = world.all.get(&world.path(&format!("configmaps?limit=500&continue={token}"))).await;
        (warnings, page) = (warnings + &reply.warnings(), reply.ok());
        seen.extend(keys(&page));
    }
    assert!(seen.contains(&"west/good".to_owned()), "{seen:?}");
    world.assert_has(&warnings, "member broken-$ns is left out");

    let mut events =
        world.all.watch(&world.path(&format!("configmaps?watch=1&resourceVersion={}", version(&page)))).await;
    world.put(&world.west, &["later"]).await;
    assert_eq!(change(&events.next_change().await), "ADDED west/later");
}

#[tokio::test]
async fn a_large_fleet_is_read_in_waves_with_nothing_missing() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |request| match request.uri.query().unwrap_or_default() {
        query if query.contains("watch") => FakeReply::streaming(200, stream::pending()),
        query if query.split('&').any(|pair| pair == "limit=1") => {
            FakeReply::new(200, HEAD.replace(r#""1""#, r#""1","continue":"x""#) + "{}]}")
        }
        _ => FakeReply::new(200, format!(r#"{HEAD}{{"metadata":{{"name":"a"}}}},{{"metadata":{{"name":"b"}}}}]}}"#)),
    })
    .await;
    let secret = json!({"token": "t", "ca.crt": fake.client.ca});
    for number in 0..140 {
        world.add_member(&format!("m{number}"), json!({"server": fake.client.url()}), secret.clone()).await;
    }
    let list = eventually("every member", async || {
        let list: Value = world.all.get(&world.path("configmaps?resourceVersion=0")).await.ok();
        expect(keys(&list).len() == 280 && list["metadata"].get("continue").is_none(), keys(&list).len()).map(|()| list)
    })
    .await;
    let mut events = world.all.watch(&world.path("configmaps?watch=1")).await;
    let mut replayed = Vec::new();
    while replayed.len() < 280 {
        replayed.push(events.next_change().await["object"].take());
    }
    assert_eq!(keys(&json!({"items": replayed})), keys(&list));
}
