//! What the fuzz targets share: a reference reading of JSON, and bodies that arrive in pieces.

pub mod model;
mod tree;

use std::{
    convert::Infallible,
    pin::pin,
    sync::LazyLock,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use flagship::fuzzing::Body;
use tokio::runtime::{Builder, Runtime};
pub use tree::Tree;

/// A body that yields `input` in pieces of up to `size` bytes. Each is followed by a pause, since readers join the
/// pieces that are ready.
pub fn trickle(input: &[u8], size: usize) -> Body {
    let mut rest = Bytes::copy_from_slice(input);
    let mut polls = 0usize;
    Body::from_stream(futures::stream::poll_fn(move |_| {
        polls += 1;
        if polls.is_multiple_of(2) {
            return Poll::Pending;
        }
        let piece = rest.split_to(rest.len().min(size - polls / 2 * 7 % size.div_ceil(2)));
        Poll::Ready((!piece.is_empty()).then_some(Ok::<_, Infallible>(piece)))
    }))
}

/// Polls until done. The runtime is there only so that timeouts can be set.
pub fn finish<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    let _context = RUNTIME.enter();
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}
