//! Measures flagship against its budgets, side by side with direct access and nginx in one run.
//!
//! `make bench` runs every part, and `make bench ONLY=list` one of [`PARTS`]. It prints the whole report, and then
//! fails if a budget was missed. `docs/reference/performance.md` explains the method.

mod argocd;
mod far;
mod fleet;
mod gets;
mod lists;
mod measure;
mod memory;
mod overload;
mod reconcilers;
mod report;
mod retries;
mod scale;
mod tunnel;
mod watches;

use std::{process::ExitCode, time::Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    fleet::Fleet,
    report::{Growth, Overloads, Report},
};

/// The parts of the benchmark, in the order in which they run.
const PARTS: [&str; 14] = [
    "far", "goaway", "absent", "list", "memory", "get", "watch", "tunnel", "argocd", "acr", "csr", "scale", "agents",
    "overload",
];
const PARTS_THAT_READ_PODS: [&str; 6] = ["far", "list", "memory", "get", "watch", "tunnel"];

#[tokio::main]
async fn main() -> ExitCode {
    // Cargo adds `--bench`.
    let only: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    if let Some(unknown) = only.iter().find(|name| !PARTS.contains(&name.as_str())) {
        eprintln!("{unknown} is not a part of the benchmark; choose from {}", PARTS.join(", "));
        return ExitCode::from(2);
    }
    let is_wanted = |part: &&str| only.is_empty() || only.iter().any(|name| name == part);

    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let fleet = Fleet::start(PARTS_THAT_READ_PODS.iter().any(is_wanted)).await;
    let mut report = Report::default();
    let mut growth = Growth::default();
    let mut overloads = Overloads::default();
    for part in PARTS.into_iter().filter(is_wanted) {
        let started = Instant::now();
        run(part, &fleet, &mut report, &mut growth, &mut overloads).await;
        eprintln!("  the part `{part}` took {} s", started.elapsed().as_secs());
    }
    drop(fleet);
    testbed::clean_up();

    println!("\n{report}\n{growth}\n{overloads}");
    let missed: Vec<&str> = report.missed().chain(growth.missed()).chain(overloads.missed()).collect();
    for row in &missed {
        eprintln!("Missed its budget: {row}");
    }
    if missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn run(part: &str, fleet: &Fleet, report: &mut Report, growth: &mut Growth, overloads: &mut Overloads) {
    match part {
        "far" => far::run(fleet, report).await,
        "goaway" => retries::goaway(fleet, report).await,
        "absent" => retries::absent_kind(fleet, report).await,
        "list" => lists::run(fleet, report).await,
        "memory" => memory::run(fleet, report).await,
        "get" => gets::run(fleet, report).await,
        "watch" => watches::run(fleet, report).await,
        "tunnel" => tunnel::run(fleet, report).await,
        "argocd" => argocd::run(fleet, report).await,
        "acr" => reconcilers::pull_secrets(fleet, report).await,
        "csr" => reconcilers::certificates(fleet, report).await,
        "scale" => scale::members(fleet, growth).await,
        "agents" => scale::agents(fleet, growth).await,
        "overload" => overload::run(fleet, growth, overloads).await,
        _ => unreachable!("{part} is in PARTS, but nothing runs it"),
    }
}
