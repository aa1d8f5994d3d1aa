//! Proof of deletion, and deletions that have something in their way.

use testbed::{
    argocd::{PRUNING, application},
    grpc::Event,
};

use super::{requests::take, *};
use crate::world::version;

const APPROVED: &str = "argocd.argoproj.io/deletion-approved";

for_both_agents!(
    a_deletion_made_while_the_daemon_is_down_arrives_and_prunes_only_if_asked,
    the_released_finalizer_is_neither_fought_over_nor_left_behind,
    a_confirmation_reaches_a_copy_that_is_being_deleted,
);

fn is_terminating(app: &Value) -> bool {
    app["metadata"]["deletionTimestamp"].is_string()
}

async fn a_deletion_made_while_the_daemon_is_down_arrives_and_prunes_only_if_asked(make: Make) {
    let mut fleet = Fleet::start("managed", &[]).await;
    let (agent, pruned) = (fleet.agent(make).await, json!({"finalizers": [PRUNING]}));
    let (cascading, spared) = (fleet.synced("cascading", pruned.clone()).await, fleet.synced("spared", pruned).await);
    fleet.daemon.signal("KILL");
    fleet.daemon.exited().await;
    fleet.hub.patch(&spared.0, &json!({"metadata": {"finalizers": null}})).await;
    tokio::join!(fleet.hub.delete(&cascading.0), fleet.hub.delete(&spared.0));
    assert_eq!(fleet.hub.get(&spared.0).await.code, 404);
    fleet.daemon.restart().await;

    fleet.east.until_gone(&spared.1).await;
    assert_eq!(fleet.east.until(&cascading.1, is_terminating).await["metadata"]["finalizers"], json!([PRUNING]));
    fleet.east.patch(&cascading.1, &json!({"metadata": {"finalizers": null}})).await;
    fleet.hub.until_gone(&cascading.0).await;
    fleet.until_inventory_is("").await;
    agent.finish();
}

async fn the_released_finalizer_is_neither_fought_over_nor_left_behind(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let (agent, released) = (fleet.agent(make).await, json!([fleet.fill("agent.flagship.dev/$east")]));
    let (original, copy) = fleet.synced("web", json!({"finalizers": released})).await;
    // As an ApplicationSet would whose template lacks it, and then one whose template lists it.
    for finalizers in [json!([PRUNING]), released] {
        let written = fleet.hub.patch(&original, &json!({"metadata": {"finalizers": finalizers}})).await;
        fleet.pass_sentinel().await;
        assert_eq!(version(&fleet.hub.get(&original).await.ok()), version(&written));
    }
    fleet.hub.delete(&original).await;
    fleet.hub.until_gone(&original).await;
    assert_eq!(fleet.east.get(&copy).await.code, 404);
    agent.finish();
}

async fn a_confirmation_reaches_a_copy_that_is_being_deleted(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.agent(make).await;
    let stale = json!({"finalizers": [PRUNING], "annotations": {APPROVED: "2020-01-01T00:00:00Z"}});
    let (original, copy) = fleet.synced("web", stale).await;
    let is_confirmed = |app: &Value| {
        is_terminating(app)
            && app["metadata"]["annotations"][APPROVED].as_str() >= app["metadata"]["deletionTimestamp"].as_str()
    };
    fleet.hub.delete(&original).await;
    let deleted_at = fleet.east.until(&copy, is_terminating).await["metadata"]["deletionTimestamp"].take();
    fleet.pass_sentinel().await;
    assert!(!is_confirmed(&fleet.east.get(&copy).await.ok()));
    fleet.hub.patch(&original, &json!({"metadata": {"annotations": {APPROVED: deleted_at}}})).await;
    fleet.east.until(&copy, is_confirmed).await;
    agent.finish();
}

#[tokio::test]
async fn a_stock_agent_is_not_told_twice_while_its_member_prunes() {
    let fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.agent(Make::Stock).await;
    let (original, copy) = fleet.synced("web", json!({"finalizers": [PRUNING]})).await;
    fleet.pass_sentinel().await;
    let updates = |received: Vec<String>| received.iter().filter(|name| *name == "application/spec-update web").count();
    fleet.hub.delete(&original).await;
    fleet.east.until(&copy, is_terminating).await;
    fleet.pass_sentinel().await;
    assert_eq!(updates(agent.finish()), 1);
}

#[tokio::test]
async fn a_stock_agent_that_never_answers_about_the_members_own_application_holds_up_no_deletion() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut own = application("web");
    own["metadata"]["annotations"] = json!({"argocd.argoproj.io/adoption-policy": "never"});
    let own = fleet.east.create(&applications(&fleet.ns), &own).await;
    let agent = fleet.agent(Make::Stock).await;
    let (original, copy) = fleet.paths("web");
    fleet.create_on_hub("web", json!({"finalizers": [PRUNING]})).await;
    fleet.until_inventory_is("$east/web").await;
    fleet.hub.delete(&original).await;
    fleet.hub.until_gone(&original).await;
    assert_eq!(fleet.east.get(&copy).await.ok(), own);
    agent.finish();
}

#[tokio::test]
async fn an_agent_that_does_not_say_its_namespace_is_asked_in_the_one_that_it_reports_from() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut agent = fleet.stock_agent(Wire::Http2, "0.8.1");
    let (original, copy) = fleet.synced("web", json!({"finalizers": [PRUNING]})).await;
    fleet.east.patch(&copy, &health("Healthy")).await;
    fleet.hub.until(&original, has_health("Healthy")).await;
    fleet.hub.delete(&original).await;
    fleet.east.until(&copy, is_terminating).await;
    assert_eq!(fleet.hub.get(&original).await.code, 200);
    agent.received();
}

#[tokio::test]
async fn what_is_let_go_while_its_agent_is_away_can_be_deleted_and_the_copy_stays() {
    let fleet = Fleet::start("managed", &[]).await;
    let _agent = fleet.agent(Make::Ours).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    fleet.go_offline().await;
    let ignored = json!({"labels": {"argocd-agent.argoproj-labs.io/ignore-sync": "true"}});
    fleet.hub.patch(&original, &json!({"metadata": ignored})).await;
    fleet.until_inventory_is("").await;
    fleet.hub.delete(&original).await;
    fleet.network.restore();
    fleet.hub.until(&fleet.member(), |member| member["status"]["agent"]["orphanedApplications"][0].is_string()).await;
    fleet.east.get(&copy).await.ok();

    fleet.hub.delete(&fleet.member()).await;
    fleet.hub.until_gone(&fleet.fill(&fleet.in_argo("configmaps/flagship-inventory-$east"))).await;
}

#[tokio::test]
async fn a_deletion_for_a_removed_member_finishes_unless_the_hubs_own_controller_has_that_cluster() {
    let fleet = Fleet::start("managed", &[]).await;
    let labels = json!({"argocd.argoproj.io/secret-type": "cluster"});
    let secret = json!({"metadata": {"name": "plain", "labels": labels}, "stringData": {"name": "plain"}});
    fleet.hub.create(&fleet.in_argo("secrets"), &secret).await;
    fleet.pass_sentinel_agent().await;
    for name in ["early", "late", "plain"] {
        fleet.create_on_hub(name, json!({"finalizers": [PRUNING]})).await;
    }
    let [early, late, plain] = ["early", "late", "plain"].map(|name| fleet.paths(name).0);
    fleet.hub.patch(&plain, &json!({"spec": {"destination": {"name": "plain"}}})).await;
    fleet.hub.delete(&early).await;
    fleet.hub.delete(&fleet.member()).await;
    fleet.hub.until_gone(&early).await;
    // As a cluster generator does once the cluster's Secret is gone.
    fleet.hub.delete(&plain).await;
    fleet.hub.delete(&late).await;
    fleet.hub.until_gone(&late).await;
    assert!(is_terminating(&fleet.hub.get(&plain).await.ok()));
}

#[tokio::test]
async fn an_application_that_vanishes_with_its_entry_as_in_a_restored_snapshot_keeps_its_copy() {
    let fleet = Fleet::start("managed", &[]).await;
    let _agent = fleet.agent(Make::Ours).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    let inventory = fleet.fill(&fleet.in_argo("configmaps/flagship-inventory-$east"));
    fleet.hub.patch(&inventory, &json!({"data": {"applications": ""}})).await;
    fleet.hub.delete(&original).await;
    fleet.hub.until(&fleet.member(), |member| member["status"]["agent"]["orphanedApplications"][0].is_string()).await;
    fleet.east.get(&copy).await.ok();
}

#[tokio::test]
async fn moving_an_application_runs_no_hook_on_its_former_member() {
    let fleet = Fleet::start("managed", &["principal.mapping=destination"]).await;
    fleet.create_own(MEMBERS, "MemberCluster", &fleet.west.name, json!({"agent": {}})).await;
    let _agent = fleet.our_agent(&["argocd.mapping=destination"]).await;
    let (originals, mut app) = (applications(&fleet.fill("argo-$ns")), application("web"));
    app["spec"]["destination"]["name"] = fleet.east.name.clone().into();
    fleet.hub.create(&originals, &app).await;
    let copy = fleet.paths("web").1;
    fleet.east.until(&copy, |_| true).await;
    fleet.east.patch(&copy, &json!({"metadata": {"finalizers": ["post-delete-finalizer.argocd.argoproj.io"]}})).await;
    fleet.hub.patch(&format!("{originals}/web"), &json!({"spec": {"destination": {"name": fleet.west.name}}})).await;
    fleet.east.until_gone(&copy).await;
}

#[tokio::test]
async fn an_answer_that_a_deletion_has_overtaken_does_not_make_the_copy_anew() {
    const QUESTION: &str = "resourceResync/response-synced-resource";
    const ANSWER: &str = "resourceResync/request-update";
    let fleet = Fleet::start("managed", &[]).await;
    let mut call = fleet.subscribe(&fleet.east.name, "managed").await;
    let ((original, _), app) = (fleet.paths("web"), fleet.create_on_hub("web", json!({"finalizers": [PRUNING]})).await);
    let answer = |uid: &Value| json!({"kind": "Application", "name": "web", "namespace": fleet.ns, "uid": uid});
    take(&mut call, "application/create").await;
    fleet.hub.delete(&original).await;
    take(&mut call, QUESTION).await;
    call.send(Event::new(ANSWER, "web", "first", &answer(&app["metadata"]["uid"])));
    take(&mut call, "application/spec-update").await;
    take(&mut call, QUESTION).await;

    call.send(Event::new("application/delete", "web", "second", &app));
    // One stale answer comes before the next question, and one after it.
    call.send(Event::new(ANSWER, "web", "third", &answer(&app["metadata"]["uid"])));
    take(&mut call, QUESTION).await;
    call.tell(ANSWER, &answer(&app["metadata"]["uid"])).await;
    fleet.create_on_hub("sentinel", json!({})).await;
    let next = call.until(|event| event.name().starts_with("application/")).await;
    assert_eq!(next.payload()["metadata"]["name"], "sentinel");
    call.tell(ANSWER, &answer(&json!(""))).await;
    fleet.hub.until_gone(&original).await;
}

#[tokio::test]
async fn applications_that_wait_for_their_agent_are_listed_in_one_write() {
    let fleet = Fleet::start("managed", &[]).await;
    let names: Vec<String> = (100..200).map(|number| format!("app-{number}")).collect();
    for name in &names {
        fleet.create_on_hub(name, json!({})).await;
    }
    let ignored = json!({"labels": {"argocd-agent.argoproj-labs.io/ignore-sync": "true"}});
    fleet.create_on_hub("ignored", ignored).await;
    // A new replica's first list has them all.
    let (_replica, port) = fleet.replica(&[]).await;
    fleet.network.redirect(port);

    let inventory =
        fleet.in_argo("configmaps?watch=1&resourceVersion=0&fieldSelector=metadata.name=flagship-inventory-$east");
    let mut writes = fleet.hub.watch(&fleet.fill(&inventory)).await;
    let _agent = fleet.agent(Make::Ours).await;
    let lines: Vec<String> = names.iter().map(|name| fleet.fill(&format!("$east/{name}"))).collect();
    let first = writes.next().await;
    assert_eq!(first["object"]["data"]["applications"], lines.join("\n"), "{first}");
    for name in &names {
        fleet.east.until(&fleet.paths(name).1, |_| true).await;
    }
}
