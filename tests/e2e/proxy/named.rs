//! Requests about one object in a view.

use serde_json::{Value, json};
use testbed::{FakeMember, FakeReply, workloads};

use crate::world::{World, key, version};

#[tokio::test]
async fn the_one_owner_gets_any_verb_and_subresource() {
    let world = World::start(&[]).await;
    let bystander = FakeMember::start("h2", |_| FakeReply::new(404, "{}")).await;
    world.add_fake("bystander", &bystander).await;
    workloads::running_pod(&world.west, &world.ns, "web", "web").await;
    let path = world.path("pods/web");

    let mut pod = world.all.get(&path).await.ok();
    assert_eq!(key(&pod), "west/web");
    pod["metadata"]["labels"]["a"] = "b".into();
    world.all.send("PUT", &path, &pod).await.ok();
    world.all.patch(&format!("{path}/status"), &json!({"status": {"message": "hello"}})).await;
    let stored = world.west.get(&path).await.ok();
    assert_eq!((&stored["metadata"]["labels"]["a"], &stored["status"]["message"]), (&json!("b"), &json!("hello")));
    assert_eq!(stored["metadata"]["annotations"], Value::Null, "our annotation is not stored");

    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "web"}});
    world.all.create(&format!("{path}/eviction"), &eviction).await;
    assert_eq!(world.all.get(&path).await.failure(404), "pods \"web\" not found");
    assert!(bystander.requests().iter().all(|request| request.method == "GET" && request.uri.path() == path));

    let namespace = world.fill("only-$ns");
    world.east.create_namespace(&namespace).await;
    assert_eq!(key(&world.all.get(&format!("/api/v1/namespaces/{namespace}")).await.ok()), "east/only");
}

#[tokio::test]
async fn twins_are_refused_with_nothing_changed() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["twin"]), world.put(&world.west, &["twin"]));
    let path = world.path("configmaps/twin");
    let versions = async || (version(&world.east.get(&path).await.ok()), version(&world.west.get(&path).await.ok()));
    let before = versions().await;
    for method in ["GET", "PUT", "PATCH", "DELETE"] {
        let refusal = world.all.send(method, &path, &json!({"data": {"a": "b"}})).await.failure(409);
        world.assert_has(&refusal, "name one of them as twin@$east or twin@$west");
    }
    assert_eq!(versions().await, before);
}

#[tokio::test]
async fn a_write_waits_for_every_member_that_might_hold_a_twin() {
    let world = World::start(&[]).await;
    world.put(&world.east, &["a"]).await;
    world.lose(&world.west).await;
    let path = world.path("configmaps/a");
    world.assert_has(&world.all.send("DELETE", &path, &Value::Null).await.failure(503), "nothing was changed");
    let read = world.all.get(&path).await;
    assert_eq!(key(&read.ok()), "east/a");
    world.assert_has(&read.warnings(), "member $west is left out");
    world.assert_has(&world.all.get(&world.path("configmaps/b")).await.warnings(), "member $west is left out");
    world.all.delete(&world.fill(&format!("{path}@$east"))).await;
}

#[tokio::test]
async fn create_and_delete_collection_need_a_member() {
    let world = World::start(&[]).await;
    let (path, object) = (world.path("configmaps"), json!({"metadata": {"name": "a"}}));
    for method in ["POST", "DELETE"] {
        world.assert_has(&world.all.send(method, &path, &object).await.failure(405), &format!("/clusters/NAME{path}"));
    }
    // kubectl sends this body as protobuf.
    world.all.kubectl(&world.ns).run(&world.fill("create configmap a@$west")).await.stdout();
    assert_eq!(world.west.get(&format!("{path}/a")).await.code, 200);
    assert_eq!(world.east.get(&format!("{path}/a")).await.code, 404);
}

#[tokio::test]
async fn merged_versions_in_writes_are_translated_and_stale_ones_conflict() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["a"]));
    let mut watch = world.all.watch(&world.path("configmaps?watch=1")).await;
    let mut watched = [watch.next().await["object"].take(), watch.next().await["object"].take()];
    watched.sort_by_key(key);
    let ([on_east, on_west], path) = (watched, world.fill(&world.path("configmaps/a@$east")));
    let precondition = |object: &Value| json!({"preconditions": {"resourceVersion": version(object)}});
    assert!(version(&on_east).parse::<u64>().is_err());

    world.all.send("PUT", &path, &on_west).await.failure(409);
    let mut changed = on_east.clone();
    changed["data"]["on"] = "changed".into();
    world.all.send("PUT", &path, &changed).await.ok();
    world.all.send("PUT", &path, &on_east).await.failure(409);
    world.all.send("PATCH", &path, &json!({"metadata": {"resourceVersion": version(&on_east)}})).await.failure(409);
    world.all.send("DELETE", &path, &precondition(&on_east)).await.failure(409);

    let current = watch.next().await["object"].take();
    let patch = json!([
        {"op": "test", "path": "/metadata/resourceVersion", "value": version(&current)},
        {"op": "add", "path": "/metadata/annotations/a", "value": "b"},
    ]);
    world.all.with_header("content-type", "application/json-patch+json").patch(&path, &patch).await;
    assert_eq!(world.east.get(&world.path("configmaps/a")).await.ok()["metadata"]["annotations"], json!({"a": "b"}));
    world.all.send("DELETE", &path, &precondition(&watch.next().await["object"])).await.ok();
}

#[tokio::test]
async fn numbers_are_stored_as_they_were_sent() {
    let world = World::start(&[]).await;
    world.east.install_schemaless_crd(&world.fill("$ns.example/v1/Widget"), "Namespaced", false).await;
    let numbers = "[0.9333333333333333,9007199254740993,-2.5e-7,1.7976931348623157e+308]";
    let body = format!(
        r#"{{"apiVersion":"$ns.example/v1","kind":"Widget","metadata":{{"name":"a@$east"}},"spec":{numbers}}}"#
    );
    let widgets = world.fill("/apis/$ns.example/v1/namespaces/$ns/widgets");
    let created = world.all.try_send("POST", &widgets, world.fill(&body)).await.unwrap();
    for reply in [created, world.east.get(&widgets).await, world.all.get(&widgets).await] {
        assert!(String::from_utf8_lossy(&reply.body).contains(numbers), "{reply:?}");
    }
}
