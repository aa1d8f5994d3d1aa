//! Real Kubernetes control planes on loopback, and ways to break them, for the tests, the demo and the benchmark.
//!
//! Nothing here shares code with flagship, so a mistake there cannot cancel itself out here. Failures panic.

pub mod argocd;
mod client;
mod cluster;
mod daemon;
mod fake;
pub mod grpc;
mod node;
mod pki;
mod process;
mod relay;
pub mod stock_agent;
pub mod workloads;

use std::time::{Duration, Instant};

pub use client::{Client, Connection, Events, Reply};
pub use cluster::{Cluster, Etcd, Kubectl, Output};
pub use daemon::Daemon;
pub use fake::{FakeMember, FakeReply};
pub use node::Node;
pub use pki::{Ca, KeyPair};
pub use process::{Process, clean_up, free_port, scratch, tool};
pub use relay::Relay;

/// Generous, because the machine may be busy; nothing that passes waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `check` until it succeeds. Its error says what was seen instead.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(seen) => assert!(started.elapsed() < PATIENCE, "timed out waiting for {what}; last seen: {seen}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// For [`eventually`]: succeeds if `holds`.
pub fn expect(holds: bool, seen: impl std::fmt::Debug) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{seen:?}")) }
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
}

/// Makes a name that no other call returns.
fn unique(name: &str) -> String {
    static COUNT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
    format!("{name}-{}", COUNT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
}
