//! Telling Argo CD, through its Redis, which agents' clusters are connected.

use std::{
    convert::Infallible,
    io::{self, Write},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::LiveView;
use crate::{
    link::argocd::live::{Counts, cluster_info_key},
    modules::principal::Principal,
};

/// Entries last ten minutes.
const RENEWAL: Duration = Duration::from_mins(3);
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(5);

async fn write(principal: &Principal, agent: &str, counts: Option<Counts>) -> io::Result<()> {
    let (status, message) = if counts.is_some() { ("Successful", "connected") } else { ("Failed", "not connected") };
    let Counts { applications_count, apis_count, resources_count } = counts.unwrap_or_default();
    let info = json!({
        "connectionState": {
            "status": status,
            "message": format!("the agent {agent} is {message}"),
            "attemptedAt": format!("{:.0}", jiff::Timestamp::now()),
        },
        "applicationsCount": applications_count,
        "cacheInfo": {"apisCount": apis_count, "resourcesCount": resources_count},
    });
    let (key, mut value) =
        (cluster_info_key(&principal.cluster_server(agent)), GzEncoder::new(Vec::new(), Compression::fast()));
    value.write_all(info.to_string().as_bytes())?;
    let value = value.finish()?;
    principal.config.redis.connect().await?.call(&[b"SET", key.as_bytes(), &value, b"EX", b"600"]).await.map(drop)
}

pub async fn keep_current(principal: &Principal, agent: &str, view: &LiveView) -> Infallible {
    if principal.config.redis.address.is_none() {
        return std::future::pending().await;
    }
    // The first is repeated, in case the agent's last replica was slow to report its loss.
    let (mut counts, mut is_settled) = (view.counts.subscribe(), false);
    loop {
        let now = *counts.borrow_and_update();
        let written = write(principal, agent, Some(now)).await;
        let written =
            written.inspect_err(|error| tracing::debug!(agent, %error, "cannot write to principal.redis.address"));
        sleep(MIN_WRITE_INTERVAL).await;
        if std::mem::replace(&mut is_settled, true) && written.is_ok() {
            drop(timeout(RENEWAL, counts.changed()).await);
        }
    }
}

pub async fn report_loss(principal: &Principal, agent: &str) {
    if principal.config.redis.address.is_some()
        && principal.reach(agent, crate::modules::principal::reach::Service::LiveView).is_err()
    {
        drop(write(principal, agent, None).await);
    }
}
