//! Checking the grammar of an object or array in the same pass that finds its end, 64 bytes at a time.
//!
//! It knows only JSON without white space, as API servers write it. What it does not accept may still be valid, and is
//! left to serde, which takes several times as long.

use wide::u8x64;

use super::skip::{BLOCK_BYTES, Lexer, Masks, find, prefix_xor};

/// The deepest nesting that [`Nesting::stack`] holds.
const MAX_DEPTH: u32 = 62;

/// The length of the object or array that `input` starts with, if that is whole and certainly valid.
pub fn valid_length(input: &[u8]) -> Option<usize> {
    let mut checker = Checker::new();
    let (blocks, rest) = input.as_chunks::<BLOCK_BYTES>();
    let mut padded;
    for index in 0..=blocks.len() {
        let block = match blocks.get(index) {
            Some(block) => block,
            None => {
                padded = [b' '; BLOCK_BYTES];
                padded[..rest.len()].copy_from_slice(rest);
                &padded
            }
        };
        let start = index * BLOCK_BYTES;
        if let Some(length) = checker.block(block, &input[start..])? {
            return Some(start + length);
        }
    }
    None
}

/// The open brackets.
struct Nesting {
    /// One bit for each, the innermost lowest, which is set for an object. One more bit is set above them.
    stack: u64,
}

/// What the brackets of one block have done.
struct Brackets {
    /// The bytes after which an object is the innermost value.
    in_object: u64,
    /// The length of the block up to the bracket that closes the whole value.
    end: Option<usize>,
}

impl Nesting {
    /// `None` if a bracket closes one of the other kind, or they nest too deep.
    #[inline(always)]
    fn follow(&mut self, block: &[u8; BLOCK_BYTES], opens: u64, closes: u64) -> Option<Brackets> {
        let in_object_before = (self.stack & 1).wrapping_neg();
        let mut changes = 0;
        let mut faults = 0;
        let mut end = None;
        let mut brackets = opens | closes;
        while brackets != 0 {
            let at = brackets.trailing_zeros() as usize;
            let is_open = opens >> at & 1;
            let is_curly = u64::from(block[at % BLOCK_BYTES] >> 5 & 1);
            let stack = if is_open == 1 { self.stack << 1 | is_curly } else { self.stack >> 1 };
            faults |= (!is_open & (self.stack ^ is_curly) & 1) | stack >> MAX_DEPTH;
            changes |= ((self.stack ^ stack) & 1) << at;
            self.stack = stack;
            if stack == 1 {
                end = Some(at + 1);
                break;
            }
            brackets &= brackets - 1;
        }
        (faults == 0).then(|| Brackets { in_object: prefix_xor(changes) ^ in_object_before, end })
    }
}

/// The last bit of a mask, kept for the next block.
#[derive(Default)]
struct Carry(u64);

impl Carry {
    /// The bytes that directly follow those in `mask`.
    #[inline(always)]
    fn after(&mut self, mask: u64) -> u64 {
        mask << 1 | std::mem::replace(&mut self.0, mask >> 63)
    }
}

struct Checker {
    lexer: Lexer,
    nesting: Nesting,
    before_key: Carry,
    before_value: Carry,
    opens: Carry,
    scalars: Carry,
    key_ends: Carry,
    is_in_key: bool,
}

impl Checker {
    fn new() -> Self {
        Self {
            lexer: Lexer::default(),
            nesting: Nesting { stack: 1 },
            before_key: Carry::default(),
            before_value: Carry(1),
            opens: Carry::default(),
            scalars: Carry::default(),
            key_ends: Carry::default(),
            is_in_key: false,
        }
    }

    /// Checks one block, with which `input` starts. `None` for a fault, and else the value's end if that is here.
    #[inline(always)]
    #[expect(clippy::option_option, reason = "a fault has no cause to tell, since serde is asked next")]
    fn block(&mut self, block: &[u8; BLOCK_BYTES], input: &[u8]) -> Option<Option<usize>> {
        let bytes = u8x64::from_array(*block);
        let Masks { escaped, quotes, strings, opens, closes } = self.lexer.masks(bytes, BLOCK_BYTES);
        // Most brackets in an object's managed fields are `{}`, which changes nothing. A value of its own has to end.
        let pairs = find(bytes, b'{') & opens & (find(bytes, b'}') >> 1) & !u64::from(self.nesting.stack == 1);
        let Brackets { in_object, end } = self.nesting.follow(block, opens & !pairs, closes & !(pairs << 1))?;
        let colons = find(bytes, b':') & !strings;
        let commas = find(bytes, b',') & !strings;
        let scalars = !(strings | quotes | opens | closes | colons | commas);
        let scalar_starts = scalars & !self.scalars.after(scalars);

        let empty = self.opens.after(opens) & closes;
        let keys = self.before_key.after((opens | commas) & in_object) & !empty;
        let values = self.before_value.after(colons | (opens | commas) & !in_object) & !empty;
        // Adding a key's first bit to the run of ones that is its string carries to its closing quote.
        let (sum, is_in_key) = strings.overflowing_add(keys | u64::from(self.is_in_key));
        self.is_in_key = is_in_key;
        let string_starts = quotes & strings;

        // These leave only a comma or a closing bracket to follow a value.
        let faults = (keys & !string_starts)
            | (values ^ (string_starts & !keys | opens | scalar_starts))
            | (colons ^ self.key_ends.after(sum & quotes & !strings))
            | find(bytes & u8x64::splat(0xe0), 0);
        let own = end.map_or(u64::MAX, |length| u64::MAX >> (BLOCK_BYTES - length));
        let is_valid = faults & own == 0
            && bits(escaped & own).all(|at| input.get(at..).is_some_and(starts_with_escape))
            && bits(scalar_starts & own).all(|at| input.get(at..).is_some_and(starts_with_scalar));
        is_valid.then_some(end)
    }
}

#[inline(always)]
fn bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let at = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(at)
    })
}

/// Whether `input` starts with what may follow a backslash.
fn starts_with_escape(input: &[u8]) -> bool {
    match input {
        [b'u', a, b, c, d, ..] => [a, b, c, d].into_iter().all(u8::is_ascii_hexdigit),
        [letter, ..] => matches!(letter, b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't'),
        [] => false,
    }
}

/// Whether `input` starts with a number, `true`, `false` or `null`, and then a comma or a closing bracket.
pub fn starts_with_scalar(input: &[u8]) -> bool {
    let literal = [&b"true"[..], b"false", b"null"].into_iter().find_map(|word| input.strip_prefix(word));
    matches!(literal.or_else(|| after_number(input)), Some([b',' | b'}' | b']', ..]))
}

fn after_number(input: &[u8]) -> Option<&[u8]> {
    let unsigned = input.strip_prefix(b"-").unwrap_or(input);
    let mut rest = unsigned.strip_prefix(b"0").or_else(|| after_digits(unsigned))?;
    if let [b'.', fraction @ ..] = rest {
        rest = after_digits(fraction)?;
    }
    match rest {
        [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] => after_digits(exponent),
        _ => Some(rest),
    }
}

fn after_digits(input: &[u8]) -> Option<&[u8]> {
    let count = input.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (count > 0).then(|| &input[count..])
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};
    use serde::de::IgnoredAny;

    use super::*;
    use crate::modules::proxy::json::{Splice, Stamp, arbitrary};

    const TOKEN: &str = r#"[{}\[\]:,"\\ \n\x01aeu0-9.+-]|""|"a":|true|nul|\\u00e9|1e-5|"#;

    fn is_valid(json: &[u8]) -> bool {
        serde_json::from_slice::<IgnoredAny>(json).is_ok()
    }

    #[test]
    fn nesting_too_deep_for_the_stack_is_left_to_serde() {
        let nested = |depth| ["[".repeat(depth), "]".repeat(depth)].concat();
        assert_eq!([61, 62, 200].map(|depth| valid_length(nested(depth).as_bytes())), [Some(122), None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, ..crate::util::seeded() })]

        #[test]
        fn all_compact_json_is_accepted_and_nothing_that_serde_refuses(
            value in arbitrary::value(),
            padding in 0..70usize,
            edits in prop::collection::vec((any::<Index>(), 0..2usize, TOKEN), 0..3),
        ) {
            let metadata = serde_json::json!({"a": "x".repeat(padding), "b": -1.5e30, "name": "n", "z": value});
            let mut json = serde_json::json!({"metadata": metadata, "spec": [value, 0, {}]}).to_string().into_bytes();
            prop_assert_eq!(valid_length(&[&json[..], b",{\"\\"].concat()), Some(json.len()));
            for (at, removed, added) in edits {
                let at = 1 + at.index(json.len() - 1);
                json.splice(at..at + removed, added.bytes());
            }
            prop_assert!(valid_length(&json).is_none_or(|length| is_valid(&json[..length])));

            let mut out = Vec::new();
            let mut strict = Splice::new(&json, &mut out);
            strict.is_strict = true;
            match Stamp::default().object(&mut strict) {
                Ok(()) => prop_assert!(is_valid(&json[..strict.at])),
                // Keys and names have to be text as well.
                Err(_) => prop_assert!(serde_json::from_slice::<serde_json::Value>(&json).is_err()),
            }
        }
    }
}
