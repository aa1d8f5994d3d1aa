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

#[cfg(feature = "argocd")]
use super::argocd::{Event, live};
use super::{
    envelope::{ControlEvent, StreamEvent, attribute},
    proto::{cloudevents::CloudEvent, eventstreamapi},
    unique_id,
};
use crate::{
    k8s::error::CallError,
    net::memory::Allowance,
    util::{backoff::Backoff, text::truncate},
};

/// How long the peer may acknowledge nothing before a delivery fails. A peer withholds an acknowledgement to have the
/// event sent again. One that is busy with earlier events is not doing that, so any acknowledgement restarts this.
const ACK_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one event waits for its acknowledgement, however busy the peer is.
const ACK_TIMEOUT: Duration = Duration::from_mins(1);
/// The pauses before a request to resync is repeated, which can take a large stock agent minutes.
const REPEAT: Backoff = Backoff::new(Duration::from_mins(2), Duration::from_mins(30));
/// How many events queue for the stream before their senders wait.
const MAX_UNSENT_EVENTS: usize = 32;
/// How many acknowledgements queue for the stream. Further ones are dropped, and the peer sends their events again.
const MAX_UNSENT_ACKS: usize = 4096;
const MAX_ACKS_PER_OBJECT: usize = 8;
/// The attributes that an acknowledgement repeats from its event.
const ECHOED_ATTRIBUTES: [&str; 6] = ["resourceid", "eventid", "sentat", "principaluid", "traceparent", "tracestate"];
const MAX_ECHOED_BYTES: usize = 1024;

/// Why an event was not taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Malformed,
    Oversized,
    Unknown,
    /// It is about an object that is not the sender's, or not allowed in this mode.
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

/// The sending side of a stream, and the acknowledgements that it waits for.
pub struct EventStream {
    /// Boxed, since even an empty channel has room for 32 items.
    events: mpsc::Sender<Box<UnsentEvent>>,
    acks: mpsc::Sender<Box<CloudEvent>>,
    /// The principal's UID, if this is its end. It goes on every event.
    principal_uid: Option<String>,
    /// The signal of each delivery that is under way, by event id.
    awaited: Mutex<HashMap<String, CancellationToken>>,
    last_acknowledged: Mutex<Instant>,
}

struct UnsentEvent {
    envelope: CloudEvent,
    /// Pays for the event until it has left the queue.
    _memory: Option<Allowance>,
}

/// The acknowledgement of one event, not yet sent. Dropping it makes the peer send the event again.
pub struct Ack {
    queue: mpsc::Sender<Box<CloudEvent>>,
    envelope: Box<CloudEvent>,
}

impl Ack {
    fn send(self) {
        drop(self.queue.try_send(self.envelope));
    }
}

/// The acknowledgements that wait for one object to be written.
#[derive(Default)]
pub struct Acks(Vec<Ack>);

impl Acks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes `ack`, so that it is not sent before the write. Beyond the limit it is dropped.
    pub fn defer(&mut self, ack: &mut Option<Ack>) {
        if let Some(ack) = ack.take()
            && self.0.len() < MAX_ACKS_PER_OBJECT
        {
            self.0.push(ack);
        }
    }

    /// Sends them all, unless the write may yet succeed. A lasting failure is acknowledged too, since stock peers hold
    /// back everything newer about an object until then. Returns those that were not sent.
    pub fn ack_unless_transient<T>(self, outcome: &Result<T, CallError>) -> Self {
        if outcome.as_ref().is_err_and(CallError::is_transient) {
            return self;
        }
        for ack in self.0 {
            ack.send();
        }
        Self::default()
    }

    /// Takes back those of a failed write, for the next attempt. A stock agent would take minutes to send their events
    /// again.
    pub fn restore(&mut self, unsent: Self) {
        for ack in unsent.0 {
            self.defer(&mut Some(ack));
        }
    }
}

impl EventStream {
    /// Creates one end of a stream, and its outgoing gRPC messages. Acknowledgements go out ahead of events.
    pub fn new(principal_uid: Option<String>) -> (Self, impl Stream<Item = eventstreamapi::Event> + Send + use<>) {
        let (events, mut unsent_events) = mpsc::channel::<Box<UnsentEvent>>(MAX_UNSENT_EVENTS);
        let (acks, mut unsent_acks) = mpsc::channel::<Box<CloudEvent>>(MAX_UNSENT_ACKS);
        let outgoing = stream::poll_fn(move |cx| match unsent_acks.poll_recv(cx) {
            Poll::Ready(Some(ack)) => Poll::Ready(Some(*ack)),
            _ => unsent_events.poll_recv(cx).map(|unsent| unsent.map(|event| event.envelope)),
        });
        let last_acknowledged = Mutex::new(Instant::now());
        let stream = Self { events, acks, principal_uid, awaited: Mutex::default(), last_acknowledged };
        (stream, outgoing.map(|event| eventstreamapi::Event { event: Some(event) }))
    }

    /// Sends an event and waits until the peer has handled it.
    pub async fn deliver(&self, event: impl StreamEvent) -> Result<(), CallError> {
        self.deliver_and_signal(event, CancellationToken::new()).await
    }

    /// Repeats an event that is about no one object until it is acknowledged, and then waits for ever.
    /// A late acknowledgement counts, since a stock agent does all that such an event asks for before it gives one.
    pub async fn send_until_acked(&self, event: impl StreamEvent + Clone) -> Infallible {
        let acknowledged = CancellationToken::new();
        let mut backoff = REPEAT;
        while !acknowledged.is_cancelled() {
            let id = unique_id();
            self.awaited.lock().insert(id.clone(), acknowledged.clone());
            self.send(event.clone(), &id, &id, None).await;
            acknowledged.run_until_cancelled(backoff.sleep()).await;
        }
        std::future::pending().await
    }

    /// Like [`deliver`](Self::deliver), and fires `acknowledged` before any later event from the peer is handled.
    pub async fn deliver_and_signal(
        &self,
        event: impl StreamEvent,
        acknowledged: CancellationToken,
    ) -> Result<(), CallError> {
        let id = unique_id();
        let started = Instant::now();
        self.awaited.lock().insert(id.clone(), acknowledged.clone());
        self.send(event, &id, &id, None).await;
        while timeout(ACK_IDLE_TIMEOUT, acknowledged.cancelled()).await.is_err() {
            if self.last_acknowledged.lock().elapsed() >= ACK_IDLE_TIMEOUT || started.elapsed() >= ACK_TIMEOUT {
                self.awaited.lock().remove(&id);
                return Err(CallError::pending("the peer has not acknowledged it"));
            }
        }
        Ok(())
    }

    /// Sends part of the live view once. Whoever asked has a deadline, and nothing is worth repeating after it.
    #[cfg(feature = "argocd")]
    pub async fn send_unacked(&self, message: live::Message) {
        self.send_unacked_within(message, None).await;
    }

    /// Like [`send_unacked`](Self::send_unacked), and holds `memory` until the message has left the queue.
    #[cfg(feature = "argocd")]
    pub async fn send_unacked_within(&self, message: live::Message, memory: Option<Allowance>) {
        let event_id = message.uuid().map_or_else(unique_id, str::to_owned);
        let resource_id = if message.is_request() { event_id.clone() } else { unique_id() };
        self.send(Event::Live(message.into()), &resource_id, &event_id, memory).await;
    }

    /// Queues an event. Ids are never reused, so an object's events keep their order only because each sender waits for
    /// one before it sends the next.
    async fn send(&self, event: impl StreamEvent, resource_id: &str, event_id: &str, memory: Option<Allowance>) {
        let mut extensions = vec![
            ("resourceid".to_owned(), resource_id.to_owned()),
            ("eventid".to_owned(), event_id.to_owned()),
            ("sentat".to_owned(), jiff::Timestamp::now().to_string()),
        ];
        if let Some(uid) = &self.principal_uid {
            extensions.push(("principaluid".to_owned(), uid.clone()));
        }
        let envelope = event.to_envelope(extensions);
        metrics::counter!("flagship_argocd_events_sent_total").increment(1);
        // If the stream is gone, whatever is waiting here is about to be dropped.
        drop(self.events.send(Box::new(UnsentEvent { envelope, _memory: memory })).await);
    }

    /// Sends `filler` at every interval. Load balancers that speak HTTP/2 answer pings themselves, and cut streams that
    /// carry no data.
    pub async fn keep_alive(&self, interval: Duration, filler: impl StreamEvent + Clone) -> Infallible {
        loop {
            sleep(interval).await;
            let id = unique_id();
            self.send(filler.clone(), &id, &id, None).await;
        }
    }

    /// Hands each event to `handle` until the stream ends, and returns why it did. An event is acknowledged at once,
    /// refused or not, unless `handle` takes its [`Ack`].
    pub async fn receive<E: StreamEvent>(
        &self,
        mut incoming: impl Stream<Item = Result<eventstreamapi::Event, Status>> + Unpin,
        silence_timeout: Duration,
        handle: impl Fn(E, &mut Option<Ack>) -> Result<(), Refusal>,
    ) -> StreamEnded {
        loop {
            let envelope = match timeout(silence_timeout, incoming.next()).await {
                Ok(Some(Ok(message))) => message.event.unwrap_or_default(),
                Ok(Some(Err(status))) => return StreamEnded::Failed(status),
                Ok(None) => return StreamEnded::Closed,
                Err(_) => return StreamEnded::Silent(silence_timeout),
            };
            metrics::counter!("flagship_argocd_events_received_total").increment(1);
            let event = E::from_envelope(&envelope);
            if event.as_ref().is_ok_and(E::is_ack) {
                self.handle_ack(&envelope);
                continue;
            }
            let mut ack = self.ack_for(&envelope);
            if let Err(refusal) = event.and_then(|event| handle(event, &mut ack)) {
                record_refusal(&envelope, refusal);
            }
            if let Some(ack) = ack {
                ack.send();
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn handle_ack(&self, envelope: &CloudEvent) {
        if let Some(awaited) = attribute(envelope, "eventid").and_then(|id| self.awaited.lock().remove(id)) {
            *self.last_acknowledged.lock() = Instant::now();
            awaited.cancel();
        }
    }

    /// The acknowledgement of an event, if it has an id.
    fn ack_for(&self, envelope: &CloudEvent) -> Option<Ack> {
        attribute(envelope, "eventid")?;
        let echoed = ECHOED_ATTRIBUTES.into_iter().filter_map(|name| {
            let value = attribute(envelope, name).filter(|value| value.len() <= MAX_ECHOED_BYTES)?;
            Some((name.to_owned(), value.to_owned()))
        });
        Some(Ack { queue: self.acks.clone(), envelope: ControlEvent::Processed.to_envelope(echoed.collect()).into() })
    }
}

fn record_refusal(envelope: &CloudEvent, refusal: Refusal) {
    let kind = truncate(&envelope.r#type, 128);
    let subject = truncate(attribute(envelope, "subject").unwrap_or_default(), 128);
    tracing::info!(reason = refusal.as_str(), ?kind, ?subject, "refused an event");
    metrics::counter!("flagship_argocd_events_refused_total", "reason" => refusal.as_str()).increment(1);
}

#[tokio::test(start_paused = true)]
async fn a_slow_peer_is_asked_to_resync_seldom_and_its_late_acknowledgement_counts() {
    let (stream, outgoing) = EventStream::new(None);
    let mut outgoing = std::pin::pin!(outgoing);
    let peer = async {
        let first = outgoing.next().await.unwrap().event.unwrap();
        assert!(timeout(Duration::from_secs(50), outgoing.next()).await.is_err());
        assert!(timeout(Duration::from_mins(5), outgoing.next()).await.is_ok());
        stream.handle_ack(&first);
        assert!(timeout(Duration::from_hours(9), outgoing.next()).await.is_err());
    };
    tokio::select! {
        never = stream.send_until_acked(ControlEvent::Ping) => match never {},
        () = peer => {}
    }
}
