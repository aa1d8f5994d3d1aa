//! Which managed agent gets which of the hub's objects, and in what form. No I/O happens here.

use fast_glob::glob_match;
use kube::ResourceExt;
use serde_json::Value;

use crate::{
    api::keys::{AGENT_FINALIZER_PREFIX, ARGOCD_MISMATCH_POLICY, ARGOCD_REFRESH_REQUEST, ARGOCD_SOURCE_UID, MIRROR_OF},
    k8s::object::{Key, Object, ObjectExt, set},
    link::{argocd, argocd::Mapping},
    modules::principal::Config,
    util::config::{Labels, Patterns},
};

/// The finalizer by which the release 5ee49c0 said that an agent may have a copy.
pub fn finalizer(agent: &str) -> String {
    format!("{AGENT_FINALIZER_PREFIX}{agent}")
}

/// The agents whose [`finalizer`] an Application has.
pub fn holders(app: &Object) -> impl Iterator<Item = &str> {
    app.finalizers().iter().filter_map(|name| name.strip_prefix(AGENT_FINALIZER_PREFIX))
}

/// Removes Argo CD's finalizers, which no controller on the hub handles, from a terminating object. Until its
/// agent has heard of the deletion, they have to stay, as they say whether to prune.
pub fn finish_deletion(app: &mut Object) {
    if app.is_terminating() {
        app.finalizers_mut().retain(|name| !argocd::is_argo_finalizer(name));
    }
}

pub fn project_of(repository: &Object) -> Option<String> {
    String::from_utf8(repository.secret("project")?).ok()
}

/// What every event about an object is built on. Status, operation and refresh go their own ways.
pub fn payload(object: &Object) -> Object {
    let mut payload = argocd::portable(object);
    set(&mut payload.data, &["status"], Value::Null);
    set(&mut payload.data, &["operation"], Value::Null);
    payload.annotations_mut().retain(|name, _| !ARGOCD_REFRESH_REQUEST.contains(&name.as_str()));
    payload.set_annotation(ARGOCD_MISMATCH_POLICY, Some("upsert"));
    payload
}

/// The settings that decide where objects go.
pub struct Routing {
    namespace: String,
    mapping: Mapping,
    allowed: Patterns,
    selector: Labels,
}

impl Routing {
    pub fn new(config: &Config) -> Self {
        let Config { argocd_namespace: namespace, mapping, allowed_namespaces: allowed, selector, .. } = config.clone();
        Self { namespace, mapping, allowed, selector }
    }

    pub fn mapping(&self) -> Mapping {
        self.mapping
    }

    /// The key of an object beside the hub's Argo CD.
    pub fn in_argocd_namespace(&self, name: &str) -> Key {
        Key::new(&self.namespace, name)
    }

    /// Whether Applications in this namespace are synced.
    pub fn allows(&self, namespace: &str) -> bool {
        namespace == self.namespace || self.allowed.matches(namespace)
    }

    pub fn selects(&self, object: &Object) -> bool {
        argocd::is_selected(object, &self.selector)
    }

    /// The agent that an Application is for, whether or not there is one of that name.
    pub fn addressee<'a>(&self, app: &'a Object) -> Option<&'a str> {
        let namespace =
            app.metadata.namespace.as_deref().filter(|namespace| {
                self.allows(namespace) && self.selects(app) && app.annotation(MIRROR_OF).is_none()
            })?;
        match self.mapping {
            Mapping::Namespace => Some(namespace),
            Mapping::Destination => {
                Some(app.text("/spec/destination/name")).filter(|name| !matches!(*name, "" | "in-cluster"))
            }
        }
    }

    /// Agents whose sessions should look at an Application when it changes. A mirror is in its agent's namespace.
    pub fn concerned<'a>(&self, app: &'a Object) -> impl Iterator<Item = &'a str> {
        let mirrored = app.metadata.namespace.as_deref().filter(|_| app.annotation(ARGOCD_SOURCE_UID).is_some());
        self.addressee(app).into_iter().chain(holders(app)).chain(mirrored)
    }

    /// Where the copy of a hub Application is. `home` is the namespace of the agent's Argo CD, if it has said.
    pub fn on_member(&self, key: &Key, home: &str) -> Key {
        let moves = self.mapping == Mapping::Namespace || key.namespace == self.namespace;
        // Until an agent has said, its Argo CD is most likely where the hub's is.
        let home = if home.is_empty() { &self.namespace } else { home };
        if moves { Key::new(home, &key.name) } else { key.clone() }
    }

    /// The hub Application that an agent means. It can never be one in another agent's namespace.
    pub fn on_hub(&self, key: &Key, agent: &str, is_remapped: bool) -> Key {
        match self.mapping {
            Mapping::Namespace => Key::new(agent, &key.name),
            Mapping::Destination if is_remapped => Key::new(&self.namespace, &key.name),
            Mapping::Destination => key.clone(),
        }
    }

    /// The agent's copy of a project, if it gets one. Mirrors of autonomous agents' projects go to nobody.
    pub fn project_for(&self, project: &Object, agent: &str) -> Option<Object> {
        let destinations = project.list("/spec/destinations");
        let is_vetoed = destinations
            .iter()
            .filter_map(|destination| destination["name"].as_str()?.strip_prefix('!'))
            .any(|glob| glob_match(glob, agent));
        let is_source = self.mapping == Mapping::Destination
            || project
                .list("/spec/sourceNamespaces")
                .iter()
                .filter_map(Value::as_str)
                .any(|pattern| is_like(pattern, agent));
        let in_cluster = |destination: &Value| {
            let mut destination = destination.clone();
            set(&mut destination, &["name"], "in-cluster");
            set(&mut destination, &["server"], "https://kubernetes.default.svc");
            destination
        };
        let kept: Vec<Value> =
            destinations.iter().filter(|destination| is_for(destination, agent)).map(in_cluster).collect();
        if kept.is_empty()
            || is_vetoed
            || !is_source
            || !self.selects(project)
            || project.annotation(ARGOCD_SOURCE_UID).is_some()
        {
            return None;
        }
        let mut copy = payload(project);
        set(&mut copy.data, &["spec", "destinations"], kept);
        set(&mut copy.data, &["spec", "roles"], Value::Null);
        if self.mapping == Mapping::Namespace {
            set(&mut copy.data, &["spec", "sourceNamespaces"], Value::Null);
        }
        Some(copy)
    }
}

fn is_like(pattern: &str, name: &str) -> bool {
    Patterns::try_from(vec![pattern.to_owned()]).is_ok_and(|patterns| patterns.matches(name))
}

fn is_for(destination: &Value, agent: &str) -> bool {
    let [name, server] = ["name", "server"].map(|key| destination[key].as_str().unwrap_or_default());
    let mut query = form_urlencoded::parse(server.split_once('?').unwrap_or_default().1.as_bytes());
    let glob = match (name, server) {
        ("", "*") => Some("*".into()),
        ("", _) => query.find(|(key, _)| key == "agentName").map(|(_, glob)| glob),
        (name, _) => Some(name.into()),
    };
    glob.is_some_and(|glob| !glob.starts_with('!') && !server.starts_with('!') && glob_match(&*glob, agent))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn projects_go_where_a_destination_matches_and_nothing_vetoes() {
        let gets = |mapping, spec: Value| {
            let routing = Routing::new(&Config { mapping, ..Config::default() });
            routing
                .project_for(&Key::new("argocd", "p").blank().data(json!({"spec": spec})), "east-1")
                .map(|copy| copy.data["spec"].clone())
        };
        for (destinations, expected) in [
            (json!([{"name": "east-*"}]), true),
            (json!([{"server": "*"}]), true),
            (json!([{"server": "https://proxy?agentName=east-?"}]), true),
            (json!([{"name": "west", "server": "*"}]), false),
            (json!([{"server": "https://proxy?agentName=west"}]), false),
            (json!([{"server": "!https://proxy?agentName=east-1"}]), false),
            (json!([{"name": "*"}, {"name": "!east-*"}]), false),
            (json!([{"name": "!west"}]), false),
            (json!("nonsense"), false),
        ] {
            assert_eq!(
                gets(Mapping::Destination, json!({"destinations": destinations})).is_some(),
                expected,
                "{destinations}"
            );
        }

        let destinations = json!([{"name": "west"}, {"name": "*", "namespace": "shop"}]);
        let spec = |sources| json!({"destinations": destinations, "roles": [], "sourceNamespaces": sources});
        let in_cluster = json!({"name": "in-cluster", "server": "https://kubernetes.default.svc", "namespace": "shop"});
        let copy = json!({"destinations": [in_cluster]});
        assert_eq!(gets(Mapping::Namespace, spec(["/^east/"])), Some(copy));
        assert_eq!(gets(Mapping::Namespace, spec(["west"])), None);
    }
}
