//! Sync, refresh and terminate: what users ask of an Application on the hub, in either mode.

mod delivery;
mod refresh;

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::Value;

use self::{
    delivery::{Delivery, Next},
    refresh::Refresh,
};
use super::{AGENT_ERROR, SyncSession, routing::payload};
use crate::{
    api::keys::{ARGOCD_HYDRATE, ARGOCD_REFRESH, ARGOCD_REFRESH_REQUEST},
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        work_queue::RequeueAfter,
    },
    link::argocd::{Action, Event, Kind, ObjectId, operation},
};

/// The id of the last operation that an agent took, by Application.
pub type DeliveredOperations = Arc<Mutex<HashMap<Key, String>>>;

/// The requests that one session has sent, so that each is sent once and none is waited for for ever.
pub struct Requests<'a> {
    session: &'a SyncSession,
    delivered: DeliveredOperations,
    deliveries: Mutex<HashMap<Key, Delivery>>,
    refreshes: Mutex<HashMap<Key, Refresh>>,
    /// The start time of the operation that the agent was told to terminate.
    terminations: Mutex<HashMap<Key, Value>>,
}

impl<'a> Requests<'a> {
    pub fn new(session: &'a SyncSession, delivered: DeliveredOperations) -> Self {
        let (deliveries, refreshes, terminations) = Default::default();
        Self { session, delivered, deliveries, refreshes, terminations }
    }

    /// Edits the hub's Application before it is [sent](Self::send): new requests get their ids, and those that are done
    /// or will never be are removed.
    pub fn prepare(&self, app: &mut Object) {
        self.stamp(app);
        if operation::is_terminated_before_start(app) {
            operation::abandon(app, "Failed", "Operation terminated");
        } else if self.next_for_lost_operation(app) == Some(Next::GiveUp) {
            operation::abandon(app, "Error", "the agent took this operation but never started it; see the agent's log");
        }
        self.clear_refresh_if(app, Refresh::has_expired);
        // Only a refresh has an end that reports show.
        if app.annotation(ARGOCD_HYDRATE).is_some() && app.annotation(ARGOCD_REFRESH).is_none() {
            app.set_annotation(ARGOCD_REFRESH, Some("normal"));
        }
    }

    /// Gives a request its id. RollingSync writes its request again and again without one, and that stays one request.
    pub fn stamp(&self, app: &mut Object) {
        if let Some(delivery) = self.deliveries.lock().get(&app.key()) {
            operation::restore_id(app, &delivery.operation);
        }
        operation::stamp(app);
    }

    /// Sends whatever `app` asks for that the agent has not been told. Returns the time to the nearest deadline.
    pub async fn send(&self, app: &Object) -> Result<RequeueAfter, CallError> {
        self.send_termination(app).await?;
        // Stock agents ignore an operation meanwhile.
        if operation::state(app)["phase"] != "Terminating" {
            self.send_operation(app).await?;
        }
        // Last, since a stock agent may never acknowledge it.
        self.send_refresh(app).await?;
        let for_operation = match self.next_for_lost_operation(app) {
            Some(Next::Wait(time)) => Some(time),
            Some(Next::SendAgain | Next::GiveUp) => Some(Duration::from_secs(1)),
            None => None,
        };
        Ok(self.refreshes.lock().get(&app.key()).map(Refresh::time_left).into_iter().chain(for_operation).min())
    }

    pub async fn send_termination(&self, app: &Object) -> Result<(), CallError> {
        let key = app.key();
        let state = operation::state(app);
        if state["phase"] != "Terminating" {
            self.terminations.lock().remove(&key);
        } else if self.terminations.lock().get(&key) != Some(&state["startedAt"]) {
            let mut payload = payload(app);
            set(&mut payload.data, &["status", "operationState"], state.clone());
            self.deliver(Action::TerminateOperation, payload).await?;
            self.terminations.lock().insert(key, state["startedAt"].clone());
        }
        Ok(())
    }

    async fn deliver(&self, action: Action, payload: Object) -> Result<(), CallError> {
        self.session.events.deliver(Event::object(Kind::Application, action, payload)).await
    }

    fn is_delivered(&self, key: &Key, id: &str) -> bool {
        self.delivered.lock().get(key).is_some_and(|delivered| delivered == id)
    }

    /// What to do if the agent has taken the requested operation, and no report shows it. Ours loses none, unless it
    /// refuses the whole Application.
    fn next_for_lost_operation(&self, app: &Object) -> Option<Next> {
        let key = app.key();
        let id = operation::id(operation::requested(app)?)?;
        let is_refused = app.list("/status/conditions").iter().any(|condition| condition["type"] == AGENT_ERROR);
        if (self.session.is_our_agent() && !is_refused)
            || operation::has_started(app, id)
            || !self.is_delivered(&key, id)
        {
            return None;
        }
        let is_member_busy = matches!(operation::state(app)["phase"].as_str(), Some("Running" | "Terminating"));
        self.deliveries.lock().get_mut(&key).map(|delivery| delivery.next(is_member_busy))
    }

    async fn send_operation(&self, app: &Object) -> Result<(), CallError> {
        let key = app.key();
        let Some((requested, id)) = operation::requested(app).and_then(|asked| Some((asked, operation::id(asked)?)))
        else {
            self.deliveries.lock().remove(&key);
            // Our agent may be holding a request that has been withdrawn, until another operation ends.
            let delivered = self.delivered.lock().get(&key).cloned();
            if delivered.is_some_and(|id| !operation::has_started(app, &id)) && self.session.is_our_agent() {
                self.deliver(Action::SetOperation, payload(app)).await?;
            }
            self.delivered.lock().remove(&key);
            return Ok(());
        };
        if self.deliveries.lock().get(&key).is_none_or(|delivery| operation::id(&delivery.operation) != Some(id)) {
            self.deliveries.lock().insert(key.clone(), Delivery::new(requested));
        }
        let has_it = self.is_delivered(&key, id) && self.next_for_lost_operation(app) != Some(Next::SendAgain);
        if has_it || operation::has_started(app, id) {
            return Ok(());
        }
        let mut payload = payload(app);
        set(&mut payload.data, &["operation"], requested.clone());
        let action =
            if predates_set_operation(&self.session.version) { Action::SpecUpdate } else { Action::SetOperation };
        self.deliver(action, payload).await?;
        self.deliveries.lock().entry(key.clone()).and_modify(Delivery::mark_sent);
        self.delivered.lock().insert(key, id.to_owned());
        Ok(())
    }

    async fn send_refresh(&self, app: &Object) -> Result<(), CallError> {
        let key = app.key();
        let Some(kind) = app.annotation(ARGOCD_REFRESH) else {
            self.refreshes.lock().remove(&key);
            return Ok(());
        };
        let acknowledged = {
            let mut refreshes = self.refreshes.lock();
            let sent = refreshes.remove(&key).filter(|sent| sent.kind == kind);
            let refresh = sent.unwrap_or_else(|| Refresh::new(app, kind, self.session.is_our_agent()));
            refreshes.entry(key).or_insert(refresh).acknowledged.clone()
        };
        if acknowledged.is_cancelled() {
            return Ok(());
        }
        let mut payload = payload(app);
        for name in ARGOCD_REFRESH_REQUEST {
            payload.set_annotation(name, app.annotation(name));
        }
        let event = Event::object(Kind::Application, Action::SpecUpdate, payload);
        self.session.events.deliver_and_signal(event, acknowledged).await
    }

    /// Takes in a report, which may show that a refresh is done. It must see every report, in the order of arrival.
    pub fn observe(&self, key: &Key, report: &Object) {
        if let Some(refresh) = self.refreshes.lock().get_mut(key) {
            refresh.observe(report);
            // Its deadline may have moved.
            self.session.to_agent.enqueue(ObjectId(Kind::Application, key.clone()));
        }
    }

    /// Removes a refresh request that a report has shown to be done, in the write that brings that report.
    pub fn clear_refresh(&self, app: &mut Object) {
        self.clear_refresh_if(app, Refresh::is_done);
    }

    fn clear_refresh_if(&self, app: &mut Object, is_over: fn(&Refresh) -> bool) {
        let is_done = |refresh: &Refresh| is_over(refresh) && app.annotation(ARGOCD_REFRESH) == Some(&refresh.kind);
        if self.refreshes.lock().get(&app.key()).is_some_and(is_done) {
            app.annotations_mut().retain(|name, _| !ARGOCD_REFRESH_REQUEST.contains(&name.as_str()));
        }
    }

    /// Forgets a refresh that a write to the hub has cleared, so that a request that is there from now on is a new one.
    pub fn written(&self, app: &Object) {
        let key = app.key();
        let mut refreshes = self.refreshes.lock();
        if app.annotation(ARGOCD_REFRESH).is_none() && refreshes.get(&key).is_some_and(Refresh::is_done) {
            refreshes.remove(&key);
            self.session.to_agent.enqueue(ObjectId(Kind::Application, key));
        }
    }

    /// Forgets what was sent about an Application whose copy is gone.
    pub fn forget(&self, key: &Key) {
        self.delivered.lock().remove(key);
        self.deliveries.lock().remove(key);
        self.refreshes.lock().remove(key);
        self.terminations.lock().remove(key);
    }
}

/// Whether an agent acknowledges set-operation and ignores it. Before 0.8, agents gave no version.
fn predates_set_operation(version: &str) -> bool {
    let minor =
        version.trim_start_matches('v').strip_prefix("0.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    version.is_empty() || minor.is_some_and(|minor| minor < 9)
}
