//! Making one gRPC call over a WebSocket.

use std::sync::Arc;

use futures::{SinkExt, StreamExt, TryStreamExt, future::ready};
use http::{HeaderMap, HeaderValue, Request, Response, header};
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio_tungstenite::tungstenite::{Message, client::IntoClientRequest};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, body::Body};

use super::connect::{Credentials, unreachable};
use crate::{
    link::websocket::{limits, metadata_frame, read_metadata, send_body},
    net::dial::Protocol,
    util::error::BoxError,
};

pub async fn call(credentials: Arc<Credentials>, request: Request<Body>) -> Result<Response<Body>, Status> {
    exchange(&credentials, request).await.map_err(|error| unreachable(&*error))
}

async fn exchange(credentials: &Credentials, request: Request<Body>) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.into_parts();
    let mut upgrade = head.uri.to_string().replacen("http", "ws", 1).into_client_request()?;
    upgrade.headers_mut().extend(head.headers);
    upgrade.headers_mut().remove(header::TE);
    upgrade
        .headers_mut()
        .insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(crate::link::websocket::SUBPROTOCOL));
    let connection = credentials.dial(Protocol::Http1).await?;
    let (mut sink, source) =
        tokio_tungstenite::client_async_with_config(upgrade, connection, Some(limits())).await?.0.split();

    let sending = AbortOnDropHandle::new(tokio::spawn(async move {
        send_body(body, &mut sink).await?;
        Ok::<_, BoxError>(sink.send(metadata_frame(&HeaderMap::new())).await?)
    }));
    let mut frames = source
        .try_filter_map(|message| ready(Ok(if let Message::Binary(frame) = message { Some(frame) } else { None })));
    let headers = frames.try_next().await?.and_then(|frame| read_metadata(&frame)).ok_or("the reply has no headers")?;
    let frames = frames.map_ok(move |frame| {
        let _lasts_as_long_as_the_reply = &sending;
        read_metadata(&frame).map_or(Frame::data(frame), Frame::trailers)
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    *response.headers_mut() = headers;
    Ok(response)
}
