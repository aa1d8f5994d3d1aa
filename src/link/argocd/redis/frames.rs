//! As much of Redis's protocol as the live view needs.
//!
//! The proxy passes on frames of RESP2 and RESP3 alike, byte for byte, so it only needs to find where each ends.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{
    link::argocd::live::MAX_PAYLOAD_BYTES,
    net::memory::{Account, Allowance},
};

const USUAL_FRAME_BYTES: usize = 16 << 10;
const MAX_LINE_BYTES: usize = 64 << 10;

/// Writes a frame, and leaves none of it in a TLS buffer.
pub async fn send(peer: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    peer.write_all(frame).await?;
    peer.flush().await
}

/// A reader of whole Redis frames.
pub struct Frames<R> {
    pub(super) source: R,
    buffer: BytesMut,
    scanner: FrameScanner,
    /// Pays for the buffer, and for a copy of the frame in it.
    allowance: Option<Allowance>,
}

impl<R: AsyncRead + Unpin> Frames<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: BytesMut::new(), scanner: FrameScanner::default(), allowance: None }
    }

    /// Charges large frames to `account`.
    pub fn within(self, account: &Account) -> Self {
        Self { allowance: Some(Allowance::new(account, 2 * USUAL_FRAME_BYTES)), ..self }
    }

    /// One whole frame. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        loop {
            if let Some(length) = self.scanner.advance(&self.buffer)? {
                let frame = self.buffer.split_to(length).freeze();
                // The rest would keep a large frame's memory for as long as the connection lasts.
                if length > USUAL_FRAME_BYTES {
                    self.buffer = BytesMut::from(&self.buffer[..]);
                }
                return Ok(frame);
            }
            if let Some(allowance) = &mut self.allowance {
                allowance.cover(2 * self.buffer.len()).await.map_err(io::Error::other)?;
                if self.buffer.is_empty() {
                    allowance.shrink_to(0);
                }
            }
            if self.source.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}

/// How far a frame has been read, so that each byte is looked at once however it arrives.
#[derive(Default)]
struct FrameScanner {
    /// The offset of the first value that has not arrived whole.
    at: usize,
    /// How many values are still to come, besides the one at `at`.
    owed: usize,
}

impl FrameScanner {
    /// The length of the frame at the start of `bytes`, once all of it is there.
    fn advance(&mut self, bytes: &[u8]) -> io::Result<Option<usize>> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a Redis frame is malformed or too large");
        loop {
            let rest = &bytes[self.at..];
            let Some(end) = rest.iter().take(MAX_LINE_BYTES).position(|&byte| byte == b'\n') else {
                return if rest.len() < MAX_LINE_BYTES { Ok(None) } else { Err(malformed()) };
            };
            let count =
                || number(&rest[1..=end]).filter(|&count| count <= MAX_PAYLOAD_BYTES as i64).ok_or_else(malformed);
            let (content, children) = match rest[0] {
                b'$' | b'!' | b'=' => (usize::try_from(count()?).map_or(0, |length| length + 2), 0),
                b'*' | b'>' | b'~' => (0, count()?.max(0) as usize),
                b'%' => (0, count()?.max(0) as usize * 2),
                // Attributes come before the value that they are about.
                b'|' => (0, count()?.max(0) as usize * 2 + 1),
                _ => (0, 0),
            };
            let next = self.at + end + 1 + content;
            if next > MAX_PAYLOAD_BYTES {
                return Err(malformed());
            } else if next > bytes.len() {
                return Ok(None);
            }
            match self.owed.saturating_add(children).checked_sub(1) {
                Some(owed) => *self = Self { at: next, owed },
                None => {
                    *self = Self::default();
                    return Ok(Some(next));
                }
            }
        }
    }
}

fn number(line: &[u8]) -> Option<i64> {
    str::from_utf8(line).ok()?.trim_end().parse().ok()
}

/// The bulk string at the start of `frame`, and what follows it. `None` for a null or anything else.
pub fn bulk(frame: &[u8]) -> Option<(&[u8], &[u8])> {
    let (line, rest) = frame.split_at(frame.iter().position(|&byte| byte == b'\n')? + 1);
    let (content, rest) = rest.split_at_checked(number(line.strip_prefix(b"$")?)?.try_into().ok()?)?;
    Some((content, rest.get(2..)?))
}

/// The first two words of a command or a push, each empty if it is not a bulk string.
pub fn first_words(frame: &[u8]) -> [&[u8]; 2] {
    let line_end = frame.iter().position(|&byte| byte == b'\n').filter(|_| matches!(frame[0], b'*' | b'>'));
    let (first, rest) = line_end.and_then(|end| bulk(&frame[end + 1..])).unwrap_or_default();
    [first, bulk(rest).unwrap_or_default().0]
}

pub fn encode_bulk(content: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", content.len()).as_bytes(), content, b"\r\n"].concat()
}

/// An array of bulk strings. `kind` is `*` for a command, or `>` for a push.
pub fn array(kind: u8, words: &[&[u8]]) -> Vec<u8> {
    let head = format!("{}{}\r\n", kind as char, words.len()).into_bytes();
    std::iter::once(head).chain(words.iter().map(|word| encode_bulk(word))).flatten().collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn frame() -> impl Strategy<Value = Vec<u8>> {
        let simple = prop::sample::select(vec!["+OK\r\n", "$-1\r\n", "*-1\r\n", "_\r\n", ":7\r\n", "PING\n"]);
        let bulk = "[a\r\n$*]{0,6}".prop_map(|text| encode_bulk(text.as_bytes()));
        let leaf = prop_oneof![simple.prop_map(Vec::from), bulk];
        leaf.prop_recursive(3, 20, 4, |inner| {
            (vec(inner, 0..5), any::<bool>()).prop_map(|(items, as_map)| {
                let is_map = as_map && items.len() % 2 == 0;
                let head = if is_map { format!("%{}\r\n", items.len() / 2) } else { format!(">{}\r\n", items.len()) };
                [head.into_bytes(), items.concat()].concat()
            })
        })
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_frame_ends_where_it_ends_however_it_arrives(first in frame(), second in frame(), step in 1..9usize) {
            let bytes = [&first[..], &second].concat();
            let mut scan = FrameScanner::default();
            let mut arrived = (1..).map(|turn| &bytes[..bytes.len().min(turn * step)]);
            prop_assert_eq!(arrived.find_map(|so_far| scan.advance(so_far).unwrap()), Some(first.len()));
        }

        #[test]
        fn no_input_panics(bytes in "[$*%|>0-9a\r\n-]{1,24}") {
            let length = FrameScanner::default().advance(bytes.as_bytes()).ok().flatten().unwrap_or(bytes.len());
            prop_assert!(first_words(&bytes.as_bytes()[..length]).concat().len() <= length);
        }
    }

    #[test]
    fn a_huge_frame_is_refused_at_its_first_line() {
        assert!(FrameScanner::default().advance(b"*1\r\n$99999999999\r\n").is_err());
    }
}
