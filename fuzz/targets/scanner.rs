//! Input: a byte of options, a byte that sets the size of pieces, and a member's list or watch stream.

#![no_main]

use std::io::Write;

use flagship::fuzzing::{AddedColumns, Columns, Envelope, EventReader, ListReader, Response, Scan, Splice, Stamp, TypeMeta, unlimited};
use flagship_fuzz::{Tree, finish, model, trickle};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Deserializer, Value, json};

const MEMBER: &str = "east";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [options, size, json @ ..] = input else { return };
    // At the limit on nesting, the verdict may depend on where the pieces end.
    if json.iter().filter(|byte| b"[{".contains(byte)).count() > 900 {
        return;
    }
    let has = |bit: u8| options >> bit & 1 == 1;
    let type_meta = TypeMeta::new("v1", "Pod");
    let stamp = Stamp {
        member: MEMBER,
        qualifies_name: has(1),
        keeps_name: has(2),
        qualifies_namespace: has(3),
        version: has(4).then_some("f1-x"),
        type_meta: has(5).then_some(&type_meta),
        ..Stamp::default()
    };
    let whole = || Response::new(json.to_vec().into());
    let size = usize::from(*size) + 1;
    let pieces = if has(6) && has(7) { gzipped(json, size) } else { Response::new(trickle(json, size)) };
    if has(0) {
        let events = finish(read_watch(whole()));
        assert_eq!(events, finish(read_watch(pieces)));
        check_watch(json, &stamp, events);
    } else {
        let list = finish(read_list(whole(), &stamp, u64::MAX));
        let again = finish(read_list(pieces, &stamp, 2));
        assert_eq!(list.as_ref().map(List::summary), again.as_ref().map(List::summary));
        if let Some(list) = &list {
            let skipped = finish(async { ListReader::open(whole(), unlimited()).await?.skip(u64::MAX).await });
            assert_eq!(skipped.ok(), Some(list.count));
        }
        check_list(json, &stamp, list);
    }
});

/// A gzip file is a series of members, here one or two.
fn gzipped(json: &[u8], size: usize) -> Response {
    let mut compressed = Vec::new();
    for part in json.chunks(if size.is_multiple_of(2) { json.len() / 2 + 1 } else { usize::MAX }) {
        let mut encoder = GzEncoder::new(&mut compressed, Compression::fast());
        encoder.write_all(part).and_then(|()| encoder.try_finish()).unwrap();
    }
    http::Response::builder().header("content-encoding", "gzip").body(trickle(&compressed, size)).unwrap()
}

fn earlier_columns() -> [Value; 2] {
    [json!({"name": "Name"}), json!({"name": "Age"})]
}

fn editor(stamp: &Stamp<'_>, own: &[Value], is_row: bool) -> impl Fn(&mut Splice<'_, '_>) -> Scan<()> {
    let layout = is_row.then(|| {
        let mut columns = Columns::default();
        columns.extend(&earlier_columns(), &mut AddedColumns::default()).unwrap();
        columns.extend(own, &mut AddedColumns::default()).unwrap();
        columns.layout(own)
    });
    move |json| match &layout {
        Some(layout) => layout.row(stamp, json),
        None => stamp.object(json),
    }
}

fn edited(stamp: &Stamp<'_>, own: &[Value], is_row: bool, item: &Tree) -> Tree {
    let mut item = item.clone();
    if is_row {
        model::stamp_row(stamp, &earlier_columns(), own, &mut item);
    } else {
        model::stamp_object(stamp, &mut item);
    }
    item
}

struct List {
    /// Each after a comma.
    items: Vec<u8>,
    count: u64,
    /// Those that came before the rows.
    columns: Vec<Value>,
    envelope: Envelope,
}

impl List {
    fn summary(&self) -> impl PartialEq + std::fmt::Debug {
        let Envelope { type_meta, metadata, is_table, columns } = &self.envelope;
        (&self.items, self.count, type_meta, metadata, is_table, columns)
    }
}

async fn read_list(response: Response, stamp: &Stamp<'_>, batch: u64) -> Option<List> {
    let mut reader = ListReader::open(response, unlimited()).await.ok()?;
    let Envelope { columns, is_table, .. } = reader.envelope().clone();
    let mut items = Vec::new();
    let mut count = 0;
    let edit = editor(stamp, &columns, is_table);
    let edit = |json: &mut Splice<'_, '_>| {
        json.replace(0..0, &[","]);
        edit(json)
    };
    while let read @ 1.. = reader.read(batch, &mut items, edit).await.ok()? {
        count += read;
    }
    Some(List { items, count, columns: columns.clone(), envelope: reader.envelope().clone() })
}

fn check_list(json: &[u8], stamp: &Stamp<'_>, list: Option<List>) {
    let tree = Deserializer::from_slice(json).into_iter::<Tree>().next().and_then(Result::ok);
    let Some(List { items, count, columns, envelope }) = list else {
        assert!(!tree.is_some_and(|tree| model::items(&tree).is_some() && model::has_plain_envelope(&tree)));
        return;
    };
    let output = serde_json::from_slice(&[b"[", items.get(1..).unwrap_or_default(), b"]"].concat()).ok();
    // This must hold even if the input was not JSON.
    if let Some(Tree::Array(output)) = &output {
        assert_eq!(output.len() as u64, count);
        assert!(output.iter().all(|item| model::belongs_to(MEMBER, item, envelope.is_table)));
    }
    let Some(tree) = tree else { return };
    let (items, is_table) = model::items(&tree).expect("what is no list is refused");
    assert_eq!(output, Some(Tree::Array(items.iter().map(|item| edited(stamp, &columns, is_table, item)).collect())));

    let value = tree.to_value();
    let text = |key: &str| value[key].as_str().unwrap_or_default();
    assert_eq!((envelope.type_meta, envelope.is_table), (TypeMeta::new(text("apiVersion"), text("kind")), is_table));
    assert_eq!(envelope.metadata.resource_version.as_deref(), value["metadata"]["resourceVersion"].as_str());
    assert_eq!(envelope.metadata.continue_.as_deref(), value["metadata"]["continue"].as_str());
    assert_eq!(Some(envelope.columns), model::columns(tree.all("columnDefinitions").last().unwrap_or(&Tree::NULL)));
}

/// Ends with `None` if the watch failed.
type Events = Vec<Option<model::Event<Vec<u8>>>>;

async fn read_watch(response: Response) -> Events {
    let mut reader = EventReader::new(response, unlimited());
    let mut events = Events::new();
    while let Some(event) = reader.next().await.transpose() {
        events.push(event.ok().map(|event| {
            let change = event.change.map(|(kind, item)| (kind, item.into_parts()));
            let change = change.map(|(kind, (json, is_row))| (kind.to_owned(), json, is_row));
            model::Event { change, version: event.version, columns: event.columns }
        }));
        if events.last() == Some(&None) {
            break;
        }
    }
    events
}

fn check_watch(json: &[u8], stamp: &Stamp<'_>, events: Events) {
    let mut trees = Deserializer::from_slice(json).into_iter::<Tree>().map_while(Result::ok).fuse();
    for event in events {
        let tree = trees.next();
        let Some(model::Event { change, version, columns }) = event else {
            return assert_eq!(tree.as_ref().and_then(model::event), None);
        };
        let change = change.map(|(kind, item, is_row)| {
            let mut out = Vec::new();
            let mut json = Splice::new(&item, &mut out);
            let stamped = editor(stamp, &columns, is_row)(&mut json).map(|()| json.finish());
            assert!(!out.contains(&b'\n'), "an event stays on one line");
            let output = stamped.ok().and_then(|_| serde_json::from_slice::<Tree>(&out).ok());
            assert!(output.iter().all(|item| model::belongs_to(MEMBER, item, is_row)));
            (kind, output, is_row)
        });
        if let Some(tree) = tree {
            let expected = model::event(&tree).expect("what is no event is refused");
            let edit = |item: &Tree, is_row| item.is_object().then(|| edited(stamp, &columns, is_row, item));
            assert_eq!(change, expected.change.map(|(kind, item, is_row)| (kind, edit(item, is_row), is_row)));
            assert_eq!((version, &columns), (expected.version, &expected.columns));
        }
    }
    assert_eq!(trees.next(), None, "no event is lost");
}
