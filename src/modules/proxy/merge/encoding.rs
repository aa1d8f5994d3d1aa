//! Bodies in and out of a merge, in steps of bounded size.

use std::{task::Poll, time::Duration};

use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use http::{HeaderValue, header};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::compression::GzipWriter;
use crate::{
    net::{
        kube_http::{ApiError, Body, Response, headers, reply},
        memory::Allowance,
    },
    util::error::describe,
};

/// How much input is taken at a time: enough to make each step worth its overhead, little enough to stay in cache.
pub const BATCH_BYTES: usize = 64 * 1024;
/// How much of a reply is prepared before its status is sent. Up to here, a failure can still be a proper error.
const MAX_HELD_BACK_BYTES: usize = 128 * 1024;
/// How much gzip is gathered for one chunk. A batch shrinks to a few KiB, which is not worth a system call.
const GZIP_CHUNK_BYTES: usize = 56 * 1024;

/// The memory of a merged reply: what is held back, the values that its items are checked against, its compression, and
/// the chunks that wait to be sent.
pub const REPLY_BYTES: usize = 1 << 20;
/// How much input is taken at a time when memory is short.
const MIN_BATCH_BYTES: usize = 8 * 1024;
/// The memory of a decompressor.
const INFLATE_BYTES: usize = 48 * 1024;

/// A member's body, decompressed into a buffer that the memory budget pays for.
pub struct DecodedBody {
    body: Body,
    gzip: Option<Decompress>,
    unread: Bytes,
    /// Whether the decompressor stopped for lack of room, and so may have more without further input.
    has_pending_output: bool,
    has_ended: bool,
    received_bytes: u64,
    /// Covers `other_bytes`, the buffer, and unless it is only looked at, one copy of what is in the buffer.
    allowance: Allowance,
    other_bytes: usize,
    is_only_looked_at: bool,
}

impl DecodedBody {
    pub fn new(response: Response, allowance: Allowance) -> Self {
        let is_gzip = headers::is_gzipped(response.headers());
        Self {
            body: response.into_body(),
            gzip: is_gzip.then(|| Decompress::new_gzip(15)),
            unread: Bytes::new(),
            has_pending_output: false,
            has_ended: false,
            received_bytes: 0,
            allowance,
            other_bytes: if is_gzip { INFLATE_BYTES } else { 0 },
            is_only_looked_at: false,
        }
    }

    /// Appends what has arrived to `buffer`, up to [`BATCH_BYTES`]. If nothing has, it waits for up to `stall_timeout`.
    /// Returns false at the end of the body.
    pub async fn fill(&mut self, buffer: &mut Vec<u8>, stall_timeout: Option<Duration>) -> Result<bool, ApiError> {
        let before = buffer.len();
        // A little gzip can hold a lot of work.
        tokio::task::coop::consume_budget().await;
        // The members of a merge share a task, which one endless item must not keep to itself.
        if before > BATCH_BYTES {
            tokio::task::yield_now().await;
        }
        while buffer.len() < before + BATCH_BYTES {
            let has_some = buffer.len() > before;
            if self.unread.is_empty() && !self.has_pending_output {
                let frame = match stall_timeout {
                    _ if self.has_ended => break,
                    _ if has_some => match self.body.frame().now_or_never() {
                        Some(frame) => frame,
                        None => break,
                    },
                    Some(limit) => {
                        let stalled = |_| ApiError::timeout(format!("its reply stalled for {limit:?}"));
                        timeout(limit, self.body.frame()).await.map_err(stalled)?
                    }
                    None => self.body.frame().await,
                };
                let broke_off = |error| ApiError::unavailable(format!("its reply broke off: {}", describe(&error)));
                match frame.transpose().map_err(broke_off)? {
                    Some(frame) => self.unread = frame.into_data().unwrap_or_default(),
                    None => self.has_ended = true,
                }
                self.received_bytes += self.unread.len() as u64;
                continue;
            }
            let available = if self.gzip.is_some() { BATCH_BYTES } else { self.unread.len() };
            let mut room = available.min(before + BATCH_BYTES - buffer.len());
            if self.allowance.try_cover(self.needed(buffer.len() + room)).is_err() {
                if has_some {
                    break;
                }
                room = room.min(MIN_BATCH_BYTES);
                self.allowance.cover(self.needed(buffer.len() + room)).await?;
            }
            self.decode(buffer, room)?;
        }
        self.allowance.account().mark_active();
        Ok(buffer.len() > before)
    }

    /// How much has been taken from the member, before decompression.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// Ends the member's stream, and frees its window and its decompressor.
    pub fn close(&mut self) {
        if self.gzip.take().is_some() {
            self.other_bytes -= INFLATE_BYTES;
        }
        self.body = Body::empty();
        self.unread = Bytes::new();
        self.has_pending_output = false;
    }

    /// Pays for no copy of the buffer, until [`prepare_to_copy`](Self::prepare_to_copy).
    pub fn only_look(&mut self) {
        self.is_only_looked_at = true;
    }

    /// Pays for a copy of a buffer of `length` bytes, if that was only looked at so far.
    pub async fn prepare_to_copy(&mut self, length: usize) -> Result<(), ApiError> {
        if std::mem::take(&mut self.is_only_looked_at) {
            self.allowance.cover(self.needed(length)).await?;
        }
        Ok(())
    }

    /// Whether a buffer of `length` bytes can be filled without waiting for memory.
    pub fn can_fill(&mut self, length: usize) -> bool {
        self.allowance.try_cover(self.needed(length + MIN_BATCH_BYTES)).is_ok()
    }

    /// Pays for `bytes` that were parsed from the body and are kept, beside a buffer of `length` bytes.
    pub async fn retain(&mut self, bytes: usize, length: usize) -> Result<(), ApiError> {
        self.other_bytes += bytes;
        Ok(self.allowance.cover(self.needed(length)).await?)
    }

    /// Hands over the memory of `length` bytes that were copied out of the buffer, and of one more copy of them.
    pub fn split_allowance(&mut self, length: usize) -> Allowance {
        self.allowance.split(2 * length)
    }

    /// Returns the memory that a buffer with room for `capacity` bytes does not need.
    pub fn shrink_to(&mut self, capacity: usize) {
        self.allowance.shrink_to(self.needed(capacity));
    }

    fn needed(&self, length: usize) -> usize {
        self.other_bytes + if self.is_only_looked_at { length } else { 2 * length }
    }

    /// Appends up to `room` bytes to `buffer`.
    fn decode(&mut self, buffer: &mut Vec<u8>, room: usize) -> Result<(), ApiError> {
        match &mut self.gzip {
            None => {
                buffer.extend_from_slice(&self.unread[..room]);
                self.unread.advance(room);
            }
            Some(gzip) => {
                let start = buffer.len();
                let (total_in, total_out) = (gzip.total_in(), gzip.total_out());
                buffer.resize(start + room, 0);
                let status = gzip.decompress(&self.unread, &mut buffer[start..], FlushDecompress::None);
                let written = (gzip.total_out() - total_out) as usize;
                buffer.truncate(start + written);
                self.unread.advance((gzip.total_in() - total_in) as usize);
                self.has_pending_output = written == room;
                // A body may be several gzip streams in a row.
                if status.map_err(|_| ApiError::bad_gateway("its reply is not valid gzip"))? == Status::StreamEnd {
                    *gzip = Decompress::new_gzip(15);
                }
            }
        }
        // A chunk counts against its stream's window until it is dropped.
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Ok(())
    }
}

/// A JSON reply made of `chunks`. An error after the status has gone out aborts the body, so that it cannot be taken
/// for a whole one.
pub async fn json_reply(
    chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + 'static,
    compresses: bool,
) -> Result<Response, ApiError> {
    let mut chunks = chunks.fuse().boxed();
    let mut held_back = Vec::new();
    let mut last = None;
    while last.is_none()
        && let Some(chunk) = chunks.try_next().await?
    {
        // A large chunk is not copied, since it carries its own share of the budget.
        if held_back.len() + chunk.len() > MAX_HELD_BACK_BYTES {
            last = Some(chunk);
        } else {
            held_back.extend_from_slice(&chunk);
        }
    }
    let chunks = stream::iter([Bytes::from(held_back)].into_iter().chain(last).map(Ok)).chain(chunks);
    let mut response = reply("application/json", if compresses { gzipped(chunks) } else { Body::from_stream(chunks) });
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    if compresses {
        response.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    Ok(response)
}

/// Compresses `chunks`. Those that are ready go out together, but none waits for the next.
fn gzipped(chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + 'static) -> Body {
    // In pieces, so that no compressed chunk is larger than what the reply has reserved.
    let pieces = chunks.map_ok(|mut chunk| {
        let next =
            move || (!chunk.is_empty()).then(|| Ok::<_, ApiError>(chunk.split_to(chunk.len().min(2 * BATCH_BYTES))));
        stream::iter(std::iter::from_fn(next))
    });
    let mut pieces = pieces.try_flatten().boxed();
    let mut writer = Some(GzipWriter::default());
    Body::from_stream(stream::poll_fn(move |cx| {
        let mut out = Vec::new();
        while out.len() < GZIP_CHUNK_BYTES
            && let Some(gzip) = &mut writer
        {
            match pieces.poll_next_unpin(cx)? {
                Poll::Ready(Some(piece)) => out.append(&mut gzip.write(&piece)),
                Poll::Ready(None) => {
                    out.append(&mut gzip.finish(&[]));
                    writer = None;
                }
                Poll::Pending if out.is_empty() => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        Poll::Ready((!out.is_empty()).then(|| Ok::<_, ApiError>(Bytes::from(out))))
    }))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{
        Compression,
        write::{GzDecoder, GzEncoder},
    };

    use super::*;

    #[tokio::test]
    async fn gzip_streams_in_a_row_are_all_read() {
        let mut body = Vec::new();
        for part in ["one", "", "two"] {
            let mut encoder = GzEncoder::new(&mut body, Compression::fast());
            encoder.write_all(part.as_bytes()).and_then(|()| encoder.try_finish()).unwrap();
        }
        let response = http::Response::builder().header(header::CONTENT_ENCODING, "gzip").body(body.into()).unwrap();
        let mut decoded = DecodedBody::new(response, Allowance::new(&crate::net::memory::unlimited(), 0));
        let mut buffer = Vec::new();
        while decoded.fill(&mut buffer, None).await.unwrap() {}
        assert_eq!(buffer, b"onetwo");
    }

    #[tokio::test]
    async fn ready_chunks_are_compressed_together_and_none_waits_for_the_next() {
        let mut random = fastrand::Rng::with_seed(1);
        let ready: Vec<u8> = (0..3 * GZIP_CHUNK_BYTES / 2).map(|_| random.u8(..128)).collect();
        let chunks: Vec<_> = ready.chunks(1000).map(Bytes::copy_from_slice).collect();
        let (sender, late) = tokio::sync::oneshot::channel();
        let mut body = gzipped(stream::iter(chunks).chain(stream::once(late.map(Result::unwrap))).map(Ok));
        let mut reader = GzDecoder::new(Vec::new());
        let mut count_ready = |reader: &mut GzDecoder<_>| {
            let chunks = std::iter::from_fn(|| body.frame().now_or_never()??.unwrap().into_data().ok());
            chunks.map(|chunk| reader.write_all(&chunk).and_then(|()| reader.flush()).unwrap()).count()
        };
        assert_eq!(count_ready(&mut reader), 2);
        assert!(*reader.get_ref() == ready);
        sender.send(Bytes::from("late")).unwrap();
        assert_eq!(count_ready(&mut reader), 1);
        assert!(reader.finish().unwrap() == [&ready[..], b"late"].concat());
    }
}
