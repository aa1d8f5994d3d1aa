//! Which agent is calling.

mod passwords;
mod tokens;

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
};

use rustls::pki_types::CertificateDer;
pub use tokens::{Purpose, Tokens};
use tonic::{Status, metadata::MetadataMap};

use self::passwords::{Hashes, Passwords};
use super::{
    Config, Principal,
    config::{AuthConfig, CertificateField, Method},
    directory,
    directory::Agent,
};
use crate::{
    k8s::{hub::Hub, object::Key},
    link::proto::authapi::AuthRequest,
    net::tls::{ClientCa, PeerCertificate},
    util::{
        config::{FileError, Pattern, Reloaded},
        digest,
        text::truncate,
    },
};

/// A ConfigMap beside Argo CD whose keys are the SHA-256 fingerprints of revoked certificates.
pub const BLOCKLIST: &str = "argocd-agent-tls-blocklist";

/// The other end of one connection.
pub struct Peer {
    pub address: SocketAddr,
    pub chain: Vec<CertificateDer<'static>>,
}

/// What an agent proved and said when it logged in.
#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    pub agent: Agent,
    pub version: String,
    /// Where its Argo CD lives. Agents before 0.9 do not say.
    pub namespace: String,
}

pub struct Auth {
    pub tokens: Tokens,
    passwords: Option<Passwords>,
    client_ca: Option<Reloaded<ClientCa>>,
}

pub fn open_client_ca(path: Option<&Path>) -> Result<Option<Reloaded<ClientCa>>, FileError> {
    let parse = |pem: &str| ClientCa::from_pem(pem.as_bytes());
    path.map(|path| Reloaded::open(path, parse)).transpose()
}

pub fn open_passwords(config: &Config) -> Result<Option<Reloaded<Hashes>>, FileError> {
    let path = config.auth.userpass_file.as_deref().filter(|_| config.auth.method == Method::Userpass);
    path.map(|path| Reloaded::open(path, passwords::parse)).transpose()
}

impl Auth {
    pub fn new(config: &Config, hub: &Hub) -> anyhow::Result<Self> {
        Ok(Self {
            tokens: Tokens::new(hub),
            passwords: open_passwords(config).map_err(anyhow::Error::msg)?.map(Passwords::new),
            client_ca: open_client_ca(config.tls.client_ca_file.as_deref()).map_err(anyhow::Error::msg)?,
        })
    }
}

/// Stock agents retry without a pause after Canceled, InvalidArgument or FailedPrecondition, so none is used here.
impl Principal {
    pub async fn log_in(&self, peer: &Peer, metadata: &MetadataMap, request: &AuthRequest) -> Result<Login, Status> {
        self.require_directory()?;
        let method = self.config.auth.method;
        let enrolled = self.enrolled(peer);
        if request.method != method.as_str() && enrolled.is_none() {
            return Err(Status::unauthenticated(format!("this principal takes only the method {}", method.as_str())));
        }
        let name = match &self.auth.passwords {
            _ if let Some(name) = enrolled => name,
            Some(passwords) => {
                let [name, password] =
                    ["clientid", "clientsecret"].map(|key| request.credentials.get(key).map_or("", String::as_str));
                passwords.check(peer.address.ip(), name, password).await.map(|()| name.to_owned())?
            }
            None if method == Method::Header => name_in_header(&self.config.auth, peer.address.ip(), metadata)?,
            None => self.name_in(&self.certificate(peer)?)?,
        };
        self.check_certificate(peer, &name)?;
        let agent = self.agent(&name).ok_or_else(|| {
            Status::unauthenticated(format!(
                "{name:?} is not an agent here; create a MemberCluster of that name with spec.agent"
            ))
        })?;
        if request.mode != agent.mode.as_str() {
            return Err(Status::permission_denied(format!(
                "the agent {name} must run in {} mode",
                agent.mode.as_str()
            )));
        }
        Ok(Login { agent, version: truncate(&request.version, 64), namespace: truncate(&request.agent_namespace, 63) })
    }

    /// Also returns when the token expires.
    pub fn admit(&self, peer: &Peer, token: &str, purpose: Purpose) -> Result<(Login, i64), Status> {
        self.require_directory()?;
        let (login, expires) = self.auth.tokens.verify(token, purpose)?;
        self.still_admits(peer, &login).map(|()| (login, expires))
    }

    pub fn still_admits(&self, peer: &Peer, login: &Login) -> Result<(), Status> {
        if self.agent(&login.agent.name).as_ref() != Some(&login.agent) {
            return Err(Status::unauthenticated("the agent was removed or changed; log in again"));
        }
        self.check_certificate(peer, &login.agent.name)
    }

    pub fn require_directory(&self) -> Result<(), Status> {
        match self.needed_for_logins().all(|store| store.waiting_for().is_none()) {
            true => Ok(()),
            false => Err(Status::unavailable("the principal has not read the hub yet")),
        }
    }

    fn check_certificate(&self, peer: &Peer, agent: &str) -> Result<(), Status> {
        let Config { tls, auth, .. } = &self.config;
        if self.members.get(&Key::new("", agent)).is_some_and(|member| directory::enrolment(&member).is_some()) {
            let refusal = || Status::unauthenticated("present the certificate of this member's current enrolment");
            self.enrolled(peer).filter(|name| name == agent).ok_or_else(refusal)?;
            return self.check_blocklist(peer);
        } else if auth.method == Method::Mtls || tls.require_client_certificate || tls.match_client_certificate {
            let certificate = self.certificate(peer)?;
            if tls.match_client_certificate && self.name_in(&certificate)? != agent {
                return Err(Status::unauthenticated("the client certificate is another agent's"));
            }
        }
        Ok(())
    }

    fn certificate(&self, peer: &Peer) -> Result<PeerCertificate, Status> {
        let verified = self.auth.client_ca.as_ref().and_then(|ca| ca.get().verify(&peer.chain));
        let certificate = verified.ok_or_else(|| {
            Status::unauthenticated(
                "present a current client certificate from an enrolment or principal.tls.client_ca_file",
            )
        })?;
        self.check_blocklist(peer).map(|()| certificate)
    }

    pub fn check_blocklist(&self, peer: &Peer) -> Result<(), Status> {
        let fingerprint = peer.chain.first().map(|leaf| digest::sha256(leaf)).unwrap_or_default();
        let blocklist = self.stores.config_maps.get(&Key::new(&self.config.argocd_namespace, BLOCKLIST));
        let blocked = blocklist.as_ref().and_then(|list| list.data["data"].as_object());
        if blocked.is_some_and(|all| all.keys().any(|key| key.eq_ignore_ascii_case(&fingerprint))) {
            return Err(Status::unauthenticated(format!("the client certificate is listed in {BLOCKLIST}")));
        }
        Ok(())
    }

    fn name_in(&self, certificate: &PeerCertificate) -> Result<String, Status> {
        let auth = &self.config.auth;
        let pattern = auth.pattern.as_ref().filter(|_| auth.method != Method::Header);
        let candidates = match auth.certificate_field {
            CertificateField::CommonName => std::slice::from_ref(&certificate.common_name),
            CertificateField::Subject => std::slice::from_ref(&certificate.subject),
            CertificateField::Uri => &certificate.uris,
        };
        let name = candidates.iter().find_map(|text| captured(pattern, text));
        name.ok_or_else(|| Status::unauthenticated("the client certificate does not match principal.auth.pattern"))
    }
}

fn name_in_header(auth: &AuthConfig, source: IpAddr, metadata: &MetadataMap) -> Result<String, Status> {
    let source = source.to_canonical();
    if !source.is_loopback() && !auth.trusted_proxies.iter().any(|network| network.contains(&source)) {
        return Err(Status::unauthenticated(format!("{source} is not in principal.auth.trusted_proxies")));
    }
    let value = metadata.get(auth.header.to_ascii_lowercase()).and_then(|value| value.to_str().ok());
    let name = value.and_then(|text| captured(auth.pattern.as_ref(), text));
    name.ok_or_else(|| {
        Status::unauthenticated("the identity header is missing or does not match principal.auth.pattern")
    })
}

fn captured(pattern: Option<&Pattern>, text: &str) -> Option<String> {
    let name = pattern.map_or(Some(text), |Pattern(regex)| Some(regex.captures(text)?.get(1)?.as_str()))?;
    Some(truncate(name, 64))
}

#[test]
fn the_header_counts_only_from_loopback_and_trusted_proxies() {
    let auth = AuthConfig {
        header: "x-agent".into(),
        trusted_proxies: vec!["10.1.0.0/16".parse().unwrap()],
        ..Default::default()
    };
    let metadata =
        MetadataMap::from_headers([("x-agent".parse().unwrap(), "east".parse().unwrap())].into_iter().collect());
    let is_believed =
        |source: &str| name_in_header(&auth, source.parse().unwrap(), &metadata).is_ok_and(|name| name == "east");
    assert_eq!(["::1", "::ffff:10.1.2.3", "10.2.0.1"].map(is_believed), [true, true, false]);
}
