//! The checksum by which two sides compare an object during a resync.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::Value;

use super::Kind;
use crate::k8s::object::Object;

/// SHA-256 of the content without its destination, which differs between the sides, as Go would write it.
pub fn checksum(kind: Kind, object: &Object) -> Vec<u8> {
    digest(&SHA256, as_go_writes(&object.data[kind.content()]).as_bytes()).as_ref().to_vec()
}

fn as_go_writes(content: &Value) -> String {
    let mut fields = content.as_object().cloned().unwrap_or_default();
    fields.remove("destination");
    let mut content = Value::from(fields);
    content.sort_all_objects();
    let escape = |json: String, letter: char| json.replace(letter, &format!("\\u{:04x}", u32::from(letter)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(content.to_string(), escape)
}

#[test]
fn keys_are_sorted_and_html_is_escaped() {
    let spec = serde_json::json!({"b": "<é&\u{2028}", "destination": 1, "a": {"destination": 2}, "B": 1});
    assert_eq!(as_go_writes(&spec), r#"{"B":1,"a":{"destination":2},"b":"\u003cé\u0026\u2028"}"#);
    assert_eq!(as_go_writes(&Value::Null), "{}");
}
