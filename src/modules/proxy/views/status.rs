//! Showing in each ClusterView which members it has, and whether it can answer.

use std::{convert::Infallible, sync::Arc, time::Duration};

use kube::ResourceExt;
use tokio::time::sleep;

use super::{InvalidView, View, ViewMember};
use crate::{
    api::{ClusterView, ClusterViewStatus, OnMemberFailure, ready_condition},
    k8s::{
        hub::Hub,
        store::{Decoded, Store},
    },
    members::{Fleet, Health, Registry},
    util::text::first_few,
};

/// The pause that folds a burst of probes into one pass.
const MIN_PASS_INTERVAL: Duration = Duration::from_millis(250);

/// Keeps the status of every ClusterView current.
pub async fn keep_current(
    hub: Hub,
    views: Store<Decoded<ClusterView>>,
    registry: Registry,
) -> anyhow::Result<Infallible> {
    let mut view_changes = views.subscribe();
    let mut fleets = registry.subscribe();
    let mut health_changes = registry.subscribe_to_health();
    loop {
        view_changes.mark_unchanged();
        health_changes.mark_unchanged();
        let objects = views.all();
        let fleet = fleets.borrow_and_update().clone();
        let wanted = objects.iter().filter_map(|object| {
            let view = object.0.as_ref().ok()?;
            let status = status_of(view, fleet.clone()?);
            (view.status.as_ref() != Some(&status)).then_some((view, status))
        });
        if hub.write_statuses(wanted.collect()).await {
            tokio::select! {
                changed = view_changes.changed() => changed?,
                changed = fleets.changed() => changed?,
                changed = health_changes.changed() => {
                    changed?;
                    sleep(MIN_PASS_INTERVAL).await;
                }
            }
        }
    }
}

fn status_of(view: &ClusterView, fleet: Arc<Fleet>) -> ClusterViewStatus {
    let previous = view.status.clone().unwrap_or_default();
    let resolved = View::new(&view.spec, fleet);
    let all = || resolved.iter().flat_map(|view| &view.members);
    let is_unavailable = |member: &&ViewMember| match member.backend.health() {
        health @ Health::Ready { .. } => !health.is_usable(),
        Health::Down(_) => true,
        // A replica that has just started knows no better than the last one did.
        Health::Unknown => previous.unavailable_members.contains(&member.name),
    };
    let members: Vec<String> = all().map(|member| member.name.clone()).collect();
    let unavailable: Vec<String> = all().filter(is_unavailable).map(|member| member.name.clone()).collect();

    let served = format!("served at /views/{}", view.name_any());
    let down = first_few(&unavailable, ", ");
    let (is_ready, reason, message) = match &resolved {
        Err(InvalidView::Selector(error)) => (false, "InvalidSelector", error.to_string()),
        Err(error) => (false, "InvalidDeny", error.to_string()),
        Ok(_) if members.is_empty() => {
            (false, "NoMembers", "no MemberCluster that is in service matches spec.selector".to_owned())
        }
        Ok(_) if unavailable.is_empty() => (true, "Serving", served),
        Ok(view) if view.on_member_failure == OnMemberFailure::Fail || unavailable == members => {
            (false, "MembersUnavailable", format!("it answers 503 until these are back or suspended: {down}"))
        }
        Ok(_) => (true, "Degraded", format!("{served}, without {down}")),
    };
    let generation = view.metadata.generation;
    ClusterViewStatus {
        conditions: vec![ready_condition(&previous.conditions, generation, is_ready, reason, &message)],
        observed_generation: generation,
        member_count: members.len() as i64,
        members,
        unavailable_members: unavailable,
    }
}
