# For the hub, which is the seed.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-gardener}
rules:
  - {apiGroups: [extensions.gardener.cloud], resources: [clusters], verbs: [list, watch]}
  - {apiGroups: [extensions.gardener.cloud], resources: [extensions], verbs: [get, list, watch, update]}
  - {apiGroups: [extensions.gardener.cloud], resources: [extensions/status], verbs: [patch]}
  - {apiGroups: [resources.gardener.cloud], resources: [managedresources], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [flagship.dev], resources: [memberclusters], verbs: [get, create, update, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  # A Fleet manager that is another cluster needs this rule and the one for Secrets, in its namespace.
  - {apiGroups: [fleet.cattle.io], resources: [clusters], verbs: [get, list, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-gardener}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-gardener}
subjects:
  - {kind: ServiceAccount, name: flagship, namespace: flagship-system}
