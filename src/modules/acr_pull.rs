//! Pull secrets for Azure Container Registry, from msi-acrpull's AcrPullBindings.
//!
//! [`binding`] reads what one asks for and [`config`] says whether it may. [`azure`] gets passwords, shared among all
//! clusters. [`reconcile`] keeps the [`pull_secret`] and the ServiceAccount as they should be.

mod azure;
mod binding;
mod config;
mod pull_secret;
mod reconcile;

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
};

pub use config::Config;
use futures::future::{BoxFuture, select_all};
use kube::{ResourceExt, runtime::watcher};
use parking_lot::Mutex;

use self::{
    azure::Azure,
    binding::{Item, Version},
};
use crate::{
    api::keys::ACR_BINDING,
    k8s::{
        hub::Hub,
        object::{Key, Object, ObjectExt},
        object_api::resource,
        store::Store,
        work_queue::Queue,
    },
    members::{Registry, runner, runner::Cluster},
    runtime::{leadership::Leadership, metrics::Series, supervisor::Supervisor},
};

pub const CRDS: &str = include_str!("../../manifests/components/acr-pull/crds.yaml");
const CONCURRENCY: usize = 32;

/// The module's work on one cluster.
struct Reconciler {
    azure: Arc<Azure>,
    cluster: Cluster,
    /// By [`Version`].
    bindings: [Store; 2],
    secrets: Store,
    accounts: Store,
    /// Many bindings may name one account, and their writes would only conflict.
    account_locks: [tokio::sync::Mutex<()>; CONCURRENCY],
    expiries: Mutex<HashMap<Item, Series>>,
    /// Those that wait for Azure. They look again often, and so must cost the API server nothing.
    pending: Mutex<HashSet<Item>>,
    queue: Queue<Item>,
}

pub fn spawn(
    config: &Config,
    hub: &Hub,
    registry: &Registry,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    let (azure, hub, registry) =
        (Arc::new(Azure::new(config).map_err(anyhow::Error::msg)?), hub.clone(), registry.clone());
    supervisor.spawn_on_leader("acr_pull", leadership, move || {
        let (azure, hub, registry) = (azure.clone(), hub.clone(), registry.clone());
        async move {
            runner::run(&hub, &registry, &azure.config.clusters, |cluster| Reconciler::new(&azure, cluster).run()).await
        }
    });
    Ok(())
}

impl Reconciler {
    fn new(azure: &Arc<Azure>, cluster: Cluster) -> Self {
        let store = |api_version, kind, labels: &str| {
            Store::new(&cluster.client, resource(api_version, kind), "", watcher::Config::default().labels(labels))
        };
        Self {
            bindings: Version::ALL
                .map(|version| store(version.api_version(), "AcrPullBinding", &azure.config.selector.to_string())),
            secrets: store("v1", "Secret", ACR_BINDING),
            accounts: store("v1", "ServiceAccount", ""),
            azure: azure.clone(),
            cluster,
            account_locks: Default::default(),
            expiries: Mutex::default(),
            pending: Mutex::default(),
            queue: Queue::default(),
        }
    }

    fn bindings(&self, version: Version) -> &Store {
        &self.bindings[version as usize]
    }

    async fn run(self) -> Infallible {
        // Either CRD may be missing, so bindings are not waited for: only one that has been seen is ever worked on.
        let work = async {
            tokio::join!(self.secrets.synced(|_| ()), self.accounts.synced(|_| ()));
            self.queue.run(CONCURRENCY, |item| self.reconcile(item)).await
        };
        let queue = &self.queue;
        let mut tasks: Vec<BoxFuture<'_, Infallible>> = vec![
            Box::pin(work),
            Box::pin(
                self.secrets
                    .run(|old, new| [old, new].into_iter().flatten().for_each(|secret| self.mark_owner(secret))),
            ),
            Box::pin(self.accounts.run(|old, new| self.account_changed(old, new))),
        ];
        for version in Version::ALL {
            let changed = move |old: Option<&Object>, new: Option<&Object>| {
                old.or(new).into_iter().for_each(|it| queue.enqueue(Item(version, it.key())))
            };
            tasks.push(Box::pin(self.bindings(version).run(changed)));
        }
        select_all(tasks).await.0
    }

    fn mark_owner(&self, secret: &Object) {
        for owner in secret.owner_references().iter().filter(|owner| owner.kind == "AcrPullBinding") {
            let version = Version::ALL.into_iter().find(|version| version.api_version() == owner.api_version);
            version
                .into_iter()
                .for_each(|version| self.queue.enqueue(Item(version, Key::new(&secret.key().namespace, &owner.name))));
        }
    }

    fn account_changed(&self, old: Option<&Object>, new: Option<&Object>) {
        let Some(key) = old.or(new).map(Object::key) else { return };
        let [before, after] = [old, new].map(|account| account.map(pull_secret::attached).unwrap_or_default());
        let secrets =
            before.symmetric_difference(&after).filter_map(|name| self.secrets.get(&Key::new(&key.namespace, name)));
        secrets.for_each(|secret| self.mark_owner(&secret));

        let identity = |account: &Object| (account.uid(), account.annotations().clone());
        if old.map(identity) != new.map(identity) {
            for version in Version::ALL {
                let users = self
                    .bindings(version)
                    .in_namespace(&key.namespace)
                    .into_iter()
                    .filter(|it| binding::mentions(it, &key.name));
                users.for_each(|binding| self.queue.enqueue(Item(version, binding.key())));
            }
        }
    }
}
