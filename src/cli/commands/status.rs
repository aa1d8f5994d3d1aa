//! `flagship status`.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::{
    HubClient,
    member_clusters::{ListedMember, Readiness, ReadyReason},
};
use crate::{
    api::installation::STATUS,
    k8s::object::{Key, ObjectExt},
    runtime::admin::{AgentRow, MemberRow, ObjectRow, Overview},
};

/// How far the caller's clock may be ahead of the leader's.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(30);

/// Whether a replica holds the Lease, and has renewed it in time.
pub(super) async fn has_leader(hub: &HubClient) -> anyhow::Result<bool> {
    let leases = hub.cluster.api("coordination.k8s.io/v1", "Lease");
    let Some(lease) = leases.fetch(&Key::new(&hub.namespace, "flagship")).await? else { return Ok(false) };
    let duration = SignedDuration::from_secs(lease.data["spec"]["leaseDurationSeconds"].as_i64().unwrap_or_default());
    let is_fresh =
        |renewed: Timestamp| Timestamp::now().duration_since(renewed) < duration.saturating_add(MAX_CLOCK_SKEW);
    Ok(!lease.text("/spec/holderIdentity").is_empty() && lease.text("/spec/renewTime").parse().is_ok_and(is_fresh))
}

/// The state of the installation, in the form of the status page's JSON. `leader` says whether any replica leads, and
/// so whether the rest is current.
pub async fn run(hub: &HubClient) -> anyhow::Result<Overview> {
    let selector = hub.installation().await?.unwrap_or_default().selector;
    let members = hub.members(&selector).await?;
    let mut overview = Overview {
        time: Timestamp::now(),
        leader: Some(has_leader(hub).await?),
        members: Some(members.iter().map(member_row).collect()),
        agents: members.iter().filter_map(agent_row).collect(),
        views: hub.decoded(&selector).await.unwrap_or_default().iter().map(ObjectRow::of_view).collect(),
        grants: hub.decoded(&selector).await.unwrap_or_default().iter().map(ObjectRow::of_grant).collect(),
        ..hub.published(STATUS).await?.unwrap_or_default()
    };
    overview.sort();
    Ok(overview)
}

fn member_row(member: &ListedMember) -> MemberRow {
    let Readiness { is_ready, kind, reason, message } = member.readiness();
    let cluster = &member.cluster;
    let transport = if !cluster.spec.is_agent_only() {
        "direct"
    } else if cluster.has_tunnel() {
        "tunnel"
    } else {
        "none"
    };
    let version = cluster.status.as_ref().and_then(|status| status.kubernetes_version.clone());
    MemberRow {
        name: member.name(),
        ready: (kind != ReadyReason::Unknown && !cluster.spec.suspended).then_some(is_ready),
        reason: if cluster.spec.suspended { "Suspended" } else { reason }.to_owned(),
        message: if is_ready { String::new() } else { message.to_owned() },
        down_since: cluster.down_since().filter(|_| !is_ready && !cluster.spec.suspended),
        transport: transport.to_owned(),
        version: version.filter(|version| !version.is_empty()),
        latency_ms: None,
        labels: cluster.labels().clone(),
    }
}

fn agent_row(member: &ListedMember) -> Option<AgentRow> {
    let mode = member.cluster.spec.agent.as_ref()?.mode;
    let status = member.agent_status().cloned().unwrap_or_default();
    Some(AgentRow {
        name: member.name(),
        mode: mode.as_str().to_owned(),
        connected: status.connected,
        version: status.version,
        replica: status.replica,
        connected_at: status.connected_at.parse().ok(),
    })
}
