//! Serving one page of a merged list; [`paging`](crate::modules::proxy::merge::paging) has the arithmetic.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use futures::{StreamExt, future::try_join_all, stream};
use http::StatusCode;

use super::{Chunks, Freshness, ListWriter, Part, keep_one_form};
use crate::{
    api::OnMemberFailure,
    members::Member,
    modules::proxy::{
        call::from_member,
        json::Envelope,
        merge::{
            Merge,
            fanout::{gather, reach, warn_about},
            kubectl,
            paging::{Fetch, Pin, Progress, Rest},
            reader::ListReader,
            version::{MemberKey, expired},
        },
    },
    net::kube_http::{ApiError, accept::JsonAccept},
};

/// Asks every member for one item, which yields its resourceVersion, its columns and usually its item count. With no
/// `limit`, the page is the whole list.
pub async fn first(merge: Merge, accept: JsonAccept, limit: Option<u64>) -> Result<Chunks, ApiError> {
    let freshness = Freshness::of(&merge)?;
    let survey = async |member: Arc<Member>, origin| {
        let mut reader = freshness.open(&merge, &accept.header, &member, origin, "1").await?;
        let seen = reader.skip(u64::MAX).await?;
        let unseen =
            if reader.continue_token().is_empty() { Some(0) } else { remaining(&reader).filter(|&count| count > 0) };
        let pin = Pin { position: origin.at(reader.version()), remaining: unseen.map(|count| count + seen) };
        Ok((pin, reader.envelope().clone()))
    };
    let mut gathered = gather(&merge.call, &merge.members(), survey).await;
    keep_one_form(&mut gathered, |(_, envelope)| envelope.is_table);
    gathered.settle(&merge.call, merge.view.on_member_failure)?;

    let occupied = gathered.answers.iter().filter(|answer| answer.value.0.remaining != Some(0));
    kubectl::warn_if_logs_are_ambiguous(&merge, &occupied.map(|answer| answer.member.clone()).collect::<Vec<_>>());
    let left_out = gathered.left_out().map(|(member, _)| MemberKey::of(&member.name)).collect();
    let (pins, envelopes) = gathered.answers.into_iter().map(|answer| answer.value).unzip();
    Page::serve(Source::new(merge, accept), Progress { pins, left_out, ..Progress::default() }, envelopes, limit).await
}

pub async fn next(merge: Merge, accept: JsonAccept, limit: u64) -> Result<Chunks, ApiError> {
    let query = &merge.call.api.query;
    if !matches!(query.get("resourceVersion"), "" | "0") || !query.get("resourceVersionMatch").is_empty() {
        return Err(ApiError::bad_request("continue cannot be combined with resourceVersion or resourceVersionMatch"));
    }
    let progress = Progress::decode(query.get("continue"))
        .map_err(|_| ApiError::bad_request("this continue token was not issued by a view; start the list again"))?;
    let source = Source::new(merge, accept);
    let name = |key| source.members.get(key);
    let absent = progress.left_out.iter().filter_map(name);
    let absent: Vec<_> = absent
        .map(|it| (it.clone(), ApiError::unavailable("it did not answer properly for an earlier page")))
        .collect();
    let notes = &source.merge.call.notes;
    notes
        .served_by(progress.pins.iter().filter_map(|pin| name(&pin.position.origin.member)).map(|it| it.name.as_str()));
    warn_about(&source.merge.call, &absent.iter().collect::<Vec<_>>());
    Page::serve(source, progress, Vec::new(), Some(if limit == 0 { u64::MAX } else { limit })).await
}

fn remaining(reader: &ListReader) -> Option<u64> {
    reader.envelope().metadata.remaining_item_count.and_then(|count| count.try_into().ok())
}

/// Where a page's items come from.
struct Source {
    merge: Merge,
    accept: JsonAccept,
    members: HashMap<MemberKey, Arc<Member>>,
}

/// A member whose reply is nonsense has an error in place of its list.
type Wave = VecDeque<(Fetch, Arc<Member>, Result<ListReader, ApiError>)>;

impl Source {
    fn new(merge: Merge, accept: JsonAccept) -> Self {
        let members = merge.members().into_iter().map(|member| (MemberKey::of(&member.name), member)).collect();
        Self { merge, accept, members }
    }

    /// The set of members is fixed by now, so one that is away fails the page.
    async fn open(&self, progress: &Progress, room: u64, guesses: usize) -> Result<Wave, ApiError> {
        let opened = progress.plan(room, guesses).into_iter().map(|fetch| async move {
            let position = &progress.pins[fetch.pin].position;
            let member =
                self.members.get(&position.origin.member).ok_or_else(|| expired("a member has left the view"))?;
            let (token, limit) = (fetch.offset.token.as_str(), fetch.limit.min(i32::MAX as u64).to_string());
            let open = |origin| async move {
                let version = position.on(origin)?;
                // A member's own token holds its version already.
                let (version, matching) =
                    if token.is_empty() && !matches!(version, "" | "0") { (version, "Exact") } else { ("", "") };
                let request = self.merge.collection_request(member, &self.accept.header, |query| {
                    query.set("limit", &limit).set("continue", token);
                    query.set("resourceVersion", version).set("resourceVersionMatch", matching)
                })?;
                Ok(ListReader::open(self.merge.call.fetch(member, request).await?).await)
            };
            let answer = reach(&self.merge.call, member, open).await.map_err(|error| {
                // A 404 would read as "there is no such resource at all".
                from_member(member)(if error.code == StatusCode::NOT_FOUND {
                    expired("it no longer has the resource")
                } else {
                    error
                })
            })?;
            Ok::<_, ApiError>((fetch, answer.member, answer.value))
        });
        Ok(try_join_all(opened).await?.into())
    }
}

struct Page {
    source: Source,
    progress: Progress,
    writer: ListWriter,
    room: u64,
    /// The caller set a limit, and so will follow a continue token.
    is_paged: bool,
    /// Grows while members without a count turn out to have little.
    guesses: usize,
    /// A member has been given up on. The headers may be gone, so only another page can warn about it.
    owes_a_warning: bool,
    wave: Wave,
    /// The part that is being sent, and how many of its items have been.
    current: Option<(Fetch, Part, u64)>,
}

impl Page {
    async fn serve(
        source: Source,
        progress: Progress,
        surveyed: Vec<Envelope>,
        limit: Option<u64>,
    ) -> Result<Chunks, ApiError> {
        let room = limit.unwrap_or(u64::MAX);
        let wave = source.open(&progress, room, 0).await?;
        let envelopes =
            surveyed.iter().chain(wave.iter().filter_map(|(.., reader)| Some(reader.as_ref().ok()?.envelope())));
        let mut writer = ListWriter::new(&source.accept.form, envelopes);
        let head = stream::once(std::future::ready(Ok(writer.head())));
        let page = Self {
            source,
            progress,
            writer,
            room,
            is_paged: limit.is_some(),
            guesses: 0,
            owes_a_warning: false,
            wave,
            current: None,
        };
        let rest = stream::try_unfold(Some(page), |page| async {
            let Some(mut page) = page else { return Ok(None) };
            Ok(Some(match page.next_items().await? {
                Some(items) => (items, Some(page)),
                None => (page.tail()?, None),
            }))
        });
        Ok(head.chain(rest).boxed())
    }

    async fn next_items(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            let Some((fetch, mut part, sent)) = self.current.take() else {
                if self.start_next_part().await? {
                    continue;
                }
                return Ok(None);
            };
            match part.read(self.room).await {
                Ok((count @ 1.., items)) => {
                    self.room -= count;
                    self.current = Some((fetch, part, sent + count));
                    return Ok(Some(self.writer.items(items)));
                }
                Ok(_) => {}
                Err(error) => return self.give_up(fetch, error).map(|()| None),
            }
            let rest = match (
                part.reader.has_item().await.map_err(|error| part.blame(error))?,
                part.reader.continue_token(),
            ) {
                (true, _) => Rest::Unread,
                (false, "") => Rest::Nothing,
                (false, token) => Rest::Continues { token: token.to_owned(), remaining: remaining(&part.reader) },
            };
            // The kind may follow the items, and on a later page there is nobody else to learn it from.
            if !self.writer.knows_kind() {
                part.reader.skip(u64::MAX).await.map_err(|error| part.blame(error))?;
                self.writer.learn(&part.reader.envelope().type_meta);
            }
            if !self.progress.record(fetch, sent, rest) {
                self.wave.clear();
                // A member that sends empty pages gets to make the caller wait, not us.
                if sent == 0 {
                    return Ok(None);
                }
            }
        }
    }

    fn may_give_up(&self) -> bool {
        self.is_paged && self.source.merge.view.on_member_failure == OnMemberFailure::Warn
    }

    /// Only nonsense is a reason to go on without a member. After an outage, listing again gives a whole answer.
    fn give_up(&mut self, fetch: Fetch, error: ApiError) -> Result<(), ApiError> {
        if !self.may_give_up() || error.code != StatusCode::BAD_GATEWAY {
            return Err(error);
        }
        tracing::warn!(problem = error.message, "leaving a member out of the rest of a list");
        self.progress.abandon(fetch);
        self.owes_a_warning = true;
        Ok(())
    }

    /// False when the page is complete.
    async fn start_next_part(&mut self) -> Result<bool, ApiError> {
        if self.wave.is_empty() {
            self.guesses = (self.guesses * 2 + 1).min(self.progress.pins.len());
            self.wave = self.source.open(&self.progress, self.room, self.guesses).await?;
        }
        let Some((fetch, member, opened)) = self.wave.pop_front().filter(|_| self.room > 0) else { return Ok(false) };
        let mut reader = match opened {
            // A member with other columns starts a page of its own.
            Ok(reader) if !self.writer.fits(reader.envelope()) => return Ok(false),
            Ok(reader) => reader,
            Err(error) => return self.give_up(fetch, from_member(&member)(error)).map(|()| false),
        };
        reader.skip(fetch.offset.skip).await.map_err(from_member(&member))?;
        let mut part = self.writer.part(member, reader, self.source.merge.stamp());
        part.validates = self.may_give_up();
        self.current = Some((fetch, part, 0));
        Ok(true)
    }

    fn tail(&self) -> Result<Bytes, ApiError> {
        let (merge, progress) = (&self.source.merge, &self.progress);
        let continues = !progress.is_finished() || self.owes_a_warning;
        if continues && !self.is_paged {
            return Err(ApiError::bad_gateway("a member's list changed its form, or has empty pages"));
        }
        let positions = progress.pins.iter().map(|pin| pin.position.clone());
        let version = merge.call.proxy.handles.list_version(positions, merge.is_qualified());
        Ok(self.writer.tail(&version, continues.then(|| progress.encode()), progress.remaining()))
    }
}
