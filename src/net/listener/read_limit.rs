//! A connection that is read only so far, until its peer has been authorized.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::ConnectionPermit;

pub struct PreAuthReadLimit<T> {
    io: T,
    left: usize,
    admitted: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    /// It is kept here, so that it lasts through an upgrade.
    _permit: Arc<ConnectionPermit>,
}

impl<T> PreAuthReadLimit<T> {
    pub(super) fn new(io: T, permit: &Arc<ConnectionPermit>) -> Self {
        let admitted = Some(Box::pin(permit.authorized.clone().cancelled_owned()));
        Self { io, left: permit.max_pre_auth_bytes(), admitted, _permit: permit.clone() }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for PreAuthReadLimit<T> {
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

impl<T: AsyncWrite + Unpin> AsyncWrite for PreAuthReadLimit<T> {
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

#[tokio::test]
async fn the_rest_is_read_only_after_admission() {
    use futures::FutureExt;
    use tokio::io::AsyncReadExt;
    const MAX_PRE_AUTH_BYTES: usize = 100;
    let permit = super::pre_auth::tests::limiter(1, MAX_PRE_AUTH_BYTES).acquire();
    let mut flood = PreAuthReadLimit::new(&[0; MAX_PRE_AUTH_BYTES * 3][..], &permit);
    let mut read = || flood.read(&mut [0; MAX_PRE_AUTH_BYTES]).now_or_never().map(Result::unwrap);
    assert_eq!([read(), read()], [Some(MAX_PRE_AUTH_BYTES), None]);
    permit.authorize("user").await.unwrap();
    assert_eq!([read(), read()], [Some(MAX_PRE_AUTH_BYTES); 2]);
}
