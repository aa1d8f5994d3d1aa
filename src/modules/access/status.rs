//! Showing in each AccessGrant which members it has, and which of them are not in step.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};

use super::Host;
use crate::{
    api::{AccessGrant, AccessGrantStatus, GrantProblem, GrantProblemReason, ready_condition},
    members::{Fleet, Health, Member, grants::Grant},
    runtime::metrics::Series,
    util::text::first_few,
};

/// The pause that folds a burst of changes into one pass.
pub const MIN_PASS_INTERVAL: Duration = Duration::from_millis(100);

/// One spec of one grant.
#[derive(Clone, PartialEq)]
pub struct Revision {
    uid: Option<String>,
    generation: Option<i64>,
}

impl Revision {
    pub fn of(grant: &AccessGrant) -> Self {
        Self { uid: grant.metadata.uid.clone(), generation: grant.metadata.generation }
    }
}

/// How a look at one member ended.
#[derive(Clone, Default, PartialEq)]
pub struct Outcome {
    pub grants: Vec<(Revision, Vec<GrantProblem>)>,
    /// Whether a binding that is no longer wanted could not be removed.
    pub has_leftovers: bool,
}

impl Outcome {
    pub fn is_in_step(&self) -> bool {
        !self.has_leftovers && self.grants.iter().all(|(_, problems)| problems.is_empty())
    }
}

/// Keeps the status and the gauge of every AccessGrant current.
pub async fn keep_current(
    host: &Host,
    mut outcomes: watch::Receiver<HashMap<String, Outcome>>,
) -> anyhow::Result<Infallible> {
    let mut grants = host.grants.subscribe();
    let mut fleets = host.registry.subscribe();
    let mut health = host.registry.subscribe_to_health();
    let mut _gauges = Vec::new();
    fleets.wait_for(Option::is_some).await?;
    loop {
        let objects = host.grants.objects();
        let fleet = host.registry.fleet().unwrap_or_default();
        let decoded = objects.iter().filter_map(|object| object.0.as_ref().ok());
        let mut statuses: Vec<_> = decoded.map(|grant| (grant, status_of(grant, &fleet, &outcomes.borrow()))).collect();
        _gauges = statuses.iter().map(|(grant, status)| gauge(grant, status)).collect();
        statuses.retain(|(grant, status)| grant.status.as_ref() != Some(status));
        if host.hub.write_statuses(statuses).await {
            tokio::select! {
                changed = outcomes.changed() => changed?,
                changed = grants.changed() => changed?,
                changed = fleets.changed() => changed?,
                changed = health.changed() => changed?,
            }
            sleep(MIN_PASS_INTERVAL).await;
        }
    }
}

fn gauge(grant: &AccessGrant, status: &AccessGrantStatus) -> Series {
    let labels = [("grant", grant.metadata.name.as_deref().unwrap_or_default())];
    let members = status.problems.chunk_by(|one, next| one.member == next.member).count();
    Series::new("flagship_access_members_out_of_step", &labels, members as f64)
}

fn status_of(object: &AccessGrant, fleet: &Fleet, outcomes: &HashMap<String, Outcome>) -> AccessGrantStatus {
    let previous = object.status.clone().unwrap_or_default();
    let generation = object.metadata.generation;
    let grant = Grant::new(object);
    let has_expired = object.has_expired(Timestamp::now());
    let is_selected =
        |member: &Member| member.is_in_service() && grant.as_ref().is_ok_and(|grant| grant.selects(member));
    let members: Vec<&Member> =
        fleet.values().map(|member| &**member).filter(|member| !has_expired && is_selected(member)).collect();

    let mut problems = Vec::new();
    let mut pending = Vec::new();
    for member in &members {
        let earlier = previous.problems.iter().filter(|problem| problem.member == member.name);
        let looked = outcomes.get(&member.name).into_iter().flat_map(|outcome| &outcome.grants);
        let found = looked.into_iter().find(|(revision, _)| *revision == Revision::of(object));
        let was_reported = previous.observed_generation == generation && previous.members.contains(&member.name);
        match (member.backend.health(), found) {
            // The proxy goes by the other problems, which an outage does not mend.
            (Health::Down(failure), _) => {
                let reason = GrantProblemReason::Unreachable;
                problems.push(GrantProblem {
                    member: member.name.clone(),
                    reason,
                    message: failure.message,
                    namespaces: Vec::new(),
                });
                problems.extend(earlier.filter(|problem| problem.reason != reason).cloned());
            }
            (_, Some((_, found))) => problems.extend(found.iter().cloned()),
            // A replica that has just come to lead knows no better than the last one did.
            (_, None) => {
                problems.extend(earlier.cloned());
                let was_pending = previous.conditions.iter().any(|condition| condition.reason == "Pending");
                pending.extend((!was_reported || was_pending).then_some(&member.name));
            }
        }
    }

    let described = problems.iter().map(|problem| format!("{}: {}", problem.member, problem.message));
    let (is_ready, reason, message) = match (&grant, problems.first()) {
        (Err(error), _) => (false, "Invalid", error.to_string()),
        _ if has_expired => {
            (false, "Expired", "it gives nothing any more; delete it, or change spec.expires".to_owned())
        }
        _ if members.is_empty() => {
            (false, "NoMembers", "no MemberCluster that is in service matches spec.selector".to_owned())
        }
        _ if !pending.is_empty() => {
            (false, "Pending", format!("its role is being bound on {}", first_few(pending, ", ")))
        }
        (_, Some(first)) => (false, first.reason.into(), first_few(described, "; ")),
        _ => (true, "Bound", "its subjects reach their members at /mine".to_owned()),
    };
    // The proxy still reaches a suspended member, and has to go on leaving the groups out.
    let is_suspended = |name| fleet.get(name).is_some_and(|member| member.is_suspended);
    let unusable = previous.problems.iter().filter(|problem| problem.reason == GrantProblemReason::CannotImpersonate);
    problems.extend(unusable.filter(|problem| is_suspended(&problem.member)).cloned());
    AccessGrantStatus {
        conditions: vec![ready_condition(&previous.conditions, generation, is_ready, reason, &message)],
        observed_generation: generation,
        member_count: members.len() as i64,
        members: members.iter().map(|member| member.name.clone()).collect(),
        problems,
    }
}
