//! Turning what followers report into the events of one watch. No I/O happens here.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Map, Value, json};

use crate::{
    api::{
        OnMemberFailure,
        keys::{INITIAL_EVENTS_END, MISSING_MEMBERS},
    },
    modules::proxy::{
        json::{Columns, Cursor, Layout, Scan, Splice, Stamp, TypeMeta, validate},
        merge::{
            fanout::incomplete,
            ledger::Ledger,
            version::{MemberKey, Origin, Position, expired},
        },
    },
    net::kube_http::{ApiError, accept::Form},
};

/// An object or a Table's row, on one line.
pub struct Item {
    json: Vec<u8>,
    is_row: bool,
}

impl Item {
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
        Cursor::new(&self.json).find_text(&["object", "metadata", "resourceVersion"][usize::from(!self.is_row)..])
    }
}

pub enum Update {
    /// The member's columns, for the rows that follow.
    Columns(Vec<Value>),
    /// An initial event, with the type that the item may lack.
    Listed(Item, Origin, Option<Arc<TypeMeta>>),
    Changed(&'static str, Item, Position),
    /// Everything up to here has been reported, initial events included.
    Reached(Position),
    /// The member's watch is open.
    Connected,
    /// The member does not serve the resource.
    Lacks,
    Lost(ApiError),
    /// The member cannot go on from its position.
    Expired(String),
}

impl Update {
    pub fn size(&self) -> usize {
        if let Self::Listed(item, ..) | Self::Changed(_, item, _) = self { item.json.len() } else { 0 }
    }
}

pub struct Options {
    pub stamp: Stamp<'static>,
    pub form: Form,
    pub policy: OnMemberFailure,
    /// `None` if the caller takes no bookmarks.
    pub bookmark_type: Option<TypeMeta>,
    pub is_watch_list: bool,
}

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

struct Slot {
    name: String,
    phase: Phase,
    has_left: bool,
    lost: Option<ApiError>,
    columns: Vec<Value>,
    layout: Layout,
}

pub struct Merger {
    options: Options,
    ledger: Ledger,
    slots: Vec<Slot>,
    replaying: usize,
    columns: Columns,
    /// Clients expect columns in the first event, and again only when they change.
    has_sent_columns: bool,
    is_sending_initial_events: bool,
    has_advanced_silently: bool,
    has_news: bool,
}

impl Merger {
    pub fn new(options: Options, ledger: Ledger) -> Self {
        Self {
            is_sending_initial_events: options.is_watch_list,
            options,
            ledger,
            slots: Vec::new(),
            replaying: 0,
            columns: Columns::default(),
            has_sent_columns: false,
            has_advanced_silently: false,
            has_news: false,
        }
    }

    pub fn is_sending_initial_events(&self) -> bool {
        self.is_sending_initial_events
    }

    /// Whether some member that is not lost has yet to say where it stands.
    pub fn is_starting(&self) -> bool {
        self.slots
            .iter()
            .any(|slot| slot.phase == Phase::Replaying || (slot.phase == Phase::Starting && slot.lost.is_none()))
    }

    /// Returns the slot under which the member's updates are to be reported.
    pub fn join(&mut self, name: &str) -> usize {
        let (name, layout) = (name.to_owned(), Layout::default());
        self.slots.push(Slot {
            name,
            phase: Phase::Starting,
            has_left: false,
            lost: None,
            columns: Vec::new(),
            layout,
        });
        self.slots.len() - 1
    }

    /// The caller may hold the member's objects, and only a new list can tell it to drop them.
    pub fn leave(&mut self, index: usize) -> Result<(), ApiError> {
        let slot = &mut self.slots[index];
        if slot.phase == Phase::Replaying || self.ledger.position(MemberKey::of(&slot.name)).is_some() {
            return Err(expired(&format!("member {:?} has left the view", slot.name)));
        }
        self.has_news |= slot.lost.take().is_some();
        (slot.phase, slot.has_left) = (Phase::Absent, true);
        Ok(())
    }

    /// Writes any events to `out`. An error ends the watch.
    pub fn apply(&mut self, index: usize, update: Update, out: &mut Vec<u8>) -> Result<(), ApiError> {
        let slot = &mut self.slots[index];
        match update {
            _ if slot.has_left => {}
            Update::Columns(columns) => self.set_columns(index, columns),
            Update::Listed(item, origin, item_type) => {
                self.enter(index, Phase::Replaying);
                let own = origin.at(item.version().unwrap_or_default());
                return self.event(index, "ADDED", &item, &own, item_type.as_deref(), out);
            }
            Update::Changed(kind, item, position) => {
                self.ledger.advance(position.clone());
                return self.event(index, kind, &item, &position, None, out);
            }
            Update::Reached(position) => {
                // The last initial event had a version that cannot be resumed; the caller should soon have one that can.
                self.has_news |= slot.phase == Phase::Replaying;
                if self.ledger.position(position.origin.member) != Some(&position) {
                    self.ledger.advance(position);
                    self.has_advanced_silently = true;
                }
                self.enter(index, Phase::Following);
            }
            Update::Connected => self.has_news |= slot.lost.take().is_some(),
            Update::Lacks if slot.phase != Phase::Following => {
                self.has_news |= slot.lost.take().is_some();
                self.enter(index, Phase::Absent);
            }
            Update::Lacks => return Err(expired(&format!("member {:?} no longer has the resource", slot.name))),
            Update::Lost(error) => self.lose(index, error)?,
            Update::Expired(why) => return Err(ApiError::expired(format!("member {:?}: {why}", slot.name))),
        }
        self.announce(out);
        Ok(())
    }

    fn enter(&mut self, index: usize, phase: Phase) {
        let before = std::mem::replace(&mut self.slots[index].phase, phase);
        self.replaying =
            self.replaying + usize::from(phase == Phase::Replaying) - usize::from(before == Phase::Replaying);
    }

    fn lose(&mut self, index: usize, error: ApiError) -> Result<(), ApiError> {
        let slot = &mut self.slots[index];
        let error = error.about(format_args!("member {:?}", slot.name));
        match (self.options.policy, slot.phase) {
            (OnMemberFailure::Fail, _) => return Err(incomplete(&error.message)),
            (_, Phase::Replaying) => return Err(expired(&error.message)),
            _ => self.has_news |= slot.lost.replace(error.clone()).is_none(),
        }
        // An outage passes. A refusal from every member that has the resource does not.
        let is_refused = |it: &ApiError| matches!(it.code, StatusCode::FORBIDDEN | StatusCode::METHOD_NOT_ALLOWED);
        let is_out = |slot: &Slot| slot.lost.as_ref().map_or(slot.phase == Phase::Absent, is_refused);
        if self.slots.iter().all(is_out) { Err(error) } else { Ok(()) }
    }

    fn set_columns(&mut self, index: usize, columns: Vec<Value>) {
        let is_new = !self.columns.covers(&columns);
        self.columns.extend(&columns);
        self.slots[index].columns = columns;
        self.has_sent_columns &= !is_new;
        for slot in if is_new { &mut self.slots[..] } else { &mut self.slots[index..=index] } {
            slot.layout = self.columns.layout(&slot.columns);
        }
    }

    fn event(
        &mut self,
        index: usize,
        kind: &str,
        item: &Item,
        own: &Position,
        type_meta: Option<&TypeMeta>,
        out: &mut Vec<u8>,
    ) -> Result<(), ApiError> {
        let (version, before) = (self.ledger.version(Some(own), self.replaying == 0), out.len());
        let slot = &self.slots[index];
        let stamp = Stamp { member: &slot.name, version: Some(&version), type_meta, ..self.options.stamp };
        out.extend_from_slice(format!("{{\"type\":\"{kind}\",\"object\":").as_bytes());
        if item.is_row {
            let api_version =
                if let Form::Table { api_version } = self.options.form { api_version } else { "meta.k8s.io/v1" };
            let columns = if self.has_sent_columns { Value::Null } else { self.columns.definitions() };
            let table = TypeMeta::new(api_version, "Table").fields();
            let head = format!(
                "{{{table},\"metadata\":{{\"resourceVersion\":\"{version}\"}},\"columnDefinitions\":{columns},\"rows\":["
            );
            out.extend_from_slice(head.as_bytes());
        }
        let mut json = Splice::new(&item.json, out);
        let stamped = if item.is_row { slot.layout.row(&stamp, &mut json) } else { stamp.object(&mut json) };
        if let Err(error) = stamped.and_then(|()| validate(&item.json)) {
            // One broken object must not stop the watch, nor pass unmentioned.
            out.truncate(before);
            self.lose(index, error.into())?;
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
        } else if self.has_news {
            self.bookmark(out);
        }
    }

    pub fn bookmark_if_advanced(&mut self, out: &mut Vec<u8>) {
        if self.has_advanced_silently {
            self.bookmark(out);
        }
    }

    /// Does nothing during initial events, when a bookmark could not be resumed from.
    pub fn bookmark(&mut self, out: &mut Vec<u8>) {
        if !self.is_sending_initial_events && self.replaying == 0 {
            self.write_bookmark(Map::new(), out);
        }
    }

    fn write_bookmark(&mut self, mut annotations: Map<String, Value>, out: &mut Vec<u8>) {
        (self.has_news, self.has_advanced_silently) = (false, false);
        let Some(TypeMeta { kind, api_version }) = &self.options.bookmark_type else { return };
        let mut missing: Vec<&str> =
            self.slots.iter().filter(|slot| slot.lost.is_some()).map(|slot| &*slot.name).collect();
        missing.sort_unstable();
        if !missing.is_empty() {
            annotations.insert(MISSING_MEMBERS.to_owned(), missing.join(",").into());
        }
        let version = self.ledger.version(None, true);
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
                "columnDefinitions": (!self.has_sent_columns).then_some(columns), "rows": [{"cells": cells, "object": object}],
            });
        }
        out.extend_from_slice(format!("{{\"type\":\"BOOKMARK\",\"object\":{object}}}\n").as_bytes());
    }
}

pub fn error_event(error: &ApiError) -> Vec<u8> {
    format!("{{\"type\":\"ERROR\",\"object\":{}}}\n", error.to_status()).into_bytes()
}

#[cfg(test)]
mod tests;
