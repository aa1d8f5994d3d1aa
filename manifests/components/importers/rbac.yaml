# What the importers write. The hub's own role already lets the daemon read and create Secrets in its namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-importers}
rules:
  - {apiGroups: [flagship.dev], resources: [memberclusters], verbs: [get, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-importers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-importers}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
---
# Bound in hub.namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-importers-own-namespace}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-importers, namespace: flagship-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-importers-own-namespace}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
---
# What each importer reads. Nothing binds these: add a RoleBinding in each namespace that you configure for it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-import-capi}
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-import-argocd}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-import-fleet}
rules:
  - {apiGroups: [fleet.cattle.io], resources: [clusters], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-import-profile}
rules:
  - {apiGroups: [multicluster.x-k8s.io], resources: [clusterprofiles], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
