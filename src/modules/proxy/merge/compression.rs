//! The gzip of merged replies.

use flate2::{Compress, Compression, Crc, FlushCompress};

use crate::net::kube_http::ApiError;

/// The memory of a compressor.
pub const COMPRESSOR_BYTES: usize = 400 << 10;

// From RFC 1951 and 1952.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const EMPTY_BLOCK: [u8; 5] = [0, 0, 0, 0xff, 0xff];
const EMPTY_LAST_BLOCK: [u8; 5] = [1, 0, 0, 0xff, 0xff];

/// Writes one gzip stream, and can go on without its compressor. A watch may last for hours, and only its initial
/// events are worth that memory.
pub struct GzipWriter {
    compressor: Option<Compress>,
    checksum: Crc,
    has_begun: bool,
}

impl Default for GzipWriter {
    fn default() -> Self {
        Self { compressor: Some(Compress::new(Compression::fast(), false)), checksum: Crc::new(), has_begun: false }
    }
}

impl GzipWriter {
    /// The bytes that stand for `input`. A reader that has them can decode all of it.
    pub fn write(&mut self, input: &[u8]) -> Result<Vec<u8>, ApiError> {
        let mut out = if std::mem::replace(&mut self.has_begun, true) { Vec::new() } else { GZIP_HEADER.to_vec() };
        self.checksum.update(input);
        match &mut self.compressor {
            _ if input.is_empty() => {}
            Some(compressor) => compress(compressor, input, &mut out)?,
            None => store(input, &mut out),
        }
        Ok(out)
    }

    /// Like [`write`](Self::write), and ends the stream.
    pub fn finish(&mut self, input: &[u8]) -> Result<Vec<u8>, ApiError> {
        let mut out = self.write(input)?;
        out.extend(EMPTY_LAST_BLOCK);
        out.extend(self.checksum.sum().to_le_bytes());
        out.extend(self.checksum.amount().to_le_bytes());
        Ok(out)
    }

    /// Frees the compressor. What follows is stored as it is.
    pub fn stop_compressing(&mut self) {
        self.compressor = None;
    }
}

fn compress(compressor: &mut Compress, mut input: &[u8], out: &mut Vec<u8>) -> Result<(), ApiError> {
    loop {
        out.reserve(input.len() / 8 + 1024);
        let before = compressor.total_in();
        compressor
            .compress_vec(input, out, FlushCompress::Sync)
            .map_err(|error| ApiError::unavailable(format!("cannot compress the reply: {error}")))?;
        input = &input[(compressor.total_in() - before) as usize..];
        if input.is_empty() && out.len() < out.capacity() {
            return Ok(());
        }
    }
}

fn store(input: &[u8], out: &mut Vec<u8>) {
    for block in input.chunks(u16::MAX.into()) {
        let length = block.len() as u16;
        out.push(0);
        out.extend([length, !length].map(u16::to_le_bytes).as_flattened());
        out.extend_from_slice(block);
    }
    // Go's reader hands over what it has only at an empty block.
    out.extend(EMPTY_BLOCK);
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig { cases: 64, ..crate::util::seeded() })]

    #[test]
    fn each_write_can_be_read_at_once_with_or_without_the_compressor(
        writes in proptest::collection::vec((0..80_000usize, 1..=255u8), 0..4),
        stops_at in 0..5usize,
    ) {
        use std::io::Write;

        let mut random = fastrand::Rng::with_seed(1);
        let mut gzip = GzipWriter::default();
        let mut reader = flate2::write::GzDecoder::new(Vec::new());
        let mut written = Vec::new();
        for (index, (length, alphabet)) in writes.into_iter().enumerate() {
            if index == stops_at {
                gzip.stop_compressing();
            }
            let input: Vec<u8> = (0..length).map(|_| random.u8(..alphabet)).collect();
            reader.write_all(&gzip.write(&input).unwrap()).and_then(|()| reader.flush()).unwrap();
            written.extend(input);
            proptest::prop_assert!(*reader.get_ref() == written);
        }
        reader.write_all(&gzip.finish(b"end").unwrap()).unwrap();
        proptest::prop_assert!(reader.finish().unwrap() == [&written[..], b"end"].concat());
    }
}
