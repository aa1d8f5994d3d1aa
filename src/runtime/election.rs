//! Leader election on a Lease, using only this replica's monotonic clock.
//!
//! A candidate takes over after seeing the Lease unchanged for its whole duration. The leader stops working two
//! thirds of that duration after it *began* its last successful renewal, so the two never overlap.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, api::PostParams};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{control::ControlPlane, leadership::Leadership};
use crate::{
    k8s::{
        error::{CallError, call},
        hub::Hub,
    },
    util::{
        backoff::jitter,
        config::{Invalid, duration, require},
    },
};

const LEASE_NAME: &str = "flagship";

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ElectionConfig {
    #[serde(with = "duration")]
    pub lease_duration: Duration,
}

impl Default for ElectionConfig {
    fn default() -> Self {
        Self { lease_duration: Duration::from_secs(15) }
    }
}

impl ElectionConfig {
    pub fn validate(&self) -> Result<(), Invalid> {
        require(self.lease_duration.as_secs() >= 1, "leader_election.lease_duration", "must be at least 1s")
    }
}

#[derive(Clone)]
pub struct Election {
    api: Api<Lease>,
    identity: String,
    duration: Duration,
    leadership: Leadership,
    control: ControlPlane,
    /// The Lease as last read, and since when it has looked that way.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Election {
    /// `hub` must have been connected on the control plane, whose connections it then uses.
    pub fn new(hub: &Hub, config: &ElectionConfig, leadership: Leadership, control: &ControlPlane) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "flagship".to_owned());
        Self {
            api: Api::namespaced(hub.client.clone(), &hub.namespace),
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            duration: config.lease_duration,
            leadership,
            control: control.clone(),
            seen: None,
        }
    }

    /// Campaigns until `draining`, then hands the Lease back.
    pub async fn run(mut self, draining: CancellationToken) -> anyhow::Result<()> {
        let mut was_leader = false;
        // A renewal is not abandoned halfway: it could land after the release and undo it.
        while !draining.is_cancelled() {
            // Another replica should take over from one whose reconcilers cannot run.
            if !self.control.have_workers_stalled()
                && let Err(error) = self.campaign().await
            {
                tracing::warn!(%error, "cannot read or renew the leader Lease");
            }
            let is_leader = self.leadership.is_leader();
            metrics::gauge!("flagship_leader").set(u8::from(is_leader));
            if std::mem::replace(&mut was_leader, is_leader) != is_leader {
                tracing::info!(identity = self.identity, is_leader, "leadership changed");
            }
            draining.run_until_cancelled(sleep(jitter(self.duration / 6))).await;
        }
        let holds_lease = self.leadership.is_leader();
        self.leadership.resign().await;
        metrics::gauge!("flagship_leader").set(0);
        if holds_lease && let Err(error) = self.release().await {
            tracing::warn!(%error, "cannot release the leader Lease; it will expire instead");
        }
        Ok(())
    }

    async fn campaign(&mut self) -> Result<(), CallError> {
        let mut lease = call(self.api.get_opt(LEASE_NAME)).await?.unwrap_or_default();
        let began = Instant::now();
        // A Lease that was deleted under its holder counts as unchanged, since the holder may still be working.
        if let Some(spec) = &lease.spec
            && self.seen.as_ref().is_none_or(|(seen, _)| seen != spec)
        {
            self.seen = Some((spec.clone(), began));
        }
        if self.seen.as_ref().is_some_and(|(spec, since)| !may_take(spec, &self.identity, began - *since)) {
            self.leadership.resign().await;
            return Ok(());
        }

        lease.metadata.name = Some(LEASE_NAME.to_owned());
        lease.spec = Some(self.held_by_us(lease.spec.take().unwrap_or_default()));
        let params = PostParams::default();
        let written = match lease.metadata.resource_version {
            Some(_) => call(self.api.replace(LEASE_NAME, &params, &lease)).await,
            None => call(self.api.create(&params, &lease)).await,
        };
        match written {
            Ok(lease) => {
                self.seen = lease.spec.map(|spec| (spec, began));
                self.leadership.lead_until(began + self.duration * 2 / 3);
                Ok(())
            }
            Err(lost_the_race) if lost_the_race.is_conflict() => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn held_by_us(&self, mut spec: LeaseSpec) -> LeaseSpec {
        let now = MicroTime(jiff::Timestamp::now());
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.lease_duration_seconds = Some(self.duration.as_secs_f64().ceil() as i32);
        spec.renew_time = Some(now);
        spec
    }

    async fn release(&self) -> Result<(), CallError> {
        let mut lease = call(self.api.get(LEASE_NAME)).await?;
        if lease.spec.get_or_insert_default().holder_identity.take_if(|holder| *holder == self.identity).is_some() {
            call(self.api.replace(LEASE_NAME, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    }
}

fn may_take(lease: &LeaseSpec, identity: &str, unchanged_for: Duration) -> bool {
    let holder = lease.holder_identity.as_deref().unwrap_or_default();
    let seconds = lease.lease_duration_seconds.unwrap_or_default().max(0).unsigned_abs();
    holder.is_empty() || holder == identity || unchanged_for >= Duration::from_secs(seconds.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lease_passes_on_only_after_its_holders_own_duration() {
        let held_by = |holder: &str| LeaseSpec {
            holder_identity: Some(holder.to_owned()),
            lease_duration_seconds: Some(40),
            renew_time: Some(MicroTime(jiff::Timestamp::UNIX_EPOCH)),
            ..LeaseSpec::default()
        };
        assert!(!may_take(&held_by("other"), "us", Duration::from_secs(39)));
        assert!(may_take(&held_by("other"), "us", Duration::from_secs(40)));
        assert!(may_take(&held_by("us"), "us", Duration::ZERO));
        assert!(may_take(&held_by(""), "us", Duration::ZERO));
    }
}
