# For people. Bind them with ClusterRoleBindings. What somebody may do on a member is up to that member.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-viewer}
rules:
  - {apiGroups: [flagship.dev], resources: [memberclusters, clusterviews, accessgrants], verbs: [get, list, watch]}
  - {apiGroups: [proxy.flagship.dev], resources: [clusters/proxy, views/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [flagship-status], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [flagship], verbs: [get]}
---
# Whoever may write a MemberCluster can have any member's credential sent to a server of their own, and whoever may
# write an AccessGrant can give themselves its roles. So this is as good as root on the fleet.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-operator}
rules:
  - {apiGroups: [flagship.dev], resources: [memberclusters, clusterviews, accessgrants], verbs: [get, list, watch, create, update, patch, delete]}
  - {apiGroups: [proxy.flagship.dev], resources: [clusters/proxy, views/proxy], verbs: [get, create, update, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [flagship-status], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [flagship], verbs: [get]}
  # For join and doctor.
  - {apiGroups: [apps], resources: [deployments], resourceNames: [flagship], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], resourceNames: [argocd-application-controller], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [argocd-cmd-params-cm], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [flagship, flagship-live-view], verbs: [get]}
  - {apiGroups: [argoproj.io], resources: [appprojects], resourceNames: [default], verbs: [get]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], verbs: [list]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
# For operators who join members directly. Bind it with a RoleBinding in this namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: flagship-operator, namespace: flagship-system}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, update, delete]}
---
# The proxy's address and CA, which `flagship kubeconfig` reads.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: flagship-info, namespace: flagship-system}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [flagship-info], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flagship-info, namespace: flagship-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flagship-info}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]
