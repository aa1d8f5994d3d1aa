//! Certificates: what the daemon serves, and whom it believes.

mod authority;
mod client;
mod peer;
mod serving;
mod shared;

use std::sync::{Arc, LazyLock};

pub use authority::{Authority, Usage};
pub use client::{Trust, client_config};
pub use peer::{ClientCa, PeerCertificate};
use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
pub use serving::{Config, ServingCertificate};
pub use shared::SharedCa;
use x509_parser::prelude::{FromDer, X509Certificate};

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

/// Messages never quote the input, which may be a private key.
#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("no valid PEM certificate (-----BEGIN CERTIFICATE-----) found")]
    Certificate,
    #[error("no unencrypted PEM private key of a supported type (RSA, ECDSA or Ed25519) found")]
    Key,
    #[error("the private key does not belong to the first certificate")]
    Mismatch,
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

/// Every certificate in `pem`, of which there must be at least one.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    match CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() && all.iter().all(|der| X509Certificate::from_der(der).is_ok()) => Ok(all),
        _ => Err(PemError::Certificate),
    }
}

pub fn to_pem(certificates: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let blocks: Vec<_> = certificates.into_iter().map(|der| pem::Pem::new("CERTIFICATE", der.as_ref())).collect();
    pem::encode_many_config(&blocks, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

/// When a certificate ends.
pub fn expiry(certificate: &[u8]) -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_second(X509Certificate::from_der(certificate).ok()?.1.validity().not_after.timestamp()).ok()
}

/// When one of our own certificates was issued, and when it ends.
pub fn issued_and_expiry(certificate: &[u8]) -> Option<(jiff::Timestamp, jiff::Timestamp)> {
    let starts = X509Certificate::from_der(certificate).ok()?.1.validity().not_before.timestamp();
    Some((jiff::Timestamp::from_second(starts).ok()?.checked_add(authority::CLOCK_SKEW).ok()?, expiry(certificate)?))
}

/// The SHA-256 of a certificate's public key, which stays the same when the certificate is renewed.
pub fn fingerprint(certificate: &[u8]) -> Option<String> {
    Some(sha256(X509Certificate::from_der(certificate).ok()?.1.public_key().raw))
}

/// In lower-case hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// 128 unguessable bits, in hex.
pub fn random_id() -> anyhow::Result<String> {
    let mut random = [0; 16];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| anyhow::anyhow!("the system has no source of randomness"))?;
    Ok(hex(&random))
}

pub fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// A certificate chain and the key that belongs to it.
pub fn key_pair(chain_pem: &[u8], key_pem: &[u8]) -> Result<Arc<CertifiedKey>, PemError> {
    let chain = certificates(chain_pem)?;
    let key = PrivateKeyDer::from_pem_slice(without_bom(key_pem)).map_err(|_| PemError::Key)?;
    let key = PROVIDER.key_provider.load_private_key(key).map_err(|_| PemError::Key)?;
    // rustls's own comparison refuses the X.509 v1 certificates that Kubernetes accepts from clients.
    let (_, leaf) = X509Certificate::from_der(&chain[0]).map_err(|_| PemError::Certificate)?;
    if key.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
        return Err(PemError::Mismatch);
    }
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}
