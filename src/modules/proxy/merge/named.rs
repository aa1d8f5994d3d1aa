//! Requests about one object: find the member that has it, and pass the request on.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::json;
use tokio::time::timeout;

use super::{
    Merge,
    document::{Document, MAX_BODY_BYTES},
    fanout::{MemberAnswer, ask_member, explain, gather, retry_after},
    list::ListWriter,
    reader::ListReader,
    version::{MemberOrigin, MergedVersion},
    writes,
    writes::Destination,
};
use crate::{
    members::Member,
    modules::proxy::{
        audit::name_list,
        call::{Payload, exchange, from_member, read_reply},
        forward::{REQUEST_TIMEOUT, forward, no_answer},
        json::{Cursor, MAX_OBJECT_BYTES, Splice, Stamp},
        slot::Slot,
    },
    net::{
        body::guarded,
        kube_http::{ApiError, MAX_STATUS_TREE_BYTES, Query, Resource, Response, Verb, accept::JsonAccept, headers},
        memory::Allowance,
    },
    util::tree::parse_json,
};

const METADATA_ONLY: HeaderValue =
    HeaderValue::from_static("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json");

/// Answers a request that goes to exactly one member.
pub async fn answer(mut merge: Merge, payload: Payload) -> Result<Response, ApiError> {
    if merge.call.api.is_long_running() {
        let member = find_owner(&merge).await?.member;
        let resource = &merge.address.resource;
        let query = merge.call.head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        return forward(&merge.call, member, Some(resource), resource.path() + &query, payload).await;
    }

    let accept = merge.accept()?;
    let (document, allowance) = Document::read(&merge.call, payload.body, MAX_BODY_BYTES).await?;
    if merge.address.resource.name.is_none() {
        if merge.call.api.verb == Verb::Create {
            let name = document.get(&writes::NAME)?;
            merge.address.has_qualified_name = merge.address.take_member(&name, &merge.view.fleet)?.1;
        }
        if merge.address.member.is_none() {
            return Err(needs_a_member(&merge));
        }
    }
    let MemberAnswer { member, origin, .. } = find_owner(&merge).await?;
    merge.call.notes.served_by([member.name.as_str()]);
    let relay = async {
        let response = send(&merge, &member, origin, &accept, document, allowance).await?;
        let code = response.status();
        rewrite_reply(&merge, &member, &accept, response).await.map_err(|error| {
            // Clients repeat a request after a 429.
            if error.is_exhausted() && merge.call.api.verb != Verb::Get {
                ApiError::unavailable(format!("the member answered {code}, but its reply was lost: {error}"))
            } else {
                error
            }
        })
    };
    timeout(REQUEST_TIMEOUT, relay).await.unwrap_or_else(|_| Err(from_member(&member)(no_answer(REQUEST_TIMEOUT))))
}

/// The refusal of a write that names neither an object nor a member.
fn needs_a_member(merge: &Merge) -> ApiError {
    let members = merge.members();
    let action = match merge.call.api.verb {
        Verb::DeleteCollection => "delete a collection",
        verb => verb.as_str(),
    };
    ApiError::method_not_allowed(format!(
        "a view cannot choose the member to {action} on; use /clusters/{}{}, or write the name or namespace as \
         NAME@MEMBER (members: {})",
        if let [only] = members.as_slice() { &only.name } else { "NAME" },
        merge.call.api.path,
        name_list(members.iter().map(|member| &member.name), ", "),
    ))
}

/// The member that the caller named, or else the only one that has the object. Searching changes nothing.
async fn find_owner(merge: &Merge) -> Result<MemberAnswer<()>, ApiError> {
    let call = &merge.call;
    let members = merge.members();
    if let Some(name) = &merge.address.member {
        let member =
            members.first().ok_or_else(|| ApiError::not_found(format!("member {name:?} is not in this view")))?;
        return ask_member(call, member, |_| async { Ok(()) }).await.map_err(from_member(member));
    }

    let gathered = gather(call, &members, |member, _| async move { metadata(merge, &member).await.map(drop) }).await?;
    if gathered.answers.len() > 1 {
        call.notes.served_by(gathered.answers.iter().map(|answer| answer.member.name.as_str()));
        return Err(ambiguous_name(&merge.address.resource, gathered.answers.iter().map(|answer| &answer.member)));
    }
    let unanswered: Vec<_> =
        gathered.left_out().filter(|failure| failure.error.code != StatusCode::FORBIDDEN).collect();
    if call.grant.verb != Verb::Get && !unanswered.is_empty() {
        return Err(ApiError::unavailable(format!(
            "nothing was changed, because a member that did not answer might have an object of the same name; \
             address one as {}@MEMBER: {}",
            merge.address.resource.name.as_deref().unwrap_or_default(),
            explain(&unanswered),
        ))
        .with_retry_after(retry_after(&unanswered)));
    }
    // "Not here" is an answer too, so the others being out makes this a partial reply rather than no reply.
    let absent =
        gathered.failures.iter().map(|failure| &failure.error).filter(|error| error.code == StatusCode::NOT_FOUND);
    // A member that has the type describes the object; one that lacks it only says that the path is unknown.
    let absent = absent.max_by_key(|error| error.details.as_ref().is_some_and(|details| details.get("name").is_some()));
    if let Some(absent) = absent.filter(|_| gathered.answers.is_empty()) {
        gathered.allow_partial(call, merge.view.on_member_failure)?;
        return Err(absent.clone());
    }
    gathered.enforce_policy(call, merge.view.on_member_failure)?;
    gathered.answers.into_iter().next().ok_or_else(|| ApiError::not_found("this view has no members"))
}

/// Reads the object's metadata from one member.
async fn metadata(merge: &Merge, member: &Member) -> Result<Bytes, ApiError> {
    let object = Resource { subresource: None, tail: String::new(), ..merge.address.resource.clone() };
    let response =
        merge.call.fetch(member, merge.call.new_request(member, Method::GET, object.path(), &METADATA_ONLY)?).await?;
    let mut allowance = Slot::SMALL.allowance(&merge.call.account);
    let body = read_reply(response.into_body(), MAX_OBJECT_BYTES, &mut allowance, 0).await?;
    Ok(guarded(body, allowance))
}

/// The 409 for a name that several members have.
fn ambiguous_name<'a>(resource: &Resource, members: impl Iterator<Item = &'a Arc<Member>> + Clone) -> ApiError {
    let name = resource.name.as_deref().unwrap_or_default();
    let message = format!(
        "{} {name:?} exists on several members ({}); name one of them as {}",
        resource.qualified_plural(),
        name_list(members.clone().map(|member| &member.name), ", "),
        name_list(members.map(|member| format!("{name}@{}", member.name)), " or "),
    );
    ApiError::conflict(message).with_details(json!({"name": name, "group": resource.group, "kind": resource.plural}))
}

/// Sends the request to `member`, with native names and versions.
async fn send(
    merge: &Merge,
    member: &Member,
    origin: MemberOrigin,
    accept: &JsonAccept,
    mut document: Document,
    mut allowance: Allowance,
) -> Result<Response, ApiError> {
    let call = &merge.call;
    let resource = &merge.address.resource;
    let destination = Destination { member: &member.name, origin, resource };
    destination.translate(call.api.verb, &mut document)?;
    if writes::assumes_annotations(&document)
        && let Ok(current) = metadata(merge, member).await
        && Cursor::new(&current).find(&["metadata", "annotations"])?.is_none()
    {
        writes::create_annotations_first(&mut document);
    }

    let mut query: Query = merge.address.query_for(&member.name);
    if MergedVersion::is_ours(query.get("resourceVersion")) {
        // On a read it means "no older than", which the latest version always is.
        let native = if call.api.verb == Verb::Get {
            String::new()
        } else {
            destination.native_version(query.get("resourceVersion"))?
        };
        query.set("resourceVersion", &native);
    }
    let body = document.to_bytes();
    drop(document);
    allowance.shrink_to(body.len());
    let body = guarded(body, allowance).into();
    let mut request = call.forwarded_request(member, format!("{}{query}", resource.path()), body)?;
    if call.api.method == Method::HEAD {
        *request.method_mut() = Method::GET;
    }
    request.headers_mut().insert(header::ACCEPT, accept.header.clone());
    headers::remove_if(request.headers_mut(), |name| {
        matches!(name, "accept-encoding" | "content-length" | "if-none-match")
    });
    exchange(member, request).await.map_err(from_member(member))
}

/// Makes the member's reply look like the view's, with the name as it was asked.
async fn rewrite_reply(
    merge: &Merge,
    member: &Arc<Member>,
    accept: &JsonAccept,
    response: Response,
) -> Result<Response, ApiError> {
    let (mut head, body) = response.into_parts();
    let mut allowance = Allowance::new(&merge.call.account, 0);
    let body = read_reply(body, MAX_OBJECT_BYTES, &mut allowance, 0).await.map_err(from_member(member))?;
    let has_qualified_name = merge.address.has_qualified_name;
    // What a nameless request returns is named as it would be in a list.
    let keeps_name = !has_qualified_name && merge.address.resource.name.is_some();
    let stamp = Stamp { keeps_name, ..merge.stamp() };
    let text = |key| Cursor::new(&body).find_text(&[key]).unwrap_or_default();

    let rewritten = async {
        Ok(match (text("apiVersion").as_str(), text("kind").as_str()) {
            ("v1", "Status") if has_qualified_name => qualify_status(&body, &member.name),
            ("v1", "Status") => body.clone(),
            _ if !head.status.is_success() => return Err(ApiError::from_status(head.status, serde_json::Value::Null)),
            (version, kind)
                if (version.starts_with("meta.k8s.io/") && kind == "Table")
                    || merge.call.api.verb == Verb::DeleteCollection =>
            {
                as_list(member, accept, stamp, body.clone(), &mut allowance).await?
            }
            _ => {
                let mut out = Vec::with_capacity(body.len() + 128);
                let mut json = Splice::new(&body, &mut out);
                Stamp { member: &member.name, ..stamp }.object(&mut json)?;
                json.finish();
                out.into()
            }
        })
    };
    let rewritten: Bytes = rewritten.await.map_err(from_member(member))?;
    headers::remove_hop_by_hop(&mut head.headers);
    headers::remove_if(&mut head.headers, |name| matches!(name, "content-length" | "content-encoding" | "etag"));
    drop(body);
    allowance.shrink_to(rewritten.len());
    Ok(Response::from_parts(head, guarded(rewritten, allowance).into()))
}

async fn as_list(
    member: &Arc<Member>,
    accept: &JsonAccept,
    stamp: Stamp<'static>,
    body: Bytes,
    allowance: &mut Allowance,
) -> Result<Bytes, ApiError> {
    let length = body.len();
    let reader = ListReader::open(Response::new(body.into()), Allowance::new(allowance.account(), 0)).await?;
    let mut writer = ListWriter::new(&accept.form, [reader.envelope()]);
    let mut out = writer.head().to_vec();
    let mut part = writer.part(member.clone(), reader, stamp);
    while let (1.., items) = part.read(u64::MAX).await? {
        if out.len() + items.len() > 2 * MAX_OBJECT_BYTES {
            return Err(ApiError::bad_gateway("its reply has too many items"));
        }
        allowance.cover(length + out.len() + items.len()).await?;
        out.extend_from_slice(&writer.items(items));
    }
    writer.learn(&part.reader.envelope().type_meta);
    out.extend_from_slice(&writer.tail(part.reader.version(), None, None));
    Ok(out.into())
}

fn qualify_status(body: &Bytes, member: &str) -> Bytes {
    let Ok(mut status) = parse_json::<serde_json::Value>(body, MAX_STATUS_TREE_BYTES) else { return body.clone() };
    if let Some(name) = status["details"]["name"].as_str().map(str::to_owned) {
        status["details"]["name"] = format!("{name}@{member}").into();
        if let Some(message) = status["message"].as_str() {
            status["message"] = message.replacen(&format!("\"{name}\""), &format!("\"{name}@{member}\""), 1).into();
        }
    }
    status.to_string().into()
}
