//! Measuring a document before it is parsed into a tree, which can take a hundred times the memory of its text.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

/// A node of a `BTreeMap<String, Value>`, and the fewest entries that one has on average once there are several.
const MAP_NODE_BYTES: usize = 640;
const MAP_NODE_ENTRIES: usize = 6;
/// A `Vec` starts with room for four elements, and may be half empty.
const MIN_ARRAY_BYTES: usize = 4 * size_of::<Value>();
const ELEMENT_BYTES: usize = 2 * size_of::<Value>();
const ALLOCATION_BYTES: usize = 16;
/// Under such a key, `serde_json` parses a string as a further document, with a size and a depth of its own.
const RESERVED_KEY_PREFIX: &str = "$serde_json::private::";

/// The heap bytes of a document as a [`Value`]. Deserializing one, from any format, builds nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TreeSize(pub usize);

impl TreeSize {
    pub fn of_json(json: &[u8]) -> serde_json::Result<usize> {
        serde_json::from_slice(json).map(|Self(bytes)| bytes)
    }

    pub fn of_value(value: &Value) -> usize {
        Self::deserialize(value).map_or(0, |Self(bytes)| bytes)
    }
}

/// Why [`parse_json`] gave no value.
#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error("it is not the expected JSON")]
    Invalid(#[from] serde_json::Error),
    #[error("it would take more than {0} bytes of memory")]
    TooLarge(usize),
}

/// Parses `json`, unless its tree would take more than `limit` bytes.
pub fn parse_json<T: DeserializeOwned>(json: &[u8], limit: usize) -> Result<T, TreeError> {
    if TreeSize::of_json(json)? > limit {
        return Err(TreeError::TooLarge(limit));
    }
    Ok(serde_json::from_slice(json)?)
}

impl<'de> Deserialize<'de> for TreeSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Measure).map(Self)
    }
}

struct Measure;

macro_rules! scalars {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<usize, E> {
            Ok(0)
        })*
    };
}

impl<'de> Visitor<'de> for Measure {
    type Value = usize;

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("any JSON value")
    }

    fn visit_str<E>(self, text: &str) -> Result<usize, E> {
        Ok(text.len().next_multiple_of(ALLOCATION_BYTES))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<usize, A::Error> {
        let mut bytes = MIN_ARRAY_BYTES;
        while let Some(TreeSize(element)) = elements.next_element()? {
            bytes += ELEMENT_BYTES + element;
        }
        Ok(bytes)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<usize, A::Error> {
        let mut count: usize = 0;
        let mut bytes = 0;
        while let Some((key, TreeSize(value))) = entries.next_entry::<String, _>()? {
            if key.starts_with(RESERVED_KEY_PREFIX) {
                return Err(A::Error::custom("a key is reserved"));
            }
            count += 1;
            bytes += key.len().next_multiple_of(ALLOCATION_BYTES) + value;
        }
        Ok(bytes + count.div_ceil(MAP_NODE_ENTRIES) * MAP_NODE_BYTES)
    }
}

#[test]
fn a_short_text_with_a_large_tree_is_refused_and_a_long_one_with_a_small_tree_is_not() {
    let crafted = format!("[{}0]", r#"{"":0},"#.repeat(2000));
    assert!(matches!(parse_json::<Value>(crafted.as_bytes(), 1 << 20), Err(TreeError::TooLarge(_))));
    let long = format!(r#"{{"data":["{}",1.5,null]}}"#, "x".repeat(1_000_000));
    let value: Value = parse_json(long.as_bytes(), 1 << 20).unwrap();
    assert_eq!(TreeSize::of_value(&value), TreeSize::of_json(long.as_bytes()).unwrap());
    assert_eq!(serde_saphyr::from_str::<TreeSize>(&long).unwrap().0, TreeSize::of_value(&value));
}

#[test]
fn a_document_cannot_hide_another_in_a_string() {
    let hiding = br#"{"a": {"$serde_json::private::RawValue": "[[], [], []]"}}"#;
    assert!(matches!(parse_json::<Value>(hiding, usize::MAX), Err(TreeError::Invalid(_))));
}
