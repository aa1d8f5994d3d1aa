//! Telling Argo CD, through its Redis, which agents' clusters are connected.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    link::argocd::{live::Counts, redis},
    modules::principal::{directory::Directory, replicas::AgentRouter, session::AgentService},
};

const TTL_SECONDS: &[u8] = b"600";
const RENEWAL_INTERVAL: Duration = Duration::from_mins(3);
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(5);

/// Writes each agent's connection state to the hub's Redis, if one is configured.
pub struct ClusterInfo {
    redis: redis::Config,
    directory: Arc<Directory>,
    router: Arc<AgentRouter>,
}

impl ClusterInfo {
    pub fn new(redis: &redis::Config, directory: &Arc<Directory>, router: &Arc<AgentRouter>) -> Self {
        Self { redis: redis.clone(), directory: directory.clone(), router: router.clone() }
    }

    /// Shows the agent as connected, with its latest counts.
    pub async fn keep_current(&self, agent: &str, mut counts: watch::Receiver<Counts>) -> Infallible {
        if self.redis.address.is_none() {
            return std::future::pending().await;
        }
        // The first write is repeated, in case the agent's last replica was slow to report its loss.
        let mut is_first = true;
        loop {
            let latest = counts.borrow_and_update().clone();
            let written = self.write(agent, Some(latest)).await;
            if let Err(error) = &written {
                tracing::debug!(agent, %error, "cannot write to principal.redis.address");
            }
            sleep(MIN_WRITE_INTERVAL).await;
            if !is_first && written.is_ok() {
                drop(timeout(RENEWAL_INTERVAL, counts.changed()).await);
            }
            is_first = false;
        }
    }

    /// Shows the agent as not connected, unless it has another session by now.
    pub async fn report_loss(&self, agent: &str) {
        if self.redis.address.is_some() && self.router.transport(agent, AgentService::LiveView).is_err() {
            drop(self.write(agent, None).await);
        }
    }

    async fn write(&self, agent: &str, counts: Option<Counts>) -> io::Result<()> {
        let (status, message) =
            if counts.is_some() { ("Successful", "connected") } else { ("Failed", "not connected") };
        let Counts { applications_count, apis_count, resources_count, server_version } = counts.unwrap_or_default();
        let info = json!({
            "connectionState": {
                "status": status,
                "message": format!("the agent {agent} is {message}"),
                "attemptedAt": format!("{:.0}", jiff::Timestamp::now()),
            },
            "serverVersion": server_version,
            "applicationsCount": applications_count,
            "cacheInfo": {"apisCount": apis_count, "resourcesCount": resources_count},
        });
        let value = self.redis.compression.encode(&info)?;
        let key = self.redis.cluster_info_key(&self.directory.cluster_server(agent));
        self.redis.connect().await?.call(&[b"SET", key.as_bytes(), &value, b"EX", TTL_SECONDS]).await.map(drop)
    }
}
