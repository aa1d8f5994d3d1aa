//! Approves kubelet serving certificates when an inventory vouches for every name in them.
//!
//! A certificate lets its holder pose as any name that it has, so whatever is uncertain is not approved. [`claim`]
//! checks a request by itself, an [`Inventory`] then says what the node really is, and [`decision`] says what follows.
//! Each selected cluster has a [`Controller`] of its own.

mod claim;
mod config;
mod decision;
mod inventory;
mod machines;
mod proxmox;
mod rejection;
mod rules;

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

pub use config::Config;
use jiff::Timestamp;
use kube::{ResourceExt, runtime::watcher};
use parking_lot::Mutex;
#[cfg(fuzzing)]
pub use proxmox::{Guest, Search, reported_addresses};
use serde_json::json;

use self::{
    claim::{Claim, SIGNER},
    decision::{CsrAction, CsrDecision},
    inventory::{Inventories, Inventory},
    rejection::{Rejection, UnknownReason},
};
use crate::{
    k8s::{
        controller::{ConcurrencyLimit, Controller},
        error::CallError,
        hub::Hub,
        object::{Key, Object, ObjectExt, set},
        object_api::resource,
        store::Store,
        work_queue::RequeueAfter,
    },
    members::{
        Registry,
        runner::{self, Cluster},
    },
    runtime::{leadership::Leadership, metrics::Series, supervisor::Supervisor},
};

/// The limit for each cluster.
const MAX_CONCURRENT_RECONCILES: u16 = 16;
/// How often an inventory's login is checked while it is in order, and while it is not.
const LOGIN_CHECK_INTERVAL: Duration = Duration::from_mins(5);
const LOGIN_RECHECK_INTERVAL: Duration = Duration::from_secs(10);

pub fn spawn(
    config: &Config,
    hub: &Hub,
    registry: &Registry,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    let inventories = Arc::new(config.inventories(hub)?);
    let config = config.clone();
    let hub = hub.clone();
    let registry = registry.clone();
    let start = move || run(config.clone(), inventories.clone(), hub.clone(), registry.clone());
    supervisor.spawn_on_leader("csr_approver", leadership, start);
    Ok(())
}

async fn run(
    config: Config,
    inventories: Arc<Inventories>,
    hub: Hub,
    registry: Registry,
) -> anyhow::Result<Infallible> {
    runner::run(&hub, &registry, &config.clusters, |cluster| Approver::new(&config, &inventories, cluster).run()).await
}

/// The module's work on one cluster.
struct Approver<'a> {
    config: &'a Config,
    inventory: Option<&'a dyn Inventory>,
    cluster: Cluster,
    requests: Controller,
    pending: Mutex<PendingRequests>,
}

/// The undecided requests of one cluster.
#[derive(Default)]
struct PendingRequests {
    created: HashMap<Key, Timestamp>,
    /// The metric of when the oldest was made.
    oldest: Option<Series>,
}

impl<'a> Approver<'a> {
    fn new(config: &'a Config, inventories: &'a Inventories, cluster: Cluster) -> Self {
        let kind = resource("certificates.k8s.io/v1", "CertificateSigningRequest");
        let filter = watcher::Config::default().fields(&format!("spec.signerName={SIGNER}"));
        Self {
            config,
            inventory: inventories.of(&cluster),
            requests: Controller::new(Store::new(&cluster.client, kind, "", filter)),
            cluster,
            pending: Mutex::default(),
        }
    }

    async fn run(self) -> Infallible {
        let changed = |old: Option<&Object>, new: Option<&Object>| {
            let Some(key) = old.or(new).map(Object::key) else { return };
            self.track(&key, new.filter(|request| is_undecided(request)).and_then(created_at));
            self.requests.enqueue(key);
        };
        let limit = ConcurrencyLimit::new(MAX_CONCURRENT_RECONCILES);
        tokio::select! {
            never = self.requests.store().run(changed) => never,
            never = self.requests.run(&limit, |request| self.reconcile(request), |_| ()) => never,
            never = self.check_login() => never,
        }
    }

    /// Shows what the inventory's login lacks before any request stays pending for it. `doctor` reads these gauges.
    async fn check_login(&self) -> Infallible {
        let Some(inventory) = self.inventory else { return std::future::pending().await };
        let cluster = &*self.cluster.name;
        let mut _gauges = Vec::new();
        loop {
            let lacks = inventory.missing_privileges(cluster).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot check the inventory's login");
                vec!["a working login".to_owned()]
            });
            let gauge = |what: &String| {
                Series::new("flagship_csr_inventory_lacks", &[("cluster", cluster), ("what", what)], 1.0)
            };
            _gauges = lacks.iter().map(gauge).collect();
            tokio::time::sleep(if lacks.is_empty() { LOGIN_CHECK_INTERVAL } else { LOGIN_RECHECK_INTERVAL }).await;
        }
    }

    /// Records since when a request is pending, or that it no longer is.
    fn track(&self, key: &Key, pending_since: Option<Timestamp>) {
        let mut pending = self.pending.lock();
        match pending_since {
            Some(since) => pending.created.insert(key.clone(), since),
            None => pending.created.remove(key),
        };
        let labels = [("cluster", &*self.cluster.name)];
        pending.oldest = pending.created.values().min().map(|since| {
            Series::new("flagship_csr_oldest_pending_timestamp_seconds", &labels, since.as_second() as f64)
        });
    }

    async fn reconcile(&self, request: Arc<Object>) -> Result<RequeueAfter, CallError> {
        if !is_undecided(&request) {
            return Ok(None);
        }
        let decision = CsrDecision::new(self.verify(&request).await, self.config);
        if let Some(condition) = decision.condition() {
            self.add_condition(&request, condition, &decision).await?;
        }

        let CsrDecision { action, reason, message, .. } = &decision;
        metrics::counter!("flagship_csr_decisions_total", "decision" => decision.label(), "reason" => *reason)
            .increment(1);
        match action {
            CsrAction::Approve => self.requests.events().inform(&request, reason, message).await,
            _ => self.requests.events().warn(&request, reason, message).await,
        }
        match action {
            CsrAction::Retry => Err(CallError::pending(message)),
            _ => Ok(created_at(&request).and_then(|created| decision.recheck_after(created))),
        }
    }

    /// The request's claim, if it is in order and the inventory vouches for it.
    async fn verify(&self, request: &Object) -> Result<Claim, Rejection> {
        let claim = Claim::read(request, self.config.max_expiration_seconds)?;
        let Some(inventory) = self.inventory else {
            return Err(Rejection::unknown(UnknownReason::NoInventory, "no inventory is configured for this cluster"));
        };
        inventory.look_up(&self.cluster.name, &claim).await?.vouches_for(&claim)?;
        Ok(claim)
    }

    /// Approves or denies the very version that was verified. After a conflict, whatever has the name is verified anew.
    async fn add_condition(&self, request: &Object, kind: &str, decision: &CsrDecision) -> Result<(), CallError> {
        let mut conditions = request.list("/status/conditions").to_vec();
        conditions
            .push(json!({"type": kind, "status": "True", "reason": decision.reason, "message": decision.message}));
        let mut decided = request.clone();
        set(&mut decided.data, &["status", "conditions"], conditions);
        self.requests.store().api().replace_subresource("approval", decided).await.map(drop)
    }
}

fn is_undecided(request: &Object) -> bool {
    let mut conditions = request.list("/status/conditions").iter();
    request.text("/spec/signerName") == SIGNER
        && request.text("/status/certificate").is_empty()
        && !conditions.any(|condition| matches!(condition["type"].as_str(), Some("Approved" | "Denied" | "Failed")))
}

fn created_at(request: &Object) -> Option<Timestamp> {
    request.creation_timestamp().map(|time| time.0)
}
