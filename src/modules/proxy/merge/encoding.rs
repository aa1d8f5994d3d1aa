//! Bodies in and out of a merge: gzip on either side, in steps of bounded size.

use std::{io::Write, time::Duration};

use bytes::{Buf, Bytes};
use flate2::{Compression, Decompress, FlushDecompress, Status, write::GzEncoder};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use http::{HeaderValue, header};
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::{
    net::kube_http::{ApiError, Body, Response, reply},
    util::error::describe,
};

/// How much input is taken at a time: enough to make each step worth its overhead, little enough to stay in cache.
pub const BATCH_BYTES: usize = 64 * 1024;
/// How much of a reply is prepared before its status is sent. Up to here, a failure can still be a proper error.
const MAX_HELD_BACK_BYTES: usize = 128 * 1024;

/// A member's body, decompressed.
pub struct DecodedBody {
    body: Body,
    gzip: Option<Decompress>,
    unread: Bytes,
    has_ended: bool,
}

impl DecodedBody {
    pub fn new(response: Response) -> Self {
        let is_gzip = response.headers().get(header::CONTENT_ENCODING).is_some_and(|coding| coding == "gzip");
        let gzip = is_gzip.then(|| Decompress::new_gzip(15));
        Self { body: response.into_body(), gzip, unread: Bytes::new(), has_ended: false }
    }

    /// Appends what has arrived to `buffer`, until that is `enough` bytes. If nothing has, it waits for up to
    /// `stall_timeout`. Returns false at the end of the body.
    pub async fn fill(
        &mut self,
        buffer: &mut Vec<u8>,
        enough: usize,
        stall_timeout: Option<Duration>,
    ) -> Result<bool, ApiError> {
        let before = buffer.len();
        // A little gzip can hold a lot of work.
        tokio::task::coop::consume_budget().await;
        // The members of a merge share a task, which one endless item must not keep to itself.
        if before > BATCH_BYTES {
            tokio::task::yield_now().await;
        }
        while buffer.len() - before < enough {
            if self.decode(buffer)? {
                continue;
            }
            let frame = match (self.has_ended, stall_timeout) {
                (true, _) => break,
                _ if buffer.len() > before => match self.body.frame().now_or_never() {
                    Some(frame) => frame,
                    None => break,
                },
                (_, Some(limit)) => {
                    let stalled = |_| ApiError::timeout(format!("its reply stalled for {limit:?}"));
                    timeout(limit, self.body.frame()).await.map_err(stalled)?
                }
                (_, None) => self.body.frame().await,
            };
            let broke_off = |error| ApiError::unavailable(format!("its reply broke off: {}", describe(&error)));
            match frame.transpose().map_err(broke_off)? {
                Some(frame) => self.unread = frame.into_data().unwrap_or_default(),
                None => self.has_ended = true,
            }
        }
        Ok(buffer.len() > before)
    }

    /// Moves the unread bytes to `buffer`, decompressed. Returns whether there was anything to decode.
    fn decode(&mut self, buffer: &mut Vec<u8>) -> Result<bool, ApiError> {
        let Some(gzip) = &mut self.gzip else {
            let unread = std::mem::take(&mut self.unread);
            buffer.extend_from_slice(&unread);
            return Ok(!unread.is_empty());
        };
        let taken = gzip.total_in();
        let before = buffer.len();
        buffer.reserve(BATCH_BYTES);
        let status = (gzip.decompress_vec(&self.unread, buffer, FlushDecompress::None))
            .map_err(|_| ApiError::bad_gateway("its reply is not valid gzip"))?;
        let taken = (gzip.total_in() - taken) as usize;
        self.unread.advance(taken);
        // A body may be several gzip streams in a row.
        if status == Status::StreamEnd {
            *gzip = Decompress::new_gzip(15);
        }
        Ok(buffer.len() > before || taken > 0)
    }
}

/// A JSON reply made of `chunks`. An error after the status has gone out aborts the body, so that it cannot be taken
/// for a whole one.
pub async fn json_reply(
    chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + 'static,
    compresses: bool,
) -> Result<Response, ApiError> {
    let mut chunks = chunks.fuse().boxed();
    let mut first = Vec::new();
    while first.len() < MAX_HELD_BACK_BYTES
        && let Some(chunk) = chunks.try_next().await?
    {
        first.extend_from_slice(&chunk);
    }
    let chunks = stream::once(async { Ok(Bytes::from(first)) }).chain(chunks);
    let mut response = reply("application/json", if compresses { gzipped(chunks) } else { Body::from_stream(chunks) });
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    if compresses {
        response.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    Ok(response)
}

fn gzipped(chunks: impl Stream<Item = Result<Bytes, ApiError>> + Send + 'static) -> Body {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    let compressed = chunks.map(Some).chain(stream::once(async { None })).map(move |chunk| {
        match chunk {
            Some(chunk) => encoder.write_all(&chunk.map_err(std::io::Error::other)?)?,
            None => encoder.try_finish()?,
        }
        std::io::Result::Ok(Bytes::from(std::mem::take(encoder.get_mut())))
    });
    Body::from_stream(compressed.try_filter(|chunk| std::future::ready(!chunk.is_empty())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn gzip_streams_in_a_row_are_all_read() {
        let mut body = Vec::new();
        for part in ["one", "", "two"] {
            let mut encoder = GzEncoder::new(&mut body, Compression::fast());
            encoder.write_all(part.as_bytes()).and_then(|()| encoder.try_finish()).unwrap();
        }
        let response = http::Response::builder().header(header::CONTENT_ENCODING, "gzip").body(body.into()).unwrap();
        let mut decoded = DecodedBody::new(response);
        let mut buffer = Vec::new();
        while decoded.fill(&mut buffer, BATCH_BYTES, None).await.unwrap() {}
        assert_eq!(buffer, b"onetwo");
    }
}
