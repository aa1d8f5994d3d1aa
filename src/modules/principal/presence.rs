//! Showing agents' connections in their MemberClusters. The replica that holds a stream writes, and only on a change.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::Principal;
use crate::{
    api::AgentStatus,
    k8s::{
        error::CallError,
        object::{Key, Object},
        work_queue::{Queue, RequeueAfter},
    },
    link::unique_id,
};

pub struct Presence {
    /// Unique to this process.
    pub replica: String,
    queue: Queue<String>,
}

impl Default for Presence {
    fn default() -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "flagship".to_owned());
        Self { replica: format!("{host}_{}", unique_id()), queue: Queue::default() }
    }
}

pub fn stored(member: &Object) -> AgentStatus {
    AgentStatus::deserialize(&member.data["status"]["agent"]).unwrap_or_default()
}

impl Presence {
    pub fn mark(&self, agent: String) {
        self.queue.enqueue(agent);
    }

    pub async fn run(&self, principal: &Principal) -> Infallible {
        self.queue.run(16, |agent| async move { self.write(principal, &agent).await }).await
    }

    pub async fn write(&self, principal: &Principal, agent: &str) -> Result<RequeueAfter, CallError> {
        let Some(member) = principal.members.get(&Key::new("", agent)) else { return Ok(None) };
        let stored = stored(&member);
        let wanted = match principal.sessions.get(agent).map(|session| (session.status(principal, &stored), session)) {
            // The agent has moved on, and this replica has not noticed that its stream is dead.
            Some((ours, session))
                if stored.connected && stored.replica != self.replica && stored.connected_at > ours.connected_at =>
            {
                session.close("the agent has a newer stream to another replica");
                return Ok(None);
            }
            Some((ours, _)) => ours,
            None if stored.replica == self.replica => AgentStatus { connected: false, ..stored.clone() },
            None => return Ok(None),
        };
        if wanted != stored { publish(principal, &member, &wanted).await.map(|()| None) } else { Ok(None) }
    }
}

/// The time of a new connection. It is later than the last one's, whatever that replica's clock said.
pub fn connected_now(last: &AgentStatus) -> String {
    let after_last =
        last.connected_at.parse().ok().and_then(|at: Timestamp| at.checked_add(Duration::from_micros(1)).ok());
    format!("{:.6}", Timestamp::now().max(after_last.unwrap_or_default()))
}

pub async fn publish(principal: &Principal, member: &Object, status: &AgentStatus) -> Result<(), CallError> {
    match principal.members.api().patch_status(member, json!({"agent": status})).await {
        // The watch is about to deliver the newer state, which gets its own turn.
        Err(error) if !error.is_stale() => Err(error),
        _ => Ok(()),
    }
}
