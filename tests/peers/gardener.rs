//! flagship beside the real gardener-resource-manager and Rancher Fleet. gardenlet is scripted.

use std::cell::RefCell;

use serde_json::{Value, json};
use testbed::{
    Cluster, Daemon, Etcd, Process, free_port,
    gardenlet::{self, Gardenlet},
    grpc::claims,
    now, unbase64,
};

use crate::{
    fleet::{self, FleetManager},
    peers,
    sites::flagship,
};

const CONTROL_PLANE: &str = "shoot--shop--web";
const ACCOUNT: &str = "serviceaccount.resources.gardener.cloud/";
const TARGET: &str = "token-requestor.resources.gardener.cloud/target-secret-";

/// A seed, a shoot, and the daemon's token.
async fn landscape() -> (Cluster, Cluster, String) {
    let etcd = Etcd::start();
    let (seed, shoot) = tokio::join!(
        Cluster::start("seed", &etcd, &[]),
        Cluster::start("shoot", &etcd, &["--api-audiences=kubernetes,gardener"])
    );
    let (token, ..) = tokio::join!(
        seed.prepare_as_hub(flagship()),
        gardenlet::install_crds(&seed),
        seed.create_namespace(CONTROL_PLANE)
    );
    (seed, shoot, token)
}

fn run_resource_manager(seed: &Cluster, shoot: &Cluster) -> Process {
    let kubectl = seed.kubectl(CONTROL_PLANE);
    seed.ca.server(&["localhost"]).write(&kubectl.home, "tls");
    let listener = || json!({"bindAddress": "127.0.0.1", "port": free_port()});
    let mut webhooks = listener();
    webhooks["tls"] = json!({"serverCertDir": kubectl.home});
    let config = json!({
        "apiVersion": "resourcemanager.config.gardener.cloud/v1alpha1", "kind": "ResourceManagerConfiguration",
        "sourceClientConnection": {"namespaces": [CONTROL_PLANE]}, "targetClientConnection": {},
        "leaderElection": {"leaderElect": false},
        "server": {"webhooks": webhooks, "healthProbes": listener(), "metrics": listener()},
        "controllers": {"tokenRequestor": {"enabled": true}},
    });
    std::fs::write(kubectl.home.join("config.yaml"), config.to_string()).unwrap();
    let mut command = kubectl.command(peers().join("gardener-resource-manager"), "--config=config.yaml");
    Process::spawn("gardener-resource-manager", command.env("TARGET_KUBECONFIG", shoot.kubectl("default").kubeconfig))
}

#[tokio::test]
#[ignore = "needs the real gardener-resource-manager and Fleet: make test-peers"]
async fn a_bundles_workload_lasts_through_a_shoots_whole_life() {
    let (seed, shoot, token) = landscape().await;
    let manager = Cluster::start("manager", &Etcd::start(), &[]).await;
    let (_fleet, ()) = tokio::join!(
        FleetManager::start(&manager),
        seed.apply(include_str!("../../manifests/components/gardener/rbac.yaml"))
    );
    let to_manager = format!("gardener.fleet={{kubeconfig: {:?}}}", manager.kubectl("default").kubeconfig);
    let _daemon =
        Daemon::spawn(flagship(), &seed.with_token(&token), "flagship-system", &["gardener.enabled=true", &to_manager]);
    let resource_manager = RefCell::new(Some(run_resource_manager(&seed, &shoot)));
    let gardenlet = Gardenlet::new(&seed, CONTROL_PLANE, "shoot-fleet-agent", &shoot);

    let (bundles, workload) =
        (format!("{}/namespaces/clusters/bundles", fleet::API), "/api/v1/namespaces/default/configmaps/shop");
    let spec = |stage: &str| {
        let content =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shop"}, "data": {"stage": stage}});
        let targets = json!([{"clusterSelector": {"matchLabels": {"corebundle": "true"}}}]);
        json!({"resources": [{"name": "shop.yaml", "content": content.to_string()}], "targets": targets})
    };
    let bundle = json!({"apiVersion": "fleet.cattle.io/v1alpha1", "kind": "Bundle", "metadata": {"name": "shop"}, "spec": spec("new")});
    manager.create(&bundles, &bundle).await;
    // A change that arrives shows that Fleet has dealt with all before it, and the UID that nothing was made anew.
    let deploy = async |stage: &str| {
        manager.patch(&format!("{bundles}/shop"), &json!({"spec": spec(stage)})).await;
        shoot.until(workload, |it| it["data"]["stage"] == stage).await["metadata"]["uid"].take()
    };
    let member = "/apis/flagship.dev/v1alpha1/memberclusters/shop--web";
    let until_connected =
        async || seed.until(member, |it| it["status"]["conditions"][0]["reason"] == "Connected").await;

    gardenlet.create().await;
    let uid = on_nodes(&shoot, deploy("created")).await;
    until_connected().await;

    gardenlet.set_hibernated(true, async || drop(resource_manager.take())).await;
    assert_eq!(seed.get(member).await.ok()["spec"]["suspended"], true);
    gardenlet
        .set_hibernated(false, async || drop(resource_manager.replace(Some(run_resource_manager(&seed, &shoot)))))
        .await;
    until_connected().await;

    let rest = async {
        assert_eq!(deploy("woken").await, uid);

        let in_fleet = "/api/v1/namespaces/clusters/secrets/kubecfg-oneweb";
        let old = manager.get(in_fleet).await.ok()["data"].take();
        let access = format!("/api/v1/namespaces/{CONTROL_PLANE}/secrets/shoot-access-extension-shoot-fleet-agent");
        seed.patch(&access, &json!({"metadata": {"annotations": {format!("{ACCOUNT}token-renew-timestamp"): null}}}))
            .await;
        manager.until(in_fleet, |secret| secret["data"] != old).await;
        assert_eq!(deploy("renewed").await, uid);

        gardenlet.migrate().await;
        assert_eq!(deploy("migrating").await, uid);
        gardenlet.restore("two").await;
        until_connected().await;
        assert_eq!(deploy("restored").await, uid);
        let clusters = format!("{}/namespaces/clusters/clusters", fleet::API);
        let listed = manager.get(&clusters).await.ok()["items"].take();
        assert_eq!(
            json!([listed[0]["metadata"]["name"], listed[0]["metadata"]["labels"]["seed"], listed[1]]),
            json!(["oneweb", "two", null])
        );

        gardenlet.delete(false).await;
        manager.until_gone(&format!("{clusters}/oneweb")).await;
    };
    on_nodes(&shoot, rest).await;
    let rights =
        "/apis/rbac.authorization.k8s.io/v1/clusterroles/extensions.gardener.cloud:extension-shoot-fleet-agent:shoot";
    assert_eq!([seed.get(member).await.code, shoot.get(rights).await.code], [404; 2]);
}

/// Runs Fleet's agent meanwhile, as a shoot does that is awake.
async fn on_nodes<T>(shoot: &Cluster, story: impl Future<Output = T>) -> T {
    tokio::select! { outcome = story => outcome, never = fleet::run_agent(shoot) => match never {} }
}

/// A Secret's annotations and its keys. In them, `$n` stands for its name.
fn token_requests(shoot: &Cluster) -> Vec<(Value, Value)> {
    let of_account = |name: &str, value: &str| json!({format!("{ACCOUNT}{name}"): value});
    let target =
        |name: &str, namespace: &str| json!({format!("{TARGET}name"): name, format!("{TARGET}namespace"): namespace});
    let mut kubeconfig = shoot.anonymous().kubeconfig();
    kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"] = testbed::base64("stale").into();
    let annotations = [
        json!({}),
        of_account("token-expiration-duration", "1h30m"),
        of_account("token-expiration-duration", "720h"),
        of_account("token-renew-timestamp", ""),
        of_account("token-renew-timestamp", "2020-01-01T00:00:00Z"),
        of_account("labels", ""),
        of_account("labels", "null"),
        of_account("labels", r#"{"a":"b"}"#),
        of_account("inject-ca-bundle", "true"),
        of_account("inject-ca-bundle", "yes"),
        target("$n", "default"),
        target("", ""),
        target("$n", ""),
    ];
    let keys = [
        json!({}),
        json!({"token": "stale", "bundle.crt": "stale", "other": "kept"}),
        json!({"kubeconfig": kubeconfig.to_string()}),
    ];
    annotations.iter().flat_map(|annotations| keys.iter().map(|keys| (annotations.clone(), keys.clone()))).collect()
}

/// What a requestor has made of the Secret `name`, without what differs each time.
async fn outcome(seed: &Cluster, shoot: &Cluster, name: &str) -> Value {
    let renew_at = |secret: &Value| {
        let time = secret["metadata"]["annotations"][format!("{ACCOUNT}token-renew-timestamp")].as_str()?;
        Some(time.parse::<jiff::Timestamp>().ok()?.as_second() - now()).filter(|&seconds| seconds > 0)
    };
    let source =
        seed.until(&format!("/api/v1/namespaces/{CONTROL_PLANE}/secrets/{name}"), |it| renew_at(it).is_some()).await;
    let token = |token: &str| {
        let Some(claims) = token.contains('.').then(|| claims(token)) else { return json!(token) };
        let lifetime = claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap();
        let share = renew_at(&source).unwrap() * 100 / lifetime.min(86_400);
        json!([
            claims["sub"].as_str().unwrap().replace(name, "$n"),
            claims["aud"],
            lifetime,
            (76..=84).contains(&share)
        ])
    };
    let entry = |(key, value): (&String, &Value)| {
        let described = match (key.as_str(), unbase64(value)) {
            ("token", text) => token(&text),
            ("kubeconfig", text) => {
                let kubeconfig: Value = serde_saphyr::from_str(&text).unwrap();
                json!([
                    token(kubeconfig["users"][0]["user"]["token"].as_str().unwrap_or_default()),
                    kubeconfig["clusters"][0]["cluster"]
                ])
            }
            (_, text) => text.into(),
        };
        (key.clone(), described)
    };
    let contents = |secret: &Value| secret["data"].as_object().into_iter().flatten().map(entry).collect::<Value>();
    let target = shoot.get(&format!("/api/v1/namespaces/default/secrets/{name}")).await.json();
    let account = shoot.get(&format!("/api/v1/namespaces/default/serviceaccounts/{name}")).await.ok();
    json!({
        "source": contents(&source), "target": contents(&target),
        "account": [account["metadata"]["labels"], account["automountServiceAccountToken"]],
    })
}

#[tokio::test]
#[ignore = "needs the real gardener-resource-manager: make test-peers"]
async fn our_token_requestor_does_what_gardeners_does() {
    let (seed, shoot, token) = landscape().await;
    seed.register("flagship-system", json!({"name": "web"}), &shoot, &shoot.prepare_as_member().await).await;
    shoot.apply(include_str!("../../manifests/member/token-minting.yaml")).await;
    seed.apply(include_str!("../../manifests/components/token-requestor/rbac.yaml")).await;
    seed.bind(Some(CONTROL_PLANE), "flagship-token-secrets", "User", "system:serviceaccount:flagship-system:flagship")
        .await;

    let requests = token_requests(&shoot);
    let outcomes = async |prefix: &str| {
        let secrets = format!("/api/v1/namespaces/{CONTROL_PLANE}/secrets");
        let mut outcomes = Vec::new();
        for (index, (annotations, keys)) in requests.iter().enumerate() {
            let labels = json!({"resources.gardener.cloud/purpose": "token-requestor", "resources.gardener.cloud/class": "shoot"});
            let mut secret =
                json!({"metadata": {"name": "$n", "labels": labels, "annotations": annotations}, "stringData": keys});
            secret["metadata"]["annotations"][format!("{ACCOUNT}name")] = "$n".into();
            secret["metadata"]["annotations"][format!("{ACCOUNT}namespace")] = "default".into();
            let name = format!("{prefix}-{index}");
            let account = json!({"metadata": {"name": name, "labels": {"earlier": "label"}}});
            shoot.create("/api/v1/namespaces/default/serviceaccounts", &account).await;
            seed.create(&secrets, &secret.to_string().replace("$n", &name).parse().unwrap()).await;
            outcomes.push(outcome(&seed, &shoot, &name).await);
        }
        outcomes
    };
    let resource_manager = run_resource_manager(&seed, &shoot);
    let theirs = outcomes("theirs").await;
    drop(resource_manager);

    let grant =
        "{default_member: web, accounts: ['*'], target_namespaces: [default], class: shoot, audiences: [gardener]}";
    let settings =
        ["token_requestor.enabled=true".to_owned(), format!("token_requestor.namespaces={{{CONTROL_PLANE}: {grant}}}")];
    let _daemon = Daemon::spawn(flagship(), &seed.with_token(&token), "flagship-system", &settings);
    let ours = outcomes("ours").await;
    let differences: Vec<String> = (0..requests.len())
        .filter(|&index| ours[index] != theirs[index])
        .map(|index| format!("{}\n  theirs: {}\n  ours: {}", requests[index].0, theirs[index], ours[index]))
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
