//! The unions of OpenAPI documents.
//!
//! They run to megabytes, so they are joined as raw text by the names of their paths and schemas. Adding a document
//! takes time in proportion to that document alone.

use std::{
    collections::{BTreeMap, HashSet},
    hash::{BuildHasher, RandomState},
};

use bytes::Bytes;
use serde_json::Value;

use super::fold::{Union, union_too_large};
use crate::{
    modules::proxy::json::{Cursor, Scan, ScanError, validate},
    net::kube_http::{ApiError, protobuf},
};

pub const V2_PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";
/// The spelling of [`V2_PROTOBUF`] that every server version accepts.
pub const V2_PROTOBUF_ACCEPT: &str = "application/com.github.proto-openapi.spec.v2@v1.0+protobuf";
/// How many paths and schemas one document may have. A cluster with 300 CRDs has a tenth of that.
const MAX_ENTRIES: usize = 50_000;
const TOO_MANY_ENTRIES: ScanError = ScanError::Malformed("it has more than 50,000 paths and schemas");
/// The memory of an entry apart from its text.
const ENTRY_BYTES: usize = 128;

/// The union of OpenAPI documents in JSON, of version 2 or 3.
pub struct JsonUnion {
    root: Collection,
    bytes: usize,
    max_bytes: usize,
}

/// An object whose fields are joined by name.
#[derive(Default)]
struct Collection(BTreeMap<String, Entry>);

enum Entry {
    Text(Bytes),
    Collection(Collection),
}

impl Collection {
    /// Reads the object that comes next in `json`, which is the value of `key`. Its texts are slices of `document`.
    fn read(json: &mut Cursor<'_>, document: &Bytes, key: Option<&str>, entries: &mut usize) -> Scan<Self> {
        let mut collection = Self::default();
        json.expect(b'{')?;
        while let Some(name) = json.next_key(collection.0.is_empty())? {
            *entries += 1;
            if *entries > MAX_ENTRIES {
                return Err(TOO_MANY_ENTRIES);
            }
            let name = String::from_utf8_lossy(&name).into_owned();
            let is_collection = match (key, name.as_str()) {
                (None, "paths" | "definitions" | "parameters" | "components") => true,
                (Some("components"), name) => name != "components",
                _ => false,
            };
            let entry = if is_collection && json.peek()? == b'{' {
                Entry::Collection(Self::read(json, document, Some(&name), entries)?)
            } else {
                Entry::Text(document.slice(json.value()?))
            };
            collection.0.insert(name, entry);
        }
        Ok(collection)
    }

    /// The memory of the entries that `known` lacks.
    fn bytes_beyond(&self, known: &Self) -> usize {
        let added = |(name, entry): (&String, &Entry)| match (entry, known.0.get(name)) {
            (Entry::Text(text), None) => ENTRY_BYTES + name.len() + text.len(),
            (Entry::Collection(inner), None) => ENTRY_BYTES + name.len() + inner.bytes_beyond(&Self::default()),
            (Entry::Collection(inner), Some(Entry::Collection(known))) => inner.bytes_beyond(known),
            (_, Some(_)) => 0,
        };
        self.0.iter().map(added).sum()
    }

    /// Copies the entries of `next` that this lacks.
    fn extend(&mut self, next: Self) {
        for (name, entry) in next.0 {
            match entry {
                Entry::Text(text) => _ = self.0.entry(name).or_insert_with(|| Entry::Text(text.to_vec().into())),
                Entry::Collection(inner) => {
                    if let Entry::Collection(known) =
                        self.0.entry(name).or_insert_with(|| Entry::Collection(Self::default()))
                    {
                        known.extend(inner);
                    }
                }
            }
        }
    }

    fn write(self, out: &mut Vec<u8>) {
        out.push(b'{');
        for (index, (name, entry)) in self.0.into_iter().enumerate() {
            let separator = if index == 0 { "" } else { "," };
            out.extend_from_slice(format!("{separator}{}:", Value::from(name)).as_bytes());
            match entry {
                Entry::Text(text) => out.extend_from_slice(&text),
                Entry::Collection(inner) => inner.write(out),
            }
        }
        out.push(b'}');
    }
}

impl JsonUnion {
    pub fn new(max_bytes: usize) -> Self {
        Self { root: Collection::default(), bytes: 0, max_bytes }
    }
}

impl Union for JsonUnion {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn add(&mut self, document: &Bytes, _: usize) -> Result<(), ApiError> {
        validate(document).map_err(|_| does_not_parse())?;
        let next = Collection::read(&mut Cursor::new(document), document, None, &mut 0)?;
        let bytes = self.bytes + next.bytes_beyond(&self.root);
        if bytes > self.max_bytes {
            return Err(union_too_large(self.max_bytes));
        }
        self.bytes = bytes;
        self.root.extend(next);
        Ok(())
    }

    fn finish(self) -> (&'static str, Vec<u8>) {
        let mut out = Vec::with_capacity(self.bytes);
        self.root.write(&mut out);
        ("application/json", out)
    }
}

/// The union of OpenAPI v2 documents in protobuf. A decoder merges a message that appears twice, so it is the first
/// document followed by the entries that later ones add.
pub struct ProtobufUnion {
    joined: Vec<u8>,
    /// The hashes of the entries' collections and names.
    known: HashSet<u64>,
    hasher: RandomState,
    max_bytes: usize,
}

/// A named path, definition or parameter.
struct ProtobufEntry<'a> {
    /// The field number of its collection.
    collection: u64,
    name: Option<&'a [u8]>,
    encoded: &'a [u8],
}

impl ProtobufUnion {
    pub fn new(max_bytes: usize) -> Self {
        Self { joined: Vec::new(), known: HashSet::new(), hasher: RandomState::new(), max_bytes }
    }
}

fn protobuf_entries(document: &[u8]) -> Result<Vec<ProtobufEntry<'_>>, ApiError> {
    // The field numbers of paths, definitions and parameters, and of the named entries in each.
    const COLLECTIONS: [(u64, u64); 3] = [(8, 2), (9, 1), (10, 1)];
    let mut entries = Vec::new();
    for part in protobuf::read_fields(document) {
        let part = part.map_err(|_| does_not_parse())?;
        let Some((collection, entry)) = COLLECTIONS.into_iter().find(|&(number, _)| number == part.number) else {
            continue;
        };
        for field in protobuf::read_fields(part.payload.unwrap_or_default()) {
            let field = field.map_err(|_| does_not_parse())?;
            if entries.len() == MAX_ENTRIES {
                return Err(TOO_MANY_ENTRIES.into());
            }
            if field.number == entry {
                let name = field.payload.and_then(|payload| protobuf::payload(payload, 1).ok()?);
                entries.push(ProtobufEntry { collection, name, encoded: field.encoded });
            }
        }
    }
    Ok(entries)
}

impl Union for ProtobufUnion {
    fn bytes(&self) -> usize {
        self.joined.len() + self.known.len() * ENTRY_BYTES
    }

    fn add(&mut self, document: &Bytes, _: usize) -> Result<(), ApiError> {
        let key = |entry: &ProtobufEntry<'_>| self.hasher.hash_one((entry.collection, entry.name));
        let mut added = protobuf_entries(document)?;
        added.retain(|entry| !self.known.contains(&key(entry)));
        if self.joined.is_empty() {
            self.joined = document.to_vec();
        } else {
            let added_bytes: usize = added.iter().map(|entry| ENTRY_BYTES + entry.encoded.len()).sum();
            if self.bytes() + added_bytes > self.max_bytes {
                return Err(union_too_large(self.max_bytes));
            }
            for entries in added.chunk_by(|first, second| first.collection == second.collection) {
                let encoded: Vec<&[u8]> = entries.iter().map(|entry| entry.encoded).collect();
                protobuf::put_field(&mut self.joined, entries[0].collection, &encoded.concat());
            }
        }
        self.known.extend(added.iter().map(key));
        Ok(())
    }

    fn finish(self) -> (&'static str, Vec<u8>) {
        (V2_PROTOBUF, self.joined)
    }
}

fn does_not_parse() -> ApiError {
    ApiError::bad_gateway("its OpenAPI document does not parse")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_document_adds_what_is_new_or_nothing() {
        let mut union = JsonUnion::new(4000);
        let mut add = |document: Value| union.add(&document.to_string().into(), 1).map_err(|error| error.message);
        add(json!({"info": {"a": 1}, "paths": {"/a": 1}, "components": {"schemas": {"A\"": 1}}})).unwrap();
        add(json!({"info": {"b": 2}, "paths": {"/a": 2, "/b": 2}, "components": {"schemas": {"B": 2}}})).unwrap();
        assert!(add(json!({"paths": {"/c": 3, "/d": "x".repeat(4000)}})).unwrap_err().contains("would take more"));
        let crowded: Value = (0..MAX_ENTRIES).map(|index| (index.to_string(), 0)).collect();
        assert!(add(json!({"paths": crowded})).unwrap_err().contains("50,000"));
        assert_eq!(
            serde_json::from_slice::<Value>(&union.finish().1).unwrap(),
            json!({"info": {"a": 1}, "paths": {"/a": 1, "/b": 2}, "components": {"schemas": {"A\"": 1, "B": 2}}})
        );
    }
}
