//! Giving agents their certificates, and knowing them by those.
//!
//! A certificate names its member and that member's enrolment id. Both are in the MemberCluster's spec, so a restored hub
//! knows its agents again, and a new member of an old name does not.

use std::{sync::Arc, time::Duration};

use futures::{Stream, stream};
use jiff::Timestamp;
use rcgen::SubjectPublicKeyInfo;
use tokio::time::timeout;
use tonic::Status;

use super::{Principal, auth::Peer, directory};
use crate::{
    api::Enrolment,
    k8s::{
        error::CallError,
        hub::Hub,
        object::{Key, Object, set},
        store::Store,
    },
    link::proto::flagship::{Authorities, CertifyRequest},
    runtime::certificates::{authority::Authority, shared_ca::SharedCa},
    util::digest,
};

const CA_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Cas {
    pub serving: Arc<SharedCa>,
    pub agent: Arc<SharedCa>,
}

impl Cas {
    /// Neither is made anew while a member depends on the old one, which a restore may be about to bring back.
    pub fn new(hub: &Hub, members: &Arc<Store>) -> Self {
        let ca = |purpose, depends: fn(&Enrolment) -> bool| {
            let members = members.clone();
            SharedCa::on_demand(purpose, hub, move || {
                members.waiting_for().or_else(|| {
                    let dependants = members.matching(|it| directory::enrolment(it).as_ref().is_some_and(depends));
                    let name = dependants.first()?.metadata.name.clone()?;
                    Some(format!(
                        "it is missing, and members such as {name} are enrolled with it; restore it, or remove \
                         spec.agent.enrolment from them all and join them again"
                    ))
                })
            })
        };
        Self { serving: ca("principal", |_| true), agent: ca("agent", |enrolment| enrolment.key_hash.is_some()) }
    }
}

/// Whether a request may have its key certified. `is_holder` says that it came with the member's current certificate.
fn judge(enrolment: &Enrolment, request: &CertifyRequest, is_holder: bool, now: Timestamp) -> Result<(), &'static str> {
    if enrolment.id != request.enrolment_id {
        Err(UNKNOWN)
    } else if is_holder || enrolment.key_hash == Some(digest::sha256(&request.public_key)) {
        Ok(())
    } else if enrolment.token_hash != digest::sha256(request.secret.as_bytes()) {
        Err(UNKNOWN)
    } else if enrolment.key_hash.is_some() {
        Err("the enrolment token has been used; get a new one with `flagship join --agent --rotate`")
    } else if !enrolment.expires.parse().is_ok_and(|expires: Timestamp| now < expires) {
        Err("the enrolment token has expired; get a new one with `flagship join --agent`")
    } else {
        Ok(())
    }
}

const UNKNOWN: &str = "the hub has no such enrolment; get a token with `flagship join --agent`";

impl Principal {
    /// The member whose current enrolment the peer's certificate belongs to.
    pub fn enrolled(&self, peer: &Peer) -> Option<String> {
        let certificate = self.cas.agent.current().ok()?.clients.verify(&peer.chain)?;
        let enrolment = directory::enrolment(&*self.members.get(&Key::new("", &certificate.common_name))?)?;
        (certificate.organizations == [enrolment.id]).then_some(certificate.common_name)
    }

    /// The key goes on record before its certificate leaves, so a request that is repeated after a crash succeeds again.
    pub async fn certify(&self, peer: &Peer, request: &CertifyRequest) -> Result<String, Status> {
        self.require_directory()?;
        let public_key = SubjectPublicKeyInfo::from_der(&request.public_key)
            .map_err(|_| Status::invalid_argument("public_key is not a SubjectPublicKeyInfo of a supported type"))?;
        let is_holder = self.enrolled(peer).as_ref() == Some(&request.member) && self.check_blocklist(peer).is_ok();
        let permit = |member: Option<&Object>| {
            let enrolment = member.filter(|it| directory::declared(it).is_some()).and_then(directory::enrolment);
            judge(&enrolment.ok_or(UNKNOWN)?, request, is_holder, Timestamp::now())
        };
        let key = Key::new("", &request.member);
        permit(self.members.get(&key).as_deref()).map_err(Status::unauthenticated)?;
        let authority = self.agent_ca().await?;

        let record = |member: Option<&Object>| {
            permit(member).map_err(CallError::refused)?;
            let mut member = member.cloned();
            let hash = digest::sha256(&request.public_key);
            member.iter_mut().for_each(|it| set(&mut it.data, &["spec", "agent", "enrolment", "keyHash"], &*hash));
            Ok(member)
        };
        self.members.api().write(&key, record).await.map_err(|error| Status::unavailable(error.to_string()))?;
        tracing::info!(agent = request.member, source = %peer.address.ip(), "issued an agent's certificate");
        let lifetime = self.config.agent_certificate_lifetime;
        let certificate = authority.certify(&public_key, &request.member, &request.enrolment_id, lifetime);
        certificate.map_err(|error| Status::unavailable(format!("cannot sign: {error}")))
    }

    async fn agent_ca(&self) -> Result<Arc<Authority>, Status> {
        self.cas.agent.want();
        drop(timeout(CA_TIMEOUT, self.cas.agent.subscribe().wait_for(Result::is_ok)).await);
        self.cas.agent.current().map_err(|problem| Status::unavailable(format!("the hub is waiting for {problem}")))
    }

    pub fn authorities(&self) -> impl Stream<Item = Authorities> + use<> {
        let mut watched = (self.cas.serving.subscribe(), self.cas.agent.subscribe());
        watched.0.mark_changed();
        stream::unfold(watched, |(mut serving, mut agent)| async {
            tokio::select! {
                changed = serving.changed() => changed.ok()?,
                changed = agent.changed() => changed.ok()?,
            }
            let now = Authorities {
                serving_bundle: serving.borrow_and_update().as_ref().map_or("", |it| it.bundle_pem()).to_owned(),
                agent_issuer: agent.borrow_and_update().as_ref().map_or("", |it| it.certificate_pem()).to_owned(),
            };
            Some((now, (serving, agent)))
        })
    }
}

#[test]
fn a_token_certifies_one_key_while_it_lasts_and_that_key_for_ever() {
    let (token_hash, expires) = (digest::sha256(b"secret"), "2030-01-01T00:00:00Z".to_owned());
    let unused = Enrolment { id: "id".into(), token_hash, expires, key_hash: None };
    let used = Enrolment { key_hash: Some(digest::sha256(b"first")), ..unused.clone() };
    let allows = |enrolment, id: &str, secret: &str, key: &'static str, is_holder, year: u16| {
        let request = CertifyRequest {
            enrolment_id: id.into(),
            secret: secret.into(),
            public_key: key.into(),
            ..Default::default()
        };
        judge(enrolment, &request, is_holder, format!("{year}-06-01T00:00:00Z").parse().unwrap()).is_ok()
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
