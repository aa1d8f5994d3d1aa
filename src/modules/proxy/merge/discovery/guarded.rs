//! Making discovery agree with a view's guard.
//!
//! A denied resource stays, with no verbs. Programs pass over such a one, and kubectl can still ask for it and show the
//! 403, where it would otherwise claim that there is no such type.

use serde_json::Value;

use crate::{
    modules::proxy::guard::{Action, Guard},
    util::json::elements_mut,
};

/// Edits a list of resources, in its legacy or its aggregated form.
pub fn remove_refused_verbs(document: &mut Value, guard: &Guard) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let group = text(&document["groupVersion"]).split_once('/').map(|(group, _)| group.to_owned()).unwrap_or_default();
    for entry in elements_mut(document, "/resources") {
        let name = text(&entry["name"]);
        let (plural, subresource) = name.split_once('/').unwrap_or((&name, ""));
        restrict(entry, guard, Action { verb: "", group: &group, plural, subresource });
    }
    for item in elements_mut(document, "/items") {
        let group = text(&item["metadata"]["name"]);
        for entry in elements_mut(item, "/versions").flat_map(|version| elements_mut(version, "/resources")) {
            let plural = text(&entry["resource"]);
            let action = Action { verb: "", group: &group, plural: &plural, subresource: "" };
            for below in elements_mut(entry, "/subresources") {
                let subresource = text(&below["subresource"]);
                restrict(below, guard, Action { subresource: &subresource, ..action });
            }
            restrict(entry, guard, action);
        }
    }
}

fn restrict(entry: &mut Value, guard: &Guard, action: Action<'_>) {
    let Some(verbs) = entry.get_mut("verbs").and_then(Value::as_array_mut) else { return };
    verbs.retain(|verb| guard.objection(&Action { verb: verb.as_str().unwrap_or_default(), ..action }).is_none());
    // `kubectl get all` asks for a category's resources whatever their verbs.
    if verbs.is_empty()
        && let Some(fields) = entry.as_object_mut()
    {
        fields.remove("categories");
    }
}
