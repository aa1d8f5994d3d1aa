//! Telling the principal what this cluster has, for as long as one link lasts.

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use k8s_openapi::ByteString;
use parking_lot::Mutex;

use super::{desired_state::DesiredStates, local::LocalObjects};
use crate::{
    k8s::{
        error::CallError,
        object::{Object, set},
        work_queue::{Queue, RequeueAfter},
    },
    link::{
        argocd::{self, Action, ApplicationError, Event, Kind, MAX_IN_FLIGHT, ObjectId, Reference},
        event_stream::EventStream,
    },
};

/// Remembers what one link has told the principal about each object, and sends what is new.
pub struct StateReporter {
    local: Arc<LocalObjects>,
    desired: Arc<DesiredStates>,
    queue: Queue<ObjectId>,
    /// An entry exists while the principal may believe that the object does.
    reported: Mutex<HashMap<ObjectId, ReportedState>>,
}

/// What the principal has been told about one object, and what it is still owed.
#[derive(Clone, Default)]
struct ReportedState {
    last_report: LastReport,
    /// Whether the principal waits to hear if the object exists.
    is_asked: bool,
    failure: Option<ApplyFailure>,
}

/// The last report of an object's content.
#[derive(Clone, Copy, Default, PartialEq)]
enum LastReport {
    #[default]
    Never,
    /// The principal has, or is being sent, the content with this digest.
    Sent(u64),
    /// There has been a report, and the next is sent even if it says the same.
    Outdated,
}

/// Why the hub's Application is not applied.
#[derive(Clone)]
struct ApplyFailure {
    message: String,
    /// Whether the principal has acknowledged `message`.
    is_delivered: bool,
}

impl StateReporter {
    pub fn new(local: Arc<LocalObjects>, desired: Arc<DesiredStates>) -> Self {
        Self { local, desired, queue: Queue::default(), reported: Mutex::default() }
    }

    /// Has an object reported, if there is anything new to say.
    pub fn enqueue(&self, id: ObjectId) {
        self.queue.enqueue(id);
    }

    /// Records that the principal wants to know whether an object exists.
    pub fn asked(&self, id: ObjectId) {
        self.update(&id, |state| state.is_asked = true);
        self.enqueue(id);
    }

    /// Records why an object is not applied. The protocol can say that only of an Application.
    pub fn refused(&self, id: ObjectId, message: String) {
        if id.0 != Kind::Application {
            return;
        }
        self.update(&id, |state| {
            if state.failure.as_ref().is_none_or(|failure| failure.message != message) {
                state.failure = Some(ApplyFailure { message, is_delivered: false });
            }
        });
        self.enqueue(id);
    }

    /// Records that an object is applied. After a failure, or with `must_report`, a report follows even if it says
    /// nothing new.
    pub fn applied(&self, id: ObjectId, must_report: bool) {
        if let Some(state) = self.reported.lock().get_mut(&id) {
            let had_failed = state.failure.take().is_some();
            if (had_failed || must_report) && state.last_report != LastReport::Never {
                state.last_report = LastReport::Outdated;
            }
        }
        self.enqueue(id);
    }

    /// Sends reports as objects are enqueued.
    pub async fn run(&self, stream: &EventStream) -> Infallible {
        self.queue.run(MAX_IN_FLIGHT, |id| self.report(stream, id)).await
    }

    fn update(&self, id: &ObjectId, update: impl FnOnce(&mut ReportedState)) {
        update(self.reported.lock().entry(id.clone()).or_default());
    }

    /// An object's state as it was. Its question is cleared, so that one which comes during the report is kept.
    fn start_report(&self, id: &ObjectId) -> Option<ReportedState> {
        let mut reported = self.reported.lock();
        let state = reported.get_mut(id)?;
        let before = state.clone();
        state.is_asked = false;
        Some(before)
    }

    async fn report(&self, stream: &EventStream, id: ObjectId) -> Result<RequeueAfter, CallError> {
        let before = self.start_report(&id);
        let was_asked = before.as_ref().is_some_and(|state| state.is_asked);
        let outcome = self.send_changes(stream, &id, before).await;
        if outcome.is_err() && was_asked {
            self.update(&id, |state| state.is_asked = true);
        }
        outcome.map(|()| None)
    }

    /// Sends what the principal is owed, in this order: a failure, the answer to its question, and the content.
    async fn send_changes(
        &self,
        stream: &EventStream,
        id: &ObjectId,
        before: Option<ReportedState>,
    ) -> Result<(), CallError> {
        let object = self.local.get_synced(id);
        let is_managed = self.local.is_managed();
        let is_known = before.is_some();
        let before = before.unwrap_or_default();
        if let Some(failure) = before.failure.as_ref().filter(|failure| !failure.is_delivered) {
            self.send_failure(stream, id, &failure.message).await?;
        }
        if before.is_asked && is_managed {
            // The answer waits for a write that is under way, whose end enqueues the object again.
            if object.is_none() && before.failure.is_none() && self.desired.wants_copy_or_deletion(id) {
                self.update(id, |state| state.is_asked = true);
                return Ok(());
            }
            stream.deliver(Event::RequestUpdate(reference(id, object.as_deref()))).await?;
        }
        if let Some(object) = object {
            return self.send_content(stream, id, &object, &before).await;
        }
        let was_reported = if is_managed { before.last_report != LastReport::Never } else { is_known };
        if was_reported {
            stream.deliver(Event::stub(id.0, Action::Delete, &id.1, "")).await?;
        }
        self.forget(id);
        Ok(())
    }

    async fn send_failure(&self, stream: &EventStream, id: &ObjectId, message: &str) -> Result<(), CallError> {
        let ObjectId(_, key) = id;
        let error = ApplicationError {
            resource_name: key.name.clone(),
            resource_namespace: key.namespace.clone(),
            message: message.to_owned(),
        };
        stream.deliver(Event::Error(error)).await?;
        if let Some(failure) = self.reported.lock().get_mut(id).and_then(|state| state.failure.as_mut()) {
            failure.is_delivered = failure.message == message;
        }
        Ok(())
    }

    /// Sends an object if it has changed: a copy for its status, and an original for all of it.
    async fn send_content(
        &self,
        stream: &EventStream,
        id: &ObjectId,
        object: &Object,
        before: &ReportedState,
    ) -> Result<(), CallError> {
        let ObjectId(kind, _) = *id;
        let is_managed = self.local.is_managed();
        let report = argocd::portable(object);
        let sent = LastReport::Sent(if is_managed { status_digest(&report) } else { argocd::digest(&report) });
        // This is recorded first, so that a demand for a new report during the delivery is not overwritten.
        self.update(id, |state| state.last_report = sent);
        let has_no_status = is_managed && (kind != Kind::Application || before.failure.is_some());
        if before.last_report == sent || has_no_status {
            return Ok(());
        }
        let action = match before.last_report {
            _ if is_managed => Action::StatusUpdate,
            LastReport::Never => Action::Create,
            LastReport::Sent(_) | LastReport::Outdated => Action::SpecUpdate,
        };
        let delivered = stream.deliver(Event::object(kind, action, report)).await;
        if delivered.is_err()
            && let Some(state) = self.reported.lock().get_mut(id)
        {
            state.last_report = LastReport::Outdated;
        }
        delivered
    }

    /// Drops the state of an object that is gone, except for a question or a failure.
    fn forget(&self, id: &ObjectId) {
        let mut reported = self.reported.lock();
        match reported.get_mut(id) {
            Some(state) if state.is_asked || state.failure.is_some() => state.last_report = LastReport::Never,
            _ => drop(reported.remove(id)),
        }
    }
}

/// The answer to the question of which copy this cluster has.
fn reference(ObjectId(kind, key): &ObjectId, copy: Option<&Object>) -> Reference {
    let mut reference = Reference::new(*kind, key, copy.map_or("", argocd::source_uid));
    reference.checksum = copy.map(|copy| ByteString(argocd::checksum(*kind, copy)));
    reference
}

/// The digest of a copy without its spec. That is the hub's own, so reporting its arrival would only be an echo.
fn status_digest(report: &Object) -> u64 {
    let mut status = report.clone();
    set(&mut status.data, &["spec"], serde_json::Value::Null);
    argocd::digest(&status)
}
