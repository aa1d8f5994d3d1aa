//! A connection that is read only so far, until its peer has shown a credential.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// Ample for logging in. No buffer of a stranger's can grow far past it, whatever the protocol allows.
const RATION: usize = 32 << 10;

pub struct Rationed<T> {
    io: T,
    left: usize,
    admitted: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

impl<T> Rationed<T> {
    pub(super) fn new(io: T, admitted: CancellationToken) -> Self {
        Self { io, left: RATION, admitted: Some(Box::pin(admitted.cancelled_owned())) }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Rationed<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        // This waits instead of failing, since a good peer's data may be right behind its credential.
        if let (0, Some(admitted)) = (this.left, &mut this.admitted) {
            ready!(admitted.as_mut().poll(cx));
            this.admitted = None;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut this.io).poll_read(cx, buffer))?;
        this.left = this.left.saturating_sub(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Rationed<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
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

#[test]
fn the_rest_is_read_only_after_admission() {
    use futures::FutureExt;
    use tokio::io::AsyncReadExt;
    let admitted = CancellationToken::new();
    let mut flood = Rationed::new(&[0; RATION * 3][..], admitted.clone());
    let mut read = || flood.read(&mut [0; RATION]).now_or_never().map(Result::unwrap);
    assert_eq!([read(), read()], [Some(RATION), None]);
    admitted.cancel();
    assert_eq!([read(), read()], [Some(RATION); 2]);
}
