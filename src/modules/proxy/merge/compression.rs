//! The gzip (RFC 1952) of merged replies.

mod deflate;

use crc32fast::Hasher;

use self::deflate::Deflater;

const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const EMPTY_LAST_BLOCK: [u8; 5] = [1, 0, 0, 0xff, 0xff];
/// How much is compressed at a time, which bounds the room that takes.
const PIECE_BYTES: usize = 80 << 10;

/// Writes one gzip stream.
#[derive(Default)]
pub struct GzipWriter {
    checksum: Hasher,
    length: u32,
    has_begun: bool,
    deflater: Option<Box<Deflater>>,
}

impl GzipWriter {
    /// The bytes that stand for `input`. A reader that has them can decode all of it.
    pub fn write(&mut self, input: &[u8]) -> Vec<u8> {
        let mut out = if std::mem::replace(&mut self.has_begun, true) { Vec::new() } else { GZIP_HEADER.to_vec() };
        self.checksum.update(input);
        self.length = self.length.wrapping_add(input.len() as u32);
        for piece in input.chunks(PIECE_BYTES) {
            out.extend_from_slice(self.deflater.get_or_insert_default().write(piece));
        }
        out
    }

    /// Like [`write`](Self::write), and ends the stream.
    pub fn finish(&mut self, input: &[u8]) -> Vec<u8> {
        let mut out = self.write(input);
        out.extend(EMPTY_LAST_BLOCK);
        out.extend(self.checksum.clone().finalize().to_le_bytes());
        out.extend(self.length.to_le_bytes());
        out
    }

    /// Frees the room for compressing, since the next write may be hours away.
    pub fn shrink(&mut self) {
        self.deflater = None;
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    /// Random bytes or ASCII, each run of which is followed by a copy of earlier ones.
    fn input(runs: &[(usize, usize, usize)], random: &mut fastrand::Rng) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &(fresh, distance, copied) in runs {
            let highest = [127, 130, 255][copied % 3];
            bytes.extend((0..fresh).map(|_| random.u8(..=highest)));
            let Some(start) = bytes.len().checked_sub(distance) else { continue };
            (start..start + copied).for_each(|at| bytes.push(bytes[at]));
        }
        bytes
    }

    #[test]
    fn the_worst_input_fits_and_repeated_objects_shrink() {
        let mut random = fastrand::Rng::with_seed(1);
        let worst: Vec<u8> = (0..PIECE_BYTES).map(|_| random.u8(144..)).collect();
        assert!(GzipWriter::default().write(&worst).len() <= PIECE_BYTES * 9 / 8 + 32);
        let similar =
            input(&[(3000, 3000, 3000)].into_iter().chain([(10, 3000, 500); 200]).collect::<Vec<_>>(), &mut random);
        assert!(GzipWriter::default().write(&similar).len() < similar.len() / 10);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn zlib_reads_each_write_at_once(
            writes in prop::collection::vec(
                prop::collection::vec(
                    (
                        prop_oneof![9 => 0..40usize, 1 => 32_700..32_800usize],
                        prop_oneof![1..40usize, 1..40_000usize, 32_760..32_775usize],
                        0..800usize,
                    ),
                    0..12,
                ),
                0..5,
            ),
        ) {
            let mut random = fastrand::Rng::with_seed(1);
            let mut gzip = GzipWriter::default();
            let mut reader = flate2::write::GzDecoder::new(Vec::new());
            let mut written = Vec::new();
            for runs in writes {
                let input = input(&runs, &mut random);
                reader.write_all(&gzip.write(&input)).and_then(|()| reader.flush()).unwrap();
                if input.len().is_multiple_of(4) {
                    gzip.shrink();
                }
                written.extend(input);
                prop_assert!(*reader.get_ref() == written);
            }
            reader.write_all(&gzip.finish(b"end")).unwrap();
            prop_assert!(reader.finish().unwrap() == [&written[..], b"end"].concat());
        }
    }
}
