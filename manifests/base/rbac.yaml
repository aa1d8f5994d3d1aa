# What the daemon needs on the hub.
apiVersion: v1
kind: Namespace
metadata:
  name: flagship-system
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: flagship, namespace: flagship-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship}
rules:
  - {apiGroups: [flagship.dev], resources: [memberclusters, clusterviews], verbs: [list, watch]}
  - {apiGroups: [flagship.dev], resources: [memberclusters/status, clusterviews/status], verbs: [patch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
---
# Bound in hub.namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-own-namespace}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create]}
  - {apiGroups: [""], resources: [secrets], verbs: [update],
     resourceNames: [flagship-proxy-ca, flagship-principal-ca, flagship-agent-ca, flagship-replica-ca,
                     flagship-resource-proxy-ca, flagship-principal-jwt]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, update], resourceNames: [flagship-info, flagship-status]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship, namespace: flagship-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flagship-own-namespace}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
---
# Lets it read which client certificates the hub trusts.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-authentication-reader, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: flagship, namespace: flagship-system}]
