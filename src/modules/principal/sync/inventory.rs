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
            return Ok(Vec::new());
        }
        let _permit = WRITES.acquire().await;
        let ahead: Vec<Key> = upcoming.take(MAX_LISTED_AHEAD).collect();
        let mut changes = std::mem::take(&mut *self.unwritten.lock());
        changes.extend(ahead.iter().map(|key| (key.clone(), true)));
        changes.insert(key.clone(), is_listed);
        match self.write(&changes).await {
            Err(error) if error.is_transient() && !error.is_forbidden() => return Err(error),
            // Syncing goes on, since the worst that follows is an orphan.
            Err(error) => {
                self.is_unstored.store(true, Relaxed);
                tracing::warn!(
                    inventory = %self.key, %error,
                    "cannot store it, so a deletion while the agent is away may leave an orphan; see `flagship doctor`"
                );
            }
            Ok(()) => {}
        }
        apply(&changes, &mut self.listed.lock());
        Ok(ahead)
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
