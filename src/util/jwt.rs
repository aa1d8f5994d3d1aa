//! Reading a JWT's claims without verifying them, which is good for scheduling and never for trust.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::Value;

/// Null if the token is not a JWT.
pub fn claims(token: &str) -> Value {
    let encoded = token.split('.').nth(1).unwrap_or_default().trim_end_matches('=');
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default()).unwrap_or_default()
}

pub fn expiry(token: &str) -> Option<Timestamp> {
    Timestamp::from_second(claims(token)["exp"].as_f64()? as i64).ok()
}

/// From its issue to its end, both by the issuer's clock.
pub fn lifetime(token: &str) -> Option<Duration> {
    let claims = claims(token);
    Duration::try_from_secs_f64(claims["exp"].as_f64()? - claims["iat"].as_f64()?)
        .ok()
        .filter(|life| life.as_secs() < 1 << 40)
}
