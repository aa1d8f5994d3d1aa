//! Small helpers that know nothing of Kubernetes.

pub mod backoff;
pub mod cache;
pub mod config;
pub mod digest;
pub mod error;
pub mod json;
pub mod jwt;
pub mod selector;
pub mod single_flight;
pub mod text;
pub mod tree;

/// The settings of every property test, which make it quick and repeat exactly.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(0xF1A6), failure_persistence: None, ..Config::default() }
}
