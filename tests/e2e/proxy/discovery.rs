//! What a view says about itself.

use serde_json::json;
use testbed::{eventually, expect};

use testbed::{FakeMember, FakeReply, Reply};

use crate::world::MEMBERS;
use crate::world::World;

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

#[tokio::test]
async fn a_crd_on_one_member_is_discovered_explained_and_validated() {
    let world = World::start(&[]).await;
    let path = world.add_crd(&world.west, &["colour"]).await;
    world.west.create(&path, &world.widget("a", json!({"colour": "red"}))).await;
    let group = world.fill("$ns.example");
    for (path, accept) in [
        ("/apis", AGGREGATED),
        ("/apis", "application/json"),
        (&format!("/apis/{group}"), "application/json"),
        (&format!("/apis/{group}/v1"), "application/json"),
        ("/openapi/v3", "application/json"),
        ("/openapi/v2", "application/json"),
        ("/openapi/v2", "application/com.github.proto-openapi.spec.v2@v1.0+protobuf"),
    ] {
        let reply = eventually(path, async || {
            let reply = world.all.with_header("accept", accept).get(path).await;
            expect(reply.code == 200 && String::from_utf8_lossy(&reply.body).contains(&group), reply.code)
                .map(|()| reply)
        })
        .await;
        assert_eq!(reply.headers["content-type"].to_str().unwrap(), accept.replace('@', "."));
    }

    let kubectl = world.all.kubectl(&world.ns);
    let resources = kubectl.run("api-resources -o name").await.stdout();
    assert_eq!(resources.lines().filter(|line| *line == "pods" || line.ends_with(&group)).count(), 2);
    assert!(kubectl.run(&format!("get widgets.{group}")).await.stdout().contains("red"));
    for format in ["plaintext", "plaintext-openapiv2"] {
        let explain = format!("explain --api-version {group}/v1 widgets.spec.colour -o {format}");
        assert!(kubectl.run(&explain).await.stdout().contains("A field."));
        assert!(kubectl.run(&format!("explain pods.spec -o {format}")).await.stdout().contains("containers"));
    }
    kubectl.run_with_input("apply -f -", &world.widget("a", json!({"colour": "blue"})).to_string()).await.stdout();
    assert_eq!(world.west.get(&format!("{path}/a")).await.ok()["spec"]["colour"], "blue");
}

#[tokio::test]
async fn version_and_health_answer_and_other_paths_name_the_member_url() {
    let world = World::start(&[]).await;
    assert_eq!(world.all.get("/version").await.ok(), world.east.get("/version").await.ok());
    for path in ["/healthz", "/livez", "/readyz"] {
        assert_eq!(world.all.get(path).await.body, "ok");
    }
    assert!(world.all.get("/metrics").await.failure(404).contains("/clusters/NAME/metrics"));
    world.lose(&world.east).await;
    let reply = world.all.get("/api/v1").await;
    assert_eq!(reply.ok()["kind"], "APIResourceList");
    world.assert_has(&reply.warnings(), "member $east is left out");
}

#[tokio::test]
async fn can_i_names_the_members_that_allow_and_whoami_answers() {
    let world = World::start(&[]).await;
    let (user, client) = world.user("alice");
    world.grant(&user, "clusters/*", &["get"]).await;
    world.allow_config_maps(&world.west, &user).await;
    let kubectl = client.kubectl(&world.ns);
    let allowed = kubectl.run("auth can-i delete configmaps").await;
    world.assert_has(&allowed.err, "allowed only on $west");
    assert_eq!(allowed.stdout(), "yes\n");
    assert_eq!(kubectl.run("auth can-i get secrets").await.out, "no\n");
    assert_eq!(kubectl.run(&world.fill("auth can-i get configmaps/a@$east")).await.out, "no\n");
    assert!(kubectl.run("auth can-i --list").await.stdout().contains("configmaps"));
    assert!(kubectl.run("auth whoami").await.stdout().contains(&user));
}

/// Members that all have one group of their own, under one ETag, and refuse it to users whose name starts with `shy`.
async fn tagged_member() -> FakeMember {
    FakeMember::start("h2", |request| {
        let group =
            json!({"name": "tagged.example", "versions": [{"groupVersion": "tagged.example/v1", "version": "v1"}]});
        let document = json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": [group]});
        match request.headers.get("if-none-match") {
            _ if request.headers["impersonate-user"].as_bytes().starts_with(b"shy") => FakeReply::new(403, "{}"),
            Some(tag) if tag == "\"one\"" => FakeReply::new(304, ""),
            _ => FakeReply::new(200, document.to_string()).with_header("etag", "\"one\""),
        }
    })
    .await
}

#[tokio::test]
async fn an_edition_is_read_once_and_only_for_callers_whom_its_member_admits() {
    let world = World::start(&[]).await;
    let fake = tagged_member().await;
    let mut names = Vec::new();
    for name in ["a", "b", "c"] {
        names.push(world.add_fake(name, &fake).await);
        let label = json!({"metadata": {"labels": {"tagged": "true"}}});
        world.hub.patch(&format!("{MEMBERS}/{}", names.last().unwrap()), &label).await;
    }
    let view = world.view("tagged", json!({"selector": {"matchLabels": {"tagged": "true"}}})).await;
    let unconditional =
        || fake.requests().iter().filter(|request| !request.headers.contains_key("if-none-match")).count();

    let first = view.get("/apis").await;
    assert_eq!((first.ok()["groups"][0]["name"].as_str(), unconditional()), (Some("tagged.example"), 3 + 1));
    let again = view.get("/apis").await;
    assert_eq!((&again.body, &again.headers["etag"], unconditional()), (&first.body, &first.headers["etag"], 4));
    assert_eq!(fake.requests().len(), 4 + 3, "every member is asked every time");
    let revalidated = view.with_header("if-none-match", first.headers["etag"].to_str().unwrap()).get("/apis").await;
    assert_eq!((revalidated.code, revalidated.body.len()), (304, 0));

    let has_group = |reply: &Reply| reply.ok().to_string().contains("tagged.example");
    assert!(has_group(&world.all.get("/apis").await));
    let (name, shy) = world.user("shy");
    world.grant(&name, "clusters/*", &["get"]).await;
    let partial = shy.get("/apis").await;
    assert!(!has_group(&partial) && names.iter().all(|name| partial.warnings().contains(name)), "{partial:?}");
}

#[tokio::test]
async fn a_member_whose_discovery_is_crafted_or_gone_is_left_out() {
    let world = World::start(&[]).await;
    let crafted = format!(r#"{{"kind":"APIGroupList","apiVersion":"v1","groups":[{}0]}}"#, r#"{"":0},"#.repeat(50_000));
    let hostile = FakeMember::start("h2", move |_| FakeReply::new(200, crafted.clone())).await;
    let gone = FakeMember::start("h2", |_| FakeReply::new(410, "{}")).await;
    tokio::join!(world.add_fake("hostile", &hostile), world.add_fake("gone", &gone));
    for _ in ["folded", "cached"] {
        let reply = world.all.get("/apis").await;
        assert!(reply.ok().to_string().contains("rbac.authorization.k8s.io"));
        world.assert_has(&reply.warnings(), "hostile-$ns is left out: its reply would take more than 16 MiB");
        world.assert_has(&reply.warnings(), "gone-$ns is left out");
    }
    world.assert_has(&world.all.get(&world.path("configmaps")).await.warnings(), "gone-$ns is left out");
}
