//! Which Applications concern which agent, so that a thousand agents connecting do not each search through all of them.

use std::collections::{BTreeSet, HashMap};

use parking_lot::RwLock;

use super::routing::Routing;
use crate::k8s::object::{Key, Object, ObjectExt};

#[derive(Default)]
pub struct Concerns(RwLock<HashMap<String, BTreeSet<Key>>>);

impl Concerns {
    pub fn update(&self, routing: &Routing, old: Option<&Object>, new: Option<&Object>) {
        let mut all = self.0.write();
        for (agent, app) in old.into_iter().flat_map(|app| routing.concerned(app).map(move |agent| (agent, app))) {
            if all.get_mut(agent).is_some_and(|keys| keys.remove(&app.key()) && keys.is_empty()) {
                all.remove(agent);
            }
        }
        for (agent, app) in new.into_iter().flat_map(|app| routing.concerned(app).map(move |agent| (agent, app))) {
            all.entry(agent.to_owned()).or_default().insert(app.key());
        }
    }

    pub fn of(&self, agent: &str) -> Vec<Key> {
        self.0.read().get(agent).into_iter().flatten().cloned().collect()
    }
}
