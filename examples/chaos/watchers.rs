//! Clients that list and watch through the proxy as an informer does, and change replica at every break.

use std::{cell::RefCell, convert::Infallible, time::Duration};

use serde_json::Value;
use testbed::Client;
use tokio::time::{sleep, timeout};

use crate::{
    history::{Change, MEMBERS, Stretch, Watcher},
    load::CONFIG_MAPS,
    truth::Lines,
    world::{World, attempt},
};

/// A watch that is silent for this long may be on a frozen replica.
const SILENCE: Duration = Duration::from_secs(3);

pub struct Watchers([RefCell<Watcher>; 4]);

impl Watchers {
    pub fn new() -> Self {
        let scopes: [(_, &[_]); 4] = [
            ("/views/warn", &MEMBERS),
            ("/views/warn", &MEMBERS),
            ("/views/fail", &MEMBERS),
            ("/clusters/west", &["west"]),
        ];
        Self(scopes.map(|(scope, members)| RefCell::new(Watcher { scope, members, stretches: Vec::new() })))
    }

    pub fn seen(&self) -> Vec<Watcher> {
        self.0.iter().map(|watcher| watcher.borrow().clone()).collect()
    }

    pub async fn run(&self, world: &World) -> Infallible {
        // The first keeps its watch for as long as it can. The others resume often.
        let seconds = [3600, 2, 3, 4];
        futures::future::join_all((0..4).map(|index| inform(world, &self.0[index], index, seconds[index]))).await[0]
    }
}

fn change(kind: &str, object: &Value, watcher: &Watcher) -> Change {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
    let member = match watcher.members {
        [only] => (*only).to_owned(),
        _ => text("/metadata/annotations/flagship.dev~1cluster"),
    };
    let name = text("/metadata/name").replace(&format!("@{member}"), "");
    Change { member, kind: kind.to_owned(), name, serial: text("/data/serial") }
}

async fn inform(world: &World, watcher: &RefCell<Watcher>, mut replica: usize, seconds: u32) -> Infallible {
    let (scope, mut version) = (watcher.borrow().scope, None);
    loop {
        let proxy = world.proxy(replica, scope);
        version = match version {
            None => list(&proxy, watcher).await,
            Some(version) => watch(world, &proxy, watcher, version, seconds).await,
        };
        replica += 1;
        sleep(Duration::from_millis(200)).await;
    }
}

/// A list that admits to being partial is not used.
async fn list(proxy: &Client, watcher: &RefCell<Watcher>) -> Option<String> {
    let list = attempt(proxy, "GET", CONFIG_MAPS, &Value::Null).await.filter(|it| it.warnings().is_empty())?.json();
    let listed = list["items"].as_array()?.iter().map(|item| change("ADDED", item, &watcher.borrow())).collect();
    watcher.borrow_mut().stretches.push(Stretch { listed, ..Stretch::default() });
    list["metadata"]["resourceVersion"].as_str().map(str::to_owned)
}

/// Returns the version to resume from, unless it has expired.
async fn watch(
    world: &World,
    proxy: &Client,
    watcher: &RefCell<Watcher>,
    mut version: String,
    seconds: u32,
) -> Option<String> {
    let note = |edit: &dyn Fn(&mut Stretch)| edit(watcher.borrow_mut().stretches.last_mut().unwrap());
    let path =
        format!("{CONFIG_MAPS}?watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}");
    let Ok(Ok(reply)) = timeout(SILENCE, proxy.open("GET", &path, "")).await else { return Some(version) };
    let mut code = u64::from(reply.status().as_u16());
    let mut lines = Lines::new(reply.into_body());
    note(&|stretch| stretch.resumptions += usize::from(code == 200));
    while code == 200
        && let Ok(Some(event)) = timeout(SILENCE, lines.next()).await
    {
        let (kind, object) = (event["type"].as_str().unwrap(), &event["object"]);
        if kind == "ERROR" {
            code = object["code"].as_u64().unwrap();
            break;
        } else if kind != "BOOKMARK" {
            let change = change(kind, object, &watcher.borrow());
            note(&|stretch| stretch.events.push(change.clone()));
        }
        version = object["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    }
    note(&|stretch| (stretch.has_expired, stretch.may_expire) = (code == 410, world.may_expire.get()));
    (code != 410).then_some(version)
}
