//! The parts of the status page that only the hub's daemon has.

use std::collections::{BTreeSet, HashSet};

use crate::{
    api::{ClusterView, MemberCluster},
    k8s::store::{Decoded, Store},
    members::{CANNOT_IMPERSONATE, Fleet, Health, Member, Registry, grants::Grants},
    runtime::{
        admin::{AgentRow, MemberRow, ObjectRow, Overview, Reporter},
        leadership::Leadership,
        metrics::gauges,
    },
};

/// The hub's objects that the page shows.
pub struct Sources {
    /// The daemon's own.
    pub namespace: String,
    pub clusters: Store<Decoded<MemberCluster>>,
    /// `None` without the proxy.
    pub views: Option<Store<Decoded<ClusterView>>>,
    pub grants: Grants,
}

pub fn reporter(registry: &Registry, sources: Sources, leadership: &Leadership) -> Reporter {
    let registry = registry.clone();
    let leadership = leadership.clone();
    Box::new(move |overview| {
        let objects = sources.clusters.by_name();
        let cluster = |name: &String| objects.get(name)?.0.as_ref().ok();
        let row = |member: &Member| member_row(member, member.backend.health(), cluster(&member.name));
        overview.leader = Some(leadership.is_leader());
        overview.members = registry.fleet().map(|fleet| fleet.values().map(|member| row(member)).collect());
        overview.agents = objects.keys().filter_map(|name| agent_row(cluster(name)?)).collect();
        let views = sources.views.iter().flat_map(Store::all);
        overview.views = views.filter_map(|view| view.0.as_ref().ok().map(ObjectRow::of_view)).collect();
        let grants = sources.grants.objects().into_iter();
        overview.grants = grants.filter_map(|grant| grant.0.as_ref().ok().map(ObjectRow::of_grant)).collect();
        drop_repeated_expiries(overview, &registry.fleet().unwrap_or_default(), &sources.namespace);
        note_waiting_importers(overview);
        note_missing_privileges(overview);
    })
}

/// A member's credential that renews itself has a gauge as a token too.
fn drop_repeated_expiries(overview: &mut Overview, fleet: &Fleet, namespace: &str) {
    let credentials = overview.expiries.iter().filter(|expiry| expiry.kind == "member_credential");
    let secrets = credentials.filter_map(|expiry| fleet.get(&expiry.title())?.secret.as_ref());
    let shown: HashSet<String> = secrets.map(|secret| format!("{namespace}/{secret}")).collect();
    overview.expiries.retain(|expiry| expiry.kind != "token" || !shown.contains(&expiry.title()));
}

fn member_row(member: &Member, health: Health, cluster: Option<&MemberCluster>) -> MemberRow {
    let is_tunnelled = cluster.is_some_and(|cluster| cluster.spec.is_agent_only());
    let status = cluster.and_then(|cluster| cluster.status.as_ref());
    let (version, latency) = match &health {
        Health::Ready { version, .. } => (Some(version.to_string()), member.backend.latency()),
        _ => (status.and_then(|status| status.kubernetes_version.clone()), None),
    };
    let (ready, reason, message) = match (member.duplicate_message(), health) {
        (Some(message), _) => (Some(false), "Duplicate", message),
        _ if member.is_suspended => (None, "Suspended", String::new()),
        (_, Health::Unknown) => (None, "Probing", String::new()),
        (_, health @ Health::Ready { .. }) => match health.impersonation_problem() {
            Some(problem) => (Some(false), CANNOT_IMPERSONATE, problem),
            None => (Some(true), "Connected", String::new()),
        },
        // With no way to its API server, its agent is all that there is to judge.
        (_, Health::Down(_)) if is_tunnelled && !member.is_routable => {
            match status.and_then(|status| status.agent.as_ref()) {
                Some(agent) if agent.connected => (Some(true), "AgentConnected", String::new()),
                _ => (Some(false), "AgentDisconnected", "its agent is not connected; see the agent's log".to_owned()),
            }
        }
        (_, Health::Down(failure)) => (Some(false), failure.reason.as_str(), failure.message),
    };
    let transport = match (is_tunnelled, member.backend.is_proxied()) {
        (true, _) => "tunnel",
        (false, true) => "proxy",
        (false, false) => "direct",
    };
    MemberRow {
        name: member.name.clone(),
        ready,
        reason: reason.to_owned(),
        message,
        down_since: cluster.and_then(MemberCluster::down_since).filter(|_| ready == Some(false)),
        transport: transport.to_owned(),
        version,
        latency_ms: latency.map(|latency| latency.as_micros() as f64 / 1000.0),
        labels: member.labels.clone(),
    }
}

fn agent_row(cluster: &MemberCluster) -> Option<AgentRow> {
    let mode = cluster.spec.agent.as_ref()?.mode;
    let status = cluster.status.as_ref().and_then(|status| status.agent.clone()).unwrap_or_default();
    Some(AgentRow {
        name: cluster.metadata.name.clone()?,
        connected: status.connected,
        mode: mode.as_str().to_owned(),
        version: status.version,
        replica: status.replica,
        connected_at: status.connected_at.parse().ok(),
    })
}

/// Shows what importers wait for. One that lacks its CRD or its rights neither fails nor makes the replica unready, so
/// it would look healthy.
fn note_waiting_importers(overview: &mut Overview) {
    let Some(module) = overview.modules.iter_mut().find(|module| module.name == "importers") else { return };
    let waiting = gauges(|name| name == "flagship_importer_synced").into_iter().filter(|sample| sample.value == 0.0);
    module.waiting_for.extend(waiting.filter_map(|sample| {
        let importer = sample.labels.get("importer")?;
        let namespace = sample.labels.get("namespace")?;
        Some(format!("a list of {importer} objects in {namespace} (the log says why)"))
    }));
}

/// Likewise for an inventory whose login cannot see what it has to.
fn note_missing_privileges(overview: &mut Overview) {
    let Some(module) = overview.modules.iter_mut().find(|module| module.name == "csr_approver") else { return };
    let samples = gauges(|name| name == "flagship_csr_inventory_lacks");
    let lacks: BTreeSet<_> = samples.iter().filter_map(|sample| sample.labels.get("what")).collect();
    module.waiting_for.extend(lacks.into_iter().map(|what| format!("{what} in Proxmox")));
}
