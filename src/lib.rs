//! One daemon to reach, read and keep credentialed a fleet of Kubernetes clusters.
//!
//! Imports point down this list only, which `tests/layers.rs` checks. `docs/development/architecture.md` explains the
//! layers.

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "no input may stop the daemon")]
#![warn(
    clippy::disallowed_names,
    clippy::match_bool,
    clippy::needless_for_each,
    clippy::semicolon_if_nothing_returned,
    clippy::too_many_lines,
    clippy::unnested_or_patterns,
    reason = "code is read far more often than it is written"
)]
#![cfg_attr(not(feature = "default"), allow(unused, reason = "the shared layers serve modules that this build lacks"))]

// Without it, a fuzz build generates code for the parsers only.
#[cfg(not(fuzzing))]
pub mod cli;

mod daemon;

mod modules;

#[cfg(feature = "link")]
mod link;

mod members;

mod runtime;

mod k8s;

mod net;

mod api;

mod util;

/// The parsers that `fuzz/` checks.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::{
        api::keys::CLUSTER_KEY,
        link::{
            argocd::{Event, redis},
            proto as wire, websocket,
        },
        modules::{
            csr_approver::{Guest, Search, reported_addresses},
            proxy::fuzzing::*,
        },
        net::kube_http::*,
    };
}
