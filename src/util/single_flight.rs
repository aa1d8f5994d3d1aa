//! Sharing one question to an outside service, and then its answer or its failure, among all who have it.

use std::{hash::Hash, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use quick_cache::unsync::Cache;
use tokio::time::{Instant, timeout_at};

const CAPACITY: usize = 16_384;

/// Safe to show: it holds no credential and no reply's body.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct CachedError {
    pub message: String,
    /// Until then, everybody gets this again and the service is left alone.
    pub retry_at: Instant,
}

impl CachedError {
    pub fn new(message: impl Into<String>, pause: Duration) -> Self {
        Self { message: message.into(), retry_at: Instant::now() + pause }
    }
}

#[derive(Clone)]
pub struct Flight<V> {
    pub outcome: Shared<BoxFuture<'static, Result<V, CachedError>>>,
    pub started: Instant,
    /// How many before it failed in a row.
    failures: u32,
}

impl<V: Clone> Flight<V> {
    /// `None` if it has been under way for longer than `patience`, so a service that hangs holds up no worker.
    pub async fn within(self, patience: Duration) -> Option<Result<V, CachedError>> {
        timeout_at(self.started + patience, self.outcome).await.ok()
    }
}

pub struct SingleFlightCache<K, V>(Mutex<Cache<K, Flight<V>>>);

impl<K: Eq + Hash, V: Clone> Default for SingleFlightCache<K, V> {
    fn default() -> Self {
        Self(Mutex::new(Cache::new(CAPACITY)))
    }
}

impl<K: Eq + Hash, V: Clone + Send + Sync + 'static> SingleFlightCache<K, V> {
    /// The flight that is under way, or the last one if it `is_good` at its age, or a new one. `ask` is told how many
    /// have failed in a row, and runs to its end even if nobody waits.
    pub fn join<F>(&self, key: K, is_good: impl FnOnce(&V, Duration) -> bool, ask: impl FnOnce(u32) -> F) -> Flight<V>
    where
        F: Future<Output = Result<V, CachedError>> + Send + 'static,
    {
        let mut flights = self.0.lock();
        let mut failures = 0;
        if let Some(last) = flights.get(&key) {
            match last.outcome.peek() {
                Some(Ok(value)) if !is_good(value, last.started.elapsed()) => {}
                Some(Err(error)) if error.retry_at <= Instant::now() => failures = last.failures + 1,
                _ => return last.clone(),
            }
        }
        let flight = Flight { outcome: ask(failures).boxed().shared(), started: Instant::now(), failures };
        tokio::spawn(flight.outcome.clone());
        flights.insert(key, flight.clone());
        flight
    }

    pub fn forget(&self, key: &K) {
        self.0.lock().remove(key);
    }
}

#[tokio::test(start_paused = true)]
async fn answers_and_failures_are_shared_while_they_last() {
    let flights = SingleFlightCache::default();
    let second = Duration::from_secs(1);
    let asked = std::cell::Cell::new(0);
    let ask = |failures| {
        asked.set(asked.get() + 1);
        async move {
            tokio::time::sleep(second * 2).await;
            if failures == 0 { Err(CachedError::new("down", second * 5)) } else { Ok(failures) }
        }
    };
    let join = || flights.join("key", |_, age| age < second * 60, ask);
    assert_eq!(join().within(second).await, None);
    assert!(join().outcome.await.is_err() && join().within(second).await.unwrap().is_err());
    tokio::time::sleep(second * 5).await;
    assert_eq!((join().outcome.await, join().outcome.await, asked.get()), (Ok(1), Ok(1), 2));
    tokio::time::sleep(second * 60).await;
    assert!(join().outcome.await.is_err());
}
