//! Running a reconciler on each selected cluster, for as long as it is selected.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
};

use futures::{StreamExt, stream::FuturesUnordered};
use kube::Client;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Member, Registry};
use crate::{k8s::hub::Hub, util::config::Labels};

/// What the hub is called among clusters. No member can have this name.
pub const HUB: &str = "_hub";

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    #[serde(default)]
    pub hub: bool,
    /// Unset selects no member, and empty all of them.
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

#[derive(Clone)]
pub struct Cluster {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub client: Client,
}

/// A reconciler starts afresh when its member's labels or server change, since either may change what it is allowed.
/// All run in the caller's task, so they stop the instant that it does.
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
    let (mut running, mut fleets) = (FuturesUnordered::new(), registry.subscribe());
    if selection.hub {
        running.push(start(
            Cluster { name: HUB.to_owned(), labels: BTreeMap::new(), client: hub.client.clone() },
            CancellationToken::new(),
        ));
    }
    let mut served = HashMap::<String, (Arc<Member>, tokio_util::sync::DropGuard)>::new();
    loop {
        let fleet = fleets.borrow_and_update().clone().unwrap_or_default();
        let is_selected = |member: &Member| member.is_routable && selection.matches(&member.labels);
        served.retain(|name, (old, _)| {
            fleet.get(name).is_some_and(|new| {
                is_selected(new) && Arc::ptr_eq(&new.backend, &old.backend) && new.labels == old.labels
            })
        });
        for member in fleet.values().filter(|member| is_selected(member)) {
            served.entry(member.name.clone()).or_insert_with(|| {
                let (stop, Member { name, labels, backend, .. }) = (CancellationToken::new(), &**member);
                running.push(start(
                    Cluster { name: name.clone(), labels: labels.clone(), client: backend.client() },
                    stop.clone(),
                ));
                (member.clone(), stop.drop_guard())
            });
        }
        tokio::select! {
            changed = fleets.changed() => changed?,
            Some(_) = running.next() => {}
        }
    }
}
