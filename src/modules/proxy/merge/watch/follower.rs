//! Keeping one member's watch open, for as long as the merged one is.
//!
//! A member without a position is first listed, and its items replayed as ADDED. That works alike on every Kubernetes
//! version, and unlike a watch from no version it says where the initial events end.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderValue, StatusCode};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    events::EventReader,
    merger::{Update, WatchItem},
};
use crate::{
    modules::proxy::{
        json::TypeMeta,
        merge::{
            Merge, fanout,
            fanout::{ask_member, is_about_version, requested_pause},
            reader::{ListReader, copy_item},
            turns::{Turn, Turns},
            version::{MemberOrigin, Position, expired},
        },
        slot::Slot,
        streams::member_refuses,
        views::ViewMember,
    },
    net::{
        kube_http::{ApiError, accept::JsonAccept},
        memory::Allowance,
    },
    util::backoff::Backoff,
};

/// How long a stream must have lasted to be resumed without a pause, as it then ended for a reason of its own.
const MIN_HEALTHY_STREAM_DURATION: Duration = Duration::from_secs(1);
/// How long the caller may take nothing before members' streams are closed rather than left to fill up.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(8));
/// The longest `Retry-After` that is honoured.
const MAX_REQUESTED_PAUSE: Duration = Duration::from_mins(1);

/// What all followers of one watch share.
pub struct FollowerContext {
    pub merge: Merge,
    pub accept: JsonAccept,
    pub updates: mpsc::Sender<Report>,
    /// Fires when the initial events have been sent. Until then followers hold back live events: some clients would
    /// lose a deletion that came among initial ones.
    pub initial_events_sent: CancellationToken,
    /// The order in which members' lists are replayed, and the slot of each while the watch starts.
    pub turns: Arc<Turns>,
    pub replay_slot: Slot,
    /// Fires when the watch gives up the slots that it has reserved for those.
    pub has_started: CancellationToken,
    /// Counts up whenever the caller has room for more.
    pub caller_reads: AtomicU64,
}

/// An update on its way to the merger.
pub struct Report {
    /// The member's index in the merger.
    pub index: usize,
    pub update: Update,
    /// Pays for the update's item until it has been sent.
    pub allowance: Option<Allowance>,
}

/// A member's reply that has begun: a list to replay, or a watch from a position.
pub enum Opened {
    List(MemberOrigin, Box<ListReader>),
    Watch(Position, Box<EventReader>),
}

impl FollowerContext {
    /// Opens a watch from `position`, or without one a list to replay. With `from_now`, a member that has no position
    /// starts at its present one, with no initial events.
    pub async fn open(
        &self,
        member: &ViewMember,
        origin: MemberOrigin,
        position: Option<&Position>,
        from_now: bool,
        list_slot: Slot,
    ) -> Result<Opened, ApiError> {
        let version = match position {
            Some(position) => position.on(origin)?.to_owned(),
            None if from_now => {
                let mut list = self.list(member, "1", Slot::SMALL).await?;
                list.skip(u64::MAX).await?;
                list.version().to_owned()
            }
            None => return Ok(Opened::List(origin, Box::new(self.list(member, "", list_slot).await?))),
        };
        if matches!(version.as_str(), "" | "0") {
            return Err(ApiError::method_not_allowed("this resource has no versions, so it cannot be watched"));
        }
        // The watch of one Namespace cannot tell what has happened since its position.
        if self.merge.address.resource_on(member).name.is_some()
            && self.list(member, "", Slot::SMALL).await?.version() != version
        {
            return Err(expired("one of its namespaces has changed"));
        }
        let response = self.merge.fetch_collection(member, &self.accept.header, Slot::NARROW, |query| {
            query.set("watch", "true").set("allowWatchBookmarks", "true").set("resourceVersion", &version)
        });
        let allowance = Slot::NARROW.allowance(&self.merge.call.account);
        match response.await {
            Ok(response) => Ok(Opened::Watch(origin.at(version), Box::new(EventReader::new(response, allowance)))),
            // The caller may hold objects whose deletion it never saw.
            Err(error) if error.code == StatusCode::NOT_FOUND => Err(expired("it no longer has the resource")),
            Err(error) => Err(error),
        }
    }

    /// Checks that a member answers a list, where there are too many to hold all their lists open.
    pub async fn probe_list(&self, member: &ViewMember) -> Result<(), ApiError> {
        self.list(member, "1", Slot::SMALL).await.map(drop)
    }

    /// Completes when a member that lacks the resource answers a list with anything but 404.
    async fn until_it_may_have_resource(&self, member: &ViewMember) {
        let Merge { call, address, .. } = &self.merge;
        let still_lacks = || async {
            let answer = Box::pin(ask_member(call, member, |_| self.probe_list(member))).await;
            answer.is_err_and(|error| error.code == StatusCode::NOT_FOUND)
        };
        tokio::select! {
            () = call.proxy.absence_checks.until_changed(&member.name, &address.resource, still_lacks) => {}
            () = member.backend.closed() => {}
        }
    }

    /// Completes once the caller has taken nothing for [`STALL_TIMEOUT`].
    async fn stalled(&self) {
        loop {
            let before = self.caller_reads.load(Relaxed);
            sleep(STALL_TIMEOUT).await;
            if self.caller_reads.load(Relaxed) == before {
                return;
            }
        }
    }

    /// Lists in the form that the caller watches in. An empty `limit` is none.
    async fn list(&self, member: &ViewMember, limit: &str, slot: Slot) -> Result<ListReader, ApiError> {
        let as_list = |part: &str| {
            if part == "as=PartialObjectMetadata" { "as=PartialObjectMetadataList".to_owned() } else { part.to_owned() }
        };
        let choices = self.accept.header.to_str().unwrap_or_default().split(',');
        let accept = choices
            .map(|choice| choice.split(';').map(as_list).collect::<Vec<_>>().join(";"))
            .collect::<Vec<_>>()
            .join(",");
        let accept = HeaderValue::try_from(accept).unwrap_or_else(|_| self.accept.header.clone());
        let response = self.merge.fetch_collection(member, &accept, slot, |query| query.set("limit", limit)).await?;
        ListReader::open_validated(response, slot.allowance(&self.merge.call.account)).await
    }
}

/// The task that follows one member for one merged watch.
pub struct Follower {
    pub context: Arc<FollowerContext>,
    pub name: String,
    pub namespace: Option<String>,
    /// The member's index in the merger.
    pub index: usize,
    pub position: Option<Position>,
}

/// What an attempt of a [`Follower`] has brought to its end.
enum Ended {
    Replay,
    Stream,
}

impl Follower {
    /// Follows the member until it is removed. `opened` is the outcome of a first attempt, if one was made.
    pub async fn run(mut self, mut opened: Option<Result<Opened, ApiError>>) {
        let mut backoff = RETRY;
        while let Some(member) = self.member() {
            let started = Instant::now();
            let mut health = member.backend.subscribe();
            let context = self.context.clone();
            let mut pause = backoff.next_delay();
            let mut lacks_resource = false;
            match self.attempt(&member, opened.take()).await {
                Ok(Ended::Replay) => {
                    context.initial_events_sent.cancelled().await;
                    backoff.reset();
                    continue;
                }
                Ok(Ended::Stream) if started.elapsed() >= MIN_HEALTHY_STREAM_DURATION => {
                    backoff.reset();
                    continue;
                }
                Ok(Ended::Stream) => {}
                Err(error) if is_about_version(&error) => self.report(Update::Expired(error.message)).await,
                Err(error) if error.code == StatusCode::NOT_FOUND => {
                    lacks_resource = true;
                    self.report(Update::LacksResource).await;
                }
                Err(error) => {
                    pause = pause.max(requested_pause(&error).unwrap_or_default().min(MAX_REQUESTED_PAUSE));
                    self.report(Update::Lost(error)).await;
                }
            }
            tokio::select! {
                () = sleep(pause), if !lacks_resource => {}
                () = Box::pin(context.until_it_may_have_resource(&member)), if lacks_resource => {}
                _ = health.changed() => {}
            }
        }
        // Only the merger may decide that a member is gone: the name could be back before it looks.
        self.report(Update::Expired("it was removed".to_owned())).await;
    }

    /// The member as it is now, since its credentials and identity mapping may change.
    fn member(&self) -> Option<ViewMember> {
        let member = self.context.merge.call.fleet().ok()?.get(&self.name)?.clone();
        Some(ViewMember { member, namespace: self.namespace.clone() })
    }

    /// Replays the member's list, or with a position relays one stream.
    async fn attempt(
        &mut self,
        member: &ViewMember,
        opened: Option<Result<Opened, ApiError>>,
    ) -> Result<Ended, ApiError> {
        let open = || Box::pin(self.open(member));
        let (opened, turn) = match opened.transpose()? {
            Some(watch @ Opened::Watch(..)) => (watch, None),
            None if self.position.is_some() => (open().await?, None),
            list => Box::pin(self.context.turns.take(list, open)).await.map(|(list, turn)| (list, Some(turn)))?,
        };
        match (opened, turn) {
            (Opened::List(origin, list), Some(turn)) => {
                Box::pin(self.replay(origin, *list, turn)).await.map(|()| Ended::Replay)
            }
            (Opened::Watch(from, events), _) => self.relay(member, from, events).await.map(|()| Ended::Stream),
            (Opened::List(..), None) => Err(ApiError::unavailable("its list was opened out of turn")),
        }
    }

    async fn open(&self, member: &ViewMember) -> Result<Opened, ApiError> {
        let slot = if self.context.has_started.is_cancelled() { Slot::NARROW } else { self.context.replay_slot };
        let open = |origin| self.context.open(member, origin, self.position.as_ref(), false, slot);
        Ok(ask_member(&self.context.merge.call, member, open).await?.value)
    }

    async fn report(&self, update: Update) {
        self.report_item(update, None).await;
    }

    async fn report_item(&self, update: Update, allowance: Option<Allowance>) {
        // The merger outlives its followers.
        let _ = self.context.updates.send(Report { index: self.index, update, allowance }).await;
    }

    /// Reports the items of `list` as initial events.
    async fn replay(&mut self, origin: MemberOrigin, mut list: ListReader, mut turn: Turn) -> Result<(), ApiError> {
        let envelope = list.envelope().clone();
        let mut json = Vec::new();
        let TypeMeta { kind, api_version } = &envelope.type_meta;
        let item_type = kind.strip_suffix("List").map(|kind| Arc::new(TypeMeta::new(api_version, kind)));
        if envelope.is_table {
            self.report(Update::Columns(envelope.columns)).await;
        }
        while turn.read(list.read(1, &mut json, copy_item)).await? == 1 {
            let allowance = list.split_allowance(json.len());
            let item = WatchItem::new(std::mem::take(&mut json), envelope.is_table);
            self.report_item(Update::Listed(item, origin, item_type.clone()), Some(allowance)).await;
        }
        let position = origin.at(list.version());
        self.position = Some(position.clone());
        self.report(Update::Reached(position)).await;
        Ok(())
    }

    /// Reports the events of one stream. Returns when the stream should be opened again.
    async fn relay(&mut self, member: &ViewMember, from: Position, events: Box<EventReader>) -> Result<(), ApiError> {
        let context = self.context.clone();
        let origin = from.origin;
        let resource = context.merge.address.resource_on(member);
        let mut events = Some(events);
        self.position = Some(from.clone());
        self.report(Update::Reached(from)).await;
        self.report(Update::Connected).await;
        let relay = async {
            while let Some(reader) = &mut events
                && let Some(event) = reader.next().await?
            {
                if !event.columns.is_empty() {
                    self.report(Update::Columns(event.columns)).await;
                }
                let position = origin.at(event.version);
                let update = match event.change {
                    // The watch of one Namespace starts with its present state, which the caller may have.
                    Some(("ADDED", _)) if resource.name.is_some() && self.position.as_ref() == Some(&position) => {
                        Update::Reached(position.clone())
                    }
                    Some((kind, item)) => Update::Changed(kind, item, position.clone()),
                    None => Update::Reached(position.clone()),
                };
                let report = Report { index: self.index, update, allowance: Some(event.allowance) };
                // In this order, so that being dropped while waiting to report leaves the event to be read again.
                let mut reported = std::pin::pin!(context.updates.send(report));
                tokio::select! {
                    biased;
                    _ = &mut reported => {}
                    () = context.stalled() => {
                        events = None;
                        drop(reported.await);
                    }
                }
                self.position = Some(position);
            }
            Ok(())
        };
        // A member that stalls, or turns out to be another cluster, keeps its stream open as if nothing were wrong.
        let mut health = member.backend.subscribe();
        let member_changed =
            async { drop(health.wait_for(|now| fanout::origin(member, now.clone()).ok() != Some(origin)).await) };
        tokio::select! {
            biased;
            () = member_changed => Ok(()),
            error = member_refuses(&context.merge.call, member, Some(&resource)) => Err(error),
            ended = relay => ended,
        }
    }
}
