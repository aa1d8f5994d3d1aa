//! `flagship compare`.

use serde_json::{Value, json};
use testbed::{Output, base64, workloads};

use crate::world::{World, flagship};

async fn compare(world: &World, arguments: &str) -> Output {
    Output::of(world.all.kubectl("default").command(flagship(), &format!("compare -n {} {arguments}", world.ns)), "")
        .await
}

#[tokio::test]
async fn only_what_somebody_has_set_differently_is_drift() {
    let world = World::start(&[]).await;
    let deployments = world.fill("/apis/apps/v1/namespaces/$ns/deployments");
    for site in [&world.east, &world.west] {
        site.create(&deployments, &workloads::deployment("web")).await;
        site.kubectl(&world.ns).run("expose deployment web --port 80 --type NodePort").await.stdout();
    }
    world.east.patch(&format!("{deployments}/web/status"), &json!({"status": {"replicas": 1}})).await;
    assert_eq!(
        compare(&world, "deploy/web").await.stdout(),
        world.fill("deployments.apps/web: 2 alike ($east, $west)\n")
    );
    compare(&world, "svc").await.stdout();

    world.west.kubectl(&world.ns).run("set image deployment web web=web:2").await.stdout();
    world.east.create(&deployments, &workloads::deployment("canary")).await;
    let drift = compare(&world, "Deployment").await;
    let expected = "deployments.apps/canary: 1 alike ($east)\n  $west: missing\ndeployments.apps/web: 1 alike ($east)\n  \
        $west: spec.template.spec.containers[web].image is web:2, not registry.example/web:1.0\n\
        0 of 2 deployments.apps are alike on every member that was read\n";
    assert_eq!((drift.code, drift.out), (Some(1), world.fill(expected)));
    let report: Value = serde_json::from_str(&compare(&world, "deployments.apps/web -o json").await.out).unwrap();
    assert_eq!(report["objects"][0]["groups"][1]["differences"][0]["value"], "web:2");

    // A member that lacks the kind lacks its objects.
    let widgets = world.add_crd(&world.east, &[]).await;
    world.east.create(&widgets, &world.widget("a", json!({}))).await;
    world.assert_has(&compare(&world, &world.fill("widgets.$ns.example")).await.out, "$west: missing");
}

#[tokio::test]
async fn a_secrets_values_are_never_printed() {
    let world = World::start(&[]).await;
    for (site, data) in
        [(&world.east, "{password: hunter-east}"), (&world.west, "{password: hunter-west, pin: hunter-pin}")]
    {
        let secret = format!(
            "{{apiVersion: v1, kind: Secret, metadata: {{name: login, annotations: {data}}}, stringData: {data}}}"
        );
        site.kubectl(&world.ns).run_with_input("apply -f -", &secret).await.stdout();
    }
    for arguments in ["secret/login", "secrets -o json", "secrets.v1. -o yaml"] {
        let Output { code, out, .. } = compare(&world, arguments).await;
        assert!(code == Some(1) && out.contains("data.password") && out.contains("data.pin"), "{out}");
        assert!(!out.contains("hunter") && !out.contains(&base64("hunter")), "{out}");
    }
}

#[tokio::test]
async fn what_it_cannot_tell_is_neither_alike_nor_drift() {
    let world = World::start(&[]).await;
    world.put(&world.east, &["a"]).await;
    let cannot_tell = |output: Output, reason: &str| {
        assert_eq!(output.code, Some(2), "{output:?}");
        world.assert_has(&output.err, reason);
    };
    cannot_tell(compare(&world, "cm/typo").await, "no member has configmaps \"typo\"");
    cannot_tell(compare(&world, "cm -l name=typo").await, "no member has configmaps in $ns");
    cannot_tell(compare(&world, &world.fill("cm/a@$east")).await, "leave out @MEMBER");
    compare(&world, &world.fill("cm/a -l flagship.dev/cluster!=$west")).await.stdout();
    cannot_tell(compare(&world, "cofigmaps").await, "kubectl api-resources");
    let on_one_member = world.east.kubectl(&world.ns).command(flagship(), "compare cm");
    cannot_tell(Output::of(on_one_member, "").await, "is not a view");
    world.lose(&world.west).await;
    cannot_tell(compare(&world, "cm/a").await, "cannot read $west");
}
