//! The merger against a model: members with known histories, followed in any interleaving.

use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::api::Names;
use crate::{
    api::keys::CLUSTER_KEY,
    members::fleet_of,
    modules::proxy::merge::{Journals, journal::PositionMap, version::MergedVersion},
    modules::proxy::views::ViewMember,
};

const NAMES: [&str; 3] = ["east", "north", "west"];

/// The object that each write touches. Write N has version N + 1; version 1 is the empty cluster.
type History = Vec<u8>;
/// Member, object, native version.
type Seen = (String, String, u64);

fn origin(member: usize) -> MemberOrigin {
    MemberOrigin::new(NAMES[member], "uid")
}

fn item(object: u8, version: usize) -> WatchItem {
    WatchItem::new(
        json!({"metadata": {"name": object.to_string(), "resourceVersion": version.to_string()}}).to_string().into(),
        false,
    )
}

fn state_at(history: &[u8], writes: usize) -> BTreeMap<u8, usize> {
    history[..writes].iter().copied().zip(2..).collect()
}

/// What a follower reports: from its position, or else after replaying a list taken `listed_at` writes in.
fn follow(member: usize, history: &[u8], from: Option<&Position>, listed_at: usize) -> VecDeque<Update> {
    let mut updates = VecDeque::new();
    let done = from.map_or(listed_at, |position| position.version.parse::<usize>().unwrap() - 1);
    if from.is_none() {
        updates.extend(
            state_at(history, done)
                .into_iter()
                .map(|(object, version)| Update::Listed(item(object, version), origin(member), None)),
        );
    }
    updates.extend([Update::Reached(origin(member).at((done + 1).to_string())), Update::Connected]);
    for (write, &object) in history.iter().enumerate().skip(done) {
        let position = origin(member).at((write + 2).to_string());
        updates.push_back(Update::Changed("MODIFIED", item(object, write + 2), position.clone()));
        if object == 0 {
            updates.extend([Update::Lost(ApiError::unavailable("down")), Update::Reached(position), Update::Connected]);
        }
    }
    updates
}

fn merger(positions: PositionMap, is_watch_list: bool, policy: OnMemberFailure) -> Merger {
    let bookmark_type = Some(TypeMeta::new("v1", "Thing"));
    let options = MergerOptions { stamp: Stamp::default(), form: Form::Objects, policy, bookmark_type, is_watch_list };
    let mut merger = Merger::new(options, PositionTracker::new(positions, Names::Plain, Journals::default()));
    for name in NAMES {
        merger.join(name, MemberKey::of(name));
    }
    merger
}

fn lines(out: &[u8]) -> Vec<Value> {
    str::from_utf8(out).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn watch(histories: &[History], positions: PositionMap, is_watch_list: bool, seed: u64) -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(seed);
    let follow = |(member, history): (usize, &History)| {
        follow(member, history, positions.get(&origin(member).member), random.usize(..=history.len()))
    };
    let mut followers: Vec<_> = histories.iter().enumerate().map(follow).collect();
    let mut merger = merger(positions, is_watch_list, OnMemberFailure::Warn);
    let mut out = Vec::new();
    while followers.iter().any(|updates| !updates.is_empty()) {
        let member = random.usize(..NAMES.len());
        let is_held =
            merger.is_sending_initial_events() && matches!(followers[member].front(), Some(Update::Connected));
        if let Some(update) = followers[member].pop_front_if(|_| !is_held) {
            merger.apply(member, update, &mut out).unwrap();
        }
    }
    lines(&out)
}

fn version(event: &Value) -> &str {
    event["object"]["metadata"]["resourceVersion"].as_str().unwrap()
}

fn changes(events: &[Value]) -> Vec<Seen> {
    let seen = |event: &Value| {
        let metadata = &event["object"]["metadata"];
        let own = MergedVersion::decode(version(event)).unwrap().own?;
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        Some((text(&metadata["annotations"][CLUSTER_KEY]), text(&metadata["name"]), own.version.parse().unwrap()))
    };
    events.iter().filter_map(seen).collect()
}

/// Each member's part must be its state at some moment, and then every later write, once and in order.
fn check(histories: &[History], seen: &[Seen]) -> Result<(), TestCaseError> {
    for (name, history) in NAMES.iter().zip(histories) {
        let got: Vec<_> = seen
            .iter()
            .filter(|(member, ..)| member == name)
            .map(|(_, object, version)| (object.parse::<u8>().unwrap(), *version as usize))
            .collect();
        let from =
            |writes: usize| state_at(history, writes).into_iter().chain(history.iter().copied().zip(2..).skip(writes));
        prop_assert!(
            (0..=history.len()).any(|writes| from(writes).eq(got.iter().copied())),
            "{name}: {got:?} of {history:?}"
        );
    }
    Ok(())
}

proptest! {
    #![proptest_config(crate::util::seeded())]

    #[test]
    fn the_stream_is_ordered_unique_complete_and_resumable_from_every_event(
        histories in prop::collection::vec(prop::collection::vec(0..4u8, 0..7), 3),
        is_watch_list: bool,
        seed: u64,
    ) {
        let events = watch(&histories, PositionMap::new(), is_watch_list, seed);
        check(&histories, &changes(&events))?;

        let is_end = |event: &&Value| event["object"]["metadata"]["annotations"][INITIAL_EVENTS_END] == "true";
        prop_assert_eq!(events.iter().filter(is_end).count(), usize::from(is_watch_list));
        if is_watch_list {
            let initial = events.iter().take_while(|event| !is_end(event));
            prop_assert!(initial.eq(events.iter().filter(|event| event["type"] == "ADDED")));
        }

        let members: Vec<_> = fleet_of(&NAMES).values().map(ViewMember::whole).collect();
        for (index, event) in events.iter().enumerate() {
            match Journals::default().resolve(version(event), &members, Names::Plain) {
                Ok(positions) => {
                    let resumed = watch(&histories, positions, false, seed ^ index as u64);
                    check(&histories, &[changes(&events[..=index]), changes(&resumed)].concat())?;
                }
                Err(error) => {
                    prop_assert_eq!(error.code, 410);
                    // Refused only while a replay is under way, and a bookmark always follows that.
                    let has_replayed = events[..=index].iter().any(|earlier| earlier["type"] == "ADDED");
                    prop_assert!(has_replayed && event["type"] != "BOOKMARK");
                    prop_assert!(events[index..].iter().any(|later| later["type"] == "BOOKMARK"));
                }
            }
        }
    }
}

#[test]
fn a_broken_object_is_announced_and_the_watch_goes_on() {
    let mut merger = merger(PositionMap::new(), false, OnMemberFailure::Warn);
    let mut out = Vec::new();
    let broken = WatchItem::new(br#"{"metadata" 1}"#.to_vec(), false);
    merger.apply(0, Update::Changed("ADDED", broken, origin(0).at("2")), &mut out).unwrap();
    merger.apply(1, Update::Changed("ADDED", item(7, 2), origin(1).at("2")), &mut out).unwrap();
    let events = lines(&out);
    assert_eq!(events[0]["object"]["metadata"]["annotations"][MISSING_MEMBERS], "east");
    assert_eq!(changes(&events), [("north".into(), "7".into(), 2)]);
}

#[test]
fn losing_a_member_in_mid_replay_ends_the_watch_with_an_error_that_clients_back_off_from() {
    for policy in [OnMemberFailure::Warn, OnMemberFailure::Fail] {
        let mut merger = merger(PositionMap::new(), true, policy);
        merger.apply(0, Update::Listed(item(1, 2), origin(0), None), &mut Vec::new()).unwrap();
        assert_eq!(
            merger.apply(0, Update::Lost(ApiError::unavailable("down")), &mut Vec::new()).unwrap_err().code,
            503
        );
        assert_eq!(lines(&merger.last_event(expired("it has left")))[0]["object"]["code"], 503);
    }
}
