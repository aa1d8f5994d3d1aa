# Argo CD's namespace must exist.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-agent}
rules:
  - {apiGroups: [argoproj.io], resources: [applications, appprojects], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-agent, namespace: argocd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-agent}
subjects: [{kind: ServiceAccount, name: flagship-agent, namespace: flagship-system}]
---
# Unbound. Give it a ClusterRoleBinding to use argocd.allowed_namespaces or argocd.create_namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-agent-any-namespace}
rules:
  - {apiGroups: [argoproj.io], resources: [applications], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, create]}
