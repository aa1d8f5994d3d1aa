//! A deflate encoder (RFC 1951) for lists of similar objects.
//!
//! It works on its input in place, where zlib copies it through a sliding window, and its table fits the first-level
//! cache. That makes it markedly faster than zlib's fastest level, at the same ratio. It keeps nothing between
//! calls, so a watch that is idle needs no memory for it.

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
        self.bits |= u64::from(code) << self.count;
        self.count += count;
        // Writing all eight bytes and keeping the whole ones needs no branch.
        self.out[self.length..self.length + 8].copy_from_slice(&self.bits.to_le_bytes());
        self.length += self.count as usize / 8;
        self.bits >>= self.count & !7;
        self.count &= 7;
    }

    #[inline(always)]
    fn put_literals(&mut self, bytes: &[u8]) {
        for &byte in bytes {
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
        let equal = wide::u8x32::from(*earlier).simd_eq(wide::u8x32::from(*later)).to_bitmask();
        if equal != u32::MAX {
            return length + equal.trailing_ones() as usize;
        }
        length += 32;
    }
    length
}

/// The most bytes that [`deflate`] writes for `length` bytes. A literal takes up to nine bits, and a match less.
pub fn max_deflated_bytes(length: usize) -> usize {
    length + length / 8 + 32
}

/// Writes blocks that stand for `input`, end at a whole byte, and are not the last. Returns their length.
pub fn deflate(input: &[u8], out: &mut [u8]) -> usize {
    let mut writer = BitWriter { out, length: 0, bits: 0, count: 0 };
    // Not the last block, and with the fixed code.
    writer.put((0b010, 3));
    let key = |bytes: u64| bytes << (64 - 8 * HASHED_BYTES);
    let mut last_seen = [0_u32; 1 << TABLE_BITS];
    let mut distance = 1;
    let mut written = 0;
    let mut at = 1;
    while let Some(bytes) = word(input, at) {
        let slot = &mut last_seen[(key(bytes).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TABLE_BITS)) as usize];
        let candidate = std::mem::replace(slot, at as u32) as usize;
        // After a field that differs, an object usually goes on like the one before it.
        if word(input, at - distance) != Some(bytes) {
            if word(input, candidate).map(key) != Some(key(bytes)) || at - candidate > MAX_DISTANCE {
                // What has not matched for long, such as a Secret's data, is searched in ever larger steps.
                at += 1 + (at - written) / 64;
                continue;
            }
            distance = at - candidate;
        }
        let length = common_length(&input[at - distance..], &input[at..]).max(HASHED_BYTES as usize);
        writer.put_literals(&input[written..at]);
        writer.put_match(length, distance);
        at += length;
        written = at;
    }
    writer.put_literals(&input[written..]);
    writer.put(symbol(END_OF_BLOCK));
    writer.put((0, 3));
    writer.put((0, (8 - writer.count) % 8));
    writer.put((EMPTY_BLOCK_LENGTHS, 32));
    writer.length
}
