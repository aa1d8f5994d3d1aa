//! Managed mode.

use serde_json::{Value, json};
use testbed::{
    argocd::{PRUNING, application, applications, project, projects},
    base64,
    grpc::Wire,
};

use super::*;
use crate::world::version;

for_both_agents!(
    spec_goes_down_status_comes_up_and_nothing_echoes,
    projects_repositories_and_keys_go_where_they_belong,
    sync_refresh_and_terminate_reach_the_member,
    deletion_waits_for_the_members_pruning,
    an_application_of_the_members_own_is_adopted,
    an_ignored_application_is_let_go_but_not_deleted,
);

async fn spec_goes_down_status_comes_up_and_nothing_echoes(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.agent(make).await;
    let metadata = json!({"labels": {"team": "shop"}, "finalizers": [PRUNING, "example.com/hub-only"]});
    let (original, copy) = fleet.synced("web", metadata).await;
    let arrived = fleet.east.get(&copy).await.ok();
    assert_eq!(arrived["spec"]["destination"], json!({"name": "in-cluster", "namespace": "shop"}));
    assert_eq!(
        (&arrived["metadata"]["finalizers"], &arrived["metadata"]["labels"]["team"]),
        (&json!([PRUNING]), &json!("shop"))
    );
    assert_eq!(arrived["metadata"]["annotations"]["argocd.argoproj.io/source-uid-mismatch-policy"], "upsert");

    // With schemaless CRDs this is a field that only a newer Argo CD knows. The published ones prune it on the hub.
    let mut change = revision("v2");
    (change["spec"]["futureField"], change["metadata"]) = (json!({"a": [1]}), json!({"labels": {"team": null}}));
    change["spec"]["source"]["helm"] = json!({"valuesObject": {"ratio": 0.9333333333333333}});
    let changed = fleet.hub.patch(&original, &change).await;
    let arrived = fleet.east.until(&copy, has_revision("v2")).await;
    assert!(String::from_utf8_lossy(&fleet.east.get(&copy).await.body).contains(r#""ratio":0.9333333333333333"#));
    assert_eq!(
        (&arrived["spec"]["futureField"], &arrived["metadata"]["labels"]),
        (&changed["spec"]["futureField"], &Value::Null)
    );

    let reported = fleet.east.patch(&copy, &health("Healthy")).await;
    let shown = fleet.hub.until(&original, has_health("Healthy")).await;
    assert_eq!(shown["spec"], changed["spec"]);
    let owned_by_users = |app: &Value| ["labels", "annotations", "finalizers"].map(|key| app["metadata"][key].clone());
    assert_eq!(owned_by_users(&shown), [Value::Null, Value::Null, json!([PRUNING, "example.com/hub-only"])]);
    fleet.network.reset();
    fleet.pass_sentinel().await;
    assert_eq!(version(&fleet.hub.get(&original).await.ok()), version(&shown));
    assert_eq!(version(&fleet.east.get(&copy).await.ok()), version(&reported));
    agent.finish();
}

async fn projects_repositories_and_keys_go_where_they_belong(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let on_hub = projects(&fleet.fill("argo-$ns"));
    let spec = |name: &str| json!({"destinations": [{"name": name, "namespace": "*"}], "sourceNamespaces": ["*"], "roles": [{"name": "dev"}]});
    fleet.hub.create(&on_hub, &project("shop", spec("east-*"))).await;
    fleet.hub.create(&on_hub, &project("other", spec("west-*"))).await;
    for (name, kind, project) in [
        ("git", "repository", "shop"),
        ("creds", "repo-creds", "shop"),
        ("theirs", "repository", "other"),
        ("global", "repository", ""),
        ("taken", "repository", "shop"),
    ] {
        let metadata = json!({"name": name, "labels": {"argocd.argoproj.io/secret-type": kind}});
        fleet
            .hub
            .create(
                &fleet.in_argo("secrets"),
                &json!({"metadata": metadata, "stringData": {"project": project, "password": "1"}}),
            )
            .await;
    }
    for name in ["argocd-gpg-keys-cm", "argocd-cm"] {
        fleet
            .hub
            .create(&fleet.in_argo("configmaps"), &json!({"metadata": {"name": name}, "data": {"KEY": "1"}}))
            .await;
    }
    let own = fleet.east.create(&fleet.path("secrets"), &json!({"metadata": {"name": "taken"}})).await;
    let agent = fleet.agent(make).await;

    let copy = fleet.east.until(&format!("{}/shop", projects(&fleet.ns)), |_| true).await;
    assert_eq!(
        copy["spec"],
        json!({"destinations": [{"name": "in-cluster", "server": "https://kubernetes.default.svc", "namespace": "*"}]})
    );
    fleet.east.until(&fleet.path("configmaps/argocd-gpg-keys-cm"), |keys| keys["data"]["KEY"] == "1").await;
    fleet.hub.patch(&fleet.in_argo("secrets/git"), &json!({"stringData": {"password": "2"}})).await;
    fleet.east.until(&fleet.path("secrets/git"), |secret| secret["data"]["password"] == base64("2")).await;
    fleet.east.until(&fleet.path("secrets/creds"), |_| true).await;
    let count = async |path: String| fleet.east.get(&path).await.ok()["items"].as_array().unwrap().len();
    assert_eq!(
        [count(projects(&fleet.ns)).await, count(fleet.path("secrets")).await, count(fleet.path("configmaps")).await],
        [1, 3, 1]
    );

    fleet.go_offline().await;
    fleet.hub.delete(&fleet.in_argo("secrets/git")).await;
    fleet.network.restore();
    fleet.east.until_gone(&fleet.path("secrets/git")).await;
    fleet.hub.patch(&format!("{on_hub}/shop"), &json!({"spec": spec("nobody")})).await;
    fleet.east.until_gone(&format!("{}/shop", projects(&fleet.ns))).await;
    fleet.east.until_gone(&fleet.path("secrets/creds")).await;
    assert_eq!(fleet.east.get(&fleet.path("secrets/taken")).await.ok(), own);
    agent.finish();
}

/// Also for autonomous mode, where `original` is the mirror.
pub async fn requests_are_carried_out(fleet: &Fleet, original: &str, copy: &str) {
    fleet.hub.patch(original, &sync_request("v1")).await;
    let operation = fleet.begin_operation(copy, "2026-01-01T00:00:00Z").await;
    assert_eq!(
        (&operation["sync"]["revision"], &operation["info"][0]["name"]),
        (&json!("v1"), &json!("flagship.dev/operation-id"))
    );
    let phase_is = |phase: &'static str| move |app: &Value| app["status"]["operationState"]["phase"] == phase;
    assert_eq!(fleet.hub.until(original, phase_is("Running")).await["operation"], operation);
    fleet.hub.patch(original, &json!({"status": {"operationState": {"phase": "Terminating"}}})).await;
    fleet.east.until(copy, phase_is("Terminating")).await;
    fleet.end_operation(copy).await;
    assert_eq!(fleet.hub.until(original, phase_is("Succeeded")).await["operation"], Value::Null);

    for (kind, time) in [("normal", "2026-01-01T00:01:00Z"), ("hard", "2026-01-01T00:02:00Z")] {
        fleet.hub.patch(original, &json!({"metadata": {"annotations": {REFRESH: kind}}})).await;
        fleet.east.until(copy, |app| app["metadata"]["annotations"][REFRESH] == kind).await;
        assert_eq!(fleet.hub.get(original).await.ok()["metadata"]["annotations"][REFRESH], kind);
        fleet
            .east
            .patch(copy, &json!({"metadata": {"annotations": {REFRESH: null}}, "status": {"reconciledAt": time}}))
            .await;
        fleet.hub.until(original, |app| app["metadata"]["annotations"][REFRESH].is_null()).await;
    }

    // An automatic sync shows on the hub, and is not taken for a request.
    fleet.east.patch(copy, &sync_request("automatic")).await;
    fleet.hub.until(original, |app| app["operation"]["sync"]["revision"] == "automatic").await;
    fleet.end_operation(copy).await;
    fleet.hub.until(original, |app| app["operation"].is_null()).await;
    fleet.pass_sentinel().await;
    let at_rest = fleet.east.get(copy).await.ok();
    assert_eq!((&at_rest["operation"], &at_rest["metadata"]["annotations"][REFRESH]), (&Value::Null, &Value::Null));
}

async fn sync_refresh_and_terminate_reach_the_member(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.agent(make).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    requests_are_carried_out(&fleet, &original, &copy).await;
    agent.finish();
}

#[tokio::test]
async fn an_agent_from_before_set_operation_gets_it_in_a_spec_update() {
    let fleet = Fleet::start("managed", &[]).await;
    let mut agent = fleet.stock_agent(Wire::Http2, "0.8.1");
    let (original, copy) = fleet.synced("web", json!({})).await;
    requests_are_carried_out(&fleet, &original, &copy).await;
    assert!(!agent.received().contains(&"application/set-operation web".to_owned()));
}

async fn deletion_waits_for_the_members_pruning(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let agent = fleet.agent(make).await;
    let pruned = json!({"finalizers": [PRUNING]});
    for is_online in [true, false] {
        let (cascading, plain) =
            (fleet.synced("cascading", pruned.clone()).await, fleet.synced("plain", json!({})).await);
        let (spared, lost) = (fleet.synced("spared", pruned.clone()).await, fleet.synced("lost", json!({})).await);
        if !is_online {
            fleet.go_offline().await;
            fleet.east.delete(&lost.1).await;
            fleet.create_on_hub("never-sent", pruned.clone()).await;
            fleet.hub.delete(&fleet.paths("never-sent").0).await;
        }
        // What `argocd app delete --cascade=false` does first.
        fleet.hub.patch(&spared.0, &json!({"metadata": {"finalizers": null}})).await;
        for (original, _) in [&cascading, &plain, &spared, &lost] {
            fleet.hub.delete(original).await;
        }
        fleet.network.restore();

        fleet.east.until(&cascading.1, |app| app["metadata"]["deletionTimestamp"].is_string()).await;
        for (original, copy) in [&plain, &spared, &lost, &fleet.paths("never-sent")] {
            tokio::join!(fleet.hub.until_gone(original), fleet.east.until_gone(copy));
        }
        assert_eq!(fleet.hub.get(&cascading.0).await.code, 200, "it waits for the pruning");
        fleet.east.patch(&cascading.1, &json!({"metadata": {"finalizers": null}})).await;
        fleet.hub.until_gone(&cascading.0).await;
        fleet.pass_sentinel().await;
        assert_eq!(fleet.east.get(&applications(&fleet.ns)).await.ok()["items"], json!([]));
    }
    agent.finish();
}

async fn an_application_of_the_members_own_is_adopted(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let own = fleet.east.create(&applications(&fleet.ns), &application("web")).await;
    let agent = fleet.agent(make).await;
    let (_, copy) = fleet.synced("web", json!({})).await;
    assert_eq!(fleet.east.get(&copy).await.ok()["metadata"]["uid"], own["metadata"]["uid"]);
    agent.finish();
}

async fn an_ignored_application_is_let_go_but_not_deleted(make: Make) {
    let fleet = Fleet::start("managed", &[]).await;
    let (agent, ignored) =
        (fleet.agent(make).await, json!({"labels": {"argocd-agent.argoproj-labs.io/ignore-sync": "true"}}));
    fleet.create_on_hub("hidden", ignored.clone()).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    fleet.hub.patch(&original, &json!({"metadata": ignored})).await;
    fleet.until_inventory_is("").await;
    fleet
        .hub
        .until(&fleet.member(), |it| it["status"]["agent"]["orphanedApplications"] == json!([fleet.fill("$east/web")]))
        .await;
    fleet.hub.delete(&original).await;
    fleet.east.patch(&copy, &revision("local")).await;
    fleet.pass_sentinel().await;
    assert!(has_revision("local")(&fleet.east.get(&copy).await.ok()));
    assert_eq!(fleet.east.get(&fleet.paths("hidden").1).await.code, 404);
    agent.finish();
}

#[tokio::test]
async fn drift_is_reverted_even_offline_without_fighting_argo_cd() {
    let fleet = Fleet::start("managed", &[]).await;
    let _agent = fleet.our_agent(&[]).await;
    let (_, copy) = fleet.synced("web", json!({})).await;
    fleet.until_connected(true).await;
    fleet.go_offline().await;
    let mut edit = revision("drifted");
    edit["metadata"] = json!({"finalizers": ["post-delete-finalizer.argocd.argoproj.io"]});
    fleet.east.patch(&copy, &edit).await;
    assert_eq!(
        fleet.east.until(&copy, has_revision("main")).await["metadata"]["finalizers"],
        edit["metadata"]["finalizers"]
    );

    let deleted = fleet.east.patch(&copy, &json!({"metadata": {"finalizers": null}})).await;
    fleet.east.delete(&copy).await;
    fleet.east.until(&copy, |anew| anew["metadata"]["uid"] != deleted["metadata"]["uid"]).await;
}

#[tokio::test]
async fn a_refusal_to_adopt_shows_on_the_hub_until_the_member_relents() {
    let fleet = Fleet::start("managed", &[]).await;
    let own = fleet.east.create(&applications(&fleet.ns), &application("web")).await;
    let _agent = fleet.our_agent(&["argocd.adoption=never"]).await;
    let (original, copy) = fleet.paths("web");
    for is_deleted in [true, false] {
        fleet.create_on_hub("web", json!({})).await;
        let refused = fleet.hub.until(&original, has_health("Degraded")).await;
        assert_eq!(refused["status"]["conditions"][0]["type"], "AgentError");
        if is_deleted {
            fleet.hub.delete(&original).await;
            fleet.hub.until_gone(&original).await;
        }
        assert_eq!(fleet.east.get(&copy).await.ok(), own);
    }
    fleet
        .east
        .patch(&copy, &json!({"metadata": {"annotations": {"argocd.argoproj.io/adoption-policy": "always"}}}))
        .await;
    fleet.hub.until(&original, |app| app["status"]["conditions"].is_null()).await;
}

#[tokio::test]
async fn selectors_let_applications_move_over_one_at_a_time() {
    let fleet = Fleet::start("managed", &["principal.selector=via=agent"]).await;
    let _agent = fleet.our_agent(&["argocd.selector=via=agent"]).await;
    let (untouched, moved) = (fleet.create_on_hub("old", json!({})).await, json!({"labels": {"via": "agent"}}));
    fleet.synced("new", moved.clone()).await;
    let (original, copy) = fleet.paths("old");
    assert_eq!((fleet.hub.get(&original).await.ok(), fleet.east.get(&copy).await.code), (untouched, 404));

    // The member's other Argo CD has one of that name, which is not the agent's to take.
    let theirs = fleet.east.create(&applications(&fleet.ns), &application("old")).await;
    fleet.hub.patch(&original, &json!({"metadata": moved})).await;
    fleet.hub.until(&original, has_health("Degraded")).await;
    assert_eq!(fleet.east.get(&copy).await.ok(), theirs);
    fleet.east.patch(&copy, &json!({"metadata": moved})).await;
    fleet.east.until(&copy, |app| app["metadata"]["annotations"][SOURCE_UID].is_string()).await;
}

#[tokio::test]
async fn what_argo_cd_tidies_is_no_drift_and_an_adopted_project_is_given_back() {
    let fleet = Fleet::start("managed", &[]).await;
    let (on_hub, on_member) = (projects(&fleet.fill("argo-$ns")), projects(&fleet.ns));
    fleet.east.create(&on_member, &project("default", json!({}))).await;
    fleet
        .hub
        .create(&on_hub, &project("default", json!({"destinations": [{"name": "*"}], "sourceNamespaces": ["*"]})))
        .await;
    let _agent = fleet.our_agent(&[]).await;
    let (original, copy) = fleet.synced("web", json!({})).await;
    fleet.hub.patch(&original, &json!({"spec": {"syncPolicy": {"automated": {}}, "source": {"directory": {"recurse": false}, "targetRevision": "v2"}}})).await;
    assert_eq!(fleet.east.until(&copy, has_revision("v2")).await["spec"]["syncPolicy"], json!({"automated": {}}));
    let tidied = fleet.east.patch(&copy, &json!({"spec": {"source": {"directory": null}}})).await;
    fleet.pass_sentinel().await;
    assert_eq!(version(&fleet.east.get(&copy).await.ok()), version(&tidied));

    let is_copy = |project: &Value| project["metadata"]["annotations"][SOURCE_UID].is_string();
    fleet.east.until(&format!("{on_member}/default"), is_copy).await;
    fleet.hub.delete(&format!("{on_hub}/default")).await;
    fleet.east.until(&format!("{on_member}/default"), |project| !is_copy(project)).await;
}

#[tokio::test]
async fn a_members_labels_reach_its_cluster_secret_beside_those_that_others_put_there() {
    let fleet = Fleet::start("managed", &[]).await;
    let _call = fleet.subscribe(&fleet.east.name, "managed").await;
    let secret = fleet.fill(&fleet.in_argo("secrets/cluster-$east"));
    let labels = |labels: Value| json!({"metadata": {"labels": labels}});
    let shown = |secret: &Value| {
        json!(["env", "team", "argocd.argoproj.io/secret-type"].map(|key| &secret["metadata"]["labels"][key]))
    };
    fleet.hub.until(&secret, |_| true).await;
    fleet.hub.patch(&secret, &labels(json!({"team": "theirs"}))).await;
    for env in [json!("prod"), json!("test"), Value::Null] {
        let team = env.as_str().map(|_| "ours");
        fleet
            .hub
            .patch(&fleet.member(), &labels(json!({"env": env, "team": team, "argocd.argoproj.io/secret-type": team})))
            .await;
        fleet.hub.until(&secret, |secret| shown(secret) == json!([env, "theirs", "cluster"])).await;
    }
}
