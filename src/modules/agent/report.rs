//! Telling the principal what this cluster has, for as long as one link lasts.

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use k8s_openapi::ByteString;
use parking_lot::Mutex;

use super::{Agent, copies};
use crate::{
    k8s::{
        error::CallError,
        object::{Object, ObjectExt, set},
        work_queue::{Queue, RequeueAfter},
    },
    link::{
        argocd,
        argocd::{Action, ApplicationError, Event, Kind, MAX_IN_FLIGHT, ObjectId, Reference},
        event_stream::EventStream,
    },
};

#[derive(Default)]
pub struct Reporter {
    queue: Queue<ObjectId>,
    told: Mutex<HashMap<ObjectId, Told>>,
}

/// An entry exists while the principal may believe that the object does.
#[derive(Clone, Default)]
struct Told {
    /// The digest of the last report.
    state: Option<u64>,
    /// The principal wants to know whether the object exists.
    is_asked: bool,
    /// Why the hub's Application is not applied, and whether the principal knows.
    refusal: Option<(String, bool)>,
}

impl Agent {
    /// The object, if it is one to tell the principal about.
    fn reportable(&self, item: &ObjectId) -> Option<Arc<Object>> {
        self.stores.get(item).filter(|object| self.is_reportable(object))
    }

    pub fn is_reportable(&self, object: &Object) -> bool {
        let is_synced = match self.is_managed() {
            true => copies::is_copy(object, self.argocd()),
            false => argocd::is_selected(object, &self.argocd().selector),
        };
        is_synced && self.allows(&object.key().namespace)
    }

    pub fn introduce(&self, reporter: &Reporter) {
        let items = self.kinds().iter().flat_map(|&kind| self.stores.items(kind, |object| self.is_reportable(object)));
        items.for_each(|item| reporter.answer(item));
    }
}

impl Reporter {
    pub fn mark(&self, item: ObjectId) {
        self.queue.enqueue(item);
    }

    fn change(&self, item: ObjectId, change: impl FnOnce(&mut Told)) {
        change(self.told.lock().entry(item.clone()).or_default());
        self.mark(item);
    }

    pub fn answer(&self, item: ObjectId) {
        self.change(item, |told| told.is_asked = true);
    }

    pub fn refuse(&self, item: ObjectId, why: String) {
        if item.0 == Kind::Application {
            self.change(item, |told| {
                told.refusal = told.refusal.take().filter(|(known, _)| *known == why).or(Some((why, false)))
            });
        }
    }

    /// `is_news` sends a report even if it says nothing new.
    pub fn applied(&self, item: ObjectId, is_news: bool) {
        if let Some(told) = self.told.lock().get_mut(&item)
            && (told.refusal.take().is_some() || is_news)
        {
            told.state = told.state.map(|digest| digest.wrapping_add(1));
        }
        self.mark(item);
    }

    pub async fn run(&self, agent: &Agent, link: &EventStream) -> Infallible {
        self.queue.run(MAX_IN_FLIGHT, |item| self.report(agent, link, item)).await
    }

    async fn report(&self, agent: &Agent, link: &EventStream, item: ObjectId) -> Result<RequeueAfter, CallError> {
        let told = self
            .told
            .lock()
            .get_mut(&item)
            .map(|told| Told { is_asked: std::mem::take(&mut told.is_asked), ..told.clone() });
        let outcome = self.send_news(agent, link, &item, told.clone()).await;
        if outcome.is_err() && told.is_some_and(|told| told.is_asked) {
            self.told.lock().entry(item).or_default().is_asked = true;
        }
        outcome.map(|()| None)
    }

    async fn send_news(
        &self,
        agent: &Agent,
        link: &EventStream,
        item: &ObjectId,
        told: Option<Told>,
    ) -> Result<(), CallError> {
        let (ObjectId(kind, key), object, is_known) = (item, agent.reportable(item), told.is_some());
        let Told { state, is_asked, refusal } = told.unwrap_or_default();
        if let Some((message, false)) = refusal.clone() {
            let problem = ApplicationError {
                resource_name: key.name.clone(),
                resource_namespace: key.namespace.clone(),
                message: message.clone(),
            };
            link.deliver(Event::Error(problem)).await?;
            self.told
                .lock()
                .entry(item.clone())
                .and_modify(|told| told.refusal.iter_mut().for_each(|(why, is_told)| *is_told = *why == message));
        }
        if is_asked && agent.is_managed() {
            // The answer waits for a write that is under way, whose end marks the object again.
            let is_under_way =
                agent.wishes.lock().get(item).is_some_and(|(wish, _)| wish.deletion.is_some() || wish.copy.is_some());
            if object.is_none() && is_under_way && refusal.is_none() {
                self.told.lock().entry(item.clone()).or_default().is_asked = true;
                return Ok(());
            }
            let mut reference = Reference::new(*kind, key, object.as_deref().map_or("", argocd::source_uid));
            reference.checksum = object.as_deref().map(|object| ByteString(argocd::checksum(*kind, object)));
            link.deliver(Event::RequestUpdate(reference)).await?;
        }

        let Some(object) = object else {
            let was_reported = if agent.is_managed() { state.is_some() } else { is_known };
            if was_reported {
                link.deliver(Event::stub(*kind, Action::Delete, key, "")).await?;
            }
            let mut told = self.told.lock();
            match told.get_mut(item) {
                Some(kept) if kept.is_asked || kept.refusal.is_some() => kept.state = None,
                _ => drop(told.remove(item)),
            }
            return Ok(());
        };
        let report = argocd::portable(&object);
        let digest = if agent.is_managed() { status_digest(&report) } else { argocd::digest(&report) };
        // Noted first, so that a demand for a new report during the wait is not overwritten.
        self.told.lock().entry(item.clone()).or_default().state = Some(digest);
        let action = match (agent.is_managed(), state) {
            (_, Some(reported)) if reported == digest => return Ok(()),
            (true, _) if *kind != Kind::Application || refusal.is_some() => return Ok(()),
            (true, _) => Action::StatusUpdate,
            (false, None) => Action::Create,
            (false, Some(_)) => Action::SpecUpdate,
        };
        let delivered = link.deliver(Event::object(*kind, action, report)).await;
        delivered
            .inspect_err(|_| drop(self.told.lock().entry(item.clone()).and_modify(|told| told.state = Some(!digest))))
    }
}

/// Leaves the spec out: it is the hub's own, and reporting that it arrived would only be an echo.
fn status_digest(report: &Object) -> u64 {
    let mut status = report.clone();
    set(&mut status.data, &["spec"], serde_json::Value::Null);
    argocd::digest(&status)
}
