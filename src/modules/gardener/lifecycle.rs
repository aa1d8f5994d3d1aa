//! One look at one Extension. Its steps are ordered so that a crash between any two leads back to the same work.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    Gardener, protocol,
    protocol::{Operation, Progress},
    shoot::{Shoot, project_in},
};
use crate::{
    api::keys::GARDENER_OPERATION,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::{RequeueAfter, until},
    },
    runtime::metrics::Series,
    util::{backoff::jitter, jwt},
};

/// Objects on the Fleet manager are not watched, so this is how long damage to them can last.
const RESYNC: Duration = Duration::from_mins(10);

impl Gardener {
    pub async fn reconcile(&self, key: Key) -> Result<RequeueAfter, CallError> {
        let found = self.extensions.get(&key).filter(|extension| self.is_ours(extension));
        let Some((mut extension, operation)) = found.and_then(|it| Some((it.clone(), protocol::operation(&it)?)))
        else {
            self.expiries.lock().remove(&key.namespace);
            return Ok(None);
        };
        let shoot = self.clusters.get(&Key::new("", &key.namespace)).map(|cluster| Shoot::of(&cluster));
        let (finalizer, is_leaving) =
            (self.config.finalizer(), matches!(operation, Operation::Delete | Operation::Migrate));
        if operation == Operation::Delete && !extension.has_finalizer(&finalizer) {
            return Ok(None);
        } else if let Some(shoot) = shoot.as_ref().filter(|shoot| shoot.has_failed && !is_leaving) {
            // Gardener wants no answer, but a registration that exists still needs its renewals.
            let is_registered = extension.has_finalizer(&finalizer);
            return if is_registered { self.provide(&extension, shoot).await.map(|_| Some(RESYNC)) } else { Ok(None) };
        }

        if !is_leaving {
            if extension.annotation(GARDENER_OPERATION) == Some("reconcile") {
                self.extensions.api().patch_status(&extension, protocol::processing(&extension, operation)).await?;
            }
            let begin = |extension: &mut Object| {
                extension.set_finalizer(&finalizer, true);
                let is_acknowledged = extension.annotation(GARDENER_OPERATION) == Some("reconcile")
                    && extension.text("/status/lastOperation/state") == "Processing";
                if is_acknowledged {
                    extension.set_annotation(GARDENER_OPERATION, None);
                }
            };
            match self.extensions.api().edit(&key, begin).await? {
                Some(begun) if begun.has_finalizer(&finalizer) => extension = begun,
                _ => return Ok(None),
            }
        }

        let outcome = match &shoot {
            _ if is_leaving => {
                let project = shoot.as_ref().map(|shoot| &*shoot.project).or(project_in(&key.namespace));
                self.withdraw(&key.namespace, project.unwrap_or_default(), operation == Operation::Migrate).await
            }
            Some(shoot) => self.provide(&extension, shoot).await,
            None => Ok(Progress::Waiting(format!("the Cluster {}", key.namespace))),
        };
        let failure = outcome.as_ref().err().cloned();
        let progress = outcome.unwrap_or_else(|error| Progress::Failed(error.to_string()));
        let time_left = self.answer(&extension, operation, &progress).await?;
        let expiry = self.token_expiry(&key.namespace).filter(|&at| at > Timestamp::now()).map(until);
        failure.map_or(Ok([time_left, expiry, Some(jitter(RESYNC))].into_iter().flatten().min()), Err)
    }

    async fn answer(
        &self,
        extension: &Object,
        operation: Operation,
        progress: &Progress,
    ) -> Result<RequeueAfter, CallError> {
        let (status, time_left) = protocol::report(extension, operation, progress, self.config.timeout);
        if let Some(status) = status {
            self.extensions.api().patch_status(extension, status.clone()).await?;
            if let Some(problem) = status["lastError"]["description"].as_str() {
                metrics::counter!("flagship_gardener_failures_total").increment(1);
                self.extensions.api().warn(extension, &format!("{operation:?}Failed"), problem).await;
            } else if matches!(progress, Progress::Done) {
                self.extensions
                    .api()
                    .inform(extension, &format!("{operation:?}Succeeded"), "the operation is complete")
                    .await;
            }
        }
        let finish = |extension: &mut Object| match operation {
            // Unless Gardener has asked for something else meanwhile.
            _ if protocol::operation(extension) != Some(operation) => {}
            Operation::Delete => extension.set_finalizer(&self.config.finalizer(), false),
            Operation::Migrate | Operation::Restore => {
                extension.metadata.finalizers.take_if(|_| operation == Operation::Migrate);
                extension.set_annotation(GARDENER_OPERATION, None);
            }
            Operation::Create | Operation::Reconcile => {}
        };
        if matches!(progress, Progress::Done) {
            self.extensions.api().edit(&extension.key(), finish).await?;
        }
        Ok(time_left)
    }

    async fn provide(&self, extension: &Object, shoot: &Shoot) -> Result<Progress, CallError> {
        if shoot.is_asleep || shoot.purpose == "infrastructure" {
            self.expiries.lock().remove(&shoot.namespace);
            return self.remove_member(&shoot.namespace).await.map(|()| Progress::Done);
        }
        // Errors here are returned last, since renewals must always get through.
        let (kubeconfig, has_rights) = match self.request_access(shoot).await {
            Ok(kubeconfig) => (kubeconfig, self.grant_rights(&shoot.namespace).await),
            Err(error) => (self.held_access(&shoot.namespace).ok_or_else(|| error.clone())?, Err(error)),
        };
        let expiry = jwt::expiry(kubeconfig.token());
        if let Some(at) = expiry {
            let series = Series::new(
                "flagship_gardener_token_expiry_timestamp_seconds",
                &[("namespace", &shoot.namespace)],
                at.as_second() as f64,
            );
            self.expiries.lock().insert(shoot.namespace.clone(), series);
        }
        if kubeconfig.token().is_empty() || expiry.is_some_and(|at| at <= Timestamp::now()) {
            return has_rights
                .map(|_| Progress::Waiting(format!("a current token in Secret {}", self.config.access_secret())));
        }

        // Each is tried whatever became of the other, and neither waits for the rights.
        let kubeconfig = kubeconfig.to_yaml();
        let (member, fleet) = tokio::join!(
            self.register_member(shoot, &kubeconfig),
            self.register_with_fleet(extension, shoot, &kubeconfig)
        );
        member.and(fleet)?;
        Ok(if has_rights? {
            Progress::Done
        } else {
            Progress::Waiting(format!("ManagedResource {} to be healthy", self.config.managed_resource()))
        })
    }

    /// A shoot that migrates keeps its rights and its place in Fleet, until its new seed takes them over.
    async fn withdraw(&self, namespace: &str, project: &str, is_migrating: bool) -> Result<Progress, CallError> {
        self.expiries.lock().remove(namespace);
        self.remove_member(namespace).await?;
        if !is_migrating {
            self.remove_from_fleet(namespace, project).await?;
        }
        Ok(match self.revoke_access(namespace, is_migrating).await? {
            true => Progress::Done,
            false => Progress::Waiting(format!("ManagedResource {} to be deleted", self.config.managed_resource())),
        })
    }
}
