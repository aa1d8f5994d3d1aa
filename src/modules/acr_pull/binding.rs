//! What an AcrPullBinding asks for, in either of its two unrelated versions. No I/O happens here.

use std::{fmt, sync::Arc};

use kube::ResourceExt;

use super::{
    Config,
    config::{AUTHORITIES, host_name, is_under},
};
use crate::k8s::object::{Key, Object, ObjectExt};

const REGISTRY_AUDIENCE: &str = "https://containerregistry.azure.net";
const MAX_SCOPE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Version {
    V1Beta1,
    V1Beta2,
}

impl Version {
    pub const ALL: [Self; 2] = [Self::V1Beta1, Self::V1Beta2];

    pub fn api_version(self) -> &'static str {
        ["msi-acrpull.microsoft.com/v1beta1", "acrpull.microsoft.com/v1beta2"][self as usize]
    }
}

#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Item(pub Version, pub Key);

impl fmt::Display for Item {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.0.api_version(), self.1)
    }
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Identity {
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

/// Everything that a password depends on. Equal orders share one.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Order {
    pub identity: Identity,
    pub audience: String,
    pub registry: String,
    pub scope: String,
}

pub struct Wanted {
    pub order: Order,
    /// As it was written, which is how pods will name it.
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
        if segment == ".." { segments.truncate(segments.len().saturating_sub(1)) } else { segments.push(segment) }
    }
    format!("{}{}", if path.starts_with('/') { "/" } else { "" }, segments.join("/"))
}

fn managed_identity(client: &str, resource: &str) -> Result<Identity, String> {
    match (client, clean_path(resource).as_str()) {
        ("", "") => Err("it names no identity, and acr_pull.defaults has none".to_owned()),
        ("", resource) => Ok(Identity::Resource(resource.to_owned())),
        (client, _) => Ok(Identity::Client(client.to_ascii_lowercase())),
    }
}

pub fn read(
    version: Version,
    binding: &Object,
    cluster: &str,
    config: &Config,
    account: impl Fn(&str) -> Result<Arc<Object>, String>,
) -> Result<Wanted, String> {
    let (identity, audience, server, scope, upstream_inputs);
    if version == Version::V1Beta1 {
        let (own_resource, defaults) = (clean_path(binding.text("/spec/managedIdentityResourceID")), &config.defaults);
        let client = or(
            binding.text("/spec/managedIdentityClientID"),
            if own_resource.is_empty() { &defaults.client_id } else { "" },
        );
        let resource = or(&own_resource, &defaults.resource_id);
        (server, scope) = (or(binding.text("/spec/acrServer"), &defaults.server), binding.text("/spec/scope"));
        (identity, audience) = (managed_identity(client, resource)?, defaults.audience.as_str());
        upstream_inputs = [client, resource, server, scope].concat();
    } else {
        let (environment, authority) = (binding.text("/spec/acr/environment"), cloud(binding)?);
        (server, scope, audience) = (binding.text("/spec/acr/server"), binding.text("/spec/acr/scope"), authority.1);
        if scope.trim().is_empty() {
            return Err("spec.acr.scope is empty; set it, such as to repository:web:pull".to_owned());
        }
        let auth;
        (identity, auth) = if binding.data["spec"]["auth"]["workloadIdentity"].is_object() {
            let reference = binding.text("/spec/auth/workloadIdentity/serviceAccountRef");
            (
                workload_identity(binding, &*account(reference)?, cluster, authority.0)?,
                format!("workloadIdentity{reference}"),
            )
        } else {
            let [client, resource] = ["/spec/auth/managedIdentity/clientID", "/spec/auth/managedIdentity/resourceID"]
                .map(|it| binding.text(it));
            (managed_identity(client, resource)?, format!("managedIdentity{resource}{client}"))
        };
        upstream_inputs = [binding.text("/spec/serviceAccountName"), &auth, environment, server, scope].concat();
    }

    let registry = host_name(server).ok_or("the registry must be a bare host name, such as shop.azurecr.io")?;
    if scope.len() > MAX_SCOPE_BYTES {
        return Err(format!("the scope is longer than {MAX_SCOPE_BYTES} bytes"));
    }
    let audience =
        if is_under(&registry, &config.registry_audience_for) { REGISTRY_AUDIENCE } else { audience }.to_owned();
    let order = Order { identity, audience, registry, scope: scope.trim().to_owned() };
    Ok(Wanted { order, server: server.to_owned(), upstream_inputs })
}

/// The authority's host, and the audience of Resource Manager.
fn cloud(binding: &Object) -> Result<(String, &str), String> {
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
        return Err("this environment needs spec.acr.cloudConfig, which msi-acrpull's CRD refuses; install flagship's"
            .to_owned());
    }
    Ok((authority.trim_start_matches("https://").trim_end_matches('/').to_ascii_lowercase(), audience))
}

fn workload_identity(binding: &Object, account: &Object, cluster: &str, authority: String) -> Result<Identity, String> {
    let annotated = |name| account.annotation(&format!("azure.workload.identity/{name}")).unwrap_or_default();
    let [client, tenant] = match ["/spec/auth/workloadIdentity/clientID", "/spec/auth/workloadIdentity/tenantID"]
        .map(|it| binding.text(it))
    {
        ["", ""] => [annotated("client-id"), annotated("tenant-id")],
        own => own,
    };
    // The tenant goes into a URL's path.
    let Some(tenant) = host_name(tenant).filter(|_| !client.is_empty()) else {
        let name = account.name_any();
        return Err(format!(
            "set a valid clientID and tenantID, or annotate ServiceAccount {name} with azure.workload.identity/client-id and /tenant-id"
        ));
    };
    let (client, cluster, account_uid) = (client.to_owned(), cluster.to_owned(), account.uid().unwrap_or_default());
    Ok(Identity::Workload { authority, tenant, client, cluster, account: account.key(), account_uid })
}
