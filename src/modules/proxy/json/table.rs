//! Lining up the Tables of members whose columns may differ.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Cursor, Scan, ScanError, Splice, Stamp};
use crate::util::tree::TreeSize;

/// How many columns one member's Table may have, and how much memory they may take.
const MAX_COLUMNS: usize = 256;
const MAX_COLUMNS_BYTES: usize = 512 << 10;
/// How many members' worth of columns a merged Table may have.
const MERGED_COLUMNS_FACTOR: usize = 4;

/// Reads the value of `columnDefinitions`.
pub fn read_columns(json: &mut Cursor<'_>) -> Scan<Vec<Value>> {
    match json.parsed_within::<Option<Vec<Value>>>(MAX_COLUMNS_BYTES)?.unwrap_or_default() {
        columns if columns.len() > MAX_COLUMNS => Err(ScanError::Malformed("it has more than 256 columns")),
        columns => Ok(columns),
    }
}

/// The columns of a merged Table: every member's, in order of first appearance, and then `Cluster`.
#[derive(Clone, Default)]
pub struct Columns {
    definitions: Vec<Value>,
    /// Where the columns of each name are.
    by_name: HashMap<Value, Vec<usize>>,
    bytes: usize,
}

/// What one member has added to the [`Columns`], which is at most as much as one Table may have.
#[derive(Clone, Copy, Default)]
pub struct AddedColumns {
    count: usize,
    bytes: usize,
}

/// How to turn one member's rows into merged ones.
#[derive(Clone, Default)]
pub struct Layout {
    /// For each merged column up to the member's last, the member's cell that goes there.
    cells: Vec<Option<u8>>,
    name_cell: Option<u8>,
    /// How many merged columns there are before `Cluster`. New ones come last, so nothing else changes with them.
    pub width: usize,
}

impl Columns {
    /// Where each of `definitions` is among these. Columns of the same name pair up in order.
    fn places(&self, definitions: &[Value]) -> Vec<Option<usize>> {
        let mut earlier = HashMap::<&Value, usize>::new();
        let mut places = Vec::with_capacity(definitions.len());
        for name in definitions.iter().map(|definition| &definition["name"]) {
            let earlier = earlier.entry(name).or_default();
            places.push(self.by_name.get(name).and_then(|places| places.get(*earlier).copied()));
            *earlier += 1;
        }
        places
    }

    /// Whether every column in `definitions` is among these.
    pub fn covers(&self, definitions: &[Value]) -> bool {
        self.places(definitions).iter().all(Option::is_some)
    }

    /// Adds those of a member's `definitions` that are new, or none if they are too many. `added` is what that member
    /// has added so far.
    pub fn extend(&mut self, definitions: &[Value], added: &mut AddedColumns) -> Scan<()> {
        let places = self.places(definitions);
        let new: Vec<&Value> =
            definitions.iter().zip(places).filter_map(|(new, at)| at.is_none().then_some(new)).collect();
        let bytes: usize = new.iter().copied().map(TreeSize::of_value).sum();
        if added.count + new.len() > MAX_COLUMNS || added.bytes + bytes > MAX_COLUMNS_BYTES {
            return Err(ScanError::Malformed("it keeps adding columns"));
        }
        if self.width() + new.len() > MAX_COLUMNS * MERGED_COLUMNS_FACTOR
            || self.bytes + bytes > MAX_COLUMNS_BYTES * MERGED_COLUMNS_FACTOR
        {
            return Err(ScanError::Malformed("the members have too many different columns"));
        }
        *added = AddedColumns { count: added.count + new.len(), bytes: added.bytes + bytes };
        self.bytes += bytes;
        for definition in new {
            self.by_name.entry(definition["name"].clone()).or_default().push(self.definitions.len());
            self.definitions.push(definition.clone());
        }
        Ok(())
    }

    /// How many there are before `Cluster`.
    pub fn width(&self) -> usize {
        self.definitions.len()
    }

    /// About how much memory they take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The layout for rows that have the columns in `definitions`.
    pub fn layout(&self, definitions: &[Value]) -> Layout {
        let mut cells = Vec::new();
        for (place, cell) in self.places(definitions).into_iter().zip(0..=u8::MAX) {
            let Some(place) = place else { continue };
            cells.resize(cells.len().max(place + 1), None);
            cells[place] = Some(cell);
        }
        let name_cell = (definitions.iter().position(|column| column["format"] == "name"))
            .or_else(|| definitions.iter().position(|column| column["name"] == "Name"));
        Layout { cells, name_cell: name_cell.and_then(|cell| cell.try_into().ok()), width: self.width() }
    }

    /// The `columnDefinitions` of the merged Table.
    pub fn definitions(&self) -> Value {
        let description = "The member cluster that holds the object.";
        let cluster =
            json!({"name": "Cluster", "type": "string", "format": "", "description": description, "priority": 0});
        self.definitions.iter().cloned().chain([cluster]).collect()
    }
}

impl Layout {
    /// Copies the row that comes next in `json`, with its cells in merged order and its object stamped.
    pub fn row(&self, stamp: &Stamp<'_>, json: &mut Splice<'_, '_>) -> Scan<()> {
        let metadata = stamp.cluster_scoped_kinds.as_ref().map(|_| json.find(&["object", "metadata"])).transpose()?;
        let is_cluster_scoped = metadata.flatten().map_or(Ok(false), |metadata| stamp.is_cluster_scoped(metadata))?;
        let edit = |json: &mut Splice<'_, '_>, key: &[u8]| match (key, json.peek()?) {
            (b"cells", b'[') => self.cells(stamp, json, is_cluster_scoped),
            (b"object", b'{') => stamp.object(json),
            _ => json.value().map(drop),
        };
        json.fields(edit).map(drop)
    }

    fn cells(&self, stamp: &Stamp<'_>, json: &mut Splice<'_, '_>, is_cluster_scoped: bool) -> Scan<()> {
        let input = json.input;
        let start = json.at;
        let mut cells = Vec::with_capacity(self.cells.len());
        json.expect(b'[')?;
        while json.next_element(cells.is_empty(), b']')? {
            let cell = json.value()?;
            if cells.len() < MAX_COLUMNS {
                cells.push(cell);
            }
        }
        let end = json.at;
        let out = json.cut(start..end);
        out.push(b'[');
        for index in self.cells.iter().copied().chain(std::iter::repeat(None)).take(self.width) {
            match index.and_then(|index| cells.get(usize::from(index))) {
                Some(cell) if index == self.name_cell => {
                    let mut name = Splice::new(&input[cell.start..], out);
                    stamp.name(&mut name, is_cluster_scoped)?;
                    name.finish();
                }
                Some(cell) => out.extend_from_slice(&input[cell.clone()]),
                None => out.extend_from_slice(b"null"),
            }
            out.push(b',');
        }
        out.extend([b"\"", stamp.member.as_bytes(), b"\"]"].into_iter().flatten());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_follow_their_column_names() {
        let definitions = |names: &[&str]| names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>();
        let east = definitions(&["Name", "Size", "Age"]);
        let west = definitions(&["Age", "Name", "Tag", "Tag"]);
        let mut columns = Columns::default();
        columns.extend(&east, &mut AddedColumns::default()).unwrap();
        assert!(columns.covers(&east) && !columns.covers(&west));
        columns.extend(&west, &mut AddedColumns::default()).unwrap();
        let names: Vec<_> =
            columns.definitions().as_array().unwrap().iter().map(|column| column["name"].clone()).collect();
        assert_eq!(names, ["Name", "Size", "Age", "Tag", "Tag", "Cluster"]);

        let mut out = Vec::new();
        let mut row = Splice::new(br#"{"cells":["1d", "web", [1], 2],"object":null}"#, &mut out);
        columns
            .layout(&west)
            .row(&Stamp { member: "west", qualifies_name: true, ..Stamp::default() }, &mut row)
            .unwrap();
        row.finish();
        assert_eq!(str::from_utf8(&out), Ok(r#"{"cells":["web@west",null,"1d",[1],2,"west"],"object":null}"#));
    }
}
