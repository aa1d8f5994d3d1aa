//! Checking that a peer holds its certificate's key. Only the key is read, since rustls would refuse the X.509 v1
//! certificates that Kubernetes accepts. Whether the certificate is trusted is decided elsewhere.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, PeerMisbehaved, client::danger::HandshakeSignatureValid,
    crypto::verify_tls13_signature_with_raw_key, pki_types::SubjectPublicKeyInfoDer,
};
use webpki::RawPublicKeyEntity;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::PROVIDER;

pub fn verify_tls12(
    message: &[u8],
    certificate: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let schemes = PROVIDER.signature_verification_algorithms.mapping;
    let scheme = schemes.iter().find(|(scheme, _)| *scheme == signed.scheme);
    let (_, algorithms) = scheme.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    let key = public_key(certificate)?;
    let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
    // In TLS 1.2 a scheme does not name the curve, so it has several algorithms.
    let is_valid =
        algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok());
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

pub fn verify_tls13(
    message: &[u8],
    certificate: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let algorithms = &PROVIDER.signature_verification_algorithms;
    verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signed, algorithms)
}

fn public_key(certificate: &[u8]) -> Result<SubjectPublicKeyInfoDer<'_>, CertificateError> {
    let (_, parsed) = X509Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate.subject_pki.raw.into())
}
