//! The life of the process: readiness, logs, certificates, leadership and shutdown.

use std::time::Duration;

use serde_json::{Value, json};
use testbed::{Ca, Client, Daemon, FakeMember, FakeReply, Reply, eventually, expect, scratch};

use crate::world::{Stage, World, text, until_code};

#[tokio::test]
async fn readiness_names_what_it_waits_for() {
    let stage = Stage::new().await;
    stage.hub.relay.cut();
    let daemon = stage.spawn(&["admin.token=sesame\n", "log.format=json"]);
    eventually("the reason", async || {
        let (code, body) = daemon.admin("/readyz", "").await?;
        expect(code == 503 && body.contains("members: a list of memberclusters from the hub"), body)
    })
    .await;
    let (code, tasks) = daemon.admin("/healthz", "").await.unwrap();
    assert!(code == 200 && tasks.contains("[+] proxy running"), "{tasks}");

    stage.hub.relay.restore();
    daemon.ready().await;
    assert_eq!(daemon.admin("/metrics", "").await.unwrap().0, 401);
    let (_, metrics) = daemon.admin("/metrics", "Authorization: Bearer sesame\r\n").await.unwrap();
    assert!(metrics.contains("flagship_module_up{module=\"proxy\"} 1"), "{metrics}");
    assert!(metrics.lines().all(|line| line.is_empty() || line.starts_with('#') || line.starts_with("flagship_")));
    let log = daemon.log();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(lines.filter(|line| line["message"] == "started").count(), 1, "{log}");
}

async fn presented(client: &Client) -> Vec<u8> {
    client.tls("h2").await.unwrap().get_ref().1.peer_certificates().unwrap()[0].to_vec()
}

#[tokio::test]
async fn certificate_files_are_reloaded_and_a_broken_one_keeps_the_last() {
    let (stage, directory, old, new) = (Stage::new().await, scratch("tls"), Ca::new("old"), Ca::new("new"));
    let (cert_file, key_file) = old.server(&["127.0.0.1"]).write(&directory, "tls");
    let files =
        [format!("proxy.tls.cert_file={}", cert_file.display()), format!("proxy.tls.key_file={}", key_file.display())];
    let daemon = stage.spawn(&[&files[0], &files[1]]);
    daemon.ready().await;
    let trusting = |ca: &Ca| Client::new(daemon.proxy_port, ca.pem()).with_token(&stage.hub.admin_token);
    let first = presented(&trusting(&old)).await;

    std::fs::write(&cert_file, new.server(&["127.0.0.1"]).certificate).unwrap();
    daemon.logged("keeping the last good certificate").await;
    assert_eq!(presented(&trusting(&old)).await, first);
    daemon.ready().await;

    new.server(&["127.0.0.1"]).write(&directory, "tls");
    until_code(&trusting(&new), "/healthz", 200).await;
}

#[tokio::test]
async fn replicas_share_one_ca_and_renew_their_certificates() {
    let stage = Stage::new().await;
    let settings = ["proxy.tls.lifetime=15s", "proxy.tls.names=[fleet.example]"];
    let replicas = [stage.spawn(&settings), stage.spawn(&settings)];
    for replica in &replicas {
        replica.ready().await;
    }
    let client = replicas[0].client(&stage.hub).await;
    let first = presented(&client.with_port(replicas[1].proxy_port)).await;
    eventually("renewal", async || expect(presented(&client.with_port(replicas[1].proxy_port)).await != first, "same"))
        .await;
    let kubectl = client.kubectl("default");
    assert_eq!(kubectl.run("--tls-server-name fleet.example get --raw /healthz").await.stdout(), "ok");
    assert!(kubectl.run("--tls-server-name other.example get --raw /healthz").await.complaint().contains("x509"));
}

async fn leads(daemon: &Daemon, expected: bool) {
    eventually("leadership to change", async || {
        let leader = daemon.metric("flagship_leader").await;
        expect(leader == Some(u8::from(expected).into()), leader)
    })
    .await;
}

#[tokio::test]
async fn a_frozen_leader_is_replaced_and_a_stopping_one_hands_over() {
    let stage = Stage::new().await;
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/flagship", stage.ns);
    let holder = async || stage.hub.get(&lease).await.ok()["spec"]["holderIdentity"].take();
    let first = stage.spawn(&["leader_election.lease_duration=5s"]);
    first.ready().await;
    leads(&first, true).await;
    // Were it not handed back, this one's Lease would outlast the test's patience.
    let second = stage.spawn(&["leader_election.lease_duration=100s"]);
    second.ready().await;
    leads(&second, false).await;
    let frozen_holder = holder().await;

    first.signal("STOP");
    leads(&second, true).await;
    first.signal("CONT");
    leads(&first, false).await;
    assert_ne!(holder().await, frozen_holder);

    second.signal("TERM");
    assert!(second.exited().await.success());
    leads(&first, true).await;
    stage.register(&stage.east).await;
    stage.reason(&stage.east.name, "Connected").await;
}

/// A member whose replies have one chunk now and another when told, or never.
async fn slow_member(finish: tokio::sync::watch::Receiver<bool>) -> FakeMember {
    FakeMember::start("h2", move |request| {
        let (mut finish, is_endless) = (finish.clone(), request.uri.path().ends_with("endless"));
        let last = async move {
            finish.wait_for(|&finish| finish && !is_endless).await.unwrap();
            Ok("}".into())
        };
        let chunks = futures::StreamExt::chain(futures::stream::iter([Ok("{".into())]), futures::stream::once(last));
        FakeReply::streaming(200, chunks)
    })
    .await
}

#[tokio::test]
async fn a_drain_finishes_requests_ends_watches_and_keeps_its_deadline() {
    let world = World::start(&["shutdown.deadline=8s"]).await;
    let finish = tokio::sync::watch::Sender::new(false);
    let fake = slow_member(finish.subscribe()).await;
    let slow = world.one(&world.add_fake("slow", &fake).await);
    let finishing = slow.open("GET", "/api/v1/nodes/finishing", "").await.unwrap();
    let endless = slow.open("GET", "/api/v1/nodes/endless", "").await.unwrap();
    let watch = world.one(&world.east.name).watch(&world.path("configmaps?watch=1&resourceVersion=0")).await;

    world.daemon.signal("TERM");
    assert_eq!(watch.rest().await, Vec::<Value>::new());
    let (code, reason) = world.daemon.admin("/readyz", "").await.unwrap();
    assert!(code == 503 && reason.contains("drain"), "{reason}");
    assert!(world.proxy.try_send("GET", "/healthz", "").await.is_err(), "the port is closed");
    // Time for the drain to cut the request off, if it wrongly would.
    tokio::time::sleep(Duration::from_millis(300)).await;
    finish.send_replace(true);
    assert_eq!(Reply::read(finishing).await.unwrap().ok(), json!({}));

    assert!(Reply::read(endless).await.is_err());
    assert!(world.daemon.exited().await.success());
    assert!(world.daemon.log().contains("cutting off requests that are still open"));
}

#[tokio::test]
async fn no_credential_reaches_the_log_metrics_or_status() {
    let world = World::start(&["log.level=trace"]).await;
    world.all.get(&world.path("configmaps")).await.ok();
    world.all.with_token("a-wrong-token").get("/version").await.failure(401);
    let broken = json!({"kubeconfig": "users: [{user: {token: a-broken-token"});
    let member = world.add_member("broken", json!({}), broken).await;
    let status = world.reason(&member, "InvalidCredential").await;
    let ca = world.hub.get(&world.path("secrets/flagship-proxy-ca")).await.ok();

    let seen = [world.daemon.log(), world.daemon.admin("/metrics", "").await.unwrap().1, status].concat();
    let (ca_key, admin) = (text(&ca["data"]["tls.key"]), &world.hub.admin_token);
    for secret in [world.east.token, world.hub.token, admin, &ca_key, "a-wrong-token", "a-broken-token"] {
        assert!(!seen.contains(secret), "{secret} leaked");
    }
}
