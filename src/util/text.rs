//! Text that comes from files, Secrets and other servers.

use std::borrow::Cow;

#[derive(Debug, thiserror::Error)]
#[error("it is not UTF-8 text; save it as UTF-8")]
pub struct NotText;

/// A file's bytes as text, without any byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { Err(NotText) } else { Ok(text) }
}

/// Like [`decode`], with U+FFFD for malformed bytes. It is for formats such as PEM, which skip what they do not know.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// The text of a file.
pub fn read_file(path: &std::path::Path) -> std::io::Result<String> {
    Ok(decode(&std::fs::read(path)?).map_err(std::io::Error::other)?.into_owned())
}

/// Cuts text that came from outside to at most `limit` bytes, plus an ellipsis.
pub fn truncate(text: &str, limit: usize) -> String {
    if text.len() <= limit { text.to_owned() } else { format!("{}...", &text[..text.floor_char_boundary(limit)]) }
}

/// The first few of `names`, and how many more there are.
pub fn first_few(names: impl IntoIterator<Item = impl AsRef<str>>, separator: &str) -> String {
    const SHOWN: usize = 3;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        0 => shown.join(separator),
        more => format!("{} and {more} more", shown.join(separator)),
    }
}

/// Whether Go's `strconv.ParseBool` reads this as true, as Gardener does its annotations.
pub fn is_true(text: &str) -> bool {
    matches!(text, "1" | "t" | "T" | "true" | "True" | "TRUE")
}
