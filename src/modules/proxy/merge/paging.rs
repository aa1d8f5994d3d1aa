//! The arithmetic of paging over members, and the continue token that carries it from page to page.
//!
//! Page one pins every member at a resourceVersion. Pages then walk the members in name order, reading each at its
//! pin. The token is `c1-` and base64url, and needs nothing from the replica that issued it.

use super::{
    MAX_OPEN_LISTS,
    version::{MemberKey, Position, read_all, read_array, read_text, seal, unseal, write_text},
};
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
    /// Items after that which were already sent, for members that ignore `limit`.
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
#[derive(Debug)]
pub struct Fetch {
    /// The index of the member's pin.
    pub pin: usize,
    pub offset: Offset,
    pub limit: u64,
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

    /// The fetches for `room` more items, to run in parallel: those that are sure to be needed, and those that would be
    /// if the first `prefetch` members that give no count had next to nothing.
    pub fn plan(&self, mut room: u64, mut prefetch: usize) -> Vec<Fetch> {
        let mut offset = self.offset.clone();
        let fetch = |(pin, Pin { remaining, .. }): (usize, &Pin)| {
            let offset = std::mem::take(&mut offset);
            let fetch = (room > 0).then(|| Fetch { pin, limit: offset.skip.saturating_add(room), offset });
            room = room.saturating_sub(remaining.unwrap_or(if prefetch > 0 { 0 } else { u64::MAX }));
            prefetch = prefetch.saturating_sub(usize::from(remaining.is_none()));
            fetch
        };
        self.unfinished().map_while(fetch).take(MAX_OPEN_LISTS).collect()
    }

    /// Records that `sent` items of `fetch` went out. Returns whether the member is finished. If not, the rest of the
    /// plan is void.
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
    use proptest::prelude::*;

    use super::{super::version::MemberOrigin, *};

    #[derive(Clone, Debug)]
    struct Member {
        items: u64,
        ignores_limit: bool,
        /// What it claims to have left, as an offset from the truth.
        miscount: Option<i64>,
    }

    impl Member {
        fn count(&self, from: u64) -> Option<u64> {
            Some((self.items - from).saturating_add_signed(self.miscount?).max(u64::from(self.items > from)))
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn pages_are_exact_and_hold_every_item_once_in_order(
            members in prop::collection::vec(
                (0..9u64, any::<bool>(), prop::option::of(prop_oneof![3 => Just(0), 1 => -3..3i64]))
                    .prop_map(|(items, ignores_limit, miscount)| Member { items, ignores_limit, miscount }),
                0..6,
            ),
            limit in 1..12u64,
            prefetch in 0..4usize,
        ) {
            let pin = |(index, member): (usize, &Member)| Pin {
                position: MemberOrigin::new(&index.to_string(), "").at("5"),
                remaining: member.count(0),
            };
            let pins = members.iter().enumerate().map(pin).collect();
            let mut state = PagingState { pins, ..PagingState::default() };
            let mut listed = Vec::new();
            while !state.is_finished() {
                state = PagingState::decode(&state.encode()).unwrap();
                let mut room = limit;
                while room > 0 && !state.is_finished() {
                    for fetch in state.plan(room, prefetch) {
                        let member = &members[fetch.pin];
                        let start: u64 = fetch.offset.token.parse().unwrap_or(0);
                        let limit = if member.ignores_limit { member.items } else { fetch.limit };
                        let end = member.items.min(start + limit);
                        let first = start + fetch.offset.skip;
                        let sent = room.min(end - start - fetch.offset.skip);
                        listed.extend((first..first + sent).map(|item| (fetch.pin, item)));
                        room -= sent;
                        let rest = match (first + sent < end, end < member.items) {
                            (true, _) => Rest::Unread,
                            (_, true) => Rest::Continues { token: end.to_string(), remaining: member.count(end) },
                            _ => Rest::Nothing,
                        };
                        if !state.record(fetch, sent, rest) {
                            break;
                        }
                    }
                }
                prop_assert!(room == 0 || state.is_finished());
            }
            let expected = members.iter().enumerate();
            let expected = expected.flat_map(|(index, member)| (0..member.items).map(move |item| (index, item)));
            prop_assert_eq!(listed, expected.collect::<Vec<_>>());
        }
    }
}
