//! What the principal wants of each object, gathered from its events.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::Value;

use super::{Agent, copies, report::Reporter};
use crate::{
    api::keys::ARGOCD_REFRESH,
    k8s::object::{Key, Object, ObjectExt},
    link::{
        argocd::{Action, Event, Kind, Mapping, ObjectId, operation},
        event_stream::{Ack, Refusal},
    },
};

#[derive(Clone, Default)]
pub struct Wish {
    /// Counts events, so that applying can tell whether one came meanwhile.
    pub revision: u64,
    /// The copy as it should be. Never set in autonomous mode.
    pub copy: Option<Arc<Object>>,
    /// Delete the copy, after giving it these finalizers if there are any to give.
    pub deletion: Option<Option<Vec<String>>>,
    /// `copy` has not been applied yet, so what it lacks is to be removed and not just left alone.
    pub is_fresh: bool,
    pub may_adopt: bool,
    /// The UID of the original that the requests below are for.
    pub uid: String,
    pub refresh: Option<String>,
    pub operation: Option<Value>,
    /// The start time of the operation to terminate.
    pub termination: Option<Value>,
    /// The ids that the copy was last seen to have started.
    pub started: Option<String>,
}

pub struct Principal {
    /// Where the hub's Argo CD lives.
    pub namespace: String,
    pub calls_us: String,
}

impl Agent {
    /// This cluster's name for something that the principal mentions.
    pub fn locate(&self, kind: Kind, key: &Key, principal: &Principal) -> ObjectId {
        let argocd = self.argocd();
        let stays =
            kind == Kind::Application && argocd.mapping == Mapping::Destination && key.namespace != principal.namespace;
        let name = match kind {
            Kind::AppProject if !self.is_managed() => {
                key.name.strip_prefix(&format!("{}-", principal.calls_us)).unwrap_or(&key.name)
            }
            _ => &key.name,
        };
        ObjectId(kind, Key::new(if stays { &key.namespace } else { &argocd.namespace }, name))
    }

    pub fn allows(&self, namespace: &str) -> bool {
        namespace == self.argocd().namespace || self.argocd().allowed_namespaces.matches(namespace)
    }

    pub fn note(
        &self,
        event: Event,
        receipt: &mut Option<Ack>,
        principal: &Principal,
        reporter: &Reporter,
    ) -> Result<(), Refusal> {
        match (event, self.is_managed()) {
            (Event::Object(kind, action, object), _) => {
                let item = self.locate(kind, &object.key(), principal);
                if !self.allows(&item.1.namespace) {
                    let message =
                        format!("the namespace {} is not in the agent's argocd.allowed_namespaces", item.1.namespace);
                    reporter.refuse(item, message);
                    return Err(Refusal::Forbidden);
                }
                self.note_object(item, action, &object, receipt)?;
            }
            (Event::Synced(reference), true) => {
                reporter.answer(self.locate(reference.kind, &reference.key(), principal))
            }
            (Event::RequestUpdate(reference), false) if self.kinds().contains(&reference.kind) => {
                reporter.answer(self.locate(reference.kind, &reference.key(), principal));
            }
            // Every link starts with the answer to these.
            (Event::RequestList | Event::RequestResync | Event::Ping, _) => {}
            _ => return Err(Refusal::Forbidden),
        }
        Ok(())
    }

    fn note_object(
        &self,
        item: ObjectId,
        action: Action,
        object: &Object,
        receipt: &mut Option<Ack>,
    ) -> Result<(), Refusal> {
        let is_request = matches!(action, Action::SpecUpdate | Action::SetOperation | Action::TerminateOperation)
            && item.0 == Kind::Application;
        let is_wrong_kind = action != Action::Delete && !crate::link::argocd::Stores::is_of_kind(item.0, object);
        if action == Action::StatusUpdate || is_wrong_kind || !(self.is_managed() || is_request) {
            return Err(Refusal::Forbidden);
        }
        let mut wishes = self.wishes.lock();
        let (wish, receipts) = wishes.entry(item.clone()).or_default();
        let fresh = Wish { revision: wish.revision + 1, ..Wish::default() };
        match action {
            Action::Release => *wish = fresh,
            Action::Delete => *wish = Wish { deletion: Some(None), ..fresh },
            _ if object.is_terminating() && self.is_managed() => {
                *wish = Wish { deletion: Some(Some(object.finalizers().to_vec())), ..fresh }
            }
            _ => {
                let uid = crate::link::argocd::source_uid(object);
                if wish.uid != uid {
                    *wish = Wish { uid: uid.to_owned(), ..Wish::default() };
                }
                wish.revision = fresh.revision;
                if self.is_managed() && matches!(action, Action::Create | Action::SpecUpdate) {
                    (wish.copy, wish.is_fresh) = (Some(Arc::new(copies::localized(&item, object))), true);
                    wish.may_adopt |= action == Action::Create;
                }
                wish.note_requests(action, object);
            }
        }
        receipts.defer(receipt);
        self.unapplied.enqueue(item);
        Ok(())
    }
}

impl Wish {
    fn note_requests(&mut self, action: Action, app: &Object) {
        match action {
            Action::TerminateOperation => self.termination = Some(operation::state(app)["startedAt"].clone()),
            Action::SetOperation => self.operation = operation::requested(app).cloned(),
            _ => self.refresh = app.annotation(ARGOCD_REFRESH).map(str::to_owned).or(self.refresh.take()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.copy.is_none()
            && self.deletion.is_none()
            && self.refresh.is_none()
            && self.operation.is_none()
            && self.termination.is_none()
    }
}
