//! The entries of a kubeconfig. As in Go, a field that is absent, null or empty is not set.
//!
//! An entry is decoded only when a context needs it, so a broken one fails no other. No error quotes a value, and
//! nothing here implements `Debug`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::invalid;
use crate::{net::error::TransportError, util::json::elements};

/// The entry of a cluster's `extensions` that is meant for its exec plugin.
pub const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    pub server: String,
    pub tls_server_name: String,
    pub insecure_skip_tls_verify: bool,
    pub certificate_authority: String,
    pub certificate_authority_data: String,
    pub proxy_url: String,
    pub disable_compression: bool,
    pub extensions: Vec<Value>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    pub client_certificate: String,
    pub client_certificate_data: String,
    pub client_key: String,
    pub client_key_data: String,
    pub token: String,
    #[serde(rename = "tokenFile")]
    pub token_file: String,
    pub username: String,
    pub password: String,
    #[serde(rename = "as")]
    pub as_user: String,
    pub as_uid: String,
    pub as_groups: Vec<String>,
    pub as_user_extra: BTreeMap<String, Vec<String>>,
    pub auth_provider: Option<AuthProvider>,
    pub exec: Option<Exec>,
    pub extensions: Vec<Value>,
    #[serde(skip)]
    pub origin: Option<Origin>,
}

/// Where a user is written down, and so where its refreshed tokens are saved.
#[derive(Clone, Serialize)]
pub struct Origin {
    pub file: PathBuf,
    pub name: String,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct AuthProvider {
    pub name: String,
    pub config: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exec {
    pub api_version: String,
    pub command: String,
    pub args: Vec<String>,
    pub env: Vec<Variable>,
    pub install_hint: String,
    pub provide_cluster_info: bool,
    pub interactive_mode: String,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

/// What a context's own entry says.
#[derive(Default, Deserialize, Eq, Hash, PartialEq)]
#[serde(default)]
pub struct References {
    pub cluster: String,
    pub user: String,
    pub namespace: String,
}

/// A context with its cluster and its user.
pub struct Context {
    pub name: String,
    pub cluster: Cluster,
    pub user: User,
    pub namespace: Option<String>,
}

/// One kubeconfig, or several merged.
#[derive(Clone, Default)]
pub struct Kubeconfig {
    pub current_context: Option<String>,
    clusters: BTreeMap<String, Entry>,
    users: BTreeMap<String, Entry>,
    contexts: BTreeMap<String, Entry>,
}

#[derive(Clone)]
struct Entry {
    fields: Value,
    /// `None` for a kubeconfig that is not a file.
    file: Option<PathBuf>,
    /// Whether its file has another entry of this name.
    is_repeated: bool,
}

impl Kubeconfig {
    /// The entries of `document`, which was read from `file`.
    pub fn new(document: &Value, file: Option<&Path>) -> Self {
        let section = |section: &str, field: &str| {
            let mut entries = BTreeMap::<String, Entry>::new();
            for named in elements(document, section) {
                let entry = || Entry {
                    fields: without_nulls(&named[field]),
                    file: file.map(Path::to_owned),
                    is_repeated: false,
                };
                let name = named["name"].as_str().unwrap_or_default().to_owned();
                entries.entry(name).and_modify(|first| first.is_repeated = file.is_some()).or_insert_with(entry);
            }
            entries
        };
        Self {
            current_context: document["current-context"].as_str().filter(|name| !name.is_empty()).map(str::to_owned),
            clusters: section("clusters", "cluster"),
            users: section("users", "user"),
            contexts: section("contexts", "context"),
        }
    }

    /// Adds what a later file has. The first entry of a name wins.
    pub fn merge(mut self, mut later: Self) -> Self {
        later.clusters.append(&mut self.clusters);
        later.users.append(&mut self.users);
        later.contexts.append(&mut self.contexts);
        Self { current_context: self.current_context.or(later.current_context), ..later }
    }

    /// In name order.
    pub fn context_names(&self) -> Vec<&str> {
        self.contexts.keys().map(String::as_str).collect()
    }

    pub fn user_names(&self) -> Vec<&str> {
        self.users.keys().map(String::as_str).collect()
    }

    pub fn references(&self, context: &str) -> Result<References, TransportError> {
        decode(&self.contexts, "context", context)
    }

    /// The namespace of a context, if it has one.
    pub fn namespace(&self, context: &str) -> Option<String> {
        Some(self.references(context).ok()?.namespace).filter(|namespace| !namespace.is_empty())
    }

    pub fn cluster(&self, name: &str) -> Result<Cluster, TransportError> {
        let mut cluster: Cluster = decode(&self.clusters, "cluster", name)?;
        resolve_paths(&self.clusters[name], [&mut cluster.certificate_authority]);
        Ok(cluster)
    }

    pub fn user(&self, name: &str) -> Result<User, TransportError> {
        let mut user: User = decode(&self.users, "user", name)?;
        let entry = &self.users[name];
        // A command without a slash is looked for on PATH.
        let command = user.exec.as_mut().map(|exec| &mut exec.command).filter(|command| command.contains('/'));
        let files = [&mut user.client_certificate, &mut user.client_key, &mut user.token_file];
        resolve_paths(entry, files.into_iter().chain(command));
        user.origin = entry.file.clone().map(|file| Origin { file, name: name.to_owned() });
        Ok(user)
    }

    /// The context `name`, or else the current one.
    pub fn context(&self, name: Option<&str>) -> Result<Context, TransportError> {
        let name = name.or(self.current_context.as_deref());
        let name = name.ok_or_else(|| invalid("the kubeconfig has no current context; name one"))?;
        let references = self.references(name)?;
        let cluster = self.cluster(&references.cluster)?;
        let needs_no_user = references.user.is_empty() || cluster.is_plain_http();
        let user = if needs_no_user && !self.users.contains_key(&references.user) {
            User::default()
        } else {
            self.user(&references.user)?
        };
        Ok(Context { name: name.to_owned(), cluster, user, namespace: self.namespace(name) })
    }
}

impl Cluster {
    /// Whether it is reached without TLS. So is a server with no scheme, unless the entry says how to verify it.
    pub fn is_plain_http(&self) -> bool {
        match self.server.trim().split_once("://") {
            Some((scheme, _)) => scheme.eq_ignore_ascii_case("http"),
            None => !self.has_ca() && !self.insecure_skip_tls_verify,
        }
    }

    pub fn has_ca(&self) -> bool {
        !self.certificate_authority.is_empty() || !self.certificate_authority_data.is_empty()
    }
}

impl User {
    pub fn has_token(&self) -> bool {
        !self.token.is_empty() || !self.token_file.is_empty()
    }

    pub fn has_certificate(&self) -> bool {
        !self.client_certificate.is_empty() || !self.client_certificate_data.is_empty()
    }
}

/// A cluster or a user as a kubeconfig has it, without the fields that are not set.
pub fn written(entry: &impl Serialize) -> Value {
    fn prune(entry: &mut Value) {
        if let Some(fields) = entry.as_object_mut() {
            fields.get_mut("exec").map(prune);
            fields.retain(|_, value| ![Value::Null, json!(""), json!(false), json!([]), json!({})].contains(value));
        }
    }
    let mut entry = json!(entry);
    prune(&mut entry);
    entry
}

/// Paths are relative to the file that has them.
fn resolve_paths<'a>(entry: &Entry, paths: impl IntoIterator<Item = &'a mut String>) {
    let Some(directory) = entry.file.as_deref().and_then(Path::parent) else { return };
    for path in paths.into_iter().filter(|path| !path.is_empty()) {
        *path = directory.join(&*path).display().to_string();
    }
}

fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            // An extension belongs to another program.
            set.map(|(key, value)| (key.clone(), if key == "extension" { value.clone() } else { without_nulls(value) }))
                .collect()
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

fn decode<T: Default + DeserializeOwned>(
    section: &BTreeMap<String, Entry>,
    kind: &str,
    name: &str,
) -> Result<T, TransportError> {
    let entry = section.get(name).ok_or_else(|| invalid(format!("the kubeconfig has no {kind} named {name:?}")))?;
    if entry.is_repeated {
        return Err(invalid(format!("the kubeconfig has more than one {kind} named {name:?}; delete or rename one")));
    }
    let fields = match &entry.fields {
        Value::Null => return Ok(T::default()),
        Value::Object(fields) => fields,
        _ => return Err(invalid(format!("the kubeconfig's {kind} {name:?} is not a mapping"))),
    };
    // serde's own message would quote the value.
    T::deserialize(&entry.fields).map_err(|_| {
        let wrong = fields.iter().find(|&(key, value)| T::deserialize(json!({key: value})).is_err());
        let field = wrong.map_or("a field", |(key, _)| key);
        invalid(format!(
            "in the kubeconfig's {kind} {name:?}, {field} has a value of the wrong type; put quotes around text that \
             looks like a number or like true"
        ))
    })
}
