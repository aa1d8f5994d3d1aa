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
    modules::proxy::{
        Proxy,
        call::{Call, RequestedUpgrade},
        forward::switching_protocols,
    },
    net::{
        kube_http::{ApiError, Body, Response, headers},
        memory::{Account, Allowance},
    },
    util::error::BoxError,
};

/// The size of the largest message from the client, which has nothing to send but pings and a close.
const MAX_MESSAGE_BYTES: usize = 1024;

/// A handshake that has been checked but not yet answered.
pub struct PendingUpgrade {
    proxy: Arc<Proxy>,
    account: Account,
    agreed: HeaderMap,
    connection: OnUpgrade,
}

impl PendingUpgrade {
    pub fn new(call: &Call, upgrade: RequestedUpgrade) -> Result<Self, ApiError> {
        let RequestedUpgrade { protocol, connection } = upgrade;
        let asked = &call.head.headers;
        let is_supported = protocol == headers::WEBSOCKET
            && asked.get(header::SEC_WEBSOCKET_VERSION).is_some_and(|version| version == "13");
        let key = asked.get(header::SEC_WEBSOCKET_KEY).filter(|_| is_supported);
        let key =
            key.ok_or_else(|| ApiError::bad_request("a watch upgrades only to WebSocket version 13, with a key"))?;
        // Browsers insist that one of their subprotocols is echoed, and it must not be the one that holds the token.
        let subprotocol = headers::items(asked, &header::SEC_WEBSOCKET_PROTOCOL)
            .find(|name| !name.starts_with(headers::BEARER_SUBPROTOCOL));
        let accept = derive_accept_key(key.as_bytes());
        let agreed =
            [(header::SEC_WEBSOCKET_ACCEPT, Some(accept.as_str())), (header::SEC_WEBSOCKET_PROTOCOL, subprotocol)];
        let agreed =
            agreed.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::from_str(value?).ok()?))).collect();
        Ok(Self { proxy: call.proxy.clone(), account: call.account.clone(), agreed, connection })
    }

    /// Answers the handshake, and sends `events`, which must come in chunks of whole lines.
    pub fn serve(self, events: Body) -> Response {
        self.proxy.tasks.spawn(async move {
            tokio::select! {
                () = self.account.evicted() => {}
                ended = send_events(self.connection, events, &self.account) => if let Err(error) = ended {
                    tracing::debug!(%error, "a WebSocket watch ended badly");
                },
            }
        });
        switching_protocols(self.agreed, headers::WEBSOCKET)
    }
}

async fn send_events(connection: OnUpgrade, events: Body, account: &Account) -> Result<(), BoxError> {
    let limits = WebSocketConfig::default()
        .read_buffer_size(MAX_MESSAGE_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let mut socket =
        WebSocketStream::from_raw_socket(TokioIo::new(connection.await?), Role::Server, Some(limits)).await;
    let mut events = events.into_data_stream();
    // The socket keeps a buffer as large as the largest chunk that it has sent.
    let mut buffer = Allowance::new(account, 0);
    loop {
        tokio::select! {
            chunk = events.next() => {
                let Some(chunk) = chunk.transpose()? else { return Ok(socket.close(None).await?) };
                buffer.cover(chunk.len()).await?;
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
