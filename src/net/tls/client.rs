//! TLS towards API servers.

use std::sync::{Arc, OnceLock};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{
    PROVIDER,
    signature::{verify_tls12, verify_tls13},
};
use crate::util::config::FileError;

/// Who vouches for a server.
#[derive(Clone, Debug, PartialEq)]
pub enum Trust {
    /// The operating system's roots.
    System,
    Roots(Vec<CertificateDer<'static>>),
    /// The CA with this [`fingerprint`](super::fingerprint), which the server must send along.
    Pinned(String),
    /// A kubeconfig's `insecure-skip-tls-verify`.
    Anyone,
}

#[derive(Debug, thiserror::Error)]
#[error("must be sha256: and 64 hex digits")]
pub struct InvalidFingerprint;

impl Trust {
    pub fn pinned(text: &str) -> Result<Self, InvalidFingerprint> {
        let digits = text.trim().trim_start_matches("sha256:").to_ascii_lowercase();
        let is_valid = digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_valid.then_some(Self::Pinned(digits)).ok_or(InvalidFingerprint)
    }

    /// The certificates in a file, or without one the system's.
    pub fn from_file(path: Option<&std::path::Path>) -> Result<Self, FileError> {
        let Some(path) = path else { return Ok(Self::System) };
        let pem = std::fs::read(path).map_err(|error| FileError::read(path, error))?;
        super::certificates(&pem).map(Self::Roots).map_err(|error| FileError::parse(path, error))
    }
}

pub fn client_config(
    trust: &Trust,
    certificate: Option<Arc<CertifiedKey>>,
    protocols: &[&[u8]],
) -> Result<Arc<ClientConfig>, Error> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trust.clone()));
    let mut config = match certificate {
        Some(pair) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    // Connections are few and long-lived; a session cache for each of a thousand members would only cost memory.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        static SYSTEM: OnceLock<Result<rustls_platform_verifier::Verifier, Error>> = OnceLock::new();
        let roots = match self {
            Self::Anyone => return Ok(ServerCertVerified::assertion()),
            Self::System => {
                let system = SYSTEM.get_or_init(|| rustls_platform_verifier::Verifier::new(PROVIDER.clone()));
                return system.as_ref().map_err(Error::clone)?.verify_server_cert(leaf, intermediates, name, ocsp, now);
            }
            Self::Roots(roots) => roots,
            Self::Pinned(wanted) => {
                // Never the leaf: to send a certificate proves nothing about its key.
                let is_it = |parsed: &&CertificateDer<'_>| {
                    *parsed != leaf && super::fingerprint(parsed).as_ref() == Some(wanted)
                };
                &intermediates.iter().filter(is_it).map(|root| root.clone().into_owned()).collect()
            }
        };
        let parsed = ParsedCertificate::try_from(leaf)?;
        if roots.contains(leaf) {
            // kubectl accepts a server whose own certificate is given as the CA; path building would not.
            let (_, pinned) = X509Certificate::from_der(leaf).map_err(|_| CertificateError::BadEncoding)?;
            pinned.validity().is_valid().then_some(()).ok_or(CertificateError::Expired)?;
        } else {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            let algorithms = PROVIDER.signature_verification_algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, &store, intermediates, now, algorithms)?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
