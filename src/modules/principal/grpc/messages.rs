//! The messages that an agent streams, read and decompressed within its share of the memory budget.
//!
//! tonic's own reader would inflate a message in one step, and keep a buffer as large as the largest for as long as the
//! call lasts.

use std::{io::Read, sync::Arc};

use bytes::{Buf, Bytes};
use flate2::bufread::MultiGzDecoder;
use futures::{FutureExt, StreamExt, TryStreamExt, stream, stream::BoxStream};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::Message;
use tonic::{Status, body::Body};

use crate::{
    link::{argocd::live::MAX_PAYLOAD_BYTES, proto::eventstreamapi::Event},
    net::{
        body::guarded,
        kube_http::protobuf,
        memory::{Account, Allowance, Class, Exhausted, Reservation},
    },
};

/// The largest message of a call that streams nothing large.
pub const MAX_SMALL_MESSAGE_BYTES: usize = 64 << 10;
/// The largest piece of a tunnel, a log or a terminal.
const MAX_CHUNK_BYTES: usize = 1 << 20;
/// The largest payload, with its envelope.
const MAX_EVENT_BYTES: usize = MAX_PAYLOAD_BYTES + MAX_SMALL_MESSAGE_BYTES;
/// How many fields and attributes an event's envelope may have. Each takes twenty times its size once it is decoded.
const MAX_ENVELOPE_FIELDS: usize = 256;
/// How often a message is in memory at once: as it arrived, decoded, and with its payload parsed.
const MESSAGE_COPIES: usize = 3;
/// The connections and calls of an agent with events, a tunnel and an enrolment, when each call is a WebSocket.
const MAX_USUAL_CALLS: usize = 8;
const INFLATE_STEP_BYTES: usize = 64 << 10;
/// A flag that says whether the message is compressed, and its length.
const PREFIX_BYTES: usize = 5;

/// The messages of one call.
pub type Messages<T> = BoxStream<'static, Result<T, Status>>;

/// The chunks of `body`. From taking one until all that has arrived is read, `account` pays for the call's window,
/// which the agent can fill meanwhile. A call that waits for its agent costs nothing.
///
/// A call's window also fills, unpaid, before its first read and while it waits for memory. Only an agent's first few
/// calls are trusted with that. Further ones pay at once, and fail where they would have to wait.
pub fn charge_window(body: Body, account: Account, window_bytes: usize) -> Result<Messages<Bytes>, Exhausted> {
    let may_wait = account.owner_accounts() <= MAX_USUAL_CALLS;
    let reserve_now = move |account: &Account| account.try_reserve(Class::Backlog, window_bytes);
    let window = (!may_wait).then(|| reserve_now(&account)).transpose()?;
    let next = move |(mut body, account, mut window): (Body, Account, Option<Reservation>)| async move {
        let frame = match body.frame().now_or_never() {
            Some(frame) => frame,
            None => {
                window = None;
                body.frame().await
            }
        };
        let Some(frame) = frame.transpose()? else { return Ok(None) };
        if window.is_none() && !hyper::body::Body::is_end_stream(&body) {
            window = Some(match reserve_now(&account) {
                Err(Exhausted) if may_wait => account.reserve(Class::Backlog, window_bytes).await?,
                reserved => reserved?,
            });
        }
        Ok(Some((frame.into_data().unwrap_or_default(), (body, account, window))))
    };
    Ok(stream::try_unfold((body, account, window), next).boxed())
}

/// The body of a streaming call, as an extension of its request. Its service takes it from there.
#[derive(Clone)]
pub struct RequestStream(Arc<Mutex<Option<Reader>>>);

impl RequestStream {
    pub fn new(chunks: Messages<Bytes>, account: &Account) -> Self {
        let reader = Reader { chunks, unread: Bytes::new(), to_skip: 0, allowance: Allowance::new(account, 0) };
        Self(Arc::new(Mutex::new(Some(reader))))
    }

    /// The pieces of a tunnel, a log or a terminal, of which none may be lost.
    pub fn chunks<T: Message + Default + 'static>(self) -> Messages<T> {
        let decode = |message: Result<Bytes, Skipped>| {
            let message = message.map_err(|skipped| Status::resource_exhausted(skipped.to_string()))?;
            Ok(T::decode(message).unwrap_or_default())
        };
        self.messages(MAX_CHUNK_BYTES).map(move |message| decode(message?)).boxed()
    }

    /// The events. One that cannot be read becomes an empty one, which is refused. An error would end the session, and
    /// the next would begin with that same event.
    pub fn events(self) -> Messages<Event> {
        let decode = |message: Result<Bytes, Skipped>| {
            let message = message.inspect_err(|problem| tracing::warn!(%problem, "skipped an agent's event")).ok();
            message.filter(|message| has_few_fields(message)).and_then(|message| Event::decode(message).ok())
        };
        self.messages(MAX_EVENT_BYTES).map_ok(move |message| decode(message).unwrap_or_default()).boxed()
    }

    fn messages(self, limit: usize) -> Messages<Result<Bytes, Skipped>> {
        let next = move |reader: Option<Reader>| async move {
            let Some(mut reader) = reader else { return Ok(None) };
            Ok(reader.next(limit).await?.map(|message| (message, Some(reader))))
        };
        stream::try_unfold(self.0.lock().take(), next).boxed()
    }
}

fn has_few_fields(event: &[u8]) -> bool {
    let envelopes = protobuf::read_fields(event).map_while(Result::ok).filter_map(|field| field.payload);
    envelopes.flat_map(protobuf::read_fields).nth(MAX_ENVELOPE_FIELDS).is_none()
}

/// Why a message was passed over.
#[derive(Debug, PartialEq, thiserror::Error)]
enum Skipped {
    #[error("a message is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("a message is not valid gzip")]
    NotGzip,
    #[error(transparent)]
    Exhausted(#[from] Exhausted),
}

/// Splits a body into gRPC messages.
struct Reader {
    chunks: Messages<Bytes>,
    unread: Bytes,
    /// What is left of a message that was passed over.
    to_skip: usize,
    /// Pays for the copies of one message, until the next is asked for.
    allowance: Allowance,
}

impl Reader {
    /// The next message, or `None` at the end of the body. It stays charged for as long as any slice of it is kept.
    async fn next(&mut self, limit: usize) -> Result<Option<Result<Bytes, Skipped>>, Status> {
        self.allowance.shrink_to(0);
        while self.to_skip > 0 {
            let Some(piece) = self.take(self.to_skip).await? else { return Ok(None) };
            self.to_skip -= piece.len();
        }
        let Some(mut prefix) = self.take_exactly(PREFIX_BYTES).await? else { return Ok(None) };
        let is_compressed = prefix.get_u8() != 0;
        let length = prefix.get_u32() as usize;
        if let Err(skipped) = self.cover(length, limit).await {
            self.to_skip = length;
            return Ok(Some(Err(skipped)));
        }
        let Some(message) = self.take_exactly(length).await? else { return Ok(None) };
        self.allowance.account().mark_active();
        let message = if is_compressed { Box::pin(self.inflate(&message, limit)).await } else { Ok(message) };
        Ok(Some(message.map(|message| {
            let memory = self.allowance.split(message.len());
            guarded(message, memory)
        })))
    }

    async fn cover(&mut self, length: usize, limit: usize) -> Result<(), Skipped> {
        if length > limit {
            return Err(Skipped::TooLarge(limit));
        }
        Ok(self.allowance.cover(length * MESSAGE_COPIES).await?)
    }

    async fn inflate(&mut self, compressed: &[u8], limit: usize) -> Result<Bytes, Skipped> {
        let mut decoder = MultiGzDecoder::new(compressed);
        let mut message = Vec::new();
        loop {
            let step = decoder.by_ref().take(INFLATE_STEP_BYTES as u64).read_to_end(&mut message);
            let length = step.map_err(|_| Skipped::NotGzip)?;
            self.cover(message.len(), limit).await?;
            if length < INFLATE_STEP_BYTES {
                return Ok(message.into());
            }
            // A little gzip can hold a lot of work.
            tokio::task::yield_now().await;
        }
    }

    /// The next `length` bytes, which are copied only if they come in several chunks.
    async fn take_exactly(&mut self, length: usize) -> Result<Option<Bytes>, Status> {
        let mut whole = Vec::new();
        while whole.len() < length {
            let Some(piece) = self.take(length - whole.len()).await? else { return Ok(None) };
            if piece.len() == length {
                return Ok(Some(piece));
            }
            whole.reserve_exact(length - whole.len());
            whole.extend_from_slice(&piece);
        }
        Ok(Some(whole.into()))
    }

    /// Up to `length` bytes, or `None` at the end of the body.
    async fn take(&mut self, length: usize) -> Result<Option<Bytes>, Status> {
        if self.unread.is_empty() {
            let Some(chunk) = self.chunks.try_next().await? else { return Ok(None) };
            self.unread = chunk;
        }
        Ok(Some(self.unread.split_to(length.min(self.unread.len()))))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{Compression, write::GzEncoder};
    use proptest::prelude::*;
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::net::memory::MemoryBudget;

    const LIMIT: usize = 100_000;

    fn framed(message: &[u8], compresses: bool) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(message).unwrap();
        let message = if compresses { encoder.finish().unwrap() } else { message.to_vec() };
        [&[u8::from(compresses)][..], &(message.len() as u32).to_be_bytes(), &message].concat()
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn messages_arrive_whole_or_are_skipped_however_they_are_cut(
            sent in prop::collection::vec((prop_oneof![0..20_usize, LIMIT - 1..LIMIT + 2], any::<bool>()), 0..6),
            chunk_size in prop_oneof![3..9_usize, 1000..300_000_usize],
        ) {
            let budget = MemoryBudget::new(64 << 20);
            let message = |length: usize| (0..length).map(|index| index as u8).collect::<Vec<u8>>();
            let body: Vec<u8> = sent.iter().flat_map(|&(length, compresses)| framed(&message(length), compresses)).collect();
            let chunks: Vec<_> = body.chunks(chunk_size).map(|chunk| Ok(Bytes::copy_from_slice(chunk))).collect();
            let stream = RequestStream::new(stream::iter(chunks).boxed(), &budget.account("agent", &CancellationToken::new()));

            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let read: Vec<_> = runtime.block_on(stream.messages(LIMIT).try_collect()).unwrap();
            let expected = |&(length, _): &(usize, bool)| if length > LIMIT { Err(Skipped::TooLarge(LIMIT)) } else { Ok(Bytes::from(message(length))) };
            prop_assert!(read == sent.iter().map(expected).collect::<Vec<_>>());
            prop_assert_eq!(budget.reserved(), read.iter().flatten().map(Bytes::len).sum::<usize>());
            drop(read);
            prop_assert_eq!(budget.reserved(), 0);
        }
    }
}
