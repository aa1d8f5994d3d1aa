//! Input: a token, the content of one, and members' own versions on lines, all at once.

#![no_main]

use std::collections::HashSet;

use flagship::fuzzing::{Horizon, MemberKey, MergedVersion, Names, Offset, Origin, Pin, Positions, Progress, Rest, seal, unseal};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Callers can compute the checksum, so it must not shield what is behind it from the fuzzer.
    forged_version(&seal("f1-", input.to_vec()));
    forged_progress(&seal("c1-", input.to_vec()), input.len() as u64);
    if let Ok(text) = str::from_utf8(input) {
        forged_version(text);
        forged_progress(text, 1);
        assert!(unseal("f1-", text).into_iter().all(|content| seal("f1-", content) == text));
        issued(text);
    }
});

fn encode(version: &MergedVersion) -> String {
    let positions = match &version.positions {
        Positions::Inline(all) => Positions::Inline(all.iter()),
        &Positions::Handle { journal, step } => Positions::Handle { journal, step },
        Positions::Unordered => Positions::Unordered,
    };
    MergedVersion::encode(version.own.as_ref(), version.names, positions)
}

fn forged_version(token: &str) {
    let Ok(version) = MergedVersion::decode(token) else { return };
    assert!(MergedVersion::is_ours(token) && Progress::decode(token).is_err());
    assert_eq!(MergedVersion::decode(&encode(&version)), Ok(version));
}

fn forged_progress(token: &str, room: u64) {
    let Ok(progress) = Progress::decode(token) else { return };
    assert_eq!(Progress::decode(&progress.encode()).as_ref(), Ok(&progress));
    assert_eq!(progress.is_finished(), progress.remaining() == Some(0));
    for room in [room, u64::MAX] {
        let plan = progress.plan(Horizon { items: room, per_fetch: room, per_uncounted: 1 }, |_| None);
        let mut next = progress.clone();
        let mut asked = HashSet::new();
        assert_eq!(plan.is_empty(), progress.is_finished());
        for fetch in plan {
            assert!(asked.insert(progress.pins[fetch.pin].position.origin.member), "no member is asked twice");
            assert!(fetch.limit > 0, "to a member, a limit of zero means none");
            assert!(!next.record(fetch, room, Rest::Unread), "a member with unread items is not finished");
        }
        assert_eq!(Progress::decode(&next.encode()), Ok(next));
    }
}

fn issued(text: &str) {
    let position = |(index, version): (usize, &str)| Origin::new(&index.to_string(), "uid").at(version);
    let positions: Vec<_> = text.split('\n').take(4).enumerate().map(position).collect();
    let pin = |position: &_| Pin {
        position: Clone::clone(position),
        remaining: positions[0].version.parse::<u32>().ok().map(u64::from),
    };
    let progress = Progress {
        pins: positions.iter().map(pin).collect(),
        offset: Offset { token: text.to_owned(), skip: text.len() as u64 },
        left_out: vec![MemberKey::of(text); text.len() % 3],
    };
    assert_eq!(Progress::decode(&progress.encode()), Ok(progress));

    let own = positions.get(1).cloned();
    let version = MergedVersion { names: if own.is_none() { Names::Qualified } else { Names::Plain }, own, positions: Positions::Inline(positions) };
    let token = encode(&version);
    assert!(token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)), "it needs no escaping");
    assert_eq!(MergedVersion::decode(&token), Ok(version));
}
