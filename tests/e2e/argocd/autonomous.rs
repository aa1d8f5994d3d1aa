//! Autonomous mode.

use serde_json::json;
use testbed::argocd::{PRUNING, application, applications, project, projects};

use super::*;

for_both_agents!(objects_are_mirrored_and_the_hub_cannot_change_them, requests_go_down);

async fn objects_are_mirrored_and_the_hub_cannot_change_them(make: Make) {
    let mut fleet = Fleet::start("autonomous", &[]).await;
    let role = json!({"name": "dev", "policies": ["p, proj:shop:dev, applications, sync, shop/*, allow"]});
    let spec =
        json!({"destinations": [{"server": "https://kubernetes.default.svc", "namespace": "shop"}], "roles": [role]});
    fleet.east.create(&projects(&fleet.ns), &project("shop", spec)).await;
    let mut app = application("web");
    (app["spec"]["project"], app["metadata"]["finalizers"]) = ("shop".into(), json!([PRUNING]));
    app["spec"]["destination"] = json!({"server": "https://kubernetes.default.svc", "namespace": "shop"});
    app["status"] =
        json!({"resources": [{"group": "argoproj.io", "kind": "Application", "name": "child", "namespace": fleet.ns}]});
    let app = fleet.east.create(&applications(&fleet.ns), &app).await;
    fleet.east.create(&applications(&fleet.ns), &application("doomed")).await;
    let agent = fleet.agent(make).await;

    let ((mirror, source), name) = (fleet.paths("web"), fleet.east.name.clone());
    let shown = fleet.hub.until(&mirror, |_| true).await;
    assert_eq!(
        (&shown["spec"]["project"], &shown["spec"]["destination"]),
        (&json!(format!("{name}-shop")), &json!({"name": name, "namespace": "shop"}))
    );
    assert_eq!(
        (&shown["metadata"]["annotations"][SOURCE_UID], &shown["status"]["resources"][0]["namespace"]),
        (&app["metadata"]["uid"], &json!(name))
    );
    let mirrored_project = format!("{}/{name}-shop", projects(&fleet.fill("argo-$ns")));
    let policy = format!("p, proj:{name}-shop:dev, applications, sync, {name}-shop/{name}/*, allow");
    let expected = json!({
        "destinations": [{"name": name, "server": "*", "namespace": "shop"}], "sourceNamespaces": [name],
        "roles": [{"name": "dev", "policies": [policy]}],
    });
    assert_eq!(fleet.hub.until(&mirrored_project, |_| true).await["spec"], expected);

    fleet.hub.patch(&mirror, &revision("edited-on-the-hub")).await;
    fleet.hub.until(&mirror, has_revision("main")).await;
    fleet.hub.delete(&mirror).await;
    fleet.hub.until(&mirror, |anew| anew["metadata"]["uid"] != shown["metadata"]["uid"]).await;
    assert_eq!(fleet.east.get(&source).await.ok(), app);

    // What happens while neither end runs is caught up with.
    let (doomed_mirror, doomed) = fleet.paths("doomed");
    fleet.hub.until(&doomed_mirror, |_| true).await;
    let mut received = agent.finish();
    fleet.east.delete(&doomed).await;
    fleet.east.patch(&source, &health("Progressing")).await;
    fleet.daemon.restart().await;
    let agent = fleet.agent(make).await;
    fleet.hub.until_gone(&doomed_mirror).await;
    fleet.hub.until(&mirror, has_health("Progressing")).await;
    fleet.mirrored("sentinel").await;
    assert_eq!(fleet.hub.get(&mirrored_project).await.ok()["spec"], expected);

    fleet.east.delete(&format!("{}/shop", projects(&fleet.ns))).await;
    fleet.east.patch(&source, &json!({"metadata": {"finalizers": null}})).await;
    fleet.east.delete(&source).await;
    tokio::join!(fleet.hub.until_gone(&mirror), fleet.hub.until_gone(&mirrored_project));
    received.extend(agent.finish());
    assert!(received.iter().all(|event| event.starts_with("resourceResync/")), "{received:?}");
}

async fn requests_go_down(make: Make) {
    let fleet = Fleet::start("autonomous", &[]).await;
    let (agent, (mirror, source)) = (fleet.agent(make).await, fleet.paths("web"));
    let created = fleet.east.create(&applications(&fleet.ns), &application("web")).await;
    fleet.hub.until(&mirror, |_| true).await;
    managed::requests_are_carried_out(&fleet, &mirror, &source).await;
    assert_eq!(fleet.east.get(&source).await.ok()["spec"], created["spec"]);
    agent.finish();
}

#[tokio::test]
async fn an_agent_cannot_write_over_what_is_not_its_mirror() {
    let fleet = Fleet::start("autonomous", &[]).await;
    let on_hub = projects(&fleet.fill("argo-$ns"));
    let hubs_own = fleet.hub.create(&on_hub, &project(&fleet.fill("$east-shop"), json!({}))).await;
    let mut call = fleet.subscribe(&fleet.east.name, "autonomous").await;
    for action in ["create", "spec-update", "delete"] {
        call.tell(&format!("appproject/{action}"), &project("shop", json!({"description": "taken"}))).await;
    }
    call.tell("repository/create", &json!({"metadata": {"name": "git"}})).await;
    let mut app = application("web");
    app["metadata"] =
        json!({"name": "web", "namespace": "default", "uid": "1", "finalizers": ["agent.flagship.dev/victim"]});
    call.tell("application/create", &app).await;

    assert_eq!(fleet.hub.get(&on_hub).await.ok()["items"], json!([hubs_own]));
    assert!(fleet.hub.get(&fleet.paths("web").0).await.ok()["metadata"]["finalizers"].is_null());
    assert_eq!(fleet.hub.get(&fleet.in_argo("secrets/git")).await.code, 404);
}

#[tokio::test]
async fn mirrors_never_go_down_even_after_a_change_of_mode() {
    let mut fleet = Fleet::start("autonomous", &[]).await;
    let own = fleet.east.create(&applications(&fleet.ns), &application("web")).await;
    let (agent, (mirror, source)) = (fleet.our_agent(&[]).await, fleet.paths("web"));
    fleet.hub.until(&mirror, |_| true).await;
    drop(agent);
    fleet.hub.patch(&fleet.member(), &json!({"spec": {"agent": {"mode": "managed"}}})).await;
    fleet.mode = "managed";
    let _agent = fleet.our_agent(&[]).await;
    fleet.synced("new", json!({})).await;
    fleet.hub.delete(&mirror).await;
    fleet.pass_sentinel().await;
    assert_eq!(fleet.east.get(&source).await.ok(), own);
}

#[tokio::test]
async fn an_edit_to_a_projects_mirror_is_undone_although_a_stock_agent_has_not_sent_it_again() {
    let fleet = Fleet::start("autonomous", &[]).await;
    let mut first = fleet.subscribe(&fleet.east.name, "autonomous").await;
    first.tell("appproject/create", &project("shop", json!({"description": "theirs"}))).await;
    let _second = fleet.subscribe(&fleet.east.name, "autonomous").await;
    let mirror = format!("{}/{}", projects(&fleet.fill("argo-$ns")), fleet.fill("$east-shop"));
    fleet.hub.patch(&mirror, &json!({"spec": {"description": "edited"}})).await;
    fleet.hub.until(&mirror, |project| project["spec"]["description"] == "theirs").await;
}
