//! Which agent is calling.
//!
//! An agent logs in with a [certificate](certificates), a [password](passwords) or a proxy's header, and gets
//! [`tokens`] for its other calls. [`enrolment`] gives our own agents their certificates, and [`registration`]
//! completes the declaration of one that logs in for the first time.

mod certificates;
mod enrolment;
mod error;
mod passwords;
mod registration;
mod tokens;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

pub use certificates::{ClientCertificates, open_client_ca};
pub use enrolment::{Enroller, EnrolmentCas};
pub use error::AuthError;
pub use passwords::open_password_file;
pub use registration::Registrar;
use rustls::pki_types::CertificateDer;
pub use tokens::{TokenKind, Tokens, VerifiedToken};
use tonic::metadata::MetadataMap;

use self::passwords::Passwords;
use super::{
    Config,
    config::{AuthConfig, AuthMethod},
    directory::{DeclaredAgent, Directory},
};
use crate::{
    link::{VERSION, proto::authapi::AuthRequest},
    util::{config::Pattern, text::truncate},
};

const MAX_NAME_BYTES: usize = 64;
const MAX_VERSION_BYTES: usize = 64;
const MAX_NAMESPACE_BYTES: usize = 63;

/// The other end of one connection.
pub struct GrpcPeer {
    pub address: SocketAddr,
    /// The certificates that it presented, which nothing has verified yet.
    pub chain: Vec<CertificateDer<'static>>,
}

/// What an agent proved and said when it logged in.
#[derive(Clone, Debug, PartialEq)]
pub struct AgentLogin {
    pub agent: DeclaredAgent,
    pub version: String,
    /// The namespace of its Argo CD. Agents before 0.9 do not say.
    pub namespace: String,
}

impl AgentLogin {
    /// Whether the agent is flagship's own, and not a stock argocd-agent.
    pub fn is_our_agent(&self) -> bool {
        VERSION.split_once('-').is_some_and(|(name, _)| self.version.starts_with(name))
    }
}

/// Checks logins, and the tokens that they lead to.
pub struct Authenticator {
    config: AuthConfig,
    directory: Arc<Directory>,
    tokens: Arc<Tokens>,
    certificates: Arc<ClientCertificates>,
    registrar: Registrar,
    /// Set if the method is `userpass`.
    passwords: Option<Passwords>,
}

impl Authenticator {
    pub fn new(
        config: &Config,
        directory: &Arc<Directory>,
        tokens: &Arc<Tokens>,
        certificates: &Arc<ClientCertificates>,
        registrar: Registrar,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            config: config.auth.clone(),
            directory: directory.clone(),
            tokens: tokens.clone(),
            certificates: certificates.clone(),
            registrar,
            passwords: open_password_file(&config.auth)?.map(Passwords::new),
        })
    }

    /// Checks an agent's credential, and that it is declared in the mode that it runs in.
    pub async fn log_in(
        &self,
        peer: &GrpcPeer,
        metadata: &MetadataMap,
        request: &AuthRequest,
    ) -> Result<AgentLogin, AuthError> {
        require_synced(&self.directory)?;
        let name = self.proven_name(peer, metadata, request).await?;
        self.certificates.check(peer, &name)?;
        if let Ok(mode) = request.mode.parse() {
            self.registrar.register(&name, mode).await.map_err(AuthError::Registration)?;
        }
        let agent = self.directory.agent(&name).ok_or(AuthError::UnknownAgent(name))?;
        if request.mode != agent.mode.as_str() {
            return Err(AuthError::WrongMode { agent: agent.name, mode: agent.mode });
        }
        Ok(AgentLogin {
            agent,
            version: truncate(&request.version, MAX_VERSION_BYTES),
            namespace: truncate(&request.agent_namespace, MAX_NAMESPACE_BYTES),
        })
    }

    /// An enrolled agent is known by its certificate, whatever method the others use.
    async fn proven_name(
        &self,
        peer: &GrpcPeer,
        metadata: &MetadataMap,
        request: &AuthRequest,
    ) -> Result<String, AuthError> {
        if let Some(name) = self.certificates.enrolled_member(peer) {
            return Ok(name);
        }
        let method = self.config.method;
        if request.method != method.as_str() {
            return Err(AuthError::WrongMethod(method));
        }
        match &self.passwords {
            Some(passwords) => {
                let credential = |key: &str| request.credentials.get(key).map_or("", String::as_str);
                let name = credential("clientid");
                passwords.check(peer.address.ip(), name, credential("clientsecret")).await?;
                Ok(name.to_owned())
            }
            None if method == AuthMethod::Header => name_in_header(&self.config, peer.address.ip(), metadata),
            None => self.certificates.name_of(peer),
        }
    }

    pub fn issue_token(&self, login: &AgentLogin, kind: TokenKind) -> Result<String, AuthError> {
        self.tokens.issue(login, kind)
    }

    /// Checks a token, and that its login still holds on this connection.
    pub fn admit(&self, peer: &GrpcPeer, token: &str, kind: TokenKind) -> Result<VerifiedToken, AuthError> {
        require_synced(&self.directory)?;
        let token = self.tokens.verify(token, kind)?;
        self.recheck(peer, &token.login)?;
        Ok(token)
    }

    /// Checks that the agent is declared as it was at its login, and that its certificate is still good.
    pub fn recheck(&self, peer: &GrpcPeer, login: &AgentLogin) -> Result<(), AuthError> {
        if self.directory.agent(&login.agent.name).as_ref() != Some(&login.agent) {
            return Err(AuthError::AgentChanged);
        }
        self.certificates.check(peer, &login.agent.name)
    }
}

fn require_synced(directory: &Directory) -> Result<(), AuthError> {
    if directory.is_synced() { Ok(()) } else { Err(AuthError::NotSynced) }
}

fn name_in_header(auth: &AuthConfig, source: IpAddr, metadata: &MetadataMap) -> Result<String, AuthError> {
    let source = source.to_canonical();
    if !source.is_loopback() && !auth.trusted_proxies.iter().any(|network| network.contains(&source)) {
        return Err(AuthError::UntrustedProxy(source));
    }
    let value = metadata.get(auth.header.to_ascii_lowercase()).and_then(|value| value.to_str().ok());
    value.and_then(|text| capture_name(auth.pattern.as_ref(), text)).ok_or(AuthError::NoNameInHeader)
}

/// The first group of `pattern` in `text`, or all of `text` if there is no pattern.
fn capture_name(pattern: Option<&Pattern>, text: &str) -> Option<String> {
    let name = match pattern {
        Some(Pattern(regex)) => regex.captures(text)?.get(1)?.as_str(),
        None => text,
    };
    Some(truncate(name, MAX_NAME_BYTES))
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
