//! Reading and changing objects whose shape nobody has checked.

use std::{collections::BTreeMap, fmt};

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{Resource, ResourceExt, api::DynamicObject};
use serde_json::{Map, Value};

use crate::api::keys::KEPT_LABELS;

/// An object of any kind, with every field that it has.
pub type Object = DynamicObject;

/// An object's namespace and name.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key {
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of(object: &impl Resource) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }

    /// An object of this name with nothing in it.
    pub fn blank(&self) -> Object {
        let mut object = Object { types: None, metadata: Default::default(), data: Map::new().into() };
        object.metadata.name = Some(self.name.clone());
        object.metadata.namespace = Some(self.namespace.clone());
        object
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() { self.name.fmt(out) } else { write!(out, "{}/{}", self.namespace, self.name) }
    }
}

/// Sets the field at `path`, or removes it if `new` is null. Unlike indexing, this does not panic where something
/// other than an object is in the way.
pub fn set(value: &mut Value, path: &[&str], new: impl Into<Value>) {
    let new = new.into();
    match (path, value) {
        ([], value) => *value = new,
        ([last], Value::Object(fields)) if new.is_null() => drop(fields.remove(*last)),
        ([next, ..], Value::Object(fields)) if new.is_null() && !fields.contains_key(*next) => {}
        ([next, rest @ ..], Value::Object(fields)) => set(fields.entry(*next).or_insert(Value::Null), rest, new),
        _ if new.is_null() => {}
        (_, other) => {
            *other = Map::new().into();
            set(other, path, new);
        }
    }
}

/// The value at a JSON pointer. `Value::pointer` allocates for each step, to undo escapes that no field here has.
fn find<'a>(value: &'a Value, pointer: &str) -> Option<&'a Value> {
    pointer.split('/').skip(1).try_fold(value, |value, key| value.get(key))
}

pub trait ObjectExt {
    fn key(&self) -> Key;
    fn label(&self, key: &str) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
    /// Sets an annotation, or with `None` removes it.
    fn set_annotation(&mut self, key: &str, value: Option<&str>);
    /// Sets labels, and removes those that an earlier call set and this one does not. Others' labels stay.
    fn keep_labels(&mut self, wanted: &BTreeMap<String, String>);
    fn has_finalizer(&self, name: &str) -> bool;
    /// Adds or removes a finalizer. None is added to an object that is terminating, which the server would refuse.
    fn set_finalizer(&mut self, name: &str, is_held: bool);
    fn is_terminating(&self) -> bool;
    /// The string at a JSON pointer such as `/spec/project`, which is empty if there is none.
    fn text(&self, pointer: &str) -> &str;
    /// The elements of the array at a JSON pointer.
    fn list(&self, pointer: &str) -> &[Value];
    /// One key of a Secret, decoded.
    fn secret(&self, key: &str) -> Option<Vec<u8>>;
    fn set_secret(&mut self, key: &str, value: impl AsRef<[u8]>);
}

impl ObjectExt for Object {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels().get(key).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations().get(key).map(String::as_str)
    }

    fn set_annotation(&mut self, key: &str, value: Option<&str>) {
        match value {
            Some(value) => self.annotations_mut().insert(key.to_owned(), value.to_owned()),
            None => self.annotations_mut().remove(key),
        };
    }

    fn keep_labels(&mut self, wanted: &BTreeMap<String, String>) {
        let earlier = self.annotation(KEPT_LABELS).unwrap_or_default().to_owned();
        self.labels_mut().retain(|key, _| earlier.split(',').all(|ours| ours != key));
        self.labels_mut().extend(wanted.clone());
        self.set_annotation(KEPT_LABELS, Some(&wanted.keys().cloned().collect::<Vec<_>>().join(",")));
    }

    fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers().iter().any(|held| held == name)
    }

    fn set_finalizer(&mut self, name: &str, is_held: bool) {
        if !is_held {
            self.finalizers_mut().retain(|held| held != name);
        } else if !self.has_finalizer(name) && !self.is_terminating() {
            self.finalizers_mut().push(name.to_owned());
        }
    }

    fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    fn text(&self, pointer: &str) -> &str {
        find(&self.data, pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn list(&self, pointer: &str) -> &[Value] {
        find(&self.data, pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn secret(&self, key: &str) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.data["data"][key].as_str()?).ok()
    }

    fn set_secret(&mut self, key: &str, value: impl AsRef<[u8]>) {
        set(&mut self.data, &["data", key], BASE64_STANDARD.encode(value));
    }
}

#[test]
fn set_makes_its_way_and_null_removes() {
    let mut value = serde_json::json!({"a": "text", "b": {"c": 1}});
    set(&mut value, &["a", "x", "y"], 1);
    set(&mut value, &["b", "c"], Value::Null);
    set(&mut value, &["d", "e"], Value::Null);
    assert_eq!(value, serde_json::json!({"a": {"x": {"y": 1}}, "b": {}}));
}
