//! One of the daemon's own certificate authorities, and its form in a Secret. No I/O happens here.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    SubjectPublicKeyInfo,
};
use rustls::sign::CertifiedKey;
use serde_json::Value;
use time::OffsetDateTime;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{
    api::{installation::TrustBundle, keys::CA_ROTATION},
    k8s::object::{Object, ObjectExt, set},
    net::{
        tls,
        tls::{ClientCa, Trust, certificates, fingerprint, new_key, to_pem},
    },
    util::text::decode_lossy,
};

const CA_LIFETIME: Duration = Duration::from_hours(24 * 3650);
/// How far in the past certificates start, for clients whose clocks lag.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Server,
    ServerAndClient,
}

/// The stages of replacing a CA, in order.
#[derive(strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum Rotation {
    /// A new CA is made and trusted, and the old one still issues.
    Trust,
    /// The new CA issues, and the old one is still trusted.
    Issue,
    /// The old CA is no longer trusted.
    Retire,
}

/// A CA with its key.
pub struct Authority {
    certificate_pem: String,
    key: KeyPair,
    /// Every certificate to trust, which during a rotation is more than the issuer's.
    bundle_pem: String,
    pub clients: ClientCa,
}

impl Authority {
    pub fn generate(purpose: &str) -> anyhow::Result<Self> {
        let key = new_key()?;
        let certificate = self_signed(purpose, &key, CA_LIFETIME)?;
        Self::new(certificate.clone(), key, certificate)
    }

    fn new(certificate_pem: String, key: KeyPair, bundle_pem: String) -> anyhow::Result<Self> {
        Ok(Self { clients: ClientCa::from_pem(bundle_pem.as_bytes())?, certificate_pem, key, bundle_pem })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    pub fn bundle_pem(&self) -> &str {
        &self.bundle_pem
    }

    pub fn trust_bundle(&self) -> TrustBundle {
        let issuer = certificates(self.certificate_pem.as_bytes()).unwrap_or_default();
        TrustBundle { ca: self.bundle_pem.clone(), fingerprint: issuer.first().and_then(|der| fingerprint(der)) }
    }

    pub fn trust(&self) -> Trust {
        Trust::Roots(certificates(self.bundle_pem.as_bytes()).unwrap_or_default())
    }

    /// A serving certificate, whose key never leaves this process. The chain ends with the CA, for clients that know
    /// only its fingerprint.
    pub fn issue(&self, names: &[String], lifetime: Duration, usage: Usage) -> anyhow::Result<Arc<CertifiedKey>> {
        let key = new_key()?;
        let mut params = params("flagship", names.to_vec(), lifetime)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.extended_key_usages.extend((usage != Usage::Server).then_some(ExtendedKeyUsagePurpose::ClientAuth));
        let chain = self.sign(params, &key)? + &self.certificate_pem;
        Ok(tls::key_pair(chain.as_bytes(), key.serialize_pem().as_bytes())?)
    }

    /// A client certificate, as PEM. Nothing in it but the key is the client's choice.
    pub fn certify(
        &self,
        public_key: &SubjectPublicKeyInfo,
        name: &str,
        organization: &str,
        lifetime: Duration,
    ) -> anyhow::Result<String> {
        let mut params = params(name, Vec::new(), lifetime)?;
        params.distinguished_name.push(DnType::OrganizationName, organization);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.sign(params, public_key)
    }

    fn sign(&self, mut params: CertificateParams, key: &impl rcgen::PublicKeyData) -> anyhow::Result<String> {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.use_authority_key_identifier_extension = true;
        // rcgen would derive it from the key, and so repeat it.
        params.serial_number = Some(fastrand::u64(1..1 << 63).into());
        Ok(params.signed_by(key, &Issuer::from_ca_cert_pem(&self.certificate_pem, &self.key)?)?.pem())
    }

    pub fn from_secret(secret: &Object) -> anyhow::Result<Self> {
        let (certificate, key) = pair_in(secret, "tls")?;
        let bundle = with_certificate(&text(secret, "ca.crt").unwrap_or_default(), &certificate);
        Self::new(certificate, key, bundle)
    }
}

/// Makes the CA if the Secret is blank, renews it when it ages, and takes the rotation to the stage that is asked for.
/// Doing so twice changes nothing more.
pub fn reconcile_ca_secret(secret: &mut Object, purpose: &str) -> anyhow::Result<()> {
    if secret.data["data"].is_null() {
        set(&mut secret.data, &["type"], "kubernetes.io/tls");
        let key = new_key()?;
        store_pair(secret, "tls", &self_signed(purpose, &key, CA_LIFETIME)?, &key);
    }
    let (certificate, key) = pair_in(secret, "tls")?;
    if is_due_for_renewal(&certificate, purpose) {
        // The same name and key with new dates, so that clients which hold the old certificate go on trusting us.
        store_pair(secret, "tls", &self_signed(purpose, &key, CA_LIFETIME)?, &key);
    }
    let stage = secret.annotation(CA_ROTATION).map(str::parse).transpose();
    let stage = stage.map_err(|_| anyhow!("the annotation {CA_ROTATION} must be trust, issue or retire"))?;
    match (stage, secret.secret("next.crt").is_some()) {
        (Some(Rotation::Trust), false) => {
            let key = new_key()?;
            store_pair(secret, "next", &self_signed(purpose, &key, CA_LIFETIME)?, &key);
        }
        (Some(Rotation::Issue), true) => {
            let (certificate, key) = pair_in(secret, "next")?;
            store_pair(secret, "tls", &certificate, &key);
            for key in ["next.crt", "next.key"] {
                set(&mut secret.data, &["data", key], Value::Null);
            }
        }
        (Some(Rotation::Retire), false) => secret.set_secret("ca.crt", text(secret, "tls.crt")?),
        (Some(Rotation::Retire), true) => {
            anyhow::bail!("the new CA issues nothing yet; set {CA_ROTATION} to issue before retire")
        }
        (None | Some(Rotation::Trust | Rotation::Issue), _) => {}
    }
    Ok(())
}

fn text(secret: &Object, key: &str) -> anyhow::Result<String> {
    Ok(decode_lossy(&secret.secret(key).with_context(|| format!("it lacks {key}"))?).into_owned())
}

fn pair_in(secret: &Object, stem: &str) -> anyhow::Result<(String, KeyPair)> {
    let certificate = text(secret, &format!("{stem}.crt"))?;
    let key = text(secret, &format!("{stem}.key"))?;
    tls::key_pair(certificate.as_bytes(), key.as_bytes())?;
    Ok((certificate, KeyPair::from_pem(&key).map_err(|_| tls::PemError::Key)?))
}

fn store_pair(secret: &mut Object, stem: &str, certificate: &str, key: &KeyPair) {
    secret.set_secret(&format!("{stem}.crt"), certificate);
    secret.set_secret(&format!("{stem}.key"), key.serialize_pem());
    secret.set_secret("ca.crt", with_certificate(&text(secret, "ca.crt").unwrap_or_default(), certificate));
}

/// The bundle with `certificate` at its end, in place of any other for the same key.
fn with_certificate(bundle: &str, certificate: &str) -> String {
    let [mut all, added] = [bundle, certificate].map(|pem| certificates(pem.as_bytes()).unwrap_or_default());
    if let Some(added) = added.into_iter().next().filter(|added| !all.contains(added)) {
        all.retain(|held| fingerprint(held) != fingerprint(&added));
        all.push(added);
    }
    to_pem(all)
}

fn common_name(purpose: &str) -> String {
    format!("flagship {purpose} CA")
}

/// Whether our CA is in the last third of its life. One that somebody else put in the Secret is theirs to renew.
fn is_due_for_renewal(certificate: &str, purpose: &str) -> bool {
    let chain = certificates(certificate.as_bytes()).unwrap_or_default();
    chain.first().and_then(|der| X509Certificate::from_der(der).ok()).is_some_and(|(_, certificate)| {
        certificate.subject().iter_common_name().any(|name| name.as_str() == Ok(&common_name(purpose)))
            && certificate.validity().not_after.to_datetime() < OffsetDateTime::now_utc() + CA_LIFETIME / 3
    })
}

fn self_signed(purpose: &str, key: &KeyPair, lifetime: Duration) -> anyhow::Result<String> {
    let mut params = params(&common_name(purpose), Vec::new(), lifetime)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    Ok(params.self_signed(key)?.pem())
}

fn params(common_name: &str, names: Vec<String>, lifetime: Duration) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - CLOCK_SKEW;
    params.not_after = OffsetDateTime::now_utc() + lifetime;
    Ok(params)
}

/// When one of our own certificates was issued, and when it ends.
pub fn issued_and_expiry(certificate: &[u8]) -> Option<(jiff::Timestamp, jiff::Timestamp)> {
    Some((tls::not_before(certificate)?.checked_add(CLOCK_SKEW).ok()?, tls::expiry(certificate)?))
}

#[cfg(test)]
mod tests {
    use rustls::{client::danger::ServerCertVerifier, pki_types::UnixTime};

    use super::*;
    use crate::k8s::object::Key;

    fn trusts(trust: &Trust, issuer: &Authority) -> bool {
        let leaf = issuer.issue(&["fleet.example".to_owned()], Duration::from_secs(60), Usage::Server).unwrap();
        let name = "fleet.example".try_into().unwrap();
        trust.verify_server_cert(&leaf.cert[0], &leaf.cert[1..], &name, &[], UnixTime::now()).is_ok()
    }

    fn reconciled(secret: &mut Object, stage: Option<&str>) -> Authority {
        secret.set_annotation(CA_ROTATION, stage);
        reconcile_ca_secret(secret, "test").unwrap();
        let once = secret.clone();
        reconcile_ca_secret(secret, "test").unwrap();
        assert!(*secret == once);
        Authority::from_secret(secret).unwrap()
    }

    #[test]
    fn an_ageing_ca_is_renewed_without_breaking_clients_of_the_old_certificate() {
        let mut secret = Key::new("a", "b").blank();
        let key = new_key().unwrap();
        store_pair(&mut secret, "tls", &self_signed("test", &key, CA_LIFETIME / 4).unwrap(), &key);
        let old = Authority::from_secret(&secret).unwrap();
        let renewed = reconciled(&mut secret, None);
        assert!(renewed.certificate_pem != old.certificate_pem && renewed.bundle_pem == renewed.certificate_pem);
        assert!(trusts(&old.trust(), &renewed));
    }

    #[test]
    fn each_stage_of_a_rotation_trusts_its_neighbours() {
        let mut secret = Key::new("a", "b").blank();
        let stages = [None, Some("trust"), Some("issue"), Some("retire")].map(|stage| reconciled(&mut secret, stage));
        for pair in stages.windows(2) {
            assert!(trusts(&pair[0].trust(), &pair[1]) && trusts(&pair[1].trust(), &pair[0]));
        }
        assert!(!trusts(&stages[3].trust(), &stages[0]) && !trusts(&stages[0].trust(), &stages[3]));
    }

    #[test]
    fn a_fingerprint_vouches_only_for_what_its_key_signed() {
        let [ours, other] = ["a", "a"].map(|purpose| Authority::generate(purpose).unwrap());
        let ca = certificates(ours.certificate_pem.as_bytes()).unwrap();
        let pinned = Trust::Pinned(fingerprint(&ca[0]).unwrap());
        assert!(trusts(&pinned, &ours) && !trusts(&pinned, &other));

        let forged = other.issue(&["fleet.example".to_owned()], Duration::from_secs(60), Usage::Server).unwrap();
        let name = "fleet.example".try_into().unwrap();
        assert!(pinned.verify_server_cert(&forged.cert[0], &ca, &name, &[], UnixTime::now()).is_err());
    }
}
