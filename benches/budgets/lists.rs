//! One merged list of all pods, beside the members' own lists fetched in parallel, directly and through nginx.

use flate2::read::GzDecoder;
use futures::future::join_all;
use serde::{Deserialize, de::IgnoredAny};
use testbed::{Client, Connection};

use crate::{
    fleet::{Fleet, LIST, PODS, stop},
    measure::{Cost, download},
    report::{Baselines, Budget, Report},
};

/// Many, since the API servers' own time varies by more than the budgets' margin.
const ROUNDS: usize = 31;
/// kubectl's default `--chunk-size`.
const PAGE_SIZE: usize = 500;
const MAX_PAGES: usize = 1000;

/// A way to ask for the list, and its budgets as multiples of the baselines.
struct Case {
    title: &'static str,
    encoding: &'static str,
    is_paged: bool,
    time: Budget,
    cpu: Budget,
}

const CASES: [Case; 3] = [
    Case {
        title: "Merged list as kubectl asks",
        encoding: "gzip",
        is_paged: true,
        time: Budget::AtMost(1.2),
        // nginx passes compressed bytes on, while a merge must unpack and pack them.
        cpu: Budget::AtMost(3.0),
    },
    Case {
        title: "Merged list, whole and plain",
        encoding: "identity",
        is_paged: false,
        time: Budget::AtMost(1.2),
        cpu: Budget::AtMost(1.2),
    },
    Case {
        title: "Merged list, whole with gzip",
        encoding: "gzip",
        is_paged: false,
        time: Budget::Unset,
        cpu: Budget::Unset,
    },
];

#[derive(Deserialize)]
struct Page {
    metadata: PageMetadata,
    items: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default, rename = "continue")]
    next: String,
}

pub async fn run(fleet: &Fleet, report: &mut Report) {
    for case in CASES {
        measure(fleet, &case, report).await;
    }
}

async fn measure(fleet: &Fleet, case: &Case, report: &mut Report) {
    eprintln!("{}...", case.title);
    let connect = async |client: &Client| client.with_header("accept-encoding", case.encoding).connect().await;
    let (daemon, proxy) = fleet.daemon("real").await;
    let merged = vec![connect(&proxy.under("/clusters/*")).await];
    assert_eq!(fetch_page(&merged[0], LIST).await.items.len(), PODS, "the merged list is not whole");
    let routes = [
        (join_all(fleet.direct.iter().map(connect)).await, None),
        (join_all(fleet.through_nginx.iter().map(connect)).await, Some(fleet.nginx.id())),
        (merged, Some(daemon.id())),
    ];

    let mut costs = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..=ROUNDS {
        for ((connections, pid), costs) in routes.iter().zip(&mut costs) {
            costs.push(Cost::of(*pid, list_all(connections, case)).await.0);
        }
    }
    // The first round only warms up.
    let [direct, nginx, flagship] = costs.map(|costs| Cost::median(&costs[1..]));
    report.ratio(&format!("{}: time", case.title), Baselines::both(direct.wall, nginx.wall), flagship.wall, case.time);
    report.ratio(&format!("{}: CPU", case.title), Baselines::nginx(nginx.cpu), flagship.cpu, case.cpu);
    stop(daemon).await;
}

async fn list_all(connections: &[Connection], case: &Case) {
    if case.is_paged {
        let counts = join_all(connections.iter().map(|connection| count_in_pages(connection, LIST))).await;
        assert_eq!(counts.iter().sum::<usize>(), PODS, "the pages do not add up to the list");
    } else {
        join_all(connections.iter().map(|connection| download(connection, LIST))).await;
    }
}

/// Like kubectl, unpacks and reads each page before it asks for the next.
pub async fn count_in_pages(connection: &Connection, list: &str) -> usize {
    let mut count = 0;
    let mut path = format!("{list}?limit={PAGE_SIZE}");
    for _ in 0..MAX_PAGES {
        let page = fetch_page(connection, &path).await;
        assert!(page.items.len() <= PAGE_SIZE, "the limit was ignored");
        count += page.items.len();
        if page.metadata.next.is_empty() {
            return count;
        }
        path = format!("{list}?limit={PAGE_SIZE}&continue={}", page.metadata.next);
    }
    panic!("the pages do not end");
}

/// Like kubectl with `--chunk-size=0`.
pub async fn count_unpaged(connection: &Connection, list: &str) -> usize {
    fetch_page(connection, list).await.items.len()
}

async fn fetch_page(connection: &Connection, path: &str) -> Page {
    let reply = connection.send("GET", path, "").await;
    assert!(reply.code == 200 && reply.warnings().is_empty(), "{} {:?}", reply.code, reply.headers);
    if reply.headers.get("content-encoding").is_some_and(|encoding| encoding == "gzip") {
        serde_json::from_str(&std::io::read_to_string(GzDecoder::new(&reply.body[..])).unwrap()).unwrap()
    } else {
        serde_json::from_slice(&reply.body).unwrap()
    }
}
