//! What lets one agent obtain its first certificate.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// With this set, the agent logs in by a certificate from the hub and in no other way. `flagship join --agent` writes it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Enrolment {
    /// Random. Certificates carry it, so changing it revokes them.
    #[schemars(regex(pattern = "^[a-z0-9]{16,64}$"))]
    pub id: String,
    /// The SHA-256 of the token's secret part, in hex.
    pub token_hash: String,
    /// When the token ends if it has not been used.
    #[schemars(extend("format" = "date-time"))]
    pub expires: String,
    /// The SHA-256 of the agent's public key, in hex. The principal sets it, which uses the token up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_hash: Option<String>,
}

/// Written `MEMBER.ID.SECRET`.
pub struct EnrolmentToken {
    pub member: String,
    pub id: String,
    pub secret: String,
}

impl FromStr for EnrolmentToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split('.').collect::<Vec<_>>()[..] {
            [member, id, secret] if [member, id].into_iter().all(super::is_dns_label) && !secret.is_empty() => {
                Ok(Self { member: member.to_owned(), id: id.to_owned(), secret: secret.to_owned() })
            }
            _ => Err("it does not hold a token from `flagship join --agent`"),
        }
    }
}

impl fmt::Display for EnrolmentToken {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}.{}", self.member, self.id, self.secret)
    }
}
