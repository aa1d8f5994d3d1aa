//! Turning what followers report into the events of one watch. No I/O happens here.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use serde_json::{Map, Value, json};

use crate::{
    api::{
        OnMemberFailure,
        keys::{INITIAL_EVENTS_END, MISSING_MEMBERS},
    },
    modules::proxy::{
        json::{AddedColumns, Columns, Cursor, Layout, Scan, Splice, Stamp, TypeMeta, check_identifier},
        merge::{
            fanout::{incomplete, requested_pause},
            journal::PositionTracker,
            version::{MemberKey, MemberOrigin, Position, expired},
        },
    },
    net::kube_http::{ApiError, accept::Form},
};

/// An object or a Table's row, on one line.
pub struct WatchItem {
    json: Vec<u8>,
    is_row: bool,
}

impl WatchItem {
    pub fn new(mut json: Vec<u8>, is_row: bool) -> Self {
        // In JSON a raw line break can only be white space, and clients split events at them.
        if memchr::memchr(b'\n', &json).is_some() {
            json.retain(|&byte| byte != b'\n');
        }
        Self { json, is_row }
    }

    #[cfg(fuzzing)]
    pub fn into_parts(self) -> (Vec<u8>, bool) {
        (self.json, self.is_row)
    }

    fn version(&self) -> Scan<String> {
        let path: &[&str] =
            if self.is_row { &["object", "metadata", "resourceVersion"] } else { &["metadata", "resourceVersion"] };
        Cursor::new(&self.json).find_text(path).and_then(check_identifier)
    }
}

/// What a follower reports about its member.
pub enum Update {
    /// The member's columns, for the rows that follow.
    Columns(Vec<Value>),
    /// An initial event, with the type that the item may lack.
    Listed(WatchItem, MemberOrigin, Option<Arc<TypeMeta>>),
    /// A live event, with its type.
    Changed(&'static str, WatchItem, Position),
    /// Everything up to here has been reported, initial events included.
    Reached(Position),
    /// The member's watch is open.
    Connected,
    /// The member does not serve the resource.
    LacksResource,
    /// The member's stream failed, and is being retried.
    Lost(ApiError),
    /// The member cannot go on from its position.
    Expired(String),
}

impl Update {
    /// The size in bytes of the item that it carries.
    pub fn size(&self) -> usize {
        if let Self::Listed(item, ..) | Self::Changed(_, item, _) = self { item.json.len() } else { 0 }
    }
}

/// What the caller and the view ask of a merged watch.
pub struct MergerOptions {
    pub stamp: Stamp<'static>,
    pub form: Form,
    pub policy: OnMemberFailure,
    /// The type to give bookmarks. `None` if the caller takes no bookmarks.
    pub bookmark_type: Option<TypeMeta>,
    /// Whether the caller asked for initial events, and for a bookmark at their end.
    pub is_watch_list: bool,
}

/// How far one member's part of the watch has come.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing has been heard yet.
    Starting,
    /// Some of the initial events have been sent. They come in no order, so there is no position to resume from.
    Replaying,
    Following,
    /// It does not serve the resource, or has left the view.
    Absent,
}

/// What the merger knows about one member.
struct MemberState {
    name: String,
    /// Stands for the whole member, and `key` for as much of it as is followed.
    whole: MemberKey,
    key: MemberKey,
    phase: Phase,
    has_left: bool,
    /// Why the member is left out, while it is.
    lost: Option<ApiError>,
    added_columns: AddedColumns,
    layout: Layout,
}

/// The state machine of one merged watch.
pub struct Merger {
    options: MergerOptions,
    tracker: PositionTracker,
    members: Vec<MemberState>,
    /// How many members are in [`Phase::Replaying`].
    replaying: usize,
    columns: Columns,
    /// Whether the caller has the present columns. Clients expect columns in the first event, and again only when they
    /// change.
    has_sent_columns: bool,
    is_sending_initial_events: bool,
    /// Whether a position has advanced since the last event or bookmark.
    has_advanced_silently: bool,
    /// Whether a bookmark should go out at once, such as after a change in the missing members.
    is_bookmark_due: bool,
}

impl Merger {
    pub fn new(options: MergerOptions, tracker: PositionTracker) -> Self {
        Self {
            is_sending_initial_events: options.is_watch_list,
            options,
            tracker,
            members: Vec::new(),
            replaying: 0,
            columns: Columns::default(),
            has_sent_columns: false,
            has_advanced_silently: false,
            is_bookmark_due: false,
        }
    }

    pub fn is_sending_initial_events(&self) -> bool {
        self.is_sending_initial_events
    }

    /// Whether some member that is not lost has yet to say where it stands.
    pub fn is_starting(&self) -> bool {
        self.members.iter().any(|member| {
            member.phase == Phase::Replaying || (member.phase == Phase::Starting && member.lost.is_none())
        })
    }

    /// Adds a member, and returns the index under which its updates are to be reported.
    pub fn join(&mut self, name: &str, key: MemberKey) -> usize {
        self.members.push(MemberState {
            name: name.to_owned(),
            whole: MemberKey::of(name),
            key,
            phase: Phase::Starting,
            has_left: false,
            lost: None,
            added_columns: AddedColumns::default(),
            layout: Layout::default(),
        });
        self.members.len() - 1
    }

    /// Removes a member. That fails with 410 if the caller may hold its objects, as only a new list can tell it to drop
    /// them.
    pub fn leave(&mut self, index: usize) -> Result<(), ApiError> {
        let member = &mut self.members[index];
        if member.phase == Phase::Replaying || self.tracker.position(member.key).is_some() {
            return Err(expired(&format!("member {:?}, or one of its namespaces, has left the view", member.name)));
        }
        self.is_bookmark_due |= member.lost.take().is_some();
        member.phase = Phase::Absent;
        member.has_left = true;
        Ok(())
    }

    /// Applies one member's update, and writes any events to `out`. An error ends the watch.
    pub fn apply(&mut self, index: usize, update: Update, out: &mut Vec<u8>) -> Result<(), ApiError> {
        let member = &mut self.members[index];
        match update {
            _ if member.has_left => {}
            Update::Columns(columns) => self.set_columns(index, &columns)?,
            Update::Listed(item, origin, item_type) => {
                self.set_phase(index, Phase::Replaying);
                let own = origin.at(item.version().unwrap_or_default());
                return self.write_event(index, "ADDED", &item, &own, item_type.as_deref(), out);
            }
            Update::Changed(kind, item, position) => {
                self.tracker.advance(position.clone());
                return self.write_event(index, kind, &item, &position, None, out);
            }
            Update::Reached(position) => {
                // The last initial event's version cannot be resumed; the caller should soon have one that can.
                self.is_bookmark_due |= member.phase == Phase::Replaying;
                if self.tracker.position(position.origin.member) != Some(&position) {
                    self.tracker.advance(position);
                    self.has_advanced_silently = true;
                }
                self.set_phase(index, Phase::Following);
            }
            Update::Connected => self.is_bookmark_due |= member.lost.take().is_some(),
            Update::LacksResource if member.phase != Phase::Following => {
                self.is_bookmark_due |= member.lost.take().is_some();
                self.set_phase(index, Phase::Absent);
            }
            Update::LacksResource => {
                return Err(expired(&format!("member {:?} no longer has the resource", member.name)));
            }
            Update::Lost(error) => self.mark_lost(index, error)?,
            Update::Expired(why) => return Err(ApiError::expired(format!("member {:?}: {why}", member.name))),
        }
        self.announce(out);
        Ok(())
    }

    fn set_phase(&mut self, index: usize, phase: Phase) {
        let before = std::mem::replace(&mut self.members[index].phase, phase);
        self.replaying =
            self.replaying + usize::from(phase == Phase::Replaying) - usize::from(before == Phase::Replaying);
    }

    /// Marks a member as missing, or fails if the watch cannot go on without it.
    fn mark_lost(&mut self, index: usize, error: ApiError) -> Result<(), ApiError> {
        let member = &mut self.members[index];
        let error = error.about(format_args!("member {:?}", member.name));
        match (self.options.policy, member.phase) {
            // Our own lack of memory is no reason to go on without a member.
            _ if error.is_exhausted() => return Err(error),
            (OnMemberFailure::Fail, _) => {
                return Err(incomplete(&error.message).with_retry_after(requested_pause(&error)));
            }
            (_, Phase::Replaying) => return Err(interrupted(&error)),
            _ => self.is_bookmark_due |= member.lost.replace(error.clone()).is_none(),
        }
        // An outage passes. A refusal from every member that has the resource does not.
        let is_refused =
            |error: &ApiError| matches!(error.code, StatusCode::FORBIDDEN | StatusCode::METHOD_NOT_ALLOWED);
        let is_out = |member: &MemberState| member.lost.as_ref().map_or(member.phase == Phase::Absent, is_refused);
        if self.members.iter().all(is_out) { Err(error) } else { Ok(()) }
    }

    fn set_columns(&mut self, index: usize, columns: &[Value]) -> Result<(), ApiError> {
        let width_before = self.columns.width();
        let member = &mut self.members[index];
        let extended = self.columns.extend(columns, &mut member.added_columns);
        member.layout = self.columns.layout(columns);
        self.has_sent_columns &= self.columns.width() == width_before;
        extended.or_else(|error| self.mark_lost(index, error.into()))
    }

    /// About how much memory the merged columns take.
    pub fn columns_bytes(&self) -> usize {
        self.columns.bytes()
    }

    fn write_event(
        &mut self,
        index: usize,
        kind: &str,
        item: &WatchItem,
        own: &Position,
        type_meta: Option<&TypeMeta>,
        out: &mut Vec<u8>,
    ) -> Result<(), ApiError> {
        // A write with this version goes to the member, whichever namespace it was followed in.
        let version = self.tracker.version(Some(&own.of_member(self.members[index].whole)), self.replaying == 0);
        let before = out.len();
        let member = &mut self.members[index];
        member.layout.width = self.columns.width();
        let mut stamp =
            Stamp { member: &member.name, version: Some(&version), type_meta, ..self.options.stamp.clone() };
        stamp.adds_label &= item.is_row || !stamp.labels_only_rows;
        out.extend_from_slice(format!("{{\"type\":\"{kind}\",\"object\":").as_bytes());
        if item.is_row {
            let api_version =
                if let Form::Table { api_version } = self.options.form { api_version } else { "meta.k8s.io/v1" };
            let columns = if self.has_sent_columns { Value::Null } else { self.columns.definitions() };
            let table = TypeMeta::new(api_version, "Table").fields();
            let head = format!(
                "{{{table},\"metadata\":{{\"resourceVersion\":\"{version}\"}},\
                 \"columnDefinitions\":{columns},\"rows\":["
            );
            out.extend_from_slice(head.as_bytes());
        }
        let mut json = Splice::new(&item.json, out);
        json.is_strict = true;
        let stamped = if item.is_row { member.layout.row(&stamp, &mut json) } else { stamp.object(&mut json) };
        if let Err(error) = stamped {
            // One broken object must not stop the watch, nor pass unmentioned.
            out.truncate(before);
            self.mark_lost(index, error.into())?;
            self.announce(out);
            return Ok(());
        }
        json.finish();
        out.extend_from_slice(if item.is_row { b"]}}\n" } else { b"}\n" });
        self.has_sent_columns |= item.is_row;
        self.has_advanced_silently = false;
        Ok(())
    }

    /// Sends the bookmark that ends the initial events, or one about missing members, if it is time to.
    pub fn announce(&mut self, out: &mut Vec<u8>) {
        if self.is_sending_initial_events && !self.is_starting() {
            self.is_sending_initial_events = false;
            self.write_bookmark(Map::from_iter([(INITIAL_EVENTS_END.to_owned(), "true".into())]), out);
        } else if self.is_bookmark_due {
            self.bookmark(out);
        }
    }

    pub fn bookmark_if_advanced(&mut self, out: &mut Vec<u8>) {
        if self.has_advanced_silently {
            self.bookmark(out);
        }
    }

    /// Sends a bookmark, except during initial events, when it could not be resumed from.
    pub fn bookmark(&mut self, out: &mut Vec<u8>) {
        if !self.is_sending_initial_events && self.replaying == 0 {
            self.write_bookmark(Map::new(), out);
        }
    }

    /// The event that ends the watch with `error`.
    pub fn last_event(&self, error: ApiError) -> Vec<u8> {
        let would_loop = self.is_sending_initial_events && error.code == StatusCode::GONE;
        error_event(&if would_loop { interrupted(&error) } else { error })
    }

    fn write_bookmark(&mut self, mut annotations: Map<String, Value>, out: &mut Vec<u8>) {
        self.is_bookmark_due = false;
        self.has_advanced_silently = false;
        let Some(TypeMeta { kind, api_version }) = &self.options.bookmark_type else { return };
        let mut missing: Vec<&str> =
            self.members.iter().filter(|member| member.lost.is_some()).map(|member| &*member.name).collect();
        missing.sort_unstable();
        missing.dedup();
        if !missing.is_empty() {
            annotations.insert(MISSING_MEMBERS.to_owned(), missing.join(",").into());
        }
        let version = self.tracker.version(None, true);
        let mut metadata = json!({"resourceVersion": version});
        if !annotations.is_empty() {
            metadata["annotations"] = annotations.into();
        }
        let mut object = json!({"kind": kind, "apiVersion": api_version, "metadata": metadata});
        // A Table's own metadata has no annotations, so they ride on a row's object.
        if matches!(self.options.form, Form::Table { .. }) {
            let columns = self.columns.definitions();
            let cells = vec![""; columns.as_array().map_or(0, Vec::len)];
            object["kind"] = "PartialObjectMetadata".into();
            object = json!({
                "kind": kind, "apiVersion": api_version, "metadata": {"resourceVersion": version},
                "columnDefinitions": (!self.has_sent_columns).then_some(columns),
                "rows": [{"cells": cells, "object": object}],
            });
        }
        out.extend_from_slice(format!("{{\"type\":\"BOOKMARK\",\"object\":{object}}}\n").as_bytes());
    }
}

/// The error for initial events that cannot be finished. It is no 410, after which client-go would ask every member for
/// everything again without a pause.
fn interrupted(cause: &ApiError) -> ApiError {
    ApiError::unavailable(format!("the initial events were interrupted: {}", cause.message))
        .with_retry_after(requested_pause(cause).or(Some(Duration::from_secs(1))))
}

/// The event that ends a watch with `error`.
pub fn error_event(error: &ApiError) -> Vec<u8> {
    format!("{{\"type\":\"ERROR\",\"object\":{}}}\n", error.to_status()).into_bytes()
}

#[cfg(test)]
mod tests;
