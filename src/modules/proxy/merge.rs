//! Answering for a view: many members as one API server.
//!
//! Two rules hold throughout. A reply is never silently partial: a member that is left out is named, or the request
//! fails. And a write never reaches a member that the caller might not have meant.

mod address;
mod discovery;
mod document;
mod encoding;
mod fanout;
mod journal;
mod kubectl;
mod list;
mod named;
mod openapi;
mod paging;
mod reader;
mod reviews;
mod version;
mod watch;
mod writes;

use std::sync::Arc;

pub use address::split_name;
use http::{HeaderValue, Method, header};
pub use journal::Journals;
pub use watch::WideWindows;

use self::address::Address;
use super::{
    call::{Call, Payload},
    json::Stamp,
    views::View,
};
use crate::{
    api::Names,
    members::Member,
    net::kube_http::{ApiError, Query, Request, Response, Verb, accept::JsonAccept, headers::accepts_gzip},
};

/// The parsers that `fuzz/` checks, under the names that it knows them by.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use super::{
        paging::{PagingState as Progress, *},
        reader::*,
        version::{MemberOrigin as Origin, *},
        watch::EventReader,
    };
}

/// How many members' lists one request reads at a time. Each can fill a window while it waits for its turn.
const MAX_OPEN_LISTS: usize = 64;
/// How many small replies cost as much quota as one list, since they are read at once.
const SMALL_REPLIES_PER_LIST: usize = 16;

/// A request for a resource in a view.
struct Merge {
    call: Arc<Call>,
    view: View,
    address: Address,
}

/// Answers a call whose scope is a view.
pub async fn answer(call: Arc<Call>, payload: Payload) -> Result<Response, ApiError> {
    let view = call.view()?;
    let Some(resource) = &call.api.resource else {
        call.charge(view.members.len().div_ceil(SMALL_REPLIES_PER_LIST)).await?;
        return discovery::answer(&call, &view).await;
    };
    let address = Address::resolve(resource, call.api.verb, &call.api.query, &view.fleet)?;
    let merge = Merge { call, view, address };
    kubectl::refuse_if_unsafe(&merge)?;
    let cost = match (merge.call.api.verb, merge.members().len()) {
        (Verb::List, members) => members.min(MAX_OPEN_LISTS),
        (Verb::Watch, members) => members,
        (_, members) => members.div_ceil(SMALL_REPLIES_PER_LIST),
    };
    merge.call.charge(cost).await?;
    match merge.call.api.verb {
        Verb::List => list::answer(merge).await,
        Verb::Watch => watch::answer(merge, payload).await,
        _ if merge.call.api.is_self_review() => reviews::answer(merge, payload).await,
        _ => named::answer(merge, payload).await,
    }
}

impl Merge {
    /// The members of the view that this request is for.
    fn members(&self) -> Vec<Arc<Member>> {
        self.address.select(&self.view)
    }

    fn accept(&self) -> Result<JsonAccept, ApiError> {
        JsonAccept::negotiate(&self.call.head.headers)
    }

    fn is_qualified(&self) -> bool {
        self.view.names == Names::Qualified
    }

    /// The edits for listed objects, all but the member's name.
    fn stamp(&self) -> Stamp<'static> {
        Stamp {
            qualifies_name: self.is_qualified() || self.address.has_qualified_name,
            qualifies_namespace: self.address.has_qualified_namespace,
            ..Stamp::default()
        }
    }

    /// A GET of the collection from one member, with the caller's selectors and whatever `adjust` adds.
    fn collection_request(
        &self,
        member: &Member,
        accept: &HeaderValue,
        adjust: impl FnOnce(&mut Query) -> &mut Query,
    ) -> Result<Request, ApiError> {
        let mut query = self.address.query_for(&member.name);
        query.remove(&["limit", "continue", "resourceVersion", "resourceVersionMatch", "sendInitialEvents"]);
        query.remove(&["watch", "allowWatchBookmarks", "timeoutSeconds"]).set("pretty", "false");
        let target = format!("{}{}", self.address.resource.path(), adjust(&mut query));
        let mut request = self.call.new_request(member, Method::GET, target, accept)?;
        if self.call.api.verb == Verb::List && accepts_gzip(&self.call.head.headers) {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        Ok(request)
    }
}

/// A whole number from the query, which is zero if it is missing.
fn number(query: &Query, key: &str) -> Result<u64, ApiError> {
    match query.get(key) {
        "" => Ok(0),
        text => text
            .parse::<i64>()
            .map(|number| number.max(0).unsigned_abs())
            .map_err(|_| ApiError::bad_request(format!("{key} must be a whole number"))),
    }
}
