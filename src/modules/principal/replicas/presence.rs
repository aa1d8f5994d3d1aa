//! Showing agents' connections in their records. The replica that holds a session writes, and only on a change.

use std::{convert::Infallible, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{Replica, StatusRecords};
use crate::{
    api::AgentStatus,
    k8s::{
        error::CallError,
        work_queue::{Queue, RequeueAfter},
    },
    members::Registry,
    modules::principal::session::{CloseReason, Session, Sessions},
};

const MAX_CONCURRENT_WRITES: usize = 16;
const MAX_ORPHANS_IN_STATUS: usize = 20;

/// Keeps `status.agent` true for this replica's sessions, and has a member probed when its agent comes, goes or moves.
pub struct Presence {
    replica: Replica,
    records: StatusRecords,
    sessions: Arc<Sessions>,
    registry: Registry,
    /// The agents whose status may be out of date.
    queue: Queue<String>,
}

impl Presence {
    pub fn new(replica: &Replica, records: &StatusRecords, sessions: &Arc<Sessions>, registry: &Registry) -> Self {
        Self {
            replica: replica.clone(),
            records: records.clone(),
            sessions: sessions.clone(),
            registry: registry.clone(),
            queue: Queue::default(),
        }
    }

    pub async fn run(&self) -> Infallible {
        self.queue.run(MAX_CONCURRENT_WRITES, |agent| async move { self.reconcile(&agent).await }).await
    }

    pub fn enqueue(&self, agent: &str) {
        self.queue.enqueue(agent.to_owned());
    }

    /// Takes in a change of the agent's MemberCluster, whoever made it.
    pub fn member_changed(&self, agent: &str, before: &AgentStatus, after: &AgentStatus) {
        if before.connected != after.connected || before.replica != after.replica {
            self.registry.wake(agent);
        }
        self.enqueue(agent);
    }

    /// Records the end of a session. The first attempt is not left to the queue, so that a drain waits for it.
    pub async fn session_ended(&self, agent: &str) {
        drop(self.reconcile(agent).await);
        self.enqueue(agent);
        self.registry.wake(agent);
    }

    /// The `connectedAt` of a session that opens now. It is later than the last one's, whatever that replica's clock
    /// said.
    pub fn next_connected_at(&self, agent: &str) -> String {
        let last = self.records.get(agent).and_then(|record| record.status().connected_at.parse::<Timestamp>().ok());
        let after_last = last.and_then(|last| last.checked_add(Duration::from_micros(1)).ok());
        format!("{:.6}", Timestamp::now().max(after_last.unwrap_or_default()))
    }

    async fn reconcile(&self, agent: &str) -> Result<RequeueAfter, CallError> {
        let Some(record) = self.records.get(agent) else { return Ok(None) };
        let stored = record.status();
        let is_ours = stored.replica == self.replica.id;
        let wanted = match self.sessions.get(agent).filter(|session| !session.is_closed()) {
            // The agent has moved on, and this replica has not noticed that its stream is dead.
            Some(session) if stored.connected && !is_ours && stored.connected_at.as_str() > session.connected_at() => {
                session.close(CloseReason::MovedToAnotherReplica);
                return Ok(None);
            }
            Some(session) => self.status_of(&session, &stored),
            None if is_ours => AgentStatus { connected: false, ..stored.clone() },
            None => return Ok(None),
        };
        if wanted != stored {
            self.records.write(&record, &wanted).await?;
        }
        Ok(None)
    }

    fn status_of(&self, session: &Session, stored: &AgentStatus) -> AgentStatus {
        let capabilities = session.capabilities();
        AgentStatus {
            connected: true,
            version: session.version().to_owned(),
            connected_at: session.connected_at().to_owned(),
            replica: self.replica.id.clone(),
            address: self.replica.address.clone(),
            tunnel: stored.tunnel || capabilities.offers_tunnel,
            argocd: stored.argocd || capabilities.syncs,
            orphaned_applications: session.sync().map(|sync| sync.orphans(MAX_ORPHANS_IN_STATUS)).unwrap_or_default(),
        }
    }
}
