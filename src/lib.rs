//! One daemon to reach, read and keep credentialed a fleet of Kubernetes clusters.
//!
//! Imports point down this list only; `docs/development/architecture.md` explains the layers.

#![cfg_attr(not(feature = "default"), allow(unused, reason = "the shared layers serve modules that this build lacks"))]

// Without it, a fuzz build generates code for the parsers only.
#[cfg(not(fuzzing))]
pub mod cli;

mod daemon;
mod operate;

#[cfg(feature = "acr_pull")]
mod acr_pull;
#[cfg(feature = "agent")]
mod agent;
#[cfg(feature = "csr_approver")]
mod csr_approver;
#[cfg(feature = "gardener")]
mod gardener;
#[cfg(feature = "importers")]
mod importers;
#[cfg(feature = "principal")]
mod principal;
#[cfg(feature = "proxy")]
mod proxy;
#[cfg(feature = "token_requestor")]
mod token_requestor;

#[cfg(feature = "argocd")]
mod argocd;
#[cfg(feature = "argocd")]
mod tunnel;

mod members;

mod kube_http;

mod admin;
mod supervisor;
mod tls;

mod hub;
mod store;

mod api;
mod backoff;
mod errors;
mod flights;
mod jwt;
mod kubeconfig;
mod listener;
mod selector;
mod setting;
mod work;

/// The parsers that `fuzz/` checks.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::{
        api::CLUSTER_KEY,
        argocd::{Event, websocket, wire},
        csr_approver::{Guest, reported_addresses},
        kube_http::*,
        proxy::fuzzing::*,
    };
}

/// Property tests are quick and repeat exactly.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(0xF1A6), failure_persistence: None, ..Config::default() }
}
