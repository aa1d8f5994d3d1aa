//! Finding the end of an object or array, 64 bytes at a time.
//!
//! Each block becomes four bit masks. Unescaped quotes give a mask of the bytes inside strings, by a prefix XOR; the
//! brackets outside it move the depth.

use wide::u8x64;

use super::{Scan, ScanError};

pub const BLOCK_BYTES: usize = 64;
const MAX_DEPTH: u32 = 1000;

/// The state of a search for the end of a value. It can stop at the end of the input and go on when there is more.
#[derive(Clone, Copy, Default)]
pub struct Skipper {
    depth: u32,
    lexer: Lexer,
}

/// What one block has to know of those before it.
#[derive(Clone, Copy, Default)]
pub struct Lexer {
    /// A mask that is all ones inside a string, and zero outside.
    in_string: u64,
    /// One if the next byte follows a backslash.
    escaped: u64,
}

/// The bytes of one block by their meaning, the first in the lowest bit.
pub struct Masks {
    /// What follows a backslash.
    pub escaped: u64,
    pub quotes: u64,
    /// Strings, with their opening quotes and without their closing ones.
    pub strings: u64,
    pub opens: u64,
    pub closes: u64,
}

#[inline(always)]
pub fn find(bytes: u8x64, byte: u8) -> u64 {
    bytes.simd_eq(u8x64::splat(byte)).to_bitmask()
}

impl Lexer {
    /// Reads a block of which `length` bytes are input.
    #[inline(always)]
    pub fn masks(&mut self, bytes: u8x64, length: usize) -> Masks {
        let mut escaped = u128::from(self.escaped);
        let mut backslashes = find(bytes, b'\\') & !self.escaped;
        while backslashes != 0 {
            let first = backslashes & backslashes.wrapping_neg();
            escaped |= u128::from(first) << 1;
            backslashes &= !(first | first << 1);
        }
        self.escaped = (escaped >> length) as u64 & 1;
        let escaped = escaped as u64;

        let quotes = find(bytes, b'"') & !escaped;
        let strings = prefix_xor(quotes) ^ self.in_string;
        self.in_string = ((strings as i64) >> 63) as u64;

        // Square brackets differ from curly ones in this one bit.
        let folded = bytes | u8x64::splat(0x20);
        Masks { escaped, quotes, strings, opens: find(folded, b'{') & !strings, closes: find(folded, b'}') & !strings }
    }
}

impl Skipper {
    /// Scans more input, the first of which must start with `{` or `[`. Returns how much of this input the value took,
    /// once it has ended.
    pub fn feed(&mut self, input: &[u8]) -> Scan<Option<usize>> {
        let (blocks, rest) = input.as_chunks::<BLOCK_BYTES>();
        for (index, block) in blocks.iter().enumerate() {
            if let Some(length) = self.block(block, BLOCK_BYTES)? {
                return Ok(Some(index * BLOCK_BYTES + length));
            }
        }
        let mut padded = [b' '; BLOCK_BYTES];
        padded[..rest.len()].copy_from_slice(rest);
        Ok(self.block(&padded, rest.len())?.map(|length| input.len() - rest.len() + length))
    }

    #[inline(always)]
    fn block(&mut self, block: &[u8; BLOCK_BYTES], length: usize) -> Scan<Option<usize>> {
        let Masks { opens, closes, .. } = self.lexer.masks(u8x64::from_array(*block), length);
        // Most brackets in an object's managed fields are `{}`, which changes nothing. A value of its own has to end.
        let pairs = opens & closes >> 1 & !u64::from(self.depth == 0);
        let mut brackets = (opens | closes) & !(pairs | pairs << 1);
        while brackets != 0 {
            let at = brackets.trailing_zeros();
            self.depth = (self.depth + 2 * ((opens >> at) as u32 & 1)).wrapping_sub(1);
            if self.depth == 0 {
                return Ok(Some(at as usize + 1));
            }
            brackets &= brackets - 1;
        }
        if self.depth > MAX_DEPTH { Err(ScanError::Malformed("it nests deeper than 1000 levels")) } else { Ok(None) }
    }
}

/// The running parity of `bits`: bit N of the result is the parity of bits 0 to N.
#[inline(always)]
pub fn prefix_xor(bits: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(bits, |bits, shift| bits ^ (bits << shift))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::modules::proxy::json::arbitrary;

    #[test]
    fn endless_nesting_is_refused() {
        assert!(Skipper::default().feed(&[b'['; 1100]).is_err());
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn the_end_is_found_wherever_the_input_is_cut(value in arbitrary::value(), size in 1..200usize) {
            let json = serde_json::json!([value]).to_string();
            let input = format!("{json},\"]}}");
            let mut skipper = Skipper::default();
            let mut fed = 0;
            let end = input.as_bytes().chunks(size).find_map(|chunk| {
                let end = skipper.feed(chunk).unwrap().map(|length| fed + length);
                fed += chunk.len();
                end
            });
            prop_assert_eq!(end, Some(json.len()));
        }
    }
}
