//! An account on the shoot: the Secret that asks for its token, and the ManagedResource that gives it its rights.

use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::{Gardener, protocol::Departure, shoot::Shoot};
use crate::{
    api::keys::{GARDENER_ACCOUNT_NAME, GARDENER_ACCOUNT_NAMESPACE, GARDENER_CLASS, GARDENER_PURPOSE},
    k8s::{
        error::CallError,
        kubeconfig::document::{Document, ParseError, yaml},
        object::{Key, Object, ObjectExt, set},
    },
    util::jwt,
};

const ACCOUNT_NAMESPACE: &str = "kube-system";

/// Why the key `kubeconfig` of a Secret is of no use.
#[derive(Debug, thiserror::Error)]
enum KubeconfigKeyError {
    #[error("it is missing")]
    Missing,
    #[error(transparent)]
    Unusable(#[from] ParseError),
}

fn kubeconfig_in(secret: &Object) -> Result<Document, KubeconfigKeyError> {
    Ok(Document::parse(&secret.secret("kubeconfig").ok_or(KubeconfigKeyError::Missing)?)?.with_cluster()?)
}

/// The manifests that give an account every right on its shoot.
fn rbac_manifests(account: &str) -> String {
    let group = "rbac.authorization.k8s.io";
    let name = format!("extensions.gardener.cloud:{account}:shoot");
    let role = json!({
        "apiVersion": format!("{group}/v1"), "kind": "ClusterRole", "metadata": {"name": name},
        "rules": [
            {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]},
            {"nonResourceURLs": ["*"], "verbs": ["*"]},
        ],
    });
    let binding = json!({
        "apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": name},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": ACCOUNT_NAMESPACE}],
    });
    format!("{}---\n{}", yaml(&role), yaml(&binding))
}

/// Whether Gardener has applied the current generation of a ManagedResource, and finds it healthy.
fn is_applied(resource: &Object) -> bool {
    let conditions = resource.list("/status/conditions");
    let holds = |name| conditions.iter().any(|condition| condition["type"] == name && condition["status"] == "True");
    holds("ResourcesApplied")
        && holds("ResourcesHealthy")
        && resource.data["status"]["observedGeneration"] == json!(resource.metadata.generation)
}

impl Gardener {
    pub fn token_expiry(&self, namespace: &str) -> Option<Timestamp> {
        jwt::expiry(self.held_access(namespace)?.token())
    }

    /// The kubeconfig that the access Secret holds now.
    pub fn held_access(&self, namespace: &str) -> Option<Document> {
        kubeconfig_in(&*self.access_secrets.get(&Key::new(namespace, &self.config.access_secret()))?).ok()
    }

    /// Keeps the access Secret current, and returns its kubeconfig, which may have no token yet.
    pub async fn request_access(&self, shoot: &Shoot, url: &str) -> Result<Document, CallError> {
        let generic = Key::new(&shoot.namespace, &shoot.generic_kubeconfig);
        let template = self
            .secrets
            .fetch(&generic)
            .await?
            .ok_or_else(|| CallError::pending(format!("Secret {generic} does not exist")))?;
        let mut wanted = kubeconfig_in(&template)
            .map_err(|error| CallError::pending(format!("the key kubeconfig of Secret {generic}: {error}")))?;
        wanted.set_cluster("server", url);
        // client-go would prefer the file.
        wanted.set_user("tokenFile", "");

        let key = Key::new(&shoot.namespace, &self.config.access_secret());
        let ensure = |secret: &mut Object| {
            let held = kubeconfig_in(secret).ok();
            wanted.set_user("token", held.as_ref().map_or("", Document::token));
            // It is compared by meaning, since the requestor writes it in a style of its own.
            if held.as_ref() != Some(&wanted) {
                secret.set_secret("kubeconfig", wanted.to_yaml());
            }
            for (name, value) in [(GARDENER_PURPOSE, "token-requestor"), (GARDENER_CLASS, "shoot")] {
                secret.labels_mut().insert(name.to_owned(), value.to_owned());
            }
            secret.set_annotation(GARDENER_ACCOUNT_NAME, Some(&self.config.account()));
            secret.set_annotation(GARDENER_ACCOUNT_NAMESPACE, Some(ACCOUNT_NAMESPACE));
        };
        self.access_secrets
            .api()
            .ensure(&key, ensure)
            .await
            .map_err(|error| error.in_step(format_args!("Secret {key}")))?;
        Ok(wanted)
    }

    /// Keeps the ManagedResource current, and returns whether its rights have reached the shoot.
    pub async fn grant_rights(&self, namespace: &str) -> Result<bool, CallError> {
        let key = Key::new(namespace, &self.config.managed_resource());
        let manifests = rbac_manifests(&self.config.account());
        let with_manifests = |secret: &mut Object| secret.set_secret("rbac.yaml", &manifests);
        self.secrets.ensure(&key, with_manifests).await.map_err(|error| error.in_step(format_args!("Secret {key}")))?;

        let with_secret = |resource: &mut Object| {
            set(&mut resource.data, &["spec", "secretRefs"], json!([{"name": key.name}]));
            set(&mut resource.data, &["spec", "keepObjects"], false);
        };
        let resource = self
            .managed_resources
            .api()
            .ensure(&key, with_secret)
            .await
            .map_err(|error| error.in_step(format_args!("ManagedResource {key}")))?;
        Ok(is_applied(&resource))
    }

    /// Deletes the access Secret and the ManagedResource. Returns false while Gardener is still removing the latter.
    pub async fn revoke_access(&self, namespace: &str, departure: Departure) -> Result<bool, CallError> {
        let key = Key::new(namespace, &self.config.managed_resource());
        if let Some(secret) = self.access_secrets.get(&Key::new(namespace, &self.config.access_secret())) {
            self.access_secrets.api().delete(&secret).await?;
        }
        let keep = |resource: &mut Object| {
            set(&mut resource.data, &["spec", "keepObjects"], departure == Departure::Migration);
        };
        if let Some(resource) = self.managed_resources.api().edit(&key, keep).await? {
            if !resource.is_terminating() {
                self.managed_resources.api().delete(&resource).await?;
            }
            // gardenlet frees the ManagedResources of such a shoot only once its Extensions are gone.
            if departure != Departure::ForcedDeletion {
                return Ok(false);
            }
        }
        if let Some(manifests) = self.secrets.fetch(&key).await? {
            self.secrets.delete(&manifests).await?;
        }
        Ok(true)
    }
}
