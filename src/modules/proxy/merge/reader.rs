//! One member's list, read as it arrives.

use std::time::Duration;

use tokio::time::Instant;

use super::encoding::{BATCH_BYTES, DecodedBody};
use crate::{
    modules::proxy::json::{Envelope, ListParser, Scan, ScanError, Splice, Step, validate},
    net::{
        kube_http::{ApiError, Response},
        memory::Allowance,
    },
};

/// How long a list that has begun may go without a byte.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a list may keep its reader waiting in all. API servers give up on one after a minute.
const LIST_TIMEOUT: Duration = Duration::from_secs(70);
const MAX_LIST_BYTES: u64 = 4 << 30;
/// How much of a list is checked before any of it is used.
const LOOKAHEAD_BYTES: usize = 32 << 10;
/// How much may be passed on the way there, counting the envelope and white space.
const MAX_LOOKAHEAD_PADDING_BYTES: usize = 2 << 20;

/// A member's list, decompressed and parsed as it arrives, within limits of time and size.
pub struct ListReader {
    body: DecodedBody,
    parser: ListParser,
    waited: Duration,
    size: u64,
    /// How many items there are, if looking ahead has come to the end.
    item_count: Option<u64>,
}

impl ListReader {
    /// Reads up to the first item.
    pub async fn open(response: Response, allowance: Allowance) -> Result<Self, ApiError> {
        let body = DecodedBody::new(response, allowance);
        let mut reader =
            Self { body, parser: ListParser::default(), waited: Duration::ZERO, size: 0, item_count: None };
        reader.has_item().await?;
        reader.body.retain(reader.parser.envelope.bytes(), reader.parser.input.buffered()).await?;
        Ok(reader)
    }

    /// Like [`open`](Self::open), but also validates the first items, which is as far as a member has to get to count
    /// as having answered. Up to here a faulty member can be left out with a warning, since the reply's headers have
    /// not been sent.
    pub async fn open_validated(response: Response, allowance: Allowance) -> Result<Self, ApiError> {
        let mut reader = Self::open(response, allowance).await?;
        reader.body.only_look();
        let mut checked = 0;
        let check = |item: &[u8]| {
            checked += item.len();
            validate(item).map(|()| checked < LOOKAHEAD_BYTES)
        };
        reader.look_ahead(usize::MAX, MAX_LOOKAHEAD_PADDING_BYTES, check).await?;
        Ok(reader)
    }

    /// How many items the list has, if all of it fits in `max_bytes` and in the budget. None of them is used up.
    pub async fn count_ahead(&mut self, max_bytes: usize) -> Result<Option<u64>, ApiError> {
        if self.item_count.is_none() {
            self.look_ahead(max_bytes, max_bytes, |_| Ok(true)).await?;
        }
        Ok(self.item_count)
    }

    /// Shows items to `wants_more`, within limits on what is buffered and on how much of that has been passed. Then it
    /// goes back to where it was.
    async fn look_ahead(
        &mut self,
        max_buffered: usize,
        max_passed: usize,
        mut wants_more: impl FnMut(&[u8]) -> Scan<bool>,
    ) -> Result<(), ApiError> {
        let start = self.parser.mark();
        let mut count = 0;
        loop {
            match self.parser.advance()? {
                Step::End => {
                    self.item_count = Some(count);
                    self.body.close();
                    self.parser.input.shrink_to_fit();
                    self.body.shrink_to(self.buffered());
                    break;
                }
                Step::Item if let Some(item) = self.parser.pass_item()? => {
                    count += 1;
                    if !wants_more(item)? {
                        break;
                    }
                }
                // This never waits for memory. It would hold it while the other members wait for theirs.
                _ if self.buffered() <= max_buffered && self.can_look_ahead(max_passed) => self.fill().await?,
                _ => break,
            }
        }
        self.parser.rewind(start);
        Ok(())
    }

    fn can_look_ahead(&mut self, max_passed: usize) -> bool {
        let input = &self.parser.input;
        input.buffered() - input.unread().len() <= max_passed && self.body.can_fill(input.buffered())
    }

    /// Hands over the memory of `length` bytes that were just read, and frees what a large item has left behind.
    pub fn split_allowance(&mut self, length: usize) -> Allowance {
        let allowance = self.body.split_allowance(length);
        if self.parser.input.shrink_if_large() {
            self.body.shrink_to(self.parser.input.buffered());
        }
        allowance
    }

    /// Whether the whole list is in memory, and the member's stream closed.
    pub fn has_arrived(&self) -> bool {
        self.item_count.is_some()
    }

    pub fn buffered(&self) -> usize {
        self.parser.input.buffered()
    }

    /// How much has been taken from the member, before decompression.
    pub fn received_bytes(&self) -> u64 {
        self.body.received_bytes()
    }

    pub fn envelope(&self) -> &Envelope {
        &self.parser.envelope
    }

    pub fn version(&self) -> &str {
        self.envelope().metadata.resource_version.as_deref().unwrap_or_default()
    }

    pub fn continue_token(&self) -> &str {
        self.envelope().metadata.continue_.as_deref().unwrap_or_default()
    }

    /// How many items follow this reply, if the member counts them.
    pub fn remaining(&self) -> Option<u64> {
        self.envelope().metadata.remaining_item_count.and_then(|count| count.try_into().ok())
    }

    /// Reads up to the next item. Returns false once the list has ended.
    pub async fn has_item(&mut self) -> Result<bool, ApiError> {
        loop {
            match self.parser.advance()? {
                Step::NeedsInput => self.fill().await?,
                step => return Ok(step == Step::Item),
            }
        }
    }

    /// Appends up to `max_items` items to `out` through `edit`: those that have arrived, or else the next one. Returns
    /// how many, which is zero only at the end of the list.
    pub async fn read(
        &mut self,
        max_items: u64,
        out: &mut Vec<u8>,
        edit: impl Fn(&mut Splice<'_, '_>) -> Scan<()>,
    ) -> Result<u64, ApiError> {
        let mut count = 0;
        self.body.prepare_to_copy(self.parser.input.buffered()).await?;
        let start = out.len();
        while count < max_items && out.len() - start < 2 * BATCH_BYTES {
            if count == 0 && max_items > 1 {
                // Edits add a little to each item.
                out.reserve(self.parser.input.unread().len().min(2 * BATCH_BYTES) * 9 / 8);
            }
            match self.parser.advance()? {
                Step::End => break,
                Step::Item if self.parser.take_item(out, &edit)? => count += 1,
                _ if count > 0 => break,
                _ => {
                    // A part that waits for its member holds no more than its buffer.
                    out.shrink_to_fit();
                    self.fill().await?;
                }
            }
        }
        Ok(count)
    }

    /// Passes over up to `max_items` items, and returns how many there were.
    pub async fn skip(&mut self, max_items: u64) -> Result<u64, ApiError> {
        let mut skipped = 0;
        while skipped < max_items {
            match self.read(max_items - skipped, &mut Vec::new(), copy_item).await? {
                0 => break,
                count => skipped += count,
            }
            drop(self.split_allowance(0));
        }
        Ok(skipped)
    }

    async fn fill(&mut self) -> Result<(), ApiError> {
        let buffer = self.parser.input.make_room()?;
        let started = Instant::now();
        let length_before = buffer.len();
        let has_more = self.body.fill(buffer, Some(STALL_TIMEOUT)).await?;
        self.waited += started.elapsed();
        self.size += (buffer.len() - length_before) as u64;
        if self.waited > LIST_TIMEOUT {
            Err(ApiError::timeout(format!("its list takes longer than {LIST_TIMEOUT:?}")))
        } else if self.size > MAX_LIST_BYTES {
            Err(ScanError::Malformed("its list is larger than 4 GiB").into())
        } else {
            has_more.then_some(()).ok_or(ScanError::Incomplete.into())
        }
    }
}

/// The edit that changes nothing.
pub fn copy_item(json: &mut Splice<'_, '_>) -> Scan<()> {
    if json.peek()? != b'{' {
        return Err(ScanError::Malformed("an item is not an object"));
    }
    json.value().map(drop)
}
