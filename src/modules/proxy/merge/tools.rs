//! Tools that take several steps, and assume that all of them reach one cluster. Each gets names with which its answer
//! comes out right, or a refusal that says what to type.

use http::{HeaderMap, HeaderName, header};

use super::{Merge, references};
use crate::{
    api::{COMPARE_AGENT, Names},
    modules::proxy::{audit::name_list, json::FieldPath, views::ViewMember},
    net::kube_http::{ApiError, ApiRequest, Resource, Verb},
    util::{selector::selected_name, text::first_few},
};

const KUBECTL_COMMAND: HeaderName = HeaderName::from_static("kubectl-command");

/// The program that a request says it comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Kubectl(KubectlCommand),
    Helm,
    K9s,
    Stern,
    Compare,
    Other,
}

/// The kubectl commands that need care in a view.
#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum KubectlCommand {
    Apply,
    Attach,
    Cp,
    Debug,
    Delete,
    Describe,
    Diff,
    Drain,
    Events,
    Exec,
    Get,
    Logs,
    PortForward,
    Replace,
    #[strum(serialize = "rollout status")]
    RolloutStatus,
    Top,
    Wait,
    /// Any other, or one that does not say.
    Other,
}

use KubectlCommand::*;

impl Tool {
    pub fn of(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        if let Some((_, command)) = text(KUBECTL_COMMAND).and_then(|command| command.split_once(' ')) {
            let first_word = || command.split(' ').next()?.parse().ok();
            return Self::Kubectl(command.parse().ok().or_else(first_word).unwrap_or(Other));
        }
        let program = text(header::USER_AGENT).and_then(|agent| agent.split('/').next()).unwrap_or_default();
        match program.to_ascii_lowercase().trim_end_matches(".exe") {
            "kubectl" => Self::Kubectl(Other),
            "helm" => Self::Helm,
            "k9s" => Self::K9s,
            "stern" => Self::Stern,
            COMPARE_AGENT => Self::Compare,
            _ => Self::Other,
        }
    }

    /// Whether its success is taken to speak for every member.
    pub fn is_gate(self) -> bool {
        matches!(self, Self::Kubectl(Wait | RolloutStatus))
    }

    /// How to name objects in the reply to `api`, in a view that has `names`. `None` for just as they were asked for.
    pub fn names(self, names: Names, api: &ApiRequest) -> Option<Names> {
        let is_by_name = selected_name(api.query.get("fieldSelector")).is_some();
        let is_collection = matches!(api.verb, Verb::List | Verb::Watch);
        Some(match (self, names) {
            // They look an object up by the name that they asked for, and take any other for its deletion.
            (Self::Kubectl(Wait | RolloutStatus | Delete), _) if is_by_name => return None,
            (Self::Compare, _) => return None,
            (Self::Kubectl(Wait | RolloutStatus | Top | Logs) | Self::K9s | Self::Stern, Names::Plain) => {
                Names::Qualified
            }
            // What it goes on to look up in each object's namespace is then that member's.
            (Self::Kubectl(Describe), Names::Plain) if is_collection => Names::QualifiedNamespaces,
            (Self::Kubectl(Events), _) => Names::Plain,
            _ => names,
        })
    }

    /// Whether it goes on from one object to the pods in that object's namespace, which then has to name the member.
    pub fn looks_for_pods(self) -> bool {
        self == Self::Kubectl(Logs)
    }

    /// The fields of `resource` that have to tell it the member.
    pub fn references(self, resource: &Resource) -> &'static [FieldPath] {
        match self {
            Self::Kubectl(Events) => references::event_subject(resource),
            // What it reads by name, it may write back.
            Self::K9s if resource.name.is_none() => references::pod_selector(resource),
            Self::Stern => references::pod_labels(resource),
            _ => &[],
        }
    }

    /// Whether it applies workloads' selectors to its own list of `resource`, which then needs the member's label.
    pub fn selects_among(self, resource: &Resource) -> bool {
        self == Self::K9s && resource.group.is_empty() && resource.plural == "pods"
    }

    /// Whether it can show a Table's labels as columns.
    pub fn prints_labels(self) -> bool {
        self == Self::Kubectl(Get)
    }

    /// Whether finding an object unchanged counts as having put it everywhere.
    pub fn applies(self) -> bool {
        matches!(self, Self::Kubectl(Apply | Diff))
    }
}

fn is_core(merge: &Merge, plural: &str) -> bool {
    merge.address.resource.group.is_empty() && merge.address.resource.plural == plural
}

fn lists_pods(merge: &Merge) -> bool {
    matches!(merge.call.api.verb, Verb::List | Verb::Watch) && is_core(merge, "pods")
}

/// Refuses a step that could otherwise act on the wrong member, or mislead.
pub fn refuse_if_unsafe(merge: &Merge) -> Result<(), ApiError> {
    let Merge { call, address, .. } = merge;
    let verb = call.api.verb;
    let is_read = matches!(verb, Verb::Get | Verb::List | Verb::Watch) || call.api.is_self_review();
    let is_narrowed = || address.member.is_some() || selected_name(call.api.query.get("fieldSelector")).is_some();
    let namespace = address.resource.namespace.as_deref().unwrap_or("NAMESPACE");
    let refusal = match merge.tool {
        Tool::Helm if !is_read => {
            let refusal = helm_refusal(address.member.as_deref());
            // `helm uninstall` does not show its errors' causes.
            call.notes.warn(&refusal.message);
            return Err(refusal);
        }
        // The cordon is refused along with the list, so that nothing is left half done.
        Tool::Kubectl(Drain) if verb != Verb::Get => "kubectl drain could evict another member's pods through a view; \
             run it against that member's own URL, /clusters/NAME"
            .to_owned(),
        Tool::Kubectl(command @ (Apply | Diff)) if verb == Verb::List && !is_narrowed() => format!(
            "kubectl {} --prune would delete other members' objects through a view; \
             run it against one member's own URL, /clusters/NAME",
            <&str>::from(command)
        ),
        Tool::Kubectl(Apply | Replace) if verb == Verb::Delete && address.member.is_none() => {
            "--force would delete the object, and a view could not tell where to create it again; \
             name it as NAME@MEMBER, or use the member's own URL, /clusters/NAME"
                .to_owned()
        }
        Tool::Kubectl(command @ (Exec | Attach | Cp | Debug | PortForward)) if lists_pods(merge) && !is_narrowed() => {
            format!(
                "kubectl {} would pick a pod from any member of this view; name the pod as POD@MEMBER, \
                 or add `-n {namespace}@MEMBER`, or use the member's own URL, /clusters/NAME",
                <&str>::from(command)
            )
        }
        Tool::Kubectl(Describe) if is_core(merge, "persistentvolumeclaims") && address.has_qualified_name => format!(
            "kubectl describe would find no pod that uses a claim of that name; \
             leave the member off the name, and add `-n {namespace}@{}`",
            address.member.as_deref().unwrap_or("MEMBER")
        ),
        // A 404 would pass for a deletion.
        _ if merge.tool.is_gate() && merge.members().is_empty() => "no member of this view is selected".to_owned(),
        _ if merge.tool.is_gate()
            && let Some(unknown) = address.unknown_member() =>
        {
            format!("there is no member {unknown:?}; if that is part of the object's name, add @MEMBER after it")
        }
        _ => return Ok(()),
    };
    Err(ApiError::bad_request(refusal))
}

/// The refusal of Helm, which keeps a release and its objects in one cluster.
pub fn helm_refusal(member: Option<&str>) -> ApiError {
    ApiError::bad_request(format!(
        "helm cannot keep releases through a view; use the member's own URL, /clusters/{}, \
         or run `flagship each -- helm ...`",
        member.unwrap_or("NAME")
    ))
}

/// Refuses a list, or warns about it, if it misleads that it has items from the members in `non_empty`.
pub fn check_sources(merge: &Merge, non_empty: &[ViewMember]) -> Result<(), ApiError> {
    let query = &merge.call.api.query;
    let mut non_empty: Vec<&str> = non_empty.iter().map(|member| member.name.as_str()).collect();
    non_empty.dedup();
    let names = || non_empty.iter();
    match merge.tool {
        // Even one member may not be the one that was meant.
        Tool::Kubectl(Logs) if lists_pods(merge) && !non_empty.is_empty() && merge.members().len() > 1 => {
            let advice = "to choose, name a pod as POD@MEMBER or add `-n NAMESPACE@MEMBER`";
            merge.call.notes.warn(&format!("the matching pods are on {}; {advice}", name_list(names(), ", ")));
        }
        _ if non_empty.len() < 2 => {}
        Tool::Helm if query.get("labelSelector").contains("owner=helm") => {
            return Err(helm_refusal(None).about(format_args!("there are releases on {}", first_few(names(), ", "))));
        }
        // An informer of one name, which would take either twin for both.
        Tool::Kubectl(_)
            if let Some(name) = selected_name(query.get("fieldSelector"))
                && (merge.names.is_none()
                    || (merge.names == Some(Names::Plain) && query.get("resourceVersion") == "0")) =>
        {
            return Err(ApiError::conflict(format!(
                "{name:?} exists on {} members, and this command follows one object by its name; \
                 name it as {name}@MEMBER, or select by label",
                non_empty.len()
            )));
        }
        _ => {}
    }
    Ok(())
}
