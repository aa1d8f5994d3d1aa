//! Giving agents their certificates.
//!
//! A certificate names its member and that member's enrolment id. Both are in the MemberCluster's spec, so a restored
//! hub knows its agents again, and a new member of an old name does not.

use std::{sync::Arc, time::Duration};

use futures::{Stream, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use rcgen::SubjectPublicKeyInfo;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{AuthError, ClientCertificates, GrpcPeer, require_synced};
use crate::{
    api::{Enrolment, MemberCluster},
    k8s::{
        error::CallError,
        hub::Hub,
        object::{Key, Object, set},
        object_api::ObjectApi,
        store::Decoded,
    },
    link::proto::flagship::{Authorities, CertifyRequest},
    modules::principal::{
        Config,
        directory::{self, Directory, MemberStore},
    },
    runtime::certificates::{
        authority::Authority,
        shared_ca::{CaUnavailable, SharedCa},
    },
    util::{digest, error::BoxError},
};

const CA_TIMEOUT: Duration = Duration::from_secs(5);

/// The two CAs that an enrolled agent depends on.
#[derive(Clone)]
pub struct EnrolmentCas {
    /// Signs the principal's certificate.
    pub serving: Arc<SharedCa>,
    /// Signs agents' certificates.
    pub agent: Arc<SharedCa>,
}

impl EnrolmentCas {
    /// Neither is made anew while a member depends on the old one, which a restore may be about to bring back.
    pub fn new(hub: &Hub, members: &MemberStore) -> Self {
        let ca = |purpose, depends: fn(&Enrolment) -> bool| {
            let members = members.clone();
            SharedCa::on_demand(purpose, hub, move || members.waiting_for().or_else(|| veto(&members, depends)))
        };
        Self { serving: ca("principal", |_| true), agent: ca("agent", |enrolment| enrolment.key_hash.is_some()) }
    }
}

/// Why a missing CA must not be made anew, if a member's enrolment `depends` on it. One that does not decode may.
fn veto(members: &MemberStore, depends: fn(&Enrolment) -> bool) -> Option<String> {
    let is_dependant = |member: &Decoded<MemberCluster>| match &member.0 {
        Ok(member) => directory::enrolment(member).is_some_and(depends),
        Err(_) => true,
    };
    let name = members.matching(is_dependant).first()?.name_any();
    Some(format!(
        "it is missing, and members such as {name} are enrolled with it; restore it, or remove \
         spec.agent.enrolment from them all and join them again"
    ))
}

/// Why a key is not certified. The message is shown to the caller.
#[derive(Debug, thiserror::Error)]
pub enum CertifyError {
    #[error(transparent)]
    Auth(#[from] AuthError),
    #[error("public_key is not a SubjectPublicKeyInfo of a supported type")]
    InvalidKey(#[source] rcgen::Error),
    #[error("the hub has no such enrolment; get a token with `flagship join --agent`")]
    UnknownEnrolment,
    #[error("the enrolment token has been used; get a new one with `flagship join --agent --rotate`")]
    TokenUsed,
    #[error("the enrolment token has expired; get a new one with `flagship join --agent`")]
    TokenExpired,
    #[error("the hub is waiting for {0}")]
    NoCa(CaUnavailable),
    #[error(transparent)]
    RecordKey(CallError),
    #[error("cannot sign: {0}")]
    Signing(#[source] BoxError),
}

impl From<CertifyError> for Status {
    fn from(error: CertifyError) -> Self {
        let code = match error {
            CertifyError::Auth(error) => return error.into(),
            CertifyError::InvalidKey(_) => Code::InvalidArgument,
            CertifyError::UnknownEnrolment | CertifyError::TokenUsed | CertifyError::TokenExpired => {
                Code::Unauthenticated
            }
            CertifyError::NoCa(_) | CertifyError::RecordKey(_) | CertifyError::Signing(_) => Code::Unavailable,
        };
        Self::new(code, error.to_string())
    }
}

/// Checks that a request may have its key certified. `is_holder` says that it came with the member's current
/// certificate.
fn authorize(
    enrolment: &Enrolment,
    request: &CertifyRequest,
    is_holder: bool,
    now: Timestamp,
) -> Result<(), CertifyError> {
    if enrolment.id != request.enrolment_id {
        Err(CertifyError::UnknownEnrolment)
    } else if is_holder || enrolment.key_hash == Some(digest::sha256(&request.public_key)) {
        Ok(())
    } else if enrolment.token_hash != digest::sha256(request.secret.as_bytes()) {
        Err(CertifyError::UnknownEnrolment)
    } else if enrolment.key_hash.is_some() {
        Err(CertifyError::TokenUsed)
    } else if !enrolment.expires.parse().is_ok_and(|expires: Timestamp| now < expires) {
        Err(CertifyError::TokenExpired)
    } else {
        Ok(())
    }
}

/// The enrolment of `member`, if that allows the request now.
fn authorizing_enrolment(
    member: Option<&MemberCluster>,
    request: &CertifyRequest,
    is_holder: bool,
) -> Result<Enrolment, CertifyError> {
    let member = member.filter(|member| directory::declared_agent(member).is_some());
    let enrolment = member.and_then(directory::enrolment).ok_or(CertifyError::UnknownEnrolment)?;
    authorize(enrolment, request, is_holder, Timestamp::now())?;
    Ok(enrolment.clone())
}

/// Issues agents' certificates, and tells agents when the CAs change.
pub struct Enroller {
    members: MemberStore,
    member_api: ObjectApi,
    directory: Arc<Directory>,
    certificates: Arc<ClientCertificates>,
    cas: EnrolmentCas,
    lifetime: Duration,
}

impl Enroller {
    pub fn new(
        config: &Config,
        hub: &Hub,
        members: &MemberStore,
        directory: &Arc<Directory>,
        certificates: &Arc<ClientCertificates>,
        cas: &EnrolmentCas,
    ) -> Self {
        Self {
            members: members.clone(),
            member_api: hub.member_cluster_api(),
            directory: directory.clone(),
            certificates: certificates.clone(),
            cas: cas.clone(),
            lifetime: config.agent_certificate_lifetime,
        }
    }

    /// Returns a certificate for the request's key, as PEM. The key is recorded first, so a request that is repeated
    /// after a crash succeeds again.
    pub async fn certify(&self, peer: &GrpcPeer, request: &CertifyRequest) -> Result<String, CertifyError> {
        require_synced(&self.directory)?;
        let public_key = SubjectPublicKeyInfo::from_der(&request.public_key).map_err(CertifyError::InvalidKey)?;
        let is_holder = self.certificates.check_enrolled(peer, &request.member).is_ok();
        // Before the CA is asked for, so that a stranger cannot have one made.
        self.cached_enrolment(request, is_holder)?;
        let authority = self.agent_ca().await?;
        self.record_key(request, is_holder).await.map_err(CertifyError::RecordKey)?;
        tracing::info!(agent = request.member, source = %peer.address.ip(), "issued an agent's certificate");
        let certificate = authority.certify(&public_key, &request.member, &request.enrolment_id, self.lifetime);
        certificate.map_err(|error| CertifyError::Signing(error.into()))
    }

    fn cached_enrolment(&self, request: &CertifyRequest, is_holder: bool) -> Result<Enrolment, CertifyError> {
        let member = self.directory.member(&request.member);
        authorizing_enrolment(member.as_ref().and_then(|member| member.0.as_ref().ok()), request, is_holder)
    }

    /// Sets the enrolment's `keyHash`, which uses its token up. Of two requests that race, the API server picks one.
    async fn record_key(&self, request: &CertifyRequest, is_holder: bool) -> Result<(), CallError> {
        let refused = |error: CertifyError| CallError::refused(error.to_string());
        let hash = digest::sha256(&request.public_key);
        // A key that is on record is certified again even while the hub's API server is away.
        if self.cached_enrolment(request, is_holder).map_err(refused)?.key_hash.as_ref() == Some(&hash) {
            return Ok(());
        }
        let with_key = |current: Option<&Object>| {
            let decoded = current.and_then(|object| object.clone().try_parse::<MemberCluster>().ok());
            authorizing_enrolment(decoded.as_ref(), request, is_holder).map_err(refused)?;
            let mut member = current.cloned();
            if let Some(member) = &mut member {
                set(&mut member.data, &["spec", "agent", "enrolment", "keyHash"], hash.as_str());
            }
            Ok(member)
        };
        if let Some(written) = self.member_api.write(&Key::new("", &request.member), with_key).await? {
            self.members.remember_write(&written);
        }
        Ok(())
    }

    async fn agent_ca(&self) -> Result<Arc<Authority>, CertifyError> {
        self.cas.agent.want();
        drop(timeout(CA_TIMEOUT, self.cas.agent.subscribe().wait_for(Result::is_ok)).await);
        self.cas.agent.current().map_err(CertifyError::NoCa)
    }

    /// The certificates of both CAs, now and after each change.
    pub fn authorities(&self) -> impl Stream<Item = Authorities> + use<> {
        let mut serving = self.cas.serving.subscribe();
        serving.mark_changed();
        stream::unfold((serving, self.cas.agent.subscribe()), |(mut serving, mut agent)| async {
            tokio::select! {
                changed = serving.changed() => changed.ok()?,
                changed = agent.changed() => changed.ok()?,
            }
            let now = Authorities {
                serving_bundle: serving.borrow_and_update().as_ref().map_or("", |ca| ca.bundle_pem()).to_owned(),
                agent_issuer: agent.borrow_and_update().as_ref().map_or("", |ca| ca.certificate_pem()).to_owned(),
            };
            Some((now, (serving, agent)))
        })
    }
}

#[test]
fn a_token_certifies_one_key_while_it_lasts_and_that_key_for_ever() {
    let token_hash = digest::sha256(b"secret");
    let expires = "2030-01-01T00:00:00Z".to_owned();
    let unused = Enrolment { id: "id".into(), token_hash, expires, key_hash: None };
    let used = Enrolment { key_hash: Some(digest::sha256(b"first")), ..unused.clone() };
    let allows = |enrolment, id: &str, secret: &str, key: &'static str, is_holder, year: u16| {
        let request = CertifyRequest {
            enrolment_id: id.into(),
            secret: secret.into(),
            public_key: key.into(),
            ..Default::default()
        };
        authorize(enrolment, &request, is_holder, format!("{year}-06-01T00:00:00Z").parse().unwrap()).is_ok()
    };
    assert!(allows(&unused, "id", "secret", "first", false, 2029));
    assert!(allows(&used, "id", "", "first", false, 2031) && allows(&used, "id", "", "second", true, 2031));
    assert!(
        !allows(&unused, "id", "secret", "first", false, 2031) && !allows(&unused, "id", "guess", "first", false, 2029)
    );
    assert!(
        !allows(&used, "id", "secret", "second", false, 2029) && !allows(&used, "old", "secret", "first", true, 2029)
    );
}
