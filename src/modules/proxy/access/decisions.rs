//! A short-lived cache of the hub's decisions about tokens and grants.

use std::{hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::net::kube_http::ApiError;

const MAX_ENTRIES: usize = 8192;

/// One answer of the hub.
#[derive(Clone)]
pub struct Decision<V> {
    /// What was granted. `None` is a refusal.
    pub granted: Option<V>,
    /// When the credential that was reviewed runs out, if that is known. Nothing extends a decision past it.
    pub expires: Option<jiff::Timestamp>,
}

/// Reuses a decision for `ttl`, and a grant for a further `grace` while the hub cannot be asked.
pub struct Decisions<K, V> {
    entries: Cache<K, Arc<DecisionEntry<V>>>,
    ttl: Duration,
    grace: Duration,
}

/// The last decision and the last failure for one key.
struct DecisionEntry<V> {
    decided: Mutex<Option<Timestamped<Decision<V>>>>,
    failed: Mutex<Option<Timestamped<ApiError>>>,
    /// Held while the hub is asked, so that concurrent requests share one review.
    asking: tokio::sync::Mutex<()>,
}

struct Timestamped<T> {
    at: Instant,
    value: T,
}

impl<V: Clone> DecisionEntry<V> {
    /// The last decision, if it is younger than `age` and has not expired.
    fn decided_within(&self, age: Duration) -> Option<Decision<V>> {
        let decided = self.decided.lock();
        let Timestamped { at, value: decision } = decided.as_ref()?;
        let has_expired = decision.expires.is_some_and(|expires| expires <= jiff::Timestamp::now());
        (at.elapsed() < age && !has_expired).then(|| decision.clone())
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Decisions<K, V> {
    pub fn new(ttl: Duration, grace: Duration) -> Self {
        Self { entries: Cache::new(MAX_ENTRIES), ttl, grace }
    }

    /// Whether the last answer, however old, was a grant.
    pub fn was_granted(&self, key: &K) -> bool {
        self.entries
            .peek(key)
            .is_some_and(|entry| entry.decided.lock().as_ref().is_some_and(|last| last.value.granted.is_some()))
    }

    /// What the hub grants for `key`, from the cache or else from `ask`. `None` is a refusal.
    pub async fn get<F>(&self, key: &K, ask: impl FnOnce() -> F) -> Result<Option<V>, ApiError>
    where
        F: Future<Output = Result<Decision<V>, ApiError>>,
    {
        let empty = || DecisionEntry {
            decided: Mutex::default(),
            failed: Mutex::default(),
            asking: tokio::sync::Mutex::default(),
        };
        let entry = self.entries.get_or_insert_with(key, || Ok::<_, ApiError>(Arc::new(empty())))?;
        if let Some(fresh) = entry.decided_within(self.ttl) {
            return Ok(fresh.granted);
        }
        let in_grace = || entry.decided_within(self.ttl + self.grace).and_then(|decision| decision.granted);
        // While the hub is away, only the one request that is asking has to wait for it.
        if entry.failed.lock().is_some()
            && entry.asking.try_lock().is_err()
            && let Some(stale) = in_grace()
        {
            return Ok(Some(stale));
        }

        let arrived = Instant::now();
        let _asking = entry.asking.lock().await;
        if let Some(fresh) = entry.decided_within(self.ttl) {
            return Ok(fresh.granted);
        }
        // An error is shared with those who waited for it, but never cached.
        if let Some(failure) = entry.failed.lock().as_ref().filter(|failure| failure.at > arrived) {
            return in_grace().map(Some).ok_or_else(|| failure.value.clone());
        }
        let asked = Instant::now();
        match Box::pin(ask()).await {
            Ok(decision) => {
                *entry.failed.lock() = None;
                *entry.decided.lock() = Some(Timestamped { at: asked, value: decision.clone() });
                Ok(decision.granted)
            }
            Err(error) => {
                *entry.failed.lock() = Some(Timestamped { at: Instant::now(), value: error.clone() });
                in_grace().map(Some).ok_or(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::sleep;

    use super::*;

    const TTL: Duration = Duration::from_secs(10);

    async fn away() -> Result<Decision<u8>, ApiError> {
        Err(ApiError::unavailable("away"))
    }

    #[tokio::test(start_paused = true)]
    async fn concurrent_and_recent_requests_share_one_answer() {
        let decisions = Decisions::new(TTL, Duration::ZERO);
        let asked = Cell::new(0);
        let ask = || async {
            asked.set(asked.get() + 1);
            sleep(Duration::from_secs(1)).await;
            Ok(Decision { granted: Some(asked.get()), expires: None })
        };
        let (first, second) = tokio::join!(decisions.get(&"k", ask), decisions.get(&"k", ask));
        assert_eq!((first.unwrap(), second.unwrap()), (Some(1), Some(1)));
        sleep(TTL).await;
        assert!(decisions.get(&"k", away).await.is_err());
        assert_eq!(decisions.get(&"k", ask).await.unwrap(), Some(2), "the error was not cached");
    }

    #[tokio::test(start_paused = true)]
    async fn grace_extends_only_grants_and_never_past_expiry() {
        let decisions = Decisions::new(TTL, TTL * 5);
        let past = Some(jiff::Timestamp::now());
        for (key, granted, expires) in [("good", Some(1), None), ("bad", None, None), ("expired", Some(1), past)] {
            decisions.get(&key, || async { Ok(Decision { granted, expires }) }).await.unwrap();
        }
        assert!(decisions.get(&"expired", away).await.is_err());
        sleep(TTL * 5).await;
        assert_eq!(decisions.get(&"good", away).await.unwrap(), Some(1));
        assert!(decisions.get(&"bad", away).await.is_err());
        sleep(TTL).await;
        assert!(decisions.get(&"good", away).await.is_err());
    }
}
