//! Connections that have not shown a credential yet. When there are too many, the oldest is closed: a flood then costs
//! a bounded number of descriptors, and cannot keep out a client that shows its credential promptly.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::PreAuthReadLimit;

/// Limits how many connections may be unauthenticated at once.
#[derive(Clone)]
pub struct PreAuthLimiter {
    capacity: usize,
    permits: Arc<Mutex<Permits>>,
}

#[derive(Default)]
struct Permits {
    next_id: u64,
    /// What evicts each holder, oldest first.
    held: BTreeMap<u64, CancellationToken>,
}

/// An unauthenticated connection's share of the limit.
pub struct PreAuthPermit {
    limiter: PreAuthLimiter,
    id: u64,
    released: CancellationToken,
    /// Cancelled when the connection must close to make room for a newer one.
    pub evicted: CancellationToken,
}

impl PreAuthLimiter {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, permits: Arc::default() }
    }

    /// A permit for a new connection. At the limit, the oldest holder is evicted.
    pub fn acquire(&self) -> PreAuthPermit {
        self.acquire_with(CancellationToken::new())
    }

    fn acquire_with(&self, evicted: CancellationToken) -> PreAuthPermit {
        let mut permits = self.permits.lock();
        let id = permits.next_id;
        permits.next_id += 1;
        permits.held.insert(id, evicted.clone());
        if permits.held.len() > self.capacity
            && let Some((_, oldest)) = permits.held.pop_first()
        {
            oldest.cancel();
        }
        PreAuthPermit { limiter: self.clone(), id, released: CancellationToken::new(), evicted }
    }
}

impl PreAuthPermit {
    /// Takes a connection that has authenticated out of the limit. From now on it is never evicted.
    pub fn release(&self) {
        if !self.released.is_cancelled() {
            self.released.cancel();
            self.limiter.permits.lock().held.remove(&self.id);
        }
    }

    /// Counts one RPC on an unauthenticated connection against the limit. If it is evicted, the connection closes.
    /// `None` once the connection has authenticated.
    pub fn for_call(&self) -> Option<Self> {
        (!self.released.is_cancelled()).then(|| self.limiter.acquire_with(self.evicted.clone()))
    }

    /// Limits how much is read from `io` until this permit is released.
    pub fn limit_reads<T>(&self, io: T) -> PreAuthReadLimit<T> {
        PreAuthReadLimit::new(io, self.released.clone())
    }
}

impl Drop for PreAuthPermit {
    fn drop(&mut self) {
        self.release();
    }
}

#[test]
fn the_oldest_that_still_waits_is_evicted() {
    let limiter = PreAuthLimiter::new(2);
    let authenticated = limiter.acquire();
    let oldest = limiter.acquire();
    authenticated.release();
    let permits = [authenticated, oldest, limiter.acquire(), limiter.acquire()];
    assert_eq!(permits.each_ref().map(|permit| permit.evicted.is_cancelled()), [false, true, false, false]);
    let _calls = [permits[0].for_call(), permits[3].for_call()];
    assert_eq!(permits.each_ref().map(|permit| permit.evicted.is_cancelled()), [false, true, true, false]);
}
