//! What the status page shows, and `/status.json` serves. Nothing in it is a credential.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use serde::{Deserialize, Serialize};

use crate::{
    api::{AccessGrant, ClusterView},
    runtime::metrics::{Sample, gauges},
    util::text::first_few,
};

const EXPIRY_SUFFIX: &str = "_expiry_timestamp_seconds";
const NOTICE_SUFFIX: &str = "_notice_seconds";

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
    pub views: Vec<ObjectRow>,
    pub grants: Vec<ObjectRow>,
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
    /// When it stopped being ready, while it is not.
    pub down_since: Option<Timestamp>,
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

/// A ClusterView or an AccessGrant.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ObjectRow {
    pub name: String,
    /// `None` until its present spec has a status, and for a grant that has expired.
    pub ready: Option<bool>,
    /// As in its `Ready` condition.
    pub reason: String,
    /// Empty if all is well.
    pub message: String,
    pub members: i64,
    /// What its spec says, in a few words.
    pub summary: String,
    pub expires: Option<Timestamp>,
}

impl ObjectRow {
    pub fn of_view(view: &ClusterView) -> Self {
        let spec = &view.spec;
        let mut summary = format!("{:?}, {:?}", spec.names, spec.on_member_failure);
        summary.extend(spec.read_only.then_some(", read-only"));
        summary.extend((!spec.deny.is_empty()).then(|| format!(", without {}", first_few(&spec.deny, ", "))));
        let status = view.status.clone().unwrap_or_default();
        Self { members: status.member_count, summary, ..Self::new(&view.metadata, &status.conditions) }
    }

    pub fn of_grant(grant: &AccessGrant) -> Self {
        let spec = &grant.spec;
        let place = spec.namespaces.as_ref().map_or("the whole cluster".to_owned(), |names| first_few(names, ", "));
        let subjects = first_few(spec.subjects.iter().map(|subject| subject.hub_name()), ", ");
        let status = grant.status.clone().unwrap_or_default();
        let row = Self::new(&grant.metadata, &status.conditions);
        Self {
            ready: row.ready.filter(|_| !grant.has_expired(Timestamp::now())),
            members: status.member_count,
            summary: format!("{} in {place} for {subjects}", spec.cluster_role),
            expires: grant.expires(),
            ..row
        }
    }

    fn new(metadata: &ObjectMeta, conditions: &[Condition]) -> Self {
        let name = metadata.name.clone().unwrap_or_default();
        let is_current =
            |ready: &&Condition| ready.type_ == "Ready" && ready.observed_generation == metadata.generation;
        let Some(ready) = conditions.iter().find(is_current) else {
            return Self { name, reason: "Unknown".to_owned(), ..Self::default() };
        };
        let is_well = matches!(&*ready.reason, "Serving" | "Bound");
        let message = if is_well { String::new() } else { ready.message.clone() };
        Self { name, ready: Some(ready.status == "True"), reason: ready.reason.clone(), message, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Expiry {
    /// From the gauge's name, such as `member_credential` or `tls_certificate`.
    pub kind: String,
    /// The gauge's labels.
    pub subject: BTreeMap<String, String>,
    pub at: Timestamp,
    /// How long before that it deserves a warning, where that depends on its lifetime.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice_seconds: Option<i64>,
}

impl Expiry {
    /// What expires, such as `east` or `east/shop/pull-secret`.
    pub fn title(&self) -> String {
        let mut labels: Vec<_> = self.subject.iter().collect();
        labels.sort_by_key(|(key, _)| (*key != "cluster", *key != "namespace"));
        labels.into_iter().map(|(_, value)| value.as_str()).collect::<Vec<_>>().join("/")
    }

    /// Whether it is soon enough for a warning. Tokens that renew themselves are always within hours of their end.
    pub fn is_near(&self, now: Timestamp) -> bool {
        let notice = match self.notice_seconds {
            Some(seconds) => SignedDuration::from_secs(seconds),
            None if self.kind.ends_with("token") => SignedDuration::from_mins(5),
            None => SignedDuration::from_hours(7 * 24),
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
        for rows in [&mut self.views, &mut self.grants] {
            rows.sort_by_key(|row| (row.ready != Some(false), row.ready.is_none(), row.message.is_empty()));
        }
        self.expiries.sort_by_key(|expiry| expiry.at);
    }
}

/// Every gauge named `flagship_KIND_expiry_timestamp_seconds`, so that no module has to report an expiry twice.
pub(super) fn expiries() -> Vec<Expiry> {
    let notices: BTreeMap<_, _> = gauges(|name| name.ends_with(NOTICE_SUFFIX))
        .into_iter()
        .map(|Sample { name, labels, value }| ((name, labels), value as i64))
        .collect();
    let expiry = |Sample { name, labels, value }| {
        let kind = name.strip_prefix("flagship_")?.strip_suffix(EXPIRY_SUFFIX)?.to_owned();
        let notice_seconds = notices.get(&(name.replace(EXPIRY_SUFFIX, NOTICE_SUFFIX), labels.clone())).copied();
        Some(Expiry { kind, subject: labels, at: Timestamp::from_second(value as i64).ok()?, notice_seconds })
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
