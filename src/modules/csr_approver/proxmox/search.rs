//! Which guest a node is. No I/O happens here.
//!
//! Only ids are unique. A guest that is new, hidden by an ACL or on a host that is down looks like none at all, so no
//! failure here is a mismatch.

use serde_json::Value;

use super::guest::Guest;
use crate::{
    modules::csr_approver::{
        claim::canonical,
        rejection::{Rejection, UnknownReason},
    },
    util::text::first_few,
};

/// The guests of one cluster, in a list of resources.
pub struct Search<'a> {
    pub listed: &'a Value,
    /// Empty ones do not narrow the search.
    pub pool: &'a str,
    pub tag: &'a str,
    pub suffixes: &'a [String],
}

impl Search<'_> {
    /// Whether two names are equal, or one is the other in one of the domains. Letter case does not count.
    pub fn is_same_host(&self, first: &str, second: &str) -> bool {
        let (first, second) = (canonical(first), canonical(second));
        let extends = |long: &str, short: &str| {
            let domain = long.strip_prefix(short).and_then(|rest| rest.strip_prefix('.'));
            self.suffixes.iter().any(|suffix| domain == Some(&canonical(suffix.trim_start_matches('.'))))
        };
        first == second || extends(&first, &second) || extends(&second, &first)
    }

    /// The one running guest that is called `name`.
    pub fn find(&self, name: &str) -> Result<Guest, Rejection> {
        let not_found = |message: String| Rejection::unknown(UnknownReason::NodeNotFound, message);
        let namesakes: Vec<&Value> = self.all().filter(|guest| self.is_same_host(name_of(guest), name)).collect();
        let found: Vec<&Value> = namesakes.iter().copied().filter(|guest| self.objection(guest).is_none()).collect();
        match (&found[..], namesakes.iter().find_map(|guest| Some((guest, self.objection(guest)?)))) {
            ([only], _) => {
                Guest::read(only).ok_or_else(|| not_found(format!("Proxmox's entry for {name} is malformed")))
            }
            ([], Some((guest, objection))) => {
                Err(not_found(format!("guest {} is called {name}, but {objection}", id(guest))))
            }
            ([], None) => Err(not_found(self.absence(name))),
            (several, _) => {
                let ids = first_few(several.iter().map(|guest| id(guest)), ", ");
                Err(not_found(format!("the guests {ids} all match {name}; rename all but one, or narrow pool or tag")))
            }
        }
    }

    fn all(&self) -> impl Iterator<Item = &Value> {
        self.listed.as_array().into_iter().flatten()
    }

    /// Why a guest cannot be a node of this cluster.
    fn objection(&self, guest: &Value) -> Option<String> {
        let Self { pool, tag, .. } = *self;
        let has_tag = guest["tags"].as_str().is_some_and(|tags| tags.split([';', ',', ' ']).any(|own| own == tag));
        if !pool.is_empty() && guest["pool"].is_null() {
            Some(format!("shows no pool; put it in {pool}, and give the login Pool.Audit on /pool/{pool}"))
        } else if !pool.is_empty() && guest["pool"] != pool {
            Some(format!("is in another pool than {pool}"))
        } else if !tag.is_empty() && !has_tag {
            Some(format!("lacks the tag {tag}"))
        } else if guest["template"] == 1 {
            Some("is a template".to_owned())
        } else {
            (guest["status"] != "running").then(|| "is not running".to_owned())
        }
    }

    /// Why no guest has this name.
    fn absence(&self, name: &str) -> String {
        let host = |name: &str| canonical(name.split('.').next().unwrap_or_default());
        match self.all().find(|guest| self.objection(guest).is_none() && host(name_of(guest)) == host(name)) {
            Some(guest) => {
                format!("no guest is called {name}; if guest {} is it, add the domain to dns_suffixes", id(guest))
            }
            None if self.all().next().is_none() => "the login sees no guest at all; give it VM.Audit".to_owned(),
            None => format!("none of the guests that the login sees is called {name}"),
        }
    }
}

fn name_of(guest: &Value) -> &str {
    guest["name"].as_str().unwrap_or_default()
}

fn id(guest: &Value) -> String {
    guest["vmid"].as_u64().unwrap_or_default().to_string()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn find(names: &[&str], host: &str, node: &str) -> Option<String> {
        let guest = |(id, name)| json!({"name": name, "status": "running", "type": "qemu", "vmid": id, "node": host});
        let listed = names.iter().enumerate().map(guest).collect();
        let suffixes = ["Lab.example.".to_owned(), ".site".to_owned()];
        Search { listed: &listed, pool: "", tag: "", suffixes: &suffixes }.find(node).ok().map(|guest| guest.path)
    }

    #[test]
    fn a_hosts_name_cannot_change_the_shape_of_the_path() {
        assert_eq!(find(&["web"], "pve-1", "web").unwrap(), "/nodes/pve-1/qemu/0");
        assert_eq!(["", "..", "a/qemu/2"].map(|host| find(&["web"], host, "web")), [None, None, None]);
    }

    #[test]
    fn a_suffix_is_optional_but_never_exchanged_for_another() {
        let guests = ["a.lab.example", "a.site", "b.site", "c.elsewhere"];
        let found = ["a", "a.site", "b", "b.lab.example", "c"]
            .map(|node| Some(find(&guests, "p", node)?.replace("/nodes/p/qemu/", "")));
        assert_eq!(json!(found), json!([null, "1", "2", null, null]));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn one_guest_matches_in_any_case_and_two_never_do(
            guest in "[wW]eb(\\.[lL]ab\\.example)?", twin in "[wW][eE]b", node in "web(\\.lab\\.example)?", other in "web[-a.][a-z]{0,3}",
        ) {
            prop_assume!(other != "web.");
            prop_assert_eq!(find(&[&other, &guest], "p", &node), Some("/nodes/p/qemu/1".to_owned()));
            prop_assert_eq!(find(&[&twin, &guest], "p", &node), None);
        }
    }
}
