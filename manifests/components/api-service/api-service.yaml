# The daemon fills in caBundle, and keeps it current.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1alpha1.proxy.flagship.dev}
spec:
  group: proxy.flagship.dev
  version: v1alpha1
  groupPriorityMinimum: 1000
  versionPriority: 10
  service: {name: flagship, namespace: flagship-system, port: 9443}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-api-service}
rules:
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1alpha1.proxy.flagship.dev]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-api-service}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-api-service}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
