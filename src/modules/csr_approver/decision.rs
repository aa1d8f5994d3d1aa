//! What to do about a request that has been verified or rejected. No I/O happens here.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{
    Config,
    claim::Claim,
    rejection::{MismatchReason, Rejection},
};

const RECHECK_INTERVAL: Duration = Duration::from_mins(1);
/// How long a kubelet waits for an answer before it makes a new request.
const MAX_RECHECK_AGE: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CsrAction {
    Approve,
    Deny,
    /// It is a mismatch, but the config says not to deny it.
    LeavePending(MismatchReason),
    /// The inventory cannot say yet.
    Retry,
}

pub struct CsrDecision {
    pub action: CsrAction,
    pub reason: &'static str,
    pub message: String,
    is_dry_run: bool,
}

impl CsrDecision {
    pub fn new(verified: Result<Claim, Rejection>, config: &Config) -> Self {
        let action = match &verified {
            Ok(_) => CsrAction::Approve,
            Err(Rejection::Mismatch { .. }) if config.deny => CsrAction::Deny,
            Err(Rejection::Mismatch { reason, .. }) => CsrAction::LeavePending(*reason),
            Err(Rejection::Unknown { .. }) => CsrAction::Retry,
        };
        let (reason, message) = match verified {
            Ok(Claim { node, .. }) => {
                ("Verified", format!("every name in this kubelet serving certificate belongs to node {node}"))
            }
            Err(rejection) => (rejection.reason(), rejection.to_string()),
        };
        let message = match action {
            CsrAction::Approve if config.dry_run => format!("dry run; it would be approved: {message}"),
            CsrAction::Deny if config.dry_run => format!("dry run; it would be denied: {message}"),
            _ => message,
        };
        Self { action, reason, message, is_dry_run: config.dry_run }
    }

    /// The type of the condition to add to the request, if any.
    pub fn condition(&self) -> Option<&'static str> {
        match self.action {
            _ if self.is_dry_run => None,
            CsrAction::Approve => Some("Approved"),
            CsrAction::Deny => Some("Denied"),
            CsrAction::LeavePending(_) | CsrAction::Retry => None,
        }
    }

    /// The value of the metric's label `decision`.
    pub fn label(&self) -> &'static str {
        match self.action {
            CsrAction::Approve if self.is_dry_run => "would_be_approved",
            CsrAction::Approve => "approved",
            CsrAction::Deny if self.is_dry_run => "would_be_denied",
            CsrAction::Deny => "denied",
            CsrAction::LeavePending(_) => "mismatch",
            CsrAction::Retry => "unknown",
        }
    }

    /// When to verify a mismatch again. An inventory can be behind without showing it, as with a Machine that has only
    /// some of its addresses yet.
    pub fn recheck_after(&self, created: Timestamp) -> Option<Duration> {
        let depends_on_inventory = matches!(
            self.action,
            CsrAction::LeavePending(MismatchReason::ForeignName | MismatchReason::ForeignAddress)
        );
        (depends_on_inventory && Timestamp::now().duration_since(created) < MAX_RECHECK_AGE).then_some(RECHECK_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::modules::csr_approver::rejection::UnknownReason;

    #[test]
    fn only_a_verified_request_is_approved_and_a_dry_run_writes_nothing() {
        let verified = || Ok(Claim::default());
        let mismatch = || Err(Rejection::mismatch(MismatchReason::WeakKey, "weak"));
        let unknown = || Err(Rejection::unknown(UnknownReason::NodeNotFound, "new"));
        for (outcome, deny, dry_run, label, condition) in [
            (verified(), false, false, "approved", Some("Approved")),
            (verified(), false, true, "would_be_approved", None),
            (mismatch(), false, false, "mismatch", None),
            (mismatch(), false, true, "mismatch", None),
            (mismatch(), true, false, "denied", Some("Denied")),
            (mismatch(), true, true, "would_be_denied", None),
            (unknown(), true, false, "unknown", None),
        ] {
            let decision = CsrDecision::new(outcome, &Config { deny, dry_run, ..Config::default() });
            assert_eq!((decision.label(), decision.condition()), (label, condition));
        }
    }

    #[test]
    fn only_a_recent_mismatch_with_the_inventory_is_checked_again() {
        let recheck = |reason, minutes| {
            let decision = CsrDecision::new(Err(Rejection::mismatch(reason, "no")), &Config::default());
            decision.recheck_after(Timestamp::now() - SignedDuration::from_mins(minutes))
        };
        assert_eq!(recheck(MismatchReason::ForeignAddress, 14), Some(RECHECK_INTERVAL));
        assert_eq!(recheck(MismatchReason::ForeignAddress, 15), None);
        assert_eq!(recheck(MismatchReason::WeakKey, 0), None);
    }
}
