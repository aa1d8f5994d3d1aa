//! Which kinds and resources are cluster-scoped. An owner reference does not say, nor does the path of a list.

use std::{collections::HashSet, sync::Arc, time::Duration};

use http::HeaderValue;
use serde_json::Value;
use tokio::time::Instant;

use super::{DocumentRequest, ResourceUnion, merged};
use crate::{
    api::OnMemberFailure,
    modules::proxy::{
        call::{Call, MAX_DOCUMENT_BYTES, parse_object},
        json::ClusterScopedKinds,
        merge::fanout::gather_bytes,
        slot::Slot,
        views::{View, ViewMember},
    },
    net::{
        kube_http::{ApiError, Resource},
        memory::Class,
    },
    util::{
        cache::{self, ByteCache, Weighted},
        digest::sha256,
        json::elements,
    },
};

const AGGREGATED: HeaderValue = HeaderValue::from_static(
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
     application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList",
);
/// The kinds and plurals in the core group, whose document is another.
const CORE: [(&str, &str); 4] = [
    ("ComponentStatus", "componentstatuses"),
    ("Namespace", "namespaces"),
    ("Node", "nodes"),
    ("PersistentVolume", "persistentvolumes"),
];
/// How long an answer is reused for new requests.
const MAX_AGE: Duration = Duration::from_secs(5);
const MAX_CACHED_BYTES: u64 = 4 << 20;
const EXPECTED_ENTRIES: usize = 256;
const KIND_OVERHEAD_BYTES: usize = 80;

/// What has no namespace.
pub struct Scopes {
    pub kinds: Arc<ClusterScopedKinds>,
    /// By group and plural.
    resources: HashSet<(String, String)>,
}

impl Scopes {
    pub fn is_cluster_scoped(&self, resource: &Resource) -> bool {
        self.resources.contains(&(resource.group.clone(), resource.plural.clone()))
    }

    fn bytes(&self) -> usize {
        self.kinds
            .iter()
            .chain(&self.resources)
            .map(|(group, name)| KIND_OVERHEAD_BYTES + group.len() + name.len())
            .sum()
    }
}

/// Recent answers, by the digest of the caller and the members.
pub struct Cache(ByteCache<String, (Instant, Arc<Scopes>)>);

impl Default for Cache {
    fn default() -> Self {
        Self(cache::with_byte_limit(EXPECTED_ENTRIES, MAX_CACHED_BYTES))
    }
}

/// The scopes on those of `members` that answer the caller. The call pays for them for as long as it lasts,
/// since a watch keeps them after the cache has let go.
pub async fn scopes(call: &Call, view: &View, members: Vec<ViewMember>) -> Result<Arc<Scopes>, ApiError> {
    let scopes = cached_or_read(call, view, members).await?;
    call.account.reserve(Class::Admission, scopes.bytes()).await?.keep();
    Ok(scopes)
}

async fn cached_or_read(call: &Call, view: &View, members: Vec<ViewMember>) -> Result<Arc<Scopes>, ApiError> {
    let Cache(cache) = &call.proxy.discovery.scopes;
    let names: Vec<&str> = members.iter().map(|member| member.name.as_str()).chain([call.caller.name()]).collect();
    let key = sha256(names.join("/").as_bytes());
    if let Some((_, scopes)) = cache.get(&key).map(|cached| cached.value).filter(|(at, _)| at.elapsed() < MAX_AGE) {
        return Ok(scopes);
    }

    // Its warnings would be about another request than the caller's.
    let call = &call.detached();
    let _memory = call.account.reserve(Class::Admission, gather_bytes(call, members.len(), Slot::SMALL)).await?;
    let needs_all = view.on_member_failure == OnMemberFailure::Fail && !members.is_empty();
    let view = View { members, ..view.clone() };
    let request = DocumentRequest { call, path: "/apis", accept: AGGREGATED, max_bytes: MAX_DOCUMENT_BYTES };
    let document = match merged(&request, &view, ResourceUnion::default()).await {
        Ok(answer) => parse_object(&answer.document.body)?,
        Err(error) if needs_all || error.is_exhausted() => return Err(error),
        // The request itself says best what is wrong with the members.
        Err(_) => return Ok(Arc::new(read(&Value::Null))),
    };
    let scopes = Arc::new(read(&document));
    cache.insert(key, Weighted { value: (Instant::now(), scopes.clone()), bytes: scopes.bytes() });
    Ok(scopes)
}

fn read(discovery: &Value) -> Scopes {
    let mut found: Vec<(&str, &str, &str)> = CORE.into_iter().map(|(kind, plural)| ("", kind, plural)).collect();
    for group in elements(discovery, "items") {
        let name = group["metadata"]["name"].as_str().unwrap_or_default();
        let resources = elements(group, "versions").flat_map(|version| elements(version, "resources"));
        let cluster_scoped = resources.filter(|resource| resource["scope"] == "Cluster");
        found.extend(cluster_scoped.filter_map(|resource| {
            Some((name, resource["responseKind"]["kind"].as_str()?, resource["resource"].as_str()?))
        }));
    }
    Scopes {
        kinds: Arc::new(found.iter().map(|&(group, kind, _)| (group.to_owned(), kind.to_owned())).collect()),
        resources: found.iter().map(|&(group, _, plural)| (group.to_owned(), plural.to_owned())).collect(),
    }
}
