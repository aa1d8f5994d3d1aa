//! How much one caller may have open, so that nobody can use up the memory or the descriptors that all share.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::access::Caller;
use crate::net::kube_http::ApiError;

/// All callers together get this many times the limit of one.
const CALLERS_AT_THE_LIMIT: usize = 4;
/// Enough to smooth a controller's start, when it opens all its watches at once.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_WAITING: usize = 256;

/// For each caller.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub requests: u32,
    pub streams: u32,
    pub connections: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { requests: 512, streams: 20_000, connections: 1024 }
    }
}

pub struct Quotas {
    pub requests: Quota,
    pub streams: Quota,
    pub connections: Quota,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        Self {
            requests: Quota::new("requests", limits.requests),
            streams: Quota::new("streams", limits.streams),
            connections: Quota::new("connections", limits.connections),
        }
    }
}

pub struct Quota {
    name: &'static str,
    limit: u32,
    all: Arc<Semaphore>,
    shares: Mutex<HashMap<String, Weak<Share>>>,
}

struct Share {
    free: Arc<Semaphore>,
    waiting: Semaphore,
}

/// Counts until it is dropped.
pub struct Place {
    _permits: [OwnedSemaphorePermit; 2],
    _share: Arc<Share>,
}

impl Quota {
    fn new(name: &'static str, limit: u32) -> Self {
        Self {
            name,
            limit,
            all: Arc::new(Semaphore::new(limit as usize * CALLERS_AT_THE_LIMIT)),
            shares: Mutex::default(),
        }
    }

    fn share_of(&self, name: &str) -> Arc<Share> {
        let mut shares = self.shares.lock();
        shares.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            if shares.len() == shares.capacity() {
                shares.retain(|_, share| share.strong_count() > 0);
            }
            let share = Arc::new(Share {
                free: Arc::new(Semaphore::new(self.limit as usize)),
                waiting: Semaphore::new(MAX_WAITING),
            });
            shares.insert(name.to_owned(), Arc::downgrade(&share));
            share
        })
    }

    /// What costs more than the limit takes all of it. Acting as somebody else gains nothing.
    pub async fn take(&self, caller: &Caller, cost: usize) -> Result<Place, ApiError> {
        let (share, cost) =
            (self.share_of(caller.impersonator().unwrap_or(caller.name())), cost.min(self.limit as usize) as u32);
        let refusal = |who: &str| {
            ApiError::busy(format!("{who} too many {0} open; close some, or raise proxy.limits.{0}", self.name))
        };
        let own = match share.free.clone().try_acquire_many_owned(cost) {
            Ok(own) => Some(own),
            Err(_) if let Ok(_turn) = share.waiting.try_acquire() => {
                Box::pin(timeout(QUEUE_TIMEOUT, share.free.clone().acquire_many_owned(cost)))
                    .await
                    .ok()
                    .and_then(Result::ok)
            }
            Err(_) => None,
        };
        let own = own.ok_or_else(|| refusal("you have"))?;
        let shared = self.all.clone().try_acquire_many_owned(cost).map_err(|_| refusal("all callers together have"))?;
        Ok(Place { _permits: [own, shared], _share: share })
    }
}
