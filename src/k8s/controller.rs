//! Reconciling the objects of a [`Store`], on kube-runtime.
//!
//! Scheduling is kube's [`applier`], the core of its `Controller`, over the store's reflector. `Controller::run` itself
//! spawns each reconcile as a task, which a replica that was frozen past its Lease would go on running. Here they run
//! in the caller's future, which leadership checks at every poll, and where a panic reaches the supervisor.
//!
//! This adds what kube leaves to its user: each object is read through the store, so that a reconcile sees its own
//! writes, and an object that fails is retried with a backoff of its own.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream, stream::BoxStream};
use kube::runtime::{
    applier,
    controller::{self, Action},
    reflector::ObjectRef,
};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::{
    error::CallError,
    events::EventRecorder,
    object::{Key, Object, ObjectExt},
    store::Store,
    work_queue::RequeueAfter,
};
use crate::util::backoff::Backoff;

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_mins(1));
/// Timers stand still while a machine is suspended. A reconcile that comes early just asks again.
const MAX_REQUEUE_DELAY: Duration = Duration::from_hours(1);

/// How many reconciles may run at once, in all the controllers that share it.
pub struct ConcurrencyLimit {
    max: u16,
    permits: Semaphore,
}

impl ConcurrencyLimit {
    pub fn new(max: u16) -> Self {
        Self { max, permits: Semaphore::new(max.into()) }
    }
}

/// The objects of one store, those of them that are due for a reconcile, and the Events about them.
pub struct Controller {
    store: Store,
    events: EventRecorder,
    /// The keys that the applier has not taken yet. It is a set, so it stays bounded while nothing runs.
    enqueued: Mutex<BTreeSet<Key>>,
    has_enqueued: Notify,
}

impl Controller {
    pub fn new(store: Store) -> Self {
        let events = EventRecorder::new(&store.api());
        Self { store, events, enqueued: Mutex::default(), has_enqueued: Notify::new() }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn events(&self) -> &EventRecorder {
        &self.events
    }

    /// Asks for a reconcile of one object, without waiting for its backoff.
    pub fn enqueue(&self, key: Key) {
        self.enqueued.lock().insert(key);
        self.has_enqueued.notify_one();
    }

    /// Keeps the store current, and enqueues each object that changes or goes.
    pub async fn watch(&self) -> Infallible {
        self.store.run_touched(|object| self.enqueue(object.key())).await
    }

    /// Reconciles the enqueued objects once the store has synced, and never one object twice at once.
    ///
    /// An object that is gone is not reconciled. `forget` gets its key instead, after any reconcile of it has ended, to
    /// drop what is remembered about it.
    pub async fn run<F>(
        &self,
        limit: &ConcurrencyLimit,
        reconcile: impl Fn(Arc<Object>) -> F + Sync,
        forget: impl Fn(&Key) + Send,
    ) -> Infallible
    where
        F: Future<Output = Result<RequeueAfter, CallError>> + Send,
    {
        let backoffs = &Mutex::new(HashMap::<Key, Backoff>::new());
        let reconcile = &reconcile;
        let reconcile_current = |watched: Arc<Object>, _: Arc<()>| {
            let key = watched.key();
            let attempt = async move {
                let _permit = limit.permits.acquire().await;
                let requeue_after = match self.store.get(&key) {
                    Some(object) => reconcile(object).await?,
                    None => None,
                };
                backoffs.lock().remove(&key);
                let requeue = |delay: Duration| Action::requeue(delay.min(MAX_REQUEUE_DELAY));
                Ok(requeue_after.map_or(Action::await_change(), requeue))
            };
            attempt.boxed()
        };
        let retry = |object: Arc<Object>, error: &CallError, _: Arc<()>| {
            let key = object.key();
            tracing::warn!(%key, %error, "will try again");
            Action::requeue(backoffs.lock().entry(key).or_insert(RETRY).next_delay())
        };
        let config = controller::Config::default().concurrency(limit.max);
        let mut outcomes =
            applier(reconcile_current, retry, Arc::new(()), self.store.reflector(), self.requests(), config).boxed();
        while let Some(outcome) = outcomes.next().await {
            if let Err(controller::Error::ObjectNotFound(gone)) = outcome {
                let key = Key::new(gone.namespace.as_deref().unwrap_or_default(), &gone.name);
                backoffs.lock().remove(&key);
                forget(&key);
            }
            // Reconciles that had nothing to wait for must not keep the rest of the task from running.
            tokio::task::coop::consume_budget().await;
        }
        unreachable!("an applier ends only when its requests or its reflector do")
    }

    /// The endless stream of enqueued objects.
    fn requests(&self) -> BoxStream<'_, Result<ObjectRef<Object>, Infallible>> {
        let next = move |()| async move {
            loop {
                let key = self.enqueued.lock().pop_first();
                match key {
                    Some(key) => return Some((Ok(self.store.reference(&key)), ())),
                    None => self.has_enqueued.notified().await,
                }
            }
        };
        stream::unfold((), next).boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, panic::AssertUnwindSafe, pin::pin};

    use kube::runtime::watcher::Event;
    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    const LONG: Duration = Duration::from_secs(1000);

    fn key(name: &str) -> Key {
        Key::new("shop", name)
    }

    /// A controller whose objects are all enqueued.
    fn controller(names: &[&str]) -> Controller {
        let controller = Controller::new(Store::listed(names.iter().map(|name| key(name).blank())));
        for name in names {
            controller.enqueue(key(name));
        }
        controller
    }

    #[tokio::test(start_paused = true)]
    async fn controllers_share_a_limit_and_an_object_never_runs_beside_itself() {
        let controllers = [controller(&["a"]), controller(&["b", "c"])];
        let limit = ConcurrencyLimit::new(2);
        let began = Instant::now();
        let starts = Mutex::new(Vec::new());
        let reconcile = async |object: Arc<Object>| {
            starts.lock().push((object.key().name, began.elapsed().as_secs()));
            if object.key() == key("a") && began.elapsed().as_secs() == 0 {
                controllers[0].enqueue(key("a"));
                controllers[0].enqueue(key("a"));
            }
            sleep(Duration::from_secs(10)).await;
            Ok(None)
        };
        let runs = controllers.iter().map(|controller| controller.run(&limit, &reconcile, |_| ()));
        timeout(LONG, futures::future::join_all(runs)).await.unwrap_err();
        let starts = starts.lock();
        assert_eq!(starts.iter().map(|(_, at)| *at).collect::<Vec<_>>(), [0, 0, 10, 10]);
        assert_eq!(starts.iter().filter(|(name, _)| name == "a").map(|(_, at)| *at).collect::<Vec<_>>(), [0, 10]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_back_off_until_a_success_and_requeues_are_kept() {
        let times = Mutex::new(Vec::new());
        let reconcile = async |_| {
            let mut times = times.lock();
            times.push(Instant::now());
            match times.len() {
                1..=3 | 5 => Err(CallError::pending("not yet")),
                4 => Ok(Some(Duration::from_secs(30))),
                _ => Ok(None),
            }
        };
        timeout(LONG, controller(&["a"]).run(&ConcurrencyLimit::new(1), &reconcile, |_| ())).await.unwrap_err();
        let delays: Vec<_> = times.lock().windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert!(delays.len() == 5 && delays[..4].is_sorted() && delays[3].as_secs() == 30, "{delays:?}");
        assert!(delays[4] < delays[1], "{delays:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_reconcile_sees_its_own_write_and_a_deleted_object_is_forgotten_after_it() {
        let controller = controller(&["a"]);
        let mut written = key("a").blank();
        written.metadata.resource_version = Some("7".into());
        controller.store.api().cache.unwrap().remember_write(&Arc::new(written.clone()));
        let log = Mutex::new(Vec::new());
        let reconcile = async |object: Arc<Object>| {
            controller.store.deliver(&Event::Delete(written.clone()));
            controller.enqueue(key("a"));
            sleep(Duration::from_secs(10)).await;
            log.lock().push(format!("reconciled {:?}", object.metadata.resource_version));
            Ok(Some(Duration::from_secs(10)))
        };
        let forget = |key: &Key| log.lock().push(format!("forgot {key}"));
        timeout(Duration::from_secs(15), controller.run(&ConcurrencyLimit::new(2), &reconcile, forget))
            .await
            .unwrap_err();
        assert_eq!(*log.lock(), [r#"reconciled Some("7")"#, "forgot shop/a"]);
    }

    /// Leadership ends a term by no longer polling.
    #[tokio::test(start_paused = true)]
    async fn a_reconcile_advances_only_while_the_caller_polls_and_its_panic_reaches_the_caller() {
        let controller = controller(&["a"]);
        let limit = ConcurrencyLimit::new(1);
        let steps = Mutex::new(0);
        let reconcile = async |_| {
            *steps.lock() += 1;
            sleep(Duration::from_secs(10)).await;
            *steps.lock() += 1;
            assert!(*steps.lock() < 2, "planted");
            pending().await
        };
        let mut run = pin!(AssertUnwindSafe(controller.run(&limit, &reconcile, |_| ())).catch_unwind());
        timeout(Duration::from_secs(1), &mut run).await.unwrap_err();
        sleep(LONG).await;
        assert_eq!(*steps.lock(), 1);
        assert!(run.await.is_err());
    }
}
