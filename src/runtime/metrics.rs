//! Gauges about things that come and go. The recorder would keep their series for ever.

use std::{
    collections::BTreeMap,
    fmt::Write,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

/// Name, labels, and a number that tells apart two owners while one replaces the other.
type Id = (&'static str, String, u64);

static VALUES: Mutex<BTreeMap<Id, f64>> = Mutex::new(BTreeMap::new());

/// One series of a gauge, which exists until it is dropped.
pub struct Series(Id);

impl Series {
    pub fn new(name: &'static str, labels: &[(&str, &str)], value: f64) -> Self {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<String> = labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escaped(text))).collect();
        let series = Self((name, labels.join(","), OWNERS.fetch_add(1, Relaxed)));
        series.set(value);
        series
    }

    pub fn set(&self, value: f64) {
        VALUES.lock().insert(self.0.clone(), value);
    }
}

impl Drop for Series {
    fn drop(&mut self) {
        VALUES.lock().remove(&self.0);
    }
}

pub fn render() -> String {
    let values = VALUES.lock();
    let latest: BTreeMap<_, _> = values.iter().map(|((name, labels, _), value)| ((*name, labels), value)).collect();
    let (mut text, mut last_name) = (String::new(), "");
    for ((name, labels), value) in latest {
        if std::mem::replace(&mut last_name, name) != name {
            let _ = writeln!(text, "# TYPE {name} gauge");
        }
        let _ = writeln!(text, "{name}{{{labels}}} {value}");
    }
    text
}
