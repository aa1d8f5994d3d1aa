//! Crashes, outages and restores.

use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{
    Ca, Client, FakeReply, FakeServer,
    argocd::{PRUNING, applications, project, projects},
    eventually, expect,
};

use super::*;

for_both_agents!(
    an_offline_sync_runs_once,
    a_restored_hub_deletes_nothing,
    a_half_restored_hub_deletes_no_project_or_repository,
    orphans_are_pruned_only_if_config_says_so,
);

#[tokio::test]
async fn killing_either_end_during_a_burst_loses_nothing() {
    let mut fleet = Fleet::start("managed", &[]).await;
    let (mut agent, Fleet { daemon, stage, .. }) = (fleet.our_agent(&[]).await, &mut fleet);
    let (on_hub, on_member) = (applications(&stage.east.name), applications(&stage.ns));
    for round in 0..4 {
        let write = async |number: usize| {
            let (name, mut app) = (format!("app-{round}-{number}"), testbed::argocd::application(""));
            app["metadata"]["name"] = name.clone().into();
            stage.hub.create(&on_hub, &app).await;
            stage.hub.patch(&format!("{on_hub}/{name}"), &revision(&name)).await;
            let earlier = format!("app-{}-{number}", round - 1);
            stage.east.send("PATCH", &format!("{on_member}/{earlier}"), &health("Healthy")).await;
            if round > 0 && number.is_multiple_of(4) {
                stage.hub.delete(&format!("{on_hub}/{earlier}")).await;
            }
        };
        let kill = async {
            stage.east.until(&format!("{on_member}/app-{round}-1"), |_| true).await;
            if round % 2 == 0 { daemon.restart().await } else { agent.restart().await }
        };
        tokio::join!(join_all((0..24).map(write)), kill);
    }

    let summary = async |cluster: &Client, path: &str| -> Vec<Value> {
        let list = cluster.get(path).await.ok();
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| json!([it["metadata"]["name"], it["spec"]["source"], it["status"]]))
            .collect()
    };
    eventually("both sides to agree", async || {
        let (originals, copies) = (summary(&stage.hub, &on_hub).await, summary(&stage.east, &on_member).await);
        expect(originals.len() == 4 * 24 - 3 * 6 && originals == copies, (originals.len(), copies.len()))
    })
    .await;
}

#[tokio::test]
async fn a_copy_that_lands_after_its_deletion_goes_too_and_a_namesake_stays() {
    let fleet = Fleet::start("managed", &[]).await;
    let _agent = fleet.our_agent(&[]).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    let mut late = fleet.east.get(&copy).await.ok();
    late["metadata"]["resourceVersion"].take();
    fleet.hub.delete(&original).await;
    fleet.until_inventory_is("").await;

    fleet.east.create(&applications(&fleet.ns), &late).await;
    fleet.east.until_gone(&copy).await;
    fleet.go_offline().await;
    fleet.east.create(&applications(&fleet.ns), &late).await;
    fleet.network.restore();
    fleet.east.until_gone(&copy).await;

    late["metadata"]["annotations"]["argocd.argoproj.io/source-uid"] = "of-another-original".into();
    fleet.east.create(&applications(&fleet.ns), &late).await;
    fleet.hub.until(&fleet.member(), |member| member["status"]["agent"]["orphanedApplications"][0].is_string()).await;
    fleet.east.get(&copy).await.ok();
}

#[tokio::test]
async fn a_deletion_that_is_under_way_as_the_copy_is_sent_still_takes_the_copy() {
    let fleet = Fleet::start("managed", &[]).await;
    let _agent = fleet.our_agent(&[]).await;
    fleet.until_connected(true).await;
    fleet.go_offline().await;
    fleet.create_on_hub("web", json!({})).await;
    let (original, copy) = fleet.paths("web");

    // A slow webhook holds the race open.
    let stage = tokio::sync::watch::Sender::new("unused");
    let shared = stage.clone();
    let admit = move |_, body: bytes::Bytes| {
        let (stage, mut review) = (shared.clone(), serde_json::from_slice::<Value>(&body).unwrap());
        async move {
            let is_dry_run = review["request"]["dryRun"] == true;
            if is_dry_run {
                stage.send_replace("in force");
            } else if *stage.borrow() == "in force" {
                stage.send_replace("holding");
                stage.subscribe().wait_for(|it| *it == "released").await.unwrap();
            }
            review["response"] = json!({"uid": review["request"]["uid"], "allowed": true});
            FakeReply::new(200, review.to_string()).with_header("content-type", "application/json")
        }
    };
    let webhook = FakeServer::start(Some((&Ca::new("webhook"), "h2")), admit).await;
    let configuration = json!({"metadata": {"name": fleet.ns}, "webhooks": [{
        "name": "slow.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "timeoutSeconds": 30,
        "clientConfig": {"url": webhook.client.url(), "caBundle": testbed::base64(&webhook.client.ca)},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": fleet.east.name}},
        "rules": [{"operations": ["DELETE"], "apiGroups": ["argoproj.io"], "apiVersions": ["*"], "resources": ["*"]}],
    }]});
    fleet.hub.create("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", &configuration).await;
    eventually("the webhook", async || {
        fleet.hub.send("DELETE", &original, &json!({"dryRun": ["All"]})).await.ok();
        expect(*stage.borrow() == "in force", *stage.borrow())
    })
    .await;

    let sync = async {
        stage.subscribe().wait_for(|it| *it == "holding").await.unwrap();
        fleet.network.restore();
        fleet.east.until(&copy, |_| true).await;
        stage.send_replace("released");
    };
    tokio::join!(fleet.hub.delete(&original), sync);
    tokio::join!(fleet.hub.until_gone(&original), fleet.east.until_gone(&copy));
}

#[tokio::test]
async fn a_replica_that_has_lost_the_hub_sends_nothing_old() {
    let fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.our_agent(&[]).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    fleet.go_offline().await;
    fleet.hub.relay.cut();
    // As another replica would have done.
    fleet.hub.patch(&original, &revision("v2")).await;
    drop(agent);
    let newer = fleet.east.patch(&copy, &revision("v2")).await;
    fleet.network.restore();
    let agent = fleet.spawn_agent(&fleet.east, &[]).await;
    agent.logged("no link to the principal").await;
    fleet.hub.relay.restore();
    agent.ready().await;
    fleet.pass_sentinel().await;
    assert_eq!(fleet.east.get(&copy).await.ok()["metadata"]["generation"], newer["metadata"]["generation"]);
}

async fn an_offline_sync_runs_once(make: Make) {
    let mut fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.agent(make).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    fleet.go_offline().await;
    // Reported after the request was made, but older than it.
    fleet.east.patch(&copy, &health("Missing")).await;
    fleet.hub.patch(&original, &sync_request("wanted")).await;
    fleet.hub.patch(&original, &revision("v2")).await;
    fleet.hub.patch(&original, &revision("v3")).await;
    fleet.daemon.restart().await;
    fleet.network.restore();

    assert_eq!(fleet.hub.until(&original, has_health("Missing")).await["operation"]["sync"]["revision"], "wanted");
    assert!(
        has_revision("v3")(&fleet.east.until(&copy, |app| app["operation"].is_object()).await),
        "the spec goes first"
    );
    // It runs and ends unseen, so the hub still has the request when the link is back.
    fleet.pass_sentinel().await;
    fleet.go_offline().await;
    fleet.begin_operation(&copy, "2026-01-01T00:00:00Z").await;
    fleet.end_operation(&copy).await;
    if make == Make::Ours {
        fleet.daemon.restart().await;
    }
    fleet.network.restore();
    fleet.hub.until(&original, |app| app["operation"].is_null()).await;
    fleet.pass_sentinel().await;
    assert_eq!(fleet.east.get(&copy).await.ok()["operation"], Value::Null);
    agent.finish();
}

#[tokio::test]
async fn our_agent_never_starts_an_id_twice_and_waits_for_a_running_operation() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut agent = fleet.our_agent(&[]).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    let mut backup = Value::Null;
    for name in ["first", "second"] {
        fleet.hub.patch(&original, &sync_request(name)).await;
        let operation = fleet.begin_operation(&copy, "2026-01-01T00:00:00Z").await;
        backup = if backup.is_null() { json!({"operation": operation, "status": null}) } else { backup };
        fleet.end_operation(&copy).await;
        fleet.hub.until(&original, |app| app["operation"].is_null()).await;
    }
    fleet.go_offline().await;
    fleet.hub.patch(&original, &backup).await;
    fleet.network.restore();
    agent.restart().await;
    fleet.hub.until(&original, |app| app["operation"].is_null()).await;
    assert_eq!(fleet.east.get(&copy).await.ok()["operation"], Value::Null);

    fleet.go_offline().await;
    fleet.east.patch(&copy, &sync_request("automatic")).await;
    fleet.hub.patch(&original, &sync_request("third")).await;
    fleet.network.restore();
    fleet.until_connected(true).await;
    fleet.pass_sentinel().await;
    assert_eq!(fleet.begin_operation(&copy, "2026-01-01T00:05:00Z").await["sync"]["revision"], "automatic");
    fleet.end_operation(&copy).await;
    fleet.east.until(&copy, |app| app["operation"]["sync"]["revision"] == "third").await;
}

#[tokio::test]
async fn an_older_status_erases_no_request() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut call = fleet.subscribe(&fleet.east.name, "managed").await;
    let ((original, _), mut stale) = (fleet.paths("web"), fleet.create_on_hub("web", json!({})).await);
    let mut request = sync_request("v1");
    request["metadata"] = json!({"annotations": {REFRESH: "normal"}});
    fleet.hub.patch(&original, &request).await;
    let sent = call.until(|event| event.name() == "application/set-operation").await;
    call.send(sent.acknowledgement());
    assert!(
        sent.payload()["metadata"]["resourceVersion"].is_null()
            && sent.payload()["metadata"]["finalizers"] == json!([])
    );

    stale["status"] = health("Missing")["status"].take();
    call.tell("application/status-update", &stale).await;
    let kept = fleet.hub.get(&original).await.ok();
    assert!(has_health("Missing")(&kept));
    assert_eq!(
        (&kept["operation"], &kept["metadata"]["annotations"][REFRESH]),
        (&sent.payload()["operation"], &json!("normal"))
    );
}

/// Removes an object as a lost etcd would, with no finalizer getting a say.
async fn wipe(fleet: &Fleet, path: &str) {
    fleet.hub.patch(path, &json!({"metadata": {"finalizers": null}})).await;
    fleet.hub.delete(path).await;
}

async fn a_restored_hub_deletes_nothing(make: Make) {
    let mut fleet = Fleet::start("managed", &[]).await;
    let (agent, pruned) = (fleet.agent(make).await, json!({"finalizers": [PRUNING]}));
    let (restored, missing) =
        (fleet.synced("restored", pruned.clone()).await, fleet.synced("missing", pruned.clone()).await);
    let uids = async |fleet: &Fleet| {
        let list = fleet.east.get(&applications(&fleet.ns)).await.ok();
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| json!([it["metadata"]["uid"], it["metadata"]["deletionTimestamp"]]))
            .collect::<Vec<_>>()
    };
    let before = uids(&fleet).await;

    fleet.daemon.signal("KILL");
    fleet.daemon.exited().await;
    for path in [&restored.0, &missing.0, &fleet.member(), &fleet.in_argo("configmaps/argocd-agent-principal-identity")]
    {
        wipe(&fleet, path).await;
    }
    // The inventory stays, as if it had been restored first.
    // First it cannot read the hub, then the hub is empty, then it has an old backup with new UIDs.
    fleet.hub.relay.cut();
    let regain = async |stage: &Stage, network: &Relay| {
        stage.hub.relay.until_dialled().await;
        network.until_dialled().await;
        stage.hub.relay.restore();
    };
    tokio::join!(fleet.daemon.restart(), regain(&fleet.stage, &fleet.network));
    fleet.create_own(MEMBERS, "MemberCluster", &fleet.east.name, json!({"agent": {}})).await;
    let orphans_are = |names: Value| move |member: &Value| member["status"]["agent"]["orphanedApplications"] == names;
    fleet
        .hub
        .until(&fleet.member(), orphans_are(json!([fleet.fill("$east/missing"), fleet.fill("$east/restored")])))
        .await;
    fleet.synced("restored", pruned).await;
    fleet.hub.until(&fleet.member(), orphans_are(json!([fleet.fill("$east/missing")]))).await;
    fleet
        .daemon
        .until_metric(&fleet.fill("flagship_principal_orphaned_applications{agent=\"$east\"}"), Some(1.0))
        .await;
    fleet.pass_sentinel().await;
    assert_eq!(uids(&fleet).await, before);
    agent.finish();
}

async fn a_half_restored_hub_deletes_no_project_or_repository(make: Make) {
    let mut fleet = Fleet::start("managed", &[]).await;
    let on_hub = projects(&fleet.fill("argo-$ns"));
    let spec = json!({"destinations": [{"name": "east-*", "namespace": "*"}], "sourceNamespaces": ["*"]});
    fleet.hub.create(&on_hub, &project("shop", spec)).await;
    for name in ["restored", "missing"] {
        let metadata = json!({"name": name, "labels": {"argocd.argoproj.io/secret-type": "repository"}});
        let secret = json!({"metadata": metadata, "stringData": {"project": "shop"}});
        fleet.hub.create(&fleet.in_argo("secrets"), &secret).await;
    }
    let agent = fleet.agent(make).await;
    let copies =
        [format!("{}/shop", projects(&fleet.ns)), fleet.path("secrets/restored"), fleet.path("secrets/missing")];
    let before = join_all(copies.iter().map(|path| fleet.east.until(path, |_| true))).await;

    fleet.daemon.signal("KILL");
    fleet.daemon.exited().await;
    wipe(&fleet, &format!("{on_hub}/shop")).await;
    wipe(&fleet, &fleet.in_argo("secrets/missing")).await;
    fleet.daemon.restart().await;
    fleet.pass_sentinel().await;
    for (path, before) in copies.iter().zip(before) {
        assert_eq!(fleet.east.get(path).await.ok(), before);
    }
    agent.finish();
}

async fn orphans_are_pruned_only_if_config_says_so(make: Make) {
    let fleet = Fleet::start("managed", &["principal.prune_orphans=true"]).await;
    let agent = fleet.agent(make).await;
    let own = fleet.east.create(&applications(&fleet.ns), &testbed::argocd::application("own")).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    fleet.go_offline().await;
    wipe(&fleet, &fleet.fill(&fleet.in_argo("configmaps/flagship-inventory-$east"))).await;
    wipe(&fleet, &original).await;
    fleet.network.restore();
    fleet.east.until_gone(&copy).await;
    assert_eq!(fleet.east.get(&applications(&fleet.ns)).await.ok()["items"], json!([own]));
    agent.finish();
}

#[tokio::test]
async fn a_member_whose_api_server_is_down_catches_up() {
    let fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.our_agent(&[]).await;
    fleet.east.relay.cut();
    fleet.create_on_hub("web", json!({})).await;
    agent.logged("will try again").await;
    fleet.east.relay.restore();
    fleet.east.until(&fleet.paths("web").1, |_| true).await;
}

#[tokio::test]
async fn a_deletion_that_hangs_can_be_terminated_and_unstuck() {
    let fleet = Fleet::start("managed", &[]).await;
    let _agent = fleet.our_agent(&[]).await;
    let (original, copy) = fleet.synced("web", json!({"finalizers": [PRUNING]})).await;
    fleet.east.patch(&copy, &sync_request("automatic")).await;
    fleet.begin_operation(&copy, "2026-01-01T00:00:00Z").await;
    fleet.hub.until(&original, |app| app["status"]["operationState"]["phase"] == "Running").await;
    fleet.hub.delete(&original).await;
    fleet.east.until(&copy, |app| app["metadata"]["deletionTimestamp"].is_string()).await;
    fleet.pass_sentinel().await;

    fleet.hub.patch(&original, &json!({"status": {"operationState": {"phase": "Terminating"}}})).await;
    fleet.east.until(&copy, |app| app["status"]["operationState"]["phase"] == "Terminating").await;
    fleet.hub.patch(&original, &json!({"metadata": {"finalizers": null}})).await;
    tokio::join!(fleet.east.until_gone(&copy), fleet.hub.until_gone(&original));
}

#[tokio::test]
async fn nothing_stays_terminating_on_the_hub_for_want_of_an_agent_or_controller() {
    let fleet = Fleet::start("managed", &[]).await;
    let (agent, projects) = (fleet.our_agent(&[]).await, testbed::argocd::projects(&fleet.fill("argo-$ns")));
    let (original, copy) = fleet.synced("web", json!({"finalizers": [PRUNING]})).await;
    let mut project = testbed::argocd::project("default", json!({}));
    project["metadata"]["finalizers"] = json!([PRUNING]);
    fleet.hub.create(&projects, &project).await;
    drop(agent);
    for path in [&format!("{projects}/default"), &original, &fleet.member()] {
        fleet.hub.delete(path).await;
    }
    fleet.hub.until_gone(&original).await;
    fleet.hub.until_gone(&format!("{projects}/default")).await;
    assert!(fleet.east.get(&copy).await.ok()["metadata"]["deletionTimestamp"].is_null());
}

#[tokio::test]
async fn agents_that_connect_together_share_their_check_of_the_hub() {
    const AGENTS: usize = 40;
    let fleet = Fleet::start("managed", &["principal.mapping=destination"]).await;
    fleet.subscribe(&fleet.east.name, "managed").await.next().await.unwrap();
    let names: Vec<String> = (0..AGENTS).map(|_| testbed::unique("crowd")).collect();
    for name in &names {
        fleet.create_own(MEMBERS, "MemberCluster", name, json!({"agent": {}})).await;
    }

    // The hub counts requests by FlowSchema, and no other test's match this one.
    let reads = json!({"verbs": ["get"], "apiGroups": [""], "resources": ["configmaps"], "namespaces": [fleet.fill("argo-$ns")]});
    let rule = json!({"subjects": [{"kind": "User", "user": {"name": DAEMON_ACCOUNT}}], "resourceRules": [reads]});
    let spec =
        json!({"matchingPrecedence": 500, "priorityLevelConfiguration": {"name": "workload-low"}, "rules": [rule]});
    let schemas = "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas";
    fleet.hub.create(schemas, &json!({"metadata": {"name": fleet.ns}, "spec": spec})).await;
    let series = fleet.fill(r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="$ns","#);
    let count = async || {
        let metrics = fleet.hub.kubectl("default").run("get --raw /metrics").await.stdout();
        let line = metrics.lines().find(|line| line.starts_with(&series)).ok_or("no request has matched")?;
        Ok::<usize, String>(line.rsplit(' ').next().unwrap().parse().unwrap())
    };
    let before = eventually("the FlowSchema to apply", async || {
        fleet.subscribe(&names[AGENTS - 1], "managed").await.next().await.unwrap();
        count().await
    })
    .await;

    fleet.hub.relay.set_line(std::time::Duration::from_secs(1), None);
    join_all(names.iter().map(async |name| fleet.subscribe(name, "managed").await.next().await.unwrap())).await;
    let checks = count().await.unwrap() - before;
    assert!((1..AGENTS / 2).contains(&checks), "{checks} checks");
}
