# For each cluster that acr_pull.clusters selects.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-acr-pull}
rules:
  - {apiGroups: [acrpull.microsoft.com, msi-acrpull.microsoft.com], resources: [acrpullbindings], verbs: [get, list, watch, update]}
  - {apiGroups: [acrpull.microsoft.com, msi-acrpull.microsoft.com], resources: [acrpullbindings/status], verbs: [patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  # Only for workload identity.
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-acr-pull}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-acr-pull}
subjects:
  - {kind: ServiceAccount, name: flagship, namespace: flagship-system}
  - {kind: ServiceAccount, name: flagship-hub, namespace: flagship-system}
