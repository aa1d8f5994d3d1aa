//! The memory of a buffer whose size the other side decides.

use super::{Account, Class, Exhausted, Reservation, ledger::Claim};

/// The least that an allowance grows by, so that a buffer which grows slowly seldom asks.
const MIN_GROWTH_BYTES: usize = 16 << 10;
/// What a buffer that has to wait asks for in all, which is enough to finish with: two copies of a usual object, of one
/// that Kubernetes can store, or of the largest that flagship reads.
const STEPS: [(Class, usize); 3] =
    [(Class::Backlog, 256 << 10), (Class::LargeObject, 4608 << 10), (Class::HugeObject, 34 << 20)];

/// The class of a buffer of this size, and what one that has to wait asks for.
pub(super) fn step_for(bytes: usize) -> (Class, usize) {
    STEPS.into_iter().find(|&(_, step)| step >= bytes).unwrap_or((Class::HugeObject, bytes + bytes / 4))
}

/// Bytes that grow and shrink with a buffer, and return to the budget when this is dropped.
///
/// While there is room, it takes only what is needed. Otherwise it waits for a whole step at once, since buffers that
/// each waited for a little more would hold all the memory between them and never finish.
#[must_use]
pub struct Allowance {
    account: Account,
    /// The bytes that were reserved for this buffer when its work was admitted.
    prepaid: usize,
    /// The bytes beyond those, by class.
    held: [usize; Class::ALL.len()],
}

impl Allowance {
    pub fn new(account: &Account, prepaid: usize) -> Self {
        Self { account: account.clone(), prepaid, held: Default::default() }
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    fn bytes(&self) -> usize {
        self.prepaid + self.held.iter().sum::<usize>()
    }

    /// Grows to at least `bytes` if there is room to spare.
    pub fn try_cover(&mut self, bytes: usize) -> Result<(), Exhausted> {
        let missing = bytes.saturating_sub(self.bytes());
        if missing > 0 {
            self.absorb(self.account.try_reserve(Class::ReadAhead, missing.max(MIN_GROWTH_BYTES))?);
        }
        Ok(())
    }

    /// Grows to at least `bytes`, and waits for room if it must.
    pub async fn cover(&mut self, bytes: usize) -> Result<(), Exhausted> {
        if self.try_cover(bytes).is_err() {
            let (class, step) = step_for(bytes);
            let reservation = self.account.reserve(class, step - self.bytes()).await?;
            self.absorb(reservation);
        }
        Ok(())
    }

    /// Moves up to `bytes` to an allowance of their own, for a copy that goes its own way. Prepaid bytes stay.
    pub fn split(&mut self, mut bytes: usize) -> Self {
        let mut part = Self::new(&self.account, 0);
        // The latest class first, so that a buffer which goes on holds none of what it may have to wait for.
        for (own, moved) in self.held.iter_mut().zip(&mut part.held).rev() {
            *moved = bytes.min(*own);
            *own -= *moved;
            bytes -= *moved;
        }
        part
    }

    /// Returns whatever exceeds `bytes` to the budget.
    pub fn shrink_to(&mut self, bytes: usize) {
        let excess = self.bytes().saturating_sub(bytes.max(self.prepaid));
        if excess > 0 {
            drop(self.split(excess));
        }
    }

    fn absorb(&mut self, mut reservation: Reservation) {
        self.held[reservation.claim.class as usize] += std::mem::take(&mut reservation.claim.bytes);
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        for (class, bytes) in Class::ALL.into_iter().zip(self.held).filter(|&(_, bytes)| bytes > 0) {
            self.account.ledger().release(&self.account.0.id, Claim { class, bytes });
        }
    }
}
