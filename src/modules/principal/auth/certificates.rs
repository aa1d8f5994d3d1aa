//! Knowing agents by their client certificates.

use std::{path::Path, sync::Arc};

use super::{AuthError, GrpcPeer, capture_name};
use crate::{
    modules::principal::{
        Config,
        config::{AuthMethod, CertificateField},
        directory::Directory,
    },
    net::tls::{ClientCa, PeerCertificate},
    runtime::certificates::shared_ca::SharedCa,
    util::{
        config::{FileError, Pattern, Reloaded},
        digest,
    },
};

/// Reads a `client_ca_file`, if one is set.
pub fn open_client_ca(path: Option<&Path>) -> Result<Option<Reloaded<ClientCa>>, FileError> {
    let parse = |pem: &str| ClientCa::from_pem(pem.as_bytes());
    path.map(|path| Reloaded::open(path, parse)).transpose()
}

/// What an agent without an enrolment must present, beside its token.
#[derive(Clone, Copy, PartialEq)]
enum CertificatePolicy {
    Optional,
    /// Any certificate from the configured CA.
    Required,
    /// One from the configured CA that names this agent.
    MustMatch,
}

/// Verifies client certificates, both those from an enrolment and those from `principal.tls.client_ca_file`.
pub struct ClientCertificates {
    directory: Arc<Directory>,
    agent_ca: Arc<SharedCa>,
    configured_ca: Option<Reloaded<ClientCa>>,
    policy: CertificatePolicy,
    name_field: CertificateField,
    name_pattern: Option<Pattern>,
}

impl ClientCertificates {
    pub fn new(config: &Config, directory: &Arc<Directory>, agent_ca: &Arc<SharedCa>) -> anyhow::Result<Self> {
        let Config { tls, auth, .. } = config;
        let policy = if tls.match_client_certificate {
            CertificatePolicy::MustMatch
        } else if tls.require_client_certificate || auth.method == AuthMethod::Mtls {
            CertificatePolicy::Required
        } else {
            CertificatePolicy::Optional
        };
        Ok(Self {
            directory: directory.clone(),
            agent_ca: agent_ca.clone(),
            configured_ca: open_client_ca(tls.client_ca_file.as_deref())?,
            policy,
            name_field: auth.certificate_field,
            // With the method `header`, the pattern is for the header.
            name_pattern: auth.pattern.clone().filter(|_| auth.method != AuthMethod::Header),
        })
    }

    /// The member whose current enrolment the peer's certificate belongs to.
    pub fn enrolled_member(&self, peer: &GrpcPeer) -> Option<String> {
        let certificate = self.agent_ca.current().ok()?.clients.verify(&peer.chain)?;
        let enrolment = self.directory.enrolment(&certificate.common_name)?;
        (certificate.organizations == [enrolment.id]).then_some(certificate.common_name)
    }

    /// The agent that the peer's certificate from the configured CA names.
    pub fn name_of(&self, peer: &GrpcPeer) -> Result<String, AuthError> {
        let certificate = self.verify(peer)?;
        let candidates = match self.name_field {
            CertificateField::CommonName => std::slice::from_ref(&certificate.common_name),
            CertificateField::Subject => std::slice::from_ref(&certificate.subject),
            CertificateField::Uri => &certificate.uris,
        };
        let name = candidates.iter().find_map(|text| capture_name(self.name_pattern.as_ref(), text));
        name.ok_or(AuthError::NoNameInCertificate)
    }

    /// Checks that the peer has the certificate that `agent` needs, if it needs one.
    pub fn check(&self, peer: &GrpcPeer, agent: &str) -> Result<(), AuthError> {
        if self.directory.enrolment(agent).is_some() {
            return self.check_enrolled(peer, agent);
        }
        match self.policy {
            CertificatePolicy::Optional => Ok(()),
            CertificatePolicy::Required => self.verify(peer).map(drop),
            CertificatePolicy::MustMatch if self.name_of(peer)? == agent => Ok(()),
            CertificatePolicy::MustMatch => Err(AuthError::ForeignCertificate),
        }
    }

    /// Checks that the peer has a certificate of this member's current enrolment, which is not revoked.
    pub fn check_enrolled(&self, peer: &GrpcPeer, member: &str) -> Result<(), AuthError> {
        if self.enrolled_member(peer).as_deref() != Some(member) {
            return Err(AuthError::NotEnrolled);
        }
        self.check_blocklist(peer)
    }

    fn verify(&self, peer: &GrpcPeer) -> Result<PeerCertificate, AuthError> {
        let verified = self.configured_ca.as_ref().and_then(|ca| ca.get().verify(&peer.chain));
        let certificate = verified.ok_or(AuthError::NoCertificate)?;
        self.check_blocklist(peer)?;
        Ok(certificate)
    }

    fn check_blocklist(&self, peer: &GrpcPeer) -> Result<(), AuthError> {
        let fingerprint = peer.chain.first().map(|leaf| digest::sha256(leaf)).unwrap_or_default();
        if self.directory.is_blocklisted(&fingerprint) { Err(AuthError::Blocklisted) } else { Ok(()) }
    }
}
