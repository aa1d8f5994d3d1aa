//! When to renew a token. No I/O happens here.

use std::time::Duration;

use jiff::Timestamp;

use crate::{api::lifetime, util::jwt};

pub const DAY: Duration = Duration::from_hours(24);
/// Whatever a server grants, it is not asked again sooner.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(30);

/// How long after minting to renew. `spread` is from 0 to 1, and keeps a fleet from renewing in step.
pub fn renewal_delay(granted: Duration, is_own_credential: bool, spread: f64) -> Duration {
    let delay = if is_own_credential {
        lifetime::renewal_age(granted).mul_f64(1.0 - 0.05 * spread)
    } else {
        granted.min(DAY).mul_f64(0.8 * (1.0 + 0.05 * spread))
    };
    delay.max(MIN_RENEWAL_INTERVAL)
}

/// When a token is due whatever its Secret's annotation says, since somebody may have put a shorter one there.
pub fn latest_renewal(token: &str, is_own_credential: bool) -> Option<Timestamp> {
    let expires = jwt::expiry(token)?;
    let issued = jwt::claims(token)["iat"].as_i64().and_then(|second| Timestamp::from_second(second).ok());
    let latest_spread = if is_own_credential { 0.0 } else { 1.0 };
    let due = issued.and_then(|issued| {
        let granted = expires.duration_since(issued).try_into().ok()?;
        issued.checked_add(renewal_delay(granted, is_own_credential, latest_spread)).ok()
    });
    Some(due.map_or(expires, |due| due.min(expires)))
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

    use super::*;

    #[test]
    fn renewal_follows_what_was_granted() {
        let range = |hours, is_own| {
            let granted = Duration::from_hours(hours);
            [0.0, 1.0].map(|spread| renewal_delay(granted, is_own, spread).as_secs_f64().round() as u64)
        };
        assert_eq!(range(12, false), [9 * 3600 + 36 * 60, 10 * 3600 + 4 * 60 + 48]);
        assert_eq!(range(8640, false), [19 * 3600 + 12 * 60, 20 * 3600 + 9 * 60 + 36]);
        assert_eq!((range(720, true), range(4, true), range(0, false)), ([86_400, 82_080], [3600, 3420], [30, 30]));
    }

    #[test]
    fn a_token_that_somebody_else_put_there_is_renewed_well_before_it_ends() {
        let token = format!("e30.{}.x", BASE64_URL_SAFE_NO_PAD.encode(r#"{"iat":1000,"exp":5000}"#));
        assert_eq!([true, false].map(|is_own| latest_renewal(&token, is_own).unwrap().as_second() / 10), [200, 436]);
    }
}
