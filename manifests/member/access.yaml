# For each member that AccessGrants select. List the roles that they may name in resourceNames.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-hub-access}
rules:
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [admin, edit, view], verbs: [get, bind]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [rolebindings, clusterrolebindings], verbs: [list, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-hub-access}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-hub-access}
subjects: [{kind: ServiceAccount, name: flagship-hub, namespace: flagship-system}]
