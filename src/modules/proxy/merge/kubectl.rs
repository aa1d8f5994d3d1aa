//! kubectl commands that take several steps, and assume that all of them reach the same cluster.

use std::sync::Arc;

use super::Merge;
use crate::{
    members::Member,
    modules::proxy::audit::name_list,
    net::kube_http::{ApiError, Verb},
    util::selector::selected_name,
};

/// The kubectl commands that need care in a view.
#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
enum KubectlCommand {
    Apply,
    Attach,
    Cp,
    Debug,
    Drain,
    Exec,
    Logs,
    PortForward,
    Replace,
}

impl KubectlCommand {
    /// The command that kubectl names in the request's `Kubectl-Command` header, if it is one of these.
    fn of(merge: &Merge) -> Option<Self> {
        let header = merge.call.head.headers.get("kubectl-command")?.to_str().ok()?;
        header.split_whitespace().nth(1)?.parse().ok()
    }

    /// Whether it may list a workload's pods and then act on any one of them.
    fn picks_a_pod(self) -> bool {
        matches!(self, Self::Exec | Self::Attach | Self::Cp | Self::Debug | Self::PortForward)
    }
}

fn lists_pods(merge: &Merge) -> bool {
    let resource = &merge.address.resource;
    matches!(merge.call.api.verb, Verb::List | Verb::Watch) && resource.group.is_empty() && resource.plural == "pods"
}

/// Refuses a step of a kubectl command that could otherwise act on the wrong member.
pub fn refuse_if_unsafe(merge: &Merge) -> Result<(), ApiError> {
    let Some(command) = KubectlCommand::of(merge) else { return Ok(()) };
    let is_narrowed =
        || merge.address.member.is_some() || selected_name(merge.call.api.query.get("fieldSelector")).is_some();
    match command {
        // The cordon is refused along with the list, so that nothing is left half done.
        KubectlCommand::Drain if merge.call.api.verb != Verb::Get => Err(ApiError::bad_request(
            "kubectl drain could evict another member's pods through a view; \
             run it against that member's own URL, /clusters/NAME",
        )),
        KubectlCommand::Apply if merge.call.api.verb == Verb::List && !is_narrowed() => Err(ApiError::bad_request(
            "kubectl apply --prune would delete other members' objects through a view; \
             run it against one member's own URL, /clusters/NAME",
        )),
        KubectlCommand::Apply | KubectlCommand::Replace
            if merge.call.api.verb == Verb::Delete && merge.address.member.is_none() =>
        {
            Err(ApiError::bad_request(
                "--force would delete the object, and a view could not tell where to create it again; \
                 name it as NAME@MEMBER, or use the member's own URL, /clusters/NAME",
            ))
        }
        _ if command.picks_a_pod() && lists_pods(merge) && !is_narrowed() => {
            let command: &str = command.into();
            Err(ApiError::bad_request(format!(
                "kubectl {command} would pick a pod from any member of this view; name the pod as POD@MEMBER, \
                 or add `-n {}@MEMBER`, or use the member's own URL, /clusters/NAME",
                merge.address.resource.namespace.as_deref().unwrap_or("NAMESPACE")
            )))
        }
        _ => Ok(()),
    }
}

/// Warns that `kubectl logs` may pick another member's pod. `non_empty` are the members that have items in the list.
pub fn warn_if_logs_are_ambiguous(merge: &Merge, non_empty: &[Arc<Member>]) {
    // Even one member may be the wrong one: the list for `logs deploy/web@west` does not say that west was meant.
    if KubectlCommand::of(merge) == Some(KubectlCommand::Logs)
        && lists_pods(merge)
        && !non_empty.is_empty()
        && merge.members().len() > 1
    {
        let members = name_list(non_empty.iter().map(|member| &member.name), ", ");
        let advice = "to choose, name a pod as POD@MEMBER or add `-n NAMESPACE@MEMBER`";
        merge.call.notes.warn(&format!("the matching pods are on {members}; {advice}"));
    }
}
