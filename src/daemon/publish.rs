//! The leader's account of this installation, for the commands and for the hub's API server. Only changes are written.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::{ByteString, api::authentication::v1::SelfSubjectReview};
use kube::{Api, api::PostParams, runtime::watcher};
use serde_json::json;

use crate::{
    api::installation::{DOCUMENT, INFO, Installation, STATUS},
    k8s::{
        error::{CallError, call},
        hub::Hub,
        object::{Key, set},
        object_api::resource,
        store::Store,
        work_queue::{Queue, RequeueAfter},
    },
    runtime::{
        admin::{Admin, Overview},
        certificates::serving::ServingCertificate,
    },
};

const API_SERVICE: &str = "v1alpha1.proxy.flagship.dev";
const INTERVAL: Duration = Duration::from_secs(2);
const MAX_EXPIRIES: usize = 100;

/// The objects that the publisher keeps current.
#[derive(Clone, Copy, Eq, Hash, PartialEq, strum::Display)]
enum Published {
    #[strum(to_string = "flagship-info")]
    Info,
    #[strum(to_string = "flagship-status")]
    Status,
    #[strum(to_string = "v1alpha1.proxy.flagship.dev")]
    CaBundle,
}

/// Keeps the two ConfigMaps of [`crate::api::installation`] and the APIService's CA current.
pub struct Publisher {
    pub hub: Hub,
    pub admin: Arc<Admin>,
    /// All but what is learned while running.
    pub installation: Installation,
    pub proxy: Option<Arc<ServingCertificate>>,
    pub principal: Option<Arc<ServingCertificate>>,
    pub keeps_api_service: bool,
}

impl Publisher {
    pub async fn run(self: Arc<Self>) -> anyhow::Result<Infallible> {
        let Hub { client, namespace, .. } = &self.hub;
        let maps = Store::new(client, resource("v1", "ConfigMap"), namespace, watcher::Config::default());
        let by_name = watcher::Config::default().fields(&format!("metadata.name={API_SERVICE}"));
        let services = Store::new(client, resource("apiregistration.k8s.io/v1", "APIService"), "", by_name);
        let account = tokio::sync::OnceCell::new();
        let queue = Queue::default();
        queue.enqueue(Published::Info);
        queue.enqueue(Published::Status);
        if self.keeps_api_service {
            queue.enqueue(Published::CaBundle);
        }

        let work = async |published| {
            let (name, document) = match published {
                Published::CaBundle => return self.keep_ca_bundle(&services).await,
                Published::Info => (INFO, json!(self.installation(account.get_or_try_init(|| self.account()).await?))),
                Published::Status => (STATUS, json!(self.status())),
            };
            maps.synced(|_| ()).await;
            maps.api()
                .ensure(&Key::new(namespace, name), |map| {
                    set(&mut map.data, &["data", DOCUMENT], format!("{document:#}"));
                })
                .await?;
            Ok(Some(INTERVAL))
        };
        tokio::select! {
            never = maps.run(|_, _| ()) => Ok(never),
            never = services.run(|_, _| ()), if self.keeps_api_service => Ok(never),
            never = queue.run(3, work) => Ok(never),
        }
    }

    /// The daemon's user name. Empty on a hub that is too old to say.
    async fn account(&self) -> Result<String, CallError> {
        match call(Api::all(self.hub.client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()))
            .await
        {
            Err(error) if error.is_transient() => Err(error),
            review => Ok(review.ok().and_then(|review| review.status?.user_info?.username).unwrap_or_default()),
        }
    }

    fn installation(&self, account: &str) -> Installation {
        let mut installation = Installation { account: account.to_owned(), ..self.installation.clone() };
        installation.proxy.trust = self.proxy.as_ref().and_then(|certificate| certificate.trust_bundle());
        if let Some(certificate) = &self.principal {
            installation.principal.trust = certificate.trust_bundle();
        }
        installation
    }

    /// The warnings, the modules and near expiries. Members and agents have their own objects, and the time would make every look a
    /// change.
    fn status(&self) -> Overview {
        let Overview { version, time, warnings, modules, expiries, .. } = self.admin.overview();
        let expiries = expiries.into_iter().filter(|expiry| expiry.is_near(time)).take(MAX_EXPIRIES).collect();
        Overview { version, warnings, modules, expiries, ..Overview::default() }
    }

    async fn keep_ca_bundle(&self, services: &Store) -> Result<RequeueAfter, CallError> {
        services.synced(|_| ()).await;
        if let Some(trust) =
            self.proxy.as_ref().and_then(|proxy| proxy.trust_bundle()).filter(|trust| !trust.ca.is_empty())
        {
            let bundle = json!(ByteString(trust.ca.into_bytes()));
            services
                .api()
                .edit(&Key::new("", API_SERVICE), |service| {
                    set(&mut service.data, &["spec", "caBundle"], bundle.clone());
                })
                .await?;
        }
        Ok(Some(INTERVAL))
    }
}
