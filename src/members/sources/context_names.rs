//! Readable, unique member names for kubeconfig contexts.

use std::collections::{HashMap, HashSet};

use aws_lc_rs::digest::{SHA256, digest};

/// The member name of a context.
#[derive(Clone)]
pub struct MemberName {
    pub name: String,
    /// The name that the general rule gives, if a rule for its kind of context gives a better one. Both work.
    pub alias: Option<String>,
}

/// Gives each of the distinct `contexts` the shortest of its candidate names that no other context needs and that is
/// not `reserved`. A context whose own name is usable keeps it. Of one OpenShift cluster's contexts, the first gets the
/// cluster's name.
pub fn member_names(contexts: &[&str], reserved: &[&str]) -> Vec<MemberName> {
    let general: Vec<_> =
        contexts.iter().map(|&context| (context, candidates(context, &general_parts(context)))).collect();
    let general = assign(general, &reserved.iter().copied().collect());

    let mut clusters = HashSet::new();
    let special = contexts.iter().filter_map(|&context| {
        let mut names = candidates(context, &special_parts(context)?);
        if openshift(context).is_some_and(|[_, server, _]| !clusters.insert(server)) && names.len() > 1 {
            names.remove(0);
        }
        Some((context, names))
    });
    let mut special =
        assign(special.collect(), &general.values().map(String::as_str).chain(reserved.iter().copied()).collect());
    let name_of = |context: &&str| match special.remove(*context) {
        Some(name) => MemberName { alias: Some(general[context].clone()).filter(|alias| *alias != name), name },
        None => MemberName { name: general[context].clone(), alias: None },
    };
    contexts.iter().map(name_of).collect()
}

/// Chooses one of each context's candidates.
fn assign<'a>(mut remaining: Vec<(&'a str, Vec<String>)>, reserved: &HashSet<&str>) -> HashMap<&'a str, String> {
    loop {
        let mut claims = HashMap::<String, usize>::new();
        for (_, candidates) in &remaining {
            *claims.entry(candidates[0].clone()).or_default() += 1;
        }
        let mut is_settled = true;
        for (context, candidates) in &mut remaining {
            let name = &candidates[0];
            let must_yield = reserved.contains(name.as_str()) || (claims[name] > 1 && name != context);
            if must_yield && candidates.len() > 1 {
                candidates.remove(0);
                is_settled = false;
            }
        }
        if is_settled {
            return remaining
                .into_iter()
                .map(|(context, mut candidates)| (context, candidates.swap_remove(0)))
                .collect();
        }
    }
}

/// The cluster's own name, and then whatever tells clusters of that name apart.
fn general_parts(context: &str) -> Vec<&str> {
    match (&context.split(':').collect::<Vec<_>>()[..], &context.split('_').collect::<Vec<_>>()[..]) {
        (&["arn", _, "eks", region, account, cluster], _) => {
            vec![cluster.trim_start_matches("cluster/"), region, account]
        }
        (_, &["gke", project, location, cluster]) => vec![cluster, project, location],
        _ => context.rsplitn(2, '@').collect(),
    }
}

/// The same, for the contexts that oc, eksctl and GKE's Connect gateway write.
fn special_parts(context: &str) -> Option<Vec<&str>> {
    if let Some([namespace, server, user]) = openshift(context) {
        let (host, _) = server.rsplit_once(':')?;
        return Some(vec![host.strip_prefix("api-").unwrap_or(host), namespace, user]);
    }
    if let Some((user, host)) = context.strip_suffix(".eksctl.io").and_then(|rest| rest.rsplit_once('@')) {
        let (cluster, region) = host.split_once('.')?;
        return Some(vec![cluster, region, user]);
    }
    match context.split('_').collect::<Vec<_>>()[..] {
        ["connectgateway", project, location, cluster] => Some(vec![cluster, project, location]),
        _ => None,
    }
}

/// The parts of `NAMESPACE/HOST:PORT/USER`.
fn openshift(context: &str) -> Option<[&str; 3]> {
    let parts: [&str; 3] = context.splitn(3, '/').collect::<Vec<_>>().try_into().ok()?;
    parts[1].rsplit_once(':')?.1.parse::<u16>().is_ok().then_some(parts)
}

/// From the most readable to one that is sure to be unique.
fn candidates(context: &str, parts: &[&str]) -> Vec<String> {
    let mut names: Vec<String> = (1..=parts.len()).map(|count| slug(&parts[..count].join("-"), 63)).collect();
    let hash: String =
        digest(&SHA256, context.as_bytes()).as_ref()[..4].iter().map(|byte| format!("{byte:02x}")).collect();
    names.push(slug(&format!("{}-{hash}", slug(parts[0], 54)), 63));
    if crate::api::is_dns_label(context) {
        names[0] = context.to_owned();
    }
    names.retain(|name| !name.is_empty());
    names
}

fn slug(text: &str, longest: usize) -> String {
    let words: Vec<&str> =
        text.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let slug = words.join("-").to_ascii_lowercase();
    slug[..slug.len().min(longest)].trim_end_matches('-').to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_as_short_as_their_rivals_allow() {
        let expected = [
            ("arn:aws:eks:eu-west-1:111122223333:cluster/shop", "shop-eu-west-1"),
            ("arn:aws:eks:us-east-1:111122223333:cluster/shop", "shop-us-east-1"),
            ("arn:aws:eks:us-east-1:111122223333:cluster/Billing", "billing"),
            ("gke_acme_europe-west4_search", "search"),
            ("admin@prod", "prod-admin"),
            ("prod", "prod"),
            ("kubernetes-admin@lab.example", "lab-example"),
            ("all", "all-5ef5ef03"),
            ("shop/api-east-example:6443/jo@corp.example", "east-example or corp-example"),
            ("web/api-east-example:6443/kube:admin", "east-example-web or web-api-east-example-6443-kube-admin"),
            ("jo@orders.eu-west-1.eksctl.io", "orders or orders-eu-west-1-eksctl-io"),
            ("connectgateway_acme_global_search", "search-acme or connectgateway-acme-global-search"),
        ];
        let shown = |MemberName { name, alias }| alias.map_or(name.clone(), |alias| format!("{name} or {alias}"));
        let names: Vec<String> = member_names(&expected.map(|pair| pair.0), &["all"]).into_iter().map(shown).collect();
        assert_eq!(names, expected.map(|pair| pair.1));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn names_are_distinct_dns_labels(contexts in prop::collection::hash_set("[aA@_é-]{0,4}|a{60,70}|[ab]?/[ab]?:1/[ab@]{0,2}", 0..12)) {
            let named = member_names(&contexts.iter().map(String::as_str).collect::<Vec<_>>(), &["a"]);
            let distinct = |named: &MemberName| [Some(named.name.clone()), named.alias.clone()].into_iter().flatten().collect::<HashSet<_>>();
            let names: Vec<String> = named.iter().flat_map(distinct).collect();
            prop_assert!(names.iter().all(|name| crate::api::is_dns_label(name) && name != "a"), "{names:?}");
            prop_assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len());
        }
    }
}
