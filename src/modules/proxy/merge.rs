//! Answering for a view: many members as one API server.
//!
//! Two rules hold throughout. A reply is never silently partial: a member that is left out is named, or the request
//! fails. And a write never reaches a member that the caller might not have meant.

mod address;
mod compression;
mod discovery;
mod document;
mod encoding;
mod fanout;
mod journal;
mod list;
mod named;
mod namespaces;
mod owner;
mod paging;
mod reader;
mod references;
mod reviews;
mod tools;
mod turns;
mod version;
mod watch;
mod writes;

use std::sync::Arc;

pub use address::split_name;
pub use discovery::{DiscoveryCache, is_discovery};
use http::{HeaderValue, Method, header};
pub use journal::Journals;
pub use list::ParkedLists;
pub use watch::AbsenceChecks;

use self::{address::Address, discovery::Scopes, fanout::gather_bytes, journal::PositionMap, tools::Tool};
use super::{
    call::{Call, Payload},
    forward,
    json::{ClusterScopedKinds, Stamp},
    route::Scope,
    slot::Slot,
    views::{View, ViewMember},
};
use crate::{
    api::{Names, OnMemberFailure},
    net::kube_http::{ApiError, Query, Resource, Response, Verb, accept::JsonAccept, headers::accepts_gzip},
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

/// How many members' replies one request has slots for.
const MAX_OPEN_LISTS: usize = 64;
/// How many small replies cost as much quota as one list, since they are read at once.
const SMALL_REPLIES_PER_LIST: usize = 16;

/// A request for a resource in a view.
#[derive(Clone)]
struct Merge {
    call: Arc<Call>,
    view: View,
    address: Address,
    tool: Tool,
    /// How the reply names objects, which for some tools is not as the view does. `None` for just as they were asked for.
    names: Option<Names>,
    /// Set if namespaces and cluster-scoped names are qualified.
    cluster_scoped_kinds: Option<Arc<ClusterScopedKinds>>,
}

/// Answers a call whose scope is a view.
pub async fn answer(call: Arc<Call>, payload: Payload) -> Result<Response, ApiError> {
    call.proxy.guard.check(&call.permission.scope, &call.api)?;
    if let Some(duplicates) =
        call.proxy.duplicates.as_ref().filter(|_| !matches!(call.permission.scope, Scope::Member(_)))
    {
        duplicates.exclude().await;
    }
    let view = call.view()?;
    view.guard.check(&call.permission.scope, &call.api)?;
    let Some(resource) = &call.api.resource else {
        let members = view.members.len();
        call.charge(members.div_ceil(SMALL_REPLIES_PER_LIST), gather_bytes(&call, members, Slot::SMALL)).await?.keep();
        return discovery::answer(&call, &view).await;
    };
    let address = Address::resolve(resource, call.api.verb, &call.api.query, &view.fleet)?;
    let tool = Tool::of(&call.head.headers);
    let names = tool.names(view.names, &call.api);
    let mut merge = Merge { call, view, address, tool, names, cluster_scoped_kinds: None };
    merge.check_namespace_is_granted()?;
    tools::refuse_if_unsafe(&merge)?;
    if names == Some(Names::QualifiedNamespaces) {
        merge.cluster_scoped_kinds = Some(merge.scopes().await?.kinds.clone());
    }
    if matches!(merge.call.api.verb, Verb::List | Verb::Watch) {
        merge.address.spans_namespaces = merge.spans_namespaces(&merge.address.resource).await?;
    }
    if merge.address.spans_namespaces && merge.address.resource.is_namespaces() {
        namespaces::check_selectors(&merge.address)?;
    }
    let call = &merge.call;
    let members = merge.members().len();
    match call.api.verb {
        Verb::List => list::answer(merge).await,
        Verb::Watch => watch::answer(merge, payload).await,
        _ => {
            let relaying = forward::memory(&call.api);
            let bytes = relaying + gather_bytes(call, members, Slot::SMALL);
            let mut memory = call.charge(members.div_ceil(SMALL_REPLIES_PER_LIST), bytes).await?;
            // The rest is for asking the members, which is over by the time that the reply begins.
            memory.split(relaying).keep();
            if call.api.is_self_review() {
                reviews::answer(merge, payload).await
            } else {
                named::answer(merge, payload).await
            }
        }
    }
}

impl Merge {
    /// The members of the view that this request is for.
    fn members(&self) -> Vec<ViewMember> {
        self.address.select(&self.view)
    }

    /// The positions in a caller's `version`.
    fn positions(&self, version: &str) -> Result<PositionMap, ApiError> {
        let selected = self.members();
        // In /mine, a member can stay in the view while this request's namespace leaves it. A duplicate never is in it.
        let is_apart = self.call.permission.scope == Scope::Mine || selected.iter().any(|member| !member.is_routable);
        let members = if is_apart { &selected } else { &self.view.members };
        self.call.proxy.journals.resolve(version, members, self.view.names)
    }

    async fn scopes(&self) -> Result<Arc<Scopes>, ApiError> {
        Box::pin(discovery::scopes(&self.call, &self.view, self.members())).await
    }

    /// Whether the collection `resource` has to be read in each of the view's namespaces on its own.
    async fn spans_namespaces(&self, resource: &Resource) -> Result<bool, ApiError> {
        if self.view.confined.is_empty() || resource.namespace.is_some() {
            return Ok(false);
        }
        Ok(resource.is_namespaces() || !self.scopes().await?.is_cluster_scoped(resource))
    }

    /// Fails with 403 for a namespace that the view has on none of the members that are meant.
    fn check_namespace_is_granted(&self) -> Result<(), ApiError> {
        let Some(namespace) = self.address.resource.authorized_in().filter(|_| !self.view.confined.is_empty()) else {
            return Ok(());
        };
        if !self.members().is_empty() {
            return Ok(());
        }
        let on = self.address.member.as_ref().map_or("any member".to_owned(), |name| format!("member {name}"));
        Err(ApiError::forbidden(format!(
            "your grants do not give you the namespace {namespace:?} on {on}, or it does not exist there; \
             `kubectl get namespaces` lists yours"
        )))
    }

    fn accept(&self) -> Result<JsonAccept, ApiError> {
        JsonAccept::negotiate(&self.call.head.headers)
    }

    /// What a member's failure means for this request.
    fn policy(&self) -> OnMemberFailure {
        if self.tool.is_gate() { OnMemberFailure::Fail } else { self.view.on_member_failure }
    }

    /// The edits for listed objects, all but the member's name.
    fn stamp(&self) -> Stamp<'static> {
        let Address { resource, has_qualified_name, has_qualified_namespace, .. } = &self.address;
        let is_qualified = self.names == Some(Names::Qualified);
        let is_by_scope = self.names == Some(Names::QualifiedNamespaces);
        Stamp {
            qualifies_name: is_qualified || *has_qualified_name,
            keeps_name: self.names.is_none() && !has_qualified_name,
            qualifies_namespace: is_by_scope || *has_qualified_namespace,
            qualifies_owners: is_qualified,
            cluster_scoped_kinds: self.cluster_scoped_kinds.clone(),
            references: if is_by_scope { references::qualified(resource) } else { self.tool.references(resource) },
            adds_label: self.tool.prints_labels() || self.tool.selects_among(resource),
            labels_only_rows: self.tool.prints_labels(),
            ..Stamp::default()
        }
    }

    /// Lists or watches the collection on one member, with the caller's selectors and whatever `adjust` adds. A list is
    /// compressed if the caller takes that.
    async fn fetch_collection(
        &self,
        member: &ViewMember,
        accept: &HeaderValue,
        slot: Slot,
        adjust: impl FnOnce(&mut Query) -> &mut Query,
    ) -> Result<Response, ApiError> {
        let mut query = self.address.query_for(&member.name);
        query.remove(&["limit", "continue", "resourceVersion", "resourceVersionMatch", "sendInitialEvents"]);
        // A merged reply could not say which shard it is.
        query.remove(&["watch", "allowWatchBookmarks", "timeoutSeconds", "shardSelector"]).set("pretty", "false");
        adjust(&mut query);
        let resource = self.address.resource_on(member);
        let target = match &resource.name {
            None => format!("{}{query}", resource.path()),
            Some(namespace) if query.flag("watch") => namespaces::watch_target(namespace, query.clone()),
            Some(_) => return Box::pin(namespaces::list(&self.call, member, &resource, accept, query)).await,
        };
        let mut request = self.call.new_request(member, Method::GET, target, accept)?;
        slot.size_window(&mut request, &self.call.account);
        if !query.flag("watch") && accepts_gzip(&self.call.head.headers) {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        self.call.fetch(member, request).await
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
