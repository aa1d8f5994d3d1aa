//! Showing each member's health in its MemberCluster.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

use super::{CANNOT_IMPERSONATE, Health, Registry};
use crate::{
    api::{MemberCluster, MemberClusterStatus, ready_condition},
    k8s::{
        hub::Hub,
        store::{Decoded, Store},
    },
};

pub async fn keep_current(
    hub: Hub,
    clusters: Store<Decoded<MemberCluster>>,
    registry: Registry,
) -> anyhow::Result<Infallible> {
    let mut cluster_changes = clusters.subscribe();
    let mut health_changes = registry.health_changes.subscribe();
    loop {
        // Lets the registry catch up with an edited object, and folds a burst of changes into one pass.
        sleep(Duration::from_millis(100)).await;
        cluster_changes.mark_unchanged();
        let objects = clusters.all();
        let fleet = registry.fleet().unwrap_or_default();
        let wanted = objects.iter().filter_map(|object| {
            let cluster = object.0.as_ref().ok()?;
            let member = fleet.get(cluster.metadata.name.as_ref()?)?;
            let status = super::duplicates::record(status_of(cluster, &member.backend.health())?, cluster, member);
            (cluster.status.as_ref() != Some(&status)).then_some((cluster, status))
        });
        if hub.write_statuses(wanted.collect()).await {
            tokio::select! {
                changed = cluster_changes.changed() => changed?,
                changed = health_changes.changed() => changed?,
            }
        }
    }
}

fn status_of(cluster: &MemberCluster, health: &Health) -> Option<MemberClusterStatus> {
    let previous = cluster.status.clone().unwrap_or_default();
    let impersonation_problem = health.impersonation_problem();
    let generation = cluster.metadata.generation;
    let ready =
        |is_ready, reason, message| ready_condition(&previous.conditions, generation, is_ready, reason, message);
    let (condition, kubernetes_version) = match health {
        Health::Unknown => return None,
        Health::Ready { version, .. } => {
            let condition = match &impersonation_problem {
                Some(problem) => ready(false, CANNOT_IMPERSONATE, problem),
                None => ready(true, "Connected", "the API server answers"),
            };
            (condition, Some(version.to_string()))
        }
        Health::Down(_) if !cluster.is_routable() => match &previous.agent {
            Some(agent) if agent.connected => (ready(true, "AgentConnected", "its agent is connected"), None),
            _ => (ready(false, "AgentDisconnected", "its agent is not connected; see the agent's log"), None),
        },
        Health::Down(failure) => {
            (ready(false, failure.reason.as_str(), &failure.message), previous.kubernetes_version.clone())
        }
    };
    Some(MemberClusterStatus {
        conditions: vec![condition],
        observed_generation: generation,
        kubernetes_version,
        ..previous
    })
}
