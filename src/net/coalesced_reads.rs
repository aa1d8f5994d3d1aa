//! Reading a member's socket in portions that are worth waking up for.
//!
//! API servers write a list 4 KiB at a time, and waking up for each piece costs more than handling it. So during a
//! flood the pieces are left to gather for a millisecond.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep},
};
use tokio_util::io::poll_read_buf;

/// This much in so little time, with nothing sent meanwhile, is a flood. Requests and their replies never look like
/// one.
const FLOOD: (usize, Duration) = (32 << 10, Duration::from_millis(10));
const GATHERING: Duration = Duration::from_millis(1);
const PORTION: usize = 64 << 10;

pub struct CoalescedReads<T> {
    io: T,
    /// Has a capacity only during a flood, since most connections are idle.
    portion: BytesMut,
    /// How much has come since when.
    run: (usize, Instant),
    /// Comes before the next portion.
    pause: Option<Pin<Box<Sleep>>>,
}

impl<T> CoalescedReads<T> {
    pub fn new(io: T) -> Self {
        Self { io, portion: BytesMut::new(), run: (0, Instant::now()), pause: None }
    }

    fn count(&mut self, length: usize) {
        let now = Instant::now();
        self.run = if now - self.run.1 > FLOOD.1 { (length, now) } else { (self.run.0 + length, self.run.1) };
    }
}

impl<T: AsyncRead + Unpin> CoalescedReads<T> {
    fn poll_portion(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(cx));
        }
        self.portion.reserve(PORTION);
        let Poll::Ready(length) = poll_read_buf(Pin::new(&mut self.io), cx, &mut self.portion)? else {
            (self.portion, self.run.0, self.pause) = (BytesMut::new(), 0, None);
            return Poll::Pending;
        };
        self.pause = (length < PORTION).then(|| Box::pin(sleep(GATHERING)));
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for CoalescedReads<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        if this.portion.is_empty() && this.run.0 >= FLOOD.0 {
            ready!(this.poll_portion(cx))?;
        } else if this.portion.is_empty() {
            (this.portion, this.pause) = (BytesMut::new(), None);
            let before = buffer.filled().len();
            ready!(Pin::new(&mut this.io).poll_read(cx, buffer))?;
            this.count(buffer.filled().len() - before);
            return Poll::Ready(Ok(()));
        }
        let length = this.portion.len().min(buffer.remaining());
        buffer.put_slice(&this.portion[..length]);
        this.portion.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for CoalescedReads<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.run.0 = 0;
        Pin::new(&mut self.io).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_flood_is_left_to_gather() {
        let (near, mut far) = duplex(1 << 20);
        let (mut near, mut piece) = (CoalescedReads::new(near), [0; 4096]);
        let mut delay = async |asks: bool, gap: Duration| {
            let mut delayed = Duration::ZERO;
            for _ in 0..20 {
                sleep(gap).await;
                near.write_all(&[0][..usize::from(asks)]).await.unwrap();
                far.write_all(&piece).await.unwrap();
                let sent = Instant::now();
                near.read_exact(&mut piece).await.unwrap();
                delayed += sent.elapsed();
            }
            delayed
        };
        assert_eq!(delay(true, Duration::ZERO).await, Duration::ZERO, "requests and replies");
        assert_eq!(delay(false, Duration::from_millis(3)).await, Duration::ZERO, "a busy watch");
        assert!(delay(false, Duration::ZERO).await >= GATHERING, "a list");
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]
        #[test]
        fn every_byte_arrives_in_order(
            steps in prop::collection::vec((1..30_000_usize, 0..3_u64), 0..12),
            asks_every in 1..200_usize,
        ) {
            let sent: Vec<u8> = (0..steps.iter().map(|step| step.0).sum()).map(|at: usize| (at % 251) as u8).collect();
            let (near, mut far) = duplex(1 << 20);
            let send = async {
                let mut rest = &sent[..];
                for (length, gap) in steps {
                    far.write_all(rest.split_off(..length).unwrap()).await.unwrap();
                    sleep(Duration::from_millis(gap)).await;
                }
                far.shutdown().await.unwrap();
            };
            let receive = async {
                let (mut near, mut received, mut piece) = (CoalescedReads::new(near), Vec::new(), [0; 4096]);
                for turn in 0.. {
                    near.write_all(&[0][..usize::from(turn % asks_every == 0)]).await.unwrap();
                    match near.read(&mut piece).await.unwrap() {
                        0 => break,
                        length => received.extend_from_slice(&piece[..length]),
                    }
                }
                received
            };
            let mut builder = tokio::runtime::Builder::new_current_thread();
            let runtime = builder.enable_time().start_paused(true).build().unwrap();
            prop_assert!(runtime.block_on(futures::future::join(send, receive)).1 == sent);
        }
    }
}
