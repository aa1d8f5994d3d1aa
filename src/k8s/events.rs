//! Kubernetes Events about a store's objects.

use std::hash::{DefaultHasher, Hash, Hasher};

use kube::{ResourceExt, api::PostParams};
use serde_json::json;

use super::{
    error::call,
    object::{Key, Object, ObjectExt},
    object_api::{ObjectApi, resource},
};
use crate::util::text::truncate;

impl ObjectApi {
    pub async fn warn(&self, about: &Object, reason: &str, message: &str) {
        tracing::warn!(kind = self.resource.kind, object = %about.key(), reason, problem = ?message);
        self.record(about, "Warning", reason, message).await;
    }

    pub async fn inform(&self, about: &Object, reason: &str, message: &str) {
        tracing::info!(kind = self.resource.kind, object = %about.key(), reason, "{message}");
        self.record(about, "Normal", reason, message).await;
    }

    /// An Event is named after what it says, so saying it again, even after a restart, stores nothing. One that
    /// cannot be stored is only logged: it must not hold up the work that it is about.
    async fn record(&self, about: &Object, severity: &str, reason: &str, message: &str) {
        let mut hasher = DefaultHasher::new();
        (about.uid(), reason, message).hash(&mut hasher);
        let (namespace, now) = (about.namespace(), format!("{:.0}", jiff::Timestamp::now()));
        let key = Key::new(namespace.as_deref().unwrap_or("default"), &format!("flagship.{:016x}", hasher.finish()));
        let event = key.blank().data(json!({
            "type": severity, "reason": reason, "message": truncate(message, 1000),
            "involvedObject": {
                "apiVersion": self.resource.api_version, "kind": self.resource.kind,
                "namespace": namespace, "name": about.name_any(), "uid": about.uid(),
            },
            "source": {"component": "flagship"}, "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        }));
        let events = Self::new(&self.client, resource("v1", "Event"));
        let created =
            call(events.api(&key.namespace).create(&PostParams::default(), &events.addressed(event, &key))).await;
        if let Some(error) = created.err().filter(|error| !error.is_conflict()) {
            tracing::debug!(%error, "cannot store an Event");
        }
    }
}
