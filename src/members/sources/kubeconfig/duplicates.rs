//! Several contexts that are one cluster: at other addresses, or under other logins. Only one of them is in the views.
//!
//! An equal address proves nothing, since Teleport serves all its clusters at one.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{
    sync::{Mutex, OnceCell},
    time::timeout,
};

use crate::{
    members::{
        Config, Health, Member, Registry,
        health::{json_body, probe_request},
    },
    util::json::elements,
};

const FLOW_SCHEMAS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas";
/// The header in which an API server names the FlowSchema of any request, even one that it refuses.
const FLOW_SCHEMA_UID: &str = "x-kubernetes-pf-flowschema-uid";

pub struct DuplicateContexts {
    /// The best to stand for its cluster first.
    candidates: Vec<Candidate>,
    registry: Registry,
    timeout: Duration,
    /// Held from reading the candidates' health to publishing what follows from it.
    deciding: Mutex<()>,
}

struct Candidate {
    member: Arc<Member>,
    /// The UID of `kube-system`, which is remembered while the member is down.
    cluster_uid: OnceCell<Arc<str>>,
    flow_schemas: OnceCell<HashSet<String>>,
}

impl DuplicateContexts {
    pub(super) fn new(members: Vec<Arc<Member>>, config: &Config, registry: &Registry) -> Self {
        let candidate = |member| Candidate { member, cluster_uid: OnceCell::new(), flow_schemas: OnceCell::new() };
        Self {
            candidates: members.into_iter().map(candidate).collect(),
            registry: registry.clone(),
            timeout: config.probe_timeout,
            deciding: Mutex::default(),
        }
    }

    /// Brings the views up to date. The first call logs in everywhere, as the merged request behind it is about to.
    pub async fn exclude(&self) {
        if self.candidates.len() < 2 {
            return;
        }
        join_all(self.candidates.iter().map(|candidate| self.identify(candidate))).await;
        join_all(self.candidates.iter().map(|candidate| self.read_flow_schemas(candidate))).await;

        let _deciding = self.deciding.lock().await;
        let mut ranked: Vec<&Candidate> = self.candidates.iter().collect();
        // A login that may read kube-system sees more than one that may not.
        ranked.sort_by_cached_key(|candidate| (!candidate.is_up(), !candidate.cluster_uid.initialized()));
        let published = self.registry.fleet().unwrap_or_default();
        let mut fleet = published.clone();
        for (rank, candidate) in ranked.iter().enumerate() {
            let original = ranked[..rank].iter().find(|better| better.is_same_cluster(candidate));
            let duplicate_of = original.map(|original| original.member.name.clone());
            let name = &candidate.member.name;
            if fleet.get(name).is_some_and(|member| member.duplicate_of != duplicate_of) {
                let member =
                    Member { is_routable: duplicate_of.is_none(), duplicate_of, ..(*candidate.member).clone() };
                Arc::make_mut(&mut fleet).insert(name.clone(), Arc::new(member));
            }
        }
        if !Arc::ptr_eq(&fleet, &published) {
            self.registry.publish(Arc::unwrap_or_clone(fleet));
        }
    }

    async fn identify(&self, candidate: &Candidate) {
        let backend = &candidate.member.backend;
        // Probes would repeat a failed login in the background.
        if backend.log_in().await.is_ok()
            && let Health::Ready { cluster_uid: Some(uid), .. } = backend.known_health().await
        {
            candidate.cluster_uid.get_or_init(async || uid).await;
        }
    }

    /// A login that may not read `kube-system` is compared with the others at its address by the UIDs of FlowSchemas:
    /// all of them if it may list those, and else its own.
    async fn read_flow_schemas(&self, candidate: &Candidate) {
        let backend = &candidate.member.backend;
        let neighbours = || {
            self.candidates.iter().filter(|other| other.member.backend.server() == backend.server() && other.is_up())
        };
        if !candidate.is_up() || neighbours().count() < 2 || neighbours().all(|other| other.cluster_uid.initialized()) {
            return;
        }
        let read = async {
            let response = backend.send(probe_request(FLOW_SCHEMAS)).await.ok()?;
            // A server in front adds its own first.
            let own = response.headers().get_all(FLOW_SCHEMA_UID).iter().next_back()?.to_str().ok()?.to_owned();
            let list = json_body(response).await.unwrap_or_default();
            let listed = elements(&list, "items").filter_map(|schema| schema["metadata"]["uid"].as_str());
            Some(listed.map(str::to_owned).chain([own]).collect())
        };
        candidate
            .flow_schemas
            .get_or_init(async || timeout(self.timeout, read).await.ok().flatten().unwrap_or_default())
            .await;
    }
}

impl Candidate {
    fn is_up(&self) -> bool {
        self.member.backend.health().is_usable()
    }

    fn is_same_cluster(&self, other: &Self) -> bool {
        if let Some((ours, theirs)) = self.cluster_uid.get().zip(other.cluster_uid.get()) {
            return ours == theirs;
        }
        let schemas = self.flow_schemas.get().zip(other.flow_schemas.get());
        self.member.backend.server() == other.member.backend.server()
            && schemas.is_some_and(|(ours, theirs)| !ours.is_disjoint(theirs))
    }
}
