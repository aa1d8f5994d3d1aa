//! Reducing what other tools store to a kubeconfig of one context, with everything embedded. No message quotes it.

use serde_json::{Value, json};

use crate::{
    api::ProviderRef,
    k8s::kubeconfig::document::{ContextEntries, find_entry, parse_document, yaml},
};

const CLUSTER_FIELDS: [&str; 5] =
    ["server", "certificate-authority-data", "insecure-skip-tls-verify", "tls-server-name", "proxy-url"];
const USER_FIELDS: [&str; 5] = ["token", "client-certificate-data", "client-key-data", "username", "password"];
/// These would run a program in the daemon, read its files, or clash with impersonating the caller.
const REFUSED_FIELDS: [&str; 7] =
    ["exec", "auth-provider", "tokenFile", "client-certificate", "client-key", "as", "certificate-authority"];

/// How an imported member is reached.
pub struct Access {
    pub kubeconfig: String,
    /// If there is one, the kubeconfig has no credential.
    pub provider: Option<ProviderRef>,
}

/// What a tool has stored for a cluster.
pub enum Login {
    /// The fields of a kubeconfig's user.
    User(Value),
    Provider(ProviderRef),
}

/// Why there is no credential to copy.
#[derive(Debug, PartialEq)]
pub enum NoCredential {
    /// Only `flagship join` helps.
    Unsupported(String),
    Invalid(String),
    /// The Secret is missing, as it is while a cluster is being created.
    Absent(String),
    /// It stands for the cluster that its tool runs in, which that reaches with its own account.
    InCluster,
}

pub fn invalid(problem: &str) -> NoCredential {
    NoCredential::Invalid(problem.to_owned())
}

pub fn is_set(value: &Value) -> bool {
    !value.is_null() && value != ""
}

/// The cluster and the user of a kubeconfig's context. An empty name means the current one, or else the only one.
pub fn context(kubeconfig: &[u8], name: &str) -> Result<(Value, Value), NoCredential> {
    let document = parse_document(kubeconfig).map_err(|_| invalid("its kubeconfig does not parse"))?;
    let name = if name.is_empty() { document["current-context"].clone() } else { name.into() };
    let context = match document["contexts"].as_array().map(Vec::len) {
        Some(1) if !is_set(&name) => Some(0),
        _ => find_entry(&document, "contexts", &name),
    };
    let context = context.ok_or_else(|| invalid("its kubeconfig lacks the context to use"))?;
    let entries = ContextEntries::of(&document, context);
    let cluster = entries.cluster.ok_or_else(|| invalid("its kubeconfig lacks the cluster of its context"))?;
    let user = entries.user.map(|user| document["users"][user]["user"].clone());
    Ok((document["clusters"][cluster]["cluster"].clone(), user.unwrap_or_default()))
}

/// The way to this cluster with this login. Fields that are not known to be harmless are left behind.
pub fn access(cluster: &Value, login: Login) -> Result<Access, NoCredential> {
    let (user, provider) = match login {
        Login::User(user) => (user, None),
        Login::Provider(provider) => (Value::Null, Some(provider)),
    };
    if let Some(field) = REFUSED_FIELDS.iter().find(|&field| is_set(&user[field]) || is_set(&cluster[field])) {
        return Err(NoCredential::Unsupported(format!("its kubeconfig uses {field}")));
    }
    if provider.is_none() && !["token", "client-certificate-data", "password"].iter().any(|field| is_set(&user[field]))
    {
        return Err(NoCredential::Unsupported("it has neither a token nor a client certificate".to_owned()));
    }
    // The registry allows plain HTTP to loopback, where the daemon's own ports are. That is not for tenants.
    let server = cluster["server"].as_str().unwrap_or_default().trim();
    if server.is_empty() || server.split_once("://").is_some_and(|(scheme, _)| scheme != "https") {
        return Err(invalid("its server is not an https URL"));
    }
    let only = |fields: [&str; 5], from: &Value| -> Value {
        fields.into_iter().filter(|field| is_set(&from[field])).map(|field| (field, from[field].clone())).collect()
    };
    let kubeconfig = yaml(&json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "imported",
        "contexts": [{"name": "imported", "context": {"cluster": "imported", "user": "imported"}}],
        "clusters": [{"name": "imported", "cluster": only(CLUSTER_FIELDS, cluster)}],
        "users": [{"name": "imported", "user": only(USER_FIELDS, &user)}],
    }));
    Ok(Access { kubeconfig, provider })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "current-context: a\n\
        contexts: [{name: a, context: {cluster: c, user: a}}, {name: b, context: {cluster: c, user: b}}]\n\
        clusters: [{name: c, cluster: {server: 'https://c', extensions: [unknown]}}]\n\
        users: [{name: a, user: {token: first}}, {name: b, user: {exec: {command: hunter2}}}]";

    fn reduce(text: &str, name: &str) -> Result<String, NoCredential> {
        context(text.as_bytes(), name).and_then(|(cluster, user)| Ok(access(&cluster, Login::User(user))?.kubeconfig))
    }

    #[test]
    fn only_the_chosen_context_counts_and_is_copied() {
        let copy = reduce(TWO, "").unwrap();
        assert_eq!(context(copy.as_bytes(), ""), Ok((json!({"server": "https://c"}), json!({"token": "first"}))));
        assert!(!copy.contains("hunter2"));
        assert_eq!(reduce(TWO, "b"), Err(NoCredential::Unsupported("its kubeconfig uses exec".to_owned())));
    }

    #[test]
    fn broken_input_is_invalid_and_not_quoted() {
        for text in ["users: [{token: hunter2", "hunter2", "", &TWO.replace("https://c", "http://127.0.0.1/hunter2")] {
            assert!(matches!(reduce(text, ""), Err(NoCredential::Invalid(it)) if !it.contains("hunter2")), "{text}");
        }
    }
}
