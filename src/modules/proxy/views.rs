//! Which members a merged URL stands for.

mod status;

use std::{convert::Infallible, fmt::Display, sync::Arc};

use kube::{
    Api,
    core::{ParseExpressionError, Selector, SelectorExt},
};
use tokio::sync::watch;

use crate::{
    api::{ClusterView, ClusterViewSpec, Names, OnMemberFailure, QUALIFIED_VIEW},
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
pub enum InvalidSelector {
    #[error("spec.selector: {0}")]
    Expression(#[from] ParseExpressionError),
    #[error("spec.selector.matchLabels is null; give it labels, or remove it to select every member")]
    Blank,
}

impl View {
    /// A built-in view of all members.
    pub fn of_all(fleet: Arc<Fleet>, names: Names) -> Result<Self, ApiError> {
        let spec = ClusterViewSpec { names, ..ClusterViewSpec::default() };
        Self::new(&spec, fleet).map_err(|error| ApiError::unavailable(error.to_string()))
    }

    fn new(spec: &ClusterViewSpec, fleet: Arc<Fleet>) -> Result<Self, InvalidSelector> {
        let selector = Selector::try_from(spec.selector.to_label_selector().ok_or(InvalidSelector::Blank)?)?;
        let members = fleet.values().filter(|member| member.is_in_service() && selector.matches(&member.labels));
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
    /// Only the built-in ones.
    BuiltIn,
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
            status::keep_current(hub.clone(), store.clone(), registry.clone())
        });
        Self::Watched(Box::new(views))
    }

    /// Signals each change of a view. Without a hub, the channel is closed.
    pub fn subscribe(&self) -> watch::Receiver<SyncStatus> {
        match self {
            Self::Watched(store) => store.subscribe(),
            Self::BuiltIn => watch::channel(SyncStatus::default()).1,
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
            return View::of_all(fleet, Names::Qualified);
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
