//! The aggregating proxy: one member, or many merged, as the calling user.
//!
//! A request passes through [`server`] and [`handler`], is identified by [`access`] and let in by [`admission`], and becomes a [`call::Call`].
//! [`forward`] relays it to one member unchanged. [`merge`] answers it for a view, splicing members' replies with
//! [`json`].

mod access;
mod admission;
mod audit;
mod call;
mod config;
mod forward;
mod guard;
mod handler;
mod identity;
mod json;
mod merge;
mod proxied;
mod quota;
mod reach;
mod route;
mod served;
mod server;
mod slot;
mod streams;
mod views;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
pub use config::Config;
pub use guard::{DeniedResource, Guard};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    access::{AccessControl, DelegatedAuth},
    audit::Sinks,
    merge::{AbsenceChecks, DiscoveryCache, Journals, ParkedLists},
    quota::Quotas,
    views::Views,
};
use crate::{
    api::ClusterView,
    k8s::{
        hub::Hub,
        store::{Decoded, Store},
    },
    members::{Registry, grants::Grants, sources::kubeconfig::DuplicateContexts},
    net::{listener::Listener, memory::MemoryBudget},
    runtime::{
        certificates::{
            authority::{Authority, Usage},
            serving::ServingCertificate,
            shared_ca::SharedCa,
        },
        leadership::Leadership,
        supervisor::Supervisor,
    },
};

#[cfg(fuzzing)]
pub mod fuzzing {
    pub use super::{json::*, merge::fuzzing::*, route::*};
    pub use crate::api::Names;

    pub fn unlimited() -> crate::net::memory::Allowance {
        crate::net::memory::Allowance::new(&crate::net::memory::unlimited(), 0)
    }
}

/// The state that all requests share.
struct Proxy {
    access: AccessControl,
    registry: Registry,
    views: Views,
    grants: Grants,
    /// What a local proxy takes away in every scope.
    guard: Guard,
    /// Set in a local proxy, whose members are told apart only when a view is first used.
    duplicates: Option<Arc<DuplicateContexts>>,
    audit_sinks: Sinks,
    journals: Journals,
    parked_lists: ParkedLists,
    absence_checks: AbsenceChecks,
    quotas: Quotas,
    discovery: DiscoveryCache,
    budget: MemoryBudget,
    config: Config,
    /// The tasks of connections and streams, which the drain waits for.
    tasks: TaskTracker,
    draining: CancellationToken,
}

impl Proxy {
    fn new(config: &Config, access: AccessControl, registry: &Registry, views: Views, budget: &MemoryBudget) -> Self {
        Self {
            access,
            registry: registry.clone(),
            views,
            grants: Grants::default(),
            guard: Guard::default(),
            duplicates: None,
            audit_sinks: Sinks::default(),
            journals: Journals::default(),
            parked_lists: ParkedLists::default(),
            absence_checks: AbsenceChecks::default(),
            quotas: Quotas::new(&config.limits),
            discovery: DiscoveryCache::new(budget),
            budget: budget.clone(),
            config: config.clone(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
        }
    }

    fn serve(self, listener: Listener, acceptor: TlsAcceptor, supervisor: &mut Supervisor) {
        let proxy = Arc::new(self);
        supervisor.spawn_server("proxy", move |draining| {
            server::serve(proxy.clone(), listener.clone(), acceptor.clone(), draining)
        });
    }

    /// How often the hub is asked whether the caller of an open stream still has access.
    fn recheck_interval(&self) -> Duration {
        self.config.auth.cache_ttl.max(Duration::from_secs(1))
    }
}

/// What the module takes from the daemon.
pub struct Host<'a> {
    pub hub: &'a Hub,
    pub registry: &'a Registry,
    pub grants: &'a Grants,
    pub budget: &'a MemoryBudget,
    pub leadership: &'a Leadership,
}

/// Binds the proxy's port and hands its tasks to the supervisor. Returns its certificate and its views.
pub async fn spawn(
    config: &Config,
    Host { hub, registry, grants, budget, leadership }: Host<'_>,
    supervisor: &mut Supervisor,
) -> anyhow::Result<(Arc<ServingCertificate>, Store<Decoded<ClusterView>>)> {
    let listener = Listener::bind("proxy.listen", config.listen).await?;
    let tls = config.tls.clone().reached_at(config.public_url.as_deref());
    let ca = SharedCa::new("proxy", hub);
    let certificate = ServingCertificate::spawn("proxy-tls", tls, &ca, Usage::Server, supervisor);
    let access = AccessControl::Hub(Box::new(DelegatedAuth::spawn(hub, &config.auth, supervisor)?));
    let views = Views::spawn(hub, registry, supervisor, leadership);
    let proxy = Proxy::new(config, access, registry, Views::Watched(Box::new(views.clone())), budget);
    let audit_sinks = Sinks::spawn(&config.audit, &proxy.tasks, supervisor)?;
    Proxy { grants: grants.clone(), audit_sinks, ..proxy }.serve(listener, certificate.acceptor()?, supervisor);
    Ok((certificate, views))
}

/// How to reach a local proxy. None of it outlives the process.
pub struct LocalAccess {
    pub address: SocketAddr,
    pub ca_pem: String,
    pub token: String,
}

/// Serves on a free loopback port, to whoever has a fresh token.
pub async fn spawn_local(
    config: &Config,
    guard: Guard,
    registry: &Registry,
    duplicates: Arc<DuplicateContexts>,
    budget: &MemoryBudget,
    supervisor: &mut Supervisor,
) -> anyhow::Result<LocalAccess> {
    let listener = Listener::bind("the loopback interface", ([127, 0, 0, 1], 0).into()).await?;
    let authority = Authority::generate("local")?;
    let certificate = ServingCertificate::new("proxy", config.tls.min_version);
    certificate.set(authority.issue(&["127.0.0.1".to_owned()], Duration::from_hours(24 * 365), Usage::Server)?);
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).map_err(|_| anyhow::anyhow!("the system has no source of randomness"))?;
    let token = BASE64_URL_SAFE_NO_PAD.encode(secret);

    let address = listener.address();
    let proxy = Proxy::new(config, AccessControl::Token(token.clone()), registry, Views::BuiltIn, budget);
    Proxy { guard, duplicates: Some(duplicates), ..proxy }.serve(listener, certificate.acceptor()?, supervisor);
    Ok(LocalAccess { address, ca_pem: authority.certificate_pem().to_owned(), token })
}
