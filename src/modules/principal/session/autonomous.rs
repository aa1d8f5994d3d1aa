//! Autonomous mode: the agent's objects are mirrored on the hub, and only requests go down.
//!
//! Never a delete, which a stock agent would obey.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Streaming;

use super::{Delivered, MAX_OBJECTS, Session, requests::Requests};
use crate::{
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
    modules::principal::{Principal, mirror},
};

/// Of JSON, for all of one agent's objects together.
const MAX_BYTES: usize = 256 << 20;

pub struct Autonomous<'a> {
    principal: &'a Principal,
    session: &'a Session,
    requests: Requests<'a>,
    /// What the hub's Argo CD calls the agent's cluster.
    cluster: String,
    /// By the mirror's name.
    sources: Mutex<HashMap<ObjectId, (Source, Acks)>>,
    /// Projects about which a stock agent has been asked, and whose answer is therefore not to be trusted.
    filtered: Mutex<HashSet<ObjectId>>,
    /// Each [`Source::Is`] holds its size of this.
    memory: Arc<Semaphore>,
}

/// What this session knows about one of the agent's objects.
#[derive(Clone)]
enum Source {
    /// The agent has to be asked.
    Unknown,
    Asked,
    /// Kept, so that changes to the mirror can be undone.
    Is(Arc<(Object, OwnedSemaphorePermit)>),
    Deleted,
}

impl<'a> Autonomous<'a> {
    pub fn new(principal: &'a Principal, session: &'a Session, delivered: Delivered) -> Self {
        let (requests, cluster) = (Requests::new(session, delivered), principal.cluster_name(session.agent()));
        Self {
            principal,
            session,
            requests,
            cluster,
            sources: Mutex::default(),
            filtered: Mutex::default(),
            memory: Semaphore::new(MAX_BYTES).into(),
        }
    }

    /// Returns why it ended.
    pub async fn run(&self, incoming: Streaming<eventstreamapi::Event>) -> String {
        let Session { link, down, up, .. } = self.session;
        self.ask_about_mirrors();
        tokio::select! {
            why = self.session.receive(incoming, |event, receipt| self.note(event, receipt)) => why,
            never = down.run(MAX_IN_FLIGHT, |item| self.push(item)) => match never {},
            never = up.run(MAX_IN_FLIGHT, |item| self.reflect(item)) => match never {},
            never = link.send_until_acked(Event::RequestList) => match never {},
        }
    }

    fn is_mine(&self, kind: Kind, object: &Object) -> bool {
        mirror::belongs_to(kind, object, self.session.agent()) && self.principal.routing.allows(self.session.agent())
    }

    fn mirror(&self, item: &ObjectId) -> Option<Arc<Object>> {
        self.principal.stores.get(item).filter(|object| self.is_mine(item.0, object))
    }

    fn ask_about_mirrors(&self) {
        for item in
            Kind::MIRRORED.into_iter().flat_map(|kind| self.principal.stores.items(kind, |it| self.is_mine(kind, it)))
        {
            // A stock agent passes its answer about a project through the filter for managed ones, and so may say that
            // a project which it has is deleted.
            if item.0 == Kind::Application || self.session.is_our_agent() {
                self.sources.lock().entry(item.clone()).or_insert((Source::Unknown, Acks::default()));
            }
            self.session.down.enqueue(item);
        }
    }

    fn locate(&self, kind: Kind, name: &str) -> Result<ObjectId, Refusal> {
        let agent = self.session.agent();
        let item = match kind {
            _ if !self.principal.routing.allows(agent) => return Err(Refusal::Forbidden),
            Kind::Application => ObjectId(kind, Key::new(agent, name)),
            Kind::AppProject => {
                ObjectId(kind, Key::new(&self.principal.config.argocd_namespace, &format!("{agent}-{name}")))
            }
            _ => return Err(Refusal::Forbidden),
        };
        let sources = self.sources.lock();
        match self.principal.stores.get(&item) {
            Some(taken) if !self.is_mine(kind, &taken) => Err(Refusal::Forbidden),
            _ if sources.len() >= MAX_OBJECTS && !sources.contains_key(&item) => Err(Refusal::TooMany),
            _ => Ok(item),
        }
    }

    fn note(&self, event: Event, receipt: &mut Option<Ack>) -> Result<(), Refusal> {
        let name = event.key().map(|key| key.name).unwrap_or_default();
        let (item, source) = match event {
            Event::Object(kind, action @ (Action::Create | Action::SpecUpdate | Action::StatusUpdate), mut object) => {
                let item = self.locate(kind, &name)?;
                // A filtered project is better than none, but not than one that the agent has sent by itself.
                if action == Action::SpecUpdate && self.filtered.lock().remove(&item) && self.mirror(&item).is_some() {
                    return Ok(());
                }
                let size = serde_json::to_vec(&object).map_or(u32::MAX, |json| json.len() as u32);
                let memory = self.memory.clone().try_acquire_many_owned(size).map_err(|_| Refusal::TooMany)?;
                self.requests.observe(&item.1, &object);
                if self.mirror(&item).is_none() {
                    set(&mut object.data, &["operation"], Value::Null);
                }
                (item, Source::Is(Arc::new((*object, memory))))
            }
            Event::Object(kind, Action::Delete, object) => {
                let (item, uid) = (self.locate(kind, &name)?, object.metadata.uid.filter(|uid| !uid.is_empty()));
                if uid.is_none() && self.filtered.lock().remove(&item) {
                    return Ok(());
                }
                // Stock agents keep no order between an object and a later one of its name.
                if matches!(self.sources.lock().get(&item), Some((Source::Is(newer), _)) if uid.is_some() && newer.0.metadata.uid != uid)
                {
                    return Ok(());
                }
                (item, Source::Deleted)
            }
            Event::Synced(Reference { kind, .. }) => {
                let item = self.locate(kind, &name)?;
                if self.mirror(&item).is_none() {
                    self.sources.lock().entry(item.clone()).or_insert((Source::Unknown, Acks::default()));
                    self.session.down.enqueue(item);
                }
                return Ok(());
            }
            // Every session starts by asking about all mirrors.
            Event::RequestResync | Event::Ping => return Ok(()),
            _ => return Err(Refusal::Forbidden),
        };
        let mut sources = self.sources.lock();
        let mut receipts = sources.remove(&item).map(|(_, receipts)| receipts).unwrap_or_default();
        receipts.defer(receipt);
        sources.insert(item.clone(), (source, receipts));
        self.session.up.enqueue(item);
        Ok(())
    }

    async fn push(&self, item: ObjectId) -> Result<RequeueAfter, CallError> {
        let is_unknown = |entry: Option<&(Source, Acks)>| matches!(entry, Some((Source::Unknown, _)));
        if is_unknown(self.sources.lock().get(&item)) {
            let uid = self.mirror(&item).map(|mirror| argocd::source_uid(&mirror).to_owned()).unwrap_or_default();
            if item.0 == Kind::AppProject && !self.session.is_our_agent() {
                self.filtered.lock().insert(item.clone());
            }
            self.session.link.deliver(Event::RequestUpdate(Reference::new(item.0, &item.1, &uid))).await?;
            if let Some((source @ Source::Unknown, _)) = self.sources.lock().get_mut(&item) {
                *source = Source::Asked;
            }
        }
        if item.0 == Kind::Application {
            let stamp = |app: &mut Object| {
                if self.is_mine(item.0, app) {
                    operation::stamp(app);
                }
            };
            match self.principal.stores.applications.api().edit(&item.1, stamp).await? {
                Some(app) if self.is_mine(item.0, &app) => self.requests.send(&app).await?,
                _ => self.requests.forget(&item.1),
            }
        }
        Ok(None)
    }

    async fn reflect(&self, item: ObjectId) -> Result<RequeueAfter, CallError> {
        let known =
            self.sources.lock().get_mut(&item).map(|(source, receipts)| (source.clone(), std::mem::take(receipts)));
        let Some((source, receipts)) = known else { return Ok(None) };
        let outcome = match &source {
            Source::Unknown | Source::Asked => Ok(()),
            Source::Is(object) => self.write_mirror(&item, &object.0).await,
            Source::Deleted => self.delete_mirror(&item).await,
        };
        receipts.ack_unless_transient(&outcome);
        outcome?;
        let mut sources = self.sources.lock();
        if matches!((source, sources.get(&item)), (Source::Deleted, Some((Source::Deleted, receipts))) if receipts.is_empty())
        {
            sources.remove(&item);
        }
        Ok(None)
    }

    async fn write_mirror(&self, ObjectId(kind, key): &ObjectId, source: &Object) -> Result<(), CallError> {
        let decide = |current: Option<&Object>| {
            let mut mirror = current.cloned().unwrap_or_else(|| key.blank());
            if current.is_some_and(|taken| !self.is_mine(*kind, taken)) {
                return Err(CallError::refused("the hub has an object of that name which is not this agent's mirror"));
            } else if mirror.is_terminating() {
                // Deleted on the hub. Its going marks it again, and it is made anew.
                mirror.metadata.finalizers = None;
            } else {
                mirror::reflect(*kind, &mut mirror, source, self.session.agent(), &self.cluster);
                self.requests.clear_refresh(&mut mirror);
            }
            Ok(Some(mirror))
        };
        let written = self.principal.stores.of(*kind).api().write(key, decide).await?;
        written.into_iter().filter(|_| *kind == Kind::Application).for_each(|app| self.requests.written(&app));
        Ok(())
    }

    async fn delete_mirror(&self, ObjectId(kind, key): &ObjectId) -> Result<(), CallError> {
        let store = self.principal.stores.of(*kind);
        let free = |mirror: &mut Object| {
            if self.is_mine(*kind, mirror) {
                mirror.metadata.finalizers = None;
            }
        };
        match store.api().edit(key, free).await?.filter(|mirror| self.is_mine(*kind, mirror)) {
            Some(mirror) => store.api().delete(&mirror).await,
            None => Ok(()),
        }
    }
}
