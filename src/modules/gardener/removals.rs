//! Removing a deleted shoot from Fleet, later if its manager is down. A Secret in the hub's namespace records what is
//! left to do, since the Extension and the control plane's namespace are gone by then.

use std::sync::Arc;

use kube::ResourceExt;

use super::{
    Gardener,
    protocol::OperationOutcome,
    shoot::{Shoot, project_in},
};
use crate::{
    api::keys::{FLEET_REMOVAL, SHOOT, SHOOT_UID},
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::RequeueAfter,
    },
};

impl Gardener {
    pub async fn remove_from_fleet(
        &self,
        namespace: &str,
        shoot: Option<&Shoot>,
    ) -> Result<OperationOutcome, CallError> {
        let project = shoot.map(|shoot| &*shoot.project).or(project_in(namespace)).unwrap_or_default();
        let Err(error) = self.managers.remove(project, namespace, None).await else {
            return Ok(OperationOutcome::Done);
        };
        let key = Key::new(&self.hub.namespace, &format!("fleet-removal-{namespace}"));
        let record = |secret: &mut Object| {
            secret.labels_mut().insert(FLEET_REMOVAL.to_owned(), project.to_owned());
            secret.set_annotation(SHOOT, Some(namespace));
            secret.set_annotation(SHOOT_UID, shoot.map(|shoot| &*shoot.uid));
        };
        self.removals.store().api().ensure(&key, record).await?;
        Ok(OperationOutcome::DoneBut(format!("the shoot leaves Fleet later, as Secret {key} records: {error}")))
    }

    pub async fn finish_removal(&self, record: Arc<Object>) -> Result<RequeueAfter, CallError> {
        let project = record.label(FLEET_REMOVAL).unwrap_or_default();
        // Without one, what a shoot has marked as its own stays: it could be a namesake's, with its workloads.
        let uid = record.annotation(SHOOT_UID).unwrap_or_default();
        if let Some(namespace) = record.annotation(SHOOT) {
            let failures = metrics::counter!("flagship_gardener_failures_total");
            self.managers.remove(project, namespace, Some(uid)).await.inspect_err(|_| failures.increment(1))?;
        }
        self.secrets.delete(&record).await.map(|()| None)
    }
}
