{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: flagship-agent, namespace: {{ quote .Release.Namespace }}}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: flagship-agent}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.monitoring }}
  ingress:
    - {from: {{ toJson . }}, ports: [{port: admin}]}
  {{- end }}
{{- end }}
