# `flagship join NAME --agent --helm-values` prints the values that a member needs.

# The agent's config, as docs/reference/configuration.md describes it. A part that is enabled here gets its rights.
# auth.enrolment.namespace defaults to the release's, and argocd.enabled is on only if another key of argocd is set.
config:
  principal:
    url: ""
  argocd:
    live_view: false
  tunnel:
    enabled: false

# It works once. Without it, the key `token` of the Secret flagship-agent-enrolment is used, if there is one.
enrolmentToken: ""
# The principal's CA as PEM, which appears as /etc/flagship/ca.crt.
ca: ""
# Further files for the config to name, by file name. They are kept in a Secret, and appear in /etc/flagship.
files: {}

# Who is cluster-admin here, by the names that this cluster sees.
admins:
  groups: []
  users: []
# RBAC rules in place of the tunnel's own, which let the hub impersonate anybody.
tunnelRules: []
# Further RBAC rules, for the hub's modules that work on this cluster.
extraRules: []

resources:
  requests: {cpu: 10m, memory: 32Mi}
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

# Refuses every connection to the agent but those of these peers to its admin port.
networkPolicy:
  enabled: false
  monitoring: []

# Needs the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  labels: {}
  endpoint: {interval: 30s}
