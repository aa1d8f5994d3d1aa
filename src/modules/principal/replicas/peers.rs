//! Mutual TLS between replicas, under a CA that certifies nothing else.

use std::{collections::HashMap, sync::Arc};

use futures::FutureExt;
use parking_lot::Mutex;
use rustls::{pki_types::CertificateDer, sign::CertifiedKey};
use tokio_rustls::TlsAcceptor;

use super::protocol::PeerRoute;
use crate::{
    k8s::hub::Hub,
    link::tunnel::{ROUTE, Remote, Wire},
    modules::principal::session::disconnected,
    net::{
        connect::mutual_tls,
        dial::DialConfig,
        error::{Reason, TransportError},
        kube_http::{Request, Response},
        transport::Transport,
    },
    runtime::{
        certificates::{authority::Usage, serving, serving::ServingCertificate, shared_ca::SharedCa},
        supervisor::Supervisor,
    },
};

/// The name in every replica's certificate, since addresses come and go.
const SERVER_NAME: &str = "replica.flagship.invalid";
/// More than any installation has at once. Beyond it, pools for replicas that are long gone are dropped with the rest.
const MAX_POOLS: usize = 64;

/// This replica's credential for the others, and its connections to them.
pub struct Peers {
    ca: Arc<SharedCa>,
    certificate: Arc<ServingCertificate>,
    dial: Arc<DialConfig>,
    /// The pools by address.
    pools: Mutex<HashMap<String, PeerPool>>,
}

/// The connections to one replica. They last as long as the certificate that they present, which any change of the CA
/// replaces.
struct PeerPool {
    presented: Arc<CertifiedKey>,
    transport: Arc<dyn Transport>,
}

impl Peers {
    /// Starts the task that keeps this replica's certificate current.
    pub fn spawn(dial: &Arc<DialConfig>, hub: &Hub, supervisor: &mut Supervisor) -> Self {
        let ca = SharedCa::new("replica", hub);
        let config = serving::Config { names: vec![SERVER_NAME.into()], ..Default::default() };
        let certificate = ServingCertificate::spawn("replica-tls", config, &ca, Usage::ServerAndClient, supervisor);
        Self { ca, certificate, dial: dial.clone(), pools: Mutex::default() }
    }

    pub(super) fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        self.certificate.acceptor()
    }

    /// Waits until `chain` is not a replica's, which may be at once.
    pub(super) async fn until_distrusted(&self, chain: &[CertificateDer<'static>]) {
        let mut ca = self.ca.subscribe();
        ca.wait_for(|ca| !ca.as_ref().is_ok_and(|ca| ca.clients.verify(chain).is_some())).map(drop).await;
    }

    /// A transport whose requests go to `route` on the replica at `address`.
    pub(super) fn transport(&self, address: &str, route: PeerRoute<'_>) -> Result<Arc<dyn Transport>, TransportError> {
        Ok(Arc::new(Remote(RoutedPeer { pool: self.pool(address)?, route: route.to_string() })))
    }

    fn pool(&self, address: &str) -> Result<Arc<dyn Transport>, TransportError> {
        let (Ok(authority), Some(certificate)) = (self.ca.current(), self.certificate.current()) else {
            return Err(TransportError::new(Reason::Unreachable, "this replica has no certificate for the others yet"));
        };
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(address).filter(|pool| Arc::ptr_eq(&pool.presented, &certificate)) {
            return Ok(pool.transport.clone());
        }
        if pools.len() >= MAX_POOLS {
            pools.clear();
        }
        let transport = mutual_tls(address, SERVER_NAME, authority.trust(), certificate.clone(), &self.dial)?;
        pools.insert(address.to_owned(), PeerPool { presented: certificate, transport: transport.clone() });
        Ok(transport)
    }
}

/// Sends each request to one route of another replica.
struct RoutedPeer {
    pool: Arc<dyn Transport>,
    route: String,
}

impl Wire for RoutedPeer {
    async fn send(&self, mut request: Request) -> Result<Response, TransportError> {
        request.headers_mut().insert(ROUTE, self.route.parse().map_err(|_| disconnected())?);
        let lost =
            |error| TransportError::new(Reason::Unreachable, format!("the replica that holds its agent: {error}"));
        self.pool.send(request).await.map_err(lost)
    }
}
