//! The registry: MemberClusters, their Secrets, their health and their connections.

use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{Ca, Cluster, Etcd, FakeMember, FakeReply, Relay, Reply, eventually, expect, scratch};

use crate::world::{MEMBERS, World, keys, until_code};

#[tokio::test]
async fn changes_to_a_member_and_its_secret_need_no_restart() {
    let world = World::start(&[]).await;
    let (east, name) = (world.one(&world.east.name), &world.east.name);
    let (secret, member) = (world.path(&format!("secrets/{name}")), format!("{MEMBERS}/{name}"));
    let table = world.hub.kubectl("default").run(&format!("get memberclusters {name}")).await.stdout();
    let words: Vec<&str> = table.split_whitespace().collect();
    assert_eq!(words[..7], ["NAME", "READY", "VERSION", "REASON", "AGE", name, "True"]);
    assert!(words[7].starts_with("v1.") && words[8] == "Connected", "{table}");
    let mut watch = east.watch(&world.path("configmaps?watch=1&resourceVersion=0")).await;

    world.hub.patch(&secret, &json!({"stringData": {"token": "revoked"}})).await;
    world.reason(name, "Unauthorized").await;
    assert!(east.get("/version").await.failure(502).contains("credential that flagship holds"));
    world.hub.patch(&secret, &json!({"stringData": {"token": world.east.token}})).await;
    world.reason(name, "Connected").await;
    world.put(&world.east, &["a"]).await;
    assert_eq!(watch.next().await["type"], "ADDED", "a new credential leaves open streams alone");

    world.hub.patch(&member, &json!({"spec": {"server": world.west.url()}})).await;
    world.reason(name, "UntrustedCertificate").await;
    assert_eq!(watch.try_next().await, None);
    world.hub.patch(&member, &json!({"spec": {"server": world.east.url()}})).await;
    world.reason(name, "Connected").await;

    let watch = east.watch(&world.path("secrets?watch=1&resourceVersion=0")).await;
    world.hub.delete(&member).await;
    assert_eq!(watch.rest().await, Vec::<Value>::new());
    assert!(east.get("/version").await.failure(404).contains("kubectl get memberclusters"));
    assert_eq!(world.daemon.metric(&format!("flagship_member_up{{member=\"{name}\"}}")).await, None);

    world.hub.delete(&world.path(&format!("secrets/{}", world.west.name))).await;
    world.assert_has(&world.reason(&world.west.name, "SecretNotFound").await, "Secret $ns/$west does not exist");
}

#[tokio::test]
async fn kubeconfigs_may_use_certificates_server_names_and_proxies() {
    let (world, proxy) = (World::start(&[]).await, Relay::connect_proxy().await);
    world.put(&world.east, &["a"]).await;
    let by_certificate = world.east.with_certificate(world.east.ca.client("hub", "system:masters")).kubeconfig();
    let mut by_proxy = world.east.with_token(world.east.token).kubeconfig();
    let cluster = &mut by_proxy["clusters"][0]["cluster"];
    cluster["server"] = format!("https://unresolvable.invalid:{}", world.east.port).into();
    cluster["tls-server-name"] = "api.internal".into();
    cluster["proxy-url"] = format!("http://user:secret@127.0.0.1:{}", proxy.port).into();
    for (name, kubeconfig) in [("certificate", by_certificate), ("proxied", by_proxy)] {
        let name = world.add_member(name, json!({}), json!({"kubeconfig": format!("\u{feff}{kubeconfig}\r\n")})).await;
        crate::world::until_code(&world.one(&name), "/version", 200).await;
        world.one(&name).get(&world.path("configmaps/a")).await.ok();
    }
    assert_eq!(proxy.connections(), 1);
}

#[tokio::test]
async fn a_path_prefix_is_kept_and_http_1_servers_work() {
    let world = World::start(&[]).await;
    let fake = FakeMember::start("http/1.1", |_| FakeReply::new(200, "{}")).await;
    let kubeconfig = fake.client.under("/k8s/clusters/c-1/").with_token("t").kubeconfig();
    let name = world.add_member("prefixed", json!({}), json!({"kubeconfig": kubeconfig.to_string()})).await;
    world.reason(&name, "Connected").await;
    world.one(&name).get("/api/v1/nodes/a%3Ab?x=%20").await.ok();
    assert_eq!(fake.requests()[0].uri, "/k8s/clusters/c-1/api/v1/nodes/a%3Ab?x=%20");
}

#[tokio::test]
async fn cve_2022_24817_a_secret_can_neither_run_programs_nor_read_files() {
    let (world, directory) = (World::start(&[]).await, scratch("plugin"));
    let (marker, token_file) = (directory.join("ran"), directory.join("token"));
    std::fs::write(&token_file, world.east.token).unwrap();
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [marker]});
    for (section, field, value) in [
        ("user", "exec", exec),
        ("user", "auth-provider", json!({"name": "gcp", "config": {"cmd-path": "touch"}})),
        ("user", "tokenFile", json!(token_file)),
        ("user", "client-certificate", json!(token_file)),
        ("user", "client-key", json!(token_file)),
        ("cluster", "certificate-authority", json!(token_file)),
    ] {
        let mut kubeconfig = world.east.kubeconfig();
        kubeconfig[format!("{section}s")][0][section][field] = value;
        let name =
            world.add_member(&field.to_lowercase(), json!({}), json!({"kubeconfig": kubeconfig.to_string()})).await;
        assert!(world.reason(&name, "UnsupportedCredential").await.contains(&format!("uses {field},")));
        world.one(&name).get("/version").await.failure(503);
    }
    assert!(!marker.exists());
}

#[tokio::test]
async fn each_kind_of_failure_has_its_reason_and_stops_no_other_member() {
    let world = World::start(&[]).await;
    let (url, ca, token) = (world.east.url(), world.east.ca.pem(), world.east.token);
    let closed = format!("https://127.0.0.1:{}", testbed::free_port());
    for (reason, server, secret) in [
        ("Unreachable", closed.as_str(), json!({"token": token, "ca.crt": ca})),
        ("UntrustedCertificate", &url, json!({"token": token, "ca.crt": Ca::new("other").pem()})),
        ("Unauthorized", &url, json!({"token": world.west.token, "ca.crt": ca})),
        ("InvalidCredential", &url, json!({"token": token, "ca.crt": "nonsense"})),
        ("InvalidServer", "ftp://127.0.0.1", json!({"token": token})),
    ] {
        let name = world.add_member(&reason.to_lowercase(), json!({"server": server}), secret).await;
        world.reason(&name, reason).await;
    }
    world.create_own(MEMBERS, "MemberCluster", &world.fill("agent-$ns"), json!({"agent": {"mode": "managed"}})).await;
    world.put(&world.west, &["a"]).await;
    let reply = world.all.get(&world.path("configmaps")).await;
    assert_eq!(keys(&reply.ok()), ["west/a"]);
    assert_eq!(reply.warnings().lines().count(), 5, "a member with only an agent is in no view: {reply:?}");

    for (name, spec) in [("a.b", json!({"agent": {}})), ("a", json!({"server": url})), ("a", json!({}))] {
        let member = json!({"apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": {"name": name}, "spec": spec});
        world.hub.send("POST", MEMBERS, &member).await.failure(422);
    }
}

#[tokio::test]
async fn open_watches_and_unread_replies_block_nothing() {
    // A probe, a dial that times out, or a recheck of the watches' rights would add a connection to the count.
    let world =
        World::start(&["members.probe_interval=10m", "members.probe_timeout=60s", "proxy.auth.cache_ttl=10m"]).await;
    let megabyte = "x".repeat(1_000_000);
    for name in ["a", "b", "c", "d"] {
        world
            .east
            .create(&world.path("configmaps"), &json!({"metadata": {"name": name}, "data": {"x": megabyte}}))
            .await;
    }
    let east = world.one(&world.east.name);
    let (connection, watch_path) = (east.connect().await, world.path("secrets?watch=1&resourceVersion=0"));
    let before = world.east.relay.connections();
    join_all((0..20).map(async |_| connection.send("GET", "/version", "").await.ok())).await;
    assert_eq!(world.east.relay.connections(), before, "requests share the pooled connection");

    // In waves, and until all are open: a busy API server answers some with 429, and their connections come and go.
    let mut watches = Vec::new();
    for wave in (10..=220).step_by(10) {
        eventually("a wave of watches", async || {
            let opened = join_all((watches.len()..wave).map(|_| connection.open("GET", &watch_path, ""))).await;
            watches.extend(opened.into_iter().filter(|response| response.status() == 200));
            expect(watches.len() == wave, watches.len())
        })
        .await;
    }
    let unread = join_all((0..8).map(async |_| east.open("GET", &world.path("configmaps"), "").await.unwrap())).await;
    east.get(&world.path("configmaps/a")).await.ok();
    assert_eq!(world.east.relay.connections() - before, 2, "a hundred streams to a connection");
    for response in unread {
        assert_eq!(Reply::read(response).await.unwrap().ok()["items"].as_array().unwrap().len(), 4);
    }
}

#[tokio::test]
async fn a_frozen_and_then_killed_api_server_is_noticed_and_regained() {
    let (world, etcd) = (World::start(&["members.probe_timeout=3s"]).await, Etcd::start());
    let mut north = Cluster::start("north", &etcd, &[]).await;
    let name = world.fill("north-$ns");
    world.hub.register(&world.ns, world.metadata(&name), &north, &north.prepare_as_member().await).await;
    world.reason(&name, "Connected").await;
    let watch = world.one(&name).watch(&world.path("configmaps?watch=1&resourceVersion=0")).await;

    north.process.signal("STOP");
    world.reason(&name, "Unreachable").await;
    assert_eq!(watch.rest().await, Vec::<Value>::new(), "pings find the dead connection");
    north.process.signal("KILL");
    world.assert_has(&world.all.get(&world.path("configmaps")).await.warnings(), "member north-$ns is left out");
    let up = format!("flagship_member_up{{member=\"{name}\"}}");
    assert_eq!(world.daemon.metric(&up).await, Some(0.0));

    north.restart().await;
    until_code(&world.one(&name), "/api/v1/namespaces/default", 200).await;
    eventually("the metric", async || expect(world.daemon.metric(&up).await == Some(1.0), "down")).await;
}
