//! Walking parsed JSON in which any part may be missing.

use serde_json::Value;

/// The elements of the array under `key`, if there is one.
pub fn elements<'a>(parent: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    parent[key].as_array().into_iter().flatten()
}

/// The elements of the array at `pointer`, if there is one.
pub fn elements_mut<'a>(root: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    root.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}
