//! One seed: faults under load, time to settle, and the verdict.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde_json::Value;
use testbed::{eventually, expect};
use tokio::time::sleep;

use crate::{
    check, faults,
    history::History,
    load, plant,
    schedule::Schedule,
    watchers::Watchers,
    world::{Processes, World},
};

const TICK: Duration = Duration::from_millis(100);
/// For the load to reach its quota after the faults, and again for everything to converge.
const PATIENCE: Duration = Duration::from_secs(45);

/// Reads the logs and the audit log, each part once.
#[derive(Default)]
pub struct Recorder {
    audit_offset: usize,
    authors: BTreeMap<u64, Option<String>>,
    /// Lines from before this time have been checked by an earlier seed.
    logs_since: String,
}

impl Recorder {
    fn read_audit_log(&mut self, world: &World) {
        let log = std::fs::read(&world.audit_log).unwrap();
        let end = log.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        // A killed API server may leave half a line.
        let lines = log[self.audit_offset..end].split(|&byte| byte == b'\n');
        for entry in lines.filter_map(|line| serde_json::from_slice::<Value>(line).ok()) {
            let token = entry["user"]["extra"]["authentication.kubernetes.io/credential-id"][0].as_str();
            if let Some(Ok(revision)) = entry["responseObject"]["metadata"]["resourceVersion"].as_str().map(str::parse)
            {
                // A write that changes nothing is answered with somebody else's revision.
                self.authors.entry(revision).or_insert(token.and_then(|id| world.token_ids.get(id)).cloned());
            }
        }
        self.audit_offset = end;
    }

    fn logs(&self, world: &World, processes: &Processes) -> String {
        let running = processes.replicas.iter().chain([&processes.agent]).map(|daemon| daemon.log());
        let all: String = running.chain([world.old_logs.borrow().clone()]).collect();
        let is_old = |line: &str| line.starts_with(|it: char| it.is_ascii_digit()) && *line < *self.logs_since;
        all.split_inclusive('\n').filter(|line| !is_old(line)).collect()
    }

    pub async fn history(&mut self, world: &World, processes: &Processes, watchers: &Watchers, start: u64) -> History {
        // The truth is read last, so that it has all that anybody has seen.
        let (probes, watchers) = (world.probe().await, watchers.seen());
        self.read_audit_log(world);
        world.truth.catch_up().await;
        let authors = self.authors.range(start..).filter_map(|(&revision, author)| Some((revision, author.clone()?)));
        History {
            writes: world.truth.writes(),
            authors: authors.collect(),
            intent: world.intent.borrow().clone(),
            secrets: world.secrets(),
            logs: self.logs(world, processes).into(),
            start,
            watchers,
            probes,
        }
    }

    /// Records until `is_awaited` holds for nothing that `check` finds, or patience runs out.
    async fn until(
        &mut self,
        (world, processes, watchers, start): (&World, &Processes, &Watchers, u64),
        check: check::Check,
        is_awaited: fn(check::Kind) -> bool,
    ) -> History {
        let began = Instant::now();
        loop {
            sleep(Duration::from_secs(1)).await;
            let history = self.history(world, processes, watchers, start).await;
            let findings = check(&history);
            if !findings.iter().any(|finding| is_awaited(finding.0)) || began.elapsed() > PATIENCE {
                return history;
            }
        }
    }
}

pub fn show_tally(history: &History) {
    let counts: Vec<_> = check::tally(history).iter().map(|(what, count, _)| format!("{count} {what}")).collect();
    println!("  saw      {}", counts.join(", "));
}

/// Returns whether it passed.
pub async fn run(world: &World, processes: &mut Processes, recorder: &mut Recorder, seed: u64) -> bool {
    let (schedule, watchers, began) = (Schedule::of(seed), Watchers::new(), Instant::now());
    print!("\nseed {seed}\n{schedule}");
    world.may_expire.set(false);
    let start = world.truth.begin();
    let trial = async {
        eventually("the first lists", async || {
            expect(watchers.seen().iter().all(|it| !it.stretches.is_empty()), "none")
        })
        .await;
        let under_load = async {
            faults::inflict(world, processes, &schedule).await;
            let healed = began.elapsed();
            recorder.until((world, processes, &watchers, start), check::activity, |_| true).await;
            healed
        };
        let healed = tokio::select! {
            healed = under_load => healed,
            never = load::run(world, seed, TICK) => match never {},
        };
        let scene = (world, &*processes, &watchers, start);
        let logs_until = format!("{:.0}", jiff::Timestamp::now()).replace('Z', "");
        let history = recorder.until(scene, check::progress, check::Kind::may_pass).await;
        recorder.logs_since = logs_until;
        (healed, history)
    };
    let (healed, history) = tokio::select! {
        outcome = trial => outcome,
        never = watchers.run(world) => match never {},
        never = load::play_argo_cd(world) => match never {},
    };
    world.old_logs.take();
    // This fails if it has met something that would break a real one.
    world.stock_agent.borrow_mut().received();
    show_tally(&history);
    let findings = check::all(&history);
    findings.iter().take(20).for_each(|(kind, evidence)| println!("  FOUND    {kind:?}: {evidence}"));
    let has_passed = findings.is_empty() && catches_plants(&history);
    if !has_passed {
        keep(&history, seed);
    }
    let verdict = if has_passed { "passed" } else { "FAILED" };
    println!("seed {seed} {verdict} in {:.0?}; the last fault ended at {healed:.0?}", began.elapsed());
    has_passed
}

fn catches_plants(history: &History) -> bool {
    let (caught, missed): (Vec<_>, Vec<_>) = plant::each(history).into_iter().partition(|plant| plant.1);
    let names = |plants: &[(check::Kind, bool)]| plants.iter().map(|it| format!("{:?}", it.0)).collect::<Vec<_>>();
    println!("  planted and caught: {}", names(&caught).join(" "));
    names(&missed).iter().for_each(|kind| println!("  MISSED   a planted {kind}"));
    missed.is_empty()
}

/// Leaves the evidence beside this program.
fn keep(history: &History, seed: u64) {
    let path = std::env::current_exe().unwrap().with_file_name(format!("chaos-seed-{seed}"));
    let line = |write: &crate::history::Write| {
        let (author, verb) = (history.authors.get(&write.revision), if write.is_deletion { "DELETE" } else { "PUT" });
        format!("{} {verb} {} {} {}\n", write.revision, write.key, author.map_or("-", |it| it), write.object)
    };
    std::fs::write(path.with_extension("writes"), history.writes.iter().map(line).collect::<String>()).unwrap();
    std::fs::write(path.with_extension("log"), &*history.logs).unwrap();
    println!("  evidence {}.{{writes,log}}", path.display());
}
