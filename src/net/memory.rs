//! The memory budget: one number of bytes, from which every buffer for a caller, member or agent is reserved first.
//!
//! Each piece of work, such as a request, has an [`Account`] in the name of an owner, such as a user.
//!
//! - **Bounded.** The [`Reservation`]s together never exceed the limit.
//! - **Fair.** An owner may hold only about as much as it leaves free. Busy owners therefore tend to equal shares, and
//!   there is room for a new one. This is the "dynamic threshold" of shared-memory switches.
//! - **Reclaimable.** Work that has waited for a second evicts work of an owner who holds more than twice as much.
//! - **Free of deadlock.** Work that holds memory of one [`Class`] waits only for a later class, and no class can take
//!   all that is left. Every wait also has a deadline.

mod allowance;
mod ledger;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

pub use allowance::Allowance;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use self::ledger::{AccountId, Claim, Ledger, Ticket};

/// How long work waits for memory while nothing suggests that any will come.
pub const IDLE_WAIT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long work waits in all, while its owner's other work goes on.
pub const WAIT_TIMEOUT: Duration = Duration::from_mins(1);
/// How long work waits before it evicts even work that is making progress.
const FORCED_EVICTION_TIMEOUT: Duration = Duration::from_secs(5);

/// What memory is for. Whoever holds one class may wait only for a later one.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Class {
    /// What has arrived unasked, such as a request's head. It is in memory already, so nobody waits for this class.
    Arrival,
    /// What makes work faster, or spares it a wait. Work does without it, so nobody waits for this class.
    ReadAhead,
    /// What new work needs in order to run: its flow-control windows and usual buffers.
    Admission,
    /// A small amount for work that is already running.
    Backlog,
    /// One object that is larger than the usual buffers, up to what Kubernetes can store.
    LargeObject,
    /// One object or document that is larger still.
    HugeObject,
}

impl Class {
    const ALL: [Self; 6] =
        [Self::Arrival, Self::ReadAhead, Self::Admission, Self::Backlog, Self::LargeObject, Self::HugeObject];
}

/// The memory did not become free in time.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("your share of this replica's memory is in use; close some requests, or raise memory.budget")]
pub struct Exhausted;

/// A handle to the process's budget.
#[derive(Clone)]
pub struct MemoryBudget(Arc<Mutex<Ledger>>);

/// A handle to the memory of one piece of work.
#[derive(Clone)]
pub struct Account(Arc<OpenAccount>);

struct OpenAccount {
    budget: MemoryBudget,
    id: AccountId,
    evicted: CancellationToken,
    /// The bytes, by class, that return to the budget when the account closes.
    kept: [AtomicUsize; Class::ALL.len()],
    /// The end of the latest period in which the work waited for memory.
    waits_until: Mutex<Option<Instant>>,
}

/// Bytes of the budget, which return to it when this is dropped.
#[must_use]
pub struct Reservation {
    account: Account,
    claim: Claim,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Ledger::new(limit))))
    }

    pub fn limit(&self) -> usize {
        self.0.lock().limit()
    }

    pub fn reserved(&self) -> usize {
        self.0.lock().reserved()
    }

    /// Opens an account. Owners of different kinds need a prefix, so that no user can pose as an agent.
    ///
    /// `evicted` is cancelled to take the memory back. It should close the work's connection, since a reply that
    /// nobody reads sits in that connection's buffers.
    pub fn account(&self, owner: &str, evicted: &CancellationToken) -> Account {
        Account(Arc::new(OpenAccount {
            budget: self.clone(),
            id: self.0.lock().open(owner, evicted.clone(), Instant::now()),
            evicted: evicted.clone(),
            kept: Default::default(),
            waits_until: Mutex::default(),
        }))
    }
}

impl Account {
    /// Reserves `bytes` if the owner's share has room for them now.
    pub fn try_reserve(&self, class: Class, bytes: usize) -> Result<Reservation, Exhausted> {
        let claim = Claim { class, bytes };
        let is_granted = self.ledger().try_grant(&self.0.id, claim);
        if is_granted { Ok(Reservation { account: self.clone(), claim }) } else { Err(Exhausted) }
    }

    /// Like [`try_reserve`](Self::try_reserve), for one whole object, whose size decides the class.
    pub fn try_reserve_object(&self, bytes: usize) -> Result<Reservation, Exhausted> {
        self.try_reserve(allowance::step_for(bytes).0, bytes)
    }

    /// Reserves `bytes`, and waits for room as long as some is likely to come.
    pub async fn reserve(&self, class: Class, bytes: usize) -> Result<Reservation, Exhausted> {
        match self.try_reserve(class, bytes) {
            Ok(reservation) => Ok(reservation),
            // Boxed, since most work never waits.
            Err(Exhausted) => Box::pin(self.wait_for(Claim { class, bytes })).await.inspect_err(|_| {
                metrics::counter!("flagship_memory_refusals_total").increment(1);
            }),
        }
    }

    /// Records that the work has moved data. That makes it the last to be evicted, and its owner's other work wait on.
    pub fn mark_active(&self) {
        self.ledger().mark_active(&self.0.id, Instant::now());
    }

    /// Whether any work of the owner has just moved data, and so may soon give back what it holds.
    pub fn is_owner_active(&self) -> bool {
        self.ledger().is_owner_active(&self.0.id, Instant::now())
    }

    pub fn owner(&self) -> &str {
        &self.0.id.owner
    }

    /// How many accounts the owner has open, this one included.
    pub fn owner_accounts(&self) -> usize {
        self.ledger().account_count(&self.0.id)
    }

    /// Whether the work has had to wait for memory since `start`, in which case its slowness may be ours.
    pub fn has_waited_since(&self, start: Instant) -> bool {
        self.0.waits_until.lock().is_some_and(|until| until > start)
    }

    /// Completes when the work has to end, so that another owner can have its memory.
    pub async fn evicted(&self) {
        self.0.evicted.cancelled().await;
    }

    /// Ends the work, as the budget does to take its memory back.
    pub fn evict(&self) {
        self.0.evicted.cancel();
    }

    /// Completes when any work of the owner has to wait for memory. Whatever only saves time should then be dropped.
    pub async fn contended(&self) {
        let contention = self.ledger().contention(&self.0.id);
        contention.cancelled().await;
    }

    async fn wait_for(&self, claim: Claim) -> Result<Reservation, Exhausted> {
        let started = Instant::now();
        let (sender, mut granted) = oneshot::channel();
        let ticket = self.ledger().enqueue(&self.0.id, claim, sender).ok_or(Exhausted)?;
        let mut waiting = Waiting { account: self, claim, ticket: Some(ticket) };
        loop {
            *self.0.waits_until.lock() = Some(Instant::now() + IDLE_WAIT_TIMEOUT);
            if timeout(IDLE_WAIT_TIMEOUT, &mut granted).await.is_ok() {
                break;
            }
            let now = Instant::now();
            let mut ledger = self.ledger();
            let is_forced = now - started >= FORCED_EVICTION_TIMEOUT;
            let may_come = ledger.reclaim(&self.0.id, claim, is_forced, now) || ledger.is_owner_active(&self.0.id, now);
            if !may_come || now - started >= WAIT_TIMEOUT {
                return Err(Exhausted);
            }
        }
        waiting.ticket = None;
        Ok(Reservation { account: self.clone(), claim })
    }

    fn ledger(&self) -> parking_lot::MutexGuard<'_, Ledger> {
        self.0.budget.0.lock()
    }
}

impl Drop for OpenAccount {
    fn drop(&mut self) {
        let mut ledger = self.budget.0.lock();
        for (class, kept) in Class::ALL.into_iter().zip(&mut self.kept) {
            ledger.release(&self.id, Claim { class, bytes: *kept.get_mut() });
        }
        ledger.close(&self.id);
    }
}

/// A claim in the queue. Dropping it withdraws the claim, or returns the memory if that has been granted meanwhile.
struct Waiting<'a> {
    account: &'a Account,
    claim: Claim,
    ticket: Option<Ticket>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.account.ledger().withdraw(&self.account.0.id, self.claim, ticket);
        }
    }
}

impl Reservation {
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// Holds the bytes until the last handle to the account is gone.
    pub fn keep(mut self) {
        self.account.0.kept[self.claim.class as usize].fetch_add(std::mem::take(&mut self.claim.bytes), Relaxed);
    }

    /// Moves up to `bytes` to a reservation of their own.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.claim.bytes);
        self.claim.bytes -= bytes;
        Self { account: self.account.clone(), claim: Claim { bytes, ..self.claim } }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.claim.bytes > 0 {
            self.account.ledger().release(&self.account.0.id, self.claim);
        }
    }
}

/// An account that nothing limits, for tests of other things.
#[cfg(any(test, fuzzing))]
pub fn unlimited() -> Account {
    MemoryBudget::new(usize::MAX / 16).account("", &CancellationToken::new())
}
