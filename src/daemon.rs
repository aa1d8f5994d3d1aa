//! The one place that knows every module, and wires them together.

#[cfg(feature = "agent")]
pub mod agent;
pub mod config;
#[cfg(feature = "proxy")]
pub mod local;
mod overview;
mod publish;
mod signals;

use std::sync::Arc;

pub use config::Config;
use futures::FutureExt;
pub use signals::Signals;

use crate::{
    api::{MemberCluster, installation::Installation},
    k8s::{
        hub::Hub,
        store::{Decoded, Store},
    },
    members::{Registry, grants::Grants, sources::hub::HubSource},
    net::listener::Listener,
    runtime::{
        admin::{Admin, Collector},
        control::ControlPlane,
        election::Election,
        leadership::Leadership,
        memory,
        metrics::Series,
        supervisor::{ShutdownConfig, Supervisor},
    },
};

/// Every CRD that this build owns, as YAML documents.
pub fn crds() -> anyhow::Result<String> {
    let documents = crate::api::crds().iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
    #[cfg(feature = "acr_pull")]
    let documents = [documents, vec![crate::modules::acr_pull::CRDS.to_owned()]].concat();
    Ok(documents.join("---\n"))
}

/// Runs the daemon until it is told to stop. An error means that it could not start.
pub async fn serve(config: Config) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    crate::net::listener::allow_many_descriptors();
    let hub = Hub::connect(&config.hub).await?;
    let member_clusters = hub.member_cluster_store();
    let mut supervisor = Supervisor::default();
    let registry = Registry::default();
    let leadership = Leadership::default();
    let budget = config.memory.budget();
    let control = ControlPlane::start()?;

    let collectors = vec![members_metrics(&registry, &member_clusters), memory::collector(&budget)];
    let admin = Admin::install(&config.admin, supervisor.health().clone(), collectors, &control)?;
    let admin_listener = control.run(Listener::bind("admin.listen", config.admin.listen)).await?;

    let installation = Installation {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        modules: config.enabled_modules(),
        selector: config.hub.selector.to_string(),
        #[cfg(feature = "acr_pull")]
        acr_audience: config.acr_pull.enabled.then(|| config.acr_pull.token_audience.clone()),
        ..Installation::default()
    };
    let mut publisher = publish::Publisher {
        hub: hub.clone(),
        admin: admin.clone(),
        installation,
        proxy: None,
        principal: None,
        keeps_api_service: false,
    };
    let mut tunnels = None;
    let mut views = None;
    let grants =
        if publisher.installation.has("access") { Grants::spawn(&hub, &mut supervisor) } else { Grants::default() };

    #[cfg(feature = "proxy")]
    if config.proxy.enabled {
        let host = crate::modules::proxy::Host {
            hub: &hub,
            registry: &registry,
            grants: &grants,
            budget: &budget,
            leadership: &leadership,
        };
        let (certificate, store) = crate::modules::proxy::spawn(&config.proxy, host, &mut supervisor).await?;
        views = Some(store);
        publisher.proxy = Some(certificate);
        publisher.installation.proxy.url = config.proxy.public_url.clone();
        publisher.installation.reserved_prefixes = config.proxy.auth.reserved_prefixes.clone();
        publisher.keeps_api_service = config.proxy.api_service;
    }
    #[cfg(feature = "principal")]
    if config.principal.enabled {
        let principal = &config.principal;
        let host = crate::modules::principal::Host {
            hub: &hub,
            members: &member_clusters,
            registry: &registry,
            dial: &config.members.dial(),
            budget: &budget,
            leadership: &leadership,
        };
        let (transports, certificate) = crate::modules::principal::spawn(principal, host, &mut supervisor).await?;
        // Without TLS of its own, it is behind something whose certificate the system's roots vouch for.
        publisher.installation.principal.trust = certificate.is_none().then(Default::default);
        publisher.installation.principal.url = principal.public_url.clone();
        publisher.installation.argocd_namespace = principal.argocd_enabled.then(|| principal.argocd_namespace.clone());
        publisher.installation.argocd = principal.argocd_enabled.then(|| principal.argocd_settings(&hub.namespace));
        publisher.principal = certificate;
        tunnels = Some(transports);
    }
    #[cfg(feature = "access")]
    if config.access.enabled {
        let host = crate::modules::access::Host {
            hub: hub.clone(),
            member_clusters: member_clusters.clone(),
            registry: registry.clone(),
            grants: grants.clone(),
            reserved_prefixes: publisher.installation.reserved_prefixes.clone(),
        };
        crate::modules::access::spawn(&config.access, host, &mut supervisor, &leadership);
    }
    spawn_reconcilers(&config, &hub, &registry, &mut supervisor, &leadership)?;
    let sources =
        overview::Sources { namespace: hub.namespace.clone(), clusters: member_clusters.clone(), views, grants };
    admin.report_with(overview::reporter(&registry, sources, &leadership));
    // After the modules, so that those which observe the store see its first list.
    HubSource::new(&hub, member_clusters, &config.members, &registry, tunnels, publisher.installation.has("proxy"))
        .spawn(&mut supervisor, &leadership);
    let publisher = Arc::new(publisher);
    supervisor.spawn_on_leader("publisher", &leadership, move || publisher.clone().run());
    // A connection of its own, which the workers' load cannot delay.
    let hub_config = config.hub.clone();
    let lease_hub = control.run(async move { Hub::connect(&hub_config).await }).await?;
    let election = Election::new(&lease_hub, &config.leader_election, leadership, &control);
    supervisor.on_control_plane(&control, |supervisor| {
        supervisor.spawn_server("leader-election", move |draining| election.clone().run(draining));
    });
    run_until_stopped(supervisor, &control, admin, admin_listener, signals, &config.shutdown).await;
    Ok(())
}

/// Starts the enabled modules that need no more than the hub and the registry.
fn spawn_reconcilers(
    config: &Config,
    hub: &Hub,
    registry: &Registry,
    supervisor: &mut Supervisor,
    leadership: &Leadership,
) -> anyhow::Result<()> {
    #[cfg(feature = "acr_pull")]
    if config.acr_pull.enabled {
        crate::modules::acr_pull::spawn(&config.acr_pull, hub, registry, supervisor, leadership)?;
    }
    #[cfg(feature = "csr_approver")]
    if config.csr_approver.enabled {
        crate::modules::csr_approver::spawn(&config.csr_approver, hub, registry, supervisor, leadership)?;
    }
    #[cfg(feature = "gardener")]
    if config.gardener.enabled {
        crate::modules::gardener::spawn(&config.gardener, hub, supervisor, leadership)?;
    }
    #[cfg(feature = "importers")]
    if config.importers.enabled {
        crate::modules::importers::spawn(&config.importers, hub, supervisor, leadership);
    }
    #[cfg(feature = "token_requestor")]
    if config.token_requestor.enabled {
        crate::modules::token_requestor::spawn(&config.token_requestor, hub, registry, supervisor, leadership);
    }
    Ok(())
}

/// The members' gauges, and whether this replica's knowledge of them is current.
fn members_metrics(registry: &Registry, member_clusters: &Store<Decoded<MemberCluster>>) -> Collector {
    let registry = registry.clone();
    let member_clusters = member_clusters.clone();
    Box::new(move || {
        let mut series = registry.metrics();
        series.push(Series::new("flagship_hub_stale", &[], member_clusters.is_behind().into()));
        series
    })
}

async fn run_until_stopped(
    mut supervisor: Supervisor,
    control: &ControlPlane,
    admin: Arc<Admin>,
    listener: Listener,
    mut signals: Signals,
    shutdown: &ShutdownConfig,
) {
    // Last, so that /readyz never answers before every gate exists.
    supervisor.on_control_plane(control, |supervisor| {
        supervisor.spawn("admin", move || admin.clone().serve(listener.clone()));
    });
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");

    signals.next().await;
    tracing::info!("draining");
    supervisor.shut_down(shutdown, signals.next().map(drop)).await;
    tracing::info!("stopped");
}
