//! Lining up the Tables of members whose columns may differ.

use serde_json::{Value, json};

use super::{Cursor, Scan, ScanError, Splice, Stamp};

/// How many columns a Table may have. They are matched pairwise, so their number must stay small.
const MAX_COLUMNS: usize = 256;

/// Reads the value of `columnDefinitions`.
pub fn read_columns(json: &mut Cursor<'_>) -> Scan<Vec<Value>> {
    match json.parsed::<Option<Vec<Value>>>()?.unwrap_or_default() {
        columns if columns.len() > MAX_COLUMNS => Err(ScanError::Malformed("it has more than 256 columns")),
        columns => Ok(columns),
    }
}

/// The columns of a merged Table: every member's, in order of first appearance, and then `Cluster`.
#[derive(Clone, Default)]
pub struct Columns(Vec<Value>);

/// How to turn one member's rows into merged ones.
#[derive(Clone, Default)]
pub struct Layout {
    /// For each merged column but the last, the member's cell that goes there.
    cells: Vec<Option<usize>>,
    name_cell: Option<usize>,
}

/// Where in `columns` the column `of[index]` is. Columns of the same name pair up in order.
fn counterpart(of: &[Value], index: usize, columns: &[Value]) -> Option<usize> {
    let same_name = |column: &Value| column["name"] == of[index]["name"];
    let earlier = of[..index].iter().filter(|column| same_name(column)).count();
    columns.iter().enumerate().filter(|(_, column)| same_name(column)).map(|(at, _)| at).nth(earlier)
}

impl Columns {
    /// Whether every column in `definitions` is among these.
    pub fn covers(&self, definitions: &[Value]) -> bool {
        (0..definitions.len()).all(|index| counterpart(definitions, index, &self.0).is_some())
    }

    /// Adds the columns in `definitions` that are new.
    pub fn extend(&mut self, definitions: &[Value]) {
        for (index, definition) in definitions.iter().enumerate() {
            if counterpart(definitions, index, &self.0).is_none() {
                self.0.push(definition.clone());
            }
        }
    }

    /// The layout for rows that have the columns in `definitions`.
    pub fn layout(&self, definitions: &[Value]) -> Layout {
        Layout {
            cells: (0..self.0.len()).map(|index| counterpart(&self.0, index, definitions)).collect(),
            name_cell: (definitions.iter().position(|column| column["format"] == "name"))
                .or_else(|| definitions.iter().position(|column| column["name"] == "Name")),
        }
    }

    /// The `columnDefinitions` of the merged Table.
    pub fn definitions(&self) -> Value {
        let description = "The member cluster that holds the object.";
        let cluster =
            json!({"name": "Cluster", "type": "string", "format": "", "description": description, "priority": 0});
        self.0.iter().cloned().chain([cluster]).collect()
    }
}

impl Layout {
    /// Copies the row that comes next in `json`, with its cells in merged order and its object stamped.
    pub fn row(&self, stamp: &Stamp<'_>, json: &mut Splice<'_, '_>) -> Scan<()> {
        let edit = |json: &mut Splice<'_, '_>, key: &[u8]| match (key, json.peek()?) {
            (b"cells", b'[') => self.cells(stamp, json),
            (b"object", b'{') => stamp.object(json),
            _ => json.value().map(drop),
        };
        json.fields(edit).map(drop)
    }

    fn cells(&self, stamp: &Stamp<'_>, json: &mut Splice<'_, '_>) -> Scan<()> {
        let input = json.input;
        let start = json.at;
        let mut cells = Vec::with_capacity(self.cells.len());
        json.expect(b'[')?;
        while json.next_element(cells.is_empty(), b']')? {
            cells.push(json.value()?);
        }
        let end = json.at;
        let out = json.cut(start..end);
        out.push(b'[');
        for &index in &self.cells {
            match index.and_then(|index| cells.get(index)) {
                Some(cell) if index == self.name_cell => {
                    let mut name = Splice::new(&input[cell.start..], out);
                    stamp.name(&mut name)?;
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
        columns.extend(&east);
        assert!(columns.covers(&east) && !columns.covers(&west));
        columns.extend(&west);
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
