//! Seeded variations of a kubeconfig, each given to kubectl and to flagship. `FLAGSHIP_TEST_SEED` chooses other ones.

use serde_json::{Value, json};
use testbed::{Ca, Relay, base64, free_port};

use super::{Case, EXEC_V1, Lab, far_address, lab, overlay, proxy_url, username, utf16};

/// How many cases combine variations, after each has been tried alone.
const COMBINATIONS: usize = 80;

fn clusters(lab: &Lab, proxy: &Relay) -> Vec<Value> {
    let (url, ca) = (lab.cluster.url(), lab.read("ca.crt"));
    let other_ca = Ca::new("other").pem().to_owned();
    let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let wrapped = base64(&ca).as_bytes().chunks(60).map(String::from_utf8_lossy).collect::<Vec<_>>().join("\n");
    let with_ca = |pem: String| json!({"certificate-authority-data": base64(pem)});
    vec![
        json!({"server": format!("{url}/")}),
        json!({"server": url.replace("https://127.0.0.1", "HTTPS://localhost")}),
        json!({"server": format!("http://127.0.0.1:{}", lab.plain_port), "tls-server-name": null}),
        json!({"server": format!("http://0.0.0.0:{}", lab.plain_port), "tls-server-name": null}),
        json!({"server": format!("http://127.0.0.1:{}", lab.plain_port), "proxy-url": proxy_url("http", proxy)}),
        json!({"server": format!("https://127.0.0.1:{}", free_port())}),
        json!({"server": 7}),
        far_address(lab),
        json!({"tls-server-name": "api.internal"}),
        json!({"tls-server-name": "wrong.test"}),
        json!({"tls-server-name": "", "proxy-url": "", "certificate-authority": "", "extensions": null}),
        json!({"insecure-skip-tls-verify": null, "disable-compression": true, "unknown": {"a": 1}}),
        json!({"extensions": [{"name": "a", "extension": {"b": null}}]}),
        json!({"insecure-skip-tls-verify": true}),
        json!({"insecure-skip-tls-verify": true, "certificate-authority-data": null}),
        json!({"insecure-skip-tls-verify": "true"}),
        json!({"certificate-authority": "lab/ca.crt"}),
        json!({"certificate-authority": "lab/ca.crt", "certificate-authority-data": ""}),
        json!({"certificate-authority": "missing", "certificate-authority-data": null}),
        json!({"certificate-authority-data": ""}),
        json!({"certificate-authority-data": wrapped}),
        json!({"certificate-authority-data": lab.data("self.crt"), "tls-server-name": "self.test"}),
        with_ca(other_ca.clone()),
        with_ca(format!("# other\n{other_ca}\nsome text\n{ca}").replace('\n', "\r\n")),
        with_ca(format!("{damaged}{ca}")),
        with_ca(damaged.to_owned()),
        json!({"proxy-url": proxy_url("http", proxy)}),
        json!({"proxy-url": proxy_url("socks5", proxy)}),
        json!({"proxy-url": format!("socks5://127.0.0.1:{}", proxy.port)}),
        json!({"proxy-url": format!("http://127.0.0.1:{}", proxy.port)}),
        json!({"proxy-url": "ftp://127.0.0.1:1"}),
    ]
}

fn users(lab: &Lab) -> Vec<Value> {
    let token = &lab.cluster.admin_token;
    let exec = |more: Value| json!({"exec": overlay(lab.plugin("echo $JSON"), more)});
    let prints = |script: &str| json!({"exec": lab.plugin(script)});
    let printed = |status: Value| {
        let credential = json!({"apiVersion": EXEC_V1, "kind": "ExecCredential", "status": status});
        exec(json!({"command": "printf", "args": ["%s", credential.to_string()]}))
    };
    let oidc =
        json!({"idp-issuer-url": "https://127.0.0.1:1", "client-id": "a", "id-token": lab.read("refreshed").trim()});
    vec![
        json!({"token": token}),
        json!({"token": format!("{token} ")}),
        json!({"token": "wrong"}),
        json!({"token": 12345}),
        json!({"tokenFile": "lab/filed"}),
        json!({"tokenFile": "lab/filed", "token": token}),
        json!({"tokenFile": "missing"}),
        json!({"tokenFile": "missing", "token": token}),
        json!({"tokenFile": "", "username": "", "client-key": null, "as": "", "as-groups": [], "exec": null}),
        json!({"auth-provider": null, "client-certificate-data": "", "client-key-data": ""}),
        json!({"username": "none", "password": "none"}),
        json!({"password": "none"}),
        lab.certificate("rsa.crt", "rsa.key"),
        lab.certificate("rsa.crt", "pkcs8.key"),
        lab.certificate("rsa.crt", "mislabelled.key"),
        lab.certificate("rsa.crt", "encrypted.key"),
        lab.certificate("rsa.crt", "p384.key"),
        lab.certificate("both.pem", "both.pem"),
        lab.certificate("v1.crt", "v1.key"),
        lab.certificate("p384.crt", "p384.key"),
        lab.certificate("p521.crt", "p521.key"),
        lab.certificate("ed25519.crt", "ed25519.key"),
        lab.certificate("authority.crt", "authority.key"),
        json!({"client-certificate": "lab/p384.crt", "client-key": "lab/p384.key"}),
        json!({"client-certificate": "lab/p384.crt"}),
        json!({"client-key": "missing"}),
        json!({"as": "somebody", "as-groups": ["a", "b"], "as-user-extra": {"c/d": ["e"]}, "as-uid": "1"}),
        json!({"as-groups": ["a"]}),
        exec(json!({})),
        exec(json!({"provideClusterInfo": null, "installHint": null})),
        exec(json!({"command": "/bin/sh", "interactiveMode": "IfAvailable"})),
        exec(json!({"interactiveMode": "Always"})),
        exec(json!({"interactiveMode": null})),
        exec(json!({"apiVersion": format!("{EXEC_V1}beta1")})),
        exec(json!({"apiVersion": format!("{EXEC_V1}alpha1")})),
        exec(
            json!({"apiVersion": format!("{EXEC_V1}beta1"), "interactiveMode": "", "args": ["-c", "echo $JSON | sed s,/v1,/v1beta1,"]}),
        ),
        exec(json!({"command": "no-such-plugin", "args": null})),
        exec(
            json!({"provideClusterInfo": true, "args": ["-c", "echo $KUBERNETES_EXEC_INFO | grep -q 'server.:.https' && echo $JSON"]}),
        ),
        prints(&format!("printf 'apiVersion: {EXEC_V1}\\nkind: ExecCredential\\nstatus:\\n  token: %s\\n' $TOKEN")),
        prints("echo update available; echo $JSON"),
        prints("echo update available >&2; echo; echo $JSON; echo"),
        prints("echo $JSON; exit 1"),
        prints("echo $TOKEN"),
        printed(json!({"clientCertificateData": lab.read("v1.crt"), "clientKeyData": lab.read("v1.key")})),
        printed(json!({"token": token, "clientCertificateData": lab.read("v1.crt")})),
        printed(json!({"token": token, "expirationTimestamp": "2001-01-01T00:00:00Z"})),
        printed(json!({"token": token, "expirationTimestamp": null})),
        printed(json!({"token": token, "expirationTimestamp": "soon"})),
        json!({"auth-provider": {"name": "oidc", "config": oidc}}),
        json!({"auth-provider": {"name": "oidc", "config": overlay(oidc.clone(), json!({"client-id": null}))}}),
        json!({"auth-provider": {"name": "gcp", "config": null}}),
    ]
}

fn environments(lab: &Lab, proxy: &Relay) -> Vec<Vec<(&'static str, String)>> {
    let url = proxy_url("http", proxy);
    let except = |name, list: String| vec![("HTTPS_PROXY", url.clone()), (name, list)];
    vec![
        vec![("HTTPS_PROXY", url.clone())],
        vec![("HTTPS_PROXY", String::new()), ("https_proxy", url.replace("http://", ""))],
        vec![("HTTPS_PROXY", proxy_url("socks5", proxy))],
        vec![("HTTP_PROXY", url.clone())],
        vec![("ALL_PROXY", url.clone())],
        except("NO_PROXY", format!("example.test, 0.0.0.0:{}", lab.cluster.port)),
        except("NO_PROXY", "0.0.0.0:1,.0".to_owned()),
        except("no_proxy", "0.0.0.0/8".to_owned()),
        except("NO_PROXY", "*".to_owned()),
        vec![("SSL_CERT_FILE", lab.files.join("ca.crt").display().to_string())],
    ]
}

const ENCODINGS: [fn(String) -> Vec<u8>; 12] = [
    utf16,
    |text| format!("\u{feff}{}", text.replace('\n', " \r\n")).into(),
    |text| format!("kind: Config\ncontexts: []\n{text}").into(),
    |text| format!("{text}users: []\n").into(),
    |text| format!("---\n# a comment\n{text}---\n").into(),
    |text| format!("{text}---\nusers: []\n").into(),
    |text| format!("{text}preferences:\nextensions: null\nunknown: [1]\n").into(),
    |text| text.replace("apiVersion: v1\nkind: Config\n", "").into(),
    |text| text.replace("kind: Config", "kind: Secret").into(),
    |text| text.replace("users:\n", "users:\n- name: lab\n  user: {}\n").into(),
    |text| {
        text.replace(
            "users:\n",
            "users:\n- name: other\n  user: &base {as-uid: ''}\n- name: third\n  user: {<<: *base}\n",
        )
        .into()
    },
    |text| text.replace("user: lab}", "user: missing}").into(),
];

#[tokio::test]
async fn flagship_works_where_kubectl_does_and_fails_where_it_does() {
    let (lab, proxy) = (lab().await, Relay::connect_proxy().await);
    let (clusters, users, environments) = (clusters(lab, &proxy), users(lab), environments(lab, &proxy));
    let in_environment = |case: Case, variables: &Vec<_>| Case { variables: variables.clone(), ..case };
    let mut cases: Vec<Case> = clusters.iter().map(|fields| lab.admin_case().cluster(fields.clone())).collect();
    cases.extend(users.iter().map(|fields| lab.case().user(fields.clone())));
    cases.extend(
        environments.iter().map(|variables| in_environment(lab.admin_case().cluster(far_address(lab)), variables)),
    );
    cases.extend(ENCODINGS.map(|encode| lab.admin_case().encoded(encode)));

    let seed = std::env::var("FLAGSHIP_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..COMBINATIONS {
        let mut case = if random.bool() { lab.case().cluster(far_address(lab)) } else { lab.case() };
        // Half of the variations fail alone, so most cases have few.
        if random.u8(..3) == 0 {
            case = case.cluster(random.choice(&clusters).unwrap().clone());
        }
        for _ in 0..2 {
            case = case.user(random.choice(&users).unwrap().clone());
        }
        if random.u8(..4) == 0 {
            case = case.encoded(random.choice(ENCODINGS).unwrap());
        }
        cases.push(in_environment(case, random.choice(&environments).unwrap()));
    }

    let (mut differences, mut working) = (Vec::new(), 0);
    let long_word = regex::Regex::new("[A-Za-z0-9+/_-]{60,}").unwrap();
    for case in &cases {
        let home = case.write(lab);
        let before = proxy.connections();
        let expected = home.ask_kubectl().await;
        let between = proxy.connections();
        let actual = home.ask_local().await;
        lab.assert_discreet(&actual);
        let theirs = username(&expected).map(|name| (name, between > before));
        let ours = username(&actual).map(|name| (name, proxy.connections() > between));
        working += usize::from(theirs.is_some());
        if ours != theirs {
            let file = std::fs::read(&home.kubectl.kubeconfig).unwrap();
            let shortened = long_word.replace_all(&String::from_utf8_lossy(&file), "...").into_owned();
            differences.push(format!(
                "{shortened}{:?}\nkubectl: {theirs:?} {}\nflagship: {ours:?} {}",
                case.variables, expected.err, actual.err
            ));
        }
    }
    println!("{} kubeconfigs, of which kubectl can use {working}", cases.len());
    assert!(differences.is_empty(), "with seed {seed}:\n{}", differences.join("\n\n"));
    assert!(working > cases.len() / 3 && working < cases.len() * 3 / 4, "{working} of {}", cases.len());
}
