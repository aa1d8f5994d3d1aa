//! Kubernetes Events, through kube's [`Recorder`].
//!
//! A `Recorder` counts Events that differ only in their message as repeats of the first, and writes at every repeat.
//! So each distinct Event has a `Recorder` of its own here, and its repeats are rate-limited.
//!
//! A `Recorder` writes to `events.k8s.io`. Where that is refused, one core Event is stored instead: a cluster may still
//! have the roles of an older release, and that API takes no Event whose name, made from its object's, is too long.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{
    api::core::v1::{Event as CoreEvent, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, ObjectMeta, PostParams},
    runtime::events::{Event, EventType, Recorder},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    error::{CallError, call},
    object::{Object, ObjectExt},
    object_api::ObjectApi,
};
use crate::util::{digest::sha256, text::truncate};

const REPORTER: &str = "flagship";
/// The API server takes 1,024.
const MAX_MESSAGE_BYTES: usize = 1000;
/// Repeats of an Event within this time are only logged.
const MIN_REPEAT_INTERVAL: Duration = Duration::from_mins(1);
/// How long a `Recorder` continues a series that has had no repeat.
const SERIES_TIMEOUT: Duration = Duration::from_mins(6);

/// Logs and stores Events about objects of one kind on one cluster.
pub struct EventRecorder {
    client: Client,
    resource: ApiResource,
    /// The recent Events, by a digest of their object, reason and message.
    series: Mutex<HashMap<String, EventSeries>>,
}

/// One Event and its repeats.
struct EventSeries {
    recorder: Recorder,
    published_at: Instant,
}

impl EventRecorder {
    pub fn new(objects: &ObjectApi) -> Self {
        Self { client: objects.client.clone(), resource: objects.resource.clone(), series: Mutex::default() }
    }

    /// Records an Event of the type `Warning`.
    pub async fn warn(&self, about: &Object, reason: &str, message: &str) {
        tracing::warn!(kind = self.resource.kind, object = %about.key(), reason, problem = ?message);
        self.record(about, EventType::Warning, reason, message).await;
    }

    /// Records an Event of the type `Normal`.
    pub async fn inform(&self, about: &Object, reason: &str, message: &str) {
        tracing::info!(kind = self.resource.kind, object = %about.key(), reason, "{message}");
        self.record(about, EventType::Normal, reason, message).await;
    }

    /// Stores an Event. A failure is only logged: it must not hold up the work that the Event is about.
    async fn record(&self, about: &Object, severity: EventType, reason: &str, message: &str) {
        let digest = sha256(format!("{} {reason} {message}", about.uid().unwrap_or_default()).as_bytes());
        let Some(recorder) = self.recorder_if_due(&digest) else { return };
        let event = Event {
            type_: severity,
            reason: reason.to_owned(),
            note: Some(truncate(message, MAX_MESSAGE_BYTES)),
            action: "Reconcile".to_owned(),
            secondary: None,
        };
        let regarding = about.object_ref(&self.resource);
        let stored = match call(recorder.publish(&event, &regarding)).await {
            Err(refused) if matches!(refused.code(), Some(403 | 422)) => {
                self.create_core_event(&digest, event, regarding).await
            }
            published => published,
        };
        if let Err(error) = stored {
            tracing::debug!(%error, "cannot store an Event");
            // The next repeat starts afresh, and at once.
            self.series.lock().remove(&digest);
        }
    }

    /// The recorder of the Event with this digest, unless that Event has only just been published.
    fn recorder_if_due(&self, digest: &str) -> Option<Recorder> {
        let now = Instant::now();
        let mut all = self.series.lock();
        all.retain(|_, series| now < series.published_at + SERIES_TIMEOUT);
        let recorder = match all.get(digest) {
            Some(series) if now < series.published_at + MIN_REPEAT_INTERVAL => return None,
            Some(series) => series.recorder.clone(),
            None => Recorder::new(self.client.clone(), REPORTER.into()),
        };
        all.insert(digest.to_owned(), EventSeries { recorder: recorder.clone(), published_at: now });
        Some(recorder)
    }

    /// Stores a core Event. It is named after its digest, so a repeat stores nothing.
    async fn create_core_event(&self, digest: &str, event: Event, regarding: ObjectReference) -> Result<(), CallError> {
        let events = Api::namespaced(self.client.clone(), regarding.namespace.as_deref().unwrap_or("default"));
        let now = Time(jiff::Timestamp::now());
        let event = CoreEvent {
            metadata: ObjectMeta { name: Some(format!("{REPORTER}.{digest:.16}")), ..ObjectMeta::default() },
            type_: Some(format!("{:?}", event.type_)),
            reason: Some(event.reason),
            message: event.note,
            involved_object: regarding,
            source: Some(EventSource { component: Some(REPORTER.to_owned()), host: None }),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            ..CoreEvent::default()
        };
        match call(events.create(&PostParams::default(), &event)).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc};

    use http::{Request, Response};
    use kube::{client::Body, core::Status};
    use serde_json::Value;
    use tokio::time::sleep;

    use super::*;
    use crate::k8s::{object::Key, object_api::resource};

    /// The method, first path segment, message and count of each request.
    type Requests = Arc<Mutex<Vec<String>>>;

    /// A recorder whose server answers `code` for `events.k8s.io`, and takes every core Event.
    fn recorder(code: u16) -> (EventRecorder, Requests) {
        let requests = Requests::default();
        let log = requests.clone();
        let server = tower::service_fn(move |request: Request<Body>| {
            let log = log.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await.unwrap();
                let event: Value = serde_json::from_slice(&body).unwrap();
                let root = head.uri.path().split('/').nth(1).unwrap();
                let message = event["note"].as_str().or(event["message"].as_str()).unwrap();
                let count = event["series"]["count"].as_u64().unwrap_or(1);
                log.lock().push(format!("{} {root} {message} {count}", head.method));
                let (code, reply) = match code {
                    400.. if root == "apis" => {
                        (code, serde_json::to_vec(&Status::failure("no", "No").with_code(code)).unwrap())
                    }
                    _ => (200, body.to_vec()),
                };
                Ok::<_, Infallible>(Response::builder().status(code).body(Body::from(reply)).unwrap())
            }
        });
        (EventRecorder::new(&ObjectApi::new(&Client::new(server, "default"), resource("v1", "Secret"))), requests)
    }

    async fn warn(events: &EventRecorder, message: &str) {
        events.warn(&Key::new("shop", "app").blank(), "Failed", message).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_message_is_a_new_event_and_repeats_are_counted_once_a_minute() {
        let (events, requests) = recorder(200);
        for message in ["first", "first", "second", "first"] {
            warn(&events, message).await;
        }
        sleep(MIN_REPEAT_INTERVAL).await;
        warn(&events, "first").await;
        assert_eq!(*requests.lock(), ["POST apis first 1", "POST apis second 1", "PATCH apis first 2"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_event_is_stored_as_a_core_event() {
        for code in [403, 422] {
            let (events, requests) = recorder(code);
            warn(&events, "first").await;
            warn(&events, "first").await;
            assert_eq!(*requests.lock(), ["POST apis first 1", "POST api first 1"]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_event_that_was_not_stored_is_tried_again_at_its_next_repeat() {
        let (events, requests) = recorder(500);
        warn(&events, "first").await;
        warn(&events, "first").await;
        assert_eq!(*requests.lock(), ["POST apis first 1", "POST apis first 1"]);
    }
}
