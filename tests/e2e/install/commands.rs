//! `join`, `leave`, `status` and `doctor` when things are not as they should be.

use testbed::{Ca, azure::jwt, eventually, expect, unbase64};

use super::*;
use crate::world::until_code;

const SECRET: &str = "/api/v1/namespaces/flagship-system/secrets/member-east";

impl Newcomer {
    /// Waits until doctor fails with all of these words.
    async fn doctor_says(&self, words: &[&str]) {
        eventually(words[0], async || {
            let output = self.shell("flagship doctor").await;
            expect(output.code == Some(1) && words.iter().all(|word| output.out.contains(word)), output)
        })
        .await;
    }

    /// `kubeconfig`, `each` and `join`, from the hub's own context, once east and edge have joined.
    pub async fn check_fleet_commands(&self) {
        let contexts = async |flags: &str| {
            let list = "kubectl --kubeconfig printed config get-contexts -o name";
            self.shell(&format!("flagship kubeconfig {flags} >printed; {list}")).await
        };
        assert_eq!(contexts("").await.stdout(), "all\nall-qualified\neast\nedge\nviews/prod\n");
        self.shell("kubectl label membercluster east tier=gold").await.stdout();
        assert_eq!(contexts("-l tier=gold").await.stdout(), "east\n");
        assert!(contexts("eats").await.complaint().contains("there is no MemberCluster \"eats\""));
        assert!(contexts("prod").await.complaint().contains("write views/prod"));

        let pods = "-- kubectl -n shop get pods -o name";
        let listed = self.shell(&format!("flagship each --view prod --parallel 1 {pods}")).await.stdout();
        assert_eq!(listed, "east | pod/web\nedge | pod/web\n");
        // Carl has no grant on a view, but may read the MemberClusters.
        let rule = json!({"apiGroups": ["proxy.flagship.dev"], "resources": ["clusters/proxy"], "resourceNames": ["east"], "verbs": ["get"]});
        self.hub.allow(None, "carl", rule).await;
        self.hub.bind(None, "flagship-viewer", "User", "carl").await;
        let carl = self.hub.with_certificate(self.hub.ca.client("carl", "team-shop")).kubectl("default").kubeconfig;
        let listed = self.shell(&format!("flagship each --kubeconfig {carl:?} -l tier=gold {pods}")).await.stdout();
        assert_eq!(listed, "east | pod/web\n");

        let join = async |flags: &str| self.shell(&format!("flagship join east --member-context east {flags}")).await;
        assert_eq!(join("--label 'team=a b'").await.code, Some(2));
        let dead = format!("--server https://127.0.0.1:{}", free_port());
        assert!(join(&dead).await.complaint().contains("nothing was changed"));
        assert_eq!(self.hub.get(&format!("{MEMBERS}/east")).await.ok()["spec"]["server"], self.east.url());
    }

    /// Once its first renewal is over, which would otherwise write over what a test does to it.
    async fn token(&self) -> String {
        let is_renewed =
            |secret: &Value| secret["metadata"]["annotations"].to_string().contains("token-renew-timestamp");
        unbase64(&self.hub.until(SECRET, is_renewed).await["data"]["token"])
    }
}

#[tokio::test]
async fn doctor_names_each_cause_and_join_repairs_it() {
    let it = Newcomer::start().await;
    it.doctor_says(&["FAIL  CRD memberclusters.flagship.dev: it is not installed", "flagship crds | kubectl apply"])
        .await;
    assert!(
        it.shell("flagship join east --member-context east").await.complaint().contains("has no MemberCluster CRD")
    );
    it.live(async {
        it.follow("guides/install.md", ..1).await;
        let join = async |flags: &str| it.shell(&format!("flagship join east --member-context east {flags}")).await;
        assert!(join("--dry-run").await.stdout().contains("kind: MemberCluster"));
        assert_eq!(
            [it.hub.get(SECRET).await.code, it.east.get("/api/v1/namespaces/flagship-system").await.code],
            [404, 404]
        );
        let joined = join("--label env=prod").await;
        assert!(joined.err.contains("root there") && joined.out == "membercluster/east is ready\n", "{joined:?}");

        for (damage, words) in [
            (
                json!({"ca.crt": Ca::new("other").pem()}),
                ["FAIL  member east: UntrustedCertificate", "the CA in its Secret is wrong"],
            ),
            (
                json!({"token": jwt(&json!({"exp": 1000}))}),
                ["FAIL  member east: CredentialExpired", "flagship join east --member-context east"],
            ),
        ] {
            it.token().await;
            it.hub
                .patch(
                    SECRET,
                    &json!({"metadata": {"labels": {"resources.gardener.cloud/purpose": null}}, "stringData": damage}),
                )
                .await;
            it.doctor_says(&words).await;
            join("").await.stdout();
        }
        it.shell("kubectl --context east delete clusterrolebinding flagship-hub").await.stdout();
        it.doctor_says(&["FAIL  member east: flagship lacks impersonation rights"]).await;
        assert!(
            it.shell("flagship doctor --server https://127.0.0.1:1").await.out.contains("lacks impersonation"),
            "with no way to the proxy"
        );
        it.shell("kubectl delete clusterrolebinding flagship-principal").await.stdout();
        it.doctor_says(&["may not update memberclusters", "components/principal/rbac.yaml"]).await;
        it.shell("kubectl apply -k fleet").await.stdout();

        // Narrowing and labels outlast a join that does not repeat them.
        let old = it.token().await;
        join("--impersonate-user admin --impersonate-user system:ann --impersonate-group fleet-admins").await.stdout();
        let warned = join("--rotate").await.err;
        assert!(!warned.contains("anybody") && warned.contains("may still act as the admins"), "{warned}");
        until_code(&it.east.with_token(&old), "/api", 401).await;
        it.shell(
            "kubectl create clusterrolebinding viewers --clusterrole flagship-viewer --user system:ann --user bob",
        )
        .await
        .stdout();
        let seen = it.shell("flagship doctor --as system:ann").await.stdout();
        assert!(seen.contains("sees system:ann as \"hub:system:ann\""), "{seen}");
        assert!(it.shell("flagship doctor --as bob").await.out.contains("lacks impersonation"));

        assert!(
            it.shell("flagship join twin --member-context east").await.complaint().contains("already the member east")
        );
        assert!(
            it.shell("flagship join east --member-context edge")
                .await
                .complaint()
                .contains("belongs to another cluster")
        );
        assert!(it.shell("flagship leave east --member-context edge").await.complaint().contains("is another cluster"));
        let printed = it.shell("flagship join edge --agent | kubectl --context edge apply -f -").await.stdout();
        assert!(printed.contains("deployment.apps/flagship-agent created"), "{printed}");
        it.hub
            .until(&format!("{MEMBERS}/edge"), |member| member["status"]["conditions"][0]["reason"] == "Connected")
            .await;
        assert!(
            it.shell("flagship join edge --member-context edge --rotate").await.complaint().contains("add --agent")
        );
        let flags = "--impersonate-user ann --no-admin-binding --with argocd --image mine --server https://hub.example";
        let first = it.shell(&format!("flagship join far --agent {flags}")).await.stdout();
        let again = it.shell("flagship join far --agent --rotate").await.stdout();
        let differing: Vec<_> = first.lines().zip(again.lines()).filter(|(first, again)| first != again).collect();
        assert!(first.contains("mine") && differing.len() == 2, "only the token and the pod's revision: {differing:?}");
        it.shell("flagship leave far --force").await.stdout();

        let bob = it.hub.with_certificate(it.hub.ca.client("bob", "-")).kubectl("default").kubeconfig;
        let status: Value =
            it.shell(&format!("flagship status --kubeconfig {bob:?} -o json")).await.stdout().parse().unwrap();
        assert_eq!([&status["members"][0]["labels"]["env"], &status["members"][1]["transport"]], ["prod", "tunnel"]);
        assert!(
            status["leader"] == true
                && status["agents"][0]["connected"] == true
                && status["modules"][0]["running"] == true
        );
        assert!(it.shell("flagship status").await.stdout().contains("\nMEMBER   STATE       TRANSPORT"));

        assert!(it.shell("flagship leave edge").await.complaint().contains("nothing was changed"));
        assert!(it.shell("flagship leave edge --force").await.err.contains("stay on the member"));
        it.shell("flagship leave edge --member-context edge; flagship leave east").await.stdout();
        assert!(
            it.shell("flagship leave east --member-context east").await.complaint().contains("there is no member east")
        );
    })
    .await;
}

#[tokio::test]
async fn a_glob_joins_many_under_the_operator_role_and_says_that_nothing_renews() {
    let it = Newcomer::start().await;
    it.shell("kubectl apply -k manifests").await.stdout();
    it.live(async {
        it.hub.until("/api/v1/namespaces/flagship-system/configmaps/flagship-info", |_| true).await;
        it.shell("kubectl create clusterrolebinding olga --clusterrole flagship-operator --user olga").await.stdout();
        it.shell("kubectl -n flagship-system create rolebinding olga --role flagship-operator --user olga")
            .await
            .stdout();
        let olga = it.hub.with_certificate(it.hub.ca.client("olga", "-")).kubectl("default").kubeconfig;
        let flags = format!("--kubeconfig {olga:?} --member-kubeconfig $KUBECONFIG --no-admin-binding -o json");
        it.shell("kubectl config set-context twin-a --cluster east --user east; kubectl config set-context twin-b --cluster east --user east").await.stdout();
        let twins = it.shell("flagship join --member-context 'twin-*' --dry-run").await;
        assert!(twins.err.contains("already the member twin-"), "{twins:?}");
        let output = it.shell(&format!("flagship join --member-context 'e*' {flags}")).await;
        assert_eq!(output.err.matches("nothing will renew").count(), 2, "{output:?}");
        let joined: Value = output.stdout().parse().unwrap();
        assert_eq!(
            [&joined[0]["name"], &joined[1]["name"], &joined[1]["ready"]],
            [&json!("east"), &json!("edge"), &json!(true)]
        );
        assert!(
            !it.shell("kubectl --context east get clusterrolebindings -o name")
                .await
                .stdout()
                .contains("flagship-hub-admins")
        );
        let checked = it.shell(&format!("flagship doctor --kubeconfig {olga:?}")).await.stdout();
        assert!(!checked.contains("not checked") && checked.contains("sees you as \"olga\""), "{checked}");
        assert!(
            it.shell("flagship kubeconfig").await.complaint().contains("neither proxy.public_url nor the APIService")
        );
        assert!(it.shell("flagship join x --agent").await.complaint().contains("runs no principal"));
        assert_eq!(it.shell("flagship join x").await.code, Some(2));
        it.shell("source <(flagship completions bash); complete -p flagship").await.stdout();
    })
    .await;
}
