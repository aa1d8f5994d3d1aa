//! Sync, refresh and terminate: what users ask of an Application on the hub, in either mode.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{SyncSession, routing::payload};
use crate::{
    api::keys::ARGOCD_REFRESH,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
    },
    link::argocd::{Action, Event, Kind, ObjectId, operation},
};

/// The id of the last operation that an agent took, by Application.
pub type DeliveredOperations = Arc<Mutex<HashMap<Key, String>>>;

/// The requests that one session has sent, so that each is sent once.
pub struct Requests<'a> {
    session: &'a SyncSession,
    delivered: DeliveredOperations,
    refreshes: Mutex<HashMap<Key, Refresh>>,
    /// The start time of the operation that the agent was told to terminate.
    terminations: Mutex<HashMap<Key, Value>>,
}

/// A refresh that was sent. It has no id, so whether a report is from before or after it has to be worked out.
struct Refresh {
    kind: String,
    acknowledged: CancellationToken,
    reconciled_before: Value,
    /// A report has shown the request on the member.
    has_arrived: bool,
    is_done: bool,
}

impl<'a> Requests<'a> {
    pub fn new(session: &'a SyncSession, delivered: DeliveredOperations) -> Self {
        Self { session, delivered, refreshes: Mutex::default(), terminations: Mutex::default() }
    }

    /// Sends whatever `app` asks for that the agent has not been told. Its operation must have its id.
    pub async fn send(&self, app: &Object) -> Result<(), CallError> {
        self.send_refresh(app).await?;
        self.send_termination(app).await?;
        // Stock agents ignore an operation meanwhile.
        if operation::state(app)["phase"] == "Terminating" { Ok(()) } else { self.send_operation(app).await }
    }

    pub async fn send_termination(&self, app: &Object) -> Result<(), CallError> {
        let key = app.key();
        let state = operation::state(app);
        if state["phase"] != "Terminating" {
            self.terminations.lock().remove(&key);
        } else if self.terminations.lock().get(&key) != Some(&state["startedAt"]) {
            let mut payload = payload(app);
            set(&mut payload.data, &["status", "operationState"], state.clone());
            self.session.events.deliver(Event::object(Kind::Application, Action::TerminateOperation, payload)).await?;
            self.terminations.lock().insert(key, state["startedAt"].clone());
        }
        Ok(())
    }

    async fn send_operation(&self, app: &Object) -> Result<(), CallError> {
        let key = app.key();
        let Some((requested, id)) = operation::requested(app).and_then(|asked| Some((asked, operation::id(asked)?)))
        else {
            // Our agent may be holding a request that has been withdrawn, until another operation ends.
            let delivered = self.delivered.lock().get(&key).cloned();
            if delivered.is_some_and(|id| !operation::has_started(app, &id)) && self.session.is_our_agent() {
                self.session
                    .events
                    .deliver(Event::object(Kind::Application, Action::SetOperation, payload(app)))
                    .await?;
            }
            self.delivered.lock().remove(&key);
            return Ok(());
        };
        if operation::has_started(app, id) || self.delivered.lock().get(&key).is_some_and(|delivered| delivered == id) {
            return Ok(());
        }
        let mut payload = payload(app);
        set(&mut payload.data, &["operation"], requested.clone());
        let action =
            if predates_set_operation(&self.session.version) { Action::SpecUpdate } else { Action::SetOperation };
        self.session.events.deliver(Event::object(Kind::Application, action, payload)).await?;
        self.delivered.lock().insert(key, id.to_owned());
        Ok(())
    }

    async fn send_refresh(&self, app: &Object) -> Result<(), CallError> {
        let key = app.key();
        let Some(kind) = app.annotation(ARGOCD_REFRESH) else {
            self.refreshes.lock().remove(&key);
            return Ok(());
        };
        if self.refreshes.lock().get(&key).is_some_and(|sent| sent.kind == kind && sent.acknowledged.is_cancelled()) {
            return Ok(());
        }
        let acknowledged = CancellationToken::new();
        let reconciled_before = app.data["status"]["reconciledAt"].clone();
        let refresh = Refresh {
            kind: kind.to_owned(),
            acknowledged: acknowledged.clone(),
            reconciled_before,
            has_arrived: false,
            is_done: false,
        };
        self.refreshes.lock().insert(key, refresh);
        let mut payload = payload(app);
        payload.set_annotation(ARGOCD_REFRESH, Some(kind));
        self.session
            .events
            .deliver_and_signal(Event::object(Kind::Application, Action::SpecUpdate, payload), acknowledged)
            .await
    }

    /// Works out from a report whether a refresh is done. It must see every report, in the order of arrival. Our agent
    /// acknowledges after its write and never reports an older state. A stock one may still have old reports queued.
    pub fn observe(&self, key: &Key, report: &Object) {
        let reconciled = &report.data["status"]["reconciledAt"];
        let mut refreshes = self.refreshes.lock();
        let Some(refresh) = refreshes.get_mut(key) else { return };
        let is_acknowledged = refresh.acknowledged.is_cancelled();
        if report.annotation(ARGOCD_REFRESH).is_some() {
            refresh.has_arrived = true;
        } else if refresh.has_arrived
            || (is_acknowledged && (self.session.is_our_agent() || *reconciled != refresh.reconciled_before))
        {
            refresh.is_done = true;
        } else if !is_acknowledged {
            refresh.reconciled_before = reconciled.clone();
        }
    }

    /// Removes a refresh request that the member has carried out.
    pub fn clear_refresh(&self, app: &mut Object) {
        if self
            .refreshes
            .lock()
            .get(&app.key())
            .is_some_and(|refresh| refresh.is_done && app.annotation(ARGOCD_REFRESH) == Some(&refresh.kind))
        {
            app.set_annotation(ARGOCD_REFRESH, None);
        }
    }

    /// Forgets a refresh that a write to the hub has cleared, so that a request that is there from now on is a new one.
    pub fn written(&self, app: &Object) {
        let key = app.key();
        let mut refreshes = self.refreshes.lock();
        if app.annotation(ARGOCD_REFRESH).is_none() && refreshes.get(&key).is_some_and(|refresh| refresh.is_done) {
            refreshes.remove(&key);
            self.session.to_agent.enqueue(ObjectId(Kind::Application, key));
        }
    }

    /// Forgets what was sent about an Application whose copy is gone.
    pub fn forget(&self, key: &Key) {
        self.delivered.lock().remove(key);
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
