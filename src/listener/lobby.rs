//! Connections that have not shown a credential yet. When there are too many, the oldest is closed: a flood then costs a
//! bounded number of descriptors, and cannot keep out a client that shows its credential promptly.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Rationed;

#[derive(Clone)]
pub struct Lobby {
    capacity: usize,
    /// How many have ever entered, and those that are still here.
    guests: Arc<Mutex<(u64, BTreeMap<u64, CancellationToken>)>>,
}

pub struct Guest {
    lobby: Lobby,
    number: u64,
    admitted: CancellationToken,
    pub evicted: CancellationToken,
}

impl Lobby {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, guests: Arc::default() }
    }

    pub fn enter(&self) -> Guest {
        self.seat(CancellationToken::new())
    }

    fn seat(&self, evicted: CancellationToken) -> Guest {
        let mut guests = self.guests.lock();
        let (count, waiting) = &mut *guests;
        *count += 1;
        waiting.insert(*count, evicted.clone());
        if waiting.len() > self.capacity {
            waiting.pop_first().into_iter().for_each(|(_, oldest)| oldest.cancel());
        }
        Guest { lobby: self.clone(), number: *count, admitted: CancellationToken::new(), evicted }
    }
}

impl Guest {
    /// From now on it is never evicted.
    pub fn leave(&self) {
        if !self.admitted.is_cancelled() {
            self.admitted.cancel();
            self.lobby.guests.lock().1.remove(&self.number);
        }
    }

    /// A further place, for a call on a connection that is still here. Losing it evicts the connection.
    pub fn companion(&self) -> Option<Self> {
        (!self.admitted.is_cancelled()).then(|| self.lobby.seat(self.evicted.clone()))
    }

    pub fn ration<T>(&self, io: T) -> Rationed<T> {
        Rationed::new(io, self.admitted.clone())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.leave();
    }
}

#[test]
fn the_oldest_that_still_waits_is_evicted() {
    let lobby = Lobby::new(2);
    let (admitted, oldest) = (lobby.enter(), lobby.enter());
    admitted.leave();
    let guests = [admitted, oldest, lobby.enter(), lobby.enter()];
    assert_eq!(guests.each_ref().map(|guest| guest.evicted.is_cancelled()), [false, true, false, false]);
    let _calls = [guests[0].companion(), guests[3].companion()];
    assert_eq!(guests.each_ref().map(|guest| guest.evicted.is_cancelled()), [false, true, true, false]);
}
