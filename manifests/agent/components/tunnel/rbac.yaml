# The hub acts with these rights. Unrestricted impersonation is as good as root on this cluster; narrow it with
# resourceNames if you can list your users and groups.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-agent-tunnel}
rules:
  - {apiGroups: [""], resources: [users, groups], verbs: [impersonate]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-agent-tunnel}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-agent-tunnel}
subjects: [{kind: ServiceAccount, name: flagship-agent, namespace: flagship-system}]
