//! A watched copy of one kind of object, and writes that are decided against it.
//!
//! Objects are dynamic: fields that flagship does not know survive a write, and no object can fail to decode.

mod events;
mod object;

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api, Client, ResourceExt,
    api::{
        ApiResource, DeleteParams, GroupVersionKind, ListParams, Patch, PatchParams, PostParams, Preconditions,
        TypeMeta,
    },
    runtime::watcher::{self, Event},
};
pub use object::{Key, Object, ObjectExt, set};
use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::watch;

use crate::{
    backoff::Backoff,
    errors::describe,
    hub::{CallError, call},
};

const MOST_CONFLICTS: usize = 5;
const MOST_OVERTAKEN: usize = 256;

/// `api_version` is such as `v1` or `argoproj.io/v1alpha1`. The plural is the usual one.
pub fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// Until it [`run`](Self::run)s, it holds nothing and serves only to read and write single objects.
pub struct Store {
    client: Client,
    resource: ApiResource,
    /// Empty for all.
    namespace: String,
    filter: watcher::Config,
    state: RwLock<State>,
    /// Newest first.
    overtaken: RwLock<VecDeque<Arc<Object>>>,
    /// Until this is `None`, absence proves nothing.
    waiting_for: watch::Sender<Option<String>>,
    /// Only for a store that is [`strict`](Self::strict).
    is_behind: Option<watch::Sender<bool>>,
}

#[derive(Default)]
struct State {
    watched: BTreeMap<Key, Arc<Object>>,
    /// How far the watch has come. `None` while there is none.
    position: Option<u64>,
    /// Our own writes, until the watch has passed them, so that work never acts on what it has just changed.
    written: BTreeMap<Key, Arc<Object>>,
}

impl Store {
    pub fn new(client: &Client, resource: ApiResource, namespace: &str, filter: watcher::Config) -> Self {
        let waiting_for = watch::Sender::new(Some(format!("the first list of {}", resource.plural)));
        Self {
            client: client.clone(),
            resource,
            namespace: namespace.to_owned(),
            filter,
            state: RwLock::default(),
            overtaken: RwLock::default(),
            waiting_for,
            is_behind: None,
        }
    }

    /// Lists anew whenever its watch has failed, since a resumed watch does not say when it has caught up.
    pub fn strict(self) -> Self {
        Self { is_behind: Some(watch::Sender::new(false)), ..self }
    }

    /// Waits for the list that follows a failed watch, if one is due.
    pub async fn caught_up(&self) {
        if let Some(is_behind) = &self.is_behind {
            drop(is_behind.subscribe().wait_for(|is_behind| !is_behind).await);
        }
    }

    pub fn unwatched(client: &Client, resource: ApiResource) -> Self {
        Self::new(client, resource, "", watcher::Config::default())
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        let state = self.state.read();
        state.written.get(key).or(state.watched.get(key)).cloned()
    }

    /// An object that was lately seen to be deleted in spite of its finalizers. The API server does that when the first
    /// one is added while a deletion is under way.
    pub fn overtaken(&self, key: &Key) -> Option<Arc<Object>> {
        self.overtaken.read().iter().find(|object| object.key() == *key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Object>> {
        self.matching(|_| true)
    }

    pub fn matching(&self, wanted: impl Fn(&Object) -> bool) -> Vec<Arc<Object>> {
        let state = self.state.read();
        let watched =
            state.watched.iter().filter(|(key, _)| state.written.is_empty() || !state.written.contains_key(key));
        watched.chain(&state.written).map(|(_, object)| object).filter(|object| wanted(object)).cloned().collect()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<Object>> {
        let (state, start) = (self.state.read(), Key::new(namespace, ""));
        let within = |objects| {
            BTreeMap::<Key, Arc<Object>>::range(objects, &start..).take_while(|(key, _)| key.namespace == namespace)
        };
        let watched = within(&state.watched).filter(|(key, _)| !state.written.contains_key(key));
        watched.chain(within(&state.written)).map(|(_, object)| object.clone()).collect()
    }

    pub fn waiting_for(&self) -> Option<String> {
        self.waiting_for.borrow().clone()
    }

    /// Waits for the first whole list, telling `report` what is in the way meanwhile.
    pub async fn synced(&self, report: impl Fn(&str)) {
        let mut waiting_for = self.waiting_for.subscribe();
        drop(waiting_for.wait_for(|problem| problem.as_deref().inspect(|problem| report(problem)).is_none()).await);
    }

    /// Keeps the copy current, and calls `changed` with each object's old and new state.
    pub async fn run(&self, changed: impl Fn(Option<&Object>, Option<&Object>) + Send) -> Infallible {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        let watch = || watcher::watcher(self.api(&self.namespace), self.filter.clone()).boxed();
        let (mut events, mut relisted, mut last_problem) = (watch(), BTreeMap::new(), String::new());
        loop {
            let (object, is_deleted) = match events.next().await {
                Some(Ok(Event::Apply(object))) => (trimmed(object), false),
                Some(Ok(Event::Delete(object))) => (trimmed(object), true),
                other => {
                    match other {
                        Some(Ok(Event::InitApply(object))) => drop(relisted.insert(object.key(), trimmed(object))),
                        Some(Ok(Event::InitDone)) => self.replace_all(std::mem::take(&mut relisted), &changed),
                        Some(Ok(_)) => relisted.clear(),
                        Some(Err(error)) => {
                            self.report(&error, &mut last_problem);
                            if let Some(is_behind) = &self.is_behind {
                                is_behind.send_replace(true);
                                events = watch();
                            }
                            backoff.pause().await;
                        }
                        None => events = watch(),
                    }
                    continue;
                }
            };
            backoff.reset();
            last_problem.clear();
            if is_deleted && !object.is_terminating() && !object.finalizers().is_empty() {
                let mut overtaken = self.overtaken.write();
                overtaken.truncate(MOST_OVERTAKEN - 1);
                overtaken.push_front(object.clone());
            }
            let old = self.state.write().apply(&object, is_deleted);
            changed(old.as_deref(), (!is_deleted).then_some(&object));
        }
    }

    fn replace_all(&self, listed: BTreeMap<Key, Arc<Object>>, changed: &impl Fn(Option<&Object>, Option<&Object>)) {
        let position = Some(listed.values().map(|object| revision(object)).max().unwrap_or_default());
        let fresh = State { watched: listed.clone(), position, written: BTreeMap::new() };
        let State { watched: mut before, written, .. } = std::mem::replace(&mut *self.state.write(), fresh);
        before.extend(written);
        self.waiting_for.send_replace(None);
        for (key, new) in listed {
            changed(before.remove(&key).as_deref(), Some(&new));
        }
        before.values().for_each(|old| changed(Some(old), None));
        self.is_behind.iter().for_each(|is_behind| _ = is_behind.send_replace(false));
    }

    fn report(&self, error: &watcher::Error, last_problem: &mut String) {
        let ApiResource { plural, group, .. } = &self.resource;
        let problem = match error {
            watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
                format!("the CRD {plural}.{group} to be installed")
            }
            _ => format!("a list of {plural}: {}", describe(error)),
        };
        if std::mem::replace(last_problem, problem.clone()) != problem {
            tracing::warn!("waiting for {problem}");
        }
        self.waiting_for.send_if_modified(|waiting_for| waiting_for.as_mut().map(|it| *it = problem).is_some());
    }

    fn api(&self, namespace: &str) -> Api<Object> {
        match namespace {
            "" => Api::all_with(self.client.clone(), &self.resource),
            namespace => Api::namespaced_with(self.client.clone(), namespace, &self.resource),
        }
    }

    /// Keys often come from annotations or agents, and go into a URL.
    fn api_for(&self, key: &Key) -> Result<Api<Object>, CallError> {
        let is_safe = |text: &str| {
            text != "." && text != ".." && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._:@".contains(&it))
        };
        match !key.name.is_empty() && is_safe(&key.name) && is_safe(&key.namespace) {
            true => Ok(self.api(&key.namespace)),
            false => {
                Err(CallError::refused(format!("{:?} is not the name of a {}", key.to_string(), self.resource.kind)))
            }
        }
    }

    /// Reads from the API server, not from the copy.
    pub async fn fetch(&self, key: &Key) -> Result<Option<Arc<Object>>, CallError> {
        match call(self.api_for(key)?.get(&key.name)).await {
            Err(error) if error.code == Some(404) => Ok(None),
            fetched => fetched.map(|object| Some(trimmed(object))),
        }
    }

    /// Lists from the API server, not from the copy.
    pub async fn search(&self, namespace: &str, labels: &str) -> Result<Vec<Object>, CallError> {
        Ok(call(self.api_for(&Key::new(namespace, "any"))?.list(&ListParams::default().labels(labels))).await?.items)
    }

    pub async fn replace_subresource(&self, subresource: &str, object: Object) -> Result<Arc<Object>, CallError> {
        let key = object.key();
        let (api, object) = (self.api_for(&key)?, self.addressed(object, &key));
        Ok(self.remember(call(api.replace_subresource(subresource, &key.name, &PostParams::default(), &object)).await?))
    }

    /// Writes what `decide` makes of the object, unless that is `None` or no change. If the object turns out to be
    /// other than it was shown, `decide` is asked again. Returns the object as it now is.
    pub async fn write(
        &self,
        key: &Key,
        mut decide: impl FnMut(Option<&Object>) -> Result<Option<Object>, CallError> + Send,
    ) -> Result<Option<Arc<Object>>, CallError> {
        let is_watched = self.state.read().position.is_some();
        let (api, mut conflicts) = (self.api_for(key)?, 0);
        let mut current = if is_watched { self.get(key) } else { self.fetch(key).await? };
        loop {
            let Some(wanted) = decide(current.as_deref())?.map(|wanted| self.addressed(wanted, key)) else {
                return Ok(current);
            };
            let written = match &current {
                Some(old) if (&old.metadata, &old.data) == (&wanted.metadata, &wanted.data) => return Ok(current),
                Some(_) => call(api.replace(&key.name, &PostParams::default(), &wanted)).await,
                None => call(api.create(&PostParams::default(), &wanted)).await,
            };
            let is_stale =
                |error: &CallError| error.code == Some(409) || (error.code == Some(404) && current.is_some());
            match written {
                Err(error) if is_stale(&error) && conflicts < MOST_CONFLICTS => conflicts += 1,
                written => return written.map(|object| Some(self.remember(object))),
            }
            current = self.fetch(key).await?;
        }
    }

    /// Like [`write`](Self::write), for an object that is left alone if it does not exist.
    pub async fn edit(
        &self,
        key: &Key,
        mut edit: impl FnMut(&mut Object) + Send,
    ) -> Result<Option<Arc<Object>>, CallError> {
        let decide = |current: Option<&Object>| {
            let mut wanted = current.cloned();
            wanted.iter_mut().for_each(&mut edit);
            Ok(wanted)
        };
        self.write(key, decide).await
    }

    /// Like [`edit`](Self::edit), but an object that does not exist is made from a blank one.
    pub async fn ensure(&self, key: &Key, mut edit: impl FnMut(&mut Object) + Send) -> Result<Arc<Object>, CallError> {
        let decide = |current: Option<&Object>| {
            let mut wanted = current.cloned().unwrap_or_else(|| key.blank());
            edit(&mut wanted);
            Ok(Some(wanted))
        };
        Ok(self.write(key, decide).await?.unwrap_or_else(|| key.blank().into()))
    }

    /// A server-side apply, which takes over the fields that it sets.
    pub async fn apply(&self, object: &Object) -> Result<(), CallError> {
        let (key, params) = (object.key(), PatchParams::apply("flagship").force());
        call(self.api_for(&key)?.patch(&key.name, &params, &Patch::Apply(object))).await.map(drop)
    }

    /// Merges `status` into the status subresource, provided that the object is still as it was read.
    pub async fn patch_status(&self, object: &Object, status: Value) -> Result<Arc<Object>, CallError> {
        let patch =
            serde_json::json!({"metadata": {"resourceVersion": object.metadata.resource_version}, "status": status});
        let key = object.key();
        let patched =
            call(self.api_for(&key)?.patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch))).await?;
        Ok(self.remember(patched))
    }

    /// Deletes this very object, and not a later one of the same name.
    pub async fn delete(&self, object: &Object) -> Result<(), CallError> {
        let (key, uid) = (object.key(), object.metadata.uid.clone());
        let params = DeleteParams::background().preconditions(Preconditions { uid, resource_version: None });
        match call(self.api_for(&key)?.delete(&key.name, &params)).await {
            Err(error) if !matches!(error.code, Some(404 | 409)) => Err(error),
            _ => Ok(()),
        }
    }

    fn addressed(&self, mut object: Object, key: &Key) -> Object {
        object.types =
            Some(TypeMeta { api_version: self.resource.api_version.clone(), kind: self.resource.kind.clone() });
        let metadata = &mut object.metadata;
        (metadata.name, metadata.namespace) =
            (Some(key.name.clone()), Some(key.namespace.clone()).filter(|it| !it.is_empty()));
        // As the server would store them, so that no change compares as none.
        metadata.labels.take_if(|labels| labels.is_empty());
        metadata.annotations.take_if(|annotations| annotations.is_empty());
        metadata.finalizers.take_if(|finalizers| finalizers.is_empty());
        object
    }

    fn remember(&self, object: Object) -> Arc<Object> {
        let (object, mut state) = (trimmed(object), self.state.write());
        if state.position.is_some_and(|position| revision(&object) > position) {
            state.written.insert(object.key(), object.clone());
        }
        object
    }
}

impl State {
    /// Returns the object's previous state.
    fn apply(&mut self, object: &Arc<Object>, is_deleted: bool) -> Option<Arc<Object>> {
        let position = revision(object);
        self.position = Some(position);
        self.written.retain(|_, written| revision(written) > position);
        if is_deleted { self.watched.remove(&object.key()) } else { self.watched.insert(object.key(), object.clone()) }
    }
}

/// Versions of one resource are ordered numbers. Anything else counts as oldest, which only turns `written` off.
fn revision(object: &Object) -> u64 {
    object.metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or_default()
}

/// The server keeps managed fields when a write leaves them out.
fn trimmed(mut object: Object) -> Arc<Object> {
    object.metadata.managed_fields = None;
    Arc::new(object)
}
