//! Real Kubernetes control planes on loopback, and ways to break them, for the tests, the demo and the benchmark.
//!
//! Nothing here shares code with flagship, so a mistake there cannot cancel itself out here. Failures panic.

pub mod argocd;
pub mod azure;
mod client;
mod cluster;
mod daemon;
pub mod deployments;
mod fake;
pub mod gardenlet;
pub mod grpc;
pub mod node;
mod pki;
mod process;
pub mod proxmox;
pub mod redis;
mod relay;
pub mod shedding;
pub mod stock_agent;
pub mod workloads;
mod workstation;

use std::time::{Duration, Instant};

pub use client::{Client, Connection, Events, Reply};
pub use cluster::{Cluster, Etcd, Kubectl, Output};
pub use daemon::{Daemon, admin};
pub use fake::{FakeMember, FakeReply, FakeServer, fields};
pub use node::Node;
pub use pki::{Ca, KeyPair};
pub use process::{Process, clean_up, free_port, scratch, tool};
pub use relay::Relay;
pub use workstation::Workstation;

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

pub fn unbase64(text: &serde_json::Value) -> String {
    let bytes = base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text.as_str().unwrap_or_default());
    String::from_utf8(bytes.unwrap()).unwrap()
}

/// Seconds since 1970.
pub fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
}

/// Makes a name that no other call returns.
pub fn unique(name: &str) -> String {
    static COUNT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
    format!("{name}-{}", COUNT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
}
