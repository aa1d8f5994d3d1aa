//! One tool's objects in one namespace, and the Secrets that they may name.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    future::pending,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures::future::join_all;
use kube::Client;
use tokio::time::sleep;
use tracing::Instrument;

use super::{config::Rule, sources::Tool};
use crate::{
    api::keys::IMPORTER,
    k8s::{events::EventRecorder, object::Object, object_api::resource, store::Store},
};

const UNSYNCED_VERSION_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const VERSION_CHECK_INTERVAL: Duration = Duration::from_mins(1);

pub struct Feed {
    pub tool: Tool,
    pub namespace: String,
    pub rule: Rule,
    /// The Secrets that the objects may name, by namespace.
    pub secrets: BTreeMap<String, Store>,
    /// The objects in each API version, the preferred first. Only the `current` one is watched.
    versions: Vec<VersionedObjects>,
    current: AtomicUsize,
}

/// A tool's objects in one API version, and the Events about them.
struct VersionedObjects {
    store: Store,
    events: EventRecorder,
}

impl Feed {
    pub fn new(client: &Client, tool: Tool, namespace: &str, rule: &Rule) -> Self {
        let (versions, kind, filter) = tool.objects();
        let objects = |version: &&str| {
            let store = Store::new(client, resource(version, kind), namespace, filter.clone());
            VersionedObjects { events: EventRecorder::new(&store.api()), store }
        };
        let secrets = |namespace: &str| {
            Some((namespace.to_owned(), Store::new(client, resource("v1", "Secret"), namespace, tool.secrets()?)))
        };
        Self {
            tool,
            namespace: namespace.to_owned(),
            rule: rule.clone(),
            secrets: rule.secret_namespaces.iter().map(String::as_str).chain([namespace]).filter_map(secrets).collect(),
            versions: versions.iter().map(objects).collect(),
            current: AtomicUsize::new(0),
        }
    }

    pub fn objects(&self) -> &Store {
        &self.versions[self.current.load(Relaxed)].store
    }

    pub fn events(&self) -> &EventRecorder {
        &self.versions[self.current.load(Relaxed)].events
    }

    fn stores(&self) -> impl Iterator<Item = &Store> {
        self.secrets.values().chain([self.objects()])
    }

    pub fn is_synced(&self) -> bool {
        self.stores().all(|store| store.waiting_for().is_none())
    }

    pub async fn run(
        &self,
        object_changed: impl Fn(&Object) + Sync,
        secret_changed: impl Fn(&Object) + Sync,
        sync_changed: impl Fn(bool) + Sync,
    ) -> Infallible {
        let secrets = self.secrets.values().map(|store| store.run_touched(&secret_changed));
        let objects = async {
            loop {
                sync_changed(false);
                let announce = async {
                    join_all(self.stores().map(|store| store.synced(|_| ()))).await;
                    sync_changed(true);
                    self.other_version(VERSION_CHECK_INTERVAL).await
                };
                let early = async {
                    tokio::select! {
                        version = self.other_version(UNSYNCED_VERSION_CHECK_INTERVAL) => version,
                        () = self.objects().synced(|_| ()) => pending().await,
                    }
                };
                let version = tokio::select! {
                    never = self.objects().run_touched(&object_changed) => return never,
                    version = announce => version,
                    version = early => version,
                };
                self.current.store(version, Relaxed);
            }
        };
        let span = tracing::error_span!("importer", name = self.tool.name(), namespace = self.namespace);
        async { tokio::join!(objects, join_all(secrets)).0 }.instrument(span).await
    }

    /// Completes when another version is the best that the hub serves, as after the tool is installed or upgraded.
    async fn other_version(&self, pause: Duration) -> usize {
        if self.versions.len() == 1 {
            return pending().await;
        }
        loop {
            for (index, VersionedObjects { store, .. }) in self.versions.iter().enumerate() {
                // The selector only keeps the reply empty.
                match store.api().search(&self.namespace, IMPORTER).await {
                    Err(not_served) if not_served.is_not_found() => {}
                    Ok(_) if index != self.current.load(Relaxed) => return index,
                    _ => break,
                }
            }
            sleep(pause).await;
        }
    }
}
