//! Fetching members' items before the page that needs them is asked for.
//!
//! A reply that is fetched ahead stays as the member sent it, in its flow-control window. Nothing here decides what a
//! page holds: whatever is missing or has failed is fetched again from the offset in the continue token.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::source::{PageSource, Reply};
use crate::{
    modules::proxy::{
        call::Call,
        json::Envelope,
        merge::{
            MAX_OPEN_LISTS, fanout,
            paging::{Fetch, Horizon, PagingState, Requested},
            reader::ListReader,
        },
        slot::Slot,
    },
    net::{
        http2::window_for,
        kube_http::{ApiError, headers::accepts_gzip},
        memory::{Class, Reservation},
    },
};

/// How many pages are fetched with the first. The horizon grows by this factor with each page, so that little is wasted
/// on a caller who wants only one.
pub const FIRST_HORIZON_PAGES: u64 = 4;
const MAX_HORIZON_PAGES: u64 = 64;
/// The horizon has one more page for each such part of the members' round trip.
const ROUND_TRIP_PER_PAGE: Duration = Duration::from_millis(2);
/// The bounds of the horizon in bytes. Between them, it is what the line carries in so many round trips.
const HORIZON_BYTES: (usize, usize) = (4 << 20, 32 << 20);
const HORIZON_ROUND_TRIPS: u32 = 4;
/// How many fetches cover the horizon on one large member.
const FETCHES_PER_HORIZON: u64 = 4;
/// The most items in one fetch, unless a page has more.
const MAX_FETCH_ITEMS: u64 = 5000;
/// How many members without a count are expected to fill a page.
const UNCOUNTED_PER_PAGE: u64 = 8;
/// How long a reply is kept. API servers cut one off after a minute, and the caller's rights may change.
const MAX_AGE: Duration = Duration::from_secs(30);

/// What an item is taken to need on the wire, until some have been seen.
pub fn expected_item_bytes(call: &Call) -> usize {
    if accepts_gzip(&call.head.headers) { 512 } else { 4096 }
}

/// The replies that one paged list has asked for ahead.
pub struct Prefetcher {
    pub source: Arc<PageSource>,
    /// The forms of the members' lists, if this list began on this replica.
    forms: Vec<Arc<Envelope>>,
    /// By the index of their pins.
    members: BTreeMap<usize, MemberQueue>,
    /// Whether the member of a pin honours `limit`, where that is known or being found out.
    honours_limit: HashMap<usize, BoxFuture<'static, bool>>,
    /// The number of the page that is being served, from one.
    page: u32,
    page_size: u64,
    round_trip: Duration,
    /// The bytes and the items of recent replies.
    recent: (u64, u64),
}

/// One member's replies, in the order of their items.
#[derive(Default)]
struct MemberQueue {
    replies: VecDeque<Queued>,
    /// The member's token for what follows the last reply, once that is known.
    next_token: Option<String>,
}

struct Queued {
    ticket: Ticket,
    reply: Pending,
}

/// What a reply was asked for with, and what pays for it.
pub struct Ticket {
    pub fetch: Fetch,
    /// How many of the reply's items have been skipped or sent.
    pub passed: u64,
    /// The page during which it was asked for, and when.
    page: u32,
    asked_at: Instant,
    /// `None` if the page's own slot pays for it.
    memory: Option<Reservation>,
}

enum Pending {
    Opening(AbortOnDropHandle<Result<Box<Reply>, ApiError>>),
    Open(Result<Box<Reply>, ApiError>),
}

impl MemberQueue {
    /// Takes note of the last reply's head, if that has arrived. Returns whether it is still to come.
    fn poll_last(&mut self) -> bool {
        let Some(Queued { reply, .. }) = self.replies.back_mut() else { return false };
        if let Pending::Opening(task) = reply {
            if !task.is_finished() {
                return true;
            }
            let Some(ended) = task.now_or_never() else { return true };
            *reply = Pending::Open(flatten(ended));
        }
        if let (Pending::Open(Ok(reply)), None) = (reply, &self.next_token)
            && let Ok(reader) = &**reply
        {
            self.next_token = Some(reader.continue_token().to_owned()).filter(|token| !token.is_empty());
        }
        false
    }

    /// Waits for the first reply's head.
    async fn first(&mut self) -> Option<&Queued> {
        let Queued { reply, .. } = self.replies.front_mut()?;
        if let Pending::Opening(task) = reply {
            *reply = Pending::Open(flatten(task.await));
        }
        self.poll_last();
        self.replies.front()
    }

    fn requested(&self) -> Requested<'_> {
        let unread = |queued: &Queued| queued.ticket.fetch.limit.saturating_sub(queued.ticket.fetch.offset.skip);
        let items = self.replies.iter().map(unread).fold(0, u64::saturating_add);
        Requested { items, next_token: self.next_token.as_deref() }
    }
}

fn flatten<T>(ended: Result<Result<T, ApiError>, tokio::task::JoinError>) -> Result<T, ApiError> {
    ended.unwrap_or_else(|_| Err(ApiError::unavailable("fetching from a member failed")))
}

impl Prefetcher {
    pub fn new(source: Arc<PageSource>) -> Self {
        let round_trip = source.members.values().filter_map(|member| member.backend.latency()).max();
        Self {
            recent: (expected_item_bytes(source.call()) as u64, 1),
            source,
            forms: Vec::new(),
            members: BTreeMap::new(),
            honours_limit: HashMap::new(),
            page: 0,
            page_size: 1,
            round_trip: round_trip.unwrap_or_default(),
        }
    }

    /// Takes what the first round has learnt of a pin's member.
    pub fn learn(&mut self, pin: usize, form: Arc<Envelope>, honours_limit: bool) {
        if !self.forms.iter().any(|known| Arc::ptr_eq(known, &form)) {
            self.forms.push(form);
        }
        if honours_limit {
            self.honours_limit.insert(pin, std::future::ready(true).boxed());
        }
    }

    /// Takes a reply of the first round.
    pub fn add(&mut self, fetch: Fetch, reader: Box<ListReader>, memory: Reservation) {
        let ticket = self.ticket(fetch, Some(memory));
        self.put_back(ticket, *reader);
    }

    /// Keeps a reply whose items from `ticket`'s offset on are unsent.
    pub fn put_back(&mut self, ticket: Ticket, reader: ListReader) {
        if ticket.memory.is_none() {
            return self.forget(ticket.fetch.pin);
        }
        let queue = self.members.entry(ticket.fetch.pin).or_default();
        queue.replies.push_front(Queued { ticket, reply: Pending::Open(Ok(Box::new(Ok(reader)))) });
    }

    /// Drops what was fetched from a pin's member.
    pub fn forget(&mut self, pin: usize) {
        self.members.remove(&pin);
    }

    /// Starts the fetches for a page of `size` items, and waits for those that it is sure to need. Returns the forms of
    /// their lists. An error here can still be the page's status.
    pub async fn begin_page(&mut self, state: &PagingState, size: u64) -> Result<Vec<&Envelope>, ApiError> {
        self.page += 1;
        self.page_size = size;
        self.drop_stale(state);
        self.fetch_ahead(state);
        self.ask_where_pages_end(state);
        let needed: Vec<usize> = state.counted_within(size).map(|(pin, _)| pin).collect();
        if let Some(fetch) = state.next_fetch(size) {
            self.open_next(state, fetch).await?;
        }
        for pin in &needed {
            let Some(queue) = self.members.get_mut(pin) else { continue };
            if let Some(Queued { ticket, reply: Pending::Open(Err(error)) }) = queue.first().await
                && is_final(error, ticket, self.page)
            {
                return Err(error.clone());
            }
        }
        let opened = needed.iter().filter_map(|pin| match &self.members.get(pin)?.replies.front()?.reply {
            Pending::Open(Ok(reply)) => Some((**reply).as_ref().ok()?.envelope()),
            _ => None,
        });
        Ok(self.forms.iter().map(Arc::as_ref).chain(opened).collect())
    }

    /// Drops replies that are old, or whose member is down or another cluster by now.
    fn drop_stale(&mut self, state: &PagingState) {
        self.members.retain(|&pin, queue| {
            let position = &state.pins[pin].position;
            let origin =
                self.source.member_at(position).and_then(|member| fanout::origin(member, member.backend.health()));
            origin.is_ok_and(|origin| origin == position.origin)
                && queue.replies.iter().all(|queued| queued.ticket.asked_at.elapsed() < MAX_AGE)
        });
    }

    /// The reply with the next items, and `None` at the end of the list. `room` is how many the page can take.
    pub async fn next(&mut self, state: &PagingState, room: u64) -> Result<Option<(Ticket, Reply)>, ApiError> {
        let Some(fetch) = state.next_fetch(room) else { return Ok(None) };
        let pin = fetch.pin;
        self.fetch_ahead(state);
        self.open_next(state, fetch).await?;
        match self.members.get_mut(&pin).and_then(|queue| queue.replies.pop_front()) {
            Some(Queued { ticket, reply: Pending::Open(reply) }) => Ok(Some((ticket, *reply?))),
            _ => Err(ApiError::unavailable("a member's reply was lost")),
        }
    }

    /// Sees to it that the first reply of `fetch`'s member is open and starts at its offset.
    async fn open_next(&mut self, state: &PagingState, fetch: Fetch) -> Result<(), ApiError> {
        let pin = fetch.pin;
        if let Some(queue) = self.members.get_mut(&pin)
            && let Some(Queued { ticket, reply: Pending::Open(reply) }) = queue.first().await
            && ticket.fetch.offset == fetch.offset
        {
            match reply.as_deref() {
                Ok(Ok(_)) => return Ok(()),
                Ok(Err(error)) if is_final(error, ticket, self.page) => return Ok(()),
                Err(error) if is_final(error, ticket, self.page) => return Err(error.clone()),
                _ => {}
            }
        }
        self.forget(pin);
        let reply = Box::pin(self.source.open(&state.pins[pin].position, &fetch, Slot::LIST)).await?;
        let queued = Queued { ticket: self.ticket(fetch, None), reply: Pending::Open(Ok(Box::new(reply))) };
        let queue = self.members.entry(pin).or_default();
        queue.replies.push_back(queued);
        queue.poll_last();
        Ok(())
    }

    /// Starts the fetches that are missing within the horizon, as far as there is memory to spare.
    pub fn fetch_ahead(&mut self, state: &PagingState) {
        let opening = self.members.values_mut().map(MemberQueue::poll_last).filter(|&is_opening| is_opening).count();
        let plan = state.plan(self.horizon(), |pin| Some(self.members.get(&pin)?.requested()));
        for fetch in plan.into_iter().take(MAX_OPEN_LISTS.saturating_sub(opening)) {
            let call = self.source.call();
            let Ok(memory) = call.account.try_reserve(Class::ReadAhead, Slot::LIST.bytes() + call.copied_bytes())
            else {
                return;
            };
            let pin = &state.pins[fetch.pin];
            let items =
                pin.remaining.map_or(fetch.limit, |count| count.saturating_add(fetch.offset.skip).min(fetch.limit));
            let slot = Slot::LIST.holding((items as usize).saturating_mul(self.item_bytes() * 5 / 4));
            let (source, position, asked) = (self.source.clone(), pin.position.clone(), fetch.clone());
            let task = tokio::spawn(async move { source.open(&position, &asked, slot).await.map(Box::new) });
            let queued = Queued {
                ticket: self.ticket(fetch, Some(memory)),
                reply: Pending::Opening(AbortOnDropHandle::new(task)),
            };
            let queue = self.members.entry(queued.ticket.fetch.pin).or_default();
            queue.next_token = None;
            queue.replies.push_back(queued);
        }
    }

    fn horizon(&self) -> Horizon {
        let on_this_line = FIRST_HORIZON_PAGES + self.round_trip.div_duration_f64(ROUND_TRIP_PER_PAGE) as u64;
        // A list that has come from another replica may go on to yet another.
        let rounds = self.page.saturating_sub(self.forms.is_empty().into());
        let pages = FIRST_HORIZON_PAGES.saturating_pow(rounds).min(on_this_line).min(MAX_HORIZON_PAGES);
        let bytes = window_for(self.round_trip * HORIZON_ROUND_TRIPS).clamp(HORIZON_BYTES.0, HORIZON_BYTES.1);
        let items = self.page_size.saturating_mul(pages).min((bytes / self.item_bytes()) as u64).max(1);
        Horizon {
            items,
            per_fetch: (items / FETCHES_PER_HORIZON).min(MAX_FETCH_ITEMS).max(self.page_size),
            per_uncounted: self.page_size.min(items).div_ceil(UNCOUNTED_PER_PAGE),
        }
    }

    fn item_bytes(&self) -> usize {
        (self.recent.0 / self.recent.1).max(1) as usize
    }

    /// Takes note of a reply that has been read to its end, and of the size of its items.
    pub fn end(&mut self, ticket: &Ticket, reader: &ListReader, is_member_finished: bool) {
        let pin = ticket.fetch.pin;
        if is_member_finished || self.members.get(&pin).is_some_and(|queue| queue.replies.is_empty()) {
            self.forget(pin);
        }
        if ticket.passed > 0 {
            self.recent = (self.recent.0 / 2 + reader.received_bytes(), self.recent.1 / 2 + ticket.passed);
        }
    }

    fn ticket(&self, fetch: Fetch, memory: Option<Reservation>) -> Ticket {
        Ticket { fetch, passed: 0, page: self.page.max(1), asked_at: Instant::now(), memory }
    }

    /// Whether `ticket`'s reply was asked for before this page, and so may have waited too long for its reader.
    pub fn is_from_earlier_page(&self, ticket: &Ticket) -> bool {
        ticket.page < self.page
    }

    /// Whether the rest of a reply can be had again by skipping what was sent. That takes a member that keeps its
    /// order, which only one that honours `limit` is bound to.
    pub async fn can_resume(&mut self, state: &PagingState, ticket: &Ticket, has_next_token: bool) -> bool {
        let Fetch { pin, offset, limit } = &ticket.fetch;
        if !offset.token.is_empty() || has_next_token {
            return true;
        }
        if ticket.passed >= *limit {
            return false;
        }
        self.ask_about_limit(state, *pin);
        let Some(answer) = self.honours_limit.get_mut(pin) else { return state.pins[*pin].remaining.is_none() };
        let honours_limit = (&mut *answer).await;
        *answer = std::future::ready(honours_limit).boxed();
        honours_limit
    }

    /// Finds out ahead whether the members in whose items the coming pages will end honour `limit`.
    fn ask_where_pages_end(&mut self, state: &PagingState) {
        for (pin, before) in state.counted_within(self.horizon().items) {
            let has_token = before == 0 && !state.offset.token.is_empty();
            if !has_token && state.pins[pin].remaining > Some(self.page_size - before % self.page_size) {
                self.ask_about_limit(state, pin);
            }
        }
    }

    fn ask_about_limit(&mut self, state: &PagingState, pin: usize) {
        // Only a member that has given a continue token lacks a count.
        if state.pins[pin].remaining.is_some()
            && !self.honours_limit.contains_key(&pin)
            && let Ok(memory) = self.source.call().account.try_reserve(Class::Backlog, Slot::SMALL.bytes())
        {
            let (source, position) = (self.source.clone(), state.pins[pin].position.clone());
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                let _memory = memory;
                source.honours_limit(&position, pin).await
            }));
            self.honours_limit.insert(pin, task.map(|answer| answer.unwrap_or(false)).boxed());
        }
    }
}

/// Whether a fetch that has failed is not worth another try during `page`.
fn is_final(error: &ApiError, ticket: &Ticket, page: u32) -> bool {
    ticket.memory.is_none() || (ticket.page == page && !error.is_exhausted())
}
