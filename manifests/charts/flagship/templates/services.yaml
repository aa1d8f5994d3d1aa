{{- $ports := include "flagship.ports" . | fromYaml }}
{{- $services := dict "flagship" (pick $ports "proxy" "resources") "flagship-principal" (pick $ports "principal") }}
{{- if $ports.redis }}
{{- $_ := set $services "flagship-live-view" (pick $ports "resources" "redis") }}
{{- end }}
{{- if .Values.publicService.enabled }}
{{- $_ := set $services "flagship-public" (pick $ports "proxy" "principal") }}
{{- end }}
{{- range $service, $served := $services }}
{{- if $served }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  namespace: {{ quote $.Release.Namespace }}
  {{- if eq $service "flagship-public" }}
  annotations: {{ toJson $.Values.publicService.annotations }}
  {{- end }}
spec:
  {{- if eq $service "flagship-public" }}
  type: {{ $.Values.publicService.type }}
  {{- end }}
  selector: {app.kubernetes.io/name: flagship}
  ports:
    {{- range $name, $port := $served }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
{{- end }}
{{- end }}
