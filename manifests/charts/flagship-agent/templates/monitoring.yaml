{{- if .Values.serviceMonitor.enabled }}
{{- /* Headless, so that it gives the admin port no address but the pods' own. */}}
apiVersion: v1
kind: Service
metadata:
  name: flagship-agent-metrics
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: flagship-agent, app.kubernetes.io/component: metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: flagship-agent}
  ports:
    - {name: admin, port: {{ include "flagship-agent.adminPort" . }}, targetPort: admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: flagship-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: flagship-agent, app.kubernetes.io/component: metrics}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - {{ merge (dict "port" "admin" "path" "/metrics" "honorLabels" true) .Values.serviceMonitor.endpoint | toJson }}
{{- end }}
