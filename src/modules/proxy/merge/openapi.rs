//! OpenAPI documents as the union of the members'.
//!
//! They run to megabytes, so they are joined as raw text by the names of their paths and schemas, and members whose
//! ETags match are read only once.

use std::{
    collections::{BTreeMap, HashSet, btree_map::Entry},
    sync::Arc,
};

use http::{HeaderValue, Method, header};
use serde_json::value::{RawValue, to_raw_value};
use tokio::time::timeout;

use super::fanout::gather;
use crate::{
    members::Member,
    modules::proxy::{
        call::{Call, JSON, from_member, read_reply},
        forward::{REQUEST_TIMEOUT, no_answer},
        views::View,
    },
    net::kube_http::{ApiError, Response, accept::JsonAccept, headers, protobuf, protobuf::Malformed, reply},
};

const MAX_DOCUMENT_BYTES: usize = 64 << 20;
const V2_PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";
/// The spelling of [`V2_PROTOBUF`] that every server version accepts.
const V2_PROTOBUF_ACCEPT: &str = "application/com.github.proto-openapi.spec.v2@v1.0+protobuf";

/// Answers with the union of the members' documents at `path`. The query is dropped: a `hash` is one member's, and the
/// others would answer it with a redirect.
pub async fn answer(call: &Call, view: &View, path: &str) -> Result<Response, ApiError> {
    let mut accepted = headers::items(&call.head.headers, &header::ACCEPT);
    let is_protobuf =
        path == "/openapi/v2" && accepted.any(|choice| choice == V2_PROTOBUF || choice == V2_PROTOBUF_ACCEPT);
    let accept = if is_protobuf {
        HeaderValue::from_static(V2_PROTOBUF_ACCEPT)
    } else {
        JsonAccept::negotiate(&call.head.headers).map(|_| JSON)?
    };
    let fetch = async |member: Arc<Member>| {
        call.fetch(&member, call.new_request(&member, Method::GET, path.to_owned(), &accept)?).await
    };
    let mut gathered = gather(call, &view.members, |member, _| fetch(member)).await;
    gathered.enforce_policy(call, view.on_member_failure)?;
    let mut tags = HashSet::new();
    gathered
        .answers
        .retain(|answer| answer.value.headers().get(header::ETAG).is_none_or(|tag| tags.insert(tag.clone())));

    let mut merged = Vec::new();
    for answer in gathered.answers {
        let read = timeout(REQUEST_TIMEOUT, read_reply(answer.value.into_body(), MAX_DOCUMENT_BYTES)).await;
        let joined = read.unwrap_or_else(|_| Err(no_answer(REQUEST_TIMEOUT))).and_then(|next| {
            let joined = match (merged.is_empty(), is_protobuf) {
                (true, _) => Some(next.into()),
                (_, true) => join_protobuf(&merged, &next).ok(),
                (_, false) => join_json(&merged, &next, "").ok().map(|json| json.get().into()),
            };
            joined.ok_or_else(|| ApiError::bad_gateway("its OpenAPI document does not parse"))
        });
        merged = joined.map_err(from_member(&answer.member))?;
    }
    Ok(reply(if is_protobuf { V2_PROTOBUF } else { "application/json" }, merged))
}

/// Joins the objects `first` and `next`, which are the value of `key`.
fn join_json(first: &[u8], next: &[u8], key: &str) -> serde_json::Result<Box<RawValue>> {
    let mut joined: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(first)?;
    for (name, value) in serde_json::from_slice::<BTreeMap<String, Box<RawValue>>>(next)? {
        let is_collection = matches!(
            (key, name.as_str()),
            ("", "paths" | "definitions" | "parameters" | "components") | ("components", _)
        );
        match joined.entry(name) {
            Entry::Vacant(vacant) => drop(vacant.insert(value)),
            Entry::Occupied(mut known)
                if is_collection && [known.get(), &value].iter().all(|json| json.get().starts_with('{')) =>
            {
                let inner = join_json(known.get().get().as_bytes(), value.get().as_bytes(), known.key())?;
                known.insert(inner);
            }
            Entry::Occupied(_) => {}
        }
    }
    to_raw_value(&joined)
}

/// Joins two OpenAPI v2 documents in protobuf. A decoder merges a message that appears twice, so it is enough to append
/// the entries that `first` lacks.
fn join_protobuf(first: &[u8], next: &[u8]) -> Result<Vec<u8>, Malformed> {
    // The field numbers of paths, definitions and parameters, and of the named entries in each.
    const COLLECTIONS: [(u64, u64); 3] = [(8, 2), (9, 1), (10, 1)];
    let mut joined = first.to_vec();
    for (collection, entry) in COLLECTIONS {
        let entries = |document| -> Result<Vec<protobuf::Field<'_>>, Malformed> {
            let mut entries = Vec::new();
            for part in protobuf::fields(document)?.into_iter().filter(|field| field.number == collection) {
                entries.extend(
                    protobuf::fields(part.payload.unwrap_or_default())?
                        .into_iter()
                        .filter(|field| field.number == entry),
                );
            }
            Ok(entries)
        };
        let name = |entry: &protobuf::Field<'_>| protobuf::payload(entry.payload?, 1).ok()?.map(<[u8]>::to_vec);
        let known: HashSet<_> = entries(first)?.iter().map(name).collect();
        let added: Vec<&[u8]> =
            entries(next)?.iter().filter(|field| !known.contains(&name(field))).map(|field| field.encoded).collect();
        if !added.is_empty() {
            protobuf::put_field(&mut joined, collection, &added.concat());
        }
    }
    Ok(joined)
}
