# For the hub. Bind it in hub.namespace, as here, and in each namespace of token_requestor.namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-token-secrets}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-token-secrets, namespace: flagship-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-token-secrets}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
