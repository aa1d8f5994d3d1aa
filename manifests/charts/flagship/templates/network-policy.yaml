{{- $ports := include "flagship.ports" . | fromYaml }}
{{- $forArgoCd := list $ports.resources $ports.redis | compact }}
{{- $argoCd := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" (include "flagship.argoCdNamespace" .))) }}
{{- if or .Values.networkPolicy.enabled $forArgoCd }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ ternary "flagship" "flagship-live-view" .Values.networkPolicy.enabled }}
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: flagship}
  policyTypes: [Ingress]
  ingress:
    {{- range $forArgoCd }}
    - {from: [{{ toJson $argoCd }}], ports: [{port: {{ . }}}]}
    {{- end }}
    {{- if .Values.networkPolicy.enabled }}
    {{- range list $ports.proxy $ports.principal | compact }}
    - {from: {{ toJson $.Values.networkPolicy.clients }}, ports: [{port: {{ . }}}]}
    {{- end }}
    {{- with $ports.peers }}
    - {from: [{podSelector: {matchLabels: {app.kubernetes.io/name: flagship}}}], ports: [{port: {{ . }}}]}
    {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - {from: {{ toJson . }}, ports: [{port: {{ $ports.admin }}}]}
    {{- end }}
    {{- else }}
    {{- /* Even so, only Argo CD may reach its two ports. */}}
    {{- range omit $ports "resources" "redis" }}
    - {ports: [{port: {{ . }}}]}
    {{- end }}
    {{- end }}
{{- end }}
