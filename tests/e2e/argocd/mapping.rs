//! Which namespaces and agents an Application may reach.

use serde_json::json;
use testbed::argocd::{application, applications};

use super::*;

#[tokio::test]
async fn destinations_choose_the_agent_and_a_change_moves_the_application() {
    let fleet = Fleet::start("managed", &["principal.mapping=destination"]).await;
    fleet.create_own(MEMBERS, "MemberCluster", &fleet.west.name, json!({"agent": {}})).await;
    fleet.west.bind(Some(&fleet.ns), "flagship-agent", "User", AGENT_ACCOUNT).await;
    fleet.east.bind(None, "flagship-agent-any-namespace", "User", AGENT_ACCOUNT).await;
    let _east = fleet
        .our_agent(&[
            "argocd.mapping=destination",
            "argocd.allowed_namespaces=[team-$ns]",
            "argocd.create_namespaces=true",
        ])
        .await;
    let _west = fleet.spawn_agent(&fleet.west, &["argocd.mapping=destination"]).await;
    let path = |namespace: &str| format!("{}/web", applications(&fleet.fill(namespace)));
    let addressed = |agent: &str| json!({"spec": {"destination": {"name": agent}}});
    for namespace in ["argo-$ns", "team-$ns", "denied-$ns", "$ns-unlisted"].map(|it| fleet.fill(it)) {
        fleet.hub.send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": namespace}})).await;
        let mut app = application("web");
        app["spec"]["destination"]["name"] = fleet.east.name.clone().into();
        app["metadata"]["finalizers"] = json!([argocd::PRUNING]);
        fleet.hub.create(&applications(&namespace), &app).await;
    }

    for (on_hub, on_member, is_remapped) in [("argo-$ns", "$ns", true), ("team-$ns", "team-$ns", false)] {
        let copy = fleet.east.until(&path(on_member), |_| true).await;
        assert_eq!(copy["metadata"]["annotations"]["argocd.argoproj.io/namespace-remapped"] == "true", is_remapped);
        fleet.east.patch(&path(on_member), &health("Healthy")).await;
        fleet.hub.until(&path(on_hub), has_health("Healthy")).await;
    }
    let denied = fleet.hub.until(&path("denied-$ns"), has_health("Degraded")).await;
    assert!(denied["status"]["conditions"][0]["message"].as_str().unwrap().contains("argocd.allowed_namespaces"));
    fleet.until_inventory_is("argo-$ns/web\ndenied-$ns/web\nteam-$ns/web").await;
    fleet.hub.delete(&path("denied-$ns")).await;
    fleet.hub.until_gone(&path("denied-$ns")).await;

    fleet.hub.patch(&path("argo-$ns"), &addressed(&fleet.west.name)).await;
    fleet.west.until(&path("$ns"), |_| true).await;
    // No controller runs here, so it could not go if it were to be pruned.
    fleet.east.until_gone(&path("$ns")).await;
    fleet.until_inventory_is("team-$ns/web").await;

    // A typing mistake is no reason to delete.
    fleet.hub.patch(&path("team-$ns"), &addressed("eats")).await;
    fleet.until_inventory_is("").await;
    assert_eq!(fleet.east.get(&path("team-$ns")).await.code, 200);
}

#[tokio::test]
async fn no_agent_reads_or_changes_anothers_applications() {
    for mapping in ["namespace", "destination"] {
        let fleet = Fleet::start("managed", &[&format!("principal.mapping={mapping}")]).await;
        let mut app = application("web");
        app["spec"]["destination"]["name"] = fleet.east.name.clone().into();
        let (victim, (path, _)) = (fleet.hub.create(&applications(&fleet.east.name), &app).await, fleet.paths("web"));
        fleet.create_own(MEMBERS, "MemberCluster", &fleet.west.name, json!({"agent": {}})).await;
        let mut call = fleet.subscribe(&fleet.west.name, "managed").await;

        let mut forged = victim.clone();
        forged["status"] = health("Degraded")["status"].take();
        for action in ["status-update", "spec-update", "create", "delete"] {
            call.tell(&format!("application/{action}"), &forged).await;
        }
        call.tell(
            "application/error",
            &json!({"resourceName": "web", "resourceNamespace": fleet.east.name, "message": "x"}),
        )
        .await;
        let request =
            json!({"kind": "Application", "name": "web", "namespace": fleet.east.name, "uid": "", "checksum": null});
        call.tell("resourceResync/request-update", &request).await;
        // Anything that leaked would come before west's own Application.
        let mut own = application("sentinel");
        own["spec"]["destination"]["name"] = fleet.west.name.clone().into();
        fleet.hub.create_namespace(&fleet.west.name).await;
        fleet.hub.create(&applications(&fleet.west.name), &own).await;
        let first = call.until(|event| event.name().starts_with("application/")).await;
        assert_eq!(first.payload()["metadata"]["name"], "sentinel", "{first:?}");
        assert_eq!(fleet.hub.get(&path).await.ok(), victim);
    }
}

#[tokio::test]
async fn an_agents_namespace_is_created_if_asked_for() {
    let fleet =
        Fleet::start("managed", &["principal.create_namespaces=true", "principal.namespace_labels={made: here}"]).await;
    for (name, code) in [(fleet.fill("new-$ns"), 200), (fleet.fill("$ns-unlisted"), 404)] {
        fleet.create_own(MEMBERS, "MemberCluster", &name, json!({"agent": {}})).await;
        fleet.subscribe(&name, "managed").await;
        let namespace = fleet.hub.get(&format!("/api/v1/namespaces/{name}")).await;
        assert!(
            namespace.code == code && (code == 404 || namespace.json()["metadata"]["labels"]["made"] == "here"),
            "{namespace:?}"
        );
    }
}
