//! Files that the config names, some of which may be replaced while the daemon runs.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::util::{
    error::{BoxError, describe},
    text::read_file,
};

const MIN_READ_INTERVAL: Duration = Duration::from_secs(1);

/// Why a file that the config names cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: std::io::Error },
    #[error("{}", path.display())]
    Parse { path: PathBuf, source: BoxError },
}

impl FileError {
    pub fn read(path: &Path, source: std::io::Error) -> Self {
        Self::Read { path: path.to_owned(), source }
    }

    pub fn parse(path: &Path, source: impl Into<BoxError>) -> Self {
        Self::Parse { path: path.to_owned(), source: source.into() }
    }
}

type Parser<T> = Box<dyn Fn(&str) -> Result<T, BoxError> + Send + Sync>;

/// A parsed file, which is read again when it is used, at most once a second. Content that does not parse leaves the
/// last good one in use.
pub struct Reloaded<T> {
    path: PathBuf,
    parse: Parser<T>,
    state: Mutex<State<T>>,
}

struct State<T> {
    read_at: Instant,
    /// What the last read gave, so that each change is parsed and reported once.
    content: Result<String, std::io::ErrorKind>,
    last_good: Arc<T>,
}

impl<T> Reloaded<T> {
    /// Reads the file for the first time. The errors of `parse` must not quote its input.
    pub fn open<E: Into<BoxError>>(
        path: &Path,
        parse: impl Fn(&str) -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<Self, FileError> {
        let text = read_file(path).map_err(|error| FileError::read(path, error))?;
        let value = parse(&text).map_err(|error| FileError::parse(path, error))?;
        let state = State { read_at: Instant::now(), content: Ok(text), last_good: Arc::new(value) };
        let parse: Parser<T> = Box::new(move |text| parse(text).map_err(Into::into));
        Ok(Self { path: path.to_owned(), parse, state: Mutex::new(state) })
    }

    pub fn get(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if state.read_at.elapsed() >= MIN_READ_INTERVAL
            && let Err(error) = self.reload(&mut state)
        {
            tracing::warn!(path = %self.path.display(), problem = describe(&error), "keeping the last good content");
        }
        state.last_good.clone()
    }

    fn reload(&self, state: &mut State<T>) -> Result<(), FileError> {
        state.read_at = Instant::now();
        let read = read_file(&self.path);
        let content = read.as_ref().cloned().map_err(std::io::Error::kind);
        if content == state.content {
            return Ok(());
        }
        state.content = content;
        let text = read.map_err(|error| FileError::read(&self.path, error))?;
        state.last_good = Arc::new((self.parse)(&text).map_err(|error| FileError::parse(&self.path, error))?);
        Ok(())
    }
}
