//! Random steps on one Application, since the worst faults come from what an earlier step has left behind.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{select, subsequence},
    strategy::ValueTree,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::jobs::Job;

const ROUNDS: usize = 4;
const SYNC_FLAGS: [&str; 8] = [
    "",
    "--prune",
    "--dry-run",
    "--prune --dry-run",
    "--resource :ConfigMap:a",
    "--force",
    "--apply-out-of-sync-only",
    "--local $directory",
];

/// The same job for the same seed: rounds of a commit, a sync and a look at the status.
pub fn job(seed: u64) -> Job {
    let others = subsequence(&["b=$,sync-wave=1", "c=$,sync-wave=1", "d=$,sync-wave=2"][..], 0..=3);
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() });
    let rounds = vec((others, select(&SYNC_FLAGS[..])), ROUNDS).new_tree(&mut runner).unwrap().current();
    let mut steps = vec!["git a=0".to_owned(), "create".to_owned()];
    for (number, (others, flags)) in (1..).zip(rounds) {
        let commit = format!("git a=$ {}", others.join(" ")).replace('$', &number.to_string());
        steps.extend([commit, format!("maybe app sync $app {flags}"), "status".to_owned()]);
    }
    Job { name: format!("seed-{seed}"), steps }
}
