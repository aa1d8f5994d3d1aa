# Argo CD's namespace must exist.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-applications}
rules:
  - {apiGroups: [argoproj.io], resources: [applications], verbs: [get, list, watch, create, update, delete]}
  # Only for principal.create_namespaces.
  - {apiGroups: [""], resources: [namespaces], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-applications}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-applications}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
---
# Bound in principal.argocd_namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-principal-argocd}
rules:
  - {apiGroups: [argoproj.io], resources: [appprojects], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-principal-argocd, namespace: argocd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-principal-argocd}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
