//! Grouping the members by what one object is like on each.

use std::{cmp::Reverse, collections::BTreeSet};

use serde::Serialize;
use serde_json::Value;

use super::fields::{Fields, ORDER};

/// The fields of a Secret that may be shown. Annotations are not among them, since tools keep whole manifests there.
const PUBLIC_IN_SECRETS: [&str; 5] =
    ["type", "immutable", "metadata.labels", "metadata.ownerReferences", "metadata.finalizers"];

/// The distinct contents of one object, each with the members that have it.
#[derive(Default)]
pub struct Variants(Vec<(Fields, Vec<String>)>);

/// How one object differs.
#[derive(Serialize)]
pub struct Comparison {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub name: String,
    /// The largest first. The others' differences are from that one.
    pub groups: Vec<Group>,
    /// The members that lack the object.
    pub missing: Vec<String>,
}

/// Members on which an object is alike.
#[derive(Serialize)]
pub struct Group {
    pub members: Vec<String>,
    pub differences: Vec<Difference>,
}

#[derive(Serialize)]
pub struct Difference {
    pub field: String,
    /// `None` where the field is not set.
    pub value: Option<Value>,
    /// The value in the largest group.
    pub usual: Option<Value>,
    /// Whether the values are a Secret's, and have been replaced.
    pub hidden: bool,
}

impl Comparison {
    pub fn is_alike(&self) -> bool {
        self.groups.len() == 1 && self.missing.is_empty()
    }
}

impl Variants {
    pub fn add(&mut self, member: &str, fields: Fields) {
        match self.0.iter_mut().find(|(known, _)| *known == fields) {
            Some((_, members)) => members.push(member.to_owned()),
            None => self.0.push((fields, vec![member.to_owned()])),
        }
    }

    /// Compares the variants. `members` are all that were read.
    pub fn compare(mut self, (namespace, name): (String, String), members: &[&str], is_secret: bool) -> Comparison {
        self.0.sort_by_key(|(_, members)| Reverse(members.len()));
        let holders: BTreeSet<&str> = self.0.iter().flat_map(|(_, members)| members).map(String::as_str).collect();
        let missing =
            members.iter().filter(|member| !holders.contains(**member)).map(|&member| member.to_owned()).collect();
        let group = |(fields, members): &(Fields, Vec<String>)| Group {
            members: members.clone(),
            differences: differences(fields, &self.0[0].0, is_secret),
        };
        Comparison { namespace, name, groups: self.0.iter().map(group).collect(), missing }
    }
}

fn differences(own: &Fields, usual: &Fields, is_secret: bool) -> Vec<Difference> {
    let paths: BTreeSet<&String> = own.keys().chain(usual.keys()).collect();
    let difference = |path: &String| {
        let (value, usual) = (own.get(path), usual.get(path));
        // An element that only one has is a difference of its own.
        let is_shown =
            if path.ends_with(ORDER) { shared(value, usual) != shared(usual, value) } else { value != usual };
        let hidden = is_secret && !PUBLIC_IN_SECRETS.iter().any(|public| path.starts_with(public));
        let shown = |value: Option<&Value>| value.map(|value| if hidden { "(hidden)".into() } else { value.clone() });
        is_shown.then(|| Difference { field: path.clone(), value: shown(value), usual: shown(usual), hidden })
    };
    paths.into_iter().filter_map(difference).collect()
}

/// Those elements of `list` that `other` has too.
fn shared<'a>(list: Option<&'a Value>, other: Option<&Value>) -> Vec<&'a Value> {
    let other = other.and_then(Value::as_array);
    let list = list.and_then(Value::as_array).into_iter().flatten();
    list.filter(|element| other.is_some_and(|other| other.contains(element))).collect()
}
