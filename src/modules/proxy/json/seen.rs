//! Values that recur from one item to the next, and so need to be checked only once.
//!
//! The objects of one workload differ in little but names, IDs and times. A value that equals a valid one, except for
//! plain characters in its strings, is valid too, and comparing is much cheaper than checking.

use std::collections::VecDeque;

use parking_lot::Mutex;
use wide::u8x64;

use super::{
    Cursor, Scan,
    skip::{BLOCK_BYTES, Lexer, find},
};

const MAX_VALUES: usize = 8;
const MAX_VALUE_BYTES: usize = 8 << 10;
/// How much text all of the values may have together.
const MAX_BYTES: usize = 24 << 10;

/// The latest objects and arrays that a strict cursor has passed, the last used first.
#[derive(Default)]
pub struct SeenValues(Mutex<VecDeque<Template>>);

impl SeenValues {
    /// Passes over the value that comes next.
    pub(super) fn pass(&self, json: &mut Cursor<'_>) -> Scan<()> {
        if !matches!(json.peek()?, b'{' | b'[') {
            return json.value().map(drop);
        }
        let mut seen = self.0.lock();
        // A value ends where its bracket closes, so a known one cannot be the start of another.
        let known = seen.iter().position(|template| template.fits_start_of(&json.input[json.at..]));
        if let Some(template) = known.and_then(|index| seen.remove(index)) {
            json.at += template.length;
            seen.push_front(template);
            return Ok(());
        }
        let value = &json.input[json.value()?];
        if value.len() <= MAX_VALUE_BYTES {
            seen.push_front(Template::of(value));
            while seen.len() > MAX_VALUES || seen.iter().map(|template| template.length).sum::<usize>() > MAX_BYTES {
                seen.pop_back();
            }
        }
        Ok(())
    }
}

/// A valid value, and where another may differ from it.
struct Template {
    blocks: Vec<Block>,
    length: usize,
}

struct Block {
    bytes: [u8; BLOCK_BYTES],
    /// The bytes that belong to the value.
    used: u64,
    /// The bytes inside strings, away from any escape.
    free: u64,
}

impl Template {
    fn of(value: &[u8]) -> Self {
        let mut lexer = Lexer::default();
        let mut carried = 0;
        let block = |chunk: &[u8]| {
            let mut bytes = [b' '; BLOCK_BYTES];
            bytes[..chunk.len()].copy_from_slice(chunk);
            let vector = u8x64::from_array(bytes);
            let masks = lexer.masks(vector, BLOCK_BYTES);
            // The longest escape has five bytes after its backslash.
            let backslashes = u128::from(find(vector, b'\\'));
            let escapes = (0..=5).fold(carried, |escapes, shift| escapes | backslashes << shift);
            carried = escapes >> BLOCK_BYTES;
            let free = masks.strings & !masks.quotes & !(escapes as u64);
            Block { bytes, used: u64::MAX >> (BLOCK_BYTES - chunk.len()), free }
        };
        Self { blocks: value.chunks(BLOCK_BYTES).map(block).collect(), length: value.len() }
    }

    fn fits_start_of(&self, input: &[u8]) -> bool {
        let input = input.as_chunks::<BLOCK_BYTES>().0;
        input.len() >= self.blocks.len()
            && self.blocks.iter().zip(input).all(|(block, &bytes)| {
                let bytes = u8x64::from_array(bytes);
                let differing = !bytes.simd_eq(u8x64::from_array(block.bytes)).to_bitmask() & block.used;
                let special = || find(bytes, b'"') | find(bytes, b'\\') | find(bytes & u8x64::splat(0xe0), 0);
                differing == 0 || differing & (!block.free | special()) == 0
            })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};
    use serde::de::IgnoredAny;

    use super::*;
    use crate::modules::proxy::json::arbitrary;

    fn padded(value: &[u8]) -> Vec<u8> {
        [value, &[b','; BLOCK_BYTES]].concat()
    }

    #[test]
    fn only_plain_characters_in_strings_may_differ() {
        let template = Template::of(br#"{"a":"\u00e9 web-1","b":10}"#);
        let fits = |value: &str| template.fits_start_of(&padded(value.as_bytes()));
        assert!(fits(r#"{"z":"\u00e9 api{2","b":10}"#));
        assert!(!fits(r#"{"a":"\u00x9 web-1","b":10}"#));
        assert!(!fits(r#"{"a":"\u00e9 web"1","b":10}"#));
        assert!(!fits(r#"{"a":"\u00e9 web-1","b":01}"#));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, ..crate::util::seeded() })]

        #[test]
        fn what_fits_a_template_is_valid(
            value in arbitrary::value(),
            padding in 0..70usize,
            edits in prop::collection::vec((any::<Index>(), r#"[{}\[\]:,"\\ \n\x01aux0]"#), 0..3),
        ) {
            let mut json = serde_json::json!(["x".repeat(padding) + "\u{1}yy", value]).to_string().into_bytes();
            let template = Template::of(&json);
            prop_assert!(template.fits_start_of(&padded(&json)));
            for (at, byte) in edits {
                let at = at.index(json.len());
                json[at] = byte.as_bytes()[0];
            }
            let is_valid = serde_json::from_slice::<IgnoredAny>(&json).is_ok();
            prop_assert!(is_valid || !template.fits_start_of(&padded(&json)));
        }
    }
}
