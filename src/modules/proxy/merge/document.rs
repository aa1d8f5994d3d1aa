//! A request's body, in any encoding that clients send, with a few of its fields open to change.

use bytes::Bytes;
use http::{Method, header};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    modules::proxy::{
        call::Call,
        forward::REQUEST_TIMEOUT,
        json::{FieldPath, validate},
    },
    net::{
        kube_http::{ApiError, Body, BodyError, protobuf, protobuf::MAGIC, read_body_within},
        memory::Allowance,
    },
    util::tree::TreeSize,
};

/// The size of the largest request body, which is the API server's own limit.
pub const MAX_BODY_BYTES: usize = 3 << 20;
/// The size of its largest tree. That of a CRD's schema, which is the densest in real use, is twelve times its text.
const MAX_TREE_BYTES: usize = 48 << 20;
/// The field of the protobuf envelope that holds the object.
const OBJECT: u64 = 2;
/// The protobuf field numbers that lead from the envelope to each annotation.
const ANNOTATIONS: [u64; 3] = [OBJECT, 1, 12];

/// The body of a write, parsed as far as is needed to edit it.
pub struct Document {
    original: Bytes,
    content: Content,
    is_changed: bool,
}

/// A body by its encoding. YAML is read as JSON.
enum Content {
    Empty,
    Json(Value),
    /// The envelope, without the magic prefix.
    Protobuf(Vec<u8>),
}

impl Document {
    /// Reads the body of `call`, of up to `limit` bytes. The allowance pays for it and for its tree.
    pub async fn read(call: &Call, body: Body, limit: usize) -> Result<(Self, Allowance), ApiError> {
        let mut allowance = Allowance::new(&call.account, 0);
        // API servers ignore the body of a read.
        let body = if matches!(call.api.method, Method::GET | Method::HEAD) { Body::empty() } else { body };
        let too_slow = |_| ApiError::timeout(format!("the request's body did not arrive within {REQUEST_TIMEOUT:?}"));
        let read =
            timeout(REQUEST_TIMEOUT, read_body_within(body, limit, &mut allowance, 0)).await.map_err(too_slow)?;
        let original = read.map_err(|error| match error {
            BodyError::TooLarge(_) => ApiError::too_large(error.to_string()),
            BodyError::Broken { .. } => ApiError::bad_request(error.to_string()),
            BodyError::Exhausted(error) => error.into(),
        })?;
        let content_type = call.head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let content_type = content_type.unwrap_or_default();

        let tree_bytes = decode::<TreeSize>(content_type, &original)?.map_or(0, |TreeSize(bytes)| bytes);
        if tree_bytes > MAX_TREE_BYTES {
            return Err(ApiError::too_large(
                "the request's body has too many fields for a view to edit; send it to the member's own URL, /clusters/NAME",
            ));
        }
        allowance.cover(2 * original.len() + tree_bytes).await?;
        Ok((Self::parse(content_type, original)?, allowance))
    }

    pub fn parse(content_type: &str, original: Bytes) -> Result<Self, ApiError> {
        let content = match decode(content_type, &original)? {
            Some(value) => Content::Json(value),
            None if original.is_empty() => Content::Empty,
            None => Content::Protobuf(original.strip_prefix(MAGIC).ok_or_else(|| unreadable("protobuf"))?.to_vec()),
        };
        Ok(Self { original, content, is_changed: false })
    }

    /// The steps of a JSON patch, to be changed.
    pub fn operations_mut(&mut self) -> Option<&mut Vec<Value>> {
        let Content::Json(Value::Array(operations)) = &mut self.content else { return None };
        self.is_changed = true;
        Some(operations)
    }

    pub fn from_json(value: Value) -> Self {
        Self { original: Bytes::new(), content: Content::Json(value), is_changed: false }
    }

    pub fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// The JSON, which is null for any other body.
    pub fn into_json(self) -> Value {
        if let Content::Json(value) = self.content { value } else { Value::Null }
    }

    pub fn json(&self) -> Option<&Value> {
        if let Content::Json(value) = &self.content { Some(value) } else { None }
    }

    /// The text of a field, which is empty if the field is missing.
    pub fn get(&self, FieldPath(pointer, numbers): &FieldPath) -> Result<String, ApiError> {
        Ok(match &self.content {
            Content::Empty => String::new(),
            Content::Json(value) => value.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned(),
            Content::Protobuf(envelope) => {
                let mut found = String::new();
                protobuf::rewrite(envelope, &[&[OBJECT], *numbers].concat(), &mut |text| {
                    found = String::from_utf8_lossy(text).into_owned();
                    None
                })?;
                found
            }
        })
    }

    /// Changes a field that is present.
    pub fn set(&mut self, FieldPath(pointer, numbers): &FieldPath, text: &str) -> Result<(), ApiError> {
        self.is_changed = true;
        match &mut self.content {
            Content::Empty => {}
            Content::Json(value) => {
                if let Some(field) = value.pointer_mut(pointer) {
                    *field = text.into();
                }
            }
            Content::Protobuf(envelope) => {
                *envelope = protobuf::rewrite(envelope, &[&[OBJECT], *numbers].concat(), &mut |_| Some(text.into()))?;
            }
        }
        Ok(())
    }

    /// Replaces the text of a field, wherever it occurs, with what `edit` makes of it.
    pub fn edit(
        &mut self,
        FieldPath(pointer, numbers): &FieldPath,
        mut edit: impl FnMut(&str) -> Option<String>,
    ) -> Result<(), ApiError> {
        let mut edit = |text: &str| edit(text).inspect(|_| self.is_changed = true);
        match &mut self.content {
            Content::Empty => {}
            Content::Json(value) => edit_json(value, pointer, &mut edit),
            Content::Protobuf(envelope) => {
                let mut edit =
                    |text: &[u8]| Some(str::from_utf8(text).ok().and_then(&mut edit).map_or(text.to_vec(), Vec::from));
                *envelope = protobuf::rewrite(envelope, &[&[OBJECT], *numbers].concat(), &mut edit)?;
            }
        }
        Ok(())
    }

    /// Removes an annotation, and returns its value if that was text.
    pub fn take_annotation(&mut self, key: &str) -> Result<Option<String>, ApiError> {
        let mut was_present = false;
        let mut text = None;
        match &mut self.content {
            Content::Empty => {}
            Content::Json(value) => {
                let annotations = value.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
                if let Some(removed) = annotations.and_then(|annotations| annotations.remove(key)) {
                    was_present = true;
                    text = removed.as_str().map(str::to_owned);
                }
            }
            Content::Protobuf(envelope) => {
                *envelope = protobuf::rewrite(envelope, &ANNOTATIONS, &mut |entry| {
                    if protobuf::payload(entry, 1) != Ok(Some(key.as_bytes())) {
                        return Some(entry.to_vec());
                    }
                    was_present = true;
                    text =
                        protobuf::payload(entry, 2).ok().flatten().map(|value| String::from_utf8_lossy(value).into());
                    None
                })?;
            }
        }
        self.is_changed |= was_present;
        Ok(text)
    }

    /// The body to send: the very bytes that arrived, unless something was changed. JSON is valid wherever YAML is.
    pub fn to_bytes(&self) -> Bytes {
        match &self.content {
            Content::Json(value) if self.is_changed => value.to_string().into(),
            Content::Protobuf(envelope) if self.is_changed => [MAGIC, envelope].concat().into(),
            _ => self.original.clone(),
        }
    }
}

fn edit_json(value: &mut Value, pointer: &str, edit: &mut impl FnMut(&str) -> Option<String>) {
    let (outer, inner) = pointer.split_once("/*").map_or((pointer, None), |(outer, inner)| (outer, Some(inner)));
    let (children, inner): (Vec<&mut Value>, _) = match (value.pointer_mut(outer), inner) {
        (Some(Value::Array(elements)), Some(inner)) => (elements.iter_mut().collect(), inner),
        (Some(Value::Object(entries)), Some(inner)) => (entries.values_mut().collect(), inner),
        (Some(Value::String(text)), None) => return edit(text).map_or((), |edited| *text = edited),
        _ => return,
    };
    for child in children {
        edit_json(child, inner, edit);
    }
}

/// Decodes a body of JSON or YAML. `None` if it is empty or protobuf.
fn decode<T: DeserializeOwned>(content_type: &str, body: &[u8]) -> Result<Option<T>, ApiError> {
    let media_type = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    if body.is_empty() || media_type == "application/vnd.kubernetes.protobuf" {
        Ok(None)
    } else if media_type.is_empty() || media_type.ends_with("json") {
        // Errors give the place but not the text, which may be a Secret's.
        let at = |error: serde_json::Error| {
            format!("JSON of up to 128 levels (line {}, column {})", error.line(), error.column())
        };
        serde_json::from_slice(body).map(Some).map_err(|error| unreadable(&at(error)))
    } else if media_type.ends_with("yaml") {
        // Checked first, so that no tree is built of JSON that then turns out to be broken.
        let parsed = if validate(body).is_ok() {
            serde_json::from_slice(body).ok()
        } else {
            // Kubernetes reads `0644` as octal.
            serde_saphyr::from_slice_with_options(body, serde_saphyr::options! { legacy_octal_numbers: true }).ok()
        };
        parsed.map(Some).ok_or_else(|| unreadable("one YAML document"))
    } else {
        Err(ApiError::unsupported_media_type("a view takes JSON, YAML or protobuf; set Content-Type"))
    }
}

fn unreadable(format: &str) -> ApiError {
    ApiError::bad_request(format!("the request's body is not valid {format}"))
}

impl From<protobuf::Malformed> for ApiError {
    fn from(_: protobuf::Malformed) -> Self {
        unreadable("protobuf")
    }
}
