//! Every label, annotation and finalizer that flagship reads or writes. Those of other programs carry their name.

// Kubernetes

/// The label, with the value `flagship`, on objects that flagship made and may change or delete.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// The label by which Argo CD tracks a resource that has no [`ARGOCD_TRACKING_ID`].
pub const INSTANCE: &str = "app.kubernetes.io/instance";
/// The annotation in which `kubectl apply` keeps its last input.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The annotation on the bookmark that ends a watch's initial events.
pub const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";
/// The labels and annotations in which Kubernetes' controllers note what differs from one cluster to the next.
pub const SERVER_ASSIGNED_KEYS: [&str; 10] = [
    "deployment.kubernetes.io/revision",
    "deployment.kubernetes.io/revision-history",
    "deprecated.daemonset.template.generation",
    "endpoints.kubernetes.io/last-change-trigger-time",
    "kubernetes.io/service-account.uid",
    "pv.kubernetes.io/bind-completed",
    "pv.kubernetes.io/bound-by-controller",
    "volume.kubernetes.io/selected-node",
    "batch.kubernetes.io/controller-uid",
    "controller-uid",
];

// Merged replies

/// The annotation that names a merged object's member. As a label in a selector, it picks members.
pub const CLUSTER_KEY: &str = "flagship.dev/cluster";
/// The annotation on bookmarks that lists the members, separated by commas, whose events the watch is not getting.
pub const MISSING_MEMBERS: &str = "flagship.dev/missing-clusters";

// Objects that flagship keeps

/// The annotation that lists the labels which flagship set, so that it removes only its own.
pub const KEPT_LABELS: &str = "flagship.dev/kept-labels";
/// The annotation on a CA's Secret that asks for a step of rotation: `trust`, then `issue`, then `retire`.
pub const CA_ROTATION: &str = "flagship.dev/rotation";

// `flagship join`

/// The annotation, with the value `true`, on a MemberCluster whose spec `flagship join` wrote.
pub const JOINED: &str = "flagship.dev/joined";
/// The annotation on a MemberCluster that names the context which it was joined through. `leave` tries that one.
pub const JOINED_THROUGH: &str = "flagship.dev/joined-through";
/// The label on all that `join` makes on a member. The value is the member's name.
pub const JOINED_AS: &str = "flagship.dev/joined-as";
/// The annotation on a member's account, and on an agent's MemberCluster, that records the rights which `join` gave.
/// Repeating `join` without its flags then never widens them.
pub const RIGHTS: &str = "flagship.dev/rights";
/// The annotation on a member's own Secret that records how long the member lets a token last, such as `24h`.
pub const TOKEN_LIFETIME: &str = "flagship.dev/token-lifetime";
/// The annotation on a MemberCluster that keeps the address which its agent dials, for a later `join`.
pub const AGENT_SERVER: &str = "flagship.dev/agent-server";
/// The annotation on a MemberCluster that keeps its agent's image, for a later `join`.
pub const AGENT_IMAGE: &str = "flagship.dev/agent-image";
/// The annotation on an agent's pods that changes with its config, and so restarts them.
pub const AGENT_CONFIG_DIGEST: &str = "flagship.dev/config";

// Credential providers

/// The annotations on an Argo CD cluster Secret that give the `name` and `cluster` of its member's credential provider.
pub const CREDENTIAL_PROVIDER: &str = "flagship.dev/credential-provider";
pub const PROVIDER_CLUSTER: &str = "flagship.dev/provider-cluster";

// Access

/// The label on the bindings that grants need on a member. The value is the installation's `hub.namespace`.
pub const GRANTED_BY: &str = "flagship.dev/granted-by";
/// The annotation on such a binding that names its AccessGrant.
pub const GRANT: &str = "flagship.dev/grant";
/// The start of the annotations of an audit Event.
pub const AUDIT_PREFIX: &str = "flagship.dev/";

// Importers

/// The label on an imported MemberCluster and its Secret that names the importer.
pub const IMPORTER: &str = "flagship.dev/importer";
/// The label that names the namespace which a member was imported from.
pub const SOURCE_NAMESPACE: &str = "flagship.dev/source-namespace";
/// The annotation that names the object which a member was imported from.
pub const IMPORTED_FROM: &str = "flagship.dev/imported-from";
/// The annotation that holds the `hub.namespace` of the installation which imported a member.
pub const IMPORTED_BY: &str = "flagship.dev/imported-by";

// Token requests

/// The annotation on a Secret that names the cluster where its token is minted.
pub const MINT_ON: &str = "flagship.dev/mint-on";
/// The annotation that records which cluster minted a Secret's token.
pub const MINTED_BY: &str = "flagship.dev/minted-by";
/// The label, with the value `token-requestor`, on a Secret that asks for a token.
pub const GARDENER_PURPOSE: &str = "resources.gardener.cloud/purpose";
/// The label that says which token requestor serves a Secret.
pub const GARDENER_CLASS: &str = "resources.gardener.cloud/class";
/// The start of the annotations that describe the ServiceAccount and its token.
pub const GARDENER_ACCOUNT_PREFIX: &str = "serviceaccount.resources.gardener.cloud/";
/// The annotation that names the ServiceAccount whose token a Secret asks for.
pub const GARDENER_ACCOUNT_NAME: &str = "serviceaccount.resources.gardener.cloud/name";
/// The annotation that names that ServiceAccount's namespace.
pub const GARDENER_ACCOUNT_NAMESPACE: &str = "serviceaccount.resources.gardener.cloud/namespace";
/// The annotation that says when a Secret's token is next renewed.
pub const GARDENER_RENEW_AT: &str = "serviceaccount.resources.gardener.cloud/token-renew-timestamp";
/// The start of the two annotations, `name` and `namespace`, that send the token to a Secret on the target cluster.
pub const GARDENER_TARGET_PREFIX: &str = "token-requestor.resources.gardener.cloud/target-secret-";

// The Gardener extension

/// The label on what the extension registers. The value is the shoot's namespace on the seed.
pub const SHOOT: &str = "flagship.dev/shoot";
/// The annotation on a Fleet Cluster and its Secret with the UID of their shoot, which tells it from a later namesake.
pub const SHOOT_UID: &str = "flagship.dev/shoot-uid";
/// The annotation, with the value `true`, on a MemberCluster that is suspended only because its shoot hibernates.
pub const HIBERNATED: &str = "flagship.dev/hibernated";
/// The label on a Secret that stands for a deleted shoot which is still in Fleet. The value is the shoot's project.
pub const FLEET_REMOVAL: &str = "flagship.dev/fleet-removal";
/// The annotation on a shoot that is to be deleted without waiting for anything on it.
pub const GARDENER_FORCE_DELETION: &str = "confirmation.gardener.cloud/force-deletion";
/// The annotation by which Gardener asks an extension for an operation.
pub const GARDENER_OPERATION: &str = "gardener.cloud/operation";
/// The annotation that says when Gardener asked.
pub const GARDENER_TIMESTAMP: &str = "gardener.cloud/timestamp";
/// The annotation on a Cluster that names the Secret with the shoot's kubeconfig template.
pub const GARDENER_GENERIC_KUBECONFIG: &str = "generic-token-kubeconfig.secret.gardener.cloud/name";

// Cluster API

/// The label on a Machine or a Secret that names its Cluster.
pub const CAPI_CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";

// ACR pull secrets

/// The label on a pull secret that names its binding.
pub const ACR_BINDING: &str = "acr.microsoft.com/binding";
/// The annotation that says when a pull secret's token ends.
pub const ACR_EXPIRY: &str = "acr.microsoft.com/token.expiry";
/// The annotation that says when a pull secret's token was obtained.
pub const ACR_REFRESH: &str = "acr.microsoft.com/token.refresh";
/// The annotation with a digest of the binding's inputs.
pub const ACR_INPUTS: &str = "acr.microsoft.com/token.inputs";
/// The annotation with a digest of what [`ACR_INPUTS`] leaves out, and of the password, so that an edit to it shows.
pub const ACR_SEAL: &str = "flagship.dev/token.seal";
/// The finalizer on a binding.
pub const ACR_FINALIZER: &str = "msi-acrpull.microsoft.com";

// Argo CD sync

/// The start of a finalizer, followed by an agent's name, that the release 5ee49c0 put on Applications. It counts as an
/// entry of that agent's inventory, and is removed once the agent has no copy.
pub const AGENT_FINALIZER_PREFIX: &str = "agent.flagship.dev/";
/// The annotation on a cluster Secret that declares an agent, with that agent's mode.
pub const AGENT_MODE: &str = "flagship.dev/agent-mode";
/// The annotation on such a Secret that holds, as JSON, what a MemberCluster has in `status.agent`.
pub const AGENT_STATUS: &str = "flagship.dev/agent-status";
/// The annotation, with the value `true`, on a MemberCluster that its agent's first login made.
pub const SELF_REGISTERED: &str = "flagship.dev/self-registered";
/// The label on an inventory that names its agent.
pub const INVENTORY_OF: &str = "flagship.dev/inventory-of";
/// The annotation on an inventory with the UID that the principal's identity had. A restore changes that UID.
pub const INVENTORY_HUB_UID: &str = "flagship.dev/hub-uid";
/// The annotation that names the agent whose object this shows. It stays a mirror, and goes down to nobody, if that
/// agent changes its mode.
pub const MIRROR_OF: &str = "flagship.dev/mirror-of";
/// The annotation on a deletion that is sent because the Application has moved to another agent. No hook is to run.
pub const MOVED: &str = "flagship.dev/moved";
/// The annotation on a project or keys that the member had before. The hub may give those back, but not delete them.
pub const ADOPTED: &str = "flagship.dev/adopted";
/// The entry of an operation's `info` that tells one request from the next.
pub const OPERATION_ID: &str = "flagship.dev/operation-id";
/// The entry of an operation's `info` that marks it, on the hub, as news from the member and not a request.
pub const OPERATION_REPORTED: &str = "flagship.dev/reported";
/// The annotation on a member with the ids of the latest operations that our agent has started, oldest first.
pub const STARTED_OPERATIONS: &str = "flagship.dev/started-operations";
/// The label that ties an Argo CD cluster Secret to an agent.
pub const ARGOCD_AGENT_NAME: &str = "argocd-agent.argoproj-labs.io/agent-name";
/// The label that keeps an object out of sync.
pub const ARGOCD_IGNORE_SYNC: &str = "argocd-agent.argoproj-labs.io/ignore-sync";
/// The label that says what a Secret is to Argo CD.
pub const ARGOCD_SECRET_TYPE: &str = "argocd.argoproj.io/secret-type";
/// The annotation on a copy with the UID of its original.
pub const ARGOCD_SOURCE_UID: &str = "argocd.argoproj.io/source-uid";
/// The annotation that tells an agent to update a copy whose original has a new UID. Its default, to delete the copy
/// first, can prune workloads.
pub const ARGOCD_MISMATCH_POLICY: &str = "argocd.argoproj.io/source-uid-mismatch-policy";
/// The annotation that says whether the hub may take over a member's own object.
pub const ARGOCD_ADOPTION_POLICY: &str = "argocd.argoproj.io/adoption-policy";
/// The annotation on a copy that is in another namespace than its original.
pub const ARGOCD_REMAPPED: &str = "argocd.argoproj.io/namespace-remapped";
/// The annotation that asks Argo CD to refresh an Application.
pub const ARGOCD_REFRESH: &str = "argocd.argoproj.io/refresh";
/// The annotation that asks Argo CD to hydrate an Application's source.
pub const ARGOCD_HYDRATE: &str = "argocd.argoproj.io/hydrate";
/// The annotations that make up a request to refresh: [`ARGOCD_REFRESH`], and those that Argo CD sets along with it.
pub const ARGOCD_REFRESH_REQUEST: [&str; 4] =
    [ARGOCD_REFRESH, ARGOCD_HYDRATE, "argocd.argoproj.io/refresh-timestamp", "argocd.argoproj.io/hydrate-timestamp"];
/// The annotation with the time at which a user confirmed the deletion of an Application's resources.
pub const ARGOCD_DELETION_APPROVED: &str = "argocd.argoproj.io/deletion-approved";
/// The annotation on a cluster Secret that keeps the hub's Argo CD from reconciling that cluster.
pub const ARGOCD_SKIP_RECONCILE: &str = "argocd.argoproj.io/skip-reconcile";
/// The annotation on a ClusterServiceVersion that names its OperatorGroup, which Argo CD takes for its owner.
pub const OLM_OPERATOR_GROUP: &str = "olm.operatorGroup";
/// The annotation that names the Application which a resource belongs to.
pub const ARGOCD_TRACKING_ID: &str = "argocd.argoproj.io/tracking-id";
/// The annotation that the notifications controller writes beside the object, and which is therefore never copied.
pub const ARGOCD_NOTIFIED: &str = "notified.notifications.argoproj.io";
/// The finalizer with which deleting an Application also deletes its resources.
pub const ARGOCD_PRUNING_FINALIZER: &str = "resources-finalizer.argocd.argoproj.io";
