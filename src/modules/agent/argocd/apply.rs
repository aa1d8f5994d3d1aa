//! Making the cluster match a desired state.

use std::sync::Arc;

use kube::{Client, ResourceExt};

use super::{
    copies,
    desired_state::{Applied, CopyDeletion, DesiredState},
    local::LocalObjects,
};
use crate::{
    api::keys::{ADOPTED, ARGOCD_DELETION_APPROVED, ARGOCD_SOURCE_UID, STARTED_OPERATIONS},
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        object_api::{ObjectApi, resource},
    },
    link::argocd::{self, Kind, ObjectId},
};

/// Writes and deletes this cluster's objects as the principal wants.
pub struct Applier {
    local: Arc<LocalObjects>,
    namespaces: ObjectApi,
}

/// What one attempt to write comes to.
struct WritePlan {
    /// The object to write, or `None` to leave things as they are.
    object: Option<Object>,
    applied: Applied,
}

impl Applier {
    pub fn new(local: Arc<LocalObjects>, client: &Client) -> Self {
        Self { local, namespaces: ObjectApi::new(client, resource("v1", "Namespace")) }
    }

    pub async fn apply(&self, id: &ObjectId, desired: &DesiredState) -> Result<Applied, CallError> {
        match &desired.deletion {
            Some(deletion) => self.delete(id, deletion, desired.is_deletion_approved).await.map(|()| Applied::Fully),
            None => self.write(id, desired).await,
        }
    }

    async fn write(&self, id: &ObjectId, desired: &DesiredState) -> Result<Applied, CallError> {
        let ObjectId(kind, key) = id;
        let api = self.local.api(*kind);
        let mut applied = Applied::Fully;
        let mut decide = |current: Option<&Object>| {
            let plan = self.plan(id, current, desired)?;
            applied = plan.applied;
            Ok(plan.object)
        };
        match api.write(key, &mut decide).await {
            Err(error) if error.is_not_found() && self.local.config().create_namespaces => {
                let namespace = Key::new("", &key.namespace);
                self.namespaces.write(&namespace, |existing| Ok(existing.is_none().then(|| namespace.blank()))).await?;
                api.write(key, &mut decide).await?
            }
            written => written?,
        };
        Ok(applied)
    }

    /// Decides what the `current` object becomes.
    fn plan(
        &self,
        ObjectId(kind, key): &ObjectId,
        current: Option<&Object>,
        desired: &DesiredState,
    ) -> Result<WritePlan, CallError> {
        if desired.copy.is_some()
            && let Some(obstacle) = copies::obstacle(*kind, current, desired, self.local.config())
        {
            return Err(CallError::refused(obstacle));
        }
        let mut object = match current {
            // Once it is gone, a copy is made anew.
            Some(current) if current.is_terminating() && desired.termination.is_none() => {
                let applied = if desired.copy.is_some() { Applied::ExceptOperation } else { Applied::Fully };
                return Ok(WritePlan { object: None, applied });
            }
            Some(current) => current.clone(),
            None if desired.copy.is_some() => {
                let mut created = key.blank();
                created.set_annotation(STARTED_OPERATIONS, desired.started_operations.as_deref());
                created
            }
            None => return Ok(WritePlan { object: None, applied: Applied::Fully }),
        };
        if let Some(copy) = &desired.copy {
            copies::conform(*kind, &mut object, copy, desired.is_fresh);
        }
        let applied = if *kind == Kind::Application && self.takes_requests(&object, desired) {
            copies::apply_requests(&mut object, desired)
        } else {
            Applied::Fully
        };
        Ok(WritePlan { object: Some(object), applied })
    }

    /// Whether `app` is the very Application that the requests are for, and is selected.
    fn takes_requests(&self, app: &Object, desired: &DesiredState) -> bool {
        let uid = if self.local.is_managed() { app.annotation(ARGOCD_SOURCE_UID) } else { app.metadata.uid.as_deref() };
        uid == Some(&desired.uid) && argocd::is_selected(app, &self.local.config().selector)
    }

    /// Deletes a copy. An object of the member's own is not the hub's to delete, so an adopted one is given back.
    async fn delete(
        &self,
        ObjectId(kind, key): &ObjectId,
        deletion: &CopyDeletion,
        is_approved: bool,
    ) -> Result<(), CallError> {
        let api = self.local.api(*kind);
        let is_copy = |object: &Object| copies::is_copy(object, self.local.config());
        let prepare = |object: &mut Object| {
            if !is_copy(object) {
                return;
            }
            if object.annotation(ADOPTED).is_some() {
                object.set_annotation(ADOPTED, None);
                object.set_annotation(ARGOCD_SOURCE_UID, None);
            } else if let CopyDeletion::WithFinalizers(finalizers) = deletion {
                copies::set_pruning(object, finalizers);
            } else if *deletion == CopyDeletion::WithoutEffect {
                object.finalizers_mut().retain(|name| !argocd::is_argo_finalizer(name));
            }
        };
        let Some(copy) = api.edit(key, prepare).await?.filter(|object| is_copy(object)) else { return Ok(()) };
        api.delete(&copy).await?;
        // The copy's deletion is later than the original's, and may be later than the confirmation too.
        if is_approved
            && let Some(deleted_at) = api.fetch(key).await?.and_then(|copy| copy.metadata.deletion_timestamp.clone())
        {
            let approved_at = deleted_at.0.to_string();
            api.edit(key, |copy| copy.set_annotation(ARGOCD_DELETION_APPROVED, Some(&approved_at))).await?;
        }
        Ok(())
    }
}
