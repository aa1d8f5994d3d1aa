//! A thousand simulated members, and a tenth of that to show the growth. The hub is real.

mod agents;
mod replay;

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

pub use agents::run as agents;
use futures::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use testbed::{Client, Connection, Daemon, Relay};

use self::replay::Replay;
use crate::{
    fleet::{Fleet, LIST, pod, stop, until_up},
    measure::{Cost, download, median, resident_memory},
    report::{Budget::*, Column, Growth, Size},
};

const MEMBERS: &str = "/apis/flagship.dev/v1alpha1/memberclusters";
const SIZES: [(Size, usize); 2] = [(Size::Tenth, 100), (Size::Whole, 1000)];
const PODS_EACH: usize = 100;
const PAGE: usize = 500;
const CLIENTS: usize = 100;
/// The default of `proxy.member_timeout`, in seconds.
const MEMBER_TIMEOUT: f64 = 5.0;

fn selector(kind: &str, size: usize) -> String {
    format!("hub.selector=kind={kind}{}", if size == 100 { ",tenth" } else { "" })
}

fn labels(kind: &str, number: usize) -> Value {
    if number < 100 { json!({"kind": kind, "tenth": ""}) } else { json!({"kind": kind}) }
}

struct Simulated<'a> {
    fleet: &'a Fleet,
    replay: Replay,
    /// A relay that can be cut. One member in twenty is behind it, and another one in twenty can stall.
    breakable: Relay,
    size: usize,
}

pub async fn members(fleet: &Fleet, growth: &mut Growth) {
    eprintln!("Registering 1,000 simulated members...");
    let source = &fleet.members[1];
    source.create_namespace("recorded").await;
    let recorded = join_all(
        (0..PODS_EACH).map(async |number| source.create("/api/v1/namespaces/recorded/pods", &pod(number)).await),
    )
    .await;
    let replay = Replay::start(&recorded).await;
    let server = replay.server.client.clone();
    let hub = fleet.hub.connect().await;
    let mut simulated = Simulated { fleet, breakable: Relay::to(server.port).await, replay, size: 0 };
    let register = async |number: usize| {
        let name = format!("sim-{number:03}");
        let port = if number.is_multiple_of(20) { simulated.breakable.port } else { server.port };
        let secret = json!({"metadata": {"name": name}, "stringData": {"token": "t".repeat(900), "ca.crt": server.ca}});
        hub.send("POST", "/api/v1/namespaces/flagship-system/secrets", secret.to_string()).await.ok();
        let url = format!("https://127.0.0.1:{port}/{}{name}", if number % 20 == 10 { "stalling/" } else { "" });
        let metadata = json!({"name": name, "labels": labels("simulated", number)});
        let spec = json!({"server": url, "secretRef": {"name": name}});
        let member =
            json!({"apiVersion": "flagship.dev/v1alpha1", "kind": "MemberCluster", "metadata": metadata, "spec": spec});
        hub.send("POST", MEMBERS, member.to_string()).await.ok();
    };
    stream::iter(0..1000).for_each_concurrent(8, register).await;

    for (column, size) in SIZES {
        eprintln!("Measuring {size} members...");
        let mut column = growth.column(column);
        simulated.size = size;
        simulated.idle_and_lists(&mut column).await;
        simulated.watch(&mut column).await;
        simulated.many_clients(&mut column).await;
    }
}

/// Lists in pages, sending each page to the next of `replicas`. Returns the first page's time, and the items.
async fn paged(replicas: &[Connection]) -> (Duration, usize) {
    let started = Instant::now();
    let mut first = None;
    let mut items = 0;
    let mut token = String::new();
    for replica in replicas.iter().cycle() {
        let page = replica.send("GET", &format!("{LIST}?limit={PAGE}&continue={token}"), "").await;
        assert!(page.code == 200 && page.warnings().is_empty(), "{:?}", page.headers);
        first.get_or_insert(started.elapsed());
        items += memchr::memmem::find_iter(&page.body, "\"flagship.dev/cluster\"").count();
        let metadata = memchr::memmem::rfind(&page.body, b"\"metadata\":").unwrap() + 11;
        let metadata: Value =
            serde_json::from_slice(page.body[metadata..].trim_ascii_end().strip_suffix(b"}").unwrap()).unwrap();
        let Some(next) = metadata["continue"].as_str() else { break };
        token = next.to_owned();
    }
    (first.unwrap(), items)
}

async fn receive(body: &mut hyper::body::Incoming, mut count: usize) {
    while count > 0 {
        let data = body.frame().await.expect("the watch has ended").unwrap().into_data().unwrap_or_default();
        count -= memchr::memchr_iter(b'\n', &data).count();
    }
}

impl Simulated<'_> {
    async fn daemon(&self, size: usize) -> (Daemon, Client) {
        let daemon = self.fleet.daemon_with(&[selector("simulated", size)]).await;
        until_up(&daemon, size).await;
        let client = daemon.client(&self.fleet.hub).await.under("/clusters/*");
        (daemon, client)
    }

    /// The versions of all that flagship writes, but for its Lease.
    async fn written(&self) -> Vec<Value> {
        let paths = [
            MEMBERS,
            "/api/v1/namespaces/flagship-system/secrets",
            "/api/v1/namespaces/flagship-system/configmaps",
            "/api/v1/events",
        ];
        let lists = join_all(paths.map(async |path| self.fleet.hub.get(path).await.ok())).await;
        lists
            .iter()
            .flat_map(|list| list["items"].as_array().unwrap())
            .map(|object| object["metadata"]["resourceVersion"].clone())
            .collect()
    }

    async fn idle_and_lists(&self, column: &mut Column<'_>) {
        let size = self.size;
        let state = &self.replay.state;
        let (daemon, proxy) = self.daemon(size).await;
        let last = format!("{MEMBERS}/sim-{:03}", size - 1);
        self.fleet.hub.until(&last, |member| member["status"]["conditions"][0]["status"] == "True").await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        let before = self.written().await;
        let (idle, ()) = Cost::of(Some(daemon.id()), tokio::time::sleep(Duration::from_secs(20))).await;
        column.add("Idle members: memory", "MiB", resident_memory(daemon.id(), "VmRSS"), AtMost(100.0));
        column.add("Idle members: share of a core", "%", idle.cpu.div_duration_f64(idle.wall) * 100.0, AtMost(5.0));
        let writes = self.written().await.iter().filter(|version| !before.contains(version)).count();
        column.add("Idle members: writes to the hub in 20 s, besides the Lease", "", writes as f64, AtMost(0.0));

        let connection = [proxy.connect().await];
        state.sent_bytes.store(0, Relaxed);
        let (whole, (first, items)) = Cost::of(None, paged(&connection)).await;
        assert_eq!(items, size * PODS_EACH);
        column.add("100 pods each, 50 ms away: first page", "s", first.as_secs_f64(), AtMost(1.0));
        column.add("All pages", "s", whole.wall.as_secs_f64(), Unset);
        column.add(
            "Bytes from members, paged over unpaged",
            "×",
            state.sent_bytes.load(Relaxed) as f64 / (size * state.unpaged_bytes()) as f64,
            AtMost(2.0),
        );
        let (unpaged, bytes) = Cost::of(None, download(&connection[0], LIST)).await;
        assert!(bytes > size * state.unpaged_bytes());
        column.add("The same list, unpaged", "s", unpaged.wall.as_secs_f64(), Unset);
        column.add("Peak memory over both", "MiB", resident_memory(daemon.id(), "VmHWM"), AtMost(256.0));

        let (second, other) = self.daemon(size).await;
        let items = paged(&[proxy.connect().await, other.connect().await]).await.1;
        column.add(
            "Each page from another replica: pods missing",
            "",
            (size * PODS_EACH).abs_diff(items) as f64,
            AtMost(0.0),
        );
        stop(second).await;

        state.stalls.store(true, Relaxed);
        self.breakable.cut();
        let (waited, page) = Cost::of(None, connection[0].send("GET", &format!("{LIST}?limit={PAGE}"), "")).await;
        assert_eq!(page.ok()["metadata"]["remainingItemCount"], size * 9 / 10 * PODS_EACH - PAGE);
        column.add("A tenth dead or stalled: first page", "s", waited.wall.as_secs_f64(), AtMost(MEMBER_TIMEOUT + 1.0));
        // The smallest limit in common use is nginx's 4 KiB for all of a reply's headers; Go's is 10 MB.
        column.add("Its Warning headers", "KiB", page.warnings().len() as f64 / 1024.0, AtMost(4.0));
        stop(daemon).await;
        state.stalls.store(false, Relaxed);
        self.breakable.restore();
    }

    async fn open_watch(&self, proxy: &Client) -> hyper::body::Incoming {
        let connection = proxy.connect().await;
        let list = connection.send("GET", &format!("{LIST}?limit=1"), "").await.ok();
        let path = format!("{LIST}?watch=1&resourceVersion={}", list["metadata"]["resourceVersion"].as_str().unwrap());
        let watch = connection.open("GET", &path, "").await;
        assert_eq!(watch.status(), 200);
        watch.into_body()
    }

    async fn watch(&self, column: &mut Column<'_>) {
        const EVENTS: usize = 100_000;
        let (daemon, proxy) = self.daemon(self.size).await;
        let mut body = self.open_watch(&proxy).await;
        let events = &self.replay.state.events;
        events.send_modify(|count| *count += EVENTS / self.size);
        let (cost, _) = Cost::of(Some(daemon.id()), receive(&mut body, EVENTS)).await;
        column.add(
            "Merged watch: events to one client",
            "/s",
            EVENTS as f64 / cost.wall.as_secs_f64(),
            AtLeast(20_000.0),
        );
        column.add("Proxy CPU for each", "µs", cost.cpu.as_secs_f64() * 1e6 / EVENTS as f64, Unset);
        let version = proxy.get(&format!("{LIST}?limit=1")).await.ok()["metadata"]["resourceVersion"].take();
        let mut sample = proxy.watch(&format!("{LIST}?watch=1&resourceVersion={}", version.as_str().unwrap())).await;
        events.send_modify(|count| *count += 1);
        let length = sample.next().await["object"]["metadata"]["resourceVersion"].as_str().unwrap().len();
        column.add("An event's resourceVersion", "B", length as f64, AtMost(1024.0));
        drop((body, sample));
        stop(daemon).await;
    }

    /// At the tenth, ten clients.
    async fn many_clients(&self, column: &mut Column<'_>) {
        const ROUNDS: usize = 10;
        const SAMPLES: usize = 5;
        let (daemon, proxy) = self.daemon(100).await;
        let events = &self.replay.state.events;
        let mut bodies = Vec::new();
        for _ in 0..CLIENTS * self.size / 1000 {
            bodies.push(self.open_watch(&proxy).await);
        }
        let deliver = async |readers: &mut [hyper::body::Incoming]| {
            events.send_modify(|count| *count += ROUNDS);
            Cost::of(None, join_all(readers.iter_mut().map(|body| receive(body, ROUNDS * 100)))).await.0.wall
        };
        deliver(&mut bodies).await;
        let (mut all_reading, mut one_stalled) = (Vec::new(), Vec::new());
        for _ in 0..SAMPLES {
            all_reading.push(deliver(&mut bodies).await);
            // Two rounds fill the stalled client's window.
            deliver(&mut bodies[1..]).await;
            deliver(&mut bodies[1..]).await;
            one_stalled.push(deliver(&mut bodies[1..]).await);
            receive(&mut bodies[0], 3 * ROUNDS * 100).await;
        }
        column.add(
            "Clients on 100 members: time for the others with one stalled",
            "×",
            median(one_stalled.into_iter()).div_duration_f64(median(all_reading.into_iter())),
            AtMost(1.25),
        );
        column.add("Peak memory with them", "MiB", resident_memory(daemon.id(), "VmHWM"), AtMost(400.0));
        drop(bodies);
        stop(daemon).await;
    }
}
