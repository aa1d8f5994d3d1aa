//! One end of an event stream: sending, acknowledging, and noticing silence.

use std::{collections::HashMap, convert::Infallible, task::Poll, time::Duration};

use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    argocd::{Event, MAX_IN_FLIGHT, event::attribute, live},
    proto::{cloudevents::CloudEvent, eventstreamapi},
    unique_id,
};
use crate::{k8s::error::CallError, util::text::truncate};

/// A peer withholds an acknowledgement to have the event sent again. One that is busy with earlier events is not
/// doing that, so this counts from its last acknowledgement of any.
const QUIET_BEFORE_RESENDING: Duration = Duration::from_secs(5);
const ACK_TIMEOUT: Duration = Duration::from_mins(1);
/// Beyond these, acknowledgements are dropped, and the peer sends their events again.
const MAX_UNSENT_ACKS: usize = 4096;
const MAX_ACKS_PER_OBJECT: usize = 8;

/// Why an event was not taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Malformed,
    Oversized,
    Unknown,
    /// About an object that is not the sender's, or not allowed in this mode.
    Forbidden,
    TooMany,
}

impl Refusal {
    fn as_str(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::Oversized => "oversized",
            Self::Unknown => "unknown",
            Self::Forbidden => "forbidden",
            Self::TooMany => "too_many",
        }
    }
}

/// Why an event stream ended.
#[derive(Debug, thiserror::Error)]
pub enum StreamEnded {
    #[error("{}", truncate(.0.message(), 256))]
    Failed(#[source] Status),
    #[error("the peer closed the stream")]
    Closed,
    #[error("the peer has been silent for {0:?}")]
    Silent(Duration),
}

pub struct EventStream {
    events: mpsc::Sender<CloudEvent>,
    receipts: mpsc::Sender<CloudEvent>,
    /// Goes on every event, if this is the principal's end.
    principal_uid: Option<String>,
    /// By event id.
    awaited: Mutex<HashMap<String, CancellationToken>>,
    last_acknowledged: Mutex<Instant>,
}

/// The acknowledgement of one event, not yet sent. Dropping it makes the peer send the event again.
pub struct Ack(mpsc::Sender<CloudEvent>, CloudEvent);

impl Ack {
    fn send(self) {
        drop(self.0.try_send(self.1));
    }
}

/// Acks that wait for one object to be written.
#[derive(Default)]
pub struct Acks(Vec<Ack>);

impl Acks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn defer(&mut self, receipt: &mut Option<Ack>) {
        self.0.extend(receipt.take().filter(|_| self.0.len() < MAX_ACKS_PER_OBJECT));
    }

    /// A lasting failure is acknowledged too: stock peers hold back everything newer about an object until then.
    pub fn ack_unless_transient<T>(self, outcome: &Result<T, CallError>) {
        if !outcome.as_ref().is_err_and(CallError::is_transient) {
            self.0.into_iter().for_each(Ack::send);
        }
    }
}

impl EventStream {
    /// Also returns what is to be sent.
    pub fn new(principal_uid: Option<String>) -> (Self, impl Stream<Item = eventstreamapi::Event> + Send + use<>) {
        let ((events, mut unsent), (receipts, mut unsent_receipts)) =
            (mpsc::channel(MAX_IN_FLIGHT), mpsc::channel(MAX_UNSENT_ACKS));
        let outgoing = stream::poll_fn(move |cx| match unsent_receipts.poll_recv(cx) {
            Poll::Ready(Some(receipt)) => Poll::Ready(Some(receipt)),
            _ => unsent.poll_recv(cx),
        });
        let link = Self {
            events,
            receipts,
            principal_uid,
            awaited: Mutex::default(),
            last_acknowledged: Mutex::new(Instant::now()),
        };
        (link, outgoing.map(|event| eventstreamapi::Event { event: Some(event) }))
    }

    /// Sends an event and waits until the peer has handled it.
    pub async fn deliver(&self, event: Event) -> Result<(), CallError> {
        self.deliver_and_signal(event, CancellationToken::new()).await
    }

    /// Repeats an event that is about no one object until it is acknowledged, and then waits for ever.
    pub async fn send_until_acked(&self, event: Event) -> Infallible {
        while self.deliver(event.clone()).await.is_err() {}
        std::future::pending().await
    }

    /// `acknowledged` fires before any later event from the peer is handled.
    pub async fn deliver_and_signal(&self, event: Event, acknowledged: CancellationToken) -> Result<(), CallError> {
        let (id, started) = (unique_id(), Instant::now());
        self.awaited.lock().insert(id.clone(), acknowledged.clone());
        self.post(event, &id, &id).await;
        while timeout(QUIET_BEFORE_RESENDING, acknowledged.cancelled()).await.is_err() {
            if self.last_acknowledged.lock().elapsed() >= QUIET_BEFORE_RESENDING || started.elapsed() >= ACK_TIMEOUT {
                self.awaited.lock().remove(&id);
                return Err(CallError::pending("the peer has not acknowledged it"));
            }
        }
        Ok(())
    }

    /// Sends part of the live view once. Whoever asked has a deadline, and nothing is worth repeating after it.
    pub async fn send_unacked(&self, message: live::Message) {
        let event_id = message.uuid().map_or_else(unique_id, str::to_owned);
        let id = if message.is_request() { event_id.clone() } else { unique_id() };
        self.post(Event::Live(message.into()), &id, &event_id).await;
    }

    /// Ids are never reused. Order for each object is kept by waiting for one event before sending the next.
    async fn post(&self, event: Event, id: &str, event_id: &str) {
        let now = jiff::Timestamp::now().to_string();
        let extensions = [("resourceid", id), ("eventid", event_id), ("sentat", &now)].into_iter();
        let extensions = extensions.chain(self.principal_uid.as_deref().map(|uid| ("principaluid", uid)));
        let envelope = event.encode(extensions.map(|(name, value)| (name.to_owned(), value.to_owned())));
        metrics::counter!("flagship_argocd_events_sent_total").increment(1);
        // If the stream is gone, whatever is waiting here is about to be dropped.
        drop(self.events.send(envelope).await);
    }

    /// Load balancers that speak HTTP/2 answer pings themselves, and cut streams that carry no data.
    pub async fn keep_alive(&self, interval: Duration, filler: Event) -> Infallible {
        loop {
            sleep(interval).await;
            let id = unique_id();
            self.post(filler.clone(), &id, &id).await;
        }
    }

    /// Hands each event to `handle` until the stream ends, and returns why it did. An event is acknowledged at once,
    /// refused or not, unless `handle` takes its receipt.
    pub async fn receive(
        &self,
        mut incoming: impl Stream<Item = Result<eventstreamapi::Event, Status>> + Unpin,
        longest_silence: Duration,
        handle: impl Fn(Event, &mut Option<Ack>) -> Result<(), Refusal>,
    ) -> StreamEnded {
        loop {
            let envelope = match timeout(longest_silence, incoming.next()).await {
                Ok(Some(Ok(message))) => message.event.unwrap_or_default(),
                Ok(Some(Err(status))) => return StreamEnded::Failed(status),
                Ok(None) => return StreamEnded::Closed,
                Err(_) => return StreamEnded::Silent(longest_silence),
            };
            metrics::counter!("flagship_argocd_events_received_total").increment(1);
            let event = Event::decode(&envelope);
            if matches!(event, Ok(Event::Processed)) {
                if let Some(awaited) = attribute(&envelope, "eventid").and_then(|id| self.awaited.lock().remove(id)) {
                    *self.last_acknowledged.lock() = Instant::now();
                    awaited.cancel();
                }
                continue;
            }
            let mut receipt = self.receipt(&envelope);
            if let Err(refusal) = event.and_then(|event| handle(event, &mut receipt)) {
                let [kind, subject] =
                    [&envelope.r#type, attribute(&envelope, "subject").unwrap_or_default()].map(|it| truncate(it, 128));
                tracing::info!(reason = refusal.as_str(), ?kind, ?subject, "refused an event");
                metrics::counter!("flagship_argocd_events_refused_total", "reason" => refusal.as_str()).increment(1);
            }
            receipt.into_iter().for_each(Ack::send);
            tokio::task::coop::consume_budget().await;
        }
    }

    fn receipt(&self, envelope: &CloudEvent) -> Option<Ack> {
        attribute(envelope, "eventid")?;
        let names = ["resourceid", "eventid", "sentat", "principaluid", "traceparent", "tracestate"];
        let copied =
            |name: &str| Some((name.to_owned(), attribute(envelope, name).filter(|it| it.len() <= 1024)?.to_owned()));
        Some(Ack(self.receipts.clone(), Event::Processed.encode(names.into_iter().filter_map(copied))))
    }
}
