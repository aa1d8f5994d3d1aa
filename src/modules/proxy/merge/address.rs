//! Reading `name@member` and the member label out of a request, and what is left for the members to see.

use kube::core::{Selector, SelectorExt};

use super::namespaces;
use crate::{
    api::keys::CLUSTER_KEY,
    members::{Fleet, Member},
    modules::proxy::views::{View, ViewMember},
    net::kube_http::{ApiError, Query, Resource, Verb, decode_segment},
    util::selector::{Comparison, escape_field_value, field_terms, label_expression, label_key, label_terms},
};

/// Splits `name@member` at the last `@`, if a registered member follows it.
pub fn split_name<'a>(name: &'a str, fleet: &Fleet) -> (&'a str, Option<&'a str>) {
    match name.rsplit_once('@') {
        Some((native, member)) if !native.is_empty() && fleet.contains_key(member) => (native, Some(member)),
        _ => (name, None),
    }
}

/// Which members of a view a request is for, and what it asks of them.
#[derive(Clone, Debug, Default)]
pub struct Address {
    /// The resource, with the names that members know.
    pub resource: Resource,
    /// The one member that a qualified name singles out.
    pub member: Option<String>,
    pub has_qualified_name: bool,
    pub has_qualified_namespace: bool,
    /// Whether a member of which the view has only some namespaces is read in each of those.
    pub spans_namespaces: bool,
    /// The terms of the label selector that pick members.
    by_label: Selector,
    query: Query,
    field_terms: Vec<FieldTerm>,
}

/// One term of a field selector, with native names.
#[derive(Clone, Debug)]
struct FieldTerm {
    text: String,
    /// The one member that it is for, as with `metadata.name!=web@east`. `None` for every member.
    only_on: Option<String>,
}

impl Address {
    pub fn resolve(resource: &Resource, verb: Verb, query: &Query, fleet: &Fleet) -> Result<Self, ApiError> {
        let mut address = Self { resource: resource.clone(), query: query.clone(), ..Self::default() };
        let mut fields: Vec<String> = field_terms(query.get("fieldSelector")).into_iter().map(str::to_owned).collect();
        // The legacy /watch/.../NAME is a watch of the collection by that name.
        if let Some(name) = address.resource.name.take_if(|_| verb == Verb::Watch) {
            if resource.subresource.is_some() {
                return Err(ApiError::not_found("a subresource cannot be watched"));
            }
            fields.push(format!("metadata.name={}", escape_field_value(&name)));
        }

        if let Some(namespace) = &resource.namespace {
            let (native, is_qualified) = address.take_member(namespace, fleet)?;
            // No namespace has such a name, and an empty list would hide the mistake.
            if let Some((_, unknown)) = native.rsplit_once('@') {
                return Err(ApiError::bad_request(format!("the namespace {namespace:?} names no member: {unknown:?}")));
            }
            address.resource.namespace = Some(segment(native)?);
            address.has_qualified_namespace = is_qualified;
        }
        if let Some(name) = address.resource.name.clone() {
            // What is proxied is named `[scheme:]name[:port]`, and the member may follow the name or the port.
            let mut parts = Vec::new();
            for part in name.splitn(if has_port(resource) { 3 } else { 1 }, ':') {
                let (native, is_qualified) = address.take_member(part, fleet)?;
                parts.push(native);
                address.has_qualified_name |= is_qualified;
            }
            address.resource.name = Some(segment(&parts.join(":"))?);
        }
        for term in &fields {
            address.add_field_term(term, fleet)?;
        }
        let labels =
            label_terms(query.get("labelSelector")).into_iter().map(|term| address.native_label_term(term, fleet));
        let labels = labels.filter_map(Result::transpose).collect::<Result<Vec<_>, _>>()?;
        address.query.set("labelSelector", &labels.join(","));
        Ok(address)
    }

    /// Narrows the address to the member that `name` is qualified with, if any. Returns the native name, and whether
    /// `name` was qualified.
    pub fn take_member<'a>(&mut self, name: &'a str, fleet: &Fleet) -> Result<(&'a str, bool), ApiError> {
        let (native, Some(member)) = split_name(name, fleet) else { return Ok((name, false)) };
        // Neither a 404 nor an empty list would be true.
        if fleet.get(member).is_some_and(|member| member.is_suspended) {
            return Err(ApiError::unavailable(format!(
                "member {member:?} is suspended, and so in no view; its own URL, /clusters/{member}, still reaches it"
            )));
        }
        match self.member.get_or_insert_with(|| member.to_owned()) {
            same if same == member => Ok((native, true)),
            other => Err(two_members(other, member)),
        }
    }

    /// What follows the last `@` of a name that is not qualified, which may be a member's name misspelt.
    pub fn unknown_member(&self) -> Option<&str> {
        let name = self.resource.name.as_ref().filter(|_| self.member.is_none())?;
        Some(name.rsplit_once('@')?.1)
    }

    /// The object itself, without any subresource or port.
    pub fn object(&self) -> Resource {
        let name = self.resource.name.as_deref().map(|name| match name.split(':').collect::<Vec<_>>()[..] {
            [name, _] | [_, name, _] if has_port(&self.resource) => name.to_owned(),
            _ => name.to_owned(),
        });
        Resource { name, subresource: None, tail: String::new(), has_proxy_prefix: false, ..self.resource.clone() }
    }

    fn add_field_term(&mut self, term: &str, fleet: &Fleet) -> Result<(), ApiError> {
        // Names of the object, of what an event is about, or of a pod's node.
        let holds_a_name = |comparison: &Comparison<'_>| {
            [".name", ".namespace", ".nodeName"].iter().any(|end| comparison.key.ends_with(end))
        };
        let native = match Comparison::parse(term).filter(holds_a_name) {
            Some(Comparison { key, equal: true, value }) => {
                let (native, is_qualified) = self.take_member(value, fleet)?;
                self.has_qualified_name |= is_qualified && key == "metadata.name";
                self.has_qualified_namespace |= is_qualified && key == "metadata.namespace";
                FieldTerm { text: format!("{key}={native}"), only_on: None }
            }
            Some(Comparison { key, equal: false, value }) => {
                let (native, member) = split_name(value, fleet);
                FieldTerm { text: format!("{key}!={native}"), only_on: member.map(str::to_owned) }
            }
            None => FieldTerm { text: term.to_owned(), only_on: None },
        };
        self.field_terms.push(native);
        Ok(())
    }

    /// A term of the label selector as members should see it. `None` for a term that picks members.
    fn native_label_term(&mut self, term: &str, fleet: &Fleet) -> Result<Option<String>, ApiError> {
        if label_key(term) == CLUSTER_KEY {
            let unreadable =
                || ApiError::bad_request(format!("select on {CLUSTER_KEY} with =, !=, in (...) or notin (...)"));
            self.by_label.extend([label_expression(term).ok_or_else(unreadable)?]);
            return Ok(None);
        }
        // `kubectl describe service web@east` looks for the label value `web@east`, which no real label can have.
        Ok(Some(match Comparison::parse(term) {
            Some(Comparison { key, equal: true, value }) => {
                format!("{key}={}", self.take_member(value.trim(), fleet)?.0)
            }
            _ => term.to_owned(),
        }))
    }

    /// Whether the request is for `member`, if that is in the view.
    pub fn selects(&self, member: &Member) -> bool {
        self.member.as_ref().is_none_or(|name| *name == member.name)
            && (self.by_label.selects_all()
                || self.by_label.matches(&[(CLUSTER_KEY.into(), member.name.clone())].into()))
    }

    /// The members of `view` that the request is for.
    pub fn select(&self, view: &View) -> Vec<ViewMember> {
        let mut selected = Vec::new();
        for member in view.members.iter().filter(|member| self.selects(member)) {
            match view.confined.get(&member.name) {
                Some(granted) if self.spans_namespaces => {
                    let query = self.resource.is_namespaces().then(|| self.query_for(&member.name));
                    let wanted = granted
                        .iter()
                        .filter(|name| query.as_ref().is_none_or(|query| namespaces::selects_name(query, name)));
                    selected.extend(wanted.map(|name| ViewMember { namespace: Some(name.clone()), ..member.clone() }));
                }
                Some(granted) if self.resource.authorized_in().is_some_and(|name| !granted.contains(name)) => {}
                _ => selected.push(member.clone()),
            }
        }
        let names_members =
            || self.member.is_some() || !self.by_label.matches(&[(CLUSTER_KEY.into(), String::new())].into());
        if !view.on_request.is_empty() && names_members() {
            selected.extend(view.on_request.iter().filter(|member| self.selects(member)).cloned());
            selected.sort_by(|a, b| a.order().cmp(&b.order()));
        }
        selected
    }

    /// What `member` is asked for. Read in one namespace, the collection of Namespaces is that one object.
    pub fn resource_on(&self, member: &ViewMember) -> Resource {
        let resource = self.resource.clone();
        match member.namespace.clone() {
            None => resource,
            name if resource.is_namespaces() => Resource { name, ..resource },
            namespace => Resource { namespace, ..resource },
        }
    }

    /// The query to send to `member`.
    pub fn query_for(&self, member: &str) -> Query {
        let applies = self.field_terms.iter().filter(|term| term.only_on.as_ref().is_none_or(|only| only == member));
        let mut query = self.query.clone();
        query.set("fieldSelector", &applies.map(|term| term.text.as_str()).collect::<Vec<_>>().join(","));
        query
    }
}

pub fn two_members(one: &str, other: &str) -> ApiError {
    ApiError::bad_request(format!("the request names two members, {one} and {other}; name one"))
}

fn has_port(resource: &Resource) -> bool {
    resource.is_proxied() && resource.group.is_empty()
}

/// Checks that a native name is still a safe path segment: without its member, `..@east` would be a dot segment.
fn segment(native: &str) -> Result<String, ApiError> {
    decode_segment(&native.replace('%', "%25")).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{members::fleet_of, net::kube_http::ApiRequest};

    fn resolve(target: &str) -> Result<String, u16> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let api = ApiRequest::parse(&http::Method::GET, &format!("/api/v1/{path}"), query).unwrap();
        let fleet = std::sync::Arc::new(fleet_of(&["east", "west"]));
        let address = Address::resolve(&api.resource.unwrap(), api.verb, &api.query, &fleet)
            .map_err(|error| error.code.as_u16())?;
        let view = View::of_all(fleet, Default::default());
        let on = |member: ViewMember| {
            let query = address.query_for(&member.name);
            let path = address.resource.path().replace("/api/v1/", "");
            format!("{}: {path} [{}] [{}]", member.name, query.get("fieldSelector"), query.get("labelSelector"))
        };
        Ok(address.select(&view).into_iter().map(on).collect::<Vec<_>>().join("; "))
    }

    #[test]
    fn members_see_native_names() {
        for (target, expected) in [
            ("nodes/n@east", "east: nodes/n [] []"),
            ("nodes/a@west@east", "east: nodes/a@west [] []"),
            ("nodes/a@corp", "east: nodes/a@corp [] []; west: nodes/a@corp [] []"),
            ("namespaces/n@west/pods/p@west/log", "west: namespaces/n/pods/p/log [] []"),
            ("nodes/https:n@east:10250/proxy/x", "east: nodes/https:n:10250/proxy/x [] []"),
            ("nodes/n:80@east/proxy", "east: nodes/n:80/proxy [] []"),
            ("watch/nodes/n@east", "east: nodes [metadata.name=n] []"),
            (
                "events?fieldSelector=involvedObject.name==p@west,type=a@east",
                "west: events [involvedObject.name=p,type=a@east] []",
            ),
            ("pods?fieldSelector=metadata.name!=p@west", "east: pods [] []; west: pods [metadata.name!=p] []"),
            ("pods?labelSelector=a in (b,c),flagship.dev/cluster notin (east)", "west: pods [] [a in (b,c)]"),
            ("pods?labelSelector=service=web@east", "east: pods [] [service=web]"),
            ("pods?labelSelector=flagship.dev/cluster=north", ""),
        ] {
            assert_eq!(resolve(target).as_deref(), Ok(expected), "{target}");
        }
    }

    #[test]
    fn contradictions_and_hidden_dot_segments_are_refused() {
        for target in [
            "namespaces/n@east/pods/p@west",
            "namespaces/..@east/pods",
            "nodes/.@east",
            "namespaces/n@wset/pods",
            "pods?labelSelector=flagship.dev/cluster>1",
        ] {
            assert_eq!(resolve(target), Err(400), "{target}");
        }
    }
}
