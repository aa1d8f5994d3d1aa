//! Input: what a client of the Redis proxy, or Redis, sends.

#![no_main]

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use flagship::fuzzing::redis::{Frames, array, bulk, encode_bulk, first_words};
use flagship_fuzz::finish;
use tokio::io::{AsyncRead, ReadBuf};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = frames(input, usize::MAX);
    assert!(input.starts_with(&whole.concat()), "frames are passed on byte for byte");
    for size in [1, 7] {
        assert_eq!(frames(input, size), whole);
    }
    for frame in &whole {
        assert_eq!(frames(frame, usize::MAX), std::slice::from_ref(frame), "a frame's end depends on nothing after it");
        assert!(first_words(frame).concat().len() < frame.len());
        assert!(bulk(frame).is_none_or(|(_, rest)| rest.is_empty()));
    }

    // No content can pass for the end of its frame.
    let (first, second) = input.split_at(input.len() / 2);
    let sent = [array(b'*', &[first, second]), encode_bulk(input)];
    assert_eq!(frames(&sent.concat(), 5), sent);
    assert_eq!(first_words(&sent[0]), [first, second]);
    assert_eq!(bulk(&sent[1]), Some((input, &[][..])));
});

/// The frames before the first error, when `input` arrives in pieces of `size` bytes.
fn frames(input: &[u8], size: usize) -> Vec<Bytes> {
    let mut frames = Frames::new(Pieces { rest: input, size });
    std::iter::from_fn(|| finish(frames.next()).ok()).collect()
}

struct Pieces<'a> {
    rest: &'a [u8],
    size: usize,
}

impl AsyncRead for Pieces<'_> {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (piece, rest) = self.rest.split_at(self.size.min(self.rest.len()).min(buffer.remaining()));
        buffer.put_slice(piece);
        self.rest = rest;
        Poll::Ready(Ok(()))
    }
}
