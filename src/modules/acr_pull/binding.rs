//! What an AcrPullBinding asks for, in either of its two unrelated versions. No I/O happens here.

use std::sync::Arc;

use kube::ResourceExt;

use super::{
    Config,
    config::{AUTHORITIES, Defaults, host_name, is_under},
    error::UnusableBinding,
};
use crate::k8s::object::{Key, Object, ObjectExt};

const REGISTRY_AUDIENCE: &str = "https://containerregistry.azure.net";
pub const MAX_SCOPE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Version {
    V1Beta1,
    V1Beta2,
}

impl Version {
    pub const ALL: [Self; 2] = [Self::V1Beta1, Self::V1Beta2];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::V1Beta1 => "msi-acrpull.microsoft.com/v1beta1",
            Self::V1Beta2 => "acrpull.microsoft.com/v1beta2",
        }
    }
}

/// One binding of a cluster. The two versions are different kinds, so each may have an object of the same name.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct BindingKey {
    pub version: Version,
    pub key: Key,
}

/// Who asks Entra for a token.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum AzureIdentity {
    Client(String),
    Resource(String),
    /// Entra trusts one account of one cluster, so that is part of who this is.
    Workload {
        authority: String,
        tenant: String,
        client: String,
        cluster: String,
        account: Key,
        account_uid: String,
    },
}

/// Everything that a password depends on. Equal requests share one.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct PasswordRequest {
    pub identity: AzureIdentity,
    pub audience: String,
    pub registry: String,
    pub scope: String,
}

/// The Secret that a binding asks for.
pub struct DesiredSecret {
    pub request: PasswordRequest,
    /// The registry as it was written, which is how pods will name it.
    pub server: String,
    /// The inputs as msi-acrpull joins them, so that each recognises the other's Secrets as current.
    pub upstream_inputs: String,
}

/// The ServiceAccount that gets the Secret.
pub fn account_name(binding: &Object) -> &str {
    or(binding.text("/spec/serviceAccountName"), "default")
}

pub fn mentions(binding: &Object, account: &str) -> bool {
    account_name(binding) == account || binding.text("/spec/auth/workloadIdentity/serviceAccountRef") == account
}

fn or<'a>(text: &'a str, fallback: &'a str) -> &'a str {
    if text.is_empty() { fallback } else { text }
}

/// Like Go's `path.Clean`, but empty stays empty.
pub fn clean_path(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/').filter(|segment| !matches!(*segment, "" | ".")) {
        if segment == ".." {
            segments.pop();
        } else {
            segments.push(segment);
        }
    }
    format!("{}{}", if path.starts_with('/') { "/" } else { "" }, segments.join("/"))
}

fn managed_identity(client: &str, resource: &str) -> Result<AzureIdentity, UnusableBinding> {
    match (client, clean_path(resource).as_str()) {
        ("", "") => Err(UnusableBinding::NoIdentity),
        ("", resource) => Ok(AzureIdentity::Resource(resource.to_owned())),
        (client, _) => Ok(AzureIdentity::Client(client.to_ascii_lowercase())),
    }
}

/// What both versions say, before it is checked.
struct Spec<'a> {
    identity: AzureIdentity,
    audience: &'a str,
    server: &'a str,
    scope: &'a str,
    upstream_inputs: String,
}

/// Reads a binding of `cluster`. `account` looks up a ServiceAccount of the binding's namespace.
pub fn read(
    version: Version,
    binding: &Object,
    cluster: &str,
    config: &Config,
    account: impl Fn(&str) -> Result<Arc<Object>, UnusableBinding>,
) -> Result<DesiredSecret, UnusableBinding> {
    let Spec { identity, audience, server, scope, upstream_inputs } = match version {
        Version::V1Beta1 => read_v1beta1(binding, &config.defaults)?,
        Version::V1Beta2 => read_v1beta2(binding, cluster, account)?,
    };
    let registry = host_name(server).ok_or(UnusableBinding::InvalidRegistry)?;
    if scope.len() > MAX_SCOPE_BYTES {
        return Err(UnusableBinding::ScopeTooLong);
    }
    let audience = if is_under(&registry, &config.registry_audience_for) { REGISTRY_AUDIENCE } else { audience };
    let request = PasswordRequest { identity, audience: audience.to_owned(), registry, scope: scope.trim().to_owned() };
    Ok(DesiredSecret { request, server: server.to_owned(), upstream_inputs })
}

fn read_v1beta1<'a>(binding: &'a Object, defaults: &'a Defaults) -> Result<Spec<'a>, UnusableBinding> {
    let own_resource = clean_path(binding.text("/spec/managedIdentityResourceID"));
    // A default client ID would win over the binding's own resource ID.
    let default_client = if own_resource.is_empty() { &defaults.client_id } else { "" };
    let client = or(binding.text("/spec/managedIdentityClientID"), default_client);
    let resource = or(&own_resource, &defaults.resource_id);
    let server = or(binding.text("/spec/acrServer"), &defaults.server);
    let scope = binding.text("/spec/scope");
    Ok(Spec {
        identity: managed_identity(client, resource)?,
        audience: &defaults.audience,
        server,
        scope,
        upstream_inputs: [client, resource, server, scope].concat(),
    })
}

fn read_v1beta2<'a>(
    binding: &'a Object,
    cluster: &str,
    account: impl Fn(&str) -> Result<Arc<Object>, UnusableBinding>,
) -> Result<Spec<'a>, UnusableBinding> {
    let (authority, audience) = cloud(binding)?;
    let server = binding.text("/spec/acr/server");
    let scope = binding.text("/spec/acr/scope");
    if scope.trim().is_empty() {
        return Err(UnusableBinding::NoScope);
    }
    let (identity, auth) = if binding.data["spec"]["auth"]["workloadIdentity"].is_object() {
        let reference = binding.text("/spec/auth/workloadIdentity/serviceAccountRef");
        let identity = workload_identity(binding, &*account(reference)?, cluster, authority)?;
        (identity, format!("workloadIdentity{reference}"))
    } else {
        let client = binding.text("/spec/auth/managedIdentity/clientID");
        let resource = binding.text("/spec/auth/managedIdentity/resourceID");
        (managed_identity(client, resource)?, format!("managedIdentity{resource}{client}"))
    };
    let environment = binding.text("/spec/acr/environment");
    let upstream_inputs = [binding.text("/spec/serviceAccountName"), &auth, environment, server, scope].concat();
    Ok(Spec { identity, audience, server, scope, upstream_inputs })
}

/// The authority's host, and the audience of Resource Manager.
fn cloud(binding: &Object) -> Result<(String, &str), UnusableBinding> {
    let (authority, audience) = match binding.text("/spec/acr/environment") {
        "" | "PublicCloud" => (AUTHORITIES[0], "https://management.core.windows.net/"),
        "USGovernmentCloud" => (AUTHORITIES[1], "https://management.core.usgovcloudapi.net"),
        "ChinaCloud" => (AUTHORITIES[2], "https://management.core.chinacloudapi.cn"),
        _ => (
            binding.text("/spec/acr/cloudConfig/entraAuthorityHost"),
            binding.text("/spec/acr/cloudConfig/resourceManagerAudience"),
        ),
    };
    if authority.is_empty() || audience.is_empty() {
        return Err(UnusableBinding::NoCloudConfig);
    }
    Ok((authority.trim_start_matches("https://").trim_end_matches('/').to_ascii_lowercase(), audience))
}

fn workload_identity(
    binding: &Object,
    account: &Object,
    cluster: &str,
    authority: String,
) -> Result<AzureIdentity, UnusableBinding> {
    let annotated = |name| account.annotation(&format!("azure.workload.identity/{name}")).unwrap_or_default();
    let mut client = binding.text("/spec/auth/workloadIdentity/clientID");
    let mut tenant = binding.text("/spec/auth/workloadIdentity/tenantID");
    if client.is_empty() && tenant.is_empty() {
        client = annotated("client-id");
        tenant = annotated("tenant-id");
    }
    // The tenant goes into a URL's path.
    let Some(tenant) = host_name(tenant).filter(|_| !client.is_empty()) else {
        return Err(UnusableBinding::InvalidWorkloadIdentity(account.name_any()));
    };
    Ok(AzureIdentity::Workload {
        authority,
        tenant,
        client: client.to_owned(),
        cluster: cluster.to_owned(),
        account: account.key(),
        account_uid: account.uid().unwrap_or_default(),
    })
}
