//! The sessions that are open on this replica.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{CloseReason, Session, disconnected};
use crate::net::{error::TransportError, transport::Transport};

/// The two kinds of request that an agent serves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgentService {
    Tunnel,
    LiveView,
}

/// The open sessions, of which an agent has at most one, and their tasks.
#[derive(Default)]
pub struct Sessions {
    by_agent: Mutex<HashMap<String, Arc<Session>>>,
    tasks: TaskTracker,
    draining: CancellationToken,
}

impl Sessions {
    pub fn get(&self, agent: &str) -> Option<Arc<Session>> {
        self.by_agent.lock().get(agent).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.by_agent.lock().values().cloned().collect()
    }

    /// The way to one of an agent's services, if its session is on this replica.
    pub fn transport(&self, agent: &str, service: AgentService) -> Result<Arc<dyn Transport>, TransportError> {
        let session = self.get(agent).ok_or_else(disconnected)?;
        match service {
            AgentService::Tunnel => session.tunnel().transport(),
            AgentService::LiveView => Ok(session.live_view().clone()),
        }
    }

    /// Closes every session, and any that opens later.
    pub fn start_drain(&self) {
        self.draining.cancel();
        self.tasks.close();
    }

    /// Waits until, after [`start_drain`](Self::start_drain), every session has recorded its end.
    pub async fn drained(&self) {
        self.tasks.wait().await;
    }

    /// A new token that the drain cancels.
    pub fn drain_token(&self) -> CancellationToken {
        self.draining.child_token()
    }

    /// Adds a session, and closes the one that its agent had.
    pub(super) fn insert(&self, session: &Arc<Session>) {
        let replaced = self.by_agent.lock().insert(session.agent().to_owned(), session.clone());
        if let Some(replaced) = replaced {
            replaced.close(CloseReason::Replaced);
        }
    }

    /// Removes this very session. Its agent may have a newer one by now.
    pub(super) fn remove(&self, session: &Arc<Session>) {
        let mut by_agent = self.by_agent.lock();
        if by_agent.get(session.agent()).is_some_and(|open| Arc::ptr_eq(open, session)) {
            by_agent.remove(session.agent());
        }
    }

    /// Runs a session's task, which the drain waits for.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }
}
