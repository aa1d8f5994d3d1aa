//! Finding the one member that has an object.

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::json;

use super::{
    Merge,
    fanout::{Gathered, MemberAnswer, ask_member, explain, gather, retry_after},
};
use crate::{
    api::QUALIFIED_VIEW,
    modules::proxy::{
        call::{from_member, read_reply},
        json::MAX_OBJECT_BYTES,
        slot::Slot,
        views::ViewMember,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, Resource, StatusCause, Verb},
    },
    util::text::first_few,
};

const METADATA_ONLY: HeaderValue =
    HeaderValue::from_static("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json");

/// The member that the caller named, or else the only one that has the object. Searching changes nothing.
pub async fn find_owner(merge: &Merge) -> Result<MemberAnswer<()>, ApiError> {
    let call = &merge.call;
    let members = merge.members();
    if let Some(name) = &merge.address.member {
        let member =
            members.first().ok_or_else(|| ApiError::not_found(format!("member {name:?} is not in this view")))?;
        // The 404 of a member that has the kind at another version would pass for a deletion.
        if merge.tool.is_gate()
            && let Err(error) = metadata(merge, member).await
            && error.cause == Some(StatusCause::OtherApiVersion)
        {
            return Err(from_member(member)(ApiError::unavailable(error.message)));
        }
        return ask_member(call, member, |_| async { Ok(()) }).await.map_err(from_member(member));
    }

    let object = merge.address.object();
    let name = object.name.as_deref().unwrap_or_default();
    let gathered = gather(call, &members, |member, _| async move { metadata(merge, &member).await.map(drop) }).await?;
    if gathered.answers.len() > 1 {
        call.notes.served_by(gathered.answers.iter().map(|answer| answer.member.name.as_str()));
        return Err(ambiguous_name(&object, name, gathered.answers.iter().map(|answer| &answer.member)));
    }
    let unanswered: Vec<_> =
        gathered.left_out().filter(|failure| failure.error.code != StatusCode::FORBIDDEN).collect();
    let unknown = |what: &str| {
        ApiError::unavailable(format!("{what}; address one as {name}@MEMBER: {}", explain(&unanswered)))
            .with_retry_after(retry_after(&unanswered))
    };
    if call.permission.verb != Verb::Get && !unanswered.is_empty() {
        return Err(unknown(
            "nothing was changed, because a member that did not answer might have an object of the same name",
        ));
    }
    // "Not here" is an answer too, so the others being out makes this a partial reply rather than no reply.
    if let Some(absent) = absence(&gathered) {
        gathered.allow_partial(call, merge.policy())?;
        return Err(match merge.address.unknown_member() {
            _ if !unanswered.is_empty() => unknown("a member that did not answer might have the object"),
            Some(member) => {
                ApiError { message: format!("{absent}, and there is no member {member:?}"), ..absent.clone() }
            }
            None if is_server_side_apply(merge) => needs_a_member(merge, "create"),
            None => absent.clone(),
        });
    }
    gathered.enforce_policy(call, merge.policy())?;
    let owner = gathered.answers.into_iter().next().ok_or_else(|| ApiError::not_found("this view has no members"))?;
    if !call.api.is_long_running() && (call.api.verb != Verb::Get || merge.tool.applies()) {
        call.notes.warn(&format!(
            "{} {name:?} is on member {}, and no other is changed; `flagship each` runs a command on every member",
            object.qualified_plural(),
            owner.member.name
        ));
    }
    Ok(owner)
}

/// The best of the members' 404s, if none has the object.
fn absence(gathered: &Gathered<()>) -> Option<&ApiError> {
    let errors = gathered.failures.iter().map(|failure| &failure.error);
    let absent = errors.filter(|error| error.code == StatusCode::NOT_FOUND && gathered.answers.is_empty());
    // A member that has the type describes the object; one that lacks it only says that the path is unknown.
    absent.max_by_key(|error| error.details.as_ref().is_some_and(|details| details.get("name").is_some()))
}

fn is_server_side_apply(merge: &Merge) -> bool {
    let content_type = merge.call.head.headers.get(header::CONTENT_TYPE);
    merge.call.api.verb == Verb::Patch
        && merge.address.resource.subresource.is_none()
        && content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/apply-patch"))
}

/// Reads the object's metadata from one member.
pub async fn metadata(merge: &Merge, member: &ViewMember) -> Result<Bytes, ApiError> {
    let request = merge.call.new_request(member, Method::GET, merge.address.object().path(), &METADATA_ONLY)?;
    let response = merge.call.fetch(member, request).await?;
    let mut allowance = Slot::SMALL.allowance(&merge.call.account);
    let body = read_reply(response.into_body(), MAX_OBJECT_BYTES, &mut allowance, 0).await?;
    Ok(guarded(body, allowance))
}

/// The refusal of a write that no object leads to a member.
pub fn needs_a_member(merge: &Merge, action: &str) -> ApiError {
    let members = merge.members();
    ApiError::method_not_allowed(format!(
        "a view cannot choose the member to {action} on; use /clusters/{}{}, or write the name or namespace as \
         NAME@MEMBER (members: {}), or reach them all with `flagship each`",
        if let [only] = members.as_slice() { &only.name } else { "NAME" },
        merge.call.api.path,
        first_few(members.iter().map(|member| &member.name), ", "),
    ))
}

/// The 409 for a name that several members have.
fn ambiguous_name<'a>(
    resource: &Resource,
    name: &str,
    members: impl ExactSizeIterator<Item = &'a ViewMember>,
) -> ApiError {
    let count = members.len();
    let examples: Vec<String> = members.take(2).map(|member| format!("{name}@{}", member.name)).collect();
    let message = format!(
        "{} {name:?} exists on {count} members; name one of them as {}, list them with \
         `--field-selector metadata.name={name}`, or use a Qualified view such as {QUALIFIED_VIEW}, or `flagship each`",
        resource.qualified_plural(),
        examples.join(" or "),
    );
    ApiError::conflict(message).with_details(json!({"name": name, "group": resource.group, "kind": resource.plural}))
}
