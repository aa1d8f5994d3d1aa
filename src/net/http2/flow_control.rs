//! A flow-control window for each stream, which `h2` does not offer: it has one size for a whole connection.
//!
//! This layer sits between `h2` and the socket. `h2` believes that every window is huge. The server is told instead
//! that they start at [`INITIAL_WINDOW`], and then gets only the credit that each stream's reader grants. Only frame
//! headers are read, and the window of the connection as a whole stays with `h2`.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::frame::{
    CONTINUATION, DATA, END_HEADERS, FrameHeader, HEADER_BYTES, HEADERS, PADDED, PREFACE_BYTES, SETTINGS,
    SETTINGS_INITIAL_WINDOW_SIZE, WINDOW_UPDATE,
};

/// What a server may send on a stream before it is granted more.
pub const INITIAL_WINDOW: usize = 4 << 10;
/// How much output is taken from `h2` before the socket must take some.
const MAX_UNSENT_BYTES: usize = 64 << 10;
/// The capacity that an empty output buffer keeps, since most connections are idle.
const IDLE_BUFFER_BYTES: usize = 4 << 10;

/// The credit of one connection's open streams.
#[derive(Clone, Default)]
pub struct Credits(Arc<Mutex<CreditState>>);

#[derive(Default)]
struct CreditState {
    /// How much the server may still send on each stream.
    left: HashMap<u32, usize>,
    /// The grants that the server has not been sent.
    unsent: HashMap<u32, usize>,
    connection_task: Option<Waker>,
    /// The stream of each DATA frame since these were last taken.
    arrivals: Vec<u32>,
}

/// A stream's entry in [`Credits`], which lasts until this is dropped.
pub struct Registration {
    credits: Credits,
    stream: u32,
}

impl Credits {
    pub fn register(&self, stream: u32) -> Registration {
        self.0.lock().left.insert(stream, INITIAL_WINDOW);
        Registration { credits: self.clone(), stream }
    }

    /// Lets the server send `bytes` more on a stream, if that is still open.
    pub fn grant(&self, stream: u32, bytes: usize) {
        let mut state = self.0.lock();
        let Some(left) = state.left.get_mut(&stream).filter(|_| bytes > 0) else { return };
        *left += bytes;
        *state.unsent.entry(stream).or_default() += bytes;
        if let Some(task) = state.connection_task.take() {
            task.wake();
        }
    }

    /// How many DATA frames have arrived since [`take_arrivals`](Self::take_arrivals).
    pub fn arrival_count(&self) -> usize {
        self.0.lock().arrivals.len()
    }

    /// The streams on which those frames have arrived.
    pub fn take_arrivals(&self) -> Vec<u32> {
        let mut streams = std::mem::take(&mut self.0.lock().arrivals);
        streams.dedup();
        streams
    }

    fn debit(&self, stream: u32, bytes: usize) -> io::Result<()> {
        // `h2` discards what comes for a stream that is closed.
        let CreditState { left, arrivals, .. } = &mut *self.0.lock();
        if let Some(left) = left.get_mut(&stream) {
            arrivals.push(stream);
            *left = left.checked_sub(bytes).ok_or_else(|| io::Error::other("the server ignores flow control"))?;
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut state = self.credits.0.lock();
        state.left.remove(&self.stream);
        state.unsent.remove(&self.stream);
    }
}

/// Follows the server's frames as they arrive in pieces.
#[derive(Default)]
struct Inbound {
    header: [u8; HEADER_BYTES],
    header_length: usize,
    payload_left: usize,
    /// The stream of a DATA frame whose next byte is the length of its padding.
    padded_stream: Option<u32>,
}

impl Inbound {
    fn scan(&mut self, mut input: &[u8], credits: &Credits) -> io::Result<()> {
        while let Some(&first) = input.first() {
            // No reader sees padding, so none would grant it again.
            if let Some(stream) = self.padded_stream.take() {
                credits.grant(stream, usize::from(first) + 1);
            }
            if self.payload_left > 0 {
                let skipped = self.payload_left.min(input.len());
                self.payload_left -= skipped;
                input = &input[skipped..];
                continue;
            }
            let (piece, rest) = input.split_at(input.len().min(HEADER_BYTES - self.header_length));
            self.header[self.header_length..][..piece.len()].copy_from_slice(piece);
            self.header_length = (self.header_length + piece.len()) % HEADER_BYTES;
            input = rest;
            if self.header_length == 0 {
                let FrameHeader { length, kind, flags, stream } = FrameHeader::parse(&self.header);
                self.payload_left = length;
                if kind == DATA && length > 0 {
                    credits.debit(stream, length)?;
                    self.padded_stream = (flags & PADDED != 0).then_some(stream);
                }
            }
        }
        Ok(())
    }
}

/// `h2`'s output, edited frame by frame.
struct Outbound {
    /// Bytes for the socket up to `ready`, and then the start of a frame that `h2` has yet to finish.
    buffer: Vec<u8>,
    ready: usize,
    preface_left: usize,
    /// The highest stream that the server knows of. A grant for a later one would be a protocol error.
    last_opened: u32,
    /// Whether a block of headers is unfinished, which no other frame may interrupt.
    is_in_headers: bool,
}

impl Outbound {
    fn new() -> Self {
        Self { buffer: Vec::new(), ready: 0, preface_left: PREFACE_BYTES, last_opened: 0, is_in_headers: false }
    }

    fn push(&mut self, data: &[u8]) {
        self.buffer.extend_from_slice(data);
        let preface = self.preface_left.min(data.len());
        self.preface_left -= preface;
        self.ready += preface;
        while let Some(header) = self.buffer[self.ready..].first_chunk().map(FrameHeader::parse)
            && let end = self.ready + HEADER_BYTES + header.length
            && let Some(payload) = self.buffer.get_mut(self.ready + HEADER_BYTES..end)
        {
            match header.kind {
                WINDOW_UPDATE if header.stream != 0 => {
                    self.buffer.drain(self.ready..end);
                    continue;
                }
                SETTINGS => {
                    for setting in
                        payload.chunks_exact_mut(6).filter(|entry| entry[..2] == SETTINGS_INITIAL_WINDOW_SIZE)
                    {
                        setting[2..].copy_from_slice(&(INITIAL_WINDOW as u32).to_be_bytes());
                    }
                }
                HEADERS | CONTINUATION => {
                    self.last_opened = self.last_opened.max(header.stream);
                    self.is_in_headers = header.flags & END_HEADERS == 0;
                }
                _ => {}
            }
            self.ready = end;
        }
    }

    /// Adds the grants that may be sent now.
    fn add_grants(&mut self, unsent: &mut HashMap<u32, usize>) {
        if self.is_in_headers || self.ready < self.buffer.len() {
            return;
        }
        for (stream, bytes) in unsent.extract_if(|&stream, _| stream <= self.last_opened) {
            self.buffer.extend_from_slice(&[0, 0, 4, WINDOW_UPDATE, 0]);
            self.buffer.extend_from_slice(&stream.to_be_bytes());
            self.buffer.extend_from_slice(&(bytes as u32).to_be_bytes());
        }
        self.ready = self.buffer.len();
    }
}

/// A client's connection, on which streams have the windows that [`Credits`] gives them.
pub struct FlowControlled<T> {
    io: T,
    credits: Credits,
    inbound: Inbound,
    outbound: Outbound,
}

impl<T: AsyncWrite + Unpin> FlowControlled<T> {
    pub fn new(io: T, credits: &Credits) -> Self {
        Self { io, credits: credits.clone(), inbound: Inbound::default(), outbound: Outbound::new() }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Outbound { buffer, ready, .. } = &mut self.outbound;
        while *ready > 0 {
            let sent = ready!(Pin::new(&mut self.io).poll_write(cx, &buffer[..*ready]))?;
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            buffer.drain(..sent);
            *ready -= sent;
        }
        buffer.shrink_to(IDLE_BUFFER_BYTES);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for FlowControlled<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        let before = buffer.filled().len();
        ready!(Pin::new(&mut this.io).poll_read(cx, buffer))?;
        let scanned = this.inbound.scan(&buffer.filled()[before..], &this.credits);
        Poll::Ready(scanned.inspect_err(|_| buffer.set_filled(before)))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for FlowControlled<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.outbound.ready >= MAX_UNSENT_BYTES {
            ready!(self.poll_send(cx))?;
        }
        self.outbound.push(data);
        Poll::Ready(Ok(data.len()))
    }

    /// `h2` flushes whenever its task runs, so a grant only has to wake that.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        if this.outbound.ready >= MAX_UNSENT_BYTES {
            ready!(this.poll_send(cx))?;
        }
        {
            let mut state = this.credits.0.lock();
            state.connection_task = Some(cx.waker().clone());
            this.outbound.add_grants(&mut state.unsent);
        }
        ready!(this.poll_send(cx))?;
        Pin::new(&mut this.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{super::frame::encode as frame, *};

    #[test]
    fn a_grant_waits_until_its_streams_headers_are_whole() {
        let mut outbound = Outbound::new();
        let mut unsent = HashMap::from([(1, 7)]);
        let last = frame(CONTINUATION, END_HEADERS, 1, b"b");
        for piece in [&[0; PREFACE_BYTES][..], &frame(HEADERS, 0, 1, b"a"), &last[..4], &last[4..]] {
            assert_eq!(unsent.len(), 1);
            outbound.push(piece);
            outbound.add_grants(&mut unsent);
        }
        assert!(outbound.buffer.ends_with(&[last, frame(WINDOW_UPDATE, 0, 1, &[0, 0, 0, 7])].concat()));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn however_output_is_cut_only_the_windows_of_streams_change(cut in 1..80usize) {
            let settings = |window: u32| {
                frame(SETTINGS, 0, 0, &[&[0, 2, 0, 0, 0, 0, 0, 4][..], &window.to_be_bytes()].concat())
            };
            let update = |stream| frame(WINDOW_UPDATE, 0, stream, &[0, 0, 1, 0]);
            let data = frame(DATA, 0, 1, &update(1));
            let preface = vec![b'P'; PREFACE_BYTES];
            let mut outbound = Outbound::new();
            for piece in [preface.clone(), settings(1 << 30), update(0), update(1), data.clone()].concat().chunks(cut) {
                outbound.push(piece);
            }
            let expected = [preface, settings(INITIAL_WINDOW as u32), update(0), data].concat();
            prop_assert_eq!(&outbound.buffer[..outbound.ready], expected);
        }

        #[test]
        fn however_input_is_cut_a_server_may_send_exactly_its_credit(cut in 1..5000usize, excess in 0..2usize) {
            let credits = Credits::default();
            let _open = credits.register(1);
            credits.grant(1, 100);
            let input = [
                frame(HEADERS, END_HEADERS, 1, &[0; 5000]),
                frame(DATA, PADDED, 1, &[&[9][..], &[0; 59]].concat()),
                frame(DATA, 0, 3, &[0; 5000]),
                frame(DATA, 0, 1, &vec![0; INITIAL_WINDOW + 50 + excess]),
            ];
            let mut inbound = Inbound::default();
            let outcome = input.concat().chunks(cut).try_for_each(|piece| inbound.scan(piece, &credits));
            prop_assert_eq!(outcome.is_ok(), excess == 0);
        }
    }
}
