//! An Entra token is good for far more than pulling images, and is sent to whichever registry a binding names. So
//! registries, authorities and identities are all checked here before any is fetched.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    binding::{AzureIdentity, PasswordRequest, clean_path},
    error::UnusableBinding,
};
use crate::{
    members::runner::{Cluster, HUB, Selection},
    net::{rest_client::check_url, tls::Trust},
    util::config::{Invalid, Labels, Patterns, invalid, require},
};

pub const AUTHORITIES: [&str; 3] = ["login.microsoftonline.com", "login.microsoftonline.us", "login.chinacloudapi.cn"];

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enabled: bool,
    pub clusters: Selection,
    pub selector: Labels,
    /// Unset, the hub may use any managed identity and members none.
    pub identities: Option<Vec<IdentityGrant>>,
    /// Host suffixes.
    pub allowed_registries: Vec<String>,
    /// Hosts, besides those of Azure's own clouds.
    pub allowed_authorities: Vec<String>,
    /// Suffixes of registries that refuse tokens for Resource Manager.
    pub registry_audience_for: Vec<String>,
    pub defaults: Defaults,
    pub rotation_fraction: f64,
    pub token_audience: String,

    pub imds_url: String,
    pub registry_urls: BTreeMap<String, String>,
    pub authority_urls: BTreeMap<String, String>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IdentityGrant {
    /// Client or resource IDs, or `*`.
    ids: Vec<String>,
    clusters: Selection,
    namespaces: Patterns,
}

/// For the blank fields of v1beta1 bindings.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub server: String,
    pub client_id: String,
    pub resource_id: String,
    pub audience: String,
}

impl Default for Defaults {
    fn default() -> Self {
        let audience = "https://management.azure.com/".to_owned();
        Self { server: String::new(), client_id: String::new(), resource_id: String::new(), audience }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: false,
            clusters: Selection::default(),
            selector: Labels::default(),
            identities: None,
            allowed_registries: vec!["azurecr.io".to_owned()],
            allowed_authorities: Vec::new(),
            registry_audience_for: Vec::new(),
            defaults: Defaults::default(),
            rotation_fraction: 0.5,
            token_audience: "api://AzureCRTokenExchange".to_owned(),
            imds_url: "http://169.254.169.254".to_owned(),
            registry_urls: BTreeMap::new(),
            authority_urls: BTreeMap::new(),
            ca_file: None,
        }
    }
}

/// The host in lower case and without a trailing dot, if `text` is a host name and nothing more.
pub fn host_name(text: &str) -> Option<String> {
    Some(text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase()).filter(|host| crate::api::is_dns_name(host))
}

pub fn is_under(host: &str, suffixes: &[String]) -> bool {
    let is_under =
        |suffix: String| host.strip_suffix(&suffix).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    suffixes.iter().filter_map(|suffix| host_name(suffix)).any(is_under)
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let key = |name: &str| format!("{section}.{name}");
        let are_hosts = !self.allowed_registries.is_empty()
            && self.allowed_registries.iter().all(|suffix| host_name(suffix).is_some());
        require(are_hosts, &key("allowed_registries"), "must list host suffixes, such as [azurecr.io]")?;
        require(
            (0.05..=0.95).contains(&self.rotation_fraction),
            &key("rotation_fraction"),
            "must be from 0.05 to 0.95",
        )?;
        check_url(&self.imds_url, true).map_err(invalid(key("imds_url")))?;
        for (name, urls) in [("registry_urls", &self.registry_urls), ("authority_urls", &self.authority_urls)] {
            urls.values().try_for_each(|url| check_url(url, false)).map_err(invalid(key(name)))?;
        }
        Trust::from_file(self.ca_file.as_deref().filter(|_| self.enabled)).map(drop).map_err(invalid(key("ca_file")))
    }

    pub fn permits(
        &self,
        cluster: &Cluster,
        namespace: &str,
        request: &PasswordRequest,
    ) -> Result<(), UnusableBinding> {
        if !is_under(&request.registry, &self.allowed_registries) {
            return Err(UnusableBinding::RegistryNotAllowed(request.registry.clone()));
        }
        let id = match &request.identity {
            AzureIdentity::Client(id) | AzureIdentity::Resource(id) => id,
            AzureIdentity::Workload { authority, .. } => {
                let is_known = AUTHORITIES.contains(&&**authority)
                    || self.allowed_authorities.iter().any(|allowed| allowed.eq_ignore_ascii_case(authority));
                return if is_known { Ok(()) } else { Err(UnusableBinding::AuthorityNotAllowed(authority.clone())) };
            }
        };
        let is_granted = |grant: &IdentityGrant| {
            let has_id = grant.ids.iter().any(|granted| granted == "*" || clean_path(granted).eq_ignore_ascii_case(id));
            has_id && grant.clusters.includes(cluster) && grant.namespaces.matches(namespace)
        };
        let is_allowed = self.identities.as_ref().map_or(cluster.name == HUB, |grants| grants.iter().any(is_granted));
        if is_allowed { Ok(()) } else { Err(UnusableBinding::IdentityNotAllowed(id.clone())) }
    }
}

#[test]
fn only_a_bare_host_under_a_suffix_is_allowed() {
    let is_allowed = |text: &str| host_name(text).is_some_and(|host| is_under(&host, &["AzureCR.io.".to_owned()]));
    assert!(["shop.azurecr.io", "Shop.AzureCR.io.", "azurecr.io"].into_iter().all(is_allowed));
    for text in [
        "evilazurecr.io",
        "azurecr.io.evil.example",
        "https://a.azurecr.io",
        "evil.example/.azurecr.io",
        "evil.example#.azurecr.io",
        "evil.example?.azurecr.io",
        "u@a.azurecr.io",
        "a.azurecr.io:1",
        "",
    ] {
        assert!(!is_allowed(text), "{text}");
    }
}
