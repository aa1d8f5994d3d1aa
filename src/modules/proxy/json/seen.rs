//! Values that recur from one item to the next, and so need to be checked only once.
//!
//! Half of a typical object is the field sets in its `managedFields`, and the objects of one workload have the same.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::{Scan, Splice};

const MAX_VALUES: usize = 4;
const MAX_VALUE_BYTES: usize = 8 << 10;

/// The latest field sets that a strict cursor has passed.
#[derive(Default)]
pub struct SeenFieldSets(Mutex<VecDeque<Vec<u8>>>);

impl SeenFieldSets {
    /// Passes over the `managedFields` that come next.
    pub(super) fn pass_managed_fields(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        json.elements(|json| match json.peek()? {
            b'{' => json.fields(|json, _| self.pass_value(json)).map(drop),
            _ => json.value().map(drop),
        })
    }

    fn pass_value(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        if json.peek()? != b'{' {
            return json.value().map(drop);
        }
        let mut seen = self.0.lock();
        // An object ends where its brace closes, so a known one cannot be the start of another.
        if let Some(known) = seen.iter().find(|known| json.input[json.at..].starts_with(known)) {
            json.at += known.len();
            return Ok(());
        }
        let value = &json.input[json.value()?];
        if value.len() <= MAX_VALUE_BYTES {
            seen.truncate(MAX_VALUES - 1);
            seen.push_front(value.to_vec());
        }
        Ok(())
    }
}

#[test]
fn only_the_very_same_text_goes_unchecked() {
    let seen = SeenFieldSets::default();
    let pass = |set: &str| {
        let (text, mut out) = (format!(r#"[{{"fieldsV1":{set}}},null]"#), Vec::new());
        let mut json = Splice::new(text.as_bytes(), &mut out);
        json.is_strict = true;
        seen.pass_managed_fields(&mut json).is_ok() && json.at == text.len()
    };
    let sets = [r#"{"f:a":{}}"#, r#"{"f:a":{}}"#, r#"{"f:a":{}}}"#, r#"{"f:a":{oops}}"#, r#"{"f:a":{oops}}"#];
    assert_eq!(sets.map(pass), [true, true, false, false, false]);
}
