//! A set of dirty keys, and the loop that works them off.
//!
//! Work reads the current state of its key, so marking a key twice is the same as marking it once, and nothing queues
//! without bound.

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
use tokio_util::time::DelayQueue;

use crate::backoff::jitter;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_mins(1);
/// Timers stand still while a machine is suspended, and have a range. Work that is not due yet just asks again.
const LONGEST_SLEEP: Duration = Duration::from_hours(1);

/// When a key needs work again although nothing has marked it.
pub type Revisit = Option<Duration>;

/// The time from now until `at`, which is never zero.
pub fn until(at: jiff::Timestamp) -> Duration {
    Duration::try_from(at.duration_since(jiff::Timestamp::now())).unwrap_or_default() + Duration::from_millis(50)
}

pub struct Queue<K> {
    state: Mutex<State<K>>,
    marked: Notify,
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
        Self { state: Mutex::new(state), marked: Notify::new() }
    }
}

impl<K: Clone + Display + Eq + Hash> Queue<K> {
    pub fn mark(&self, key: K) {
        let mut state = self.state.lock();
        if state.dirty.insert(key.clone()) && !state.running.contains(&key) {
            state.ready.push_back(key);
            self.marked.notify_one();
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
    /// after a growing pause, or sooner if its key is marked.
    pub async fn run<F, E>(&self, limit: usize, work: impl Fn(K) -> F) -> Infallible
    where
        F: Future<Output = Result<Revisit, E>>,
        E: Display,
    {
        // What an earlier run left half done.
        let interrupted: Vec<K> = self.state.lock().running.iter().cloned().collect();
        for key in interrupted {
            self.mark(key.clone());
            self.finish(&key);
        }
        let (mut running, mut timers) = (FuturesUnordered::new(), DelayQueue::new());
        let (mut timer_of, mut pauses) = (HashMap::new(), HashMap::<K, Duration>::new());
        loop {
            while running.len() < limit
                && let Some(key) = self.start_next()
            {
                timer_of.remove(&key).map(|timer| timers.remove(&timer));
                running.push(work(key.clone()).map(|outcome| (key, outcome)));
            }
            tokio::select! {
                Some((key, outcome)) = running.next() => {
                    let last_pause = pauses.remove(&key);
                    let revisit = outcome.unwrap_or_else(|error| {
                        tracing::warn!(%key, %error, "will try again");
                        let pause = last_pause.map_or(FIRST_RETRY, |last| LONGEST_RETRY.min(last * 2));
                        pauses.insert(key.clone(), pause);
                        Some(jitter(pause))
                    });
                    self.finish(&key);
                    timer_of.extend(revisit.map(|after| (key.clone(), timers.insert(key, after.min(LONGEST_SLEEP)))));
                    // Work that had nothing to wait for must not keep the rest of the task from running.
                    tokio::task::coop::consume_budget().await;
                }
                Some(due) = timers.next() => {
                    timer_of.remove(due.get_ref());
                    self.mark(due.into_inner());
                }
                () = self.marked.notified() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn marks_fold_and_a_key_never_runs_beside_itself() {
        let (queue, started, log) = (Queue::default(), Instant::now(), RefCell::new(Vec::new()));
        ["a", "a", "b", "c"].into_iter().for_each(|key| queue.mark(key));
        let work = async |key| {
            log.borrow_mut().push((key, started.elapsed().as_secs()));
            if log.borrow().len() == 1 {
                queue.mark("a");
            }
            sleep(Duration::from_secs(10)).await;
            Ok::<_, &str>(None)
        };
        timeout(Duration::from_secs(100), queue.run(2, work)).await.unwrap_err();
        assert_eq!(log.into_inner(), [("a", 0), ("b", 0), ("c", 10), ("a", 10)]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_back_off_and_revisits_are_kept() {
        let (queue, times) = (Queue::default(), RefCell::new(Vec::new()));
        queue.mark("a");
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
