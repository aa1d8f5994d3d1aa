//! argocd-agent's protocol, and the rules about Argo CD's objects that the principal and the agent share.

mod checksum;
pub mod event;
pub mod live;
pub mod operation;
pub mod redis;
mod stores;

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
};

pub use checksum::checksum;
pub use event::{Action, ApplicationError, Event, Reference};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
pub use stores::Stores;

use crate::{
    api::keys::{ARGOCD_IGNORE_SYNC, ARGOCD_SOURCE_UID, LAST_APPLIED},
    k8s::object::{Key, Object, ObjectExt},
    util::config::Labels,
};

/// How many objects one side works on at once.
pub const MAX_IN_FLIGHT: usize = 32;

/// A kind of object that is synced.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub enum Kind {
    Application,
    AppProject,
    Repository,
    #[serde(rename = "GPGKey")]
    GpgKey,
}

impl Kind {
    /// Every kind, in the order in which Argo CD needs them.
    pub const ALL: [Self; 4] = [Self::AppProject, Self::Repository, Self::GpgKey, Self::Application];
    /// The kinds that an autonomous agent sends.
    pub const MIRRORED: [Self; 2] = [Self::AppProject, Self::Application];

    /// The field that holds what is synced.
    pub fn content(self) -> &'static str {
        if Self::MIRRORED.contains(&self) { "spec" } else { "data" }
    }
}

/// The kind and name of one synced object.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct ObjectId(pub Kind, pub Key);

impl fmt::Display for ObjectId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?} {}", self.0, self.1)
    }
}

/// What decides which agent a hub Application belongs to. Both ends must agree.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mapping {
    /// Its namespace is the agent's name, and the copy lives beside the member's Argo CD.
    #[default]
    Namespace,
    /// `spec.destination.name` is the agent's name, and the copy keeps the namespace.
    Destination,
}

/// Whether an object matches `selector`, and has not opted out of sync.
pub fn is_selected(object: &Object, selector: &Labels) -> bool {
    object.label(ARGOCD_IGNORE_SYNC) != Some("true") && selector.matches(object.labels())
}

/// Whether a finalizer is Argo CD's. Only those are synced, since any other belongs to a controller that the other
/// cluster does not have.
pub fn is_argo_finalizer(name: &str) -> bool {
    name.split('/').next().is_some_and(|domain| domain.ends_with(".argocd.argoproj.io"))
}

/// The object without what has a meaning only in its own cluster. Stock agents drop an update whose resourceVersion
/// happens to equal that of their own last write.
pub fn portable(object: &Object) -> Object {
    let mut copy = object.key().blank();
    copy.types = object.types.clone();
    copy.data = object.data.clone();
    copy.metadata.uid = object.uid();
    copy.metadata.labels = object.metadata.labels.clone();
    copy.metadata.annotations = object.metadata.annotations.clone();
    copy.metadata.finalizers =
        Some(object.finalizers().iter().filter(|name| is_argo_finalizer(name)).cloned().collect());
    copy.set_annotation(LAST_APPLIED, None);
    copy
}

/// The UID by which the other side knows an object.
pub fn source_uid(object: &Object) -> &str {
    object.annotation(ARGOCD_SOURCE_UID).or(object.metadata.uid.as_deref()).unwrap_or_default()
}

/// A hash of what is synced. It tells whether an object has changed since it was sent, without keeping the object.
pub fn digest(object: &Object) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&object.metadata.uid, object.labels(), object.annotations(), object.finalizers(), &object.data).hash(&mut hasher);
    hasher.finish()
}
