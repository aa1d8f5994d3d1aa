//! Scanning and splicing members' JSON without building trees.
//!
//! Only the few levels that are edited are walked key by key. Everything below is skipped 64 bytes at a time and
//! copied as it is, so it is checked for balance and depth. Only a strict [`Cursor`] checks its grammar too.

mod cursor;
mod grammar;
mod list;
mod object;
mod seen;
mod skip;
mod table;

pub use cursor::{Cursor, Splice};
pub use list::{Envelope, Input, ListParser, Step, TypeMeta, check_identifier};
pub use object::{ClusterScopedKinds, Stamp};
pub use seen::SeenValues;
pub use table::{AddedColumns, Columns, Layout, read_columns};

/// The size of the largest single object, which is all that is ever held of a reply. Kubernetes stores nothing above
/// 1.5 MiB, but JSON escapes and tables can multiply that.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;

/// A string field, by its JSON pointer and its protobuf field numbers. A `*` in the pointer stands for every element of
/// a list, or every value of a map.
pub struct FieldPath(pub &'static str, pub &'static [u64]);

/// Why a member's JSON could not be scanned.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum ScanError {
    #[error("its reply ended early")]
    Incomplete,
    #[error("its reply is not the expected JSON: {0}")]
    Malformed(&'static str),
}

/// The result of scanning.
pub type Scan<T> = Result<T, ScanError>;

/// Checks the whole grammar of a value.
pub fn validate(json: &[u8]) -> Scan<()> {
    if json.starts_with(b"{") && grammar::valid_length(json) == Some(json.len()) {
        return Ok(());
    }
    serde_json::from_slice::<serde::de::IgnoredAny>(json)
        .map(drop)
        .map_err(|_| ScanError::Malformed("an item is not valid"))
}

impl From<ScanError> for crate::net::kube_http::ApiError {
    fn from(error: ScanError) -> Self {
        Self::bad_gateway(error.to_string())
    }
}

#[cfg(test)]
pub mod arbitrary {
    use proptest::prelude::*;
    use serde_json::Value;

    /// JSON that is rich in what could mislead a scanner.
    pub fn value() -> impl Strategy<Value = Value> {
        let text = || r#"([\\"{}\[\],:a é\n]{0,6}|\\{60,70}|x{50,70}|metadata|items)"#;
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i32>().prop_map(Value::from),
            text().prop_map(Value::from)
        ];
        leaf.prop_recursive(5, 40, 5, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::btree_map(text(), inner, 0..5).prop_map(Value::from_iter),
            ]
        })
    }
}
