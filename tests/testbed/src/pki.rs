use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer};

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct KeyPair {
    pub certificate: String,
    pub key: String,
}

impl KeyPair {
    /// SHA-256 of the certificate, in upper-case hex.
    pub fn fingerprint(&self) -> String {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.der().0[0]);
        digest.as_ref().iter().map(|byte| format!("{byte:02X}")).collect()
    }

    /// Writes `NAME.crt` and `NAME.key`.
    pub fn write(&self, directory: &Path, name: &str) -> (PathBuf, PathBuf) {
        let paths = (directory.join(format!("{name}.crt")), directory.join(format!("{name}.key")));
        std::fs::write(&paths.0, &self.certificate).and_then(|()| std::fs::write(&paths.1, &self.key)).unwrap();
        paths
    }
}

#[derive(Clone)]
pub struct Ca(pub KeyPair);

impl Ca {
    pub fn new(name: &str) -> Self {
        let (mut params, key) =
            (CertificateParams::default(), rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(KeyPair { certificate: params.self_signed(&key).unwrap().pem(), key: key.serialize_pem() })
    }

    pub fn pem(&self) -> &str {
        &self.0.certificate
    }

    pub fn server(&self, names: &[&str]) -> KeyPair {
        let params = CertificateParams::new(names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>()).unwrap();
        self.issue(params, ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn client(&self, user: &str, group: &str) -> KeyPair {
        self.issue(subject(user, group), ExtendedKeyUsagePurpose::ClientAuth)
    }

    pub fn client_with_uri(&self, uri: &str) -> KeyPair {
        let mut params = CertificateParams::default();
        params.distinguished_name = rcgen::DistinguishedName::new();
        params.subject_alt_names = vec![rcgen::SanType::URI(uri.try_into().unwrap())];
        self.issue(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    pub fn expired_client(&self, user: &str, group: &str) -> KeyPair {
        let mut params = subject(user, group);
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        self.issue(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> KeyPair {
        params.extended_key_usages = vec![usage];
        let issuer = Issuer::from_ca_cert_pem(self.pem(), rcgen::KeyPair::from_pem(&self.0.key).unwrap()).unwrap();
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        KeyPair { certificate: params.signed_by(&key, &issuer).unwrap().pem(), key: key.serialize_pem() }
    }
}

fn subject(user: &str, group: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, user);
    params.distinguished_name.push(DnType::OrganizationName, group);
    params
}

pub fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}
