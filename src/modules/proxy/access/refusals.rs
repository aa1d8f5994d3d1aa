//! Who has lately made the hub refuse too much. Their next questions are not put to it.

use std::{hash::Hash, time::Duration};

use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::net::kube_http::ApiError;

const CAPACITY: usize = 4096;
/// Twenty a second, after a hundred at once.
const COST: Duration = Duration::from_millis(50);
const CREDIT: Duration = Duration::from_secs(5);

/// For each, when its refusals will have been paid off.
pub struct Refusals<K>(Cache<K, Instant>);

impl<K: Clone + Eq + Hash> Default for Refusals<K> {
    fn default() -> Self {
        Self(Cache::new(CAPACITY))
    }
}

impl<K: Clone + Eq + Hash> Refusals<K> {
    pub fn check(&self, key: &K) -> Result<(), ApiError> {
        match self.0.get(key) {
            Some(paid) if paid > Instant::now() + CREDIT => Err(ApiError::busy(
                "the hub has refused too many of your requests; check your credential and your grants",
            )),
            _ => Ok(()),
        }
    }

    pub fn count(&self, key: &K) {
        let now = Instant::now();
        self.0.insert(key.clone(), self.0.get(key).unwrap_or(now).max(now) + COST);
    }
}
