//! Pull secrets for Azure Container Registry, from msi-acrpull's AcrPullBindings.
//!
//! [`binding`] reads what one asks for and [`config`] says whether it may. [`azure`] gets passwords, shared among all
//! clusters. [`reconcile`] keeps the [`pull_secret`] and the ServiceAccount as they should be. Each selected cluster
//! has a [`Controller`] for each version of the binding.
//!
//! kube's finalizer helper is not used: it ends a reconcile once it has added the finalizer and waits for the watch,
//! which would delay each new Secret, and it needs the right to `patch` bindings.

mod azure;
mod binding;
mod config;
mod error;
mod pull_secret;
mod reconcile;

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
};

pub use config::Config;
use futures::{FutureExt, future::select_all};
use kube::{ResourceExt, runtime::watcher};
use parking_lot::Mutex;

use self::{
    azure::Azure,
    binding::{BindingKey, Version},
};
use crate::{
    api::keys::ACR_BINDING,
    k8s::{
        controller::{ConcurrencyLimit, Controller},
        hub::Hub,
        object::{Key, Object, ObjectExt},
        object_api::resource,
        store::Store,
    },
    members::{Registry, runner, runner::Cluster},
    runtime::{leadership::Leadership, metrics::Series, supervisor::Supervisor},
};

pub const CRDS: &str = include_str!("../../manifests/components/acr-pull/crds.yaml");
/// The limit for each cluster.
const MAX_CONCURRENT_RECONCILES: u16 = 32;

/// The module's work on one cluster.
struct Reconciler {
    azure: Arc<Azure>,
    cluster: Cluster,
    /// The bindings, by [`Version`].
    bindings: [Controller; 2],
    secrets: Store,
    accounts: Store,
    /// Locks that accounts are hashed onto. Many bindings may name one account, and their writes would only conflict.
    account_locks: [tokio::sync::Mutex<()>; MAX_CONCURRENT_RECONCILES as usize],
    /// The metric of each Secret's expiry.
    expiries: Mutex<HashMap<BindingKey, Series>>,
    /// The bindings that wait for Azure. They are reconciled often, and so must cost the API server nothing.
    pending: Mutex<HashSet<BindingKey>>,
}

pub fn spawn(
    config: &Config,
    hub: &Hub,
    registry: &Registry,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    let azure = Arc::new(Azure::new(config)?);
    let hub = hub.clone();
    let registry = registry.clone();
    supervisor.spawn_on_leader("acr_pull", leadership, move || run(azure.clone(), hub.clone(), registry.clone()));
    Ok(())
}

async fn run(azure: Arc<Azure>, hub: Hub, registry: Registry) -> anyhow::Result<Infallible> {
    runner::run(&hub, &registry, &azure.config.clusters, |cluster| Reconciler::new(&azure, cluster).run()).await
}

impl Reconciler {
    fn new(azure: &Arc<Azure>, cluster: Cluster) -> Self {
        let store = |api_version, kind, labels: &str| {
            Store::new(&cluster.client, resource(api_version, kind), "", watcher::Config::default().labels(labels))
        };
        let selector = azure.config.selector.to_string();
        let controller = |version: Version| Controller::new(store(version.api_version(), "AcrPullBinding", &selector));
        Self {
            bindings: Version::ALL.map(controller),
            secrets: store("v1", "Secret", ACR_BINDING),
            accounts: store("v1", "ServiceAccount", ""),
            azure: azure.clone(),
            cluster,
            account_locks: Default::default(),
            expiries: Mutex::default(),
            pending: Mutex::default(),
        }
    }

    fn bindings(&self, version: Version) -> &Controller {
        &self.bindings[version as usize]
    }

    async fn run(self) -> Infallible {
        let limit = ConcurrencyLimit::new(MAX_CONCURRENT_RECONCILES);
        let secret_changed = |old: Option<&Object>, new: Option<&Object>| {
            for secret in [old, new].into_iter().flatten() {
                self.enqueue_owners(secret);
            }
        };
        let mut tasks = vec![
            self.secrets.run(secret_changed).boxed(),
            self.accounts.run(|old, new| self.account_changed(old, new)).boxed(),
        ];
        // Either CRD may be missing, so neither version waits for the other.
        for version in Version::ALL {
            tasks.push(self.bindings(version).watch().boxed());
            tasks.push(self.run_controller(version, &limit).boxed());
        }
        select_all(tasks).await.0
    }

    async fn run_controller(&self, version: Version, limit: &ConcurrencyLimit) -> Infallible {
        self.secrets.synced(|_| ()).await;
        self.accounts.synced(|_| ()).await;
        let forget = |key: &Key| self.forget(&BindingKey { version, key: key.clone() });
        self.bindings(version).run(limit, |binding| self.reconcile(version, binding), forget).await
    }

    fn forget(&self, binding: &BindingKey) {
        self.pending.lock().remove(binding);
        self.expiries.lock().remove(binding);
    }

    fn enqueue_owners(&self, secret: &Object) {
        for owner in secret.owner_references().iter().filter(|owner| owner.kind == "AcrPullBinding") {
            if let Some(version) = Version::ALL.into_iter().find(|version| version.api_version() == owner.api_version) {
                self.bindings(version).enqueue(Key::new(&secret.key().namespace, &owner.name));
            }
        }
    }

    /// Enqueues the bindings whose Secret the account gained or lost, and those that take their identity from it.
    fn account_changed(&self, old: Option<&Object>, new: Option<&Object>) {
        let Some(key) = old.or(new).map(Object::key) else { return };
        let before = old.map(pull_secret::attached).unwrap_or_default();
        let after = new.map(pull_secret::attached).unwrap_or_default();
        for name in before.symmetric_difference(&after) {
            if let Some(secret) = self.secrets.get(&Key::new(&key.namespace, name)) {
                self.enqueue_owners(&secret);
            }
        }

        let identity = |account: &Object| (account.uid(), account.annotations().clone());
        if old.map(identity) == new.map(identity) {
            return;
        }
        for controller in &self.bindings {
            for binding in controller.store().in_namespace(&key.namespace) {
                if binding::mentions(&binding, &key.name) {
                    controller.enqueue(binding.key());
                }
            }
        }
    }
}
