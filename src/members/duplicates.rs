//! One cluster under two names. The older MemberCluster stands for it, and the other is in no view or selection.
//!
//! A cluster is known by the UID of its `kube-system`. The leader records that in status, so a replica that has just
//! started, or cannot reach a member, decides as all others do.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use kube::ResourceExt;
use tokio::{sync::watch, time::sleep};

use super::{Fleet, Health, Member, Registry};
use crate::{
    api::{ClusterIdentity, MemberCluster, MemberClusterStatus, ready_condition},
    k8s::store::{ByName, Decoded, Store},
};

/// The pause that folds a burst of probes into one pass over the fleet.
const MIN_PASS_INTERVAL: Duration = Duration::from_millis(20);

struct Claim<'a> {
    uid: Arc<str>,
    created: Option<Timestamp>,
    name: &'a str,
}

/// From each duplicate's name to its original's. Creation times are whole seconds, so the name breaks ties.
fn originals(claims: &[Claim]) -> BTreeMap<String, String> {
    let mut oldest = HashMap::new();
    for claim in claims {
        let rank = (claim.created, claim.name);
        oldest.entry(&claim.uid).and_modify(|best| *best = rank.min(*best)).or_insert(rank);
    }
    let pairs = claims.iter().map(|claim| (claim.name, oldest[&claim.uid].1));
    pairs.filter(|(name, original)| name != original).map(|(name, original)| (name.into(), original.into())).collect()
}

/// What the last probe saw, or else what is on record for this same server.
fn cluster_uid(health: Health, server: &str, status: Option<&MemberClusterStatus>) -> Option<Arc<str>> {
    match health {
        Health::Ready { cluster_uid: Some(uid), .. } => Some(uid),
        _ => status?.cluster.as_ref().filter(|known| known.server == server).map(|known| known.uid.as_str().into()),
    }
}

/// The members that are kept out of routing.
#[derive(Default, PartialEq)]
struct Exclusions {
    originals: BTreeMap<String, String>,
    /// Added since the start and not probed yet. Any of them may be a duplicate, so they wait outside.
    newcomers: Vec<String>,
}

/// Follows the registry of one replica.
pub(super) struct Duplicates {
    registry: Registry,
    health_changes: watch::Receiver<()>,
    published: Exclusions,
}

impl Duplicates {
    pub fn new(registry: &Registry) -> Self {
        let health_changes = registry.health_changes.subscribe();
        Self { registry: registry.clone(), health_changes, published: Exclusions::default() }
    }

    fn exclusions(&self, fleet: &Fleet, clusters: &ByName<MemberCluster>) -> Exclusions {
        let previous = self.registry.fleet();
        let mut claims = Vec::new();
        let mut newcomers = Vec::new();
        for (name, member) in fleet {
            let Some(Ok(cluster)) = clusters.get(name).map(|object| &object.0) else { continue };
            let health = member.backend.health();
            let was_outside = previous.as_ref().is_some_and(|fleet| fleet.get(name).is_none_or(|old| !old.is_routable));
            if was_outside && health == Health::Unknown && cluster.status.is_none() {
                newcomers.push(name.clone());
            }
            let uid = cluster_uid(health, member.backend.server(), cluster.status.as_ref());
            let created = cluster.creation_timestamp();
            claims.extend(uid.map(|uid| Claim { uid, created: created.map(|time| time.0), name }));
        }
        Exclusions { originals: originals(&claims), newcomers }
    }

    /// Takes the duplicates of a fleet that is about to be published out of routing.
    pub fn mark(&mut self, mut fleet: Fleet, clusters: &ByName<MemberCluster>) -> Fleet {
        self.published = self.exclusions(&fleet, clusters);
        let Exclusions { originals, newcomers } = &self.published;
        for name in originals.keys().chain(newcomers) {
            if let Some(member) = fleet.get_mut(name).map(Arc::make_mut) {
                member.is_routable = false;
                member.duplicate_of = originals.get(name).cloned();
            }
        }
        fleet
    }

    /// Completes when probes have changed who is excluded. Other changes of health need no new fleet.
    pub async fn changed(&mut self, clusters: &Store<Decoded<MemberCluster>>) {
        while self.health_changes.changed().await.is_ok() {
            let fleet = self.registry.fleet().unwrap_or_default();
            if self.exclusions(&fleet, &clusters.by_name()) != self.published {
                return;
            }
            sleep(MIN_PASS_INTERVAL).await;
        }
    }
}

impl Member {
    /// Why a duplicate is in no view.
    pub fn duplicate_message(&self) -> Option<String> {
        let original = self.duplicate_of.as_ref()?;
        Some(format!("it is the same cluster as the older member {original}, and so is in no view; remove one of them"))
    }
}

/// Adds to a member's status which cluster it is, and whether it is a duplicate.
pub(super) fn record(mut status: MemberClusterStatus, cluster: &MemberCluster, member: &Member) -> MemberClusterStatus {
    let previous = cluster.status.as_ref();
    let server = member.backend.server();
    status.cluster = cluster_uid(member.backend.health(), server, previous)
        .map(|uid| ClusterIdentity { uid: uid.to_string(), server: server.to_owned() });
    if let Some(message) = member.duplicate_message() {
        let previous = previous.map_or(&[][..], |status| &status.conditions);
        status.conditions = vec![ready_condition(previous, cluster.metadata.generation, false, "Duplicate", &message)];
    }
    status
}

#[cfg(test)]
mod tests {
    use kube::core::DeserializeGuard;
    use serde_json::json;

    use super::*;
    use crate::{members::fleet_of, net::error::TransportError};

    #[test]
    fn the_oldest_wins_in_any_order_and_names_break_ties() {
        let claim =
            |name, uid: &str, second| Claim { uid: uid.into(), created: Timestamp::from_second(second).ok(), name };
        let mut claims = [claim("a", "1", 9), claim("c", "1", 5), claim("b", "1", 5), claim("d", "2", 9)];
        for _ in 0..claims.len() {
            claims.rotate_left(1);
            assert_eq!(json!(originals(&claims)), json!({"a": "b", "c": "b"}));
        }
    }

    #[test]
    fn the_record_holds_until_a_probe_or_another_server_says_otherwise() {
        let status = serde_json::from_value(json!({"cluster": {"uid": "old", "server": "https://a"}})).unwrap();
        let ready = |uid: Option<&str>| Health::Ready {
            version: "v1".into(),
            cluster_uid: uid.map(Arc::from),
            impersonation_refusal: None,
        };
        for health in [Health::Unknown, Health::Down(TransportError::unauthorized()), ready(None)] {
            assert_eq!(cluster_uid(health.clone(), "https://a", Some(&status)).as_deref(), Some("old"));
            assert_eq!(cluster_uid(health, "https://b", Some(&status)), None);
        }
        assert_eq!(cluster_uid(ready(Some("new")), "https://a", Some(&status)).as_deref(), Some("new"));
    }

    #[test]
    fn only_a_member_that_is_added_later_waits_for_its_first_probe() {
        let object = |name: &str| Arc::new(DeserializeGuard(Ok(MemberCluster::new(name, Default::default()))));
        let clusters = ["first", "later"].map(|name| (name.to_owned(), object(name))).into();
        let registry = Registry::default();
        let mut duplicates = Duplicates::new(&registry);
        for names in [&["first"][..], &["first", "later"], &["first", "later"]] {
            registry.publish(duplicates.mark(fleet_of(names), &clusters));
            assert!(registry.fleet().unwrap().values().all(|member| member.is_routable == (member.name == "first")));
        }
    }
}
