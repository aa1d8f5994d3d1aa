//! Narrowing an `Accept` header to JSON, the one encoding that can be merged.

use http::{HeaderMap, HeaderValue, header};

use super::{ApiError, headers::items};

/// The shape in which a caller wants objects.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    Objects,
    Metadata { api_version: &'static str },
    Table { api_version: &'static str },
}

/// The part of an `Accept` header that asks for JSON.
#[derive(Clone, Debug)]
pub struct JsonAccept {
    /// The caller's JSON choices in order of preference, with their parameters.
    pub header: HeaderValue,
    /// The shape of the first choice.
    pub form: Form,
}

impl JsonAccept {
    /// Keeps the JSON choices in `headers`, or fails with 406 if there is none.
    pub fn negotiate(headers: &HeaderMap) -> Result<Self, ApiError> {
        let mut offered: Vec<MediaRange<'_>> = items(headers, &header::ACCEPT).map(MediaRange::parse).collect();
        if offered.is_empty() {
            offered.push(MediaRange::parse("*/*"));
        }
        offered.retain(|range| {
            range.weight > 0.0 && matches!(range.media_type, "application/json" | "application/*" | "*/*")
        });
        offered.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        let refusal =
            || ApiError::not_acceptable("merged replies are JSON only; accept application/json, or use /clusters/NAME");
        let form = offered.first().ok_or_else(refusal)?.form();
        let choices: Vec<String> = offered.iter().map(MediaRange::as_json).collect();
        Ok(Self { header: choices.join(",").parse().map_err(|_| refusal())?, form })
    }
}

/// One item of an `Accept` header.
struct MediaRange<'a> {
    media_type: &'a str,
    parameters: Vec<&'a str>,
    weight: f32,
}

impl<'a> MediaRange<'a> {
    fn parse(item: &'a str) -> Self {
        let mut parts = item.split(';').map(str::trim);
        let media_type = parts.next().unwrap_or_default();
        let (weights, parameters): (Vec<&str>, Vec<&str>) = parts.partition(|part| part.starts_with("q="));
        let weight = weights.first().and_then(|weight| weight["q=".len()..].parse().ok()).unwrap_or(1.0);
        Self { media_type, parameters, weight }
    }

    fn as_json(&self) -> String {
        self.parameters.iter().fold("application/json".to_owned(), |text, parameter| text + ";" + parameter)
    }

    fn form(&self) -> Form {
        let api_version = if self.parameters.contains(&"v=v1beta1") { "meta.k8s.io/v1beta1" } else { "meta.k8s.io/v1" };
        match self.parameters.iter().find_map(|parameter| parameter.strip_prefix("as=")) {
            Some("Table") => Form::Table { api_version },
            Some("PartialObjectMetadata" | "PartialObjectMetadataList") => Form::Metadata { api_version },
            _ => Form::Objects,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn negotiate(accept: &str) -> Result<JsonAccept, ApiError> {
        JsonAccept::negotiate(&HeaderMap::from_iter([(header::ACCEPT, accept.parse().unwrap())]))
    }

    #[test]
    fn protobuf_is_dropped_and_parameters_are_kept() {
        let metadata = "as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        let accept = format!("*/*;q=0.1,application/vnd.kubernetes.protobuf;{metadata}, application/json;{metadata}");
        let json = negotiate(&accept).unwrap();
        assert_eq!(json.header, format!("application/json;{metadata},application/json"));
        assert_eq!(json.form, Form::Metadata { api_version: "meta.k8s.io/v1" });
        assert_eq!(negotiate("").unwrap().form, Form::Objects);
        assert_eq!(negotiate("application/yaml, application/json;q=0").unwrap_err().code, 406);
    }
}
