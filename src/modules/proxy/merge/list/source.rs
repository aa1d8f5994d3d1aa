//! The requests that a paged list makes of its members.

use std::{collections::HashMap, sync::Arc};

use http::StatusCode;

use super::{MemberFreshness, VersionMatch};
use crate::{
    modules::proxy::{
        call::{Call, from_member},
        merge::{
            Merge,
            fanout::ask_member,
            paging::Fetch,
            reader::ListReader,
            version::{MemberKey, Position, expired},
        },
        slot::Slot,
        views::ViewMember,
    },
    net::kube_http::{ApiError, Response, accept::JsonAccept},
};

/// Where a list's pages come from. It may outlast the request that it was made for.
pub struct PageSource {
    merge: Merge,
    pub accept: JsonAccept,
    pub members: HashMap<MemberKey, ViewMember>,
}

/// A member's reply that has begun, or what is malformed about it.
pub type Reply = Result<ListReader, ApiError>;

impl PageSource {
    pub fn new(merge: &Merge, accept: JsonAccept) -> Arc<Self> {
        let members = merge.members().into_iter().map(|member| (MemberKey::of(&member.id()), member)).collect();
        Arc::new(Self { merge: Merge { call: Arc::new(merge.call.detached()), ..merge.clone() }, accept, members })
    }

    /// The call whose account pays for the members' replies.
    pub fn call(&self) -> &Call {
        &self.merge.call
    }

    pub fn member_at(&self, position: &Position) -> Result<&ViewMember, ApiError> {
        self.members.get(&position.origin.member).ok_or_else(|| expired("a member has left the view"))
    }

    pub async fn request(
        &self,
        member: &ViewMember,
        freshness: MemberFreshness<'_>,
        limit: u64,
        token: &str,
        slot: Slot,
    ) -> Result<Response, ApiError> {
        let response = self.merge.fetch_collection(member, &self.accept.header, slot, |query| {
            freshness.for_paging().apply(query, limit).set("continue", token)
        });
        response.await
    }

    /// Sends `fetch` to the member that is pinned at `position`. The set of members is fixed by now, so one that is
    /// unreachable is an error.
    pub async fn open(&self, position: &Position, fetch: &Fetch, slot: Slot) -> Result<Reply, ApiError> {
        let member = self.member_at(position)?;
        let token = fetch.offset.token.as_str();
        let open = |origin| async move {
            let version = position.on(origin)?;
            // A member's own token holds its version already.
            let freshness = if token.is_empty() && !version.is_empty() {
                MemberFreshness { version, matching: Some(VersionMatch::Exact) }
            } else {
                MemberFreshness::default()
            };
            let response = self.request(member, freshness, fetch.limit, token, slot).await?;
            Ok(ListReader::open(response, slot.allowance(&self.call().account)).await)
        };
        let answer = ask_member(self.call(), member, open).await.map_err(|error| {
            // A 404 would read as "there is no such resource at all".
            let is_gone = error.code == StatusCode::NOT_FOUND;
            from_member(member)(if is_gone { expired("it no longer has the resource") } else { error })
        });
        Ok(answer?.value)
    }

    /// Whether a member that has several items answers a limit of one with no more. If it cannot be asked, it does not.
    pub async fn honours_limit(&self, position: &Position, pin: usize) -> bool {
        let fetch = Fetch { pin, offset: Default::default(), limit: 1 };
        let Ok(Ok(mut reader)) = self.open(position, &fetch, Slot::SMALL).await else { return false };
        reader.skip(2).await.is_ok_and(|count| count < 2) && !reader.continue_token().is_empty()
    }
}
