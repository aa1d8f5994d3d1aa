//! A member's end of the link: it dials the principal, and keeps this cluster's Argo CD objects in step with the hub.
//!
//! Events from the principal only update an object's [`Wish`] and mark it. [`apply`] then makes the cluster match, and
//! goes on doing so while the link is down. [`report`] tells the principal what the cluster has. The same [`link`] lends
//! the API server through the [`tunnel`], and answers Argo CD's [`live`] view.

mod apply;
mod config;
mod connect;
mod copies;
mod desired_state;
mod identity;
mod link;
mod live;
mod report;
mod tunnel;
mod websocket;

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

pub use config::Config;
use kube::Client;
use parking_lot::Mutex;

use self::{config::ArgoConfig, desired_state::Wish, identity::Identity, report::Reporter};
use crate::{
    api::{AgentMode, keys::STARTED_OPERATIONS},
    k8s::{
        object::{Object, ObjectExt},
        object_api::{ObjectApi, resource},
        work_queue::Queue,
    },
    link::{
        argocd::{Kind, MAX_IN_FLIGHT, Mapping, ObjectId, Stores},
        event_stream::Acks,
    },
    net::transport::Transport,
    runtime::{health::Gate, supervisor::Supervisor},
};

/// A link that lasted this long was good, and its loss starts from the shortest pause.
const STABLE_LINK: Duration = Duration::from_secs(5);

struct Agent {
    config: Config,
    identity: Option<Identity>,
    /// This cluster's API server, for requests that are passed on.
    cluster: Arc<dyn Transport>,
    stores: Stores,
    namespaces: ObjectApi,
    wishes: Mutex<HashMap<ObjectId, (Wish, Acks)>>,
    unapplied: Queue<ObjectId>,
    /// Set while there is a link.
    reporter: Mutex<Option<Arc<Reporter>>>,
}

pub fn spawn(config: &Config, client: &Client, cluster: Arc<dyn Transport>, supervisor: &mut Supervisor) {
    let argocd = &config.argocd;
    let spans_namespaces = argocd.mapping == Mapping::Destination && !argocd.allowed_namespaces.is_empty();
    let agent = Arc::new(Agent {
        config: config.clone(),
        identity: Identity::new(config, client),
        cluster,
        stores: Stores::new(client, &argocd.namespace, if spans_namespaces { "" } else { &argocd.namespace }),
        namespaces: ObjectApi::new(client, resource("v1", "Namespace")),
        wishes: Mutex::default(),
        unapplied: Queue::default(),
        reporter: Mutex::default(),
    });
    let gate = supervisor.health().gate("agent", "link");
    supervisor.spawn("agent", move || agent.clone().run(gate.clone()));
}

impl Agent {
    fn argocd(&self) -> &ArgoConfig {
        &self.config.argocd
    }

    fn is_managed(&self) -> bool {
        self.argocd().mode == AgentMode::Managed
    }

    fn kinds(&self) -> &'static [Kind] {
        if self.is_managed() { &Kind::ALL } else { &Kind::MIRRORED }
    }

    async fn run(self: Arc<Self>, gate: Gate) -> anyhow::Result<Infallible> {
        tokio::select! {
            never = self.stores.run(self.kinds(), |kind, old, new| self.changed(kind, old, new)), if self.argocd().enabled => Ok(never),
            never = self.unapplied.run(MAX_IN_FLIGHT, |item| self.apply(item)) => Ok(never),
            never = self.stay_connected(&gate) => Ok(never),
        }
    }

    fn changed(&self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        let Some(item) = old.or(new).map(|object| ObjectId(kind, object.key())) else { return };
        if let Some((wish, _)) = self.wishes.lock().get_mut(&item) {
            // A copy that has to be made anew must not run its operations again.
            wish.started = new.or(old).and_then(|app| app.annotation(STARTED_OPERATIONS)).map(str::to_owned);
            self.unapplied.enqueue(item.clone());
        }
        self.reporter.lock().iter().for_each(|reporter| reporter.mark(item.clone()));
    }
}
