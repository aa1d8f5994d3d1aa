//! What the principal wants of each object, gathered from its events.

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::Value;

use super::copies;
use crate::{
    api::{
        AgentMode,
        keys::{ARGOCD_DELETION_APPROVED, ARGOCD_REFRESH, ARGOCD_REFRESH_REQUEST, MOVED, STARTED_OPERATIONS},
    },
    k8s::{
        error::CallError,
        object::{Object, ObjectExt},
        work_queue::{Queue, RequeueAfter},
    },
    link::{
        argocd::{self, Action, MAX_IN_FLIGHT, ObjectId, operation},
        event_stream::{Ack, Acks},
    },
};

/// What the principal wants of one object.
#[derive(Clone, Default)]
pub struct DesiredState {
    /// The number of events so far, by which an apply can tell whether one came meanwhile.
    revision: u64,
    /// The copy as it should be. It is never set in autonomous mode.
    pub copy: Option<Arc<Object>>,
    /// Set if the copy is to be deleted.
    pub deletion: Option<CopyDeletion>,
    /// Whether `copy` has yet to be applied, so that what it lacks is to be removed and not just left alone.
    pub is_fresh: bool,
    /// Whether an Application of the member's own may become the copy.
    pub may_adopt: bool,
    /// The UID of the original that the requests below are for.
    pub uid: String,
    /// The annotations that ask for a refresh.
    pub refresh: Option<Vec<(String, String)>>,
    /// Whether a user has confirmed the deletion of resources that ask for that.
    pub is_deletion_approved: bool,
    /// The operation to start.
    pub operation: Option<Value>,
    /// The start time of the operation to terminate.
    pub termination: Option<Value>,
    /// The ids of the operations that the copy was last seen to have started.
    pub started_operations: Option<String>,
}

/// How a copy is to be deleted.
#[derive(Clone, Debug, PartialEq)]
pub enum CopyDeletion {
    /// With the finalizers that it has.
    AsItIs,
    /// After taking on these finalizers of the original, which decide whether Argo CD prunes.
    WithFinalizers(Vec<String>),
    /// Without any of Argo CD's finalizers, so that nothing is pruned and no hook runs.
    WithoutEffect,
}

/// How far a successful apply got.
#[derive(Clone, Copy, PartialEq)]
pub enum Applied {
    Fully,
    /// The requested operation has to wait for another, or for the copy to be made anew.
    ExceptOperation,
}

impl DesiredState {
    /// Takes in an event about `object`, which is `id` in this cluster.
    fn update(&mut self, id: &ObjectId, action: Action, object: &Object, mode: AgentMode) {
        let is_managed = mode == AgentMode::Managed;
        let blank = Self { revision: self.revision + 1, ..Self::default() };
        match action {
            Action::Release => *self = blank,
            Action::Delete => *self = Self { deletion: Some(CopyDeletion::AsItIs), ..blank },
            _ if is_managed && object.is_terminating() && object.annotation(MOVED).is_some() => {
                *self = Self { deletion: Some(CopyDeletion::WithoutEffect), ..blank };
            }
            _ if is_managed && object.is_terminating() => {
                let deletion = Some(CopyDeletion::WithFinalizers(object.finalizers().to_vec()));
                *self = Self { deletion, is_deletion_approved: is_deletion_approved(object), ..blank };
            }
            _ => {
                let uid = argocd::source_uid(object);
                if self.uid == uid {
                    self.revision = blank.revision;
                } else {
                    *self = Self { uid: uid.to_owned(), ..blank };
                }
                if is_managed && matches!(action, Action::Create | Action::SpecUpdate) {
                    self.copy = Some(Arc::new(copies::localized(id, object)));
                    self.is_fresh = true;
                    self.may_adopt |= action == Action::Create;
                }
                self.update_requests(action, object);
            }
        }
    }

    fn update_requests(&mut self, action: Action, app: &Object) {
        match action {
            Action::TerminateOperation => self.termination = Some(operation::state(app)["startedAt"].clone()),
            Action::SetOperation => self.operation = operation::requested(app).cloned(),
            _ => {
                if app.annotation(ARGOCD_REFRESH).is_some() {
                    let entry = |name: &str| Some((name.to_owned(), app.annotation(name)?.to_owned()));
                    self.refresh = Some(ARGOCD_REFRESH_REQUEST.into_iter().filter_map(entry).collect());
                }
            }
        }
    }

    /// Clears what is done only once.
    fn clear_requests(&mut self, applied: Applied) {
        self.is_fresh = false;
        self.deletion = None;
        self.refresh = None;
        self.termination = None;
        if applied == Applied::Fully {
            self.operation = None;
        }
    }

    fn is_empty(&self) -> bool {
        self.copy.is_none()
            && self.deletion.is_none()
            && self.refresh.is_none()
            && self.operation.is_none()
            && self.termination.is_none()
    }
}

/// Whether a terminating Application has a confirmation that is no older than its deletion, as Argo CD demands.
fn is_deletion_approved(app: &Object) -> bool {
    let approved_at = app.annotation(ARGOCD_DELETION_APPROVED).and_then(|time| time.parse::<jiff::Timestamp>().ok());
    approved_at.zip(app.metadata.deletion_timestamp.as_ref()).is_some_and(|(approved, deleted)| approved >= deleted.0)
}

/// The desired state of every object, and the queue of those that are to be applied.
#[derive(Default)]
pub struct DesiredStates {
    entries: Mutex<HashMap<ObjectId, DesiredEntry>>,
    queue: Queue<ObjectId>,
}

#[derive(Default)]
struct DesiredEntry {
    state: DesiredState,
    /// The acknowledgements of the events that have come since the last apply began.
    acks: Acks,
}

impl DesiredStates {
    /// Takes in an event from the principal, and keeps its `ack` until it has been applied.
    pub fn handle_event(&self, id: ObjectId, action: Action, object: &Object, mode: AgentMode, ack: &mut Option<Ack>) {
        let mut entries = self.entries.lock();
        let entry = entries.entry(id.clone()).or_default();
        entry.state.update(&id, action, object, mode);
        entry.acks.defer(ack);
        self.queue.enqueue(id);
    }

    /// Has an object applied again after it changed in this cluster. `object` is its last known state.
    pub fn handle_local_change(&self, id: &ObjectId, object: &Object) {
        if let Some(entry) = self.entries.lock().get_mut(id) {
            // A copy that has to be made anew must not run its operations again.
            entry.state.started_operations = object.annotation(STARTED_OPERATIONS).map(str::to_owned);
            self.queue.enqueue(id.clone());
        }
    }

    pub fn keep_only_deletions(&self) {
        self.entries.lock().retain(|_, entry| entry.state.deletion.is_some());
    }

    /// Whether the principal wants the object written or deleted.
    pub fn wants_copy_or_deletion(&self, id: &ObjectId) -> bool {
        self.entries.lock().get(id).is_some_and(|entry| entry.state.copy.is_some() || entry.state.deletion.is_some())
    }

    /// Calls `reconcile` for each object that is to be applied, and again after a failure.
    pub async fn run<F>(&self, reconcile: impl Fn(ObjectId) -> F) -> Infallible
    where
        F: Future<Output = Result<RequeueAfter, CallError>>,
    {
        self.queue.run(MAX_IN_FLIGHT, reconcile).await
    }

    /// The state to apply now, and the acknowledgements that wait for that.
    pub fn start_apply(&self, id: &ObjectId) -> Option<(DesiredState, Acks)> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(id)?;
        Some((entry.state.clone(), std::mem::take(&mut entry.acks)))
    }

    /// Clears the one-shot requests (delete, refresh, terminate, operation) after `state` was applied. If a newer event
    /// has arrived, they stay and are applied again, which is idempotent.
    pub fn finish_apply(&self, id: &ObjectId, state: &DesiredState, applied: Applied) {
        let mut entries = self.entries.lock();
        let Some(entry) = entries.get_mut(id).filter(|entry| entry.state.revision == state.revision) else { return };
        entry.state.clear_requests(applied);
        if entry.state.is_empty() {
            entries.remove(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{k8s::object::Key, link::argocd::Kind};

    fn id() -> ObjectId {
        ObjectId(Kind::Application, Key::new("argocd", "shop"))
    }

    fn app() -> Object {
        let mut app = id().1.blank();
        app.metadata.uid = Some("1".to_owned());
        app
    }

    fn send(states: &DesiredStates, action: Action, app: &Object) -> DesiredState {
        states.handle_event(id(), action, app, AgentMode::Managed, &mut None);
        current(states).unwrap()
    }

    fn current(states: &DesiredStates) -> Option<DesiredState> {
        states.start_apply(&id()).map(|(state, _)| state)
    }

    #[test]
    fn a_deletion_has_finalizers_only_from_a_terminating_original_and_outlasts_a_link() {
        let states = DesiredStates::default();
        let mut terminating = app();
        terminating.metadata.finalizers = Some(vec!["f".to_owned()]);
        terminating.metadata.deletion_timestamp = serde_json::from_value(json!("2020-01-01T00:00:00Z")).unwrap();
        let with_finalizers = CopyDeletion::WithFinalizers(vec!["f".to_owned()]);
        assert_eq!(send(&states, Action::SpecUpdate, &terminating).deletion, Some(with_finalizers));

        let deleted = send(&states, Action::Delete, &terminating);
        assert_eq!(deleted.deletion, Some(CopyDeletion::AsItIs));
        states.keep_only_deletions();
        assert!(states.wants_copy_or_deletion(&id()));
        states.finish_apply(&id(), &deleted, Applied::Fully);
        assert!(current(&states).is_none());
    }

    #[test]
    fn a_request_stays_until_the_newest_state_is_fully_applied() {
        let states = DesiredStates::default();
        let mut app = app();
        app.data = json!({"operation": {"sync": {}}});
        let older = send(&states, Action::SetOperation, &app);
        let newer = send(&states, Action::SpecUpdate, &app);
        let has_operation = || current(&states).unwrap().operation.is_some();

        states.finish_apply(&id(), &older, Applied::Fully);
        assert!(has_operation());
        states.finish_apply(&id(), &newer, Applied::ExceptOperation);
        assert!(has_operation());
        states.finish_apply(&id(), &newer, Applied::Fully);
        assert!(!has_operation());
    }
}
