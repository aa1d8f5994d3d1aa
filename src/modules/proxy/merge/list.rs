//! Merged lists: [`whole`], or in [`page`]s.

mod page;
mod parked;
mod prefetch;
mod source;
mod survey;
mod whole;
mod writer;

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
pub use parked::ParkedLists;
use parking_lot::Mutex;
pub use writer::{ListWriter, Part};

use super::{
    MAX_OPEN_LISTS, Merge,
    encoding::{REPLY_BYTES, json_reply},
    fanout::{Gathered, MemberFailure},
    journal::PositionMap,
    number,
    version::MemberOrigin,
};
use crate::{
    modules::proxy::{
        call::Call,
        json::{AddedColumns, Columns, Envelope},
    },
    net::{
        kube_http::{ApiError, Query, Response, headers::accepts_gzip},
        memory::Reservation,
    },
};

/// Answers a list: whole, or one page of it.
pub async fn answer(merge: Merge) -> Result<Response, ApiError> {
    let accept = merge.accept()?;
    let query = &merge.call.api.query;
    let limit = number(query, "limit")?;
    let compresses = accepts_gzip(&merge.call.head.headers);
    if merge.members().is_empty() {
        merge.call.notes.warn("no member of this view is selected");
    }
    // A list at version 0 may come from a cache that cannot page, so API servers ignore its limit too.
    let chunks = if !query.get("continue").is_empty() {
        Box::pin(page::next(merge, accept, limit)).await?
    } else if limit > 0 && query.get("resourceVersion") != "0" {
        Box::pin(page::first(merge, accept, limit)).await?
    } else {
        Box::pin(whole::serve(merge, accept, limit)).await?
    };
    json_reply(chunks, compresses).await
}

/// Admits a list, and returns the `slots_bytes` that it has reserved for its members' replies.
async fn admit(merge: &Merge, slots_bytes: usize) -> Result<Reservation, ApiError> {
    let mut memory = merge.call.charge(merge.members().len().min(MAX_OPEN_LISTS), REPLY_BYTES + slots_bytes).await?;
    memory.split(REPLY_BYTES).keep();
    Ok(memory)
}

/// The body of a merged list, piece by piece.
type Chunks = BoxStream<'static, Result<Bytes, ApiError>>;

/// The caller's `resourceVersion` and `resourceVersionMatch`, for each member.
struct Freshness {
    /// The resourceVersion for members that have no position: empty or `0`.
    fallback: &'static str,
    positions: PositionMap,
    matching: Option<VersionMatch>,
}

/// A value of `resourceVersionMatch`.
#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::IntoStaticStr)]
enum VersionMatch {
    NotOlderThan,
    Exact,
}

impl Freshness {
    fn of(merge: &Merge) -> Result<Self, ApiError> {
        let query = &merge.call.api.query;
        let invalid =
            || ApiError::invalid("resourceVersionMatch must be NotOlderThan or Exact, with a resourceVersion");
        let matching = match query.get("resourceVersionMatch") {
            "" => None,
            text => Some(text.parse().map_err(|_| invalid())?),
        };
        let (fallback, positions) = match (query.get("resourceVersion"), matching) {
            ("", None) => ("", PositionMap::new()),
            ("0", None | Some(VersionMatch::NotOlderThan)) => ("0", PositionMap::new()),
            ("" | "0", Some(_)) => return Err(invalid()),
            (version, _) => ("", merge.positions(version)?),
        };
        Ok(Self { fallback, positions, matching })
    }

    /// One member's part of the version.
    fn on(&self, origin: MemberOrigin) -> Result<MemberFreshness<'_>, ApiError> {
        match self.positions.get(&origin.member).map(|position| position.on(origin)).transpose()? {
            None if self.matching == Some(VersionMatch::Exact) => {
                Err(ApiError::not_found("it has no part in that resourceVersion"))
            }
            None | Some("") => Ok(MemberFreshness { version: self.fallback, matching: None }),
            Some(version) => Ok(MemberFreshness { version, matching: self.matching }),
        }
    }
}

/// The `resourceVersion` and `resourceVersionMatch` for one member.
#[derive(Clone, Copy, Default)]
struct MemberFreshness<'a> {
    version: &'a str,
    matching: Option<VersionMatch>,
}

impl MemberFreshness<'_> {
    /// For a request whose limit has to hold. At version 0, a member would ignore that.
    fn for_paging(self) -> Self {
        if self.version == "0" { Self::default() } else { self }
    }

    /// Adds these to `query`, with a `limit` unless that is zero.
    fn apply(self, query: &mut Query, limit: u64) -> &mut Query {
        let limit = if limit == 0 { String::new() } else { limit.min(i32::MAX as u64).to_string() };
        let matching = self.matching.map_or("", Into::into);
        query.set("resourceVersion", self.version).set("resourceVersionMatch", matching).set("limit", &limit)
    }
}

/// The distinct types and columns of the members' lists. Most members have the same, which are then kept once.
#[derive(Default)]
struct Forms(Mutex<Vec<Arc<Envelope>>>);

impl Forms {
    async fn share(&self, call: &Call, envelope: &Envelope) -> Result<Arc<Envelope>, ApiError> {
        let form = Arc::new(Envelope { metadata: ListMeta::default(), ..envelope.clone() });
        {
            let mut known = self.0.lock();
            if let Some(same) = known.iter().find(|known| **known == form) {
                return Ok(same.clone());
            }
            known.push(form.clone());
        }
        call.retain(form.bytes()).await.map(|()| form)
    }
}

/// Leaves out members that answered with objects where the others sent a Table, or whose columns there is no room for.
fn keep_one_form<T>(gathered: &mut Gathered<T>, envelope: impl Fn(&T) -> &Envelope) {
    let any_table = gathered.answers.iter().any(|answer| envelope(&answer.value).is_table);
    let mut columns = Columns::default();
    gathered.answers.retain(|answer| {
        let envelope = envelope(&answer.value);
        let error = if envelope.is_table == any_table {
            columns.extend(&envelope.columns, &mut AddedColumns::default()).err().map(ApiError::from)
        } else {
            Some(ApiError::not_acceptable("it cannot answer with a Table"))
        };
        let fits = error.is_none();
        gathered.failures.extend(error.map(|error| MemberFailure { member: answer.member.clone(), error }));
        fits
    });
}
