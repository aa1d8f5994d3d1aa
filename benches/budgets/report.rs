use std::{fmt, time::Duration};

/// A Markdown table.
#[derive(Default)]
pub struct Report(Vec<[String; 6]>);

fn time(duration: Duration) -> String {
    match duration.as_secs_f64() * 1e3 {
        ..1.0 => format!("{} µs", duration.as_micros()),
        milliseconds @ ..20.0 => format!("{milliseconds:.2} ms"),
        milliseconds => format!("{milliseconds:.0} ms"),
    }
}

fn verdict(budget: String, is_met: bool) -> String {
    format!("≤ {budget}: {}", if is_met { "met" } else { "MISSED" })
}

impl Report {
    /// `others` are direct access and nginx, and `base` is the index of the one to divide by.
    pub fn times(
        &mut self,
        work: &str,
        others: [Option<Duration>; 2],
        flagship: Duration,
        base: usize,
        budget: Option<f64>,
    ) {
        let ratio = flagship.div_duration_f64(others[base].unwrap());
        let [direct, nginx] = others.map(|other| other.map(time).unwrap_or_default());
        let budget = budget.map(|budget| verdict(format!("{budget}×"), ratio <= budget)).unwrap_or_default();
        self.0.push([
            work.into(),
            direct,
            nginx,
            time(flagship),
            format!("{ratio:.2}× {}", ["direct", "nginx"][base]),
            budget,
        ]);
    }

    pub fn memory(&mut self, work: &str, nginx: f64, flagship: f64, budget: f64) {
        let size = |mebibytes: f64| if mebibytes.is_nan() { String::new() } else { format!("{mebibytes:.0} MiB") };
        self.0.push([
            work.into(),
            String::new(),
            size(nginx),
            size(flagship),
            String::new(),
            verdict(size(budget), flagship <= budget),
        ]);
    }

    /// `others` are direct access and nginx.
    pub fn added_delay(&mut self, work: &str, others: [Option<Duration>; 2], flagship: Duration, budget: Duration) {
        let added = flagship.saturating_sub(others[0].unwrap());
        let [direct, nginx] = others.map(|other| other.map(time).unwrap_or_default());
        let budget = verdict(format!("+{}", time(budget)), added <= budget);
        self.0.push([work.into(), direct, nginx, time(flagship), format!("direct + {}", time(added)), budget]);
    }

    pub fn count(&mut self, work: &str, count: usize, budget: usize) {
        let budget = verdict(budget.to_string(), count <= budget);
        self.0.push([work.into(), String::new(), String::new(), count.to_string(), String::new(), budget]);
    }

    /// Both durations are for `count` things, and flagship's rate must be at least `budget` times the direct one.
    pub fn rate(&mut self, work: &str, count: usize, direct: Duration, flagship: Duration, budget: f64) {
        let (ratio, rate) =
            (direct.div_duration_f64(flagship), |took: Duration| format!("{:.0}/s", count as f64 / took.as_secs_f64()));
        let budget = verdict(format!("{budget}×"), ratio >= budget).replace('≤', "≥");
        self.0.push([work.into(), rate(direct), String::new(), rate(flagship), format!("{ratio:.2}× direct"), budget]);
    }
}

fn table<const N: usize>(out: &mut fmt::Formatter<'_>, header: [&str; N], rows: &[[String; N]]) -> fmt::Result {
    let header = header.map(String::from);
    let width = |column: usize| rows.iter().chain([&header]).map(|row| row[column].chars().count()).max().unwrap();
    let rule = std::array::from_fn(|column| "-".repeat(width(column)));
    for row in [&header, &rule].into_iter().chain(rows).filter(|_| !rows.is_empty()) {
        row.iter().enumerate().try_for_each(|(column, cell)| write!(out, "| {cell:0$} ", width(column)))?;
        writeln!(out, "|")?;
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        table(out, ["Work", "Direct", "nginx", "flagship", "Compared", "Budget"], &self.0)
    }
}

pub enum Budget {
    AtMost(f64),
    AtLeast(f64),
    Unset,
}

/// Each figure at a tenth of the size, and then at the whole.
#[derive(Default)]
pub struct Growth(Vec<[String; 4]>);

impl Growth {
    pub fn add(&mut self, load: &str, unit: &str, value: f64, budget: Budget) {
        let with_unit =
            |number: String| format!("{number}{}{unit}", if unit.starts_with(char::is_alphabetic) { " " } else { "" });
        let shown =
            with_unit(if value >= 20.0 || value == 0.0 { format!("{value:.0}") } else { format!("{value:.2}") });
        eprintln!("  {load}: {shown}");
        let Some(row) = self.0.iter_mut().find(|row| row[0] == load) else {
            return self.0.push([load.into(), shown, String::new(), String::new()]);
        };
        row[2] = shown;
        row[3] = match budget {
            Budget::AtMost(limit) => verdict(with_unit(limit.to_string()), value <= limit),
            Budget::AtLeast(limit) => verdict(with_unit(limit.to_string()), value >= limit).replace('≤', "≥"),
            Budget::Unset => String::new(),
        };
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        table(out, ["Simulated load", "A tenth", "Whole", "Budget"], &self.0)
    }
}
