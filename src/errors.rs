//! Turning errors into the text that people read.

use std::error::Error;

pub type BoxError = Box<dyn Error + Send + Sync>;

/// An error and its causes on one line, without the repeats that wrappers add.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    if let Some(kube::Error::Api(status)) = error.downcast_ref() {
        return status.message.trim().to_owned();
    }
    let own = error.to_string();
    match error.source() {
        None => own,
        Some(cause) if own.contains(&cause.to_string()) => describe(cause),
        Some(cause) => format!("{own}: {}", describe(cause)),
    }
}

/// Cuts text that came from outside to at most `limit` bytes, plus an ellipsis.
pub fn truncate(text: &str, limit: usize) -> String {
    if text.len() <= limit { text.to_owned() } else { format!("{}...", &text[..text.floor_char_boundary(limit)]) }
}
