//! Serving one gRPC call over a WebSocket.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{SinkExt, StreamExt, stream};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{interval, timeout},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::derive_accept_key,
        protocol::{CloseFrame, Role, frame::coding::CloseCode},
    },
};
use tokio_util::{io::InspectReader, sync::CancellationToken, task::TaskTracker};
use tonic::body::Body;

use super::dispatcher::Dispatcher;
use crate::{
    link::websocket::{SUBPROTOCOL, limits, metadata_frame, read_metadata, send_body},
    net::{
        kube_http::headers,
        listener::ConnectionPermit,
        memory::{Allowance, Exhausted},
    },
    util::error::BoxError,
};

/// How much of a read buffer the connection has paid for.
const USUAL_BUFFER_BYTES: usize = 32 << 10;
/// The header and mask of a client's ping or pong.
const CONTROL_HEADER_BYTES: usize = 6;

/// The reply to an upgrade that is not served.
pub fn refuse() -> Response<Body> {
    let message = "only WebSocket upgrades are served, and only with principal.websocket\n";
    let mut refusal = Response::new(Body::new(message.to_owned()));
    *refusal.status_mut() = StatusCode::BAD_REQUEST;
    refusal
}

/// Answers a request for an upgrade, and serves the call that follows on one of `tasks`.
pub fn accept(
    dispatcher: Dispatcher,
    mut request: Request<Incoming>,
    keepalive: Duration,
    tasks: &TaskTracker,
) -> Response<Body> {
    let is_websocket = headers::upgrade_protocol(request.headers()) == Some("websocket");
    let key = request.headers().get(header::SEC_WEBSOCKET_KEY).filter(|_| is_websocket);
    let Some(accept) = key.and_then(|key| HeaderValue::try_from(derive_accept_key(key.as_bytes())).ok()) else {
        return refuse();
    };
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    headers::set_upgrade(response.headers_mut(), "websocket");
    response.headers_mut().insert(header::SEC_WEBSOCKET_ACCEPT, accept);
    if headers::items(request.headers(), &header::SEC_WEBSOCKET_PROTOCOL).any(|offered| offered == SUBPROTOCOL) {
        response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(SUBPROTOCOL));
    }

    let upgraded = hyper::upgrade::on(&mut request);
    tasks.spawn(async move {
        let permit = dispatcher.permit().clone();
        let ended = tokio::select! {
            ended = serve_call(dispatcher, request.map(drop), upgraded, keepalive) => ended,
            reason = permit.revoked() => Err(reason.into()),
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "a call over WebSocket ended badly");
        }
    });
    response
}

/// Pays for a socket's read buffer, which grows to the size of the largest message and stays so.
struct ReadBuffer {
    permit: Arc<ConnectionPermit>,
    /// The bytes that have been read since the last whole message.
    unparsed: AtomicUsize,
    allowance: Mutex<Option<Allowance>>,
    exhausted: CancellationToken,
}

impl ReadBuffer {
    fn new(permit: &Arc<ConnectionPermit>) -> Self {
        Self {
            permit: permit.clone(),
            unparsed: 0.into(),
            allowance: Mutex::default(),
            exhausted: CancellationToken::new(),
        }
    }

    fn parsed(&self, message: &Message) {
        // These may come between the fragments of a message, which then stay in the buffer.
        let length =
            if message.is_ping() || message.is_pong() { CONTROL_HEADER_BYTES + message.len() } else { usize::MAX };
        self.unparsed.store(self.unparsed.load(Relaxed).saturating_sub(length), Relaxed);
    }

    fn grow(&self, bytes: usize) {
        let unparsed = self.unparsed.fetch_add(bytes, Relaxed) + bytes;
        if self.permit.is_authorized() {
            let mut allowance = self.allowance.lock();
            let allowance = allowance.get_or_insert_with(|| Allowance::new(self.permit.account(), USUAL_BUFFER_BYTES));
            if allowance.try_cover(unparsed).is_err() {
                self.exhausted.cancel();
            }
        }
    }
}

async fn serve_call(
    dispatcher: Dispatcher,
    mut request: Request<()>,
    upgraded: OnUpgrade,
    keepalive: Duration,
) -> Result<(), BoxError> {
    let buffer = ReadBuffer::new(dispatcher.permit());
    let io = InspectReader::new(TokioIo::new(upgraded.await?), |bytes| buffer.grow(bytes.len()));
    let socket = WebSocketStream::from_raw_socket(io, Role::Server, Some(limits())).await;
    let (mut sink, mut source) = socket.split();
    let (frames, mut unread) = mpsc::channel::<Bytes>(1);
    let (mut replies, mut unsent) = futures::channel::mpsc::channel(1);

    let read = async {
        let mut frames = Some(frames);
        // Pongs count too, so silence means that the peer is dead.
        while let Some(message) = timeout(keepalive * 2, source.next()).await?.transpose()? {
            buffer.parsed(&message);
            match (message, &frames) {
                (Message::Binary(frame), _) if read_metadata(&frame).is_some() => frames = None,
                (Message::Binary(frame), Some(frames)) => drop(frames.send(frame).await),
                _ => {}
            }
        }
        Ok(())
    };
    let answer = async move {
        *request.method_mut() = Method::POST;
        request.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        let body =
            axum::body::Body::from_stream(stream::poll_fn(move |cx| unread.poll_recv(cx)).map(Ok::<_, BoxError>));
        let (mut head, body) = dispatcher.call(request.map(|()| Body::new(body))).await.into_parts();
        // Over HTTP/2 an early error is all in the headers. Here it has to come as trailers.
        let early_status = head.headers.clone();
        headers::remove_if(&mut head.headers, |name| matches!(name, "grpc-status" | "grpc-message" | "content-length"));
        replies.send(metadata_frame(&head.headers)).await?;
        let trailers = send_body(body, &mut replies).await?;
        Ok::<_, BoxError>(replies.send(metadata_frame(&trailers.unwrap_or(early_status))).await?)
    };
    let write = async {
        let mut pings = interval(keepalive);
        // A stock agent takes a close without this code for a failure, whatever the trailers said.
        let close = Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }));
        loop {
            tokio::select! {
                reply = unsent.next() => match reply {
                    Some(reply) => sink.send(reply).await?,
                    None => return Ok::<_, BoxError>(sink.send(close).await?),
                },
                _ = pings.tick() => sink.send(Message::Ping(Bytes::new())).await?,
            }
        }
    };
    // Reading goes on until the peer closes too, since closing over unread input would reset the connection.
    tokio::select! {
        ended = read => ended,
        () = buffer.exhausted.cancelled() => Err(Exhausted.into()),
        Err(error) = futures::future::try_join(answer, write) => Err(error),
    }
}
