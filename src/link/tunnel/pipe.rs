//! A byte stream made of two streams of chunks.

use std::{convert::Infallible, io};

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, TryStreamExt, stream};
use tokio::{io::AsyncWrite, sync::mpsc};
use tokio_util::{
    io::{CopyToBytes, SinkWriter, StreamReader},
    sync::PollSender,
};

use crate::{
    net::{kube_http::Body, transport::Io},
    util::error::BoxError,
};

const MAX_CHUNKS_IN_FLIGHT: usize = 8;

/// A writer, and what is written to it. Shutting the writer down ends the stream.
pub fn channel_writer() -> (impl AsyncWrite + Send + Unpin + use<>, impl Stream<Item = Bytes> + Send + use<>) {
    let (sender, mut written) = mpsc::channel(MAX_CHUNKS_IN_FLIGHT);
    let sink = PollSender::new(sender).sink_map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe));
    (SinkWriter::new(CopyToBytes::new(sink)), stream::poll_fn(move |cx| written.poll_recv(cx)))
}

/// A connection that reads from `incoming` and writes to `writer`.
pub fn join<E: Into<BoxError>>(
    incoming: impl Stream<Item = Result<Bytes, E>> + Send + Unpin + 'static,
    writer: impl AsyncWrite + Send + Unpin + 'static,
) -> Box<dyn Io> {
    Box::new(tokio::io::join(StreamReader::new(incoming.map_err(|error| io::Error::other(error))), writer))
}

/// An HTTP body that consists of `chunks`.
pub fn body(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    Body::from_stream(chunks.map(Ok::<_, Infallible>))
}
