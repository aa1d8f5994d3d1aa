//! A set of dirty keys, and the loop that works them off.
//!
//! Work reads the current state of its key, so enqueueing a key twice is the same as doing so once, and nothing queues
//! without bound. Reconcilers of objects use kube's `Controller` instead. This is for keys that are not objects of one
//! watched kind, and for queues that last only as long as an agent's session.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    convert::Infallible,
    fmt::Display,
    hash::Hash,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::time::{DelayQueue, delay_queue};

use crate::util::backoff::Backoff;

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_mins(1));
/// Timers stand still while a machine is suspended, and have a range. Work that is not due yet just asks again.
const MAX_REQUEUE_DELAY: Duration = Duration::from_hours(1);

/// When a key needs work again although nothing has enqueued it.
pub type RequeueAfter = Option<Duration>;

/// The time from now until `at`, which is never zero.
pub fn until(at: jiff::Timestamp) -> Duration {
    Duration::try_from(at.duration_since(jiff::Timestamp::now())).unwrap_or_default() + Duration::from_millis(50)
}

pub struct Queue<K> {
    state: Mutex<State<K>>,
    enqueued: Notify,
}

struct State<K> {
    dirty: HashSet<K>,
    /// The dirty keys that are not running, oldest first.
    ready: VecDeque<K>,
    running: HashSet<K>,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        let state = State { dirty: HashSet::new(), ready: VecDeque::new(), running: HashSet::new() };
        Self { state: Mutex::new(state), enqueued: Notify::new() }
    }
}

impl<K: Clone + Display + Eq + Hash> Queue<K> {
    pub fn enqueue(&self, key: K) {
        let mut state = self.state.lock();
        if state.dirty.insert(key.clone()) && !state.running.contains(&key) {
            state.ready.push_back(key);
            self.enqueued.notify_one();
        }
    }

    fn start_next(&self) -> Option<K> {
        let mut state = self.state.lock();
        let key = state.ready.pop_front()?;
        state.dirty.remove(&key);
        state.running.insert(key.clone());
        Some(key)
    }

    fn finish(&self, key: &K) {
        let mut state = self.state.lock();
        if state.running.remove(key) && state.dirty.contains(key) {
            state.ready.push_back(key.clone());
        }
    }

    /// Works on up to `limit` keys at once, but never twice at once on the same. A failure is logged and tried again
    /// after a growing pause, or sooner if its key is enqueued.
    pub async fn run<F, E>(&self, limit: usize, work: impl Fn(K) -> F) -> Infallible
    where
        F: Future<Output = Result<RequeueAfter, E>>,
        E: Display,
    {
        // What an earlier run left half done.
        let interrupted: Vec<K> = self.state.lock().running.iter().cloned().collect();
        for key in interrupted {
            self.enqueue(key.clone());
            self.finish(&key);
        }
        let mut running = FuturesUnordered::new();
        let mut timers = Timers { queue: None, by_key: HashMap::new() };
        let mut backoffs = HashMap::new();
        loop {
            while running.len() < limit
                && let Some(key) = self.start_next()
            {
                timers.cancel(&key);
                running.push(work(key.clone()).map(|outcome| (key, outcome)));
            }
            tokio::select! {
                Some((key, outcome)) = running.next() => {
                    let requeue_after = match outcome {
                        Ok(requeue_after) => {
                            backoffs.remove(&key);
                            requeue_after
                        }
                        Err(error) => {
                            tracing::warn!(%key, %error, "will try again");
                            Some(backoffs.entry(key.clone()).or_insert(RETRY).next_delay())
                        }
                    };
                    self.finish(&key);
                    if let Some(delay) = requeue_after {
                        timers.start(key, delay);
                    }
                    // Work that had nothing to wait for must not keep the rest of the task from running.
                    tokio::task::coop::consume_budget().await;
                }
                Some(key) = timers.next_due() => self.enqueue(key),
                () = self.enqueued.notified() => {}
            }
        }
    }
}

/// The keys that need work again after a delay.
struct Timers<K> {
    /// Made on first use, since it takes 6 KiB and most sessions never need it.
    queue: Option<DelayQueue<K>>,
    by_key: HashMap<K, delay_queue::Key>,
}

impl<K: Clone + Eq + Hash> Timers<K> {
    fn start(&mut self, key: K, delay: Duration) {
        let timer = self.queue.get_or_insert_default().insert(key.clone(), delay.min(MAX_REQUEUE_DELAY));
        self.by_key.insert(key, timer);
    }

    fn cancel(&mut self, key: &K) {
        if let Some((timer, queue)) = self.by_key.remove(key).zip(self.queue.as_mut()) {
            queue.remove(&timer);
        }
    }

    /// Waits for the next timer, if there is one.
    async fn next_due(&mut self) -> Option<K> {
        let key = self.queue.as_mut()?.next().await?.into_inner();
        self.by_key.remove(&key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn marks_fold_and_a_key_never_runs_beside_itself() {
        let queue = Queue::default();
        let started = Instant::now();
        let log = RefCell::new(Vec::new());
        for key in ["a", "a", "b", "c"] {
            queue.enqueue(key);
        }
        let work = async |key| {
            log.borrow_mut().push((key, started.elapsed().as_secs()));
            if log.borrow().len() == 1 {
                queue.enqueue("a");
            }
            sleep(Duration::from_secs(10)).await;
            Ok::<_, &str>(None)
        };
        timeout(Duration::from_secs(100), queue.run(2, work)).await.unwrap_err();
        assert_eq!(log.into_inner(), [("a", 0), ("b", 0), ("c", 10), ("a", 10)]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_back_off_and_revisits_are_kept() {
        let queue = Queue::default();
        let times = RefCell::new(Vec::new());
        queue.enqueue("a");
        let work = async |_| {
            times.borrow_mut().push(Instant::now());
            match times.borrow().len() {
                ..4 => Err("not yet"),
                4 => Ok(Some(Duration::from_secs(30))),
                _ => Ok(None),
            }
        };
        timeout(Duration::from_secs(1000), queue.run(1, work)).await.unwrap_err();
        let pauses: Vec<_> = times.borrow().windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert!(pauses.len() == 4 && pauses.is_sorted() && pauses[3].as_secs() == 30, "{pauses:?}");
    }
}
