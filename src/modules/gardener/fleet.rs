//! A shoot as a Cluster of Rancher Fleet.
//!
//! Deleting a Cluster makes Fleet's agent uninstall every workload. So a shoot keeps its first Cluster for life, whatever
//! seed that is named after.

use std::collections::{BTreeMap, HashMap};

use kube::{Client, ResourceExt};
use serde::Deserialize;

use super::{
    Config,
    config::FleetConfig,
    registration::{OwnedObjects, Registration, merge_labels},
    shoot::Shoot,
};
use crate::{
    api::keys::{SHOOT, SHOOT_UID},
    k8s::{
        client::client_from_path,
        error::CallError,
        hub::Hub,
        kubeconfig::document::Document,
        object::{Key, Object, ObjectExt, set},
        object_api::{ObjectApi, resource},
    },
};

type Labels = BTreeMap<String, String>;

/// The Fleet managers, by project. The default is under `None`.
pub struct FleetManagers(HashMap<Option<String>, FleetManager>);

struct FleetManager {
    config: FleetConfig,
    client: Client,
}

/// The labels that an Extension asks for, which replace the configured ones. `None` if they are malformed.
pub fn provided_labels(extension: &Object, shoot: &Shoot) -> Option<Labels> {
    let provided = &extension.data["spec"]["providerConfig"];
    let provided = provided["projectConfig"].get(&shoot.project).unwrap_or(&provided["defaultConfig"]);
    Option::<Labels>::deserialize(&provided["labels"]).ok().map(Option::unwrap_or_default)
}

/// The name for a new Cluster.
fn usual_name(shoot: &Shoot) -> String {
    format!("{}{}", shoot.seed, shoot.name)
}

fn secret_name(cluster: &str) -> String {
    format!("kubecfg-{cluster}")
}

impl FleetManagers {
    pub fn connect(config: &Config, hub: &Hub) -> anyhow::Result<Self> {
        let mut managers = HashMap::new();
        for (project, fleet) in config.fleets() {
            let client = match &fleet.kubeconfig {
                Some(path) => client_from_path(Some(path), "the Fleet manager's kubeconfig")?,
                None => hub.client.clone(),
            };
            managers.insert(project.cloned(), FleetManager { config: fleet.clone(), client });
        }
        Ok(Self(managers))
    }

    fn of(&self, project: &str) -> Option<&FleetManager> {
        self.0.get(&Some(project.to_owned())).or(self.0.get(&None))
    }

    pub fn serves(&self, project: &str) -> bool {
        self.of(project).is_some()
    }

    /// Keeps a shoot's Cluster and its kubeconfig current. Without `labels`, only the kubeconfig is.
    pub async fn register(
        &self,
        shoot: &Shoot,
        url: &str,
        kubeconfig: &str,
        labels: Option<&Labels>,
    ) -> Result<(), CallError> {
        let Some(manager) = self.of(&shoot.project) else { return Ok(()) };
        manager.register(shoot, url, kubeconfig, labels).await.map_err(|error| error.in_step("registering with Fleet"))
    }

    /// Takes over a registration that was made by another program, without renewing it.
    pub async fn adopt(&self, shoot: &Shoot, url: &str) -> Result<(), CallError> {
        let Some(manager) = self.of(&shoot.project) else { return Ok(()) };
        manager
            .cluster_name(shoot, url)
            .await
            .map(drop)
            .map_err(|error| error.in_step("looking for the shoot in Fleet"))
    }

    /// Removes the shoot of the control plane `owner`. Given its `uid`, a later shoot of that name is spared.
    pub async fn remove(&self, project: &str, owner: &str, uid: Option<&str>) -> Result<(), CallError> {
        let Some(manager) = self.of(project) else { return Ok(()) };
        let is_that_shoots =
            |object: &Object| uid.zip(object.annotation(SHOOT_UID)).is_none_or(|(gone, its)| gone == its);
        manager
            .registration(owner)
            .remove(is_that_shoots)
            .await
            .map_err(|error| error.in_step("removing the shoot from Fleet"))
    }
}

impl FleetManager {
    fn registration<'a>(&'a self, owner: &'a str) -> Registration<'a> {
        let objects = |api_version, kind| OwnedObjects {
            api: ObjectApi::new(&self.client, resource(api_version, kind)),
            namespace: &self.config.namespace,
            owner,
        };
        Registration { secrets: objects("v1", "Secret"), clusters: objects("fleet.cattle.io/v1alpha1", "Cluster") }
    }

    async fn register(
        &self,
        shoot: &Shoot,
        url: &str,
        kubeconfig: &str,
        labels: Option<&Labels>,
    ) -> Result<(), CallError> {
        let Registration { secrets, clusters } = self.registration(&shoot.namespace);
        let name = self.cluster_name(shoot, url).await?;
        let uid = Some(&*shoot.uid).filter(|uid| !uid.is_empty());
        // A foreign Cluster must not be handed this shoot's kubeconfig, nor ours be pointed at a foreign Secret.
        if !clusters.is_taken(&name).await? {
            let fill = |secret: &mut Object| {
                secret.set_secret("value", kubeconfig);
                secret.set_annotation(SHOOT_UID, uid);
            };
            secrets.ensure(&secret_name(&name), fill).await?;
        }
        let Some(provided) = labels else { return Ok(()) };
        let built_in =
            [("corebundle", "true"), ("region", &shoot.region), ("cluster", &shoot.name), ("seed", &shoot.seed)];
        let labels = merge_labels(&built_in, if provided.is_empty() { &self.config.labels } else { provided });
        let fill = |cluster: &mut Object| {
            cluster.keep_labels(&labels);
            set(&mut cluster.data, &["spec", "kubeConfigSecret"], secret_name(&name));
            // The Cluster of a deleted namesake has outlasted an outage, and Fleet takes its agent to be installed.
            if uid.zip(cluster.annotation(SHOOT_UID)).is_some_and(|(ours, its)| ours != its) {
                let generation = cluster.data["spec"]["redeployAgentGeneration"].as_i64().unwrap_or_default();
                set(&mut cluster.data, &["spec", "redeployAgentGeneration"], generation.saturating_add(1));
            }
            cluster.set_annotation(SHOOT_UID, uid);
        };
        clusters.ensure(&name, fill).await
    }

    /// The name of the Cluster that the shoot has, or else is to get.
    async fn cluster_name(&self, shoot: &Shoot, url: &str) -> Result<String, CallError> {
        let registration = self.registration(&shoot.namespace);
        // Of several, the newest has the agent.
        let owned = registration.clusters.list().await?.into_iter().max_by_key(ResourceExt::creation_timestamp);
        let name = owned.map_or_else(|| usual_name(shoot), |cluster| cluster.name_any());
        self.label_as_ours(&registration, &name, url).await?;
        Ok(name)
    }

    /// Labels the Cluster `name` and its Secret, if they have no owner and their kubeconfig is for this shoot's `url`.
    /// That is how gardener-extension-shoot-fleet-agent leaves them.
    async fn label_as_ours(&self, registration: &Registration<'_>, name: &str, url: &str) -> Result<(), CallError> {
        let Registration { secrets, clusters } = registration;
        let secret_key = Key::new(&self.config.namespace, &secret_name(name));
        let Some(secret) = secrets.api.fetch(&secret_key).await? else { return Ok(()) };
        let kubeconfig = || secret.secret("value").and_then(|bytes| Document::parse(&bytes).ok());
        if secret.label(SHOOT).is_some() || kubeconfig().is_none_or(|kubeconfig| kubeconfig.cluster("server") != url) {
            return Ok(());
        }
        let claim =
            |object: &mut Object| _ = object.labels_mut().entry(SHOOT.to_owned()).or_insert(secrets.owner.to_owned());
        let claim_cluster = |cluster: &mut Object| {
            if cluster.text("/spec/kubeConfigSecret") == secret_key.name {
                claim(cluster);
            }
        };
        // The Secret comes last, since its label says that this is done.
        clusters.api.edit(&Key::new(&self.config.namespace, name), claim_cluster).await?;
        secrets.api.edit(&secret_key, claim).await.map(drop)
    }
}
