//! Reaching an agent from any replica.

use std::sync::Arc;

use super::{Peers, Replica, StatusRecords, protocol::PeerRoute};
use crate::{
    members::sources::hub::Tunnels,
    modules::principal::session::{AgentService, Sessions},
    net::{
        error::TransportError,
        transport::{LazyTransport, Transport},
    },
};

/// Finds the way to an agent: over its session if that is here, and otherwise through the replica that holds it.
pub struct AgentRouter {
    replica: Replica,
    records: StatusRecords,
    sessions: Arc<Sessions>,
    peers: Arc<Peers>,
}

impl AgentRouter {
    pub fn new(replica: &Replica, records: &StatusRecords, sessions: &Arc<Sessions>, peers: &Arc<Peers>) -> Self {
        Self { replica: replica.clone(), records: records.clone(), sessions: sessions.clone(), peers: peers.clone() }
    }

    /// The way to one of an agent's services, as of now.
    pub fn transport(&self, agent: &str, service: AgentService) -> Result<Arc<dyn Transport>, TransportError> {
        self.sessions.transport(agent, service).or_else(|not_here| {
            let holder =
                self.records.get(agent).and_then(|record| self.replica.other_holder(&record)).ok_or(not_here)?;
            self.peers.transport(&holder.address, PeerRoute::Agent { service, name: agent })
        })
    }

    /// Transports to members' tunnels, for the registry. They follow an agent from one replica to the next.
    pub fn tunnels(self: Arc<Self>) -> Tunnels {
        Arc::new(move |name| {
            let router = self.clone();
            let name = name.to_owned();
            Box::new(LazyTransport(move || router.transport(&name, AgentService::Tunnel)))
        })
    }
}
