//! Serving one gRPC call over a WebSocket.

use bytes::Bytes;
use futures::{SinkExt, StreamExt, stream};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    sync::mpsc,
    time::{interval, timeout},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::derive_accept_key, protocol::Role},
};
use tonic::body::Body;

use super::server::Dispatcher;
use crate::{
    link::websocket::{SUBPROTOCOL, limits, metadata_frame, read_metadata, send_body},
    net::kube_http::headers,
    util::error::BoxError,
};

pub fn accept(dispatcher: Dispatcher, mut request: Request<Incoming>) -> Response<Body> {
    let is_allowed =
        dispatcher.principal.config.websocket && headers::upgrade_protocol(request.headers()) == Some("websocket");
    let key = request.headers().get(header::SEC_WEBSOCKET_KEY).filter(|_| is_allowed);
    let Some(accept) = key.and_then(|key| HeaderValue::try_from(derive_accept_key(key.as_bytes())).ok()) else {
        let mut refusal = Response::new(Body::new(
            "only WebSocket upgrades are served, and only with principal.websocket\n".to_owned(),
        ));
        *refusal.status_mut() = StatusCode::BAD_REQUEST;
        return refusal;
    };
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    headers::set_upgrade(response.headers_mut(), "websocket");
    response.headers_mut().insert(header::SEC_WEBSOCKET_ACCEPT, accept);
    if headers::items(request.headers(), &header::SEC_WEBSOCKET_PROTOCOL).any(|offered| offered == SUBPROTOCOL) {
        response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(SUBPROTOCOL));
    }

    let upgraded = hyper::upgrade::on(&mut request);
    dispatcher.principal.tasks.clone().spawn(async move {
        let evicted = dispatcher.pre_auth.evicted.clone();
        if let Some(Err(error)) = evicted.run_until_cancelled(carry(dispatcher, request.map(drop), upgraded)).await {
            tracing::debug!(%error, "a call over WebSocket ended badly");
        }
    });
    response
}

async fn carry(dispatcher: Dispatcher, mut request: Request<()>, upgraded: OnUpgrade) -> Result<(), BoxError> {
    let socket = WebSocketStream::from_raw_socket(TokioIo::new(upgraded.await?), Role::Server, Some(limits())).await;
    let ((mut sink, mut source), keepalive) = (socket.split(), dispatcher.principal.config.keepalive_interval);
    let ((frames, mut unread), (mut replies, mut unsent)) =
        (mpsc::channel::<Bytes>(1), futures::channel::mpsc::channel(1));

    let read = async {
        let mut frames = Some(frames);
        // Pongs count too, so silence means that the peer is dead.
        while let Some(message) = timeout(keepalive * 2, source.next()).await?.transpose()? {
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
        loop {
            tokio::select! {
                reply = unsent.next() => match reply {
                    Some(reply) => sink.send(reply).await?,
                    None => return Ok::<_, BoxError>(sink.close().await?),
                },
                _ = pings.tick() => sink.send(Message::Ping(Bytes::new())).await?,
            }
        }
    };
    // Reading goes on until the peer closes too, since closing over unread input would reset the connection.
    tokio::select! {
        ended = read => ended,
        Err(error) = futures::future::try_join(answer, write) => Err(error),
    }
}
