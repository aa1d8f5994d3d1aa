//! The runtime of the workers, which do everything that the [control plane](super::control) does not.

use std::{
    cell::Cell,
    convert::Infallible,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{runtime::Builder, sync::oneshot};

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

    /// Runs `work` on the calling thread, and the tasks that it spawns on the workers.
    pub fn block_on<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        // The multi-thread scheduler runs a woken task next, so each request would be written to its member alone. The
        // other one takes tasks in order, and requests that arrive together share one write.
        let mut builder = if self.threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let runtime = builder.worker_threads(self.threads).on_thread_park(let_work_gather).enable_all().build()?;
        let handle = runtime.handle().clone();
        let (_running, finished) = oneshot::channel::<Infallible>();
        // The only worker, or else an idle owner of the runtime. Nobody joins it, so nothing that hangs holds up the exit.
        std::thread::Builder::new().name("worker".to_owned()).spawn(move || runtime.block_on(finished))?;
        handle.block_on(work)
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

#[test]
fn one_worker_takes_tasks_in_the_order_in_which_they_became_ready() {
    let (sender, ran) = std::sync::mpsc::channel();
    let spawn_three = async move {
        let sends = [1, 2, 3].map(|number| (sender.clone(), number));
        futures::future::join_all(sends.map(|(sender, number)| tokio::spawn(async move { sender.send(number) }))).await
    };
    RuntimeConfig::default().block_on(async { Ok(tokio::spawn(spawn_three).await?) }).unwrap();
    assert_eq!(Vec::from_iter(ran), [1, 2, 3]);
}

#[test]
fn tasks_run_while_the_calling_thread_blocks() {
    for threads in [1, 2] {
        let (sender, done) = std::sync::mpsc::channel();
        let block = async {
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(1)).await;
                sender.send(())
            });
            Ok(done.recv_timeout(Duration::from_mins(1))?)
        };
        RuntimeConfig { threads }.block_on(block).unwrap();
    }
}
