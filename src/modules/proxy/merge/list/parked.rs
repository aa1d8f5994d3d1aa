//! What paged lists have fetched ahead, from one page to the next.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use http::{HeaderName, HeaderValue, header};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::prefetch::Prefetcher;
use crate::{
    modules::proxy::{access::Caller, call::Call, merge::Merge, route::Scope},
    net::memory::{Class, Reservation},
};

/// How long a list waits for its next page to be asked for.
const PARKED_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PARKED_PER_OWNER: usize = 32;
/// The memory of a parked list apart from its replies and its text, and that for each of its members.
const LIST_BYTES: usize = 8 << 10;
const MEMBER_BYTES: usize = 256;

/// The lists that wait for their next page, by the owner who pays for them.
#[derive(Default)]
pub struct ParkedLists(Mutex<HashMap<String, VecDeque<Parked>>>);

struct Parked {
    key: Arc<NextPage>,
    prefetcher: Prefetcher,
    _expiry: AbortOnDropHandle<()>,
    _memory: Reservation,
}

/// All that decides what the members answer to a page. Only a request that is equal in it gets what was fetched ahead.
#[derive(PartialEq)]
struct NextPage {
    caller: Caller,
    /// The groups of the caller's grants.
    granted: Vec<String>,
    /// `Accept`, and the `--as` of a local proxy's owner.
    headers: Vec<(HeaderName, HeaderValue)>,
    scope: Scope,
    target: String,
}

impl NextPage {
    fn of(call: &Call, token: &str) -> Self {
        let mut query = call.api.query.clone();
        query.remove(&["limit", "resourceVersion", "resourceVersionMatch"]).set("continue", token);
        let matters = |name: &HeaderName| name == header::ACCEPT || name.as_str().starts_with("impersonate-");
        let headers = call.head.headers.iter().filter(|(name, _)| matters(name));
        let mut headers: Vec<_> = headers.map(|(name, value)| (name.clone(), value.clone())).collect();
        headers.sort_by(|(left, _), (right, _)| left.as_str().cmp(right.as_str()));
        Self {
            caller: call.caller.clone(),
            granted: call
                .grants
                .iter()
                .flat_map(|grant| &grant.bindings)
                .map(|binding| binding.group.clone())
                .collect(),
            headers,
            scope: call.permission.scope.clone(),
            target: format!("{}{query}", call.api.path),
        }
    }
}

impl ParkedLists {
    /// Keeps `prefetcher` for the page that `token` leads to, until its memory is needed for anything else.
    pub(super) fn park(&self, call: &Call, token: &str, prefetcher: Prefetcher) {
        let key = Arc::new(NextPage::of(call, token));
        let account = prefetcher.source.call().account.clone();
        let headers: usize = call.head.headers.values().map(HeaderValue::len).sum();
        let granted: usize = key.granted.iter().map(|group| size_of::<String>() + group.len()).sum();
        let text = 4 * key.target.len() + 2 * headers + granted;
        let bytes = LIST_BYTES + text + MEMBER_BYTES * prefetcher.source.members.len();
        let Ok(memory) = account.try_reserve(Class::ReadAhead, bytes) else { return };

        let (proxy, expiring) = (call.proxy.clone(), key.clone());
        let mut owners = self.0.lock();
        let expiry = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::select! {
                () = sleep(PARKED_TIMEOUT) => {}
                () = account.contended() => {}
                () = account.evicted() => {}
            }
            proxy.parked_lists.remove(account.owner(), |key| Arc::ptr_eq(key, &expiring));
        }));
        let lists = owners.entry(call.account.owner().to_owned()).or_default();
        if lists.len() == MAX_PARKED_PER_OWNER {
            lists.pop_front();
        }
        lists.push_back(Parked { key, prefetcher, _expiry: expiry, _memory: memory });
    }

    /// What was fetched ahead for the page that `merge` asks for, unless the view's members have changed since.
    pub(super) fn take(&self, merge: &Merge) -> Option<Prefetcher> {
        let wanted = NextPage::of(&merge.call, merge.call.api.query.get("continue"));
        let prefetcher = self.remove(merge.call.account.owner(), |key| **key == wanted)?;
        let mut earlier: Vec<_> = prefetcher.source.members.values().cloned().collect();
        earlier.sort_by(|left, right| left.order().cmp(&right.order()));
        (earlier == merge.members()).then_some(prefetcher)
    }

    fn remove(&self, owner: &str, is_wanted: impl Fn(&Arc<NextPage>) -> bool) -> Option<Prefetcher> {
        let mut owners = self.0.lock();
        let lists = owners.get_mut(owner)?;
        let parked = lists.remove(lists.iter().position(|parked| is_wanted(&parked.key))?)?;
        if lists.is_empty() {
            owners.remove(owner);
        }
        Some(parked.prefetcher)
    }
}
