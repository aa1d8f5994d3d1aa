//! AccessGrants, `/mine`, guarded views, flagship's own login, and the audit log.

mod admins;
mod audit;
mod grants;
mod guards;
mod login;
mod mine;

use serde_json::{Value, json};
use testbed::Client;
use tokio::sync::OnceCell;

use crate::world::{World, servers};

pub const GRANTS: &str = "/apis/flagship.dev/v1alpha1/accessgrants";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// The built-in roles are empty without a controller-manager. flagship may bind `absent` too, which no member has.
const ROLES: &str = "
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: editor}, rules: [
  {apiGroups: [''], resources: [configmaps, pods, pods/log, pods/exec], verbs: ['*']},
  {apiGroups: ['', apps], resources: [namespaces, deployments], verbs: [get, list, watch]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: reader}, rules: [
  {apiGroups: [''], resources: [configmaps, namespaces], verbs: [get, list, watch]}]}
---
";

/// A world whose daemon serves AccessGrants.
pub async fn with_grants() -> World {
    static PREPARED: OnceCell<()> = OnceCell::const_new();
    let prepare = || async {
        let servers = servers().await;
        servers.hub.0.apply(include_str!("../../manifests/components/access/rbac.yaml")).await;
        let rights =
            include_str!("../../manifests/member/access.yaml").replace("admin, edit, view", "editor, reader, absent");
        for (member, _) in [&servers.east, &servers.west] {
            member.apply(&format!("{ROLES}{rights}")).await;
        }
    };
    PREPARED.get_or_init(prepare).await;
    World::start(&["access.enabled=true", "access.admins=false", "access.resync_interval=3s"]).await
}

impl World {
    /// Creates a grant for the group `team`, of `editor` in the test's namespace unless `spec` says otherwise. Returns
    /// its path.
    pub async fn add_grant(&self, name: &str, spec: Value) -> String {
        let mut whole =
            json!({"subjects": [{"kind": "Group", "name": "team"}], "namespaces": [self.ns], "clusterRole": "editor"});
        whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        whole.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let name = format!("{name}-{}", self.ns);
        self.create_own(GRANTS, "AccessGrant", &name, whole).await;
        format!("{GRANTS}/{name}")
    }

    /// Waits until the `Ready` condition of a grant's present spec has this reason, and returns its status.
    pub async fn grant_status(&self, path: &str, reason: &str) -> Value {
        let has_reason = |grant: &Value| {
            let ready = &grant["status"]["conditions"][0];
            ready["reason"] == reason && ready["observedGeneration"] == grant["metadata"]["generation"]
        };
        self.hub.until(path, has_reason).await["status"].take()
    }

    /// `scope` of the proxy, as somebody in the group `team`.
    pub fn teammate(&self, scope: &str) -> Client {
        self.proxy.with_certificate(self.hub.ca.client("ann", "team")).under(&self.fill(scope))
    }
}

/// What a SelfSubjectAccessReview answers.
async fn may(client: &Client, attributes: Value) -> bool {
    let review = json!({"spec": {"resourceAttributes": attributes}});
    client.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review).await["status"]["allowed"] == true
}
