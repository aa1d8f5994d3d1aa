{{- $config := include "flagship-agent.config" . | fromYaml }}
{{- $own := .Release.Namespace }}
{{- $syncs := dig "argocd" "enabled" true $config }}
{{- $files := list "base" }}
{{- if dig "tunnel" "enabled" false $config }}{{ $files = append $files "components/tunnel" }}{{ end }}
{{- if $syncs }}{{ $files = append $files "components/argocd" }}{{ end }}
{{- if and $syncs (dig "argocd" "live_view" true $config) }}{{ $files = append $files "components/live-view" }}{{ end }}

{{- /* The kustomize install's own objects, moved to this release's namespaces, so that both give the same rights. */}}
{{- $namespaces := dict "flagship-system" (dig "auth" "enrolment" "namespace" $own $config) "argocd" (dig "argocd" "namespace" "argocd" $config) }}
{{- range $files }}
{{- range splitList "\n---\n" ($.Files.Get (printf "kustomize/%s/rbac.yaml" .) | required (printf "%s is missing" .)) }}
{{- $object := fromYaml . }}
{{- with get $namespaces ($object.metadata.namespace | default "") }}{{ $_ := set $object.metadata "namespace" . }}{{ end }}
{{- range $object.subjects }}{{ $_ := set . "namespace" $own }}{{ end }}
{{- range $object.rules }}
{{- if has "flagship-agent-identity" (.resourceNames | default list) }}
{{- $_ := set . "resourceNames" (list (dig "auth" "enrolment" "secret" "flagship-agent-identity" $config)) }}
{{- end }}
{{- end }}
{{- if eq $object.kind "ServiceAccount" }}
{{- $_ := mergeOverwrite $object.metadata (dict "namespace" $own "annotations" $.Values.serviceAccount.annotations) }}
{{- else if and $.Values.tunnelRules $object.rules (eq $object.metadata.name "flagship-agent-tunnel") }}
{{- $_ := set $object "rules" $.Values.tunnelRules }}
{{- end }}
{{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $syncs (or (dig "argocd" "allowed_namespaces" list $config) (dig "argocd" "create_namespaces" false $config)) }}
{{ include "flagship-agent.bind" (list . "flagship-agent-any-namespace") }}
{{- end }}

{{- with .Values.extraRules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flagship-agent-extra}
rules: {{ toJson . }}
{{ include "flagship-agent.bind" (list $ "flagship-agent-extra") }}
{{- end }}

{{- if or .Values.admins.groups .Values.admins.users }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flagship-agent-admins}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects:
  {{- range $kind, $names := dict "Group" .Values.admins.groups "User" .Values.admins.users }}
  {{- range $names }}
  - {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote . }}}
  {{- end }}
  {{- end }}
{{- end }}
