//! The frame of a merged list, and members' items made to fit it.
//!
//! The list's metadata comes last, since a member may not reveal its resourceVersion before its end.

use bytes::Bytes;
use serde_json::json;

use crate::{
    modules::proxy::{
        call::from_member,
        json::{AddedColumns, Columns, Envelope, Layout, SeenValues, Splice, Stamp, TypeMeta},
        merge::{encoding::BATCH_BYTES, reader::ListReader},
        views::ViewMember,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, accept::Form},
    },
};

/// Writes a merged list: its head, its members' items, and its tail.
pub struct ListWriter {
    type_meta: Option<TypeMeta>,
    /// The type to write if no member says what kind of list this is, because there is none.
    fallback: TypeMeta,
    has_written_type: bool,
    columns: Option<Columns>,
    has_items: bool,
}

impl ListWriter {
    pub fn new<'a>(form: &Form, envelopes: impl IntoIterator<Item = &'a Envelope>) -> Self {
        let fallback = match form {
            Form::Objects => TypeMeta::new("v1", "List"),
            Form::Metadata { api_version } => TypeMeta::new(api_version, "PartialObjectMetadataList"),
            Form::Table { api_version } => TypeMeta::new(api_version, "Table"),
        };
        let mut envelopes = envelopes.into_iter().peekable();
        let is_table = envelopes.peek().map_or(matches!(form, Form::Table { .. }), |first| first.is_table);
        let columns = is_table.then(Columns::default);
        let mut writer = Self { type_meta: None, fallback, has_written_type: false, columns, has_items: false };
        for envelope in envelopes {
            writer.learn(&envelope.type_meta);
            if let Some(columns) = &mut writer.columns {
                // A list whose columns there is no room for does not fit.
                let _ = columns.extend(&envelope.columns, &mut AddedColumns::default());
            }
        }
        writer
    }

    /// Takes `type_meta` as the list's type, unless that is known already.
    pub fn learn(&mut self, type_meta: &TypeMeta) {
        if self.type_meta.is_none() && !type_meta.kind.is_empty() && !type_meta.api_version.is_empty() {
            self.type_meta = Some(type_meta.clone());
        }
    }

    pub fn knows_kind(&self) -> bool {
        self.type_meta.is_some()
    }

    /// Whether a list that was opened late can still be part of this one.
    pub fn fits(&self, envelope: &Envelope) -> bool {
        self.columns
            .as_ref()
            .map_or(!envelope.is_table, |columns| envelope.is_table && columns.covers(&envelope.columns))
    }

    pub fn part(&self, member: ViewMember, reader: ListReader, stamp: Stamp<'static>) -> Part {
        let layout = self.columns.as_ref().map(|columns| columns.layout(&reader.envelope().columns));
        let stamp = Stamp { adds_label: stamp.adds_label && (layout.is_some() || !stamp.labels_only_rows), ..stamp };
        Part { member, reader, layout, stamp, seen: SeenValues::default(), validates: false }
    }

    /// Everything before the first item.
    pub fn head(&mut self) -> Bytes {
        self.has_written_type = self.type_meta.is_some();
        let type_fields = self.type_meta.as_ref().map(|type_meta| type_meta.fields() + ",").unwrap_or_default();
        match &self.columns {
            Some(columns) => {
                format!("{{{type_fields}\"columnDefinitions\":{},\"rows\":[", columns.definitions()).into()
            }
            None => format!("{{{type_fields}\"items\":[").into(),
        }
    }

    /// Makes a chunk of what [`Part::read`] returned, in which a comma comes before every item.
    pub fn items(&mut self, items: Bytes) -> Bytes {
        let is_first = !std::mem::replace(&mut self.has_items, true);
        items.slice(usize::from(is_first)..)
    }

    /// Everything after the last item.
    pub fn tail(&self, version: &str, continue_token: Option<String>, remaining: Option<u64>) -> Bytes {
        let mut metadata = json!({"resourceVersion": version});
        if let Some(token) = continue_token {
            metadata["continue"] = token.into();
            if let Some(count) = remaining {
                metadata["remainingItemCount"] = count.into();
            }
        }
        let type_meta = self.type_meta.as_ref().unwrap_or(&self.fallback);
        let type_fields = if self.has_written_type { String::new() } else { type_meta.fields() + "," };
        format!("],{type_fields}\"metadata\":{metadata}}}\n").into()
    }
}

/// One member's share of a merged list.
pub struct Part {
    pub reader: ListReader,
    member: ViewMember,
    layout: Option<Layout>,
    stamp: Stamp<'static>,
    seen: SeenValues,
    /// Whether items are checked in full, which is worth its cost only where a faulty member can still be left out.
    pub validates: bool,
}

impl Part {
    /// The next batch of at most `max_items` items, and their number, which is zero at the end.
    pub async fn read(&mut self, max_items: u64) -> Result<(u64, Bytes), ApiError> {
        let seen = self.validates.then_some(&self.seen);
        let stamp = Stamp { member: &self.member.name, seen, ..self.stamp.clone() };
        let mut items = Vec::new();
        let edit = |json: &mut Splice<'_, '_>| {
            json.replace(0..0, &[","]);
            json.is_strict = self.validates;
            match &self.layout {
                Some(layout) => layout.row(&stamp, json),
                None => stamp.object(json),
            }
        };
        let count = self.reader.read(max_items, &mut items, edit).await.map_err(from_member(&self.member))?;
        // The reply has reserved room for usual batches. A large one takes its memory along.
        let allowance = self.reader.split_allowance(items.len().saturating_sub(2 * BATCH_BYTES));
        Ok((count, guarded(items, allowance)))
    }

    /// Puts the member's name before the message of `error`.
    pub fn name_member(&self, error: ApiError) -> ApiError {
        from_member(&self.member)(error)
    }
}
