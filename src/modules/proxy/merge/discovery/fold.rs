//! Making one document of the members': one copy of each edition is read, added to the union, and dropped.

use std::collections::HashMap;

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::timeout;

use super::survey::{DocumentRequest, Edition};
use crate::{
    modules::proxy::{
        call::read_reply,
        forward::{REQUEST_TIMEOUT, no_answer},
        merge::fanout::{MemberAnswer, ask_member},
        slot::Slot,
        views::ViewMember,
    },
    net::{
        kube_http::{ApiError, Response},
        memory::Allowance,
    },
    util::digest::sha256,
};

/// How many editions are requested at a time. They are read in turn.
const MAX_OPEN_EDITIONS: usize = 16;
/// How many of the members that have an edition are asked for it, before all of them are left out.
const MAX_ATTEMPTS: usize = 3;

/// The union of some documents of one kind. Where they disagree, the earlier one wins.
pub trait Union {
    /// About how much memory it takes.
    fn bytes(&self) -> usize;

    /// How much adding `document` may take beyond a copy of its text.
    fn parsing_bytes(&self, _document: &[u8]) -> Result<usize, ApiError> {
        Ok(0)
    }

    /// Adds a `document` that this many `members` have. After an error, the union is as it was.
    fn add(&mut self, document: &Bytes, members: usize) -> Result<(), ApiError>;

    /// Whether the documents were of forms that cannot be combined.
    fn has_mixed_forms(&self) -> bool {
        false
    }

    /// What the outcome depends on besides the documents.
    fn variant(&self) -> String {
        String::new()
    }

    /// The media type and the text.
    fn finish(self) -> (&'static str, Vec<u8>);
}

/// The outcome of a [`fold`].
pub struct MergedDocument {
    pub content_type: &'static str,
    pub body: Bytes,
    pub digest: String,
    /// The members whose document could not be used, by name.
    pub left_out: Vec<(String, ApiError)>,
    pub has_mixed_forms: bool,
    /// Whether the same editions would give the same outcome again, whoever asked.
    pub is_repeatable: bool,
}

impl MergedDocument {
    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let left_out = self.left_out.iter().map(|entry| size_of_val(entry) + entry.0.len() + entry.1.message.len());
        size_of::<Self>() + self.body.len() + self.digest.len() + left_out.sum::<usize>()
    }
}

/// The members that have one edition.
struct Holders<'a> {
    edition: &'a Edition,
    members: Vec<&'a ViewMember>,
}

/// A fold while it runs.
struct Fold<'a, U> {
    request: &'a DocumentRequest<'a>,
    union: U,
    /// Pays for the union, and for the document that is being added.
    allowance: Allowance,
    left_out: Vec<(String, ApiError)>,
    is_repeatable: bool,
}

/// Adds each of the members' `editions` to `union`, in the order of the members. It fails only for lack of memory.
pub async fn fold(
    request: &DocumentRequest<'_>,
    editions: &[MemberAnswer<Edition>],
    union: impl Union,
) -> Result<MergedDocument, ApiError> {
    let allowance = Allowance::new(&request.call.account, 0);
    let mut fold = Fold { request, union, allowance, left_out: Vec::new(), is_repeatable: true };
    for batch in by_edition(editions).chunks(MAX_OPEN_EDITIONS) {
        let opened = join_all(batch.iter().map(|holders| open(request, holders.members[0]))).await;
        for (holders, opened) in batch.iter().zip(opened) {
            fold.add_edition(holders, opened).await?;
        }
    }

    let Fold { union, mut allowance, left_out, is_repeatable, .. } = fold;
    allowance.cover(2 * union.bytes()).await?;
    let has_mixed_forms = union.has_mixed_forms();
    let (content_type, body) = union.finish();
    let digest = sha256(&body);
    Ok(MergedDocument {
        content_type,
        body: body.into_boxed_slice().into(),
        digest,
        left_out,
        has_mixed_forms,
        is_repeatable,
    })
}

fn by_edition(editions: &[MemberAnswer<Edition>]) -> Vec<Holders<'_>> {
    let mut all: Vec<Holders<'_>> = Vec::new();
    let mut places = HashMap::new();
    for MemberAnswer { member, value: edition, .. } in editions {
        let place = *places.entry(edition).or_insert(all.len());
        match all.get_mut(place) {
            Some(holders) => holders.members.push(member),
            None => all.push(Holders { edition, members: vec![member] }),
        }
    }
    all
}

async fn open(request: &DocumentRequest<'_>, member: &ViewMember) -> Result<Response, ApiError> {
    let fetch = |_| async { request.call.fetch(member, request.to(member, Slot::DOWNLOAD)?).await };
    Ok(ask_member(request.call, member, fetch).await?.value)
}

impl<U: Union> Fold<'_, U> {
    /// Adds the first usable copy of an edition. `opened` is the first holder's.
    async fn add_edition(
        &mut self,
        holders: &Holders<'_>,
        mut opened: Result<Response, ApiError>,
    ) -> Result<(), ApiError> {
        let mut untried = &holders.members[..];
        for attempt in 1.. {
            let error = match self.add_copy(holders, opened).await {
                Ok(()) => break,
                Err(error) if error.is_exhausted() => return Err(error),
                Err(error) => error,
            };
            let failed;
            (failed, untried) = untried.split_at(if attempt < MAX_ATTEMPTS { 1 } else { untried.len() });
            self.left_out.extend(failed.iter().map(|member| (member.name.clone(), error.clone())));
            let Some(next) = untried.first() else { break };
            opened = open(self.request, next).await;
        }
        Ok(())
    }

    async fn add_copy(&mut self, holders: &Holders<'_>, opened: Result<Response, ApiError>) -> Result<(), ApiError> {
        let read = self.read(opened).await;
        self.is_repeatable &= read.as_ref().is_ok_and(|(edition, _)| edition == holders.edition);
        let (_, document) = read?;
        let parsing_bytes = self.union.parsing_bytes(&document)?;
        self.allowance.cover(self.union.bytes() + 2 * document.len() + parsing_bytes).await?;
        // Parsing megabytes takes a while, and other requests share the thread.
        tokio::task::yield_now().await;
        self.union.add(&document, holders.members.len())
    }

    async fn read(&mut self, opened: Result<Response, ApiError>) -> Result<(Edition, Bytes), ApiError> {
        let response = opened?;
        let tagged = Edition::tagged(&response);
        let read = read_reply(response.into_body(), self.request.max_bytes, &mut self.allowance, self.union.bytes());
        let document = timeout(REQUEST_TIMEOUT, read).await.map_err(|_| no_answer(REQUEST_TIMEOUT))??;
        self.request.call.account.mark_active();
        Ok((tagged.unwrap_or_else(|| Edition::Digest(sha256(&document))), document))
    }
}

/// The error for a document that would take a union past its `limit` in bytes.
pub fn union_too_large(limit: usize) -> ApiError {
    ApiError::bad_gateway(format!("with its document, the merged one would take more than {} MiB", limit >> 20))
}
