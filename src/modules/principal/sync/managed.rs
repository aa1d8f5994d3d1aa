//! Managed mode: the hub's objects go down, and Applications' status comes up.
//!
//! [`copies`] is what the session knows about the agent's objects, and [`reports`] writes their status to the hub.
//! [`applications`] takes each Application through its [`lifecycle`].

mod applications;
mod copies;
mod lifecycle;
mod orphans;
mod reports;
mod scope;

use std::{convert::Infallible, sync::Arc};

pub use self::applications::FinishedDeletions;
use self::{
    applications::Applications,
    copies::{Copies, CopyPresence, RemoteObjectState},
    reports::{Report, Reports},
    scope::Scope,
};
use super::{HubState, SyncSession, quota::SessionQuota, requests::Requests};
use crate::{
    api::keys::ARGOCD_REMAPPED,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::RequeueAfter,
    },
    link::{
        argocd::{self, Action, Event, Kind, MAX_IN_FLIGHT, Mapping, ObjectId, Reference},
        event_stream::{Ack, Refusal},
    },
    util::text::truncate,
};

const MAX_MESSAGE_BYTES: usize = 1024;

/// One session's sync in managed mode.
pub struct Managed<'a> {
    hub: &'a HubState,
    session: &'a SyncSession,
    scope: Scope<'a>,
    requests: Requests<'a>,
    copies: Copies<'a>,
    reports: Reports<'a>,
    applications: Applications<'a>,
    quota: SessionQuota<'a>,
}

impl<'a> Managed<'a> {
    /// Enqueues everything, which also answers the list that a stock agent asks for as it starts.
    pub(super) fn start(
        hub: &'a HubState,
        session: &'a SyncSession,
        requests: Requests<'a>,
        orphans_changed: &'a (dyn Fn() + Sync),
    ) -> Self {
        let applications = Applications::new(hub, session, orphans_changed);
        for kind in Kind::ALL {
            let ids = match kind {
                Kind::Application => applications.keys().map(|key| ObjectId(kind, key)).collect(),
                _ => hub.stores.items(kind, |_| true),
            };
            for id in ids {
                session.to_agent.enqueue(id);
            }
        }
        Self {
            hub,
            session,
            scope: Scope::new(hub, session),
            requests,
            copies: Copies::new(hub, session),
            reports: Reports::new(hub, session),
            applications,
            quota: hub.quota.for_session(&session.agent),
        }
    }

    pub(super) async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.session.to_agent.run(MAX_IN_FLIGHT, |id| self.push(id)) => never,
            never = self.session.to_hub.run(MAX_IN_FLIGHT, |id| self.reports.write(id.1, &self.requests)) => never,
            never = self.session.events.send_until_acked(Event::RequestResync) => never,
        }
    }

    pub(super) fn handle_event(&self, event: Event, ack: &mut Option<Ack>) -> Result<(), Refusal> {
        let key = event.key().unwrap_or_else(|| Key::new("", ""));
        self.learn_namespace(&event, &key);
        let is_remapped = |copy: &Object| copy.annotation(ARGOCD_REMAPPED).map(|remapped| remapped == "true");
        match event {
            Event::Object(Kind::Application, Action::StatusUpdate, app) => {
                let id = self.scope.locate(Kind::Application, &key, is_remapped(&app).or(Some(false)));
                self.handle_report(id, Report::Status(app), ack)
            }
            Event::Error(error) => {
                let id = self.scope.locate(Kind::Application, &key, None);
                self.handle_report(id, Report::Refused(truncate(&error.message, MAX_MESSAGE_BYTES)), ack)
            }
            // The hub's object says whether this ends a deletion, or is drift to be undone.
            Event::Object(kind, Action::Delete, copy) => {
                let id = self.scope.locate(kind, &key, is_remapped(&copy));
                if self.copies.mark_unknown(&id) {
                    self.session.to_agent.enqueue(id);
                }
                Ok(())
            }
            Event::RequestUpdate(reference) => self.handle_reference(reference),
            Event::RequestList | Event::Ping => Ok(()),
            _ => Err(Refusal::Forbidden),
        }
    }

    /// Notes where the agent's Argo CD is, from a copy that it has. Stock agents before 0.9 do not say.
    fn learn_namespace(&self, event: &Event, key: &Key) {
        let has_copy = match event {
            Event::Object(..) => true,
            Event::RequestUpdate(reference) => !reference.uid.is_empty(),
            _ => false,
        };
        if has_copy && !key.namespace.is_empty() && self.hub.routing.mapping() == Mapping::Namespace {
            self.session.namespace.get_or_init(|| key.namespace.clone());
        }
    }

    /// Takes in the agent's word on which copy it has, if any.
    fn handle_reference(&self, reference: Reference) -> Result<(), Refusal> {
        let id = self.scope.locate(reference.kind, &reference.key(), None);
        let original = match id.0 {
            Kind::Application => self.hub.stores.get(&id),
            _ => self.scope.shared_object(&id).map(Arc::new),
        };
        let checksums = original.zip(reference.checksum);
        let is_current = checksums.is_some_and(|(original, theirs)| argocd::checksum(id.0, &original) == theirs.0);
        self.copies.record_answer(&id, &reference.uid, is_current)?;
        self.session.to_agent.enqueue(id);
        Ok(())
    }

    fn handle_report(&self, id: ObjectId, report: Report, ack: &mut Option<Ack>) -> Result<(), Refusal> {
        let app = self.hub.stores.applications.get(&id.1);
        let presence = self.copies.get(&id).presence;
        // A stale report, or a copy that was made too late. The agent will be asked which.
        if presence != CopyPresence::Present
            && let Some(original) = self.applications.finished_deletion(&id.1)
            && app.as_ref().is_none_or(|app| app.is_terminating() && app.metadata.uid == original.metadata.uid)
        {
            self.copies.insert(&id, RemoteObjectState::sent(&original, CopyPresence::Unknown));
            self.session.to_agent.enqueue(id);
            return Ok(());
        }
        if !app.is_some_and(|app| self.scope.is_mine(&app)) {
            // An orphan goes on reporting.
            return if presence == CopyPresence::Unknown { Err(Refusal::Forbidden) } else { Ok(()) };
        }
        if let Report::Status(status) = &report {
            self.quota.admit(&id, status, 0)?;
            self.requests.observe(&id.1, status);
        }
        self.reports.insert(&id.1, report, ack);
        self.session.to_hub.enqueue(id);
        Ok(())
    }

    /// Brings the agent's copy of one object in line with the hub.
    async fn push(&self, id: ObjectId) -> Result<RequeueAfter, CallError> {
        if id.0 == Kind::Application {
            if !self.hub.stores.get(&id).is_some_and(|app| self.scope.is_mine(&app)) {
                self.quota.release(&id);
            }
            return self.applications.advance(&id, &self.copies, &self.requests).await;
        }
        match self.scope.shared_object(&id) {
            Some(payload) => self.copies.upsert(&id, payload).await?,
            None => {
                let copy = self.copies.get(&id);
                if copy.presence == CopyPresence::Present {
                    if !self.hub.prunes_orphans && !self.scope.is_withdrawn(&id) {
                        tracing::warn!(agent = self.session.agent, kind = ?id.0, key = %id.1, "keeping a copy whose original is merely missing");
                        return Ok(None);
                    }
                    self.session.events.deliver(Event::stub(id.0, Action::Delete, &id.1, &copy.uid)).await?;
                }
                self.copies.forget(&id).await?;
            }
        }
        Ok(None)
    }
}
