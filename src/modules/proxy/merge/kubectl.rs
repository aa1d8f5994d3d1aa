//! kubectl commands that take several steps, and assume that all of them reach the same cluster.

use std::sync::Arc;

use super::Merge;
use crate::{
    members::Member,
    modules::proxy::audit::name_list,
    net::kube_http::{ApiError, Verb},
    util::selector::selected_name,
};

/// What follows `kubectl` in the header with which kubectl names its command.
fn command(merge: &Merge) -> &str {
    let header = merge.call.head.headers.get("kubectl-command").and_then(|value| value.to_str().ok());
    header.and_then(|command| command.split_whitespace().nth(1)).unwrap_or_default()
}

fn lists_pods(merge: &Merge) -> bool {
    let resource = &merge.address.resource;
    matches!(merge.call.api.verb, Verb::List | Verb::Watch) && resource.group.is_empty() && resource.plural == "pods"
}

pub fn refuse_if_unsafe(merge: &Merge) -> Result<(), ApiError> {
    let is_narrowed =
        || merge.address.member.is_some() || selected_name(merge.call.api.query.get("fieldSelector")).is_some();
    match command(merge) {
        // The cordon is refused along with the list, so that nothing is left half done.
        "drain" if merge.call.api.verb != Verb::Get => Err(ApiError::bad_request(
            "kubectl drain could evict another member's pods through a view; \
             run it against that member's own URL, /clusters/NAME",
        )),
        "apply" if merge.call.api.verb == Verb::List && !is_narrowed() => Err(ApiError::bad_request(
            "kubectl apply --prune would delete other members' objects through a view; \
             run it against one member's own URL, /clusters/NAME",
        )),
        "apply" | "replace" if merge.call.api.verb == Verb::Delete && merge.address.member.is_none() => {
            Err(ApiError::bad_request(
                "--force would delete the object, and a view could not tell where to create it again; \
                 name it as NAME@MEMBER, or use the member's own URL, /clusters/NAME",
            ))
        }
        command @ ("exec" | "attach" | "cp" | "debug" | "port-forward") if lists_pods(merge) && !is_narrowed() => {
            Err(ApiError::bad_request(format!(
                "kubectl {command} would pick a pod from any member of this view; name the pod as POD@MEMBER, \
                 or add `-n {}@MEMBER`, or use the member's own URL, /clusters/NAME",
                merge.address.resource.namespace.as_deref().unwrap_or("NAMESPACE")
            )))
        }
        _ => Ok(()),
    }
}

/// `occupied` are the members that have items in the list.
pub fn warn_if_logs_are_ambiguous(merge: &Merge, occupied: &[Arc<Member>]) {
    // Even one is in doubt: the list for `logs deploy/web@west` does not say that west was meant.
    if command(merge) == "logs" && lists_pods(merge) && !occupied.is_empty() && merge.members().len() > 1 {
        let members = name_list(occupied.iter().map(|member| &member.name), ", ");
        let advice = "to choose, name a pod as POD@MEMBER or add `-n NAMESPACE@MEMBER`";
        merge.call.notes.warn(&format!("the matching pods are on {members}; {advice}"));
    }
}
