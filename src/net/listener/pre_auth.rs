//! Connections whose peer has not been authorized yet.
//!
//! When there are too many, the oldest is closed: a flood then costs a bounded amount, and cannot keep out a client
//! that shows its credential promptly. One that is not authorized in time is closed too.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::net::memory::{Account, Class, Exhausted, MemoryBudget, Reservation};

/// The memory of one connection's TLS and HTTP state.
const CONNECTION_BYTES: usize = 64 << 10;
/// How long a connection may stay without being authorized.
const PRE_AUTH_TIMEOUT: Duration = Duration::from_secs(45);
/// How many connections may wait for authorization even when the budget is full, so that a new caller gets to claim a
/// share of it.
const MIN_WAITING: usize = 32;

/// What one listener allows those who are not authorized.
#[derive(Clone)]
pub struct PreAuthLimits {
    pub budget: MemoryBudget,
    pub max_connections: usize,
    /// How much is read from each. No buffer of a stranger's can grow far past it, whatever the protocol allows.
    pub max_bytes: usize,
}

/// Why a connection has to close.
#[derive(Debug, thiserror::Error)]
pub enum Revoked {
    #[error("others need its place or its memory")]
    Evicted,
    #[error("it was not authorized within {PRE_AUTH_TIMEOUT:?}")]
    NotAuthorized,
}

/// The connections of one listener that are not authorized.
pub struct PreAuthLimiter {
    limits: PreAuthLimits,
    /// The owner of their memory.
    owner: String,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    next_id: u64,
    /// What evicts each one, and its memory, oldest first.
    places: BTreeMap<u64, (CancellationToken, Option<Reservation>)>,
}

/// A place among those who are not authorized, until this is dropped.
pub struct PreAuthPlace {
    limiter: Arc<PreAuthLimiter>,
    id: u64,
}

/// One connection's right to stay open.
pub struct ConnectionPermit {
    place: PreAuthPlace,
    deadline: Instant,
    /// The account of everybody who is not authorized.
    stranger: Account,
    /// The account of whoever was first authorized on the connection.
    owner: OnceLock<Account>,
    pub(super) authorized: CancellationToken,
    evicted: CancellationToken,
}

impl PreAuthLimiter {
    pub fn new(limits: PreAuthLimits, address: SocketAddr) -> Arc<Self> {
        Arc::new(Self { limits, owner: format!("unauthorized:{address}"), waiting: Mutex::default() })
    }

    /// A permit for a new connection.
    pub fn acquire(self: &Arc<Self>) -> Arc<ConnectionPermit> {
        let evicted = CancellationToken::new();
        let stranger = self.limits.budget.account(&self.owner, &evicted);
        Arc::new(ConnectionPermit {
            place: self.enter(&stranger, CONNECTION_BYTES + self.limits.max_bytes, &evicted),
            deadline: Instant::now() + PRE_AUTH_TIMEOUT,
            stranger,
            owner: OnceLock::new(),
            authorized: CancellationToken::new(),
            evicted,
        })
    }

    /// Takes a place, and evicts the oldest holders until there is room for it.
    fn enter(self: &Arc<Self>, account: &Account, bytes: usize, evicted: &CancellationToken) -> PreAuthPlace {
        let mut waiting = self.waiting.lock();
        let memory = loop {
            let memory = account.try_reserve(Class::Admission, bytes).ok();
            let count = waiting.places.len();
            if count < self.limits.max_connections && (memory.is_some() || count < MIN_WAITING) {
                break memory;
            }
            match waiting.places.pop_first() {
                Some((_, (oldest, _))) => oldest.cancel(),
                None => break memory,
            }
        };
        waiting.next_id += 1;
        let id = waiting.next_id;
        waiting.places.insert(id, (evicted.clone(), memory));
        PreAuthPlace { limiter: self.clone(), id }
    }
}

impl PreAuthPlace {
    fn leave(&self) {
        self.limiter.waiting.lock().places.remove(&self.id);
    }
}

impl Drop for PreAuthPlace {
    fn drop(&mut self) {
        self.leave();
    }
}

impl ConnectionPermit {
    /// Gives the connection a lasting place at `owner`'s expense, unless it has one.
    pub async fn authorize(&self, owner: &str) -> Result<(), Exhausted> {
        if self.is_authorized() {
            return Ok(());
        }
        let account = self.open_account(owner);
        account.reserve(Class::Admission, CONNECTION_BYTES).await?.keep();
        self.owner.get_or_init(|| account);
        self.place.leave();
        self.authorized.cancel();
        Ok(())
    }

    pub fn is_authorized(&self) -> bool {
        self.owner.get().is_some()
    }

    /// Whoever was first authorized on the connection.
    pub fn owner(&self) -> Option<&str> {
        self.owner.get().map(Account::owner)
    }

    /// The account that pays for the connection now.
    pub fn account(&self) -> &Account {
        self.owner.get().unwrap_or(&self.stranger)
    }

    /// A new account for work on this connection. Evicting it closes the connection.
    pub fn open_account(&self, owner: &str) -> Account {
        self.place.limiter.limits.budget.account(owner, &self.evicted)
    }

    /// Counts one RPC on a connection that is not authorized against the limit. If it is evicted, the connection
    /// closes. `None` once the connection is authorized.
    pub fn for_call(&self) -> Option<PreAuthPlace> {
        (!self.is_authorized()).then(|| self.place.limiter.enter(&self.stranger, 0, &self.evicted))
    }

    pub(super) fn max_pre_auth_bytes(&self) -> usize {
        self.place.limiter.limits.max_bytes
    }

    /// Completes when the connection has to close at once.
    pub async fn revoked(&self) -> Revoked {
        let expired = async {
            sleep_until(self.deadline).await;
            if self.is_authorized() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            () = self.evicted.cancelled() => Revoked::Evicted,
            () = expired => Revoked::NotAuthorized,
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use futures::FutureExt;

    use super::*;

    pub fn limiter(max_connections: usize, max_bytes: usize) -> Arc<PreAuthLimiter> {
        let limits = PreAuthLimits { budget: MemoryBudget::new(256 << 20), max_connections, max_bytes };
        PreAuthLimiter::new(limits, ([127, 0, 0, 1], 1).into())
    }

    fn is_revoked(permit: &Arc<ConnectionPermit>) -> bool {
        permit.evicted.is_cancelled()
    }

    #[tokio::test]
    async fn the_oldest_that_still_waits_is_evicted() {
        let limiter = limiter(2, 0);
        let authorized = limiter.acquire();
        let oldest = limiter.acquire();
        authorized.authorize("user").await.unwrap();
        let permits = [authorized, oldest, limiter.acquire(), limiter.acquire()];
        assert_eq!(permits.each_ref().map(is_revoked), [false, true, false, false]);
        let _calls = [permits[0].for_call(), permits[3].for_call()];
        assert_eq!(permits.each_ref().map(is_revoked), [false, true, true, false]);
    }

    #[tokio::test]
    async fn strangers_together_get_one_share_of_the_budget() {
        let limiter = limiter(4096, (1 << 20) - CONNECTION_BYTES);
        let permits: Vec<_> = (0..200).map(|_| limiter.acquire()).collect();
        assert_eq!(permits.iter().position(|permit| !is_revoked(permit)), Some(200 - 128));
        drop(permits);
        assert_eq!(limiter.limits.budget.reserved(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_authorized_connection_may_stay() {
        let limiter = limiter(2, 0);
        let permits = [limiter.acquire(), limiter.acquire()];
        permits[0].authorize("user").await.unwrap();
        assert!(matches!(permits[1].revoked().await, Revoked::NotAuthorized));
        assert!(permits[0].revoked().now_or_never().is_none());
    }
}
