//! What the commands print. Results go to standard output, and all else to standard error.

use std::io::Write;

use serde::Serialize;

use crate::k8s::kubeconfig::document::yaml;

/// A format of `--output`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    pub fn print(self, value: &impl Serialize) -> anyhow::Result<()> {
        let value = serde_json::to_value(value)?;
        let text = match self {
            Self::Json => format!("{value:#}\n"),
            Self::Yaml => yaml(&value),
        };
        Ok(print(&text)?)
    }
}

/// Writes to standard output. Unlike `print!`, it does not panic when the reader is `head`.
pub fn print(text: &str) -> std::io::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// `text` with spaces for its control characters. Members choose some of what is shown, and must not be able to steer
/// the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

/// Writes one line to standard error.
pub fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}

pub fn warn(line: &str) {
    say(&format!("warning: {line}"));
}

/// A table with its columns set as kubectl sets them. It is empty if there are no rows.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> =
        [headings.map(str::to_owned)].into_iter().chain(rows).map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default());
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().filter(|_| rows.len() > 1).map(line).collect()
}

#[test]
fn a_table_is_aligned_and_inert() {
    let rows = [["é".to_owned(), "\x1b[2J".to_owned()], ["long".to_owned(), String::new()]];
    assert_eq!(table(["A", "B"], rows), "A      B\né       [2J\nlong\n");
}
