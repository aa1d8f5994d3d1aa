//! Callers who present a certificate: the hub's own users, and the hub's API server acting for one.

use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, sync::Arc};

use arc_swap::ArcSwapOption;
use http::{HeaderMap, HeaderName};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, runtime::watcher};
use parking_lot::Mutex;
use rustls::{CertificateError, pki_types::CertificateDer};

use crate::{
    k8s::{
        hub::Hub,
        object::Key,
        store::{Decoded, Store},
    },
    modules::proxy::identity::{AUTHENTICATED, Identity, IdentityHeaders},
    net::tls::{self, ClientCa},
    runtime::health::Gate,
};

/// The ConfigMap in which the hub's API server publishes whom it trusts.
const CONFIG_MAP: &str = "extension-apiserver-authentication";

/// The client at the other end of one TLS connection.
pub struct TlsPeer {
    pub address: SocketAddr,
    chain: Vec<CertificateDer<'static>>,
    /// The result of verifying `chain`, kept until the authorities change: it is too slow to do for every request.
    verified: Mutex<Option<VerifiedChain>>,
}

/// The result of verifying a chain, and the authorities that it holds for.
struct VerifiedChain {
    authorities: Arc<Authorities>,
    trust: CertificateTrust,
}

/// What a client's certificate chain proves, and until when.
#[derive(Clone)]
enum CertificateTrust {
    User(Arc<Identity>, jiff::Timestamp),
    FrontProxy(jiff::Timestamp),
    Untrusted(CertificateError),
}

impl TlsPeer {
    pub fn new(address: SocketAddr, chain: Vec<CertificateDer<'static>>) -> Self {
        Self { address, chain, verified: Mutex::default() }
    }

    pub fn has_certificate(&self) -> bool {
        !self.chain.is_empty()
    }

    /// The user whom the certificate names or, for a front proxy, whom `headers` name.
    pub fn identify(&self, authorities: &Arc<Authorities>, headers: &HeaderMap) -> Option<Arc<Identity>> {
        let trust = {
            let mut cached = self.verified.lock();
            cached.take_if(|verified| !Arc::ptr_eq(&verified.authorities, authorities));
            let verify = || VerifiedChain { authorities: authorities.clone(), trust: authorities.verify(&self.chain) };
            cached.get_or_insert_with(verify).trust.clone()
        };
        match trust {
            CertificateTrust::User(identity, expires) if jiff::Timestamp::now() <= expires => Some(identity),
            CertificateTrust::FrontProxy(expires) if jiff::Timestamp::now() <= expires => {
                authenticated(authorities.headers.read(headers))
            }
            _ => None,
        }
    }

    /// Why [`identify`](Self::identify) did not trust the certificate.
    pub fn certificate_problem(&self) -> Option<String> {
        match &self.verified.lock().as_ref()?.trust {
            CertificateTrust::Untrusted(CertificateError::UnknownIssuer) => {
                Some("is from no CA that the hub trusts for clients".to_owned())
            }
            CertificateTrust::Untrusted(problem) => Some(tls::explain(problem)),
            CertificateTrust::User(..) => Some(tls::explain(&CertificateError::Expired)),
            CertificateTrust::FrontProxy(_) => None,
        }
    }
}

/// Adds `system:authenticated` as the API server does. `None` for a nameless or anonymous user.
fn authenticated(mut identity: Identity) -> Option<Arc<Identity>> {
    let is_classified = identity.groups.iter().any(|group| group == AUTHENTICATED || group == "system:unauthenticated");
    if !is_classified {
        identity.groups.push(AUTHENTICATED.to_owned());
    }
    (!identity.user.is_empty() && identity.user != "system:anonymous").then(|| Arc::new(identity))
}

/// The hub's client CAs, and the headers in which its front proxy names a user.
#[derive(Default)]
pub struct Authorities {
    users: Option<ClientCa>,
    front_proxy: Option<ClientCa>,
    /// The common names that a front proxy may have. Empty allows any.
    front_proxy_names: Vec<String>,
    pub headers: IdentityHeaders,
}

impl Authorities {
    /// Reads the data of [`CONFIG_MAP`]. A part that does not parse trusts nobody.
    fn from_config(data: &BTreeMap<String, String>) -> Self {
        let ca = |key: &str| {
            let parsed = ClientCa::from_pem(data.get(key)?.as_bytes());
            parsed.inspect_err(|error| tracing::warn!(key, %error, "ignoring a CA in {CONFIG_MAP}")).ok()
        };
        let list =
            |key: &str| data.get(key).map_or(Some(Vec::new()), |json| serde_json::from_str::<Vec<String>>(json).ok());
        let names = |key: &str| -> Vec<HeaderName> {
            list(key).unwrap_or_default().iter().filter_map(|name| name.parse().ok()).collect()
        };
        let allowed_names = list("requestheader-allowed-names");
        let prefixes = list("requestheader-extra-headers-prefix").unwrap_or_default();
        Self {
            users: ca("client-ca-file"),
            front_proxy: ca("requestheader-client-ca-file").filter(|_| allowed_names.is_some()),
            front_proxy_names: allowed_names.unwrap_or_default(),
            headers: IdentityHeaders {
                user: names("requestheader-username-headers"),
                uid: names("requestheader-uid-headers"),
                groups: names("requestheader-group-headers"),
                extra_prefixes: prefixes
                    .iter()
                    .filter(|prefix| !prefix.is_empty())
                    .map(|prefix| prefix.to_ascii_lowercase())
                    .collect(),
            },
        }
    }

    fn verify(&self, chain: &[CertificateDer<'_>]) -> CertificateTrust {
        if let Some(proxy) = self.front_proxy.as_ref().and_then(|ca| ca.verify(chain))
            && (self.front_proxy_names.is_empty() || self.front_proxy_names.contains(&proxy.common_name))
        {
            return CertificateTrust::FrontProxy(proxy.expires);
        }
        let checked = self.users.as_ref().map_or(Err(CertificateError::UnknownIssuer), |ca| ca.check(chain));
        let user = checked.and_then(|certificate| {
            let identity =
                Identity { user: certificate.common_name, groups: certificate.organizations, ..Identity::default() };
            let identity = authenticated(identity).ok_or(CertificateError::NotValidForName)?;
            Ok(CertificateTrust::User(identity, certificate.expires))
        });
        user.unwrap_or_else(CertificateTrust::Untrusted)
    }
}

/// Keeps `current` in step with the hub.
pub async fn follow(hub: Hub, current: Arc<ArcSwapOption<Authorities>>, gate: Gate) -> anyhow::Result<Infallible> {
    let by_name = watcher::Config::default().fields(&format!("metadata.name={CONFIG_MAP}"));
    let maps = Store::<Decoded<ConfigMap>>::typed(Api::namespaced(hub.client.clone(), "kube-system"), by_name, |_| ());
    let mut changes = maps.subscribe();
    let publish = async {
        loop {
            let waiting_for = maps.waiting_for();
            if waiting_for.is_none() {
                let map = maps.get(&Key::new("kube-system", CONFIG_MAP));
                let data = map.as_ref().and_then(|map| map.0.as_ref().ok()?.data.as_ref());
                current.store(Some(Arc::new(data.map(Authorities::from_config).unwrap_or_default())));
            }
            gate.set(waiting_for.filter(|_| current.load().is_none()));
            changes.changed().await?;
        }
    };
    tokio::select! {
        never = maps.run(|_, _| ()) => Ok(never),
        failed = publish => failed,
    }
}
