//! Which members and namespaces the hub's AccessGrants give to whom.
//!
//! The module `access` binds their roles on the members, and the proxy adds their groups to its callers. Both read
//! them here.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    core::{Selector, SelectorExt},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::Member;
use crate::{
    api::{AccessGrant, GrantBinding, GrantProblemReason, InvalidSelector, SubjectKind},
    k8s::{
        hub::Hub,
        store::{Decoded, Store},
    },
    runtime::{health::Gate, supervisor::Supervisor},
};

/// The longest wait for an expiry without a look at the clock, which may be set meanwhile.
const MAX_EXPIRY_WAIT: Duration = Duration::from_secs(10);

/// An AccessGrant that can be evaluated.
pub struct Grant {
    pub name: String,
    pub object: AccessGrant,
    pub bindings: Vec<GrantBinding>,
    selector: Selector,
}

/// Why an AccessGrant gives nothing.
#[derive(Debug, thiserror::Error)]
pub enum InvalidGrant {
    #[error(transparent)]
    Selector(#[from] InvalidSelector),
    #[error("spec.namespaces is null; list some, or remove it to grant the whole cluster")]
    BlankNamespaces,
}

impl Grant {
    pub fn new(object: &AccessGrant) -> Result<Self, InvalidGrant> {
        let bindings = object.bindings();
        if bindings.is_empty() {
            return Err(InvalidGrant::BlankNamespaces);
        }
        Ok(Self {
            name: object.name_any(),
            object: object.clone(),
            bindings,
            selector: object.spec.selector.compile()?,
        })
    }

    pub fn is_live(&self) -> bool {
        !self.object.has_expired(Timestamp::now())
    }

    /// Whether `member` is one of its members, even a suspended one.
    pub fn selects(&self, member: &Member) -> bool {
        member.is_routable && self.selector.matches(&member.labels)
    }

    /// Whether flagship is known to lack the right to act in its groups on `member`.
    pub fn is_unusable_on(&self, member: &Member) -> bool {
        let mut problems = self.object.problems().iter();
        problems.any(|problem| problem.reason == GrantProblemReason::CannotImpersonate && problem.member == member.name)
    }

    /// Whether `member` is known to lack `namespace`.
    pub fn lacks_namespace(&self, member: &Member, namespace: &str) -> bool {
        let mut problems = self.object.problems().iter();
        problems.any(|problem| problem.member == member.name && problem.namespaces.iter().any(|name| name == namespace))
    }
}

/// The grants that were live at one moment.
#[derive(Default)]
pub struct GrantSet {
    /// In name order.
    pub all: Vec<Arc<Grant>>,
    /// What the first list is waiting for. Until this is `None`, absence proves nothing.
    pub waiting_for: Option<String>,
    /// Since when the watch of the hub has been failing.
    pub behind_since: Option<Instant>,
    /// Indices into `all`.
    by_user: HashMap<String, Vec<usize>>,
    by_group: HashMap<String, Vec<usize>>,
}

impl GrantSet {
    pub fn new(grants: impl IntoIterator<Item = Grant>) -> Self {
        let mut set = Self::default();
        for grant in
            grants.into_iter().filter(|grant| grant.is_live() && grant.object.metadata.deletion_timestamp.is_none())
        {
            for subject in &grant.object.spec.subjects {
                let index = if subject.kind == SubjectKind::Group { &mut set.by_group } else { &mut set.by_user };
                index.entry(subject.hub_name()).or_default().push(set.all.len());
            }
            set.all.push(Arc::new(grant));
        }
        set
    }

    /// The grants that a user of the hub holds right now, in name order.
    pub fn held_by(&self, user: &str, groups: &[String]) -> Vec<Arc<Grant>> {
        let by_group = groups.iter().filter_map(|group| self.by_group.get(group));
        let mut indices: Vec<usize> = self.by_user.get(user).into_iter().chain(by_group).flatten().copied().collect();
        indices.sort_unstable();
        indices.dedup();
        indices.into_iter().map(|index| &self.all[index]).filter(|grant| grant.is_live()).cloned().collect()
    }

    fn until_next_expiry(&self) -> Option<Duration> {
        let next = self.all.iter().filter_map(|grant| grant.object.expires()).min()?;
        Some(Duration::try_from(next.duration_since(Timestamp::now())).unwrap_or_default().min(MAX_EXPIRY_WAIT))
    }
}

/// The current grants. The default has none, and is for a daemon whose module `access` is off.
#[derive(Clone, Default)]
pub struct Grants {
    current: watch::Sender<Arc<GrantSet>>,
    store: Option<Store<Decoded<AccessGrant>>>,
}

impl Grants {
    /// Watches the hub's AccessGrants. Readiness waits only for the first answer: without their CRD, everything else
    /// still works.
    pub fn spawn(hub: &Hub, supervisor: &mut Supervisor) -> Self {
        let store = Store::typed(Api::all(hub.client.clone()), hub.ours(), |_| ()).strict();
        let current =
            watch::Sender::new(Arc::new(GrantSet { waiting_for: store.waiting_for(), ..GrantSet::default() }));
        let grants = Self { current: current.clone(), store: Some(store.clone()) };
        let gate = supervisor.health().gate("grants", "grants");
        supervisor.spawn("grants", move || {
            let (store, current, gate) = (store.clone(), current.clone(), gate.clone());
            async move {
                // In this order, so that the first answer is not missed.
                tokio::select! {
                    biased;
                    failed = publish(&store, &current, &gate) => failed,
                    never = store.run(|_, _| ()) => Ok(never),
                }
            }
        });
        grants
    }

    pub fn current(&self) -> Arc<GrantSet> {
        self.current.borrow().clone()
    }

    /// Signals when a grant changes or expires.
    pub fn subscribe(&self) -> watch::Receiver<Arc<GrantSet>> {
        self.current.subscribe()
    }

    pub fn is_enabled(&self) -> bool {
        self.store.is_some()
    }

    /// Every AccessGrant, whether it is live or not.
    pub fn objects(&self) -> Vec<Arc<Decoded<AccessGrant>>> {
        self.store.as_ref().map(Store::all).unwrap_or_default()
    }
}

async fn publish(
    store: &Store<Decoded<AccessGrant>>,
    current: &watch::Sender<Arc<GrantSet>>,
    gate: &Gate,
) -> anyhow::Result<Infallible> {
    let mut changes = store.subscribe();
    loop {
        let expiry = current.borrow().until_next_expiry();
        tokio::select! {
            changed = changes.changed() => changed?,
            () = sleep(expiry.unwrap_or_default()), if expiry.is_some() => {}
        }
        let objects = store.all();
        let grants = objects.iter().filter_map(|object| Grant::new(object.0.as_ref().ok()?).ok());
        let behind_since = store.is_behind().then(|| current.borrow().behind_since.unwrap_or_else(Instant::now));
        current.send_replace(Arc::new(GrantSet {
            waiting_for: store.waiting_for(),
            behind_since,
            ..GrantSet::new(grants)
        }));
        gate.open();
    }
}

#[cfg(test)]
pub fn grant_of(name: &str, spec: serde_json::Value) -> Grant {
    Grant::new(&AccessGrant::new(name, serde_json::from_value(spec).unwrap())).unwrap()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn subjects_match_by_their_kind_and_only_until_the_expiry() {
        let grant = |name, subject, expires: Option<&str>| {
            grant_of(name, json!({"subjects": [subject], "clusterRole": "view", "expires": expires}))
        };
        let set = GrantSet::new([
            grant("a", json!({"kind": "User", "name": "shop"}), None),
            grant("b", json!({"kind": "Group", "name": "shop"}), Some("2999-01-01T00:00:00Z")),
            grant("c", json!({"kind": "Group", "name": "shop"}), Some("2020-01-01T00:00:00Z")),
            grant("d", json!({"kind": "ServiceAccount", "name": "shop", "namespace": "ci"}), None),
        ]);
        let held = |user, group: &str| -> String {
            set.held_by(user, &[group.to_owned(), group.to_owned()]).iter().map(|grant| &*grant.name).collect()
        };
        assert_eq!([held("shop", "-"), held("-", "shop"), held("system:serviceaccount:ci:shop", "-")], ["a", "b", "d"]);
    }

    #[test]
    fn blank_namespaces_are_not_the_whole_cluster() {
        let spec = json!({"subjects": [], "clusterRole": "view", "namespaces": null});
        let object = AccessGrant::new("a", serde_json::from_value(spec).unwrap());
        assert!(matches!(Grant::new(&object), Err(InvalidGrant::BlankNamespaces)));
    }
}
