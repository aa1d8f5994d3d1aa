//! The budgets, measured side by side with direct access and nginx in one run. Run it with `make bench`, or one part
//! with `make bench ONLY=list` (or `memory`, `get`, `watch`, `tunnel`, `argocd`, `acr`, `csr`, `scale`, `agents`). `docs/performance.md` explains the method.

mod argocd;
mod fleet;
mod measure;
mod reconcilers;
mod report;
mod scale;
mod tunnel;

use std::time::{Duration, Instant};

use bytes::Bytes;
use fleet::{Fleet, MEMBERS, PODS};
use futures::future::join_all;
use measure::{Cost, download, median, resident_memory};
use report::Report;
use serde_json::json;
use testbed::{Client, Events, FakeMember, FakeReply};

const ROUNDS: usize = 9;
const LIST: &str = "/api/v1/pods";

#[tokio::main]
async fn main() {
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    _ = rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: most, maximum: most },
    );
    let only: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let wanted = |part: &str| only.is_empty() || only.iter().any(|name| name == part);
    let (fleet, mut report) =
        (Fleet::start(["list", "memory", "get", "watch", "tunnel"].into_iter().any(wanted)).await, Report::default());
    if wanted("list") {
        lists(&fleet, &mut report, false).await;
        lists(&fleet, &mut report, true).await;
    }
    if wanted("memory") {
        memory(&fleet, &mut report).await;
    }
    if wanted("get") {
        gets(&fleet, &mut report).await;
    }
    if wanted("watch") {
        watches(&fleet, &mut report).await;
    }
    if wanted("tunnel") {
        tunnel::run(&fleet, &mut report).await;
    }
    if wanted("argocd") {
        argocd::run(&fleet, &mut report).await;
    }
    if wanted("acr") {
        reconcilers::pull_secrets(&fleet, &mut report).await;
    }
    if wanted("csr") {
        reconcilers::certificates(&fleet, &mut report).await;
    }
    println!("\n{report}");
    let mut growth = report::Growth::default();
    if wanted("scale") {
        scale::members(&fleet, &mut growth).await;
    }
    if wanted("agents") {
        scale::agents(&fleet, &mut growth).await;
    }
    println!("\n{growth}");
    drop(fleet);
    testbed::clean_up();
}

async fn lists(fleet: &Fleet, report: &mut Report, gzip: bool) {
    eprintln!("Listing{}...", if gzip { " with gzip" } else { "" });
    let encoded = |client: &Client| client.with_header("accept-encoding", if gzip { "gzip" } else { "identity" });
    let (daemon, proxy) = fleet.daemon("real").await;
    let merged = [encoded(&proxy.under("/clusters/*")).connect().await];
    let direct = join_all(fleet.direct.iter().map(async |client| encoded(client).connect().await)).await;
    let nginx = join_all(fleet.through_nginx.iter().map(async |client| encoded(client).connect().await)).await;
    if !gzip {
        let items = merged[0].send("GET", LIST, "").await.ok()["items"].as_array().unwrap().len();
        assert_eq!(items, PODS, "the merged list is not whole");
    }

    let (mut costs, mut bytes) = ([(); 3].map(|()| Vec::new()), [0; 3]);
    for _ in 0..=ROUNDS {
        for (index, (connections, pid)) in
            [(&direct[..], None), (&nginx, Some(fleet.nginx.id())), (&merged, Some(daemon.id()))]
                .into_iter()
                .enumerate()
        {
            let (cost, sizes) = Cost::of(pid, join_all(connections.iter().map(|it| download(it, LIST)))).await;
            costs[index].push(cost);
            bytes[index] = sizes.iter().sum::<usize>();
        }
    }
    // The first round only warms up.
    let [direct, nginx, flagship] = costs.map(|costs| Cost::median(&costs[1..]));
    eprintln!("  {:.1} MB directly, {:.1} MB merged", bytes[0] as f64 / 1e6, bytes[2] as f64 / 1e6);
    let (title, budget) = if gzip { ("Merged list with gzip", None) } else { ("Merged list", Some(())) };
    report.times(
        &format!("{title}, wall time"),
        [Some(direct.wall), Some(nginx.wall)],
        flagship.wall,
        0,
        budget.and(Some(1.2)),
    );
    report.times(&format!("{title}, proxy CPU"), [None, Some(nginx.cpu)], flagship.cpu, 1, budget.and(Some(1.5)));
}

async fn memory(fleet: &Fleet, report: &mut Report) {
    eprintln!("Measuring memory...");
    let idle = reconcilers::with_every_module(fleet).await;
    report.memory("Idle memory, every module on", resident_memory(fleet.nginx.id(), "VmRSS"), idle, 30.0);
    // Ten times the pods would take the API servers minutes to store, so their recorded replies are played ten times.
    let mut replays = Vec::new();
    for (name, member) in MEMBERS.iter().zip(&fleet.direct) {
        let recorded = member.get(LIST).await.body;
        let start = recorded.windows(9).position(|window| window == b"\"items\":[").unwrap() + 9;
        let end = recorded.iter().rposition(|&byte| byte == b']').unwrap();
        let mut chunks = vec![recorded.slice(..end)];
        chunks.extend(
            (1..10).flat_map(|_| [Bytes::from(","), recorded.slice(start..end)]).chain([recorded.slice(end..)]),
        );
        replays.push(
            FakeMember::start("h2", move |_| {
                FakeReply::streaming(200, futures::stream::iter(chunks.clone().into_iter().map(Ok)))
            })
            .await,
        );
        fleet.register(&format!("{name}-replay"), "replay", &replays.last().unwrap().client, "unused").await;
    }

    for (kind, title) in
        [("real", "Peak memory, 8 such lists at once"), ("replay", "The same at 100,000 pods (replayed)")]
    {
        let (daemon, proxy) = fleet.daemon(kind).await;
        let eight_times = async |clients: &[Client]| {
            join_all(
                clients
                    .iter()
                    .cycle()
                    .take(8 * clients.len())
                    .map(async |it| download(&it.connect().await, LIST).await),
            )
            .await
        };
        for _ in 0..3 {
            let sizes = eight_times(&[proxy.under("/clusters/*")]).await;
            assert!(
                sizes.iter().all(|&size| size > if kind == "real" { 30_000_000 } else { 300_000_000 }),
                "{sizes:?}"
            );
        }
        let mut nginx = f64::NAN;
        if kind == "real" {
            eight_times(&fleet.through_nginx).await;
            nginx = resident_memory(fleet.nginx.id(), "VmHWM");
        }
        report.memory(title, nginx, resident_memory(daemon.id(), "VmHWM"), 64.0);
    }
}

async fn gets(fleet: &Fleet, report: &mut Report) {
    const CONNECTIONS: usize = 16;
    const EACH: usize = 150;
    eprintln!("Getting single pods...");
    let (daemon, proxy) = fleet.daemon("real").await;
    let through_flagship = proxy.under(&format!("/clusters/{}", MEMBERS[0]));
    let mut contenders = Vec::new();
    for (client, pid) in [
        (&fleet.direct[0], None),
        (&fleet.through_nginx[0], Some(fleet.nginx.id())),
        (&through_flagship, Some(daemon.id())),
    ] {
        contenders.push((join_all((0..CONNECTIONS).map(|_| client.connect())).await, pid, Vec::new()));
    }
    for _ in 0..=5 {
        for (connections, pid, costs) in &mut contenders {
            let load = connections.iter().map(async |connection| {
                for _ in 0..EACH {
                    download(connection, "/api/v1/namespaces/default/pods/pod-0").await;
                }
            });
            costs.push(Cost::of(*pid, join_all(load)).await.0);
        }
    }
    let [direct, nginx, flagship] =
        [0, 1, 2].map(|index| Cost::median(&contenders[index].2[1..]).per(CONNECTIONS * EACH));
    report.times(
        "One member's GET at 16 connections, wall time",
        [Some(direct.wall), Some(nginx.wall)],
        flagship.wall,
        0,
        None,
    );
    report.times("One member's GET at 16 connections, proxy CPU", [None, Some(nginx.cpu)], flagship.cpu, 1, Some(1.25));
}

/// Each write is timed from its start to its event's arrival, on a direct, a forwarded and a merged watch at once.
async fn watches(fleet: &Fleet, report: &mut Report) {
    const EVENTS: usize = 1000;
    eprintln!("Watching...");
    let (daemon, proxy) = fleet.daemon("real").await;
    let mut streams: Vec<Events> = Vec::new();
    for client in [&fleet.direct[0], &fleet.through_nginx[0], &proxy.under("/clusters/*")] {
        let list = client.get(&format!("{LIST}?limit=1")).await.ok();
        streams.push(
            client
                .watch(&format!(
                    "{LIST}?watch=1&resourceVersion={}",
                    list["metadata"]["resourceVersion"].as_str().unwrap()
                ))
                .await,
        );
    }
    let arrivals = streams.into_iter().map(|mut events| {
        tokio::spawn(async move {
            let mut arrivals = Vec::new();
            while arrivals.len() < EVENTS {
                let (line, at) = (events.next_line().await.unwrap(), Instant::now());
                assert!(line.starts_with(br#"{"type":"MODIFIED""#));
                arrivals.push(at);
            }
            arrivals
        })
    });
    let (arrivals, writer, mut starts) = (
        arrivals.collect::<Vec<_>>(),
        fleet.direct[0].with_header("content-type", "application/merge-patch+json").connect().await,
        Vec::new(),
    );
    let writes = async {
        for round in 0..EVENTS {
            starts.push(Instant::now());
            let patch = json!({"metadata": {"labels": {"round": round.to_string()}}}).to_string();
            writer.send("PATCH", "/api/v1/namespaces/default/pods/pod-0", patch).await.ok();
            tokio::time::sleep(Duration::from_millis(3)).await;
        }
    };
    let (flagship, (nginx, ())) = Cost::of(Some(daemon.id()), Cost::of(Some(fleet.nginx.id()), writes)).await;
    let mut delays = Vec::new();
    for arrivals in arrivals {
        delays.push(median(arrivals.await.unwrap().iter().zip(&starts).map(|(arrived, started)| *arrived - *started)));
    }
    report.added_delay(
        "Merged watch, from write to event",
        [Some(delays[0]), Some(delays[1])],
        delays[2],
        Duration::from_millis(1),
    );
    report.times(
        "Merged watch, proxy CPU for each event",
        [None, Some(nginx.per(EVENTS).cpu)],
        flagship.per(EVENTS).cpu,
        1,
        None,
    );
}
