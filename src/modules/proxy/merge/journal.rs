//! Issuing and resolving merged resourceVersions, for fleets of any size.
//!
//! Up to [`MAX_INLINE_MEMBERS`] members, a version holds every position. Beyond that it would swamp URLs and events,
//! so it is a handle into a journal that only the replica which issued it has, and only for a while.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;

use super::version::{MemberKey, MergedVersion, Position, Positions, expired, short_hash};
use crate::{
    api::Names,
    modules::proxy::views::ViewMember,
    net::kube_http::ApiError,
    util::cache::{self, ByteCache, Weighted},
};

const MAX_INLINE_MEMBERS: usize = 128;
/// How far back a watch's journal reaches, in steps and in their bytes.
const MAX_JOURNAL_ENTRIES: usize = 4096;
const MAX_STEPS_BYTES: usize = 256 << 10;
/// The memory of all the journals that no open watch pays for.
const MAX_CACHED_BYTES: u64 = 32 << 20;
const EXPECTED_JOURNALS: usize = 256;

/// One position for each member.
pub type PositionMap = BTreeMap<MemberKey, Position>;

/// Recent positions of one list or watch.
struct Journal {
    oldest: PositionMap,
    oldest_step: u64,
    steps: VecDeque<Position>,
    steps_bytes: usize,
}

impl Journal {
    fn starting_at(positions: &PositionMap) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { oldest: positions.clone(), oldest_step: 0, steps: VecDeque::new(), steps_bytes: 0 }))
    }

    fn push(&mut self, position: Position) {
        self.steps_bytes += bytes(&position);
        self.steps.push_back(position);
        while (self.steps.len() > MAX_JOURNAL_ENTRIES || self.steps_bytes > MAX_STEPS_BYTES)
            && let Some(oldest) = self.steps.pop_front()
        {
            self.steps_bytes -= bytes(&oldest);
            self.oldest.extend([keyed(oldest)]);
            self.oldest_step += 1;
        }
    }

    fn last_step(&self) -> u64 {
        self.oldest_step + self.steps.len() as u64
    }

    /// The positions as they were after `step`, if the journal still reaches back that far.
    fn at(&self, step: u64) -> Option<PositionMap> {
        let count = step.checked_sub(self.oldest_step).filter(|_| step <= self.last_step())?;
        let mut positions = self.oldest.clone();
        positions.extend(self.steps.iter().take(count as usize).cloned().map(keyed));
        Some(positions)
    }
}

fn keyed(position: Position) -> (MemberKey, Position) {
    (position.origin.member, position)
}

fn bytes(position: &Position) -> usize {
    size_of::<Position>() + position.version.len()
}

/// This replica's journals, by the ID that handles carry.
#[derive(Clone)]
pub struct Journals(Arc<ByteCache<u64, Arc<Mutex<Journal>>>>);

impl Default for Journals {
    fn default() -> Self {
        Self(Arc::new(cache::with_byte_limit(EXPECTED_JOURNALS, MAX_CACHED_BYTES)))
    }
}

impl Journals {
    /// Caches a journal of about these `positions`, whose steps may come to `steps_bytes`.
    fn insert(&self, id: u64, journal: Arc<Mutex<Journal>>, positions: &PositionMap, steps_bytes: usize) {
        let bytes = 2 * positions.values().map(bytes).sum::<usize>() + steps_bytes;
        self.0.insert(id, Weighted { value: journal, bytes });
    }

    /// The version of a list. It depends on the positions alone, so every replica gives every page the same one.
    pub fn list_version(&self, positions: impl IntoIterator<Item = Position>, names: Names) -> String {
        let positions: PositionMap = positions.into_iter().map(keyed).collect();
        let inline = MergedVersion::encode(None, names, Positions::Inline(positions.values()));
        if positions.len() <= MAX_INLINE_MEMBERS {
            return inline;
        }
        let journal = u64::from_le_bytes(short_hash(inline.as_bytes()));
        self.insert(journal, Journal::starting_at(&positions), &positions, 0);
        MergedVersion::encode(None, names, Positions::<std::iter::Empty<_>>::Handle { journal, step: 0 })
    }

    /// The positions in a caller's version, all of which must belong to `members`.
    pub fn resolve(&self, text: &str, members: &[ViewMember], names: Names) -> Result<PositionMap, ApiError> {
        let version =
            MergedVersion::decode(text).map_err(|_| expired("this resourceVersion was not issued by a view"))?;
        if version.names != names {
            return Err(expired("this resourceVersion is of a view with other names"));
        }
        let positions: PositionMap = match version.positions {
            Positions::Inline(positions) => positions.into_iter().map(keyed).collect(),
            Positions::Unordered => {
                return Err(expired("this resourceVersion was issued before a member's initial events had ended"));
            }
            Positions::Handle { journal, step } => {
                let known = self.0.get(&journal).and_then(|journal| journal.value.lock().at(step));
                known.ok_or_else(|| expired("this replica does not know this resourceVersion"))?
            }
        };
        let keys: HashSet<_> = members.iter().map(|member| MemberKey::of(&member.id())).collect();
        if positions.keys().all(|key| keys.contains(key)) {
            Ok(positions)
        } else {
            Err(expired("a member has left the view"))
        }
    }
}

/// The positions of one watch as they advance.
pub struct PositionTracker {
    positions: PositionMap,
    names: Names,
    journals: Journals,
    /// The watch's own journal, once it has too many members for inline versions.
    journal: Option<OwnJournal>,
}

/// A journal that one watch writes, and its ID in [`Journals`].
struct OwnJournal {
    id: u64,
    journal: Arc<Mutex<Journal>>,
}

impl PositionTracker {
    /// The memory of the journal that a watch of this many `members` writes.
    pub fn bytes(members: usize) -> usize {
        if members > MAX_INLINE_MEMBERS { MAX_STEPS_BYTES } else { 0 }
    }

    pub fn new(positions: PositionMap, names: Names, journals: Journals) -> Self {
        Self { positions, names, journals, journal: None }
    }

    pub fn position(&self, member: MemberKey) -> Option<&Position> {
        self.positions.get(&member)
    }

    pub fn advance(&mut self, position: Position) {
        if let Some(OwnJournal { journal, .. }) = &self.journal {
            journal.lock().push(position.clone());
        }
        self.positions.insert(position.origin.member, position);
    }

    /// Issues a version for the present positions. `own` is that of the object which will carry it.
    pub fn version(&mut self, own: Option<&Position>, is_resumable: bool) -> String {
        let positions = if !is_resumable {
            Positions::Unordered
        } else if self.positions.len() <= MAX_INLINE_MEMBERS {
            Positions::Inline(self.positions.values())
        } else {
            let start = || OwnJournal { id: fastrand::u64(..), journal: Journal::starting_at(&self.positions) };
            let OwnJournal { id, journal } = self.journal.get_or_insert_with(start);
            // Looking it up keeps it from eviction, or puts it back.
            if self.journals.0.get(id).is_none() {
                self.journals.insert(*id, journal.clone(), &self.positions, MAX_STEPS_BYTES);
            }
            Positions::Handle { journal: *id, step: journal.lock().last_step() }
        };
        MergedVersion::encode(own, self.names, positions)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::version::MemberOrigin, *};
    use crate::members::fleet_of;

    fn fleet(size: usize) -> (Vec<ViewMember>, PositionMap) {
        let names: Vec<String> = (0..size).map(|index| format!("member-{index}")).collect();
        let positions = names.iter().map(|name| keyed(MemberOrigin::new(name, "uid").at("123456789"))).collect();
        (
            fleet_of(&names.iter().map(String::as_str).collect::<Vec<_>>()).values().map(ViewMember::whole).collect(),
            positions,
        )
    }

    #[test]
    fn small_fleets_resume_anywhere_but_only_within_the_view() {
        let (members, positions) = fleet(MAX_INLINE_MEMBERS);
        let version = Journals::default().list_version(positions.values().cloned(), Names::Plain);
        assert!(version.len() < 2300, "{}", version.len());
        assert_eq!(Journals::default().resolve(&version, &members, Names::Plain).unwrap(), positions);
        assert_eq!(Journals::default().resolve(&version, &members[1..], Names::Plain).unwrap_err().code, 410);
        assert_eq!(Journals::default().resolve(&version, &members, Names::Qualified).unwrap_err().code, 410);
    }

    #[test]
    fn large_fleets_resume_on_the_same_replica_while_the_journal_lasts() {
        let (members, mut positions) = fleet(1000);
        let journals = Journals::default();
        let listed = journals.list_version(positions.values().cloned(), Names::Plain);
        assert_eq!(listed, Journals::default().list_version(positions.values().cloned(), Names::Plain));
        assert_eq!(Journals::default().resolve(&listed, &members, Names::Plain).unwrap_err().code, 410);

        let mut tracker = PositionTracker::new(
            journals.resolve(&listed, &members, Names::Plain).unwrap(),
            Names::Plain,
            journals.clone(),
        );
        let mut issued = Vec::new();
        for step in 0..MAX_JOURNAL_ENTRIES + 10 {
            let position = MemberOrigin::new(&members[step % 7].name, "uid").at(step.to_string());
            tracker.advance(position.clone());
            positions.extend([keyed(position.clone())]);
            let version = tracker.version(Some(&position), true);
            assert!(version.len() < 64 && MergedVersion::decode(&version).unwrap().own == Some(position));
            issued.extend((step % 1000 == 0).then(|| (version, positions.clone())));
        }
        assert_eq!(journals.resolve(&issued[0].0, &members, Names::Plain).unwrap_err().code, 410);
        for (version, positions) in &issued[1..] {
            assert_eq!(&journals.resolve(version, &members, Names::Plain).unwrap(), positions);
        }
    }
}
