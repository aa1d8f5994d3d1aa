//! How much of a replica's memory one agent's objects take.
//!
//! What an agent reports is written to the hub, and every replica caches that. It lasts beyond any session, so the
//! memory budget cannot take it back. It has a limit of its own instead.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::HubState;
use crate::{
    k8s::object::Object,
    link::{argocd::ObjectId, event_stream::Refusal},
    util::tree::TreeSize,
};

/// The memory of an object apart from its fields.
const OBJECT_BYTES: usize = 1 << 10;
/// The tree of an Application with about 300 resources.
const USUAL_APPLICATION_BYTES: usize = 512 << 10;

/// The sizes of one agent's objects.
pub struct Footprint {
    limit: usize,
    /// How much of each object does not count.
    free_bytes: usize,
    sizes: Mutex<Sizes>,
}

#[derive(Default)]
struct Sizes {
    by_id: HashMap<ObjectId, usize>,
    total: usize,
}

impl Footprint {
    /// The footprint of an autonomous agent, which chooses how many objects it has. It starts from the `existing` ones,
    /// whatever they come to.
    pub(super) fn of_mirrors(hub: &HubState, existing: impl IntoIterator<Item = ObjectId>) -> Self {
        Self::of(hub, 0, existing)
    }

    /// The footprint of a managed agent. The hub's admins choose how many Applications it has, so only what it adds
    /// beyond their usual size counts.
    pub(super) fn of_reports(hub: &HubState, existing: impl IntoIterator<Item = ObjectId>) -> Self {
        Self::of(hub, USUAL_APPLICATION_BYTES, existing)
    }

    fn of(hub: &HubState, free_bytes: usize, existing: impl IntoIterator<Item = ObjectId>) -> Self {
        let size_of = |id: &ObjectId| hub.stores.get(id).map(|object| bytes(&object).saturating_sub(free_bytes));
        let by_id: HashMap<_, _> = existing.into_iter().filter_map(|id| size_of(&id).map(|size| (id, size))).collect();
        let sizes = Sizes { total: by_id.values().sum(), by_id };
        Self { limit: hub.max_footprint, free_bytes, sizes: Mutex::new(sizes) }
    }

    /// Counts `object` in place of what `id` was, unless that grows the total past the limit.
    pub fn admit(&self, id: &ObjectId, object: &Object) -> Result<(), Refusal> {
        let new = bytes(object).saturating_sub(self.free_bytes);
        let mut sizes = self.sizes.lock();
        let old = sizes.by_id.get(id).copied().unwrap_or(0);
        let total = sizes.total - old + new;
        if new > old && total > self.limit {
            tracing::warn!(key = %id.1, "an agent's objects take too much memory; raise memory.budget to sync this one");
            return Err(Refusal::TooMany);
        }
        sizes.total = total;
        sizes.by_id.insert(id.clone(), new);
        Ok(())
    }

    pub fn remove(&self, id: &ObjectId) {
        let mut sizes = self.sizes.lock();
        sizes.total -= sizes.by_id.remove(id).unwrap_or(0);
    }
}

fn bytes(object: &Object) -> usize {
    let metadata = serde_json::to_value(&object.metadata).unwrap_or_default();
    OBJECT_BYTES + TreeSize::of_value(&metadata) + TreeSize::of_value(&object.data)
}

#[test]
fn an_agent_at_its_limit_may_shrink_and_delete_but_not_grow() {
    use crate::{k8s::object::Key, link::argocd::Kind};

    let id = |name: &str| ObjectId(Kind::Application, Key::new("east", name));
    let app = |length: usize| Object { data: "x".repeat(length).into(), ..Key::new("east", "a").blank() };
    let footprint = Footprint {
        limit: 100_000,
        free_bytes: 0,
        sizes: Mutex::new(Sizes { by_id: [(id("old"), 200_000)].into(), total: 200_000 }),
    };
    assert_eq!(footprint.admit(&id("new"), &app(0)), Err(Refusal::TooMany));
    assert_eq!(footprint.admit(&id("old"), &app(150_000)), Ok(()));
    footprint.remove(&id("old"));
    assert_eq!(footprint.admit(&id("new"), &app(90_000)), Ok(()));
    assert_eq!(footprint.admit(&id("next"), &app(10_000)), Err(Refusal::TooMany));
}
