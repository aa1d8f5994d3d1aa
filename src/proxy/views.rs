//! Which members a merged URL stands for.

use std::{convert::Infallible, sync::Arc};

use kube::{
    Api, ResourceExt,
    core::{DeserializeGuard, Selector, SelectorExt},
};
use tokio::sync::watch;

use super::{call::Call, route::Scope};
use crate::{
    api::{ClusterView, ClusterViewSpec, ClusterViewStatus, Names, OnMemberFailure, ready_condition},
    hub::{Hub, Mirror, Mirrored},
    kube_http::ApiError,
    members::{Fleet, Member, Registry},
    supervisor::{Leadership, Supervisor},
};

/// A view at one moment.
pub struct View {
    /// In name order.
    pub members: Vec<Arc<Member>>,
    /// Every registered member, in the view or not.
    pub fleet: Arc<Fleet>,
    pub names: Names,
    pub on_member_failure: OnMemberFailure,
}

impl View {
    fn new(spec: &ClusterViewSpec, fleet: Arc<Fleet>) -> Result<Self, String> {
        let selector = Selector::try_from(spec.selector.clone()).map_err(|error| format!("spec.selector: {error}"))?;
        let members = fleet.values().filter(|member| member.is_routable && selector.matches(&member.labels));
        Ok(Self {
            members: members.cloned().collect(),
            fleet,
            names: spec.names,
            on_member_failure: spec.on_member_failure,
        })
    }
}

pub struct Views(watch::Receiver<Mirrored<ClusterView>>);

impl Views {
    /// Readiness does not wait for views: without their CRD, everything else still works.
    pub fn spawn(hub: &Hub, registry: &Registry, supervisor: &mut Supervisor, leadership: &Leadership) -> Self {
        let mirror = Mirror::<ClusterView>::new(Api::all(hub.client.clone()), hub.ours());
        let (views, hub, registry) = (mirror.subscribe(), hub.clone(), registry.clone());
        let (mut first_answer, gate) = (views.clone(), supervisor.health().gate("views", "views"));
        first_answer.mark_unchanged();
        supervisor.spawn("views", move || {
            let (mirror, mut first_answer, gate) = (mirror.clone(), first_answer.clone(), gate.clone());
            async move {
                let open_gate = async { first_answer.changed().await.map(|()| gate.open()) };
                Ok(tokio::join!(mirror.run(|_| ()), open_gate).0)
            }
        });
        let watched = views.clone();
        supervisor.spawn_on_leader("view-status", leadership, move || {
            keep_status(hub.clone(), watched.clone(), registry.clone())
        });
        Self(views)
    }

    /// Just one view, of all members with qualified names.
    pub fn only_qualified(name: &str) -> Self {
        let view = ClusterView::new(name, ClusterViewSpec { names: Names::Qualified, ..ClusterViewSpec::default() });
        let objects = [(name.to_owned(), Arc::new(DeserializeGuard(Ok(view))))].into();
        Self(watch::channel(Mirrored { objects, waiting_for: None }).1)
    }

    pub fn subscribe(&self) -> watch::Receiver<Mirrored<ClusterView>> {
        self.0.clone()
    }

    fn get(&self, name: &str, fleet: Arc<Fleet>) -> Result<View, ApiError> {
        let mirrored = self.0.borrow();
        if let Some(waiting_for) = &mirrored.waiting_for {
            return Err(ApiError::unavailable(format!("views are waiting for {waiting_for}")));
        }
        let object = mirrored.objects.get(name).ok_or_else(|| {
            ApiError::not_found(format!("there is no view {name:?}; `kubectl get clusterviews` on the hub lists them"))
        })?;
        let view = object.0.as_ref().map_err(|bad| bad.error.clone()).and_then(|view| View::new(&view.spec, fleet));
        view.map_err(|problem| ApiError::unavailable(format!("the ClusterView {name:?} needs fixing: {problem}")))
    }
}

impl Call {
    /// The view that the request's scope stands for right now.
    pub fn view(&self) -> Result<View, ApiError> {
        match &self.grant.scope {
            Scope::View(name) => self.proxy.views.get(name, self.fleet()?),
            _ => View::new(&ClusterViewSpec::default(), self.fleet()?).map_err(ApiError::unavailable),
        }
    }
}

async fn keep_status(
    hub: Hub,
    mut views: watch::Receiver<Mirrored<ClusterView>>,
    registry: Registry,
) -> anyhow::Result<Infallible> {
    let mut fleets = registry.subscribe();
    loop {
        let objects: Vec<_> = views.borrow_and_update().objects.values().cloned().collect();
        let fleet = fleets.borrow_and_update().clone();
        let wanted = objects.iter().filter_map(|object| {
            let view = object.0.as_ref().ok()?;
            let status = status_of(view, fleet.clone()?);
            (view.status.as_ref() != Some(&status)).then_some((view, status))
        });
        if hub.write_statuses(wanted.collect()).await {
            tokio::select! {
                changed = views.changed() => changed?,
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
        Err(problem) => (false, "InvalidSelector", problem),
        Ok(_) if members.is_empty() => (false, "NoMembers", "no MemberCluster matches spec.selector".to_owned()),
        Ok(_) => (true, "Serving", format!("served at /views/{}", view.name_any())),
    };
    let (previous, generation) = (view.status.clone().unwrap_or_default().conditions, view.metadata.generation);
    ClusterViewStatus {
        conditions: vec![ready_condition(&previous, generation, is_ready, reason, &message)],
        observed_generation: generation,
        member_count: members.len() as i64,
        members,
    }
}
