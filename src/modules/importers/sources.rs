//! What each tool's objects look like, and where they keep a credential. No I/O happens here.

use std::sync::Arc;

use kube::runtime::watcher;
use serde_json::{Value, json};

use super::credential::{NoCredential, context, invalid, is_set, kubeconfig};
use crate::{
    api::keys::{ARGOCD_AGENT_NAME, ARGOCD_SECRET_TYPE, CAPI_CLUSTER_NAME, MANAGED_BY, SHOOT},
    k8s::object::{Key, Object, ObjectExt},
    util::text::decode_lossy,
};

const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Tool {
    Capi,
    Argocd,
    Fleet,
    Profile,
}

/// The Secrets that one object may name.
pub struct Secrets<'a> {
    pub own_namespace: &'a str,
    pub other_namespaces: &'a [String],
    pub get: &'a dyn Fn(&Key) -> Option<Arc<Object>>,
}

impl Tool {
    /// The tool's name in the config, in labels and at the start of members' names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Capi => "capi",
            Self::Argocd => "argocd",
            Self::Fleet => "fleet",
            Self::Profile => "profile",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Capi, Self::Argocd, Self::Fleet, Self::Profile].into_iter().find(|tool| tool.name() == name)
    }

    /// API versions, the preferred first; the kind; and which objects of it.
    pub fn objects(self) -> (&'static [&'static str], &'static str, watcher::Config) {
        let all = watcher::Config::default();
        match self {
            Self::Capi => (&["cluster.x-k8s.io/v1beta2", "cluster.x-k8s.io/v1beta1"], "Cluster", all),
            Self::Argocd => (&["v1"], "Secret", all.labels(&format!("{ARGOCD_SECRET_TYPE}=cluster"))),
            Self::Fleet => (&["fleet.cattle.io/v1alpha1"], "Cluster", all),
            // Only the older version shows `credentialProviders`.
            Self::Profile => {
                (&["multicluster.x-k8s.io/v1alpha1", "multicluster.x-k8s.io/v1alpha2"], "ClusterProfile", all)
            }
        }
    }

    /// Which Secrets its objects may name, if any.
    pub fn secrets(self) -> Option<watcher::Config> {
        let all = watcher::Config::default();
        match self {
            Self::Capi => Some(all.labels(CAPI_CLUSTER_NAME)),
            Self::Argocd => None,
            Self::Fleet | Self::Profile => Some(all.fields("type!=helm.sh/release.v1")),
        }
    }

    pub fn imports(self, object: &Object) -> bool {
        // An agent's Secret holds the address of its principal, not of a cluster.
        let is_cluster =
            || object.label(ARGOCD_SECRET_TYPE) == Some("cluster") && object.label(ARGOCD_AGENT_NAME).is_none();
        !is_flagships(object) && (self != Self::Argocd || is_cluster())
    }

    pub fn kubeconfig(self, object: &Object, secrets: &Secrets) -> Result<String, NoCredential> {
        let (cluster, user) = match self {
            Self::Capi => context(&secrets.read("", &format!("{}-kubeconfig", object.key().name), "value")?, "")?,
            Self::Argocd => argocd(object)?,
            Self::Fleet => match object.text("/spec/kubeConfigSecret") {
                "" => {
                    return Err(NoCredential::Unsupported(
                        "its Fleet agent registered it, without a kubeconfig".into(),
                    ));
                }
                name => context(&secrets.read(object.text("/spec/kubeConfigSecretNamespace"), name, "value")?, "")?,
            },
            Self::Profile => profile(object, secrets)?,
        };
        kubeconfig(&cluster, &user)
    }
}

fn is_flagships(object: &Object) -> bool {
    object.label(MANAGED_BY) == Some("flagship") || object.label(SHOOT).is_some()
}

impl Secrets<'_> {
    /// An empty `namespace` is the object's own. Nobody may borrow a credential by naming another tenant's, or ours.
    fn read(&self, namespace: &str, name: &str, field: &str) -> Result<Vec<u8>, NoCredential> {
        let key = Key::new(if namespace.is_empty() { self.own_namespace } else { namespace }, name);
        if key.namespace != self.own_namespace && !self.other_namespaces.contains(&key.namespace) {
            return Err(NoCredential::Unsupported(format!("its Secret {key} is in none of the secret_namespaces")));
        }
        if name.is_empty() {
            return Err(invalid("it names no Secret"));
        }
        let secret =
            (self.get)(&key).ok_or_else(|| NoCredential::Absent(format!("its Secret {key} does not exist")))?;
        if is_flagships(&secret) {
            return Err(NoCredential::Unsupported(format!("its Secret {key} is one that flagship wrote")));
        }
        secret.secret(field).ok_or_else(|| NoCredential::Invalid(format!("its Secret {key} has no key {field:?}")))
    }

    /// From the first namespace that has such a Secret, starting with the object's own.
    fn find(&self, name: &str, field: &str) -> Result<Vec<u8>, NoCredential> {
        let is_present = |read: &Result<_, _>| !matches!(read, Err(NoCredential::Absent(_)));
        let own = self.read("", name, field);
        if is_present(&own) {
            return own;
        }
        self.other_namespaces.iter().map(|namespace| self.read(namespace, name, field)).find(is_present).unwrap_or(own)
    }
}

fn argocd(secret: &Object) -> Result<(Value, Value), NoCredential> {
    let config = secret.secret("config").filter(|config| !config.is_empty()).unwrap_or_else(|| b"{}".into());
    let config: Value = serde_json::from_slice(&config).map_err(|_| invalid("its key `config` is not JSON"))?;
    if let Some(field) = ["execProviderConfig", "awsAuthConfig"].iter().find(|&field| is_set(&config[field])) {
        return Err(NoCredential::Unsupported(format!("it uses {field}")));
    }
    let server = secret.secret("server").unwrap_or_default();
    let tls = &config["tlsClientConfig"];
    let cluster = json!({
        "server": decode_lossy(&server).trim(), "proxy-url": config["proxyUrl"],
        "certificate-authority-data": tls["caData"], "tls-server-name": tls["serverName"],
        "insecure-skip-tls-verify": tls["insecure"],
    });
    let user = json!({
        "token": config["bearerToken"], "username": config["username"], "password": config["password"],
        "client-certificate-data": tls["certData"], "client-key-data": tls["keyData"],
    });
    Ok((cluster, user))
}

/// Providers are named after exec plugins. Two of those only read a Secret, which needs no plugin.
fn profile(profile: &Object, secrets: &Secrets) -> Result<(Value, Value), NoCredential> {
    let mut providers =
        profile.list("/status/accessProviders").iter().chain(profile.list("/status/credentialProviders"));
    let provider = providers
        .find(|provider| provider["name"] == "secretreader" || provider["name"] == "kubeconfig-secretreader")
        .ok_or_else(|| {
            NoCredential::Unsupported("it has no provider secretreader or kubeconfig-secretreader".to_owned())
        })?;
    let mut extensions = provider["cluster"]["extensions"].as_array().into_iter().flatten();
    let settings =
        extensions.find(|entry| entry["name"] == EXEC_EXTENSION).map_or(&Value::Null, |entry| &entry["extension"]);
    let setting = |name: &str| settings[name].as_str().unwrap_or_default();
    let user = if provider["name"] == "secretreader" {
        json!({"token": decode_lossy(&secrets.find(setting("clusterName"), "token")?).trim()})
    } else {
        let kubeconfig = match setting("namespace") {
            "" => secrets.find(setting("name"), setting("key")),
            namespace => secrets.read(namespace, setting("name"), setting("key")),
        };
        context(&kubeconfig?, setting("context"))?.1
    };
    Ok((provider["cluster"].clone(), user))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For an object in `own`. Every namespace has the Secrets `tenants` and `ours`, and `shared` also has `extra`.
    fn read(tool: Tool, object: &Object) -> Result<(Value, Value), NoCredential> {
        let get = |key: &Key| {
            let mut secret = key.blank();
            secret.set_secret("token", format!("{key}\n"));
            secret.metadata.labels = (key.name == "ours").then(|| [(MANAGED_BY.into(), "flagship".into())].into());
            (key.name != "extra" || key.namespace == "shared").then(|| secret.into())
        };
        let secrets = Secrets { own_namespace: "own", other_namespaces: &["shared".to_owned()], get: &get };
        context(tool.kubeconfig(object, &secrets)?.as_bytes(), "")
    }

    fn object(data: Value) -> Object {
        Key::new("own", "web").blank().data(data)
    }

    fn provider(name: &str, settings: Value) -> Value {
        let extensions = json!([{"name": EXEC_EXTENSION, "extension": settings}]);
        json!({"name": name, "cluster": {"server": "https://web", "extensions": extensions}})
    }

    #[test]
    fn the_first_known_provider_wins_and_deprecated_ones_come_last() {
        let reader = |name| provider("secretreader", json!({"clusterName": name}));
        let token = |current: Value| {
            let status = json!({"accessProviders": current, "credentialProviders": [reader("extra")]});
            read(Tool::Profile, &object(json!({"status": status}))).map(|(_, user)| user["token"].clone())
        };
        assert_eq!(token(json!([provider("google", json!({})), reader("tenants")])), Ok(json!("own/tenants")));
        assert_eq!(token(json!([])), Ok(json!("shared/extra")));
        assert!(
            matches!(token(json!([reader("ours")])), Err(NoCredential::Unsupported(it)) if it.contains("flagship wrote"))
        );
    }

    #[test]
    fn a_secret_of_another_namespace_is_not_read() {
        let fleet = json!({"spec": {"kubeConfigSecret": "tenants", "kubeConfigSecretNamespace": "other"}});
        let reader = provider("kubeconfig-secretreader", json!({"name": "tenants", "key": "k", "namespace": "other"}));
        for (tool, data) in [(Tool::Fleet, fleet), (Tool::Profile, json!({"status": {"accessProviders": [reader]}}))] {
            assert!(
                matches!(read(tool, &object(data)), Err(NoCredential::Unsupported(it)) if it.contains("other/tenants"))
            );
        }
    }

    #[test]
    fn every_field_of_an_argocd_config_is_carried_over() {
        let tls = json!({"insecure": false, "serverName": "n", "caData": "ca", "certData": "c", "keyData": "k"});
        let config = json!({"username": "u", "password": "p", "proxyUrl": "http://via", "tlsClientConfig": tls});
        let mut secret = object(json!({}));
        secret.set_secret("server", "https://web\n");
        secret.set_secret("config", config.to_string());
        let cluster = json!({
            "server": "https://web", "proxy-url": "http://via", "certificate-authority-data": "ca",
            "tls-server-name": "n", "insecure-skip-tls-verify": false,
        });
        let user = json!({"username": "u", "password": "p", "client-certificate-data": "c", "client-key-data": "k"});
        assert_eq!(read(Tool::Argocd, &secret), Ok((cluster, user)));
    }
}
