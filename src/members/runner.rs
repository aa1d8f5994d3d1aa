//! Running a reconciler on each selected cluster, for as long as it is selected.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
};

use futures::{StreamExt, stream::FuturesUnordered};
use kube::Client;
use serde::{Deserialize, Serialize};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use super::{Member, Registry};
use crate::{k8s::hub::Hub, util::config::Labels};

/// What the hub is called among clusters. No member can have this name.
pub const HUB: &str = "_hub";

/// The clusters that a module works on.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    #[serde(default)]
    pub hub: bool,
    /// The labels of the members. Unset selects no member, and empty all of them.
    #[serde(default)]
    pub selector: Option<Labels>,
}

impl Default for Selection {
    fn default() -> Self {
        Self { hub: true, selector: None }
    }
}

impl Selection {
    pub fn includes(&self, cluster: &Cluster) -> bool {
        if cluster.name == HUB { self.hub } else { self.matches(&cluster.labels) }
    }

    fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}

/// The hub or a member, as a reconciler sees it.
#[derive(Clone)]
pub struct Cluster {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub client: Client,
}

/// A member whose reconciler runs until this is dropped.
struct ServedMember {
    member: Arc<Member>,
    _stop: DropGuard,
}

/// Runs `reconciler` on each selected cluster, all in the caller's future, so that they stop the instant that it does.
///
/// A reconciler starts afresh when its member's labels or server change, since either may change what it is allowed.
pub async fn run<F: Future<Output = Infallible>>(
    hub: &Hub,
    registry: &Registry,
    selection: &Selection,
    reconciler: impl Fn(Cluster) -> F,
) -> anyhow::Result<Infallible> {
    let start = |cluster: Cluster, stop: CancellationToken| {
        let span = tracing::error_span!("on", cluster = cluster.name);
        stop.run_until_cancelled_owned(reconciler(cluster).instrument(span))
    };
    let mut running = FuturesUnordered::new();
    if selection.hub {
        let cluster = Cluster { name: HUB.to_owned(), labels: BTreeMap::new(), client: hub.client.clone() };
        running.push(start(cluster, CancellationToken::new()));
    }
    let is_selected = |member: &Member| member.is_in_service() && selection.matches(&member.labels);
    let mut fleets = registry.subscribe();
    let mut served = HashMap::<String, ServedMember>::new();
    loop {
        let fleet = fleets.borrow_and_update().clone().unwrap_or_default();
        served.retain(|name, ServedMember { member: old, .. }| {
            fleet.get(name).is_some_and(|new| {
                is_selected(new) && Arc::ptr_eq(&new.backend, &old.backend) && new.labels == old.labels
            })
        });
        for (name, member) in fleet.iter() {
            if !is_selected(member) || served.contains_key(name) {
                continue;
            }
            let cluster =
                Cluster { name: name.clone(), labels: member.labels.clone(), client: member.backend.client() };
            let stop = CancellationToken::new();
            running.push(start(cluster, stop.clone()));
            served.insert(name.clone(), ServedMember { member: member.clone(), _stop: stop.drop_guard() });
        }
        tokio::select! {
            changed = fleets.changed() => changed?,
            Some(_) = running.next() => {}
        }
    }
}
