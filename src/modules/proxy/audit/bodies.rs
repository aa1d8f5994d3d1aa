//! The two facts of an audit record that are in a body: whether a delete is a dry run, and what a create has made.

use std::io::Read;

use bytes::Bytes;
use http::HeaderMap;
use serde::Deserialize;
use tokio::time::timeout;

use crate::{
    modules::proxy::{
        call::Call,
        forward::REQUEST_TIMEOUT,
        json::{Cursor, ScanError},
    },
    net::{
        body::guarded,
        kube_http::{
            ApiError, Body, BodyError,
            headers::is_gzipped,
            protobuf::{self, MAGIC, take, take_varint},
            read_body_within,
        },
        memory::{Account, Allowance},
    },
};

const MAX_DELETE_OPTIONS_BYTES: usize = 3 << 20;
/// How far into a reply the name is looked for. A custom resource has its annotations and managed fields before it.
const MAX_SEARCHED_BYTES: usize = 512 << 10;
/// Each chunk starts the search anew. API servers write 4 KiB at a time, so this is twice what they need.
const MAX_SEARCHED_CHUNKS: usize = 256;
/// The protobuf field of the envelope that holds the object, that of an Eviction, and that of its DeleteOptions.
const OBJECT: u64 = 2;
const DELETE_OPTIONS: u64 = 2;
const DRY_RUN: u64 = 5;

/// Reads the body of a delete or an eviction.
pub async fn read(call: &Call, body: Body) -> Result<Bytes, ApiError> {
    let mut allowance = Allowance::new(&call.account, 0);
    let read = timeout(REQUEST_TIMEOUT, read_body_within(body, MAX_DELETE_OPTIONS_BYTES, &mut allowance, 0)).await;
    let body =
        read.map_err(|_| ApiError::timeout("the request's body did not arrive"))?.map_err(|error| match error {
            BodyError::Exhausted(error) => error.into(),
            _ => ApiError::bad_request(format!("the request's body cannot be read: {error}")),
        })?;
    Ok(guarded(body, allowance))
}

/// DeleteOptions that ask for a dry run. Whatever is in doubt counts as a real delete.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DryOptions<'a> {
    #[serde(borrow)]
    dry_run: [&'a str; 1],
}

pub fn is_dry_delete(options: &[u8]) -> bool {
    serde_json::from_slice::<DryOptions<'_>>(options).is_ok_and(|options| options.dry_run == ["All"])
        || is_all_at(options, &[OBJECT, DRY_RUN])
}

pub fn is_dry_eviction(eviction: &[u8]) -> bool {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Eviction<'a> {
        #[serde(borrow)]
        delete_options: DryOptions<'a>,
    }
    serde_json::from_slice::<Eviction<'_>>(eviction).is_ok_and(|eviction| eviction.delete_options.dry_run == ["All"])
        || is_all_at(eviction, &[OBJECT, DELETE_OPTIONS, DRY_RUN])
}

/// Whether `body` is protobuf, and has `All` in the field that `numbers` lead to.
fn is_all_at(body: &[u8], numbers: &[u64]) -> bool {
    let descend =
        |envelope| numbers.iter().try_fold(envelope, |message, &number| protobuf::payload(message, number).ok()?);
    body.strip_prefix(MAGIC).and_then(descend) == Some(b"All")
}

/// Looks for `metadata.name` in a reply as it passes. With `generateName`, no request has it.
pub struct CreatedName {
    start: Vec<u8>,
    chunks: usize,
    is_gzip: bool,
    allowance: Allowance,
}

impl CreatedName {
    pub fn new(account: &Account, headers: &HeaderMap) -> Self {
        Self { start: Vec::new(), chunks: 0, is_gzip: is_gzipped(headers), allowance: Allowance::new(account, 0) }
    }

    /// The name once it has passed, or an empty one once it is not going to be found.
    pub fn feed(&mut self, chunk: &[u8]) -> Option<String> {
        let length = self.start.len() + chunk.len();
        self.chunks += 1;
        let is_too_far = self.start.len() > MAX_SEARCHED_BYTES || self.chunks > MAX_SEARCHED_CHUNKS;
        if is_too_far || self.allowance.try_cover(2 * length).is_err() {
            return Some(String::new());
        }
        self.start.extend_from_slice(chunk);
        if !self.is_gzip {
            return name_in(&self.start);
        }
        let mut text = Vec::new();
        // An error only says that the rest has not come yet.
        let _ = flate2::read::GzDecoder::new(&self.start[..]).take(MAX_SEARCHED_BYTES as u64).read_to_end(&mut text);
        name_in(&text).or_else(|| (text.len() == MAX_SEARCHED_BYTES).then(String::new))
    }
}

/// `None` if `start` is too short to tell.
fn name_in(start: &[u8]) -> Option<String> {
    if MAGIC.starts_with(start) {
        return None;
    }
    let Some(mut message) = start.strip_prefix(MAGIC) else {
        let found = Cursor::new(start).find_text(&["metadata", "name"]);
        return (found != Err(ScanError::Incomplete)).then(|| found.unwrap_or_default());
    };
    // The type comes first in the envelope, the metadata in the object, and the name in the metadata.
    let next_length = |message: &mut &[u8]| take_varint(message).and_then(|_| take_varint(message)).ok();
    let type_length = next_length(&mut message)?;
    take(&mut message, type_length).ok()?;
    let name_length = (0..3).try_fold(0, |_, _| next_length(&mut message))?;
    Some(String::from_utf8_lossy(take(&mut message, name_length).ok()?).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn field(number: u64, payload: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        protobuf::put_field(&mut out, number, payload);
        out
    }

    #[test]
    fn the_name_is_found_however_the_reply_is_cut() {
        let object = [field(1, &field(1, b"web-x7")), field(2, &[0; 300])].concat();
        let encoded = [MAGIC, &field(1, b"a type"), &field(OBJECT, &object)].concat();
        let json = br#"{"data":{"name":"no"},"metadata":{"labels":{"name":"no"},"name":"web-x7"}}"#;
        for reply in [&encoded[..], json] {
            let mut created = CreatedName::new(&crate::net::memory::unlimited(), &HeaderMap::new());
            assert_eq!(reply.chunks(1).find_map(|chunk| created.feed(chunk)).as_deref(), Some("web-x7"));
        }
    }

    #[test]
    fn a_reply_that_trickles_in_is_not_searched_for_long() {
        let mut created = CreatedName::new(&crate::net::memory::unlimited(), &HeaderMap::new());
        assert_eq!(created.feed(b"{"), None);
        assert_eq!((1..).find(|_| created.feed(b" ").is_some()), Some(MAX_SEARCHED_CHUNKS));
    }

    #[test]
    fn only_a_clear_dry_run_is_logged_as_one() {
        assert!(is_dry_delete(br#"{"dryRun":["All"]}"#));
        assert!(is_dry_delete(&[MAGIC, &field(OBJECT, &field(DRY_RUN, b"All"))].concat()));
        assert!(
            is_dry_eviction(br#"{"deleteOptions":{"dryRun":["All"]}}"#) && !is_dry_eviction(br#"{"dryRun":["All"]}"#)
        );
        for options in [r#"{"dryRun":[]}"#, r#"{"DryRun":["All"]}"#, r#"{"dryRun":["All"],"dryRun":null}"#, "{}"] {
            assert!(!is_dry_delete(options.as_bytes()), "{options}");
        }
    }
}
