apiVersion: v1
kind: ConfigMap
metadata: {name: flagship-agent, namespace: {{ quote .Release.Namespace }}}
data:
  agent.yaml: |
    {{- include "flagship-agent.config" . | nindent 4 }}
  {{- with .Values.ca }}
  ca.crt: {{ toJson . }}
  {{- end }}
{{- range $secret, $files := dict "enrolment" (ternary (dict "token" .Values.enrolmentToken) dict (ne .Values.enrolmentToken "")) "files" .Values.files }}
{{- if $files }}
---
apiVersion: v1
kind: Secret
metadata: {name: flagship-agent-{{ $secret }}, namespace: {{ quote $.Release.Namespace }}}
data:
  {{- range $name, $content := $files }}
  {{ quote $name }}: {{ b64enc $content | quote }}
  {{- end }}
{{- end }}
{{- end }}
