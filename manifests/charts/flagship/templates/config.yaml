apiVersion: v1
kind: ConfigMap
metadata: {name: flagship-config, namespace: {{ quote .Release.Namespace }}}
data:
  hub.yaml: |
    {{- include "flagship.config" . | nindent 4 }}
{{- with .Values.files }}
---
apiVersion: v1
kind: Secret
metadata: {name: flagship-files, namespace: {{ quote $.Release.Namespace }}}
data:
  {{- range $name, $content := . }}
  {{ quote $name }}: {{ b64enc $content | quote }}
  {{- end }}
{{- end }}
