//! Kubernetes over HTTP: how requests are read, and how errors and upgrades look on the wire.

pub mod accept;
pub mod headers;
pub mod protobuf;
mod query;
mod request;
mod status;

pub use axum::body::Body;
pub use query::Query;
pub use request::{ApiRequest, Resource, Verb, decode_segment};
pub use status::{ApiError, MAX_STATUS_TREE_BYTES, StatusCause};

use bytes::Bytes;
use http_body_util::BodyExt;

use super::memory::{Allowance, Exhausted};
use crate::util::error::{Described, describe};

pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;

/// A 200 reply of the given media type.
pub fn reply(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static(content_type));
    response
}

/// Reads a whole body that is expected to be small.
pub async fn read_body(mut body: Body, limit: usize) -> Result<Bytes, BodyError> {
    let mut whole = Vec::new();
    while let Some(chunk) = next_chunk(&mut body, whole.len(), limit).await? {
        whole.extend_from_slice(&chunk);
    }
    Ok(whole.into())
}

/// Reads a whole body that may be large. `allowance` ends up covering `other_bytes`, which its holder has elsewhere, and
/// two copies of the body, so that it can be edited.
pub async fn read_body_within(
    mut body: Body,
    limit: usize,
    allowance: &mut Allowance,
    other_bytes: usize,
) -> Result<Bytes, BodyError> {
    let mut whole = Vec::new();
    while let Some(chunk) = next_chunk(&mut body, whole.len(), limit).await? {
        allowance.cover(other_bytes + (whole.len() + chunk.len()) * 2).await?;
        whole.extend_from_slice(&chunk);
    }
    Ok(whole.into())
}

/// The next chunk of a body of which `length` bytes have been read. Chunks are copied and not collected, since each
/// holds a part of its stream's window.
async fn next_chunk(body: &mut Body, length: usize, limit: usize) -> Result<Option<Bytes>, BodyError> {
    let broken = |source: axum::Error| BodyError::Broken { message: describe(&source), source: Described::new(source) };
    match body.frame().await.transpose().map_err(broken)?.map(|frame| frame.into_data().unwrap_or_default()) {
        Some(chunk) if length + chunk.len() > limit => Err(BodyError::TooLarge(limit)),
        chunk => Ok(chunk),
    }
}

/// Why [`read_body`] failed.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the body is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("the body broke off: {message}")]
    Broken { message: String, source: Described },
    #[error(transparent)]
    Exhausted(#[from] Exhausted),
}
