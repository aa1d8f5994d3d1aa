//! The messages and services in `proto/`.

use std::marker::PhantomData;

use bytes::Buf;
pub use generated::{authapi, eventstreamapi, flagship::v1 as flagship, io::cloudevents::v1 as cloudevents};
#[cfg(feature = "argocd")]
pub use generated::{principal::apis::logstreamapi, terminalstreamapi, versionapi};
use prost::Message;
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

#[allow(clippy::enum_variant_names, clippy::too_many_lines, reason = "generated code")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/wire.rs"));
}

/// The encoded descriptors of every file, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// The largest message that stock peers may send. Larger events than we take are still read, so that they can be
/// refused one by one.
pub const MAX_MESSAGE_BYTES: usize = 200 << 20;
/// The HTTP/2 window of one call. It is also the most that an event can find ahead of it from a busy tunnel.
pub const STREAM_WINDOW: u32 = 2 << 20;
/// The window of one call from a distant agent that has a tunnel. All that the tunnel carries is in one call.
pub const MAX_TUNNEL_WINDOW: u32 = 8 << 20;
/// The HTTP/2 window of a connection. It has room for the events and the tunnel, beside as many unread logs and
/// terminals as an agent may have.
pub const CONNECTION_WINDOW: u32 = STREAM_WINDOW * 128;
/// The largest HTTP/2 frame that either end takes.
pub const MAX_FRAME_BYTES: u32 = 256 << 10;

/// A codec that reads a malformed message as an empty one, which its handler refuses. An error would end the stream.
pub struct Lenient<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Default for Lenient<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent: Message + Send + 'static, Received: Message + Default + Send + 'static> Codec for Lenient<Sent, Received> {
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Sent, Received: Message + Default> Decoder for Lenient<Sent, Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, frame: &mut DecodeBuf<'_>) -> Result<Option<Received>, Status> {
        Ok(Some(Received::decode(frame.copy_to_bytes(frame.remaining())).unwrap_or_default()))
    }
}
