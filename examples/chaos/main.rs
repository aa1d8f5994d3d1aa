//! `chaos SEED`, `chaos FIRST..LAST` and `chaos soak MINUTES`. Run them with `make chaos` and `make soak`.

mod check;
mod faults;
mod history;
mod install;
mod load;
mod plant;
mod schedule;
mod seed;
mod soak;
mod stock;
mod truth;
mod watchers;
mod world;

use std::{ops::RangeInclusive, path::PathBuf, process::ExitCode};

use world::World;

enum Mode {
    Chaos(RangeInclusive<u64>),
    Soak(usize),
}

fn mode(arguments: &[String]) -> Option<Mode> {
    match arguments {
        [verb, minutes] if verb == "soak" => minutes.parse().ok().filter(|&minutes| minutes >= 2).map(Mode::Soak),
        [seeds] => {
            let (first, last) = seeds.split_once("..").unwrap_or((seeds, seeds));
            Some(first.parse().ok()?..=last.parse().ok()?).filter(|seeds| !seeds.is_empty()).map(Mode::Chaos)
        }
        _ => None,
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let Some(mode) = mode(&std::env::args().skip(1).collect::<Vec<_>>()) else {
        eprintln!("usage: chaos SEED | chaos FIRST..LAST | chaos soak MINUTES (at least 2)");
        return ExitCode::from(2);
    };
    let has_passed = tokio::select! {
        has_passed = run(mode) => has_passed,
        _ = tokio::signal::ctrl_c() => false,
    };
    testbed::clean_up();
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn run(mode: Mode) -> bool {
    let beside = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("flagship");
    let flagship = std::env::var_os("FLAGSHIP").filter(|path| !path.is_empty()).map_or_else(beside, PathBuf::from);
    println!("Starting three API servers, and two replicas and an agent of {}...", flagship.display());
    match mode {
        Mode::Soak(minutes) => {
            let (world, processes) = World::start(&flagship, "15s").await;
            soak::run(&world, &processes, minutes).await
        }
        Mode::Chaos(seeds) => {
            let (world, mut processes) = World::start(&flagship, "3s").await;
            let (mut recorder, mut failed) = (seed::Recorder::default(), Vec::new());
            for seed in seeds.clone() {
                if !seed::run(&world, &mut processes, &mut recorder, seed).await {
                    failed.push(seed);
                }
            }
            println!("\n{} of {} seeds failed: {failed:?}", failed.len(), seeds.count());
            failed.is_empty()
        }
    }
}
