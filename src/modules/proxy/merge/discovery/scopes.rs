//! Which kinds are cluster-scoped. An owner reference does not say, and only such an owner's name is qualified where
//! namespaces are.

use std::{sync::Arc, time::Duration};

use http::HeaderValue;
use serde_json::Value;
use tokio::time::Instant;

use super::{DocumentRequest, ResourceUnion, merged};
use crate::{
    api::OnMemberFailure,
    members::Member,
    modules::proxy::{
        call::{Call, MAX_DOCUMENT_BYTES, parse_object},
        json::ClusterScopedKinds,
        merge::fanout::gather_bytes,
        slot::Slot,
        views::View,
    },
    net::{kube_http::ApiError, memory::Class},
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
const CORE_KINDS: [&str; 3] = ["Namespace", "Node", "PersistentVolume"];
/// How long an answer is reused for new requests.
const MAX_AGE: Duration = Duration::from_secs(5);
const MAX_CACHED_BYTES: u64 = 4 << 20;
const EXPECTED_ENTRIES: usize = 256;
const KIND_OVERHEAD_BYTES: usize = 80;

/// Recent answers, by the digest of the caller and the members.
pub struct Cache(ByteCache<String, (Instant, Arc<ClusterScopedKinds>)>);

impl Default for Cache {
    fn default() -> Self {
        Self(cache::with_byte_limit(EXPECTED_ENTRIES, MAX_CACHED_BYTES))
    }
}

/// The cluster-scoped kinds of those of `members` that answer the caller. The call pays for them for as long as it lasts,
/// since a watch keeps them after the cache has let go.
pub async fn cluster_scoped_kinds(
    call: &Call,
    view: &View,
    members: Vec<Arc<Member>>,
) -> Result<Arc<ClusterScopedKinds>, ApiError> {
    let kinds = cached_or_read(call, view, members).await?;
    call.account.reserve(Class::Admission, bytes_of(&kinds)).await?.keep();
    Ok(kinds)
}

fn bytes_of(kinds: &ClusterScopedKinds) -> usize {
    kinds.iter().map(|(group, kind)| KIND_OVERHEAD_BYTES + group.len() + kind.len()).sum()
}

async fn cached_or_read(
    call: &Call,
    view: &View,
    members: Vec<Arc<Member>>,
) -> Result<Arc<ClusterScopedKinds>, ApiError> {
    let Cache(cache) = &call.proxy.discovery.scopes;
    let names: Vec<&str> = members.iter().map(|member| member.name.as_str()).chain([call.caller.name()]).collect();
    let key = sha256(names.join("/").as_bytes());
    if let Some((_, kinds)) = cache.get(&key).map(|cached| cached.value).filter(|(at, _)| at.elapsed() < MAX_AGE) {
        return Ok(kinds);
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
    let kinds = Arc::new(read(&document));
    cache.insert(key, Weighted { value: (Instant::now(), kinds.clone()), bytes: bytes_of(&kinds) });
    Ok(kinds)
}

fn read(discovery: &Value) -> ClusterScopedKinds {
    let mut kinds: ClusterScopedKinds = CORE_KINDS.into_iter().map(|kind| (String::new(), kind.to_owned())).collect();
    for group in elements(discovery, "items") {
        let name = group["metadata"]["name"].as_str().unwrap_or_default();
        let resources = elements(group, "versions").flat_map(|version| elements(version, "resources"));
        let cluster_scoped = resources.filter(|resource| resource["scope"] == "Cluster");
        let names = cluster_scoped.filter_map(|resource| resource["responseKind"]["kind"].as_str());
        kinds.extend(names.map(|kind| (name.to_owned(), kind.to_owned())));
    }
    kinds
}
