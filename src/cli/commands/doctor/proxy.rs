//! Whether the proxy answers the caller, and what it lets them use.

use kube::Client;

use super::{DoctorOptions, Finding};
use crate::{
    api::{installation::Installation, reach::Reach},
    cli::commands::{HubClient, build_client, contexts::ProxyRoute, request_json},
    k8s::error::CallError,
    util::error::describe,
};

/// The proxy, as the caller has reached it.
pub struct ReachedProxy {
    pub route: ProxyRoute,
    pub client: Client,
    /// What the caller may use, or the user of `--as`.
    pub reach: Result<Reach, CallError>,
}

impl ReachedProxy {
    /// Finds the proxy, which is `None` if there is no route to it or it does not answer. The finding is about `--server`.
    pub async fn connect(
        hub: &HubClient,
        installation: &Installation,
        options: &DoctorOptions,
    ) -> (Option<Self>, Option<Finding>) {
        let Some(route) = ProxyRoute::find(hub, installation, options.server.as_deref()).await else {
            return (None, None);
        };
        let connected = Self::over(route, hub, options).await;
        let finding = options.server.as_ref().map(|server| match &connected {
            Ok(_) => Finding::ok("--server", format!("{server} answers as the proxy")),
            Err(error) => Finding::failed(
                "--server",
                format!("{server}: {}", describe(&**error)),
                "give the proxy's own URL, with a name that is in its certificate",
            ),
        });
        (connected.ok(), finding)
    }

    async fn over(route: ProxyRoute, hub: &HubClient, options: &DoctorOptions) -> anyhow::Result<Self> {
        let client = build_client(&route.cluster, &hub.cluster.user).await?;
        // No member has that name, and any refusal shows that the proxy answers.
        match request_json(&client, &format!("{}/version", route.path("clusters/-")), None, None).await {
            Err(error) if error.is_unanswered() => return Err(error.into()),
            _ => {}
        }
        let reach = route.reach(&client, options.as_user.as_ref()).await;
        let has_grants = reach.as_ref().is_ok_and(|reach| !reach.grants.is_empty());
        Ok(Self { route: if has_grants { route.by_grant() } else { route }, client, reach })
    }
}
