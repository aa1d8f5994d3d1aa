//! Noticing replicas that have died, and so could not record that their agents are gone.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{
    Peers, Replica, StatusRecords,
    protocol::{PeerRoute, ProbeReply},
};
use crate::{
    api::AgentStatus,
    net::kube_http::{Body, Request},
};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A replica that misses this many probes in a row is taken for dead.
const MAX_MISSED_PROBES: u32 = 2;

/// Probes the replicas that are on record as holding sessions. It runs on the leader.
pub struct FailureDetector {
    replica: Replica,
    records: StatusRecords,
    peers: Arc<Peers>,
}

impl FailureDetector {
    pub fn new(replica: &Replica, records: &StatusRecords, peers: &Arc<Peers>) -> Self {
        Self { replica: replica.clone(), records: records.clone(), peers: peers.clone() }
    }

    /// Records the agents of each dead replica as disconnected. A replica that lives but cannot be reached contradicts
    /// that, and is then left alone until it has answered again.
    pub async fn detect_dead_replicas(&self) -> Infallible {
        let mut misses = BTreeMap::<Replica, u32>::new();
        loop {
            sleep(PROBE_INTERVAL).await;
            let holders: BTreeSet<Replica> =
                self.records.all().filter_map(|record| self.replica.other_holder(&record)).collect();
            misses.retain(|replica, _| holders.contains(replica));
            for holder in holders {
                let missed = misses.entry(holder.clone()).or_default();
                *missed = match self.probe(&holder).await {
                    ProbeReply::Alive => 0,
                    ProbeReply::Absent => missed.saturating_add(1),
                };
                if *missed == MAX_MISSED_PROBES && !self.disconnect_agents_of(&holder).await {
                    // The next miss tries again.
                    *missed -= 1;
                }
            }
        }
    }

    /// Asks for this very replica, since another may have inherited its address.
    async fn probe(&self, replica: &Replica) -> ProbeReply {
        let Ok(transport) = self.peers.transport(&replica.address, PeerRoute::Probe { replica: &replica.id }) else {
            return ProbeReply::Absent;
        };
        match timeout(PROBE_TIMEOUT, transport.send(Request::new(Body::empty()))).await {
            Ok(outcome) => ProbeReply::decode(&outcome),
            Err(_) => ProbeReply::Absent,
        }
    }

    /// Returns whether every status was written.
    async fn disconnect_agents_of(&self, dead: &Replica) -> bool {
        tracing::warn!(replica = dead.id, address = dead.address, "a replica does not answer on principal.peer_listen");
        let mut is_done = true;
        for record in self.records.all().filter(|record| self.replica.other_holder(record).as_ref() == Some(dead)) {
            let status = AgentStatus { connected: false, ..record.status() };
            is_done &= self.records.write(&record, &status).await.is_ok();
        }
        is_done
    }
}
