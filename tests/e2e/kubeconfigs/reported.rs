//! Kubeconfigs of kinds that users have reported, in every command that reads one.

use serde_json::json;
use testbed::{Relay, tool};

use super::{Case, EXEC_V1, Lab, far_address, lab, logins::Issuer, overlay, proxy_url, username, utf16};
use crate::world::{MEMBERS, World};

async fn each_command(lab: &Lab, case: &Case) -> Vec<(&'static str, testbed::Output)> {
    let home = case.write(lab);
    let hub = lab.cluster.kubectl("default").kubeconfig;
    let join =
        format!("join --kubeconfig {} --member-kubeconfig kubeconfig --member-context lab --timeout 0s", hub.display());
    let mut doctor = home.flagship("doctor").await;
    // No daemon leads there, which it rightly counts as a failure.
    doctor.code = Some((!doctor.out.contains("it is installed")).into());
    let outputs = vec![
        ("local", home.ask_local().await),
        ("status", home.flagship("status").await),
        ("doctor", doctor),
        ("join", home.flagship(&join).await),
        ("serve", home.serve().await),
    ];
    lab.cluster.try_send("DELETE", &format!("{MEMBERS}/lab"), "").await.unwrap();
    outputs.iter().for_each(|(_, output)| lab.assert_discreet(output));
    outputs
}

#[tokio::test]
async fn every_command_gives_kubectls_result() {
    let (lab, proxy) = (lab().await, Relay::connect_proxy().await);
    let issuer = Issuer::start(lab).await;
    let yaml = format!("printf 'apiVersion: {EXEC_V1}\\nkind: ExecCredential\\nstatus:\\n  token: %s\\n' $TOKEN");
    let plain = json!({"server": format!("http://127.0.0.1:{}", lab.plain_port)});
    let working = [
        lab.case().user(lab.certificate("v1.crt", "v1.key")),
        lab.admin_case()
            .cluster(json!({"certificate-authority-data": lab.data("self.crt"), "tls-server-name": "self.test"})),
        lab.admin_case().cluster(json!({"proxy-url": proxy_url("socks5", &proxy)})),
        lab.admin_case().cluster(json!({"certificate-authority-data": ""})).variable("SSL_CERT_FILE", "lab/ca.crt"),
        lab.case().user(json!({"tokenFile": "lab/filed"})),
        lab.case().user(json!({"exec": lab.plugin(&yaml)})),
        lab.case().user(json!({"exec": overlay(lab.plugin("echo $JSON"), json!({"provideClusterInfo": null}))})),
        lab.case().user(lab.certificate("rsa.crt", "rsa.key")).user(json!({"exec": lab.plugin("exit 1")})),
        lab.case().user(issuer.user()),
        lab.case().user(lab.certificate("rsa.crt", "mislabelled.key")),
        lab.case().cluster(plain).user(json!({"username": "none", "password": "none"})),
        lab.admin_case().encoded(|text| format!("kind: Config\n{text}---\n").into()),
        lab.admin_case().encoded(utf16),
        (lab.admin_case().cluster(far_address(lab)).variable("HTTPS_PROXY", "http://127.0.0.1:1"))
            .variable("NO_PROXY", format!("0.0.0.0:{}", lab.cluster.port)),
    ];
    for (row, case) in working.iter().enumerate() {
        let expected = username(&case.write(lab).ask_kubectl().await);
        issuer.reset();
        let outputs = each_command(lab, case).await;
        assert!(expected.is_some() && username(&outputs[0].1) == expected, "row {row}: {expected:?}, {:?}", outputs[0]);
        assert!(outputs.iter().all(|(_, output)| output.code == Some(0)), "row {row}: {outputs:#?}");
    }

    // kubectl tries plain HTTP here, though the CA shows what was meant.
    let no_scheme = lab.admin_case().cluster(json!({"server": format!("127.0.0.1:{}", lab.cluster.port)}));
    let outputs = each_command(lab, &no_scheme).await;
    assert!(outputs.iter().all(|(_, output)| output.code == Some(0)), "{outputs:#?}");

    for (case, cause) in [
        (
            lab.case().user(json!({"exec": lab.plugin("echo update available; echo $JSON")})),
            "other than an ExecCredential",
        ),
        (lab.case().user(lab.certificate("weak.crt", "weak.key")), "under 2048 bits"),
        (lab.admin_case().user(json!({"username": "a"})), "both a token and a username"),
        (lab.case().user(json!({"token": 12345})), "token has a value of the wrong type"),
    ] {
        for (command, output) in each_command(lab, &case).await {
            assert!(output.code != Some(0) && output.err.contains(cause), "{command}: {output:?}");
        }
    }
}

#[tokio::test]
async fn a_callers_certificate_is_taken_in_any_form_that_can_be_verified_and_else_the_cause_is_named() {
    let world = World::start(&[]).await;
    let user = world.proxy.kubectl("default");
    world.hub.ca.0.write(&user.home, "ca");
    std::fs::write(user.home.join("proxy.crt"), &world.proxy.ca).unwrap();
    let mut pki = user.command("sh", "-ec \"$PKI\"");
    pki.env("PKI", super::PKI);
    testbed::Output::of(pki, "").await.stdout();
    let ask = async |name: &str, tls: &str| {
        let url = format!("{}/healthz", world.proxy.url());
        let arguments = format!("-sS --tls-max {tls} --cacert proxy.crt --cert {name}.crt --key {name}.key {url}");
        testbed::Output::of(user.command("curl", &arguments), "").await.stdout()
    };
    for name in ["v1", "rsa", "p384", "p521", "ed25519"] {
        assert_eq!([ask(name, "1.2").await, ask(name, "1.3").await], ["ok", "ok"], "{name}");
    }
    assert!(ask("authority", "1.3").await.contains("marked as a CA); have it issued with CA:FALSE"));
}

#[tokio::test]
async fn contexts_of_one_cluster_show_it_once_and_every_name_reaches_it() {
    let stage = crate::world::Stage::new().await;
    tokio::join!(stage.put(&stage.east, &["a"]), stage.put(&stage.west, &["a"]));
    let east = stage.east.with_port(stage.east.port);
    let viewer = east.anonymous().with_certificate(stage.east.ca.client("viewer", "none"));
    stage
        .east
        .allow(Some(&stage.ns), "viewer", json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]}))
        .await;
    let contexts = [
        ("shop/api-west-example:6443/jo@corp.example", &**stage.west),
        ("prod-cp1", &east.with_port(stage.east.relay.port)),
        ("prod", &east),
        ("view", &viewer),
    ];
    let user = testbed::Kubectl::with_contexts(&contexts, &stage.ns);
    let local = async |arguments: &str| {
        let arguments = format!("local {}", arguments.replace("kubectl", &tool("kubectl").to_string_lossy()));
        testbed::Output::of(user.command(crate::world::flagship(), &arguments), "").await.stdout()
    };
    let list = "-- kubectl --context all-qualified get configmaps -o name";
    assert_eq!(local(list).await, "configmap/a@prod\nconfigmap/a@west-example\n");
    assert_eq!(local(&format!("--context corp-example {list}")).await, "configmap/a@west-example\n");
    assert_eq!(local(&format!("{list} -l flagship.dev/cluster=corp-example")).await, "configmap/a@corp-example\n");
    for name in ["prod-cp1", "corp-example"] {
        assert_eq!(local(&format!("-- kubectl get configmap a@{name} -o name")).await, format!("configmap/a@{name}\n"));
        assert_eq!(local(&format!("-- kubectl --context {name} get configmap a -o name")).await, "configmap/a\n");
    }
    assert_eq!(local("--parallel 1 --each -- echo ran").await.replace(' ', ""), "prod|ran\nwest-example|ran\n");
}
