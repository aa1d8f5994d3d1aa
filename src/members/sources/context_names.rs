//! Readable, unique member names for kubeconfig contexts.

use std::collections::HashMap;

use aws_lc_rs::digest::{SHA256, digest};

/// Gives each of the distinct `contexts` the shortest of its candidate names that no other context needs and that is
/// not `reserved`. A context whose own name is usable keeps it.
pub fn member_names(contexts: &[&str], reserved: &[&str]) -> Vec<String> {
    let mut remaining: Vec<Vec<String>> = contexts.iter().map(|context| candidates(context)).collect();
    loop {
        let names: Vec<String> = remaining.iter().map(|candidates| candidates[0].clone()).collect();
        let mut claims = HashMap::<&str, usize>::new();
        for name in &names {
            *claims.entry(name).or_default() += 1;
        }
        let mut is_settled = true;
        for ((name, context), candidates) in names.iter().zip(contexts).zip(&mut remaining) {
            let must_yield = reserved.contains(&name.as_str()) || (claims[name.as_str()] > 1 && name != context);
            if must_yield && candidates.len() > 1 {
                candidates.remove(0);
                is_settled = false;
            }
        }
        if is_settled {
            return names;
        }
    }
}

/// From the most readable to one that is sure to be unique.
fn candidates(context: &str) -> Vec<String> {
    // The cluster's own name, and then whatever tells clusters of that name apart.
    let parts = match (&context.split(':').collect::<Vec<_>>()[..], &context.split('_').collect::<Vec<_>>()[..]) {
        (&["arn", _, "eks", region, account, cluster], _) => {
            vec![cluster.trim_start_matches("cluster/"), region, account]
        }
        (_, &["gke", project, location, cluster]) => vec![cluster, project, location],
        _ => context.rsplitn(2, '@').collect(),
    };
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
    use std::collections::HashSet;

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
        ];
        assert_eq!(member_names(&expected.map(|pair| pair.0), &["all"]), expected.map(|pair| pair.1));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn names_are_distinct_dns_labels(contexts in prop::collection::hash_set("[aA@_é-]{0,4}|a{60,70}", 0..12)) {
            let names = member_names(&contexts.iter().map(String::as_str).collect::<Vec<_>>(), &["a"]);
            prop_assert!(names.iter().all(|name| crate::api::is_dns_label(name) && name != "a"), "{names:?}");
            prop_assert_eq!(names.iter().collect::<HashSet<_>>().len(), contexts.len());
        }
    }
}
