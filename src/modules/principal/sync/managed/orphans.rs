//! The copies that an agent keeps although the hub no longer has them for it.

use crate::{k8s::object::Key, modules::principal::sync::SyncSession, runtime::metrics::Series};

/// Shows one session's orphans in the log, the metrics and its member's status.
pub struct Orphans<'a> {
    session: &'a SyncSession,
    count: Series,
    changed: &'a (dyn Fn() + Sync),
}

impl<'a> Orphans<'a> {
    pub fn new(session: &'a SyncSession, changed: &'a (dyn Fn() + Sync)) -> Self {
        let count = Series::new("flagship_principal_orphaned_applications", &[("agent", &session.agent)], 0.0);
        Self { session, count, changed }
    }

    pub fn set(&self, key: &Key, is_orphaned: bool) {
        let mut orphans = self.session.orphans.lock();
        let has_changed = if is_orphaned { orphans.insert(key.clone()) } else { orphans.remove(key) };
        if !has_changed {
            return;
        }
        if is_orphaned {
            let agent = &self.session.agent;
            tracing::warn!(agent, application = %key, "keeping a copy that the hub no longer has for this agent");
        }
        self.count.set(orphans.len() as f64);
        (self.changed)();
    }
}
