//! Driving each Application through its [`lifecycle`](super::lifecycle): reading its state, and taking the next step.

use std::{iter, sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{ResourceExt, api::TypeMeta};
use quick_cache::sync::Cache;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    copies::{Copies, RemoteObjectState, SentDeletion},
    lifecycle::{Original, State, Step},
    orphans::Orphans,
    scope::Scope,
};
use crate::{
    api::keys::MOVED,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        work_queue::RequeueAfter,
    },
    link::argocd::{self, Action, Event, Kind, ObjectId},
    modules::principal::sync::{HubState, SyncSession, inventory::Inventory, requests::Requests, routing},
};

/// How long an answer is waited for before the question is repeated.
const ASK_INTERVAL: Duration = Duration::from_secs(10);
const MAX_FINISHED_DELETIONS: usize = 1024;

/// The originals whose deletion has lately been finished, by agent and key. A write that was under way on the member,
/// from before a crash or a lost link, can still make a copy of one.
pub struct FinishedDeletions(Cache<(String, Key), Arc<Object>>);

impl Default for FinishedDeletions {
    fn default() -> Self {
        Self(Cache::new(MAX_FINISHED_DELETIONS))
    }
}

/// One session's Applications.
pub struct Applications<'a> {
    hub: &'a HubState,
    session: &'a SyncSession,
    scope: Scope<'a>,
    inventory: Inventory<'a>,
    orphans: Orphans<'a>,
}

impl<'a> Applications<'a> {
    pub fn new(hub: &'a HubState, session: &'a SyncSession, orphans_changed: &'a (dyn Fn() + Sync)) -> Self {
        Self {
            hub,
            session,
            scope: Scope::new(hub, session),
            inventory: Inventory::open(&hub.stores.config_maps, &hub.routing, &session.agent),
            orphans: Orphans::new(session, orphans_changed),
        }
    }

    /// The Applications that the agent should have, or may still have.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.hub.index.of(&self.session.agent).into_iter().chain(self.inventory.applications())
    }

    /// The original of this name whose deletion this replica has lately finished.
    pub fn finished_deletion(&self, key: &Key) -> Option<Arc<Object>> {
        self.hub.finished_deletions.0.get(&(self.session.agent.clone(), key.clone()))
    }

    /// Takes one Application's next step.
    pub async fn advance(
        &self,
        id: &ObjectId,
        copies: &Copies<'_>,
        requests: &Requests<'_>,
    ) -> Result<RequeueAfter, CallError> {
        let key = &id.1;
        let prepare = |app: &mut Object| {
            if self.classify(app) == Original::Live {
                requests.prepare(app);
            }
        };
        let app = self.hub.stores.applications.api().edit(key, prepare).await?;
        let copy = copies.get(id);
        let (original, subject) = self.read_original(key, app.as_ref(), &copy);
        if original == Original::Terminating {
            // Argo CD prunes only once a running operation has ended.
            requests.send_termination(&subject).await?;
        }

        let step = self.state(key, app.as_deref(), original, &subject, &copy).next_step();
        // Another replica may have sent an Application that this one's cache does not have yet.
        let deletes_for_absence =
            original == Original::Absent && matches!(step, Step::DeleteWithoutPruning | Step::Prune);
        if deletes_for_absence && self.hub.stores.applications.api().fetch(key).await?.is_some() {
            return Ok(Some(ASK_INTERVAL));
        }
        if original == Original::Absent && step == Step::DeleteWithoutPruning && !self.inventory.confirm(key).await? {
            return Ok(Some(Duration::ZERO));
        }
        match step {
            Step::Sync => {
                self.orphans.set(key, false);
                self.list_in_inventory(key).await?;
                copies.upsert(id, routing::payload(&subject)).await?;
                return requests.send(&subject).await;
            }
            Step::Wait(time) => return Ok(Some(time)),
            Step::Ask => {
                copies.ask_about(id, argocd::source_uid(&subject)).await?;
                return Ok(Some(ASK_INTERVAL));
            }
            Step::Delete | Step::DeleteWithoutPruning => {
                self.delete_copy(id, &subject, copies).await?;
                return Ok(Some(ASK_INTERVAL));
            }
            Step::Finish => {
                self.remember_deletion(original, &subject);
                self.release(key, app.as_deref(), original).await?;
                copies.remove(id);
            }
            Step::Forget => {
                self.release(key, app.as_deref(), original).await?;
                copies.forget(id).await?;
            }
            Step::Prune => {
                self.session.events.deliver(Event::stub(id.0, Action::Delete, key, &copy.uid)).await?;
                copies.remove(id);
            }
            Step::Orphan => {
                self.release(key, app.as_deref(), original).await?;
                if copy.sent.is_some() && self.session.is_our_agent() {
                    self.session.events.deliver(Event::stub(id.0, Action::Release, key, &copy.uid)).await?;
                }
                copies.update(id, |copy| copy.sent = None);
            }
        }
        requests.forget(key);
        self.orphans.set(key, step == Step::Orphan);
        Ok(None)
    }

    /// Lists an Application, and with it those that are still waiting to be sent.
    async fn list_in_inventory(&self, key: &Key) -> Result<(), CallError> {
        let applications = &self.hub.stores.applications;
        let is_live = |key: &Key| applications.get(key).is_some_and(|app| self.classify(&app) == Original::Live);
        // Lazy, since most calls have nothing to write.
        let all = iter::once_with(|| self.hub.index.of(&self.session.agent)).flatten();
        let upcoming = all.filter(|key| !self.inventory.lists(key) && is_live(key));
        for ahead in self.inventory.add(key, upcoming).await? {
            // It changed during the write, so its own step may have found no entry to remove.
            if !is_live(&ahead) {
                self.session.to_agent.enqueue(ObjectId(Kind::Application, ahead));
            }
        }
        Ok(())
    }

    /// What the hub says about an Application, and the object that events about it are built on.
    fn read_original(&self, key: &Key, app: Option<&Arc<Object>>, copy: &RemoteObjectState) -> (Original, Arc<Object>) {
        let inert = || Arc::new(inert_application(key, &copy.uid));
        match app.map(|app| (self.classify(app), app)) {
            Some((original @ (Original::Live | Original::Terminating), app)) => (original, app.clone()),
            Some((original, _)) => {
                let mut subject = inert_application(key, &copy.uid);
                subject.set_annotation(MOVED, (original == Original::Moved).then_some("true"));
                (original, Arc::new(subject))
            }
            None if !self.is_reachable(key) => (Original::Unaddressed, inert()),
            None => match self.finished_deletion(key).filter(|seen| argocd::source_uid(seen) == copy.uid) {
                Some(seen) => (Original::Terminating, seen),
                None => (Original::Absent, inert()),
            },
        }
    }

    /// With namespace mapping, an Application outside the agent's namespace says nothing about this agent's namesake.
    fn is_reachable(&self, key: &Key) -> bool {
        self.hub.routing.on_hub(key, &self.session.agent, false) == *key
    }

    fn classify(&self, app: &Object) -> Original {
        let agent = &self.session.agent;
        match self.scope.addressee(app) {
            Some(name) if name == agent && app.is_terminating() => Original::Terminating,
            Some(name) if name == agent => Original::Live,
            Some(name) if self.hub.directory.agent(name).is_some() && self.is_reachable(&app.key()) => Original::Moved,
            _ => Original::Unaddressed,
        }
    }

    fn state(
        &self,
        key: &Key,
        app: Option<&Object>,
        original: Original,
        subject: &Object,
        copy: &RemoteObjectState,
    ) -> State {
        let has_finalizer = app.is_some_and(|app| routing::holders(app).any(|holder| holder == self.session.agent));
        let deletion = copy.deletion.filter(|sent| sent.digest == argocd::digest(&routing::payload(subject)));
        State {
            original,
            copy: copy.presence,
            is_in_inventory: has_finalizer || self.inventory.lists(key),
            prunes_orphans: self.hub.prunes_orphans && self.hub.routing.allows(&key.namespace),
            since_deletion: deletion.map(|sent| sent.at.elapsed()),
            unanswered_for: copy.asked_at.filter(|_| !self.session.is_our_agent()).map(|at| at.elapsed()),
        }
    }

    /// Tells the agent to delete its copy as `subject`'s finalizers say, and asks whether it still has one. Once the
    /// member's Argo CD has pruned, the agent's delete event enqueues the Application again.
    async fn delete_copy(&self, id: &ObjectId, subject: &Object, copies: &Copies<'_>) -> Result<(), CallError> {
        let mut payload = routing::payload(subject);
        let digest = argocd::digest(&payload);
        // If a stock agent makes the copy anew from this, that copy must not deploy anything.
        set(&mut payload.data, &["spec", "syncPolicy", "automated"], Value::Null);
        // The finalizers go first, since they say whether to prune, and the member's may be out of date.
        let events = &self.session.events;
        if payload.finalizers().is_empty() && !self.session.is_our_agent() {
            events.deliver(Event::object(id.0, Action::SpecUpdate, payload.clone())).await?;
            events.deliver(Event::object(id.0, Action::Delete, payload)).await?;
        } else {
            let deleted_at = subject.metadata.deletion_timestamp.clone().unwrap_or(Time(jiff::Timestamp::now()));
            payload.metadata.deletion_timestamp = Some(deleted_at);
            events.deliver(Event::object(id.0, Action::SpecUpdate, payload)).await?;
        }
        copies.mark_unknown(id);
        copies.update(id, |copy| {
            copy.deletion = Some(SentDeletion { digest, at: Instant::now(), awaits_confirmation: false });
        });
        copies.ask_about(id, argocd::source_uid(subject)).await
    }

    fn remember_deletion(&self, original: Original, subject: &Object) {
        if original != Original::Moved && !argocd::source_uid(subject).is_empty() {
            let key = (self.session.agent.clone(), subject.key());
            self.hub.finished_deletions.0.insert(key, Arc::new(routing::payload(subject)));
        }
    }

    /// Gives up the claim on an Application, and lets its deletion end. One that has changed in a way that matters has
    /// been enqueued again, and is left alone.
    async fn release(&self, key: &Key, seen: Option<&Object>, original: Original) -> Result<(), CallError> {
        let release = |app: &mut Object| {
            if app.uid() == seen.and_then(ResourceExt::uid) && self.classify(app) == original {
                app.set_finalizer(&routing::finalizer(&self.session.agent), false);
                if original == Original::Terminating {
                    routing::finish_deletion(app);
                }
            }
        };
        self.hub.stores.applications.api().edit(key, release).await?;
        self.inventory.remove(key).await
    }
}

/// What a copy is replaced with to be deleted without pruning. A stock agent takes finalizers only along with a spec.
fn inert_application(key: &Key, uid: &str) -> Object {
    let mut app = key.blank().data(json!({"spec": {"project": "default", "destination": {"name": "in-cluster"}}}));
    app.types = Some(TypeMeta { api_version: "argoproj.io/v1alpha1".to_owned(), kind: "Application".to_owned() });
    app.metadata.uid = Some(uid.to_owned());
    app
}
