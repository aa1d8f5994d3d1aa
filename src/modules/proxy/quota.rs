//! How much one caller may have open, so that nobody can use up the descriptors that all share, or flood the members.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use super::access::Caller;
use crate::net::{
    kube_http::ApiError,
    memory::{Account, WAIT_TIMEOUT},
};

/// The limit of all callers together, as a multiple of one caller's.
const TOTAL_LIMIT_FACTOR: usize = 4;
/// The share of their own limit that a caller has even when all callers together are at theirs.
const GUARANTEED_SHARE: usize = 32;
/// The share of their own limit that a caller's costly requests leave to those that cost one unit.
const RESERVED_SHARE: u32 = 16;
/// How long a request waits for quota: enough to smooth a controller's start, when it opens all its watches at once.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(1);
/// How many of one caller's requests may wait for quota.
const MAX_WAITING_REQUESTS: usize = 256;

/// How much each caller may have open: the settings under `proxy.limits`.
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

/// One quota for each of the [`Limits`].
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

/// One limit, enforced for each caller and for all together.
pub struct Quota {
    name: &'static str,
    limit: u32,
    all: Arc<Semaphore>,
    shares: Mutex<HashMap<String, Weak<CallerShare>>>,
}

/// One caller's part of a quota. It exists while they hold or wait for any of it.
struct CallerShare {
    free: Arc<Semaphore>,
    /// What requests that cost several units may take of that.
    free_for_costly: Arc<Semaphore>,
    waiting: Semaphore,
}

/// Units of a quota, which are returned when this is dropped.
pub struct QuotaPermit {
    _own: OwnedSemaphorePermit,
    _costly: Option<OwnedSemaphorePermit>,
    _total: Option<OwnedSemaphorePermit>,
    _share: Arc<CallerShare>,
}

impl CallerShare {
    /// Takes `cost` from one of this share's semaphores.
    async fn take(
        &self,
        from: &Arc<Semaphore>,
        cost: u32,
        may_come: impl Fn() -> bool,
    ) -> Option<OwnedSemaphorePermit> {
        match from.clone().try_acquire_many_owned(cost) {
            Ok(permit) => Some(permit),
            Err(_) if let Ok(_waiting) = self.waiting.try_acquire() => Box::pin(wait_for(from, cost, may_come)).await,
            Err(_) => None,
        }
    }
}

async fn wait_for(from: &Arc<Semaphore>, cost: u32, may_come: impl Fn() -> bool) -> Option<OwnedSemaphorePermit> {
    let started = Instant::now();
    let mut acquired = pin!(from.clone().acquire_many_owned(cost));
    loop {
        match timeout(QUEUE_TIMEOUT, &mut acquired).await {
            Err(_) if may_come() && started.elapsed() < WAIT_TIMEOUT => {}
            acquired => return acquired.ok()?.ok(),
        }
    }
}

impl Quota {
    fn new(name: &'static str, limit: u32) -> Self {
        Self {
            name,
            limit,
            all: Arc::new(Semaphore::new(limit as usize * TOTAL_LIMIT_FACTOR)),
            shares: Mutex::default(),
        }
    }

    fn costly_limit(&self) -> u32 {
        self.limit - self.limit / RESERVED_SHARE
    }

    fn share_of(&self, name: &str) -> Arc<CallerShare> {
        let mut shares = self.shares.lock();
        shares.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            if shares.len() == shares.capacity() {
                shares.retain(|_, share| share.strong_count() > 0);
            }
            let share = Arc::new(CallerShare {
                free: Arc::new(Semaphore::new(self.limit as usize)),
                free_for_costly: Arc::new(Semaphore::new(self.costly_limit() as usize)),
                waiting: Semaphore::new(MAX_WAITING_REQUESTS),
            });
            shares.insert(name.to_owned(), Arc::downgrade(&share));
            share
        })
    }

    /// Acquires `cost` units, capped at one caller's limit. Waits up to [`QUEUE_TIMEOUT`], then returns 429.
    pub async fn acquire(&self, caller: &Caller, cost: usize) -> Result<QuotaPermit, ApiError> {
        self.acquire_while(caller, cost, || false).await
    }

    /// Like [`acquire`](Self::acquire), but waits on while the caller's other requests make progress, as they will soon
    /// return their units.
    pub async fn acquire_in_turn(
        &self,
        caller: &Caller,
        cost: usize,
        account: &Account,
    ) -> Result<QuotaPermit, ApiError> {
        self.acquire_while(caller, cost, || account.is_owner_active()).await
    }

    async fn acquire_while(
        &self,
        caller: &Caller,
        cost: usize,
        may_come: impl Fn() -> bool,
    ) -> Result<QuotaPermit, ApiError> {
        let share = self.share_of(caller.payer());
        let cost = cost.min(self.limit as usize) as u32;
        let refusal = |who: &str| {
            ApiError::busy(format!("{who} too many {0} open; close some, or raise proxy.limits.{0}", self.name))
        };
        let mut costly = None;
        if cost > 1 {
            let taken = share.take(&share.free_for_costly, cost.min(self.costly_limit()), &may_come).await;
            costly = Some(taken.ok_or_else(|| refusal("you have"))?);
        }
        let own = share.take(&share.free, cost, &may_come).await.ok_or_else(|| refusal("you have"))?;
        let total = self.all.clone().try_acquire_many_owned(cost).ok();
        let held = self.limit as usize - share.free.available_permits();
        if total.is_none() && held > self.limit as usize / GUARANTEED_SHARE {
            return Err(refusal("all callers together have"));
        }
        Ok(QuotaPermit { _own: own, _costly: costly, _total: total, _share: share })
    }
}

#[tokio::test(start_paused = true)]
async fn lists_that_use_up_a_callers_limit_leave_room_for_a_get() {
    let quota = Quota::new("requests", Limits::default().requests);
    let mut lists = Vec::new();
    while let Ok(permit) = quota.acquire(&Caller::Owner, 64).await {
        lists.push(permit);
    }
    assert_eq!(lists.len(), 7);
    let (list, get) = tokio::join!(quota.acquire(&Caller::Owner, 64), quota.acquire(&Caller::Owner, 1));
    assert!(list.is_err() && get.is_ok());
}
