apiVersion: v1
kind: Namespace
metadata: {name: flagship-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: flagship-agent, namespace: flagship-system}
---
# Bound in auth.enrolment.namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-agent-identity}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [flagship-agent-identity], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-agent-identity, namespace: flagship-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-agent-identity}
subjects: [{kind: ServiceAccount, name: flagship-agent, namespace: flagship-system}]
