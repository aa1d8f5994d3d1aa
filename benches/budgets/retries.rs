//! What flagship asks of members a second time: enough where they shed connections, and little where they lack a kind.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::join_all;
use serde_json::json;
use testbed::{Cluster, FakeMember, FakeReply, Relay, shedding};

use crate::{
    fleet::{Fleet, stop, until_up},
    report::Report,
};

/// The clients of a member that sheds connections, and the reads and the writes of each.
const CLIENTS: usize = 16;
const REQUESTS_EACH: usize = 80;

const WATCHES: usize = 20;
const MEMBERS_WITH_KIND: usize = 5;
const MEMBERS_WITHOUT_KIND: usize = 95;
const IDLE_SECONDS: usize = 45;

pub async fn goaway(fleet: &Fleet, report: &mut Report) {
    eprintln!("Reading and writing while connections are shed...");
    let server = Cluster::start("shedding", &fleet.etcd, &["--goaway-chance=0.02"]).await;
    let token = server.prepare_as_member().await;
    let relay = Relay::distant(server.port, Duration::from_millis(20)).await;
    fleet.register("shedding", "shedding", &server.with_port(relay.port), &token).await;
    let (daemon, proxy) = fleet.daemon("shedding").await;
    let outcome = shedding::read_and_write(&proxy.under("/clusters/shedding"), &server, CLIENTS, REQUESTS_EACH).await;
    assert!(relay.connections() > 10, "the server has not shed connections");
    let title = format!("With GOAWAY at 2%, {0} reads and {0} writes", CLIENTS * REQUESTS_EACH);
    report.count(&format!("{title}: failed"), outcome.failures.len(), 0);
    report.count("The same: writes applied twice", outcome.applied_twice, 0);
    stop(daemon).await;
    fleet.unregister("shedding").await;
}

pub async fn absent_kind(fleet: &Fleet, report: &mut Report) {
    eprintln!("Watching a kind that most members lack...");
    let with_kind = FakeMember::start("h2", |request| match request.uri.query().unwrap_or_default() {
        query if query.contains("watch=") => FakeReply::streaming(200, futures::stream::pending()),
        _ => FakeReply::new(200, r#"{"items":[],"metadata":{"resourceVersion":"1"}}"#),
    })
    .await;
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let without_kind = FakeMember::start("h2", move |_| {
        counter.fetch_add(1, Relaxed);
        FakeReply::new(404, "404 page not found")
    })
    .await;
    for (name, count, server) in
        [("with", MEMBERS_WITH_KIND, &with_kind), ("without", MEMBERS_WITHOUT_KIND, &without_kind)]
    {
        let names = (0..count).map(|number| format!("{name}-{number}"));
        fleet.register_many(names, json!({"kind": "sparse"}), &server.client, "unused").await;
    }
    let (daemon, proxy) = fleet.daemon("sparse").await;
    until_up(&daemon, MEMBERS_WITH_KIND + MEMBERS_WITHOUT_KIND).await;
    let view = proxy.under("/clusters/*");
    let watches = join_all((0..WATCHES).map(|_| view.watch("/apis/rare.example/v1/widgets?watch=1"))).await;
    requests.store(0, Relaxed);
    tokio::time::sleep(Duration::from_secs(IDLE_SECONDS as u64)).await;
    let title =
        format!("{WATCHES} idle watches of a CRD that {MEMBERS_WITHOUT_KIND} of 100 members lack: requests a second");
    report.count(&title, requests.load(Relaxed).div_ceil(IDLE_SECONDS), 20);
    drop(watches);
    stop(daemon).await;
    fleet.unregister("sparse").await;
}
