//! Several replicas of the principal, of which any may hold an agent's session.
//!
//! [`presence`] writes to each agent's [record](records) which replica that is. The [`router`] reads that to forward
//! requests through [`peers`] to that replica's [`server`]. The leader checks the [`liveness`] of the replicas on record.

mod liveness;
mod peers;
mod presence;
mod protocol;
mod records;
mod router;
mod server;

use std::net::{Ipv4Addr, SocketAddr};

pub use liveness::FailureDetector;
pub use peers::Peers;
pub use presence::Presence;
pub use records::StatusRecords;
pub use router::AgentRouter;
pub use server::PeerServer;

use self::records::StatusRecord;
use crate::link::unique_id;

/// One process that runs the principal.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub struct Replica {
    /// An id that no other process has had.
    id: String,
    /// The address at which other replicas reach it. A later process may inherit that.
    address: String,
}

impl Replica {
    /// This replica, which has bound `principal.peer_listen` at `bound`.
    pub fn this_process(bound: SocketAddr) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "flagship".to_owned());
        let address = advertised(bound, std::env::var("POD_IP").ok().as_deref());
        Self { id: format!("{host}_{}", unique_id()), address: address.to_string() }
    }

    /// The replica that is on record as holding an agent's session, unless that is this one.
    fn other_holder(&self, record: &StatusRecord) -> Option<Self> {
        let status = record.status();
        let is_elsewhere = status.connected && status.replica != self.id;
        is_elsewhere.then_some(Self { id: status.replica, address: status.address })
    }
}

fn advertised(bound: SocketAddr, pod_ip: Option<&str>) -> SocketAddr {
    let own = pod_ip.and_then(|text| text.trim().parse().ok()).unwrap_or(Ipv4Addr::LOCALHOST.into());
    if bound.ip().is_unspecified() { SocketAddr::new(own, bound.port()) } else { bound }
}

#[test]
fn an_unspecified_address_is_advertised_as_the_pods() {
    let shown = |bound: &str, pod_ip| advertised(bound.parse().unwrap(), pod_ip).to_string();
    assert_eq!(shown("0.0.0.0:8444", Some("fd00::1")), "[fd00::1]:8444");
    assert_eq!(shown("10.0.0.1:1", Some("10.0.0.2")), "10.0.0.1:1");
    assert_eq!(shown("[::]:8444", None), "127.0.0.1:8444");
}
