//! Making `kubectl auth can-i --list` agree with a view's guard.

use serde_json::{Value, json};

use crate::{
    modules::proxy::guard::{Action, Guard},
    util::json::{elements, elements_mut},
};

const VERBS: [&str; 8] = ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];

/// Takes from the `status` of a rules review what `guard` refuses. No rule can say "all resources but one", so a rule
/// with `*` stays, and the list is marked as incomplete.
pub fn restrict(status: &mut Value, guard: &Guard) {
    let by_verb = Guard { is_read_only: guard.is_read_only, denied: Vec::new() };
    let mut has_wildcard = false;
    let mut rules = Vec::new();
    for rule in elements(status, "resourceRules") {
        for (group, resource) in
            texts(rule, "apiGroups").flat_map(|group| texts(rule, "resources").map(move |name| (group, name)))
        {
            let (plural, subresource) = resource.split_once('/').unwrap_or((resource, ""));
            has_wildcard |= plural == "*";
            let guard = if plural == "*" { &by_verb } else { guard };
            let verbs = allowed(rule, |verb| guard.objection(&Action { verb, group, plural, subresource }).is_none());
            if !verbs.is_empty() {
                rules.push(json!({"apiGroups": [group], "resources": [resource], "resourceNames": rule["resourceNames"], "verbs": verbs}));
            }
        }
    }
    status["resourceRules"] = rules.into();
    for rule in elements_mut(status, "/nonResourceRules").filter(|rule| rule.is_object()) {
        rule["verbs"] = json!(allowed(rule, |verb| guard.objection_to_verb(verb).is_none()));
    }
    if has_wildcard {
        status["incomplete"] = true.into();
        status["evaluationError"] =
            "a * leaves out what the view refuses: proxies, denied resources and, if read-only, shells".into();
    }
}

fn texts<'a>(rule: &'a Value, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    elements(rule, key).filter_map(Value::as_str)
}

/// The verbs of `rule` that pass. A `*` that does not is spelt out.
fn allowed(rule: &Value, passes: impl Fn(&str) -> bool) -> Vec<&str> {
    let spelt_out = |verb| if verb == "*" && !passes(verb) { VERBS.to_vec() } else { vec![verb] };
    texts(rule, "verbs").flat_map(spelt_out).filter(|verb| passes(verb)).collect()
}
