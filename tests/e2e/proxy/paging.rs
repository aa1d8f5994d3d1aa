//! What a list asks of its members, and when.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::request::Parts;
use serde_json::{Value, json};
use testbed::{Client, FakeMember, FakeReply, Reply, eventually, expect, fields};

use crate::world::{World, keys};

const PODS: &str = "/api/v1/pods";
const ONLY_FAKES: &str = "labelSelector=flagship.dev/cluster notin ($east,$west)";

fn item(number: usize) -> Value {
    json!({"metadata": {"name": format!("{number:04}")}})
}

fn number(request: &Parts, key: &str) -> Option<usize> {
    fields(request.uri.query().unwrap_or_default().as_bytes()).get(key)?.parse().ok()
}

/// The page of `count` items that an API server would answer with.
fn page_of(count: usize, request: &Parts) -> String {
    let start = number(request, "continue").unwrap_or(0);
    let end = number(request, "limit").map_or(count, |limit| count.min(start + limit));
    let mut metadata = json!({"resourceVersion": "7"});
    if end < count {
        (metadata["continue"], metadata["remainingItemCount"]) = (end.to_string().into(), (count - end).into());
    }
    let items: Value = (start..end).map(item).collect();
    format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{metadata},"items":{items}}}"#)
}

/// Registers one server under many names, and waits until all are up.
async fn add_many(world: &World, count: usize, fake: &FakeMember) {
    for number in 0..count {
        let spec = json!({"server": format!("{}/m{number:03}", fake.client.url())});
        world.add_member(&format!("m{number:03}"), spec, json!({"token": "t", "ca.crt": fake.client.ca})).await;
    }
    eventually("every member", async || {
        let metrics = world.daemon.admin("/metrics", "").await?.1;
        let up = metrics.lines().filter(|line| line.starts_with("flagship_member_up") && line.ends_with(" 1")).count();
        expect(up == count + 2, up)
    })
    .await;
}

async fn next_page(client: &Client, path: &str, previous: &Value) -> Reply {
    client.get(&format!("{path}&continue={}", previous["metadata"]["continue"].as_str().unwrap_or_default())).await
}

/// Asks each of `replicas` in turn for a page, and returns the pages' keys.
async fn pages(replicas: &[Client], path: &str) -> Vec<Vec<String>> {
    let (mut pages, mut page) = (Vec::new(), Value::Null);
    while pages.is_empty() || page["metadata"]["continue"].is_string() {
        let reply = next_page(&replicas[pages.len() % replicas.len()], path, &page).await;
        assert_eq!(reply.warnings(), "");
        page = reply.ok();
        pages.push(keys(&page));
    }
    pages
}

#[track_caller]
fn assert_distinct(pages: &[Vec<String>], count: usize) {
    let distinct: std::collections::HashSet<_> = pages.iter().flatten().collect();
    assert_eq!((pages.concat().len(), distinct.len()), (count, count));
}

#[tokio::test]
async fn a_short_list_asks_each_member_once_and_a_long_one_twice() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |request| {
        FakeReply::new(200, page_of(if request.uri.path().ends_with("/pods") { 90 } else { 5 }, request))
    })
    .await;
    add_many(&world, 30, &fake).await;
    let all = [world.all.clone()];
    assert_distinct(&pages(&all, &world.fill(&format!("/api/v1/nodes?limit=500&{ONLY_FAKES}"))).await, 150);
    assert_eq!(fake.requests().len(), 30);

    let long = pages(&all, &world.fill(&format!("{PODS}?limit=200&{ONLY_FAKES}"))).await;
    assert_distinct(&long, 2700);
    assert!(long[..13].iter().all(|page| page.len() == 200));
    assert_eq!(fake.requests().len(), 30 + 2 * 30);
}

#[tokio::test]
async fn what_is_fetched_ahead_serves_only_the_identity_that_it_was_fetched_as() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a", "b"]), world.put(&world.west, &["c", "d"]));
    let (name, other) = world.user("other");
    world.grant(&name, "clusters/*", &["get"]).await;
    let path = world.path("configmaps?limit=2");
    let first = world.all.get(&path).await.ok();

    next_page(&other, &path, &first).await.failure(403);
    next_page(&world.all.with_header("impersonate-user", &name), &path, &first).await.failure(403);
    let narrowed = next_page(&world.all, &format!("{path}&labelSelector=name=d"), &first).await;
    assert_eq!(keys(&narrowed.ok()), ["west/d"]);
    assert_eq!(keys(&next_page(&world.all, &path, &first).await.ok()), ["west/c", "west/d"]);
}

#[tokio::test]
async fn an_api_that_ignores_the_limit_and_has_no_order_loses_and_repeats_nothing() {
    let world = World::start(&[]).await;
    let other = world.spawn(&[]);
    let random = std::sync::Mutex::new(fastrand::Rng::with_seed(1));
    let fake = FakeMember::start("h2", move |request| {
        let mut items: Vec<Value> = (0..number(request, "count").unwrap()).map(item).collect();
        random.lock().unwrap().shuffle(&mut items);
        FakeReply::new(
            200,
            json!({"items": items, "kind": "PodList", "metadata": {"resourceVersion": "7"}}).to_string(),
        )
    })
    .await;
    add_many(&world, 3, &fake).await;
    other.ready().await;
    let replicas = [world.all.clone(), world.all.with_port(other.proxy_port)];
    for (count, limit) in [(3000, 500), (7, 10), (7, 7), (2, 3), (2, 1), (30, 50)] {
        for replicas in [&replicas[..1], &replicas] {
            let path = world.fill(&format!("{PODS}?count={count}&limit={limit}&{ONLY_FAKES}"));
            assert_distinct(&pages(replicas, &path).await, 3 * count);
        }
    }
}

#[tokio::test]
async fn a_reply_that_breaks_off_while_it_waits_for_its_page_is_fetched_again() {
    let world = World::start(&[]).await;
    let broken = std::sync::atomic::AtomicBool::new(false);
    let fake = FakeMember::start("h2", move |request| {
        let page = Bytes::from(page_of(40, request));
        if number(request, "continue").is_none() || broken.swap(true, std::sync::atomic::Ordering::Relaxed) {
            return FakeReply::new(200, page);
        }
        let reset = stream::once(tokio::time::sleep(Duration::from_millis(200)))
            .map(|()| Err(std::io::ErrorKind::Other.into()));
        FakeReply::streaming(200, stream::iter([Ok(page.slice(..page.len() * 2 / 3))]).chain(reset))
    })
    .await;
    add_many(&world, 1, &fake).await;
    let pages = pages(std::slice::from_ref(&world.all), &world.fill(&format!("{PODS}?limit=10&{ONLY_FAKES}"))).await;
    assert_distinct(&pages, 40);
    assert_eq!(pages.len(), 4);
}

#[tokio::test]
async fn a_caller_who_pauses_outlasts_the_patience_of_members_whose_turn_has_not_come() {
    const PATIENCE: Duration = Duration::from_secs(5);
    let world = World::start(&[]).await;
    let first_asked = std::sync::OnceLock::new();
    let large = Bytes::from(format!(r#"{{"data":"{}"}},"#, "x".repeat(40_000)));
    let fake = FakeMember::start("h2", move |request| {
        let is_first = request.uri.path().starts_with("/m000");
        let count = if is_first { 50 } else { 2 };
        let head = Bytes::from(r#"{"kind":"PodList","apiVersion":"v1","metadata":{"resourceVersion":"7"},"items":["#);
        let start = stream::iter([head]).chain(stream::repeat(large.clone()).take(count)).map(Ok);
        // Only a reply that is asked for again ends in time.
        let is_early = first_asked.get_or_init(Instant::now).elapsed() < PATIENCE;
        let end = stream::once(async move {
            if is_early && !is_first {
                tokio::time::sleep(PATIENCE).await;
                return Err(std::io::ErrorKind::TimedOut.into());
            }
            Ok("{}]}".into())
        });
        FakeReply::streaming(200, start.chain(end))
    })
    .await;
    add_many(&world, 70, &fake).await;

    let connection = world.all.connect_with_window(64 << 10).await.unwrap();
    let reply = connection.open("GET", &world.fill(&format!("{PODS}?{ONLY_FAKES}")), "").await;
    tokio::time::sleep(PATIENCE).await;
    let reply = Reply::read(reply).await.unwrap();
    assert_eq!((reply.ok()["items"].as_array().unwrap().len(), reply.warnings()), (51 + 69 * 3, String::new()));
}

#[tokio::test]
async fn a_list_at_version_zero_keeps_its_limit_and_follows_a_member_whose_cache_is_not_ready() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |request| match number(request, "limit") {
        None => FakeReply::new(429, r#"{"message":"storage is (re)initializing"}"#).with_header("retry-after", "30"),
        Some(_) => FakeReply::new(200, page_of(25, request)),
    })
    .await;
    add_many(&world, 2, &fake).await;
    let path = world.fill(&format!("{PODS}?limit=10&resourceVersion=0&{ONLY_FAKES}"));
    let pages = pages(std::slice::from_ref(&world.all), &path).await;
    assert_distinct(&pages, 50);
    assert_eq!(pages.len(), 1);
}
