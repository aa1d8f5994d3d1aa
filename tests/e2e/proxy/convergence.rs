//! An unmodified informer on a view, while everything around it fails.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    config::Kubeconfig,
    runtime::{reflector, watcher},
};
use serde_json::json;
use testbed::{eventually, expect};

use crate::world::{MEMBERS, World, text};

#[tokio::test]
async fn reflectors_end_equal_to_the_members_after_writes_outages_and_restarts() {
    let mut world = World::start(&[]).await;
    let view = world.view("names", json!({"names": "Qualified"})).await;
    let kubeconfig = Kubeconfig::from_yaml(&view.kubeconfig().to_string()).unwrap();
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    let api = Api::<ConfigMap>::namespaced(config.try_into().unwrap(), &world.ns);
    let stores =
        [watcher::Config::default().page_size(3), watcher::Config::default().streaming_lists()].map(|config| {
            let (store, writer) = reflector::store();
            let pause_after_errors =
                |event: Result<_, _>| tokio::time::sleep(Duration::from_millis(100) * event.is_err().into());
            tokio::spawn(reflector(writer, watcher(api.clone(), config)).for_each(pause_after_errors));
            store
        });

    let (mut random, collection) = (fastrand::Rng::with_seed(7), world.path("configmaps"));
    for step in 0..400 {
        let (site, name) = ([&world.east, &world.west][random.usize(..2)], random.u8(..12).to_string());
        let (path, object) =
            (format!("{collection}/{name}"), json!({"metadata": {"name": name}, "data": {"step": step.to_string()}}));
        match random.u8(..100) {
            ..35 => drop(site.send("POST", &collection, &object).await),
            35..65 => drop(site.send("PUT", &path, &object).await),
            65..85 => drop(site.send("DELETE", &path, &json!({})).await),
            85..88 => site.relay.cut(),
            88..90 => site.relay.stall(),
            90..92 => site.relay.reset(),
            92.. => site.relay.restore(),
        }
        let relabel = async |test: &str| {
            world
                .hub
                .patch(&format!("{MEMBERS}/{}", world.west.name), &json!({"metadata": {"labels": {"test": test}}}))
                .await
        };
        match step {
            150 => drop(relabel("elsewhere").await),
            180 => drop(relabel(&world.ns).await),
            100 | 250 | 350 => world.daemon.restart().await,
            _ => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }

    let mut truth = BTreeMap::new();
    for site in [&world.east, &world.west] {
        site.relay.restore();
        for item in site.get(&collection).await.ok()["items"].as_array().unwrap() {
            truth.insert(format!("{}@{}", text(&item["metadata"]["name"]), site.name), text(&item["data"]["step"]));
        }
    }
    assert!(truth.len() > 5);
    for store in stores {
        eventually("the reflector to converge", async || {
            let entry =
                |object: &std::sync::Arc<ConfigMap>| (object.name_any(), object.data.as_ref().unwrap()["step"].clone());
            let state: BTreeMap<String, String> = store.state().iter().map(entry).collect();
            expect(state == truth, (state, &truth))
        })
        .await;
    }
}
