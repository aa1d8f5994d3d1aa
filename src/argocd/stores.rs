//! Argo CD's objects in one cluster.

use std::{convert::Infallible, sync::Arc};

use futures::future::select_all;
use kube::{Client, runtime::watcher};

use super::{Item, Kind, SECRET_TYPE};
use crate::store::{Object, ObjectExt, Store, resource};

const ARGO: &str = "argoproj.io/v1alpha1";
const GPG_KEYS: &str = "argocd-gpg-keys-cm";

/// Applications are not filtered by the server: one that stops being selected must not look deleted.
pub struct Stores {
    pub applications: Store,
    pub projects: Store,
    /// All that Argo CD reads, cluster Secrets included.
    pub secrets: Store,
    pub config_maps: Store,
}

impl Stores {
    /// `application_namespace` is empty for all.
    pub fn new(client: &Client, namespace: &str, application_namespace: &str) -> Self {
        let all = watcher::Config::default;
        Self {
            applications: Store::new(client, resource(ARGO, "Application"), application_namespace, all()),
            projects: Store::new(client, resource(ARGO, "AppProject"), namespace, all()),
            secrets: Store::new(client, resource("v1", "Secret"), namespace, all().labels(SECRET_TYPE)),
            config_maps: Store::new(client, resource("v1", "ConfigMap"), namespace, all()),
        }
    }

    pub fn strict(self) -> Self {
        Self {
            applications: self.applications.strict(),
            projects: self.projects.strict(),
            secrets: self.secrets.strict(),
            config_maps: self.config_maps.strict(),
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

    pub fn get(&self, Item(kind, key): &Item) -> Option<Arc<Object>> {
        self.of(*kind).get(key).filter(|object| Self::is_of_kind(*kind, object))
    }

    pub fn items(&self, kind: Kind, wanted: impl Fn(&Object) -> bool) -> Vec<Item> {
        let objects = self.of(kind).matching(|object| Self::is_of_kind(kind, object) && wanted(object));
        objects.iter().map(|object| Item(kind, object.key())).collect()
    }

    /// Most Secrets and ConfigMaps are none of the protocol's business.
    pub fn is_of_kind(kind: Kind, object: &Object) -> bool {
        match kind {
            Kind::Repository => matches!(object.label(SECRET_TYPE), Some("repository" | "repo-creds")),
            Kind::GpgKey => object.metadata.name.as_deref() == Some(GPG_KEYS),
            Kind::Application | Kind::AppProject => true,
        }
    }

    pub fn waiting_for(&self, kinds: &[Kind]) -> Option<String> {
        kinds.iter().find_map(|&kind| self.of(kind).waiting_for())
    }

    pub async fn run(
        &self,
        kinds: &[Kind],
        changed: impl Fn(Kind, Option<&Object>, Option<&Object>) + Sync,
    ) -> Infallible {
        let changed = &changed;
        select_all(kinds.iter().map(|&kind| Box::pin(self.of(kind).run(move |old, new| changed(kind, old, new)))))
            .await
            .0
    }
}
