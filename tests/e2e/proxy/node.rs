//! Streams against a real kubelet, and real third-party clients.

use std::process::Command;

use serde_json::json;
use testbed::{Kubectl, Node, Output, Process, eventually, expect, free_port, tool, workloads};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{World, flagship};

#[tokio::test]
#[ignore = "needs the real kubelet: make test-node"]
async fn streams_and_tools_work_against_a_real_kubelet() {
    let world = crate::teams::with_grants().await;
    let (node, port) = (Node::start(&world.east, false).await, free_port());
    let script = format!(
        "echo served >/tmp/index.html; httpd -p {port} -h /tmp; echo started; while read line; do echo \"got $line\"; done"
    );
    node.run(&world.east, &world.ns, json!({"name": "web"}), &script).await;
    // A twin that nothing runs, so that a stream to the wrong member fails.
    workloads::running_pod(&world.west, &world.ns, "web", "web").await;
    let qualified = world.view("names", json!({"names": "Qualified"})).await.kubectl(&world.ns);
    let (east, all) = (world.one(&world.east.name).kubectl(&world.ns), world.all.kubectl(&world.ns));

    for over_websocket in [true, false] {
        for (kubectl, pod) in [(&east, "web"), (&all, &world.fill("web@$east"))] {
            Streams { kubectl, pod, over_websocket }.check(port).await;
        }
    }
    an_exec_ends_when_its_caller_loses_access(&world).await;
    an_exec_ends_when_its_caller_may_no_longer_create_one(&world).await;
    helm_manages_a_release(&world, &east, &all).await;
    a_workloads_logs_are_its_own_members(&world, &all).await;
    for view in [&all, &qualified] {
        stern_follows(&world, view).await;
        k9s_shows_twins_and_logs(&world, view).await;
    }
    a_team_has_k9s_and_a_shell_until_its_grant_expires(&world).await;
}

async fn a_team_has_k9s_and_a_shell_until_its_grant_expires(world: &World) {
    let grant = world.add_grant("shop", json!({})).await;
    world.grant_status(&grant, "Bound").await;
    let mine = world.teammate("/mine").kubectl(&world.ns);
    let k9s = K9s::start(world, &mine, "-A -c pods").await;
    k9s.shows("$ns@$east").await;
    k9s.shows("$ns@$west").await;
    workloads::running_pod(&world.west, &world.ns, "aardvark", "late").await;
    k9s.shows("aardvark").await;
    k9s.tmux("send-keys :namespaces Enter").await;
    k9s.shows("namespaces(all)[3]").await;
    k9s.tmux("kill-server").await;

    let shell = mine.spawn(&world.fill("-n $ns@$east exec web -- sh -c 'echo open; sleep 600'"));
    shell.logged("open").await;
    let end = testbed::now() + 3;
    world.hub.patch(&grant, &json!({"spec": {"expires": jiff::Timestamp::from_second(end).unwrap()}})).await;
    shell.exited().await;
    assert!(testbed::now() >= end);
}

/// k9s in a terminal.
struct K9s<'a> {
    world: &'a World,
    kubectl: &'a Kubectl,
}

impl<'a> K9s<'a> {
    async fn start(world: &'a World, kubectl: &'a Kubectl, arguments: &str) -> Self {
        let config = kubectl.home.join(".config/k9s");
        std::fs::create_dir_all(&config).unwrap();
        std::fs::write(config.join("config.yaml"), "k9s: {skipLatestRevCheck: true}").unwrap();
        let k9s = Self { world, kubectl };
        k9s.tmux(&format!("new-session -d -x 200 -y 50 {} --splashless {arguments}", tool("k9s").display())).await;
        k9s
    }

    async fn tmux(&self, arguments: &str) -> String {
        Output::of(self.kubectl.command("tmux", &format!("-u -S tmux.socket {arguments}")), "").await.stdout()
    }

    async fn shows(&self, text: &str) {
        eventually(text, async || {
            let screen = self.tmux("capture-pane -p").await;
            expect(screen.contains(&self.world.fill(text)), screen)
        })
        .await;
    }
}

struct Streams<'a> {
    kubectl: &'a Kubectl,
    pod: &'a str,
    over_websocket: bool,
}

impl Streams<'_> {
    fn command(&self, arguments: &str) -> Command {
        let mut command = self.kubectl.command(tool("kubectl"), &arguments.replace("POD", self.pod));
        for feature in ["KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"] {
            command.env(feature, self.over_websocket.to_string());
        }
        command
    }

    async fn check(&self, port: u16) {
        let exec = Output::of(self.command("exec -v=7 -i POD -- sh -c 'cat; echo oops >&2; exit 3'"), "hello").await;
        assert!(exec.code == Some(3) && exec.out == "hello" && exec.err.contains("oops"), "{exec:?}");
        assert_eq!(exec.err.contains("X-Stream-Protocol-Version"), !self.over_websocket, "it fell back: {exec:?}");

        let content: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
        std::fs::write(self.kubectl.home.join("sent"), &content).unwrap();
        Output::of(self.command("cp sent POD:/tmp/copy"), "").await.stdout();
        Output::of(self.command("cp POD:/tmp/copy received"), "").await.stdout();
        assert!(std::fs::read(self.kubectl.home.join("received")).unwrap() == content);

        let logs = Process::spawn("logs", &mut self.command("logs -f POD"));
        logs.logged("started").await;
        let word = fastrand::u64(..).to_string();
        std::fs::write(self.kubectl.home.join("typed"), format!("{word}\n")).unwrap();
        let _attach = Process::spawn("attach", &mut self.command("attach -i POD <typed"));
        logs.logged(&format!("got {word}")).await;

        let near = free_port();
        let forward = Process::spawn("port-forward", &mut self.command(&format!("port-forward POD {near}:{port}")));
        forward.logged("Forwarding from").await;
        let (mut socket, mut reply) =
            (tokio::net::TcpStream::connect(("127.0.0.1", near)).await.unwrap(), String::new());
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        socket.read_to_string(&mut reply).await.unwrap();
        assert!(reply.ends_with("served\n"), "{reply}");
    }
}

async fn an_exec_ends_when_its_caller_loses_access(world: &World) {
    let (user, client) = world.user("leaver");
    let grant = world.grant(&user, &world.fill("clusters/$east"), &["get", "create"]).await;
    world.east.bind(Some(&world.ns), "cluster-admin", "User", &user).await;
    let kubectl = client.under(&world.fill("/clusters/$east")).kubectl(&world.ns);
    let exec = kubectl.spawn("exec web -- sh -c 'echo inside; sleep 1000'");
    exec.logged("inside").await;
    world.hub.delete(&grant).await;
    exec.exited().await;
}

async fn an_exec_ends_when_its_caller_may_no_longer_create_one(world: &World) {
    let (user, client) = world.user("reader");
    world.grant(&user, &world.fill("clusters/$east"), &["get", "create"]).await;
    let rule = |verb| json!({"apiGroups": [""], "resources": ["*"], "verbs": [verb]});
    world.east.allow(Some(&world.ns), &user, rule("get")).await;
    let binding = world.east.allow(Some(&world.ns), &user, rule("create")).await;
    let kubectl = client.under(&world.fill("/clusters/$east")).kubectl(&world.ns);
    let exec = kubectl.spawn("exec web -- sh -c 'echo inside; sleep 1000'");
    exec.logged("inside").await;
    world.east.delete(&binding).await;
    exec.exited().await;
}

async fn a_workloads_logs_are_its_own_members(world: &World, view: &Kubectl) {
    for site in [&world.east, &world.west] {
        site.kubectl(&world.ns).run("label pod web app=web --overwrite").await.stdout();
        site.create(&world.fill("/apis/apps/v1/namespaces/$ns/deployments"), &workloads::deployment("web")).await;
    }
    for (program, arguments) in [("kubectl", "logs"), ("stern", "--no-follow")] {
        for (site, has_logs) in [(&world.east, true), (&world.west, false)] {
            let command = view.command(tool(program), &format!("{arguments} deploy/web@{}", site.name));
            assert_eq!(
                Output::of(command, "").await.stdout().contains("started"),
                has_logs,
                "{program} on {}",
                site.name
            );
        }
    }
}

async fn helm_manages_a_release(world: &World, kubectl: &Kubectl, view: &Kubectl) {
    let chart = kubectl.home.join("chart");
    std::fs::create_dir_all(chart.join("templates")).unwrap();
    std::fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: chart, version: 1.0.0}").unwrap();
    let template =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: released}\ndata: {colour: '{{ .Values.colour }}'}";
    std::fs::write(chart.join("templates/map.yaml"), template).unwrap();
    for (arguments, colour) in [
        ("install shop ./chart --set colour=red --wait", Some("red")),
        ("upgrade shop ./chart --set colour=blue", Some("blue")),
        ("rollback shop", Some("red")),
        ("uninstall shop", None),
    ] {
        Output::of(kubectl.command(tool("helm"), arguments), "").await.stdout();
        assert_eq!(world.east.get(&world.path("configmaps/released")).await.json()["data"]["colour"].as_str(), colour);
    }

    let (helm, chart) = (tool("helm"), chart.display().to_string());
    let each = |arguments: &str| view.command(flagship(), &format!("each -- {} {arguments}", helm.display()));
    Output::of(each(&format!("upgrade --install fleet {chart} --set colour=green")), "").await.stdout();
    Output::of(kubectl.command(&helm, &format!("upgrade fleet {chart} --set colour=blue")), "").await.stdout();
    for arguments in ["list", "uninstall fleet", "-n $ns@$west uninstall fleet", "-n $ns@$west rollback fleet 1"] {
        world.assert_has(&Output::of(view.command(&helm, &world.fill(arguments)), "").await.complaint(), "/clusters/");
    }
    assert_eq!(world.west.get(&world.path("configmaps/released")).await.ok()["data"]["colour"], "green");
}

async fn stern_follows(world: &World, kubectl: &Kubectl) {
    let stern = Process::spawn("stern", &mut kubectl.command(tool("stern"), "--color never web"));
    stern.logged(&world.fill("web@$east main started")).await;
}

async fn k9s_shows_twins_and_logs(world: &World, kubectl: &Kubectl) {
    let k9s = K9s::start(world, kubectl, &world.fill("-n $ns -c pods")).await;
    k9s.shows("web@$east").await;
    k9s.shows("web@$west").await;
    let late = testbed::unique("zebra");
    workloads::running_pod(&world.west, &world.ns, &late, "zebra").await;
    k9s.shows(&format!("{late}@$west")).await;
    k9s.tmux("send-keys l").await;
    k9s.shows("started").await;

    // The second row is west's Deployment, whose pods have to be west's.
    for (keys, column) in [("Escape", "RESTARTS"), (":deploy Enter", "UP-TO-DATE")] {
        k9s.tmux(&format!("send-keys {keys}")).await;
        k9s.shows(column).await;
    }
    k9s.shows("web@$west").await;
    k9s.tmux("send-keys Down Enter").await;
    k9s.shows("RESTARTS").await;
    k9s.shows("[1]").await;
    let screen = k9s.tmux("capture-pane -p").await;
    assert!(screen.contains(&world.fill(" web@$west")) && !screen.contains(&world.east.name), "{screen}");
    k9s.tmux("kill-server").await;
}
