//! Who holds how much of the budget, who waits, and the rules that decide between them. Nothing here waits.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use tokio::{sync::oneshot, time::Instant};

use tokio_util::sync::CancellationToken;

use super::{Class, IDLE_WAIT_TIMEOUT};

/// How many times the free memory an owner may hold in all, and still get more than it needs for small work.
const MAX_TOTAL_FACTOR: usize = 7;
/// How many times more than a waiting owner another must hold to be evicted. The gap keeps two from taking turns.
const EVICTION_FACTOR: usize = 2;

/// An amount of one class.
#[derive(Clone, Copy)]
pub struct Claim {
    pub class: Class,
    pub bytes: usize,
}

pub struct AccountId {
    pub owner: Arc<str>,
    number: u64,
}

/// A claim's place in its queue. Small claims go first, so that a GET does not wait behind its owner's lists.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct Ticket {
    bytes: usize,
    number: u64,
}

pub struct Ledger {
    limit: usize,
    free: usize,
    last_number: u64,
    /// The owners that have an open account.
    owners: HashMap<Arc<str>, Owner>,
    /// The owners that may have a claim in a queue.
    waiting: HashSet<Arc<str>>,
}

#[derive(Default)]
struct Owner {
    /// Bytes by class.
    held: [usize; Class::ALL.len()],
    queues: [BTreeMap<Ticket, QueuedClaim>; Class::ALL.len()],
    accounts: HashMap<u64, AccountState>,
    last_active: Option<Instant>,
    /// Cancelled when the next claim is queued.
    contention: Option<CancellationToken>,
}

struct QueuedClaim {
    account: u64,
    granted: oneshot::Sender<()>,
}

struct AccountState {
    held: usize,
    last_active: Instant,
    evicted: CancellationToken,
}

impl Ledger {
    pub fn new(limit: usize) -> Self {
        Self { limit, free: limit, last_number: 0, owners: HashMap::new(), waiting: HashSet::new() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn reserved(&self) -> usize {
        self.limit - self.free
    }

    #[cfg(test)]
    pub fn owner_count(&self) -> usize {
        self.owners.len().max(self.waiting.len())
    }

    pub fn open(&mut self, owner: &str, evicted: CancellationToken, now: Instant) -> AccountId {
        let owner = self.owners.get_key_value(owner).map_or_else(|| owner.into(), |(name, _)| name.clone());
        let number = self.next_number();
        let account = AccountState { held: 0, last_active: now, evicted };
        self.owners.entry(owner.clone()).or_default().accounts.insert(number, account);
        AccountId { owner, number }
    }

    /// Closes an account, which holds nothing by now, since reservations keep theirs open.
    pub fn close(&mut self, id: &AccountId) {
        let Some(owner) = self.owners.get_mut(&id.owner) else { return };
        owner.accounts.remove(&id.number);
        if owner.accounts.is_empty() {
            self.owners.remove(&id.owner);
            self.waiting.remove(&id.owner);
        }
    }

    pub fn try_grant(&mut self, id: &AccountId, claim: Claim) -> bool {
        self.owners.get_mut(&id.owner).is_some_and(|owner| owner.try_take(id.number, claim, &mut self.free))
    }

    fn can_ever_grant(&self, claim: Claim) -> bool {
        Owner::default().may_take(claim, self.limit)
    }

    pub fn release(&mut self, id: &AccountId, claim: Claim) {
        if claim.bytes == 0 {
            return;
        }
        let Some(owner) = self.owners.get_mut(&id.owner) else { return };
        owner.held[claim.class as usize] -= claim.bytes;
        if let Some(account) = owner.accounts.get_mut(&id.number) {
            account.held -= claim.bytes;
        }
        self.free += claim.bytes;
        self.serve_queues();
    }

    /// Queues `claim`, unless it could never be granted. `granted` fires once the account holds it.
    pub fn enqueue(&mut self, id: &AccountId, claim: Claim, granted: oneshot::Sender<()>) -> Option<Ticket> {
        if !self.can_ever_grant(claim) {
            return None;
        }
        let ticket = Ticket { bytes: claim.bytes, number: self.next_number() };
        let owner = self.owners.get_mut(&id.owner)?;
        owner.queues[claim.class as usize].insert(ticket, QueuedClaim { account: id.number, granted });
        if let Some(contention) = owner.contention.take() {
            contention.cancel();
        }
        self.waiting.insert(id.owner.clone());
        self.serve_queues();
        Some(ticket)
    }

    /// Takes a claim out of its queue, or releases it if it has been granted.
    pub fn withdraw(&mut self, id: &AccountId, claim: Claim, ticket: Ticket) {
        let Some(owner) = self.owners.get_mut(&id.owner) else { return };
        if owner.queues[claim.class as usize].remove(&ticket).is_none() {
            self.release(id, claim);
        }
    }

    pub fn mark_active(&mut self, id: &AccountId, now: Instant) {
        let Some(owner) = self.owners.get_mut(&id.owner) else { return };
        owner.last_active = Some(now);
        if let Some(account) = owner.accounts.get_mut(&id.number) {
            account.last_active = now;
        }
    }

    /// A token that is cancelled once the owner has a claim in a queue.
    pub fn contention(&mut self, id: &AccountId) -> CancellationToken {
        match self.owners.get_mut(&id.owner).filter(|owner| owner.queue_length() == 0) {
            Some(owner) => owner.contention.get_or_insert_default().clone(),
            None => {
                let already = CancellationToken::new();
                already.cancel();
                already
            }
        }
    }

    pub fn account_count(&self, id: &AccountId) -> usize {
        self.owners.get(&id.owner).map_or(0, |owner| owner.accounts.len())
    }

    pub fn is_owner_active(&self, id: &AccountId, now: Instant) -> bool {
        self.owners.get(&id.owner).and_then(|owner| owner.last_active).is_some_and(|at| is_recent(at, now))
    }

    /// Makes room for a waiting `claim` at the cost of the owner who holds the most, if that is far more than the
    /// claimant would hold. Work that is making progress is spared unless `is_forced`. Returns whether there is such an
    /// owner.
    pub fn reclaim(&mut self, id: &AccountId, claim: Claim, is_forced: bool, now: Instant) -> bool {
        let share = self.owners.get(&id.owner).map_or(0, Owner::total) + claim.bytes;
        let largest = self.owners.values_mut().max_by_key(|owner| owner.total());
        let Some(largest) = largest.filter(|owner| owner.total() > EVICTION_FACTOR * share) else { return false };

        let excess = largest.total() - EVICTION_FACTOR * share;
        let mut wanted = (share + claim.bytes).saturating_sub(self.free).clamp(1, excess);
        let mut candidates: Vec<_> = largest.accounts.values_mut().filter(|account| account.held > 0).collect();
        candidates.retain(|account| is_forced || !is_recent(account.last_active, now));
        candidates.sort_by_key(|account| {
            (!account.evicted.is_cancelled(), is_recent(account.last_active, now), Reverse(account.held))
        });
        for account in candidates {
            if !account.evicted.is_cancelled() {
                metrics::counter!("flagship_memory_evictions_total").increment(1);
                account.evicted.cancel();
            }
            wanted = wanted.saturating_sub(account.held);
            if wanted == 0 {
                break;
            }
        }
        true
    }

    /// Grants the queued claims that fit, to the owners who hold the least first.
    fn serve_queues(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let mut names: Vec<_> = self.waiting.iter().cloned().collect();
        names.sort_by_cached_key(|name| self.owners.get(name).map(Owner::total));
        for name in names {
            let Some(owner) = self.owners.get_mut(&name) else { continue };
            owner.serve_queues(&mut self.free);
            if owner.queue_length() == 0 {
                self.waiting.remove(&name);
            }
        }
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

impl Owner {
    fn total(&self) -> usize {
        self.held.iter().sum()
    }

    fn queue_length(&self) -> usize {
        self.queues.iter().map(BTreeMap::len).sum()
    }

    /// The rule of fairness: in each class, an owner holds about as much as it leaves free.
    fn may_take(&self, claim: Claim, free: usize) -> bool {
        let Some(left) = free.checked_sub(claim.bytes) else { return false };
        let held = self.held[claim.class as usize] + claim.bytes;
        let is_modest = self.total() + claim.bytes <= left.saturating_mul(MAX_TOTAL_FACTOR);
        match claim.class {
            _ if claim.bytes == 0 => true,
            // An owner who holds much can still ask for a little, if only to be told to wait.
            Class::Arrival => held <= left / if is_modest { 2 } else { 16 },
            Class::ReadAhead => is_modest && held <= left / 2,
            // So a member that stalls in the middle of large objects leaves its readers their other members.
            Class::Admission | Class::Backlog => held <= left,
            Class::LargeObject => is_modest && held <= left,
            // These come last, when little may be left, and there is no later class to leave room for.
            Class::HugeObject => is_modest && held / 2 <= left,
        }
    }

    fn try_take(&mut self, account: u64, claim: Claim, free: &mut usize) -> bool {
        let may_take = self.may_take(claim, *free);
        let Some(account) = self.accounts.get_mut(&account).filter(|_| may_take) else { return false };
        account.held += claim.bytes;
        self.held[claim.class as usize] += claim.bytes;
        *free -= claim.bytes;
        true
    }

    fn serve_queues(&mut self, free: &mut usize) {
        // Work that is furthest along frees memory soonest.
        for class in Class::ALL.into_iter().rev() {
            while let Some((ticket, queued)) = self.queues[class as usize].first_key_value() {
                let claim = Claim { class, bytes: ticket.bytes };
                if !self.try_take(queued.account, claim, free) {
                    break;
                }
                if let Some((_, queued)) = self.queues[class as usize].pop_first() {
                    // If the claimant is gone, its withdrawal releases the memory.
                    let _ = queued.granted.send(());
                }
            }
        }
    }
}

fn is_recent(at: Instant, now: Instant) -> bool {
    now - at < IDLE_WAIT_TIMEOUT
}
