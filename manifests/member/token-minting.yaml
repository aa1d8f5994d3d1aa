# For each cluster on which tokens are minted. Whoever may mint for any account is as good as root there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-token-requestor}
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, create, update]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  # Only for target Secrets.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-token-requestor}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-token-requestor}
subjects:
  - {kind: ServiceAccount, name: flagship, namespace: flagship-system}
  - {kind: ServiceAccount, name: flagship-hub, namespace: flagship-system}
