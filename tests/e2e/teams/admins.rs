//! Members' admins, narrowed members, and what `join` and `doctor` say about a team.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use testbed::{Cluster, eventually, expect};

use super::{GRANTS, RBAC};
use crate::{
    install::Newcomer,
    world::{MEMBERS, text},
};

async fn until_admins(member: &Cluster, binding: &str, wanted: &[&str]) {
    let names = |binding: &Value| {
        binding["subjects"].as_array().into_iter().flatten().map(|it| text(&it["name"])).collect::<BTreeSet<_>>()
    };
    member.until(&format!("{RBAC}/clusterrolebindings/{binding}"), |binding| names(binding).iter().eq(wanted)).await;
}

impl Newcomer {
    async fn until_doctor_prints(&self, flags: &str, words: &[&str]) {
        eventually(words[0], async || {
            let output = self.shell(&format!("flagship doctor {flags}")).await;
            expect(words.iter().all(|word| output.out.contains(word)), output)
        })
        .await;
    }

    async fn until_grant_is(&self, reason: &str) {
        self.hub.until(&format!("{GRANTS}/shop"), |grant| grant["status"]["conditions"][0]["reason"] == reason).await;
    }
}

#[tokio::test]
async fn admins_follow_the_hub_where_flagship_has_the_right_and_doctor_shows_the_rest() {
    let it = Newcomer::start().await;
    it.live(async {
        it.follow("guides/install.md", ..1).await;
        it.shell("kubectl create clusterrolebinding ex --clusterrole cluster-admin --group ex-admins").await.stdout();
        // The hub's own copy of the binding must not count as the hub's word.
        it.shell("flagship join east --member-context east; flagship join home --member-context hub").await.stdout();
        let token = it.edge.prepare_as_member().await;
        it.hub.register("flagship-system", json!({"name": "edge"}), &it.edge, &token).await;
        until_admins(&it.east, "flagship-hub-admins", &["ex-admins", "hub:system:masters"]).await;

        it.shell("kubectl delete clusterrolebinding ex; kubectl create clusterrolebinding ops --clusterrole cluster-admin --group ops").await.stdout();
        for member in [&it.east, &it.hub] {
            until_admins(member, "flagship-hub-admins", &["hub:system:masters", "ops"]).await;
        }
        let may_bind = "kubectl --context east auth can-i bind clusterroles/cluster-admin --as system:serviceaccount:flagship-system:flagship-hub";
        assert_eq!(it.shell(may_bind).await.out, "no\n");
        it.until_doctor_prints("", &["warn  admins of edge: not cluster-admin there: hub:system:masters, ops"]).await;
        // As with the credential of an imported cluster.
        it.hub.patch("/api/v1/namespaces/flagship-system/secrets/edge", &json!({"stringData": {"token": it.edge.admin_token}})).await;
        it.shell("kubectl label membercluster edge env=dev").await.stdout();
        until_admins(&it.edge, "flagship-hub-admins", &["hub:system:masters", "ops"]).await;

        it.shell("flagship join east --member-context east --admin-group fleet-admins --admin-group dba; flagship join east --member-context east").await.stdout();
        assert_eq!(it.hub.get(&format!("{MEMBERS}/east")).await.ok()["spec"]["adminGroups"], json!(["fleet-admins", "dba"]));
        it.hub.patch(&format!("{MEMBERS}/east"), &json!({"spec": {"adminGroups": ["fleet-admins"]}})).await;
        until_admins(&it.east, "flagship-hub-admins", &["fleet-admins"]).await;
        // flagship acts in no group that it is merely told to remove.
        it.hub.patch(&format!("{MEMBERS}/east"), &json!({"spec": {"adminGroups": ["other"]}})).await;
        it.until_doctor_prints("", &["FAIL  admins of east: still cluster-admin there, although they should not be: fleet-admins"]).await;
        it.shell("flagship join east --member-context east --hub-admins").await.stdout();
        until_admins(&it.east, "flagship-hub-admins", &["hub:system:masters", "ops"]).await;
        assert!(!it.shell("flagship doctor").await.stdout().contains("admins of"));
    })
    .await;
}

#[tokio::test]
async fn join_and_doctor_serve_a_team_on_a_narrowed_member() {
    let it = Newcomer::start().await;
    it.live(async {
        it.follow("guides/install.md", ..1).await;
        let join = async |flags: &str| it.shell(&format!("flagship join east --member-context east {flags}")).await;
        assert!(join("--read-only").await.complaint().contains("needs constrained impersonation"));
        assert_eq!(it.east.get("/api/v1/namespaces/flagship-system").await.code, 404);

        join("-l env=prod --impersonate-user admin --impersonate-user sam --impersonate-group fleet-admins --impersonate-group shop").await.stdout();
        it.shell("kubectl --context east create namespace shop; kubectl --context east create clusterrole pods --verb list --resource pods").await.stdout();
        it.hub
            .apply(
                "{apiVersion: flagship.dev/v1alpha1, kind: AccessGrant, metadata: {name: shop},
                  spec: {subjects: [{kind: Group, name: shop}], namespaces: [shop], clusterRole: pods}}\n---\n\
                 {apiVersion: flagship.dev/v1alpha1, kind: AccessGrant, metadata: {name: old},
                  spec: {subjects: [{kind: User, name: sam}], clusterRole: view, expires: '2020-01-01T00:00:00Z'}}\n---\n\
                 {apiVersion: flagship.dev/v1alpha1, kind: ClusterView, metadata: {name: empty}, spec: {selector: {matchLabels: {a: b}}}}\n---\n\
                 {apiVersion: flagship.dev/v1alpha1, kind: ClusterView, metadata: {name: prod}, spec: {}}",
            )
            .await;
        it.until_grant_is("Forbidden").await;
        // A group that it may not impersonate must not cost them what they have already.
        let sam = "--as sam --as-group shop";
        it.until_doctor_prints(sam, &["FAIL  grant shop: Forbidden", "may not act in the group", "ok    member east", "FAIL  view empty: NoMembers"]).await;
        join("--bind-role pods").await.stdout();
        it.until_grant_is("Bound").await;
        let told = ["the grant shop gives pods in shop on east, at /mine", "the grant old expired at 2020", "system:flagship:grant:shop:shop:pods"];
        it.until_doctor_prints(sam, &told).await;
        it.until_doctor_prints("--as sam", &["neither a grant nor the hub's RBAC admits them", "no grant selects it for sam"]).await;
        let rule = json!({"apiGroups": ["proxy.flagship.dev"], "resources": ["views/proxy"], "resourceNames": ["prod"], "verbs": ["get"]});
        it.hub.allow(None, "sam", rule).await;
        it.until_doctor_prints("--as sam", &["they may use /views/prod", "ok    member east: it is reachable, and sees sam"]).await;
        let dead = it.shell(&format!("flagship doctor --server https://127.0.0.1:{}", testbed::free_port())).await;
        assert!(dead.code == Some(1) && dead.out.contains("FAIL  --server"), "{dead:?}");

        let status: Value = it.shell("flagship status -o json").await.stdout().parse().unwrap();
        assert_eq!([&status["views"][0]["reason"], &status["grants"][0]["summary"]], ["NoMembers", "pods in shop for shop"]);

        let hub_side = join("--dry-run --only hub").await.stdout();
        assert!(hub_side.contains("env: prod") && !hub_side.contains("kind: ClusterRole") && !hub_side.contains(" token:"), "{hub_side}");
        let both = join("--dry-run").await.stdout();
        assert!(both.starts_with("# On the member east\n") && both.ends_with(&hub_side), "{both}");
        let unchanged = "flagship join east --member-context east --dry-run --only member | kubectl --context east diff --server-side -f -";
        it.shell(unchanged).await.stdout();
    })
    .await;
}
