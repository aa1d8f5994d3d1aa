//! The management cluster, which holds all of flagship's durable state.

use std::{fmt::Debug, path::PathBuf, time::Duration};

use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    client::{client_over_transport, transport_from_path},
    error::call,
    object_api::{ObjectApi, resource},
    store::{Decoded, Store},
};
use crate::{
    api::{API_VERSION, MemberCluster, is_dns_label},
    util::config::{Invalid, Labels, require},
};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    /// Limits this installation to the MemberClusters and ClusterViews with matching labels.
    pub selector: Labels,
}

impl Default for Config {
    fn default() -> Self {
        Self { kubeconfig: None, namespace: "flagship-system".to_owned(), selector: Labels::default() }
    }
}

impl Config {
    pub fn validate(&self) -> Result<(), Invalid> {
        require(self.kubeconfig.as_ref().is_none_or(|path| path.exists()), "hub.kubeconfig", "there is no such file")?;
        require(is_dns_label(&self.namespace), "hub.namespace", "must be a namespace name, such as flagship-system")
    }
}

#[derive(Clone)]
pub struct Hub {
    pub client: Client,
    pub namespace: String,
    /// Whom the daemon trusts for the hub's API server, as PEM.
    pub ca: String,
    selector: String,
}

impl Hub {
    /// Reads the credentials. The API server need not be up.
    pub async fn connect(config: &Config) -> anyhow::Result<Self> {
        let transport = transport_from_path(config.kubeconfig.as_deref(), "hub.kubeconfig")?;
        let ca = transport.ca().await?;
        let client = client_over_transport(transport);
        Ok(Self { client, ca, namespace: config.namespace.clone(), selector: config.selector.to_string() })
    }

    /// A new store of this installation's MemberClusters. The daemon makes one, and shares it.
    pub fn member_cluster_store(&self) -> Store<Decoded<MemberCluster>> {
        Store::typed(Api::all(self.client.clone()), self.ours(), |_| ()).strict()
    }

    /// The API for writing whole MemberClusters, which keeps the fields that this version does not know.
    pub fn member_cluster_api(&self) -> ObjectApi {
        ObjectApi::new(&self.client, resource(API_VERSION, "MemberCluster"))
    }

    /// Watches the cluster-scoped objects that belong to this installation.
    pub fn ours(&self) -> watcher::Config {
        watcher::Config::default().labels(&self.selector)
    }

    /// Writes the status of each cluster-scoped object that has not changed since it was read. Returns false, after a
    /// pause, if some should be tried again.
    pub async fn write_statuses<K>(&self, wanted: Vec<(&K, impl Serialize)>) -> bool
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let api = Api::<K>::all(self.client.clone());
        let mut is_done = true;
        for (object, status) in wanted {
            let name = object.name_any();
            let version = object.resource_version();
            let patch = Patch::Merge(serde_json::json!({"metadata": {"resourceVersion": version}, "status": status}));
            // After a 404 or 409 the store is about to deliver the newer state, which gets its own turn.
            if let Err(error) = call(api.patch_status(&name, &PatchParams::default(), &patch)).await
                && !error.is_stale()
            {
                tracing::warn!(kind = %K::kind(&()), name, %error, "cannot write status");
                is_done = false;
                if error.is_unanswered() {
                    break;
                }
            }
        }
        if !is_done {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        is_done
    }
}
