//! Which of the principal's events the agent takes, and where each goes.

use super::{desired_state::DesiredStates, local::LocalObjects, report::StateReporter};
use crate::{
    k8s::object::{Object, ObjectExt},
    link::{
        argocd::{Action, Event, Kind, Reference, Stores},
        event_stream::{Ack, Refusal},
    },
    modules::agent::connect::HubNames,
};

/// Handles the events of one link, except those of the live view. It does no I/O, so it never holds up the stream.
pub struct EventHandler<'a> {
    local: &'a LocalObjects,
    desired: &'a DesiredStates,
    reporter: &'a StateReporter,
    hub: &'a HubNames,
}

impl<'a> EventHandler<'a> {
    pub fn new(
        local: &'a LocalObjects,
        desired: &'a DesiredStates,
        reporter: &'a StateReporter,
        hub: &'a HubNames,
    ) -> Self {
        Self { local, desired, reporter, hub }
    }

    /// Takes `ack` if the event leads to a write, so that it is acknowledged only after that.
    pub fn handle_event(&self, event: Event, ack: &mut Option<Ack>) -> Result<(), Refusal> {
        let is_managed = self.local.is_managed();
        match event {
            Event::Object(kind, action, object) => self.handle_object(kind, action, &object, ack)?,
            Event::Synced(reference) if is_managed => self.handle_question(&reference),
            Event::RequestUpdate(reference) if !is_managed && self.local.kinds().contains(&reference.kind) => {
                self.handle_question(&reference);
            }
            // Every link starts with the answer to these.
            Event::RequestList | Event::RequestResync | Event::Ping => {}
            _ => return Err(Refusal::Forbidden),
        }
        Ok(())
    }

    fn handle_question(&self, reference: &Reference) {
        self.reporter.asked(self.local.locate(reference.kind, &reference.key(), self.hub));
    }

    fn handle_object(&self, kind: Kind, action: Action, object: &Object, ack: &mut Option<Ack>) -> Result<(), Refusal> {
        let id = self.local.locate(kind, &object.key(), self.hub);
        let namespace = &id.1.namespace;
        if !self.local.allows_namespace(namespace) {
            let message = format!("the namespace {namespace} is not in the agent's argocd.allowed_namespaces");
            self.reporter.refused(id, message);
            return Err(Refusal::Forbidden);
        }
        // An autonomous agent takes only requests: to refresh an Application, or to start or stop a sync.
        let is_request = kind == Kind::Application
            && matches!(action, Action::SpecUpdate | Action::SetOperation | Action::TerminateOperation);
        let is_allowed = action != Action::StatusUpdate && (self.local.is_managed() || is_request);
        let is_right_kind = action == Action::Delete || Stores::is_of_kind(kind, object);
        if !(is_allowed && is_right_kind) {
            return Err(Refusal::Forbidden);
        }
        self.desired.handle_event(id, action, object, self.local.config().mode, ack);
        Ok(())
    }
}
