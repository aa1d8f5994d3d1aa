//! `kubectl auth can-i` and `auth whoami` for a view.

mod guarded_rules;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::{Value, json};

use super::{
    Merge,
    document::Document,
    fanout::{Gathered, MemberAnswer, gather, gather_bytes},
};
use crate::{
    modules::proxy::{
        audit::name_list,
        call::{JSON, MAX_DOCUMENT_BYTES, Payload, parse_object, read_reply, tree_bytes},
        guard::{Action, Guard},
        json::FieldPath,
        slot::Slot,
        views::ViewMember,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, Resource, Response, reply},
        memory::Class,
    },
};

const ACCESS_REVIEWS: &str = "selfsubjectaccessreviews";
const RULES_REVIEWS: &str = "selfsubjectrulesreviews";
const MAX_REVIEW_BYTES: usize = 64 << 10;
const NAMESPACE: FieldPath = FieldPath("/spec/resourceAttributes/namespace", &[2, 1, 1]);
const VERB: FieldPath = FieldPath("/spec/resourceAttributes/verb", &[2, 1, 2]);
const GROUP: FieldPath = FieldPath("/spec/resourceAttributes/group", &[2, 1, 3]);
const VERSION: FieldPath = FieldPath("/spec/resourceAttributes/version", &[2, 1, 4]);
const RESOURCE: FieldPath = FieldPath("/spec/resourceAttributes/resource", &[2, 1, 5]);
const SUBRESOURCE: FieldPath = FieldPath("/spec/resourceAttributes/subresource", &[2, 1, 6]);
const NAME: FieldPath = FieldPath("/spec/resourceAttributes/name", &[2, 1, 7]);
const NON_RESOURCE_VERB: FieldPath = FieldPath("/spec/nonResourceAttributes/verb", &[2, 2, 2]);
const RULES_NAMESPACE: FieldPath = FieldPath("/spec/namespace", &[2, 1]);

/// What a review asks about.
#[derive(Default)]
struct Question {
    verb: String,
    /// Its plural is empty unless the review is about a resource.
    resource: Resource,
}

impl Question {
    fn read(document: &Document) -> Result<Self, ApiError> {
        let optional = |field| document.get(field).map(|text| Some(text).filter(|text| !text.is_empty()));
        let resource = Resource {
            group: document.get(&GROUP)?,
            version: document.get(&VERSION)?,
            namespace: optional(&NAMESPACE)?,
            plural: document.get(&RESOURCE)?,
            name: optional(&NAME)?,
            subresource: optional(&SUBRESOURCE)?,
            ..Resource::default()
        };
        let verb = document.get(if resource.plural.is_empty() { &NON_RESOURCE_VERB } else { &VERB })?;
        Ok(Self { verb, resource })
    }

    fn objection(&self, guard: &Guard) -> Option<&'static str> {
        let Resource { group, plural, subresource, .. } = &self.resource;
        if plural.is_empty() {
            return guard.objection_to_verb(&self.verb);
        }
        guard.objection(&Action {
            verb: &self.verb,
            group,
            plural,
            subresource: subresource.as_deref().unwrap_or_default(),
        })
    }

    /// Whether it is about reading a collection. k9s asks about `get` without a name too.
    fn is_about_collection(&self) -> bool {
        let Resource { plural, name, subresource, .. } = &self.resource;
        matches!(&*self.verb, "get" | "list" | "watch")
            && !matches!(&**plural, "" | "*")
            && name.is_none()
            && subresource.is_none()
    }

    /// The review of what the view really asks for in one of its namespaces, which is `resource`.
    fn narrowed(&self, resource: &Resource) -> Bytes {
        let verb = if resource.name.is_some() && self.verb == "list" { "get" } else { &self.verb };
        let attributes = json!({
            "verb": verb, "group": resource.group, "version": resource.version, "resource": resource.plural,
            "namespace": resource.authorized_in(), "name": resource.name,
        });
        json!({"spec": {"resourceAttributes": attributes}}).to_string().into()
    }
}

/// Asks every member for a self-subject review, and combines their answers.
pub async fn answer(mut merge: Merge, payload: Payload) -> Result<Response, ApiError> {
    merge.accept()?;
    let (mut document, _allowance) = Document::read(&merge.call, payload.body, MAX_REVIEW_BYTES).await?;
    let plural = merge.address.resource.plural.clone();
    let (names, combine): (&[FieldPath], Combine) = match plural.as_str() {
        ACCESS_REVIEWS => (&[NAMESPACE, NAME], any_allows),
        RULES_REVIEWS => (&[RULES_NAMESPACE], all_rules),
        _ => (&[], first_identity),
    };
    for field in names {
        if let (native, true) = merge.address.take_member(&document.get(field)?, &merge.view.fleet)? {
            document.set(field, native)?;
        }
    }
    let mut question = Question::default();
    if plural == ACCESS_REVIEWS {
        question = Question::read(&document)?;
        if let Some(why) = question.objection(&merge.view.guard) {
            return Ok(refusal(
                &merge,
                &document,
                &format!("{} lets nobody do that: {why}", merge.call.permission.scope),
            ));
        }
    } else if plural == RULES_REVIEWS {
        question.resource.namespace = Some(document.get(&RULES_NAMESPACE)?).filter(|name| !name.is_empty());
    }

    // The members are those that the request itself would go to.
    let mut asked = merge.address.clone();
    asked.resource = question.resource.clone();
    if question.is_about_collection() {
        // kubectl sends its context's namespace along with every question.
        asked.resource.namespace.take_if(|_| question.resource.is_namespaces());
        asked.spans_namespaces = merge.spans_namespaces(&asked.resource).await?;
    }
    let members = asked.select(&merge.view);
    if members.is_empty() && !merge.view.confined.is_empty() {
        return Ok(refusal(&merge, &document, "your grants do not give you that namespace"));
    }
    let body = document.to_bytes();
    let body_for = |member: &ViewMember| match member.namespace {
        Some(_) => (JSON, question.narrowed(&asked.resource_on(member))),
        None => (merge.call.head.headers.get(header::CONTENT_TYPE).cloned().unwrap_or(JSON), body.clone()),
    };
    let gathered = ask(&merge, &members, body_for).await?;
    let first = gathered.answers.first().ok_or_else(|| ApiError::not_found("no member of this view is selected"))?;

    let (mut status, warning) = combine(&gathered.answers, gathered.left_out().next().is_some());
    if plural == RULES_REVIEWS && merge.view.guard.is_set() {
        guarded_rules::restrict(&mut status, &merge.view.guard);
    }
    if let Some(warning) = warning {
        merge.call.notes.warn(&warning);
    }
    let mut review = if first.member.namespace.is_some() { unanswered(&merge, &document) } else { first.value.clone() };
    review["status"] = status;
    Ok(created(&merge, &review))
}

/// Posts to each of `members` the media type and body that `body_for` gives.
async fn ask(
    merge: &Merge,
    members: &[ViewMember],
    body_for: impl Fn(&ViewMember) -> (HeaderValue, Bytes),
) -> Result<Gathered<Value>, ApiError> {
    let call = &merge.call;
    // The call was admitted for whole members.
    let more = members.len().saturating_sub(merge.members().len());
    let _memory = call.account.reserve(Class::Backlog, gather_bytes(call, more, Slot::SMALL)).await?;
    let ask = async |member: ViewMember, _| {
        let mut request = call.new_request(&member, Method::POST, merge.address.resource.path(), &JSON)?;
        let (media_type, body) = body_for(&member);
        request.headers_mut().insert(header::CONTENT_TYPE, media_type);
        *request.body_mut() = body.into();
        // Only its text is held while it waits for memory.
        let mut allowance = Slot::SMALL.allowance(&call.account);
        let reply = call.fetch(&member, request).await?.into_body();
        let reply = read_reply(reply, MAX_DOCUMENT_BYTES, &mut allowance, 0).await?;
        call.retain(tree_bytes(&reply)?).await?;
        parse_object(&reply)
    };
    let gathered = gather(call, members, ask).await?;
    gathered.enforce_policy(call, merge.policy())?;
    Ok(gathered)
}

/// The caller's review, for an answer that no one member has given.
fn unanswered(merge: &Merge, document: &Document) -> Value {
    let is_about_rules = merge.address.resource.plural == RULES_REVIEWS;
    json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": if is_about_rules { "SelfSubjectRulesReview" } else { "SelfSubjectAccessReview" },
        "metadata": {},
        "spec": document.json().and_then(|review| review.get("spec")).unwrap_or(&json!({})),
    })
}

/// The answer that allows nothing.
fn refusal(merge: &Merge, document: &Document, reason: &str) -> Response {
    let mut review = unanswered(merge, document);
    review["status"] = match merge.address.resource.plural.as_str() {
        RULES_REVIEWS => all_rules(&[], false).0,
        _ => json!({"allowed": false, "denied": true, "reason": reason}),
    };
    created(merge, &review)
}

fn created(merge: &Merge, review: &Value) -> Response {
    let mut response = reply("application/json", guarded(review.to_string(), merge.call.account.clone()));
    *response.status_mut() = StatusCode::CREATED;
    response
}

/// Makes a review's status, and perhaps a warning, from at least one answer and whether a member is missing.
type Combine = fn(&[MemberAnswer<Value>], bool) -> (Value, Option<String>);

fn names_where(answers: &[MemberAnswer<Value>], holds: impl Fn(&Value) -> bool) -> String {
    name_list(
        answers.iter().filter(|answer| holds(&answer.value["status"])).map(|answer| answer.member.to_string()),
        ", ",
    )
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
