//! Reconciling one Extension. The steps are ordered so that a crash between any two leads back to the same work.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    Gardener, fleet,
    protocol::{self, Departure, Operation, OperationOutcome, StatusReport},
    shoot::Shoot,
};
use crate::{
    api::keys::GARDENER_OPERATION,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        object_api::ObjectApi,
        work_queue::{RequeueAfter, until},
    },
    runtime::metrics::Series,
    util::{backoff::jitter, jwt},
};

/// How often an Extension is reconciled regardless. Objects on the Fleet manager are not watched, so this is how long
/// damage to them can last.
const RESYNC_INTERVAL: Duration = Duration::from_mins(10);

impl Gardener {
    pub async fn reconcile(&self, mut extension: Arc<Object>) -> Result<RequeueAfter, CallError> {
        let namespace = extension.key().namespace;
        let Some(operation) = protocol::operation(&extension).filter(|_| self.is_ours(&extension)) else {
            self.forget_expiry(&namespace);
            return Ok(None);
        };
        let shoot = self.clusters.get(&Key::new("", &namespace)).map(|cluster| Shoot::of(&cluster));
        let has_finalizer = extension.has_finalizer(&self.config.finalizer());

        let result = match (operation, &shoot) {
            (Operation::Delete, _) if !has_finalizer => return Ok(None),
            (Operation::Delete | Operation::Migrate, _) => {
                let departure = match &shoot {
                    _ if operation == Operation::Migrate => Departure::Migration,
                    Some(shoot) if shoot.is_force_deleted => Departure::ForcedDeletion,
                    _ => Departure::Deletion,
                };
                self.withdraw(&namespace, shoot.as_ref(), departure).await
            }
            // Gardener wants no answer about a failed shoot, but a registration that exists still needs its renewals.
            (_, Some(shoot)) if shoot.has_failed => {
                if has_finalizer {
                    self.provide(&extension, shoot).await?;
                }
                return Ok(has_finalizer.then_some(RESYNC_INTERVAL));
            }
            _ => {
                let Some(begun) = self.begin(&extension, operation).await? else { return Ok(None) };
                extension = begun;
                match &shoot {
                    Some(shoot) => self.provide(&extension, shoot).await,
                    None => Ok(OperationOutcome::Waiting(format!("the Cluster {namespace}"))),
                }
            }
        };

        let outcome = result.unwrap_or_else(OperationOutcome::Failed);
        let time_left = self.report(&extension, operation, &outcome).await?;
        if outcome.is_done() {
            self.finish(&extension, operation).await?;
        }
        match outcome {
            OperationOutcome::Failed(error) => return Err(error),
            // So that it is tried again after a growing pause.
            OperationOutcome::DoneBut(rest) if operation != Operation::Delete => return Err(CallError::pending(rest)),
            _ => {}
        }
        let expiry = self.token_expiry(&namespace).filter(|&at| at > Timestamp::now()).map(until);
        Ok([time_left, expiry, Some(jitter(RESYNC_INTERVAL))].into_iter().flatten().min())
    }

    fn extension_api(&self) -> ObjectApi {
        self.extensions.store().api()
    }

    /// Adds the finalizer, and acknowledges a request to reconcile. Returns the Extension, unless it is going away.
    async fn begin(&self, extension: &Object, operation: Operation) -> Result<Option<Arc<Object>>, CallError> {
        if protocol::asks_to_reconcile(extension) {
            self.extension_api().patch_status(extension, protocol::processing(extension, operation)).await?;
        }
        let finalizer = self.config.finalizer();
        let begin = |extension: &mut Object| {
            extension.set_finalizer(&finalizer, true);
            if protocol::asks_to_reconcile(extension) && protocol::is_processing(extension) {
                extension.set_annotation(GARDENER_OPERATION, None);
            }
        };
        let begun = self.extension_api().edit(&extension.key(), begin).await?;
        Ok(begun.filter(|begun| begun.has_finalizer(&finalizer)))
    }

    /// Writes the outcome to the status, if that is news. Returns how long waiting may still go on.
    async fn report(
        &self,
        extension: &Object,
        operation: Operation,
        outcome: &OperationOutcome,
    ) -> Result<RequeueAfter, CallError> {
        let StatusReport { status, time_left } = protocol::report(extension, operation, outcome, self.config.timeout);
        let Some(status) = status else { return Ok(time_left) };
        self.extension_api().patch_status(extension, status.clone()).await?;
        let events = self.extensions.events();
        if let Some(description) = status["lastError"]["description"].as_str() {
            metrics::counter!("flagship_gardener_failures_total").increment(1);
            events.warn(extension, &format!("{operation}Failed"), description).await;
        } else if let OperationOutcome::DoneBut(rest) = outcome {
            events.warn(extension, &format!("{operation}Incomplete"), rest).await;
        } else if outcome.is_done() {
            events.inform(extension, &format!("{operation}Succeeded"), "the operation is complete").await;
        }
        Ok(time_left)
    }

    /// Releases the Extension from an operation that is done, unless Gardener has asked for another meanwhile.
    async fn finish(&self, extension: &Object, operation: Operation) -> Result<(), CallError> {
        let finish = |extension: &mut Object| {
            if protocol::operation(extension) != Some(operation) {
                return;
            }
            match operation {
                Operation::Delete => extension.set_finalizer(&self.config.finalizer(), false),
                Operation::Migrate => {
                    extension.metadata.finalizers = None;
                    extension.set_annotation(GARDENER_OPERATION, None);
                }
                Operation::Restore => extension.set_annotation(GARDENER_OPERATION, None),
                Operation::Create | Operation::Reconcile => {}
            }
        };
        self.extension_api().edit(&extension.key(), finish).await.map(drop)
    }

    /// Gets access to a shoot and registers it.
    async fn provide(&self, extension: &Object, shoot: &Shoot) -> Result<OperationOutcome, CallError> {
        if shoot.is_infrastructure() {
            self.forget_expiry(&shoot.namespace);
            self.remove_member(&shoot.namespace).await?;
            return Ok(OperationOutcome::Done);
        }
        let Some(url) = &shoot.url else {
            return Ok(OperationOutcome::DoneBut("the shoot is registered only once it has an address".to_owned()));
        };
        if shoot.is_hibernated {
            self.forget_expiry(&shoot.namespace);
            self.suspend_member(shoot).await?;
            return fleet_outcome(self.managers.adopt(shoot, url).await);
        }
        // An error in `has_rights` is returned last, since renewals must always get through.
        let (kubeconfig, has_rights) = match self.request_access(shoot, url).await {
            Ok(kubeconfig) => (kubeconfig, self.grant_rights(&shoot.namespace).await),
            Err(error) => match self.held_access(&shoot.namespace) {
                Some(kubeconfig) => (kubeconfig, Err(error)),
                None => return Err(error),
            },
        };
        let expiry = jwt::expiry(kubeconfig.token());
        if let Some(at) = expiry {
            self.export_expiry(&shoot.namespace, at);
        }
        if kubeconfig.token().is_empty() || expiry.is_some_and(|at| at <= Timestamp::now()) {
            has_rights?;
            return Ok(OperationOutcome::Waiting(format!("a current token in Secret {}", self.config.access_secret())));
        }

        // Each is tried whatever became of the other, and neither waits for the rights. Bad labels stop no renewal.
        let (kubeconfig, labels) = (kubeconfig.to_yaml(), fleet::provided_labels(extension, shoot));
        let (member, fleet) = tokio::join!(
            self.register_member(shoot, &kubeconfig),
            self.managers.register(shoot, url, &kubeconfig, labels.as_ref())
        );
        member?;
        let outcome = fleet_outcome(fleet)?;
        if labels.is_none() && self.managers.serves(&shoot.project) {
            return Ok(OperationOutcome::Misconfigured(
                "the labels in spec.providerConfig must be a map of strings".into(),
            ));
        }
        if has_rights? || !outcome.is_done() {
            return Ok(outcome);
        }
        Ok(OperationOutcome::Waiting(format!("ManagedResource {} to be healthy", self.config.managed_resource())))
    }

    /// Removes a shoot's registrations and access. One that migrates keeps its rights and its place in Fleet, until its
    /// new seed takes them over.
    async fn withdraw(
        &self,
        namespace: &str,
        shoot: Option<&Shoot>,
        departure: Departure,
    ) -> Result<OperationOutcome, CallError> {
        self.forget_expiry(namespace);
        self.remove_member(namespace).await?;
        let outcome = match departure {
            Departure::Migration => OperationOutcome::Done,
            _ => self.remove_from_fleet(namespace, shoot).await?,
        };
        if self.revoke_access(namespace, departure).await? {
            return Ok(outcome);
        }
        Ok(OperationOutcome::Waiting(format!("ManagedResource {} to be deleted", self.config.managed_resource())))
    }

    fn export_expiry(&self, namespace: &str, at: Timestamp) {
        let labels = [("namespace", namespace)];
        let series = Series::new("flagship_gardener_token_expiry_timestamp_seconds", &labels, at.as_second() as f64);
        self.expiries.lock().insert(namespace.to_owned(), series);
    }
}

/// A shoot's flow must not depend on the Fleet manager being up. A name that is somebody else's there is an error,
/// and so is a label that it rejects.
fn fleet_outcome(result: Result<(), CallError>) -> Result<OperationOutcome, CallError> {
    match result {
        Ok(()) => Ok(OperationOutcome::Done),
        Err(error) if matches!(error.root(), CallError::Refused(_)) => Err(error),
        Err(error) if matches!(error.code(), Some(400 | 422)) => Ok(OperationOutcome::Misconfigured(error.to_string())),
        Err(error) => {
            metrics::counter!("flagship_gardener_failures_total").increment(1);
            Ok(OperationOutcome::DoneBut(format!("Fleet is behind, and is tried again: {error}")))
        }
    }
}
