//! One daemon to reach, read and keep credentialed a fleet of Kubernetes clusters.
//!
//! Imports point down this list only; `docs/architecture.md` explains the layers.

pub mod cli;

mod daemon;

#[cfg(feature = "proxy")]
mod proxy;

// The layers below offer more than a build without modules uses.
#[cfg_attr(not(feature = "proxy"), expect(dead_code, unused_imports))]
mod members;

#[cfg_attr(not(feature = "proxy"), expect(dead_code, unused_imports))]
mod kube_http;

mod admin;
#[cfg_attr(not(feature = "proxy"), expect(dead_code))]
mod supervisor;
#[cfg_attr(not(feature = "proxy"), expect(dead_code, unused_imports))]
mod tls;

mod hub;

#[cfg_attr(not(feature = "proxy"), expect(dead_code))]
mod api;
mod backoff;
mod errors;
#[cfg_attr(not(feature = "proxy"), expect(dead_code))]
mod listener;
mod setting;

/// Property tests are quick and repeat exactly.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(0xF1A6), failure_persistence: None, ..Config::default() }
}
