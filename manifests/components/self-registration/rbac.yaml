apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-self-registration}
rules:
  - {apiGroups: [flagship.dev], resources: [memberclusters], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-self-registration}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-self-registration}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
