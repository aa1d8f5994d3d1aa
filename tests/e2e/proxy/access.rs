//! Who may use the proxy, and who the members then see.

use serde_json::{Value, json};
use testbed::{Ca, Client, FakeMember, FakeReply, eventually, expect};

use crate::world::{MEMBERS, World, change, keys, until_code};

/// The user, groups and extras that a member sees.
pub async fn seen_as(client: &Client) -> Value {
    let review = client.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({})).await;
    review["status"]["userInfo"].clone()
}

/// A ServiceAccount's user name on the hub, and a token for it.
pub async fn account(world: &World, namespace: &str, name: &str) -> (String, String) {
    let accounts = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
    world.hub.create(&accounts, &json!({"metadata": {"name": name}})).await;
    (format!("system:serviceaccount:{namespace}:{name}"), world.hub.token(namespace, name, 3600).await)
}

#[tokio::test]
async fn two_users_with_different_member_rbac_see_different_lists() {
    let world = World::start(&[]).await;
    tokio::join!(world.put(&world.east, &["a"]), world.put(&world.west, &["b"]));
    let ((alice, as_alice), (bob, token)) = (world.user("alice"), account(&world, &world.ns, "bob").await);
    world.grant(&alice, "clusters/*", &["get"]).await;
    world.grant(&bob, "clusters/*", &["get"]).await;
    world.allow_config_maps(&world.east, &alice).await;
    world.allow_config_maps(&world.west, &format!("hub:{bob}")).await;

    let listed = as_alice.kubectl(&world.ns).run("get configmaps --no-headers").await;
    world.assert_has(&listed.err, "Warning: member $west is left out: configmaps is forbidden");
    let cells: Vec<&str> = listed.out.split_whitespace().collect();
    assert_eq!((cells.len(), cells[0], cells[3]), (4, "a", world.east.name.as_str()));
    assert_eq!(keys(&world.all.with_token(&token).get(&world.path("configmaps")).await.ok()), ["west/b"]);
    world
        .assert_has(&as_alice.get(&world.path("secrets")).await.failure(403), "member \"$west\": secrets is forbidden");
}

#[tokio::test]
async fn only_credentials_that_the_hub_accepts_get_in() {
    let world = World::start(&[]).await;
    for stranger in [
        world.all.anonymous(),
        world.all.with_token(""),
        world.all.with_token(&world.east.admin_token),
        world.all.with_certificate(Ca::new("other").client("admin", "system:masters")),
        world.all.with_certificate(world.hub.ca.expired_client("admin", "system:masters")),
        world.all.with_certificate(world.hub.ca.server(&["admin"])),
    ] {
        stranger.get("/version").await.failure(401);
    }
    let stray_certificate = world.all.with_certificate(Ca::new("other").client("a", "b"));
    stray_certificate
        .with_header("authorization", &format!("Bearer {}", world.hub.admin_token))
        .get("/version")
        .await
        .ok();
}

#[tokio::test]
async fn a_grant_covers_one_scope_and_the_verbs_of_its_methods() {
    let world = World::start(&[]).await;
    let ((user, client), east) = (world.user("reader"), world.fill("/clusters/$east"));
    world.grant(&user, &east[1..], &["get"]).await;
    world.allow_config_maps(&world.east, &user).await;
    let (client, path) = (client.under(&east), world.path("configmaps"));

    client.get(&path).await.ok();
    assert_eq!(seen_as(&client).await, json!({"username": user, "groups": ["team", "system:authenticated"]}));
    for (method, verb) in [("POST", "create"), ("PUT", "update"), ("PATCH", "patch"), ("DELETE", "delete")] {
        let refusal = client.send(method, &format!("{path}/a"), &json!({})).await.failure(403);
        assert!(refusal.contains(&format!("cannot {verb} resource \"clusters/proxy\"")), "{refusal}");
    }
    let upgrading = client.with_header("connection", "Upgrade").with_header("upgrade", "websocket");
    assert!(upgrading.get(&world.path("pods/p/exec")).await.failure(403).contains("cannot create"));
    for other in ["/clusters/$west", "/clusters/*", "/views/$east", "/clusters/unknown"] {
        client.under(&world.fill(other)).get(&path).await.failure(403);
    }
}

#[tokio::test]
async fn an_upgrade_header_changes_neither_the_grant_nor_the_audit_line_of_an_ordinary_request() {
    let world = World::start(&["log.format=json"]).await;
    world.put(&world.east, &["a"]).await;
    let ((exec_user, as_exec_user), (creator, as_creator)) = (world.user("exec"), world.user("creator"));
    let (collection, object) = (world.path("configmaps"), world.path("configmaps/a"));
    world.allow_config_maps(&world.east, &exec_user).await;
    world.allow_config_maps(&world.east, &creator).await;
    world.allow_config_maps(&world.west, &exec_user).await;

    for scope in [world.fill("/clusters/$east"), "/clusters/*".to_owned()] {
        world.grant(&exec_user, &scope[1..], &["get", "create"]).await;
        world.grant(&creator, &scope[1..], &["create"]).await;
        for protocol in ["websocket", "SPDY/3.1"] {
            let upgrading = |client: &Client| {
                client.under(&scope).with_header("connection", "Upgrade").with_header("upgrade", protocol)
            };
            for (method, verb) in [("PUT", "update"), ("PATCH", "patch"), ("DELETE", "delete")] {
                for path in [&object, &collection, &world.path("pods/p/proxy")] {
                    let refusal = upgrading(&as_exec_user).send(method, path, &json!({})).await.failure(403);
                    assert!(refusal.contains(&format!("cannot {verb} resource")), "{refusal}");
                }
            }
            for path in [&object, &collection] {
                assert!(upgrading(&as_creator).get(path).await.failure(403).contains("cannot get resource"));
                upgrading(&as_exec_user).get(path).await.ok();
            }
        }
    }
    world.east.get(&object).await.ok();
    let log = world.daemon.log();
    assert!(log.contains(r#""verb":"delete","resource":"configmaps","method":"DELETE""#), "{log}");
    assert!(!log.contains(r#""verb":"connect""#), "{log}");
}

#[tokio::test]
async fn a_member_that_ignores_an_upgrade_gives_no_ordinary_reply() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("http/1.1", |_| FakeReply::new(200, "what only get may read")).await;
    let member = world.one(&world.add_fake("fake", &fake).await);
    let upgrading = member.with_header("connection", "Upgrade").with_header("upgrade", "websocket");
    let refusal = upgrading.get(&world.path("services/s/proxy/")).await.failure(502);
    assert!(refusal.contains("did not switch to websocket"), "{refusal}");
}

#[tokio::test]
async fn reserved_names_are_prefixed_unless_the_member_maps_them() {
    let world = World::start(&["proxy.auth.reserved_prefixes=[fleet-]"]).await;
    let (east, member) = (world.one(&world.east.name), world.fill(&format!("{MEMBERS}/$east")));
    let groups = ["hub:system:masters", "hub:fleet-admins", "system:authenticated"];
    assert_eq!(seen_as(&east).await, json!({"username": "admin", "groups": groups}));
    east.get("/api/v1/secrets").await.failure(403);

    let into_system = json!({"spec": {"identity": {"groups": {"a": "system:masters"}}}});
    assert!(world.hub.send("PATCH", &member, &into_system).await.failure(422).contains("into system:"));
    let rule =
        json!({"apiGroups": ["authentication.k8s.io"], "resources": ["userextras/oid"], "verbs": ["impersonate"]});
    world.east.allow(None, "system:serviceaccount:flagship-system:flagship-hub", rule).await;
    let identity = json!({"users": {"ann": "ann@corp"}, "groups": {"system:masters": "ops"}, "extras": ["oid"]});
    world.hub.patch(&member, &json!({"spec": {"identity": identity}})).await;
    world.reason(&world.east.name, "Connected").await;
    let as_ann = [("user", "ann"), ("group", "system:masters"), ("extra-oid", "42"), ("extra-other", "x")]
        .iter()
        .fold(east, |client, (name, value)| client.with_header(&format!("impersonate-{name}"), value));
    let expected = json!({"username": "ann@corp", "groups": ["ops", "system:authenticated"], "extra": {"oid": ["42"]}});
    assert_eq!(seen_as(&as_ann).await, expected);
}

#[tokio::test]
async fn decisions_are_cached_and_every_request_is_audited() {
    let world = World::start(&["proxy.auth.cache_ttl=5m", "log.format=json"]).await;
    world.lose(&world.west).await;
    for _ in 0..5 {
        world.all.get(&world.path("configmaps?labelSelector=private")).await.ok();
    }
    for kind in ["TokenReview", "SubjectAccessReview"] {
        assert_eq!(
            world.daemon.metric(&format!("flagship_proxy_hub_reviews_total{{kind=\"{kind}\"}}")).await,
            Some(1.0)
        );
    }
    world.user("mallory").1.send("DELETE", &world.path("pods/p"), &Value::Null).await.failure(403);

    let lines = eventually("the audit lines", async || {
        let log = world.daemon.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let lines: Vec<Value> = lines.filter(|line| line["target"] == "audit").collect();
        expect(lines.len() == 6, &lines).map(|()| lines)
    })
    .await;
    let summary = |line: &Value| {
        let fields = ["user", "verb", "resource", "members", "left_out", "outcome"];
        fields.map(|field| line[field].as_str().unwrap_or_default()).join(" ")
    };
    assert_eq!(summary(&lines[0]), world.fill("admin list configmaps $east $west partial"));
    assert!(lines.iter().any(|line| summary(line) == world.fill("mallory-$ns delete pods   denied")), "{lines:?}");
    assert!(!world.daemon.log().contains("private"));
}

#[tokio::test]
async fn without_the_hub_streams_go_on_and_new_callers_get_503() {
    let world = World::start(&[]).await;
    let lenient = world.spawn(&["proxy.auth.grace_period=10m"]);
    lenient.ready().await;
    let (path, in_grace) = (world.path("configmaps"), world.all.with_port(lenient.proxy_port));
    in_grace.get(&path).await.ok();
    let mut watch = world.all.watch(&format!("{path}?watch=1&resourceVersion=0")).await;

    world.hub.relay.cut();
    until_code(&world.all, &path, 503).await.failure(503);
    world.all.with_token("never-seen").get(&path).await.failure(503);
    in_grace.with_token("never-seen").get(&path).await.failure(503);
    // Only the open watch asks now. That it asks a second time shows that the first failure did not end it.
    world.daemon.until_counted("flagship_proxy_hub_reviews_total{kind=\"TokenReview\"}", 2.0).await;
    in_grace.get(&path).await.ok();
    world.put(&world.east, &["a"]).await;
    assert_eq!(change(&watch.next().await), "ADDED east/a");
    assert_eq!(world.daemon.admin("/readyz", "").await.unwrap().0, 200);

    world.hub.relay.restore();
    until_code(&world.all, &path, 200).await;
}

#[tokio::test]
async fn streams_end_when_the_caller_loses_access() {
    let world = World::start(&[]).await;
    let ((user, client), path) = (world.user("leaver"), world.path("configmaps?watch=1&resourceVersion=0"));
    world.grant(&user, &world.fill("clusters/$east"), &["get"]).await;
    let on_hub = world.grant(&user, "clusters/*", &["get"]).await;
    let on_member = world.allow_config_maps(&world.east, &user).await;
    let (merged, single) = (client.watch(&path).await, client.under(&world.fill("/clusters/$east")).watch(&path).await);

    world.hub.delete(&on_hub).await;
    assert_eq!(merged.rest().await.pop().unwrap()["object"]["code"], 403);
    world.grant(&user, "clusters/*", &["get"]).await;
    until_code(&client, "/version", 200).await;
    let merged = client.watch(&path).await;

    world.east.delete(&on_member).await;
    assert_eq!(single.rest().await, Vec::<Value>::new());
    assert_eq!(merged.rest().await.pop().unwrap()["object"]["code"], 403);
}
