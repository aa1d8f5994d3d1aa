//! Bringing one member's bindings in step with the grants that select it.

use std::{collections::BTreeMap, sync::Arc};

use kube::ResourceExt;
use serde_json::json;

use super::{
    RBAC, rights,
    status::{Outcome, Revision},
};
use crate::{
    api::{
        GrantBinding, GrantProblem, GrantProblemReason as Reason,
        keys::{GRANT, GRANTED_BY, JOINED_AS, MANAGED_BY},
    },
    k8s::{
        error::CallError,
        object::{Key, Object, ObjectExt},
        object_api::{ObjectApi, resource},
    },
    members::{Member, grants::Grant},
    util::{
        digest::sha256,
        text::{first_few, truncate},
    },
};

const MAX_CAUSE_BYTES: usize = 200;
/// How much of a grant's name goes into those of its bindings.
const MAX_NAME_BYTES: usize = 100;

/// One look at one member.
struct Pass<'a> {
    member: &'a Member,
    client: kube::Client,
    /// The installation's `hub.namespace`. Another's bindings are left alone.
    owner: &'a str,
    /// Our bindings that no grant has asked for so far.
    unclaimed: BTreeMap<Key, Object>,
}

/// Makes the bindings that `grants` need on `member`, and removes all others that `owner` has made there.
pub async fn reconcile(member: &Member, owner: &str, grants: &[Arc<Grant>]) -> Outcome {
    let mut pass = Pass { member, client: member.backend.client(), owner, unclaimed: BTreeMap::new() };
    let listed = pass.list().await;
    let may_impersonate_all = !grants.is_empty() && rights::may_impersonate(&pass.client, None).await;
    let mut outcome = Outcome::default();
    for grant in grants {
        let mut problems = match &listed {
            Ok(()) => pass.bind(grant).await,
            Err(error) => vec![pass.failure(grant, error)],
        };
        if !may_impersonate_all {
            problems.extend(pass.check_impersonation(grant).await);
        }
        outcome.grants.push((Revision::of(&grant.object), problems));
    }
    for binding in pass.unclaimed.values() {
        match pass.api(&binding.key()).delete(binding).await {
            Ok(()) => tracing::info!(member = member.name, binding = %binding.key(), "removed a grant's binding"),
            Err(error) => {
                tracing::warn!(member = member.name, binding = %binding.key(), %error, "cannot remove a grant's binding");
                outcome.has_leftovers = true;
            }
        }
    }
    outcome
}

impl Pass<'_> {
    fn api(&self, key: &Key) -> ObjectApi {
        let kind = if key.namespace.is_empty() { "ClusterRoleBinding" } else { "RoleBinding" };
        ObjectApi::new(&self.client, resource(RBAC, kind))
    }

    async fn list(&mut self) -> Result<(), CallError> {
        let selector = format!("{GRANTED_BY}={}", self.owner);
        let list = async |kind| ObjectApi::new(&self.client, resource(RBAC, kind)).search("", &selector).await;
        let (namespaced, cluster_wide) = tokio::try_join!(list("RoleBinding"), list("ClusterRoleBinding"))?;
        self.unclaimed = namespaced.into_iter().chain(cluster_wide).map(|binding| (binding.key(), binding)).collect();
        Ok(())
    }

    /// Makes the bindings of one grant, and returns what is in the way.
    async fn bind(&mut self, grant: &Grant) -> Vec<GrantProblem> {
        let role = &grant.object.spec.cluster_role;
        let mut problems = Vec::new();
        // The right to read it is optional. Its bindings are made even so, and hold from the moment that it appears.
        let roles = ObjectApi::new(&self.client, resource(RBAC, "ClusterRole"));
        if matches!(roles.fetch(&Key::new("", role)).await, Ok(None)) {
            problems.push(self.problem(Reason::RoleNotFound, format!("it has no ClusterRole {role}; create it there")));
        }
        let mut missing = Vec::new();
        let mut failure = None;
        for binding in &grant.bindings {
            let wanted = self.wanted(grant, binding);
            let existing = self.unclaimed.remove(&wanted.key());
            // One member that does not answer must not take a timeout for each namespace.
            if failure.as_ref().is_some_and(CallError::is_unanswered) {
                continue;
            }
            match self.ensure(wanted, existing).await {
                Ok(()) => {}
                Err(error) if lacks_namespace(&error) => missing.extend(binding.namespace.clone()),
                Err(error) if error.is_not_found() && !problems.is_empty() => {}
                Err(error) => failure = Some(error),
            }
        }
        problems.extend(failure.map(|error| self.failure(grant, &error)));
        if !missing.is_empty() {
            let message = format!("it has no namespace {}; create it there", first_few(&missing, ", "));
            problems.push(GrantProblem { namespaces: missing, ..self.problem(Reason::NamespaceNotFound, message) });
        }
        problems
    }

    fn wanted(&self, grant: &Grant, GrantBinding { namespace, group }: &GrantBinding) -> Object {
        let digest = sha256(format!("{}/{group}", self.owner).as_bytes());
        let name =
            format!("flagship-{}-{}", &grant.name[..grant.name.floor_char_boundary(MAX_NAME_BYTES)], &digest[..10]);
        let mut binding = Key::new(namespace.as_deref().unwrap_or_default(), &name).blank();
        // `flagship leave` deletes what has the member's name.
        let labels = [(MANAGED_BY, "flagship"), (GRANTED_BY, self.owner), (JOINED_AS, &self.member.name)];
        binding.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        binding.set_annotation(GRANT, Some(&grant.name));
        let api_group = "rbac.authorization.k8s.io";
        binding.data = json!({
            "roleRef": {"apiGroup": api_group, "kind": "ClusterRole", "name": grant.object.spec.cluster_role},
            "subjects": [{"apiGroup": api_group, "kind": "Group", "name": group}],
        });
        binding
    }

    /// A binding that somebody has changed is replaced, since its role cannot be edited.
    async fn ensure(&self, wanted: Object, existing: Option<Object>) -> Result<(), CallError> {
        let key = wanted.key();
        let api = self.api(&key);
        let is_same =
            |existing: &Object| ["roleRef", "subjects"].iter().all(|&field| existing.data[field] == wanted.data[field]);
        if let Some(existing) = existing {
            if is_same(&existing) {
                return Ok(());
            }
            api.delete(&existing).await?;
        }
        if !rights::may_bind(&self.client, wanted.text("/roleRef/name"), wanted.metadata.namespace.as_deref()).await? {
            return Err(CallError::refused("it lacks the verb bind on that role"));
        }
        match api.create(wanted.clone()).await {
            // Somebody has taken our label off it.
            Err(error) if error.is_conflict() => {
                api.delete(&wanted).await?;
                api.create(wanted).await?;
            }
            created => created?,
        }
        tracing::info!(member = self.member.name, binding = %key, "made a grant's binding");
        Ok(())
    }

    async fn check_impersonation(&self, grant: &Grant) -> Option<GrantProblem> {
        for GrantBinding { group, .. } in &grant.bindings {
            if !rights::may_impersonate(&self.client, Some(group)).await {
                let message =
                    format!("flagship may not act in the group {group} there; run `flagship join` for it again");
                return Some(self.problem(Reason::CannotImpersonate, message));
            }
        }
        None
    }

    fn failure(&self, grant: &Grant, error: &CallError) -> GrantProblem {
        let cause = truncate(&error.to_string(), MAX_CAUSE_BYTES);
        if error.is_forbidden() || matches!(error, CallError::Refused(_)) {
            let role = &grant.object.spec.cluster_role;
            let remedy = format!(
                "run `flagship join {}` again, and if its rights are narrowed, add --bind-role {role}",
                self.member.name
            );
            self.problem(Reason::Forbidden, format!("flagship may not bind {role} there ({cause}); {remedy}"))
        } else {
            self.problem(if error.is_unanswered() { Reason::Unreachable } else { Reason::Failed }, cause)
        }
    }

    fn problem(&self, reason: Reason, message: String) -> GrantProblem {
        GrantProblem { member: self.member.name.clone(), reason, message, namespaces: Vec::new() }
    }
}

/// Whether a create failed because its namespace does not exist, or is being deleted.
fn lacks_namespace(error: &CallError) -> bool {
    let CallError::Api(status) = error else { return false };
    status.details.as_ref().is_some_and(|details| {
        (status.code == 404 && details.kind == "namespaces")
            || details.causes.iter().any(|cause| cause.reason == "NamespaceTerminating")
    })
}
