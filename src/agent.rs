//! A member's end of the link: it dials the principal, and keeps this cluster's Argo CD objects in step with the hub.
//!
//! Events from the principal only update an object's [`Wish`] and mark it. [`apply`] then makes the cluster match, and
//! goes on doing so while the link is down. [`report`] tells the principal what the cluster has.

mod apply;
mod config;
mod connect;
mod copies;
mod report;
mod websocket;
mod wishes;

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

pub use config::Config;
use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{config::ArgoConfig, report::Reporter, wishes::Wish};
use crate::{
    api::AgentMode,
    argocd::{Event, IN_FLIGHT, Item, Kind, Link, Mapping, Receipts, Stores, operation::STARTED},
    backoff::Backoff,
    store::{Object, ObjectExt, Store, resource},
    supervisor::{Gate, Supervisor},
    work::Queue,
};

/// A link that lasted this long was good, and its loss starts from the shortest pause.
const STABLE_LINK: Duration = Duration::from_secs(5);

struct Agent {
    config: Config,
    stores: Stores,
    namespaces: Store,
    wishes: Mutex<HashMap<Item, (Wish, Receipts)>>,
    unapplied: Queue<Item>,
    /// Set while there is a link.
    reporter: Mutex<Option<Arc<Reporter>>>,
}

pub fn spawn(config: &Config, client: &Client, supervisor: &mut Supervisor) {
    let argocd = &config.argocd;
    let spans_namespaces = argocd.mapping == Mapping::Destination && !argocd.allowed_namespaces.is_empty();
    let agent = Arc::new(Agent {
        config: config.clone(),
        stores: Stores::new(client, &argocd.namespace, if spans_namespaces { "" } else { &argocd.namespace }),
        namespaces: Store::unwatched(client, resource("v1", "Namespace")),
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
            never = self.stores.run(self.kinds(), |kind, old, new| self.changed(kind, old, new)) => Ok(never),
            never = self.unapplied.run(IN_FLIGHT, |item| self.apply(item)) => Ok(never),
            never = self.stay_connected(&gate) => Ok(never),
        }
    }

    fn changed(&self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        let Some(item) = old.or(new).map(|object| Item(kind, object.key())) else { return };
        if let Some((wish, _)) = self.wishes.lock().get_mut(&item) {
            // A copy that has to be made anew must not run its operations again.
            wish.started = new.or(old).and_then(|app| app.annotation(STARTED)).map(str::to_owned);
            self.unapplied.mark(item.clone());
        }
        self.reporter.lock().iter().for_each(|reporter| reporter.mark(item.clone()));
    }

    async fn stay_connected(&self, gate: &Gate) -> Infallible {
        // What the principal asks is answered from the stores, so it must not ask before they are whole.
        for &kind in self.kinds() {
            self.stores.of(kind).synced(|problem| gate.set(Some(problem.to_owned()))).await;
        }
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        let connected = metrics::gauge!("flagship_agent_connected");
        let mut last_problem = String::new();
        loop {
            let ((link, outgoing), started) = (Link::new(None), Instant::now());
            let problem = match connect::subscribe(&self.config, outgoing).await {
                Ok(subscription) => {
                    tracing::info!("connected to the principal");
                    last_problem.clear();
                    connected.set(1);
                    gate.open();
                    self.sync(link, subscription).await
                }
                Err(problem) => problem,
            };
            *self.reporter.lock() = None;
            connected.set(0);
            gate.set(Some(format!("the principal: {problem}")));
            if std::mem::replace(&mut last_problem, problem) != last_problem {
                tracing::warn!(problem = ?last_problem, "no link to the principal");
            }
            if started.elapsed() >= STABLE_LINK {
                backoff.reset();
            }
            backoff.pause().await;
        }
    }

    /// Returns why the link ended.
    async fn sync(&self, link: Link, subscription: connect::Subscription) -> String {
        // The principal is about to say everything again. What it leaves out, it no longer stands behind.
        self.wishes.lock().retain(|_, (wish, _)| wish.deletion.is_some());
        let reporter = Arc::new(Reporter::default());
        *self.reporter.lock() = Some(reporter.clone());
        self.introduce(&reporter);

        let connect::Subscription { incoming, hub_namespace, name } = subscription;
        let (principal, interval) =
            (wishes::Principal { namespace: hub_namespace, calls_us: name }, self.config.principal.keepalive_interval);
        tokio::select! {
            why = link.receive(incoming, interval * 3, |event, receipt| self.note(event, receipt, &principal, &reporter)) => why,
            never = reporter.run(self, &link) => match never {},
            never = link.keep_busy(interval, Event::Ping) => match never {},
            never = link.insist(if self.is_managed() { Event::RequestList } else { Event::RequestResync }) => match never {},
        }
    }
}
