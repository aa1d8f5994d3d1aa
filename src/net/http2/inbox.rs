//! What has arrived on a stream and is not read yet.
//!
//! `h2` keeps each frame as a slice of its read buffer, so one unread byte can hold on to 128 KiB. Frames are therefore
//! copied out: by their reader if that is prompt, and else by the connection's task.

use std::{
    collections::VecDeque,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use h2::RecvStream;

/// The size up to which frames are joined into one chunk.
const MAX_CHUNK_BYTES: usize = 32 << 10;

pub struct Inbox {
    stream: RecvStream,
    copied: VecDeque<Vec<u8>>,
    /// `h2` remembers only whoever polled last, so the connection's task polls in the reader's name.
    reader: Waker,
}

impl Inbox {
    pub fn new(stream: RecvStream) -> Self {
        Self { stream, copied: VecDeque::new(), reader: Waker::noop().clone() }
    }

    pub fn is_end_stream(&self) -> bool {
        self.copied.is_empty() && self.stream.is_end_stream()
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, h2::Error>>> {
        self.reader.clone_from(cx.waker());
        if self.copied.is_empty() {
            ready!(self.poll_copy(cx)).transpose()?;
            self.copy_while(|inbox| inbox.copied.len() == 1 && inbox.copied[0].len() < MAX_CHUNK_BYTES);
        }
        Poll::Ready(self.copied.pop_front().map(|chunk| Ok(chunk.into())))
    }

    /// Copies every frame that waits in `h2`.
    pub fn copy_all(&mut self) {
        self.copy_while(|_| true);
    }

    /// An end or an error is left for the reader, to whom `h2` repeats it.
    fn copy_while(&mut self, wanted: impl Fn(&Self) -> bool) {
        while wanted(self) && self.stream.flow_control().used_capacity() > 0 {
            let reader = self.reader.clone();
            let Poll::Ready(Some(Ok(()))) = self.poll_copy(&mut Context::from_waker(&reader)) else { return };
        }
    }

    fn poll_copy(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<(), h2::Error>>> {
        let Some(frame) = ready!(self.stream.poll_data(cx)?) else { return Poll::Ready(None) };
        match self.copied.back_mut() {
            Some(last) if last.len() + frame.len() <= MAX_CHUNK_BYTES => last.extend_from_slice(&frame),
            _ => {
                // With room for the frames that wait behind it, since a chunk that grows is copied again. Spare room is
                // not charged to the budget, so there is none unless another frame of this size would fit.
                let arrived = self.stream.flow_control().used_capacity().min(MAX_CHUNK_BYTES);
                let capacity = if 2 * frame.len() <= MAX_CHUNK_BYTES { arrived } else { frame.len() };
                self.copied.push_back_mut(Vec::with_capacity(capacity)).extend_from_slice(&frame);
            }
        }
        Poll::Ready(Some(self.stream.flow_control().release_capacity(frame.len())))
    }
}
