//! Walking the top levels of a JSON value, and copying it with edits.

use std::{
    borrow::Cow,
    ops::{Deref, DerefMut, Range},
};

use wide::u8x32;

use super::{
    Scan,
    ScanError::{Incomplete, Malformed},
    grammar::{starts_with_scalar, valid_length},
    skip::Skipper,
    validate,
};
use crate::util::tree::{TreeError, parse_json};

/// A position in JSON text.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub input: &'a [u8],
    pub at: usize,
    /// Whether the whole grammar of what is passed is checked.
    pub is_strict: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self { input, at: 0, is_strict: false }
    }

    /// Moves to the next byte that is not white space, and returns it.
    #[inline]
    pub fn peek(&mut self) -> Scan<u8> {
        loop {
            match *self.input.get(self.at).ok_or(Incomplete)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Ok(byte),
            }
        }
    }

    /// Moves past the next byte that is not white space, which must be `byte`.
    #[inline]
    pub fn expect(&mut self, byte: u8) -> Scan<()> {
        if self.peek()? != byte {
            return Err(Malformed("a bracket, quote or separator is missing"));
        }
        self.at += 1;
        Ok(())
    }

    /// Moves to the next element of an open array or object. Returns false after passing `close` instead.
    #[inline]
    pub fn next_element(&mut self, is_first: bool, close: u8) -> Scan<bool> {
        if self.peek()? == close {
            self.at += 1;
            return Ok(false);
        }
        if !is_first {
            self.expect(b',')?;
        }
        self.peek().map(|_| true)
    }

    /// Moves past the next key of an open object, to its value. Returns `None` after passing the closing brace.
    #[inline]
    pub fn next_key(&mut self, is_first: bool) -> Scan<Option<Cow<'a, [u8]>>> {
        if !self.next_element(is_first, b'}')? {
            return Ok(None);
        }
        let key = self.string()?;
        self.expect(b':')?;
        self.peek().map(|_| Some(key))
    }

    /// Reads a string with its escapes resolved, so that no spelling of a key goes unrecognised.
    #[inline]
    pub fn string(&mut self) -> Scan<Cow<'a, [u8]>> {
        let (range, has_escapes) = self.raw_string()?;
        if !has_escapes {
            return Ok(Cow::Borrowed(&self.input[range.start + 1..range.end - 1]));
        }
        let text: String =
            serde_json::from_slice(&self.input[range]).map_err(|_| Malformed("a string has a bad escape"))?;
        Ok(Cow::Owned(text.into_bytes()))
    }

    /// Skips a string. Returns where it was, quotes included, and whether it has escapes.
    #[inline]
    fn raw_string(&mut self) -> Scan<(Range<usize>, bool)> {
        self.expect(b'"')?;
        let start = self.at - 1;
        // Most strings are short and plain.
        if let Some(&bytes) = self.input[self.at..].first_chunk() {
            let bytes = u8x32::from(bytes);
            let is = |bytes: u8x32, byte| bytes.simd_eq(u8x32::splat(byte));
            let special = is(bytes, b'"') | is(bytes, b'\\') | is(bytes & u8x32::splat(0xe0), 0);
            let end = self.at + special.to_bitmask().trailing_zeros() as usize;
            if self.input.get(end) == Some(&b'"') {
                self.at = end + 1;
                return Ok((start..self.at, false));
            }
        }
        let mut has_escapes = false;
        loop {
            self.at +=
                memchr::memchr2(b'"', b'\\', self.input.get(self.at..).ok_or(Incomplete)?).ok_or(Incomplete)? + 1;
            if self.input[self.at - 1] == b'"' {
                let text = &self.input[start..self.at];
                if self.is_strict && (has_escapes || text.iter().copied().min() < Some(b' ')) {
                    validate(text)?;
                }
                return Ok((start..self.at, has_escapes));
            }
            self.at += 1;
            has_escapes = true;
        }
    }

    /// Skips any value and returns where it was.
    #[inline]
    pub fn value(&mut self) -> Scan<Range<usize>> {
        let first = self.peek()?;
        let start = self.at;
        let rest = &self.input[self.at..];
        self.at += match first {
            b'"' => return Ok(self.raw_string()?.0),
            b'{' | b'[' if let Some(length) = self.is_strict.then(|| valid_length(rest)).flatten() => {
                self.at += length;
                return Ok(start..self.at);
            }
            b'{' | b'[' => Skipper::default().feed(rest)?.ok_or(Incomplete)?,
            b'-' | b'0'..=b'9' | b't' | b'f' | b'n' => {
                let is_literal = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
                rest.iter().position(|byte| !is_literal(byte)).ok_or(Incomplete)?
            }
            _ => return Err(Malformed("a value is missing")),
        };
        if self.is_strict && !starts_with_scalar(rest) {
            validate(&self.input[start..self.at])?;
        }
        Ok(start..self.at)
    }

    /// Like [`parsed`](Self::parsed), for a tree that may take up to `limit` bytes.
    pub fn parsed_within<T: serde::de::DeserializeOwned>(&mut self, limit: usize) -> Scan<T> {
        parse_json(&self.input[self.value()?], limit).map_err(|error| match error {
            TreeError::Invalid(_) => Malformed("a field has the wrong type"),
            TreeError::TooLarge(_) => Malformed("a field would take too much memory"),
        })
    }

    /// Reads the next value with serde. It must be of a type that is no larger than its text.
    pub fn parsed<T: serde::de::DeserializeOwned>(&mut self) -> Scan<T> {
        serde_json::from_slice(&self.input[self.value()?]).map_err(|_| Malformed("a field has the wrong type"))
    }

    /// The value at `path` below this object, if there is one.
    pub fn find(mut self, path: &[&str]) -> Scan<Option<Self>> {
        let Some((wanted, rest)) = path.split_first() else { return Ok(Some(self)) };
        if self.peek()? != b'{' {
            return Ok(None);
        }
        self.at += 1;
        let mut is_first = true;
        while let Some(key) = self.next_key(std::mem::take(&mut is_first))? {
            if *key == *wanted.as_bytes() {
                return self.find(rest);
            }
            self.value()?;
        }
        Ok(None)
    }

    /// The string at `path` below this object, which is empty if there is none.
    pub fn find_text(self, path: &[&str]) -> Scan<String> {
        let Some(mut found) = self.find(path)? else { return Ok(String::new()) };
        Ok(found.parsed::<Option<String>>()?.unwrap_or_default())
    }
}

/// How much the edits may add to one object, beyond a quarter of its size. Most of it is for a merged resourceVersion.
const MAX_GROWTH_BYTES: usize = 64 << 10;

/// A cursor that copies what it passes to `out`, in as few pieces as its edits allow.
pub struct Splice<'a, 'o> {
    cursor: Cursor<'a>,
    out: &'o mut Vec<u8>,
    /// Where in `out` this copy starts.
    start: usize,
    copied: usize,
}

impl<'a, 'o> Splice<'a, 'o> {
    pub fn new(input: &'a [u8], out: &'o mut Vec<u8>) -> Self {
        Self { cursor: Cursor::new(input), start: out.len(), out, copied: 0 }
    }

    /// Writes `parts` in place of `range`. Edits must come in order.
    #[inline]
    pub fn replace(&mut self, range: Range<usize>, parts: &[&str]) {
        let out = self.cut(range);
        for part in parts {
            out.extend_from_slice(part.as_bytes());
        }
    }

    /// Leaves `range` out, and returns the output so that something else can go in its place.
    #[inline]
    pub fn cut(&mut self, range: Range<usize>) -> &mut Vec<u8> {
        self.out.extend_from_slice(&self.cursor.input[self.copied..range.start]);
        self.copied = range.end;
        self.out
    }

    /// Writes `parts` just before the byte that was passed last, which is a closing quote or brace.
    #[inline]
    pub fn append_inside(&mut self, parts: &[&str]) {
        let at = self.at - 1;
        self.replace(at..at, parts);
    }

    /// Calls `visit` with each key of the object that comes next, to read or skip its value. Returns the separator
    /// that a further field would need.
    #[inline]
    pub fn fields(&mut self, mut visit: impl FnMut(&mut Self, &[u8]) -> Scan<()>) -> Scan<&'static str> {
        self.expect(b'{')?;
        let mut separator = "";
        while let Some(key) = self.next_key(separator.is_empty())? {
            visit(self, &key)?;
            separator = ",";
            // Each occurrence of a repeated key is edited, so a short input could make a long output.
            if self.out.len() - self.start > self.copied + self.copied / 4 + MAX_GROWTH_BYTES {
                return Err(Malformed("it repeats its fields too often"));
            }
        }
        Ok(separator)
    }

    /// Calls `visit` for each element of the array that comes next. Any other value is passed over.
    pub fn elements(&mut self, mut visit: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        if self.peek()? != b'[' {
            return self.value().map(drop);
        }
        self.at += 1;
        let mut is_first = true;
        while self.next_element(std::mem::take(&mut is_first), b']')? {
            visit(self)?;
        }
        Ok(())
    }

    /// Copies the rest of what was passed, and returns its length in the input.
    pub fn finish(mut self) -> usize {
        let at = self.at;
        self.cut(at..at);
        at
    }
}

impl<'a> Deref for Splice<'a, '_> {
    type Target = Cursor<'a>;

    fn deref(&self) -> &Cursor<'a> {
        &self.cursor
    }
}

impl DerefMut for Splice<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.cursor
    }
}
