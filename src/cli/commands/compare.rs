//! `flagship compare`: where objects differ between the members of a view.

mod fields;
mod kinds;
mod variants;

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, stream};
use http::StatusCode;
use serde::Serialize;
use serde_json::Value;

use self::variants::Variants;
pub use self::variants::{Comparison, Difference, Group};
use super::{
    ContextClient,
    contexts::ProxyRoute,
    proxy_client::{ProxyClient, ReadError},
};
use crate::{
    api::{COMPARE_AGENT, keys::CLUSTER_KEY},
    k8s::kubeconfig::files::read_kubeconfig,
    net::kube_http::{Query, Resource},
    util::selector::{label_key, label_terms},
};

const MAX_CONCURRENT_READS: usize = 16;

/// What the user asks of `compare`.
pub struct CompareOptions<'a> {
    pub kubeconfig: Option<&'a Path>,
    pub context: Option<&'a str>,
    /// `KIND` or `KIND/NAME`.
    pub subject: &'a str,
    pub namespace: Option<&'a str>,
    pub all_namespaces: bool,
    pub selector: &'a str,
}

#[derive(Serialize)]
pub struct CompareReport {
    pub resource: String,
    pub objects: Vec<Comparison>,
    /// The members that could not be read, and why.
    pub unreadable: BTreeMap<String, String>,
}

pub async fn run(options: &CompareOptions<'_>) -> anyhow::Result<CompareReport> {
    let context = ContextClient::open(&read_kubeconfig(options.kubeconfig)?, options.context).await?;
    let Some((route, scope)) = ProxyRoute::of_view(&context.endpoint) else {
        bail!(
            "the context {:?} is not a view; use `all` from `flagship kubeconfig`, or `flagship local -- flagship compare ...`",
            context.context
        );
    };
    let proxy = ProxyClient::new(route, context.user, COMPARE_AGENT).await?;
    let of_members: Vec<&str> =
        label_terms(options.selector).into_iter().filter(|term| label_key(term) == CLUSTER_KEY).collect();
    let members = proxy
        .members(&scope, &of_members.join(","))
        .await
        .with_context(|| format!("cannot list the members of /{scope}"))?;
    ensure!(!members.is_empty(), "no member of /{scope} is selected");

    let (kind, name) =
        options.subject.split_once('/').map_or((options.subject, None), |(kind, name)| (kind, Some(name)));
    ensure!(name != Some(""), "name the object after the slash");
    let named_member =
        name.and_then(|name| name.rsplit_once('@')).filter(|(_, suffix)| members.iter().any(|member| member == suffix));
    ensure!(named_member.is_none(), "the name is one member's; leave out @MEMBER");
    let found = kinds::find(&proxy, &scope, kind).await?;
    let has_namespace = found.is_namespaced && !options.all_namespaces;
    ensure!(name.is_none() || !options.all_namespaces, "one object has one namespace; leave out the name or -A");
    ensure!(name.is_none() || label_terms(options.selector) == of_members, "leave out the name or the selector");
    let namespace = options.namespace.or(context.namespace.as_deref()).unwrap_or("default");
    ensure!(!has_namespace || !namespace.contains('@'), "{namespace:?} is one member's; give -n a plain namespace");
    let resource = Resource {
        namespace: has_namespace.then(|| namespace.to_owned()),
        name: name.map(str::to_owned),
        ..found.resource
    };

    let read = async |member| (member, read_member(&proxy, &scope, &resource, options.selector, member).await);
    let mut replies = stream::iter(&members).map(String::as_str).map(read).buffered(MAX_CONCURRENT_READS);
    let mut objects = BTreeMap::<(String, String), Variants>::new();
    let mut unreadable = BTreeMap::new();
    while let Some((member, reply)) = replies.next().await {
        for object in reply.map_err(|error| unreadable.insert(member.to_owned(), error.to_string())).unwrap_or_default()
        {
            let text = |key: &str| object["metadata"][key].as_str().unwrap_or_default().to_owned();
            let key = (text("namespace"), text("name"));
            objects.entry(key).or_default().add(member, fields::of(&resource, object));
        }
    }
    // Nothing at all is more likely a misspelling than a fleet that agrees.
    if objects.is_empty() && unreadable.is_empty() {
        let name = name.map(|name| format!(" {name:?}")).unwrap_or_default();
        let place = resource.namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
        bail!("no member has {}{name}{place}", resource.qualified_plural());
    }
    let read: Vec<&str> =
        members.iter().filter(|member| !unreadable.contains_key(*member)).map(String::as_str).collect();
    let is_secret = resource.qualified_plural() == "secrets";
    let objects = objects.into_iter().map(|(key, variants)| variants.compare(key, &read, is_secret)).collect();
    Ok(CompareReport { resource: resource.qualified_plural(), objects, unreadable })
}

/// One member's objects. Asking for each member alone tells for certain which one has not answered.
async fn read_member(
    proxy: &ProxyClient,
    scope: &str,
    resource: &Resource,
    selector: &str,
    member: &str,
) -> Result<Vec<Value>, ReadError> {
    let mut query = Query::default();
    query.set("labelSelector", &super::contexts::both(&format!("{CLUSTER_KEY}={member}"), selector));
    match proxy.get(scope, &format!("{}{query}", resource.path()), "application/json").await {
        Ok(object) if resource.name.is_some() => Ok(vec![object]),
        Ok(mut list) => Ok(serde_json::from_value(list["items"].take()).unwrap_or_default()),
        // A member that has the kind at another version may well have the objects.
        Err(error) if error.has_code(StatusCode::NOT_FOUND) && error.status["details"]["causes"].is_null() => {
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}
