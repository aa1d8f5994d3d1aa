//! `flagship status`.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::{Hub, Readiness};
use crate::{
    api::installation::STATUS,
    k8s::object::{Key, Object, ObjectExt},
    runtime::admin::{AgentRow, MemberRow, Overview},
};

/// The caller's clock is not the leader's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(30);

impl Hub {
    pub(super) async fn has_leader(&self) -> anyhow::Result<bool> {
        let lease = self
            .connection
            .api("coordination.k8s.io/v1", "Lease")
            .fetch(&Key::new(&self.namespace, "flagship"))
            .await?;
        Ok(lease.is_some_and(|lease| {
            let duration =
                SignedDuration::from_secs(lease.data["spec"]["leaseDurationSeconds"].as_i64().unwrap_or_default());
            let is_fresh =
                |renewed: Timestamp| Timestamp::now().duration_since(renewed) < duration.saturating_add(CLOCK_SKEW);
            !lease.text("/spec/holderIdentity").is_empty() && lease.text("/spec/renewTime").parse().is_ok_and(is_fresh)
        }))
    }
}

/// In the form of the status page's JSON. `leader` says whether any replica leads, and so whether the rest is current.
pub async fn run(hub: &Hub) -> anyhow::Result<Overview> {
    let selector = hub.installation().await?.unwrap_or_default().selector;
    let members = hub.list("MemberCluster", &selector).await?;
    let mut overview = Overview {
        time: Timestamp::now(),
        leader: Some(hub.has_leader().await?),
        members: Some(members.iter().map(member_row).collect()),
        agents: members.iter().filter_map(agent_row).collect(),
        ..hub.published(STATUS).await?.unwrap_or_default()
    };
    overview.sort();
    Ok(overview)
}

fn member_row(member: &Object) -> MemberRow {
    let Readiness { is_ready, reason, message } = Readiness::of(member);
    let transport = match member.data["spec"].get("secretRef") {
        Some(_) => "direct",
        None if member.data["status"]["agent"]["tunnel"] == true => "tunnel",
        None => "none",
    };
    MemberRow {
        name: member.name_any(),
        ready: Some(is_ready).filter(|_| reason != "Unknown"),
        reason: reason.to_owned(),
        message: if is_ready { String::new() } else { message.to_owned() },
        transport: transport.to_owned(),
        version: Some(member.text("/status/kubernetesVersion").to_owned()).filter(|version| !version.is_empty()),
        latency_ms: None,
        labels: member.labels().clone(),
    }
}

fn agent_row(member: &Object) -> Option<AgentRow> {
    Some(AgentRow {
        name: member.name_any(),
        mode: member.data["spec"].get("agent")?["mode"].as_str().unwrap_or("managed").to_owned(),
        connected: member.data["status"]["agent"]["connected"] == true,
        version: member.text("/status/agent/version").to_owned(),
        replica: member.text("/status/agent/replica").to_owned(),
        connected_at: member.text("/status/agent/connectedAt").parse().ok(),
    })
}
