//! Merged lists.

mod page;
mod writer;

use std::{sync::Arc, task::Poll};

use bytes::Bytes;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use http::HeaderValue;
pub use writer::{ListWriter, Part};

use super::{
    MAX_OPEN_LISTS, Merge,
    encoding::json_reply,
    fanout::{Gathered, MemberFailure, gather},
    journal::PositionMap,
    kubectl, number,
    reader::ListReader,
    version::{MemberOrigin, Position},
};
use crate::{
    members::Member,
    modules::proxy::{
        json::{AddedColumns, Columns, Envelope, TypeMeta},
        slot::Slot,
    },
    net::kube_http::{ApiError, Response, accept::JsonAccept, headers::accepts_gzip},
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
        page::next(merge, accept, limit).await?
    } else if limit > 0 && query.get("resourceVersion") != "0" {
        page::first(merge, accept, Some(limit)).await?
    } else if merge.members().len() > MAX_OPEN_LISTS {
        page::first(merge, accept, None).await?
    } else {
        whole(merge, accept).await?
    };
    json_reply(chunks, compresses).await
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
            (version, _) => {
                ("", merge.call.proxy.journals.resolve(version, &merge.view.members, merge.is_qualified())?)
            }
        };
        Ok(Self { fallback, positions, matching })
    }

    /// Opens one member's list at its part of the version. An empty `limit` is none.
    async fn open(
        &self,
        merge: &Merge,
        accept: &HeaderValue,
        member: &Member,
        origin: MemberOrigin,
        limit: &str,
    ) -> Result<ListReader, ApiError> {
        let (version, matching) =
            match self.positions.get(&origin.member).map(|position| position.on(origin)).transpose()? {
                None if self.matching == Some(VersionMatch::Exact) => {
                    return Err(ApiError::not_found("it has no part in that resourceVersion"));
                }
                // At version 0, a member would ignore the limit.
                None | Some("") => (if limit.is_empty() { self.fallback } else { "" }, ""),
                Some(version) => (version, self.matching.map_or("", Into::into)),
            };
        let slot = if limit.is_empty() { Slot::LIST } else { Slot::SMALL };
        let request = merge.collection_request(member, accept, slot, |query| {
            query.set("resourceVersion", version).set("resourceVersionMatch", matching).set("limit", limit)
        })?;
        ListReader::open_validated(merge.call.fetch(member, request).await?, slot.allowance(&merge.call.account)).await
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

/// What one member's part of a whole list yields next.
enum PartChunk {
    Items(Bytes),
    End(Position, TypeMeta),
}

/// Serves a list without pages. It takes items from whichever member has some, earlier names first. Reading them in
/// turn instead would make the others wait, and the list take as long as all its parts together.
async fn whole(merge: Merge, accept: JsonAccept) -> Result<Chunks, ApiError> {
    let freshness = Freshness::of(&merge)?;
    let open = async |member: Arc<Member>, origin| freshness.open(&merge, &accept.header, &member, origin, "").await;
    let mut gathered = gather(&merge.call, &merge.members(), open).await?;
    keep_one_form(&mut gathered, ListReader::envelope);
    gathered.enforce_policy(&merge.call, merge.view.on_member_failure)?;

    let mut writer = ListWriter::new(&accept.form, gathered.answers.iter().map(|answer| answer.value.envelope()));
    let mut parts = Vec::new();
    let mut non_empty = Vec::new();
    for mut answer in gathered.answers {
        if answer.value.has_item().await? {
            non_empty.push(answer.member.clone());
        }
        let part = writer.part(answer.member, answer.value, merge.stamp());
        parts.push(part_chunks(part, answer.origin));
    }
    kubectl::warn_if_logs_are_ambiguous(&merge, &non_empty);

    let head = stream::once(std::future::ready(Ok(writer.head())));
    let mut positions = Some(Vec::new());
    let rest = stream::poll_fn(move |cx| {
        let mut index = 0;
        while let Some(part) = parts.get_mut(index) {
            match part.poll_next_unpin(cx)? {
                Poll::Ready(Some(PartChunk::Items(items))) => return Poll::Ready(Some(Ok(writer.items(items)))),
                Poll::Ready(Some(PartChunk::End(position, type_meta))) => {
                    positions.get_or_insert_default().push(position);
                    writer.learn(&type_meta);
                }
                Poll::Ready(None) => drop(parts.remove(index)),
                Poll::Pending => index += 1,
            }
        }
        if !parts.is_empty() {
            return Poll::Pending;
        }
        let version = positions.take().map(|all| merge.call.proxy.journals.list_version(all, merge.is_qualified()));
        Poll::Ready(version.map(|version| Ok(writer.tail(&version, None, None))))
    });
    Ok(head.chain(rest).boxed())
}

fn part_chunks(part: Part, origin: MemberOrigin) -> BoxStream<'static, Result<PartChunk, ApiError>> {
    let next = move |part: Option<Part>| async move {
        let Some(mut part) = part else { return Ok(None) };
        Ok(Some(match part.read(u64::MAX).await? {
            (0, _) if !part.reader.continue_token().is_empty() => {
                return Err(part.name_member(ApiError::bad_gateway("it paged a list that had no limit")));
            }
            (0, _) => {
                (PartChunk::End(origin.at(part.reader.version()), part.reader.envelope().type_meta.clone()), None)
            }
            (_, items) => (PartChunk::Items(items), Some(part)),
        }))
    };
    stream::try_unfold(Some(part), next).boxed()
}
