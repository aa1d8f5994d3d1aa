//! Keeps MemberClusters in step with the clusters that other tools know.
//!
//! A [`Feed`] watches one tool's objects in one namespace. [`sources`] reads a credential from each, [`origin`] says
//! what its member is called and labelled, and [`reconcile`] writes that member and a copy of the credential.
//!
//! The watches are kube's reflectors, but the work is in a [`Queue`] and not in kube's `Controller`, which never
//! reconciles an object that is gone. That is when a member must be removed, and flagship puts no finalizer on other
//! tools' objects. A feed also changes its kind's version while it runs.

mod config;
mod credential;
mod feed;
mod origin;
mod reconcile;
mod sources;

use std::{collections::HashMap, convert::Infallible};

pub use config::Config;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use kube::runtime::watcher;
use parking_lot::Mutex;

use self::{feed::Feed, origin::Origin, sources::Tool};
use crate::{
    api::{API_VERSION, keys::IMPORTER},
    k8s::{
        hub::Hub,
        object::{Key, Object, ObjectExt},
        object_api::resource,
        store::Store,
        work_queue::Queue,
    },
    runtime::{leadership::Leadership, metrics::Series, supervisor::Supervisor},
};

const MAX_CONCURRENT_RECONCILES: usize = 8;

/// The module's state during one term as leader.
struct Importers {
    /// `hub.namespace`, which also tells installations apart.
    namespace: String,
    hub_ca: String,
    feeds: HashMap<(Tool, String), Feed>,
    /// The MemberClusters that an importer made.
    members: Store,
    /// The copies of their credentials.
    copies: Store,
    /// The Secrets that each object was last seen to name, whether or not they exist.
    named_secrets: Mutex<HashMap<Origin, Vec<Key>>>,
    queue: Queue<Origin>,
}

pub fn spawn(config: &Config, hub: &Hub, supervisor: &mut Supervisor, leadership: &Leadership) {
    let config = config.clone();
    let hub = hub.clone();
    supervisor.spawn_on_leader("importers", leadership, move || Importers::new(&config, &hub).run());
}

impl Importers {
    fn new(config: &Config, hub: &Hub) -> Self {
        let imported = |api_version, kind, namespace| {
            Store::new(&hub.client, resource(api_version, kind), namespace, watcher::Config::default().labels(IMPORTER))
        };
        let feeds = config
            .scopes()
            .map(|(tool, namespace, rule)| ((tool, namespace.clone()), Feed::new(&hub.client, tool, namespace, rule)));
        Self {
            namespace: hub.namespace.clone(),
            hub_ca: hub.ca.clone(),
            feeds: feeds.collect(),
            members: imported(API_VERSION, "MemberCluster", ""),
            copies: imported("v1", "Secret", &hub.namespace),
            named_secrets: Mutex::default(),
            queue: Queue::default(),
        }
    }

    async fn run(self) -> anyhow::Result<Infallible> {
        let changed = |old: Option<&Object>, new: Option<&Object>| {
            for imported in [old, new].into_iter().flatten() {
                self.enqueue_origin_of(imported);
            }
        };
        let work = async {
            self.members.synced(|_| ()).await;
            self.copies.synced(|_| ()).await;
            self.queue.run(MAX_CONCURRENT_RECONCILES, |origin| self.reconcile(origin)).await
        };
        let own = [self.members.run(changed).boxed(), self.copies.run(changed).boxed(), work.boxed()];
        let mut tasks = FuturesUnordered::from_iter(own);
        tasks.extend(self.feeds.values().map(|feed| self.follow(feed).boxed()));
        tasks.next().await.ok_or_else(|| anyhow::anyhow!("there is nothing to watch"))
    }

    /// Enqueues the object that a member or a copy was made from.
    fn enqueue_origin_of(&self, imported: &Object) {
        if let Some(origin) = Origin::of(imported, &self.namespace) {
            self.queue.enqueue(origin);
        }
    }

    /// Runs one feed. Each waits by itself, so one that lacks a CRD or a permission holds up no other.
    async fn follow(&self, feed: &Feed) -> Infallible {
        let labels = [("importer", feed.tool.name()), ("namespace", &feed.namespace)];
        let synced = Series::new("flagship_importer_synced", &labels, 0.0);
        let enqueue = |object: &Object| self.queue.enqueue(Origin { tool: feed.tool, key: object.key() });
        let secret_changed = |secret: &Object| {
            let key = secret.key();
            for (origin, named) in self.named_secrets.lock().iter() {
                if named.contains(&key) {
                    self.queue.enqueue(origin.clone());
                }
            }
        };
        let sync_changed = |is_synced: bool| {
            synced.set(u8::from(is_synced).into());
            if !is_synced {
                return;
            }
            for object in feed.objects().all() {
                enqueue(&object);
            }
            // Their objects may have gone while nobody watched.
            for store in [&self.members, &self.copies] {
                for imported in store.matching(|imported| origin::is_from(imported, feed.tool, &feed.namespace)) {
                    self.enqueue_origin_of(&imported);
                }
            }
        };
        feed.run(enqueue, secret_changed, sync_changed).await
    }
}
