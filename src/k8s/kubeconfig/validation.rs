//! The combinations of fields that kubectl refuses. Choosing among them would log somebody in as they did not intend.

use super::{
    exec_plugin::{API_V1, API_V1BETA1},
    invalid,
    model::{Cluster, Exec, User},
};
use crate::net::error::TransportError;

/// Checks a context's entries. Over plain HTTP kubectl sends no credential, and so overlooks some of their faults.
pub fn validate(cluster: &Cluster, user: &User) -> Result<(), TransportError> {
    let is_tls = !cluster.is_plain_http();
    let has = |field: &str| !field.is_empty();
    let has_certificate = user.has_certificate();
    let conflicts = [
        (
            has(&cluster.certificate_authority) && has(&cluster.certificate_authority_data),
            "certificate-authority and certificate-authority-data",
        ),
        (is_tls && cluster.has_ca() && cluster.insecure_skip_tls_verify, "a CA and insecure-skip-tls-verify"),
        (
            has(&user.client_certificate) && has(&user.client_certificate_data),
            "client-certificate and client-certificate-data",
        ),
        (has_certificate && has(&user.client_key) && has(&user.client_key_data), "client-key and client-key-data"),
        (has(&user.token) && (has(&user.username) || has(&user.password)), "a token and a username or password"),
        (is_tls && has(&user.token_file) && has(&user.username), "a tokenFile and a username"),
        (user.exec.is_some() && user.auth_provider.is_some(), "exec and auth-provider"),
    ];
    if let Some((_, fields)) = conflicts.into_iter().find(|(applies, _)| *applies) {
        return Err(invalid(format!("the kubeconfig has both {fields}; remove one")));
    }
    if has_certificate && !has(&user.client_key) && !has(&user.client_key_data) {
        return Err(invalid("the kubeconfig has a client certificate but no key; add client-key or client-key-data"));
    }
    if !has(&user.as_user) && (has(&user.as_uid) || !user.as_groups.is_empty() || !user.as_user_extra.is_empty()) {
        return Err(invalid("the kubeconfig has as-uid, as-groups or as-user-extra without a user; add `as`"));
    }
    match user.exec.as_ref().and_then(|exec| missing_from(exec, is_tls)) {
        Some(missing) => Err(invalid(format!("the kubeconfig's exec plugin needs {missing}"))),
        None => Ok(()),
    }
}

fn missing_from(exec: &Exec, is_tls: bool) -> Option<String> {
    let has_mode = match &*exec.interactive_mode {
        "" => exec.api_version != API_V1,
        mode => ["Never", "IfAvailable", "Always"].contains(&mode),
    };
    if exec.command.is_empty() {
        Some("a command".to_owned())
    } else if exec.api_version.is_empty() || (is_tls && ![API_V1, API_V1BETA1].contains(&&*exec.api_version)) {
        Some(format!("the apiVersion {API_V1} or {API_V1BETA1}; update the program that wrote it"))
    } else if exec.env.iter().any(|variable| variable.name.is_empty()) {
        Some("a name in each entry of env".to_owned())
    } else {
        (!has_mode).then(|| "an interactiveMode of Never, IfAvailable or Always".to_owned())
    }
}
