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
pub use status::{ApiError, StatusCause};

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
pub async fn read_body(body: Body, limit: usize) -> Result<bytes::Bytes, BodyError> {
    use http_body_util::{BodyExt, LengthLimitError, Limited};
    match Limited::new(body, limit).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(BodyError::TooLarge(limit)),
        Err(error) => {
            let source = axum::Error::new(error);
            Err(BodyError::Broken { message: describe(&source), source: Described::new(source) })
        }
    }
}

/// Why [`read_body`] failed.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the body is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("the body broke off: {message}")]
    Broken { message: String, source: Described },
}
