//! What a session knows about the agent's copies of the hub's objects, and sending those.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    k8s::{error::CallError, object::Object},
    link::{
        argocd::{self, Action, Event, Kind, ObjectId, Reference},
        event_stream::Refusal,
    },
    modules::principal::sync::{HubState, MAX_OBJECTS, SyncSession},
    util::text::truncate,
};

const MAX_UID_BYTES: usize = 64;

/// Whether the agent has a copy. Only its own word settles that: an acknowledgement proves nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CopyPresence {
    #[default]
    Unknown,
    Present,
    Absent,
}

/// What this session knows about the agent's copy of one object.
#[derive(Clone, Default)]
pub struct RemoteObjectState {
    /// The digest of what was sent.
    pub sent: Option<u64>,
    pub presence: CopyPresence,
    /// The UID of its original, or of the last one if it is absent.
    pub uid: String,
    pub deletion: Option<SentDeletion>,
    /// When the agent took the first question about it that is still unanswered.
    pub asked_at: Option<Instant>,
}

/// The last time that the agent was told to delete a copy.
#[derive(Clone, Copy)]
pub struct SentDeletion {
    /// The digest of the original as it was then.
    pub digest: u64,
    pub at: Instant,
    /// Whether the agent has since reported the copy gone, and has not been asked again.
    pub awaits_confirmation: bool,
}

impl RemoteObjectState {
    /// The state once `payload` has been sent.
    pub fn sent(payload: &Object, presence: CopyPresence) -> Self {
        let uid = argocd::source_uid(payload).to_owned();
        Self { sent: Some(argocd::digest(payload)), presence, uid, ..Self::default() }
    }
}

/// The agent's copies, by the hub's names for them.
pub struct Copies<'a> {
    hub: &'a HubState,
    session: &'a SyncSession,
    states: Mutex<HashMap<ObjectId, RemoteObjectState>>,
}

impl<'a> Copies<'a> {
    pub fn new(hub: &'a HubState, session: &'a SyncSession) -> Self {
        Self { hub, session, states: Mutex::default() }
    }

    pub fn get(&self, id: &ObjectId) -> RemoteObjectState {
        self.states.lock().get(id).cloned().unwrap_or_default()
    }

    pub fn insert(&self, id: &ObjectId, state: RemoteObjectState) {
        self.states.lock().insert(id.clone(), state);
    }

    pub fn update(&self, id: &ObjectId, change: impl FnOnce(&mut RemoteObjectState)) {
        change(self.states.lock().entry(id.clone()).or_default());
    }

    pub fn remove(&self, id: &ObjectId) {
        self.states.lock().remove(id);
    }

    /// Drops what is known about a copy's content and presence. Returns whether the session tracks that copy.
    ///
    /// A deletion that was sent is remembered. A stock agent's report that the copy has gone can overtake its earlier
    /// answer that it has one, and sending the deletion again on that answer would make the copy anew.
    pub fn mark_unknown(&self, id: &ObjectId) -> bool {
        let mut states = self.states.lock();
        let Some(copy) = states.get_mut(id) else { return false };
        copy.sent = None;
        copy.presence = CopyPresence::Unknown;
        if let Some(deletion) = &mut copy.deletion {
            deletion.awaits_confirmation = true;
        }
        true
    }

    /// Records that the agent has a copy of the original with this `uid`, or none if that is empty.
    pub fn record_answer(&self, id: &ObjectId, uid: &str, is_current: bool) -> Result<(), Refusal> {
        let mut states = self.states.lock();
        if states.len() >= MAX_OBJECTS && states.get(id).is_none_or(|copy| copy.presence == CopyPresence::Unknown) {
            return Err(Refusal::TooMany);
        }
        let copy = states.entry(id.clone()).or_default();
        if !uid.is_empty() && copy.deletion.is_some_and(|deletion| deletion.awaits_confirmation) {
            return Ok(());
        }
        copy.presence = if uid.is_empty() { CopyPresence::Absent } else { CopyPresence::Present };
        copy.asked_at = None;
        if !uid.is_empty() {
            copy.uid = truncate(uid, MAX_UID_BYTES);
        }
        if !is_current {
            copy.sent = None;
        }
        Ok(())
    }

    /// Sends an object, unless the agent has it as it is.
    pub async fn upsert(&self, id: &ObjectId, payload: Object) -> Result<(), CallError> {
        let before = self.get(id);
        // A stock agent may refuse it for an object of the member's own, and would still delete that by name.
        let is_sure = self.session.is_our_agent() || before.presence == CopyPresence::Present;
        let after =
            RemoteObjectState::sent(&payload, if is_sure { CopyPresence::Present } else { CopyPresence::Unknown });
        if before.sent == after.sent {
            return Ok(());
        }
        // Both create and update. Only Create adopts an Application that the member had already.
        let action =
            if before.sent.is_none() && id.0 == Kind::Application { Action::Create } else { Action::SpecUpdate };
        // Recorded first, so that news which arrives during the wait is not overwritten.
        self.insert(id, after);
        let delivered = self.session.events.deliver(Event::object(id.0, action, payload)).await;
        delivered.inspect_err(|_| self.update(id, |copy| copy.sent = None))
    }

    /// Stops tracking a copy. If nobody knows whether what was sent was taken, the agent is asked first, and its answer
    /// enqueues the object again.
    pub async fn forget(&self, id: &ObjectId) -> Result<(), CallError> {
        let copy = self.get(id);
        if copy.sent.is_some() && copy.presence == CopyPresence::Unknown {
            self.ask_about(id, &copy.uid).await?;
            if self.get(id).presence != CopyPresence::Unknown {
                return Ok(());
            }
        }
        self.remove(id);
        Ok(())
    }

    /// Asks the agent whether it has a copy.
    pub async fn ask_about(&self, id: &ObjectId, uid: &str) -> Result<(), CallError> {
        self.update(id, |copy| {
            copy.deletion = copy.deletion.map(|sent| SentDeletion { awaits_confirmation: false, ..sent });
        });
        let on_member = self.hub.routing.on_member(&id.1, self.session.namespace());
        self.session.events.deliver(Event::Synced(Reference::new(id.0, &on_member, uid))).await?;
        self.update(id, |copy| {
            if copy.presence == CopyPresence::Unknown {
                copy.asked_at.get_or_insert_with(Instant::now);
            }
        });
        Ok(())
    }
}
