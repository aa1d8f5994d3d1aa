//! A Gardener extension that gets access to each shoot, and registers it as a member and with Rancher Fleet.
//!
//! The hub is the seed. [`protocol`] says what an Extension asks for, [`access`] has a token requestor fill a Secret,
//! and [`member`] and [`fleet`] copy that at every renewal.
//!
//! kube's finalizer helper does not fit Gardener's contract: an Extension that migrates is released while it is not
//! being deleted, and the finalizer is added in the same write that acknowledges an operation. The helper would also
//! need the right to `patch` Extensions, which installed roles do not give.

mod access;
mod config;
mod fleet;
mod member;
mod protocol;
mod reconcile;
mod registration;
mod removals;
mod shoot;

use std::{collections::HashMap, convert::Infallible, sync::Arc};

pub use config::Config;
use futures::{FutureExt, future::select_all};
use kube::{ResourceExt, runtime::watcher};
use parking_lot::Mutex;

use self::fleet::FleetManagers;
use crate::{
    api::keys::FLEET_REMOVAL,
    k8s::{
        controller::{ConcurrencyLimit, Controller},
        hub::Hub,
        object::{Key, Object, ObjectExt},
        object_api::{ObjectApi, resource},
        store::Store,
    },
    runtime::{leadership::Leadership, metrics::Series, supervisor::Supervisor},
};

const EXTENSIONS_API: &str = "extensions.gardener.cloud/v1alpha1";
const RESOURCES_API: &str = "resources.gardener.cloud/v1alpha1";
const MAX_CONCURRENT_RECONCILES: u16 = 8;

/// The module's state during one term as leader.
struct Gardener {
    config: Config,
    hub: Hub,
    managers: Arc<FleetManagers>,
    extensions: Controller,
    /// The records of deleted shoots that are still in Fleet.
    removals: Controller,
    clusters: Store,
    /// The Secret that asks for our token, in each shoot's namespace.
    access_secrets: Store,
    /// The ManagedResource that gives our account its rights, in each shoot's namespace.
    managed_resources: Store,
    /// All other Secrets, which are read when needed and never cached.
    secrets: ObjectApi,
    /// The metric of each token's expiry, by namespace.
    expiries: Mutex<HashMap<String, Series>>,
}

pub fn spawn(config: &Config, hub: &Hub, supervisor: &mut Supervisor, leadership: &Leadership) -> anyhow::Result<()> {
    let managers = Arc::new(FleetManagers::connect(config, hub)?);
    let config = config.clone();
    let hub = hub.clone();
    supervisor.spawn_on_leader("gardener", leadership, move || Gardener::new(&config, &hub, &managers).run());
    Ok(())
}

impl Gardener {
    fn new(config: &Config, hub: &Hub, managers: &Arc<FleetManagers>) -> Self {
        let store = |api_version, kind, filter| Store::new(&hub.client, resource(api_version, kind), "", filter);
        let named = |name: String| watcher::Config::default().fields(&format!("metadata.name={name}"));
        let removals = watcher::Config::default().labels(FLEET_REMOVAL);
        Self {
            removals: Controller::new(Store::new(&hub.client, resource("v1", "Secret"), &hub.namespace, removals)),
            config: config.clone(),
            hub: hub.clone(),
            managers: managers.clone(),
            extensions: Controller::new(store(EXTENSIONS_API, "Extension", watcher::Config::default())),
            clusters: store(EXTENSIONS_API, "Cluster", watcher::Config::default()),
            access_secrets: store("v1", "Secret", named(config.access_secret())),
            managed_resources: store(RESOURCES_API, "ManagedResource", named(config.managed_resource())),
            secrets: ObjectApi::new(&hub.client, resource("v1", "Secret")),
            expiries: Mutex::default(),
        }
    }

    async fn run(self) -> anyhow::Result<Infallible> {
        let related = [&self.clusters, &self.access_secrets, &self.managed_resources];
        let reconcile = async {
            for store in related {
                store.synced(|_| ()).await;
            }
            let limit = ConcurrencyLimit::new(MAX_CONCURRENT_RECONCILES);
            let forget = |key: &Key| self.forget_expiry(&key.namespace);
            self.extensions.run(&limit, |extension| self.reconcile(extension), forget).await
        };
        let extension_changed = |old: Option<&Object>, new: Option<&Object>| {
            if let Some(extension) = [old, new].into_iter().flatten().find(|extension| self.is_ours(extension)) {
                self.extensions.enqueue(extension.key());
            }
        };
        let removal_limit = ConcurrencyLimit::new(1);
        let mut tasks = vec![
            reconcile.boxed(),
            self.extensions.store().run(extension_changed).boxed(),
            self.removals.watch().boxed(),
            self.removals.run(&removal_limit, |record| self.finish_removal(record), |_| ()).boxed(),
        ];
        for store in related {
            tasks.push(store.run_touched(|object| self.enqueue_extensions_of(object)).boxed());
        }
        Ok(select_all(tasks).await.0)
    }

    /// Enqueues our Extensions of the shoot that an object belongs to.
    fn enqueue_extensions_of(&self, object: &Object) {
        // A Cluster is named after its shoot's namespace.
        let namespace = object.namespace().unwrap_or_else(|| object.name_any());
        for extension in self.extensions.store().in_namespace(&namespace) {
            if self.is_ours(&extension) {
                self.extensions.enqueue(extension.key());
            }
        }
    }

    fn is_ours(&self, extension: &Object) -> bool {
        // Those of a seed or a garden have no shoot.
        extension.text("/spec/type") == self.config.extension_type
            && matches!(extension.text("/spec/class"), "" | "shoot")
    }

    fn forget_expiry(&self, namespace: &str) {
        self.expiries.lock().remove(namespace);
    }
}
