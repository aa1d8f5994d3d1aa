//! Applications behind a member's service and pod proxies, and aggregated APIs with a `/proxy/` prefix.

use serde_json::{Value, json};
use testbed::{FakeMember, FakeReply, FakeServer, Reply};

use crate::world::{World, until_code};

fn location(reply: &Reply) -> &str {
    reply.headers.get("location").unwrap_or_else(|| panic!("{reply:?}")).to_str().unwrap()
}

#[tokio::test]
#[ignore = "needs an address that an API server will proxy to: make test-node"]
async fn an_applications_redirects_and_refusals_are_its_own() {
    let world = World::start(&[]).await;
    let app = FakeServer::start(None, async |head, _| match (head.method.as_str(), head.uri.path()) {
        ("OPTIONS", _) => FakeReply::new(200, "").with_header("allow", "GET"),
        (_, "/old") => FakeReply::new(302, "").with_header("location", "/new?a=b"),
        (_, "/away") => FakeReply::new(302, "").with_header("location", "https://elsewhere.example/"),
        (_, "/private") => FakeReply::new(401, "log in").with_header("www-authenticate", "Basic"),
        (_, path) => FakeReply::new(200, json!([path, head.headers.contains_key("authorization")]).to_string()),
    })
    .await;
    // An API server refuses to proxy to loopback.
    let listener = tokio::net::TcpListener::bind((testbed::node::ADDRESS, 0)).await.unwrap();
    let (port, target) = (listener.local_addr().unwrap().port(), ("127.0.0.1", app.client.port));
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = tokio::net::TcpStream::connect(target).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    let (east, ip) = (&world.east, testbed::node::ADDRESS);
    testbed::workloads::running_pod(east, &world.ns, "app", "app").await;
    east.patch(&world.path("pods/app/status"), &json!({"status": {"podIP": ip, "podIPs": [{"ip": ip}]}})).await;
    let (metadata, ports) = (json!({"name": "app"}), json!([{"name": "web", "port": port}]));
    east.create(&world.path("services"), &json!({"metadata": metadata, "spec": {"ports": ports}})).await;
    let address = json!({"ip": ip, "targetRef": {"kind": "Pod", "name": "app", "namespace": world.ns}});
    let endpoints = json!({"metadata": metadata, "subsets": [{"addresses": [address], "ports": ports}]});
    east.create(&world.path("endpoints"), &endpoints).await;

    for (scope, name) in [
        ("/clusters/$east", "services/app:web"),
        ("/clusters/$east", &format!("pods/app:{port}")),
        ("/clusters/*", "services/app:web"),
        ("/clusters/*", "services/http:app@$east:web"),
        ("/clusters/*", &format!("pods/app@$east:{port}")),
    ] {
        let root = world.fill(&format!("{scope}{}/proxy", world.path(name)));
        let get = async |path: &str| world.proxy.get(&format!("{root}{path}")).await;
        assert_eq!(until_code(&world.proxy, &format!("{root}/a/b"), 200).await.json(), json!(["/a/b", false]));
        assert_eq!(location(&get("").await), format!("{root}/"));
        assert_eq!(location(&get("/old").await), format!("{root}/new?a=b"));
        assert!(get("/away").await.failure(502).contains("outside the application"));
        let private = get("/private").await;
        assert_eq!((private.code, &private.body[..]), (401, &b"log in"[..]));
        assert_eq!(world.proxy.send("OPTIONS", &format!("{root}/"), &Value::Null).await.headers["allow"], "GET");
    }
}

#[tokio::test]
async fn a_rejected_credential_is_not_taken_for_an_applications_401() {
    let world = World::start_without_tunnel(&["members.probe_interval=1h"]).await;
    let secret = json!({"stringData": {"token": "revoked"}});
    world.hub.patch(&world.path(&format!("secrets/{}", world.east.name)), &secret).await;
    let (east, path) = (world.one(&world.east.name), world.path("services/app:web/proxy/"));
    testbed::eventually("the new token", async || {
        let reply = east.get(&path).await;
        assert_ne!(reply.code, 401);
        testbed::expect(reply.code >= 502, reply)
    })
    .await;
}

#[tokio::test]
async fn an_aggregated_apis_proxy_prefix_is_passed_on() {
    let world = World::start(&[]).await;
    let member = FakeMember::start("h2", |head| FakeReply::new(200, json!(head.uri.to_string()).to_string())).await;
    let name = world.add_fake("aggregating", &member).await;
    let path = |target: &str| format!("/apis/tools.example/v1/proxy/namespaces/shop/targets/{target}/x//y?a=b");
    for reply in [world.one(&name).get(&path("web")).await, world.all.get(&path(&format!("web@{name}"))).await] {
        assert!(reply.ok().as_str().unwrap().ends_with(&path("web")), "{reply:?}");
    }
}

#[tokio::test]
async fn a_caller_may_be_in_hundreds_of_groups() {
    let world = World::start(&[]).await;
    let groups: String = (0..200).map(|index| format!(" --as-group team-{index}")).collect();
    let kubectl = world.one(&world.east.name).kubectl(&world.ns);
    let seen = kubectl.run(&format!("auth whoami --as jo --as-group system:masters{groups}")).await.stdout();
    assert!(seen.contains("team-199"), "{seen}");
}
