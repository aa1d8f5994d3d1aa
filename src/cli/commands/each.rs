//! `flagship each`: one command on many members.

mod child;
mod input;
mod target;

use std::{cell::Cell, ffi::OsString, time::Instant};

use futures::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::watch;

use self::{child::Exit, input::SharedInput};
pub use self::{
    child::{Stop, Stream},
    target::{Members, Target},
};
use crate::util::error::describe;

/// What to run, and at which pace.
pub struct Job {
    pub command: Vec<OsString>,
    /// Further variables for the command.
    pub variables: Vec<(&'static str, OsString)>,
    pub parallel: usize,
    /// How many members have to succeed before any other is begun.
    pub canaries: usize,
    pub fails_fast: bool,
}

/// How one member's run ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Succeeded,
    Failed,
    /// The command was not run, since the member does not answer the caller.
    Unreachable,
    /// The command was not run, after another member's failure or a signal.
    Skipped,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    #[serde(rename = "member")]
    pub name: String,
    #[serde(rename = "result")]
    pub verdict: Verdict,
    pub exit_code: Option<i32>,
    /// Why it did not succeed.
    pub error: Option<String>,
    pub seconds: f64,
}

/// Whoever is told what happens while it happens.
pub trait Observer {
    fn started(&self, member: &str);
    /// A line of output, with its line break if it has one.
    fn line(&self, member: &str, stream: Stream, line: &[u8]);
    fn finished(&self, outcome: &Outcome);
}

/// Runs `job` on each of `members`, until `stop` says otherwise. The outcomes are in the members' order.
pub async fn run(members: &Members, job: &Job, observer: &impl Observer, stop: &watch::Receiver<Stop>) -> Vec<Outcome> {
    let input = SharedInput::from_stdin();
    let is_halted = Cell::new(false);
    let mut outcomes = Vec::new();
    let (canaries, others) = members.names.split_at(job.canaries.min(members.names.len()));
    for (wave, fails_fast) in [(canaries, true), (others, job.fails_fast)] {
        let run_one = async |name: &String| {
            let started = Instant::now();
            let (verdict, exit_code, error) = if is_halted.get() || *stop.borrow() != Stop::No {
                (Verdict::Skipped, None, None)
            } else {
                observer.started(name);
                attempt(members, name, job, &input, observer, stop.clone()).await
            };
            is_halted.update(|is_halted| is_halted || (fails_fast && verdict != Verdict::Succeeded));
            let seconds = started.elapsed().as_millis() as f64 / 1000.0;
            let outcome = Outcome { name: name.clone(), verdict, exit_code, error, seconds };
            observer.finished(&outcome);
            outcome
        };
        outcomes.extend(stream::iter(wave).map(run_one).buffer_unordered(job.parallel).collect::<Vec<_>>().await);
    }
    outcomes.sort_by(|left, right| left.name.cmp(&right.name));
    outcomes
}

async fn attempt(
    members: &Members,
    name: &str,
    job: &Job,
    input: &SharedInput,
    observer: &impl Observer,
    mut stop: watch::Receiver<Stop>,
) -> (Verdict, Option<i32>, Option<String>) {
    // A command that never calls its cluster would succeed on one that is down.
    tokio::select! {
        reached = members.reach(name) => if let Err(error) = reached {
            return (Verdict::Unreachable, None, Some(error.to_string()));
        },
        _ = stop.wait_for(|stop| *stop != Stop::No) => return (Verdict::Skipped, None, None),
    }
    let on_line = |stream, line: &[u8]| observer.line(name, stream, line);
    match child::run(job, name, &members.kubeconfig(name), input, &on_line, stop).await {
        Ok(Exit::Code(0)) => (Verdict::Succeeded, Some(0), None),
        Ok(Exit::Code(code)) => (Verdict::Failed, Some(code), Some(format!("exit status {code}"))),
        Ok(Exit::Signal(signal)) => (Verdict::Failed, None, Some(format!("ended by signal {signal}"))),
        Err(error) => (Verdict::Failed, None, Some(describe(&*error))),
    }
}
