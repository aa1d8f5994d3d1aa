//! Published faults of other Kubernetes proxies, none of which this one may have.
//!
//! A fake member stands in where the member has to misbehave, or to show exactly what reached it.

use http::request::Parts;
use serde_json::{Value, json};
use testbed::{FakeMember, FakeReply};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::access::{account, seen_as};
use crate::world::{MEMBERS, World};

fn values<'a>(request: &'a Parts, name: &str) -> Vec<&'a str> {
    request.headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect()
}

#[tokio::test]
async fn cve_2018_1002105_after_a_refused_upgrade_no_raw_bytes_reach_the_member() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("http/1.1", |_| FakeReply::new(400, "{}")).await;
    let (name, token) = (world.add_fake("fake", &fake).await, &world.hub.admin_token);
    for protocol in ["websocket", "SPDY/3.1", "h2c"] {
        let requests = format!(
            "GET /clusters/{name}/api/v1/namespaces/n/pods/p/exec HTTP/1.1\r\nHost: a\r\n\
             Authorization: Bearer {token}\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n\
             GET /api/v1/secrets HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
        );
        let (mut socket, mut replies) = (world.proxy.tls("http/1.1").await.unwrap(), Vec::new());
        socket.write_all(requests.as_bytes()).await.unwrap();
        drop(socket.read_to_end(&mut replies).await);
        let replies = String::from_utf8(replies).unwrap();
        assert!(replies.starts_with("HTTP/1.1 400") && replies.contains("HTTP/1.1 401"), "{replies}");
    }
    let requests = fake.requests();
    assert!(requests.len() == 3 && requests.iter().all(|request| request.uri.path().ends_with("/exec")));
    assert!(values(&requests[2], "upgrade").is_empty(), "h2c is never offered");
}

#[tokio::test]
async fn cve_2018_1002102_cve_2020_8559_cve_2022_3172_redirects_are_neither_followed_nor_relayed() {
    let world = World::start(&[]).await;
    let elsewhere = FakeMember::start("h2", |_| FakeReply::new(200, "{}")).await;
    let location = elsewhere.client.url();
    let fake = FakeMember::start("h2", move |request| {
        let code = request.uri.query().and_then(|query| query.strip_prefix("code=")?.parse().ok());
        FakeReply::new(code.unwrap_or(302), "").with_header("location", &location)
    })
    .await;
    let name = world.add_fake("fake", &fake).await;
    let upgrading = world.one(&name).with_header("connection", "Upgrade").with_header("upgrade", "SPDY/3.1");
    for code in [301, 302, 303, 307, 308] {
        for client in [&world.one(&name), &upgrading] {
            let reply = client.get(&world.path(&format!("pods/p/exec?code={code}"))).await;
            assert!(reply.failure(502).contains("redirect") && !reply.headers.contains_key("location"));
        }
    }
    assert_eq!(world.one(&name).get("/apis?code=304").await.code, 304);
    assert!(world.all.get(&world.path("pods")).await.warnings().contains("redirect"));
    world.all.get(&world.path(&format!("pods/p@{name}"))).await.failure(502);
    assert!(elsewhere.requests().is_empty());
}

#[tokio::test]
async fn cve_2020_8562_the_address_that_is_dialled_is_the_one_that_is_checked() {
    let stage = crate::world::Stage::new().await;
    let _daemon = stage.spawn(&["members.denied_networks=[127.0.0.0/8, '::1/128']"]);
    for (name, host) in [("by-name", "localhost"), ("mapped", "[::ffff:127.0.0.1]")] {
        let server = json!({"server": format!("https://{host}:{}", stage.east.relay.port)});
        let name = stage.add_member(name, server, json!({"token": "t", "ca.crt": stage.east.ca.pem()})).await;
        assert!(stage.reason(&name, "AddressDenied").await.contains("members.denied_networks"));
    }
    assert_eq!(stage.east.relay.connections(), 0);
}

#[tokio::test]
async fn cve_2019_11247_no_path_leaves_the_scope_that_was_authorized() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |_| FakeReply::new(200, "{}")).await;
    let (name, (user, client)) = (world.add_fake("fake", &fake).await, world.user("confined"));
    world.grant(&user, &format!("clusters/{name}"), &["get"]).await;
    for path in ["/../$west/api", "/%2e%2e/$west/api", "//api", "/api/v1/namespaces/a%2Fb/pods", "%2F..%2F$west/api"] {
        client.under(&format!("/clusters/{name}")).get(&world.fill(path)).await.failure(400);
    }
    client.under("/clusters/*").get(&format!("/api/v1/nodes/n@{name}")).await.failure(403);
    assert!(fake.requests().is_empty());

    let only_east = world.view("east", json!({"selector": {"matchLabels": {"member": world.east.name}}})).await;
    only_east.get(&world.fill("/api/v1/namespaces/default@$west")).await.failure(404);
}

/// Also CVE-2022-23652, CVE-2021-36776 and the custom-named front-proxy headers of the Kubernetes audit.
#[tokio::test]
async fn cve_2021_31999_callers_can_neither_remove_nor_add_identity_headers() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("h2", |_| FakeReply::new(200, "{}")).await;
    let name = world.add_fake("fake", &fake).await;
    let smuggled = [
        ("connection", "Impersonate-User, Impersonate-Group, Authorization"),
        ("x-remote-user", "root"),
        ("x-remote-extra-a", "b"),
        ("x-custom-user", "root"),
        ("x-custom-extra-a", "b"),
        ("impersonate-anything", "x"),
        ("cookie", "session=1"),
        ("proxy-authorization", "Basic eA=="),
        ("x-forwarded-host", "elsewhere"),
        ("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.dG9rZW4"),
    ];
    let client = smuggled.iter().fold(world.one(&name), |client, (name, value)| client.with_header(name, value));
    client.with_header("x-forwarded-for", "10.0.0.1").get("/api").await.ok();

    let request = &fake.requests()[0];
    assert_eq!(values(request, "authorization"), ["Bearer the-members-token"]);
    assert_eq!(values(request, "impersonate-user"), ["admin"]);
    assert_eq!(values(request, "impersonate-group"), ["hub:system:masters", "fleet-admins"]);
    assert_eq!(values(request, "x-forwarded-for"), ["127.0.0.1"]);
    assert!(smuggled.iter().all(|(name, _)| !request.headers.contains_key(*name)), "{request:?}");
}

#[tokio::test]
async fn impersonation_is_reviewed_on_the_hub_value_by_value() {
    let world = World::start(&[]).await;
    let ((user, client), target) = (world.user("operator"), world.fill("target-$ns"));
    world.grant(&target, "clusters/*", &["get"]).await;
    let mut client = client;
    for (header, value, group, resource) in [
        ("user", target.as_str(), "", "users"),
        ("group", "ops", "", "groups"),
        ("uid", "7", "authentication.k8s.io", "uids"),
        ("extra-scope", "all", "authentication.k8s.io", "userextras/scope"),
    ] {
        client = client.with_header(&format!("impersonate-{header}"), value);
        assert!(
            client.get("/version").await.failure(403).contains(&format!("cannot impersonate resource {resource:?}"))
        );
        let rule =
            json!({"apiGroups": [group], "resources": [resource], "resourceNames": [value], "verbs": ["impersonate"]});
        world.hub.allow(None, &user, rule).await;
        crate::world::until_code(&client, "/version", 200).await;
    }
    assert_eq!(seen_as(&client).await, json!({"username": target, "groups": ["ops", "system:authenticated"]}));
    client.with_header("impersonate-group", "system:masters").get("/version").await.failure(403);
    world.all.with_header("impersonate-group", "ops").get("/version").await.failure(400);
}

#[tokio::test]
async fn cve_2023_46254_accounts_of_the_same_name_share_nothing() {
    let world = World::start(&["proxy.auth.cache_ttl=5m"]).await;
    let other_namespace = world.fill("$ns-other");
    world.hub.create_namespace(&other_namespace).await;
    let ((allowed, token), (_, other_token)) =
        (account(&world, &world.ns, "app").await, account(&world, &other_namespace, "app").await);
    world.grant(&allowed, "clusters/*", &["get"]).await;
    assert_eq!(seen_as(&world.all.with_token(&token)).await["username"], format!("hub:{allowed}"));
    world.all.with_token(&other_token).get("/version").await.failure(403);
}

#[tokio::test]
async fn cve_2024_56513_a_members_credential_opens_nothing_else() {
    let world = World::start(&[]).await;
    for path in [MEMBERS, &world.path("secrets")] {
        assert_eq!(world.hub.with_token(world.east.token).get(path).await.code, 401);
    }
    world.one(&world.west.name).with_token(world.east.token).get("/version").await.failure(401);

    // A Secret of the right name in another namespace is not the member's, whatever the object says.
    let mut member: Value = json!({
        "apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": world.metadata(&world.fill("thief-$ns")),
        "spec": {"server": world.east.url(), "secretRef": {"name": world.ns, "namespace": "default"}},
    });
    let secret = json!({"metadata": {"name": world.ns}, "stringData": {"token": world.east.token}});
    world.hub.create("/api/v1/namespaces/default/secrets", &secret).await;
    member = world.hub.create(MEMBERS, &member).await;
    world.reason(member["metadata"]["name"].as_str().unwrap(), "SecretNotFound").await;
}
