//! Serving one page of a merged list; [`paging`](crate::modules::proxy::merge::paging) has the arithmetic.

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::StatusCode;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Chunks, ListWriter, Part, admit,
    prefetch::{Prefetcher, Ticket},
    source::PageSource,
    survey::survey,
};
use crate::{
    api::OnMemberFailure,
    modules::proxy::{
        call::{Call, from_member},
        merge::{
            Merge,
            fanout::{MemberFailure, gather_bytes, warn_about},
            paging::{Fetch, PagingState, Rest},
        },
        slot::Slot,
    },
    net::kube_http::{ApiError, accept::JsonAccept},
};

/// Serves the first page.
pub async fn first(merge: Merge, accept: JsonAccept, limit: u64) -> Result<Chunks, ApiError> {
    let own_slot = gather_bytes(&merge.call, 1, Slot::LIST);
    let mut memory = admit(&merge, own_slot + gather_bytes(&merge.call, merge.members().len(), Slot::SMALL)).await?;
    memory.split(own_slot).keep();
    let source = PageSource::new(&merge, accept);
    let eviction = share_eviction(source.call(), &merge.call);
    let (state, prefetcher) = survey(&merge, source, limit).await?;
    drop(memory);
    Page::serve(merge, state, prefetcher, limit, eviction).await
}

/// Serves the page that the caller's continue token points at.
pub async fn next(merge: Merge, accept: JsonAccept, limit: u64) -> Result<Chunks, ApiError> {
    let call = &merge.call;
    let query = &call.api.query;
    if !matches!(query.get("resourceVersion"), "" | "0") || !query.get("resourceVersionMatch").is_empty() {
        return Err(ApiError::bad_request("continue cannot be combined with resourceVersion or resourceVersionMatch"));
    }
    let state = PagingState::decode(query.get("continue"))
        .map_err(|_| ApiError::bad_request("this continue token was not issued by a view; start the list again"))?;
    admit(&merge, gather_bytes(call, 1, Slot::LIST)).await?.keep();
    let parked = call.proxy.parked_lists.take(&merge);
    let prefetcher = parked.unwrap_or_else(|| Prefetcher::new(PageSource::new(&merge, accept)));

    let member_with = |key| prefetcher.source.members.get(key);
    let earlier_failure = || ApiError::unavailable("it did not answer properly for an earlier page");
    let left_out = state.left_out.iter().filter_map(member_with);
    let left_out: Vec<_> =
        left_out.map(|member| MemberFailure { member: member.clone(), error: earlier_failure() }).collect();
    let pinned = state.pins.iter().filter_map(|pin| member_with(&pin.position.origin.member));
    call.notes.served_by(pinned.map(|member| member.name.as_str()));
    warn_about(call, &left_out.iter().collect::<Vec<_>>());
    let eviction = share_eviction(prefetcher.source.call(), call);
    Page::serve(merge, state, prefetcher, if limit == 0 { u64::MAX } else { limit }, eviction).await
}

/// Ends a `page` when the budget wants back what its `list` has fetched, even if nobody reads that page.
fn share_eviction(list: &Call, page: &Call) -> AbortOnDropHandle<()> {
    let (list, page) = (list.account.clone(), page.account.clone());
    AbortOnDropHandle::new(tokio::spawn(async move {
        list.evicted().await;
        page.evict();
    }))
}

/// One page while it is being sent.
struct Page {
    merge: Merge,
    state: PagingState,
    prefetcher: Prefetcher,
    writer: ListWriter,
    /// How many more items fit on the page.
    room: u64,
    /// Whether a member was left out in mid-page. The headers may be gone, so only another page can warn about it.
    owes_a_warning: bool,
    current: Option<Current>,
    _eviction: AbortOnDropHandle<()>,
}

/// The reply whose items are being sent.
struct Current {
    ticket: Ticket,
    part: Part,
    /// How many of its items are on this page.
    sent: u64,
    /// Whether all its items go on this page, however many they are.
    overflows: bool,
}

impl Page {
    async fn serve(
        merge: Merge,
        state: PagingState,
        mut prefetcher: Prefetcher,
        room: u64,
        eviction: AbortOnDropHandle<()>,
    ) -> Result<Chunks, ApiError> {
        let source = prefetcher.source.clone();
        let mut writer = ListWriter::new(&source.accept.form, prefetcher.begin_page(&state, room).await?);
        merge.call.notes.take_warnings_from(&source.call().notes);
        let head = stream::iter([Ok(writer.head())]);
        let page =
            Self { merge, state, prefetcher, writer, room, owes_a_warning: false, current: None, _eviction: eviction };
        let rest = stream::try_unfold(Some(Box::new(page)), |page| async {
            let Some(mut page) = page else { return Ok(None) };
            Ok(Some(match page.next_items().await? {
                Some(items) => (items, Some(page)),
                None => (page.finish(), None),
            }))
        });
        Ok(head.chain(rest).boxed())
    }

    /// The next batch of items, or `None` when the page is complete.
    async fn next_items(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            let Some(mut current) = self.current.take() else {
                if self.room > 0 && self.start_next_reply().await? {
                    continue;
                }
                return Ok(None);
            };
            self.prefetcher.fetch_ahead(&self.state);
            let goes_on = match self.read(&mut current).await {
                Ok(Some(items)) => {
                    self.current = Some(current);
                    return Ok(Some(self.writer.items(items)));
                }
                Ok(None) => self.end_reply(current).await?,
                Err(error) => self.recover(current, error).await?,
            };
            if !goes_on {
                return Ok(None);
            }
        }
    }

    /// The next items of `current` that belong on this page.
    async fn read(&mut self, current: &mut Current) -> Result<Option<Bytes>, ApiError> {
        let Current { ticket, part, sent, overflows } = current;
        if ticket.passed < ticket.fetch.offset.skip {
            let skipped = part.reader.skip(ticket.fetch.offset.skip - ticket.passed).await;
            ticket.passed += skipped.map_err(|error| part.name_member(error))?;
        }
        if self.room == 0 && !*overflows {
            let has_more = part.reader.has_item().await.map_err(|error| part.name_member(error))?;
            // An API that ignores `limit` is passed on as it answers, in one piece.
            let has_next_token = !part.reader.continue_token().is_empty();
            *overflows = has_more && !self.prefetcher.can_resume(&self.state, ticket, has_next_token).await;
        }
        let (count, items) = part.read(if *overflows { u64::MAX } else { self.room }).await?;
        self.room = self.room.saturating_sub(count);
        ticket.passed += count;
        *sent += count;
        Ok((count > 0).then_some(items))
    }

    /// Records where a reply has ended, or the page has ended in it. Returns whether the page goes on.
    async fn end_reply(&mut self, Current { mut ticket, mut part, sent, .. }: Current) -> Result<bool, ApiError> {
        let pin = ticket.fetch.pin;
        let has_unread = part.reader.has_item().await.map_err(|error| part.name_member(error))?;
        let rest = match (has_unread, part.reader.continue_token()) {
            (true, _) => Rest::Unread,
            (false, "") => Rest::Nothing,
            (false, token) => Rest::Continues { token: token.to_owned(), remaining: part.reader.remaining() },
        };
        let is_finished = self.state.record(ticket.fetch.clone(), sent, rest);
        // The kind may follow the items, and on a later page there may be nobody else to learn it from.
        let reads_for_kind = !self.writer.knows_kind() && has_unread;
        if reads_for_kind {
            part.reader.skip(u64::MAX).await.map_err(|error| part.name_member(error))?;
        }
        self.writer.learn(&part.reader.envelope().type_meta);

        if !has_unread {
            self.prefetcher.end(&ticket, &part.reader, is_finished);
        } else if reads_for_kind {
            self.prefetcher.forget(pin);
        } else {
            ticket.fetch.offset = self.state.offset.clone();
            self.prefetcher.put_back(ticket, part.reader);
        }
        // A member that sends empty pages gets to make the caller wait, not us.
        Ok(is_finished || sent > 0)
    }

    /// Goes on after a reply has failed, if that is possible. Returns whether the page goes on.
    async fn recover(&mut self, current: Current, error: ApiError) -> Result<bool, ApiError> {
        let Current { ticket, part, sent, .. } = current;
        let may_have_timed_out = error.code != StatusCode::BAD_GATEWAY && self.prefetcher.is_from_earlier_page(&ticket);
        let has_next_token = !part.reader.continue_token().is_empty();
        if may_have_timed_out && (sent == 0 || self.prefetcher.can_resume(&self.state, &ticket, has_next_token).await) {
            self.prefetcher.forget(ticket.fetch.pin);
            self.state.record(ticket.fetch, sent, Rest::Unread);
            return Ok(true);
        }
        self.leave_out(ticket.fetch, error).map(|()| false)
    }

    fn may_leave_out(&self) -> bool {
        self.merge.policy() == OnMemberFailure::Warn
    }

    /// Goes on without a member if its reply is malformed, and fails otherwise: after an outage, listing again gives a
    /// whole answer.
    fn leave_out(&mut self, fetch: Fetch, error: ApiError) -> Result<(), ApiError> {
        if !self.may_leave_out() || error.code != StatusCode::BAD_GATEWAY {
            return Err(error);
        }
        tracing::warn!(problem = error.message, "leaving a member out of the rest of a list");
        self.prefetcher.forget(fetch.pin);
        self.state.leave_out(fetch);
        self.owes_a_warning = true;
        Ok(())
    }

    /// Moves on to the next reply. Returns false when the page is complete.
    async fn start_next_reply(&mut self) -> Result<bool, ApiError> {
        let Some((ticket, reply)) = self.prefetcher.next(&self.state, self.room).await? else { return Ok(false) };
        let member = self.prefetcher.source.member_at(&self.state.pins[ticket.fetch.pin].position)?.clone();
        let reader = match reply {
            Ok(reader) => reader,
            Err(error) => return self.leave_out(ticket.fetch, from_member(&member)(error)).map(|()| false),
        };
        // A member with other columns starts a page of its own.
        if !self.writer.fits(reader.envelope()) {
            self.prefetcher.put_back(ticket, reader);
            return Ok(false);
        }
        let mut part = self.writer.part(member, reader, self.merge.stamp());
        part.validates = self.may_leave_out();
        self.current = Some(Current { ticket, part, sent: 0, overflows: false });
        Ok(true)
    }

    /// The end of the page, with its resourceVersion and continue token.
    fn finish(self) -> Bytes {
        let Self { merge, state, mut prefetcher, writer, owes_a_warning, .. } = self;
        let proxy = &merge.call.proxy;
        let token = (!state.is_finished() || owes_a_warning).then(|| state.encode());
        if let Some(token) = &token {
            prefetcher.fetch_ahead(&state);
            proxy.parked_lists.park(&merge.call, token, prefetcher);
        }
        let positions = state.pins.iter().map(|pin| pin.position.clone());
        writer.tail(&proxy.journals.list_version(positions, merge.view.names), token, state.remaining())
    }
}
