//! Value types that every section of the config shares.

mod matchers;
mod reloaded;

use std::time::Duration;

pub use matchers::{Labels, Pattern, Patterns};
pub use reloaded::{FileError, Reloaded};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

use super::error::{BoxError, describe};

/// A value that parses but cannot be used. The loader adds where it came from.
#[derive(Debug)]
pub struct Invalid {
    pub key: String,
    pub problem: String,
}

/// Reports `problem` for `key` unless `holds`.
pub fn require(holds: bool, key: &str, problem: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid { key: key.to_owned(), problem: problem.to_owned() }) }
}

/// Turns an error into the problem with `key`.
pub fn invalid<E: Into<BoxError>>(key: impl Into<String>) -> impl FnOnce(E) -> Invalid {
    |error| Invalid { key: key.into(), problem: describe(&*error.into()) }
}

/// A config value that is never printed.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Hidden(SecretString);

impl Hidden {
    /// The value, without the trailing newline that one taken from a file tends to have.
    pub fn expose(&self) -> &str {
        self.0.expose_secret().trim()
    }
}

impl Serialize for Hidden {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("<hidden>")
    }
}

/// Durations as Kubernetes writes them: `500ms`, `5s`, `1h30m`.
pub mod duration {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::Duration;

    /// Keeps every deadline that is derived from a setting far from overflow.
    const MAX_DURATION: Duration = Duration::from_hours(24 * 365);

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        let text = match (duration.as_secs(), duration.subsec_nanos()) {
            (seconds @ 1.., 0) if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
            (seconds, 0) => format!("{seconds}s"),
            _ => format!("{}ms", duration.as_millis()),
        };
        serializer.serialize_str(&text)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match text.parse::<kube::core::Duration>() {
            Ok(parsed) if !parsed.is_negative() && Duration::from(parsed) <= MAX_DURATION => Ok(parsed.into()),
            _ => Err(D::Error::custom(format!(
                "{value} is not a duration of up to a year; write a number and a unit, such as 500ms, 5s or 1h30m"
            ))),
        }
    }
}

/// Listen addresses: `127.0.0.1:8080`, `[::]:8080`, or `:8080` for every IPv4 interface.
pub mod address {
    use std::net::SocketAddr;

    use serde::{Deserialize, Deserializer, de::Error};

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        let text = value.as_str().unwrap_or_default();
        let parsed = match text.rsplit_once(':') {
            Some(("", port)) => format!("0.0.0.0:{port}").parse(),
            Some(("localhost", port)) => format!("127.0.0.1:{port}").parse(),
            _ => text.parse(),
        };
        parsed.map_err(|_| {
            D::Error::custom(format!("{value} is not a listen address; write an IP and a port, such as 0.0.0.0:8080"))
        })
    }

    pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SocketAddr>, D::Error> {
        let value = Option::<serde_json::Value>::deserialize(deserializer)?;
        value.map(|value| deserialize(value).map_err(D::Error::custom)).transpose()
    }
}
