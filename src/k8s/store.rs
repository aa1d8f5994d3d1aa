//! A watched copy of one kind of object. It is the only cache of Kubernetes objects in flagship.
//!
//! The objects are in kube's reflector. A store adds what that lacks: it shows our own writes at once (see [`cache`]),
//! says why it has not synced yet, and reports each object's old state along with the new.

mod cache;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

pub use cache::{Cache, Cached};
use futures::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, Patch, PatchParams},
    core::{ClusterResourceScope, DeserializeGuard},
    runtime::{
        reflector::{self, ObjectRef},
        watcher::{self, Event},
    },
};
use parking_lot::RwLock;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    error::{CallError, call, describe_kube},
    object::{Key, Object},
    object_api::ObjectApi,
};
use crate::{api::GROUP, util::backoff::Backoff};

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// A typed object, or why it does not decode: one bad object must not stop the watch.
pub type Decoded<K> = DeserializeGuard<K>;

/// The objects of one namespace, or cluster-scoped ones, at one moment.
pub type ByName<K> = BTreeMap<String, Arc<Decoded<K>>>;

/// A callback that is shown an object's old and new state.
type Observer<K> = Box<dyn Fn(Option<&K>, Option<&K>) + Send + Sync>;

/// A handle to a cache and to the watch that fills it. It holds nothing until it is [`run`](Self::run), and stays at
/// the last known state while the API server is away.
#[derive(Clone)]
pub struct Store<K: Cached = Object> {
    cache: Arc<Cache<K>>,
    watched: Api<K>,
    filter: watcher::Config,
    /// Drops the parts of an object that nobody reads.
    trim: Arc<dyn Fn(&mut K) + Send + Sync>,
    /// The words that say in messages where the objects come from.
    origin: &'static str,
    is_strict: bool,
    /// Also signals each change of the objects.
    status: watch::Sender<SyncStatus>,
    observers: Arc<RwLock<Vec<Observer<K>>>>,
}

/// How far a store can be believed.
#[derive(Default)]
pub struct SyncStatus {
    /// What the first whole list is waiting for. Until this is `None`, absence proves nothing.
    waiting_for: Option<String>,
    /// Whether the watch of a strict store has failed since its last list.
    is_behind: bool,
    is_forbidden: bool,
}

impl Store<Object> {
    /// A store of dynamic objects in `namespace`, or in all if that is empty.
    pub fn new(client: &Client, resource: ApiResource, namespace: &str, filter: watcher::Config) -> Self {
        let watched = ObjectApi::new(client, resource.clone()).api(namespace);
        Self::with(watched, resource, filter, Arc::new(|_| ()), "")
    }

    /// The API of these objects. What is written through it is decided against this store, and shows in it at once.
    pub fn api(&self) -> ObjectApi {
        ObjectApi {
            client: self.watched.clone().into_client(),
            resource: self.cache.kind.clone(),
            cache: Some(self.cache.clone()),
        }
    }
}

impl<K: Cached + Resource<DynamicType = ()>> Store<Decoded<K>> {
    /// A store of the hub's typed objects, without their annotations and whatever `trim` drops.
    pub fn typed(watched: Api<Decoded<K>>, filter: watcher::Config, trim: fn(&mut K)) -> Self {
        let trim = move |object: &mut Decoded<K>| {
            object.meta_mut().annotations = None;
            match &mut object.0 {
                Ok(decoded) => trim(decoded),
                // The decoder's message quotes values, which in a Secret are credentials.
                Err(bad) => {
                    let name = bad.metadata.name.as_deref();
                    tracing::warn!(kind = %K::kind(&()), name, "an object does not match its schema");
                }
            }
        };
        Self::with(watched, (), filter, Arc::new(trim), " from the hub")
    }

    pub fn by_name(&self) -> ByName<K> {
        self.all().into_iter().map(|object| (object.name_any(), object)).collect()
    }

    /// Shows the result of a write through an [`ObjectApi`] at once. Whole objects are written that way, since a typed
    /// one lacks the fields that this version does not know.
    pub fn remember_write(&self, written: &Object) {
        if let Ok(decoded) = serde_json::to_value(written).and_then(serde_json::from_value) {
            self.remember(decoded);
        }
    }

    fn remember(&self, mut written: Decoded<K>) {
        written.meta_mut().managed_fields = None;
        (self.trim)(&mut written);
        self.cache.remember_write(&Arc::new(written));
    }
}

impl<K: Cached + Resource<DynamicType = (), Scope = ClusterResourceScope>> Store<Decoded<K>> {
    /// Merges `status` into the status subresource, provided that the object is still as it was read. The result shows
    /// in this store at once.
    pub async fn patch_status(&self, object: &K, status: Value) -> Result<(), CallError> {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": object.resource_version()}, "status": status}));
        self.remember(call(self.watched.patch_status(&object.name_any(), &PatchParams::default(), &patch)).await?);
        Ok(())
    }
}

impl<K: Cached> Store<K> {
    fn with(
        watched: Api<K>,
        kind: K::DynamicType,
        filter: watcher::Config,
        trim: Arc<dyn Fn(&mut K) + Send + Sync>,
        origin: &'static str,
    ) -> Self {
        let waiting_for = Some(format!("the first list of {}{origin}", K::plural(&kind)));
        let status = watch::Sender::new(SyncStatus { waiting_for, ..SyncStatus::default() });
        let cache = Arc::new(Cache::new(kind));
        Self { cache, watched, filter, trim, origin, is_strict: false, status, observers: Arc::default() }
    }

    /// Makes the store list anew whenever its watch has failed, since a resumed watch does not say when it has caught
    /// up.
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    pub fn get(&self, key: &Key) -> Option<Arc<K>> {
        self.cache.get(key)
    }

    /// kube's reflector, which lacks our latest writes.
    pub(super) fn reflector(&self) -> reflector::Store<K> {
        self.cache.reader.clone()
    }

    /// How kube-runtime names the object with this key.
    pub(super) fn reference(&self, key: &Key) -> ObjectRef<K> {
        self.cache.reference(key)
    }

    /// Every object, in order of namespace and name.
    pub fn all(&self) -> Vec<Arc<K>> {
        self.matching(|_| true)
    }

    pub fn matching(&self, wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        self.cache.matching(wanted)
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<K>> {
        self.matching(|object| object.meta().namespace.as_deref().unwrap_or_default() == namespace)
    }

    /// What the first whole list is waiting for. Until this is `None`, absence proves nothing.
    pub fn waiting_for(&self) -> Option<String> {
        self.status.borrow().waiting_for.clone()
    }

    /// Whether the watch of a [`strict`](Self::strict) store has failed, and no list has succeeded since.
    pub fn is_behind(&self) -> bool {
        self.status.borrow().is_behind
    }

    /// Whether the API server has refused the first list.
    pub fn is_forbidden(&self) -> bool {
        self.status.borrow().is_forbidden
    }

    /// Signals each change of the objects, or of what the store is waiting for.
    pub fn subscribe(&self) -> watch::Receiver<SyncStatus> {
        self.status.subscribe()
    }

    /// Shows `observer` the old and new state of each object that changes from now on. It is for those who share a
    /// store that another task runs, and is called on that task.
    pub fn observe(&self, observer: impl Fn(Option<&K>, Option<&K>) + Send + Sync + 'static) {
        self.observers.write().push(Box::new(observer));
    }

    /// Waits for the first whole list, telling `report` what is in the way meanwhile.
    pub async fn synced(&self, report: impl Fn(&str)) {
        let is_synced =
            |status: &SyncStatus| status.waiting_for.as_deref().inspect(|problem| report(problem)).is_none();
        drop(self.subscribe().wait_for(is_synced).await);
    }

    /// Waits for the list that follows a failed watch of a [`strict`](Self::strict) store, if one is due.
    pub async fn caught_up(&self) {
        drop(self.subscribe().wait_for(|status| !status.is_behind).await);
    }

    /// Keeps the copy current, and calls `changed` with each object's old and new state.
    pub async fn run(&self, changed: impl Fn(Option<&K>, Option<&K>) + Send) -> Infallible {
        self.run_observing_deletions(changed, |_| ()).await
    }

    /// Like [`run`](Self::run), but calls `touched` with each object's new state, or with its last if it is gone.
    pub async fn run_touched(&self, touched: impl Fn(&K) + Send) -> Infallible {
        let changed = move |old: Option<&K>, new: Option<&K>| {
            if let Some(object) = new.or(old) {
                touched(object);
            }
        };
        self.run(changed).await
    }

    /// Like [`run`](Self::run), but first shows `deleted` the last state of each object whose deletion the watch saw.
    /// An object that is merely missing from a new list is not among them.
    pub async fn run_observing_deletions(
        &self,
        changed: impl Fn(Option<&K>, Option<&K>) + Send,
        deleted: impl Fn(&K) + Send,
    ) -> Infallible {
        let watch = || watcher::watcher(self.watched.clone(), self.filter.clone()).boxed();
        let mut events = watch();
        let mut backoff = RETRY;
        let mut last_problem = None;
        loop {
            let event = match events.next().await {
                // The reflector would panic on an object without a name, which only a faulty server sends.
                Some(Ok(Event::Apply(object) | Event::Delete(object) | Event::InitApply(object)))
                    if object.meta().name.is_none() =>
                {
                    continue;
                }
                Some(Ok(event)) => self.trimmed(event),
                Some(Err(error)) => {
                    self.report(&error, &mut last_problem);
                    if self.is_strict {
                        events = watch();
                    }
                    backoff.sleep().await;
                    continue;
                }
                None => {
                    events = watch();
                    continue;
                }
            };
            // A strict store lists after every failure, so there a list does not show that the trouble is over.
            if matches!(event, Event::Apply(_) | Event::Delete(_))
                || (matches!(event, Event::InitDone) && !self.is_strict)
            {
                backoff.reset();
                last_problem = None;
            }
            if let Event::Delete(object) = &event {
                deleted(object);
            }
            self.apply(&event, &changed);
        }
    }

    fn trimmed(&self, mut event: Event<K>) -> Event<K> {
        if let Event::Apply(object) | Event::Delete(object) | Event::InitApply(object) = &mut event {
            object.meta_mut().managed_fields = None;
            (self.trim)(object);
        }
        event
    }

    fn apply(&self, event: &Event<K>, changed: &impl Fn(Option<&K>, Option<&K>)) {
        let changes = self.cache.apply(event);
        match event {
            Event::Init | Event::InitApply(_) => return,
            Event::InitDone => self.status.send_modify(|status| *status = SyncStatus::default()),
            Event::Apply(_) | Event::Delete(_) => {}
        }
        for change in changes {
            changed(change.old.as_deref(), change.new.as_deref());
            for observer in self.observers.read().iter() {
                observer(change.old.as_deref(), change.new.as_deref());
            }
        }
        self.status.send_modify(|status| status.is_behind = false);
    }

    fn report(&self, error: &watcher::Error, last_problem: &mut Option<String>) {
        let plural = K::plural(&self.cache.kind);
        let group = K::group(&self.cache.kind);
        let list_failed_with = |code: u16| matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == code);
        let problem = if !list_failed_with(404) {
            format!("a list of {plural}{}: {}", self.origin, describe_kube(error))
        } else if group == GROUP {
            format!("the {plural} CRD; install it with `flagship crds | kubectl apply -f -`")
        } else {
            format!("the CRD {plural}.{group} to be installed")
        };
        if last_problem.replace(problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("waiting for {problem}");
        }
        self.status.send_if_modified(|status| {
            let was_behind = std::mem::replace(&mut status.is_behind, self.is_strict);
            status.is_forbidden = status.waiting_for.is_some() && list_failed_with(403);
            status.waiting_for.as_mut().map(|waiting_for| *waiting_for = problem).is_some()
                || was_behind != self.is_strict
        });
    }
}

#[cfg(test)]
impl Store {
    /// A store of Secrets that has synced, with no API server behind it.
    pub(super) fn listed(objects: impl Iterator<Item = Object>) -> Self {
        let server = tower::service_fn(|_| std::future::pending::<Result<http::Response<String>, Infallible>>());
        let secrets = super::object_api::resource("v1", "Secret");
        let store = Self::new(&Client::new(server, "default"), secrets, "", watcher::Config::default());
        for event in [Event::Init].into_iter().chain(objects.map(Event::InitApply)).chain([Event::InitDone]) {
            store.deliver(&event);
        }
        store
    }

    /// Takes in an event as if the watch had delivered it.
    pub(super) fn deliver(&self, event: &Event<Object>) {
        self.apply(event, &|_, _| ());
    }
}
