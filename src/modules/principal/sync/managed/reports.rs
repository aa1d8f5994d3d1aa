//! Writing what the agent says about Applications to the hub.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::json;

use super::scope::Scope;
use crate::{
    api::keys::ARGOCD_SOURCE_UID,
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt, set},
        store::Store,
        work_queue::RequeueAfter,
    },
    link::{
        argocd::{self, operation},
        event_stream::{Ack, Acks},
    },
    modules::principal::sync::{AGENT_ERROR, HubState, SyncSession, requests::Requests},
};

/// What the agent says about one Application.
pub enum Report {
    /// Its copy, as it is now.
    Status(Box<Object>),
    /// Why it will not take the Application.
    Refused(String),
}

/// The latest report about an Application, and the acknowledgements that wait for it to be written.
struct Unwritten {
    report: Arc<Report>,
    acks: Acks,
}

/// One session's reports, until they are written.
pub struct Reports<'a> {
    applications: &'a Store,
    scope: Scope<'a>,
    unwritten: Mutex<HashMap<Key, Unwritten>>,
}

impl<'a> Reports<'a> {
    pub fn new(hub: &'a HubState, session: &'a SyncSession) -> Self {
        Self { applications: &hub.stores.applications, scope: Scope::new(hub, session), unwritten: Mutex::default() }
    }

    /// Replaces any earlier report about the same Application.
    pub fn insert(&self, key: &Key, report: Report, ack: &mut Option<Ack>) {
        let mut unwritten = self.unwritten.lock();
        let mut acks = unwritten.remove(key).map(|earlier| earlier.acks).unwrap_or_default();
        acks.defer(ack);
        unwritten.insert(key.clone(), Unwritten { report: Arc::new(report), acks });
    }

    pub async fn write(&self, key: Key, requests: &Requests<'_>) -> Result<RequeueAfter, CallError> {
        let take = |latest: &mut Unwritten| (latest.report.clone(), std::mem::take(&mut latest.acks));
        let Some((report, acks)) = self.unwritten.lock().get_mut(&key).map(take) else { return Ok(None) };
        let apply = |app: &mut Object| match &*report {
            _ if !self.scope.is_mine(app) => {}
            // It is about an earlier Application of the same name, until the copy has been updated.
            Report::Status(status)
                if status.annotation(ARGOCD_SOURCE_UID).is_some_and(|uid| uid != argocd::source_uid(app)) => {}
            Report::Status(status) => {
                requests.stamp(app);
                operation::absorb(app, status);
                requests.clear_refresh(app);
            }
            Report::Refused(message) => {
                set(&mut app.data, &["status", "health", "status"], "Degraded");
                set(&mut app.data, &["status", "conditions"], json!([{"type": AGENT_ERROR, "message": message}]));
            }
        };
        let written = self.applications.api().edit(&key, apply).await;
        let unsent = acks.ack_unless_transient(&written);
        self.unwritten.lock().entry(key.clone()).and_modify(|latest| latest.acks.restore(unsent));
        if let Some(app) = written? {
            requests.written(&app);
        }
        let mut unwritten = self.unwritten.lock();
        if unwritten.get(&key).is_some_and(|latest| Arc::ptr_eq(&latest.report, &report)) {
            unwritten.remove(&key);
        }
        Ok(None)
    }
}
