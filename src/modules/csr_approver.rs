//! Approves kubelet serving certificates when an inventory vouches for every name in them.
//!
//! A certificate lets its holder pose as any name that it has, so every doubt means no. [`claim`] checks a request by
//! itself; an [`Inventory`] then says what the node really is.

mod claim;
mod config;
mod inventory;
mod machines;
mod proxmox;
mod rules;

use std::{collections::HashMap, convert::Infallible, sync::Arc};

pub use config::Config;
use kube::runtime::watcher;
use parking_lot::Mutex;
#[cfg(fuzzing)]
pub use proxmox::{Guest, reported_addresses};
use serde_json::json;

use self::{
    claim::{Claim, SIGNER},
    inventory::{Doubt, Inventory},
};
use crate::{
    k8s::{
        error::CallError,
        hub::Hub,
        object::{Key, Object, ObjectExt, set},
        object_api::resource,
        store::Store,
        work_queue::{Queue, RequeueAfter},
    },
    members::{
        Registry, runner,
        runner::{Cluster, Selection},
    },
    runtime::{leadership::Leadership, metrics::Series, supervisor::Supervisor},
};

const CONCURRENCY: usize = 16;

/// Each with the clusters that it is for. The first that fits counts, and `None` fits all.
type Inventories = Vec<(Option<Selection>, Box<dyn Inventory>)>;

pub fn spawn(
    config: &Config,
    hub: &Hub,
    registry: &Registry,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    let inventories = config.inventories(hub).map_err(anyhow::Error::msg)?;
    let shared = Arc::new((config.clone(), inventories, hub.clone(), registry.clone()));
    supervisor.spawn_on_leader("csr_approver", leadership, move || {
        let shared = shared.clone();
        async move {
            let (config, inventories, hub, registry) = &*shared;
            runner::run(hub, registry, &config.clusters, |cluster| Approver::new(config, inventories, cluster).run())
                .await
        }
    });
    Ok(())
}

/// The module's work on one cluster.
struct Approver<'a> {
    config: &'a Config,
    inventory: Option<&'a dyn Inventory>,
    cluster: Cluster,
    requests: Store,
    /// When each undecided request was made, in seconds.
    pending: Mutex<HashMap<Key, i64>>,
    oldest_pending: Mutex<Option<Series>>,
}

fn is_undecided(request: &Object) -> bool {
    request.text("/spec/signerName") == SIGNER
        && request.text("/status/certificate").is_empty()
        && !request
            .list("/status/conditions")
            .iter()
            .any(|it| matches!(it["type"].as_str(), Some("Approved" | "Denied" | "Failed")))
}

impl<'a> Approver<'a> {
    fn new(config: &'a Config, inventories: &'a Inventories, cluster: Cluster) -> Self {
        let fitting = inventories.iter().find(|(clusters, _)| clusters.as_ref().is_none_or(|it| it.includes(&cluster)));
        let ours = watcher::Config::default().fields(&format!("spec.signerName={SIGNER}"));
        Self {
            config,
            inventory: fitting.map(|(_, inventory)| &**inventory),
            requests: Store::new(
                &cluster.client,
                resource("certificates.k8s.io/v1", "CertificateSigningRequest"),
                "",
                ours,
            ),
            cluster,
            pending: Mutex::default(),
            oldest_pending: Mutex::default(),
        }
    }

    async fn run(self) -> Infallible {
        let queue = Queue::default();
        let changed = |old: Option<&Object>, new: Option<&Object>| {
            let Some(key) = old.or(new).map(Object::key) else { return };
            let made = new
                .filter(|request| is_undecided(request))
                .and_then(|request| request.metadata.creation_timestamp.as_ref());
            made.into_iter().for_each(|_| queue.enqueue(key.clone()));
            self.track(key, made.map(|time| time.0.as_second()));
        };
        tokio::select! {
            never = self.requests.run(changed) => never,
            never = queue.run(CONCURRENCY, |key| self.decide(key)) => never,
        }
    }

    fn track(&self, key: Key, pending_since: Option<i64>) {
        let mut pending = self.pending.lock();
        match pending_since {
            Some(since) => pending.insert(key, since),
            None => pending.remove(&key),
        };
        let series = |&since| {
            Series::new(
                "flagship_csr_oldest_pending_timestamp_seconds",
                &[("cluster", &self.cluster.name)],
                since as f64,
            )
        };
        *self.oldest_pending.lock() = pending.values().min().map(series);
    }

    async fn judge(&self, request: &Object) -> Result<Claim, Doubt> {
        let claim = Claim::read(request, self.config.max_expiration_seconds)?;
        let inventory = self
            .inventory
            .ok_or_else(|| Doubt::unknown("NoInventory", "no inventory is configured for this cluster"))?;
        inventory.look_up(&self.cluster.name, &claim).await?.vouches_for(&claim).map(|()| claim)
    }

    /// The write is conditional on the version that was judged. After a conflict, whatever has the name is judged anew.
    async fn decide(&self, key: Key) -> Result<RequeueAfter, CallError> {
        let Some(request) = self.requests.get(&key).filter(|request| is_undecided(request)) else { return Ok(None) };
        let (decision, reason, message) = match self.judge(&request).await {
            Ok(claim) => (
                "approved",
                "Verified",
                format!("every name in this kubelet serving certificate belongs to node {}", claim.node),
            ),
            Err(Doubt { is_final: true, reason, message }) => {
                (if self.config.deny { "denied" } else { "mismatch" }, reason, message)
            }
            Err(Doubt { reason, message, .. }) => ("unknown", reason, message),
        };
        let verdict =
            [("approved", "Approved"), ("denied", "Denied")].into_iter().find(|it| it.0 == decision).map(|it| it.1);
        if let Some(verdict) = verdict.filter(|_| !self.config.dry_run) {
            let condition = json!({"type": verdict, "status": "True", "reason": reason, "message": message});
            let mut decided = (*request).clone();
            set(
                &mut decided.data,
                &["status", "conditions"],
                [request.list("/status/conditions"), &[condition]].concat(),
            );
            self.requests.api().replace_subresource("approval", decided).await?;
        }

        let is_only_told = verdict.is_some() && self.config.dry_run;
        let (decision, message) = if is_only_told {
            (format!("would_be_{decision}"), format!("dry run; it would be {decision}: {message}"))
        } else {
            (decision.to_owned(), message)
        };
        metrics::counter!("flagship_csr_decisions_total", "decision" => decision.clone(), "reason" => reason)
            .increment(1);
        match verdict {
            Some("Approved") => self.requests.api().inform(&request, reason, &message).await,
            _ => self.requests.api().warn(&request, reason, &message).await,
        }
        // An inventory can be behind without showing it, as with a Machine that has only some of its addresses yet.
        let age =
            request.metadata.creation_timestamp.as_ref().map(|made| jiff::Timestamp::now().duration_since(made.0));
        let may_change =
            decision == "mismatch" && reason.starts_with("Foreign") && age.is_some_and(|age| age.as_mins() < 15);
        if decision == "unknown" {
            Err(CallError::pending(message))
        } else {
            Ok(may_change.then_some(std::time::Duration::from_mins(1)))
        }
    }
}
