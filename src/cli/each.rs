//! `each`, and how its progress and results are shown.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    io::{IsTerminal, Write},
    num::NonZeroUsize,
    process::ExitCode,
    time::Duration,
};

use clap::Args;
use rustix::process::Signal;
use serde::Serialize;
use tokio::{sync::watch, time::timeout};

use super::{
    HubArguments, block_on,
    commands::each::{self, Job, Observer, Outcome, Stop, Stream, Target, Verdict},
    exit_code,
    output::{Format, say},
};
use crate::{daemon::Signals, util::text::first_few};

const DEFAULT_PARALLEL: usize = 8;
/// How long the commands have to end after a signal, before they are killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// How much of each stream is kept for `--output`.
const MAX_CAPTURED_BYTES: usize = 16 << 20;
const MAX_PROGRESS_CHARACTERS: usize = 78;
const CLEAR_LINE: &str = "\r\x1b[K";

#[derive(Args)]
#[command(
    after_help = "The context may be the hub's or a view's. The command finds its member's name in FLAGSHIP_MEMBER, \
and each gets all of standard input. Exits with 1 if any member fails or cannot be reached.

Examples:
  flagship each --view prod -- kubectl diff -f app.yaml
  flagship each -l env=prod --canary 1 --fail-fast -- helm upgrade shop ./chart --wait"
)]
pub struct EachArguments {
    /// Run on the members of this ClusterView [default: those of the context's view, else all]
    #[arg(long, conflicts_with = "selector")]
    view: Option<String>,
    /// Run on the members with these labels
    #[arg(long, short = 'l')]
    selector: Option<String>,
    #[command(flatten)]
    pacing: Pacing,
    /// Where you reach the proxy [default: its public URL, else through the hub]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    hub: HubArguments,
    /// What to run
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct Pacing {
    /// How many members to run on at once [default: 8]
    #[arg(long, value_name = "N")]
    parallel: Option<NonZeroUsize>,
    /// Run on the first N members by name, and on the others only if all of those succeed
    #[arg(long, value_name = "N")]
    canary: Option<usize>,
    /// Begin no further member once one has failed
    #[arg(long)]
    fail_fast: bool,
}

impl Pacing {
    pub fn is_unset(&self) -> bool {
        self.parallel.is_none() && self.canary.is_none() && !self.fail_fast
    }

    pub fn job(&self, command: Vec<OsString>, variables: Vec<(&'static str, OsString)>) -> Job {
        Job {
            command,
            variables,
            parallel: self.parallel.map_or(DEFAULT_PARALLEL, NonZeroUsize::get),
            canaries: self.canary.unwrap_or(0),
            fails_fast: self.fail_fast,
        }
    }
}

pub fn run(EachArguments { view, selector, pacing, server, hub, command }: EachArguments) -> anyhow::Result<ExitCode> {
    let target = Target {
        kubeconfig: hub.kubeconfig.as_deref(),
        context: hub.context.as_deref(),
        hub_namespace: &hub.namespace,
        server: server.as_deref(),
        view: view.as_deref(),
        selector: selector.as_deref().unwrap_or_default(),
    };
    let job = pacing.job(command, Vec::new());
    block_on(async { run_on(&target, &job, hub.output, &mut Signals::listen()?.and_hangup()?).await })
}

/// Runs `job` on the members of `target`, and prints what happens.
pub async fn run_on(
    target: &Target<'_>,
    job: &Job,
    format: Option<Format>,
    signals: &mut Signals,
) -> anyhow::Result<ExitCode> {
    let killed_by = |signal: Signal| ExitCode::from(128 + signal.as_raw() as u8);
    let members = tokio::select! {
        members = target.resolve() => members?,
        signal = next_signal(signals) => return Ok(killed_by(signal)),
    };
    let display = Display::new(&members.names, format.is_some());
    let (stop, stopped) = watch::channel(Stop::No);
    let mut received = None;
    let stop_on_signal = async {
        let signal = *received.insert(next_signal(signals).await);
        stop.send_replace(Stop::With(signal));
        drop(timeout(STOP_TIMEOUT, signals.next()).await);
        stop.send_replace(Stop::With(Signal::KILL));
        std::future::pending().await
    };
    let outcomes = tokio::select! {
        outcomes = each::run(&members, job, &display, &stopped) => outcomes,
        never = stop_on_signal => never,
    };
    display.clear_progress();
    if let Some(format) = format {
        let mut captured = display.captured.take();
        let reports =
            outcomes.iter().map(|outcome| Report::new(outcome, captured.remove(&outcome.name).unwrap_or_default()));
        format.print(&reports.collect::<Vec<_>>())?;
    }
    summarize(&outcomes);
    Ok(received
        .map_or_else(|| exit_code(outcomes.iter().any(|outcome| outcome.verdict != Verdict::Succeeded)), killed_by))
}

async fn next_signal(signals: &mut Signals) -> Signal {
    Signal::from_named_raw(signals.next().await.as_raw_value()).unwrap_or(Signal::TERM)
}

fn summarize(outcomes: &[Outcome]) {
    let mut counts = Vec::new();
    for verdict in [Verdict::Succeeded, Verdict::Failed, Verdict::Unreachable, Verdict::Skipped] {
        let word: &str = verdict.into();
        let those: Vec<_> = outcomes.iter().filter(|outcome| outcome.verdict == verdict).collect();
        for Outcome { name, error, .. } in &those {
            if let Some(error) = error {
                say(&format!("{word}: {name}: {error}"));
            }
        }
        if verdict == Verdict::Skipped && !those.is_empty() {
            say(&format!("{word}: {}", those.iter().map(|outcome| &*outcome.name).collect::<Vec<_>>().join(", ")));
        }
        if verdict == Verdict::Succeeded || !those.is_empty() {
            counts.push(format!("{} {word}", those.len()));
        }
    }
    say(&counts.join(", "));
}

/// One member in `--output`.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    outcome: &'a Outcome,
    stdout: String,
    stderr: String,
    /// Whether some of the output is missing.
    truncated: bool,
}

impl<'a> Report<'a> {
    fn new(outcome: &'a Outcome, Captured { streams, is_truncated }: Captured) -> Self {
        let [stdout, stderr] = streams.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { outcome, stdout, stderr, truncated: is_truncated }
    }
}

#[derive(Default)]
struct Captured {
    /// By [`Stream`].
    streams: [Vec<u8>; 2],
    is_truncated: bool,
}

/// Labels the commands' output or keeps it, and on a terminal shows a line of progress below it.
struct Display {
    label_width: usize,
    total: usize,
    captures: bool,
    shows_progress: bool,
    captured: RefCell<BTreeMap<String, Captured>>,
    /// The members that are running, and how many have finished.
    progress: RefCell<(BTreeSet<String>, usize)>,
}

impl Display {
    fn new(members: &[String], captures: bool) -> Self {
        Self {
            label_width: members.iter().map(String::len).max().unwrap_or_default(),
            total: members.len(),
            captures,
            shows_progress: std::io::stderr().is_terminal(),
            captured: RefCell::default(),
            progress: RefCell::default(),
        }
    }

    fn clear_progress(&self) {
        if self.shows_progress {
            let _ = write!(std::io::stderr(), "{CLEAR_LINE}");
        }
    }

    fn draw_progress(&self) {
        if self.shows_progress {
            let (running, finished) = &*self.progress.borrow();
            let line = format!("[{finished}/{}] running on {}", self.total, first_few(running, ", "));
            let _ = write!(std::io::stderr(), "{CLEAR_LINE}{line:.MAX_PROGRESS_CHARACTERS$}");
        }
    }
}

impl Observer for Display {
    fn started(&self, member: &str) {
        self.progress.borrow_mut().0.insert(member.to_owned());
        self.draw_progress();
    }

    fn line(&self, member: &str, stream: Stream, line: &[u8]) {
        if self.captures {
            let mut captured = self.captured.borrow_mut();
            let Captured { streams, is_truncated } = captured.entry(member.to_owned()).or_default();
            let kept = &mut streams[stream as usize];
            let room = MAX_CAPTURED_BYTES - kept.len();
            *is_truncated |= line.len() > room;
            return kept.extend_from_slice(&line[..line.len().min(room)]);
        }
        let label = format!("{member:width$} | ", width = self.label_width);
        let labelled = [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat();
        self.clear_progress();
        // The commands go on even if nobody reads their output.
        let _ = match stream {
            Stream::Stdout => std::io::stdout().write_all(&labelled),
            Stream::Stderr => std::io::stderr().write_all(&labelled),
        };
        self.draw_progress();
    }

    fn finished(&self, outcome: &Outcome) {
        {
            let (running, finished) = &mut *self.progress.borrow_mut();
            running.remove(&outcome.name);
            *finished += 1;
        }
        self.draw_progress();
    }
}
