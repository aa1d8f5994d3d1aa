# Needs the Prometheus Operator's CRDs. See docs/operations/monitoring.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [alerts.yaml, pod-monitor.yaml]
configMapGenerator:
  - name: flagship-dashboard
    namespace: flagship-system
    files: [flagship.json=dashboard.json]
    options:
      # Grafana's sidecar finds it by this label, and would load every old version that a hash left behind.
      labels: {grafana_dashboard: "1"}
      disableNameSuffixHash: true
