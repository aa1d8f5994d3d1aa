//! Members from MemberCluster objects and their Secrets.

mod dial_schedule;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
};

use futures::FutureExt;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, runtime::watcher};
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use self::dial_schedule::DialSchedule;
use crate::{
    api::{ClusterIdentity, MemberCluster, ProviderRef, is_dns_label, keys::GARDENER_PURPOSE},
    k8s::{
        hub::Hub,
        kubeconfig::embedded::{self, SECRET_KEYS, SecretData},
        object::Key,
        store::{Decoded, Store},
    },
    members::{Backend, Config, Health, Member, Registry, backend::Probing, duplicates::Duplicates, providers},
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
    /// Whether members are no use unless they can be asked as other users.
    serves_callers: bool,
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
    provider: Option<ProviderRef>,
    secret: Result<(String, SecretData), TransportError>,
}

/// The names of the objects that have changed since the members were last brought up to date.
#[derive(Default)]
struct Changes {
    clusters: BTreeSet<String>,
    secrets: BTreeSet<String>,
}

/// The members as their objects describe them, before duplicates are taken out of routing.
struct Members {
    by_name: BTreeMap<String, Entry>,
    monitors: JoinSet<()>,
    dials: DialSchedule,
}

struct Entry {
    route: Route,
    member: Arc<Member>,
    /// What duplicates are told by: whether it has a status, and the cluster that this records.
    recorded: (bool, Option<ClusterIdentity>),
}

impl HubSource {
    /// The source runs `clusters`, for everybody who shares that store.
    pub fn new(
        hub: &Hub,
        clusters: Store<Decoded<MemberCluster>>,
        config: &Config,
        registry: &Registry,
        tunnels: Option<Tunnels>,
        serves_callers: bool,
    ) -> Self {
        Self {
            tunnels,
            serves_callers,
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
        let clusters = self.clusters.clone();
        supervisor.health().add_check(move || {
            let problem = "hub: its MemberClusters cannot be watched, so this replica's fleet may be stale";
            clusters.is_behind().then(|| problem.to_owned())
        });
        supervisor.spawn("members", move || self.clone().run(gate.clone()));
    }

    async fn run(self, gate: Gate) -> anyhow::Result<Infallible> {
        // After a restart of this task, the stores report only what differs from what they hold.
        let clusters = self.clusters.by_name().into_keys().collect();
        let changes = Mutex::new(Changes { clusters, ..Changes::default() });
        tokio::select! {
            never = self.clusters.run_touched(|cluster| _ = changes.lock().clusters.insert(cluster.name_any())) => Ok(never),
            never = self.secrets.run_touched(|secret| _ = changes.lock().secrets.insert(secret.name_any())) => Ok(never),
            failed = self.follow(&changes, &gate) => failed,
        }
    }

    async fn follow(&self, changes: &Mutex<Changes>, gate: &Gate) -> anyhow::Result<Infallible> {
        let mut clusters = self.clusters.subscribe();
        let mut secrets = self.secrets.subscribe();
        let mut members = Members { by_name: BTreeMap::new(), monitors: JoinSet::new(), dials: DialSchedule::new() };
        let mut duplicates = Duplicates::new(&self.registry);
        let mut is_due = true;
        let mut is_ready = false;
        loop {
            let started = Instant::now();
            clusters.mark_unchanged();
            secrets.mark_unchanged();
            let mut waiting_for = self.clusters.waiting_for().or_else(|| self.secrets.waiting_for());
            let is_synced = waiting_for.is_none();
            if is_synced {
                let changes = std::mem::take(&mut *changes.lock());
                is_due |= self.apply(changes, &mut members);
                if std::mem::take(&mut is_due) {
                    let fleet = members.by_name.iter().map(|(name, entry)| (name.clone(), entry.member.clone()));
                    self.registry.publish(duplicates.mark(fleet.collect(), &self.clusters.by_name()));
                }
                is_ready |= members.dials.last() <= Instant::now();
                waiting_for = (!is_ready).then(|| "every member to have been dialled".to_owned());
            }
            gate.set(waiting_for);
            // Publishing takes time in step with the fleet's size, so a large fleet's bursts are taken together.
            sleep(started.elapsed() * 4).await;
            tokio::select! {
                changed = clusters.changed() => changed?,
                changed = secrets.changed() => changed?,
                () = duplicates.changed(&self.clusters) => is_due = true,
                () = sleep_until(members.dials.last()), if is_synced && !is_ready => {}
                Some(ended) = members.monitors.join_next() => ended?,
            }
        }
    }

    /// Brings the members that `changes` concern up to date. Returns whether that makes a difference to the fleet.
    fn apply(&self, Changes { mut clusters, secrets }: Changes, members: &mut Members) -> bool {
        if !secrets.is_empty() {
            let uses_one = |entry: &Entry| entry.member.secret.as_ref().is_some_and(|name| secrets.contains(name));
            clusters.extend(
                members.by_name.values().filter(|entry| uses_one(entry)).map(|entry| entry.member.name.clone()),
            );
        }
        let mut has_changed = false;
        for name in clusters.into_iter().filter(|name| is_dns_label(name)) {
            let old = members.by_name.remove(&name);
            let Some(object) = self.clusters.get(&Key::new("", &name)) else {
                has_changed |= old.is_some();
                continue;
            };
            let new = self.entry(&object, old.as_ref(), members);
            has_changed |= old.is_none_or(|old| old.member != new.member || old.recorded != new.recorded);
            members.by_name.insert(name, new);
        }
        has_changed
    }

    fn entry(&self, object: &Decoded<MemberCluster>, old: Option<&Entry>, members: &mut Members) -> Entry {
        let name = object.name_any();
        let cluster = object.0.as_ref().ok();
        let spec = cluster.map(|cluster| &cluster.spec);
        let route = Route {
            uid: object.uid(),
            server: spec.and_then(|spec| spec.server.clone()),
            is_tunnel: cluster.is_some_and(MemberCluster::has_tunnel),
            provider: spec.and_then(|spec| spec.credential_provider.clone()),
            secret: self.secret_of(object),
        };
        let secret = spec.and_then(|spec| Some(spec.secret_ref.as_ref()?.name.clone()));
        let member = Member {
            labels: object.labels().clone(),
            identity: spec.and_then(|spec| spec.identity.clone()).unwrap_or_default(),
            is_routable: cluster.is_none_or(MemberCluster::is_routable),
            is_suspended: spec.is_some_and(|spec| spec.suspended),
            duplicate_of: None,
            renews_itself: secret.as_ref().is_some_and(|name| self.requests_a_token(name)),
            secret,
            backend: self.backend(&name, &route, old, members),
            name,
        };
        let status = cluster.and_then(|cluster| cluster.status.as_ref());
        let recorded = (status.is_some(), status.and_then(|status| status.cluster.clone()));
        Entry { route, member: Arc::new(member), recorded }
    }

    fn requests_a_token(&self, secret: &str) -> bool {
        let secret = self.secrets.get(&Key::new(&self.hub.namespace, secret));
        secret.is_some_and(|secret| secret.labels().contains_key(GARDENER_PURPOSE))
    }

    /// The backend for `route`, which is the `old` one for as long as that leads to the same server.
    fn backend(&self, name: &str, route: &Route, old: Option<&Entry>, members: &mut Members) -> Arc<Backend> {
        if let Some(old) = old.filter(|old| old.route == *route) {
            return old.member.backend.clone();
        }
        let (server, transport) = self.transport(name, route);
        match old
            .filter(|old| old.route.uid == route.uid && !server.is_empty() && old.member.backend.server() == server)
        {
            // A renewed credential leaves open streams alone.
            Some(old) => {
                old.member.backend.replace_transport(transport);
                old.member.backend.clone()
            }
            None => self.monitored(name, Backend::new(server, transport), members),
        }
    }

    fn secret_of(&self, object: &Decoded<MemberCluster>) -> Result<(String, SecretData), TransportError> {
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
        if spec.secret_ref.is_none() && spec.credential_provider.is_some() {
            return Ok(Default::default());
        }
        let name = &spec.secret_ref.as_ref().ok_or_else(|| invalid("spec.secretRef is missing".to_owned()))?.name;
        let title = format!("Secret {}/{name}", self.hub.namespace);
        match self.secrets.get(&Key::new(&self.hub.namespace, name)).as_ref().and_then(|secret| secret.0.as_ref().ok())
        {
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
        self.dialled(name, route).unwrap_or_else(|failure| (String::new(), Box::new(failure)))
    }

    fn dialled(&self, name: &str, route: &Route) -> Result<(String, Box<dyn Transport>), TransportError> {
        let (title, data) = route.secret.as_ref().map_err(TransportError::clone)?;
        let about_secret = |failure: TransportError| match failure.reason {
            Reason::InvalidServer => failure,
            reason => TransportError::new(reason, format!("{title}: {failure}")),
        };
        if let Some(provider) = &route.provider {
            let (cluster, _) = embedded::read_secret(route.server.as_deref(), data).map_err(about_secret)?;
            return providers::connect(&self.config, name, provider, &cluster);
        }
        let (endpoint, credential) = embedded::from_secret(route.server.as_deref(), data).map_err(about_secret)?;
        let transport = Direct::new(endpoint, Arc::new(credential), self.config.dial());
        Ok((transport.server(), Box::new(transport)))
    }

    fn monitored(&self, name: &str, backend: Arc<Backend>, members: &mut Members) -> Arc<Backend> {
        let member = name.to_owned();
        let health_changes = self.registry.health_changes.clone();
        let probing = Probing::Always { checks_impersonation: self.serves_callers };
        let monitor = backend.clone().monitor(self.config.clone(), probing, move |health| {
            match (health, health.impersonation_problem()) {
                (_, Some(problem)) => tracing::warn!(member, "member is not ready: {problem}"),
                (Health::Down(TransportError { reason, message, .. }), _) => {
                    tracing::warn!(member, reason = reason.as_str(), "member is down: {message}");
                }
                _ => tracing::info!(member, "member is ready"),
            }
            health_changes.send_replace(());
        });
        members.monitors.spawn(sleep_until(members.dials.add()).then(|()| monitor));
        backend
    }
}

fn keep_only_credentials(secret: &mut Secret) {
    secret.data.get_or_insert_default().retain(|key, _| SECRET_KEYS.contains(&key.as_str()));
}
