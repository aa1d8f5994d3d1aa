apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: flagship, namespace: flagship-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: flagship}
  namespaceSelector:
    matchNames: [flagship-system]
  # Gives job="flagship", which FlagshipDown and FlagshipReplicaDown select.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: admin
      path: /metrics
      interval: 30s
      # A token's `namespace` is that of its Secret, and would otherwise be renamed in favour of the pod's.
      honorLabels: true
