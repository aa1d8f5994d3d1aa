//! Whether each member can be reached, and whom it sees.

use futures::{StreamExt, stream};
use kube::Client;
use serde_json::Value;

use super::{DoctorOptions, Finding};
use crate::{
    api::{installation::Installation, keys::JOINED_THROUGH, name_on_member},
    cli::commands::{
        HubClient, build_client,
        contexts::ProxyRoute,
        member_clusters::{ListedMember, Readiness, ReadyReason},
        request_json, who_am_i,
    },
    k8s::{
        client::client_from_secret,
        error::CallError,
        object::{Key, ObjectExt},
    },
    net::error::Reason,
    util::error::describe,
};

const MAX_CONCURRENT_CHECKS: usize = 16;

/// One finding for each member that the daemon serves.
pub async fn check(hub: &HubClient, installation: &Installation, options: &DoctorOptions) -> Vec<Finding> {
    let members = match hub.members(&installation.selector).await {
        Ok(members) => members,
        Err(error) => {
            return vec![Finding::warning("members", format!("not checked: {}", describe(&*error)), "mend that first")];
        }
    };
    let proxy = ProxyClient::connect(hub, installation, options.server.as_deref()).await;
    let user = who_am_i(&hub.cluster.client, "", None).await.unwrap_or_default();
    let caller = user["username"].as_str().unwrap_or("nobody").to_owned();
    let checker = MemberChecker { hub, installation, as_user: options.as_user.as_deref(), proxy, caller };
    stream::iter(&members).map(|member| checker.check(member)).buffered(MAX_CONCURRENT_CHECKS).collect().await
}

/// The caller's client of the proxy.
struct ProxyClient {
    route: ProxyRoute,
    client: Client,
}

impl ProxyClient {
    /// Finds the proxy. `None` if there is no route to it, or it does not answer.
    async fn connect(hub: &HubClient, installation: &Installation, server: Option<&str>) -> Option<Self> {
        let route = ProxyRoute::find(hub, installation, server).await?;
        let client = build_client(&route.cluster, &hub.cluster.user).await.ok()?;
        // No member has that name, and any refusal shows that the proxy answers.
        let probe = request_json(&client, &format!("{}/version", route.path("clusters/-")), None, None).await;
        let is_unanswered = probe.is_err_and(|error| error.is_unanswered());
        (!is_unanswered).then_some(Self { route, client })
    }
}

/// What the checks of all members share.
struct MemberChecker<'a> {
    hub: &'a HubClient,
    installation: &'a Installation,
    as_user: Option<&'a str>,
    /// The proxy, if it can be reached. Otherwise members' Secrets are used, if the caller may read them.
    proxy: Option<ProxyClient>,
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
        let who = self.as_user.unwrap_or("you");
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
                format!("it is ready, but the hub refuses {who}: {error}"),
                "grant clusters/proxy on the hub, as flagship-viewer does",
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
        if let Some(ProxyClient { route, client }) = &self.proxy {
            return who_am_i(client, &route.path(&format!("clusters/{}", member.name())), self.as_user).await;
        }
        let client = self.direct_client(member).await;
        let client = client.ok_or_else(|| CallError::refused("there is no way to the proxy"))?;
        let user = self.as_user.unwrap_or(&self.caller);
        let name = match member.cluster.spec.identity.as_ref().and_then(|mapping| mapping.users.get(user)) {
            Some(mapped) => mapped.into(),
            None => name_on_member(user, &self.installation.reserved_prefixes),
        };
        who_am_i(&client, "", Some(&name)).await
    }

    /// A client with the credential in the member's Secret, if it has one that the caller may read.
    async fn direct_client(&self, member: &ListedMember) -> Option<Client> {
        let spec = &member.cluster.spec;
        let key = Key::new(&self.hub.namespace, &spec.secret_ref.as_ref()?.name);
        let secret = self.hub.secrets().fetch(&key).await.ok()??;
        let data = serde_json::from_value(secret.data["data"].clone()).unwrap_or_default();
        client_from_secret(spec.server.as_deref(), &data).ok()
    }
}

/// The command that joins `member` again, in backticks.
fn join_command(member: &ListedMember) -> String {
    let agent = if member.cluster.spec.secret_ref.is_none() { " --agent" } else { "" };
    let context = member.object.annotation(JOINED_THROUGH).unwrap_or("CONTEXT");
    format!("`flagship join {}{agent} --member-context {context}`", member.name())
}

/// What to do about a member that is not ready.
fn remedy(member: &ListedMember, kind: ReadyReason) -> String {
    let join = join_command(member);
    match kind {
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
        ReadyReason::Transport(Reason::AgentDisconnected | Reason::NoTunnel) => {
            "see `kubectl -n flagship-system logs deploy/flagship-agent` on the member".to_owned()
        }
        ReadyReason::Unknown => "check that the daemon runs, and that its hub.selector takes this member".to_owned(),
        _ => format!("see `kubectl edit membercluster {}`", member.name()),
    }
}
