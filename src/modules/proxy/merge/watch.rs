//! Merged watches.
//!
//! One [`follower`] task for each member keeps that member's watch open and reports what happens. The [`merger`] turns
//! the reports into events, each with a version that holds every member's position. They are joined by a short queue,
//! so a caller who stops reading stops the followers, and through flow control the members.

mod absence;
mod events;
mod follower;
mod merger;
mod websocket;

use std::{
    collections::{HashMap, HashSet},
    future::pending,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

pub use absence::AbsenceChecks;
use bytes::Bytes;
#[cfg(fuzzing)]
pub use events::EventReader;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::Value;
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::{
    follower::{Follower, FollowerContext, Opened, Report},
    merger::{Merger, MergerOptions},
};
use super::{
    MAX_OPEN_LISTS, Merge,
    compression::GzipWriter,
    fanout::{gather, gather_bytes, is_about_version},
    journal::{PositionMap, PositionTracker},
    number,
    version::{MemberKey, MemberOrigin, Position, expired},
};
use crate::{
    members::Member,
    modules::proxy::{
        admission::grant_ended,
        call::{Call, JSON, Payload},
        json::{TypeMeta, check_identifier},
        quota::QuotaPermit,
        route::Scope,
        slot::Slot,
        streams,
        views::ViewMember,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, Response, accept::Form, headers::accepts_gzip, reply},
        memory::{Allowance, Class, Reservation},
    },
};

const MAX_QUEUED_UPDATES: usize = 16;
/// The size at which a chunk of events is sent, although more are queued.
const CHUNK_BYTES: usize = 32 << 10;
/// The memory of a watch apart from its followers, and how much of that is for a Table's columns.
const WATCH_BYTES: usize = 96 << 10;
const COLUMNS_BYTES: usize = 32 << 10;
/// How many times the columns are in memory: as a tree, and as text in the chunks that are not sent yet.
const COLUMNS_COPIES: usize = 3;
/// How many members are asked what kind a resource is.
const MAX_KIND_LOOKUPS: usize = 3;
/// How often a bookmark is sent while positions advance without events.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(10);

/// Answers a watch, over HTTP or WebSocket.
pub async fn answer(merge: Merge, payload: Payload) -> Result<Response, ApiError> {
    let socket = payload.upgrade.map(|upgrade| websocket::PendingUpgrade::new(&merge.call, upgrade)).transpose()?;
    let may_compress = socket.is_none() && accepts_gzip(&merge.call.head.headers);
    let events = match start(merge, may_compress).await {
        Ok(events) => events,
        // As from an API server: clients give up a position only when an event tells them to.
        Err(error) if is_about_version(&error) => {
            reply("application/json", merger::error_event(&ApiError::expired(error.message)))
        }
        Err(error) => return Err(error),
    };
    Ok(match socket {
        Some(socket) => socket.serve(events.into_body()),
        None => events,
    })
}

/// Opens the members' streams, and returns the reply that merges them.
async fn start(merge: Merge, may_compress: bool) -> Result<Response, ApiError> {
    let call = merge.call.clone();
    let query = merge.call.api.query.clone();
    let lifetime = number(&query, "timeoutSeconds")?;
    let sends_initial_events = (!query.get("sendInitialEvents").is_empty()).then(|| query.flag("sendInitialEvents"));
    let expected_match = if sends_initial_events.is_some() { "NotOlderThan" } else { "" };
    if query.get("resourceVersionMatch") != expected_match {
        return Err(ApiError::invalid(
            "on a watch, sendInitialEvents and resourceVersionMatch=NotOlderThan go together",
        ));
    }
    let (mut positions, is_resumed) = match query.get("resourceVersion") {
        "" | "0" => (PositionMap::new(), false),
        version => (merge.positions(version)?, true),
    };
    let is_watch_list = sends_initial_events == Some(true);
    if is_watch_list {
        positions.clear();
    }

    let (updates, inbox) = mpsc::channel(MAX_QUEUED_UPDATES);
    let accept = merge.accept()?;
    let members = merge.members();
    let context = Arc::new(FollowerContext {
        replay_slot: Slot::REPLAY.among(members.len().min(MAX_OPEN_LISTS)),
        merge,
        accept,
        updates,
        initial_events_sent: CancellationToken::new(),
        turns: Arc::default(),
        has_started: CancellationToken::new(),
        caller_reads: 0.into(),
    });
    let merge = &context.merge;
    let from_now = sends_initial_events == Some(false) && !is_resumed;
    let lasting_bytes = WATCH_BYTES + PositionTracker::bytes(members.len());
    let compresses = may_compress && (is_watch_list || !(is_resumed || from_now));
    let startup_bytes = gather_bytes(&call, members.len(), Slot::REPLAY);
    let followers_bytes = members.len() * follower_bytes(&call);
    let mut memory = call.charge(members.len(), lasting_bytes + startup_bytes + followers_bytes).await?;
    memory.split(lasting_bytes).keep();
    let startup = Some((memory.split(startup_bytes), call.acquire_requests(members.len().min(MAX_OPEN_LISTS)).await?));
    let open = async |member: ViewMember, origin: MemberOrigin| match positions.get(&origin.member) {
        None if !from_now && members.len() > MAX_OPEN_LISTS => context.probe_list(&member).await.map(|()| None),
        position => context.open(&member, origin, position, from_now, context.replay_slot).await.map(Some),
    };
    let gathered = gather(&call, &members, open).await?;
    gathered.enforce_policy(&call, merge.policy())?;

    let mut bookmark_type = None;
    if query.flag("allowWatchBookmarks") {
        let candidates = gathered.answers.iter().map(|answer| &answer.member).chain(&merge.view.members);
        bookmark_type = find_bookmark_type(&context, candidates.take(MAX_KIND_LOOKUPS).cloned().collect()).await;
        // Left waiting for a bookmark that cannot be made, the client would hang. Refused, it lists instead.
        if bookmark_type.is_none() && is_watch_list {
            return Err(ApiError::invalid("no member says what kind this resource is; list it instead"));
        }
    }
    let options = MergerOptions {
        stamp: merge.stamp(),
        form: context.accept.form.clone(),
        policy: merge.policy(),
        bookmark_type,
        is_watch_list,
    };
    let tracker = PositionTracker::new(positions.clone(), merge.view.names, call.proxy.journals.clone());
    let mut watch = Watch {
        merger: Merger::new(options, tracker),
        context: context.clone(),
        inbox,
        startup,
        gzip: compresses.then(GzipWriter::default),
        columns: Allowance::new(&call.account, COLUMNS_BYTES),
        followers: HashMap::new(),
        tasks: JoinSet::new(),
    };
    let opened = gathered.answers.into_iter().map(|answer| (answer.member, answer.value.map(Ok)));
    let failed = gathered.failures.into_iter().map(|failure| (failure.member, Some(Err(failure.error))));
    for (member, opened) in opened.chain(failed) {
        let position = positions.remove(&MemberKey::of(&member.id()));
        watch.follow(&member, position, opened, memory.split(follower_bytes(&call)));
    }
    let mut response = reply("application/json", streams::produce(|chunks| watch.run(chunks, lifetime)));
    response.headers_mut().extend(compresses.then_some((header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
    Ok(response)
}

fn follower_bytes(call: &Call) -> usize {
    Slot::NARROW.bytes() + call.copied_bytes()
}

/// The type to give bookmarks. Typed clients can decode one only if it has the kind of the objects, and it may come
/// before any of them.
async fn find_bookmark_type(context: &FollowerContext, candidates: Vec<ViewMember>) -> Option<TypeMeta> {
    let call = &context.merge.call;
    let resource = &context.merge.address.resource;
    match context.accept.form {
        Form::Table { api_version } => return Some(TypeMeta::new(api_version, "Table")),
        Form::Metadata { api_version } => return Some(TypeMeta::new(api_version, "PartialObjectMetadata")),
        Form::Objects => {}
    }
    for member in candidates {
        let request = call.new_request(&member, Method::GET, resource.group_version_path(), &JSON).ok()?;
        if let Ok(Ok(served)) = timeout(call.proxy.config.member_timeout, call.fetch_object(&member, request)).await
            && let Some(entry) = served["resources"].as_array()?.iter().find(|entry| entry["name"] == *resource.plural)
        {
            let text = |value: &Value| check_identifier(value.as_str()?.to_owned()).ok();
            return Some(TypeMeta { api_version: text(&served["groupVersion"])?, kind: text(&entry["kind"])? });
        }
    }
    None
}

/// One merged watch while it runs.
struct Watch {
    context: Arc<FollowerContext>,
    merger: Merger,
    inbox: mpsc::Receiver<Report>,
    /// The memory and quota of a list, which a watch holds until its initial events are sent.
    startup: Option<(Reservation, QuotaPermit)>,
    /// Set for a watch that has initial events, if its caller takes gzip.
    gzip: Option<GzipWriter>,
    /// Pays for the merger's columns.
    columns: Allowance,
    /// The followers, by their members' IDs.
    followers: HashMap<String, FollowerHandle>,
    tasks: JoinSet<()>,
}

/// A running [`Follower`].
struct FollowerHandle {
    /// The member's index in the merger.
    index: usize,
    task: AbortHandle,
    _memory: Reservation,
}

impl Watch {
    /// Starts a follower for `member`. `opened` is the outcome of a first attempt, if one was made.
    fn follow(
        &mut self,
        member: &ViewMember,
        position: Option<Position>,
        opened: Option<Result<Opened, ApiError>>,
        memory: Reservation,
    ) {
        let index = self.merger.join(&member.name, MemberKey::of(&member.id()));
        let (name, namespace) = (member.name.clone(), member.namespace.clone());
        let follower = Follower { context: self.context.clone(), name, namespace, index, position };
        let task = self.tasks.spawn(follower.run(opened));
        self.followers.insert(member.id().into_owned(), FollowerHandle { index, task, _memory: memory });
    }

    /// Runs the watch to its end, and returns the last event.
    async fn run(mut self, chunks: mpsc::Sender<Bytes>, lifetime_seconds: u64) -> Result<Option<Bytes>, ApiError> {
        let context = self.context.clone();
        let Merge { call, view, address, .. } = &context.merge;
        // Any member may come to be in /mine, but only with a grant.
        let is_used = |member: &Member| {
            let is_listed = view.has(&member.name);
            address.selects(member) && (is_listed || call.permission.scope == Scope::Mine)
        };
        let expiry = async {
            if lifetime_seconds == 0 { pending().await } else { sleep(Duration::from_secs(lifetime_seconds)).await }
        };
        let failure = tokio::select! {
            biased;
            error = streams::hub_refuses(call) => Some(error),
            () = grant_ended(call, address.resource.authorized_in(), is_used) => {
                Some(expired("an AccessGrant of the caller's has ended or changed"))
            }
            () = call.proxy.draining.cancelled() => None,
            () = expiry => None,
            ended = self.relay(&chunks) => ended.err(),
        };
        let mut last = Vec::new();
        match failure {
            Some(error) => last = self.merger.last_event(error),
            None => self.merger.bookmark(&mut last),
        }
        if let Some(gzip) = &mut self.gzip {
            last = gzip.finish(&last);
        }
        Ok(Some(last.into()))
    }

    /// Turns updates into chunks of events. It waits for capacity before it takes anything in, so that whenever it is
    /// dropped, the merger has counted exactly what was sent.
    async fn relay(&mut self, chunks: &mpsc::Sender<Bytes>) -> Result<(), ApiError> {
        let proxy = self.context.merge.call.proxy.clone();
        let mut fleets = proxy.registry.subscribe();
        let mut views = proxy.views.subscribe();
        let mut grants = proxy.grants.subscribe();
        let is_mine = self.context.merge.call.permission.scope == Scope::Mine;
        // Any may have changed while the members were being asked.
        fleets.mark_changed();
        let mut bookmarks = interval(BOOKMARK_INTERVAL);
        bookmarks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while let Ok(capacity) = chunks.reserve().await {
            self.context.caller_reads.fetch_add(1, Relaxed);
            let mut out = Vec::new();
            let mut allowances = Vec::new();
            let outcome = tokio::select! {
                biased;
                Ok(()) = fleets.changed() => self.sync_with_view(&mut out),
                Ok(()) = views.changed() => self.sync_with_view(&mut out),
                Ok(()) = grants.changed(), if is_mine => self.sync_with_view(&mut out),
                _ = bookmarks.tick() => {
                    self.merger.bookmark_if_advanced(&mut out);
                    Ok(())
                }
                Some(report) = self.inbox.recv() => self.apply_queued(report, &mut out, &mut allowances),
                Some(Err(failed)) = self.tasks.join_next() => {
                    if failed.is_panic() { Err(ApiError::unavailable("following a member failed")) } else { Ok(()) }
                }
            };
            if let Some(gzip) = self.gzip.as_mut().filter(|_| !out.is_empty()) {
                out = gzip.write(&out);
                gzip.shrink();
            }
            if self.startup.take_if(|_| !self.merger.is_starting()).is_some() {
                self.context.has_started.cancel();
            }
            if !self.merger.is_sending_initial_events() && !self.context.initial_events_sent.is_cancelled() {
                self.context.initial_events_sent.cancel();
            }
            if !out.is_empty() {
                capacity.send(guarded(out, allowances));
            }
            outcome?;
        }
        Ok(())
    }

    /// Applies `first` and the reports behind it, up to a chunk's worth. `allowances` gets what pays for that chunk.
    fn apply_queued(
        &mut self,
        first: Report,
        out: &mut Vec<u8>,
        allowances: &mut Vec<Allowance>,
    ) -> Result<(), ApiError> {
        let queued = std::iter::from_fn(|| self.inbox.try_recv().ok());
        for Report { index, update, allowance } in std::iter::once(first).chain(queued).take(MAX_QUEUED_UPDATES) {
            // Versions can add half again.
            out.reserve(update.size() * 3 / 2);
            allowances.extend(allowance);
            self.merger.apply(index, update, out)?;
            if out.len() >= CHUNK_BYTES {
                break;
            }
        }
        Ok(self.columns.try_cover(self.merger.columns_bytes() * COLUMNS_COPIES)?)
    }

    /// Starts and stops followers to match the view as it is now.
    fn sync_with_view(&mut self, out: &mut Vec<u8>) -> Result<(), ApiError> {
        let merge = &self.context.merge;
        let view = merge
            .call
            .view()
            .map_err(|error| if error.code == StatusCode::NOT_FOUND { expired(&error.message) } else { error })?;
        if (view.names, view.on_member_failure) != (merge.view.names, merge.view.on_member_failure) {
            return Err(expired("the view's spec has changed"));
        }
        view.guard.check(&merge.call.permission.scope, &merge.call.api)?;
        // Whether it has to be read in each namespace was not found out.
        if merge.view.confined.is_empty() && !view.confined.is_empty() {
            return Err(expired("the view now has only some namespaces of a member"));
        }
        let members = merge.address.select(&view);
        let ids: HashSet<_> = members.iter().map(ViewMember::id).collect();
        for (_, follower) in self.followers.extract_if(|id, _| !ids.contains(id.as_str())) {
            follower.task.abort();
            self.merger.leave(follower.index)?;
        }
        for member in &members {
            if !self.followers.contains_key(&*member.id()) {
                let call = &self.context.merge.call;
                let memory = call.account.try_reserve(Class::Backlog, follower_bytes(call))?;
                self.follow(member, None, None, memory);
            }
        }
        self.merger.announce(out);
        Ok(())
    }
}
