//! Argo CD's objects in one cluster.

use std::{collections::VecDeque, convert::Infallible, sync::Arc};

use futures::future::select_all;
use kube::{Client, runtime::watcher};
use parking_lot::Mutex;

use super::{Kind, ObjectId};
use crate::{
    api::keys::ARGOCD_SECRET_TYPE,
    k8s::{
        object::{Object, ObjectExt},
        object_api::resource,
        store::Store,
    },
};

const MAX_REMEMBERED_SHARED_DELETIONS: usize = 4096;
const ARGO: &str = "argoproj.io/v1alpha1";
const GPG_KEYS: &str = "argocd-gpg-keys-cm";

/// A store for each [`Kind`]. Applications are not filtered by the server: one that stops being selected must not look
/// deleted.
pub struct Stores {
    pub applications: Store,
    pub projects: Store,
    /// Every Secret that Argo CD reads, cluster Secrets included.
    pub secrets: Store,
    pub config_maps: Store,
    /// The last objects other than Applications that were seen to be deleted, newest first.
    deleted: Mutex<VecDeque<ObjectId>>,
}

impl Stores {
    /// Stores of Argo CD's `namespace`. Applications come from `application_namespace`, or from all if that is empty.
    pub fn new(client: &Client, namespace: &str, application_namespace: &str) -> Self {
        let all = watcher::Config::default;
        Self {
            applications: Store::new(client, resource(ARGO, "Application"), application_namespace, all()),
            projects: Store::new(client, resource(ARGO, "AppProject"), namespace, all()),
            secrets: Store::new(client, resource("v1", "Secret"), namespace, all().labels(ARGOCD_SECRET_TYPE)),
            config_maps: Store::new(client, resource("v1", "ConfigMap"), namespace, all()),
            deleted: Mutex::default(),
        }
    }

    /// Makes every store [strict](Store::strict).
    pub fn strict(self) -> Self {
        Self {
            applications: self.applications.strict(),
            projects: self.projects.strict(),
            secrets: self.secrets.strict(),
            config_maps: self.config_maps.strict(),
            ..self
        }
    }

    pub fn of(&self, kind: Kind) -> &Store {
        match kind {
            Kind::Application => &self.applications,
            Kind::AppProject => &self.projects,
            Kind::Repository => &self.secrets,
            Kind::GpgKey => &self.config_maps,
        }
    }

    pub fn get(&self, ObjectId(kind, key): &ObjectId) -> Option<Arc<Object>> {
        self.of(*kind).get(key).filter(|object| Self::is_of_kind(*kind, object))
    }

    /// The ids of the objects of one kind that are `wanted`.
    pub fn items(&self, kind: Kind, wanted: impl Fn(&Object) -> bool) -> Vec<ObjectId> {
        let objects = self.of(kind).matching(|object| Self::is_of_kind(kind, object) && wanted(object));
        objects.iter().map(|object| ObjectId(kind, object.key())).collect()
    }

    /// Whether an object from the store of `kind` is of that kind. Most Secrets and ConfigMaps are not synced.
    pub fn is_of_kind(kind: Kind, object: &Object) -> bool {
        match kind {
            Kind::Repository => matches!(object.label(ARGOCD_SECRET_TYPE), Some("repository" | "repo-creds")),
            Kind::GpgKey => object.metadata.name.as_deref() == Some(GPG_KEYS),
            Kind::Application | Kind::AppProject => true,
        }
    }

    /// What the first list of any of `kinds` is waiting for.
    pub fn waiting_for(&self, kinds: &[Kind]) -> Option<String> {
        kinds.iter().find_map(|&kind| self.of(kind).waiting_for())
    }

    /// Keeps the stores of `kinds` current, and calls `changed` with each object's old and new state.
    pub async fn run(
        &self,
        kinds: &[Kind],
        changed: impl Fn(Kind, Option<&Object>, Option<&Object>) + Sync,
    ) -> Infallible {
        let changed = &changed;
        let watch = |&kind: &Kind| {
            let deleted = move |object: &Object| self.remember_deletion(kind, object);
            Box::pin(self.of(kind).run_observing_deletions(move |old, new| changed(kind, old, new), deleted))
        };
        select_all(kinds.iter().map(watch)).await.0
    }

    /// Whether a project, a repository or the GPG keys were lately seen to be deleted.
    pub fn saw_deletion(&self, id: &ObjectId) -> bool {
        self.deleted.lock().contains(id)
    }

    fn remember_deletion(&self, kind: Kind, object: &Object) {
        if kind != Kind::Application && Self::is_of_kind(kind, object) {
            let mut deleted = self.deleted.lock();
            deleted.truncate(MAX_REMEMBERED_SHARED_DELETIONS - 1);
            deleted.push_front(ObjectId(kind, object.key()));
        }
    }
}
