//! A request's body, in any encoding that clients send, with a few of its fields open to change.

use bytes::Bytes;
use http::{HeaderMap, header};
use serde_json::Value;

use crate::net::kube_http::{ApiError, Body, BodyError, protobuf, protobuf::MAGIC, read_body};

/// The size of the largest request body, which is the API server's own limit.
const MAX_BODY_BYTES: usize = 3 << 20;
/// The field of the protobuf envelope that holds the object.
const OBJECT: u64 = 2;
/// The protobuf field numbers that lead from the envelope to each annotation.
const ANNOTATIONS: [u64; 3] = [OBJECT, 1, 12];

/// A string field, by its JSON pointer and its protobuf field numbers.
pub struct FieldPath(pub &'static str, pub &'static [u64]);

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
    pub async fn read(headers: &HeaderMap, body: Body) -> Result<Self, ApiError> {
        let original = read_body(body, MAX_BODY_BYTES).await.map_err(|error| match error {
            BodyError::TooLarge(_) => ApiError::too_large(error.to_string()),
            BodyError::Broken { .. } => ApiError::bad_request(error.to_string()),
        })?;
        Self::parse(
            headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default(),
            original,
        )
    }

    pub fn parse(content_type: &str, original: Bytes) -> Result<Self, ApiError> {
        let media_type = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let content = if original.is_empty() {
            Content::Empty
        } else if media_type.is_empty() || media_type.ends_with("json") {
            // Errors give the place but not the text, which may be a Secret's.
            let at = |error: serde_json::Error| {
                format!("JSON of up to 128 levels (line {}, column {})", error.line(), error.column())
            };
            Content::Json(serde_json::from_slice(&original).map_err(|error| unreadable(&at(error)))?)
        } else if media_type.ends_with("yaml") {
            let parsed = serde_json::from_slice(&original).or_else(|_| serde_saphyr::from_slice(&original));
            Content::Json(parsed.map_err(|_| unreadable("one YAML document"))?)
        } else if media_type == "application/vnd.kubernetes.protobuf" {
            Content::Protobuf(original.strip_prefix(MAGIC).ok_or_else(|| unreadable("protobuf"))?.to_vec())
        } else {
            return Err(ApiError::unsupported_media_type("a view takes JSON, YAML or protobuf; set Content-Type"));
        };
        Ok(Self { original, content, is_changed: false })
    }

    pub fn from_json(value: Value) -> Self {
        Self { original: Bytes::new(), content: Content::Json(value), is_changed: true }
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

    /// Takes `suffix` off a field wherever it occurs. A `*` in its pointer stands for every element of a list.
    pub fn strip_suffix(&mut self, FieldPath(pointer, numbers): &FieldPath, suffix: &str) -> Result<(), ApiError> {
        let mut is_changed = false;
        let mut strip =
            |text: &str| text.strip_suffix(suffix).inspect(|_| is_changed = true).unwrap_or(text).to_owned();
        match &mut self.content {
            Content::Empty => {}
            Content::Json(value) => {
                let (outer, inner) = pointer.split_once("/*").unwrap_or((pointer, ""));
                let holders = match value.pointer_mut(outer) {
                    Some(Value::Array(elements)) => elements.iter_mut().collect(),
                    other => Vec::from_iter(other),
                };
                for field in holders.into_iter().filter_map(|holder| holder.pointer_mut(inner)) {
                    if let Value::String(text) = field {
                        *text = strip(text);
                    }
                }
            }
            Content::Protobuf(envelope) => {
                let mut edit =
                    |text: &[u8]| Some(str::from_utf8(text).map_or(text.to_vec(), |text| strip(text).into()));
                *envelope = protobuf::rewrite(envelope, &[&[OBJECT], *numbers].concat(), &mut edit)?;
            }
        }
        self.is_changed |= is_changed;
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

fn unreadable(format: &str) -> ApiError {
    ApiError::bad_request(format!("the request's body is not valid {format}"))
}

impl From<protobuf::Malformed> for ApiError {
    fn from(_: protobuf::Malformed) -> Self {
        unreadable("protobuf")
    }
}
