# Argo CD may manage any kind, so this is as good as root on this cluster. The live view uses it only for what the
# agent's Applications manage, but a tunnel lends all of it to the hub.
# Keep `get` alone for a view that cannot change anything, and list the kinds if you can.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-agent-live-view}
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: [get, create, patch, delete]}
  - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-agent-live-view}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-agent-live-view}
subjects: [{kind: ServiceAccount, name: flagship-agent, namespace: flagship-system}]
