//! What becomes of a copy that its agent should no longer have. No I/O happens here.
//!
//! Deleting a copy can prune workloads, so it takes proof that survives a crash and that a half-restored hub cannot
//! fake: this agent's finalizer, on an Application that is terminating or addressed to another agent.

use super::copies::CopyPresence;

/// The hub's Application, which is not a live one of this agent's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Original {
    Absent,
    /// It has this agent's finalizer, and is terminating or addressed to another agent that exists.
    Proven,
    /// It is terminating, without that proof.
    Terminating,
    /// Anything else, such as one that has lost a label that the selector asks for.
    Unaddressed,
}

/// Everything that the decision rests on.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    pub original: Original,
    pub copy: CopyPresence,
    /// Whether this replica saw the copy's very original being deleted.
    pub saw_deletion: bool,
    /// Whether `principal.prune_orphans` covers the Application.
    pub prunes_orphans: bool,
}

/// What to do. Except after `Delete`, the agent's finalizer is also removed from the original.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Withdrawal {
    /// Delete the copy as the original says, and keep the finalizer until the agent says that the copy is gone.
    Delete,
    /// Delete the copy as the original said when it was last seen.
    DeleteAsSeen,
    /// Delete the copy by name, once the API server has confirmed that there is no original.
    Prune,
    /// Keep the copy, and list it as an orphan.
    Orphan,
    /// There is no copy to speak of.
    Forget,
}

pub fn decide(Evidence { original, copy, saw_deletion, prunes_orphans }: Evidence) -> Withdrawal {
    match (original, copy) {
        (Original::Proven, CopyPresence::Present | CopyPresence::Unknown) => Withdrawal::Delete,
        (_, CopyPresence::Absent | CopyPresence::Unknown) => Withdrawal::Forget,
        (Original::Absent | Original::Terminating, _) if saw_deletion => Withdrawal::DeleteAsSeen,
        (Original::Absent, _) if prunes_orphans => Withdrawal::Prune,
        _ => Withdrawal::Orphan,
    }
}

#[cfg(test)]
mod tests {
    use super::{Original::*, Withdrawal::*, *};

    const ORIGINALS: [Original; 4] = [Absent, Proven, Terminating, Unaddressed];

    /// The decision for each of `ORIGINALS`.
    fn decisions(copy: CopyPresence, saw_deletion: bool, prunes_orphans: bool) -> [Withdrawal; 4] {
        ORIGINALS.map(|original| decide(Evidence { original, copy, saw_deletion, prunes_orphans }))
    }

    #[test]
    fn a_copy_is_deleted_only_on_proof_or_where_the_config_asks_for_it() {
        assert_eq!(decisions(CopyPresence::Present, false, false), [Orphan, Delete, Orphan, Orphan]);
        assert_eq!(decisions(CopyPresence::Present, false, true), [Prune, Delete, Orphan, Orphan]);
        for prunes in [false, true] {
            assert_eq!(decisions(CopyPresence::Present, true, prunes), [DeleteAsSeen, Delete, DeleteAsSeen, Orphan]);
        }
    }

    #[test]
    fn the_finalizer_stays_until_the_agent_says_that_it_has_no_copy() {
        for (saw, prunes) in [(false, false), (false, true), (true, false), (true, true)] {
            assert_eq!(decisions(CopyPresence::Unknown, saw, prunes), [Forget, Delete, Forget, Forget]);
            assert_eq!(decisions(CopyPresence::Absent, saw, prunes), [Forget; 4]);
        }
    }
}
