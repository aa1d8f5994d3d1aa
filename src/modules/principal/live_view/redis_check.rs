//! Noticing that the hub's Redis cannot be used, which Argo CD's UI would show only as missing trees.

use std::{convert::Infallible, sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{link::argocd::redis, runtime::supervisor::Supervisor};

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Pings Redis from now on, and has `/healthz` and `flagship doctor` say when that fails.
pub fn spawn_redis_check(redis: &redis::Config, supervisor: &mut Supervisor) {
    let problem = Arc::new(Mutex::new(None));
    let latest = problem.clone();
    supervisor.health().add_check(move || latest.lock().clone());
    let redis = redis.clone();
    supervisor.spawn("redis-check", move || ping(redis.clone(), problem.clone()));
}

async fn ping(redis: redis::Config, problem: Arc<Mutex<Option<String>>>) -> anyhow::Result<Infallible> {
    loop {
        let pinged = async { redis.connect().await?.call(&[b"PING"]).await }.await;
        *problem.lock() = pinged.err().map(|error| {
            format!("principal: cannot use Redis ({error}); check principal.redis, and Redis's NetworkPolicy")
        });
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}
