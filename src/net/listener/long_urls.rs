//! Telling a client that its URL is too long.
//!
//! The `http` crate holds no URL above 64 KiB, so hyper refuses one before any handler runs. Over HTTP/1.1 it sends an
//! empty 414. Over HTTP/2 it resets the stream, which Go's clients take as a reason to try again for minutes. This
//! layer puts an explanation in the place of either.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::StatusCode;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::{
    http2::frame::{self, END_HEADERS, END_STREAM, FrameHeader, HEADER_BYTES, HEADERS, PROTOCOL_ERROR, RST_STREAM},
    kube_http::{ApiError, headers::warning},
};

/// It has to stay under 120 bytes, for [`http2_refusal`].
const MESSAGE: &str = "the URL is longer than 64 KiB; shorten its selectors, or split the request";
const MAX_URL_BYTES: usize = (64 << 10) - 2;
/// The least that such a URL takes on the wire, where HPACK has at best 5 bits for a character.
const MIN_COMPRESSED_BYTES: usize = MAX_URL_BYTES * 5 / 8;
const RESET_BYTES: usize = HEADER_BYTES + PROTOCOL_ERROR.len();

/// A server's connection that explains hyper's refusals of long URLs.
pub struct ExplainLongUrls<T> {
    io: T,
    output: Output,
    /// What was read since the last write over HTTP/1.1, or since the last refusal over HTTP/2.
    bytes_read: usize,
    /// What is left to send of an explanation.
    unsent: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Output {
    /// Nothing has been written yet.
    Unknown,
    Http1,
    Http2(Framing),
}

/// Where in a frame the output stands.
#[derive(Clone, Copy, Default)]
struct Framing {
    header: [u8; HEADER_BYTES],
    header_length: usize,
    payload_left: usize,
}

impl Framing {
    /// Moves over `bytes`. If `stops_at_reset`, it goes only up to the first reset for a protocol error, and returns
    /// its offset and its stream.
    fn advance(&mut self, bytes: &[u8], stops_at_reset: bool) -> Option<(usize, u32)> {
        let mut at = 0;
        loop {
            let skipped = self.payload_left.min(bytes.len() - at);
            self.payload_left -= skipped;
            at += skipped;
            let rest = &bytes[at..];
            if rest.is_empty() {
                return None;
            }
            if stops_at_reset
                && self.header_length == 0
                && let Some((header, payload)) = rest.split_first_chunk()
                && let FrameHeader { kind: RST_STREAM, stream, .. } = FrameHeader::parse(header)
                && payload.starts_with(&PROTOCOL_ERROR)
            {
                return Some((at, stream));
            }
            let piece = &rest[..rest.len().min(HEADER_BYTES - self.header_length)];
            self.header[self.header_length..][..piece.len()].copy_from_slice(piece);
            self.header_length = (self.header_length + piece.len()) % HEADER_BYTES;
            at += piece.len();
            if self.header_length == 0 {
                self.payload_left = FrameHeader::parse(&self.header).length;
            }
        }
    }
}

fn is_empty_414(output: &[u8]) -> bool {
    output.starts_with(b"HTTP/1.1 414 ")
        && str::from_utf8(output).is_ok_and(|head| head.contains("content-length: 0\r\n") && head.ends_with("\r\n\r\n"))
}

fn http1_refusal() -> Vec<u8> {
    let error = ApiError {
        code: StatusCode::URI_TOO_LONG,
        reason: "RequestURITooLong".to_owned(),
        ..ApiError::bad_request(MESSAGE)
    };
    let status = error.to_status().to_string();
    let head = "HTTP/1.1 414 URI Too Long\r\nconnection: close\r\ncontent-type: application/json";
    format!("{head}\r\ncontent-length: {}\r\n\r\n{status}", status.len()).into_bytes()
}

/// A 414 with a `Warning`. It has no body and adds nothing to HPACK's table, since `h2` keeps count of both.
fn http2_refusal(stream: u32) -> Vec<u8> {
    let warning = warning(MESSAGE);
    let fields = [b"\x08\x03414\x00\x07warning", &[warning.len() as u8][..], warning.as_bytes()].concat();
    frame::encode(HEADERS, END_HEADERS | END_STREAM, stream, &fields)
}

impl<T: AsyncWrite + Unpin> ExplainLongUrls<T> {
    pub fn new(io: T) -> Self {
        Self { io, output: Output::Unknown, bytes_read: 0, unsent: Vec::new() }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => drop(self.unsent.drain(..sent)),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Takes `length` bytes of hyper's, and sends `explanation` for them.
    fn replace(&mut self, length: usize, explanation: Vec<u8>) -> Poll<io::Result<usize>> {
        self.unsent = explanation;
        self.bytes_read = 0;
        Poll::Ready(Ok(length))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ExplainLongUrls<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        self.bytes_read = self.bytes_read.saturating_add(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ExplainLongUrls<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        ready!(this.poll_send(cx))?;
        // hyper puts heads and small frames first.
        let first: &[u8] = slices.first().map_or(&[], |first| first);
        let mut framing = match this.output {
            Output::Http2(framing) => framing,
            Output::Unknown if !first.starts_with(b"HTTP/") => Framing::default(),
            _ => {
                this.output = Output::Http1;
                if std::mem::take(&mut this.bytes_read) > MAX_URL_BYTES && is_empty_414(first) {
                    return this.replace(first.len(), http1_refusal());
                }
                return Pin::new(&mut this.io).poll_write_vectored(cx, slices);
            }
        };
        let reset = (this.bytes_read >= MIN_COMPRESSED_BYTES).then(|| { framing }.advance(first, true)).flatten();
        let written = match reset {
            Some((0, stream)) => return this.replace(RESET_BYTES, http2_refusal(stream)),
            Some((offset, _)) => ready!(Pin::new(&mut this.io).poll_write(cx, &first[..offset]))?,
            None => ready!(Pin::new(&mut this.io).poll_write_vectored(cx, slices))?,
        };
        let mut left = written;
        for slice in slices {
            let length = left.min(slice.len());
            framing.advance(&slice[..length], false);
            left -= length;
        }
        this.output = Output::Http2(framing);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::util::seeded())]

    #[test]
    fn wherever_writes_are_cut_only_a_real_reset_is_replaced(cut in 0..31usize, has_read_much: bool) {
        use futures::FutureExt;
        use tokio::io::AsyncWriteExt;

        let reset = frame::encode(RST_STREAM, 0, 3, &PROTOCOL_ERROR);
        let before = [frame::encode(frame::SETTINGS, 0, 0, &[]), frame::encode(frame::DATA, 0, 1, &reset)].concat();
        let mut connection = ExplainLongUrls::new(Vec::new());
        connection.bytes_read = if has_read_much { MAX_URL_BYTES } else { 100 };
        for piece in [&before[..cut], &[&before[cut..], &reset, &before].concat()] {
            connection.write_all(piece).now_or_never().unwrap().unwrap();
        }
        let middle = if has_read_much { http2_refusal(3) } else { reset };
        proptest::prop_assert_eq!(connection.io, [&before[..], &middle, &before].concat());
    }
}
