//! Which Applications concern which agent, so that a thousand agents that connect do not each search them all.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::RwLock;

use super::Routing;
use crate::k8s::object::{Key, Object, ObjectExt};

/// An index of the hub's Applications, by the agents that [`Routing::concerned`] names.
pub struct ApplicationsByAgent {
    routing: Arc<Routing>,
    keys: RwLock<HashMap<String, BTreeSet<Key>>>,
}

impl ApplicationsByAgent {
    pub fn new(routing: &Arc<Routing>) -> Self {
        Self { routing: routing.clone(), keys: RwLock::default() }
    }

    pub fn update(&self, old: Option<&Object>, new: Option<&Object>) {
        let mut index = self.keys.write();
        if let Some(app) = old {
            for agent in self.routing.concerned(app) {
                let Some(keys) = index.get_mut(agent) else { continue };
                keys.remove(&app.key());
                if keys.is_empty() {
                    index.remove(agent);
                }
            }
        }
        if let Some(app) = new {
            for agent in self.routing.concerned(app) {
                index.entry(agent.to_owned()).or_default().insert(app.key());
            }
        }
    }

    pub fn of(&self, agent: &str) -> Vec<Key> {
        self.keys.read().get(agent).into_iter().flatten().cloned().collect()
    }
}
