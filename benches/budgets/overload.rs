//! Loads that are meant to take a replica down, at default limits. Each gets a fresh daemon, which is probed and used by
//! a well-behaved caller meanwhile. The hub is real.

mod agents;
mod changes;
mod loads;
mod members;

use std::{
    io::{Read, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use testbed::{Client, Daemon, argocd::Link, eventually, expect, free_port, redis::Redis};

use self::{
    agents::{Agents, LiveView, TUNNELLED, Via},
    loads::{LOADS, Load, Outcome, SMALL_OBJECT, Target},
    members::Members,
};
use crate::{
    fleet::{Fleet, stop},
    measure::{Cost, resident_memory},
    report::{Budget, Growth, Overloads, Size, Strain},
};

const FLEET_SIZES: [usize; 7] = [1, 3, 50, 64, 100, 500, 1000];
const PROBE_INTERVAL: Duration = Duration::from_millis(20);
const BYSTANDER_INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(fleet: &Fleet, growth: &mut Growth, overloads: &mut Overloads) {
    let members = Members::record(&fleet.members[2]).await;
    register(fleet, &members.server.client).await;
    agents::register(&fleet.hub).await;
    let wanted = std::env::var("FLAGSHIP_BENCH_LOAD").unwrap_or_default();
    for (column, size) in [(Size::Tenth, 100), (Size::Whole, 1000)].into_iter().filter(|_| wanted.is_empty()) {
        let cpu = cold_kubectl(fleet, size).await.as_secs_f64();
        growth.column(column).add("Cold kubectl with 300 CRDs, second caller: CPU", "s", cpu, Budget::AtMost(0.5));
        changes::run(fleet, size, &mut growth.column(column)).await;
    }
    for load in LOADS.iter().filter(|load| wanted.split(',').any(|word| load.title.contains(word))) {
        overloads.add(load.title, &[strain(fleet, &members, load, 1).await, strain(fleet, &members, load, 10).await]);
    }
}

async fn register(fleet: &Fleet, server: &Client) {
    eprintln!("Registering 1,000 light members...");
    let hub = fleet.hub.connect().await;
    let secret = json!({"metadata": {"name": "light"}, "stringData": {"token": "t".repeat(900), "ca.crt": server.ca}});
    hub.send("POST", "/api/v1/namespaces/flagship-system/secrets", secret.to_string()).await.ok();
    let add = async |member: serde_json::Value| {
        hub.send("POST", "/apis/flagship.dev/v1alpha1/memberclusters", member.to_string()).await.ok();
    };
    let member = |number: usize| {
        let name = format!("light-{number:03}");
        let sizes = FLEET_SIZES.into_iter().filter(|&size| number < size);
        let labels = sizes.map(|size| format!("among-{size}")).chain((number == 0).then(|| agents::LABEL.to_owned()));
        let labels: serde_json::Value = labels.map(|label| (label, "")).collect();
        json!({
            "apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": {"name": name, "labels": labels},
            "spec": {"server": format!("{}/{name}", server.url()), "secretRef": {"name": "light"}},
        })
    };
    stream::iter(0..1000).map(member).for_each_concurrent(8, add).await;
}

async fn daemon(fleet: &Fleet, size: usize, settings: Vec<String>) -> Daemon {
    let daemon = fleet.daemon_with(&[settings, vec![format!("hub.selector=among-{size}")]].concat()).await;
    until_up(&daemon, size).await;
    daemon
}

async fn until_up(daemon: &Daemon, size: usize) {
    eventually("every member to be up", async || {
        let metrics = daemon.admin("/metrics", "").await?.1;
        let up = metrics.lines().filter(|line| line.starts_with("flagship_member_up") && line.ends_with(" 1")).count();
        expect(up == size, up)
    })
    .await;
}

/// The daemon's CPU time for a real `kubectl get pods` with an empty cache, after another caller's.
async fn cold_kubectl(fleet: &Fleet, size: usize) -> Duration {
    let daemon = daemon(fleet, size, Vec::new()).await;
    // The leader's status writes are not part of it.
    let last = format!("/apis/flagship.dev/v1alpha1/memberclusters/light-{:03}", size - 1);
    fleet.hub.until(&last, |member| member["status"]["conditions"][0]["status"] == "True").await;
    let proxy = daemon.client(&fleet.hub).await.under("/clusters/*");
    let get_pods = async |user: &str| {
        let kubectl = proxy.with_certificate(fleet.hub.ca.client(user, "system:masters")).kubectl("few");
        assert_eq!(kubectl.run("get pods --no-headers").await.stdout().lines().count(), size);
    };
    get_pods("first").await;
    let (cost, ()) = Cost::of(Some(daemon.id()), get_pods("second")).await;
    stop(daemon).await;
    cost.cpu
}

/// The replicas for a load. The first is the one that agents dial, and the last the one that is asked.
async fn replicas(fleet: &Fleet, load: &Load, link: &Link, redis: &Redis, live_view: &LiveView) -> Vec<Daemon> {
    let with_agents = async |live_view: &LiveView, port: u16| {
        let own = vec![format!("hub.selector={}", agents::LABEL), format!("principal.listen=127.0.0.1:{port}")];
        fleet.daemon_with(&[link.principal_settings(), live_view.settings(redis), own].concat()).await
    };
    match load.via {
        None => vec![daemon(fleet, load.members, link.principal_settings()).await],
        Some(Via::SameReplica) => vec![with_agents(live_view, link.port).await],
        Some(Via::OtherReplica) => {
            vec![with_agents(&LiveView::on_free_ports(), link.port).await, with_agents(live_view, free_port()).await]
        }
    }
}

async fn strain(fleet: &Fleet, members: &Members, load: &Load, times: usize) -> Strain {
    let (link, redis, live_view) = (Link::default(), Redis::start().await, LiveView::on_free_ports());
    let replicas = replicas(fleet, load, &link, &redis, &live_view).await;
    let tunnel =
        load.via.map(|_| agents::start_tunnel(&link, &members.server.client.under("/light-000").with_token("t")));
    let mut small_object = SMALL_OBJECT.to_owned();
    if tunnel.is_some() {
        join_all(replicas.iter().map(|replica| until_up(replica, load.members + 1))).await;
        small_object = small_object.replace("light-000", TUNNELLED);
    }
    let asked = replicas.last().unwrap();
    let proxy = asked.client(&fleet.hub).await.under("/clusters/*");
    let agents = Agents { hub: &fleet.hub, link: &link, live_view: &live_view };
    let target = Target { hub: &fleet.hub, members, proxy, agents: &agents, admin_port: asked.admin_port };
    members.reset();

    // A member is down until its agent has connected, and those that are played here have no tunnel.
    let is_outage =
        |line: &&str| line.contains("member is down") && (line.contains("light-") || line.contains(TUNNELLED));
    let outages = || replicas.iter().map(|replica| replica.log().lines().filter(is_outage).count()).sum::<usize>();
    let earlier_outages = outages();
    let is_over = Arc::new(AtomicBool::new(false));
    let probe = |replica: &Daemon| {
        let (is_over, port) = (is_over.clone(), replica.admin_port);
        std::thread::spawn(move || slowest_probe(port, &is_over))
    };
    let probes: Vec<_> = replicas.iter().map(probe).collect();
    let bystander = tokio::spawn(failed_gets(target.user("bystander"), small_object, is_over.clone()));
    let outcomes = (load.run)(&target, load.count * times).await;
    is_over.store(true, Relaxed);

    let count = |wanted: Outcome| outcomes.iter().filter(|&&outcome| outcome == wanted).count();
    let failed_gets = bystander.await.unwrap();
    let faults = [
        (count(Outcome::Failed), "failed"),
        (if load.is_legitimate && times == 1 { count(Outcome::Refused) } else { 0 }, "refused"),
        (failed_gets, "GETs beside it failed"),
        (outages() - earlier_outages, "members down"),
    ];
    let strain = Strain {
        peak_mebibytes: replicas.iter().map(|replica| resident_memory(replica.id(), "VmHWM")).fold(0.0, f64::max),
        slowest_probe: probes.into_iter().map(|probe| probe.join().unwrap()).max().unwrap(),
        served: count(Outcome::Served),
        refused: count(Outcome::Refused),
        faults: faults.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect(),
    };
    join_all(replicas.into_iter().map(stop)).await;
    strain
}

/// Probes on a thread of its own, so that the load's work in this process does not count.
fn slowest_probe(port: u16, is_over: &AtomicBool) -> Duration {
    let mut slowest = Duration::ZERO;
    while !is_over.load(Relaxed) {
        let started = Instant::now();
        let mut socket = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
        let mut reply = String::new();
        socket.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").and_then(|()| socket.read_to_string(&mut reply)).unwrap();
        assert!(reply.starts_with("HTTP/1.0 200"), "{reply}");
        slowest = slowest.max(started.elapsed());
        std::thread::sleep(PROBE_INTERVAL);
    }
    slowest
}

/// Reads one small object again and again, each time on a new connection and without retries.
async fn failed_gets(user: Client, path: String, is_over: Arc<AtomicBool>) -> usize {
    let mut failures = 0;
    while !is_over.load(Relaxed) {
        let reply = user.try_send("GET", &path, "").await;
        if !reply.as_ref().is_ok_and(|reply| reply.code == 200) {
            eprintln!("  the GET beside the load failed: {reply:?}");
            failures += 1;
        }
        tokio::time::sleep(BYSTANDER_INTERVAL).await;
    }
    failures
}
