//! Runs every task of the daemon: restarts those that fail, and stops them in order.
//!
//! On shutdown the *servers* drain first, under a deadline, while the other tasks keep feeding them.

use std::{convert::Infallible, panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    runtime::{control::ControlPlane, health::Health, leadership::Leadership},
    util::{backoff::Backoff, config::duration, error::describe},
};

/// A task that ran this long has recovered, and its next failure starts from the shortest pause.
const STABLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShutdownConfig {
    /// How long to go on accepting connections while unready, so that load balancers notice first.
    #[serde(with = "duration")]
    pub delay: Duration,
    /// How long open requests then have to finish.
    #[serde(with = "duration")]
    pub deadline: Duration,
}

impl Default for ShutdownConfig {
    fn default() -> Self {
        Self { delay: Duration::ZERO, deadline: Duration::from_secs(20) }
    }
}

#[derive(Default)]
pub struct Supervisor {
    health: Health,
    draining: CancellationToken,
    servers: JoinSet<()>,
    background: JoinSet<()>,
}

impl Supervisor {
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Runs a task that never finishes by itself. It is dropped once the servers have drained.
    pub fn spawn<F>(&mut self, name: &'static str, mut start: impl FnMut() -> F + Send + 'static)
    where
        F: Future<Output = anyhow::Result<Infallible>> + Send + 'static,
    {
        let start = move || start().map(|result| result.map(drop));
        self.background.spawn(restart_on_failure(name, self.health.clone(), CancellationToken::new(), start));
    }

    /// Runs a task that finishes its open work and returns once its token is cancelled.
    pub fn spawn_server<F>(
        &mut self,
        name: &'static str,
        mut start: impl FnMut(CancellationToken) -> F + Send + 'static,
    ) where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let draining = self.draining.clone();
        let start = move || start(draining.clone());
        self.servers.spawn(restart_on_failure(name, self.health.clone(), self.draining.clone(), start));
    }

    /// Calls `spawn`, whose tasks then run on the control plane's thread.
    pub fn on_control_plane(&mut self, control: &ControlPlane, spawn: impl FnOnce(&mut Self)) {
        let _entered = control.runtime.enter();
        spawn(self);
    }

    /// Runs a task only while this replica leads, starting it afresh for each term.
    pub fn spawn_on_leader<F>(
        &mut self,
        name: &'static str,
        leadership: &Leadership,
        start: impl Fn() -> F + Clone + Send + 'static,
    ) where
        F: Future<Output = anyhow::Result<Infallible>> + Send + 'static,
    {
        let leadership = leadership.clone();
        self.spawn(name, move || {
            let leadership = leadership.clone();
            let start = start.clone();
            async move {
                loop {
                    if let Some(failed) = leadership.for_one_term(start()).await {
                        return failed;
                    }
                }
            }
        });
    }

    /// Drains the servers, then ends and joins every task. `impatient` cuts the drain short.
    pub async fn shut_down(mut self, config: &ShutdownConfig, impatient: impl Future<Output = ()>) {
        self.health.set_draining();
        let drain = async {
            sleep(config.delay).await;
            self.draining.cancel();
            timeout(config.deadline, async { while self.servers.join_next().await.is_some() {} }).await
        };
        tokio::select! {
            drained = drain => if drained.is_err() {
                tracing::warn!(deadline = ?config.deadline, "cutting off requests that are still open");
            },
            () = impatient => tracing::warn!("stopping at once"),
        }
        self.servers.shutdown().await;
        self.background.shutdown().await;
    }
}

async fn restart_on_failure<F>(
    name: &'static str,
    health: Health,
    stop: CancellationToken,
    mut start: impl FnMut() -> F,
) where
    F: Future<Output = anyhow::Result<()>>,
{
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
    loop {
        health.task_started(name);
        let started = Instant::now();
        let problem = match AssertUnwindSafe(start()).catch_unwind().await {
            Ok(Ok(())) if stop.is_cancelled() => return,
            Ok(Ok(())) => "it stopped unasked".to_owned(),
            Ok(Err(error)) => describe(&*error),
            Err(_) => "it panicked".to_owned(),
        };
        tracing::error!(module = name, problem, "module failed and will be restarted");
        health.task_failed(name, problem);
        if started.elapsed() >= STABLE_AFTER {
            backoff.reset();
        }
        if stop.run_until_cancelled(backoff.sleep()).await.is_none() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        future::pending,
        sync::{Arc, Mutex},
    };

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failing_task_restarts_with_growing_pauses_and_fails_alone() {
        let mut supervisor = Supervisor::default();
        let starts = Arc::new(Mutex::new(Vec::new()));
        let record = starts.clone();
        supervisor.spawn("flaky", move || {
            let mut starts = record.lock().unwrap();
            starts.push(Instant::now());
            let attempt = starts.len();
            async move {
                match attempt {
                    1 => panic!("first attempt"),
                    2 | 3 => anyhow::bail!("no luck"),
                    _ => pending().await,
                }
            }
        });
        supervisor.spawn("steady", pending);

        sleep(Duration::from_millis(600)).await;
        assert_eq!(supervisor.health().tasks(), "[-] flaky failed and is restarting: no luck\n[+] steady running\n");
        assert!(supervisor.health().waiting_for().is_empty());

        sleep(Duration::from_secs(10)).await;
        let pauses: Vec<_> = starts.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert!(pauses.len() == 3 && pauses.is_sorted(), "{pauses:?}");
        assert!(supervisor.health().tasks().starts_with("[+] flaky running (restarts: 3, last failure: no luck)"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_task_closes_its_gates() {
        let mut supervisor = Supervisor::default();
        let gate = supervisor.health().gate("cache", "objects");
        assert_eq!(supervisor.health().waiting_for(), ["objects: starting"]);
        supervisor.spawn("cache", move || {
            gate.open();
            async {
                sleep(Duration::from_secs(1)).await;
                anyhow::bail!("lost it")
            }
        });
        sleep(Duration::from_millis(900)).await;
        assert!(supervisor.health().waiting_for().is_empty());
        sleep(Duration::from_millis(200)).await;
        assert_eq!(supervisor.health().waiting_for(), ["objects: cache to restart after: lost it"]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_drain_waits_for_servers_until_the_deadline() {
        for (needs, takes) in [(3, 3), (100, 20)] {
            let mut supervisor = Supervisor::default();
            supervisor.spawn_server("server", move |draining| async move {
                draining.cancelled().await;
                sleep(Duration::from_secs(needs)).await;
                Ok(())
            });
            let health = supervisor.health().clone();
            let start = Instant::now();
            supervisor.shut_down(&ShutdownConfig::default(), pending()).await;
            assert_eq!(start.elapsed().as_secs(), takes);
            assert_eq!(health.waiting_for(), ["shutdown: open requests to drain"]);
        }
    }
}
