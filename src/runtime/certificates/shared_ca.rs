//! A CA that all replicas share through the Secret `flagship-PURPOSE-ca`.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use kube::runtime::watcher;
use tokio::sync::watch;

use super::authority::{Authority, reconcile_ca_secret};
use crate::{
    k8s::{
        error::CallError,
        hub::Hub,
        object::{Key, Object},
        object_api::resource,
        store::Store,
        work_queue::{Queue, RequeueAfter},
    },
    util::error::describe,
};

/// The CA, or why there is none yet.
pub type Current = Result<Arc<Authority>, CaUnavailable>;

/// A CA that has not been read yet. Its text completes "waiting for".
#[derive(Clone, Debug, thiserror::Error)]
#[error("the CA in Secret {secret}{}", .cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default())]
pub struct CaUnavailable {
    secret: Key,
    /// What the hub last said against reading or making it.
    cause: Option<String>,
}

/// A CA in a Secret on the hub, which any replica may make, renew or rotate.
pub struct SharedCa {
    pub purpose: &'static str,
    pub key: Key,
    secret: Store,
    /// The CA in use. Once read, it stays until a good one replaces it, whatever becomes of the Secret or the hub.
    current: watch::Sender<Current>,
    is_wanted: AtomicBool,
    /// Says why a missing CA must not be made anew.
    veto: Box<dyn Fn() -> Option<String> + Send + Sync>,
    queue: Queue<&'static str>,
}

impl SharedCa {
    /// A CA that is made as soon as it is found missing.
    pub fn new(purpose: &'static str, hub: &Hub) -> Arc<Self> {
        let ca = Self::on_demand(purpose, hub, || None);
        ca.want();
        ca
    }

    /// A CA that is made only once it is [`want`](Self::want)ed, so that a hub that is being restored has none in the
    /// way.
    pub fn on_demand(
        purpose: &'static str,
        hub: &Hub,
        veto: impl Fn() -> Option<String> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let key = Key::new(&hub.namespace, &format!("flagship-{purpose}-ca"));
        let by_name = watcher::Config::default().fields(&format!("metadata.name={}", key.name));
        Arc::new(Self {
            purpose,
            secret: Store::new(&hub.client, resource("v1", "Secret"), &hub.namespace, by_name),
            current: watch::Sender::new(Err(CaUnavailable { secret: key.clone(), cause: None })),
            key,
            is_wanted: AtomicBool::new(false),
            veto: Box::new(veto),
            queue: Queue::default(),
        })
    }

    pub fn want(&self) {
        if !self.is_wanted.swap(true, Relaxed) || self.current.borrow().is_err() {
            self.queue.enqueue(self.purpose);
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    pub fn current(&self) -> Current {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Current> {
        self.current.subscribe()
    }

    pub async fn run(&self) -> Infallible {
        self.queue.enqueue(self.purpose);
        tokio::select! {
            never = self.secret.run(|_, _| self.queue.enqueue(self.purpose)) => never,
            never = self.queue.run(1, |_| self.reconcile()) => never,
        }
    }

    /// Makes, renews or rotates the CA, and reads it. Of replicas that race, one wins, and the others are shown its
    /// Secret.
    async fn reconcile(&self) -> Result<RequeueAfter, CallError> {
        self.secret.synced(|problem| self.report(problem)).await;
        let decide = |stored: Option<&Object>| {
            let mut secret = match stored {
                Some(stored) => stored.clone(),
                None if !self.is_wanted() => return Ok(None),
                None => match (self.veto)() {
                    Some(why) => return Err(CallError::refused(why)),
                    None => self.key.blank(),
                },
            };
            reconcile_ca_secret(&mut secret, self.purpose).map_err(|error| CallError::refused(describe(&*error)))?;
            Ok(Some(secret))
        };
        let written = self.secret.api().write(&self.key, decide).await;
        // A CA that cannot be rotated or renewed still serves.
        let stored = written.clone().unwrap_or_else(|_| self.secret.get(&self.key));
        if let Some(Ok(read)) = stored.map(|secret| Authority::from_secret(&secret)) {
            let is_same = |held: &Authority| {
                held.certificate_pem() == read.certificate_pem() && held.bundle_pem() == read.bundle_pem()
            };
            if !self.current().is_ok_and(|current| is_same(&current)) {
                drop(self.current.send_replace(Ok(Arc::new(read))));
            }
        }
        let written = written.inspect_err(|error| self.report(&error.to_string()));
        written.map(|_| Some(Duration::MAX)).map_err(|error| error.in_step(format_args!("Secret {}", self.key)))
    }

    fn report(&self, problem: &str) {
        self.current.send_if_modified(|current| match current {
            Ok(_) => false,
            Err(unavailable) => {
                unavailable.cause = Some(problem.to_owned());
                true
            }
        });
    }
}
