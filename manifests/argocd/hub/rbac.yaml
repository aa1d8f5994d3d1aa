# Argo CD's own roles let its API server create and update Applications only in its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: argocd-server-agents-applications}
rules:
  - {apiGroups: [argoproj.io], resources: [applications], verbs: [create, update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: argocd-server-agents-applications}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: argocd-server-agents-applications}
subjects: [{kind: ServiceAccount, name: argocd-server, namespace: argocd}]
