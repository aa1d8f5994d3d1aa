//! A short memory of the hub's answers.

use std::{hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::net::kube_http::ApiError;

const CAPACITY: usize = 8192;

#[derive(Clone)]
pub struct Decision<V> {
    /// `None` is a refusal.
    pub granted: Option<V>,
    /// When the credential that was reviewed runs out, if that is known. Nothing extends a decision past it.
    pub expires: Option<jiff::Timestamp>,
}

pub struct Decisions<K, V> {
    slots: Cache<K, Arc<Slot<V>>>,
    ttl: Duration,
    grace: Duration,
}

struct Slot<V> {
    decided: Mutex<Option<(Instant, Decision<V>)>>,
    failed: Mutex<Option<(Instant, ApiError)>>,
    /// Concurrent requests share one question.
    asking: tokio::sync::Mutex<()>,
}

impl<V: Clone> Slot<V> {
    fn decided_within(&self, age: Duration) -> Option<Option<V>> {
        let decided = self.decided.lock();
        let (at, decision) = decided.as_ref()?;
        let has_expired = decision.expires.is_some_and(|expires| expires <= jiff::Timestamp::now());
        (at.elapsed() < age && !has_expired).then(|| decision.granted.clone())
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Decisions<K, V> {
    pub fn new(ttl: Duration, grace: Duration) -> Self {
        Self { slots: Cache::new(CAPACITY), ttl, grace }
    }

    /// Whether the last answer, however old, was a grant.
    pub fn was_granted(&self, key: &K) -> bool {
        self.slots
            .peek(key)
            .is_some_and(|slot| slot.decided.lock().as_ref().is_some_and(|(_, it)| it.granted.is_some()))
    }

    pub async fn get<F>(&self, key: &K, ask: impl FnOnce() -> F) -> Result<Option<V>, ApiError>
    where
        F: Future<Output = Result<Decision<V>, ApiError>>,
    {
        let empty =
            || Slot { decided: Mutex::default(), failed: Mutex::default(), asking: tokio::sync::Mutex::default() };
        let slot = self.slots.get_or_insert_with(key, || Ok::<_, ApiError>(Arc::new(empty())))?;
        if let Some(fresh) = slot.decided_within(self.ttl) {
            return Ok(fresh);
        }
        let in_grace = || slot.decided_within(self.ttl + self.grace).filter(Option::is_some);
        // While the hub is away, only the one request that is asking has to wait for it.
        if slot.failed.lock().is_some()
            && slot.asking.try_lock().is_err()
            && let Some(stale) = in_grace()
        {
            return Ok(stale);
        }

        let arrived = Instant::now();
        let _turn = slot.asking.lock().await;
        if let Some(fresh) = slot.decided_within(self.ttl) {
            return Ok(fresh);
        }
        // An error is shared with those who waited for it, but never cached.
        if let Some((_, error)) = slot.failed.lock().as_ref().filter(|(at, _)| *at > arrived) {
            return in_grace().ok_or_else(|| error.clone());
        }
        let asked = Instant::now();
        match Box::pin(ask()).await {
            Ok(decision) => {
                *slot.failed.lock() = None;
                *slot.decided.lock() = Some((asked, decision.clone()));
                Ok(decision.granted)
            }
            Err(error) => {
                *slot.failed.lock() = Some((Instant::now(), error.clone()));
                in_grace().ok_or(error)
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
        let (decisions, asked) = (Decisions::new(TTL, Duration::ZERO), Cell::new(0));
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
