//! A file that may be replaced while the daemon runs.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::util::text::read_file;

const MIN_READ_INTERVAL: Duration = Duration::from_secs(1);

/// Read again when it is used, at most once a second. Content that does not parse leaves the last good one in use.
pub struct Reloaded<T> {
    path: PathBuf,
    parse: fn(&str) -> Result<T, String>,
    /// When it was last read, what that gave, and the last good value.
    state: Mutex<(Instant, Result<String, String>, Arc<T>)>,
}

impl<T> Reloaded<T> {
    /// The errors of `parse` must not quote its input.
    pub fn open(path: &Path, parse: fn(&str) -> Result<T, String>) -> Result<Self, String> {
        let text = read(path)?;
        let value = parse(&text).map_err(|problem| format!("{}: {problem}", path.display()))?;
        Ok(Self { path: path.to_owned(), parse, state: Mutex::new((Instant::now(), Ok(text), Arc::new(value))) })
    }

    pub fn get(&self) -> Arc<T> {
        let (checked, last_read, value) = &mut *self.state.lock();
        if checked.elapsed() >= MIN_READ_INTERVAL {
            *checked = Instant::now();
            let before = std::mem::replace(last_read, read(&self.path));
            if before != *last_read {
                match last_read.clone().and_then(|text| (self.parse)(&text)) {
                    Ok(parsed) => *value = Arc::new(parsed),
                    Err(problem) => {
                        tracing::warn!(path = %self.path.display(), problem, "keeping the last good content")
                    }
                }
            }
        }
        value.clone()
    }
}

fn read(path: &Path) -> Result<String, String> {
    read_file(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}
