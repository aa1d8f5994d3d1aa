use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

/// JSON as serde_json reads it, but with every occurrence of a repeated key, since clients differ in which they keep.
#[derive(Clone, Debug, PartialEq)]
pub enum Tree {
    /// Sorted by key, with repeated keys in their order.
    Object(Vec<(String, Tree)>),
    Array(Vec<Tree>),
    Scalar(Value),
}

impl Tree {
    pub const NULL: Self = Self::Scalar(Value::Null);

    pub fn text(text: &str) -> Self {
        Self::Scalar(text.into())
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Scalar(value) = self { value.as_str() } else { None }
    }

    pub fn is_object(&self) -> bool {
        matches!(self, Self::Object(_))
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &Self> {
        let fields = if let Self::Object(fields) = self { &fields[..] } else { &[] };
        fields.iter().filter(move |(name, _)| name == key).map(|(_, value)| value)
    }

    pub fn all_mut(&mut self, key: &str) -> impl Iterator<Item = &mut Self> {
        let fields = if let Self::Object(fields) = self { &mut fields[..] } else { &mut [] };
        fields.iter_mut().filter(move |(name, _)| name == key).map(|(_, value)| value)
    }

    pub fn first(&self, path: &[&str]) -> Option<&Self> {
        path.iter().try_fold(self, |tree, key| tree.all(key).next())
    }

    /// Adds a field, first becoming an object if this is none.
    pub fn push(&mut self, key: &str, value: Self) {
        match self {
            Self::Object(fields) => {
                fields.insert(fields.partition_point(|(name, _)| **name <= *key), (key.to_owned(), value))
            }
            _ => *self = Self::Object(vec![(key.to_owned(), value)]),
        }
    }

    /// Like [`all_mut`](Self::all_mut), but adds a null if the key is missing.
    pub fn entries(&mut self, key: &str) -> impl Iterator<Item = &mut Self> {
        if self.first(&[key]).is_none() {
            self.push(key, Self::NULL);
        }
        self.all_mut(key)
    }

    pub fn to_value(&self) -> Value {
        match self {
            Self::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), value.to_value())).collect(),
            Self::Array(elements) => elements.iter().map(Self::to_value).collect(),
            Self::Scalar(value) => value.clone(),
        }
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder)
    }
}

struct Builder;

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Tree, E> {
            Ok(Tree::Scalar(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for Builder {
    type Value = Tree;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Tree, E> {
        Ok(Tree::NULL)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| elements.next_element().transpose()).collect::<Result<_, _>>().map(Tree::Array)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Tree, A::Error> {
        let mut object = Tree::Object(Vec::new());
        while let Some((key, value)) = fields.next_entry::<String, _>()? {
            object.push(&key, value);
        }
        Ok(object)
    }
}
