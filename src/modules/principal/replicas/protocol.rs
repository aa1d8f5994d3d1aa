//! What replicas ask of each other, and how that is written in the tunnel's protocol. Replicas of different versions
//! run side by side during an upgrade, so these encodings cannot change.

use std::fmt;

use crate::{
    modules::principal::session::{AgentService, disconnected},
    net::{
        error::{Reason, TransportError},
        kube_http::Response,
    },
};

/// What a request to another replica is for. It is the value of the header [`ROUTE`](crate::link::tunnel::ROUTE).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PeerRoute<'a> {
    /// A service of an agent whose session that replica holds.
    Agent { service: AgentService, name: &'a str },
    /// The question whether it is the replica with this id. The answer is a [`ProbeReply`].
    Probe { replica: &'a str },
}

impl<'a> PeerRoute<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        match text.split_once('/')? {
            ("tunnel", name) => Some(Self::Agent { service: AgentService::Tunnel, name }),
            ("live", name) => Some(Self::Agent { service: AgentService::LiveView, name }),
            ("replica", replica) => Some(Self::Probe { replica }),
            _ => None,
        }
    }
}

impl fmt::Display for PeerRoute<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent { service: AgentService::Tunnel, name } => write!(out, "tunnel/{name}"),
            Self::Agent { service: AgentService::LiveView, name } => write!(out, "live/{name}"),
            Self::Probe { replica } => write!(out, "replica/{replica}"),
        }
    }
}

/// The outcome of a [`PeerRoute::Probe`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeReply {
    /// The replica that was asked for has answered.
    Alive,
    /// Another replica has answered, or none.
    Absent,
}

impl ProbeReply {
    /// No transport lies behind a probe's route, so both replies travel as failures of the tunnel. `Alive` has a reason
    /// that a failure to reach the replica never has.
    pub fn encode(self) -> TransportError {
        match self {
            Self::Alive => TransportError::new(Reason::NoTunnel, ""),
            Self::Absent => disconnected(),
        }
    }

    pub fn decode(outcome: &Result<Response, TransportError>) -> Self {
        match outcome {
            Err(TransportError { reason: Reason::NoTunnel, .. }) => Self::Alive,
            _ => Self::Absent,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_are_written_as_released_replicas_read_them() {
        for (text, route) in [
            ("tunnel/east", PeerRoute::Agent { service: AgentService::Tunnel, name: "east" }),
            ("live/east", PeerRoute::Agent { service: AgentService::LiveView, name: "east" }),
            ("replica/pod_1f", PeerRoute::Probe { replica: "pod_1f" }),
        ] {
            assert_eq!(route.to_string(), text);
            assert_eq!(PeerRoute::parse(text), Some(route));
        }
        assert_eq!(["", "tunnel", "other/east"].map(PeerRoute::parse), [None; 3]);
    }

    #[test]
    fn probes_are_answered_as_released_replicas_expect() {
        for (reason, reply) in [("NoTunnel", ProbeReply::Alive), ("AgentDisconnected", ProbeReply::Absent)] {
            assert_eq!(reply.encode().reason.as_str(), reason);
            assert_eq!(ProbeReply::decode(&Err(reply.encode())), reply);
        }
        assert_eq!(ProbeReply::decode(&Err(TransportError::new(Reason::Unreachable, ""))), ProbeReply::Absent);
        assert_eq!(ProbeReply::decode(&Ok(Response::default())), ProbeReply::Absent);
    }
}
