//! Withdrawing Applications from an agent: gathering the evidence for [`withdrawal`], and doing what it decides.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use quick_cache::sync::Cache;

use super::{
    copies::{Copies, CopyPresence, DeletionAttempts},
    scope::Scope,
    withdrawal::{self, Evidence, Original, Withdrawal},
};
use crate::{
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::RequeueAfter,
    },
    link::argocd::{self, Action, Event, ObjectId},
    modules::principal::sync::{HubState, SyncSession, requests::Requests, routing},
    runtime::metrics::Series,
};

/// A stock agent that lacks the Application creates it on the first deletion, and deletes it on the second.
const MAX_DELETIONS: u8 = 2;
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
const MAX_RELEASED_APPLICATIONS: usize = 1024;

/// Terminating Applications that were released as their agent had no copy, by agent and key. A write that was under way
/// on the member, from before a crash or a lost link, can still make one.
pub struct ReleasedApplications(Cache<(String, Key), Arc<Object>>);

impl Default for ReleasedApplications {
    fn default() -> Self {
        Self(Cache::new(MAX_RELEASED_APPLICATIONS))
    }
}

/// Deletes one session's copies, or keeps them as orphans.
pub struct Withdrawals<'a> {
    hub: &'a HubState,
    session: &'a SyncSession,
    scope: Scope<'a>,
    /// The agent's finalizer.
    finalizer: String,
    orphan_count: Series,
    orphans_changed: &'a (dyn Fn() + Sync),
}

impl<'a> Withdrawals<'a> {
    pub fn new(hub: &'a HubState, session: &'a SyncSession, orphans_changed: &'a (dyn Fn() + Sync)) -> Self {
        Self {
            hub,
            session,
            scope: Scope::new(hub, session),
            finalizer: routing::finalizer(&session.agent),
            orphan_count: Series::new("flagship_principal_orphaned_applications", &[("agent", &session.agent)], 0.0),
            orphans_changed,
        }
    }

    /// Deals with the copy of `app`, which is absent, terminating, or not for this agent.
    pub async fn withdraw(
        &self,
        id: &ObjectId,
        app: Option<&Object>,
        copies: &Copies<'_>,
        requests: &Requests<'_>,
    ) -> Result<RequeueAfter, CallError> {
        let key = &id.1;
        let copy = copies.get(id);
        let last_seen = self.deleted_original(key).filter(|seen| argocd::source_uid(seen) == copy.uid);
        let original = app.map_or(Original::Absent, |app| self.classify(app));
        let decision = withdrawal::decide(Evidence {
            original,
            copy: copy.presence,
            saw_deletion: last_seen.is_some(),
            prunes_orphans: self.hub.prunes_orphans && self.hub.routing.allows(&key.namespace),
        });

        if let Some(app) = app {
            if decision == Withdrawal::Delete {
                return self.delete_copy(id, app, copies, requests).await;
            }
            if original == Original::Proven && app.is_terminating() {
                self.hub.released.0.insert((self.session.agent.clone(), key.clone()), Arc::new(routing::payload(app)));
            }
            self.release(app).await?;
        }
        if let (Withdrawal::DeleteAsSeen, Some(last_seen)) = (decision, last_seen) {
            return self.delete_copy(id, &last_seen, copies, requests).await;
        }

        requests.forget(key);
        if decision == Withdrawal::Forget {
            copies.forget(id).await?;
            self.set_orphaned(key, false);
        } else if decision == Withdrawal::Prune && self.hub.stores.applications.api().fetch(key).await?.is_none() {
            self.session.events.deliver(Event::stub(id.0, Action::Delete, key, &copy.uid)).await?;
            copies.remove(id);
        } else {
            if copy.sent.is_some() && self.session.is_our_agent() {
                self.session.events.deliver(Event::stub(id.0, Action::Release, key, &copy.uid)).await?;
            }
            copies.update(id, |copy| copy.sent = None);
            self.set_orphaned(key, true);
        }
        Ok(None)
    }

    fn classify(&self, app: &Object) -> Original {
        let agent = &self.session.agent;
        let is_other_agent = |name: &str| name != agent && self.hub.directory.agent(name).is_some();
        let is_withdrawn = self.scope.is_mine(app) || self.scope.addressee(app).is_some_and(is_other_agent);
        let is_reachable = self.hub.routing.on_hub(&app.key(), agent, false) == app.key();
        if app.has_finalizer(&self.finalizer) && is_reachable && is_withdrawn {
            Original::Proven
        } else if app.is_terminating() {
            Original::Terminating
        } else {
            Original::Unaddressed
        }
    }

    /// The Application that this replica saw being deleted, when the finalizer is no longer there to prove it.
    pub fn deleted_original(&self, key: &Key) -> Option<Arc<Object>> {
        // With no other finalizer, deleting the copy prunes nothing.
        let is_harmless = |app: &Arc<Object>| self.scope.is_mine(app) && app.finalizers() == [self.finalizer.as_str()];
        let deleted = self.hub.stores.deleted_despite_finalizers(key).filter(is_harmless);
        deleted.or_else(|| self.hub.released.0.get(&(self.session.agent.clone(), key.clone())))
    }

    /// Tells the agent to delete a copy that it has, and asks whether it still has one. Once the member's Argo CD has
    /// pruned, the agent's delete event enqueues the Application again.
    async fn delete_copy(
        &self,
        id: &ObjectId,
        app: &Object,
        copies: &Copies<'_>,
        requests: &Requests<'_>,
    ) -> Result<RequeueAfter, CallError> {
        let copy = copies.get(id);
        if copy.presence == CopyPresence::Present {
            // Argo CD prunes only once a running operation has ended.
            requests.send_termination(app).await?;
            // The finalizers go first, since they say whether to prune, and the member's may be out of date.
            let mut payload = routing::payload(app);
            let finalizers = payload.finalizers().to_vec();
            let attempts = if copy.deletions.finalizers == finalizers { copy.deletions.count } else { 0 };
            if attempts >= MAX_DELETIONS {
                return Ok(None);
            }
            let events = &self.session.events;
            if finalizers.is_empty() && !self.session.is_our_agent() {
                events.deliver(Event::object(id.0, Action::SpecUpdate, payload.clone())).await?;
                events.deliver(Event::object(id.0, Action::Delete, payload)).await?;
            } else {
                let deleted_at = app.metadata.deletion_timestamp.clone().unwrap_or(Time(jiff::Timestamp::now()));
                payload.metadata.deletion_timestamp = Some(deleted_at);
                events.deliver(Event::object(id.0, Action::SpecUpdate, payload)).await?;
            }
            copies.update(id, |copy| copy.deletions = DeletionAttempts { finalizers, count: attempts + 1 });
            copies.mark_unknown(id);
        }
        copies.ask_about(id, argocd::source_uid(app)).await?;
        Ok(Some(RECHECK_INTERVAL))
    }

    /// Removes the agent's finalizer. An Application that has changed in a way that matters has been enqueued again,
    /// and is left alone.
    async fn release(&self, seen: &Object) -> Result<(), CallError> {
        let is_finished = |app: &Object| app.is_terminating() && self.scope.is_mine(app);
        let release = |app: &mut Object| {
            let addressee = self.scope.addressee(app);
            if app.uid() != seen.uid()
                || is_finished(app) != is_finished(seen)
                || addressee != self.scope.addressee(seen)
            {
                return;
            }
            let has_agent = addressee.is_some_and(|name| self.hub.directory.agent(name).is_some());
            app.set_finalizer(&self.finalizer, false);
            if has_agent {
                routing::finish_deletion(app);
            }
        };
        self.hub.stores.applications.api().edit(&seen.key(), release).await.map(drop)
    }

    pub fn set_orphaned(&self, key: &Key, is_orphaned: bool) {
        let mut orphans = self.session.orphans.lock();
        let has_changed = if is_orphaned { orphans.insert(key.clone()) } else { orphans.remove(key) };
        if !has_changed {
            return;
        }
        if is_orphaned {
            let agent = &self.session.agent;
            tracing::warn!(agent, application = %key, "keeping a copy that the hub no longer has for this agent");
        }
        self.orphan_count.set(orphans.len() as f64);
        (self.orphans_changed)();
    }
}
