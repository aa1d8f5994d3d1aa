//! Whether each member can be reached, and whom it sees.

use futures::{StreamExt, stream};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::{Finding, Options};
use crate::{
    api::{installation::Installation, keys::JOINED_THROUGH, name_on_member},
    cli::commands::{Connection, Hub, Readiness, ask, contexts::Way},
    k8s::{
        client::client_from_secret,
        error::CallError,
        object::{Key, Object, ObjectExt},
    },
    util::error::describe,
};

const AT_ONCE: usize = 16;
const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

fn review() -> Option<Value> {
    Some(json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}))
}

fn join_again(member: &Object) -> String {
    let agent = if member.data["spec"].get("secretRef").is_none() { " --agent" } else { "" };
    format!(
        "`flagship join {}{agent} --member-context {}`",
        member.name_any(),
        member.annotation(JOINED_THROUGH).unwrap_or("CONTEXT")
    )
}

fn remedy(member: &Object, reason: &str) -> String {
    let join = join_again(member);
    match reason {
        "UntrustedCertificate" => {
            format!("the CA in its Secret is wrong, or the certificate is not for that address; run {join}")
        }
        "CredentialExpired" | "Unauthorized" => format!("its token has expired or was revoked; run {join}"),
        "SecretNotFound" | "InvalidCredential" | "UnsupportedCredential" => format!("run {join}"),
        "Unreachable" | "Unhealthy" => {
            "check that the hub can reach spec.server; if it never can, join with --agent".to_owned()
        }
        "AgentDisconnected" | "NoTunnel" => {
            "see `kubectl -n flagship-system logs deploy/flagship-agent` on the member".to_owned()
        }
        "Unknown" => "check that the daemon runs, and that its hub.selector takes this member".to_owned(),
        _ => format!("see `kubectl edit membercluster {}`", member.name_any()),
    }
}

struct Examiner<'a> {
    hub: &'a Hub,
    installation: &'a Installation,
    as_user: Option<&'a str>,
    /// `None` if there is no way to the proxy. Members' Secrets are then used, if the caller may read them.
    proxy: Option<(Way, Client)>,
    /// The caller's name on the hub.
    caller: String,
}

pub async fn check(hub: &Hub, installation: &Installation, options: &Options) -> Vec<Finding> {
    let all = match hub.list("MemberCluster", &installation.selector).await {
        Ok(all) => all,
        Err(error) => {
            return vec![Finding::warning("members", format!("not checked: {}", describe(&*error)), "mend that first")];
        }
    };
    let mut proxy = None;
    if let Some(way) = Way::find(hub, installation, options.server.as_deref()).await
        && let Ok(client) = Connection::client(&way.cluster, &hub.connection.user).await
        // No member has that name, and any refusal shows that the proxy answers.
        && !ask(&client, &format!("{}/version", way.path("clusters/-")), None, None).await.is_err_and(|error| error.is_unanswered())
    {
        proxy = Some((way, client));
    }
    let caller = ask(&hub.connection.client, WHO_AM_I, review(), None).await.unwrap_or_default();
    let caller = caller["status"]["userInfo"]["username"].as_str().unwrap_or("nobody").to_owned();
    let examiner = Examiner { hub, installation, as_user: options.as_user.as_deref(), proxy, caller };
    stream::iter(&all).map(|member| examiner.examine(member)).buffered(AT_ONCE).collect().await
}

impl Examiner<'_> {
    async fn examine(&self, member: &Object) -> Finding {
        let (check, Readiness { is_ready, reason, message }) =
            (format!("member {}", member.name_any()), Readiness::of(member));
        if !is_ready {
            return Finding::failed(check, format!("{reason}: {message}"), remedy(member, reason));
        } else if reason != "Connected" {
            return Finding::ok(check, "its agent is connected, and offers no tunnel");
        }
        let who = self.as_user.unwrap_or("you");
        match self.who_is_seen(member).await {
            Ok(seen) => {
                let (user, groups) = (&seen["status"]["userInfo"]["username"], &seen["status"]["userInfo"]["groups"]);
                Finding::ok(check, format!("it is reachable, and sees {who} as {user} in the groups {groups}"))
            }
            // The hub's own refusal to let the caller act as somebody else reads alike, but is about the caller.
            Err(error)
                if error.to_string().contains("cannot impersonate")
                    && !error.to_string().contains(&format!("User {:?}", self.caller)) =>
            {
                let remedy = format!(
                    "run {}; if its impersonation is narrowed, list this user and all their groups",
                    join_again(member)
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

    async fn who_is_seen(&self, member: &Object) -> Result<Value, CallError> {
        if let Some((way, client)) = &self.proxy {
            return ask(
                client,
                &format!("{}{WHO_AM_I}", way.path(&format!("clusters/{}", member.name_any()))),
                review(),
                self.as_user,
            )
            .await;
        }
        let no_way = || CallError::refused("there is no way to the proxy");
        let name = Some(member.text("/spec/secretRef/name")).filter(|name| !name.is_empty()).ok_or_else(no_way)?;
        let secret =
            self.hub.secrets().fetch(&Key::new(&self.hub.namespace, name)).await.ok().flatten().ok_or_else(no_way)?;
        let data = serde_json::from_value(secret.data["data"].clone()).unwrap_or_default();
        let client = client_from_secret(member.data["spec"]["server"].as_str(), &data).map_err(|_| no_way())?;
        let user = self.as_user.unwrap_or(&self.caller);
        let mapped = member.data["spec"]["identity"]["users"][user].as_str().map(Into::into);
        ask(
            &client,
            WHO_AM_I,
            review(),
            Some(&mapped.unwrap_or_else(|| name_on_member(user, &self.installation.reserved_prefixes))),
        )
        .await
    }
}
