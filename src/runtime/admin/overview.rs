//! What the status page shows, and `/status.json` serves. Nothing in it is a credential.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::runtime::metrics::{Sample, gauges};

const EXPIRY_SUFFIX: &str = "_expiry_timestamp_seconds";

/// One replica's view at one moment. In each list, problems come first.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Overview {
    pub version: String,
    pub time: Timestamp,
    /// `None` on an agent.
    pub leader: Option<bool>,
    /// Empty when the replica is ready.
    pub waiting_for: Vec<String>,
    /// What is wrong, but leaves the replica ready.
    pub warnings: Vec<String>,
    pub modules: Vec<ModuleRow>,
    /// `None` on an agent, and while the members are not known yet.
    pub members: Option<Vec<MemberRow>>,
    pub agents: Vec<AgentRow>,
    /// The soonest first.
    pub expiries: Vec<Expiry>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ModuleRow {
    pub name: String,
    pub running: bool,
    pub restarts: u64,
    pub last_failure: String,
    /// What keeps it from doing all of its work, although it runs.
    pub waiting_for: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct MemberRow {
    pub name: String,
    /// `None` until it has been probed.
    pub ready: Option<bool>,
    /// As in the MemberCluster's `Ready` condition.
    pub reason: String,
    pub message: String,
    /// `direct`, `proxy` or `tunnel`.
    pub transport: String,
    pub version: Option<String>,
    /// How long the last probe took, if it succeeded.
    pub latency_ms: Option<f64>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct AgentRow {
    pub name: String,
    pub connected: bool,
    pub mode: String,
    pub version: String,
    pub replica: String,
    /// When the last connection began.
    pub connected_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Expiry {
    /// From the gauge's name, such as `member_credential` or `tls_certificate`.
    pub kind: String,
    /// The gauge's labels.
    pub subject: BTreeMap<String, String>,
    pub at: Timestamp,
}

impl Expiry {
    /// Whether it is soon enough for a warning. Tokens that renew themselves are always within hours of their end.
    pub fn is_near(&self, now: Timestamp) -> bool {
        let notice = if self.kind.ends_with("token") {
            SignedDuration::from_mins(5)
        } else {
            SignedDuration::from_hours(7 * 24)
        };
        self.at.duration_since(now) < notice
    }
}

impl ModuleRow {
    pub fn is_healthy(&self) -> bool {
        self.running && self.waiting_for.is_empty()
    }
}

impl Overview {
    /// Puts problems first. Within each state, rows keep their order, which is by name.
    pub fn sort(&mut self) {
        self.modules.sort_by_key(|module| (module.is_healthy(), module.restarts == 0));
        if let Some(members) = &mut self.members {
            members.sort_by_key(|member| (member.ready != Some(false), member.ready.is_some()));
        }
        self.agents.sort_by_key(|agent| agent.connected);
        self.expiries.sort_by_key(|expiry| expiry.at);
    }
}

/// Every gauge named `flagship_KIND_expiry_timestamp_seconds`, so that no module has to report an expiry twice.
pub(super) fn expiries() -> Vec<Expiry> {
    let expiry = |Sample { name, labels, value }| {
        let kind = name.strip_prefix("flagship_")?.strip_suffix(EXPIRY_SUFFIX)?.to_owned();
        Some(Expiry { kind, subject: labels, at: Timestamp::from_second(value as i64).ok()? })
    };
    gauges(|name| name.ends_with(EXPIRY_SUFFIX)).into_iter().filter_map(expiry).collect()
}

#[test]
fn every_expiry_gauge_is_read_back() {
    use crate::runtime::metrics::Series;
    // Written in two parts, since the manual must list every literal name.
    let _series = [
        Series::new(concat!("flagship", "_a_expiry_timestamp_seconds"), &[("x", "q\"=\", {\\\n"), ("y", "")], 60.0),
        Series::new("flagship_member_up", &[("member", "_expiry_timestamp_seconds")], 1.0),
        Series::new(concat!("flagship", "_b_c_expiry_timestamp_seconds"), &[], 1.2e2),
    ];
    let expected = serde_json::json!([
        {"kind": "a", "subject": {"x": "q\"=\", {\\\n", "y": ""}, "at": "1970-01-01T00:01:00Z"},
        {"kind": "b_c", "subject": {}, "at": "1970-01-01T00:02:00Z"},
    ]);
    assert_eq!(serde_json::json!(expiries()), expected);
}
