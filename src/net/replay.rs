//! A request's body that can be sent again, for when a server turns out not to have processed the request.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;

use super::{
    kube_http::Body,
    memory::{Account, Allowance},
};

/// The longest body that is kept, which is more than an API server takes.
const MAX_KEPT_BYTES: usize = 4 << 20;
/// What is kept at the cost of the request's own state, so that usual writes are replayed even when memory is short.
const PREPAID_BYTES: usize = 8 << 10;
const CHUNK_OVERHEAD_BYTES: usize = 64;

/// Keeps what has been read of a body, until this is dropped. The body still streams, and is never waited for.
pub struct Replayable(Option<Arc<Mutex<Recording>>>);

struct Recording {
    source: Body,
    has_ended: bool,
    /// The chunks that the latest attempt has sent. `None` once some are missing.
    sent: Option<Vec<Bytes>>,
    /// The chunks of earlier attempts that the latest has yet to send, last first.
    unsent: Vec<Bytes>,
    kept_bytes: usize,
    /// `None` for flagship's own requests, whose bodies are in memory anyway.
    allowance: Option<Allowance>,
    attempts: usize,
}

impl Replayable {
    pub fn new(source: Body, account: Option<&Account>) -> Self {
        if source.is_end_stream() {
            return Self(None);
        }
        Self(Some(Arc::new(Mutex::new(Recording {
            source,
            has_ended: false,
            sent: Some(Vec::new()),
            unsent: Vec::new(),
            kept_bytes: 0,
            allowance: account.map(|account| Allowance::new(account, PREPAID_BYTES)),
            attempts: 0,
        }))))
    }

    /// The body from its start, unless it was too large to keep or broke off. Earlier attempts get no more of it.
    pub fn attempt(&self) -> Option<Body> {
        let Some(shared) = &self.0 else { return Some(Body::empty()) };
        let recording = &mut *shared.lock();
        recording.unsent.extend(recording.sent.as_mut()?.drain(..).rev());
        recording.attempts += 1;
        Some(Body::new(Attempt { recording: shared.clone(), number: recording.attempts }))
    }
}

impl Drop for Replayable {
    fn drop(&mut self) {
        if let Some(recording) = &self.0 {
            recording.lock().forget();
        }
    }
}

impl Recording {
    fn keep(&mut self, chunk: &Bytes) {
        let Some(sent) = &mut self.sent else { return };
        self.kept_bytes += chunk.len() + CHUNK_OVERHEAD_BYTES;
        if self.kept_bytes > MAX_KEPT_BYTES
            || self.allowance.as_mut().is_some_and(|allowance| allowance.try_cover(self.kept_bytes).is_err())
        {
            return self.forget();
        }
        // A copy, since a chunk may be a small slice of a large buffer.
        sent.push(Bytes::copy_from_slice(chunk));
    }

    fn forget(&mut self) {
        self.sent = None;
        if self.unsent.is_empty() {
            self.allowance = None;
        }
    }
}

struct Attempt {
    recording: Arc<Mutex<Recording>>,
    number: usize,
}

impl hyper::body::Body for Attempt {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let recording = &mut *self.recording.lock();
        // Its task is being aborted.
        if self.number != recording.attempts {
            return Poll::Pending;
        }
        if let Some(chunk) = recording.unsent.pop() {
            if let Some(sent) = &mut recording.sent {
                sent.push(chunk.clone());
            }
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        if recording.has_ended {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut recording.source).poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            Some(Ok(Some(chunk))) => recording.keep(chunk),
            Some(Ok(None)) => {}
            Some(Err(_)) => recording.forget(),
            None => recording.has_ended = true,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let recording = self.recording.lock();
        self.number == recording.attempts
            && recording.unsent.is_empty()
            && (recording.has_ended || recording.source.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let recording = self.recording.lock();
        let unsent: usize = recording.unsent.iter().map(Bytes::len).sum();
        let rest = recording.source.size_hint().exact();
        rest.map_or_else(SizeHint::default, |rest| SizeHint::with_exact(rest + unsent as u64))
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, stream};
    use http_body_util::BodyExt;
    use proptest::prelude::*;

    use super::*;

    fn body(chunks: Vec<std::io::Result<Vec<u8>>>) -> Replayable {
        Replayable::new(Body::from_stream(stream::iter(chunks)), None)
    }

    fn read(body: Body) -> Option<Bytes> {
        Some(body.collect().now_or_never()?.ok()?.to_bytes())
    }

    #[test]
    fn a_body_that_is_too_large_or_broken_is_sent_once() {
        let large = body(vec![Ok(vec![0; MAX_KEPT_BYTES]), Ok(vec![1])]);
        assert_eq!(read(large.attempt().unwrap()).unwrap().len(), MAX_KEPT_BYTES + 1);
        let broken = body(vec![Ok(vec![1]), Err(std::io::ErrorKind::Other.into())]);
        assert_eq!(read(broken.attempt().unwrap()), None);
        assert!(large.attempt().is_none() && broken.attempt().is_none());
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn wherever_earlier_attempts_stopped_the_last_has_the_whole_body(
            chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..4), 0..5),
            stops in prop::collection::vec(0..7usize, 0..4),
        ) {
            let replayable = body(chunks.iter().cloned().map(Ok).collect());
            let mut abandoned = Vec::new();
            for stop in stops {
                let mut attempt = replayable.attempt().unwrap();
                for _ in 0..stop {
                    drop(attempt.frame().now_or_never());
                }
                abandoned.push(attempt);
            }
            let last = replayable.attempt().unwrap();
            drop(replayable);
            prop_assert!(abandoned.into_iter().all(|attempt| read(attempt).is_none()));
            prop_assert_eq!(read(last).unwrap(), chunks.concat());
        }
    }
}
