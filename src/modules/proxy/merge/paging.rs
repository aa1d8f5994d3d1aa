//! The arithmetic of paging over members, and the continue token that carries it from page to page.
//!
//! Page one pins every member at a resourceVersion. Pages then walk the members in name order, reading each at its
//! pin. The token is `c1-` and base64url, and needs nothing from the replica that issued it.

use super::version::{MemberKey, Position, read_all, read_array, read_text, seal, unseal, write_text};
use crate::net::kube_http::protobuf::{Malformed, put_varint, take_varint};

const PREFIX: &str = "c1-";

/// The resourceVersion at which every page reads one member.
#[derive(Clone, Debug, PartialEq)]
pub struct Pin {
    pub position: Position,
    /// How many items are still to be read. Members do not count them when there is a selector.
    pub remaining: Option<u64>,
}

/// Where in a member's list to go on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offset {
    /// The member's own continue token, or empty for its start.
    pub token: String,
    /// Items after that which were already sent. Only a member that honours `limit` repeats its order.
    pub skip: u64,
}

/// How far a paged list has come. It is the content of a continue token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PagingState {
    pub pins: Vec<Pin>,
    /// The offset in the list of the first pin that has items remaining.
    pub offset: Offset,
    /// The members that the list lacks, so that every page can repeat the warning of the first.
    pub left_out: Vec<MemberKey>,
}

/// One request to a member.
#[derive(Clone, Debug)]
pub struct Fetch {
    /// The index of the member's pin.
    pub pin: usize,
    pub offset: Offset,
    pub limit: u64,
}

/// How far ahead of the caller to fetch.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    pub items: u64,
    /// The most items to ask for at a time.
    pub per_fetch: u64,
    /// How many items to expect of a member that gives no count.
    pub per_uncounted: u64,
}

/// What one member has been asked for already.
pub struct Requested<'a> {
    pub items: u64,
    /// The member's token for what follows those, once it has given one.
    pub next_token: Option<&'a str>,
}

/// How a fetch ended.
pub enum Rest {
    /// The page filled up while the member's reply still had items.
    Unread,
    /// The member's reply ended with a continue token.
    Continues { token: String, remaining: Option<u64> },
    /// The member has no more items.
    Nothing,
}

impl PagingState {
    fn unfinished(&self) -> impl Iterator<Item = (usize, &Pin)> {
        self.pins.iter().enumerate().filter(|(_, pin)| pin.remaining != Some(0))
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished().next().is_none()
    }

    /// How many items are still to come, if every member counts them.
    pub fn remaining(&self) -> Option<u64> {
        self.pins.iter().try_fold(0, |sum: u64, pin| sum.checked_add(pin.remaining?))
    }

    /// The fetch for exactly the next `room` items of the member whose turn it is.
    pub fn next_fetch(&self, room: u64) -> Option<Fetch> {
        let (pin, _) = self.unfinished().next()?;
        Some(Fetch { pin, offset: self.offset.clone(), limit: self.offset.skip.saturating_add(room) })
    }

    /// The fetches that are missing within `horizon`, nearest first. `requested` is given the index of a pin.
    pub fn plan<'a>(&self, horizon: Horizon, requested: impl Fn(usize) -> Option<Requested<'a>>) -> Vec<Fetch> {
        let mut fetches = Vec::new();
        let mut left = horizon.items;
        let mut start = self.offset.clone();
        for (pin, Pin { remaining, .. }) in self.unfinished() {
            if left == 0 {
                break;
            }
            let start = std::mem::take(&mut start);
            let (asked, offset) = match requested(pin) {
                None => (0, Some(start)),
                Some(Requested { items, next_token }) => {
                    (items, next_token.map(|token| Offset { token: token.to_owned(), skip: 0 }))
                }
            };
            let continues = offset.as_ref().is_some_and(|offset| !offset.token.is_empty());
            if let Some(offset) = offset.filter(|_| asked < left) {
                fetches.push(Fetch { pin, limit: offset.skip.saturating_add(horizon.per_fetch), offset });
            }
            let guess = horizon.per_uncounted.saturating_add(if continues { asked } else { 0 });
            left = left.saturating_sub(remaining.unwrap_or(guess));
        }
        fetches
    }

    /// The pins that the next `items` come from, with the items before each, as far as the members count them.
    pub fn counted_within(&self, items: u64) -> impl Iterator<Item = (usize, u64)> {
        let mut before = Some(0);
        self.unfinished().map_while(move |(index, pin)| {
            let start: u64 = before.filter(|&start| start < items)?;
            before = pin.remaining.map(|count| start.saturating_add(count));
            Some((index, start))
        })
    }

    /// Records that `sent` items of `fetch` went out. Returns whether the member is finished.
    pub fn record(&mut self, fetch: Fetch, sent: u64, rest: Rest) -> bool {
        let pin = &mut self.pins[fetch.pin];
        // A count of zero beside more items is a wrong count.
        (self.offset, pin.remaining) = match rest {
            Rest::Unread => (
                Offset { skip: fetch.offset.skip.saturating_add(sent), ..fetch.offset },
                pin.remaining.and_then(|count| count.checked_sub(sent)).filter(|&count| count > 0),
            ),
            Rest::Continues { token, remaining } => (Offset { token, skip: 0 }, remaining.filter(|&count| count > 0)),
            Rest::Nothing => (Offset::default(), Some(0)),
        };
        pin.remaining == Some(0)
    }

    /// Leaves a member out in the middle of the list.
    pub fn leave_out(&mut self, fetch: Fetch) {
        self.left_out.push(self.pins[fetch.pin].position.origin.member);
        self.record(fetch, 0, Rest::Nothing);
    }

    pub fn encode(&self) -> String {
        let mut bytes = Vec::new();
        write_text(&mut bytes, &self.offset.token);
        put_varint(&mut bytes, self.offset.skip);
        put_varint(&mut bytes, self.pins.len() as u64);
        for pin in &self.pins {
            pin.position.write(&mut bytes);
            put_varint(&mut bytes, pin.remaining.map_or(0, |count| count.saturating_add(1)));
        }
        bytes.extend(self.left_out.iter().flat_map(|key| key.0));
        seal(PREFIX, bytes)
    }

    pub fn decode(token: &str) -> Result<Self, Malformed> {
        let bytes = unseal(PREFIX, token)?;
        let input = &mut bytes.as_slice();
        let offset = Offset { token: read_text(input)?, skip: take_varint(input)? };
        let pins = (0..take_varint(input)?)
            .map(|_| Ok(Pin { position: Position::read(input)?, remaining: take_varint(input)?.checked_sub(1) }))
            .collect::<Result<Vec<_>, _>>()?;
        // A forged token must not multiply one request into many to the same member.
        let members: std::collections::HashSet<_> = pins.iter().map(|pin| pin.position.origin.member).collect();
        if members.len() < pins.len() {
            return Err(Malformed);
        }
        Ok(Self { pins, offset, left_out: read_all(input, |input| read_array(input).map(MemberKey))? })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, VecDeque};

    use proptest::prelude::*;

    use super::{super::version::MemberOrigin, *};

    #[derive(Clone, Debug)]
    struct Member {
        items: u64,
        /// What it claims to have left, as an offset from the truth.
        miscount: Option<i64>,
    }

    impl Member {
        fn count(&self, from: u64) -> Option<u64> {
            Some((self.items - from).saturating_add_signed(self.miscount?).max(u64::from(self.items > from)))
        }

        /// The items of the reply to `fetch` that are not skipped, and its continue token.
        fn answer(&self, fetch: &Fetch) -> (std::ops::Range<u64>, Option<String>) {
            let start: u64 = fetch.offset.token.parse().unwrap_or(0);
            let end = self.items.min(start + fetch.limit);
            (start + fetch.offset.skip..end, (end < self.items).then(|| end.to_string()))
        }
    }

    fn state_of(members: &[Member]) -> PagingState {
        let pin = |(index, member): (usize, &Member)| Pin {
            position: MemberOrigin::new(&index.to_string(), "").at("5"),
            remaining: member.count(0),
        };
        PagingState { pins: members.iter().enumerate().map(pin).collect(), ..PagingState::default() }
    }

    #[test]
    fn many_small_members_are_asked_at_once_and_none_beyond_the_horizon() {
        let horizon = Horizon { items: 1000, per_fetch: 250, per_uncounted: 20 };
        for (miscount, expected) in [(Some(0), 100), (None, 50)] {
            let state = state_of(&vec![Member { items: 10, miscount }; 200]);
            assert_eq!(state.plan(horizon, |_| None).len(), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn pages_are_exact_and_hold_every_item_once_in_order_whatever_was_fetched_ahead(
            members in prop::collection::vec(
                (0..12u64, prop::option::of(prop_oneof![3 => Just(0), 1 => -3..3i64]))
                    .prop_map(|(items, miscount)| Member { items, miscount }),
                0..6,
            ),
            limit in 1..12u64,
            (items, per_fetch) in (0..30u64, 1..9u64),
            changes_replica: u64,
        ) {
            let mut state = state_of(&members);
            let mut ahead = HashMap::<usize, (VecDeque<Fetch>, Option<String>)>::new();
            let mut listed = Vec::new();
            for page in 0.. {
                state = PagingState::decode(&state.encode()).unwrap();
                if changes_replica >> (page % 64) & 1 == 1 {
                    ahead.clear();
                }
                let mut room = limit;
                while let Some(next) = state.next_fetch(room).filter(|_| room > 0) {
                    let requested = |pin| {
                        let (queue, token) = ahead.get(&pin)?;
                        Some(Requested { items: queue.iter().map(|fetch| fetch.limit).sum(), next_token: token.as_deref() })
                    };
                    for fetch in state.plan(Horizon { items, per_fetch, per_uncounted: 2 }, requested) {
                        let (queue, token) = ahead.entry(fetch.pin).or_default();
                        *token = members[fetch.pin].answer(&fetch).1;
                        queue.push_back(fetch);
                    }
                    let fetch = ahead.get_mut(&next.pin).and_then(|(queue, _)| queue.pop_front()).unwrap_or_else(|| {
                        ahead.remove(&next.pin);
                        next
                    });
                    prop_assert_eq!(&fetch.offset, &state.offset);
                    let (pin, member) = (fetch.pin, &members[fetch.pin]);
                    let (unsent, token) = member.answer(&fetch);
                    let sent = room.min(unsent.end - unsent.start);
                    listed.extend(unsent.clone().take(sent as usize).map(|item| (pin, item)));
                    room -= sent;
                    let is_cut = unsent.start + sent < unsent.end;
                    let rest = match token {
                        _ if is_cut => Rest::Unread,
                        Some(token) => Rest::Continues { token, remaining: member.count(unsent.end) },
                        None => Rest::Nothing,
                    };
                    state.record(fetch.clone(), sent, rest);
                    if let Some((queue, _)) = ahead.get_mut(&pin).filter(|_| is_cut) {
                        queue.push_front(Fetch { offset: state.offset.clone(), ..fetch });
                    }
                }
                if state.is_finished() {
                    break;
                }
                prop_assert_eq!(room, 0);
            }
            let expected = members.iter().enumerate();
            let expected = expected.flat_map(|(index, member)| (0..member.items).map(move |item| (index, item)));
            prop_assert_eq!(listed, expected.collect::<Vec<_>>());
        }
    }
}
