//! What the registrations as a member and with Fleet share. Each is a Secret with a kubeconfig, and a cluster object
//! that names it. Names can collide, so both carry the control plane's namespace as a label.

use std::collections::BTreeMap;

use kube::ResourceExt;

use crate::{
    api::keys::SHOOT,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        object_api::ObjectApi,
    },
};

/// One shoot's objects on the hub or on a Fleet manager.
pub struct Registration<'a> {
    pub secrets: OwnedObjects<'a>,
    pub clusters: OwnedObjects<'a>,
}

impl Registration<'_> {
    /// Deletes those of its objects that are `unwanted`.
    pub async fn remove(&self, unwanted: impl Fn(&Object) -> bool) -> Result<(), CallError> {
        for objects in [&self.clusters, &self.secrets] {
            for object in objects.list().await?.iter().filter(|object| unwanted(object)) {
                objects.api.delete(object).await?;
            }
        }
        Ok(())
    }
}

/// The objects of one kind, in one namespace, that are labelled as one shoot's.
pub struct OwnedObjects<'a> {
    pub api: ObjectApi,
    pub namespace: &'a str,
    /// The namespace of the shoot's control plane.
    pub owner: &'a str,
}

impl OwnedObjects<'_> {
    fn is_foreign(&self, object: &Object) -> bool {
        object.label(SHOOT) != Some(self.owner)
    }

    /// Whether somebody else has an object of this name.
    pub async fn is_taken(&self, name: &str) -> Result<bool, CallError> {
        Ok(self.api.fetch(&Key::new(self.namespace, name)).await?.is_some_and(|object| self.is_foreign(&object)))
    }

    /// Creates or updates an object, unless it is somebody else's.
    pub async fn ensure(&self, name: &str, fill: impl Fn(&mut Object) + Sync) -> Result<(), CallError> {
        let key = Key::new(self.namespace, name);
        let decide = |current: Option<&Object>| {
            if current.is_some_and(|object| self.is_foreign(object)) {
                let label = format!("{SHOOT}={}", self.owner);
                return Err(CallError::refused(format!("it is not this shoot's; if it should be, label it {label}")));
            }
            let mut object = current.cloned().unwrap_or_else(|| key.blank());
            fill(&mut object);
            object.labels_mut().insert(SHOOT.to_owned(), self.owner.to_owned());
            Ok(Some(object))
        };
        self.api.write(&key, decide).await.map(drop).map_err(|error| error.in_step(&key))
    }

    pub async fn list(&self) -> Result<Vec<Object>, CallError> {
        match self.api.search(self.namespace, &format!("{SHOOT}={}", self.owner)).await {
            Err(no_such_kind) if no_such_kind.is_not_found() => Ok(Vec::new()),
            owned => owned,
        }
    }
}

/// The built-in labels that have a value, and the configured ones, which win over them.
pub fn merge_labels(built_in: &[(&str, &str)], configured: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let built_in = built_in.iter().filter(|(_, value)| !value.is_empty());
    built_in.map(|&(key, value)| (key.to_owned(), value.to_owned())).chain(configured.clone()).collect()
}
