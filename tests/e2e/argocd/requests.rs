//! Syncs and refreshes that an agent loses, or says too little about.

use testbed::grpc::Event;

use super::*;

const HYDRATE: &str = "argocd.argoproj.io/hydrate";
const TIMESTAMP: &str = "argocd.argoproj.io/refresh-timestamp";

pub async fn take(call: &mut Call, name: &str) -> Value {
    let event: Event = call.until(|event| event.name() == name).await;
    call.send(event.acknowledgement());
    event.payload()
}

#[tokio::test]
async fn a_sync_that_a_stock_agent_loses_is_sent_again_and_one_that_is_terminated_first_ends() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut call = fleet.subscribe(&fleet.east.name, "managed").await;
    let ((original, _), mut report) = (fleet.paths("web"), fleet.create_on_hub("web", json!({})).await);
    fleet.hub.patch(&original, &sync_request("wanted")).await;
    let first = take(&mut call, "application/set-operation").await;

    // The end of an automatic sync has erased it.
    let time = "2026-01-01T00:00:00Z";
    let state = json!({"phase": "Succeeded", "startedAt": time, "finishedAt": time, "operation": {"sync": {}}});
    report["status"] = json!({"operationState": state});
    call.tell("application/status-update", &report).await;
    assert_eq!(take(&mut call, "application/set-operation").await["operation"], first["operation"]);

    fleet.hub.patch(&original, &json!({"status": {"operationState": {"phase": "Terminating"}}})).await;
    let ended = fleet.hub.until(&original, |app| app["operation"].is_null()).await;
    assert_eq!(ended["status"]["operationState"]["phase"], "Failed");
    fleet.hub.patch(&original, &sync_request("next")).await;
    let next = call.until(|event| event.name().ends_with("-operation")).await;
    assert_eq!(next.payload()["operation"]["sync"]["revision"], "next");
}

#[tokio::test]
async fn a_refresh_ends_although_a_stock_agents_report_shows_no_new_reconciliation() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut call = fleet.subscribe(&fleet.east.name, "managed").await;
    let ((original, _), report) = (fleet.paths("web"), fleet.create_on_hub("web", json!({})).await);
    take(&mut call, "application/create").await;
    fleet.hub.patch(&original, &json!({"metadata": {"annotations": {REFRESH: "normal"}}})).await;
    take(&mut call, "application/spec-update").await;
    call.tell("application/status-update", &report).await;
    fleet.hub.until(&original, |app| app["metadata"]["annotations"].is_null()).await;
}

#[tokio::test]
async fn what_argo_cd_sets_along_with_a_refresh_goes_down_once_and_is_cleared_with_it() {
    let fleet = Fleet::start("managed", &[]).await;
    let _agent = fleet.our_agent(&[]).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    let request = json!({REFRESH: "hard", HYDRATE: "hard", TIMESTAMP: "2026-01-01T00:00:00Z"});
    fleet.hub.patch(&original, &json!({"metadata": {"annotations": request}})).await;
    let values = |annotations: &Value| [REFRESH, HYDRATE, TIMESTAMP].map(|name| annotations[name].clone());
    fleet.east.until(&copy, |app| values(&app["metadata"]["annotations"]) == values(&request)).await;
    let done = json!({"metadata": {"annotations": {REFRESH: null, HYDRATE: null, TIMESTAMP: null}}});
    fleet.east.patch(&copy, &done).await;
    fleet.hub.until(&original, |app| app["metadata"]["annotations"].is_null()).await;
    fleet.pass_sentinel().await;
    assert_eq!(values(&fleet.east.get(&copy).await.ok()["metadata"]["annotations"]), values(&Value::Null));
}

#[tokio::test]
async fn a_sync_does_not_wait_behind_a_refresh_that_is_never_acknowledged() {
    let fleet = Fleet::start("autonomous", &[]).await;
    let mut call = fleet.subscribe(&fleet.east.name, "autonomous").await;
    let mut app = argocd::application("web");
    app["metadata"]["uid"] = "1".into();
    call.tell("application/create", &app).await;
    let mirror = fleet.paths("web").0;
    fleet.hub.patch(&mirror, &json!({"metadata": {"annotations": {REFRESH: "normal"}}})).await;
    call.until(|event| event.name() == "application/spec-update").await;
    fleet.hub.patch(&mirror, &sync_request("wanted")).await;
    while call.next().await.unwrap().name() != "application/set-operation" {}
}

#[tokio::test]
async fn a_report_whose_first_write_fails_is_acknowledged_without_being_sent_again() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut call = fleet.subscribe(&fleet.east.name, "managed").await;
    fleet.create_on_hub("web", json!({})).await;
    let mut report = take(&mut call, "application/create").await;
    report["status"] = health("Healthy")["status"].take();
    fleet.hub.relay.cut();
    tokio::join!(call.tell("application/status-update", &report), async {
        fleet.daemon.logged("will try again key=Application").await;
        fleet.hub.relay.restore();
    });
    assert!(has_health("Healthy")(&fleet.hub.get(&fleet.paths("web").0).await.ok()));
}

#[tokio::test]
async fn a_sync_of_an_application_that_our_agent_refuses_fails() {
    let fleet = Fleet::start("managed", &[]).await;
    fleet.east.create(&applications(&fleet.ns), &argocd::application("web")).await;
    let _agent = fleet.our_agent(&["argocd.adoption=never"]).await;
    fleet.create_on_hub("web", json!({})).await;
    let original = fleet.paths("web").0;
    fleet.hub.patch(&original, &sync_request("any")).await;
    let ended = fleet.hub.until(&original, |app| app["operation"].is_null()).await;
    assert_eq!(ended["status"]["operationState"]["phase"], "Error");
}
