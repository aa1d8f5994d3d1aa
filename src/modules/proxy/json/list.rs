//! Reading a list or Table as it arrives, one item at a time.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde_json::Value;

use super::{
    Cursor, MAX_OBJECT_BYTES, Scan,
    ScanError::{Incomplete, Malformed},
    Splice, read_columns,
    skip::Skipper,
};
use crate::util::tree::TreeSize;

const MAX_ENVELOPE_FIELD_BYTES: usize = 1 << 20;
/// The longest kind, API version or resourceVersion. They are kept for every member of a merge, and repeated.
const MAX_IDENTIFIER_BYTES: usize = 4 << 10;
const MAX_METADATA_BYTES: usize = 128 << 10;
/// How much room an input keeps between objects.
const MAX_IDLE_CAPACITY: usize = 256 << 10;

/// Passes a kind, API version or resourceVersion that is not too long.
pub fn check_identifier(text: String) -> Scan<String> {
    if text.len() > MAX_IDENTIFIER_BYTES { Err(Malformed("a kind or version is longer than 4 KiB")) } else { Ok(text) }
}

/// The `kind` and `apiVersion` of an object or list.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TypeMeta {
    pub kind: String,
    pub api_version: String,
}

impl TypeMeta {
    pub fn new(api_version: &str, kind: &str) -> Self {
        Self { kind: kind.to_owned(), api_version: api_version.to_owned() }
    }

    /// Both, as two fields of a JSON object.
    pub fn fields(&self) -> String {
        format!("\"kind\":{},\"apiVersion\":{}", Value::from(&*self.kind), Value::from(&*self.api_version))
    }
}

/// The fields of a list other than its items. Custom resources' lists have their kind and metadata last, so those are
/// certain only at the end.
#[derive(Clone, Default, PartialEq)]
pub struct Envelope {
    pub type_meta: TypeMeta,
    pub metadata: ListMeta,
    pub is_table: bool,
    pub columns: Vec<Value>,
}

/// Where [`ListParser::advance`] stopped.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// An item has begun.
    Item,
    NeedsInput,
    End,
}

/// What a [`ListParser`] expects next.
#[derive(Clone, Copy, Default)]
enum ParserState {
    #[default]
    Start,
    Fields {
        is_first: bool,
    },
    Items {
        is_first: bool,
    },
    Item,
    End,
}

/// Unread input, and the search for the end of an object that has only partly arrived.
#[derive(Clone, Default)]
pub struct Input {
    buffer: Vec<u8>,
    read: usize,
    /// Whether what was read is kept, to be read again.
    keeps_read: bool,
    partial: Option<PartialScan>,
}

/// How far the search for an object's end has come, so that a large one that trickles in is not scanned over and over.
#[derive(Clone, Default)]
struct PartialScan {
    skipper: Skipper,
    scanned: usize,
}

impl Input {
    /// The buffer to append more input to.
    pub fn make_room(&mut self) -> Scan<&mut Vec<u8>> {
        if !self.keeps_read {
            self.buffer.drain(..std::mem::take(&mut self.read));
        }
        match self.unread().len() {
            ..=MAX_OBJECT_BYTES => Ok(&mut self.buffer),
            _ => Err(Malformed("one object is larger than 16 MiB")),
        }
    }

    /// The bytes in the buffer, read or not.
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Frees the room for more input.
    pub fn shrink_to_fit(&mut self) {
        self.buffer.shrink_to_fit();
    }

    /// Frees the room that a large object has left behind. Returns whether there was any.
    pub fn shrink_if_large(&mut self) -> bool {
        let is_large = self.buffer.capacity() > MAX_IDLE_CAPACITY && self.unread().len() < self.read;
        if is_large {
            self.buffer = self.unread().to_vec();
            self.read = 0;
        }
        is_large
    }

    /// Frees the buffer if all of it was read, since an idle watch may stay open for hours. Returns whether it was.
    pub fn shrink_if_empty(&mut self) -> bool {
        let is_empty = self.unread().is_empty();
        if is_empty {
            *self = Self::default();
        }
        is_empty
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.read..]
    }

    pub fn consume(&mut self, length: usize) {
        self.read += length;
    }

    /// The length of the object that the unread input starts with, once all of it is there.
    pub fn object_length(&mut self) -> Scan<Option<usize>> {
        let PartialScan { mut skipper, scanned } = self.partial.take().unwrap_or_default();
        if scanned == 0 && self.unread().first().is_some_and(|&first| first != b'{') {
            return Err(Malformed("an item or event is not an object"));
        }
        let length = skipper.feed(&self.unread()[scanned..])?.map(|rest| scanned + rest);
        self.partial = length.is_none().then_some(PartialScan { skipper, scanned: self.unread().len() });
        Ok(length)
    }
}

/// An incremental parser of one list or Table.
#[derive(Clone, Default)]
pub struct ListParser {
    pub input: Input,
    pub envelope: Envelope,
    state: ParserState,
    has_items_field: bool,
}

/// A place that a [`ListParser`] can go back to.
pub struct Mark {
    read: usize,
    state: ParserState,
}

impl ListParser {
    /// Keeps the input from here on, until [`rewind`](Self::rewind). The items must have begun.
    pub fn mark(&mut self) -> Mark {
        self.input.keeps_read = true;
        Mark { read: self.input.read, state: self.state }
    }

    pub fn rewind(&mut self, mark: Mark) {
        self.input.keeps_read = false;
        self.input.read = mark.read;
        self.input.partial = None;
        self.state = mark.state;
    }

    /// Reads up to the next item, as far as the input goes.
    pub fn advance(&mut self) -> Scan<Step> {
        loop {
            match self.state {
                ParserState::Item => return Ok(Step::Item),
                ParserState::End => return Ok(Step::End),
                _ => match self.read_token() {
                    Ok(()) => {}
                    Err(Incomplete) if self.input.unread().len() <= MAX_ENVELOPE_FIELD_BYTES => {
                        return Ok(Step::NeedsInput);
                    }
                    Err(Incomplete) => return Err(Malformed("a field beside the items is larger than 1 MiB")),
                    Err(malformed) => return Err(malformed),
                },
            }
        }
    }

    /// Reads one bracket, separator or field of the envelope. Changes nothing if the input ends halfway.
    fn read_token(&mut self) -> Scan<()> {
        let mut json = Cursor::new(self.input.unread());
        let envelope = &mut self.envelope;
        let next_field = ParserState::Fields { is_first: false };
        self.state = match self.state {
            ParserState::Start => json.expect(b'{').map(|()| ParserState::Fields { is_first: true })?,
            ParserState::Items { is_first } if json.next_element(is_first, b']')? => ParserState::Item,
            ParserState::Items { .. } => next_field,
            ParserState::Fields { is_first } => match json.next_key(is_first)?.as_deref() {
                None if self.has_items_field => ParserState::End,
                None => return Err(Malformed("it is not a list")),
                Some(key @ (b"items" | b"rows")) => {
                    let state = match json.peek()? {
                        b'n' => json.parsed().map(|()| next_field)?,
                        _ => json.expect(b'[').map(|()| ParserState::Items { is_first: true })?,
                    };
                    if std::mem::replace(&mut self.has_items_field, true) {
                        return Err(Malformed("it has two sets of items"));
                    }
                    envelope.is_table = key == b"rows";
                    state
                }
                Some(key) => envelope.read_field(key, &mut json).map(|()| next_field)?,
            },
            unchanged => unchanged,
        };
        self.input.consume(json.at);
        Ok(())
    }

    /// After [`Step::Item`], moves past the item and returns its text, if it has fully arrived.
    pub fn pass_item(&mut self) -> Scan<Option<&[u8]>> {
        let Some(length) = self.input.object_length()? else { return Ok(None) };
        self.input.consume(length);
        self.state = ParserState::Items { is_first: false };
        Ok(Some(&self.input.buffer[self.input.read - length..self.input.read]))
    }

    /// After [`Step::Item`], copies the item to `out` through `edit`. Returns false, with `out` as it was, if the item
    /// has not fully arrived.
    pub fn take_item(&mut self, out: &mut Vec<u8>, edit: impl FnOnce(&mut Splice<'_, '_>) -> Scan<()>) -> Scan<bool> {
        // Most items are whole, and are scanned just once, by their edit.
        if self.input.partial.is_some() && self.input.object_length()?.is_none() {
            return Ok(false);
        }
        let before = out.len();
        let mut json = Splice::new(self.input.unread(), out);
        match edit(&mut json) {
            Ok(()) => {
                let length = json.finish();
                self.input.consume(length);
                self.state = ParserState::Items { is_first: false };
                Ok(true)
            }
            Err(Incomplete) => {
                out.truncate(before);
                self.input.object_length()?.map_or(Ok(false), |_| Err(Malformed("an item's brackets do not match")))
            }
            Err(malformed) => Err(malformed),
        }
    }
}

impl Envelope {
    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let texts = [&self.metadata.continue_, &self.metadata.resource_version]
            .map(|text| text.as_ref().map_or(0, String::len));
        self.columns.iter().map(TreeSize::of_value).chain(texts).sum()
    }

    fn read_field(&mut self, key: &[u8], json: &mut Cursor<'_>) -> Scan<()> {
        match key {
            b"kind" => self.type_meta.kind = check_identifier(json.parsed()?)?,
            b"apiVersion" => self.type_meta.api_version = check_identifier(json.parsed()?)?,
            b"metadata" => {
                self.metadata = json.parsed_within::<Option<_>>(MAX_METADATA_BYTES)?.unwrap_or_default();
                self.metadata.resource_version =
                    self.metadata.resource_version.take().map(check_identifier).transpose()?;
            }
            b"columnDefinitions" => self.columns = read_columns(json)?,
            _ => _ = json.value()?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::modules::proxy::json::arbitrary;

    fn read(input: &[u8], chunk_size: usize) -> Scan<(Vec<Value>, Envelope)> {
        let mut parser = ListParser::default();
        let mut chunks = input.chunks(chunk_size);
        let mut items = Vec::new();
        loop {
            let mut item = Vec::new();
            match parser.advance()? {
                Step::End => return Ok((items, parser.envelope)),
                Step::Item
                    if parser
                        .take_item(&mut item, |json| json.fields(|json, _| json.value().map(drop)).map(drop))? =>
                {
                    items.push(serde_json::from_slice(&item).unwrap());
                }
                _ => parser.input.make_room()?.extend_from_slice(chunks.next().ok_or(Incomplete)?),
            }
        }
    }

    #[test]
    fn what_is_not_a_list_is_refused() {
        for input in
            [r#"{"kind":"Status"}"#, "<html>", r#"{"items":[1]}"#, r#"{"items":[{},]}"#, r#"{"items":[],"rows":[]}"#]
        {
            assert!(matches!(read(input.as_bytes(), 3), Err(Malformed(_))), "{input}");
        }
        assert!(read(br#"{"rows":null}"#, 1).is_ok_and(|(rows, envelope)| rows.is_empty() && envelope.is_table));
    }

    #[test]
    fn only_null_stands_for_no_items() {
        assert_eq!(read(br#"{"items":nope}"#, 1).err(), Some(Malformed("a field has the wrong type")));
    }

    #[test]
    fn an_endless_item_is_refused() {
        let input = format!(r#"{{"items":[{{"data":"{}"#, "x".repeat(MAX_OBJECT_BYTES + (2 << 20)));
        assert_eq!(read(input.as_bytes(), 1 << 20).err(), Some(Malformed("one object is larger than 16 MiB")));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn any_chunking_gives_the_same_items_and_no_prefix_reads_as_whole(
            specs in prop::collection::vec(arbitrary::value(), 0..5),
            chunk_size in 1..300usize,
            is_pretty: bool,
            cut: prop::sample::Index,
        ) {
            let items: Vec<Value> = specs.into_iter().map(|spec| json!({"spec": spec})).collect();
            let list = json!({"apiVersion": "g/v1", "items": items, "kind": "L", "metadata": {"resourceVersion": "9"}});
            let input = if is_pretty { format!("{list:#}") } else { list.to_string() }.into_bytes();

            let (read_items, envelope) = read(&input, chunk_size).unwrap();
            prop_assert_eq!(read_items, items);
            prop_assert_eq!(envelope.type_meta, TypeMeta::new("g/v1", "L"));
            prop_assert_eq!(envelope.metadata.resource_version.as_deref(), Some("9"));
            prop_assert_eq!(read(&input[..cut.index(input.len())], chunk_size).err(), Some(Incomplete));
        }
    }
}
