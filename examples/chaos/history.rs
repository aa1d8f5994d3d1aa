//! What a run leaves for the checker. No I/O happens here.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;
use testbed::unbase64;

pub const MEMBERS: [&str; 2] = ["east", "west"];
pub const LEASE: &str = "hub/leases/flagship-system/flagship";
pub const ORIGINALS: &str = "hub/argoproj.io/applications/west/";
pub const COPIES: &str = "west/argoproj.io/applications/argocd/";
pub const OUR_AGENT: SyncedAgent = SyncedAgent { name: "west", cluster: 2, originals: ORIGINALS, copies: COPIES };
/// The stand-in for a stock agent. It runs on east.
pub const STOCK_AGENT: SyncedAgent = SyncedAgent {
    name: "stock",
    cluster: 1,
    originals: "hub/argoproj.io/applications/stock/",
    copies: "east/argoproj.io/applications/argocd/",
};
pub const IMPORTED: &str = "hub/secrets/imports/east";
pub const SHOOT_ACCESS: &str = "hub/secrets/shoot--my--web/shoot-access-extension-shoot-fleet-agent";
pub const IDENTITY: &str = "west/secrets/flagship-system/flagship-agent-identity";
pub const RENEW_AT: &str = "serviceaccount.resources.gardener.cloud/token-renew-timestamp";
/// The Secrets that the token requestor fills. The first is the hub's own credential for east.
pub const REQUESTED: [&str; 4] = [
    "hub/secrets/flagship-system/east",
    "hub/secrets/flagship-system/token-east",
    "hub/secrets/flagship-system/token-west",
    SHOOT_ACCESS,
];
/// A Secret, and another into which flagship copies its token.
pub const COPIED: [(&str, &str); 3] = [
    (IMPORTED, "hub/secrets/flagship-system/import-argocd-imports--east"),
    (SHOOT_ACCESS, "hub/secrets/flagship-system/shoot--my--web"),
    (SHOOT_ACCESS, "east/secrets/clusters/kubecfg-oneweb"),
];
pub const PULL_SECRETS: [&str; 3] =
    ["hub/secrets/chaos/acr-pull-web", "east/secrets/chaos/acr-pull-web", "west/secrets/chaos/acr-pull-web"];

/// An agent that syncs Applications, and the starts of their keys.
#[derive(Clone, Copy, PartialEq)]
pub struct SyncedAgent {
    pub name: &'static str,
    /// The index of its cluster among the API servers.
    pub cluster: usize,
    pub originals: &'static str,
    pub copies: &'static str,
}

/// One change in etcd. All clusters share one, so revisions order everything.
#[derive(Clone)]
pub struct Write {
    pub revision: u64,
    /// Such as `hub/secrets/NAMESPACE/NAME`.
    pub key: String,
    /// For a deletion, its last state.
    pub object: Arc<Value>,
    pub is_deletion: bool,
    /// The token or private key in a Secret.
    pub credential: Option<String>,
}

impl Write {
    pub fn new(revision: u64, key: String, object: Value) -> Self {
        let credential = if key.contains("/secrets/") { credential(&object["data"]) } else { None };
        Self { revision, key, object: object.into(), is_deletion: false, credential }
    }

    pub fn name(&self) -> &str {
        self.key.rsplit('/').next().unwrap()
    }

    pub fn text(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn token(&self) -> Option<&str> {
        self.credential.as_deref().filter(|it| is_token(it))
    }

    pub fn has_condition(&self, kind: &str) -> bool {
        self.object["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(|it| it["type"] == kind))
    }

    /// The label of the sync that an Application asks for, if any.
    pub fn sync(&self) -> &str {
        self.text("/operation/sync/revision")
    }
}

fn is_token(word: &str) -> bool {
    (word.starts_with("eyJ") || word.starts_with("e30.")) && word.matches('.').count() == 2
}

fn credential(data: &Value) -> Option<String> {
    let token_in = |value: &Value| {
        let text = unbase64(value);
        let mut words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"._-".contains(it));
        words.find(|word| is_token(word)).map(str::to_owned)
    };
    let key = ["tls.key", "current", "previous"].iter().find_map(|name| data.get(name)).map(unbase64);
    key.or_else(|| data.as_object()?.values().find_map(token_in))
}

/// A watch event about a ConfigMap. Each write puts a new `serial` in it.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Change {
    pub member: String,
    pub kind: String,
    pub name: String,
    pub serial: String,
}

/// A list, and all that watches delivered from its version on, however often they were resumed.
#[derive(Clone, Default)]
pub struct Stretch {
    pub listed: Vec<Change>,
    pub events: Vec<Change>,
    pub resumptions: usize,
    /// A 410 ended it.
    pub has_expired: bool,
    /// By then a member had restarted or etcd was compacted, so old versions may really have been gone.
    pub may_expire: bool,
}

#[derive(Clone)]
pub struct Watcher {
    pub scope: &'static str,
    pub members: &'static [&'static str],
    pub stretches: Vec<Stretch>,
}

/// What the load meant to happen.
#[derive(Clone, Default)]
pub struct Intent {
    /// Applications, and the revision after which their deletion was asked for.
    pub deletions: BTreeMap<String, u64>,
    /// The signing requests that deserve approval.
    pub rightful: BTreeSet<String>,
}

#[derive(Clone)]
pub struct History {
    /// Writes up to this revision are the state that the seed began with.
    pub start: u64,
    pub writes: Vec<Write>,
    /// Which replica made a revision, from the hub's audit log.
    pub authors: BTreeMap<u64, String>,
    pub watchers: Vec<Watcher>,
    pub intent: Intent,
    /// Each credential, and whether it worked at the end.
    pub probes: Vec<(String, bool)>,
    /// Credentials that are in no Secret.
    pub secrets: Vec<String>,
    pub logs: Arc<String>,
}

impl History {
    /// The seed's own writes, each with the state that it replaced.
    pub fn steps(&self) -> Vec<(Option<&Write>, &Write)> {
        let mut latest = BTreeMap::new();
        let steps =
            self.writes.iter().map(|write| (latest.insert(&write.key, write).filter(|it| !it.is_deletion), write));
        steps.filter(|(_, write)| write.revision > self.start).collect()
    }

    pub fn end_state(&self) -> BTreeMap<&str, &Write> {
        let mut state: BTreeMap<_, _> = self.writes.iter().map(|write| (&*write.key, write)).collect();
        state.retain(|_, write| !write.is_deletion);
        state
    }

    /// The writes with which a sync arrived under `prefix`.
    pub fn syncs(&self, prefix: &str) -> Vec<&Write> {
        let is_new = |(old, new): &(Option<&Write>, &Write)| {
            new.key.starts_with(prefix) && !new.sync().is_empty() && old.is_none_or(|old| old.sync() != new.sync())
        };
        self.steps().into_iter().filter(is_new).map(|step| step.1).collect()
    }
}
