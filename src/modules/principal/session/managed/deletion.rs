//! Applications that an agent should no longer have.
//!
//! Deleting a copy can prune workloads, so it takes proof that survives a crash and that a half-restored hub cannot
//! fake: this agent's finalizer, on an Application that is terminating or addressed to another agent.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use quick_cache::sync::Cache;

use super::{Copy, Managed};
use crate::{
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::RequeueAfter,
    },
    link::{
        argocd,
        argocd::{Action, Event, ObjectId},
    },
    modules::principal::routing,
};

/// A stock agent that lacks the Application creates it on the first deletion, and deletes it on the second.
const MAX_DELETIONS: u8 = 2;
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// Applications that were let go of as their agent had no copy. A write that was under way on the member, from before a
/// crash or a lost link, can still make one.
pub struct Deleted(Cache<(String, Key), Arc<Object>>);

impl Default for Deleted {
    fn default() -> Self {
        Self(Cache::new(1024))
    }
}

impl Managed<'_> {
    /// `app` is absent, terminating, or not for this agent.
    pub(super) async fn withdraw(&self, item: &ObjectId, app: Option<&Object>) -> Result<RequeueAfter, CallError> {
        let (key, copy) = (&item.1, self.copy(item));
        if let Some(app) = app {
            let has_moved = self
                .addressee(app)
                .is_some_and(|name| name != self.session.agent() && self.principal.agent(name).is_some());
            let is_reachable = self.principal.routing.on_hub(key, self.session.agent(), false) == *key;
            let has_proof = app.has_finalizer(&routing::finalizer(self.session.agent()))
                && is_reachable
                && (self.is_mine(app) || has_moved);
            if has_proof && copy.exists != Some(false) {
                return self.delete_copy(item, app, &copy).await;
            } else if has_proof && app.is_terminating() {
                let deleted = &self.principal.sessions.deleted.0;
                deleted.insert((self.session.agent().to_owned(), key.clone()), Arc::new(routing::payload(app)));
            }
            self.release(app).await?;
        }
        if copy.exists == Some(true)
            && app.is_none_or(Object::is_terminating)
            && let Some(original) = self.deleted_original(key).filter(|it| argocd::source_uid(it) == copy.uid)
        {
            return self.delete_copy(item, &original, &copy).await;
        }

        self.requests.forget(key);
        if copy.exists != Some(true) {
            self.forget_copy(item).await?;
            self.set_orphaned(key, false);
        } else if app.is_none() && self.may_prune(key).await? {
            self.session.link.deliver(Event::stub(item.0, Action::Delete, key, &copy.uid)).await?;
            self.copies.lock().remove(item);
        } else {
            if copy.sent.is_some() && self.session.is_our_agent() {
                self.session.link.deliver(Event::stub(item.0, Action::Release, key, &copy.uid)).await?;
            }
            self.change_copy(item, |copy| copy.sent = None);
            self.set_orphaned(key, true);
        }
        Ok(None)
    }

    /// What this replica saw being deleted, when the finalizer is no longer there to prove it.
    pub(super) fn deleted_original(&self, key: &Key) -> Option<Arc<Object>> {
        let agent = self.session.agent();
        // With no other finalizer, deleting the copy prunes nothing.
        self.principal
            .stores
            .deleted_despite_finalizers(key)
            .filter(|app| self.is_mine(app) && app.finalizers() == [routing::finalizer(agent)])
            .or_else(|| self.principal.sessions.deleted.0.get(&(agent.to_owned(), key.clone())))
    }

    /// Goes by the agent's answers about whether it has the copy, since an acknowledgement proves nothing. Once the
    /// member's Argo CD has pruned, the agent's delete event brings us back here.
    async fn delete_copy(&self, item: &ObjectId, app: &Object, copy: &Copy) -> Result<RequeueAfter, CallError> {
        let link = &self.session.link;
        if copy.exists == Some(true) {
            // Argo CD prunes only once a running operation has ended.
            self.requests.send_termination(app).await?;
            // The finalizers go first, since they say whether to prune, and the member's may be out of date.
            let mut payload = routing::payload(app);
            let finalizers = payload.finalizers().to_vec();
            let attempts = if copy.deletions.0 == finalizers { copy.deletions.1 } else { 0 };
            if attempts >= MAX_DELETIONS {
                return Ok(None);
            }
            if payload.finalizers().is_empty() && !self.session.is_our_agent() {
                link.deliver(Event::object(item.0, Action::SpecUpdate, payload.clone())).await?;
                link.deliver(Event::object(item.0, Action::Delete, payload)).await?;
            } else {
                payload.metadata.deletion_timestamp =
                    Some(app.metadata.deletion_timestamp.clone().unwrap_or(Time(jiff::Timestamp::now())));
                link.deliver(Event::object(item.0, Action::SpecUpdate, payload)).await?;
            }
            self.change_copy(item, |copy| {
                (copy.sent, copy.exists, copy.deletions) = (None, None, (finalizers, attempts + 1))
            });
        }
        self.ask_about(item, argocd::source_uid(app)).await?;
        Ok(Some(ASK_AGAIN_AFTER))
    }

    async fn release(&self, seen: &Object) -> Result<(), CallError> {
        let is_finished = |app: &Object| app.is_terminating() && self.is_mine(app);
        let release = |app: &mut Object| {
            // If it has changed in a way that matters, it has been marked again.
            if app.uid() == seen.uid()
                && (is_finished(app), self.addressee(app)) == (is_finished(seen), self.addressee(seen))
            {
                app.set_finalizer(&routing::finalizer(self.session.agent()), false);
                if self.addressee(app).is_some_and(|name| self.principal.agent(name).is_some()) {
                    routing::finish_deletion(app);
                }
            }
        };
        self.principal.stores.applications.api().edit(&seen.key(), release).await.map(drop)
    }

    async fn may_prune(&self, key: &Key) -> Result<bool, CallError> {
        let is_allowed = self.principal.config.prune_orphans && self.principal.routing.allows(&key.namespace);
        Ok(is_allowed && self.principal.stores.applications.api().fetch(key).await?.is_none())
    }

    pub(super) fn set_orphaned(&self, key: &Key, is_orphaned: bool) {
        let (mut orphans, agent) = (self.session.orphans.lock(), self.session.agent());
        if if is_orphaned { orphans.insert(key.clone()) } else { orphans.remove(key) } {
            if is_orphaned {
                tracing::warn!(agent, application = %key, "keeping a copy that the hub no longer has for this agent");
            }
            self.orphans.set(orphans.len() as f64);
            self.principal.presence.mark(agent.to_owned());
        }
    }
}
