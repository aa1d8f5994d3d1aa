//! The limit on the memory that agents' objects take.
//!
//! What an agent reports is written to the hub, and every replica caches that. It lasts beyond any session, so the
//! memory budget cannot take it back. It has a quota of its own instead. The count follows the cache, and so includes
//! what agents have reported to other replicas.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Routing;
use crate::{
    api::keys::MIRROR_OF,
    k8s::object::{Object, ObjectExt},
    link::{
        argocd::{Kind, ObjectId},
        event_stream::Refusal,
    },
    net::memory::MemoryBudget,
    util::tree::TreeSize,
};

/// The quota is this many times smaller than the memory budget.
const BUDGET_DIVISOR: usize = 2;
/// An agent may have this many times what it leaves free, so that no few agents leave the others nothing.
const MAX_SHARE_FACTOR: usize = 3;
/// The memory of an object apart from its fields.
const OBJECT_BYTES: usize = 1 << 10;
/// How long what a session has reported counts after its end, since its last writes may not have reached the cache.
const CACHE_DELAY: Duration = Duration::from_secs(30);

/// The sizes of all agents' Applications and mirrored projects.
pub struct ObjectQuota {
    routing: Arc<Routing>,
    usage: Mutex<Usage>,
}

/// One session's use of the quota. What it has reported stops counting soon after this is dropped, unless it is
/// cached.
pub struct SessionQuota<'a> {
    quota: &'a ObjectQuota,
    agent: &'a str,
}

struct Usage {
    limit: usize,
    total: usize,
    by_agent: HashMap<String, AgentUsage>,
    /// When sessions whose reports still count have ended, and whose they were. The oldest comes first.
    ended: VecDeque<(Instant, String)>,
}

#[derive(Default)]
struct AgentUsage {
    total: usize,
    by_id: HashMap<ObjectId, ObjectSize>,
}

#[derive(Clone, Copy, Default)]
struct ObjectSize {
    cached: usize,
    /// The size that a session of this replica last admitted, which may not have reached the cache yet.
    reported: usize,
    reported_at: Option<Instant>,
}

impl ObjectSize {
    fn bytes(self) -> usize {
        self.cached.max(self.reported)
    }
}

impl ObjectQuota {
    pub fn new(routing: &Arc<Routing>, budget: &MemoryBudget) -> Self {
        Self { routing: routing.clone(), usage: Mutex::new(Usage::new(budget.limit() / BUDGET_DIVISOR)) }
    }

    pub(super) fn for_session<'a>(&'a self, agent: &'a str) -> SessionQuota<'a> {
        SessionQuota { quota: self, agent }
    }

    /// Takes in a change of the cache.
    pub fn update(&self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        for (object, is_cached) in old.map(|old| (old, false)).into_iter().chain(new.map(|new| (new, true))) {
            if let Some(agent) = self.agent_of(kind, object) {
                let cached = if is_cached { tree_bytes(object) } else { 0 };
                self.usage.lock().change(agent, &ObjectId(kind, object.key()), |size| size.cached = cached);
            }
        }
    }

    /// The agent that writes to an object, if one does.
    fn agent_of<'a>(&self, kind: Kind, object: &'a Object) -> Option<&'a str> {
        match kind {
            Kind::Application => object.annotation(MIRROR_OF).or_else(|| self.routing.concerned(object).next()),
            Kind::AppProject => object.annotation(MIRROR_OF),
            Kind::Repository | Kind::GpgKey => None,
        }
    }
}

impl SessionQuota<'_> {
    /// Counts `object` in place of what `id` was, unless that grows it past the agent's share. `text_bytes` is the size
    /// of a copy that the session keeps.
    pub fn admit(&self, id: &ObjectId, object: &Object, text_bytes: usize) -> Result<(), Refusal> {
        let bytes = tree_bytes(object) + text_bytes;
        let admitted = self.quota.usage.lock().admit(self.agent, id, bytes);
        admitted.inspect_err(|_| {
            let (agent, key) = (self.agent, &id.1);
            tracing::warn!(agent, %key, "agents' objects take too much memory; raise memory.budget to sync this one");
        })
    }

    pub fn release(&self, id: &ObjectId) {
        self.quota.usage.lock().change(self.agent, id, |size| size.reported = 0);
    }
}

impl Drop for SessionQuota<'_> {
    fn drop(&mut self) {
        let mut usage = self.quota.usage.lock();
        usage.release_ended();
        usage.ended.push_back((Instant::now(), self.agent.to_owned()));
    }
}

impl Usage {
    fn new(limit: usize) -> Self {
        Self { limit, total: 0, by_agent: HashMap::new(), ended: VecDeque::new() }
    }

    fn admit(&mut self, agent: &str, id: &ObjectId, bytes: usize) -> Result<(), Refusal> {
        self.release_ended();
        let usage = self.by_agent.get(agent);
        let before = usage.and_then(|usage| usage.by_id.get(id)).map_or(0, |size| size.bytes());
        let growth = bytes.saturating_sub(before);
        let held = usage.map_or(0, |usage| usage.total) + growth;
        let left = self.limit.saturating_sub(self.total + growth);
        if growth > 0 && held > left.saturating_mul(MAX_SHARE_FACTOR) {
            return Err(Refusal::TooMany);
        }
        self.change(agent, id, |size| (size.reported, size.reported_at) = (bytes, Some(Instant::now())));
        Ok(())
    }

    fn release_ended(&mut self) {
        while let Some((ended, agent)) = self.ended.pop_front_if(|(ended, _)| ended.elapsed() > CACHE_DELAY) {
            self.release_until(&agent, ended);
        }
    }

    /// Stops counting what an agent has reported up to `time`.
    fn release_until(&mut self, agent: &str, time: Instant) {
        let sizes = self.by_agent.get(agent).into_iter().flat_map(|usage| &usage.by_id);
        let ids: Vec<_> = sizes.filter(|(_, size)| size.reported_at <= Some(time)).map(|(id, _)| id.clone()).collect();
        for id in ids {
            self.change(agent, &id, |size| size.reported = 0);
        }
    }

    fn change(&mut self, agent: &str, id: &ObjectId, edit: impl FnOnce(&mut ObjectSize)) {
        let usage = self.by_agent.entry(agent.to_owned()).or_default();
        let mut size = usage.by_id.remove(id).unwrap_or_default();
        let before = size.bytes();
        edit(&mut size);
        usage.total = usage.total - before + size.bytes();
        self.total = self.total - before + size.bytes();
        if size.bytes() > 0 {
            usage.by_id.insert(id.clone(), size);
        } else if usage.by_id.is_empty() {
            self.by_agent.remove(agent);
        }
    }
}

fn tree_bytes(object: &Object) -> usize {
    let metadata = serde_json::to_value(&object.metadata).unwrap_or_default();
    OBJECT_BYTES + TreeSize::of_value(&metadata) + TreeSize::of_value(&object.data)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::k8s::object::Key;

    fn id(name: impl ToString) -> ObjectId {
        ObjectId(Kind::Application, Key::new("east", &name.to_string()))
    }

    #[test]
    fn an_agent_at_its_limit_may_shrink_and_delete_but_not_grow() {
        let mut usage = Usage::new(100);
        usage.change("east", &id("old"), |size| size.cached = 200);
        assert_eq!(usage.admit("east", &id("new"), 1), Err(Refusal::TooMany));
        assert_eq!(usage.admit("east", &id("old"), 150), Ok(()));
        usage.change("east", &id("old"), |size| *size = ObjectSize::default());
        assert_eq!(usage.admit("east", &id("new"), 75), Ok(()));
        assert_eq!(usage.admit("east", &id("next"), 1), Err(Refusal::TooMany));
        assert_eq!(usage.admit("west", &id("other"), 18), Ok(()));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn agents_together_stay_below_the_quota_and_leave_nothing_behind(
            steps in prop::collection::vec((0..6_u8, 0..4_u8, 0..600_usize, 0..4_u8), 0..80),
        ) {
            let mut usage = Usage::new(1000);
            for &(agent, name, bytes, action) in &steps {
                let agent = agent.to_string();
                match action {
                    0 => usage.release_until(&agent, Instant::now()),
                    1 => usage.change(&agent, &id(name), |size| size.cached = size.reported),
                    _ => _ = usage.admit(&agent, &id(name), bytes),
                }
                let sizes = usage.by_agent.values().flat_map(|agent| agent.by_id.values());
                prop_assert_eq!(usage.total, sizes.map(|size| size.bytes()).sum::<usize>());
                prop_assert!(usage.total < 1000);
            }
            for &(agent, name, ..) in &steps {
                usage.release_until(&agent.to_string(), Instant::now());
                usage.change(&agent.to_string(), &id(name), |size| size.cached = 0);
            }
            prop_assert_eq!((usage.total, usage.by_agent.len()), (0, 0));
        }
    }
}
