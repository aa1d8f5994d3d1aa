//! An in-memory copy of one kind of hub object.

use std::{collections::BTreeMap, convert::Infallible, fmt::Debug, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    core::DeserializeGuard,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::{backoff::Backoff, errors::describe};

/// An object as stored, or why it does not decode: one bad object must not stop the watch.
pub type Object<K> = DeserializeGuard<K>;

pub struct Mirrored<K> {
    /// By name. Stays at the last known state while the hub is away.
    pub objects: BTreeMap<String, Arc<Object<K>>>,
    /// What the first complete list is waiting for. Until this is `None`, absence from `objects` proves nothing.
    pub waiting_for: Option<String>,
}

#[derive(Clone)]
pub struct Mirror<K> {
    api: Api<Object<K>>,
    config: watcher::Config,
    state: watch::Sender<Mirrored<K>>,
}

impl<K> Mirror<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    pub fn new(api: Api<Object<K>>, config: watcher::Config) -> Self {
        let waiting_for = Some(format!("the first list of {} from the hub", K::plural(&())));
        Self { api, config, state: watch::Sender::new(Mirrored { objects: BTreeMap::new(), waiting_for }) }
    }

    pub fn subscribe(&self) -> watch::Receiver<Mirrored<K>> {
        self.state.subscribe()
    }

    /// Keeps the copy current. `trim` drops the parts of an object that nobody reads.
    pub async fn run(&self, trim: fn(&mut K)) -> Infallible {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        let mut relisted = BTreeMap::new();
        let mut events = std::pin::pin!(watcher::watcher(self.api.clone(), self.config.clone()));
        loop {
            match events.next().await {
                Some(Ok(Event::Init)) => relisted.clear(),
                Some(Ok(Event::InitApply(object))) => relisted.extend([entry(object, trim)]),
                Some(Ok(Event::InitDone)) => {
                    backoff.reset();
                    self.state.send_replace(Mirrored { objects: std::mem::take(&mut relisted), waiting_for: None });
                }
                Some(Ok(Event::Apply(object))) => {
                    backoff.reset();
                    self.state.send_modify(|state| state.objects.extend([entry(object, trim)]));
                }
                Some(Ok(Event::Delete(object))) => {
                    self.state.send_modify(|state| drop(state.objects.remove(&object.name_any())));
                }
                Some(Err(error)) => {
                    self.report(&error);
                    backoff.pause().await;
                }
                None => events.set(watcher::watcher(self.api.clone(), self.config.clone())),
            }
        }
    }

    fn report(&self, error: &watcher::Error) {
        let plural = K::plural(&());
        let problem = match error {
            watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
                format!("the {plural} CRD; install it with `flagship crds | kubectl apply -f -`")
            }
            _ => format!("a list of {plural} from the hub: {}", describe(error)),
        };
        tracing::warn!("waiting for {problem}");
        self.state.send_if_modified(|state| state.waiting_for.as_mut().map(|reason| *reason = problem).is_some());
    }
}

fn entry<K: Resource<DynamicType = ()>>(mut object: Object<K>, trim: fn(&mut K)) -> (String, Arc<Object<K>>) {
    let name = object.name_any();
    object.meta_mut().managed_fields = None;
    object.meta_mut().annotations = None;
    match &mut object.0 {
        Ok(decoded) => trim(decoded),
        // The decoder's message quotes values, which in a Secret are credentials.
        Err(_) => tracing::warn!(kind = %K::kind(&()), name, "an object does not match its schema"),
    }
    (name, Arc::new(object))
}
