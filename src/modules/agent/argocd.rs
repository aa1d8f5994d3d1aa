//! Keeping this cluster's Argo CD objects in step with the hub.
//!
//! The principal's [`events`] only update an object's [`desired_state`] and enqueue it. [`apply`] then makes the
//! cluster match, and goes on doing so while the link is down. [`report`] tells the principal what the cluster has, as
//! [`local`] sees it. The same link answers Argo CD's [`live`] view.

mod apply;
mod config;
mod copies;
mod desired_state;
mod events;
mod live;
mod local;
mod report;

use std::{
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

pub use config::ArgoConfig;
use futures::future::BoxFuture;
use kube::Client;
use parking_lot::Mutex;

use self::{
    apply::Applier, desired_state::DesiredStates, events::EventHandler, live::AgentLiveView, local::LocalObjects,
    report::StateReporter,
};
use super::{
    connect::{PrincipalClient, Subscription},
    link::Synchronizer,
};
use crate::{
    k8s::{
        error::CallError,
        object::{Object, ObjectExt},
        work_queue::RequeueAfter,
    },
    link::{
        argocd::{Event, Kind, ObjectId},
        event_stream::{EventStream, StreamEnded},
    },
    net::transport::Transport,
};

/// The parts of the sync that outlast a link, and the wiring between them.
pub struct ArgoCdSync {
    local: Arc<LocalObjects>,
    desired: Arc<DesiredStates>,
    applier: Applier,
    /// The reporter of the current link, which owns it.
    reporter: Mutex<Weak<StateReporter>>,
    /// This cluster's API server, for the live view.
    cluster: Arc<dyn Transport>,
}

impl ArgoCdSync {
    pub fn new(config: &ArgoConfig, client: &Client, cluster: &Arc<dyn Transport>) -> Self {
        let local = Arc::new(LocalObjects::new(config, client));
        Self {
            applier: Applier::new(local.clone(), client),
            local,
            desired: Arc::default(),
            reporter: Mutex::default(),
            cluster: cluster.clone(),
        }
    }

    fn reporter(&self) -> Option<Arc<StateReporter>> {
        self.reporter.lock().upgrade()
    }

    /// Has an object that changed in this cluster applied and reported again.
    fn handle_change(&self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        let Some(object) = new.or(old) else { return };
        let id = ObjectId(kind, object.key());
        self.desired.handle_local_change(&id, object);
        if let Some(reporter) = self.reporter() {
            reporter.enqueue(id);
        }
    }

    /// Applies one object's desired state, acknowledges the events behind it, and has the outcome reported.
    async fn reconcile(&self, id: ObjectId) -> Result<RequeueAfter, CallError> {
        let Some((desired, acks)) = self.desired.start_apply(&id) else { return Ok(None) };
        let outcome = self.applier.apply(&id, &desired).await;
        acks.ack_unless_transient(&outcome);
        if let Ok(applied) = outcome {
            self.desired.finish_apply(&id, &desired, applied);
        }
        if let Some(reporter) = self.reporter() {
            match &outcome {
                // The principal learns from the next report that a refresh is done, even if nothing else changed.
                Ok(_) => reporter.applied(id, desired.refresh.is_some()),
                Err(error) if error.is_transient() => {}
                Err(error) => reporter.refused(id, error.to_string()),
            }
        }
        outcome.map(|_| None)
    }

    async fn watch_and_apply(&self) -> Infallible {
        tokio::select! {
            never = self.local.watch(|kind, old, new| self.handle_change(kind, old, new)) => never,
            never = self.desired.run(|id| self.reconcile(id)) => never,
        }
    }

    async fn sync(
        &self,
        stream: &EventStream,
        client: &PrincipalClient,
        Subscription { incoming, names, .. }: Subscription,
        silence_timeout: Duration,
    ) -> StreamEnded {
        // The principal is about to say everything again. What it leaves out, it no longer stands behind.
        self.desired.keep_only_deletions();
        let reporter = Arc::new(StateReporter::new(self.local.clone(), self.desired.clone()));
        *self.reporter.lock() = Arc::downgrade(&reporter);
        for id in self.local.synced_ids() {
            reporter.asked(id);
        }

        let handler = EventHandler::new(&self.local, &self.desired, &reporter, &names);
        let (live_view, live_requests) = AgentLiveView::new(&self.local, &*self.cluster, stream, client, &names);
        let handle_event = |event: Event, ack: &mut _| match event {
            Event::Live(message) => live_view.enqueue(*message),
            event => handler.handle_event(event, ack),
        };
        let resync = if self.local.is_managed() { Event::RequestList } else { Event::RequestResync };
        tokio::select! {
            ended = stream.receive(incoming, silence_timeout, handle_event) => ended,
            never = reporter.run(stream) => match never {},
            never = live_view.run(live_requests) => match never {},
            never = stream.send_until_acked(resync) => match never {},
        }
    }
}

impl Synchronizer for ArgoCdSync {
    fn run(&self) -> BoxFuture<'_, Infallible> {
        Box::pin(self.watch_and_apply())
    }

    fn is_ready(&self) -> bool {
        self.local.is_listed()
    }

    fn until_ready<'a>(&'a self, report: &'a (dyn Fn(&str) + Sync)) -> BoxFuture<'a, ()> {
        Box::pin(self.local.until_listed(report))
    }

    fn serve<'a>(
        &'a self,
        stream: &'a EventStream,
        client: &'a PrincipalClient,
        subscription: Subscription,
        silence_timeout: Duration,
    ) -> BoxFuture<'a, StreamEnded> {
        Box::pin(self.sync(stream, client, subscription, silence_timeout))
    }
}
