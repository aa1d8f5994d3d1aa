//! What follows from the lifetime of a member's credential, which some clusters cap at a day.

use std::time::Duration;

const DAY: Duration = Duration::from_hours(24);
/// What is asked for.
pub const WANTED: Duration = Duration::from_hours(30 * 24);
pub const MAX_NOTICE: Duration = Duration::from_hours(7 * 24);

/// The age by which a credential that renews itself has been replaced.
pub fn renewal_age(lifetime: Duration) -> Duration {
    (lifetime / 4).min(DAY)
}

/// The longest outage of the hub that such a credential is sure to survive.
pub fn survivable_outage(lifetime: Duration) -> Duration {
    lifetime - renewal_age(lifetime)
}

/// How long before its end a credential deserves a warning: once its renewal is well overdue. Others than flagship,
/// Gardener among them, renew late.
pub fn notice(lifetime: Duration, renews_itself: bool) -> Duration {
    let renewed_by = if renews_itself { renewal_age(lifetime) } else { lifetime.min(DAY) * 17 / 20 };
    ((lifetime - renewed_by) * 2 / 3).min(MAX_NOTICE)
}

/// Such as `24h` or `7m 30s`.
pub fn shown(duration: Duration) -> String {
    format!("{:#}", jiff::SignedDuration::try_from(duration).unwrap_or(jiff::SignedDuration::MAX))
}

#[test]
fn warnings_scale_with_the_lifetime() {
    let notice = |hours, renews_itself| shown(notice(Duration::from_hours(hours), renews_itself));
    assert_eq!(
        [notice(720, true), notice(24, true), notice(12, false), notice(8760, false)],
        ["168h", "12h", "1h 12m", "168h"]
    );
    assert_eq!([WANTED, DAY].map(survivable_outage).map(shown), ["696h", "18h"]);
}
