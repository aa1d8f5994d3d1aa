//! Proxmox VE's API on loopback, with its documented oddities, and the requests that a kubelet makes.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use http::request::Parts;
use rcgen::{CertificateParams, DistinguishedName, DnType};
use serde_json::{Value, json};

use crate::{Ca, FakeReply, FakeServer, base64, fake::fields, scratch, unique};

pub const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
pub const TOKEN: &str = "flagship@pve!csr=a-proxmox-secret";

#[derive(Default)]
pub struct State {
    /// As the guest list shows them, and with `config`, `pending` changes to that, and the addresses that a VM's
    /// `agent` or a container reports.
    pub guests: Vec<Value>,
    /// What the login may do, on every path.
    pub privileges: Vec<&'static str>,
    pub is_down: bool,
    pub tickets: Vec<String>,
    pub paths: Vec<String>,
}

pub struct Proxmox {
    state: Arc<Mutex<State>>,
    server: FakeServer,
}

impl Proxmox {
    pub async fn start() -> Self {
        let state = Arc::new(Mutex::new(State { privileges: vec!["VM.Audit"], ..State::default() }));
        let shared = state.clone();
        let answer = move |head: Parts, body: bytes::Bytes| {
            let (code, data) = shared.lock().unwrap().answer(&head, &body);
            async move {
                tokio::time::sleep(Duration::from_secs(if code == 401 { 3 } else { 0 })).await;
                FakeReply::new(code, if code == 595 { String::new() } else { json!({"data": data}).to_string() })
            }
        };
        Self { server: FakeServer::start(Some((&Ca::new("pve"), "http/1.1")), answer).await, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Adds a running VM with one cloud-init setting, changed by `overrides`. A null removes a field.
    pub fn add(&self, name: &str, ipconfig: &str, overrides: Value) {
        let guests = &mut self.state().guests;
        let mut guest = json!({
            "type": "qemu", "vmid": 100 + guests.len(), "node": "pve-1", "name": name, "status": "running", "template": 0,
            "config": {"name": name, "net0": "virtio=BC:24:11:00:00:01,bridge=vmbr0", "ipconfig0": ipconfig},
        });
        guest.as_object_mut().unwrap().extend(overrides.as_object().cloned().unwrap());
        guest.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        guests.push(guest);
    }

    /// The module's `proxmox` section, with a token or else a password.
    pub fn config(&self, has_token: bool) -> Value {
        let (ca_file, secret_file) = (scratch("pve").join("ca.crt"), scratch("pve").join("secret"));
        std::fs::write(&ca_file, &self.server.client.ca).unwrap();
        std::fs::write(&secret_file, format!("{}\r\n", if has_token { TOKEN } else { "p&ss word" })).unwrap();
        match (has_token, self.server.client.url()) {
            (true, url) => json!({"url": url, "ca_file": ca_file, "token_file": secret_file}),
            (false, url) => {
                json!({"url": url, "ca_file": ca_file, "username": "flagship@pve", "password_file": secret_file})
            }
        }
    }
}

impl State {
    fn answer(&mut self, head: &Parts, body: &[u8]) -> (u16, Value) {
        let (path, query) =
            (head.uri.path().strip_prefix("/api2/json/").unwrap_or_default(), head.uri.query().unwrap_or_default());
        self.paths.push(path.to_owned());
        let has = |name: &str, value: String| head.headers.get(name).is_some_and(|it| *it == *value);
        if self.is_down {
            return (503, Value::Null);
        } else if head.method == "POST"
            && path == "access/ticket"
            && fields(body) == fields(b"username=flagship@pve&password=p%26ss+word")
        {
            self.tickets.push(format!("PVE:flagship@pve:{}::c2ln+/==", unique("ticket")));
            return (200, json!({"ticket": self.tickets.last(), "CSRFPreventionToken": "x"}));
        } else if !has("authorization", format!("PVEAPIToken={TOKEN}"))
            && !self.tickets.iter().any(|it| has("cookie", format!("PVEAuthCookie={it}")))
        {
            return (401, Value::Null);
        }
        let may = |privilege: &str| self.privileges.contains(&privilege);
        match path.splitn(5, '/').collect::<Vec<_>>()[..] {
            ["access", "permissions"] => {
                let granted: Value = self.privileges.iter().map(|&privilege| (privilege, 1)).collect();
                (200, json!({"/": granted, "/pool": granted, "/vms": granted}))
            }
            ["cluster", "resources"] if query == "type=vm" => {
                let is_shown =
                    |key: &str| !matches!(key, "config" | "pending" | "agent") && (key != "pool" || may("Pool.Audit"));
                let mut guests = if may("VM.Audit") { self.guests.clone() } else { Vec::new() };
                guests.iter_mut().for_each(|it| it.as_object_mut().unwrap().retain(|key, _| is_shown(key)));
                (200, guests.into())
            }
            ["nodes", ..] if !may("VM.Audit") => (403, Value::Null),
            ["nodes", .., rest] if rest.starts_with("agent/") && !may("VM.GuestAgent.Audit") => (403, Value::Null),
            ["nodes", "offline", ..] => (595, Value::Null),
            ["nodes", node, kind, id, rest] => {
                let guest = self.guests.iter().find(|it| {
                    it["node"] == node && it["type"] == kind && Some(&it["vmid"]) == id.parse::<Value>().ok().as_ref()
                });
                match (guest, rest) {
                    (Some(guest), "config") => {
                        (200, guest.get("pending").filter(|_| query != "current=1").unwrap_or(&guest["config"]).clone())
                    }
                    (Some(guest), "agent/network-get-interfaces")
                        if let Some(addresses) = guest["agent"].as_array().filter(|_| kind == "qemu") =>
                    {
                        let entries: Value =
                            addresses.iter().chain([&json!("127.0.0.1")]).map(|it| json!({"ip-address": it})).collect();
                        (200, json!({"result": [{"name": "down0"}, {"name": "eth0", "ip-addresses": entries}]}))
                    }
                    (Some(guest), "interfaces") if kind == "lxc" => {
                        let interface =
                            |it: &Value| json!({"name": "eth0", "inet": format!("{}/24", it.as_str().unwrap())});
                        (200, guest["agent"].as_array().into_iter().flatten().map(interface).collect())
                    }
                    _ => (500, Value::Null),
                }
            }
            _ => (501, Value::Null),
        }
    }
}

/// What a node's kubelet would send, with `change` made to the request inside.
pub fn signing_request(name: &str, node: &str, names: &[&str], change: impl FnOnce(&mut CertificateParams)) -> Value {
    let mut params = CertificateParams::new(names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>()).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    change(&mut params);
    let pem = params
        .serialize_request(&rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
        .unwrap()
        .pem()
        .unwrap();
    let spec = json!({"signerName": "kubernetes.io/kubelet-serving", "usages": ["digital signature", "server auth"], "request": base64(pem)});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Has the admin act as a node.
pub fn as_node(admin: &crate::Client, node: &str) -> crate::Client {
    admin
        .with_header("impersonate-user", &format!("system:node:{node}"))
        .with_header("impersonate-group", "system:nodes")
}
