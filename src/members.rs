//! The registry: every member of the fleet, its health, and a pooled way to reach it.
//!
//! A *source* (MemberCluster objects, or a local kubeconfig) publishes a [`Fleet`]. Modules see a [`Member`]'s name,
//! labels and health and send requests through its [`Backend`]; they cannot tell one transport from another.

mod backend;
mod duplicates;
pub mod grants;
mod health;
pub mod impersonation;
mod providers;
pub mod runner;
pub mod sources;
mod status;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use backend::Backend;
pub use health::{CANNOT_IMPERSONATE, Health};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    api::{IdentityMapping, lifetime},
    net::dial::DialConfig,
    runtime::metrics::Series,
    util::config::{Invalid, duration, require},
};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How often a healthy member is probed, and how long a silent connection goes without a ping.
    #[serde(with = "duration")]
    pub probe_interval: Duration,
    /// How long a connection attempt, a probe or a ping may take.
    #[serde(with = "duration")]
    pub probe_timeout: Duration,
    /// Addresses that are never dialled, whatever a member's name resolves to.
    pub denied_networks: Vec<IpNet>,
    pub credential_providers: BTreeMap<String, providers::Provider>,
}

impl Default for Config {
    fn default() -> Self {
        let DialConfig { ping_interval, timeout, denied_networks } = DialConfig::default();
        Self {
            probe_interval: ping_interval,
            probe_timeout: timeout,
            denied_networks,
            credential_providers: BTreeMap::new(),
        }
    }
}

impl Config {
    /// The settings for connections to members.
    pub fn dial(&self) -> Arc<DialConfig> {
        Arc::new(DialConfig {
            ping_interval: self.probe_interval,
            timeout: self.probe_timeout,
            denied_networks: self.denied_networks.clone(),
        })
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        self.credential_providers.iter().try_for_each(|(name, provider)| provider.validate(name))?;
        require(self.probe_interval.as_millis() >= 100, "members.probe_interval", "must be at least 100ms")?;
        require(self.probe_timeout.as_millis() >= 100, "members.probe_timeout", "must be at least 100ms")
    }
}

/// One cluster of the fleet, as modules see it.
#[derive(Clone, PartialEq)]
pub struct Member {
    /// A DNS label.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub identity: IdentityMapping,
    /// False for a member whose agent has never offered a tunnel, or is another one under a second name. It is in no
    /// view.
    pub is_routable: bool,
    /// Whether it is out for maintenance.
    pub is_suspended: bool,
    /// The older member that is the same cluster.
    pub duplicate_of: Option<String>,
    /// The Secret in `hub.namespace` that holds flagship's credential for it.
    pub secret: Option<String>,
    /// Whether that Secret asks the token requestor for its own successor.
    pub renews_itself: bool,
    pub backend: Arc<Backend>,
}

impl Member {
    /// Whether a view or a reconciler may select it.
    pub fn is_in_service(&self) -> bool {
        self.is_routable && !self.is_suspended
    }
}

/// The members at one moment, by name.
pub type Fleet = BTreeMap<String, Arc<Member>>;

/// The current fleet, shared by every module.
#[derive(Clone, Default)]
pub struct Registry {
    /// `None` until the source has synced, so that "not yet known" never reads as "no members".
    fleet: watch::Sender<Option<Arc<Fleet>>>,
    health_changes: watch::Sender<()>,
}

impl Registry {
    pub fn fleet(&self) -> Option<Arc<Fleet>> {
        self.fleet.borrow().clone()
    }

    /// Signals when a member is added, changed or removed.
    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<Fleet>>> {
        self.fleet.subscribe()
    }

    /// Signals when a member's health changes.
    pub fn subscribe_to_health(&self) -> watch::Receiver<()> {
        self.health_changes.subscribe()
    }

    /// Has a member probed at once, because the way to it has changed.
    pub fn wake(&self, name: &str) {
        if let Some(member) = self.fleet().unwrap_or_default().get(name) {
            member.backend.wake();
        }
    }

    /// Replaces the fleet, and ends everything that is open on backends that are no longer part of it.
    fn publish(&self, fleet: Fleet) {
        let fleet = Arc::new(fleet);
        let previous = self.fleet.send_replace(Some(fleet.clone()));
        for (name, old) in previous.unwrap_or_default().iter() {
            if !fleet.get(name).is_some_and(|new| Arc::ptr_eq(&new.backend, &old.backend)) {
                old.backend.close();
            }
        }
    }

    /// Each routable member's health and the end of its credential, as they are now.
    pub fn metrics(&self) -> Vec<Series> {
        let mut series = Vec::new();
        for member in self.fleet().unwrap_or_default().values().filter(|member| member.is_routable) {
            let labels = [("member", member.name.as_str())];
            let is_up = member.backend.health().is_usable();
            // Maintenance is nothing to alert on.
            series.extend((!member.is_suspended).then(|| Series::new("flagship_member_up", &labels, is_up.into())));
            if let Some(expires) = member.backend.credential_expires() {
                let seconds = expires.as_second() as f64;
                series.push(Series::new("flagship_member_credential_expiry_timestamp_seconds", &labels, seconds));
                let granted = member.backend.credential_lifetime();
                let notice =
                    granted.map_or(lifetime::MAX_NOTICE, |granted| lifetime::notice(granted, member.renews_itself));
                series.push(Series::new("flagship_member_credential_notice_seconds", &labels, notice.as_secs() as f64));
            }
        }
        series
    }
}

/// Members that have names and nothing else.
#[cfg(test)]
pub fn fleet_of(names: &[&str]) -> Fleet {
    use crate::net::error::{Reason, TransportError};

    let member = |name: &str| Member {
        name: name.to_owned(),
        labels: BTreeMap::new(),
        identity: IdentityMapping::default(),
        is_routable: true,
        is_suspended: false,
        duplicate_of: None,
        secret: None,
        renews_itself: false,
        backend: Backend::new(String::new(), Box::new(TransportError::new(Reason::Unreachable, "it is made up"))),
    };
    names.iter().map(|&name| (name.to_owned(), Arc::new(member(name)))).collect()
}
