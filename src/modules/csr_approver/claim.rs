//! What a request claims, if it is one that a kubelet would make for itself. No I/O happens here.
//!
//! The signer parses the request again, so anything that two parsers could read differently is refused.

use std::net::IpAddr;

use aws_lc_rs::signature;
use base64::{Engine, prelude::BASE64_STANDARD};
use x509_parser::{
    asn1_rs::Any,
    certification_request::X509CertificationRequest,
    oid_registry::{
        OID_NIST_EC_P521, OID_PKCS9_EXTENSION_REQUEST, OID_SIG_ECDSA_WITH_SHA256, OID_SIG_ECDSA_WITH_SHA384,
        OID_SIG_ECDSA_WITH_SHA512, OID_SIG_ED25519, OID_X509_EXT_SUBJECT_ALT_NAME,
    },
    prelude::{FromDer, GeneralName, ParsedCriAttribute, ParsedExtension},
    public_key::PublicKey,
    x509::{AttributeTypeAndValue, SubjectPublicKeyInfo, X509Name},
};

use super::rejection::{MismatchReason, Rejection};
use crate::{
    api::is_dns_name,
    k8s::object::{Object, ObjectExt},
    util::text::truncate,
};

pub const SIGNER: &str = "kubernetes.io/kubelet-serving";
const NODES: &str = "system:nodes";
const MAX_REQUEST_BYTES: usize = 64 << 10;
const MAX_NAMES: usize = 256;
const MAX_MESSAGE_BYTES: usize = 400;

/// The node that made a request, and the names and addresses that it asks for.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    pub node: String,
    /// The DNS names, in [`canonical`] form.
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
}

/// A DNS name as it is compared: in lower case and without a trailing dot.
pub fn canonical(name: &str) -> String {
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

/// Rejects a request unless `holds`. The message is cut short, since it quotes the request.
fn check(holds: bool, reason: MismatchReason, message: impl FnOnce() -> String) -> Result<(), Rejection> {
    if holds { Ok(()) } else { Err(mismatch(reason, &message())) }
}

fn mismatch(reason: MismatchReason, message: &str) -> Rejection {
    Rejection::mismatch(reason, truncate(message, MAX_MESSAGE_BYTES))
}

fn malformed() -> Rejection {
    mismatch(MismatchReason::MalformedRequest, "spec.request is not one well-formed, self-signed certificate request")
}

impl Claim {
    /// Reads a CertificateSigningRequest, which may ask for a lifetime of at most `max_seconds`.
    pub fn read(request: &Object, max_seconds: u64) -> Result<Self, Rejection> {
        let user = request.text("/spec/username");
        let node = user.strip_prefix("system:node:").unwrap_or_default();
        let is_node = is_dns_name(node) && request.list("/spec/groups").iter().any(|group| group == NODES);
        check(is_node, MismatchReason::NotANode, || {
            format!("the requester {user:?} is not a node in the group {NODES}")
        })?;
        check_usages(request)?;
        let seconds = request.data["spec"]["expirationSeconds"].as_u64().unwrap_or_default();
        check(seconds <= max_seconds, MismatchReason::TooLongLived, || {
            format!("expirationSeconds {seconds} is over the limit of {max_seconds}")
        })?;

        let der = only_pem_block(request.text("/spec/request")).ok_or_else(malformed)?;
        let Ok(([], parsed)) = X509CertificationRequest::from_der(&der) else { return Err(malformed()) };
        check(is_strong(&parsed.certification_request_info.subject_pki), MismatchReason::WeakKey, || {
            "the key is not RSA of 2048 bits or more, ECDSA of 256 or more, or Ed25519".to_owned()
        })?;
        is_self_signed(&parsed).then_some(()).ok_or_else(malformed)?;
        check_subject(&parsed.certification_request_info.subject, user)?;

        let mut claim = Self { node: node.to_owned(), ..Self::default() };
        for name in alternative_names(&parsed).ok_or_else(malformed)? {
            match name {
                GeneralName::DNSName(name) => claim.names.push(canonical(name)),
                GeneralName::IPAddress(bytes) => claim.addresses.push(address(bytes).ok_or_else(malformed)?),
                other => {
                    let message = format!("{other} is neither a DNS name nor an IP address");
                    return Err(mismatch(MismatchReason::WrongNameKind, &message));
                }
            }
        }
        let count = claim.names.len() + claim.addresses.len();
        check((1..=MAX_NAMES).contains(&count), MismatchReason::WrongNameKind, || {
            format!("it has {count} names and addresses, not 1 to {MAX_NAMES}")
        })?;
        Ok(claim)
    }
}

fn check_usages(request: &Object) -> Result<(), Rejection> {
    let mut usages: Vec<_> = request.list("/spec/usages").iter().map(|usage| usage.as_str()).collect();
    usages.retain(|usage| *usage != Some("key encipherment"));
    usages.sort_unstable();
    check(usages == [Some("digital signature"), Some("server auth")], MismatchReason::WrongUsages, || {
        format!("the usages {} are not those of a server", request.data["spec"]["usages"])
    })
}

fn check_subject(subject: &X509Name<'_>, user: &str) -> Result<(), Rejection> {
    let is_only = |values: Vec<&AttributeTypeAndValue<'_>>, wanted| match values[..] {
        [only] => only.as_str() == Ok(wanted),
        _ => false,
    };
    let is_own = is_only(subject.iter_common_name().collect(), user)
        && is_only(subject.iter_organization().collect(), NODES)
        && count_attributes(subject.as_raw()) == Some(subject.iter_attributes().count());
    check(is_own, MismatchReason::WrongSubject, || {
        format!("the subject {:?} is not O={NODES}, CN={user}", subject.to_string())
    })
}

/// The DER in `spec.request`, if that is one PEM block and nothing else.
fn only_pem_block(encoded: &str) -> Option<Vec<u8>> {
    let bytes = BASE64_STANDARD.decode(encoded).ok().filter(|bytes| bytes.len() <= MAX_REQUEST_BYTES)?;
    let body = str::from_utf8(&bytes)
        .ok()?
        .trim()
        .strip_prefix("-----BEGIN CERTIFICATE REQUEST-----")?
        .strip_suffix("-----END CERTIFICATE REQUEST-----")?;
    BASE64_STANDARD.decode(body.split_ascii_whitespace().collect::<String>()).ok()
}

/// The number of attributes in a name. x509-parser stops in silence at a part that it cannot read, where the signer
/// reads on.
fn count_attributes(name: &[u8]) -> Option<usize> {
    fn elements(mut der: &[u8]) -> Option<Vec<&[u8]>> {
        let mut contents = Vec::new();
        while !der.is_empty() {
            let (rest, element) = Any::from_der(der).ok()?;
            contents.push(element.data);
            der = rest;
        }
        Some(contents)
    }
    elements(elements(name)?.first()?)?.into_iter().map(|part| Some(elements(part)?.len())).sum()
}

fn is_self_signed(request: &X509CertificationRequest<'_>) -> bool {
    let info = &request.certification_request_info;
    let curve = info.subject_pki.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
    if curve != Some(OID_NIST_EC_P521) {
        return request.verify_signature().is_ok();
    }
    // x509-parser does not know this curve.
    let algorithms = [
        (OID_SIG_ECDSA_WITH_SHA256, &signature::ECDSA_P521_SHA256_ASN1),
        (OID_SIG_ECDSA_WITH_SHA384, &signature::ECDSA_P521_SHA384_ASN1),
        (OID_SIG_ECDSA_WITH_SHA512, &signature::ECDSA_P521_SHA512_ASN1),
    ];
    algorithms.into_iter().filter(|(oid, _)| *oid == request.signature_algorithm.algorithm).any(|(_, algorithm)| {
        let key = signature::UnparsedPublicKey::new(algorithm, &info.subject_pki.subject_public_key.data);
        key.verify(info.raw, &request.signature_value.data).is_ok()
    })
}

fn is_strong(key: &SubjectPublicKeyInfo<'_>) -> bool {
    match key.parsed() {
        Ok(PublicKey::RSA(rsa)) => rsa.key_size() >= 2048,
        Ok(PublicKey::EC(point)) => point.key_size() >= 256,
        _ => key.algorithm.algorithm == OID_SIG_ED25519,
    }
}

/// The requested names. `None` if there could be some that this does not see, or if the request asks to be a CA.
fn alternative_names<'a>(request: &'a X509CertificationRequest<'a>) -> Option<&'a [GeneralName<'a>]> {
    let attributes: Vec<_> = request
        .certification_request_info
        .iter_attributes()
        .filter(|attribute| attribute.oid == OID_PKCS9_EXTENSION_REQUEST)
        .collect();
    let extensions = match attributes[..] {
        [] => return Some(&[]),
        [only] if let ParsedCriAttribute::ExtensionRequest(requested) = only.parsed_attribute() => {
            &requested.extensions
        }
        _ => return None,
    };
    let asks_to_be_a_ca = extensions.iter().any(|extension| {
        matches!(extension.parsed_extension(), ParsedExtension::BasicConstraints(constraints) if constraints.ca)
    });
    if asks_to_be_a_ca {
        return None;
    }
    let lists: Vec<_> = extensions.iter().filter(|extension| extension.oid == OID_X509_EXT_SUBJECT_ALT_NAME).collect();
    match lists[..] {
        [] => Some(&[]),
        [only] if let ParsedExtension::SubjectAlternativeName(names) = only.parsed_extension() => {
            Some(&names.general_names)
        }
        _ => None,
    }
}

/// An address as the signer writes it, which turns IPv4 in IPv6 form into plain IPv4.
fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
        .map(|address| address.to_canonical())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rcgen::{CertificateParams, CustomExtension, DistinguishedName, DnType, SanType};
    use serde_json::json;

    use super::*;
    use crate::{k8s::object::Key, modules::csr_approver::inventory::Machine};

    fn judge(change: impl FnOnce(&mut CertificateParams)) -> Result<(), &'static str> {
        let mut params = CertificateParams::new(["a", "A.example.", "10.0.0.5", "fd00::5"].map(String::from)).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, NODES);
        params.distinguished_name.push(DnType::CommonName, "system:node:a");
        change(&mut params);
        let pem = params.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem().unwrap();
        let spec = json!({
            "username": "system:node:a", "groups": [NODES], "usages": ["server auth", "digital signature"],
            "request": BASE64_STANDARD.encode(pem),
        });
        let addresses = ["10.0.0.5", "fd00::5"].map(|address| address.parse().unwrap()).into();
        let machine =
            Machine { title: "it".into(), names: vec!["a".into(), "a.example".into()], addresses, incomplete: None };
        Claim::read(&Key::new("", "csr").blank().data(json!({"spec": spec})), 600)
            .and_then(|claim| machine.vouches_for(&claim))
            .map_err(|rejection| rejection.reason())
    }

    #[test]
    fn what_the_signer_could_read_otherwise_is_refused() {
        assert_eq!(judge(|_| ()), Ok(()));
        let second_name = DnType::CustomDnType(vec![2, 5, 4, 3]);
        assert_eq!(judge(|params| params.distinguished_name.push(second_name, "system:node:b")), Err("WrongSubject"));
        let second_list = CustomExtension::from_oid_content(&[2, 5, 29, 17], b"\x30\x03\x82\x01b".to_vec());
        assert_eq!(judge(|params| params.custom_extensions.push(second_list)), Err("MalformedRequest"));
        assert_eq!(judge(|params| params.subject_alt_names.clear()), Err("WrongNameKind"));
    }

    #[test]
    fn an_attribute_behind_an_empty_part_is_counted() {
        let part = |letter| [&b"\x31\x0a\x30\x08\x06\x03\x55\x04\x03\x0c\x01"[..], &[letter]].concat();
        let name = [&b"\x30\x1a"[..], &part(b'a'), b"\x31\x00", &part(b'b')].concat();
        let (_, parsed) = X509Name::from_der(&name).unwrap();
        assert_eq!((parsed.iter_attributes().count(), count_attributes(&name)), (1, Some(2)));
        assert_ne!(count_attributes(parsed.as_raw()), Some(1));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn adding_any_foreign_name_to_a_good_request_spoils_it(
            name in "(\\*\\.|a\\.?|auth\\.)?(example|[a-z.\\x00 -]{0,3})(\\.com|\\.\\.)?",
            address in prop_oneof![any::<IpAddr>(), any::<u8>().prop_map(|last| IpAddr::from([10, 0, 0, last]))],
            kind in 0..4, at in 0..5usize,
        ) {
            prop_assume!(!["a", "a.", "a.example", "a.example."].contains(&&*name));
            prop_assume!(address.to_canonical() != IpAddr::from([10, 0, 0, 5]));
            let text = name.try_into().unwrap();
            let foreign = match kind {
                0 => SanType::DnsName(text),
                1 => SanType::URI(text),
                2 => SanType::Rfc822Name(text),
                _ => SanType::IpAddress(address),
            };
            prop_assert!(judge(|params| params.subject_alt_names.insert(at, foreign)).is_err());
        }
    }
}
