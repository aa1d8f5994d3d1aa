//! Serving one page of a merged list; [`paging`](crate::modules::proxy::merge::paging) has the arithmetic.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use futures::{StreamExt, future::try_join_all, stream};
use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use parking_lot::Mutex;

use super::{Chunks, Freshness, ListWriter, Part, keep_one_form};
use crate::{
    api::OnMemberFailure,
    members::Member,
    modules::proxy::{
        call::{Call, from_member},
        json::Envelope,
        merge::{
            Merge,
            fanout::{MemberFailure, ask_member, gather, warn_about},
            kubectl,
            paging::{Fetch, PagingState, Pin, Rest},
            reader::ListReader,
            version::{MemberKey, expired},
        },
        slot::Slot,
    },
    net::kube_http::{ApiError, accept::JsonAccept},
};

/// Serves the first page. It asks every member for one item, which yields its resourceVersion, its columns and usually
/// its item count. With no `limit`, the page is the whole list.
pub async fn first(merge: Merge, accept: JsonAccept, limit: Option<u64>) -> Result<Chunks, ApiError> {
    let freshness = Freshness::of(&merge)?;
    let forms = Forms::default();
    let probe = async |member: Arc<Member>, origin| {
        let mut reader = freshness.open(&merge, &accept.header, &member, origin, "1").await?;
        let seen = reader.skip(u64::MAX).await?;
        let unseen =
            if reader.continue_token().is_empty() { Some(0) } else { remaining(&reader).filter(|&count| count > 0) };
        let pin = Pin { position: origin.at(reader.version()), remaining: unseen.map(|count| count + seen) };
        let envelope = reader.envelope().clone();
        drop(reader);
        Ok((pin, forms.share(&merge.call, envelope).await?))
    };
    let mut gathered = gather(&merge.call, &merge.members(), probe).await?;
    keep_one_form(&mut gathered, |(_, envelope)| envelope);
    gathered.enforce_policy(&merge.call, merge.view.on_member_failure)?;

    let non_empty = gathered.answers.iter().filter(|answer| answer.value.0.remaining != Some(0));
    kubectl::warn_if_logs_are_ambiguous(&merge, &non_empty.map(|answer| answer.member.clone()).collect::<Vec<_>>());
    let left_out = gathered.left_out().map(|failure| MemberKey::of(&failure.member.name)).collect();
    let (pins, envelopes) = gathered.answers.into_iter().map(|answer| answer.value).unzip();
    Page::serve(
        PageSource::new(merge, accept),
        PagingState { pins, left_out, ..PagingState::default() },
        envelopes,
        limit,
    )
    .await
}

/// The distinct types and columns of the members' lists. Most members have the same, which are then kept once.
#[derive(Default)]
struct Forms(Mutex<Vec<Arc<Envelope>>>);

impl Forms {
    async fn share(&self, call: &Call, envelope: Envelope) -> Result<Arc<Envelope>, ApiError> {
        let form = Arc::new(Envelope { metadata: ListMeta::default(), ..envelope });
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

/// Serves the page that the caller's continue token points at.
pub async fn next(merge: Merge, accept: JsonAccept, limit: u64) -> Result<Chunks, ApiError> {
    let query = &merge.call.api.query;
    if !matches!(query.get("resourceVersion"), "" | "0") || !query.get("resourceVersionMatch").is_empty() {
        return Err(ApiError::bad_request("continue cannot be combined with resourceVersion or resourceVersionMatch"));
    }
    let state = PagingState::decode(query.get("continue"))
        .map_err(|_| ApiError::bad_request("this continue token was not issued by a view; start the list again"))?;
    let source = PageSource::new(merge, accept);
    let member_with = |key| source.members.get(key);
    let earlier_failure = || ApiError::unavailable("it did not answer properly for an earlier page");
    let left_out = state.left_out.iter().filter_map(member_with);
    let left_out: Vec<_> =
        left_out.map(|member| MemberFailure { member: member.clone(), error: earlier_failure() }).collect();
    let pinned = state.pins.iter().filter_map(|pin| member_with(&pin.position.origin.member));
    source.merge.call.notes.served_by(pinned.map(|member| member.name.as_str()));
    warn_about(&source.merge.call, &left_out.iter().collect::<Vec<_>>());
    Page::serve(source, state, Vec::new(), Some(if limit == 0 { u64::MAX } else { limit })).await
}

fn remaining(reader: &ListReader) -> Option<u64> {
    reader.envelope().metadata.remaining_item_count.and_then(|count| count.try_into().ok())
}

/// Where a page's items come from.
struct PageSource {
    merge: Merge,
    accept: JsonAccept,
    members: HashMap<MemberKey, Arc<Member>>,
}

/// A fetch whose reply has begun.
struct OpenFetch {
    fetch: Fetch,
    member: Arc<Member>,
    /// The member's list, or an error if its reply is malformed.
    reader: Result<ListReader, ApiError>,
}

/// The fetch whose items are being sent.
struct CurrentFetch {
    fetch: Fetch,
    part: Part,
    /// How many of its items have been sent.
    sent: u64,
}

impl PageSource {
    fn new(merge: Merge, accept: JsonAccept) -> Self {
        let members = merge.members().into_iter().map(|member| (MemberKey::of(&member.name), member)).collect();
        Self { merge, accept, members }
    }

    /// Sends the fetches that `state` plans. The set of members is fixed by now, so one that is unreachable fails
    /// the page.
    async fn open(&self, state: &PagingState, room: u64, prefetch: usize) -> Result<VecDeque<OpenFetch>, ApiError> {
        let opened = state.plan(room, prefetch).into_iter().map(|fetch| async move {
            let position = &state.pins[fetch.pin].position;
            let member =
                self.members.get(&position.origin.member).ok_or_else(|| expired("a member has left the view"))?;
            let token = fetch.offset.token.as_str();
            let limit = fetch.limit.min(i32::MAX as u64).to_string();
            let open = |origin| async move {
                let version = position.on(origin)?;
                // A member's own token holds its version already.
                let (version, matching) =
                    if token.is_empty() && !matches!(version, "" | "0") { (version, "Exact") } else { ("", "") };
                let request = self.merge.collection_request(member, &self.accept.header, Slot::LIST, |query| {
                    query.set("limit", &limit).set("continue", token);
                    query.set("resourceVersion", version).set("resourceVersionMatch", matching)
                })?;
                let call = &self.merge.call;
                Ok(ListReader::open(call.fetch(member, request).await?, Slot::LIST.allowance(&call.account)).await)
            };
            let answer = ask_member(&self.merge.call, member, open).await.map_err(|error| {
                // A 404 would read as "there is no such resource at all".
                from_member(member)(if error.code == StatusCode::NOT_FOUND {
                    expired("it no longer has the resource")
                } else {
                    error
                })
            })?;
            Ok::<_, ApiError>(OpenFetch { fetch, member: answer.member, reader: answer.value })
        });
        Ok(try_join_all(opened).await?.into())
    }
}

/// One page while it is being sent.
struct Page {
    source: PageSource,
    state: PagingState,
    writer: ListWriter,
    /// How many more items fit on the page.
    room: u64,
    /// Whether the caller set a limit, and so will follow a continue token.
    is_paged: bool,
    /// How many members without a count to fetch ahead. It grows while they turn out to have little.
    prefetch: usize,
    /// Whether a member was left out in mid-page. The headers may be gone, so only another page can warn about it.
    owes_a_warning: bool,
    /// The fetches that wait for their turn, in member order.
    fetches: VecDeque<OpenFetch>,
    current: Option<CurrentFetch>,
}

impl Page {
    async fn serve(
        source: PageSource,
        state: PagingState,
        probed: Vec<Arc<Envelope>>,
        limit: Option<u64>,
    ) -> Result<Chunks, ApiError> {
        let room = limit.unwrap_or(u64::MAX);
        let fetches = source.open(&state, room, 0).await?;
        let envelopes = probed
            .iter()
            .map(Arc::as_ref)
            .chain(fetches.iter().filter_map(|open| Some(open.reader.as_ref().ok()?.envelope())));
        let mut writer = ListWriter::new(&source.accept.form, envelopes);
        let head = stream::once(std::future::ready(Ok(writer.head())));
        let page = Self {
            source,
            state,
            writer,
            room,
            is_paged: limit.is_some(),
            prefetch: 0,
            owes_a_warning: false,
            fetches,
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

    /// The next batch of items, or `None` when the page is complete.
    async fn next_items(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            let Some(CurrentFetch { fetch, mut part, sent }) = self.current.take() else {
                if self.start_next_part().await? {
                    continue;
                }
                return Ok(None);
            };
            match part.read(self.room).await {
                Ok((count @ 1.., items)) => {
                    self.room -= count;
                    self.current = Some(CurrentFetch { fetch, part, sent: sent + count });
                    return Ok(Some(self.writer.items(items)));
                }
                Ok(_) => {}
                Err(error) => return self.leave_out(fetch, error).map(|()| None),
            }
            let has_unread = part.reader.has_item().await.map_err(|error| part.name_member(error))?;
            let rest = match (has_unread, part.reader.continue_token()) {
                (true, _) => Rest::Unread,
                (false, "") => Rest::Nothing,
                (false, token) => Rest::Continues { token: token.to_owned(), remaining: remaining(&part.reader) },
            };
            // The kind may follow the items, and on a later page there is nobody else to learn it from.
            if !self.writer.knows_kind() {
                part.reader.skip(u64::MAX).await.map_err(|error| part.name_member(error))?;
                self.writer.learn(&part.reader.envelope().type_meta);
            }
            if !self.state.record(fetch, sent, rest) {
                self.fetches.clear();
                // A member that sends empty pages gets to make the caller wait, not us.
                if sent == 0 {
                    return Ok(None);
                }
            }
        }
    }

    fn may_leave_out(&self) -> bool {
        self.is_paged && self.source.merge.view.on_member_failure == OnMemberFailure::Warn
    }

    /// Goes on without a member if its reply is malformed, and fails otherwise: after an outage, listing again gives a
    /// whole answer.
    fn leave_out(&mut self, fetch: Fetch, error: ApiError) -> Result<(), ApiError> {
        if !self.may_leave_out() || error.code != StatusCode::BAD_GATEWAY {
            return Err(error);
        }
        tracing::warn!(problem = error.message, "leaving a member out of the rest of a list");
        self.state.leave_out(fetch);
        self.owes_a_warning = true;
        Ok(())
    }

    /// Moves on to the next member's reply. Returns false when the page is complete.
    async fn start_next_part(&mut self) -> Result<bool, ApiError> {
        if self.fetches.is_empty() {
            self.prefetch = (self.prefetch * 2 + 1).min(self.state.pins.len());
            self.fetches = self.source.open(&self.state, self.room, self.prefetch).await?;
        }
        let Some(OpenFetch { fetch, member, reader }) = self.fetches.pop_front().filter(|_| self.room > 0) else {
            return Ok(false);
        };
        let mut reader = match reader {
            // A member with other columns starts a page of its own.
            Ok(reader) if !self.writer.fits(reader.envelope()) => return Ok(false),
            Ok(reader) => reader,
            Err(error) => return self.leave_out(fetch, from_member(&member)(error)).map(|()| false),
        };
        reader.skip(fetch.offset.skip).await.map_err(from_member(&member))?;
        let mut part = self.writer.part(member, reader, self.source.merge.stamp());
        part.validates = self.may_leave_out();
        self.current = Some(CurrentFetch { fetch, part, sent: 0 });
        Ok(true)
    }

    /// The end of the page, with its resourceVersion and continue token.
    fn tail(&self) -> Result<Bytes, ApiError> {
        let merge = &self.source.merge;
        let state = &self.state;
        let continues = !state.is_finished() || self.owes_a_warning;
        if continues && !self.is_paged {
            return Err(ApiError::bad_gateway("a member's list changed its form, or has empty pages"));
        }
        let positions = state.pins.iter().map(|pin| pin.position.clone());
        let version = merge.call.proxy.journals.list_version(positions, merge.is_qualified());
        Ok(self.writer.tail(&version, continues.then(|| state.encode()), state.remaining()))
    }
}
