//! Keeps ServiceAccount tokens in Secrets current, by Gardener's contract for such Secrets.
//!
//! [`request`] reads what a Secret asks for, [`config`] says whether it may, and [`reconcile`] mints when that is due.
//! Each namespace has a [`Controller`] of its own, so that a RoleBinding there is all the access that it needs. A
//! deleted Secret leaves nothing to clean up, so there is no finalizer.

mod config;
mod contents;
mod issuer;
mod reconcile;
mod request;
mod schedule;

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
};

pub use config::Config;
use futures::{FutureExt, future::select_all};
use kube::runtime::watcher;
use parking_lot::Mutex;

use self::reconcile::TokenState;
use crate::{
    api::keys::{GARDENER_CLASS, GARDENER_PURPOSE},
    k8s::{
        controller::{ConcurrencyLimit, Controller},
        hub::Hub,
        object::Key,
        object_api::resource,
        store::Store,
    },
    members::Registry,
    runtime::{leadership::Leadership, supervisor::Supervisor},
};

const MAX_CONCURRENT_RECONCILES: u16 = 16;

/// The module's state during one term as leader.
struct Requestor {
    config: Config,
    hub: Hub,
    registry: Registry,
    /// The requesting Secrets, by namespace.
    controllers: BTreeMap<String, Controller>,
    limit: ConcurrencyLimit,
    /// What is known about each Secret's token.
    tokens: Mutex<HashMap<Key, TokenState>>,
}

pub fn spawn(config: &Config, hub: &Hub, registry: &Registry, supervisor: &mut Supervisor, leadership: &Leadership) {
    let config = config.clone();
    let hub = hub.clone();
    let registry = registry.clone();
    supervisor.spawn_on_leader("token_requestor", leadership, move || Requestor::new(&config, &hub, &registry).run());
}

impl Requestor {
    fn new(config: &Config, hub: &Hub, registry: &Registry) -> Self {
        let controllers = config.namespaces.keys().chain([&hub.namespace]).map(|namespace| {
            let labels = format!("{GARDENER_PURPOSE}=token-requestor,{GARDENER_CLASS}={}", config.class_in(namespace));
            let filter = watcher::Config::default().labels(&labels);
            let secrets = Store::new(&hub.client, resource("v1", "Secret"), namespace, filter);
            (namespace.clone(), Controller::new(secrets))
        });
        Self {
            config: config.clone(),
            hub: hub.clone(),
            registry: registry.clone(),
            controllers: controllers.collect(),
            limit: ConcurrencyLimit::new(MAX_CONCURRENT_RECONCILES),
            tokens: Mutex::default(),
        }
    }

    async fn run(self) -> anyhow::Result<Infallible> {
        // Until then, a member that is missing may only not have been read yet.
        let mut fleets = self.registry.subscribe();
        fleets.wait_for(Option::is_some).await?;
        let retry_when_members_change = async {
            loop {
                fleets.changed().await?;
                self.enqueue_failed();
            }
        };
        let controllers = self.controllers.values().map(|controller| self.run_controller(controller).boxed());
        tokio::select! {
            (never, ..) = select_all(controllers) => Ok(never),
            failed = retry_when_members_change => failed,
        }
    }

    async fn run_controller(&self, controller: &Controller) -> Infallible {
        let forget = |key: &Key| drop(self.tokens.lock().remove(key));
        tokio::select! {
            never = controller.watch() => never,
            never = controller.run(&self.limit, |secret| self.reconcile(controller, secret), forget) => never,
        }
    }

    /// Enqueues the Secrets that are waiting to be retried.
    fn enqueue_failed(&self) {
        for (key, token) in self.tokens.lock().iter() {
            if token.has_failed
                && let Some(controller) = self.controllers.get(&key.namespace)
            {
                controller.enqueue(key.clone());
            }
        }
    }
}
