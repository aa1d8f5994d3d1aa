//! The first round of a paged list, which asks every member at once for its first few items.
//!
//! That yields each member's resourceVersion, its columns and usually its item count. The replies are kept, so a short
//! list needs no other round.

use std::sync::Arc;

use super::{
    Forms, Freshness, keep_one_form,
    prefetch::{FIRST_HORIZON_PAGES, Prefetcher, expected_item_bytes},
    source::PageSource,
};
use crate::{
    modules::proxy::{
        json::Envelope,
        merge::{
            Merge,
            fanout::{MemberAnswer, ask_member, gather_with},
            paging::{Fetch, PagingState, Pin},
            reader::ListReader,
            tools,
            version::MemberKey,
        },
        slot::Slot,
        views::ViewMember,
    },
    net::{
        kube_http::ApiError,
        memory::{Class, Reservation},
    },
};

/// The most items that one member is asked for.
const MAX_SHARE: u64 = 500;
/// How much of the members' replies is kept in all, and how much of each at least.
const MAX_KEPT_BYTES: usize = 8 << 20;
const MIN_KEPT_BYTES: usize = 128 << 10;
/// The memory of a reply that has arrived whole, apart from its text.
const ARRIVED_BYTES: usize = 2 << 10;

/// What the first round has learnt of one member.
struct Surveyed {
    pin: Pin,
    form: Arc<Envelope>,
    /// Whether it gave a continue token.
    honours_limit: bool,
    reply: Option<(Box<ListReader>, Reservation)>,
}

/// What the first round asks of each member.
struct Survey<'a> {
    source: &'a PageSource,
    freshness: Freshness,
    forms: Forms,
    /// The limit on each reply.
    share: u64,
    max_kept_bytes: usize,
    /// The first member whose items are too far ahead to keep.
    first_dropped: Option<&'a ViewMember>,
}

/// Pins the members of `merge`, for pages of `limit` items.
pub async fn survey(merge: &Merge, source: Arc<PageSource>, limit: u64) -> Result<(PagingState, Prefetcher), ApiError> {
    let members = merge.members();
    let horizon = limit.saturating_mul(FIRST_HORIZON_PAGES);
    let share = (horizon / members.len().max(1) as u64).clamp(1, limit.min(MAX_SHARE));
    let survey = Survey {
        source: &source,
        freshness: Freshness::of(merge)?,
        forms: Forms::default(),
        share,
        max_kept_bytes: (MAX_KEPT_BYTES / members.len().max(1)).max(MIN_KEPT_BYTES),
        first_dropped: members.get((horizon / share) as usize),
    };
    let mut gathered = gather_with(&merge.call, &members, |member| survey.ask(member)).await?;
    keep_one_form(&mut gathered, |surveyed| &surveyed.form);
    merge.call.notes.take_warnings_from(&source.call().notes);
    gathered.enforce_policy(&merge.call, merge.policy())?;

    let non_empty = gathered.answers.iter().filter(|answer| answer.value.pin.remaining != Some(0));
    tools::check_sources(merge, &non_empty.map(|answer| answer.member.clone()).collect::<Vec<_>>())?;
    let left_out = gathered.left_out().map(|failure| MemberKey::of(&failure.member.id())).collect();
    let mut state = PagingState { left_out, ..PagingState::default() };
    let mut prefetcher = Prefetcher::new(source.clone());
    for (index, answer) in gathered.answers.into_iter().enumerate() {
        let Surveyed { pin, form, honours_limit, reply } = answer.value;
        state.pins.push(pin);
        prefetcher.learn(index, form, honours_limit);
        if let Some((reader, memory)) = reply {
            prefetcher.add(Fetch { pin: index, offset: Default::default(), limit: share }, reader, memory);
        }
    }
    Ok((state, prefetcher))
}

impl Survey<'_> {
    async fn ask(&self, member: &ViewMember) -> Result<MemberAnswer<Surveyed>, ApiError> {
        let call = self.source.call();
        let slot = Slot::SMALL.holding(self.share as usize * expected_item_bytes(call));
        let open = |origin| async move {
            let response = self.source.request(member, self.freshness.on(origin)?, self.share, "", slot).await?;
            ListReader::open_validated(response, slot.allowance(&call.account)).await.map(Box::new)
        };
        let MemberAnswer { member, origin, value: mut reader } = ask_member(call, member, open).await?;

        let mut is_kept = self.first_dropped.is_none_or(|first| member.order() < first.order());
        // Custom resources' lists have their metadata last, and a list that ends here has to be counted.
        let has_told_all = !reader.version().is_empty() && !reader.continue_token().is_empty();
        let seen = if has_told_all && !reader.has_arrived() {
            self.share
        } else if let Some(count) = reader.count_ahead(if is_kept { self.max_kept_bytes } else { 0 }).await? {
            count
        } else {
            is_kept = false;
            reader.skip(u64::MAX).await?
        };
        let honours_limit = !reader.continue_token().is_empty();
        let unseen = if honours_limit { reader.remaining().filter(|&count| count > 0) } else { Some(0) };
        let pin = Pin { position: origin.at(reader.version()), remaining: unseen.map(|count| count + seen) };

        let envelope = reader.envelope().clone();
        // What is in its buffer beyond the slot's is paid for already.
        let bytes =
            if reader.has_arrived() { slot.bytes().min(ARRIVED_BYTES + reader.buffered()) } else { slot.bytes() };
        is_kept &= pin.remaining != Some(0) && reader.buffered() <= self.max_kept_bytes + MIN_KEPT_BYTES;
        let memory = is_kept.then(|| call.account.try_reserve(Class::ReadAhead, bytes).ok()).flatten();
        let reply = Some(reader).zip(memory);
        let form = self.forms.share(call, &envelope).await?;
        Ok(MemberAnswer { member, origin, value: Surveyed { pin, form, honours_limit, reply } })
    }
}
