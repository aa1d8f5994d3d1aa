//! The proxy behind the hub's own API server.

use serde_json::json;
use testbed::{Cluster, Daemon, Etcd, Output};

use super::access::seen_as;
use crate::world::{Stage, World, change, flagship, until_code};

/// Has a hub of its own: the APIService is one per cluster, and discovery would miss it once the test is over.
#[tokio::test]
async fn users_reach_the_fleet_through_the_hub_with_their_usual_credentials() {
    let (stage, hub) = (Stage::new().await, Cluster::start("front", &Etcd::start(), &[]).await);
    let token = hub.prepare_as_hub(flagship()).await;
    for site in [&stage.east, &stage.west] {
        hub.register("flagship-system", json!({"name": site.name}), site, site.token).await;
        stage.put(site, &["a"]).await;
    }
    hub.apply(include_str!("../../../manifests/components/access/rbac.yaml")).await;
    hub.apply(include_str!("../../../manifests/base/roles.yaml")).await;
    let settings = ["proxy.member_timeout=20s", "proxy.api_service=true", "access.enabled=true", "access.admins=false"];
    let daemon = Daemon::spawn(flagship(), &hub.with_token(&token), "flagship-system", &settings);
    let shipped = include_str!("../../../manifests/components/api-service/api-service.yaml");
    hub.apply(&format!(
        "{}---\n{{apiVersion: v1, kind: Service, metadata: {{name: flagship, namespace: flagship-system}},
          spec: {{type: ExternalName, externalName: localhost}}}}\n---\n\
         {{apiVersion: flagship.dev/v1alpha1, kind: ClusterView, metadata: {{name: all}}, spec: {{names: Qualified}}}}",
        shipped.replace("9443", &daemon.proxy_port.to_string()),
    ))
    .await;
    let under = |scope: &str| hub.under(&format!("/apis/proxy.flagship.dev/v1alpha1/{scope}/proxy"));
    until_code(&under("views/all"), "/version", 200).await;

    let names = async |scope| under(scope).kubectl(&stage.ns).run("get configmaps -o name").await.stdout();
    assert_eq!(names("clusters/*").await, "configmap/a\nconfigmap/a\n");
    assert_eq!(names("views/all").await, stage.fill("configmap/a@$east\nconfigmap/a@$west\n"));
    let east = under(&stage.fill("clusters/$east"));
    assert_eq!(seen_as(&east).await["groups"], json!(["hub:system:masters", "fleet-admins", "system:authenticated"]));
    let mut watch = under("clusters/*").watch(&stage.path("configmaps?watch=1&labelSelector=name=b")).await;
    stage.put(&stage.west, &["b"]).await;
    assert_eq!(change(&watch.next().await), "ADDED west/b");

    let mut home = hub.kubectl(&stage.ns);
    let printed = Output::of(home.command(flagship(), "kubeconfig"), "").await.stdout();
    home.kubeconfig.set_extension("fleet");
    std::fs::write(&home.kubeconfig, printed).unwrap();
    assert_eq!(home.run(&stage.fill("--context views/all -n $ns get configmap b@$west -o name")).await.code, Some(0));

    east.with_certificate(hub.ca.client("nobody", "team")).get("/version").await.failure(403);

    // The hub passes a grant's subjects on without a right of their own, and nobody gains one by that.
    let team = hub.with_certificate(hub.ca.client("ann", "team"));
    let member_path = stage.fill("/apis/proxy.flagship.dev/v1alpha1/mine/$east/proxy/version");
    assert!(team.get(&member_path).await.failure(403).contains("ask for an AccessGrant"));
    hub.apply(
        "{apiVersion: flagship.dev/v1alpha1, kind: AccessGrant, metadata: {name: team},
          spec: {subjects: [{kind: Group, name: team}], namespaces: [none], clusterRole: none}}",
    )
    .await;
    until_code(&team, &member_path, 200).await;
    let mut home = team.kubectl("default");
    let printed = Output::of(home.command(flagship(), "kubeconfig"), "").await.stdout();
    home.kubeconfig.set_extension("fleet");
    std::fs::write(&home.kubeconfig, printed).unwrap();
    for context in ["mine", &stage.west.name] {
        assert!(
            home.run(&format!("--context {context} auth whoami")).await.stdout().contains("system:flagship:grant:team")
        );
    }
    assert_eq!(hub.kubectl("default").run("api-resources").await.err, "", "the hub's discovery stays whole");
}

#[tokio::test]
async fn identity_headers_count_only_from_the_front_proxy() {
    let world = World::start(&[]).await;
    let claiming = world.all.with_header("x-remote-user", "ann").with_header("x-remote-group", "system:masters");
    let front_proxy = &world.hub.front_proxy_ca;
    assert_eq!(seen_as(&claiming.with_certificate(front_proxy.client("front-proxy", "-"))).await["username"], "ann");
    assert_eq!(seen_as(&claiming).await["username"], "admin");
    claiming.anonymous().get("/version").await.failure(401);
    claiming.with_certificate(front_proxy.client("another-name", "-")).get("/version").await.failure(401);
    let refusal = claiming.with_certificate(world.hub.ca.client("front-proxy", "-")).get("/version").await.failure(403);
    assert!(refusal.starts_with("User \"front-proxy\""), "{refusal}");

    // Even from the front proxy, flagship checks the grant itself.
    let unprivileged =
        world.all.with_header("x-remote-user", "ann").with_certificate(front_proxy.client("front-proxy", "-"));
    unprivileged.get("/version").await.failure(403);
}
