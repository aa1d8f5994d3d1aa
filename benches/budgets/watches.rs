//! The delay and the CPU that a merged watch adds to each event.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    argocd::watch_from_now,
    fleet::{Fleet, LIST},
    measure::{Cost, median},
    report::{Baselines, Budget, Report},
};

const EVENTS: usize = 1000;

/// Each write is timed from its start to its event's arrival, on a direct, a forwarded and a merged watch at once.
pub async fn run(fleet: &Fleet, report: &mut Report) {
    eprintln!("Watching...");
    let (daemon, proxy) = fleet.daemon("real").await;
    let mut streams = Vec::new();
    for client in [&fleet.direct[0], &fleet.through_nginx[0], &proxy.under("/clusters/*")] {
        streams.push(watch_from_now(client, LIST).await);
    }
    let arrivals = streams.into_iter().map(|mut events| {
        tokio::spawn(async move {
            let mut arrivals = Vec::new();
            while arrivals.len() < EVENTS {
                let line = events.next_line().await.unwrap();
                arrivals.push(Instant::now());
                assert!(line.starts_with(br#"{"type":"MODIFIED""#));
            }
            arrivals
        })
    });
    let arrivals: Vec<_> = arrivals.collect();
    let writer = fleet.direct[0].with_header("content-type", "application/merge-patch+json").connect().await;
    let mut starts = Vec::new();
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
    let baselines = Baselines::both(delays[0], delays[1]);
    report.added_delay("Merged watch, from write to event", baselines, delays[2], Duration::from_millis(1));
    let baselines = Baselines::nginx(nginx.per(EVENTS).cpu);
    report.ratio("Merged watch, CPU for each event", baselines, flagship.per(EVENTS).cpu, Budget::Unset);
}
