//! Members from the contexts of the user's own kubeconfig, reached with the user's own credentials.

mod duplicates;

use std::{collections::HashSet, convert::Infallible, sync::Arc};

pub use duplicates::DuplicateContexts;
use futures::future::join_all;

use super::context_names::{MemberName, member_names};
use crate::{
    k8s::kubeconfig::{login::connect, model::Kubeconfig},
    members::{Backend, Config, Fleet, Member, Registry, backend::Probing},
};

pub struct LocalMember {
    pub name: String,
    /// A second name, which reaches it but is in no view.
    pub alias: Option<String>,
    pub context: String,
    pub namespace: Option<String>,
}

pub struct KubeconfigSource {
    /// In name order.
    pub members: Vec<LocalMember>,
    pub duplicates: Arc<DuplicateContexts>,
    backends: Vec<Arc<Backend>>,
    config: Arc<Config>,
}

impl KubeconfigSource {
    /// Publishes the contexts that are `wanted` and not `excluded`, by their own or their member's names. Nothing is
    /// contacted and no plugin is run until a request needs it. Names depend on the whole kubeconfig, so that they stay
    /// the same whichever contexts are chosen.
    pub fn publish(
        kubeconfig: &Kubeconfig,
        wanted: impl Fn(&[&str]) -> bool,
        excluded: impl Fn(&[&str]) -> bool,
        reserved_names: &[&str],
        config: &Config,
        registry: &Registry,
    ) -> Self {
        // The first context of a cluster stands for it.
        let mut contexts = kubeconfig.context_names();
        contexts.sort_by_key(|&context| (Some(context) != kubeconfig.current_context.as_deref(), context.len()));
        let way_in =
            |context: &str| kubeconfig.references(context).ok().map(|references| (references.cluster, references.user));
        let mut chosen = Vec::new();
        let mut taken = HashSet::new();
        for (MemberName { name, alias }, context) in member_names(&contexts, reserved_names).into_iter().zip(contexts) {
            let names: Vec<&str> = [&name, context].into_iter().chain(alias.as_deref()).collect();
            match (wanted(&names), excluded(&names)) {
                (true, false) => {
                    chosen.push(LocalMember {
                        name,
                        alias,
                        context: context.to_owned(),
                        namespace: kubeconfig.namespace(context),
                    });
                }
                // A context that differs only in its namespace may not bring back a cluster that was left out.
                (true, true) => taken.extend(way_in(context)),
                (false, _) => {}
            }
        }

        let mut fleet = Fleet::new();
        let mut in_views = Vec::new();
        let mut backends = Vec::new();
        for LocalMember { name, alias, context, .. } in &chosen {
            let backend = backend(kubeconfig, context, config);
            let is_first = way_in(context).is_none_or(|way| taken.insert(way));
            fleet.insert(name.clone(), member(name, is_first, &backend));
            fleet.extend(alias.iter().map(|alias| (alias.clone(), member(alias, false, &backend))));
            in_views.extend(is_first.then(|| fleet[name].clone()));
            backends.push(backend);
        }
        registry.publish(fleet);
        chosen.sort_by(|a, b| a.name.cmp(&b.name));
        let duplicates = Arc::new(DuplicateContexts::new(in_views, config, registry));
        Self { members: chosen, duplicates, backends, config: Arc::new(config.clone()) }
    }

    pub fn monitor(&self) -> impl Future<Output = anyhow::Result<Infallible>> + use<> {
        let monitor = |backend: &Arc<Backend>| backend.clone().monitor(self.config.clone(), Probing::OnDemand, |_| ());
        let monitors = join_all(self.backends.iter().map(monitor));
        async {
            monitors.await;
            std::future::pending().await
        }
    }
}

fn backend(kubeconfig: &Kubeconfig, context: &str, config: &Config) -> Arc<Backend> {
    match kubeconfig.context(Some(context)).and_then(|context| connect(&context.cluster, &context.user, config.dial()))
    {
        Ok(transport) => Backend::new(transport.server(), Box::new(transport)),
        Err(failure) => Backend::new(String::new(), Box::new(failure)),
    }
}

fn member(name: &str, is_in_views: bool, backend: &Arc<Backend>) -> Arc<Member> {
    Arc::new(Member {
        name: name.to_owned(),
        labels: Default::default(),
        identity: Default::default(),
        is_routable: is_in_views,
        is_suspended: false,
        duplicate_of: None,
        secret: None,
        renews_itself: false,
        backend: backend.clone(),
    })
}
