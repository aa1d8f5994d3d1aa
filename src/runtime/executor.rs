//! The runtime of the workers, which do everything that the [control plane](super::control) does not.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{
    net::load::AwaitedReply,
    util::config::{Invalid, require},
};

/// How long a busy worker lets work gather, and how many replies have to be awaited for it to count as busy.
const GATHERING: Duration = Duration::from_millis(1);
const MIN_AWAITED_REPLIES: usize = 8;
/// A worker that has rested for this long is not busy, however many replies are awaited.
const MAX_BUSY_REST: Duration = Duration::from_millis(5);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeConfig {
    /// Not the node's cores: a request passes through several tasks, and each handover between threads costs a wake-up.
    pub threads: usize,
}

impl Default for RuntimeConfig {
    fn default() -> Self {
        Self { threads: 1 }
    }
}

impl RuntimeConfig {
    pub fn validate(&self) -> Result<(), Invalid> {
        require((1..=256).contains(&self.threads), "runtime.threads", "must be from 1 to 256")
    }

    pub fn block_on<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(self.threads)
            .on_thread_park(let_work_gather)
            .enable_all()
            .build()?;
        let outcome = runtime.block_on(work);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}

/// Pauses a worker that has run out of work but is about to get more. Waking up for each packet costs more than handling
/// it, and requests that arrive together share their writes. Network cards moderate their interrupts for the same reason.
fn let_work_gather() {
    thread_local! {
        static LAST_PARKED: Cell<Instant> = Cell::new(Instant::now());
    }
    let since_last = LAST_PARKED.replace(Instant::now()).elapsed();
    if AwaitedReply::count() >= MIN_AWAITED_REPLIES && since_last < MAX_BUSY_REST {
        std::thread::sleep(GATHERING);
    }
}
