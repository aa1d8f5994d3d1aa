//! Client certificates.
//!
//! As in the Kubernetes API server, the handshake only proves that the client holds the certificate's key. Whether
//! the certificate is trusted is decided for each request: CAs change and certificates expire while connections stay
//! open, and a caller with a stray certificate may still have a good token.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use x509_parser::{
    objects::{oid_registry, oid2abbrev},
    oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA},
    prelude::{FromDer, GeneralName, X509Certificate, X509Name},
    x509::{AttributeTypeAndValue, X509Version},
};

use super::{
    PROVIDER,
    signature::{verify_tls12, verify_tls13},
};

/// What a verified client certificate says.
#[derive(Clone, Debug)]
pub struct PeerCertificate {
    pub common_name: String,
    /// In the form of RFC 2253.
    pub subject: String,
    pub uris: Vec<String>,
    pub organizations: Vec<String>,
    pub expires: jiff::Timestamp,
}

/// The authorities that vouch for one kind of client.
pub struct ClientCa {
    roots: Vec<CertificateDer<'static>>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl ClientCa {
    pub fn from_pem(pem: &[u8]) -> anyhow::Result<Self> {
        let roots = super::certificates(pem)?;
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let verifier = WebPkiClientVerifier::builder_with_provider(store.into(), PROVIDER.clone()).build()?;
        Ok(Self { roots, verifier })
    }

    pub fn verify(&self, chain: &[CertificateDer<'_>]) -> Option<PeerCertificate> {
        self.check(chain).ok()
    }

    /// Like [`verify`](Self::verify), with the reason for a refusal.
    pub fn check(&self, chain: &[CertificateDer<'_>]) -> Result<PeerCertificate, CertificateError> {
        let (der, intermediates) = chain.split_first().ok_or(CertificateError::BadEncoding)?;
        let (_, leaf) = X509Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
        // `openssl x509 -req` makes these and Kubernetes accepts them. They have no extensions to check.
        if leaf.version() == X509Version::V1 && self.roots.iter().any(|root| signed(root, &leaf)) {
            leaf.validity().is_valid().then_some(()).ok_or(CertificateError::Expired)?;
        } else {
            self.verifier.verify_client_cert(der, intermediates, UnixTime::now()).map_err(|error| match error {
                Error::InvalidCertificate(problem) => problem,
                _ => CertificateError::BadEncoding,
            })?;
        }
        PeerCertificate::read(&leaf).ok_or(CertificateError::BadEncoding)
    }
}

impl PeerCertificate {
    fn read(leaf: &X509Certificate<'_>) -> Option<Self> {
        let text = |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().ok().map(str::to_owned);
        Some(Self {
            // Go reads the last of several common names, and the hub's reading is the one that counts.
            common_name: leaf.subject().iter_common_name().last().map_or(Some(String::new()), text)?,
            subject: rfc2253(leaf.subject()),
            uris: uris(leaf),
            organizations: leaf.subject().iter_organization().map(text).collect::<Option<_>>()?,
            expires: jiff::Timestamp::from_second(leaf.validity().not_after.timestamp()).ok()?,
        })
    }
}

/// The last part comes first, and a value cannot pass for further parts.
fn rfc2253(name: &X509Name<'_>) -> String {
    let part = |attribute: &AttributeTypeAndValue<'_>| {
        let oid = attribute.attr_type();
        let mut part = oid2abbrev(oid, oid_registry()).map_or_else(|_| oid.to_id_string(), str::to_owned) + "=";
        for letter in attribute.as_str().unwrap_or_default().chars() {
            part.extend(r#",+"\<>;="#.contains(letter).then_some('\\').into_iter().chain([letter]));
        }
        part
    };
    let mut parts: Vec<String> = name.iter_attributes().map(part).collect();
    parts.reverse();
    parts.join(",")
}

fn uris(certificate: &X509Certificate<'_>) -> Vec<String> {
    let names = certificate.subject_alternative_name().ok().flatten().map(|extension| &extension.value.general_names);
    let uri = |name: &GeneralName<'_>| if let GeneralName::URI(uri) = name { Some((*uri).to_owned()) } else { None };
    names.into_iter().flatten().filter_map(uri).collect()
}

fn signed(root: &CertificateDer<'_>, leaf: &X509Certificate<'_>) -> bool {
    // x509-parser would verify these, which Kubernetes refuses.
    let is_sha1 = [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&leaf.signature_algorithm.algorithm);
    !is_sha1
        && X509Certificate::from_der(root).is_ok_and(|(_, root)| {
            root.validity().is_valid()
                && root.subject() == leaf.issuer()
                && leaf.verify_signature(Some(root.public_key())).is_ok()
        })
}

#[derive(Debug)]
pub struct ProvesPossession;

impl ClientCertVerifier for ProvesPossession {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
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

#[test]
fn a_certificate_without_extensions_is_refused_if_it_is_signed_with_sha1() {
    let directory = tempfile::tempdir().unwrap();
    let openssl = |arguments: &str| {
        let mut command = std::process::Command::new("openssl");
        command.args(arguments.split(' ')).current_dir(&directory).output().unwrap().stdout
    };
    openssl("req -x509 -newkey rsa:2048 -nodes -keyout key -subj /CN=ca -out ca");
    openssl("req -new -key key -subj /CN=ann -out request");
    let authority = ClientCa::from_pem(&openssl("x509 -in ca")).unwrap();
    let is_accepted = |digest: &str| {
        let leaf = openssl(&format!("x509 -req -in request -CA ca -CAkey key -{digest}"));
        authority.verify(&super::certificates(&leaf).unwrap()).is_some()
    };
    assert_eq!(["sha256", "sha1"].map(is_accepted), [true, false]);
}
