//! Managed mode: the hub's objects go down, and Applications' status comes up.

mod deletion;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::json;
use tonic::Streaming;

pub use self::deletion::Deleted;
use super::{Delivered, MAX_OBJECTS, Session, requests::Requests};
use crate::{
    api::{
        AgentMode,
        keys::{ARGOCD_REMAPPED, ARGOCD_SOURCE_UID},
    },
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        work_queue::RequeueAfter,
    },
    link::{
        argocd,
        argocd::{Action, Event, Kind, MAX_IN_FLIGHT, ObjectId, Reference, operation},
        event_stream::{Ack, Acks, Refusal},
        proto::eventstreamapi,
    },
    modules::principal::{Principal, routing},
    runtime::metrics::Series,
};

pub struct Managed<'a> {
    principal: &'a Principal,
    session: &'a Session,
    requests: Requests<'a>,
    copies: Mutex<HashMap<ObjectId, Copy>>,
    /// What the agent has said about Applications, until it is written.
    reports: Mutex<HashMap<Key, (Arc<Report>, Acks)>>,
    orphans: Series,
}

/// What this session knows about the agent's copy of one object.
#[derive(Clone, Default)]
struct Copy {
    /// The digest of what was sent.
    sent: Option<u64>,
    exists: Option<bool>,
    /// The UID of its original.
    uid: String,
    /// With which finalizers, and how often, the agent has been told to delete it.
    deletions: (Vec<String>, u8),
}

enum Report {
    Status(Box<Object>),
    Refused(String),
}

impl<'a> Managed<'a> {
    pub fn new(principal: &'a Principal, session: &'a Session, delivered: Delivered) -> Self {
        let orphans = Series::new("flagship_principal_orphaned_applications", &[("agent", session.agent())], 0.0);
        Self {
            principal,
            session,
            requests: Requests::new(session, delivered),
            copies: Mutex::default(),
            reports: Mutex::default(),
            orphans,
        }
    }

    /// Sends everything, which also answers the list that a stock agent asks for as it starts. Returns why it ended.
    pub async fn run(&self, incoming: Streaming<eventstreamapi::Event>) -> String {
        let Session { link, down, up, .. } = self.session;
        for kind in Kind::ALL {
            let items = match kind {
                Kind::Application => self
                    .principal
                    .concerns
                    .of(self.session.agent())
                    .into_iter()
                    .map(|key| ObjectId(kind, key))
                    .collect(),
                _ => self.principal.stores.items(kind, |_| true),
            };
            items.into_iter().for_each(|item| down.enqueue(item));
        }
        let push = |item: ObjectId| async move {
            if item.0 == Kind::Application { self.push_application(&item).await } else { self.push_shared(&item).await }
        };
        tokio::select! {
            why = self.session.receive(incoming, |event, receipt| self.note(event, receipt)) => why,
            never = down.run(MAX_IN_FLIGHT, push) => match never {},
            never = up.run(MAX_IN_FLIGHT, |item| self.write_report(item.1)) => match never {},
            never = link.send_until_acked(Event::RequestResync) => match never {},
        }
    }

    fn copy(&self, item: &ObjectId) -> Copy {
        self.copies.lock().get(item).cloned().unwrap_or_default()
    }

    fn change_copy(&self, item: &ObjectId, change: impl FnOnce(&mut Copy)) {
        change(self.copies.lock().entry(item.clone()).or_default());
    }

    /// The mirrors of autonomous agents are nobody's, whatever their destination says.
    fn addressee<'o>(&self, app: &'o Object) -> Option<&'o str> {
        let mirrored_for =
            app.annotation(ARGOCD_SOURCE_UID).and_then(|_| self.principal.agent(app.metadata.namespace.as_deref()?));
        self.principal
            .routing
            .addressee(app)
            .filter(|_| mirrored_for.is_none_or(|agent| agent.mode != AgentMode::Autonomous))
    }

    fn is_mine(&self, app: &Object) -> bool {
        self.addressee(app) == Some(self.session.agent())
    }

    /// The hub's name for something that the agent mentions. Only whole objects say whether they were remapped.
    fn locate(&self, kind: Kind, key: &Key, is_remapped: Option<bool>) -> ObjectId {
        let (routing, agent) = (&self.principal.routing, self.session.agent());
        if kind != Kind::Application {
            return ObjectId(kind, Key::new(&self.principal.config.argocd_namespace, &key.name));
        }
        let as_is = ObjectId(kind, routing.on_hub(key, agent, false));
        let is_known =
            || self.principal.stores.get(&as_is).is_some_and(|app| routing.concerned(&app).any(|name| name == agent));
        match key.namespace == self.session.login.namespace && is_remapped.unwrap_or_else(|| !is_known()) {
            true => ObjectId(kind, routing.on_hub(key, agent, true)),
            false => as_is,
        }
    }

    fn note(&self, event: Event, receipt: &mut Option<Ack>) -> Result<(), Refusal> {
        let key = event.key().unwrap_or_else(|| Key::new("", ""));
        match event {
            Event::Object(Kind::Application, Action::StatusUpdate, app) => {
                let ObjectId(_, key) =
                    self.locate(Kind::Application, &key, Some(app.annotation(ARGOCD_REMAPPED) == Some("true")));
                self.note_report(key, Report::Status(app), receipt)
            }
            Event::Error(problem) => {
                let message = crate::util::text::truncate(&problem.message, 1024);
                self.note_report(self.locate(Kind::Application, &key, None).1, Report::Refused(message), receipt)
            }
            // Whether that ends a deletion or is drift to be undone, the hub's object says.
            Event::Object(kind, Action::Delete, copy) => {
                let item = self.locate(kind, &key, copy.annotation(ARGOCD_REMAPPED).map(|remapped| remapped == "true"));
                if let Some(copy) = self.copies.lock().get_mut(&item) {
                    (copy.sent, copy.exists) = (None, None);
                    self.session.down.enqueue(item);
                }
                Ok(())
            }
            Event::RequestUpdate(reference) => self.note_copy(reference),
            Event::RequestList | Event::Ping => Ok(()),
            _ => Err(Refusal::Forbidden),
        }
    }

    fn note_copy(&self, reference: Reference) -> Result<(), Refusal> {
        let item = self.locate(reference.kind, &reference.key(), None);
        if self.copies.lock().len() >= MAX_OBJECTS && self.copy(&item).exists.is_none() {
            return Err(Refusal::TooMany);
        }
        let original = if item.0 == Kind::Application {
            self.principal.stores.get(&item)
        } else {
            self.shared(&item).map(Arc::new)
        };
        let is_current =
            original.zip(reference.checksum).is_some_and(|(it, theirs)| argocd::checksum(item.0, &it) == theirs.0);
        self.change_copy(&item, |copy| {
            (copy.exists, copy.uid) =
                (Some(!reference.uid.is_empty()), crate::util::text::truncate(&reference.uid, 64));
            copy.sent.take_if(|_| !is_current);
        });
        self.session.down.enqueue(item);
        Ok(())
    }

    fn note_report(&self, key: Key, report: Report, receipt: &mut Option<Ack>) -> Result<(), Refusal> {
        let (app, item) = (self.principal.stores.applications.get(&key), ObjectId(Kind::Application, key.clone()));
        let exists = self.copy(&item).exists;
        // A stale report, or a copy that was made too late. Marking it has the agent asked which.
        if exists != Some(true)
            && let Some(original) = self.deleted_original(&key)
            && app.as_ref().is_none_or(|app| app.is_terminating() && app.metadata.uid == original.metadata.uid)
        {
            let (sent, uid) = (Some(argocd::digest(&original)), argocd::source_uid(&original).to_owned());
            self.change_copy(&item, |copy| *copy = Copy { sent, uid, ..Copy::default() });
            self.session.down.enqueue(item);
            return Ok(());
        }
        match app {
            Some(app) if self.is_mine(&app) => {}
            // An orphan goes on reporting.
            _ if exists.is_some() => return Ok(()),
            _ => return Err(Refusal::Forbidden),
        }
        if let Report::Status(status) = &report {
            self.requests.observe(&key, status);
        }
        let mut reports = self.reports.lock();
        let mut receipts = reports.remove(&key).map(|(_, receipts)| receipts).unwrap_or_default();
        receipts.defer(receipt);
        reports.insert(key.clone(), (Arc::new(report), receipts));
        self.session.up.enqueue(item);
        Ok(())
    }

    async fn write_report(&self, key: Key) -> Result<RequeueAfter, CallError> {
        let waiting =
            self.reports.lock().get_mut(&key).map(|(report, receipts)| (report.clone(), std::mem::take(receipts)));
        let Some((report, receipts)) = waiting else { return Ok(None) };
        let take = |app: &mut Object| match &*report {
            _ if !self.is_mine(app) => {}
            // About an earlier Application of the same name, until the copy has been updated.
            Report::Status(status)
                if status.annotation(ARGOCD_SOURCE_UID).is_some_and(|uid| uid != argocd::source_uid(app)) => {}
            Report::Status(status) => {
                operation::absorb(app, status);
                self.requests.clear_refresh(app);
            }
            Report::Refused(message) => {
                set(&mut app.data, &["status", "health", "status"], "Degraded");
                set(&mut app.data, &["status", "conditions"], json!([{"type": "AgentError", "message": message}]));
            }
        };
        let written = self.principal.stores.applications.api().edit(&key, take).await;
        receipts.ack_unless_transient(&written);
        written?.into_iter().for_each(|app| self.requests.written(&app));
        let mut reports = self.reports.lock();
        if reports.get(&key).is_some_and(|(latest, _)| Arc::ptr_eq(latest, &report)) {
            reports.remove(&key);
        }
        Ok(None)
    }

    async fn push_application(&self, item: &ObjectId) -> Result<RequeueAfter, CallError> {
        let (finalizer, is_live) =
            (routing::finalizer(self.session.agent()), |app: &Object| self.is_mine(app) && !app.is_terminating());
        let prepare = |app: &mut Object| {
            if is_live(app) {
                app.set_finalizer(&finalizer, true);
                operation::stamp(app);
            }
        };
        match self.principal.stores.applications.api().edit(&item.1, prepare).await? {
            Some(app) if is_live(&app) => {
                self.set_orphaned(&item.1, false);
                self.upsert(item, routing::payload(&app)).await?;
                self.requests.send(&app).await.map(|()| None)
            }
            app => self.withdraw(item, app.as_deref()).await,
        }
    }

    /// The agent's copy of a project, a repository or the GPG keys, if it should have one.
    fn shared(&self, item: &ObjectId) -> Option<Object> {
        let (Principal { routing, stores, .. }, agent) = (self.principal, self.session.agent());
        let object = stores.get(item).filter(|object| routing.selects(object))?;
        match item.0 {
            Kind::AppProject => routing.project_for(&object, agent),
            Kind::Repository => {
                let project = stores.projects.get(&Key::new(&item.1.namespace, &routing::project_of(&object)?))?;
                routing.project_for(&project, agent).map(|_| routing::payload(&object))
            }
            _ => Some(routing::payload(&object)),
        }
    }

    async fn push_shared(&self, item: &ObjectId) -> Result<RequeueAfter, CallError> {
        match (self.shared(item), self.copy(item)) {
            (Some(payload), _) => return self.upsert(item, payload).await.map(|()| None),
            (None, Copy { exists: Some(true), uid, .. }) => {
                self.session.link.deliver(Event::stub(item.0, Action::Delete, &item.1, &uid)).await?
            }
            _ => {}
        }
        self.forget_copy(item).await.map(|()| None)
    }

    /// If nobody knows whether what was sent was taken, the agent is asked, and its answer marks the object again.
    async fn forget_copy(&self, item: &ObjectId) -> Result<(), CallError> {
        if let Copy { sent: Some(_), exists: None, uid, .. } = self.copy(item) {
            self.ask_about(item, &uid).await?;
            self.copies.lock().extract_if(|known, copy| known == item && copy.exists.is_none()).count();
        } else {
            self.copies.lock().remove(item);
        }
        Ok(())
    }

    async fn ask_about(&self, ObjectId(kind, key): &ObjectId, uid: &str) -> Result<(), CallError> {
        let on_member = self.principal.routing.on_member(key, &self.session.login.namespace);
        self.session.link.deliver(Event::Synced(Reference::new(*kind, &on_member, uid))).await
    }

    async fn upsert(&self, item: &ObjectId, payload: Object) -> Result<(), CallError> {
        let (digest, before) = (argocd::digest(&payload), self.copy(item));
        if before.sent == Some(digest) {
            return Ok(());
        }
        // Both create and update. Only this one adopts an Application that the member had already.
        let action =
            if before.sent.is_none() && item.0 == Kind::Application { Action::Create } else { Action::SpecUpdate };
        // Noted first, so that news which arrives during the wait is not overwritten.
        // A stock agent may have refused it for an object of the member's own, and would still delete that by name.
        let exists = (self.session.is_our_agent() || before.exists == Some(true)).then_some(true);
        let copy = Copy {
            sent: Some(digest),
            exists,
            uid: argocd::source_uid(&payload).to_owned(),
            deletions: Default::default(),
        };
        self.copies.lock().insert(item.clone(), copy);
        let delivered = self.session.link.deliver(Event::object(item.0, action, payload)).await;
        delivered.inspect_err(|_| self.change_copy(item, |copy| copy.sent = None))
    }
}
