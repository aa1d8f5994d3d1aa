//! Making one gRPC call over a WebSocket.

use futures::{SinkExt, StreamExt, TryStreamExt, future::ready};
use http::{HeaderMap, HeaderValue, Request, Response, header};
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio_tungstenite::{
    client_async_with_config,
    tungstenite::{self, Message, client::IntoClientRequest},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;

use super::credentials::Credentials;
use crate::{
    link::websocket::{SUBPROTOCOL, limits, metadata_frame, read_metadata, send_body},
    net::{dial::Protocol, error::TransportError},
    util::error::BoxError,
};

/// Why a call got no reply.
#[derive(Debug, thiserror::Error)]
pub enum WebSocketCallError {
    #[error(transparent)]
    Dial(TransportError),
    #[error("the WebSocket upgrade failed")]
    Upgrade(#[source] tungstenite::Error),
    #[error("cannot read the reply's headers")]
    ReadHeaders(#[source] tungstenite::Error),
    #[error("the reply has no headers")]
    NoHeaders,
}

/// Sends a request on a connection of its own, which lasts as long as the reply's body.
pub async fn call(credentials: &Credentials, request: Request<Body>) -> Result<Response<Body>, WebSocketCallError> {
    let (head, body) = request.into_parts();
    let url = head.uri.to_string().replacen("http", "ws", 1);
    let mut upgrade = url.into_client_request().map_err(WebSocketCallError::Upgrade)?;
    upgrade.headers_mut().extend(head.headers);
    upgrade.headers_mut().remove(header::TE);
    upgrade.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(SUBPROTOCOL));
    let connection = credentials.dial(Protocol::Http1).await.map_err(WebSocketCallError::Dial)?;
    let (socket, _) =
        client_async_with_config(upgrade, connection, Some(limits())).await.map_err(WebSocketCallError::Upgrade)?;
    let (mut sink, source) = socket.split();

    let sending = AbortOnDropHandle::new(tokio::spawn(async move {
        send_body(body, &mut sink).await?;
        Ok::<_, BoxError>(sink.send(metadata_frame(&HeaderMap::new())).await?)
    }));
    let mut frames = source.try_filter_map(|message| match message {
        Message::Binary(frame) => ready(Ok(Some(frame))),
        _ => ready(Ok(None)),
    });
    let first = frames.try_next().await.map_err(WebSocketCallError::ReadHeaders)?;
    let headers = first.and_then(|frame| read_metadata(&frame)).ok_or(WebSocketCallError::NoHeaders)?;
    let frames = frames.map_ok(move |frame| {
        let _lasts_as_long_as_the_reply = &sending;
        read_metadata(&frame).map_or(Frame::data(frame), Frame::trailers)
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    *response.headers_mut() = headers;
    Ok(response)
}
