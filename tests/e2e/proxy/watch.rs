//! Merged watches.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures::StreamExt;
use serde_json::{Value, json};
use testbed::{Client, Events, FakeMember, FakeReply, eventually, expect};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use crate::world::{MEMBERS, TABLE, World, change, key, keys, version};

const WATCH_LIST: &str = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

async fn watch(world: &World, client: &Client, query: &str) -> Events {
    client.watch(&world.path(&format!("configmaps?watch=1&{query}"))).await
}

/// A watch with bookmarks, from a list made now.
async fn watch_from_now(world: &World, client: &Client) -> Events {
    let now = version(&client.get(&world.path("configmaps")).await.ok());
    watch(world, client, &format!("allowWatchBookmarks=true&resourceVersion={now}")).await
}

/// The next `count` changes, sorted, since members' events interleave in any order.
async fn changes(events: &mut Events, count: usize) -> Vec<String> {
    let mut changes = Vec::new();
    while changes.len() < count {
        changes.push(change(&events.next_change().await));
    }
    changes.sort();
    changes
}

async fn error_code(events: Events) -> Value {
    let last = events.rest().await.pop().expect("no event");
    assert_eq!((&last["type"], &last["object"]["kind"]), (&json!("ERROR"), &json!("Status")), "{last}");
    last["object"]["code"].clone()
}

/// Reads bookmarks until one names exactly these members as missing.
async fn until_missing(events: &mut Events, members: Option<&str>) -> Value {
    loop {
        let event = events.next().await;
        assert_eq!(event["type"], "BOOKMARK", "{event}");
        if event["object"]["metadata"]["annotations"]["flagship.dev/missing-clusters"].as_str() == members {
            return event;
        }
    }
}

#[tokio::test]
async fn every_event_resumes_on_another_replica_with_no_gap_and_no_duplicate() {
    let mut world = World::start(&[]).await;
    world.put(&world.east, &["listed"]).await;
    let listed = version(&world.all.get(&world.path("configmaps?limit=500")).await.ok());
    tokio::join!(world.put(&world.east, &["a", "b"]), world.put(&world.west, &["a", "c"]));
    world.west.delete(&world.path("configmaps/a")).await;
    let mut first = watch(&world, &world.all, &format!("resourceVersion={listed}")).await;
    let mut events = Vec::new();
    for _ in 0..5 {
        events.push(first.next().await);
    }
    let sorted = |events: &[Value]| {
        let mut changes: Vec<String> = events.iter().map(change).collect();
        changes.sort();
        changes
    };
    assert_eq!(sorted(&events), ["ADDED east/a", "ADDED east/b", "ADDED west/a", "ADDED west/c", "DELETED west/a"]);

    let other = world.spawn(&[]);
    tokio::join!(other.ready(), world.daemon.restart());
    tokio::join!(world.until_east_is_up(&other), world.until_east_is_up(&world.daemon));
    for (index, event) in events.iter().enumerate() {
        let replica = if index % 2 == 0 { world.all.with_port(other.proxy_port) } else { world.all.clone() };
        let query = format!("timeoutSeconds=2&resourceVersion={}", version(&event["object"]));
        assert_eq!(sorted(&watch(&world, &replica, &query).await.rest().await), sorted(&events[index + 1..]));
    }
}

#[tokio::test]
async fn a_version_that_cannot_be_honoured_gives_410() {
    let world = World::start_without_tunnel(&[]).await;
    world.put(&world.east, &["a", "b"]).await;
    let initial = watch(&world, &world.all, "").await.next().await;
    let listed = version(&world.all.get(&world.path("configmaps")).await.ok());
    for unusable in [&version(&initial["object"]), "12345", &listed[..listed.len() - 3]] {
        assert_eq!(error_code(watch(&world, &world.all, &format!("resourceVersion={unusable}")).await).await, 410);
    }

    // The same name and address, but another cluster behind them.
    let open = watch(&world, &world.all, &format!("resourceVersion={listed}")).await;
    let secret = json!({"stringData": {"token": world.west.token, "ca.crt": world.west.ca.pem()}});
    world.hub.patch(&world.fill(&world.path("secrets/$east")), &secret).await;
    world.east.relay.redirect(world.west.port);
    assert_eq!(error_code(open).await, 410);
    assert_eq!(error_code(watch(&world, &world.all, &format!("resourceVersion={listed}")).await).await, 410);
}

#[tokio::test]
async fn watch_list_ends_with_one_bookmark_though_a_member_lacks_it() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a", "b"]), world.put(&world.west, &["c"]));
    world.west.get(&world.path(&format!("configmaps?watch=1&{WATCH_LIST}"))).await.failure(422);
    let as_metadata = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
    for (accept, kind) in [("application/json", "ConfigMap"), (as_metadata, "PartialObjectMetadata"), (TABLE, "Table")]
    {
        let client = world.all.with_header("accept", accept);
        let events = watch(&world, &client, &format!("{WATCH_LIST}&timeoutSeconds=3")).await.rest().await;
        assert!(events.iter().all(|event| event["object"]["kind"] == kind), "{events:?}");
        let object = |event: &Value| event["object"].pointer("/rows/0/object").unwrap_or(&event["object"]).clone();
        let is_end = |event: &Value| object(event)["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true";
        let ends: Vec<usize> = (0..events.len()).filter(|&index| is_end(&events[index])).collect();
        assert_eq!(ends, [3]);
        assert_eq!(
            keys(&json!({"items": events[..3].iter().map(object).collect::<Value>()})),
            ["east/a", "east/b", "west/c"]
        );
        assert!(events[3..].iter().all(|event| event["type"] == "BOOKMARK"));
    }

    let mut events = watch(&world, &world.all, WATCH_LIST).await;
    changes(&mut events, 3).await;
    let end = version(&events.next().await["object"]);
    world.put(&world.west, &["d"]).await;
    assert_eq!(
        change(&watch(&world, &world.all, &format!("resourceVersion={end}")).await.next().await),
        "ADDED west/d"
    );
}

#[tokio::test]
async fn kubectl_watches_a_table_and_prints_each_row_once() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["one"]), world.put(&world.west, &["two"]));
    let kubectl = world.all.kubectl(&world.ns).spawn("get configmaps --watch --chunk-size 1");
    kubectl.logged("two").await;
    world.put(&world.west, &["three"]).await;
    kubectl.logged("three").await;
    world.put(&world.east, &["four"]).await;
    kubectl.logged("four").await;
    let log = kubectl.log();
    let rows: Vec<Vec<&str>> = log.lines().map(|line| line.split_whitespace().collect()).collect();
    let rows: Vec<String> = rows.iter().map(|row| format!("{} {}", row[0], row[3])).collect();
    assert_eq!(rows.join(", "), world.fill("NAME CLUSTER, one $east, two $west, three $west, four $east"));
}

#[tokio::test]
async fn a_websocket_may_carry_the_token_as_a_subprotocol() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]));
    let token = BASE64_URL_SAFE_NO_PAD.encode(&world.hub.admin_token);
    for (scope, expected) in [("*", vec!["a", "b"]), (&world.west.name, vec!["b"])] {
        let url = format!(
            "wss://127.0.0.1/clusters/{scope}{}",
            world.path("configmaps?watch=1&resourceVersion=0&timeoutSeconds=3")
        );
        let mut request = url.into_client_request().unwrap();
        let protocols = format!("base64url.bearer.authorization.k8s.io.{token}, base64.binary.k8s.io");
        request.headers_mut().insert("sec-websocket-protocol", protocols.parse().unwrap());
        request.headers_mut().insert("origin", "https://console.example".parse().unwrap());
        let connection = world.proxy.tls("http/1.1").await.unwrap();
        let (mut socket, response) = tokio_tungstenite::client_async(request, connection).await.unwrap();
        assert_eq!(response.headers()["sec-websocket-protocol"], "base64.binary.k8s.io");
        let mut names = Vec::new();
        while let Some(Ok(message)) = socket.next().await.filter(|it| it.as_ref().is_ok_and(|it| it.is_text())) {
            let mut event: Value = serde_json::from_str(message.to_text().unwrap()).unwrap();
            names.push(event["object"]["metadata"]["name"].take());
        }
        names.sort_by_key(Value::to_string);
        assert_eq!(names, expected);
    }
}

#[tokio::test]
async fn a_broken_member_stream_is_resumed_unnoticed() {
    let world = World::start(&[]).await;
    let mut events = watch_from_now(&world, &world.all).await;
    for name in ["a", "b", "c"] {
        world.west.relay.reset();
        world.put(&world.west, &[name]).await;
        assert_eq!(changes(&mut events, 1).await, [format!("ADDED west/{name}")]);
    }
}

#[tokio::test]
async fn a_lost_member_fails_a_fail_watch_and_is_named_in_a_warn_watch() {
    let world = World::start(&[]).await;
    let strict = world.view("strict", json!({"onMemberFailure": "Fail"})).await;
    world.put(&world.west, &["doomed"]).await;
    let (failing, mut warning) = (watch_from_now(&world, &strict).await, watch_from_now(&world, &world.all).await);

    world.lose(&world.west).await;
    assert_eq!(error_code(failing).await, 503);
    let bookmark = until_missing(&mut warning, Some(&world.west.name)).await;
    world.put(&world.east, &["a"]).await;
    assert_eq!(changes(&mut warning, 1).await, ["ADDED east/a"]);

    // A client that reconnects meanwhile is not sent back to listing.
    let query = format!("allowWatchBookmarks=true&resourceVersion={}", version(&bookmark["object"]));
    let mut reconnected = watch(&world, &world.all, &query).await;
    world.assert_has(reconnected.headers["warning"].to_str().unwrap(), "member $west is left out");
    world.west.delete(&world.path("configmaps/doomed")).await;
    world.west.relay.restore();
    assert_eq!(changes(&mut warning, 1).await, ["DELETED west/doomed"]);
    assert_eq!(changes(&mut reconnected, 2).await, ["ADDED east/a", "DELETED west/doomed"]);
}

#[tokio::test]
async fn members_that_join_are_replayed_and_those_that_leave_force_a_new_list() {
    let world = World::start(&[]).await;
    let label = async |site: &crate::world::Site, env: &str| {
        world.hub.patch(&format!("{MEMBERS}/{}", site.name), &json!({"metadata": {"labels": {"env": env}}})).await
    };
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]), label(&world.east, "prod"));
    let view = world.view("prod", json!({"selector": {"matchLabels": {"env": "prod"}}})).await;
    let mut events = watch_from_now(&world, &view).await;

    label(&world.west, "prod").await;
    assert_eq!(changes(&mut events, 1).await, ["ADDED west/b"]);
    let with_west = version(&until_missing(&mut events, None).await["object"]);
    label(&world.west, "staging").await;
    assert_eq!(error_code(events).await, 410);
    assert_eq!(error_code(watch(&world, &view, &format!("resourceVersion={with_west}")).await).await, 410);

    let events = watch_from_now(&world, &world.all).await;
    world.hub.delete(&world.fill(&format!("{MEMBERS}/$west"))).await;
    assert_eq!(error_code(events).await, 410);
}

#[tokio::test]
async fn a_member_that_gains_the_crd_joins_an_open_watch() {
    let world = World::start(&[]).await;
    let path = world.add_crd(&world.east, &["colour"]).await;
    let mut events = world.all.watch(&format!("{path}?watch=1")).await;
    world.add_crd(&world.west, &["colour"]).await;
    world.west.create(&path, &world.widget("a", json!({}))).await;
    let event = events.next().await;
    assert_eq!((change(&event), &event["object"]["kind"]), ("ADDED west/a".into(), &json!("Widget")));
}

#[tokio::test]
async fn a_stalled_client_holds_back_only_its_own_stream() {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };
    let (world, produced) = (World::start(&[]).await, Arc::new(AtomicUsize::new(0)));
    let counter = produced.clone();
    let firehose = FakeMember::start("h2", move |request| {
        if !request.uri.query().unwrap().contains("watch=") {
            return FakeReply::new(200, r#"{"items":[],"metadata":{"resourceVersion":"1"}}"#);
        }
        let (counter, padding) = (counter.clone(), "x".repeat(64 << 10));
        let event = move |number: u32| {
            counter.fetch_add(padding.len(), Relaxed);
            let object = json!({"metadata": {"name": "a", "resourceVersion": number.to_string()}, "data": padding});
            Ok(format!("{}\n", json!({"type": "MODIFIED", "object": object})).into())
        };
        FakeReply::streaming(200, futures::stream::iter(2..10_000).map(event))
    })
    .await;
    let name = world.add_fake("firehose", &firehose).await;
    let mut stalled = watch(&world, &world.all, "").await;
    let held = eventually("the member to be held back", async || {
        let before = produced.load(Relaxed);
        tokio::time::sleep(Duration::from_secs(2)).await;
        expect(before > 0 && produced.load(Relaxed) == before, before).map(|()| before)
    })
    .await;
    assert!(held < 32 << 20, "{held} bytes are in buffers, the kernel's included");

    let mut other = watch(&world, &world.all, &format!("labelSelector=flagship.dev/cluster!={name}")).await;
    world.put(&world.east, &["b"]).await;
    assert_eq!(change(&other.next().await), "ADDED east/b");
    assert_eq!(key(&stalled.next().await["object"]), "firehose/a");
}

#[tokio::test]
async fn among_many_streams_a_busy_one_is_widened_with_no_gap() {
    let world = World::start(&[]).await;
    let busy = FakeMember::start("h2", |request| {
        let query = testbed::fields(request.uri.query().unwrap().as_bytes());
        if !query.contains_key("watch") {
            return FakeReply::new(200, r#"{"items":[],"metadata":{"resourceVersion":"1"}}"#);
        }
        let event = |number: u32| {
            let metadata = json!({"name": number.to_string(), "resourceVersion": number.to_string()});
            let object = json!({"metadata": metadata, "data": "x".repeat(50 << 10)});
            Ok(format!("{}\n", json!({"type": "ADDED", "object": object})).into())
        };
        let rest = futures::stream::iter(query["resourceVersion"].parse::<u32>().unwrap() + 1..10);
        FakeReply::streaming(200, rest.map(event).chain(futures::stream::pending()))
    })
    .await;
    let name = world.add_fake("busy", &busy).await;
    let (mut idle, others) =
        (Vec::new(), world.path(&format!("configmaps?labelSelector=flagship.dev/cluster!={name}")));
    let now = version(&world.all.get(&others).await.ok());
    for _ in 0..70 {
        idle.push(world.all.watch(&format!("{others}&watch=1&resourceVersion={now}")).await);
    }

    let mut events = watch(&world, &world.all, "").await;
    for number in 2..10 {
        assert_eq!(key(&events.next().await["object"]), format!("busy/{number}"));
    }
    let queries = busy.requests().into_iter().map(|it| testbed::fields(it.uri.query().unwrap_or_default().as_bytes()));
    let starts: Vec<_> =
        queries.filter(|it| it.contains_key("watch")).map(|it| it["resourceVersion"].clone()).collect();
    assert_eq!(starts, ["1"], "its window grows while it stays open");
    world.put(&world.east, &["a"]).await;
    for events in [&mut events, &mut idle[69]] {
        assert_eq!(change(&events.next().await), "ADDED east/a");
    }
}
