//! The daemon's own certificate authority.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, api::PostParams};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::sign::CertifiedKey;
use time::OffsetDateTime;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::hub::{Hub, call};

const CA_NAME: &str = "flagship serving CA";
const CA_LIFETIME: Duration = Duration::from_hours(24 * 3650);
/// Certificates start in the past, for clients whose clocks lag.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

pub struct Authority {
    certificate_pem: String,
    key: KeyPair,
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        Self::self_signed(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?, CA_LIFETIME)
    }

    fn self_signed(key: KeyPair, lifetime: Duration) -> anyhow::Result<Self> {
        let mut params = params(CA_NAME, Vec::new(), lifetime)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok(Self { certificate_pem: params.self_signed(&key)?.pem(), key })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    /// Issues a serving certificate. Its key never leaves this process.
    pub fn issue(&self, names: &[String], lifetime: Duration) -> anyhow::Result<Arc<CertifiedKey>> {
        let mut params = params("flagship", names.to_vec(), lifetime)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = params.signed_by(&key, &Issuer::from_ca_cert_pem(&self.certificate_pem, &self.key)?)?;
        Ok(super::key_pair(certificate.pem().as_bytes(), key.serialize_pem().as_bytes())?)
    }

    /// Reads the CA that all replicas share from the Secret `name`, creating or renewing it as needed. Of replicas
    /// that race, one wins and the others fail, to read the winner's on their next try.
    pub async fn shared(hub: &Hub, name: &str) -> anyhow::Result<Self> {
        let secrets = Api::<Secret>::namespaced(hub.client.clone(), &hub.namespace);
        let Some(mut secret) = call(secrets.get_opt(name)).await? else {
            let authority = Self::generate()?;
            let mut secret = Secret { type_: Some("kubernetes.io/tls".to_owned()), ..Secret::default() };
            secret.metadata.name = Some(name.to_owned());
            secret.data = Some(authority.secret_data());
            call(secrets.create(&PostParams::default(), &secret)).await?;
            return Ok(authority);
        };
        let stored = Self::from_secret(&secret).context("restore it, or delete it to start a new CA")?;
        if !stored.is_due_for_renewal() {
            return Ok(stored);
        }
        let renewed = stored.renewed()?;
        secret.data.get_or_insert_default().extend(renewed.secret_data());
        call(secrets.replace(name, &PostParams::default(), &secret)).await?;
        Ok(renewed)
    }

    /// The same name and key with new dates, so that clients which hold the old certificate go on trusting us.
    fn renewed(self) -> anyhow::Result<Self> {
        Self::self_signed(self.key, CA_LIFETIME)
    }

    /// A CA that somebody else put in the Secret is theirs to renew.
    fn is_due_for_renewal(&self) -> bool {
        let chain = super::certificates(self.certificate_pem.as_bytes()).unwrap_or_default();
        chain.first().and_then(|der| X509Certificate::from_der(der).ok()).is_some_and(|(_, certificate)| {
            certificate.subject().iter_common_name().any(|name| name.as_str() == Ok(CA_NAME))
                && certificate.validity().not_after.to_datetime() < OffsetDateTime::now_utc() + CA_LIFETIME / 3
        })
    }

    fn from_secret(secret: &Secret) -> anyhow::Result<Self> {
        let text = |key: &str| {
            let value = secret.data.as_ref().and_then(|data| data.get(key));
            value.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).with_context(|| format!("it lacks {key}"))
        };
        let (certificate_pem, key_pem) = (text("tls.crt")?, text("tls.key")?);
        super::key_pair(certificate_pem.as_bytes(), key_pem.as_bytes())?;
        Ok(Self { certificate_pem, key: KeyPair::from_pem(&key_pem).map_err(|_| super::PemError::Key)? })
    }

    fn secret_data(&self) -> BTreeMap<String, ByteString> {
        let certificate = &self.certificate_pem;
        [("ca.crt", certificate.clone()), ("tls.crt", certificate.clone()), ("tls.key", self.key.serialize_pem())]
            .map(|(key, pem)| (key.to_owned(), ByteString(pem.into_bytes())))
            .into()
    }
}

fn params(common_name: &str, names: Vec<String>, lifetime: Duration) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - CLOCK_SKEW;
    params.not_after = OffsetDateTime::now_utc() + lifetime;
    Ok(params)
}

#[cfg(test)]
mod tests {
    use rustls::{
        RootCertStore,
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::UnixTime,
    };

    use super::*;

    #[test]
    fn an_ageing_ca_is_renewed_without_breaking_clients_of_the_old_certificate() {
        let old =
            Authority::self_signed(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(), CA_LIFETIME / 4)
                .unwrap();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(crate::tls::certificates(old.certificate_pem().as_bytes()).unwrap());
        assert!(old.is_due_for_renewal());

        let renewed = old.renewed().unwrap();
        assert!(!renewed.is_due_for_renewal());
        let leaf = renewed.issue(&["fleet.example".to_owned()], Duration::from_secs(60)).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), crate::tls::PROVIDER.clone());
        let name = "fleet.example".try_into().unwrap();
        verifier.build().unwrap().verify_server_cert(&leaf.cert[0], &[], &name, &[], UnixTime::now()).unwrap();
    }
}
