//! An Application's life on one managed agent, as a state machine. No I/O happens here.
//!
//! The state is never stored. It follows from the hub's [`Original`] and from what the agent has said about its copy, so
//! any replica can take over at any point. Deleting a copy takes proof that a half-restored hub cannot fake: an original
//! that is terminating, or an entry in the agent's inventory. Only the first can prune workloads.

use std::time::Duration;

use super::copies::CopyPresence;

/// How long a copy may take to go before the agent is told again. A stock agent recreates one that has just gone.
pub const REPEAT_DELETION_INTERVAL: Duration = Duration::from_secs(30);
/// How long an agent may owe an answer that it need not give. A stock one says nothing about a member's own Application.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// The hub's Application.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Original {
    /// It is addressed to this agent.
    Live,
    /// It is addressed to this agent, and is being deleted or was lately seen to be.
    Terminating,
    /// It is addressed to another agent that exists.
    Moved,
    /// It is addressed to nobody, for example as it has lost a label that the selector asks for.
    Unaddressed,
    Absent,
}

/// Everything that the next step depends on.
#[derive(Clone, Copy, Debug)]
pub struct State {
    pub original: Original,
    pub copy: CopyPresence,
    pub is_in_inventory: bool,
    /// Whether `principal.prune_orphans` covers the Application.
    pub prunes_orphans: bool,
    /// How long ago the agent was told to delete the copy, unless the original has changed since.
    pub since_deletion: Option<Duration>,
    /// How long a stock agent has left a question about the copy unanswered.
    pub unanswered_for: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// List the Application in the inventory, and send it and its requests.
    Sync,
    /// Ask the agent whether it has a copy.
    Ask,
    /// Tell the agent to delete the copy as the original's finalizers say, which may prune.
    Delete,
    /// Tell the agent to delete the copy and leave its workloads.
    DeleteWithoutPruning,
    /// Give the member's Argo CD this long to delete the copy.
    Wait(Duration),
    /// The copy is gone, so let the original go too.
    Finish,
    /// Tell the agent to delete an orphan, as that orphan's own finalizers say.
    Prune,
    /// Keep the copy, and list it as an orphan.
    Orphan,
    /// There is no copy to speak of.
    Forget,
}

impl State {
    pub fn next_step(self) -> Step {
        match (self.original, self.copy) {
            (Original::Live, _) => Step::Sync,
            (Original::Terminating, _) => self.towards_deletion(Step::Delete),
            // As with Argo CD alone, which leaves the workloads at an Application's former destination.
            (Original::Moved | Original::Absent, _) if self.is_in_inventory => {
                self.towards_deletion(Step::DeleteWithoutPruning)
            }
            (Original::Absent, CopyPresence::Present) if self.prunes_orphans => Step::Prune,
            (_, CopyPresence::Present) => Step::Orphan,
            (_, CopyPresence::Absent | CopyPresence::Unknown) => Step::Forget,
        }
    }

    fn towards_deletion(self, delete: Step) -> Step {
        match (self.copy, self.since_deletion) {
            (CopyPresence::Absent, _) => Step::Finish,
            (CopyPresence::Unknown, _) if self.unanswered_for >= Some(ANSWER_TIMEOUT) => Step::Finish,
            (CopyPresence::Unknown, _) => Step::Ask,
            (CopyPresence::Present, Some(since)) if since < REPEAT_DELETION_INTERVAL => {
                Step::Wait(REPEAT_DELETION_INTERVAL.saturating_sub(since))
            }
            (CopyPresence::Present, _) => delete,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*, sample::select};

    use super::{Original::*, Step::*, *};

    const ORIGINALS: [Original; 5] = [Live, Terminating, Moved, Unaddressed, Absent];

    fn state(original: Original, copy: CopyPresence, is_in_inventory: bool) -> State {
        State { original, copy, is_in_inventory, prunes_orphans: false, since_deletion: None, unanswered_for: None }
    }

    #[test]
    fn each_state_has_its_step() {
        for (copy, is_in_inventory, steps) in [
            (CopyPresence::Present, true, [Sync, Delete, DeleteWithoutPruning, Orphan, DeleteWithoutPruning]),
            (CopyPresence::Present, false, [Sync, Delete, Orphan, Orphan, Orphan]),
            (CopyPresence::Unknown, true, [Sync, Ask, Ask, Forget, Ask]),
            (CopyPresence::Unknown, false, [Sync, Ask, Forget, Forget, Forget]),
            (CopyPresence::Absent, true, [Sync, Finish, Finish, Forget, Finish]),
            (CopyPresence::Absent, false, [Sync, Finish, Forget, Forget, Forget]),
        ] {
            assert_eq!(ORIGINALS.map(|original| state(original, copy, is_in_inventory).next_step()), steps);
        }
    }

    #[test]
    fn a_deletion_is_repeated_after_a_pause_and_a_silent_agent_is_not_waited_for() {
        let seconds = |seconds| Some(Duration::from_secs(seconds));
        let told = |ago| State { since_deletion: seconds(ago), ..state(Terminating, CopyPresence::Present, true) };
        assert_eq!([1, 30, 9999].map(|ago| told(ago).next_step()), [Wait(Duration::from_secs(29)), Delete, Delete]);
        let asked = |ago| State { unanswered_for: seconds(ago), ..state(Terminating, CopyPresence::Unknown, true) };
        assert_eq!([29, 30].map(|ago| asked(ago).next_step()), [Ask, Finish]);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn nothing_is_deleted_without_proof_and_no_wait_is_open_ended(
            original in select(&ORIGINALS[..]),
            copy in select(&[CopyPresence::Present, CopyPresence::Absent, CopyPresence::Unknown][..]),
            (is_in_inventory, prunes_orphans) in any::<(bool, bool)>(),
            times in [option::of(0..90_u64), option::of(0..90_u64)],
        ) {
            let [since_deletion, unanswered_for] = times.map(|time| time.map(Duration::from_secs));
            let state = State { original, copy, is_in_inventory, prunes_orphans, since_deletion, unanswered_for };
            let has_copy = copy == CopyPresence::Present;
            match state.next_step() {
                Delete => prop_assert!(has_copy && original == Terminating),
                DeleteWithoutPruning => prop_assert!(has_copy && is_in_inventory && matches!(original, Moved | Absent)),
                Prune => prop_assert!(has_copy && prunes_orphans && original == Absent),
                Wait(time) => prop_assert!(!time.is_zero() && time <= REPEAT_DELETION_INTERVAL),
                Finish => prop_assert!(!has_copy && original != Live),
                Sync | Ask | Orphan | Forget => {}
            }
        }
    }
}
