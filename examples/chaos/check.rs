//! Compares a history with what flagship promises. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};

use testbed::{grpc::claims, unbase64};

use crate::history::{
    COPIED, COPIES, Change, History, IDENTITY, LEASE, OUR_AGENT, PULL_SECRETS, RENEW_AT, REQUESTED, STOCK_AGENT,
    Stretch, SyncedAgent, Write,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    EventOutOfOrder,
    EventRepeated,
    EventMissed,
    EventInvented,
    WrongList,
    NeedlessExpiry,
    WatchBehind,
    NotConverged,
    UnaskedDeletion,
    RepeatedSync,
    LostSync,
    WrongApproval,
    NotApproved,
    CredentialLost,
    CredentialRefused,
    CredentialBehind,
    OlderOverNewer,
    DeposedWrite,
    CredentialLogged,
    TooLittleWork,
}

impl Kind {
    /// Whether waiting could put it right.
    pub fn may_pass(self) -> bool {
        use Kind::*;
        matches!(self, WatchBehind | NotConverged | LostSync | NotApproved | CredentialRefused | CredentialBehind)
    }
}

pub type Findings = Vec<(Kind, String)>;
pub type Check = fn(&History) -> Findings;

pub fn all(history: &History) -> Findings {
    [progress, leadership, logs, activity].iter().flat_map(|check| check(history)).collect()
}

/// The checks that have findings which [may pass](Kind::may_pass).
pub fn progress(history: &History) -> Findings {
    [watches, applications, approvals, credentials].iter().flat_map(|check| check(history)).collect()
}

/// A member's ConfigMaps from nothing on, as the events that a watch should deliver.
fn true_changes(history: &History, member: &str) -> Vec<Change> {
    let (prefix, mut existing) = (format!("{member}/configmaps/"), BTreeSet::new());
    let change = |write: &Write| {
        let kind = match write.is_deletion {
            true => existing.take(&write.key).map_or("", |_| "DELETED"),
            false if existing.insert(write.key.clone()) => "ADDED",
            false => "MODIFIED",
        };
        let (name, serial) = (write.name().into(), write.text("/data/serial").into());
        Change { member: member.into(), kind: kind.into(), name, serial }
    };
    history.writes.iter().filter(|write| write.key.starts_with(&prefix)).map(change).collect()
}

/// The list must be a state that the member had, and the events exactly those that came next.
fn stretch(truth: &[Change], member: &str, stretch: &Stretch, is_last: bool) -> Option<(Kind, String)> {
    let mut listed: Vec<_> =
        stretch.listed.iter().filter(|it| it.member == member).map(|it| (&it.name, &it.serial)).collect();
    listed.sort();
    let events: Vec<&Change> = stretch.events.iter().filter(|it| it.member == member).collect();
    let (mut state, mut starts) = (BTreeMap::new(), Vec::new());
    for position in 0..=truth.len() {
        if state.iter().map(|(&name, &serial)| (name, serial)).eq(listed.iter().copied()) {
            starts.push(position);
        }
        match truth.get(position) {
            Some(change) if change.kind == "DELETED" => state.remove(&change.name),
            Some(change) => state.insert(&change.name, &change.serial),
            None => None,
        };
    }
    let agreed = |start: usize| events.iter().zip(&truth[start..]).take_while(|(seen, real)| **seen == *real).count();
    let Some(start) = starts.into_iter().max_by_key(|&start| agreed(start)) else {
        return Some((Kind::WrongList, format!("it never held {listed:?}")));
    };
    let (count, due) = (agreed(start), truth.get(start + agreed(start)));
    let Some(seen) = events.get(count) else {
        return due.filter(|_| is_last).map(|due| (Kind::WatchBehind, format!("{due:?} has not come")));
    };
    let kind = match due {
        _ if truth[..start + count].contains(seen) => Kind::EventRepeated,
        _ if !truth.contains(seen) => Kind::EventInvented,
        Some(due) if events.contains(&due) => Kind::EventOutOfOrder,
        _ => Kind::EventMissed,
    };
    Some((kind, format!("event {count} is {seen:?} instead of {due:?}")))
}

pub fn watches(history: &History) -> Findings {
    let mut findings = Findings::new();
    for (index, watcher) in history.watchers.iter().enumerate() {
        let mut report =
            |kind, text: &str| findings.push((kind, format!("watcher {index} of {}: {text}", watcher.scope)));
        if watcher.stretches.last().is_none_or(|last| last.has_expired) {
            report(Kind::WatchBehind, "it has no list");
        }
        if watcher.stretches.iter().any(|it| it.has_expired && !it.may_expire) {
            report(Kind::NeedlessExpiry, "a 410 before any compaction or restart of a member");
        }
        let mut everything = watcher.stretches.iter().flat_map(|it| it.listed.iter().chain(&it.events));
        if let Some(stray) = everything.find(|it| !watcher.members.contains(&&*it.member)) {
            report(Kind::EventInvented, &format!("{stray:?} is from no member"));
        }
        for member in watcher.members {
            let truth = true_changes(history, member);
            for (number, it) in watcher.stretches.iter().enumerate() {
                if let Some((kind, text)) = stretch(&truth, member, it, number + 1 == watcher.stretches.len()) {
                    report(kind, &format!("{member}, after list {number}: {text}"));
                }
            }
        }
    }
    findings
}

fn is_going(app: &Write) -> bool {
    app.is_deletion || !app.text("/metadata/deletionTimestamp").is_empty()
}

pub fn applications(history: &History) -> Findings {
    let (mut findings, asked) = (Findings::new(), &history.intent.deletions);
    for (_, app) in history.steps().into_iter().filter(|(_, it)| it.key.contains("/applications/") && is_going(it)) {
        if asked.get(app.name()).is_none_or(|&after| app.revision <= after) {
            findings.push((Kind::UnaskedDeletion, format!("{} at revision {}", app.key, app.revision)));
        }
    }
    [findings, sync(history, OUR_AGENT), sync(history, STOCK_AGENT)].concat()
}

fn sync(history: &History, agent: SyncedAgent) -> Findings {
    let (mut findings, state, asked) = (Findings::new(), history.end_state(), &history.intent.deletions);
    let SyncedAgent { originals, copies, .. } = agent;
    let mut started = BTreeMap::new();
    for app in history.syncs(copies) {
        // A stock agent remembers no operation, so it may repeat one.
        if let Some(first) = started.insert(app.sync(), app.revision).filter(|_| agent == OUR_AGENT) {
            findings
                .push((Kind::RepeatedSync, format!("{} of {} at {first} and {}", app.sync(), app.key, app.revision)));
        }
    }
    for app in history.syncs(originals) {
        if !started.contains_key(app.sync()) && !asked.contains_key(app.name()) {
            findings.push((Kind::LostSync, format!("{} of {}, asked at {}", app.sync(), app.key, app.revision)));
        }
    }
    let names = state.keys().filter_map(|key| key.strip_prefix(originals).or(key.strip_prefix(copies)));
    for name in names.collect::<BTreeSet<_>>() {
        let problem = match [originals, copies].map(|prefix| state.get(&*format!("{prefix}{name}"))) {
            [None, _] => "is only on the member",
            [_, None] => "is only on the hub",
            [Some(hub), Some(copy)] if is_going(hub) || is_going(copy) => "is still being deleted",
            [Some(hub), Some(copy)] if hub.object["spec"]["source"] != copy.object["spec"]["source"] => {
                "differs in spec"
            }
            [Some(hub), Some(copy)] if hub.object["status"] != copy.object["status"] => "differs in status",
            [Some(hub), Some(copy)] if !hub.sync().is_empty() || !copy.sync().is_empty() => "still has an operation",
            _ => continue,
        };
        findings.push((Kind::NotConverged, format!("{name} {problem}")));
    }
    findings
}

fn last_of_each_request(history: &History) -> Vec<&Write> {
    let requests = history.writes.iter().filter(|write| write.key.contains("/certificatesigningrequests/"));
    requests.map(|write| (&write.key, write)).collect::<BTreeMap<_, _>>().into_values().collect()
}

pub fn approvals(history: &History) -> Findings {
    let judge = |it: &Write| match (history.intent.rightful.contains(it.name()), it.has_condition("Approved")) {
        (false, true) => Some((Kind::WrongApproval, it.key.clone())),
        (true, false) => Some((Kind::NotApproved, format!("{}: {}", it.key, it.object["status"]))),
        _ => None,
    };
    last_of_each_request(history).into_iter().filter_map(judge).collect()
}

pub fn credentials(history: &History) -> Findings {
    let (mut findings, state) = (Findings::new(), history.end_state());
    for (old, new) in history.steps() {
        let Some(old) = old.filter(|old| old.credential.is_some()) else { continue };
        // A CA may only give way to the one that was announced.
        let is_usurped = new.key.ends_with("-ca")
            && new.credential != old.credential
            && new.text("/data/tls.key") != old.text("/data/next.key");
        if new.is_deletion || new.credential.is_none() || is_usurped {
            findings.push((Kind::CredentialLost, format!("{} at revision {}", new.key, new.revision)));
        }
    }
    findings.extend(history.probes.iter().filter(|it| !it.1).map(|it| (Kind::CredentialRefused, it.0.clone())));
    for key in REQUESTED {
        if state.get(key).is_none_or(|secret| secret.object["metadata"]["annotations"][RENEW_AT].is_null()) {
            findings.push((Kind::CredentialBehind, format!("{key} has not been renewed")));
        }
    }
    for (source, copy) in COPIED {
        if state.get(source).map(|it| it.token()) != state.get(copy).map(|it| it.token()) {
            findings.push((Kind::CredentialBehind, format!("{copy} lacks the token of {source}")));
        }
    }
    findings
}

/// Grows with every change to a token or to an Application's spec.
fn age(write: &Write) -> Option<i64> {
    match write.token().map(claims) {
        Some(claims) => claims["iat"].as_i64().or(claims["exp"].as_i64()),
        None => write.text("/spec/source/targetRevision").parse().ok(),
    }
}

/// Any replica may tend the CAs and serve agents. Only the leader may write these.
pub fn is_leaders(write: &Write) -> bool {
    write.token().is_some() || write.key.contains("/certificatesigningrequests/")
}

pub fn holder(lease: &Write) -> &str {
    lease.text("/spec/holderIdentity").split('_').next().unwrap()
}

pub fn leadership(history: &History) -> Findings {
    let (mut findings, mut replaced) = (Findings::new(), BTreeSet::new());
    let mut leader = history.writes.iter().find(|write| write.key == LEASE).map_or("", holder);
    let mut since = 0;
    for (old, new) in history.steps() {
        if new.key == LEASE && holder(new) != leader {
            (leader, since) = (holder(new), new.revision);
        }
        let Some(old) = old else { continue };
        let has_returned = new.token().is_some_and(|token| replaced.contains(&(&new.key, token)));
        if old.token() != new.token() {
            replaced.extend(old.token().map(|token| (&new.key, token)));
        }
        if has_returned || age(new).is_some_and(|new| Some(new) < age(old)) {
            let text = format!("{} went from {:?} to {:?} at revision {}", new.key, age(old), age(new), new.revision);
            findings.push((Kind::OlderOverNewer, text));
        }
        // A write that was under way may land late, but only on the state that its author saw as leader.
        if let Some(author) = history.authors.get(&new.revision)
            && is_leaders(new)
            && author != leader
            && old.revision > since
        {
            let text =
                format!("{author} wrote {} at revision {}; {leader} has led since {since}", new.key, new.revision);
            findings.push((Kind::DeposedWrite, text));
        }
    }
    findings
}

/// Runs of base64 that are long enough to be no accident.
fn runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_ascii_alphanumeric() && !"+/_-".contains(it)).filter(|run| run.len() >= 16)
}

/// A part that gives a credential away: a token's signature, or the first line of a key.
fn telltale(credential: &str) -> Option<&str> {
    if credential.starts_with("-----") { credential.lines().nth(1) } else { runs(credential).last() }
}

pub fn logs(history: &History) -> Findings {
    let words = runs(&history.logs).collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(" ");
    let mut known: BTreeMap<String, &str> = history.secrets.iter().map(|it| (it.clone(), "the set-up")).collect();
    for write in history.writes.iter().filter(|write| write.credential.is_some()) {
        known.extend(write.credential.clone().map(|credential| (credential, &*write.key)));
        known.insert(unbase64(&write.object["data"]["next.key"]), &write.key);
        // As a Secret that was logged whole would show it.
        let stored = write.object["data"].as_object().into_iter().flatten().filter(|it| !it.0.ends_with(".crt"));
        known.extend(stored.map(|(_, value)| (value.as_str().unwrap_or_default().to_owned(), &*write.key)));
    }
    let leaked = known.iter().filter(|(credential, _)| telltale(credential).is_some_and(|part| words.contains(part)));
    leaked.map(|(_, source)| (Kind::CredentialLogged, format!("a credential from {source}"))).collect()
}

/// What happened, how often, and how often it must for the checks to mean anything.
pub fn tally(history: &History) -> Vec<(&'static str, usize, usize)> {
    let steps = history.steps();
    let renewals = |key: &str| {
        steps
            .iter()
            .filter(|(old, new)| new.key == key && old.is_some_and(|old| old.credential != new.credential))
            .count()
    };
    let least = |keys: &[&str]| keys.iter().map(|key| renewals(key)).min().unwrap_or_default();
    let by_watcher = |count: fn(&Stretch) -> usize| {
        history.watchers.iter().map(move |watcher| watcher.stretches.iter().map(count).sum::<usize>())
    };
    let decided = |verdict| {
        steps
            .iter()
            .filter(|(old, new)| new.has_condition(verdict) && old.is_some_and(|old| !old.has_condition(verdict)))
            .count()
    };
    let deletions = steps.iter().filter(|(_, new)| new.key.starts_with(COPIES) && new.is_deletion);
    let successions = steps.iter().filter(|(old, new)| new.key == LEASE && old.map(holder) != Some(holder(new)));
    let attributed = steps.iter().filter(|(_, new)| is_leaders(new) && history.authors.contains_key(&new.revision));
    let certificate = |identity: &Write| identity.text("/data/tls.crt").to_owned();
    let certificates =
        steps.iter().filter(|(old, new)| new.key == IDENTITY && old.map(certificate) != Some(certificate(new)));
    vec![
        ("events per watcher", by_watcher(|it| it.events.len()).min().unwrap_or_default(), 40),
        ("watches", by_watcher(|it| it.resumptions).sum(), 12),
        ("lists", by_watcher(|_| 1).sum(), 4),
        ("syncs", history.syncs(COPIES).len(), 8),
        ("stock agent's syncs", history.syncs(STOCK_AGENT.copies).len(), 3),
        ("deletions", deletions.count(), 1),
        ("approvals", decided("Approved"), 6),
        ("denials", decided("Denied"), 3),
        ("renewals per token", least(&REQUESTED), 2),
        ("copies per token", least(&COPIED.map(|it| it.1)), 2),
        ("refreshes per pull secret", least(&PULL_SECRETS), 2),
        ("agent certificates", certificates.count(), 0),
        ("audited writes", attributed.count(), 15),
        ("successions", successions.count(), 1),
        ("log lines", history.logs.lines().filter(|line| !line.contains(" CHAOS ")).count(), 50),
    ]
}

pub fn activity(history: &History) -> Findings {
    let short = tally(history).into_iter().filter(|(_, count, least)| count < least);
    short.map(|(what, count, least)| (Kind::TooLittleWork, format!("{count} {what}, not {least}"))).collect()
}
