apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-principal}
rules:
  # To record the key of an agent that enrols.
  - {apiGroups: [flagship.dev], resources: [memberclusters], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch], resourceNames: [argocd-agent-tls-blocklist]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-principal}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-principal}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
