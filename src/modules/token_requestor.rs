//! Keeps ServiceAccount tokens in Secrets current, by Gardener's contract for such Secrets.
//!
//! [`request`] reads what a Secret asks for, [`config`] says whether it may, and [`pass`] mints when that is due.

mod config;
mod reconcile;
mod request;

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
};

pub use config::Config;
use futures::future::select_all;
use kube::runtime::watcher;
use parking_lot::Mutex;

use self::reconcile::Memory;
use crate::{
    api::keys::{GARDENER_CLASS, GARDENER_PURPOSE},
    k8s::{
        hub::Hub,
        object::{Key, ObjectExt},
        object_api::resource,
        store::Store,
        work_queue::Queue,
    },
    members::Registry,
    runtime::{leadership::Leadership, supervisor::Supervisor},
};

const CONCURRENCY: usize = 16;

struct Requestor {
    config: Config,
    hub: Hub,
    registry: Registry,
    /// By namespace.
    secrets: BTreeMap<String, Store>,
    memory: Mutex<HashMap<Key, Memory>>,
}

pub fn spawn(config: &Config, hub: &Hub, registry: &Registry, supervisor: &mut Supervisor, leadership: &Leadership) {
    let (config, hub, registry) = (config.clone(), hub.clone(), registry.clone());
    supervisor
        .spawn_on_leader("token_requestor", leadership, move || run(config.clone(), hub.clone(), registry.clone()));
}

async fn run(config: Config, hub: Hub, registry: Registry) -> anyhow::Result<Infallible> {
    let labels = format!("{GARDENER_PURPOSE}=token-requestor,{GARDENER_CLASS}={}", config.class);
    let store = |namespace: &String| {
        (
            namespace.clone(),
            Store::new(&hub.client, resource("v1", "Secret"), namespace, watcher::Config::default().labels(&labels)),
        )
    };
    let secrets = config.namespaces.keys().chain([&hub.namespace]).map(store).collect();
    let (requestor, queue) = (Requestor { config, hub, registry, secrets, memory: Mutex::default() }, Queue::default());

    // Until then, a member that is missing may only not have been read yet.
    let mut fleets = requestor.registry.subscribe();
    fleets.wait_for(Option::is_some).await?;
    let retry_when_members_change = async {
        loop {
            fleets.changed().await?;
            requestor
                .memory
                .lock()
                .iter()
                .filter(|(_, memory)| memory.has_failed)
                .for_each(|(key, _)| queue.enqueue(key.clone()));
        }
    };
    let watches = requestor
        .secrets
        .values()
        .map(|store| Box::pin(store.run(|old, new| old.or(new).into_iter().for_each(|it| queue.enqueue(it.key())))));
    tokio::select! {
        (never, ..) = select_all(watches) => Ok(never),
        never = queue.run(CONCURRENCY, |key| requestor.reconcile(key)) => Ok(never),
        failed = retry_when_members_change => failed,
    }
}
