//! gRPC over WebSocket, for ingresses that cannot carry HTTP/2.
//!
//! Each call is one upgrade, and each binary message one gRPC frame. Frames with the high bit set hold the server's
//! headers, then its trailers; an empty one from the client ends its side.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::{Sink, SinkExt};
use http::HeaderMap;
use http_body_util::BodyExt;
use tokio_tungstenite::tungstenite::{Message, protocol::WebSocketConfig};

use crate::util::error::BoxError;

pub const SUBPROTOCOL: &str = "grpc-ws";
/// The flag of a frame that holds headers or trailers.
const METADATA: u8 = 0x80;
/// The length of a frame's flags and size.
const PREFIX_LENGTH: usize = 5;
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const MAX_HEADERS: usize = 100;

/// The buffer and message sizes of both ends.
pub fn limits() -> WebSocketConfig {
    let limit = Some(MAX_MESSAGE_BYTES);
    WebSocketConfig::default().read_buffer_size(8 << 10).max_message_size(limit).max_frame_size(limit)
}

/// A frame that holds headers or trailers.
pub fn metadata_frame(headers: &HeaderMap) -> Message {
    let lines = headers.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
    let lines = lines.collect::<Vec<&[u8]>>().concat();
    let mut frame = vec![METADATA];
    frame.put_u32(lines.len() as u32);
    Message::binary([frame, lines].concat())
}

/// The headers or trailers in a frame, or `None` if it is a message.
pub fn read_metadata(frame: &[u8]) -> Option<HeaderMap> {
    let lines = frame.get(PREFIX_LENGTH..).filter(|_| frame[0] & METADATA != 0)?;
    let header = |line: &str| {
        line.split_once(':').and_then(|(name, value)| Some((name.parse().ok()?, value.trim().parse().ok()?)))
    };
    Some(String::from_utf8_lossy(lines).lines().take(MAX_HEADERS).filter_map(header).collect())
}

/// Sends a gRPC body one frame to a message, however it is chunked, and returns its trailers.
pub async fn send_body(
    mut body: tonic::body::Body,
    sink: &mut (impl Sink<Message, Error: std::error::Error + Send + Sync + 'static> + Unpin),
) -> Result<Option<HeaderMap>, BoxError> {
    let mut unsent = BytesMut::new();
    while let Some(chunk) = body.frame().await {
        match chunk?.into_data() {
            Ok(data) => unsent.extend_from_slice(&data),
            Err(other) => return Ok(other.into_trailers().ok()),
        }
        while let Some(frame) = take_frame(&mut unsent) {
            sink.feed(Message::Binary(frame)).await?;
        }
        sink.flush().await?;
    }
    Ok(None)
}

fn take_frame(bytes: &mut BytesMut) -> Option<Bytes> {
    let length = PREFIX_LENGTH + bytes.get(1..PREFIX_LENGTH)?.get_u32() as usize;
    (bytes.len() >= length).then(|| bytes.split_to(length).freeze())
}
