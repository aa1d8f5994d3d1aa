//! The inventory: which Applications an agent may have a copy of, in a ConfigMap on the hub.
//!
//! An Application is listed before it is sent. One that is listed and no longer exists was therefore deleted, even if no
//! replica saw that. Nothing is put on the Application itself, since ApplicationSets and `argocd app create` own all of
//! its metadata.
//!
//! A backup may restore an inventory before its Applications. So each names the UID of the principal's identity, which
//! no restore of objects keeps, and is void under another. A snapshot of etcd keeps that UID, but is consistent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Routing, preflight::IDENTITY_CONFIG_MAP};
use crate::{
    api::keys::{INVENTORY_HUB_UID, INVENTORY_OF, MANAGED_BY},
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        store::Store,
    },
};

/// The key of the ConfigMap's data, which has one `NAMESPACE/NAME` on each line.
const APPLICATIONS: &str = "applications";

/// How many inventories a replica writes at once. A whole fleet that connects for the first time would otherwise have the
/// hub's API server refuse the daemon's other requests.
static WRITES: Semaphore = Semaphore::const_new(16);

/// How many Applications a write lists before their turn. More could take a nearly full inventory past its size at once.
const MAX_LISTED_AHEAD: usize = 1000;

/// Whether each of some Applications is to be listed.
type Changes = BTreeMap<Key, bool>;

/// One agent's inventory.
pub struct Inventory<'a> {
    config_maps: &'a Store,
    agent: &'a str,
    key: Key,
    hub_uid: String,
    listed: Mutex<BTreeSet<Key>>,
    unwritten: Mutex<Changes>,
    /// Whether the hub has refused to store it, which leaves this session's memory as the only record.
    is_unstored: AtomicBool,
    /// Held during a write. What changes meanwhile goes into the next one together.
    writing: tokio::sync::Mutex<()>,
}

impl<'a> Inventory<'a> {
    /// Reads the inventory from `config_maps`, which must have synced.
    pub fn open(config_maps: &'a Store, routing: &Routing, agent: &'a str) -> Self {
        let key = routing.in_argocd_namespace(&format!("flagship-inventory-{agent}"));
        let identity = config_maps.get(&routing.in_argocd_namespace(IDENTITY_CONFIG_MAP));
        let hub_uid = identity.and_then(|identity| identity.uid()).unwrap_or_default();
        let listed = config_maps.get(&key).map(|stored| entries(&stored, &hub_uid)).unwrap_or_default();
        let (listed, unwritten, writing) = (Mutex::new(listed), Mutex::default(), tokio::sync::Mutex::default());
        Self { config_maps, agent, key, hub_uid, listed, unwritten, is_unstored: AtomicBool::new(false), writing }
    }

    /// The agents that have an inventory.
    pub fn agents(config_maps: &Store) -> Vec<String> {
        config_maps.all().iter().filter_map(|stored| stored.label(INVENTORY_OF)).map(str::to_owned).collect()
    }

    pub fn applications(&self) -> Vec<Key> {
        self.listed.lock().iter().cloned().collect()
    }

    pub fn lists(&self, key: &Key) -> bool {
        self.listed.lock().contains(key)
    }

    /// Checks with the API server that an Application is still listed, and else forgets it. A session can outlast the
    /// restore of a snapshot, which takes newer Applications away along with their entries.
    pub async fn confirm(&self, key: &Key) -> Result<bool, CallError> {
        let stored = self.config_maps.api().fetch(&self.key).await?;
        let is_listed = self.is_unstored.load(Relaxed)
            || stored.is_some_and(|stored| entries(&stored, &self.hub_uid).contains(key));
        if !is_listed {
            self.listed.lock().remove(key);
        }
        Ok(is_listed)
    }

    /// Adds an Application, and returns once that is stored. Each write holds the whole inventory, so it also takes in
    /// others that are `upcoming`. Returns those.
    pub async fn add(&self, key: &Key, upcoming: impl Iterator<Item = Key>) -> Result<Vec<Key>, CallError> {
        self.set(key, true, upcoming).await
    }

    /// Removes an Application, and returns once that is stored.
    pub async fn remove(&self, key: &Key) -> Result<(), CallError> {
        self.set(key, false, std::iter::empty()).await.map(drop)
    }

    async fn set(
        &self,
        key: &Key,
        is_listed: bool,
        upcoming: impl Iterator<Item = Key>,
    ) -> Result<Vec<Key>, CallError> {
        if self.lists(key) == is_listed {
            return Ok(Vec::new());
        }
        self.unwritten.lock().insert(key.clone(), is_listed);
        let _turn = self.writing.lock().await;
        if self.lists(key) == is_listed {
            // A write that listed it ahead has left this behind, and no later one may repeat it.
            self.unwritten.lock().remove(key);
            return Ok(Vec::new());
        }
        let _permit = WRITES.acquire().await;
        let ahead: Vec<Key> = upcoming.take(MAX_LISTED_AHEAD).collect();
        let mut requested = std::mem::take(&mut *self.unwritten.lock());
        requested.insert(key.clone(), is_listed);
        let changes: Changes = ahead.iter().map(|key| (key.clone(), true)).chain(requested.clone()).collect();
        match self.write(&changes).await {
            Ok(()) => {
                apply(&changes, &mut self.listed.lock());
                Ok(ahead)
            }
            Err(error) if error.is_transient() && !error.is_forbidden() => Err(error),
            // Syncing goes on, since the worst that follows is an orphan. The upcoming ones get a write of their own.
            Err(error) => {
                self.is_unstored.store(true, Relaxed);
                tracing::warn!(
                    inventory = %self.key, %error,
                    "cannot store it, so a deletion while the agent is away may leave an orphan; see `flagship doctor`"
                );
                apply(&requested, &mut self.listed.lock());
                Ok(Vec::new())
            }
        }
    }

    pub async fn delete(self) -> Result<(), CallError> {
        match self.config_maps.get(&self.key).filter(|stored| stored.label(INVENTORY_OF).is_some()) {
            Some(stored) => self.config_maps.api().delete(&stored).await,
            None => Ok(()),
        }
    }

    async fn write(&self, changes: &Changes) -> Result<(), CallError> {
        let edit = |stored: &mut Object| {
            let mut listed = entries(stored, &self.hub_uid);
            apply(changes, &mut listed);
            let lines: Vec<String> = listed.iter().map(Key::to_string).collect();
            set(&mut stored.data, &["data", APPLICATIONS], lines.join("\n"));
            stored.set_annotation(INVENTORY_HUB_UID, Some(&self.hub_uid));
            let labels = [(INVENTORY_OF, self.agent), (MANAGED_BY, "flagship")];
            stored.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        };
        self.config_maps.api().ensure(&self.key, edit).await.map(drop)
    }
}

/// The Applications that a stored inventory lists, which are none if it comes from a backup.
fn entries(stored: &Object, hub_uid: &str) -> BTreeSet<Key> {
    if hub_uid.is_empty() || stored.annotation(INVENTORY_HUB_UID) != Some(hub_uid) {
        return BTreeSet::new();
    }
    let lines = stored.data["data"][APPLICATIONS].as_str().unwrap_or_default().lines();
    lines.filter_map(|line| line.split_once('/')).map(|(namespace, name)| Key::new(namespace, name)).collect()
}

fn apply(changes: &Changes, listed: &mut BTreeSet<Key>) {
    for (key, &is_listed) in changes {
        if is_listed {
            listed.insert(key.clone());
        } else {
            listed.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc};

    use http::{Method, Request, Response};
    use kube::{Client, client::Body, runtime::watcher};
    use serde_json::{Value, json};

    use super::*;
    use crate::{k8s::object_api::resource, modules::principal::Config};

    /// An API server with one ConfigMap.
    #[derive(Default)]
    struct Hub {
        stored: Mutex<Option<Value>>,
        refuses_writes: AtomicBool,
    }

    impl Hub {
        fn store(self: &Arc<Self>) -> Store {
            let hub = self.clone();
            let server = tower::service_fn(move |request| hub.clone().answer(request));
            Store::new(&Client::new(server, "default"), resource("v1", "ConfigMap"), "", watcher::Config::default())
        }

        async fn answer(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Infallible> {
            let failure = |code: u16| (code, json!({"kind": "Status", "status": "Failure", "code": code}));
            tokio::task::yield_now().await;
            let (code, body) = if request.method() == Method::GET {
                self.stored.lock().clone().map_or(failure(404), |stored| (200, stored))
            } else if self.refuses_writes.load(Relaxed) {
                failure(403)
            } else {
                let written = serde_json::from_slice(&request.into_body().collect_bytes().await.unwrap()).unwrap();
                (200, self.stored.lock().insert(written).clone())
            };
            Ok(Response::builder().status(code).body(body.to_string().into_bytes().into()).unwrap())
        }

        fn listed(&self) -> Value {
            self.stored.lock().as_ref().unwrap()["data"][APPLICATIONS].clone()
        }
    }

    fn open(store: &Store) -> Inventory<'_> {
        Inventory { hub_uid: "hub".to_owned(), ..Inventory::open(store, &Routing::new(&Config::default()), "east") }
    }

    #[tokio::test]
    async fn what_a_restore_has_taken_away_is_not_listed_again() {
        let hub = Arc::new(Hub::default());
        let store = hub.store();
        let inventory = open(&store);
        let [first, ahead, later] = ["first", "ahead", "later"].map(|name| Key::new("apps", name));
        let both = (inventory.add(&first, [ahead.clone()].into_iter()), inventory.add(&ahead, [].into_iter()));
        futures::future::try_join(both.0, both.1).await.unwrap();
        assert_eq!(hub.listed(), "apps/ahead\napps/first");

        *hub.stored.lock() = None;
        assert!(!inventory.confirm(&ahead).await.unwrap());
        inventory.add(&later, [].into_iter()).await.unwrap();
        assert_eq!(hub.listed(), "apps/later");
    }

    #[tokio::test]
    async fn an_upcoming_application_is_stored_after_a_refused_write() {
        let hub = Arc::new(Hub { refuses_writes: true.into(), ..Hub::default() });
        let store = hub.store();
        let inventory = open(&store);
        let [first, ahead] = ["first", "ahead"].map(|name| Key::new("apps", name));
        inventory.add(&first, [ahead.clone()].into_iter()).await.unwrap();
        assert!(inventory.lists(&first));

        hub.refuses_writes.store(false, Relaxed);
        inventory.add(&ahead, [].into_iter()).await.unwrap();
        assert_eq!(hub.listed(), "apps/ahead");
    }
}
