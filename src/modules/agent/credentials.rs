//! Where the principal is, whom the agent trusts for it, and how the agent proves who it is.
//!
//! The files are read for each attempt to connect, so a rotated credential needs no restart.

use std::{collections::HashMap, path::Path, sync::Arc};

use http::Uri;
use rustls::{pki_types::CertificateDer, sign::CertifiedKey};

use super::config::{AuthConfig, Config, PrincipalConfig};
use crate::{
    link::proto::authapi::AuthRequest,
    net::{
        connect::connect,
        dial::Protocol,
        error::TransportError,
        rest_client::check_url,
        tls::{self, Trust},
        transport::Io,
    },
    util::{
        config::{Invalid, invalid},
        text::decode_lossy,
    },
};

/// What one attempt to connect uses.
#[derive(Clone)]
pub struct Credentials {
    url: Uri,
    trust: Trust,
    certificate: Option<Arc<CertifiedKey>>,
    userpass: Option<UserPass>,
}

/// The content of `auth.userpass_file`.
#[derive(Clone)]
struct UserPass {
    name: String,
    password: String,
}

impl Credentials {
    pub fn read(Config { principal, auth, .. }: &Config) -> Result<Self, Invalid> {
        check_url(&principal.url, true).map_err(invalid("principal.url"))?;
        Ok(Self {
            url: principal.url.parse().unwrap_or_default(),
            trust: read_trust(principal)?,
            certificate: read_certificate(auth)?,
            userpass: read_userpass(auth)?,
        })
    }

    pub fn url(&self) -> &Uri {
        &self.url
    }

    pub fn set_certificate(&mut self, certificate: Option<Arc<CertifiedKey>>) {
        self.certificate = certificate;
    }

    /// Trusts the CAs that the hub has named: beside configured ones, or in place of a fingerprint.
    pub fn trust_bundle(&mut self, mut bundle: Vec<CertificateDer<'static>>) {
        if let Trust::Roots(configured) = &self.trust {
            bundle.extend(configured.iter().cloned());
        }
        // The system's roots vouch for something in front of the principal, of which the hub knows nothing.
        if self.trust != Trust::System {
            self.trust = Trust::Roots(bundle);
        }
    }

    /// Opens one connection to the principal.
    pub async fn dial(&self, protocol: Protocol) -> Result<Box<dyn Io>, TransportError> {
        connect(&self.url, &self.trust, self.certificate.clone(), protocol).await
    }

    /// The message that asks the principal for an access token.
    pub fn auth_request(&self, config: &Config) -> AuthRequest {
        let (method, credentials) = match (self.userpass.clone(), &self.certificate) {
            (Some(UserPass { name, password }), _) => {
                ("userpass", [("clientid".to_owned(), name), ("clientsecret".to_owned(), password)].into())
            }
            (None, Some(_)) => ("mtls", HashMap::new()),
            (None, None) => ("header", HashMap::new()),
        };
        AuthRequest {
            method: method.to_owned(),
            credentials,
            mode: config.argocd.mode.as_str().to_owned(),
            version: config.principal.agent_version.clone(),
            agent_namespace: config.argocd.namespace.clone(),
        }
    }
}

/// The content of the file that the setting `key` names, if it is set.
fn read_setting(key: &str, path: Option<&Path>) -> Result<Option<Vec<u8>>, Invalid> {
    let Some(path) = path else { return Ok(None) };
    std::fs::read(path).map(Some).map_err(|error| invalid(key)(format!("cannot read {}: {error}", path.display())))
}

fn read_trust(principal: &PrincipalConfig) -> Result<Trust, Invalid> {
    match (&principal.ca_file, &principal.ca_fingerprint) {
        (None, Some(fingerprint)) => Trust::pinned(fingerprint).map_err(invalid("principal.ca_fingerprint")),
        (ca_file, _) => Trust::from_file(ca_file.as_deref()).map_err(invalid("principal.ca_file")),
    }
}

fn read_certificate(auth: &AuthConfig) -> Result<Option<Arc<CertifiedKey>>, Invalid> {
    let chain = read_setting("auth.cert_file", auth.cert_file.as_deref())?;
    let key = read_setting("auth.key_file", auth.key_file.as_deref())?;
    let Some((chain, key)) = chain.zip(key) else { return Ok(None) };
    tls::key_pair(&chain, &key).map(Some).map_err(invalid("auth.cert_file"))
}

fn read_userpass(auth: &AuthConfig) -> Result<Option<UserPass>, Invalid> {
    let Some(bytes) = read_setting("auth.userpass_file", auth.userpass_file.as_deref())? else { return Ok(None) };
    match decode_lossy(&bytes).trim().lines().next().and_then(|line| line.split_once(':')) {
        Some((name, password)) => Ok(Some(UserPass { name: name.to_owned(), password: password.to_owned() })),
        None => Err(invalid("auth.userpass_file")("its first line must be NAME:PASSWORD")),
    }
}

#[test]
fn a_byte_order_mark_and_a_line_end_are_no_part_of_a_name_or_password() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}east:a:b\r\n").unwrap();
    let auth = AuthConfig { userpass_file: Some(file.path().to_owned()), ..AuthConfig::default() };
    let UserPass { name, password } = read_userpass(&auth).unwrap().unwrap();
    assert_eq!([name, password], ["east", "a:b"]);
}
