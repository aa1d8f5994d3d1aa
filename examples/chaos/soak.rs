//! Light load and churn for a long time, during which nothing may grow.

use std::{convert::Infallible, time::Duration};

use serde_json::Value;
use testbed::Daemon;
use tokio::time::{interval, sleep, timeout};

use crate::{
    check,
    load::{self, CONFIG_MAPS},
    seed::{Recorder, show_tally},
    watchers::Watchers,
    world::{Processes, World, attempt},
};

const TICK: Duration = Duration::from_secs(1);
const SAMPLES_A_MINUTE: usize = 6;
/// Each may grow by this share of its early value, plus this much.
const MEASURES: [(&str, f64, f64); 3] = [("memory, MiB", 0.1, 1.0), ("descriptors", 0.0, 5.0), ("tasks", 0.0, 10.0)];

async fn sample(daemon: &Daemon) -> [f64; 3] {
    assert_eq!(daemon.exit_status(), None, "flagship exited");
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")).unwrap();
    [
        resident.trim().parse::<f64>().unwrap() / 1024.0,
        std::fs::read_dir(format!("/proc/{}/fd", daemon.id())).unwrap().count() as f64,
        daemon.metric("flagship_runtime_tasks").await.expect("there is no flagship_runtime_tasks"),
    ]
}

/// Pages, watches that their client abandons, connections that say nothing, and links that break.
async fn churn(world: &World) -> Infallible {
    let mut round = 0;
    loop {
        round += 1;
        let proxy = world.proxy(round, ["/views/warn", "/clusters/east", "/clusters/west"][round % 3]);
        attempt(&proxy, "GET", &format!("{CONFIG_MAPS}?limit=3"), &Value::Null).await;
        let watch = format!("{CONFIG_MAPS}?watch=1");
        let held =
            timeout(Duration::from_secs(2), async { (proxy.open("GET", &watch, "").await, proxy.tls("h2").await) });
        let _held = held.await;
        sleep(Duration::from_secs(1)).await;
        match round % 30 {
            0 => {
                world.prefer(round / 30 % 2);
                world.entrance.reset();
            }
            15 => world.to_east.reset(),
            _ => {}
        }
    }
}

fn median(samples: &[[[f64; 3]; 3]], process: usize, measure: usize) -> f64 {
    let mut values: Vec<f64> = samples.iter().map(|sample| sample[process][measure]).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Compares the second quarter with the last. The first is for warming up.
fn is_flat(samples: &[[[f64; 3]; 3]]) -> bool {
    let (quarter, mut is_flat) = (samples.len() / 4, true);
    let (early, late) = (&samples[quarter..2 * quarter], &samples[samples.len() - quarter..]);
    println!("\n{:11}{:13}{:>8}{:>8}{:>8}", "", "median of", "early", "late", "limit");
    for (process, name) in ["replica-0", "replica-1", "agent"].into_iter().enumerate() {
        for (measure, (what, share, slack)) in MEASURES.into_iter().enumerate() {
            let (before, after) = (median(early, process, measure), median(late, process, measure));
            let limit = before * (1.0 + share) + slack;
            println!(
                "{name:11}{what:13}{before:8.1}{after:8.1}{limit:8.1}{}",
                if after > limit { "  GREW" } else { "" }
            );
            is_flat &= after <= limit;
        }
    }
    is_flat
}

/// Returns whether it passed.
pub async fn run(world: &World, processes: &Processes, minutes: usize) -> bool {
    let (watchers, start, mut samples) = (Watchers::new(), world.truth.begin(), Vec::new());
    let measure = async {
        let (mut clock, [first, second]) = (interval(Duration::from_secs(10)), &processes.replicas);
        clock.tick().await;
        for count in 1..=minutes * SAMPLES_A_MINUTE {
            clock.tick().await;
            samples.push([sample(first).await, sample(second).await, sample(&processes.agent).await]);
            if count % SAMPLES_A_MINUTE == 0 {
                println!("minute {:2}: {:.0?}", count / SAMPLES_A_MINUTE, samples[count - 1]);
            }
        }
    };
    println!("[MiB, descriptors, tasks] of each replica and the agent");
    tokio::select! {
        () = measure => {}
        never = load::run(world, 0, TICK) => match never {},
        never = load::play_argo_cd(world) => match never {},
        never = watchers.run(world) => match never {},
        never = churn(world) => match never {},
    }
    let history = Recorder::default().history(world, processes, &watchers, start).await;
    show_tally(&history);
    // A daemon that had stopped working would be flat too. No leader is deposed here, and nobody lists again.
    let mut idle = check::tally(&history);
    idle.retain(|&(what, count, least)| !["successions", "lists"].contains(&what) && count < least * minutes / 4);
    idle.iter().for_each(|(what, count, _)| println!("  TOO FEW  {count} {what}"));
    is_flat(&samples) && idle.is_empty()
}
