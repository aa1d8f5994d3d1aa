//! Keeps MemberClusters in step with the clusters that other tools know.
//!
//! A [`Feed`] watches one tool's objects in one namespace. [`sources`] reads a credential from each, [`origin`] says what
//! its member is called and labelled, and [`reconcile`] writes that member and a copy of the credential.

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

const CONCURRENCY: usize = 8;

struct Importers {
    /// `hub.namespace`, which also tells installations apart.
    namespace: String,
    feeds: HashMap<(Tool, String), Feed>,
    /// Only those that an importer made, as with `copies`.
    members: Store,
    copies: Store,
    /// The Secrets that each object was last seen to name, whether or not they exist.
    named_secrets: Mutex<HashMap<Origin, Vec<Key>>>,
    queue: Queue<Origin>,
}

pub fn spawn(config: &Config, hub: &Hub, supervisor: &mut Supervisor, leadership: &Leadership) {
    let (config, hub) = (config.clone(), hub.clone());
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
            feeds: feeds.collect(),
            members: imported(API_VERSION, "MemberCluster", ""),
            copies: imported("v1", "Secret", &hub.namespace),
            named_secrets: Mutex::default(),
            queue: Queue::default(),
        }
    }

    async fn run(self) -> anyhow::Result<Infallible> {
        let changed =
            |old: Option<&Object>, new: Option<&Object>| old.into_iter().chain(new).for_each(|it| self.mark(it));
        let work = async {
            self.members.synced(|_| ()).await;
            self.copies.synced(|_| ()).await;
            self.queue.run(CONCURRENCY, |origin| self.reconcile(origin)).await
        };
        let own = [self.members.run(changed).boxed(), self.copies.run(changed).boxed(), work.boxed()];
        let mut tasks = FuturesUnordered::from_iter(own);
        tasks.extend(self.feeds.values().map(|feed| self.follow(feed).boxed()));
        tasks.next().await.ok_or_else(|| anyhow::anyhow!("there is nothing to watch"))
    }

    /// Marks the object that a member or a copy was made from.
    fn mark(&self, imported: &Object) {
        Origin::of(imported, &self.namespace).into_iter().for_each(|origin| self.queue.enqueue(origin));
    }

    /// Each feed waits by itself, so one that lacks a CRD or a permission holds up no other.
    async fn follow(&self, feed: &Feed) -> Infallible {
        let labels = [("importer", feed.tool.name()), ("namespace", &feed.namespace)];
        let synced = Series::new("flagship_importer_synced", &labels, 0.0);
        let mark = |object: &Object| self.queue.enqueue(Origin { tool: feed.tool, key: object.key() });
        let secret_changed = |secret: &Object| {
            let (key, named) = (secret.key(), self.named_secrets.lock());
            named.iter().filter(|(_, keys)| keys.contains(&key)).for_each(|(it, _)| self.queue.enqueue(it.clone()));
        };
        let sync_changed = |is_synced: bool| {
            synced.set(u8::from(is_synced).into());
            if is_synced {
                feed.objects().all().iter().for_each(|object| mark(object));
                // Their objects may have gone while nobody watched.
                let is_from_here = |it: &Object| origin::is_from(it, feed.tool, &feed.namespace);
                let imported = [&self.members, &self.copies].map(|store| store.matching(is_from_here));
                imported.iter().flatten().for_each(|it| self.mark(it));
            }
        };
        feed.run(mark, secret_changed, sync_changed).await
    }
}
