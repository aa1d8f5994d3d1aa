//! Which members a merged URL stands for.

use std::{convert::Infallible, fmt::Display, sync::Arc};

use kube::{
    Api, ResourceExt,
    core::{DeserializeGuard, ParseExpressionError, Selector, SelectorExt},
};
use tokio::sync::watch;

use crate::{
    api::{ClusterView, ClusterViewSpec, ClusterViewStatus, Names, OnMemberFailure, ready_condition},
    k8s::{
        hub::Hub,
        object::Key,
        store::{Decoded, Store, SyncStatus},
    },
    members::{Fleet, Member, Registry},
    net::kube_http::ApiError,
    runtime::{health::Gate, leadership::Leadership, supervisor::Supervisor},
};

/// A view at one moment.
#[derive(Clone)]
pub struct View {
    /// The members of the view, in name order.
    pub members: Vec<Arc<Member>>,
    /// Every registered member, in the view or not.
    pub fleet: Arc<Fleet>,
    pub names: Names,
    pub on_member_failure: OnMemberFailure,
}

/// A ClusterView's selector cannot be evaluated.
#[derive(Debug, thiserror::Error)]
#[error("spec.selector: {0}")]
struct InvalidSelector(#[from] ParseExpressionError);

impl View {
    /// The built-in view of all members.
    pub fn of_all(fleet: Arc<Fleet>) -> Result<Self, ApiError> {
        Self::new(&ClusterViewSpec::default(), fleet).map_err(|error| ApiError::unavailable(error.to_string()))
    }

    fn new(spec: &ClusterViewSpec, fleet: Arc<Fleet>) -> Result<Self, InvalidSelector> {
        let selector = Selector::try_from(spec.selector.clone())?;
        let members = fleet.values().filter(|member| member.is_routable && selector.matches(&member.labels));
        Ok(Self {
            members: members.cloned().collect(),
            fleet,
            names: spec.names,
            on_member_failure: spec.on_member_failure,
        })
    }
}

/// Where the views come from.
pub enum Views {
    /// The hub's ClusterViews.
    Watched(Box<Store<Decoded<ClusterView>>>),
    /// One view that never changes.
    Fixed(Arc<Decoded<ClusterView>>),
}

impl Views {
    /// Watches the hub's ClusterViews. Readiness waits only for the first answer: without their CRD, everything else
    /// still works.
    pub fn spawn(hub: &Hub, registry: &Registry, supervisor: &mut Supervisor, leadership: &Leadership) -> Self {
        let views = Store::typed(Api::all(hub.client.clone()), hub.ours(), |_| ());
        let gate = supervisor.health().gate("views", "views");
        let store = views.clone();
        supervisor.spawn("views", move || watch_views(store.clone(), gate.clone()));
        let hub = hub.clone();
        let store = views.clone();
        let registry = registry.clone();
        supervisor.spawn_on_leader("view-status", leadership, move || {
            keep_status(hub.clone(), store.clone(), registry.clone())
        });
        Self::Watched(Box::new(views))
    }

    /// Just one view, of all members with qualified names.
    pub fn only_qualified(name: &str) -> Self {
        let view = ClusterView::new(name, ClusterViewSpec { names: Names::Qualified, ..ClusterViewSpec::default() });
        Self::Fixed(Arc::new(DeserializeGuard(Ok(view))))
    }

    /// Signals each change of a view. For a fixed view, the channel is closed.
    pub fn subscribe(&self) -> watch::Receiver<SyncStatus> {
        match self {
            Self::Watched(store) => store.subscribe(),
            Self::Fixed(_) => watch::channel(SyncStatus::default()).1,
        }
    }

    /// The view called `name`, with its members chosen from `fleet`.
    pub fn get(&self, name: &str, fleet: Arc<Fleet>) -> Result<View, ApiError> {
        let object = match self {
            Self::Watched(store) => match store.waiting_for() {
                Some(problem) => return Err(ApiError::unavailable(format!("views are waiting for {problem}"))),
                None => store.get(&Key::new("", name)),
            },
            Self::Fixed(view) => (view.name_any() == name).then(|| view.clone()),
        };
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

/// Keeps the status of every ClusterView current.
async fn keep_status(hub: Hub, views: Store<Decoded<ClusterView>>, registry: Registry) -> anyhow::Result<Infallible> {
    let mut view_changes = views.subscribe();
    let mut fleets = registry.subscribe();
    loop {
        view_changes.mark_unchanged();
        let objects = views.all();
        let fleet = fleets.borrow_and_update().clone();
        let wanted = objects.iter().filter_map(|object| {
            let view = object.0.as_ref().ok()?;
            let status = status_of(view, fleet.clone()?);
            (view.status.as_ref() != Some(&status)).then_some((view, status))
        });
        if hub.write_statuses(wanted.collect()).await {
            tokio::select! {
                changed = view_changes.changed() => changed?,
                changed = fleets.changed() => changed?,
            }
        }
    }
}

fn status_of(view: &ClusterView, fleet: Arc<Fleet>) -> ClusterViewStatus {
    let resolved = View::new(&view.spec, fleet);
    let members: Vec<String> =
        resolved.iter().flat_map(|view| &view.members).map(|member| member.name.clone()).collect();
    let (is_ready, reason, message) = match resolved {
        Err(error) => (false, "InvalidSelector", error.to_string()),
        Ok(_) if members.is_empty() => (false, "NoMembers", "no MemberCluster matches spec.selector".to_owned()),
        Ok(_) => (true, "Serving", format!("served at /views/{}", view.name_any())),
    };
    let previous = view.status.clone().unwrap_or_default().conditions;
    let generation = view.metadata.generation;
    ClusterViewStatus {
        conditions: vec![ready_condition(&previous, generation, is_ready, reason, &message)],
        observed_generation: generation,
        member_count: members.len() as i64,
        members,
    }
}
