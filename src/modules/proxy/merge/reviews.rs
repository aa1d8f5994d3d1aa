//! `kubectl auth can-i` and `auth whoami` for a view.

use std::sync::Arc;

use http::{Method, StatusCode, header};
use serde_json::{Value, json};

use super::{
    Merge,
    document::{Document, Field},
    fanout::{Answer, gather},
};
use crate::{
    members::Member,
    modules::proxy::{
        audit::name_list,
        call::{JSON, Payload},
    },
    net::kube_http::{ApiError, Response, reply},
};

const ACCESS_NAMES: [Field; 2] =
    [Field("/spec/resourceAttributes/namespace", &[2, 1, 1]), Field("/spec/resourceAttributes/name", &[2, 1, 7])];
const RULES_NAMES: [Field; 1] = [Field("/spec/namespace", &[2, 1])];

pub async fn answer(mut merge: Merge, payload: Payload) -> Result<Response, ApiError> {
    merge.accept()?;
    let mut document = Document::read(&merge.call.head.headers, payload.body).await?;
    let (names, combine): (&[Field], Combine) = match merge.address.resource.plural.as_str() {
        "selfsubjectaccessreviews" => (&ACCESS_NAMES, any_allows),
        "selfsubjectrulesreviews" => (&RULES_NAMES, all_rules),
        _ => (&[], first_identity),
    };
    for field in names {
        if let (native, true) = merge.address.take_member(&document.get(field)?, &merge.view.fleet)? {
            document.set(field, native)?;
        }
    }

    let (call, body) = (&merge.call, document.to_bytes());
    let ask = async |member: Arc<Member>, _| {
        let mut request = call.composed(&member, Method::POST, merge.address.resource.path(), &JSON)?;
        request
            .headers_mut()
            .insert(header::CONTENT_TYPE, call.head.headers.get(header::CONTENT_TYPE).cloned().unwrap_or(JSON));
        *request.body_mut() = body.clone().into();
        call.fetch_object(&member, request).await
    };
    let gathered = gather(call, &merge.members(), ask).await;
    gathered.settle(call, merge.view.on_member_failure)?;
    let first = gathered.answers.first().ok_or_else(|| ApiError::not_found("no member of this view is selected"))?;

    let (mut review, (status, warning)) =
        (first.value.clone(), combine(&gathered.answers, gathered.left_out().next().is_some()));
    review["status"] = status;
    warning.into_iter().for_each(|warning| call.notes.warn(&warning));
    let mut response = reply("application/json", review.to_string());
    *response.status_mut() = StatusCode::CREATED;
    Ok(response)
}

/// From at least one answer, and whether a member is missing, to a status and perhaps a warning.
type Combine = fn(&[Answer<Value>], bool) -> (Value, Option<String>);

fn names_where(answers: &[Answer<Value>], holds: impl Fn(&Value) -> bool) -> String {
    name_list(answers.iter().filter(|answer| holds(&answer.value["status"])).map(|answer| &answer.member.name), ", ")
}

fn any_allows(answers: &[Answer<Value>], _: bool) -> (Value, Option<String>) {
    let (allowing, refusing) =
        (names_where(answers, |it| it["allowed"] == true), names_where(answers, |it| it["allowed"] != true));
    if allowing.is_empty() {
        return (json!({"allowed": false}), None);
    }
    // kubectl shows a reason only beside a "no".
    let warning = (!refusing.is_empty()).then(|| format!("allowed only on {allowing}"));
    (json!({"allowed": true, "reason": format!("allowed on {allowing}")}), warning)
}

fn all_rules(answers: &[Answer<Value>], is_partial: bool) -> (Value, Option<String>) {
    let union = |key: &str| {
        let mut seen = std::collections::HashSet::new();
        let rules = answers.iter().filter_map(|answer| answer.value["status"][key].as_array()).flatten();
        rules.filter(|&rule| seen.insert(rule)).cloned().collect::<Value>()
    };
    let incomplete = is_partial || answers.iter().any(|answer| answer.value["status"]["incomplete"] == true);
    (
        json!({"resourceRules": union("resourceRules"), "nonResourceRules": union("nonResourceRules"), "incomplete": incomplete}),
        None,
    )
}

fn first_identity(answers: &[Answer<Value>], _: bool) -> (Value, Option<String>) {
    let Answer { member, value, .. } = &answers[0];
    let who = |status: &Value| (status["userInfo"]["username"].clone(), status["userInfo"]["groups"].clone());
    let others = names_where(answers, |status| who(status) != who(&value["status"]));
    let warning = (!others.is_empty()).then(|| format!("this is who {} sees; it differs on {others}", member.name));
    (value["status"].clone(), warning)
}
