//! The aggregating proxy: one member, or many merged, as the calling user.
//!
//! A request passes through [`server`] and [`handler`], is admitted by [`access`], and becomes a [`call::Call`].
//! [`forward`] relays it to one member unchanged. [`merge`] answers it for a view, splicing members' replies with
//! [`json`].

mod access;
mod audit;
mod call;
mod config;
mod forward;
mod handler;
mod identity;
mod json;
mod merge;
mod route;
mod server;
mod streams;
mod views;

use std::{sync::Arc, time::Duration};

pub use config::Config;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    access::{Gatekeeper, HubGate},
    merge::Handles,
    views::Views,
};
use crate::{
    hub::Hub,
    listener::Listener,
    members::Registry,
    supervisor::{Leadership, Supervisor},
    tls::ServingCertificate,
};

/// What all requests share.
struct Proxy {
    gatekeeper: Gatekeeper,
    registry: Registry,
    views: Views,
    handles: Handles,
    config: Config,
    /// Connections and streams, which the drain waits for.
    tasks: TaskTracker,
    draining: CancellationToken,
}

impl Proxy {
    fn new(config: &Config, gatekeeper: Gatekeeper, registry: &Registry, views: Views) -> Arc<Self> {
        Arc::new(Self {
            gatekeeper,
            registry: registry.clone(),
            views,
            handles: Handles::default(),
            config: config.clone(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
        })
    }

    /// How often the hub is asked whether the caller of an open stream still has access.
    fn recheck_interval(&self) -> Duration {
        self.config.auth.cache_ttl.max(Duration::from_secs(1))
    }
}

/// Binds the proxy's port and hands its tasks to the supervisor.
pub async fn spawn(
    config: &Config,
    hub: &Hub,
    registry: &Registry,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    let listener = Listener::bind("proxy.listen", config.listen).await?;
    let certificate = ServingCertificate::new("proxy");
    let acceptor = certificate.acceptor()?;
    let (tls, tls_hub, gate) =
        (config.tls.clone(), hub.clone(), supervisor.health().gate("proxy-tls", "proxy certificate"));
    supervisor.spawn("proxy-tls", move || certificate.clone().maintain(tls.clone(), tls_hub.clone(), gate.clone()));

    let gatekeeper = Gatekeeper::Hub(Box::new(HubGate::spawn(hub, &config.auth, supervisor)));
    let proxy = Proxy::new(config, gatekeeper, registry, Views::spawn(hub, registry, supervisor, leadership));
    supervisor.spawn_server("proxy", move |draining| {
        server::serve(proxy.clone(), listener.clone(), acceptor.clone(), draining)
    });
    Ok(())
}
