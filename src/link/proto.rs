//! The messages and services in `proto/`.

use std::marker::PhantomData;

use bytes::Buf;
pub use generated::{
    authapi, eventstreamapi, flagship::v1 as flagship, io::cloudevents::v1 as cloudevents,
    principal::apis::logstreamapi, terminalstreamapi, versionapi,
};
use prost::Message;
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

#[allow(clippy::enum_variant_names, reason = "the names are the protocol's")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/wire.rs"));
}

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// What stock peers may send. Larger events than we take are still read, so that they can be refused one by one.
pub const MAX_MESSAGE_BYTES: usize = 200 << 20;
/// Also the most that an event can find ahead of it from a busy tunnel.
pub const STREAM_WINDOW: u32 = 2 << 20;
/// Room for the events and the tunnel, beside as many unread logs and terminals as an agent may have.
pub const CONNECTION_WINDOW: u32 = STREAM_WINDOW * 128;
pub const MAX_FRAME_BYTES: u32 = 256 << 10;

/// Reads a message that does not decode as an empty one, which its handler refuses. An error would end the stream.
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
