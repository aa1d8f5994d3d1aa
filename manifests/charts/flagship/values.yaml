# The daemon's config, as docs/reference/configuration.md describes it. A module that is enabled here gets its rights,
# ports and Services. Two defaults differ: hub.namespace is the release's, and principal.argocd_enabled is on only if
# principal.argocd_namespace is set, since that namespace has to exist.
config: {}

# Files for the config to name, by file name. They are kept in a Secret, and appear in /etc/flagship-files.
files: {}

replicas: 2
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 512Mi}
image:
  # The tag is the chart's appVersion, unless it is set here or is part of the repository.
  repository: flagship
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
serviceAccount:
  annotations: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# Further variables, such as HTTPS_PROXY, or a secret setting as FLAGSHIP_SECTION__KEY with valueFrom.
env: []
initContainers: []
volumes: []
volumeMounts: []

# They outlast an uninstall. Turn one off if something else installs it.
crds:
  flagship: true
  acrPull: true

# A further Service, flagship-public, for the proxy and the principal.
publicService:
  enabled: false
  type: LoadBalancer
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Admits only what the enabled modules serve. Each list has NetworkPolicy peers.
networkPolicy:
  enabled: false
  # Who may reach the proxy and the principal. Empty admits everybody.
  clients: []
  # Who may reach the admin port. Empty admits nobody but the kubelet.
  monitoring: []

# These need the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  labels: {}
  # Further fields of its endpoint, such as authorization for admin.token.
  endpoint: {interval: 30s}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
