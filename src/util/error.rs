//! Turning errors into the text that people read.

use std::{error::Error, sync::Arc};

pub type BoxError = Box<dyn Error + Send + Sync>;

/// The source of an error whose own message already tells the whole story, so that [`describe`] does not repeat it.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Described(Arc<dyn Error + Send + Sync>);

impl Described {
    pub fn new(source: impl Error + Send + Sync + 'static) -> Self {
        Self(Arc::new(source))
    }

    pub fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        self.0.downcast_ref()
    }
}

/// An error and its causes on one line, without the repeats that wrappers add.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let own = error.to_string();
    match error.source() {
        None => own,
        Some(cause) if cause.is::<Described>() => own,
        Some(cause) if own.contains(&cause.to_string()) => describe(cause),
        Some(cause) => format!("{own}: {}", describe(cause)),
    }
}
