//! Spoils a real history in one way at a time, to show that the checker would notice.

use serde_json::{Value, json};

use crate::{
    check::{self, Check, Kind, Kind::*},
    history::{COPIED, COPIES, Change, History, LEASE, ORIGINALS, REQUESTED, Write},
};

/// `None` means that the history has nothing to spoil in that way.
type Plant = fn(&mut History) -> Option<()>;

const PLANTS: [(Kind, Check, Plant); 20] = [
    (EventOutOfOrder, check::watches, |it| events(it).map(|(all, [first, second])| all.swap(first, second))),
    (EventRepeated, check::watches, |it| events(it).map(|(all, [at, _])| all.insert(at, all[at].clone()))),
    (EventMissed, check::watches, |it| events(it).map(|(all, [at, _])| drop(all.remove(at)))),
    (EventInvented, check::watches, |it| events(it).map(|(all, [at, _])| all[at].member = "east".into())),
    (WrongList, check::watches, |it| {
        let stretch = it.watchers[0].stretches.iter_mut().find(|it| !it.events.is_empty())?;
        stretch.listed.push(Change { name: "phantom".into(), ..stretch.events[0].clone() });
        Some(())
    }),
    (NeedlessExpiry, check::watches, |it| {
        it.watchers[0].stretches.first_mut().map(|first| (first.has_expired, first.may_expire) = (true, false))
    }),
    (WatchBehind, check::watches, |it| {
        let last = latest(it, |write| write.key.starts_with("west/configmaps/"))?;
        append(it, edited(&last, "/data/serial", json!("unseen")))
    }),
    (NotConverged, check::applications, |it| {
        append(it, edited(&latest(it, is_copy)?, "/spec/source/path", json!("drifted")))
    }),
    (UnaskedDeletion, check::applications, |it| {
        let copy = latest(it, |write| is_copy(write) && !it.intent.deletions.contains_key(write.name()))?;
        append(it, Write { is_deletion: true, ..copy })
    }),
    (RepeatedSync, check::applications, |it| append(it, (*it.syncs(COPIES).first()?).clone())),
    (LostSync, check::applications, |it| {
        let kept = it.syncs(ORIGINALS).into_iter().find(|app| !it.intent.deletions.contains_key(app.name()));
        let sync = kept?.sync().to_owned();
        it.writes.retain(|write| !is_copy(write) || write.sync() != sync);
        Some(())
    }),
    (WrongApproval, check::approvals, |it| {
        let denied = latest(it, |write| write.has_condition("Denied"))?;
        append(it, edited(&denied, "/status/conditions/0/type", json!("Approved")))
    }),
    (NotApproved, check::approvals, |it| {
        append(it, edited(&latest(it, |write| write.has_condition("Approved"))?, "/status", json!({})))
    }),
    (CredentialLost, check::credentials, |it| {
        append(it, edited(&latest(it, |write| write.key == REQUESTED[0])?, "/data/token", json!("")))
    }),
    (CredentialRefused, check::credentials, |it| it.probes.first_mut().map(|probe| probe.1 = false)),
    (CredentialBehind, check::credentials, |it| append(it, earliest(it, COPIED[0].1)?)),
    (OlderOverNewer, check::leadership, |it| append(it, earliest(it, REQUESTED[1])?)),
    (DeposedWrite, check::leadership, |it| {
        let lease = latest(it, |write| write.key == LEASE)?;
        let deposed = if check::holder(&lease) == "replica-0" { "replica-1" } else { "replica-0" };
        // The successor's write, and then the same again by the other.
        let secret = latest(it, |write| write.key == REQUESTED[1])?;
        append(it, secret.clone()).and(append(it, secret))?;
        it.authors.insert(it.writes.last()?.revision, deposed.to_owned());
        Some(())
    }),
    (CredentialLogged, check::logs, |it| {
        let secret = latest(it, |write| write.key == REQUESTED[0])?;
        it.logs = format!("{}WARN refused header=\"Bearer {}\"\n", it.logs, secret.token()?).into();
        Some(())
    }),
    (TooLittleWork, check::activity, |it| {
        it.writes.retain(|write| !is_copy(write));
        Some(())
    }),
];

/// The events after one list, and the places of two of west's that follow each other in their middle.
fn events(history: &mut History) -> Option<(&mut Vec<Change>, [usize; 2])> {
    let events = &mut history.watchers[0].stretches.iter_mut().max_by_key(|it| it.events.len())?.events;
    let places: Vec<usize> = (0..events.len()).filter(|&at| events[at].member == "west").collect();
    let pair = *places[places.len() / 2..].first_chunk()?;
    Some((events, pair))
}

fn is_copy(write: &Write) -> bool {
    write.key.starts_with(COPIES)
}

fn latest(history: &History, wanted: impl Fn(&Write) -> bool) -> Option<Write> {
    history.end_state().into_values().find(|write| wanted(write)).cloned()
}

fn earliest(history: &History, key: &str) -> Option<Write> {
    history.writes.iter().find(|write| write.key == key).cloned()
}

fn edited(write: &Write, pointer: &str, value: Value) -> Write {
    let mut object = (*write.object).clone();
    *object.pointer_mut(pointer).unwrap() = value;
    Write::new(write.revision, write.key.clone(), object)
}

fn append(history: &mut History, write: Write) -> Option<()> {
    let revision = history.writes.last()?.revision + 1;
    history.writes.push(Write { revision, ..write });
    Some(())
}

/// Each kind, and whether the checker named it. `history` must be one that passes.
pub fn each(history: &History) -> Vec<(Kind, bool)> {
    let is_caught = |(kind, check, plant): (Kind, Check, Plant)| {
        let mut spoiled = history.clone();
        (kind, plant(&mut spoiled).is_some() && check(&spoiled).iter().any(|finding| finding.0 == kind))
    };
    PLANTS.map(is_caught).into()
}
