//! The objects of a store: kube's reflector, with our own writes laid over it.
//!
//! A reflector shows a write only once the watch has delivered it. Work that ran again in between would decide on what
//! it has just changed, and for example mint a second token. So each write is kept here until the watch has passed it.

use std::{collections::BTreeMap, fmt::Debug, hash::Hash, sync::Arc};

use kube::{
    Resource,
    runtime::{
        reflector::{self, ObjectRef, store::Writer},
        watcher::Event,
    },
};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;

use crate::k8s::object::Key;

/// A kind of object that can be watched and cached.
pub trait Cached:
    Resource<DynamicType: Clone + Eq + Hash + Send + Sync> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Cached for K where
    K: Resource<DynamicType: Clone + Eq + Hash + Send + Sync>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

pub struct Cache<K: Cached> {
    pub(super) kind: K::DynamicType,
    pub(super) reader: reflector::Store<K>,
    /// Also held while `reader` is read, so that the reflector and `written` change together.
    state: RwLock<State<K>>,
}

struct State<K: Cached> {
    writer: Writer<K>,
    /// The revision that the watch has reached. `None` until the first list.
    position: Option<u64>,
    /// Our own writes that the watch has not reached yet.
    written: BTreeMap<Key, Arc<K>>,
}

/// One object before and after an event. `None` means that it did not, or does not, exist.
pub(super) struct Change<K> {
    pub old: Option<Arc<K>>,
    pub new: Option<Arc<K>>,
}

impl<K: Cached> Cache<K> {
    pub(super) fn new(kind: K::DynamicType) -> Self {
        let writer = Writer::new(kind.clone());
        let reader = writer.as_reader();
        Self { kind, reader, state: RwLock::new(State { writer, position: None, written: BTreeMap::new() }) }
    }

    /// Whether a whole list has arrived. Until then, absence proves nothing.
    pub fn is_filled(&self) -> bool {
        self.state.read().position.is_some()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<K>> {
        let state = self.state.read();
        state.written.get(key).cloned().or_else(|| self.watched(key))
    }

    /// The objects that are `wanted`, in order of namespace and name.
    pub(super) fn matching(&self, wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        let mut objects = self.with_writes(&self.state.read().written);
        objects.retain(|object| wanted(object));
        objects
            .sort_unstable_by(|a, b| (&a.meta().namespace, &a.meta().name).cmp(&(&b.meta().namespace, &b.meta().name)));
        objects
    }

    /// Shows the result of our own write until the watch has passed it.
    pub fn remember_write(&self, object: &Arc<K>) {
        let mut state = self.state.write();
        if state.position.is_some_and(|position| revision(&**object) > position) {
            state.written.insert(Key::of(&**object), object.clone());
        }
    }

    /// Takes in one event of the watch, and returns what it changed. The end of a list counts as a change of every
    /// object.
    pub(super) fn apply(&self, event: &Event<K>) -> Vec<Change<K>> {
        let state = &mut *self.state.write();
        match event {
            Event::Init | Event::InitApply(_) => {
                state.writer.apply_watcher_event(event);
                Vec::new()
            }
            Event::InitDone => {
                let mut before = by_key(self.with_writes(&std::mem::take(&mut state.written)));
                state.writer.apply_watcher_event(event);
                let listed = by_key(self.reader.state());
                state.position = Some(listed.values().map(|object| revision(&**object)).max().unwrap_or_default());
                let mut changes: Vec<_> =
                    listed.into_iter().map(|(key, new)| Change { old: before.remove(&key), new: Some(new) }).collect();
                changes.extend(before.into_values().map(|old| Change { old: Some(old), new: None }));
                changes
            }
            Event::Apply(object) | Event::Delete(object) => {
                let key = Key::of(object);
                let old = self.watched(&key);
                state.writer.apply_watcher_event(event);
                let position = revision(object);
                state.position = Some(position);
                state.written.retain(|_, written| revision(&**written) > position);
                vec![Change { old, new: self.watched(&key) }]
            }
        }
    }

    /// How kube-runtime names the object with this key.
    pub(super) fn reference(&self, key: &Key) -> ObjectRef<K> {
        let reference = ObjectRef::new_with(&key.name, self.kind.clone());
        if key.namespace.is_empty() { reference } else { reference.within(&key.namespace) }
    }

    fn watched(&self, key: &Key) -> Option<Arc<K>> {
        self.reader.get(&self.reference(key))
    }

    fn with_writes(&self, written: &BTreeMap<Key, Arc<K>>) -> Vec<Arc<K>> {
        let mut objects = self.reader.state();
        if !written.is_empty() {
            objects.retain(|object| !written.contains_key(&Key::of(&**object)));
            objects.extend(written.values().cloned());
        }
        objects
    }
}

fn by_key<K: Resource>(objects: Vec<Arc<K>>) -> BTreeMap<Key, Arc<K>> {
    objects.into_iter().map(|object| (Key::of(&*object), object)).collect()
}

/// Versions of one resource are ordered numbers. Anything else counts as oldest, which only turns `written` off.
fn revision(object: &impl Resource) -> u64 {
    object.meta().resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::{object::Object, object_api::resource};

    fn secret(name: &str, revision: u64) -> Object {
        let mut object = Key::new("shop", name).blank();
        object.metadata.resource_version = Some(revision.to_string());
        object
    }

    fn listed(objects: &[Object]) -> Cache<Object> {
        let cache = Cache::new(resource("v1", "Secret"));
        relist(&cache, objects);
        cache
    }

    fn relist(cache: &Cache<Object>, objects: &[Object]) -> Vec<Change<Object>> {
        cache.apply(&Event::Init);
        for object in objects {
            cache.apply(&Event::InitApply(object.clone()));
        }
        cache.apply(&Event::InitDone)
    }

    fn revisions(cache: &Cache<Object>) -> Vec<u64> {
        cache.matching(|_| true).iter().map(|object| revision(&**object)).collect()
    }

    #[test]
    fn a_write_shows_at_once_and_until_the_watch_has_passed_it() {
        let cache = listed(&[secret("b", 1), secret("a", 2)]);
        cache.remember_write(&Arc::new(secret("a", 5)));
        assert_eq!(revisions(&cache), [5, 1]);
        cache.apply(&Event::Apply(secret("a", 3)));
        assert_eq!(revision(&*cache.get(&Key::new("shop", "a")).unwrap()), 5);
        cache.apply(&Event::Delete(secret("a", 6)));
        assert_eq!(revisions(&cache), [1]);
        cache.remember_write(&Arc::new(secret("a", 5)));
        assert_eq!(revisions(&cache), [1]);
    }

    #[test]
    fn a_new_list_reports_what_vanished_meanwhile() {
        let cache = listed(&[secret("a", 1), secret("b", 2)]);
        cache.remember_write(&Arc::new(secret("c", 3)));
        let changes = relist(&cache, &[secret("b", 4)]);
        let revision_of = |object: &Option<Arc<Object>>| object.as_deref().map(revision);
        let changes: Vec<_> =
            changes.iter().map(|change| (revision_of(&change.old), revision_of(&change.new))).collect();
        assert_eq!(changes, [(Some(2), Some(4)), (Some(1), None), (Some(3), None)]);
    }
}
