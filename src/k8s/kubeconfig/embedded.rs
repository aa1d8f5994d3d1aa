//! Reading an endpoint and a credential from what is embedded in a Secret or a kubeconfig.
//!
//! Nothing here touches a file or runs a program, and no message quotes a credential.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, Uri, header};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use k8s_openapi::ByteString;
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use rustls::pki_types::ServerName;
use secrecy::ExposeSecret;

use crate::{
    api::{INVALID_KEY, UNSUPPORTED_KEY},
    net::{
        endpoint::{Credential, Endpoint, host, is_loopback},
        error::{Reason, TransportError},
        tls,
        tls::Trust,
    },
    util::text::decode_lossy,
};

pub const SECRET_KEYS: [&str; 5] = ["token", "ca.crt", "kubeconfig", UNSUPPORTED_KEY, INVALID_KEY];

fn invalid(message: impl Into<String>) -> TransportError {
    TransportError::new(Reason::InvalidCredential, message)
}

/// `server` is the MemberCluster's own, which wins over a kubeconfig's.
pub fn from_secret(
    server: Option<&str>,
    data: &BTreeMap<String, ByteString>,
) -> Result<(Endpoint, Credential), TransportError> {
    let text = |key: &str| data.get(key).map(|bytes| decode_lossy(&bytes.0)).filter(|text| !text.trim().is_empty());
    if let Some(kubeconfig) = text("kubeconfig") {
        let kubeconfig = Kubeconfig::from_yaml(&kubeconfig)
            .map_err(|_| invalid("its kubeconfig does not parse; check it with `kubectl config view`"))?;
        refuse_local_references(&kubeconfig)?;
        let (mut cluster, user) = context(&kubeconfig, default_context(&kubeconfig)?)?;
        cluster.server = server.map(str::to_owned).or(cluster.server);
        let credential = Credential::from_user(&user)?;
        if credential.headers.is_empty() && credential.certificate.is_none() {
            return Err(invalid("its kubeconfig's user has neither a token nor a client certificate"));
        }
        return Ok((Endpoint::from_cluster(&cluster)?, credential));
    }
    let unsupported = text(UNSUPPORTED_KEY).map(|problem| TransportError::new(Reason::UnsupportedCredential, problem));
    if let Some(failure) = unsupported.or_else(|| text(INVALID_KEY).map(invalid)) {
        return Err(failure);
    }
    let token = text("token").ok_or_else(|| invalid("it needs the keys token and ca.crt, or kubeconfig"))?;
    let server = server.ok_or_else(|| invalid("it holds a token but no address; set spec.server"))?;
    let cluster = Cluster {
        server: Some(server.to_owned()),
        certificate_authority_data: text("ca.crt").map(|pem| BASE64_STANDARD.encode(&*pem)),
        ..Cluster::default()
    };
    Ok((Endpoint::from_cluster(&cluster)?, Credential::from_token(&token)?))
}

/// Whoever can write a Secret must not thereby run programs in the daemon or read its files.
fn refuse_local_references(kubeconfig: &Kubeconfig) -> Result<(), TransportError> {
    let users = kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
    let clusters = kubeconfig.clusters.iter().filter_map(|named| named.cluster.as_ref());
    let is_set = |value: &Option<String>| value.as_ref().is_some_and(|value| !value.is_empty());
    let mut uses = users
        .flat_map(|user| {
            [
                ("exec", user.exec.is_some()),
                ("auth-provider", user.auth_provider.is_some()),
                ("tokenFile", is_set(&user.token_file)),
                ("client-certificate", is_set(&user.client_certificate)),
                ("client-key", is_set(&user.client_key)),
                ("as", is_set(&user.impersonate)),
            ]
        })
        .chain(clusters.map(|cluster| ("certificate-authority", is_set(&cluster.certificate_authority))));
    match uses.find(|(_, is_used)| *is_used) {
        None => Ok(()),
        Some((field, _)) => Err(TransportError::new(
            Reason::UnsupportedCredential,
            format!(
                "its kubeconfig uses {field}, which is refused; embed a token or client certificate and the CA \
                 (`kubectl config view --minify --flatten`)"
            ),
        )),
    }
}

fn default_context(kubeconfig: &Kubeconfig) -> Result<&str, TransportError> {
    match (kubeconfig.current_context.as_deref(), kubeconfig.contexts.as_slice()) {
        (None | Some(""), [only]) => Ok(&only.name),
        (None | Some(""), _) => Err(invalid("its kubeconfig needs a current-context")),
        (Some(current), _) => Ok(current),
    }
}

pub fn context(kubeconfig: &Kubeconfig, name: &str) -> Result<(Cluster, AuthInfo), TransportError> {
    let missing = |kind: &str, name: &str| invalid(format!("the kubeconfig has no {kind} named {name:?}"));
    let context = kubeconfig.contexts.iter().find(|named| named.name == name).and_then(|named| named.context.as_ref());
    let context = context.ok_or_else(|| missing("context", name))?;
    let cluster =
        kubeconfig.clusters.iter().find(|named| named.name == context.cluster).and_then(|named| named.cluster.clone());
    let user = match context.user.as_deref() {
        None | Some("") => None,
        Some(name) => kubeconfig
            .auth_infos
            .iter()
            .find(|named| named.name == name)
            .ok_or_else(|| missing("user", name))?
            .auth_info
            .clone(),
    };
    Ok((cluster.ok_or_else(|| missing("cluster", &context.cluster))?, user.unwrap_or_default()))
}

impl Endpoint {
    pub fn from_cluster(cluster: &Cluster) -> Result<Self, TransportError> {
        let server = server_url(cluster.server.as_deref().unwrap_or_default())?;
        let tls_name = cluster.tls_server_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(host(&server));
        let tls_name = ServerName::try_from(tls_name.to_owned())
            .map_err(|_| invalid(format!("{tls_name:?} is neither a DNS name nor an IP address")))?;
        let trust = match decode("certificate-authority-data", cluster.certificate_authority_data.as_deref())? {
            Some(pem) => Trust::Roots(tls::certificates(&pem).map_err(|error| invalid(format!("its CA: {error}")))?),
            None if cluster.insecure_skip_tls_verify == Some(true) => Trust::Anyone,
            None => Trust::System,
        };
        let proxy = cluster.proxy_url.as_deref().filter(|url| !url.is_empty()).map(|url| {
            let is_usable =
                |via: &Intercept| matches!(via.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
            let via = Matcher::builder().all(url).build().intercept(&server).filter(is_usable);
            via.ok_or_else(|| invalid("proxy-url must be an http, https or socks5 URL"))
        });
        Ok(Self { server, tls_name, trust, proxy: proxy.transpose()? })
    }
}

fn server_url(text: &str) -> Result<Uri, TransportError> {
    let text = text.trim().trim_end_matches('/');
    let url = if text.contains("://") { text.parse::<Uri>() } else { format!("https://{text}").parse() };
    let is_usable = |url: &Uri| {
        let is_private = url.scheme_str() == Some("https") || (url.scheme_str() == Some("http") && is_loopback(url));
        let port_is_valid =
            |authority: &http::uri::Authority| authority.port_u16().is_some() || authority.as_str() == authority.host();
        is_private && !host(url).is_empty() && url.query().is_none() && url.authority().is_some_and(port_is_valid)
    };
    url.ok()
        .filter(|url| is_usable(url) && !url.authority().is_some_and(|authority| authority.as_str().contains('@')))
        .ok_or_else(|| {
            TransportError::new(
                Reason::InvalidServer,
                "the server must be https://HOST[:PORT][/PATH], with no user name or query",
            )
        })
}

fn decode(field: &str, encoded: Option<&str>) -> Result<Option<Vec<u8>>, TransportError> {
    let encoded: String = encoded.unwrap_or_default().split_whitespace().collect();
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

    /// Reads only what is embedded in the user entry.
    pub fn from_user(user: &AuthInfo) -> Result<Self, TransportError> {
        let token = user.token.as_ref().map(ExposeSecret::expose_secret).filter(|token| !token.trim().is_empty());
        let credential = match (token, &user.username, &user.password) {
            (Some(token), ..) => Self::from_token(token)?,
            (None, Some(name), Some(password)) => {
                let pair = format!("{name}:{}", password.expose_secret());
                Self::from_authorization(format!("Basic {}", BASE64_STANDARD.encode(pair)))?
            }
            _ => Self::default(),
        };
        let chain = decode("client-certificate-data", user.client_certificate_data.as_deref())?;
        let key = decode("client-key-data", user.client_key_data.as_ref().map(ExposeSecret::expose_secret))?;
        match (chain, key) {
            (None, None) => Ok(credential),
            (chain, key) => credential.with_certificate(&chain.unwrap_or_default(), &key.unwrap_or_default()),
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
        for server in
            ["", "http://a.example", "https://u:hunter2@a.example", "https://a?x", "ftp://a", "https://a:99999"]
        {
            let failure = from_secret(Some(server), &secret("token", "t")).err().unwrap();
            assert_eq!(failure.reason, Reason::InvalidServer, "{server}");
            assert!(!failure.message.contains("hunter2"));
        }
        assert!(from_secret(Some("https://[::1]:6443"), &secret("token", "t")).is_ok());
    }

    #[test]
    fn a_broken_kubeconfig_is_not_quoted() {
        let failure = from_secret(None, &secret("kubeconfig", "users: [{user: {token: hunter2")).err().unwrap();
        assert_eq!(failure.message, "its kubeconfig does not parse; check it with `kubectl config view`");
    }
}
