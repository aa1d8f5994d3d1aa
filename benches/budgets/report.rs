//! The Markdown tables that the benchmark prints, and the verdict on each row.

use std::{fmt, time::Duration};

/// A ceiling or a floor for a figure. There is no tolerance, and the figure is judged before it is rounded.
#[derive(Clone, Copy)]
pub enum Budget {
    AtMost(f64),
    AtLeast(f64),
    Unset,
}

impl Budget {
    fn allows(self, value: f64) -> bool {
        match self {
            Self::AtMost(ceiling) => value <= ceiling,
            Self::AtLeast(floor) => value >= floor,
            Self::Unset => true,
        }
    }

    fn describe(self, unit: &str, is_met: bool) -> String {
        let verdict = if is_met { "met" } else { "MISSED" };
        match self {
            Self::AtMost(ceiling) => format!("at most {}: {verdict}", with_unit(ceiling, unit)),
            Self::AtLeast(floor) => format!("at least {}: {verdict}", with_unit(floor, unit)),
            Self::Unset => "none".to_owned(),
        }
    }
}

/// What the same work takes without flagship. flagship is compared with the lower of the two.
#[derive(Clone, Copy)]
pub struct Baselines {
    direct: Option<Duration>,
    nginx: Option<Duration>,
}

impl Baselines {
    pub fn both(direct: Duration, nginx: Duration) -> Self {
        Self { direct: Some(direct), nginx: Some(nginx) }
    }

    pub fn direct(direct: Duration) -> Self {
        Self { direct: Some(direct), nginx: None }
    }

    pub fn nginx(nginx: Duration) -> Self {
        Self { direct: None, nginx: Some(nginx) }
    }

    fn lowest(self) -> (Duration, &'static str) {
        let named = [self.direct.zip(Some("direct")), self.nginx.zip(Some("nginx"))];
        named.into_iter().flatten().min().expect("every constructor sets one")
    }

    fn cells(self) -> [String; 2] {
        [self.direct, self.nginx].map(|baseline| baseline.map(time).unwrap_or_default())
    }
}

struct Row<const FIGURES: usize> {
    title: String,
    figures: [String; FIGURES],
    budget: Budget,
    unit: &'static str,
    is_met: bool,
}

/// The figures from real API servers, beside direct access and nginx.
#[derive(Default)]
pub struct Report(Vec<Row<4>>);

impl Report {
    /// Adds a time, whose budget is a multiple of the lowest baseline.
    pub fn ratio(&mut self, work: &str, baselines: Baselines, flagship: Duration, budget: Budget) {
        let (baseline, name) = baselines.lowest();
        let ratio = flagship.div_duration_f64(baseline);
        let [direct, nginx] = baselines.cells();
        self.add(work, [direct, nginx, time(flagship), format!("{ratio:.2}× {name}")], ratio, "×", budget);
    }

    /// Adds a time whose budget is a multiple of flagship's own for other work, which is called `name`.
    pub fn relative(&mut self, work: &str, (name, baseline): (&str, Duration), flagship: Duration, ceiling: f64) {
        let ratio = flagship.div_duration_f64(baseline);
        let figures =
            [String::new(), String::new(), time(flagship), format!("{ratio:.2}× {name} ({})", time(baseline))];
        self.add(work, figures, ratio, "×", Budget::AtMost(ceiling));
    }

    /// Adds a time that may exceed the lowest baseline by `ceiling`.
    pub fn added_delay(&mut self, work: &str, baselines: Baselines, flagship: Duration, ceiling: Duration) {
        let (baseline, name) = baselines.lowest();
        let added = flagship.saturating_sub(baseline);
        let [direct, nginx] = baselines.cells();
        let figures = [direct, nginx, time(flagship), format!("{name} + {}", time(added))];
        self.add(work, figures, milliseconds(added), "ms more", Budget::AtMost(milliseconds(ceiling)));
    }

    /// Adds a rate that must reach `floor` times the direct one. Both durations are for `count` things.
    pub fn rate(&mut self, work: &str, count: usize, direct: Duration, flagship: Duration, floor: f64) {
        let rate = |took: Duration| format!("{:.0}/s", count as f64 / took.as_secs_f64());
        let ratio = direct.div_duration_f64(flagship);
        let figures = [rate(direct), String::new(), rate(flagship), format!("{ratio:.2}× the direct rate")];
        self.add(work, figures, ratio, "×", Budget::AtLeast(floor));
    }

    /// Adds a size in MiB.
    pub fn memory(&mut self, work: &str, nginx: Option<f64>, flagship: f64, ceiling: f64) {
        let size = |mebibytes: f64| format!("{mebibytes:.0} MiB");
        let figures = [String::new(), nginx.map(size).unwrap_or_default(), size(flagship), String::new()];
        self.add(work, figures, flagship, "MiB", Budget::AtMost(ceiling));
    }

    pub fn count(&mut self, work: &str, count: usize, ceiling: usize) {
        let figures = [String::new(), String::new(), count.to_string(), String::new()];
        self.add(work, figures, count as f64, "", Budget::AtMost(ceiling as f64));
    }

    fn add(&mut self, work: &str, figures: [String; 4], judged: f64, unit: &'static str, budget: Budget) {
        self.0.push(Row { title: work.to_owned(), figures, budget, unit, is_met: budget.allows(judged) });
    }

    /// The titles of the rows that missed their budgets.
    pub fn missed(&self) -> impl Iterator<Item = &str> {
        missed(&self.0)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        table(out, &["Work", "Direct", "nginx", "flagship", "Compared", "Budget"], &self.0)
    }
}

/// The size of a simulated load.
#[derive(Clone, Copy)]
pub enum Size {
    Tenth,
    Whole,
}

/// The figures from simulated loads, at both sizes. A row meets its budget only if all its figures do.
#[derive(Default)]
pub struct Growth(Vec<Row<2>>);

impl Growth {
    pub fn column(&mut self, size: Size) -> Column<'_> {
        Column { rows: &mut self.0, size }
    }

    /// The titles of the rows that missed their budgets.
    pub fn missed(&self) -> impl Iterator<Item = &str> {
        missed(&self.0)
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        table(out, &["Simulated load", "A tenth", "Whole", "Budget"], &self.0)
    }
}

/// The figures of a [`Growth`] at one size.
pub struct Column<'a> {
    rows: &'a mut Vec<Row<2>>,
    size: Size,
}

impl Column<'_> {
    pub fn add(&mut self, load: &str, unit: &'static str, value: f64, budget: Budget) {
        let decimals = if value >= 20.0 || value == 0.0 { 0 } else { 2 };
        let shown = with_unit(format!("{value:.decimals$}"), unit);
        eprintln!("  {load}: {shown}");
        let index = self.rows.iter().position(|row| row.title == load).unwrap_or(self.rows.len());
        if index == self.rows.len() {
            self.rows.push(Row { title: load.to_owned(), figures: Default::default(), budget, unit, is_met: true });
        }
        let row = &mut self.rows[index];
        row.figures[self.size as usize] = shown;
        row.is_met &= budget.allows(value);
    }
}

/// What was seen of a replica while it was overloaded.
pub struct Strain {
    pub peak_mebibytes: f64,
    pub slowest_probe: Duration,
    pub served: usize,
    pub refused: usize,
    /// Whatever else must not happen, in words.
    pub faults: Vec<String>,
}

/// The figures from loads that are meant to take a replica down, each at its own size and at ten times that.
#[derive(Default)]
pub struct Overloads(Vec<Row<4>>);

impl Overloads {
    const MAX_PEAK_MEBIBYTES: f64 = 400.0;
    const MAX_PROBE_TIME: Duration = Duration::from_millis(250);

    pub fn add(&mut self, load: &str, strains: &[Strain; 2]) {
        let both = |figure: fn(&Strain) -> String| strains.each_ref().map(figure).join(" / ");
        let faults =
            |strain: &Strain| if strain.faults.is_empty() { "none".to_owned() } else { strain.faults.join(", ") };
        let figures = [
            both(|strain| format!("{:.0}", strain.peak_mebibytes)),
            both(|strain| format!("{:.0}", milliseconds(strain.slowest_probe))),
            both(|strain| format!("{} of {}", strain.served, strain.served + strain.refused)),
            both(faults),
        ];
        eprintln!("  {load}: {}", figures.join(" | "));
        let is_met = strains.iter().all(|strain| {
            strain.peak_mebibytes <= Self::MAX_PEAK_MEBIBYTES
                && strain.slowest_probe <= Self::MAX_PROBE_TIME
                && strain.faults.is_empty()
        });
        let budget = Budget::AtMost(Self::MAX_PEAK_MEBIBYTES);
        self.0.push(Row { title: load.to_owned(), figures, budget, unit: "MiB, 250 ms", is_met });
    }

    /// The titles of the rows that missed their budgets.
    pub fn missed(&self) -> impl Iterator<Item = &str> {
        missed(&self.0)
    }
}

impl fmt::Display for Overloads {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        table(out, &["Overload", "Peak MiB", "Slowest probe, ms", "Served", "Faults", "Budget"], &self.0)
    }
}

fn missed<const FIGURES: usize>(rows: &[Row<FIGURES>]) -> impl Iterator<Item = &str> {
    rows.iter().filter(|row| !row.is_met).map(|row| row.title.as_str())
}

fn table<const FIGURES: usize>(out: &mut fmt::Formatter<'_>, header: &[&str], rows: &[Row<FIGURES>]) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    let mut lines = vec![header.iter().map(ToString::to_string).collect::<Vec<_>>()];
    for row in rows {
        let verdict = row.budget.describe(row.unit, row.is_met);
        lines.push([row.title.clone()].into_iter().chain(row.figures.clone()).chain([verdict]).collect());
    }
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or_default();
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    for line in lines {
        for (cell, &width) in line.iter().zip(&widths) {
            write!(out, "| {cell:width$} ")?;
        }
        writeln!(out, "|")?;
    }
    Ok(())
}

fn with_unit(number: impl fmt::Display, unit: &str) -> String {
    let space = if unit.starts_with(char::is_alphabetic) { " " } else { "" };
    format!("{number}{space}{unit}")
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

fn time(duration: Duration) -> String {
    match milliseconds(duration) {
        ..1.0 => format!("{} µs", duration.as_micros()),
        milliseconds @ ..20.0 => format!("{milliseconds:.2} ms"),
        milliseconds => format!("{milliseconds:.0} ms"),
    }
}
