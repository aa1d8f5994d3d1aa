//! Mutual TLS between replicas, under a CA that certifies nothing else. A forwarded request is never forwarded again.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use rustls::sign::CertifiedKey;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    Principal,
    reach::{Service, disconnected},
};
use crate::{
    k8s::hub::Hub,
    link::tunnel,
    net::{
        connect::mutual_tls,
        dial::DialConfig,
        error::{Reason, TransportError},
        kube_http::{Body, Request},
        listener::Listener,
        transport::Transport,
    },
    runtime::{
        certificates::{authority::Usage, serving, serving::ServingCertificate, shared_ca::SharedCa},
        supervisor::Supervisor,
    },
    util::error::BoxError,
};

/// What every replica's certificate says, since addresses come and go.
const NAME: &str = "replica.flagship.invalid";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Followed by a replica's id. Only that replica answers it with [`ALIVE`].
const ROLL_CALL: &str = "replica/";
const ALIVE: Reason = Reason::NoTunnel;
/// More than any installation has at once. Beyond it, pools for replicas that are long gone are dropped with the rest.
const MAX_POOLS: usize = 64;

pub struct Peers {
    /// Where other replicas reach this one.
    pub address: String,
    ca: Arc<SharedCa>,
    certificate: Arc<ServingCertificate>,
    dialling: Arc<DialConfig>,
    /// By address. Each lasts as long as the certificate that it presents, which any change of the CA replaces.
    pools: Mutex<HashMap<String, Pool>>,
}

type Pool = (Arc<CertifiedKey>, Arc<dyn Transport>);

fn advertised(bound: SocketAddr, pod_ip: Option<&str>) -> SocketAddr {
    let own = pod_ip.and_then(|text| text.trim().parse().ok()).unwrap_or([127, 0, 0, 1].into());
    if bound.ip().is_unspecified() { SocketAddr::new(own, bound.port()) } else { bound }
}

impl Peers {
    pub fn spawn(listener: &Listener, dialling: &Arc<DialConfig>, hub: &Hub, supervisor: &mut Supervisor) -> Self {
        let (ca, config) =
            (SharedCa::new("replica", hub), serving::Config { names: vec![NAME.into()], ..Default::default() });
        Self {
            address: advertised(listener.address(), std::env::var("POD_IP").ok().as_deref()).to_string(),
            certificate: ServingCertificate::spawn("replica-tls", config, &ca, Usage::ServerAndClient, supervisor),
            ca,
            dialling: dialling.clone(),
            pools: Mutex::default(),
        }
    }

    pub fn to(&self, address: &str) -> Result<Arc<dyn Transport>, TransportError> {
        let (authority, certificate) = (self.ca.current().ok().zip(self.certificate.current())).ok_or_else(|| {
            TransportError::new(Reason::Unreachable, "this replica has no certificate for the others yet")
        })?;
        let mut pools = self.pools.lock();
        if let Some((_, pool)) = pools.get(address).filter(|(presented, _)| Arc::ptr_eq(presented, &certificate)) {
            return Ok(pool.clone());
        } else if pools.len() >= MAX_POOLS {
            pools.clear();
        }
        let pool = mutual_tls(address, NAME, authority.trust(), certificate.clone(), &self.dialling)?;
        pools.insert(address.to_owned(), (certificate, pool.clone()));
        Ok(pool)
    }
}

impl Principal {
    /// Whether this very replica answers at `address`, which another may have inherited.
    pub async fn is_alive(&self, replica: &str, address: &str) -> bool {
        let Ok(remote) = self.through(address, format!("{ROLL_CALL}{replica}")) else { return false };
        let answer = timeout(HANDSHAKE_TIMEOUT / 2, remote.send(Request::new(Body::empty()))).await;
        matches!(answer, Ok(Err(TransportError { reason: ALIVE, .. })))
    }
}

pub async fn serve(principal: Arc<Principal>, listener: Listener, draining: CancellationToken) -> anyhow::Result<()> {
    let acceptor = principal.peers.certificate.acceptor()?;
    while let Some((socket, address)) = draining.run_until_cancelled(listener.accept()).await {
        tokio::spawn(serve_connection(principal.clone(), acceptor.clone(), socket).map(move |ended| {
            ended.unwrap_or_else(|error| tracing::debug!(%address, %error, "a replica's connection ended badly"));
        }));
    }
    listener.close();
    Ok(())
}

async fn serve_connection(principal: Arc<Principal>, acceptor: TlsAcceptor, socket: TcpStream) -> Result<(), BoxError> {
    let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
    let (chain, mut ca) =
        (stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec(), principal.peers.ca.subscribe());
    let distrusted = ca.wait_for(|ca| !ca.as_ref().is_ok_and(|ca| ca.clients.verify(&chain).is_some())).map(drop);
    let find = move |route: &str| match Service::parse(route) {
        Some((service, agent)) => principal.reach_here(agent, service),
        None if route.strip_prefix(ROLL_CALL) == Some(&principal.presence.replica) => {
            Err(TransportError::new(ALIVE, ""))
        }
        None => Err(disconnected()),
    };
    tokio::select! {
        biased;
        () = distrusted => Err("its certificate is not a replica's".into()),
        ended = tunnel::serve(Box::new(stream), find) => Ok(ended?),
    }
}

#[test]
fn an_unspecified_address_is_advertised_as_the_pods() {
    let shown = |bound: &str, pod_ip| advertised(bound.parse().unwrap(), pod_ip).to_string();
    assert_eq!(shown("0.0.0.0:8444", Some("fd00::1")), "[fd00::1]:8444");
    assert_eq!(shown("10.0.0.1:1", Some("10.0.0.2")), "10.0.0.1:1");
    assert_eq!(shown("[::]:8444", None), "127.0.0.1:8444");
}
