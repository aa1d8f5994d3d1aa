//! Members that are down or suspended, and what a view's status says of them.

use serde_json::{Value, json};
use testbed::{eventually, expect};

use crate::world::{MEMBERS, VIEWS, World, keys};

async fn until_status(world: &World, view: &str, ready: &str, reason: &str) -> Value {
    eventually(&format!("{view} to be {reason}"), async || {
        let status = world.hub.get(&format!("{VIEWS}/{view}-{}", world.ns)).await.ok()["status"].take();
        let condition = &status["conditions"][0];
        expect(condition["status"] == ready && condition["reason"] == reason, &status).map(|()| status.clone())
    })
    .await
}

#[tokio::test]
async fn suspending_a_member_that_is_down_mends_every_view() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]));
    let (strict, _) =
        tokio::join!(world.view("strict", json!({"onMemberFailure": "Fail"})), world.view("lax", json!({})));
    let suspend = async |is_suspended: bool| {
        let patch = json!({"spec": {"suspended": is_suspended}});
        world.hub.patch(&format!("{MEMBERS}/{}", world.west.name), &patch).await
    };
    until_status(&world, "strict", "True", "Serving").await;

    world.lose(&world.west).await;
    let status = until_status(&world, "strict", "False", "MembersUnavailable").await;
    assert_eq!(status["unavailableMembers"], json!([world.west.name]));
    until_status(&world, "lax", "True", "Degraded").await;

    suspend(true).await;
    assert_eq!(until_status(&world, "strict", "True", "Serving").await["members"], json!([world.east.name]));
    let list = strict.get(&world.path("configmaps")).await;
    assert_eq!((keys(&list.ok()), list.warnings()), (vec!["east/a".to_owned()], String::new()));
    world.all.kubectl(&world.ns).run("label configmap a a=b").await.stdout();

    world.regain(&world.west).await;
    assert!(world.all.get(&world.fill(&world.path("configmaps/b@$west"))).await.failure(503).contains("suspended"));
    world.one(&world.west.name).get(&world.path("configmaps/b")).await.ok();
    suspend(false).await;
    eventually("west to be back", async || {
        let listed = keys(&world.all.get(&world.path("configmaps")).await.ok());
        expect(listed == ["east/a", "west/b"], listed)
    })
    .await;
}

#[tokio::test]
async fn a_selector_that_a_template_left_blank_selects_nothing() {
    let world = World::start(&[]).await;
    world.create_own(VIEWS, "ClusterView", &world.fill("blank-$ns"), json!({"selector": {"matchLabels": null}})).await;
    assert_eq!(until_status(&world, "blank", "False", "InvalidSelector").await["members"], json!([]));
}

#[tokio::test]
async fn a_hub_has_a_qualified_view_of_all_members() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["a"]));
    let list = world.proxy.under("/views/all-qualified").get(&world.path("configmaps")).await;
    assert_eq!(keys(&list.ok()), ["east/a@east", "west/a@west"]);
    world.user("stranger").1.under("/views/all-qualified").get("/version").await.failure(403);
}
