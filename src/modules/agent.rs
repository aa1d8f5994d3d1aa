//! A member's end of the link: it dials the principal, and serves what the hub needs of this cluster.
//!
//! [`link`] stays connected. Each link carries the [`tunnel`] to the API server and, with the feature `argocd`, the
//! sync of Argo CD's objects and the live view.

#[cfg(feature = "argocd")]
mod argocd;
mod config;
mod connect;
mod credentials;
mod identity;
mod link;
mod tunnel;
mod websocket;

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

pub use config::Config;
use kube::Client;

use self::{
    identity::EnrolledIdentity,
    link::{Connector, Synchronizer},
};
use crate::{
    net::{memory::MemoryBudget, transport::Transport},
    runtime::{health::Gate, supervisor::Supervisor},
};

/// How long a link or a tunnel must last for its loss to start again from the shortest delay.
const STABLE_AFTER: Duration = Duration::from_secs(5);

/// The parts of a running agent.
struct Agent {
    connector: Connector,
    /// Set if Argo CD's objects are synced.
    synchronizer: Option<Box<dyn Synchronizer>>,
}

/// Starts the agent. `client` and `cluster` both reach this cluster's API server; the hub's requests use `cluster`.
pub fn spawn(
    config: &Config,
    client: &Client,
    cluster: Arc<dyn Transport>,
    budget: &MemoryBudget,
    supervisor: &mut Supervisor,
) {
    let agent = Arc::new(Agent {
        synchronizer: synchronizer(config, client, &cluster),
        connector: Connector::new(config, EnrolledIdentity::new(config, client), cluster, budget),
    });
    let gate = supervisor.health().gate("agent", "link");
    supervisor.spawn("agent", move || agent.clone().run(gate.clone()));
}

#[cfg(feature = "argocd")]
fn synchronizer(config: &Config, client: &Client, cluster: &Arc<dyn Transport>) -> Option<Box<dyn Synchronizer>> {
    if config.argocd.enabled { Some(Box::new(argocd::ArgoCdSync::new(&config.argocd, client, cluster))) } else { None }
}

#[cfg(not(feature = "argocd"))]
fn synchronizer(_: &Config, _: &Client, _: &Arc<dyn Transport>) -> Option<Box<dyn Synchronizer>> {
    None
}

impl Agent {
    async fn run(self: Arc<Self>, gate: Gate) -> anyhow::Result<Infallible> {
        let synchronizer = self.synchronizer.as_deref();
        tokio::select! {
            never = or_pending(synchronizer.map(Synchronizer::run)) => Ok(never),
            never = self.connector.stay_connected(synchronizer, &gate) => Ok(never),
        }
    }
}

/// Runs `work` if there is any, and otherwise waits for ever.
async fn or_pending<T>(work: Option<impl Future<Output = T>>) -> T {
    match work {
        Some(work) => work.await,
        None => pending().await,
    }
}
