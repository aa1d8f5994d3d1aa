//! The little of HTTP/2's framing that flagship reads and writes itself, from RFC 9113.

pub const PREFACE_BYTES: usize = 24;
pub const HEADER_BYTES: usize = 9;

// Kinds of frames.
pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

// Flags.
pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;
pub const PADDED: u8 = 8;

pub const SETTINGS_INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
pub const PROTOCOL_ERROR: [u8; 4] = [0, 0, 0, 1];

#[derive(Clone, Copy)]
pub struct FrameHeader {
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

impl FrameHeader {
    pub fn parse(&[l0, l1, l2, kind, flags, s0, s1, s2, s3]: &[u8; HEADER_BYTES]) -> Self {
        let stream = u32::from_be_bytes([s0 & 0x7f, s1, s2, s3]);
        Self { length: u32::from_be_bytes([0, l0, l1, l2]) as usize, kind, flags, stream }
    }
}

pub fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}
