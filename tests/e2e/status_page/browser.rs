//! Headless Chromium, driven over its DevTools pipe. It resolves no name, so it reaches only loopback.

use std::{path::Path, process::Stdio};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use testbed::{PATIENCE, eventually, expect, scratch};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::timeout,
};

use crate::world::text;

pub struct Browser {
    /// Every event so far.
    pub events: Vec<Value>,
    session: Option<String>,
    commands: ChildStdin,
    replies: BufReader<ChildStdout>,
    _process: Child,
}

impl Browser {
    pub async fn start() -> Self {
        // Its sandbox needs privileges that containers lack. It exits when the pipe closes.
        let script = "exec chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run \
            --disable-background-networking --disable-component-update --disable-sync --disable-extensions \
            --disable-breakpad --no-proxy-server --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' \
            --user-data-dir=\"$HOME\" --remote-debugging-pipe about:blank 3<&0 4>&1 </dev/null >/dev/null 2>&1";
        let (mut command, home) = (Command::new("sh"), scratch("chromium"));
        // Its temporary directory holds a socket, whose path has to be short.
        command
            .args(["-c", script])
            .env("HOME", &home)
            .current_dir(&home)
            .env("TMPDIR", ".")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.kill_on_drop(true).spawn().unwrap();
        let (commands, replies) = (process.stdin.take().unwrap(), BufReader::new(process.stdout.take().unwrap()));
        let mut browser = Self { events: Vec::new(), session: None, commands, replies, _process: process };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"})).await;
        let attached =
            browser.call("Target.attachToTarget", json!({"targetId": tab["targetId"], "flatten": true})).await;
        browser.session = Some(text(&attached["sessionId"]));
        for domain in ["Network", "Log", "Runtime"] {
            browser.call(&format!("{domain}.enable"), json!({})).await;
        }
        browser
    }

    pub async fn call(&mut self, method: &str, params: Value) -> Value {
        const GONE: &str = "Chromium has exited, or is missing; install the package chromium";
        let mut command = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            command["sessionId"] = session.as_str().into();
        }
        self.commands.write_all(format!("{command}\0").as_bytes()).await.expect(GONE);
        loop {
            let mut bytes = Vec::new();
            timeout(PATIENCE, self.replies.read_until(0, &mut bytes)).await.expect("Chromium is silent").unwrap();
            let message: Value = serde_json::from_slice(bytes.strip_suffix(&[0]).expect(GONE)).unwrap();
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].clone();
            }
            self.events.push(message);
        }
    }

    pub async fn eval(&mut self, expression: &str) -> Value {
        let reply = self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true})).await;
        assert!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        reply["result"]["value"].clone()
    }

    pub async fn until(&mut self, condition: &str) {
        eventually(condition, async || expect(self.eval(condition).await == true, "false")).await;
    }

    pub async fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url})).await;
        self.until("location.protocol === 'http:' && document.readyState === 'complete'").await;
    }

    pub async fn emulate(&mut self, width: u32, scheme: &str) {
        let screen = json!({"width": width, "height": 1000, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.call("Emulation.setEmulatedMedia", json!({"features": features})).await;
    }

    /// Saves the whole page in `target/tmp`, for a person to look at.
    pub async fn screenshot(&mut self, name: &str) {
        let shot = self.call("Page.captureScreenshot", json!({"captureBeyondViewport": true})).await;
        let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("status-page-{name}.png"));
        std::fs::write(file, BASE64_STANDARD.decode(text(&shot["data"])).unwrap()).unwrap();
    }
}
