# The account whose token the hub holds for a member.
#
# Unrestricted impersonation is as good as root on this cluster. Narrow it with resourceNames if you can list your
# users and groups. For each key in spec.identity.extras, also allow userextras/KEY in authentication.k8s.io.
apiVersion: v1
kind: Namespace
metadata: {name: flagship-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: flagship-hub, namespace: flagship-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-hub}
rules:
  - {apiGroups: [""], resources: [users, groups], verbs: [impersonate]}
  # Its UID tells this cluster from another that later answers at the same address.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-hub}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-hub}
subjects: [{kind: ServiceAccount, name: flagship-hub, namespace: flagship-system}]
---
# Lets the credential renew itself.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: flagship-hub, namespace: flagship-system}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [flagship-hub], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-hub, namespace: flagship-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flagship-hub}
subjects: [{kind: ServiceAccount, name: flagship-hub, namespace: flagship-system}]
