//! Bodies and chunks that keep something alive until they have been sent.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::memory::Reservation;

/// A body or a chunk, with a guard that is dropped along with it.
pub struct Guarded<T, G> {
    inner: T,
    _guard: G,
}

impl<T, G> Guarded<T, G> {
    pub fn new(inner: T, guard: G) -> Self {
        Self { inner, _guard: guard }
    }
}

/// A reply's body that holds a reservation until its last chunk has been sent, and marks its account active while the caller reads.
pub struct Metered<B> {
    body: B,
    memory: Arc<Reservation>,
    has_yielded: bool,
}

impl<B> Metered<B> {
    pub fn new(body: B, memory: Reservation) -> Self {
        Self { body, memory: Arc::new(memory), has_yielded: false }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Metered<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        // Being asked for the next frame shows that the last one was taken.
        if self.has_yielded {
            self.memory.account().mark_active();
        }
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        self.has_yielded = frame.is_ready();
        // The body is dropped as soon as its last chunk is queued, however long that then waits for the caller.
        frame.map_ok(|frame| frame.map_data(|chunk| guarded(chunk, self.memory.clone())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// `data`, with a `guard` that lasts until the last copy has been written to a socket or dropped.
pub fn guarded(data: impl AsRef<[u8]> + Send + 'static, guard: impl Send + 'static) -> Bytes {
    Bytes::from_owner(Guarded::new(data, guard))
}

impl<T: AsRef<[u8]>, G> AsRef<[u8]> for Guarded<T, G> {
    fn as_ref(&self) -> &[u8] {
        self.inner.as_ref()
    }
}

impl<T: Body + Unpin, G: Unpin> Body for Guarded<T, G> {
    type Data = T::Data;
    type Error = T::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<T::Data>, T::Error>>> {
        Pin::new(&mut self.inner).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
