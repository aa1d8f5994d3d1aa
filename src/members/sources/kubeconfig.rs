//! Members from the contexts of the user's own kubeconfig, reached with the user's own credentials.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
};

use futures::future::join_all;
use kube::config::Kubeconfig;

use super::context_names::member_names;
use crate::{
    k8s::kubeconfig::login::read_context,
    members::{Backend, Config, Fleet, Member, Registry, backend::Probing},
    net::{direct::Direct, transport::Transport},
};

pub struct LocalMember {
    pub name: String,
    pub context: String,
    pub namespace: Option<String>,
}

pub struct KubeconfigSource {
    pub members: Vec<LocalMember>,
    config: Arc<Config>,
    registry: Registry,
}

impl KubeconfigSource {
    /// Publishes the contexts that are `wanted` and not `excluded`, by their own or their member's name. Nothing is contacted and no plugin is run until a request needs it.
    /// Names depend on the whole kubeconfig, so that they stay the same whichever contexts are chosen.
    pub fn publish(
        kubeconfig: &Kubeconfig,
        wanted: impl Fn([&str; 2]) -> bool,
        excluded: impl Fn([&str; 2]) -> bool,
        reserved_names: &[&str],
        config: &Config,
        registry: &Registry,
    ) -> Self {
        let mut contexts: Vec<_> = kubeconfig.contexts.iter().collect();
        contexts.sort_by_key(|context| &context.name);
        contexts.dedup_by_key(|context| &context.name);
        let names = member_names(&contexts.iter().map(|named| named.name.as_str()).collect::<Vec<_>>(), reserved_names);

        let config = Arc::new(config.clone());
        let mut plugins = HashMap::new();
        let mut fleet = Fleet::new();
        let mut members = Vec::new();
        let mut ways_in = HashSet::new();
        for (name, context) in names.into_iter().zip(contexts) {
            let (is_wanted, is_excluded) = (wanted([&name, &context.name]), excluded([&name, &context.name]));
            // Contexts that differ only in their namespace would make every object its own twin. Nor may one of them
            // bring back a cluster that was left out.
            let is_first =
                is_wanted && ways_in.insert(context.context.as_ref().map(|context| (&context.cluster, &context.user)));
            if !is_wanted || is_excluded {
                continue;
            }
            let backend = match read_context(kubeconfig, &context.name, &mut plugins) {
                Ok((endpoint, login)) => {
                    Backend::new(endpoint.server.to_string(), Box::new(Direct::new(endpoint, login, config.dial())))
                }
                Err(failure) => Backend::new(String::new(), Box::new(failure) as Box<dyn Transport>),
            };
            let member = Member {
                name: name.clone(),
                labels: Default::default(),
                identity: Default::default(),
                is_routable: is_first,
                is_suspended: false,
                duplicate_of: None,
                secret: None,
                backend,
            };
            fleet.insert(name.clone(), Arc::new(member));
            let namespace = context.context.as_ref().and_then(|context| context.namespace.clone());
            members.push(LocalMember { name, context: context.name.clone(), namespace });
        }
        registry.publish(fleet);
        Self { members, config, registry: registry.clone() }
    }

    pub fn monitor(&self) -> impl Future<Output = anyhow::Result<Infallible>> + use<> {
        let fleet = self.registry.fleet().unwrap_or_default();
        let monitors = join_all(
            fleet.values().map(|member| member.backend.clone().monitor(self.config.clone(), Probing::OnDemand, |_| ())),
        );
        async {
            monitors.await;
            std::future::pending().await
        }
    }
}
