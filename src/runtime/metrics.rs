//! The process's one metrics registry, which the `metrics` macros write to and `/metrics` and the status page read.
//!
//! The exporter's own recorder can neither remove a series nor show its values as data, and a fleet's members, agents
//! and tokens come and go. So the registry is `metrics-util`'s, and the exporter only formats it.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, atomic::Ordering::Relaxed},
};

use metrics::{
    Counter, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Label, Metadata, SharedString, Unit,
    atomics::AtomicU64,
};
use metrics_exporter_prometheus::{
    LabelSet,
    formatting::{write_metric_line, write_type_line},
};
use metrics_util::registry::{Registry, Storage};
use parking_lot::Mutex;

/// The upper bounds of every histogram's buckets, in seconds.
const BUCKETS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];

static REGISTRY: LazyLock<Registry<Key, Recorder>> = LazyLock::new(|| Registry::new(Recorder));

/// How many [`Series`] hold each gauge. There are two while one replaces the other.
static OWNERS: Mutex<BTreeMap<Key, usize>> = Mutex::new(BTreeMap::new());

/// Makes the `metrics` macros write to the registry.
pub fn install() -> anyhow::Result<()> {
    metrics::set_global_recorder(Recorder).map_err(|_| anyhow::anyhow!("metrics are set up already"))?;
    metrics::gauge!("flagship_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(())
}

/// One series of a gauge about something that comes and goes. It exists until it is dropped.
pub struct Series {
    key: Key,
    value: Arc<AtomicU64>,
}

impl Series {
    pub fn new(name: &'static str, labels: &[(&str, &str)], value: f64) -> Self {
        let labels: Vec<_> = labels.iter().map(|&(key, text)| Label::new(key.to_owned(), text.to_owned())).collect();
        let key = Key::from_parts(name, labels);
        *OWNERS.lock().entry(key.clone()).or_default() += 1;
        let value = REGISTRY.get_or_create_gauge(&key, |gauge| {
            gauge.set(value);
            gauge.clone()
        });
        Self { key, value }
    }

    pub fn set(&self, value: f64) {
        self.value.set(value);
    }
}

impl Drop for Series {
    fn drop(&mut self) {
        let mut owners = OWNERS.lock();
        match owners.get_mut(&self.key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                owners.remove(&self.key);
                REGISTRY.delete_gauge(&self.key);
            }
        }
    }
}

/// The value of one series of a gauge.
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

/// The series of the gauges whose names are `wanted`, in order of name and labels.
pub fn gauges(wanted: impl Fn(&str) -> bool) -> Vec<Sample> {
    let mut samples = Vec::new();
    REGISTRY.visit_gauges(|key, gauge| {
        if wanted(key.name()) {
            let labels = key.labels().map(|label| (label.key().to_owned(), label.value().to_owned())).collect();
            samples.push(Sample { name: key.name().to_owned(), labels, value: f64::from_bits(gauge.load(Relaxed)) });
        }
    });
    samples.sort_by(|a, b| (&a.name, &a.labels).cmp(&(&b.name, &b.labels)));
    samples
}

/// Every metric, in Prometheus's text format.
pub fn render() -> String {
    let mut text = Exposition::default();
    REGISTRY.visit_counters(|key, counter| text.add("counter", key, None, None, counter.load(Relaxed)));
    REGISTRY.visit_gauges(|key, gauge| text.add("gauge", key, None, None, f64::from_bits(gauge.load(Relaxed))));
    REGISTRY.visit_histograms(|key, histogram| {
        let Observations { at_most, count, sum } = *histogram.0.lock();
        for (bound, count) in BUCKETS.into_iter().zip(at_most) {
            text.add("histogram", key, Some("bucket"), Some(&bound.to_string()), count);
        }
        text.add("histogram", key, Some("bucket"), Some("+Inf"), count);
        text.add("histogram", key, Some("sum"), None, sum);
        text.add("histogram", key, Some("count"), None, count);
    });
    text.0.into_values().collect()
}

/// The text of each metric by its name, since the lines of one metric must be together.
#[derive(Default)]
struct Exposition(BTreeMap<String, String>);

impl Exposition {
    fn add(
        &mut self,
        kind: &str,
        key: &Key,
        suffix: Option<&'static str>,
        bound: Option<&str>,
        value: impl std::fmt::Display,
    ) {
        let text = self.0.entry(key.name().to_owned()).or_default();
        if text.is_empty() {
            write_type_line(text, key.name(), None, None, kind);
        }
        let labels = LabelSet::from_key_and_global(key, &Default::default());
        write_metric_line(text, key.name(), suffix, &labels, bound.map(|bound| ("le", bound)), value, None);
    }
}

#[derive(Default)]
struct Buckets(Mutex<Observations>);

#[derive(Clone, Copy, Default)]
struct Observations {
    /// For each of [`BUCKETS`], how many values were no larger.
    at_most: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl HistogramFn for Buckets {
    fn record(&self, value: f64) {
        let mut observations = self.0.lock();
        observations.count += 1;
        observations.sum += value;
        for (bound, count) in BUCKETS.into_iter().zip(&mut observations.at_most) {
            *count += u64::from(value <= bound);
        }
    }
}

struct Recorder;

impl Storage<Key> for Recorder {
    type Counter = Arc<AtomicU64>;
    type Gauge = Arc<AtomicU64>;
    type Histogram = Arc<Buckets>;

    fn counter(&self, _: &Key) -> Self::Counter {
        Arc::default()
    }

    fn gauge(&self, _: &Key) -> Self::Gauge {
        Arc::default()
    }

    fn histogram(&self, _: &Key) -> Self::Histogram {
        Arc::default()
    }
}

/// Descriptions are dropped: the manual has them.
impl metrics::Recorder for Recorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(REGISTRY.get_or_create_counter(key, Arc::clone))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(REGISTRY.get_or_create_gauge(key, Arc::clone))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(REGISTRY.get_or_create_histogram(key, Arc::clone))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(name: &str) -> Vec<String> {
        render().lines().filter(|line| line.contains(name)).map(str::to_owned).collect()
    }

    #[test]
    fn a_series_lasts_as_long_as_its_last_owner() {
        let old = Series::new("test_owned", &[("of", "a\"b\n")], 1.0);
        let new = Series::new("test_owned", &[("of", "a\"b\n")], 2.0);
        drop(old);
        assert_eq!(lines_of("test_owned"), ["# TYPE test_owned gauge", r#"test_owned{of="a\"b\n"} 2"#]);
        drop(new);
        assert_eq!(lines_of("test_owned"), [""; 0]);
    }

    #[test]
    fn counters_and_histograms_render_as_the_exporter_renders_them() {
        let record = || {
            metrics::counter!("test_same_total", "verb" => "get").increment(3);
            for seconds in [0.001, 0.5, 100.0] {
                metrics::histogram!("test_same_seconds", "verb" => "get").record(seconds);
            }
        };
        let exporter =
            metrics_exporter_prometheus::PrometheusBuilder::new().set_buckets(&BUCKETS).unwrap().build_recorder();
        metrics::with_local_recorder(&exporter, record);
        metrics::with_local_recorder(&Recorder, record);
        let expected = exporter.handle().render();
        for name in ["test_same_total", "test_same_seconds"] {
            assert_eq!(lines_of(name), expected.lines().filter(|line| line.contains(name)).collect::<Vec<_>>());
        }
        assert_eq!(lines_of("test_same_seconds").len(), BUCKETS.len() + 4);
    }
}
