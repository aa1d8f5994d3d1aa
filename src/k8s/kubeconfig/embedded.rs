//! Reading an endpoint and a credential from what is embedded in a Secret or a kubeconfig.
//!
//! Nothing here touches a file or runs a program, and no message quotes a credential.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, Uri, header};
use k8s_openapi::ByteString;
use rustls::pki_types::ServerName;
use serde::Deserialize;

use super::{
    document::parse_document,
    invalid,
    model::{Cluster, Context, Kubeconfig, User},
};
use crate::{
    api::{INVALID_KEY, UNSUPPORTED_KEY},
    k8s::object::Object,
    net::{
        endpoint::{Credential, Endpoint, host, is_loopback},
        error::{Reason, TransportError},
        forward_proxy, tls,
        tls::Trust,
    },
    util::text::decode_lossy,
};

pub const SECRET_KEYS: [&str; 5] = ["token", "ca.crt", "kubeconfig", UNSUPPORTED_KEY, INVALID_KEY];

pub type SecretData = BTreeMap<String, ByteString>;

pub fn secret_data(secret: &Object) -> SecretData {
    SecretData::deserialize(&secret.data["data"]).unwrap_or_default()
}

/// `server` is the MemberCluster's own, which wins over a kubeconfig's.
pub fn from_secret(server: Option<&str>, data: &SecretData) -> Result<(Endpoint, Credential), TransportError> {
    let (cluster, user) = read_secret(server, data)?;
    let credential = Credential::from_user(&user)?;
    if credential.headers.is_empty() && credential.certificate.is_none() {
        return Err(invalid(if data.contains_key("kubeconfig") {
            "its kubeconfig's user has neither a token nor a client certificate"
        } else {
            "it needs the keys token and ca.crt, or kubeconfig"
        }));
    }
    Ok((Endpoint::for_member(&cluster)?, credential))
}

/// The cluster and the user that a member's Secret describes.
pub fn read_secret(server: Option<&str>, data: &SecretData) -> Result<(Cluster, User), TransportError> {
    let text = |key: &str| data.get(key).map(|bytes| decode_lossy(&bytes.0)).filter(|text| !text.trim().is_empty());
    if let Some(kubeconfig) = text("kubeconfig") {
        let document = parse_document(kubeconfig.as_bytes())
            .map_err(|problem| invalid(format!("its kubeconfig does not parse: {problem}")))?;
        let kubeconfig = Kubeconfig::new(&document, None);
        let only = Some(kubeconfig.context_names()).filter(|all| all.len() == 1).map(|all| all[0]);
        let name = kubeconfig.current_context.as_deref().or(only);
        let name = name.ok_or_else(|| invalid("its kubeconfig needs a current-context"))?;
        let Context { cluster, user, .. } = kubeconfig.context(Some(name))?;
        refuse_local_references(&cluster, &user)?;
        return Ok((Cluster { server: server.map_or(cluster.server, str::to_owned), ..cluster }, user));
    }
    let unsupported = text(UNSUPPORTED_KEY).map(|problem| TransportError::new(Reason::UnsupportedCredential, problem));
    if let Some(failure) = unsupported.or_else(|| text(INVALID_KEY).map(invalid)) {
        return Err(failure);
    }
    let cluster = Cluster {
        server: server.ok_or_else(|| invalid("it holds no kubeconfig, and so no address; set spec.server"))?.to_owned(),
        certificate_authority_data: BASE64_STANDARD.encode(&*text("ca.crt").unwrap_or_default()),
        ..Cluster::default()
    };
    Ok((cluster, User { token: text("token").unwrap_or_default().into(), ..User::default() }))
}

/// Whoever can write a Secret must not thereby run programs in the daemon or read its files.
fn refuse_local_references(cluster: &Cluster, user: &User) -> Result<(), TransportError> {
    let uses = [
        ("exec", user.exec.is_some()),
        ("auth-provider", user.auth_provider.is_some()),
        ("tokenFile", !user.token_file.is_empty()),
        ("client-certificate", !user.client_certificate.is_empty()),
        ("client-key", !user.client_key.is_empty()),
        ("as", !user.as_user.is_empty()),
        ("certificate-authority", !cluster.certificate_authority.is_empty()),
    ];
    match uses.into_iter().find(|(_, is_used)| *is_used) {
        None => Ok(()),
        Some((field, _)) => Err(TransportError::new(
            Reason::UnsupportedCredential,
            format!(
                "its kubeconfig uses {field}, which is refused; embed a token or client certificate and the CA \
                 (`kubectl config view --minify --flatten`), or use a credential provider"
            ),
        )),
    }
}

impl Endpoint {
    /// The endpoint of a member, whose credential goes with every request and so needs TLS beyond loopback.
    pub fn for_member(cluster: &Cluster) -> Result<Self, TransportError> {
        let endpoint = Self::new(server_url(&cluster.server, "https")?, cluster)?;
        if endpoint.is_tls() || is_loopback(&endpoint.server) { Ok(endpoint) } else { Err(invalid_server()) }
    }

    pub(super) fn from_cluster(cluster: &Cluster) -> Result<Self, TransportError> {
        Self::new(server_url(&cluster.server, if cluster.is_plain_http() { "http" } else { "https" })?, cluster)
    }

    fn new(server: Uri, cluster: &Cluster) -> Result<Self, TransportError> {
        let tls_name = if cluster.tls_server_name.is_empty() { host(&server) } else { &cluster.tls_server_name };
        let tls_name = ServerName::try_from(tls_name.to_owned())
            .map_err(|_| invalid(format!("{tls_name:?} is neither a DNS name nor an IP address")))?;
        let trust = match decode("certificate-authority-data", &cluster.certificate_authority_data)? {
            _ if server.scheme_str() == Some("http") => Trust::System,
            Some(pem) => Trust::Roots(tls::bundle(&pem).map_err(|error| invalid(format!("its CA: {error}")))?),
            None if cluster.insecure_skip_tls_verify => Trust::Anyone,
            None => Trust::System,
        };
        let proxy = match &*cluster.proxy_url {
            "" => forward_proxy::from_environment(&server),
            url => Some(
                forward_proxy::parse(url).ok_or_else(|| invalid("proxy-url must be an http, https or socks5 URL"))?,
            ),
        };
        Ok(Self { server, tls_name, trust, proxy })
    }
}

fn server_url(text: &str, default_scheme: &str) -> Result<Uri, TransportError> {
    let text = text.trim().split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
    let url = if text.contains("://") { text.parse::<Uri>() } else { format!("{default_scheme}://{text}").parse() };
    let is_usable = |url: &Uri| {
        let is_host_and_port = |authority: &http::uri::Authority| {
            !authority.as_str().contains('@') && (authority.port_u16().is_some() || authority == authority.host())
        };
        matches!(url.scheme_str(), Some("https" | "http"))
            && !host(url).is_empty()
            && url.authority().is_some_and(is_host_and_port)
    };
    url.ok().filter(is_usable).ok_or_else(invalid_server)
}

fn invalid_server() -> TransportError {
    TransportError::new(Reason::InvalidServer, "the server must be https://HOST[:PORT][/PATH], with no user name")
}

pub(super) fn decode(field: &str, encoded: &str) -> Result<Option<Vec<u8>>, TransportError> {
    let encoded: String = encoded.split_whitespace().collect();
    let decoded = BASE64_STANDARD.decode(encoded).map_err(|_| invalid(format!("{field} is not base64")))?;
    Ok(Some(decoded).filter(|bytes| !bytes.is_empty()))
}

impl Credential {
    pub fn from_token(token: &str) -> Result<Self, TransportError> {
        Self::from_authorization(format!("Bearer {}", token.trim()))
    }

    fn from_authorization(value: String) -> Result<Self, TransportError> {
        let mut value = HeaderValue::try_from(value).map_err(|_| invalid("the token has a line break inside it"))?;
        value.set_sensitive(true);
        Ok(Self { headers: HeaderMap::from_iter([(header::AUTHORIZATION, value)]), certificate: None })
    }

    pub fn with_certificate(self, chain_pem: &[u8], key_pem: &[u8]) -> Result<Self, TransportError> {
        let pair =
            tls::key_pair(chain_pem, key_pem).map_err(|error| invalid(format!("client certificate: {error}")))?;
        Ok(Self { certificate: Some(pair), ..self })
    }

    /// Reads only what is embedded in the user entry. A key without a certificate is ignored.
    pub(super) fn from_user(user: &User) -> Result<Self, TransportError> {
        let credential = if !user.token.trim().is_empty() {
            Self::from_token(&user.token)?
        } else if !user.username.is_empty() {
            let pair = format!("{}:{}", user.username, user.password);
            Self::from_authorization(format!("Basic {}", BASE64_STANDARD.encode(pair)))?
        } else {
            Self::default()
        };
        let key = decode("client-key-data", &user.client_key_data)?.unwrap_or_default();
        match decode("client-certificate-data", &user.client_certificate_data)? {
            Some(chain) => credential.with_certificate(&chain, &key),
            None => Ok(credential),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(key: &str, value: &str) -> BTreeMap<String, ByteString> {
        [(key.to_owned(), ByteString(value.into()))].into()
    }

    #[test]
    fn a_token_may_have_a_bom_and_a_line_ending() {
        let (endpoint, credential) = from_secret(Some("a.example/k8s/"), &secret("token", "\u{feff}abc\r\n")).unwrap();
        assert_eq!(endpoint.server, "https://a.example/k8s");
        assert_eq!(credential.headers["authorization"], "Bearer abc");
    }

    #[test]
    fn unusable_servers_are_refused_without_being_quoted() {
        for server in ["", "http://a.example", "https://u:hunter2@a.example", "ftp://a", "https://a:99999"] {
            let failure = from_secret(Some(server), &secret("token", "t")).err().unwrap();
            assert_eq!(failure.reason, Reason::InvalidServer, "{server}");
            assert!(!failure.message.contains("hunter2"));
        }
        assert!(from_secret(Some("https://[::1]:6443"), &secret("token", "t")).is_ok());
    }

    #[test]
    fn a_broken_kubeconfig_is_not_quoted() {
        let failure = from_secret(None, &secret("kubeconfig", "users: [{user: {token: hunter2")).err().unwrap();
        assert_eq!(failure.message, "its kubeconfig does not parse: it is not valid YAML at line 1");
    }
}
