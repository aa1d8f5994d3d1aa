//! A merged watch over WebSocket: one text message for each event.

use std::sync::Arc;

use futures::{SinkExt, StreamExt};
use http::{HeaderMap, HeaderValue, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::derive_accept_key,
        protocol::{Role, WebSocketConfig},
    },
};

use crate::{
    modules::proxy::{Proxy, call::Call, forward::switching_protocols},
    net::kube_http::{ApiError, Body, Response, headers},
    util::error::BoxError,
};

/// A handshake that has been checked but not yet answered.
pub struct Pending {
    proxy: Arc<Proxy>,
    agreed: HeaderMap,
    connection: OnUpgrade,
}

impl Pending {
    pub fn new(call: &Call, (protocol, connection): (&'static str, OnUpgrade)) -> Result<Self, ApiError> {
        let asked = &call.head.headers;
        let is_supported =
            protocol == "websocket" && asked.get(header::SEC_WEBSOCKET_VERSION).is_some_and(|it| it == "13");
        let key = asked.get(header::SEC_WEBSOCKET_KEY).filter(|_| is_supported);
        let key =
            key.ok_or_else(|| ApiError::bad_request("a watch upgrades only to WebSocket version 13, with a key"))?;
        // Browsers insist that one of their subprotocols is echoed, and it must not be the one that holds the token.
        let subprotocol = headers::items(asked, &header::SEC_WEBSOCKET_PROTOCOL)
            .find(|it| !it.starts_with(headers::BEARER_SUBPROTOCOL));
        let accept = derive_accept_key(key.as_bytes());
        let agreed =
            [(header::SEC_WEBSOCKET_ACCEPT, Some(accept.as_str())), (header::SEC_WEBSOCKET_PROTOCOL, subprotocol)];
        let agreed =
            agreed.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::from_str(value?).ok()?))).collect();
        Ok(Self { proxy: call.proxy.clone(), agreed, connection })
    }

    /// `events` must come in chunks of whole lines.
    pub fn serve(self, events: Body) -> Response {
        self.proxy.tasks.spawn(async {
            if let Err(error) = pump(self.connection, events).await {
                tracing::debug!(%error, "a WebSocket watch ended badly");
            }
        });
        switching_protocols(self.agreed, "websocket")
    }
}

async fn pump(connection: OnUpgrade, events: Body) -> Result<(), BoxError> {
    // The client has nothing to say but pings and goodbye.
    let limits =
        WebSocketConfig::default().read_buffer_size(1024).max_message_size(Some(1024)).max_frame_size(Some(1024));
    let mut socket =
        WebSocketStream::from_raw_socket(TokioIo::new(connection.await?), Role::Server, Some(limits)).await;
    let mut events = events.into_data_stream();
    loop {
        tokio::select! {
            chunk = events.next() => {
                let Some(chunk) = chunk.transpose()? else { return Ok(socket.close(None).await?) };
                for event in String::from_utf8_lossy(&chunk).split_inclusive('\n') {
                    socket.feed(Message::text(event)).await?;
                }
                socket.flush().await?;
            }
            message = socket.next() => if message.transpose()?.is_none() {
                return Ok(());
            },
        }
    }
}
