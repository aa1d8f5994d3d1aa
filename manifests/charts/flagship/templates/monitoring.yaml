{{- if .Values.serviceMonitor.enabled }}
{{- /* Headless, so that it gives the admin port no address but the pods' own. */}}
apiVersion: v1
kind: Service
metadata:
  name: flagship-metrics
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: flagship, app.kubernetes.io/component: metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: flagship}
  ports:
    - {name: admin, port: {{ (include "flagship.ports" . | fromYaml).admin }}, targetPort: admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: flagship
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: flagship, app.kubernetes.io/component: metrics}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - {{ merge (dict "port" "admin" "path" "/metrics" "honorLabels" true) .Values.serviceMonitor.endpoint | toJson }}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- $rules := .Files.Get "kustomize/components/monitoring/alerts.yaml" | fromYaml }}
{{- $_ := mergeOverwrite $rules.metadata (dict "namespace" .Release.Namespace "labels" .Values.alerts.labels) }}
---
{{ toYaml $rules }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: flagship-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {grafana_dashboard: "1"}
data:
  flagship.json: {{ .Files.Get "kustomize/components/monitoring/dashboard.json" | toJson }}
{{- end }}
