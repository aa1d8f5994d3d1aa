//! A deflate encoder (RFC 1951) for lists of similar objects.
//!
//! An object usually goes on like the one before it, but for a few short values. So after each match, the encoder looks
//! for the place where the same distance matches again, and searches its table only if there is none nearby. That makes
//! it several times faster than zlib's fastest level, at the same ratio.

use wide::{u8x32, u8x64};

/// How much earlier input is kept for the next call to refer to.
const HISTORY_BYTES: usize = 16 << 10;
const MAX_DISTANCE: usize = 32 << 10;
const MAX_MATCH: usize = 258;
/// The shortest match that is looked for, and the shortest that the format has.
const HASHED_BYTES: u32 = 6;
const MIN_MATCH: usize = 3;
const TABLE_BITS: u32 = 12;
const END_OF_BLOCK: usize = 256;
/// The length of an empty stored block, and its complement. Such a block makes a reader hand over what it has.
const EMPTY_BLOCK_LENGTHS: u32 = 0xffff_0000;

/// Some bits, the first in the lowest, and how many they are.
type Code = (u32, u32);

const LITERALS: [Code; 256] = {
    let mut codes = [(0, 0); 256];
    let mut byte = 0;
    while byte < codes.len() {
        codes[byte] = symbol(byte);
        byte += 1;
    }
    codes
};

/// The code of each length of a match, with its extra bits.
const LENGTHS: [Code; MAX_MATCH + 1] = {
    let mut codes = [(0, 0); MAX_MATCH + 1];
    let mut length = MIN_MATCH;
    while length < MAX_MATCH {
        let excess = (length - MIN_MATCH) as u32;
        let extra = (excess | 4).ilog2() - 2;
        let (code, bits) = symbol(257 + (4 * extra + (excess >> extra)) as usize);
        codes[length] = (code | (excess & ((1 << extra) - 1)) << bits, bits + extra);
        length += 1;
    }
    codes[MAX_MATCH] = symbol(285);
    codes
};

/// A symbol in the fixed Huffman code.
const fn symbol(number: usize) -> Code {
    let (code, bits) = match number {
        ..144 => (0x30 + number, 8),
        144..256 => (0x190 + number - 144, 9),
        256..280 => (number - 256, 7),
        _ => (0xc0 + number - 280, 8),
    };
    ((code as u32).reverse_bits() >> (32 - bits), bits)
}

fn distance_code(distance: usize) -> Code {
    let excess = distance as u32 - 1;
    let extra = (excess | 2).ilog2() - 1;
    let code = ((2 * extra + (excess >> extra)) as u8).reverse_bits() >> 3;
    (u32::from(code) | (excess & ((1 << extra) - 1)) << 5, 5 + extra)
}

struct BitWriter<'a> {
    out: &'a mut [u8],
    length: usize,
    bits: u64,
    count: u32,
}

impl BitWriter<'_> {
    #[inline(always)]
    fn put(&mut self, (code, count): Code) {
        self.put_bits(code.into(), count);
    }

    /// Takes up to 56 bits.
    #[inline(always)]
    fn put_bits(&mut self, bits: u64, count: u32) {
        self.bits |= bits << self.count;
        self.count += count;
        // Writing all eight bytes and keeping the whole ones needs no branch.
        self.out[self.length..self.length + 8].copy_from_slice(&self.bits.to_le_bytes());
        self.length += self.count as usize / 8;
        self.bits >>= self.count & !7;
        self.count &= 7;
    }

    /// Writes the first `count` of `bytes`.
    #[inline(always)]
    fn put_literals(&mut self, mut bytes: &[u8], mut count: usize) {
        // The code of an ASCII byte is that byte plus 0x30, in eight bits, so seven are made at once.
        while let Some(ascii) = word(bytes, 0).filter(|word| word & 0x80_8080_8080_8080 == 0) {
            let taken = count.min(7);
            let codes = ascii.wrapping_add(0x30_3030_3030_3030).reverse_bits().swap_bytes();
            self.put_bits(codes & ((1 << (8 * taken)) - 1), 8 * taken as u32);
            if taken == count {
                return;
            }
            (bytes, count) = (&bytes[taken..], count - taken);
        }
        for &byte in &bytes[..count] {
            self.put(LITERALS[usize::from(byte)]);
        }
    }

    #[inline(always)]
    fn put_match(&mut self, mut length: usize, distance: usize) {
        let (distance, distance_bits) = distance_code(distance);
        while length > 0 {
            let part = if length <= MAX_MATCH { length } else { MAX_MATCH.min(length - MIN_MATCH) };
            let (code, bits) = LENGTHS[part];
            self.put((code | distance << bits, bits + distance_bits));
            length -= part;
        }
    }
}

#[inline(always)]
fn word(input: &[u8], at: usize) -> Option<u64> {
    input.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
}

/// How many bytes `later` has in common with the start of `earlier`, as far as they fill whole blocks.
#[inline(always)]
fn common_length(earlier: &[u8], later: &[u8]) -> usize {
    let mut length = 0;
    for (earlier, later) in earlier.as_chunks::<32>().0.iter().zip(later.as_chunks::<32>().0) {
        let equal = u8x32::from(*earlier).simd_eq(u8x32::from(*later)).to_bitmask();
        if equal != u32::MAX {
            return length + equal.trailing_ones() as usize;
        }
        length += 32;
    }
    length
}

/// How far `later` goes before it has eight bytes in a row in common with `earlier`. Zero if that is not nearby.
#[inline(always)]
fn differing_length(earlier: &[u8], later: &[u8]) -> usize {
    let (Some(&earlier), Some(&later)) = (earlier.first_chunk(), later.first_chunk()) else { return 0 };
    let equal = u8x64::from_array(earlier).simd_eq(u8x64::from_array(later)).to_bitmask();
    let runs = [1, 2, 4].into_iter().fold(equal, |runs, shift| runs & runs >> shift);
    runs.trailing_zeros() as usize % 64
}

/// The most bytes that [`Deflater::write`] writes for `length` bytes. A literal takes up to nine bits, and a match less.
fn max_deflated_bytes(length: usize) -> usize {
    length + length / 8 + 32
}

/// The encoder of one stream. A new one may take over between any two writes.
pub struct Deflater {
    /// The end of the earlier input, and then the present one.
    window: Vec<u8>,
    /// Where in `window` each hash was last seen.
    last_seen: [u32; 1 << TABLE_BITS],
    /// The distance of the last match.
    distance: usize,
    out: Vec<u8>,
}

impl Default for Deflater {
    fn default() -> Self {
        Self { window: Vec::new(), last_seen: [0; 1 << TABLE_BITS], distance: 1, out: Vec::new() }
    }
}

impl Deflater {
    /// Blocks that stand for `input`, end at a whole byte, and are not the last.
    pub fn write(&mut self, input: &[u8]) -> &[u8] {
        let forgotten = self.window.len().saturating_sub(HISTORY_BYTES);
        self.window.drain(..forgotten);
        self.last_seen.iter_mut().for_each(|at| *at = at.saturating_sub(forgotten as u32));
        let start = self.window.len();
        self.window.reserve_exact(input.len());
        self.window.extend_from_slice(input);
        self.out.resize(self.out.len().max(max_deflated_bytes(input.len())), 0);
        let length = self.encode(start);
        &self.out[..length]
    }

    /// Encodes the window from `start` on. Returns the length of the output.
    fn encode(&mut self, start: usize) -> usize {
        let input = &self.window[..];
        let mut writer = BitWriter { out: &mut self.out, length: 0, bits: 0, count: 0 };
        // Not the last block, and with the fixed code.
        writer.put((0b010, 3));
        let key = |bytes: u64| bytes << (64 - 8 * HASHED_BYTES);
        let mut written = start;
        let mut at = start.max(1);
        let mut distance = self.distance.min(at);
        while let Some(bytes) = word(input, at) {
            let hash = key(bytes).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TABLE_BITS);
            let candidate = std::mem::replace(&mut self.last_seen[hash as usize], at as u32) as usize;
            if word(input, at - distance) != Some(bytes) {
                if word(input, candidate).map(key) != Some(key(bytes)) || at - candidate > MAX_DISTANCE {
                    // What has not matched for long, such as a Secret's data, is searched in ever larger steps.
                    at += 1 + (at - written) / 64;
                    continue;
                }
                distance = at - candidate;
            }
            let length = common_length(&input[at - distance..], &input[at..]).max(HASHED_BYTES as usize);
            writer.put_literals(&input[written..], at - written);
            writer.put_match(length, distance);
            written = at + length;
            at = written + differing_length(&input[written - distance..], &input[written..]);
        }
        writer.put_literals(&input[written..], input.len() - written);
        writer.put(symbol(END_OF_BLOCK));
        writer.put((0, 3));
        writer.put((0, (8 - writer.count) % 8));
        writer.put((EMPTY_BLOCK_LENGTHS, 32));
        self.distance = distance;
        writer.length
    }
}
