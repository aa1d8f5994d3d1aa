//! Autonomous mode: the agent's objects are mirrored on the hub, and only requests go down.
//!
//! Never a delete, which a stock agent would obey.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::Value;

use super::{HubState, MAX_OBJECTS, SyncSession, mirror, quota::SessionQuota, requests::Requests};
use crate::{
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        work_queue::RequeueAfter,
    },
    link::{
        argocd,
        argocd::{Action, Event, Kind, MAX_IN_FLIGHT, ObjectId, Reference},
        event_stream::{Ack, Acks, Refusal},
    },
};

/// One session's sync in autonomous mode.
pub struct Autonomous<'a> {
    hub: &'a HubState,
    session: &'a SyncSession,
    requests: Requests<'a>,
    /// What the hub's Argo CD calls the agent's cluster.
    cluster: String,
    /// The agent's objects, by their mirrors' names, and the acknowledgements that wait for those to be written.
    sources: Mutex<HashMap<ObjectId, (Source, Acks)>>,
    /// Projects about which a stock agent has been asked, and whose answer is therefore not to be trusted.
    filtered: Mutex<HashSet<ObjectId>>,
    quota: SessionQuota<'a>,
}

/// What this session knows about one of the agent's objects.
#[derive(Clone)]
enum Source {
    /// The agent has to be asked.
    Unknown,
    Asked,
    Known(Arc<KnownSource>),
    /// The agent cannot be asked, so the mirror that the session found stands in until it sends the object.
    Presumed(Arc<Object>),
    Deleted,
}

/// An object of the agent's. It is kept so that changes to its mirror can be undone, as text since that is a tenth of
/// the size.
struct KnownSource {
    uid: Option<String>,
    json: Box<[u8]>,
}

impl<'a> Autonomous<'a> {
    pub(super) fn start(hub: &'a HubState, session: &'a SyncSession, requests: Requests<'a>) -> Self {
        let sync = Self {
            hub,
            session,
            requests,
            cluster: hub.directory.cluster_name(&session.agent),
            sources: Mutex::default(),
            filtered: Mutex::default(),
            quota: hub.quota.for_session(&session.agent),
        };
        sync.ask_about_mirrors();
        sync
    }

    pub(super) async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.session.to_agent.run(MAX_IN_FLIGHT, |id| self.push(id)) => never,
            never = self.session.to_hub.run(MAX_IN_FLIGHT, |id| self.reflect(id)) => never,
            never = self.session.events.send_until_acked(Event::RequestList) => never,
        }
    }

    fn is_mine(&self, kind: Kind, object: &Object) -> bool {
        mirror::belongs_to(kind, object, &self.session.agent) && self.hub.routing.allows(&self.session.agent)
    }

    fn mirror(&self, id: &ObjectId) -> Option<Arc<Object>> {
        self.hub.stores.get(id).filter(|object| self.is_mine(id.0, object))
    }

    fn ask_about_mirrors(&self) {
        let mirrors = |kind| self.hub.stores.items(kind, |object| self.is_mine(kind, object));
        for id in Kind::MIRRORED.into_iter().flat_map(mirrors) {
            // A stock agent passes its answer about a project through the filter for managed ones, and so may say that
            // a project which it has is deleted.
            let source = if id.0 == Kind::Application || self.session.is_our_agent() {
                Some(Source::Unknown)
            } else {
                self.mirror(&id).map(Source::Presumed)
            };
            self.sources.lock().extend(source.map(|source| (id.clone(), (source, Acks::default()))));
            self.session.to_agent.enqueue(id);
        }
    }

    /// The mirror of the agent's object of this name, if the agent may have one.
    fn locate(&self, kind: Kind, name: &str) -> Result<ObjectId, Refusal> {
        let agent = &self.session.agent;
        let id = match kind {
            _ if !self.hub.routing.allows(agent) => return Err(Refusal::Forbidden),
            Kind::Application => ObjectId(kind, Key::new(agent, name)),
            Kind::AppProject => ObjectId(kind, self.hub.routing.in_argocd_namespace(&format!("{agent}-{name}"))),
            _ => return Err(Refusal::Forbidden),
        };
        let sources = self.sources.lock();
        match self.hub.stores.get(&id) {
            Some(taken) if !self.is_mine(kind, &taken) => Err(Refusal::Forbidden),
            _ if sources.len() >= MAX_OBJECTS && !sources.contains_key(&id) => Err(Refusal::TooMany),
            _ => Ok(id),
        }
    }

    pub(super) fn handle_event(&self, event: Event, ack: &mut Option<Ack>) -> Result<(), Refusal> {
        let name = event.key().map(|key| key.name).unwrap_or_default();
        let (id, source) = match event {
            Event::Object(kind, action @ (Action::Create | Action::SpecUpdate | Action::StatusUpdate), mut object) => {
                let id = self.locate(kind, &name)?;
                // A filtered project is better than none, but not than one that the agent has sent by itself.
                if action == Action::SpecUpdate && self.filtered.lock().remove(&id) && self.mirror(&id).is_some() {
                    return Ok(());
                }
                let encode = |object: &Object| serde_json::to_vec(object).map_err(|_| Refusal::Malformed);
                let mut json = encode(&object)?;
                self.quota.admit(&id, &object, json.len())?;
                self.requests.observe(&id.1, &object);
                if self.mirror(&id).is_none() {
                    set(&mut object.data, &["operation"], Value::Null);
                    json = encode(&object)?;
                }
                (id, Source::Known(Arc::new(KnownSource { uid: object.metadata.uid, json: json.into() })))
            }
            Event::Object(kind, Action::Delete, object) => {
                let id = self.locate(kind, &name)?;
                let uid = object.metadata.uid.filter(|uid| !uid.is_empty());
                if uid.is_none() && self.filtered.lock().remove(&id) {
                    return Ok(());
                }
                // Stock agents keep no order between an object and a later one of its name.
                if uid.is_some()
                    && let Some((Source::Known(known), _)) = self.sources.lock().get(&id)
                    && known.uid != uid
                {
                    return Ok(());
                }
                (id, Source::Deleted)
            }
            Event::Synced(Reference { kind, .. }) => {
                let id = self.locate(kind, &name)?;
                if self.mirror(&id).is_none() {
                    let mut sources = self.sources.lock();
                    let (source, _) = sources.entry(id.clone()).or_insert((Source::Unknown, Acks::default()));
                    if matches!(source, Source::Presumed(_)) {
                        *source = Source::Unknown;
                    }
                    self.session.to_agent.enqueue(id);
                }
                return Ok(());
            }
            // Every session starts by asking about all mirrors.
            Event::RequestResync | Event::Ping => return Ok(()),
            _ => return Err(Refusal::Forbidden),
        };
        let mut sources = self.sources.lock();
        let mut acks = sources.remove(&id).map(|(_, acks)| acks).unwrap_or_default();
        acks.defer(ack);
        sources.insert(id.clone(), (source, acks));
        self.session.to_hub.enqueue(id);
        Ok(())
    }

    /// Asks the agent about an object that is not known yet, and sends it what users have requested.
    async fn push(&self, id: ObjectId) -> Result<RequeueAfter, CallError> {
        let is_unknown = |entry: Option<&(Source, Acks)>| matches!(entry, Some((Source::Unknown, _)));
        if is_unknown(self.sources.lock().get(&id)) {
            let uid = self.mirror(&id).map(|mirror| argocd::source_uid(&mirror).to_owned()).unwrap_or_default();
            if id.0 == Kind::AppProject && !self.session.is_our_agent() {
                self.filtered.lock().insert(id.clone());
            }
            self.session.events.deliver(Event::RequestUpdate(Reference::new(id.0, &id.1, &uid))).await?;
            if let Some((source @ Source::Unknown, _)) = self.sources.lock().get_mut(&id) {
                *source = Source::Asked;
            }
        }
        if id.0 == Kind::Application {
            let prepare = |app: &mut Object| {
                if self.is_mine(id.0, app) {
                    self.requests.prepare(app);
                }
            };
            match self.hub.stores.applications.api().edit(&id.1, prepare).await? {
                Some(app) if self.is_mine(id.0, &app) => return self.requests.send(&app).await,
                _ => self.requests.forget(&id.1),
            }
        }
        Ok(None)
    }

    /// Brings a mirror in line with what is known of its source.
    async fn reflect(&self, id: ObjectId) -> Result<RequeueAfter, CallError> {
        let known = self.sources.lock().get_mut(&id).map(|(source, acks)| (source.clone(), std::mem::take(acks)));
        let Some((source, acks)) = known else { return Ok(None) };
        let outcome = match &source {
            Source::Unknown | Source::Asked => Ok(()),
            Source::Known(known) => self.write_mirror(&id, known).await,
            Source::Presumed(found) => self.restore_mirror(&id, found).await,
            Source::Deleted => self.delete_mirror(&id).await,
        };
        let unsent = acks.ack_unless_transient(&outcome);
        let mut sources = self.sources.lock();
        sources.entry(id.clone()).and_modify(|(_, acks)| acks.restore(unsent));
        outcome?;
        if let Source::Deleted = source
            && let Some((Source::Deleted, acks)) = sources.get(&id)
            && acks.is_empty()
        {
            sources.remove(&id);
            self.quota.release(&id);
        }
        Ok(None)
    }

    async fn write_mirror(&self, ObjectId(kind, key): &ObjectId, source: &KnownSource) -> Result<(), CallError> {
        let source =
            serde_json::from_slice(&source.json).map_err(|_| CallError::refused("its object does not decode"))?;
        let decide = |current: Option<&Object>| {
            let mut mirror = current.cloned().unwrap_or_else(|| key.blank());
            if current.is_some_and(|taken| !self.is_mine(*kind, taken)) {
                return Err(CallError::refused("the hub has an object of that name which is not this agent's mirror"));
            } else if mirror.is_terminating() {
                // Deleted on the hub. Its going enqueues it again, and it is made anew.
                mirror.metadata.finalizers = None;
            } else {
                mirror::reflect(*kind, &mut mirror, &source, &self.session.agent, &self.cluster);
                self.requests.clear_refresh(&mut mirror);
            }
            Ok(Some(mirror))
        };
        let written = self.hub.stores.of(*kind).api().write(key, decide).await?;
        if *kind == Kind::Application
            && let Some(app) = written
        {
            self.requests.written(&app);
        }
        Ok(())
    }

    /// Undoes edits. A deletion stands, as it is the only way to remove the mirror of a project that is gone.
    async fn restore_mirror(&self, ObjectId(kind, key): &ObjectId, found: &Object) -> Result<(), CallError> {
        let restore = |mirror: &mut Object| {
            if mirror.metadata.uid == found.metadata.uid {
                mirror.metadata.labels = found.metadata.labels.clone();
                mirror.metadata.annotations = found.metadata.annotations.clone();
                set(&mut mirror.data, &["spec"], found.data["spec"].clone());
            }
        };
        self.hub.stores.of(*kind).api().edit(key, restore).await.map(drop)
    }

    async fn delete_mirror(&self, ObjectId(kind, key): &ObjectId) -> Result<(), CallError> {
        let store = self.hub.stores.of(*kind);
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
