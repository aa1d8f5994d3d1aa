//! Which members a merged URL stands for.

mod status;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fmt::{self, Display},
    ops::Deref,
    sync::Arc,
};

use kube::{Api, core::SelectorExt};
use tokio::sync::watch;

use super::guard::{Guard, MalformedResource};
use crate::{
    api::{ClusterView, ClusterViewSpec, InvalidSelector, Names, OnMemberFailure, QUALIFIED_VIEW},
    k8s::{
        hub::Hub,
        object::Key,
        store::{Decoded, Store, SyncStatus},
    },
    members::{Fleet, Member, Registry, grants::Grant},
    net::kube_http::ApiError,
    runtime::{health::Gate, leadership::Leadership, supervisor::Supervisor},
};

/// A view at one moment.
#[derive(Clone, Default)]
pub struct View {
    /// The members of the view, each whole, in name order.
    pub members: Vec<ViewMember>,
    /// In a local proxy, the duplicates and second names. Only a request that names one reaches it.
    pub on_request: Vec<ViewMember>,
    /// The members of which it has only some namespaces, with those.
    pub confined: Arc<BTreeMap<String, BTreeSet<String>>>,
    /// Every registered member, in the view or not.
    pub fleet: Arc<Fleet>,
    pub names: Names,
    pub on_member_failure: OnMemberFailure,
    pub guard: Guard,
}

/// A member as one request reads it: whole, or in one namespace. Each has a position of its own in a merged version.
#[derive(Clone, PartialEq)]
pub struct ViewMember {
    pub member: Arc<Member>,
    pub namespace: Option<String>,
}

impl ViewMember {
    pub fn whole(member: &Arc<Member>) -> Self {
        Self { member: member.clone(), namespace: None }
    }

    /// Such as `east` or `east/shop`.
    pub fn id(&self) -> Cow<'_, str> {
        match &self.namespace {
            Some(namespace) => format!("{}/{namespace}", self.name).into(),
            None => self.name.as_str().into(),
        }
    }

    /// What a request's members are sorted by.
    pub fn order(&self) -> (&str, Option<&str>) {
        (&self.name, self.namespace.as_deref())
    }
}

impl Deref for ViewMember {
    type Target = Member;

    fn deref(&self) -> &Member {
        &self.member
    }
}

impl Display for ViewMember {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{} (namespace {namespace})", self.name),
            None => out.write_str(&self.name),
        }
    }
}

/// A ClusterView cannot be evaluated.
#[derive(Debug, thiserror::Error)]
pub enum InvalidView {
    #[error(transparent)]
    Selector(#[from] InvalidSelector),
    #[error("spec.deny: {0}")]
    Deny(#[from] MalformedResource),
}

impl View {
    /// A built-in view of all members.
    pub fn of_all(fleet: Arc<Fleet>, names: Names) -> Self {
        let members = fleet.values().filter(|member| member.is_in_service()).map(ViewMember::whole).collect();
        Self { members, fleet, names, ..Self::default() }
    }

    /// Whether a request can reach the member called `name`.
    pub fn has(&self, name: &str) -> bool {
        self.members.binary_search_by(|listed| listed.name.as_str().cmp(name)).is_ok()
            || self.on_request.iter().any(|listed| listed.name == name)
    }

    /// The view of what `grants` give.
    pub fn of_grants(grants: &[Arc<Grant>], fleet: Arc<Fleet>) -> Self {
        let mut view = Self::of_all(fleet, Names::QualifiedNamespaces);
        view.members.retain(|member| grants.iter().any(|grant| grant.selects(member)));
        let namespaces_of = |member: &ViewMember| {
            let mut namespaces = BTreeSet::new();
            for grant in grants.iter().filter(|grant| grant.selects(member)) {
                let granted = grant.object.spec.namespaces.as_ref()?;
                // To the caller, a namespace that does not exist would look like one that is forbidden.
                namespaces.extend(granted.iter().filter(|name| !grant.lacks_namespace(member, name)).cloned());
            }
            Some((member.name.clone(), namespaces))
        };
        Self { confined: Arc::new(view.members.iter().filter_map(namespaces_of).collect()), ..view }
    }

    fn new(spec: &ClusterViewSpec, fleet: Arc<Fleet>) -> Result<Self, InvalidView> {
        let selector = spec.selector.compile()?;
        let denied = spec.deny.iter().map(|entry| entry.parse()).collect::<Result<_, _>>()?;
        let mut view = Self::of_all(fleet, spec.names);
        view.members.retain(|member| selector.matches(&member.labels));
        let guard = Guard { is_read_only: spec.read_only, denied };
        Ok(Self { on_member_failure: spec.on_member_failure, guard, ..view })
    }
}

/// Where the views come from.
pub enum Views {
    /// The hub's ClusterViews.
    Watched(Box<Store<Decoded<ClusterView>>>),
    /// Only the built-in ones.
    BuiltIn,
}

impl Views {
    /// Watches the hub's ClusterViews. Readiness waits only for the first answer: without their CRD, everything else
    /// still works.
    pub fn spawn(
        hub: &Hub,
        registry: &Registry,
        supervisor: &mut Supervisor,
        leadership: &Leadership,
    ) -> Store<Decoded<ClusterView>> {
        let views = Store::typed(Api::all(hub.client.clone()), hub.ours(), |_| ());
        let gate = supervisor.health().gate("views", "views");
        let store = views.clone();
        supervisor.spawn("views", move || watch_views(store.clone(), gate.clone()));
        let hub = hub.clone();
        let store = views.clone();
        let registry = registry.clone();
        supervisor.spawn_on_leader("view-status", leadership, move || {
            status::keep_current(hub.clone(), store.clone(), registry.clone())
        });
        views
    }

    /// Signals each change of a view. Without a hub, the channel is closed.
    pub fn subscribe(&self) -> watch::Receiver<SyncStatus> {
        match self {
            Self::Watched(store) => store.subscribe(),
            Self::BuiltIn => watch::channel(SyncStatus::default()).1,
        }
    }

    /// The names of the hub's ClusterViews.
    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Watched(store) => store.by_name().into_keys().collect(),
            Self::BuiltIn => Vec::new(),
        }
    }

    /// The view called `name`, with its members chosen from `fleet`.
    pub fn get(&self, name: &str, fleet: Arc<Fleet>) -> Result<View, ApiError> {
        let object = match self {
            Self::Watched(store) => match store.waiting_for() {
                Some(problem) => return Err(ApiError::unavailable(format!("views are waiting for {problem}"))),
                None => store.get(&Key::new("", name)),
            },
            Self::BuiltIn => None,
        };
        if object.is_none() && name == QUALIFIED_VIEW {
            return Ok(View::of_all(fleet, Names::Qualified));
        }
        let object = object.ok_or_else(|| {
            ApiError::not_found(format!("there is no view {name:?}; `kubectl get clusterviews` on the hub lists them"))
        })?;
        let invalid =
            |problem: &dyn Display| ApiError::unavailable(format!("the ClusterView {name:?} needs fixing: {problem}"));
        let view = object.0.as_ref().map_err(|undecodable| invalid(&undecodable.error))?;
        View::new(&view.spec, fleet).map_err(|error| invalid(&error))
    }
}

async fn watch_views(views: Store<Decoded<ClusterView>>, gate: Gate) -> anyhow::Result<Infallible> {
    let mut first_answer = views.subscribe();
    let open_gate = async { first_answer.changed().await.map(|()| gate.open()) };
    Ok(tokio::join!(views.run(|_, _| ()), open_gate).0)
}
