//! What an informer's first sync costs, and what its watch costs while it is idle.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use testbed::{FakeMember, FakeReply, eventually, expect};

use crate::world::World;

const WATCH_LIST: &str = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

#[tokio::test]
async fn the_first_sync_is_compressed_on_both_legs_and_later_events_come_at_once() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |request| match request.uri.query().unwrap_or_default() {
        query if query.contains("watch=") => FakeReply::streaming(200, stream::pending()),
        _ => FakeReply::new(200, r#"{"items":[],"metadata":{"resourceVersion":"1"}}"#),
    })
    .await;
    world.add_fake("fake", &fake).await;
    let text = "large enough for the member to compress ".repeat(10_000);
    world.east.create(&world.path("configmaps"), &json!({"metadata": {"name": "a"}, "data": {"x": text}})).await;
    let path = world.path(&format!("configmaps?{WATCH_LIST}"));

    let zipped = world.all.with_header("accept-encoding", "gzip").get(&format!("{path}&timeoutSeconds=3")).await;
    let events = std::io::read_to_string(flate2::read::GzDecoder::new(&zipped.body[..])).unwrap();
    assert!(events.contains(&text) && events.contains("initial-events-end") && zipped.body.len() < text.len() / 20);
    assert_eq!(fake.requests()[0].headers["accept-encoding"], "gzip");

    // Go's decoder is the one that has to hand each event over without waiting for more.
    let kubectl = world.all.kubectl(&world.ns).spawn(&format!("get --raw '{path}'"));
    kubectl.logged("initial-events-end").await;
    for name in ["later", "last"] {
        world.put(&world.west, &[name]).await;
        kubectl.logged(&format!(r#""name":"{name}""#)).await;
    }
}

#[tokio::test]
async fn a_member_that_fails_in_mid_replay_gives_no_410_which_clients_would_retry_without_a_pause() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |_| {
        let start = format!(r#"{{"items":[{}"#, r#"{"metadata":{"name":"a"}},"#.repeat(2000));
        let reset = stream::once(tokio::time::sleep(Duration::from_millis(500)))
            .map(|()| Err(std::io::ErrorKind::Other.into()));
        FakeReply::streaming(200, stream::iter([Ok(start.into())]).chain(reset))
    })
    .await;
    world.add_fake("dying", &fake).await;
    let events = world.all.watch(&world.path(&format!("configmaps?{WATCH_LIST}"))).await.rest().await;
    let status = &events.last().unwrap()["object"];
    assert_eq!((&status["code"], &status["details"]["retryAfterSeconds"]), (&json!(503), &json!(1)), "{status}");
    world.assert_has(status["message"].as_str().unwrap(), "dying-$ns");
}

#[tokio::test]
async fn watches_of_a_kind_that_a_member_lacks_share_one_check() {
    let world = World::start(&[]).await;
    let lacking = FakeMember::start("h2", |_| FakeReply::new(404, "404 page not found")).await;
    world.add_fake("lacking", &lacking).await;
    let path = world.path("configmaps?watch=1");
    let _watches = join_all((0..10).map(|_| world.all.watch(&path))).await;
    assert_eq!(lacking.requests().len(), 10);
    eventually("a check", async || expect(lacking.requests().len() > 10, "none")).await;
    crate::world::linger().await;
    assert_eq!(lacking.requests().len(), 11);
}
