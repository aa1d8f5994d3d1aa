//! What each tool's objects look like, and where they keep a credential. No I/O happens here.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::runtime::watcher;
use serde_json::{Value, json};

use super::credential::{Access, Login, NoCredential, access, context, invalid, is_set};
use crate::{
    api::{
        ProviderRef,
        keys::{
            ARGOCD_AGENT_NAME, ARGOCD_SECRET_TYPE, CAPI_CLUSTER_NAME, CREDENTIAL_PROVIDER, MANAGED_BY,
            PROVIDER_CLUSTER, SHOOT,
        },
    },
    k8s::{
        kubeconfig::model::EXEC_EXTENSION,
        object::{Key, Object, ObjectExt},
    },
    util::{json::elements, text::decode_lossy},
};

/// The address by which Argo CD means the cluster that it runs in.
const IN_CLUSTER: &str = "https://kubernetes.default.svc";
/// The options after which `aws`, `aws-iam-authenticator` and `argocd-k8s-auth` take a cluster's name.
const CLUSTER_OPTIONS: [&str; 3] = ["--cluster-name", "--cluster-id", "-i"];

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Tool {
    Capi,
    Argocd,
    Fleet,
    Profile,
}

/// What one object may use.
pub struct Resources<'a> {
    pub secrets: Secrets<'a>,
    pub providers: &'a [String],
    /// As PEM.
    pub hub_ca: &'a str,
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

    pub fn access(self, object: &Object, resources: &Resources) -> Result<Access, NoCredential> {
        let stored = |namespace: &str, name: &str| {
            let (cluster, user) = context(&resources.secrets.read(namespace, name, "value")?, "")?;
            Ok::<_, NoCredential>((cluster, Login::User(user)))
        };
        let (cluster, login) = match self {
            Self::Capi => stored("", &format!("{}-kubeconfig", object.key().name))?,
            Self::Argocd => argocd(object, resources)?,
            Self::Fleet => match object.text("/spec/kubeConfigSecret") {
                "" => {
                    return Err(NoCredential::Unsupported(
                        "its Fleet agent registered it, without a kubeconfig".into(),
                    ));
                }
                name => stored(object.text("/spec/kubeConfigSecretNamespace"), name)?,
            },
            Self::Profile => profile(object, resources)?,
        };
        access(&cluster, login)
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

fn argocd(secret: &Object, resources: &Resources) -> Result<(Value, Login), NoCredential> {
    let config = secret.secret("config").filter(|config| !config.is_empty()).unwrap_or_else(|| b"{}".into());
    let config: Value = serde_json::from_slice(&config).map_err(|_| invalid("its key `config` is not JSON"))?;
    let server = secret.secret("server").unwrap_or_default();
    let tls = &config["tlsClientConfig"];
    let mut cluster = json!({
        "server": decode_lossy(&server).trim(), "proxy-url": config["proxyUrl"],
        "certificate-authority-data": tls["caData"], "tls-server-name": tls["serverName"],
        "insecure-skip-tls-verify": tls["insecure"],
    });
    if cluster["server"] == IN_CLUSTER {
        if !is_set(&config["bearerToken"]) && !is_set(&config["password"]) && !is_set(&tls["certData"]) {
            return Err(NoCredential::InCluster);
        }
        if !is_set(&tls["caData"]) {
            cluster["certificate-authority-data"] = BASE64_STANDARD.encode(resources.hub_ca).into();
        }
    }
    if let Some(provider) = argocd_provider(secret, &config, resources.providers)? {
        return Ok((cluster, Login::Provider(provider)));
    }
    let user = json!({
        "token": config["bearerToken"], "username": config["username"], "password": config["password"],
        "client-certificate-data": tls["certData"], "client-key-data": tls["keyData"],
    });
    Ok((cluster, Login::User(user)))
}

/// The provider that an annotation names. A cluster that needs one and names none gets the only one `allowed`.
fn argocd_provider(secret: &Object, config: &Value, allowed: &[String]) -> Result<Option<ProviderRef>, NoCredential> {
    let cloud_login = ["execProviderConfig", "awsAuthConfig"].into_iter().find(|field| is_set(&config[field]));
    let unsupported = |problem: String| Err(NoCredential::Unsupported(problem));
    let name = match (secret.annotation(CREDENTIAL_PROVIDER), cloud_login, allowed) {
        (None, None, _) => return Ok(None),
        (Some(name), ..) if allowed.iter().any(|allowed| allowed == name) => name,
        (Some(name), ..) => return unsupported(format!("{name:?} is not among this importer's credential_providers")),
        (None, Some(_), [only]) => only,
        (None, Some(field), _) => {
            return unsupported(format!("it uses {field}, and names no credential provider in {CREDENTIAL_PROVIDER}"));
        }
    };
    let arguments = elements(&config["execProviderConfig"], "args").filter_map(Value::as_str);
    let in_arguments = arguments.skip_while(|argument| !CLUSTER_OPTIONS.contains(argument)).nth(1);
    let cluster =
        secret.annotation(PROVIDER_CLUSTER).or(config["awsAuthConfig"]["clusterName"].as_str()).or(in_arguments);
    Ok(Some(ProviderRef { name: name.to_owned(), cluster: cluster.map(str::to_owned) }))
}

/// A profile's providers stand for plugins, by names that their consumers choose. The first that is one of our
/// credential providers, or that has the settings of a plugin which only reads a Secret, is taken.
fn profile(profile: &Object, resources: &Resources) -> Result<(Value, Login), NoCredential> {
    let secrets = &resources.secrets;
    let mut under_another_name = None;
    for provider in profile.list("/status/accessProviders").iter().chain(profile.list("/status/credentialProviders")) {
        let extension = elements(&provider["cluster"], "extensions").find(|entry| entry["name"] == EXEC_EXTENSION);
        let setting = |name: &str| extension.and_then(|entry| entry["extension"][name].as_str()).unwrap_or_default();
        let token = || Ok(json!({"token": decode_lossy(&secrets.find(setting("clusterName"), "token")?).trim()}));
        let kubeconfig_user = || {
            let kubeconfig = match setting("namespace") {
                "" => secrets.find(setting("name"), setting("key")),
                namespace => secrets.read(namespace, setting("name"), setting("key")),
            };
            Ok(context(&kubeconfig?, setting("context"))?.1)
        };
        let found = |user: Result<Value, NoCredential>| Ok((provider["cluster"].clone(), Login::User(user?)));
        match provider["name"].as_str().unwrap_or_default() {
            "secretreader" => return found(token()),
            "kubeconfig-secretreader" => return found(kubeconfig_user()),
            name if resources.providers.iter().any(|allowed| allowed == name) => {
                let cluster = Some(setting("clusterName").to_owned()).filter(|name| !name.is_empty());
                let reference =
                    ProviderRef { name: name.to_owned(), cluster: cluster.or(profile.metadata.name.clone()) };
                return Ok((provider["cluster"].clone(), Login::Provider(reference)));
            }
            // Other plugins have such settings too, so the Secret has to be there.
            _ => under_another_name = under_another_name.or_else(|| found(kubeconfig_user().or_else(|_| token())).ok()),
        }
    }
    under_another_name.ok_or_else(|| {
        NoCredential::Unsupported(
            "none of its providers reads a Secret that exists, or is among this importer's credential_providers"
                .to_owned(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For an object in `own`. Every namespace has the Secrets `tenants` and `ours`, and `shared` also has `extra`.
    fn read(tool: Tool, object: &Object) -> Result<(Value, Value), NoCredential> {
        context(access_of(tool, object)?.kubeconfig.as_bytes(), "")
    }

    fn access_of(tool: Tool, object: &Object) -> Result<Access, NoCredential> {
        let get = |key: &Key| {
            let mut secret = key.blank();
            secret.set_secret("token", format!("{key}\n"));
            secret.metadata.labels = (key.name == "ours").then(|| [(MANAGED_BY.into(), "flagship".into())].into());
            (key.name != "extra" || key.namespace == "shared").then(|| secret.into())
        };
        let secrets = Secrets { own_namespace: "own", other_namespaces: &["shared".to_owned()], get: &get };
        tool.access(object, &Resources { secrets, providers: &["eks".to_owned()], hub_ca: "hub" })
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
    fn a_profiles_provider_may_be_ours_or_a_secret_reader_under_any_name() {
        let with =
            |name| object(json!({"status": {"accessProviders": [provider(name, json!({"clusterName": "shop"}))]}}));
        assert_eq!(read(Tool::Profile, &with("hub-secrets")).unwrap().1, json!({"token": "own/shop"}));
        assert_eq!(
            json!(access_of(Tool::Profile, &with("eks")).unwrap().provider),
            json!({"name": "eks", "cluster": "shop"})
        );
    }

    fn argocd_secret(server: &str, config: Value) -> Object {
        let mut secret = object(json!({}));
        secret.set_secret("server", server);
        secret.set_secret("config", config.to_string());
        secret
    }

    #[test]
    fn an_argocd_cloud_login_gets_an_allowed_provider_and_never_its_own_command() {
        let exec = json!({"command": "evil", "args": ["aws", "--cluster-name", "shop"]});
        for config in [json!({"execProviderConfig": exec}), json!({"awsAuthConfig": {"clusterName": "shop"}})] {
            let mut secret = argocd_secret("https://web", config);
            let Access { kubeconfig, provider } = access_of(Tool::Argocd, &secret).unwrap();
            assert!(json!(provider) == json!({"name": "eks", "cluster": "shop"}) && !kubeconfig.contains("evil"));
            secret.set_annotation(CREDENTIAL_PROVIDER, Some("gke"));
            assert!(matches!(read(Tool::Argocd, &secret), Err(NoCredential::Unsupported(it)) if it.contains("gke")));
        }
    }

    #[test]
    fn argocds_own_cluster_has_the_hubs_ca_and_needs_a_token() {
        let (cluster, _) = read(Tool::Argocd, &argocd_secret(IN_CLUSTER, json!({"bearerToken": "t"}))).unwrap();
        assert_eq!(cluster["certificate-authority-data"], BASE64_STANDARD.encode("hub"));
        assert_eq!(read(Tool::Argocd, &argocd_secret(IN_CLUSTER, json!({}))), Err(NoCredential::InCluster));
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
        let secret = argocd_secret("https://web\n", config);
        let cluster = json!({
            "server": "https://web", "proxy-url": "http://via", "certificate-authority-data": "ca",
            "tls-server-name": "n", "insecure-skip-tls-verify": false,
        });
        let user = json!({"username": "u", "password": "p", "client-certificate-data": "c", "client-key-data": "k"});
        assert_eq!(read(Tool::Argocd, &secret), Ok((cluster, user)));
    }
}
