//! A refusal has to reach the user, whose kubectl may have nothing cached.

use serde_json::json;
use testbed::{FakeMember, FakeReply};

use crate::world::{VIEWS, World};

#[tokio::test]
async fn a_kubectl_with_a_cold_cache_prints_the_reason() {
    let world = World::start(&[]).await;
    let rejecting = FakeMember::start("h2", |_| FakeReply::new(401, "{}")).await;
    let rejecting = world.add_fake("rejecting", &rejecting).await;
    let unusable = json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}});
    world.create_own(VIEWS, "ClusterView", &world.fill("unusable-$ns"), unusable).await;
    let empty = world.view("empty", json!({"selector": {"matchLabels": {"env": "none"}}})).await;
    world.lose(&world.west).await;
    for (client, reason) in [
        (world.one(&rejecting), "credential"),
        (world.one(&world.west.name), "$west"),
        (world.one("eats"), "eats"),
        (world.proxy.clone(), "/clusters/"),
        (world.proxy.under(&world.fill("/views/unusable-$ns")), "needs fixing"),
        (empty, "no member"),
        (world.user("typist").1.under("/views/prdo"), "prdo"),
    ] {
        let complaint = client.kubectl(&world.ns).run("get pods").await.complaint();
        let warning = complaint.lines().find(|line| line.starts_with("Warning: "));
        world.assert_has(warning.unwrap_or_else(|| panic!("no warning about {reason}: {complaint}")), reason);
    }
}

#[tokio::test]
async fn the_refusal_of_twins_is_short_in_a_large_fleet() {
    let world = World::start(&[]).await;
    let twin = FakeMember::start("h2", |_| FakeReply::new(200, r#"{"metadata":{"name":"web"}}"#)).await;
    let names: Vec<String> = (0..40).map(|index| format!("member-{index}")).collect();
    futures::future::join_all(names.iter().map(|name| world.add_fake(name, &twin))).await;
    let refusal = world.all.get(&world.path("configmaps/web")).await.failure(409);
    assert!(refusal.contains("exists on 40 members") && refusal.len() < 300, "{refusal}");
}

#[tokio::test]
async fn an_object_that_may_be_on_a_silent_member_is_not_reported_absent() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.west, &["only-west"]), world.put(&world.east, &["only-east"]));
    let kubectl = world.all.kubectl(&world.ns);
    world.lose(&world.west).await;
    world.assert_has(&world.all.get(&world.path("configmaps/only-west")).await.failure(503), "$west");
    for command in [
        "get configmap only-west --ignore-not-found",
        "delete configmap only-west --ignore-not-found",
        "wait --for delete configmap/only-west",
        "wait --for delete configmap/only-west@$west",
        "wait --for delete configmap -l name=only-west",
        "wait --for jsonpath={.data.on} configmap --all",
    ] {
        world.assert_has(&kubectl.run(&world.fill(command)).await.complaint(), "$west");
    }
}

#[tokio::test]
async fn helm_by_any_name_cannot_keep_a_release_through_a_view() {
    let world = World::start(&[]).await;
    let release = json!({"metadata": {"name": "sh.helm.release.v1.shop.v1"}});
    let refusal = world.all.send("POST", &world.fill("/api/v1/namespaces/$ns@$east/secrets"), &release).await;
    world.assert_has(&refusal.failure(400), "/clusters/$east");
    assert_eq!(world.east.get(&world.path("secrets")).await.ok()["items"], json!([]));
}

#[tokio::test]
async fn an_object_at_another_api_version_is_not_taken_for_deleted() {
    let world = World::start(&[]).await;
    for (site, version) in [(&world.east, "v1"), (&world.west, "v1beta1")] {
        site.install_schemaless_crd(&format!("{}.example/{version}/Widget", world.ns), "Namespaced", false).await;
    }
    let widget = world.fill("{apiVersion: $ns.example/v1beta1, kind: Widget, metadata: {name: w, namespace: $ns}}");
    world.west.apply(&format!("---\n{widget}")).await;
    for subject in ["w", "w@$west", "--all", "-l flagship.dev/cluster=$west"] {
        let command = world.fill(&format!("wait --for delete widgets.v1.$ns.example {subject}"));
        world.assert_has(&world.all.kubectl(&world.ns).run(&command).await.complaint(), "v1beta1");
    }
}

#[tokio::test]
async fn a_view_is_never_one_shard_of_some_members() {
    let world = World::start(&[]).await;
    let member =
        FakeMember::start("h2", |_| FakeReply::new(200, r#"{"metadata":{"resourceVersion":"1"},"items":[]}"#)).await;
    world.add_fake("sharding", &member).await;
    world.all.get(&world.path("configmaps?shardSelector=any")).await.ok();
    assert!(!member.requests()[0].uri.to_string().contains("shardSelector"));
}
