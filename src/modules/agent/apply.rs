//! Making the cluster match a wish.

use super::{Agent, copies, desired_state::Wish};
use crate::{
    api::keys::{ADOPTED, ARGOCD_SOURCE_UID, STARTED_OPERATIONS},
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        work_queue::RequeueAfter,
    },
    link::{
        argocd,
        argocd::{Kind, ObjectId},
    },
};

impl Agent {
    pub async fn apply(&self, item: ObjectId) -> Result<RequeueAfter, CallError> {
        let waiting =
            self.wishes.lock().get_mut(&item).map(|(wish, receipts)| (wish.clone(), std::mem::take(receipts)));
        let Some((wish, receipts)) = waiting else { return Ok(None) };
        let outcome = match &wish.deletion {
            Some(finalizers) => self.delete(&item, finalizers.as_deref()).await.map(|()| false),
            None => self.write(&item, &wish).await,
        };
        receipts.ack_unless_transient(&outcome);
        if let Ok(operation_waits) = outcome {
            self.fulfilled(&item, &wish, operation_waits);
        }
        if let Some(reporter) = &*self.reporter.lock() {
            match &outcome {
                Err(error) if !error.is_transient() => reporter.refuse(item, error.to_string()),
                // The principal learns from the next report that a refresh is done, even if nothing else changed.
                Ok(_) => reporter.applied(item, wish.refresh.is_some()),
                Err(_) => {}
            }
        }
        outcome.map(|_| None)
    }

    /// Drops what is done once. If an event came meanwhile, it is all done again, which does no harm.
    fn fulfilled(&self, item: &ObjectId, applied: &Wish, operation_waits: bool) {
        let mut wishes = self.wishes.lock();
        if let Some((wish, _)) = wishes.get_mut(item).filter(|(wish, _)| wish.revision == applied.revision) {
            (wish.is_fresh, wish.deletion, wish.refresh, wish.termination) = (false, None, None, None);
            wish.operation.take_if(|_| !operation_waits);
            if wish.is_empty() {
                wishes.remove(item);
            }
        }
    }

    /// Returns whether the wish's operation is still waiting for its turn.
    async fn write(&self, ObjectId(kind, key): &ObjectId, wish: &Wish) -> Result<bool, CallError> {
        let (store, mut operation_waits) = (self.stores.of(*kind), false);
        let mut decide = |local: Option<&Object>| {
            if let Some(obstacle) = wish.copy.as_ref().and_then(|_| copies::obstacle(*kind, local, wish, self.argocd()))
            {
                return Err(CallError::refused(obstacle));
            }
            operation_waits = false;
            let mut object = match (local, &wish.copy) {
                // Once it is gone, it is made anew.
                (Some(local), copy) if local.is_terminating() && wish.termination.is_none() => {
                    operation_waits = copy.is_some();
                    return Ok(None);
                }
                (Some(local), _) => local.clone(),
                (None, Some(_)) => {
                    let mut anew = key.blank();
                    anew.set_annotation(STARTED_OPERATIONS, wish.started.as_deref());
                    anew
                }
                (None, None) => return Ok(None),
            };
            wish.copy.iter().for_each(|copy| copies::conform(*kind, &mut object, copy, wish.is_fresh));
            let original =
                if self.is_managed() { object.annotation(ARGOCD_SOURCE_UID) } else { object.metadata.uid.as_deref() };
            if *kind == Kind::Application
                && original == Some(&wish.uid)
                && argocd::is_selected(&object, &self.argocd().selector)
            {
                operation_waits = copies::carry_out_requests(&mut object, wish);
            }
            Ok(Some(object))
        };
        match store.api().write(key, &mut decide).await {
            Err(error) if error.is_not_found() && self.argocd().create_namespaces => {
                let namespace = Key::new("", &key.namespace);
                self.namespaces.write(&namespace, |existing| Ok(existing.is_none().then(|| namespace.blank()))).await?;
                store.api().write(key, &mut decide).await?
            }
            written => written?,
        };
        Ok(operation_waits)
    }

    /// Only ever a copy: an object of the member's own is not the hub's to delete.
    async fn delete(&self, ObjectId(kind, key): &ObjectId, finalizers: Option<&[String]>) -> Result<(), CallError> {
        let (store, is_copy) = (self.stores.of(*kind), |object: &Object| copies::is_copy(object, self.argocd()));
        let prepare = |object: &mut Object| {
            if is_copy(object) && object.annotation(ADOPTED).is_some() {
                [ADOPTED, ARGOCD_SOURCE_UID].into_iter().for_each(|name| object.set_annotation(name, None));
            } else if let Some(finalizers) = finalizers.filter(|_| is_copy(object)) {
                copies::set_pruning(object, finalizers);
            }
        };
        match store.api().edit(key, prepare).await?.filter(|object| is_copy(object)) {
            Some(copy) => store.api().delete(&copy).await,
            None => Ok(()),
        }
    }
}
