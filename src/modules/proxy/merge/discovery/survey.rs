//! Finding out which edition of a document each member has, without reading it where that can be avoided.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use aws_lc_rs::digest::{Context, SHA256};
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::BodyExt;
use quick_cache::sync::Cache;

use crate::{
    modules::proxy::{
        call::Call,
        merge::fanout::{Gathered, MemberAnswer, gather},
        slot::Slot,
        views::ViewMember,
    },
    net::kube_http::{ApiError, Body, BodyError, Request, Response},
    util::{digest::hex, error::describe},
};

/// The longest ETag that is believed. An API server's has 130 bytes.
const MAX_ETAG_BYTES: usize = 256;
/// Enough for what a cold kubectl asks of a few thousand members.
const MAX_REMEMBERED_EDITIONS: usize = 16_384;

/// What tells one content of a document from another.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Edition {
    ETag(Arc<str>),
    /// The SHA-256 of a document that comes without an ETag.
    Digest(String),
}

impl Edition {
    pub fn tagged(response: &Response) -> Option<Self> {
        let tag = response.headers().get(header::ETAG)?.to_str().ok()?;
        (tag.len() <= MAX_ETAG_BYTES).then(|| Self::ETag(tag.into()))
    }

    fn as_str(&self) -> &str {
        match self {
            Self::ETag(tag) => tag,
            Self::Digest(digest) => digest,
        }
    }
}

/// The ETag that each member last gave for each document. It is only a guess to offer, so a wrong one does no harm.
pub struct LastEditions {
    by_hash: Cache<u64, Arc<str>>,
    hasher: RandomState,
}

impl Default for LastEditions {
    fn default() -> Self {
        Self { by_hash: Cache::new(MAX_REMEMBERED_EDITIONS), hasher: RandomState::new() }
    }
}

/// One document, as it is asked of every member.
pub struct DocumentRequest<'a> {
    pub call: &'a Call,
    pub path: &'a str,
    pub accept: HeaderValue,
    pub max_bytes: usize,
}

impl DocumentRequest<'_> {
    pub fn to(&self, member: &ViewMember, slot: Slot) -> Result<Request, ApiError> {
        let mut request = self.call.new_request(member, Method::GET, self.path.to_owned(), &self.accept)?;
        slot.size_window(&mut request, &self.call.account);
        Ok(request)
    }

    /// The edition of each of `members` that answers the caller.
    pub async fn survey(&self, members: &[ViewMember]) -> Result<Gathered<Edition>, ApiError> {
        gather(self.call, members, |member, _| async move { self.edition(&member).await }).await
    }

    async fn edition(&self, member: &ViewMember) -> Result<Edition, ApiError> {
        let LastEditions { by_hash, hasher } = &self.call.proxy.discovery.last_editions;
        let key = hasher.hash_one((&member.name, self.path, &self.accept));
        let last = by_hash.get(&key);
        let mut request = self.to(member, Slot::NARROW)?;
        let condition = last.as_deref().and_then(|tag| HeaderValue::from_str(tag).ok());
        request.headers_mut().extend(condition.map(|tag| (header::IF_NONE_MATCH, tag)));

        let response = self.call.fetch(member, request).await?;
        if let (StatusCode::NOT_MODIFIED, Some(last)) = (response.status(), last) {
            return Ok(Edition::ETag(last));
        }
        let Some(Edition::ETag(tag)) = Edition::tagged(&response) else {
            return self.digest(response.into_body()).await;
        };
        by_hash.insert(key, tag.clone());
        Ok(Edition::ETag(tag))
    }

    async fn digest(&self, mut body: Body) -> Result<Edition, ApiError> {
        let broke_off = |error| ApiError::bad_gateway(format!("its reply broke off: {}", describe(&error)));
        let mut digest = Context::new(&SHA256);
        let mut length = 0;
        while let Some(frame) = body.frame().await {
            let chunk = frame.map_err(broke_off)?.into_data().unwrap_or_default();
            length += chunk.len();
            if length > self.max_bytes {
                return Err(ApiError::bad_gateway(BodyError::TooLarge(self.max_bytes).to_string()));
            }
            digest.update(&chunk);
        }
        Ok(Edition::Digest(hex(digest.finish().as_ref())))
    }

    /// What one `variant` of the union of these members' `editions` is cached under.
    pub fn cache_key(&self, editions: &[MemberAnswer<Edition>], variant: &str) -> String {
        let editions =
            editions.iter().flat_map(|answer| [answer.member.name.as_bytes(), answer.value.as_str().as_bytes()]);
        let mut digest = Context::new(&SHA256);
        for part in [self.path.as_bytes(), self.accept.as_bytes(), variant.as_bytes()].into_iter().chain(editions) {
            digest.update(&part.len().to_le_bytes());
            digest.update(part);
        }
        hex(digest.finish().as_ref())
    }
}
