//! What a view says about itself.

use serde_json::json;
use testbed::{eventually, expect};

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
