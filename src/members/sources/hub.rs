//! Members from MemberCluster objects and their Secrets.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, ResourceExt, runtime::watcher};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    api::{MemberCluster, is_dns_label},
    k8s::{
        hub::Hub,
        kubeconfig::{embedded, embedded::SECRET_KEYS},
        store::{ByName, Decoded, Store},
    },
    members::{Backend, Config, Fleet, Health, Member, Registry, backend::Probing, duplicates::Duplicates},
    net::{
        direct::Direct,
        error::{Reason, TransportError},
        transport::Transport,
    },
    runtime::{health::Gate, leadership::Leadership, supervisor::Supervisor},
};

/// Makes the transport for a member's tunnel, from its name.
pub type Tunnels = Arc<dyn Fn(&str) -> Box<dyn Transport> + Send + Sync>;

#[derive(Clone)]
pub struct HubSource {
    tunnels: Option<Tunnels>,
    hub: Hub,
    config: Arc<Config>,
    registry: Registry,
    clusters: Store<Decoded<MemberCluster>>,
    secrets: Store<Decoded<Secret>>,
}

/// Everything that a member's transport is made from. While it stays equal, so do the member's connections.
#[derive(PartialEq)]
struct Route {
    uid: Option<String>,
    server: Option<String>,
    is_tunnel: bool,
    secret: Result<(String, BTreeMap<String, ByteString>), TransportError>,
}

impl HubSource {
    /// The source runs `clusters`, for everybody who shares that store.
    pub fn new(
        hub: &Hub,
        clusters: Store<Decoded<MemberCluster>>,
        config: &Config,
        registry: &Registry,
        tunnels: Option<Tunnels>,
    ) -> Self {
        Self {
            tunnels,
            hub: hub.clone(),
            config: Arc::new(config.clone()),
            registry: registry.clone(),
            clusters,
            secrets: Store::typed(
                Api::namespaced(hub.client.clone(), &hub.namespace),
                watcher::Config::default().fields("type!=helm.sh/release.v1"),
                keep_only_credentials,
            ),
        }
    }

    pub fn spawn(self, supervisor: &mut Supervisor, leadership: &Leadership) {
        let source = self.clone();
        supervisor.spawn_on_leader("member-status", leadership, move || {
            crate::members::status::keep_current(source.hub.clone(), source.clusters.clone(), source.registry.clone())
        });
        let gate = supervisor.health().gate("members", "members");
        supervisor.spawn("members", move || {
            let source = self.clone();
            let gate = gate.clone();
            async move {
                tokio::select! {
                    never = source.clusters.run(|_, _| ()) => Ok(never),
                    never = source.secrets.run(|_, _| ()) => Ok(never),
                    failed = source.follow(&gate) => failed,
                }
            }
        });
    }

    async fn follow(&self, gate: &Gate) -> anyhow::Result<Infallible> {
        let mut clusters = self.clusters.subscribe();
        let mut secrets = self.secrets.subscribe();
        let mut routes = BTreeMap::new();
        let mut monitors = JoinSet::new();
        let mut duplicates = Duplicates::new(&self.registry);
        loop {
            let started = Instant::now();
            clusters.mark_unchanged();
            secrets.mark_unchanged();
            let waiting_for = self.clusters.waiting_for().or_else(|| self.secrets.waiting_for());
            if waiting_for.is_none() {
                let objects = self.clusters.by_name();
                let fleet = self.build_fleet(&objects, &self.secrets.by_name(), &mut routes, &mut monitors);
                self.registry.publish(duplicates.mark(fleet, &objects));
            }
            gate.set(waiting_for);
            // A rebuild takes time in step with the fleet's size, so a large fleet's bursts are taken together.
            sleep(started.elapsed() * 4).await;
            tokio::select! {
                changed = clusters.changed() => changed?,
                changed = secrets.changed() => changed?,
                () = duplicates.changed(&self.clusters) => {}
                Some(ended) = monitors.join_next() => ended?,
            }
        }
    }

    fn build_fleet(
        &self,
        clusters: &ByName<MemberCluster>,
        secrets: &ByName<Secret>,
        routes: &mut BTreeMap<String, (Route, Arc<Backend>)>,
        monitors: &mut JoinSet<()>,
    ) -> Fleet {
        let mut previous = std::mem::take(routes);
        let mut fleet = Fleet::new();
        for (name, object) in clusters.iter().filter(|(name, _)| is_dns_label(name)) {
            let spec = object.0.as_ref().ok().map(|cluster| &cluster.spec);
            let route = Route {
                uid: object.uid(),
                server: spec.and_then(|spec| spec.server.clone()),
                is_tunnel: object.0.as_ref().is_ok_and(MemberCluster::has_tunnel),
                secret: self.secret_of(object, secrets),
            };
            let is_routable = object.0.as_ref().map_or(true, MemberCluster::is_routable);
            let backend = match previous.remove(name) {
                Some((old, backend)) if old == route => backend,
                old => {
                    let (server, transport) = self.transport(name, &route);
                    match old.filter(|(old, backend)| {
                        old.uid == route.uid && !server.is_empty() && backend.server() == server
                    }) {
                        // A renewed credential leaves open streams alone.
                        Some((_, backend)) => {
                            backend.replace_transport(transport);
                            backend
                        }
                        None => self.monitored(name, Backend::new(server, transport), monitors),
                    }
                }
            };
            let member = Member {
                name: name.clone(),
                labels: object.labels().clone(),
                identity: spec.and_then(|spec| spec.identity.clone()).unwrap_or_default(),
                is_routable,
                duplicate_of: None,
                secret: spec.and_then(|spec| Some(spec.secret_ref.as_ref()?.name.clone())),
                backend: backend.clone(),
            };
            fleet.insert(name.clone(), Arc::new(member));
            routes.insert(name.clone(), (route, backend));
        }
        fleet
    }

    fn secret_of(
        &self,
        object: &Decoded<MemberCluster>,
        secrets: &ByName<Secret>,
    ) -> Result<(String, BTreeMap<String, ByteString>), TransportError> {
        let invalid = |problem: String| TransportError::new(Reason::InvalidSpec, problem);
        let spec = &object.0.as_ref().map_err(|bad| invalid(format!("it does not decode: {}", bad.error)))?.spec;
        if let Some(name) = spec.identity.as_ref().and_then(|identity| identity.forbidden_target()) {
            return Err(invalid(format!("spec.identity maps to {name:?}; names may not be mapped into system:")));
        }
        if spec.is_agent_only() {
            return Err(TransportError::new(
                Reason::NoRoute,
                "the hub has no way to it; set spec.server and spec.secretRef, or principal.enabled here and \
                 tunnel.enabled on its agent",
            ));
        }
        let name = &spec.secret_ref.as_ref().ok_or_else(|| invalid("spec.secretRef is missing".to_owned()))?.name;
        let title = format!("Secret {}/{name}", self.hub.namespace);
        match secrets.get(name).and_then(|secret| secret.0.as_ref().ok()) {
            Some(secret) => Ok((title, secret.data.clone().unwrap_or_default())),
            None => Err(TransportError::new(
                Reason::SecretNotFound,
                format!("{title} does not exist; create it or change spec.secretRef"),
            )),
        }
    }

    /// The server's URL and a way to it. A member that is set up wrongly has an empty URL.
    fn transport(&self, name: &str, route: &Route) -> (String, Box<dyn Transport>) {
        if let (Some(tunnels), true, Err(TransportError { reason: Reason::NoRoute, .. })) =
            (&self.tunnels, route.is_tunnel, &route.secret)
        {
            return (format!("tunnel://{name}"), tunnels(name));
        }
        let access = route.secret.as_ref().map_err(TransportError::clone).and_then(|(title, data)| {
            embedded::from_secret(route.server.as_deref(), data).map_err(|failure| match failure.reason {
                Reason::InvalidServer => failure,
                reason => TransportError::new(reason, format!("{title}: {failure}")),
            })
        });
        match access {
            Ok((endpoint, credential)) => {
                (endpoint.server.to_string(), Box::new(Direct::new(endpoint, Arc::new(credential), self.config.dial())))
            }
            Err(failure) => (String::new(), Box::new(failure)),
        }
    }

    fn monitored(&self, name: &str, backend: Arc<Backend>, monitors: &mut JoinSet<()>) -> Arc<Backend> {
        let member = name.to_owned();
        let health_changes = self.registry.health_changes.clone();
        monitors.spawn(backend.clone().monitor(self.config.clone(), Probing::Always, move |health| {
            match health {
                Health::Down(TransportError { reason, message, .. }) => {
                    tracing::warn!(member, reason = reason.as_str(), "member is down: {message}");
                }
                _ => tracing::info!(member, "member is ready"),
            }
            health_changes.send_replace(());
        }));
        backend
    }
}

fn keep_only_credentials(secret: &mut Secret) {
    secret.data.get_or_insert_default().retain(|key, _| SECRET_KEYS.contains(&key.as_str()));
}
