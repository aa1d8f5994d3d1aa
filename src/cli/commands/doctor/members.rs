//! Whether each member can be reached, and whom it sees.

use futures::{StreamExt, stream};
use kube::Client;
use serde_json::{Value, json};

use super::{CheckResult, DoctorOptions, Finding, admins, admins::HubAdmins, proxy::ReachedProxy};
use crate::{
    api::{
        installation::Installation,
        keys::{CLUSTER_KEY, JOINED_THROUGH},
        reach::Reach,
    },
    cli::commands::{
        HubClient, Impersonation, WHO_AM_I,
        contexts::ALL_MEMBERS,
        member_clusters::{ListedMember, Readiness, ReadyReason},
        request_json, who_am_i,
    },
    k8s::{
        client::{client_over_transport, transport_from_secret},
        error::CallError,
        kubeconfig::embedded::secret_data,
        object::{Key, ObjectExt},
    },
    net::error::Reason,
    util::error::describe,
};

const MAX_CONCURRENT_CHECKS: usize = 16;

/// One finding for each member that the daemon serves, and one for each whose admins are out of step.
pub async fn check(
    hub: &HubClient,
    installation: &Installation,
    options: &DoctorOptions,
    proxy: Option<&ReachedProxy>,
) -> Vec<Finding> {
    let members = match hub.members(&installation.selector).await {
        Ok(members) => members,
        Err(error) => {
            return vec![Finding::warning("members", format!("not checked: {}", describe(&*error)), "mend that first")];
        }
    };
    let user = who_am_i(&hub.cluster.client, "", None).await.unwrap_or_default();
    let caller = user["username"].as_str().unwrap_or("nobody").to_owned();
    let caller_groups: Vec<String> = serde_json::from_value(user["groups"].clone()).unwrap_or_default();
    let hub_admins = hub.admin_groups().await.ok().map(|groups| HubAdmins { groups, caller_groups });
    let checker = MemberChecker { hub, installation, as_user: options.as_user.as_ref(), proxy, caller };
    let check_one = async |member: &ListedMember| {
        let finding = checker.check(member).await;
        let is_usable = finding.verdict == CheckResult::Ok && member.readiness().kind == ReadyReason::Connected;
        let admins = match (&hub_admins, proxy) {
            (Some(hub_admins), Some(proxy)) if is_usable => {
                admins::check(member, hub_admins, installation, proxy).await
            }
            _ => None,
        };
        stream::iter([finding].into_iter().chain(admins))
    };
    stream::iter(&members).map(check_one).buffered(MAX_CONCURRENT_CHECKS).flatten().collect().await
}

/// What the checks of all members share.
struct MemberChecker<'a> {
    hub: &'a HubClient,
    installation: &'a Installation,
    as_user: Option<&'a Impersonation>,
    /// The proxy, if it can be reached. Otherwise members' Secrets are used, if the caller may read them.
    proxy: Option<&'a ReachedProxy>,
    /// The caller's name on the hub.
    caller: String,
}

impl MemberChecker<'_> {
    async fn check(&self, member: &ListedMember) -> Finding {
        let check = format!("member {}", member.name());
        let Readiness { is_ready, kind, reason, message } = member.readiness();
        if member.cluster.spec.suspended {
            return Finding::ok(check, "it is suspended, and so in no view");
        }
        if !is_ready {
            return Finding::failed(check, format!("{reason}: {message}"), remedy(member, kind));
        }
        if kind != ReadyReason::Connected {
            return Finding::ok(check, "its agent is connected, and offers no tunnel");
        }
        let who = self.as_user.map_or("you", |person| &person.user);
        match self.user_seen_by(member).await {
            Ok(seen) => {
                let user = &seen["username"];
                let groups = &seen["groups"];
                Finding::ok(check, format!("it is reachable, and sees {who} as {user} in the groups {groups}"))
            }
            Err(error) if self.is_refused_impersonation(&error) => {
                let remedy = format!(
                    "run {}; if its impersonation is narrowed, list this user and all their groups",
                    join_command(member)
                );
                Finding::failed(check, format!("flagship lacks impersonation rights there: {error}"), remedy)
            }
            Err(error) if error.is_forbidden() => Finding::warning(
                check,
                format!("it is ready, but no grant selects it for {who}, and the hub refuses them: {error}"),
                "if they need it, select it in an AccessGrant of theirs, or let them use a view that has it",
            ),
            Err(error) => Finding::warning(
                check,
                format!("it is ready, but impersonation was not checked: {error}"),
                "set proxy.public_url, or give --server",
            ),
        }
    }

    /// Whether a member refused to let flagship impersonate. An API server says so only in its message. The hub's
    /// refusal to let the caller act as somebody else reads alike, but names the caller.
    fn is_refused_impersonation(&self, error: &CallError) -> bool {
        let message = error.to_string();
        message.contains("cannot impersonate") && !message.contains(&format!("User {:?}", self.caller))
    }

    /// The `userInfo` that `member` reports for the caller, or for the user of `--as`.
    async fn user_seen_by(&self, member: &ListedMember) -> Result<Value, CallError> {
        if let Some(proxy) = self.proxy {
            let name = member.name();
            let direct = who_am_i(&proxy.client, &proxy.route.path(&format!("clusters/{name}")), self.as_user).await;
            return match &proxy.reach {
                Ok(reach) if direct.is_err() && !reach.members.contains(&name) => {
                    self.user_seen_in_views(&name, reach, proxy).await.unwrap_or(direct)
                }
                _ => direct,
            };
        }
        let client = self.direct_client(member).await;
        let client = client.ok_or_else(|| CallError::refused("there is no way to the proxy"))?;
        let mapping = member.cluster.spec.identity.clone().unwrap_or_default();
        let reserved = &self.installation.reserved_prefixes;
        let (user, groups) = self.as_user.map_or((&self.caller, &[][..]), |person| (&person.user, &person.groups));
        let groups = groups.iter().map(|group| mapping.group(group, reserved).into()).collect();
        who_am_i(&client, "", Some(&Impersonation { user: mapping.user(user, reserved).into(), groups })).await
    }

    /// The same, by way of a view that they may use. `None` if none of those has `member`.
    async fn user_seen_in_views(
        &self,
        member: &str,
        reach: &Reach,
        proxy: &ReachedProxy,
    ) -> Option<Result<Value, CallError>> {
        let all = reach.members.iter().any(|name| name == "*").then(|| ALL_MEMBERS.to_owned());
        for scope in all.into_iter().chain(reach.views.iter().map(|name| format!("views/{name}"))) {
            let path = format!("{}{WHO_AM_I}?labelSelector={CLUSTER_KEY}%3D{member}", proxy.route.path(&scope));
            match request_json(&proxy.client, &path, Some(json!({})), self.as_user).await {
                Err(error) if error.is_not_found() => {}
                review => return Some(review.map(|review| review["status"]["userInfo"].clone())),
            }
        }
        None
    }

    /// A client with the credential in the member's Secret, if it has one that the caller may read.
    async fn direct_client(&self, member: &ListedMember) -> Option<Client> {
        let spec = &member.cluster.spec;
        let key = Key::new(&self.hub.namespace, &spec.secret_ref.as_ref()?.name);
        let secret = self.hub.secrets().fetch(&key).await.ok()??;
        transport_from_secret(spec.server.as_deref(), &secret_data(&secret)).ok().map(client_over_transport)
    }
}

/// The command that joins `member` again, in backticks.
pub fn join_command(member: &ListedMember) -> String {
    let agent = if member.cluster.spec.is_agent_only() { " --agent" } else { "" };
    let context = member.object.annotation(JOINED_THROUGH).unwrap_or("CONTEXT");
    format!("`flagship join {}{agent} --member-context {context}`", member.name())
}

/// What to do about a member that is not ready.
fn remedy(member: &ListedMember, kind: ReadyReason) -> String {
    let join = join_command(member);
    let lacks_enrolment = member.cluster.spec.agent.as_ref().is_some_and(|agent| agent.enrolment.is_none());
    let provider = member.cluster.spec.credential_provider.as_ref().map(|provider| &provider.name);
    match kind {
        ReadyReason::CannotImpersonate | ReadyReason::Transport(Reason::Unauthorized) if let Some(name) = provider => {
            format!(
                "let the identity of the credential provider {name} in there, and bind it to the ClusterRole flagship-hub"
            )
        }
        ReadyReason::Transport(Reason::LoginFailed) => {
            "run the provider's command in the daemon's pod, with `kubectl exec`, to see what it says".to_owned()
        }
        ReadyReason::CannotImpersonate => {
            format!("run {join}; behind Rancher's proxy, add --server with the cluster's own address, or --agent")
        }
        ReadyReason::Transport(Reason::UntrustedCertificate) => {
            format!("the CA in its Secret is wrong, or the certificate is not for that address; run {join}")
        }
        ReadyReason::Transport(Reason::CredentialExpired | Reason::Unauthorized) => {
            format!("its token has expired or was revoked; run {join}")
        }
        ReadyReason::Transport(Reason::SecretNotFound | Reason::InvalidCredential | Reason::UnsupportedCredential) => {
            format!("run {join}")
        }
        ReadyReason::Transport(Reason::Unreachable | Reason::Unhealthy) => {
            "check that the hub can reach spec.server; if it never can, join with --agent".to_owned()
        }
        ReadyReason::Transport(Reason::AgentDisconnected | Reason::NoTunnel) if lacks_enrolment => format!(
            "it has no spec.agent.enrolment, which `kubectl replace` removes; if it had one, run {join} with --rotate, \
             and else see the agent's log"
        ),
        ReadyReason::Transport(Reason::AgentDisconnected | Reason::NoTunnel) => {
            "see `kubectl -n flagship-system logs deploy/flagship-agent` on the member".to_owned()
        }
        ReadyReason::Unknown => "check that the daemon runs, and that its hub.selector takes this member".to_owned(),
        _ => format!("see `kubectl edit membercluster {}`", member.name()),
    }
}
