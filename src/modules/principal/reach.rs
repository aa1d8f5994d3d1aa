//! Reaching an agent from any replica: over its stream if that is here, and otherwise through the replica that has it.

use std::sync::Arc;

use super::{Principal, presence};
use crate::{
    k8s::object::Key,
    link::tunnel::{ROUTE, Remote, Wire},
    net::{
        error::{Reason, TransportError},
        kube_http::{Request, Response},
        transport::Transport,
    },
};

/// The two things that an agent lends.
#[derive(Clone, Copy)]
pub enum Service {
    Tunnel,
    LiveView,
}

impl Service {
    fn prefix(self) -> &'static str {
        match self {
            Self::Tunnel => "tunnel/",
            Self::LiveView => "live/",
        }
    }

    pub fn parse(route: &str) -> Option<(Self, &str)> {
        [Self::Tunnel, Self::LiveView].into_iter().find_map(|it| Some((it, route.strip_prefix(it.prefix())?)))
    }
}

pub fn disconnected() -> TransportError {
    TransportError::new(Reason::AgentDisconnected, "its agent is not connected; see the agent's log")
}

impl Principal {
    pub fn reach_here(&self, agent: &str, service: Service) -> Result<Arc<dyn Transport>, TransportError> {
        let session = self.sessions.get(agent).ok_or_else(disconnected)?;
        match service {
            Service::Tunnel => session.tunnel(),
            Service::LiveView => Ok(session.live_view()),
        }
    }

    pub fn reach(&self, agent: &str, service: Service) -> Result<Arc<dyn Transport>, TransportError> {
        self.reach_here(agent, service).or_else(|not_here| {
            let claim = self.members.get(&Key::new("", agent)).map(|member| presence::stored(&member));
            let claim =
                claim.filter(|claim| claim.connected && claim.replica != self.presence.replica).ok_or(not_here)?;
            Ok(Arc::new(self.through(&claim.address, format!("{}{agent}", service.prefix()))?))
        })
    }

    pub fn through(&self, address: &str, route: String) -> Result<Remote<Forwarded>, TransportError> {
        Ok(Remote(Forwarded { replica: self.peers.to(address)?, route }))
    }
}

pub struct Forwarded {
    replica: Arc<dyn Transport>,
    route: String,
}

impl Wire for Forwarded {
    async fn send(&self, mut request: Request) -> Result<Response, TransportError> {
        request.headers_mut().insert(ROUTE, self.route.parse().map_err(|_| disconnected())?);
        let lost =
            |failure| TransportError::new(Reason::Unreachable, format!("the replica that holds its agent: {failure}"));
        self.replica.send(request).await.map_err(lost)
    }
}
