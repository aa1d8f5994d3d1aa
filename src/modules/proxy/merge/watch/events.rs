//! One member's watch stream, read event by event.

use http::StatusCode;
use serde_json::Value;

use super::merger::WatchItem;
use crate::{
    modules::proxy::{
        json::{Cursor, Input, Scan, ScanError::Malformed, check_identifier, read_columns},
        merge::encoding::DecodedBody,
    },
    net::{
        kube_http::{ApiError, MAX_STATUS_TREE_BYTES, Response},
        memory::Allowance,
    },
    util::tree::TreeSize,
};

/// One event of a member's watch.
pub struct MemberEvent {
    /// The event's type and its object or row. `None` for a bookmark.
    pub change: Option<(&'static str, WatchItem)>,
    pub version: String,
    /// The columns of a Table watch, which only its first event has.
    pub columns: Vec<Value>,
    /// Pays for the event until it has been sent.
    pub allowance: Allowance,
}

/// Splits a member's watch stream into events.
pub struct EventReader {
    body: DecodedBody,
    input: Input,
}

impl EventReader {
    pub fn new(response: Response, allowance: Allowance) -> Self {
        Self { body: DecodedBody::new(response, allowance), input: Input::default() }
    }

    /// The next event. `None` when the stream ends or breaks, which either way calls for resuming it. An ERROR event is
    /// an error.
    pub async fn next(&mut self) -> Result<Option<MemberEvent>, ApiError> {
        loop {
            self.skip_space();
            if let Some(length) = self.input.object_length()? {
                let event = parse(&self.input.unread()[..length], self.body.split_allowance(length));
                self.input.consume(length);
                self.skip_space();
                let mut event = event?;
                if !event.columns.is_empty() {
                    let bytes = 2 * length + event.columns.iter().map(TreeSize::of_value).sum::<usize>();
                    Box::pin(event.allowance.cover(bytes)).await?;
                }
                return Ok(Some(event));
            }
            // What is not taken yet holds the member back.
            if !self.body.fill(self.input.make_room()?, None).await.unwrap_or(false) {
                return Ok(None);
            }
        }
    }

    fn skip_space(&mut self) {
        self.input.consume(self.input.unread().iter().take_while(|byte| byte.is_ascii_whitespace()).count());
        if self.input.shrink_if_empty() || self.input.shrink_if_large() {
            self.body.shrink_to(self.input.buffered());
        }
    }
}

fn parse(event: &[u8], allowance: Allowance) -> Result<MemberEvent, ApiError> {
    let event = Cursor::new(event);
    let mut object = event.find(&["object"])?.ok_or(Malformed("an event has no object"))?;
    let kind = match event.find_text(&["type"])?.as_str() {
        "ADDED" => Some("ADDED"),
        "MODIFIED" => Some("MODIFIED"),
        "DELETED" => Some("DELETED"),
        "BOOKMARK" => None,
        "ERROR" => {
            let status: Value = object.parsed_within(MAX_STATUS_TREE_BYTES)?;
            let code = status["code"].as_u64().and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
            return Err(ApiError::from_status(code.unwrap_or(StatusCode::BAD_GATEWAY), status));
        }
        _ => return Err(Malformed("an event has an unknown type").into()),
    };
    let version = check_identifier(object.find_text(&["metadata", "resourceVersion"])?)?;
    if version.is_empty() {
        return Err(Malformed("an event has no resourceVersion").into());
    }
    let is_table =
        object.find_text(&["kind"])? == "Table" && object.find_text(&["apiVersion"])?.starts_with("meta.k8s.io/");
    let definitions = if is_table { object.find(&["columnDefinitions"])? } else { None };
    let columns = definitions.map(|mut json| read_columns(&mut json)).transpose()?;
    let change = kind.map(|kind| item(object, is_table).map(|item| (kind, item))).transpose()?;
    Ok(MemberEvent { change, version, columns: columns.unwrap_or_default(), allowance })
}

fn item(mut object: Cursor<'_>, is_table: bool) -> Scan<WatchItem> {
    if is_table {
        object = object.find(&["rows"])?.ok_or(Malformed("a Table has no rows"))?;
        object.expect(b'[')?;
    }
    let range = object.value()?;
    Ok(WatchItem::new(object.input[range].to_vec(), is_table))
}
