//! A Gardener extension that gets access to each shoot, and registers it as a member and with Rancher Fleet.
//!
//! The hub is the seed. [`protocol`] says what an Extension asks for, [`access`] has a token requestor fill a Secret,
//! and [`registration`] copies that wherever it is needed, at every renewal.

mod access;
mod config;
mod lifecycle;
mod protocol;
mod registration;
mod shoot;

use std::{collections::HashMap, convert::Infallible, sync::Arc};

pub use config::Config;
use futures::future::{BoxFuture, select_all};
use kube::{ResourceExt, runtime::watcher};
use parking_lot::Mutex;

use self::registration::Managers;
use crate::{
    k8s::{
        hub::Hub,
        object::{Key, Object, ObjectExt},
        object_api::{ObjectApi, resource},
        store::Store,
        work_queue::Queue,
    },
    runtime::{leadership::Leadership, metrics::Series, supervisor::Supervisor},
};

const EXTENSIONS: &str = "extensions.gardener.cloud/v1alpha1";
const CONCURRENCY: usize = 8;

struct Gardener {
    config: Config,
    hub: Hub,
    managers: Arc<Managers>,
    extensions: Store,
    clusters: Store,
    /// Only the one of our name in each namespace.
    access_secrets: Store,
    managed_resources: Store,
    /// For all other Secrets, which are read when needed and never cached.
    secrets: ObjectApi,
    expiries: Mutex<HashMap<String, Series>>,
}

pub async fn spawn(
    config: &Config,
    hub: &Hub,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    let (config, hub, managers) = (config.clone(), hub.clone(), Arc::new(Managers::connect(config, hub).await?));
    supervisor.spawn_on_leader("gardener", leadership, move || Gardener::new(&config, &hub, &managers).run());
    Ok(())
}

impl Gardener {
    fn new(config: &Config, hub: &Hub, managers: &Arc<Managers>) -> Self {
        let all = |api_version, kind, filter| Store::new(&hub.client, resource(api_version, kind), "", filter);
        let named = |name: String| watcher::Config::default().fields(&format!("metadata.name={name}"));
        Self {
            extensions: all(EXTENSIONS, "Extension", watcher::Config::default()),
            clusters: all(EXTENSIONS, "Cluster", watcher::Config::default()),
            access_secrets: all("v1", "Secret", named(config.access_secret())),
            managed_resources: all(
                "resources.gardener.cloud/v1alpha1",
                "ManagedResource",
                named(config.managed_resource()),
            ),
            secrets: ObjectApi::new(&hub.client, resource("v1", "Secret")),
            config: config.clone(),
            hub: hub.clone(),
            managers: managers.clone(),
            expiries: Mutex::default(),
        }
    }

    async fn run(self) -> anyhow::Result<Infallible> {
        let queue = Queue::<Key>::default();
        let changed = |old: Option<&Object>, new: Option<&Object>| {
            // A Cluster is named after its namespace.
            let namespace = old.or(new).map(|it| it.namespace().unwrap_or_else(|| it.name_any())).unwrap_or_default();
            let ours = self.extensions.in_namespace(&namespace).into_iter().filter(|it| self.is_ours(it));
            ours.for_each(|extension| queue.enqueue(extension.key()));
            old.filter(|it| new.is_none() && self.is_ours(it)).into_iter().for_each(|gone| queue.enqueue(gone.key()));
        };
        let stores = [&self.extensions, &self.clusters, &self.access_secrets, &self.managed_resources];
        let work = async {
            for store in stores {
                store.synced(|_| ()).await;
            }
            queue.run(CONCURRENCY, |key| self.reconcile(key)).await
        };
        let watches = stores.map(|store| Box::pin(store.run(changed)) as BoxFuture<'_, Infallible>);
        Ok(select_all(watches.into_iter().chain([Box::pin(work) as BoxFuture<'_, Infallible>])).await.0)
    }

    fn is_ours(&self, extension: &Object) -> bool {
        extension.text("/spec/type") == self.config.extension_type
    }
}
