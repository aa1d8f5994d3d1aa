//! A rate limit on the reviews that the hub refuses. Beyond it, a requester's reviews are not sent to the hub.

use std::{hash::Hash, time::Duration};

use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::net::kube_http::ApiError;

const MAX_REQUESTERS: usize = 4096;
/// The debt that one refusal adds. With [`MAX_DEBT`], this allows twenty a second after a burst of a hundred.
const DEBT_PER_REFUSAL: Duration = Duration::from_millis(50);
const MAX_DEBT: Duration = Duration::from_secs(5);

/// A leaky bucket for each requester, kept as the time at which it will be empty.
pub struct Refusals<K>(Cache<K, Instant>);

impl<K: Clone + Eq + Hash> Default for Refusals<K> {
    fn default() -> Self {
        Self(Cache::new(MAX_REQUESTERS))
    }
}

impl<K: Clone + Eq + Hash> Refusals<K> {
    /// Fails with 429 if `key` is over the limit.
    pub fn check(&self, key: &K) -> Result<(), ApiError> {
        match self.0.get(key) {
            Some(empty_at) if empty_at > Instant::now() + MAX_DEBT => Err(ApiError::busy(
                "the hub has refused too many of your requests; check your credential and your grants",
            )),
            _ => Ok(()),
        }
    }

    /// Counts one refusal against `key`.
    pub fn count(&self, key: &K) {
        let now = Instant::now();
        self.0.insert(key.clone(), self.0.get(key).unwrap_or(now).max(now) + DEBT_PER_REFUSAL);
    }
}
