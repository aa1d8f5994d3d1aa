//! The control plane's own thread, on which probes, metrics and the Lease are served however busy the workers are.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long the workers may stand still before the process counts as dead.
const STALL_TIMEOUT: Duration = Duration::from_mins(1);

/// A handle to the control plane's runtime, which lasts as long as the process.
#[derive(Clone)]
pub struct ControlPlane {
    pub(super) runtime: Handle,
    pub(super) workers: Handle,
    last_heartbeat: Arc<Mutex<Instant>>,
}

impl ControlPlane {
    /// Starts the thread. The caller's runtime is that of the workers.
    pub fn start() -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let control = Self {
            runtime: runtime.handle().clone(),
            workers: Handle::current(),
            last_heartbeat: Arc::new(Mutex::new(Instant::now())),
        };
        let run = move || runtime.block_on(std::future::pending::<()>());
        std::thread::Builder::new().name("control".to_owned()).spawn(run)?;
        tokio::spawn(beat(control.last_heartbeat.clone()));
        Ok(control)
    }

    /// Runs `work` on the thread, so that the sockets and tasks that it makes belong there too.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = anyhow::Result<T>> + Send + 'static,
    ) -> anyhow::Result<T> {
        self.runtime.spawn(work).await?
    }

    /// Whether the workers are stuck. This thread must not then keep the process alive, or in the lead.
    pub fn have_workers_stalled(&self) -> bool {
        self.last_heartbeat.lock().elapsed() >= STALL_TIMEOUT
    }
}

async fn beat(last_heartbeat: Arc<Mutex<Instant>>) -> Infallible {
    loop {
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        *last_heartbeat.lock() = Instant::now();
    }
}

#[tokio::test]
async fn the_control_plane_runs_while_the_workers_are_blocked() {
    let control = ControlPlane::start().unwrap();
    let (sender, done) = std::sync::mpsc::channel();
    control.runtime.spawn(async move {
        tokio::time::sleep(Duration::from_millis(1)).await;
        sender.send(())
    });
    done.recv_timeout(Duration::from_mins(1)).unwrap();
    assert!(!control.have_workers_stalled());
}
