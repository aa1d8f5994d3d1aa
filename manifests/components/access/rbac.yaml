apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-access}
rules:
  - {apiGroups: [flagship.dev], resources: [accessgrants], verbs: [list, watch]}
  - {apiGroups: [flagship.dev], resources: [accessgrants/status], verbs: [patch]}
  # For the admins.
  - {apiGroups: [flagship.dev], resources: [memberclusters], verbs: [get]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-access}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-access}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
---
# Lets everybody through the APIService to /mine, where the proxy decides. It gives no other right.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-mine}
rules:
  - {apiGroups: [proxy.flagship.dev], resources: [mine/proxy], verbs: [get, create, update, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-mine}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-mine}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]
