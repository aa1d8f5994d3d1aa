//! The scanner's work, done on trees.

use flagship::fuzzing::{CLUSTER_KEY, Stamp};
use serde_json::Value;

use crate::Tree;

pub fn stamp_object(stamp: &Stamp<'_>, object: &mut Tree) {
    for metadata in object.entries("metadata") {
        for annotations in metadata.entries("annotations") {
            annotations.entries(CLUSTER_KEY).for_each(|member| *member = Tree::text(stamp.member));
        }
        metadata.all_mut("name").for_each(|name| stamp_name(stamp, name));
        for namespace in metadata.all_mut("namespace").filter(|_| stamp.qualifies_namespace) {
            qualify(stamp, namespace);
        }
        if let Some(version) = stamp.version {
            metadata.entries("resourceVersion").for_each(|native| *native = Tree::text(version));
        }
    }
    if let Some(type_meta) = stamp.type_meta.filter(|_| object.first(&["kind"]).is_none()) {
        object.push("kind", Tree::text(&type_meta.kind));
        object.push("apiVersion", Tree::text(&type_meta.api_version));
    }
}

fn stamp_name(stamp: &Stamp<'_>, name: &mut Tree) {
    if !stamp.keeps_name
        && name.as_str().is_some_and(|text| !text.is_empty() && (stamp.qualifies_name || text.contains('@')))
    {
        qualify(stamp, name);
    }
}

fn qualify(stamp: &Stamp<'_>, name: &mut Tree) {
    if let Some(text) = name.as_str() {
        *name = Tree::text(&format!("{text}@{}", stamp.member));
    }
}

/// `theirs` are the columns of a member that came before, and `own` those of the row.
pub fn stamp_row(stamp: &Stamp<'_>, theirs: &[Value], own: &[Value], row: &mut Tree) {
    row.all_mut("object").filter(|object| object.is_object()).for_each(|object| stamp_object(stamp, object));
    let name = (own.iter().position(|column| column["format"] == "name"))
        .or_else(|| own.iter().position(|column| column["name"] == "Name"));
    for cells in row.all_mut("cells") {
        let Tree::Array(cells) = cells else { continue };
        cells.resize(own.len(), Tree::NULL);
        if let Some(index) = name {
            stamp_name(stamp, &mut cells[index]);
        }
        let mut unplaced: Vec<_> = own.iter().zip(std::mem::take(cells)).collect();
        for column in theirs {
            let at = unplaced.iter().position(|(own, _)| own["name"] == column["name"]);
            cells.push(at.map_or(Tree::NULL, |at| unplaced.remove(at).1));
        }
        cells.extend(unplaced.into_iter().map(|(_, cell)| cell).chain([Tree::text(stamp.member)]));
    }
}

/// Whichever occurrence of a key a client keeps at each level, it must arrive at `member`.
pub fn belongs_to(member: &str, item: &Tree, is_row: bool) -> bool {
    fn leads_to(member: &str, tree: &Tree, path: &[&str]) -> bool {
        let Some((key, rest)) = path.split_first() else { return tree.as_str() == Some(member) };
        tree.first(&[key]).is_some() && tree.all(key).all(|inner| leads_to(member, inner, rest))
    }
    if !is_row {
        return leads_to(member, item, &["metadata", "annotations", CLUSTER_KEY]);
    }
    let has_our_cell = |cells: &Tree| !matches!(cells, Tree::Array(cells) if cells.last() != Some(&Tree::text(member)));
    item.all("cells").all(has_our_cell)
        && item.all("object").all(|object| !object.is_object() || belongs_to(member, object, false))
}

/// The items, and whether they are rows. `None` if this is no list.
pub fn items(list: &Tree) -> Option<(&[Tree], bool)> {
    let sets: Vec<_> =
        list.all("items").map(|items| (items, false)).chain(list.all("rows").map(|rows| (rows, true))).collect();
    match sets[..] {
        [(Tree::Array(items), is_table)] if items.iter().all(Tree::is_object) => Some((items, is_table)),
        [(Tree::Scalar(Value::Null), is_table)] => Some((&[], is_table)),
        _ => None,
    }
}

/// Whether the fields beside the items have their proper types, so that there is no reason to refuse the list.
pub fn has_plain_envelope(list: &Tree) -> bool {
    let is_plain = |(key, value): &(String, Tree)| {
        matches!(key.as_str(), "resourceVersion" | "continue") && value.as_str().is_some()
    };
    list.all("kind").chain(list.all("apiVersion")).all(|field| field.as_str().is_some())
        && list.all("metadata").all(|metadata| matches!(metadata, Tree::Object(fields) if fields.iter().all(is_plain)))
        && list.all("columnDefinitions").all(|definitions| columns(definitions).is_some())
}

pub fn columns(definitions: &Tree) -> Option<Vec<Value>> {
    match definitions.to_value() {
        Value::Null => Some(Vec::new()),
        Value::Array(columns) if columns.len() <= 256 => Some(columns),
        _ => None,
    }
}

#[derive(Debug, PartialEq)]
pub struct Event<Item> {
    /// The type, the item, and whether that is a row.
    pub change: Option<(String, Item, bool)>,
    pub version: String,
    pub columns: Vec<Value>,
}

/// `None` if the event ends the watch.
pub fn event(event: &Tree) -> Option<Event<&Tree>> {
    let object = event.first(&["object"])?;
    let text = |path: &[&str]| match object.first(path) {
        None | Some(Tree::Scalar(Value::Null)) => Some(""),
        Some(other) => other.as_str(),
    };
    let version = text(&["metadata", "resourceVersion"]).filter(|version| !version.is_empty())?.to_owned();
    let is_table = text(&["kind"])? == "Table" && text(&["apiVersion"])?.starts_with("meta.k8s.io/");
    let columns = object.first(&["columnDefinitions"]).filter(|_| is_table).map_or(Some(Vec::new()), columns)?;
    let change = match (event.first(&["type"])?.as_str()?, object.first(&["rows"])) {
        ("BOOKMARK", _) => None,
        (kind @ ("ADDED" | "MODIFIED" | "DELETED"), rows) => match rows {
            _ if !is_table => Some((kind.to_owned(), object, false)),
            Some(Tree::Array(rows)) => Some((kind.to_owned(), rows.first()?, true)),
            _ => return None,
        },
        _ => return None,
    };
    Some(Event { change, version, columns })
}
