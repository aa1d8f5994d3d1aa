//! The leader's share of syncing: what has to happen whether or not an agent is connected.
//!
//! It uses a [`Queue`] and not kube's `Controller`, since its keys are of three kinds, and an agent has work to be done
//! after its object is gone.

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use super::{ApplicationsByAgent, ClusterSecrets, Finalizers};
use crate::{
    k8s::{
        error::CallError,
        object::Key,
        work_queue::{Queue, RequeueAfter},
    },
    modules::principal::{Config, directory::Directory},
    runtime::leadership::Leadership,
};

const MAX_CONCURRENT_RECONCILES: usize = 8;
const CREDENTIALS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// One piece of the leader's work.
#[derive(Clone, Eq, Hash, PartialEq)]
pub enum WorkKey {
    /// An agent's cluster Secret, and the Applications that it holds.
    Agent(String),
    /// An agent's inventory.
    Inventory(String),
    /// The finalizers of an Application.
    Application(Key),
    /// The finalizers of a terminating project.
    Project(Key),
}

impl fmt::Display for WorkKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(name) => write!(out, "cluster Secret of {name}"),
            Self::Inventory(name) => write!(out, "inventory of {name}"),
            Self::Application(key) | Self::Project(key) => write!(out, "finalizers of {key}"),
        }
    }
}

/// The leader's queue, and those who work it off.
pub struct LeaderReconciler {
    argocd_enabled: bool,
    leadership: Leadership,
    directory: Arc<Directory>,
    index: Arc<ApplicationsByAgent>,
    secrets: ClusterSecrets,
    finalizers: Finalizers,
    queue: Queue<WorkKey>,
}

impl LeaderReconciler {
    pub fn new(
        config: &Config,
        leadership: &Leadership,
        directory: &Arc<Directory>,
        index: &Arc<ApplicationsByAgent>,
        secrets: ClusterSecrets,
        finalizers: Finalizers,
    ) -> Self {
        Self {
            argocd_enabled: config.argocd_enabled,
            leadership: leadership.clone(),
            directory: directory.clone(),
            index: index.clone(),
            secrets,
            finalizers,
            queue: Queue::default(),
        }
    }

    /// Enqueues work if this replica leads. Each term starts by looking at everything.
    pub fn enqueue(&self, key: WorkKey) {
        if self.argocd_enabled && self.leadership.is_leader() {
            self.queue.enqueue(key);
        }
    }

    /// Runs for one term as leader.
    pub async fn run(&self) -> Infallible {
        self.directory.synced(|_| ()).await;
        for key in self.finalizers.applications() {
            self.enqueue(WorkKey::Application(key));
        }
        for key in self.finalizers.terminating_projects() {
            self.enqueue(WorkKey::Project(key));
        }
        let enqueue_inventories = async {
            for name in self.finalizers.agents_with_inventory().await {
                self.enqueue(WorkKey::Inventory(name));
            }
            std::future::pending().await
        };
        tokio::select! {
            never = enqueue_inventories => never,
            never = self.queue.run(MAX_CONCURRENT_RECONCILES, |key| self.reconcile(key)) => never,
            never = self.follow_credentials() => never,
        }
    }

    async fn reconcile(&self, key: WorkKey) -> Result<RequeueAfter, CallError> {
        match key {
            WorkKey::Agent(name) => {
                for held in self.index.of(&name) {
                    self.enqueue(WorkKey::Application(held));
                }
                self.enqueue(WorkKey::Inventory(name.clone()));
                self.secrets.reconcile(&name).await.map(|()| None)
            }
            WorkKey::Inventory(name) => self.finalizers.release_inventory(&name).await.map(|()| None),
            WorkKey::Application(key) => self.finalizers.release_application(&key).await,
            WorkKey::Project(key) => self.finalizers.release_project(&key).await,
        }
    }

    /// Enqueues every agent now, and again whenever what goes into all their cluster Secrets has changed.
    async fn follow_credentials(&self) -> Infallible {
        loop {
            let seen = self.secrets.credentials_fingerprint();
            for name in self.directory.names() {
                self.enqueue(WorkKey::Agent(name));
            }
            while self.secrets.credentials_fingerprint() == seen {
                tokio::time::sleep(CREDENTIALS_CHECK_INTERVAL).await;
            }
        }
    }
}
