//! The fields of a text log without colours. They read as tracing's own do, but plain texts are copied instead of
//! formatted, since every request has a line of them.

use std::{error::Error, fmt};

use tracing::field::{Field, Visit};
use tracing_subscriber::{
    field::{RecordFields, VisitOutput},
    fmt::{
        FormatFields,
        format::{DefaultVisitor, Writer},
    },
};

pub struct PlainFields;

impl<'writer> FormatFields<'writer> for PlainFields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'writer>, fields: R) -> fmt::Result {
        let mut visitor = Visitor { writer, is_first: true, result: Ok(()) };
        fields.record(&mut visitor);
        visitor.result
    }
}

struct Visitor<'writer> {
    writer: Writer<'writer>,
    is_first: bool,
    result: fmt::Result,
}

impl Visitor<'_> {
    fn delegate(&mut self, record: impl FnOnce(&mut DefaultVisitor<'_>)) {
        let mut usual = DefaultVisitor::new(self.writer.by_ref(), std::mem::take(&mut self.is_first));
        record(&mut usual);
        self.result = self.result.and(usual.finish());
    }
}

impl Visit for Visitor<'_> {
    fn record_str(&mut self, field: &Field, value: &str) {
        let name = field.name();
        let is_ordinary = name != "message" && !name.starts_with("log.") && !name.starts_with("r#");
        let is_plain = |byte: u8| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\';
        if !is_ordinary || !value.bytes().all(is_plain) {
            return self.delegate(|usual| usual.record_str(field, value));
        }
        let separator = if std::mem::take(&mut self.is_first) { "" } else { " " };
        let written =
            [separator, name, "=\"", value, "\""].into_iter().try_for_each(|part| self.writer.write_str(part));
        self.result = self.result.and(written);
    }

    fn record_error(&mut self, field: &Field, value: &(dyn Error + 'static)) {
        self.delegate(|usual| usual.record_error(field, value));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.delegate(|usual| usual.record_debug(field, value));
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Seek, sync::Arc};

    use proptest::prelude::*;
    use tracing_subscriber::fmt::format::DefaultFields;

    use super::*;

    fn logged(fields: impl for<'writer> FormatFields<'writer> + Send + Sync + 'static, text: &str) -> String {
        let mut file = Arc::new(tempfile::tempfile().unwrap());
        let logs =
            tracing_subscriber::fmt().without_time().with_ansi(false).fmt_fields(fields).with_writer(file.clone());
        tracing::subscriber::with_default(logs.finish(), || {
            tracing::info!(first = text, count = 1, r#type = text, shown = %text, last = text);
            tracing::info_span!("span", text).in_scope(|| tracing::info!(text, "{text}"));
        });
        file.rewind().and_then(|()| std::io::read_to_string(file)).unwrap()
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_line_is_the_same_as_with_tracings_own_fields(text in "[ -~]{0,6}[\n\x1b\x7f\"\\\\é]?") {
            let line = logged(PlainFields, &text);
            prop_assert!(line.contains("first=") && line == logged(DefaultFields::new(), &text), "{line}");
        }
    }
}
