//! What the code that serves a request has to tell the audit log and the caller.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderValue, header};
use parking_lot::Mutex;

use crate::{modules::proxy::quota::QuotaPermit, net::kube_http::headers::warning};

/// How many `Warning` headers a reply may have, since clients limit the size of headers.
const MAX_WARNINGS: usize = 24;
/// How many of those may be members' own.
const MAX_MEMBER_WARNINGS: usize = 8;
const MAX_MEMBER_WARNING_BYTES: usize = 1024;
const MAX_NAME_LIST_BYTES: usize = 2000;

/// The notes about one request.
#[derive(Default)]
pub struct Notes(Mutex<NotesInner>);

#[derive(Default)]
struct NotesInner {
    members: BTreeSet<String>,
    left_out: BTreeSet<String>,
    warnings: Vec<HeaderValue>,
    permit: Option<QuotaPermit>,
}

impl Notes {
    /// Keeps `permit` for as long as the notes last, which is until both the reply's body and any task that works for
    /// it are gone.
    pub fn hold(&self, permit: QuotaPermit) {
        self.0.lock().permit = Some(permit);
    }

    /// Records the members that the reply comes from.
    pub fn served_by<'a>(&self, members: impl IntoIterator<Item = &'a str>) {
        self.0.lock().members = members.into_iter().map(str::to_owned).collect();
    }

    /// Records a member that the reply lacks.
    pub fn left_out(&self, member: &str) {
        self.0.lock().left_out.insert(member.to_owned());
    }

    /// Adds a `Warning` header to the reply.
    pub fn warn(&self, text: &str) {
        self.add_warning(warning(text), MAX_WARNINGS);
    }

    /// Passes on a member's own warnings, such as those about deprecated versions, leaving room for ours.
    pub fn relay_warnings(&self, headers: &HeaderMap) {
        for value in headers.get_all(header::WARNING).iter().filter(|value| value.len() <= MAX_MEMBER_WARNING_BYTES) {
            self.add_warning(value.clone(), MAX_MEMBER_WARNINGS);
        }
    }

    /// Moves the warnings of `other` here.
    pub fn take_warnings_from(&self, other: &Self) {
        for value in other.take_warnings() {
            self.add_warning(value, MAX_MEMBER_WARNINGS);
        }
    }

    fn add_warning(&self, value: HeaderValue, limit: usize) {
        let warnings = &mut self.0.lock().warnings;
        if warnings.len() < limit && !warnings.contains(&value) {
            warnings.push(value);
        }
    }

    /// The members that the reply comes from, and those that it lacks, each as one text.
    pub(super) fn member_lists(&self) -> (String, String) {
        let notes = self.0.lock();
        (name_list(&notes.members, ","), name_list(&notes.left_out, ","))
    }

    pub fn take_warnings(&self) -> Vec<HeaderValue> {
        std::mem::take(&mut self.0.lock().warnings)
    }
}

/// Joins names with `separator`, and counts those that would make the text too long.
pub fn name_list(names: impl IntoIterator<Item = impl AsRef<str>>, separator: &str) -> String {
    let mut text = String::new();
    let mut omitted = 0;
    for name in names {
        match text.len() {
            0 => text += name.as_ref(),
            1..MAX_NAME_LIST_BYTES => text.extend([separator, name.as_ref()]),
            _ => omitted += 1,
        }
    }
    if omitted > 0 { format!("{text} and {omitted} more") } else { text }
}
