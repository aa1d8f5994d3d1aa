//! Keeps on each member the bindings that AccessGrants need, and the one for the hub's admins.
//!
//! [`bindings`] and [`admins`] bring one member in step, and [`status`] shows in each grant how that went. A binding is
//! for a group that the proxy adds only while its grant is live, so one that cannot be removed yet gives nothing, and
//! there is no finalizer.

mod admins;
mod bindings;
mod rights;
mod status;

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use kube::runtime::watcher;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use self::{admins::Admins, status::Outcome};
use crate::{
    api::MemberCluster,
    k8s::{
        hub::Hub,
        object::Key,
        object_api::resource,
        store::{Decoded, Store},
        work_queue::{Queue, RequeueAfter},
    },
    members::{
        Health, Member, Registry,
        grants::{Grant, Grants},
    },
    runtime::{leadership::Leadership, supervisor::Supervisor},
    util::{
        backoff::jitter,
        config::{Invalid, duration, require},
    },
};

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const MAX_CONCURRENT_MEMBERS: usize = 16;
/// How many times sooner a member is looked at again while a grant is not in step there.
const RETRY_DIVISOR: u32 = 6;

/// The `access` section of the config.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    /// Whether members' admin groups follow the hub's.
    pub admins: bool,
    /// How often a member is looked at while nothing changes on the hub.
    #[serde(with = "duration")]
    pub resync_interval: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self { enabled: false, admins: true, resync_interval: Duration::from_secs(30) }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        require(self.resync_interval.as_secs() >= 1, &format!("{section}.resync_interval"), "must be at least 1s")
    }
}

/// What the module takes from the daemon.
#[derive(Clone)]
pub struct Host {
    pub hub: Hub,
    pub member_clusters: Store<Decoded<MemberCluster>>,
    pub registry: Registry,
    pub grants: Grants,
    /// The proxy's further prefixes of names that members see with `hub:` in front.
    pub reserved_prefixes: Vec<String>,
}

pub fn spawn(config: &Config, host: Host, supervisor: &mut Supervisor, leadership: &Leadership) {
    let config = config.clone();
    supervisor.spawn_on_leader("access", leadership, move || Reconciler::new(&config, &host).run());
}

/// The module's state during one term as leader.
struct Reconciler {
    config: Config,
    host: Host,
    hub_bindings: Store,
    /// The names of the members that are due.
    queue: Queue<String>,
    /// How the last look at each member ended.
    outcomes: watch::Sender<HashMap<String, Outcome>>,
}

/// All that decides what one member should have. The member is due when it changes.
#[derive(PartialEq)]
struct Inputs {
    member: Arc<Member>,
    is_up: bool,
    grants: Vec<status::Revision>,
    admins: Option<Admins>,
}

impl Reconciler {
    fn new(config: &Config, host: &Host) -> Self {
        let bindings = resource(RBAC, "ClusterRoleBinding");
        Self {
            config: config.clone(),
            host: host.clone(),
            hub_bindings: Store::new(&host.hub.client, bindings, "", watcher::Config::default()),
            queue: Queue::default(),
            outcomes: watch::Sender::default(),
        }
    }

    async fn run(self) -> anyhow::Result<Infallible> {
        // Until then, a binding that no grant asks for may only belong to one that has not been read.
        self.host.grants.subscribe().wait_for(|grants| grants.waiting_for.is_none()).await?;
        tokio::select! {
            never = self.hub_bindings.run(|_, _| ()), if self.config.admins => Ok(never),
            never = self.queue.run(MAX_CONCURRENT_MEMBERS, |name| self.reconcile(name)) => Ok(never),
            failed = self.enqueue_changed() => failed,
            failed = status::keep_current(&self.host, self.outcomes.subscribe()) => failed,
        }
    }

    async fn enqueue_changed(&self) -> anyhow::Result<Infallible> {
        let mut fleets = self.host.registry.subscribe();
        let mut health = self.host.registry.subscribe_to_health();
        let mut clusters = self.host.member_clusters.subscribe();
        let mut grants = self.host.grants.subscribe();
        let mut hub_bindings = self.hub_bindings.subscribe();
        let mut known = HashMap::new();
        loop {
            let fleet = self.host.registry.fleet().unwrap_or_default();
            let hub_admins = self.hub_admins();
            known.retain(|name, _| fleet.contains_key(name));
            self.outcomes.send_modify(|outcomes| outcomes.retain(|name, _| fleet.contains_key(name)));
            for (name, member) in fleet.iter() {
                let inputs = Inputs {
                    member: member.clone(),
                    is_up: is_up(member),
                    grants: self.grants_of(member).iter().map(|grant| status::Revision::of(&grant.object)).collect(),
                    admins: self.admins_of(member, hub_admins.as_deref()),
                };
                if known.get(name) != Some(&inputs) {
                    known.insert(name.clone(), inputs);
                    self.queue.enqueue(name.clone());
                }
            }
            tokio::time::sleep(status::MIN_PASS_INTERVAL).await;
            tokio::select! {
                changed = fleets.changed() => changed?,
                changed = health.changed() => changed?,
                changed = clusters.changed() => changed?,
                changed = grants.changed() => changed?,
                changed = hub_bindings.changed() => changed?,
            }
        }
    }

    fn grants_of(&self, member: &Member) -> Vec<Arc<Grant>> {
        self.host.grants.current().all.iter().filter(|grant| grant.selects(member)).cloned().collect()
    }

    /// `None` if admins are not reconciled, or the hub's are not known yet.
    fn hub_admins(&self) -> Option<Vec<String>> {
        let is_known = self.config.admins && self.hub_bindings.waiting_for().is_none();
        is_known.then(|| crate::api::admins::hub_groups(self.hub_bindings.all().iter().map(Arc::as_ref)))
    }

    fn admins_of(&self, member: &Member, hub_admins: Option<&[String]>) -> Option<Admins> {
        let cluster = self.host.member_clusters.get(&Key::new("", &member.name))?;
        Some(Admins::wanted(&cluster.0.as_ref().ok()?.spec, hub_admins?, &self.host.reserved_prefixes))
    }

    async fn reconcile(&self, name: String) -> Result<RequeueAfter, Infallible> {
        let fleet = self.host.registry.fleet().unwrap_or_default();
        let Some(member) = fleet.get(&name).filter(|member| member.is_in_service() && is_up(member)) else {
            return Ok(None);
        };
        let grants = self.grants_of(member);
        let outcome = bindings::reconcile(member, &self.host.hub.namespace, &grants).await;
        let interval = self.config.resync_interval / if outcome.is_in_step() { 1 } else { RETRY_DIVISOR };
        self.outcomes.send_if_modified(|outcomes| outcomes.insert(name.clone(), outcome.clone()) != Some(outcome));

        if let Some(admins) = self.admins_of(member, self.hub_admins().as_deref())
            && let Err(error) = admins.reconcile(member, &self.host.hub).await
            && !error.is_forbidden()
        {
            tracing::warn!(member = name, %error, "cannot bring its admins in step");
        }
        Ok(Some(jitter(interval)))
    }
}

fn is_up(member: &Member) -> bool {
    matches!(member.backend.health(), Health::Ready { .. })
}
