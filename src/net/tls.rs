//! TLS without I/O: reading and writing PEM, and deciding whom to trust.

mod client;
mod peer;
mod signature;

use std::sync::{Arc, LazyLock};

pub use client::{Trust, client_config};
pub use peer::{ClientCa, PeerCertificate, ProvesPossession};
use rustls::{
    CertificateError,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::{
    prelude::{FromDer, X509Certificate},
    public_key::PublicKey,
};

use crate::util::{digest::sha256, text::decode_lossy};

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

/// Messages never quote the input, which may be a private key.
#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("no valid PEM certificate (-----BEGIN CERTIFICATE-----) found")]
    Certificate,
    #[error("no unencrypted PEM private key of a supported type (RSA, ECDSA or Ed25519) found")]
    Key,
    #[error("its RSA key has under 2048 bits, which is too weak to be used; have one issued for a longer key")]
    WeakKey,
    #[error("the private key does not belong to the first certificate")]
    Mismatch,
}

/// Every certificate in `pem`, of which there must be at least one.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    match CertificateDer::pem_slice_iter(decode_lossy(pem).as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() && all.iter().all(|der| X509Certificate::from_der(der).is_ok()) => Ok(all),
        _ => Err(PemError::Certificate),
    }
}

/// The certificates of a CA bundle. As in Go, a damaged one is passed over, which can only trust fewer servers.
pub fn bundle(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    const BEGIN: &str = "-----BEGIN ";
    let text = decode_lossy(pem);
    let blocks = text.split(BEGIN).filter_map(|block| certificates(format!("{BEGIN}{block}").as_bytes()).ok());
    Some(blocks.flatten().collect::<Vec<_>>()).filter(|all| !all.is_empty()).ok_or(PemError::Certificate)
}

/// Why a certificate was refused, and what to do, as the rest of a sentence about it. The library's own text may have
/// the current time in it, which would rewrite a status at every probe.
pub fn explain(problem: &CertificateError) -> String {
    let (cause, remedy) = match problem {
        CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
            ("it has expired".into(), "have it renewed")
        }
        CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => {
            ("it is not valid yet".into(), "check the clocks")
        }
        CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. } => {
            ("its extended key usage lacks this use".into(), "have it issued with serverAuth or clientAuth")
        }
        CertificateError::Other(other) => match other.0.downcast_ref() {
            Some(webpki::Error::CaUsedAsEndEntity) => ("it is marked as a CA".into(), "have it issued with CA:FALSE"),
            Some(webpki::Error::UnsupportedCertVersion) => {
                ("it is X.509 v1".into(), "have it issued as v3, with an extension such as subjectAltName")
            }
            _ => (other.to_string(), "have it issued as RFC 5280 says"),
        },
        other => (other.to_string(), "check the CA and server name"),
    };
    format!("fails verification ({cause}); {remedy}")
}

pub fn to_pem(certificates: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let blocks: Vec<_> = certificates.into_iter().map(|der| pem::Pem::new("CERTIFICATE", der.as_ref())).collect();
    pem::encode_many_config(&blocks, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

/// When a certificate becomes valid.
pub fn not_before(certificate: &[u8]) -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_second(X509Certificate::from_der(certificate).ok()?.1.validity().not_before.timestamp()).ok()
}

/// When a certificate ends.
pub fn expiry(certificate: &[u8]) -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_second(X509Certificate::from_der(certificate).ok()?.1.validity().not_after.timestamp()).ok()
}

/// The SHA-256 of a certificate's public key, which stays the same when the certificate is renewed.
pub fn fingerprint(certificate: &[u8]) -> Option<String> {
    Some(sha256(X509Certificate::from_der(certificate).ok()?.1.public_key().raw))
}

pub fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// A certificate chain and the key that belongs to it.
pub fn key_pair(chain_pem: &[u8], key_pem: &[u8]) -> Result<Arc<CertifiedKey>, PemError> {
    let chain = certificates(chain_pem)?;
    let (_, leaf) = X509Certificate::from_der(&chain[0]).map_err(|_| PemError::Certificate)?;
    if matches!(leaf.public_key().parsed(), Ok(PublicKey::RSA(key)) if key.key_size() < 2048) {
        return Err(PemError::WeakKey);
    }
    // As in Go, the key's own form counts and not its label.
    let labelled = PrivateKeyDer::from_pem_slice(decode_lossy(key_pem).as_bytes()).map_err(|_| PemError::Key)?;
    let key = PrivateKeyDer::try_from(labelled.secret_der().to_vec()).map_err(|_| PemError::Key)?;
    let key = PROVIDER.key_provider.load_private_key(key).map_err(|_| PemError::Key)?;
    // rustls's own comparison refuses the X.509 v1 certificates that Kubernetes accepts from clients.
    if key.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
        return Err(PemError::Mismatch);
    }
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}
