//! `kubectl auth can-i` and `auth whoami` for a view.

use std::sync::Arc;

use http::{Method, StatusCode, header};
use serde_json::{Value, json};

use super::{
    Merge,
    document::Document,
    fanout::{MemberAnswer, gather},
};
use crate::{
    members::Member,
    modules::proxy::{
        audit::name_list,
        call::{JSON, MAX_DOCUMENT_BYTES, Payload, parse_object, read_reply, tree_bytes},
        json::FieldPath,
        slot::Slot,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, Response, reply},
    },
};

const MAX_REVIEW_BYTES: usize = 64 << 10;
const ACCESS_NAMES: [FieldPath; 2] = [
    FieldPath("/spec/resourceAttributes/namespace", &[2, 1, 1]),
    FieldPath("/spec/resourceAttributes/name", &[2, 1, 7]),
];
const RULES_NAMES: [FieldPath; 1] = [FieldPath("/spec/namespace", &[2, 1])];

/// Asks every member for a self-subject review, and combines their answers.
pub async fn answer(mut merge: Merge, payload: Payload) -> Result<Response, ApiError> {
    merge.accept()?;
    let (mut document, _allowance) = Document::read(&merge.call, payload.body, MAX_REVIEW_BYTES).await?;
    let (names, combine): (&[FieldPath], Combine) = match merge.address.resource.plural.as_str() {
        "selfsubjectaccessreviews" => (&ACCESS_NAMES, any_allows),
        "selfsubjectrulesreviews" => (&RULES_NAMES, all_rules),
        _ => (&[], first_identity),
    };
    for field in names {
        if let (native, true) = merge.address.take_member(&document.get(field)?, &merge.view.fleet)? {
            document.set(field, native)?;
        }
    }

    let call = &merge.call;
    let body = document.to_bytes();
    let ask = async |member: Arc<Member>, _| {
        let mut request = call.new_request(&member, Method::POST, merge.address.resource.path(), &JSON)?;
        request
            .headers_mut()
            .insert(header::CONTENT_TYPE, call.head.headers.get(header::CONTENT_TYPE).cloned().unwrap_or(JSON));
        *request.body_mut() = body.clone().into();
        // Only its text is held while it waits for memory.
        let mut allowance = Slot::SMALL.allowance(&call.account);
        let reply = call.fetch(&member, request).await?.into_body();
        let reply = read_reply(reply, MAX_DOCUMENT_BYTES, &mut allowance, 0).await?;
        call.retain(tree_bytes(&reply)?).await?;
        parse_object(&reply)
    };
    let gathered = gather(call, &merge.members(), ask).await?;
    gathered.enforce_policy(call, merge.policy())?;
    let first = gathered.answers.first().ok_or_else(|| ApiError::not_found("no member of this view is selected"))?;

    let is_partial = gathered.left_out().next().is_some();
    let (status, warning) = combine(&gathered.answers, is_partial);
    let mut review = first.value.clone();
    review["status"] = status;
    if let Some(warning) = warning {
        call.notes.warn(&warning);
    }
    let mut response = reply("application/json", guarded(review.to_string(), call.account.clone()));
    *response.status_mut() = StatusCode::CREATED;
    Ok(response)
}

/// Makes a review's status, and perhaps a warning, from at least one answer and whether a member is missing.
type Combine = fn(&[MemberAnswer<Value>], bool) -> (Value, Option<String>);

fn names_where(answers: &[MemberAnswer<Value>], holds: impl Fn(&Value) -> bool) -> String {
    name_list(answers.iter().filter(|answer| holds(&answer.value["status"])).map(|answer| &answer.member.name), ", ")
}

fn any_allows(answers: &[MemberAnswer<Value>], _: bool) -> (Value, Option<String>) {
    let allowing = names_where(answers, |status| status["allowed"] == true);
    let refusing = names_where(answers, |status| status["allowed"] != true);
    if allowing.is_empty() {
        return (json!({"allowed": false}), None);
    }
    // kubectl shows a reason only beside a "no".
    let warning = (!refusing.is_empty()).then(|| format!("allowed only on {allowing}"));
    (json!({"allowed": true, "reason": format!("allowed on {allowing}")}), warning)
}

fn all_rules(answers: &[MemberAnswer<Value>], is_partial: bool) -> (Value, Option<String>) {
    let union = |key: &str| {
        let mut seen = std::collections::HashSet::new();
        let rules = answers.iter().filter_map(|answer| answer.value["status"][key].as_array()).flatten();
        rules.filter(|&rule| seen.insert(rule)).cloned().collect::<Value>()
    };
    let incomplete = is_partial || answers.iter().any(|answer| answer.value["status"]["incomplete"] == true);
    let status = json!({
        "resourceRules": union("resourceRules"),
        "nonResourceRules": union("nonResourceRules"),
        "incomplete": incomplete,
    });
    (status, None)
}

fn first_identity(answers: &[MemberAnswer<Value>], _: bool) -> (Value, Option<String>) {
    let MemberAnswer { member, value, .. } = &answers[0];
    let who = |status: &Value| (status["userInfo"]["username"].clone(), status["userInfo"]["groups"].clone());
    let others = names_where(answers, |status| who(status) != who(&value["status"]));
    let warning = (!others.is_empty()).then(|| format!("this is who {} sees; it differs on {others}", member.name));
    (value["status"].clone(), warning)
}
